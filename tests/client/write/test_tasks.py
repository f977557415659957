"""Files that are still open when their asyncio task ends."""

import asyncio
import contextlib
import gc

import pytest


@pytest.fixture
def fs(make_fs, root):
    (fs := make_fs()).pipe_file(f"{root}/a", b"old")
    return fs


@pytest.fixture
def begin(fs, root):
    def begin():
        (file := fs.open(f"{root}/a", "wb")).write(b"ha")
        return file

    return begin


@pytest.fixture
def stored_after(fs, root):
    def stored_after(main):
        with contextlib.suppress(ZeroDivisionError, ExceptionGroup):
            asyncio.run(main)
        gc.collect()
        return fs.cat_file(f"{root}/a")

    return stored_after


async def fail():
    await asyncio.sleep(0)
    raise ZeroDivisionError


async def wait():
    await asyncio.Event().wait()


async def awaited(work):
    with contextlib.suppress(ZeroDivisionError):
        await asyncio.create_task(work(fail))


async def forgotten(work):
    await asyncio.wait([asyncio.create_task(work(fail))])


async def cancelled(work):
    task = asyncio.create_task(work(wait))
    asyncio.get_running_loop().call_soon(task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def beside_a_failure(work):
    await asyncio.gather(work(wait), fail())


async def in_a_failing_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work(wait))
        group.create_task(fail())


ENDINGS = [awaited, forgotten, cancelled, beside_a_failure, in_a_failing_group]


@pytest.mark.parametrize("end", ENDINGS)
def test_a_task_that_fails_or_is_cancelled_publishes_nothing(begin, stored_after, caplog, end):
    async def work(step):
        file = begin()
        await step()
        file.close()

    caplog.set_level("CRITICAL", "asyncio")  # Its record of a forgotten exception would keep the file.
    caplog.set_level("WARNING", "warmfs")
    assert stored_after(end(work)) == b"old"
    assert "its asyncio task ended" in caplog.text


@pytest.mark.parametrize("end", ENDINGS)
def test_an_emergency_save_of_a_dying_task_is_written(begin, stored_after, caplog, end):
    async def work(step):
        try:
            await step()
        finally:
            _unclosed = begin()

    caplog.set_level("CRITICAL", "asyncio")
    assert stored_after(end(work)) == b"ha"


def test_a_task_that_ends_well_may_leave_its_file_open(begin, stored_after):
    async def work():
        return begin()

    assert stored_after(work()) == b"ha"


def test_a_file_belongs_to_the_task_that_wrote_last(begin, stored_after):
    files = []

    async def work(step):
        files.append(begin())
        await step()

    async def main():
        await cancelled(work)
        files.pop().write(b"lf")

    assert stored_after(main()) == b"half"


def test_a_task_that_writes_through_a_thread_still_holds_its_file(begin, stored_after):
    async def main():
        file = begin()
        await asyncio.to_thread(file.write, b"l")
        await fail()

    assert stored_after(main()) == b"old"


def test_a_task_whose_loop_is_closed_under_it_publishes_nothing(fs, root, begin, caplog):
    async def work():
        _unclosed = begin()
        await wait()

    caplog.set_level("CRITICAL", "asyncio")
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(asyncio.wait([loop.create_task(work())], timeout=0))
    gc.collect()
    assert fs.cat_file(f"{root}/a") == b"old"
