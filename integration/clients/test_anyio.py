"""AnyIO has worker threads of its own, which Starlette and FastAPI use, and uvloop has its own loop."""

import asyncio
import contextlib
import queue
import uuid

import pytest

import warmfs

pytestmark = [pytest.mark.full, pytest.mark.parametrize("use_uvloop", [False, True])]
either_ending = pytest.mark.parametrize(("divisor", "expected"), [(1, b"half"), (0, b"old")])


def result_of(main, use_uvloop):
    import anyio

    fs, name = warmfs.filesystem("memory"), uuid.uuid4().hex
    fs.pipe(name, b"old")
    (file := fs.open(name, "wb")).write(b"ha")
    with contextlib.suppress(ZeroDivisionError):
        anyio.run(main, file, anyio.to_thread.run_sync, backend_options={"use_uvloop": use_uvloop})
    assert file.closed
    return fs.cat(name)


@either_ending
def test_a_worker_may_close_the_file_for_a_finally(use_uvloop, divisor, expected):
    async def main(file, run):
        try:
            await run(file.write, b"lf" * (1 // divisor))
        finally:
            await run(file.close)

    assert result_of(main, use_uvloop) == expected


@either_ending
def test_a_worker_may_be_the_feeder_of_another(use_uvloop, divisor, expected):
    def feed():
        try:
            pieces.put(b"lf" * (1 // divisor))
        finally:
            pieces.put(None)

    def consume(file):
        with file:
            file.writelines(iter(pieces.get, None))

    async def main(file, run):
        await asyncio.gather(run(consume, file), run(feed), return_exceptions=True)

    pieces = queue.Queue()
    assert result_of(main, use_uvloop) == expected


def test_a_task_that_waits_to_catch_a_feeders_exception_costs_no_file(use_uvloop):
    def feed():
        try:
            raise ZeroDivisionError
        finally:
            pieces.put(None)

    async def main(file, run):
        with file:
            try:
                await run(feed)
            except ZeroDivisionError:
                await run(pieces.get)

    pieces = queue.Queue()
    assert result_of(main, use_uvloop) == b"ha"
