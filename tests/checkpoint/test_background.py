import threading

import numpy as np
import pytest

from tests.checkpoint.states import assert_same, state_of
from tests.helpers import WAIT, in_threads, run_python, start_fork
from warmfs.checkpoint import CheckpointManager, background, staging


@pytest.fixture
def gate(requests):
    """Holds up the requests of other threads than the test's until it is set."""
    gate, own = threading.Event(), threading.get_ident()
    requests.before = lambda *_: threading.get_ident() == own or gate.wait(WAIT)
    yield gate
    gate.set()


def test_the_state_is_saved_as_it_was_at_the_call(manager, gate, fs):
    state = {"weights": np.zeros((100, 100)).T, "losses": [1]}
    manager.save(1, state, metrics := {"loss": 1}, wait=False)
    state["weights"].fill(1)
    state["losses"].append(2)
    metrics["loss"] = 2
    assert fs.stats().requests == 0
    assert manager.latest_step() is None
    gate.set()
    assert_same(manager.restore(), {"weights": np.zeros((100, 100)), "losses": [1]})
    assert manager.metrics() == {"loss": 1}


def test_the_buffer_is_reused_and_only_once_it_is_free(manager, monkeypatch):
    sizes, allocate = [], staging.allocate
    monkeypatch.setattr(
        staging, "allocate", lambda size, **named: sizes.append(size) or allocate(size, **named)
    )
    for step in range(5):
        manager.save(step, state_of(step, frozen=False), wait=False)
    manager.wait()
    assert len(list(filter(None, sizes))) == 1
    for step in range(5):
        assert_same(manager.restore(step), state_of(step, frozen=False))


@pytest.mark.parametrize("call", ["wait", "close", "save"])
def test_a_failure_surfaces_once(manager, requests, call, caplog):
    def refuse(kind, name):
        if "00001/shard" in name and kind == "put":
            raise PermissionError("no")

    requests.before = refuse
    manager.save(1, state_of(1), wait=False)
    with pytest.raises(PermissionError, match="background save of step 1"):
        getattr(manager, call)(*[2, 2] * (call == "save"))
    assert "step 1" in caplog.text
    manager.save(3, 3, wait=False)
    manager.wait()
    assert manager.steps() == [2] * (call == "save") + [3]
    assert not background._unraised


@pytest.mark.parametrize("wait", [False, True])
def test_a_failure_costs_no_later_step_and_hides_no_later_failure(manager, requests, wait):
    def refuse(kind, name):
        if kind == "put" and "00002/" not in name and name.endswith("manifest.json"):
            raise PermissionError(name)

    requests.before = refuse
    manager.save(1, 1, wait=False)
    with pytest.raises(PermissionError, match=r"(?s)00001/.*Step 2 .* saved all the same"):
        manager.save(2, 2, wait=wait)
    assert manager.restore() == 2
    manager.save(3, 3, wait=False)
    with pytest.raises(PermissionError, match="00004/" if wait else "00003/"):
        manager.save(4, 4, wait=wait)
    with pytest.raises(PermissionError, match="00003/" if wait else "00004/"):
        manager.wait()


EXITING = """
    import atexit, multiprocessing, sys, threading, numpy, warmfs
    from warmfs.checkpoint.save import Attempt

    def save():
        warmfs.checkpoint.CheckpointManager(sys.argv[1]).save(1, [numpy.ones(10**7 // 4)], wait=False)

    def begin_at_exit(attempt, begin=Attempt.begin):
        threading.main_thread().join()
        begin(attempt)

    atexit.register(print, "the last handler")
    if sys.argv[2] == "atexit":
        atexit.register(save)
    else:
        Attempt.begin = begin_at_exit
        if sys.argv[2] == "main":
            save()
        else:
            (child := multiprocessing.get_context("fork").Process(target=save)).start()
            child.join()
            sys.exit(child.exitcode)
"""


