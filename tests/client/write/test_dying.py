"""Files that are still open when their thread or process ends."""

import gc
import gzip
import subprocess
import sys
import threading

import pytest

import warmfs
from tests.helpers import WAIT, start_fork

PRELUDE = """
import atexit, multiprocessing, os, signal, sys, threading, warmfs

def begin(name):
    file = warmfs.open(f"{sys.argv[1]}/{name}", "w", compression="infer")
    file.write("ha")
    return file

def terminate():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.raise_signal(signal.SIGTERM)

def work(ending, prefix=""):
    global kept
    kept, local, packed = begin(f"{prefix}global"), begin(f"{prefix}local"), begin(f"{prefix}packed.gz")
    try:
        exec(ending)
    finally:
        saved = begin(f"{prefix}saved")
"""
# fsspec imports warmfs as the first file is opened.
LATE_PRELUDE = PRELUDE.replace(", warmfs", ", fsspec").replace("warmfs.", "fsspec.filesystem('warmfile').")
NAMES = ["global", "local", "packed.gz"]


@pytest.fixture
def run_program(tmp_path):
    """Gives the names of the files that it has written, and how many discards it has logged."""

    def run(script, prelude=PRELUDE):
        (tmp_path / "main.py").write_text(prelude + script)
        (folder := tmp_path / "files").mkdir()
        command = [sys.executable, tmp_path / "main.py", folder]
        errors = subprocess.run(command, capture_output=True, text=True, timeout=WAIT).stderr
        for path in folder.iterdir():
            assert (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()) == b"ha"
        assert "Exception ignored" not in errors
        return sorted(path.name for path in folder.iterdir()), errors.count("Nothing was written")

    return run


@pytest.mark.parametrize("ending", ["1 / 0", "terminate()"])
def test_a_program_that_an_exception_ends_publishes_only_what_it_began_afterwards(run_program, ending):
    script = f"""
atexit.register(begin("closed at exit").close)
atexit.register(lambda: begin("begun at exit"))
work({ending!r})
"""
    assert run_program(script) == (["begun at exit", "saved"], 4)


@pytest.mark.parametrize(
    ("ending", "is_written"),
    [("sys.exit(0)", True), ("sys.exit(len([]))", True), ("raise SystemExit", True), ("sys.exit(1)", False)],
)
def test_a_script_may_end_with_an_exit_of_its_own(run_program, ending, is_written):
    assert run_program(f"file = begin('a'); {ending}") == ((["a"], 0) if is_written else ([], 1))


def test_an_exit_that_answers_an_exception_is_no_good_ending(run_program):
    script = """
try:
    work("1 / 0")
except ZeroDivisionError as error:
    sys.exit(str(error))
"""
    assert not set(run_program(script)[0]) & set(NAMES)


def test_the_first_file_may_be_a_workers_emergency_save(run_program):
    script = """
import concurrent.futures

with concurrent.futures.ThreadPoolExecutor() as pool:
    try:
        1 / 0
    finally:
        for file in list(pool.map(begin, "ab")):
            pool.submit(file.close)
"""
    assert run_program(script) == (["a", "b"], 0)


def test_a_finalizer_may_use_a_queue_as_the_interpreter_ends(run_program):
    script = """
import queue

class Recorder:
    def __init__(self):
        self.orders, self.file = queue.Queue(), open(f"{sys.argv[1]}/local", "w")

    def __del__(self):
        self.orders.put(None)
        self.orders.get()
        self.file.write("ha")
        self.file.close()

recorder = Recorder()
begin("a").close()
try:
    1 / 0
finally:
    recorder.orders.put(None)
"""
    assert run_program(script) == (["a", "local"], 0)


def test_a_thread_that_outlives_a_failed_program_finishes_its_file(run_program):
    script = """
def finish(file):
    threading.main_thread().join()
    file.write("")
    file.close()

threading.Thread(target=finish, args=[begin("a")]).start()
1 / 0
"""
    assert run_program(script) == (["a"], 0)


@pytest.mark.parametrize(
    ("ending", "result"),
    [("pass", (["a"], 0)), ("sys.exit(0)", (["a"], 0)), ("1 / 0", ([], 1)), ("terminate()", ([], 1))],
)
def test_a_thread_that_a_failed_program_has_fed_publishes_nothing(run_program, ending, result):
    script = f"""
import queue

def consume():
    with begin("a") as file:
        is_open.set()
        threading.main_thread().join()
        file.writelines(iter(lines.get, None))

lines, is_open = queue.Queue(), threading.Event()
threading.Thread(target=consume).start()
is_open.wait()
try:
    {ending}
finally:
    lines.put(None)
"""
    assert run_program(script) == result


