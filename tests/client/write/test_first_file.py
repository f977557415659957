"""Feeders that fail before their program has opened any file."""

import pytest

from tests.helpers import run_python

FIRST_FILE = """
import queue, sys, threading, warmfs

def feed(ending):
    try:
        pieces.put_nowait(b"ha")
        exec(ending)
    finally:
        pieces.put_nowait(None)

def consume():
    with warmfs.open(sys.argv[1], "wb") as file:
        file.writelines(iter(pieces.get_nowait, None))

def start(work):
    (thread := threading.Thread(target=work)).start()
    return thread

pieces, ending = queue.Queue(), sys.argv[2]
"""
EARLY_FEEDERS = {
    "thread": "start(lambda: feed(ending)).join(); start(consume)",
    "program": "start(lambda: threading.main_thread().join() or consume()); feed(ending)",
    "clean-up": """
is_fed = threading.Event()
worker = start(lambda: is_fed.wait() and consume())
try:
    feed(ending)
finally:
    is_fed.set()
    worker.join()
""",
    "job": """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(1) as pool:
    pool.submit(feed, ending), pool.submit(consume)
""",
    "pool imported later": """
from multiprocessing.pool import ThreadPool
(pool := ThreadPool(1)).apply_async(feed, [ending])
pool.apply(consume)
""",
    "asyncio imported later": """
import asyncio
async def call(work, *given):
    work(*given)
async def main():
    await asyncio.gather(call(feed, ending), call(consume))
pieces = asyncio.Queue()
asyncio.run(main())
""",
}


@pytest.mark.parametrize(("ending", "expected"), [("pass", b"ha"), ("1 / 0", b"old")])
@pytest.mark.parametrize("feeder", EARLY_FEEDERS)
def test_a_feeder_may_fail_before_the_first_file_is_opened(tmp_path, feeder, ending, expected):
    (path := tmp_path / "a").write_bytes(b"old")
    errors = run_python(FIRST_FILE + EARLY_FEEDERS[feeder], path, ending).stderr
    assert (path.read_bytes(), "Nothing was written" in errors) == (expected, expected == b"old")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("sys.exit(0)", b"ha"),
        ("sys.exit(1)", b"old"),
        ("import signal; signal.signal(15, lambda *_: sys.exit(0)); signal.raise_signal(15)", b"old"),
    ],
)
def test_the_program_may_exit_before_the_first_file_is_opened(tmp_path, ending, expected):
    (path := tmp_path / "a").write_bytes(b"old")
    errors = run_python(FIRST_FILE + EARLY_FEEDERS["program"], path, ending).stderr
    assert (path.read_bytes(), "Nothing was written" in errors) == (expected, expected == b"old")


@pytest.mark.parametrize("is_imported_late", [False, True])
def test_the_first_file_may_be_an_emergency_save_that_a_clean_up_feeds(tmp_path, is_imported_late):
    script = """
try:
    1 / 0
finally:
    is_fed = threading.Event()
    worker = start(lambda: is_fed.wait() and consume())
    import warmfs
    feed("pass")
    is_fed.set()
    worker.join()
"""
    prelude = FIRST_FILE.replace(", warmfs", "") if is_imported_late else FIRST_FILE
    run_python(prelude + script, path := tmp_path / "a", "")
    assert path.read_bytes() == b"ha"