@pytest.mark.parametrize("where", ["main", "child", "atexit"])
def test_a_normal_exit_waits(tmp_path, where):
    result = run_python(EXITING, tmp_path, where)
    assert (result.returncode, result.stderr) == (0, "")
    assert CheckpointManager(tmp_path).restore()[0].sum() == 10**7 // 4


@pytest.mark.parametrize("where", ["main", "child", "atexit"])
def test_a_failure_that_nobody_collected_is_the_exit_status(tmp_path, where):
    CheckpointManager(tmp_path).save(1, 0)
    result = run_python(EXITING, tmp_path, where)
    assert "FileExistsError" in result.stderr
    assert (result.returncode, result.stdout) == (1, "the last handler\n")


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("atexit.register(manager.close)", 1),
        ("weakref.finalize(manager, manager.wait)", 1),
        ("with contextlib.suppress(FileExistsError): manager.wait()", 0),
    ],
)
def test_a_failure_that_only_an_exit_handler_collects_is_the_exit_status(tmp_path, ending, status):
    CheckpointManager(tmp_path).save(1, 0)
    script = f"""
        import atexit, contextlib, sys, weakref, warmfs
        (manager := warmfs.checkpoint.CheckpointManager(sys.argv[1])).save(1, 1, wait=False)
        {ending}
    """
    assert run_python(script, tmp_path).returncode == status


def test_a_forked_child_does_not_wait_for_its_parents_save(manager, gate, requests):
    manager.save(1, state_of(1), wait=False)

    def child():
        requests.before = None
        manager.close()
        manager.save(2, state_of(2), wait=False)
        assert_same(manager.restore(), state_of(2))

    start_fork(child)()
    gate.set()
    assert_same(manager.restore(), state_of(1))


def test_threads_take_turns_with_the_staged_copy(connect):
    manager = connect()
    in_threads(4, lambda each: manager.save(1, [np.full(50_000, each)] * 2, wait=False, overwrite=True))
    manager.wait()
    assert len(set(manager.restore()[0])) == 1


def test_an_evaluator_sees_each_new_step(connect, clock, monkeypatch):
    trainer, sleep, due = connect(), clock.sleep, {10: 3, 20: 4, 75: 5, 200: 6}

    def training(seconds):
        sleep(seconds)
        if step := due.get(clock.now_seconds()):
            trainer.save(step, step)

    monkeypatch.setattr(clock, "sleep", training)
    trainer.save(1, 1)
    trainer.save(2, 2)
    assert list(connect().new_steps(after=1, timeout="1m")) == [2, 3, 4, 5]
    assert clock.now_seconds() == 135
    assert next(connect().new_steps(after=5)) == 6
    assert list(connect().new_steps(timeout=0)) == [1, 2, 3, 4, 5, 6]
    with pytest.raises(ValueError, match="poll_seconds"):
        connect().new_steps(poll_seconds=0)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("at", ["put", "list_page", "commit"])
def test_a_save_in_the_middle_of_another_completes_and_so_does_that_one(connect, requests, step, at):
    def interrupt(kind, name):
        if kind == at or (at == "commit" and kind == "put" and name.endswith("manifest.json")):
            requests.after = None
            manager.save(step, state_of(9, frozen=False), wait=False)

    manager, requests.after = connect(max_concurrency=1, keep_last=1), interrupt
    manager.save(1, state_of(1, frozen=False))
    assert_same(manager.restore(step), state_of(9, frozen=False))
    assert_same(manager.restore(1), state_of(9 if step == 1 else 1, frozen=False))


def test_a_handlers_error_while_the_thread_starts_does_not_save_twice(manager, monkeypatch):
    start = threading.Thread.start

    def start_and_be_interrupted(thread):
        monkeypatch.undo()
        start(thread)
        thread.join()
        raise RuntimeError("a worker died")

    monkeypatch.setattr(threading.Thread, "start", start_and_be_interrupted)
    with pytest.raises(RuntimeError, match="a worker died"):
        manager.save(1, 1, wait=False)
    manager.wait()
    assert manager.steps() == [1]