def test_a_program_that_has_caught_its_feeders_exception_may_fail_later(run_program):
    script = """
import queue

def consume(file):
    with file:
        threading.main_thread().join()
        lines.get()

lines = queue.Queue()
threading.Thread(target=consume, args=[begin("a")]).start()
try:
    try:
        1 / 0
    finally:
        lines.put(None)
except ZeroDivisionError:
    sys.exit(1)
"""
    assert run_program(script) == (["a"], 0)


@pytest.mark.parametrize(("token", "result"), [("None", (["a"], 0)), ("''", ([], 1))])
def test_a_queue_may_have_been_in_use_before_the_first_file(run_program, token, result):
    """With `None` it is a semaphore, whose token is returned. With text it is a stream that `None` ends."""
    script = f"""
import queue

def work():
    with file:
        for _ in iter(items.get, None):
            pass
        items.put(None)

items = queue.Queue()
items.put({token})
if {token} is None:
    items.get()
file = begin("a")
(thread := threading.Thread(target=work)).start()
try:
    1 / 0
finally:
    items.put(None)
    thread.join()
"""
    assert run_program(script) == result


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_multiprocessing_publishes_only_if_it_ends_well(run_program, method):
    script = f"""
if __name__ == "__main__":
    for prefix, ending in [("good ", "pass"), ("failed ", "1 / 0"), ("stopped ", "terminate()")]:
        multiprocessing.get_context({method!r}).Process(target=work, args=[ending, prefix]).start()
"""
    written = ["failed saved", *(f"good {name}" for name in [*NAMES, "saved"]), "stopped saved"]
    assert run_program(script) == (written, 6)


def test_a_child_that_exits_by_choice_loses_no_file_of_any_kind(run_program):
    script = """
def leave():
    ours, local = begin("ours"), open(f"{sys.argv[1]}/local", "w")
    local.write("ha")
    sys.exit(0)

multiprocessing.get_context("fork").Process(target=leave).start()
"""
    assert run_program(script) == (["local", "ours"], 0)


def test_a_childs_thread_may_open_the_first_file_after_the_target_has_returned(run_program):
    script = """
def late():
    global kept
    threading.main_thread().join()
    kept = begin("a")

multiprocessing.get_context("fork").Process(target=lambda: threading.Thread(target=late).start()).start()
"""
    assert run_program(script) == (["a"], 0)


def test_a_daemon_thread_that_is_stopped_inside_a_with_block_publishes_nothing(run_program):
    script = """
def write():
    with begin("a.gz"):
        is_inside.set()
        threading.Event().wait()

is_inside = threading.Event()
threading.Thread(target=write, daemon=True).start()
is_inside.wait()
"""
    assert run_program(script) == ([], 1)


def test_a_forked_child_that_dies_publishes_nothing(tmp_path):
    def work():
        file = warmfs.open(tmp_path / "a", "wb")
        file.write(b"ha")
        raise ValueError

    with pytest.raises(AssertionError, match="the child failed"):
        start_fork(work)()
    assert not list(tmp_path.iterdir())


@pytest.fixture
def die_after(monkeypatch):
    """Calls a function on a thread that an exception then ends."""

    def run(work, error=ValueError):
        def target():
            result = work()
            raise error(type(result))

        reported = []
        monkeypatch.setattr(threading, "excepthook", lambda failure: reported.append(failure.exc_type))
        (thread := threading.Thread(target=target)).start()
        thread.join()
        assert reported == [error]

    return run


@pytest.mark.parametrize("error", [ValueError, SystemExit])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_thread_that_dies_publishes_nothing(make_fs, root, die_after, caplog, error, compression):
    def begin():
        file = make_fs().open(f"{root}/a", "w", compression=compression)
        file.write("ha")
        return file

    die_after(begin, error)
    gc.collect()
    assert make_fs().ls(root) == []
    assert caplog.text.count(f"its thread ended with {error.__name__}") == 1


def test_whoever_closes_the_file_of_a_dead_thread_is_told(make_fs, root, die_after):
    files = []
    die_after(lambda: files.append(make_fs().open(f"{root}/a", "wb")))
    with pytest.raises(OSError, match="its thread ended with ValueError"):
        files[0].close()


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_file_that_was_lent_to_a_dying_thread_is_written_only_if_closed(
    make_fs, root, die_after, is_closed
):
    files = [make_fs().open(f"{root}/a", "wb")]
    die_after(lambda: files[0].write(b"ha"))
    if is_closed:
        files[0].close()
    files.clear()
    assert make_fs().exists(f"{root}/a") == is_closed


