"""Small files that go to the disk together."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest

from tests.helpers import WAIT
from warmfs import engine
from warmfs.runtime.cancellation import Cancelled
from warmfs.runtime.loop import current_task, pause, run
from warmfs.runtime.parallel import gather
from warmfs.runtime.syncing import sync_file

needs_engine = pytest.mark.skipif(not engine.IS_USED, reason="only the engine syncs files together")


@pytest.fixture
def paths(tmp_path):
    for number in range(20):
        (tmp_path / str(number)).write_bytes(b"1")
    return [str(tmp_path / str(number)) for number in range(20)]


def test_each_file_gets_its_own_error(paths):
    async def is_synced(path):
        try:
            await sync_file(path)
        except FileNotFoundError:
            return False
        return True

    for number in (0, 9, 19):
        os.unlink(paths[number])
    assert run(gather(is_synced, paths, 20)) == list(map(os.path.exists, paths))


@needs_engine
def test_files_that_are_ready_together_take_one_call(paths, monkeypatch):
    calls = []
    monkeypatch.setattr(engine.native, "sync_files", lambda given: calls.append(given) or [0] * len(given))
    monkeypatch.setattr("warmfs.runtime.syncing.sleep", take_a_turn)
    run(gather(sync_file, paths, 20))
    assert calls == [paths]


@needs_engine
def test_files_that_come_during_a_call_wait_for_it_and_take_the_next(paths, monkeypatch):
    def sync_files(given):
        calls.append(given)
        assert all_have_come.wait(WAIT)
        return [0] * len(given)

    async def sync(path):
        while path != paths[0] and not (calls and len(have_come) == paths.index(path)):
            await take_a_turn(0)
        have_come.append(path)
        if have_come == paths:
            all_have_come.set()
        await sync_file(path)

    calls, have_come, all_have_come = [], [], threading.Event()
    monkeypatch.setattr(engine.native, "sync_files", sync_files)
    monkeypatch.setattr("warmfs.runtime.syncing.sleep", take_a_turn)
    run(gather(sync, paths, 20))
    assert calls == [paths[:1], paths[1:]]


@needs_engine
def test_a_call_takes_few_descriptors_for_many_files(paths):
    script = """
import resource, sys, warmfs.engine
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
print(set(warmfs.engine.native.sync_files(sys.argv[1:] * 20)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, *paths], text=True) == "{0}\n"


@needs_engine
def test_a_file_is_synced_though_its_batch_is_cancelled(paths, monkeypatch):
    async def cancelled(seconds):
        await take_a_turn(seconds)
        raise Cancelled

    async def sync(path):
        with contextlib.suppress(Cancelled):
            await sync_file(path)

    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr("warmfs.runtime.syncing.sleep", cancelled)
    run(gather(sync, paths[:2], 2))
    assert synced == [os.stat(paths[1]).st_ino]


async def take_a_turn(seconds):
    current_task().wake()
    await pause()
