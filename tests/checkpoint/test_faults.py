"""A failure at every request of a save and its retention pass, in turn."""

import itertools
import threading

import pytest

from tests.checkpoint.states import assert_same, assert_tidy, state_of
from tests.helpers import WAIT
from warmfs.runtime import background
from warmfs.runtime.loop import run

pytestmark = pytest.mark.usefixtures("small_pieces")

# With what the last step holds before and after, and the steps that must last through it.
SAVES = {
    "next": ({"step": 4}, (3, 9), {2, 3}),
    "overwrite": ({"step": 3, "overwrite": True}, (3, 9), {2, 3}),
    "rewind": ({"step": 1, "rewind": True}, (3, 9), set()),
}


class Failing:
    def __init__(self, fault, position):
        self.count = 0
        self._position = position
        self._is_late = fault in ("lost reply", "death after")
        self._is_fatal = fault.startswith("death")
        self._error = KeyboardInterrupt if fault == "interrupt" else ConnectionError

    def before(self, kind, name):
        self.count += 1
        past = self.count - 1 - self._position
        if (past == 0 and not self._is_late) or (past > 0 and self._is_fatal):
            raise self._error

    def after(self, kind, name):
        if self._is_late and self.count - 1 == self._position:
            raise self._error


@pytest.mark.parametrize(
    "fault",
    [
        "refused",
        "lost reply",
        pytest.param("death before", marks=pytest.mark.full),
        "death after",
        "interrupt",
    ],
)
@pytest.mark.parametrize("save", SAVES)
def test_a_failure_at_every_request(connect, requests, fs, root, clock, save, fault):
    arguments, contents, lasting = SAVES[save]
    for step in (1, 2, 3):
        connect("/start", keep_last=3).save(step, state_of(step))
    start = {name.removeprefix(f"{root}/start"): fs.cat(name) for name in fs.find(f"{root}/start")}
    start[f"/step-00000000/shard-{'0' * 24}-00000.safetensors"] = b"abandoned"
    for position in itertools.count():
        at, options = f"/{position}", {"keep_last": 2, "keep_every": 2, "max_concurrency": 1}
        fs.pipe({root + at + name: data for name, data in start.items()})
        clock.sleep(10**6)
        failing = Failing(fault, position)
        requests.before, requests.after = failing.before, failing.after
        try:
            connect(at, skip_instance_cache=True, **options).save(state=state_of(9), **arguments)
            is_acknowledged = True
        except (ConnectionError, KeyboardInterrupt):
            is_acknowledged = False
        requests.before = requests.after = None

        survivor = connect(at, **options)
        latest = survivor.restore()
        assert latest["step"] in contents[is_acknowledged:]
        assert_same(latest, state_of(latest["step"]))
        assert lasting <= set(survivor.steps())
        for step in survivor.steps():
            survivor.verify(step)
        clock.sleep(10**6)
        survivor.save(5, state_of(5))
        assert_tidy(fs, root + at, survivor.steps())
        fs.rm(root + at, recursive=True)  # Every listing of the memory store passes over all its objects.
        if failing.count <= position:
            break
    assert is_acknowledged
    assert position > 20


def test_ctrl_c_leaves_the_clean_up_to_a_thread_if_the_store_stalls(manager, requests, fs, root, monkeypatch):
    monkeypatch.setattr(background, "_CLEAN_UP_SECONDS", 0)
    manager.save(1, state_of(1))
    before, has_recovered = fs.find(root), threading.Event()

    def interrupt_before_the_commit(kind, name):
        if kind == "list_page" and "step-00000002" in name and not has_recovered.is_set():
            raise KeyboardInterrupt
        if kind == "delete":
            assert has_recovered.wait(WAIT)

    requests.before = interrupt_before_the_commit
    with pytest.raises(KeyboardInterrupt):
        manager.save(2, state_of(2))
    assert fs.find(root) != before
    has_recovered.set()
    for task in list(background._background.clean_ups):
        run(task.done.wait())
    assert fs.find(root) == before