def test_threads_that_die_or_never_finish_publish_nothing_but_a_pool_catches_exceptions(run_program):
    script = """
import _thread, concurrent.futures, time

def job(name, fails=True):
    file = begin(name)
    assert not fails

def raw():
    global kept
    kept = begin("raw global")
    has_begun.release()
    job("raw local")

def endless():
    file = begin("daemon")
    has_begun.release()
    threading.Event().wait()

pool = multiprocessing.get_context("fork").Pool(1)
for name in ["good", "failed"]:
    pool.apply_async(job, [name, name == "failed"])
pool.close()
pool.join()

has_begun, sys.unraisablehook = threading.Semaphore(0), lambda _: None
_thread.start_new_thread(raw, ())
_thread.start_new_thread(lambda: (job("raw good", False), has_begun.release()), ())
has_begun.acquire()
has_begun.acquire()
while _thread._count():
    time.sleep(0)
threading.Thread(target=endless, daemon=True).start()
has_begun.acquire()
future = concurrent.futures.ThreadPoolExecutor().submit(job, "kept by its future")
future.exception()
"""
    assert run_program(script) == (["failed", "good", "kept by its future", "raw good"], 3)


@pytest.mark.parametrize(
    ("ending", "is_written"),
    [
        ("sys.exit(main(0))", True),
        ("sys.exit(main(1))", False),
        ("raise SystemExit(main('no'))", False),
        ("sys.exit((lambda: main(0))())", True),
        ("sys.exit((lambda: main(1))())", False),
        ("sys.exit((lambda: int(main(0)))())", True),
        ("sys.exit((lambda: main(0, lambda _: 1 / 0))())", False),
        ("sys.exit(main(0) or 0)", True),
        ("sys.exit(main(0, lambda _: exec('raise SystemExit(1)')) or 0)", False),
        ("main(0, exit)", True),
        ("main(0, lambda _: quit(1))", False),
        ("import asyncio\nasync def run(): main(0, lambda _: sys.exit())\nasyncio.run(run())", True),
        ("import asyncio\nasync def run(): main(0, lambda _: 1 / 0)\nasyncio.run(run())", False),
        ("run_app(0)", True),
        ("run_app(2)", False),
        ("run_command(0)", True),
        ("run_command(1)", False),
    ],
)
def test_the_status_of_an_exit_decides_at_any_depth(run_program, ending, is_written):
    script = f"""
def main(status, leave=int):
    global kept
    kept, local = begin("global"), begin("local")
    atexit.register(begin("closed at exit").close)
    leave(0)
    return status

def run_app(status):
    try:
        sys.exit(main(status))
    finally:
        sys.stdout.flush()

def run_command(status):
    def leave(_):
        try:
            raise RuntimeError
        except RuntimeError:
            sys.exit(status)

    main(0, leave)

{ending}
"""
    assert run_program(script) == ((["closed at exit", "global", "local"], 0) if is_written else ([], 3))


MAIN = """
import contextlib
STATUS = {status}

def main(status):
    global kept
    kept = begin("a")
    {body}

sys.exit(main(STATUS))
"""
either_status = pytest.mark.parametrize(("status", "result"), [(0, (["a"], 0)), (2, ([], 1))])


@either_status
def test_a_tracker_may_have_hooked_exit_before_warmfs_is_imported(run_program, status, result):
    hook = """
import sys

class Hooks:
    def exit(self, code=0, original=sys.exit):
        original(code)

sys.exit = Hooks().exit
"""
    assert run_program(MAIN.format(status=status, body="return int(status)"), hook + PRELUDE) == result


def test_a_task_may_start_its_feeder_before_it_opens_the_first_file(run_program):
    script = """
import asyncio

async def feed(lines):
    try:
        1 / 0
    finally:
        lines.put_nowait(None)

async def main():
    feeder = asyncio.create_task(feed(lines := asyncio.Queue()))
    with begin("a"):
        await lines.get()
        feeder.exception()

asyncio.run(main())
"""
    assert run_program(script) == (["a"], 0)


@either_status
def test_a_script_may_have_imported_exit_before_warmfs(run_program, status, result):
    script = MAIN.format(status=status, body="exit(status)")
    assert run_program(script, f"from sys import exit\n{PRELUDE}") == result


