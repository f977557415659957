"""Files that are still open when their asyncio task ends."""

import asyncio
import contextlib
import gc
import gzip
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import WAIT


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


ENDINGS = [forgotten, cancelled, beside_a_failure, in_a_failing_group]


async def call(function, *given):
    return function(*given)


RUNNERS = [call, asyncio.to_thread]
WRAPPERS = {
    "none": lambda file: file,
    "buffer": io.BufferedWriter,
    "gzip": lambda file: gzip.GzipFile(fileobj=file, mode="wb"),
}


@pytest.mark.parametrize("end", ENDINGS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_task_that_dies_or_is_cancelled_publishes_nothing(begin, stored_after, caplog, end, wrapper):
    async def work(step):
        (file := WRAPPERS[wrapper](begin())).write(b"l")
        await step()
        file.close()

    caplog.set_level("CRITICAL", "asyncio")  # Its record of a forgotten exception would keep the file.
    caplog.set_level("WARNING", "warmfs")
    assert stored_after(end(work)) == b"old"
    assert "its asyncio task" in caplog.text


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


def test_a_file_that_is_lent_to_a_cancelled_task_is_written(begin, stored_after):
    async def main():
        async def work(step):
            file.write(b"lf")
            await step()

        file = begin()
        await cancelled(work)

    assert stored_after(main()) == b"half"


def test_the_file_of_a_cancelled_task_can_still_be_closed(begin, stored_after):
    async def work(step):
        files.append(begin())
        await step()

    async def main():
        await cancelled(work)
        files.pop().close()

    files = []
    assert stored_after(main()) == b"ha"


@pytest.mark.parametrize("run", RUNNERS)
def test_a_task_that_cancels_itself_publishes_nothing_wherever_it_opened(begin, stored_after, run):
    async def work():
        _unclosed = await run(begin)
        asyncio.current_task().cancel()
        await wait()

    async def main():
        await asyncio.wait([asyncio.create_task(work())])

    assert stored_after(main()) == b"old"


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize("fails", [False, True])
def test_a_worker_may_close_the_file_for_a_finally(begin, stored_after, run, fails):
    async def main():
        file = await run(begin)
        try:
            await (fail() if fails else asyncio.sleep(0))
        finally:
            await asyncio.to_thread(file.close)

    assert stored_after(main()) == (b"old" if fails else b"ha")


@pytest.mark.parametrize("is_closed", [False, True])
def test_workers_may_make_an_emergency_save(begin, stored_after, is_closed):
    async def work(step):
        try:
            await step()
        finally:
            file = await asyncio.to_thread(begin)
            if is_closed:
                await asyncio.to_thread(file.close)

    assert stored_after(cancelled(work)) == b"ha"


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_job_that_writes_a_whole_file_outlives_its_task(begin, stored_after, is_closed):
    def save(loop, task):
        file = begin()
        loop.call_soon_threadsafe(task.cancel)
        assert is_cleaning_up.wait(WAIT)
        if is_closed:
            file.close()

    async def work():
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(pool, save, loop, asyncio.current_task())
        finally:
            is_cleaning_up.set()
            await asyncio.to_thread(pool.shutdown)

    async def main():
        await asyncio.wait([asyncio.create_task(work())])

    is_cleaning_up, pool = threading.Event(), ThreadPoolExecutor(1)
    assert stored_after(main()) == b"ha"


def test_a_task_that_is_collected_while_it_waits_publishes_nothing(begin, stored_after, caplog):
    async def work():
        _unclosed = begin()
        await wait()

    async def main():
        await asyncio.wait([asyncio.create_task(work())], timeout=0)
        await asyncio.sleep(0)
        gc.collect()

    caplog.set_level("CRITICAL", "asyncio")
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
