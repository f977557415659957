"""Savers and retention, paused and killed at each other's worst moments."""

import contextlib
import functools
import itertools
import os
import random
import threading

import pytest

from tests.checkpoint.states import assert_tidy
from tests.helpers import WAIT
from warmfs.checkpoint import CheckpointManager


class Died(BaseException):
    pass


class Scheduler:
    """Runs each process on a thread, and lets one of them make one request at a time."""

    def __init__(self, requests, processes):
        self._turns = [threading.Semaphore(0) for _ in processes]
        self._paused = threading.Semaphore(0)
        self._own = threading.local()
        self.alive, self.killed, self.errors = set(range(len(processes))), set(), []
        self.next_request = {}
        requests.before = self._pause
        for number, process in enumerate(processes):
            threading.Thread(target=self._run, args=(number, process), daemon=True).start()
            assert self._paused.acquire(timeout=WAIT)

    def advance(self, number):
        self._turns[number].release()
        assert self._paused.acquire(timeout=WAIT)

    def finish(self, number):
        while number in self.alive:
            self.advance(number)

    def _pause(self, kind, name):
        if (number := getattr(self._own, "number", None)) is None:
            return
        if number not in self.killed:
            self.next_request[number] = kind, name.rpartition("/")[2]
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


@pytest.mark.parametrize("dies", [False, True], ids=["lives", "dies"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_saver_commits_at_each_point_of_being_cleared(connect, requests, fs, root, clock, overwrite, dies):
    outcomes = set()
    for position in itertools.count():
        slow, trainer = (connect(f"/{position}", keep_every=1, max_concurrency=1) for _ in range(2))
        if overwrite:
            slow.save(1, b"old")
        acknowledged = []

        def save_slowly(slow=slow, acknowledged=acknowledged):
            with contextlib.suppress(OSError):
                acknowledged.append(slow.save(1, b"new", overwrite=overwrite))

        scheduler = Scheduler(requests, [save_slowly, functools.partial(trainer.save, 2, b"next")])
        while scheduler.next_request[0] != ("put", "manifest.json"):
            scheduler.advance(0)
        clock.sleep(10**6)
        for _ in range(position):
            scheduler.advance(1)
        is_last = 1 not in scheduler.alive
        scheduler.advance(0)
        scheduler.killed |= {0} if dies else set()
        scheduler.finish(0)
        scheduler.finish(1)
        assert scheduler.errors == []
        found = trainer.restore(1) if 1 in trainer.steps() else None
        assert found in [b"new", b"old" if overwrite else None][: 1 if acknowledged else 2]
        outcomes.add(found)
        clock.sleep(10**6)
        trainer.save(3, b"last")
        assert_tidy(fs, f"{root}/{position}", trainer.steps())
        if is_last:
            break
    assert len(outcomes) == 2


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 60), marks=pytest.mark.full)], ids=str)
def test_savers_and_retention_in_any_order(connect, requests, fs, root, clock, seeds):
    for seed in seeds:
        interleave(connect, requests, fs, root, clock, seed)


def interleave(connect, requests, fs, root, clock, seed):
    generator, at, acknowledged = random.Random(seed), f"/{seed}", {}
    created = set()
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
                    assert step not in created
                    created.add(step)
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


@pytest.mark.parametrize("paused", ["the rewind", "the job before it"])
def test_a_rewind_and_a_job_that_outlives_it(connect, requests, paused):
    for position in itertools.count():
        slow, quick = (connect(f"/{position}", keep_last=1, max_concurrency=1) for _ in range(2))
        quick.save(6, b"old")

        def save_slowly(slow=slow):
            with contextlib.suppress(OSError, ValueError):
                slow.save(5, b"slow", rewind=True) if paused == "the rewind" else slow.save(7, b"slow")

        scheduler = Scheduler(requests, [save_slowly])
        for _ in range(position):
            scheduler.advance(0)
        if not scheduler.alive:
            break
        had_committed = quick.restore() == b"slow" or 5 in quick.steps()
        quick.save(5, b"quick", rewind=True)
        if paused == "the rewind":
            quick.save(6, b"quick")
        scheduler.finish(0)
        assert scheduler.errors == []
        assert quick.restore() in [b"quick", b"slow"][: 1 if had_committed else 2]
    assert position > 10


def test_a_pass_that_sees_a_rewound_runs_new_step_leaves_it(connect, requests):
    slow, quick = (connect(keep_last=1, max_concurrency=1) for _ in range(2))
    slow.save(10, b"old")

    def rewind(kind, name):
        if kind == "list_page" and name.endswith("00010/"):
            requests.before = None
            quick.save(5, b"new", rewind=True)
            quick.save(10, b"new")

    requests.before = rewind
    slow.save(20, b"old")
    assert (quick.steps(), quick.restore()) == ([10], b"new")


def test_a_loser_whose_hidden_manifest_was_swept_hears_that_it_lost(tmp_path, monkeypatch):
    link = os.link

    def link_too_late(source, target):
        if target.endswith("manifest.json"):
            monkeypatch.undo()
            CheckpointManager(tmp_path, keep_last=1).save(1, b"winner")
        link(source, target)

    monkeypatch.setattr(os, "link", link_too_late)
    with pytest.raises(FileExistsError):
        CheckpointManager(tmp_path).save(1, b"loser")
    assert CheckpointManager(tmp_path).restore() == b"winner"