@either_status
@pytest.mark.parametrize("body", ["return 1 if status else 0", "return int(status)"])
def test_main_may_work_out_its_status(run_program, body, status, result):
    assert run_program(MAIN.format(status=status, body=body)) == result


@either_status
@pytest.mark.parametrize(
    "body",
    [
        "return STATUS",
        "with contextlib.nullcontext(): return status",
        "try: return status\n    finally: sys.stdout.flush()",
        "try: 1 / 0\n    except ZeroDivisionError as error: return status",
    ],
)
def test_the_status_of_main_decides_though_warmfs_is_imported_inside_it(run_program, body, status, result):
    assert run_program(MAIN.format(status=status, body=body), LATE_PRELUDE) == result


@pytest.mark.parametrize(("status", "result"), [("len([])", (["a"], 0)), ("len([0])", ([], 1))])
def test_the_result_of_a_main_task_may_be_the_status(run_program, status, result):
    script = f"""
import asyncio

async def main():
    global kept
    kept = begin("a")
    return {status}

sys.exit(asyncio.run(main()))
"""
    assert run_program(script) == result


def test_an_exit_from_a_signal_handler_of_asyncio_publishes_nothing(run_program):
    script = """
import asyncio

async def main():
    file = begin("a")
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: sys.exit(0))
    signal.raise_signal(signal.SIGTERM)
    await asyncio.Event().wait()

asyncio.run(main())
"""
    assert run_program(script) == ([], 1)


def test_an_exit_that_was_caught_hides_no_later_failure(run_program):
    script = """
def fail(error):
    try:
        sys.exit(0)
    except SystemExit:
        pass
    raise error

def main(name, error):
    file = begin(name)
    fail(error)

multiprocessing.get_context("fork").Process(target=main, args=["child", ValueError]).start()
main("parent", SystemExit(1))
"""
    assert run_program(script) == ([], 2)


REPLACED_EXIT = """
def fail():
    raise ValueError

def main(handler, ending):
    global kept
    kept, local = begin(f"{ending} {handler} global"), begin(f"{ending} {handler} local")
    exec(f"try:\\n try: sys.exit(0)\\n {handler}: {ending}\\nfinally: pass")
"""


def test_a_child_whose_exit_gives_way_to_a_failure_publishes_nothing(run_program):
    script = """
def leave():
    raise SystemExit(1)

for ending in ["raise ValueError", "fail()", "sys.exit(1)", "leave()", "sys.exit(0)", "raise"]:
    for handler in ["except SystemExit", "finally"]:
        multiprocessing.get_context("fork").Process(target=main, args=[handler, ending]).start()
"""
    written, discards = run_program(REPLACED_EXIT + script)
    endings = [name.partition(" except")[0].partition(" finally")[0] for name in written]
    assert (endings, discards) == (["raise"] * 4 + ["sys.exit(0)"] * 4, 16)


@pytest.mark.parametrize(
    ("handler", "ending", "is_written"),
    [
        ("except SystemExit", "raise SystemExit(1)", False),
        pytest.param("finally", "sys.exit(1)", False, marks=pytest.mark.full),
        pytest.param("except SystemExit", "exit(1)", False, marks=pytest.mark.full),
        pytest.param("except SystemExit", "fail()", False, marks=pytest.mark.full),
        pytest.param("except SystemExit", "raise", True, marks=pytest.mark.full),
        pytest.param("except KeyboardInterrupt", "exit(1)", True, marks=pytest.mark.full),
        pytest.param("except Exception", "raise SystemExit(1)", True, marks=pytest.mark.full),
    ],
)
def test_a_program_whose_exit_gives_way_to_a_failure_publishes_nothing(
    run_program, handler, ending, is_written
):
    written, discards = run_program(f"{REPLACED_EXIT}main{handler, ending}")
    assert (len(written), discards) == ((2, 0) if is_written else (0, 2))


@pytest.mark.parametrize(("ending", "written"), [("1 / 0", ["begun at exit"]), ("", ["a", "begun at exit"])])
def test_fsspecs_local_copy_is_closed_at_exit_by_the_same_rule(run_program, ending, written):
    script = f"""
import fsspec
cached = fsspec.filesystem("simplecache", target_protocol="warmfile", cache_storage=sys.argv[1] + "-copies")

def begin(name):
    file = cached.open(f"{{sys.argv[1]}}/{{name}}", "wb")
    file.write(b"ha")
    return file

atexit.register(begin("a").close)
atexit.register(lambda: begin("begun at exit").close())
{ending}
"""
    assert run_program(script) == (written, 2 - len(written))
