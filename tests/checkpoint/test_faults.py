"""A failure at every request in turn, and processes that pause and die in seeded orders."""

import itertools
import random
import threading

import pytest

from tests.checkpoint.states import assert_same, assert_tidy, state_of
from tests.helpers import WAIT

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


@pytest.mark.parametrize("fault", ["refused", "lost reply", "death before", "death after", "interrupt"])
@pytest.mark.parametrize("save", SAVES)
def test_a_failure_at_every_request(connect, requests, fs, root, clock, save, fault):
    arguments, contents, lasting = SAVES[save]
    for position in itertools.count():
        at, options = f"/{position}", {"keep_last": 2, "keep_every": 2, "max_concurrency": 1}
        for step in (1, 2, 3):
            connect(at, keep_last=3).save(step, state_of(step))
        fs.pipe(f"{root}{at}/step-00000000/shard-{'0' * 24}-00000.safetensors", b"abandoned")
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
        if failing.count <= position:
            break
    assert is_acknowledged
    assert position > 20


class Died(BaseException):
    pass


class Scheduler:
    """Runs each process on a thread, and lets one of them make one request at a time."""

    def __init__(self, requests, processes):
        self._turns = [threading.Semaphore(0) for _ in processes]
        self._paused = threading.Semaphore(0)
        self._own = threading.local()
        self.alive, self.killed, self.errors = set(range(len(processes))), set(), []
        requests.before = self._pause
        for number, process in enumerate(processes):
            threading.Thread(target=self._run, args=(number, process), daemon=True).start()
            assert self._paused.acquire(timeout=WAIT)

    def advance(self, number):
        self._turns[number].release()
        assert self._paused.acquire(timeout=WAIT)

    def _pause(self, kind, name):
        if (number := getattr(self._own, "number", None)) is None:
            return
        if number not in self.killed:
            self._paused.release()
            self._turns[number].acquire()
        if number in self.killed:
            raise Died

    def _run(self, number, process):
        self._own.number = number
        try:
            process()
        except Died:
            pass
        except BaseException as error:
            self.errors.append(error)
        self.alive.remove(number)
        self._paused.release()


@pytest.mark.parametrize("seeds", [range(first, first + 20) for first in range(0, 60, 20)], ids=str)
def test_savers_and_retention_in_any_order(connect, requests, fs, root, clock, seeds):
    for seed in seeds:
        interleave(connect, requests, fs, root, clock, seed)


def interleave(connect, requests, fs, root, clock, seed):
    generator, at, acknowledged = random.Random(seed), f"/{seed}", {}
    policy = {"keep_last": generator.choice([1, 2]), "keep_every": 2, "max_concurrency": 1}
    observer = connect(at, **policy)
    observer.save(2, {"step": 2, "by": b"first"})

    def saver(name, steps, overwrite):
        manager = connect(at, **policy)

        def process():
            for step in steps:
                clock.sleep(10**6)
                try:
                    manager.save(step, {"step": step, "by": name}, overwrite=overwrite)
                except (OSError, ValueError):
                    continue
                if step % 2 == 0 and not overwrite:
                    assert step not in acknowledged
                acknowledged[step] = name

        return process

    plans = [(b"a", [2, 4], True), (b"b", [3, 4, 6], False), (b"c", [4, 5, 7], False)]
    scheduler = Scheduler(requests, [saver(*plan) for plan in plans])
    while scheduler.alive:
        number = generator.choice(sorted(scheduler.alive))
        if generator.random() < 0.05:
            scheduler.killed.add(number)
        for _ in range(generator.choice([1, 1, 2, 3, 8, 30])):
            if number in scheduler.alive:
                clock.sleep(10**4)
                scheduler.advance(number)
                steps = observer.steps()
                assert {2, *(step for step in acknowledged if step % 2 == 0)} <= set(steps), seed
                assert steps[-1] >= max(acknowledged, default=2), seed
                assert [observer.restore(step)["step"] for step in steps] == steps, seed
    requests.before = None
    assert scheduler.errors == []
    clock.sleep(10**6)
    observer.save(9, 9)
    assert_tidy(fs, root + at, observer.steps())
