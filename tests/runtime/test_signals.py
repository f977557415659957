"""A signal handler may use warmfs, wherever it has interrupted it."""

import contextlib
import functools
import itertools
import logging
import random
import signal
import sys

import numpy as np
import pytest

import warmfs
from tests.checkpoint.states import assert_same
from tests.helpers import random_bytes, start_fork
from warmfs.cache.metadata import MetadataCache
from warmfs.checkpoint import CheckpointManager, background
from warmfs.runtime import signals

DATA = random_bytes(200)


def signalled_all_along(work, handle, times=12, before=list):
    """Runs `work` so many times, each with one signal at another call or return. A hang fails the child."""

    def run_once(point):
        events = itertools.count()

        def interrupt(frame, event, argument):
            is_ours = frame.f_globals.get("__name__", "").startswith("warmfs")
            if event in ("call", "c_return") and is_ours and next(events) == point:
                signal.raise_signal(signal.SIGUSR1)

        before()
        sys.setprofile(interrupt)
        try:
            work()
        finally:
            sys.setprofile(None)
        return next(events)

    def handler(number, frame):
        handle()
        handled.append(number)

    def child():
        signal.signal(signal.SIGUSR1, handler)
        run_once(None)
        count = run_once(None)
        for point in random.Random(0).sample(range(count), min(times, count)):
            run_once(point)
        assert handled

    handled = []
    start_fork(child)()


@pytest.fixture(params=["memory", "file"])
def url(request, root, tmp_path):
    return f"warm+memory:/{root}" if request.param == "memory" else f"warm+file://{tmp_path}"


@pytest.fixture
def options(tmp_path_factory):
    """Few slots, and many blocks and parts."""
    sizes = {"max_concurrency": 2, "cache_block_size": 16, "cache_bytes": 128, "part_size": 64}
    return sizes | {"metadata_ttl": 60, "cache_dir": tmp_path_factory.mktemp("cache")}


@pytest.mark.parametrize("call", ["cat", "read"])
def test_files_in_a_handler(url, options, call):
    fs, counter = warmfs.filesystem(url.partition(":")[0], **options), itertools.count()

    def read():
        with fs.open(f"{url}/a") as file:
            return b"".join(iter(lambda: file.read(16), b""))

    def work():
        fs.pipe(f"{url}/a", DATA)
        assert (read() if call == "read" else fs.cat(f"{url}/a")) == DATA
        stale = written[:-1]
        assert fs.cat(f"{url}/b") not in stale

    def handle():
        assert read() == fs.cat(f"{url}/a") == DATA
        with fs.open(f"{url}/b", "wb") as file:
            file.write(new := DATA + bytes(next(counter)))
        warmfs.copy(f"{url}/b", f"{url}/c", source_options=options, target_options=options)
        assert fs.cat(f"{url}/c") == new
        written.append(new)

    written = [b""]
    fs.pipe({f"{url}/a": DATA, f"{url}/b": b""})
    signalled_all_along(work, handle)


def test_a_handler_finishes_files_that_were_open_before(url, options):
    fs, files = warmfs.filesystem(url.partition(":")[0], **options), []

    def open_files():
        files[:] = fs.open(f"{url}/a"), fs.open(f"{url}/log", "wb")
        files[1].write(b"begun")

    def work():
        with fs.open(f"{url}/a") as file:
            assert b"".join(iter(lambda: file.read(16), b"")) == DATA

    def handle():
        with files[0] as reader, files[1] as log:
            log.write(reader.read())
        assert fs.cat(f"{url}/log") == b"begun" + DATA

    fs.pipe(f"{url}/a", DATA)
    signalled_all_along(work, handle, before=open_files)


@pytest.mark.parametrize("call", ["write", "close"])
def test_a_handler_cannot_cut_into_a_write_of_the_same_file(url, options, call):
    fs, files = warmfs.filesystem(url.partition(":")[0], **options), []

    def work():
        with fs.open(f"{url}/a", "wb") as file, contextlib.suppress(ValueError):  # It was closed before.
            files.append(file)
            file.write(DATA)
        assert fs.cat(f"{url}/a") in (DATA, b"!" + DATA, DATA + b"!", b"")

    def handle():
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            files[-1].write(b"!") if call == "write" else files[-1].close()

    signalled_all_along(work, handle, times=40)


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("call", ["save", "background", "restore"])
def test_an_emergency_save(url, options, monkeypatch, call, ahead):
    monkeypatch.setattr(background, "_STALL_SECONDS", 0.05)
    manager, steps = CheckpointManager(url, keep_last=3, **options), [0]

    def state_of(step):
        return [np.ones(20), np.full(20, step)]

    def work():
        steps.append(step := steps[-1] + 2)
        try:
            manager.save(step, state_of(step), wait=call != "background", overwrite=not ahead)
            manager.wait()
        except ValueError:  # The signal came before the save had begun.
            assert manager.latest_step() == step + 1
        if call == "restore":
            state = manager.restore()
            assert_same(state, state_of(int(state[1][0])))

    def handle():
        manager.save(step := steps[-1] + ahead, state_of(step), wait=False, overwrite=not ahead)
        manager.close()
        assert_same(manager.restore(), state_of(step))

    signalled_all_along(work, handle, times=5)


def test_a_handler_is_known_however_it_is_written(make_fs, root):
    def note():
        seen.append(signals.count_interrupted())

    def deletes(number, frame):
        del number, frame
        note()

    def uninstalls(*given):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        note()

    class Raises(logging.Handler):
        def emit(self, record):
            note()
            signal.raise_signal(signal.SIGUSR1)

    def child():
        for handler in (deletes, uninstalls, functools.partial(lambda extra, *_: note(), 1)):
            signal.signal(signal.SIGUSR1, handler)
            Raises().handle(logging.makeLogRecord({}))
        signal.raise_signal(signal.SIGUSR1)
        assert seen == [0, 1] * 3 + [0]

    seen = []
    start_fork(child)()


def test_a_handler_may_forget_an_answer_at_any_point_of_its_use():
    cache, is_forgotten = MetadataCache(60, warmfs.FakeClock(0)), []

    def before():
        is_forgotten.clear()
        tickets[:] = [cache.ticket()]

    def work():
        cache.put(tickets[0], [("a", (1,)), ("b", (2,))])
        cache.get("a")
        cache.forget_under("c/")
        assert not is_forgotten or cache.get("a") is None

    def handle():
        cache.forget(["a", "b"])
        is_forgotten.append(True)

    tickets = []
    signalled_all_along(work, handle, times=1000, before=before)
