"""Files that are still open when their asyncio task ends, or that are closed for a task."""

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
def stored_after(stored):
    def stored_after(main):
        with contextlib.suppress(ZeroDivisionError, ExceptionGroup):
            asyncio.run(main)
        gc.collect()
        return stored()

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


async def in_a_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work)


WAITS = {
    "TaskGroup": in_a_group,
    "await": lambda work: work,
    "gather": asyncio.gather,
    "shield": asyncio.shield,
    "wait_for": lambda work: asyncio.wait_for(work, WAIT),
}


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize("how", WAITS)
@pytest.mark.parametrize("fails", [False, True])
def test_a_worker_may_close_the_file_for_a_finally(begin, stored_after, run, how, fails):
    async def main():
        file = await asyncio.create_task(run(begin))
        await asyncio.to_thread(file.write, b"")
        try:
            await (fail() if fails else asyncio.sleep(0))
        finally:
            await WAITS[how](asyncio.to_thread(file.close))

    assert stored_after(main()) == (b"old" if fails else b"ha")


def test_a_worker_may_close_the_file_for_a_generators_finally(begin, stored_after):
    async def lines(file):
        try:
            yield await fail()
        finally:
            await asyncio.to_thread(file.close)

    async def main():
        await anext(lines(begin()))

    assert stored_after(main()) == b"old"


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize("how", [each for each in WAITS if each != "await"])
def test_a_task_that_a_finally_starts_closes_the_file_for_it(begin, stored_after, run, how):
    async def main():
        file = begin()
        try:
            await fail()
        finally:
            await close(file)

    def close(file):
        return WAITS[how](run(file.close))

    assert stored_after(main()) == b"old"


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize("is_gathered", [False, True])
def test_a_file_that_was_handed_on_outlives_the_clean_up_of_its_opener(begin, stored_after, run, is_gathered):
    async def work(step):
        jobs = [asyncio.create_task(finish(begin()))]
        try:
            await step()
        finally:
            is_cleaning_up.set()
            await (asyncio.gather(*jobs) if is_gathered else jobs[0])

    async def finish(file):
        await is_cleaning_up.wait()
        await run(file.close)

    is_cleaning_up = asyncio.Event()
    assert stored_after(cancelled(work)) == b"ha"


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize(("ending", "expected"), [(fail, b"old"), (lambda: asyncio.sleep(0), b"half")])
@pytest.mark.parametrize("how", ["await", "wait_for"])
def test_a_task_that_a_queue_feeds_shares_the_fate_of_its_feeder(
    begin, stored_after, run, ending, expected, how
):
    async def consume():
        file = await run(begin)
        is_open.set()
        while piece := await WAITS[how](pieces.get()):
            file.write(piece)
        await run(file.close)

    async def main():
        consumer = asyncio.create_task(consume())
        await is_open.wait()
        try:
            await ending()
            pieces.put_nowait(b"lf")
        finally:
            pieces.put_nowait(b"")
            await consumer

    pieces, is_open = asyncio.Queue(), asyncio.Event()
    assert stored_after(main()) == expected


@pytest.mark.parametrize("run", RUNNERS)
def test_a_task_that_takes_whole_files_from_a_queue_finishes_them(begin, stored_after, run):
    async def consume():
        while piece := await pieces.get():
            file = await run(begin)
            is_open.set()
            await is_cleaning_up.wait()
            file.write(piece)
            await run(file.close)

    async def main():
        consumer = asyncio.create_task(consume())
        try:
            await pieces.put(b"lf")
            await is_open.wait()
            await fail()
        finally:
            is_cleaning_up.set()
            await pieces.put(b"")
            await consumer

    pieces, is_open, is_cleaning_up = asyncio.Queue(), asyncio.Event(), asyncio.Event()
    assert stored_after(main()) == b"half"


@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize(("is_early", "expected"), [(True, b"ha"), (False, b"old")])
def test_a_finally_that_runs_a_loop_answers_only_for_its_own_tasks(fs, root, begin, run, is_early, expected):
    file = begin()
    with contextlib.closing(asyncio.new_event_loop()) as loop, contextlib.suppress(ZeroDivisionError):
        early = is_early and loop.create_task(run(file.close))
        try:
            raise ZeroDivisionError
        finally:
            loop.run_until_complete(early or run(file.close))
    assert fs.cat_file(f"{root}/a") == expected


def test_a_callback_from_before_the_exception_writes(fs, root, begin):
    with contextlib.closing(asyncio.new_event_loop()) as loop, contextlib.suppress(ZeroDivisionError):
        loop.call_soon(begin().close)
        try:
            raise ZeroDivisionError
        finally:
            loop.run_until_complete(asyncio.sleep(0))
    assert fs.cat_file(f"{root}/a") == b"ha"


def test_a_finally_may_have_another_threads_loop_close_the_file(begin, stored_after):
    def work(loop):
        file = begin()
        try:
            raise ZeroDivisionError
        finally:
            asyncio.run_coroutine_threadsafe(call(file.close), loop).result()

    async def main():
        await asyncio.to_thread(work, asyncio.get_running_loop())

    assert stored_after(main()) == b"old"


async def aclose(file):
    await asyncio.to_thread(file.close)


@pytest.mark.parametrize("close", [aclose, lambda file: asyncio.to_thread(file.close)])
@pytest.mark.parametrize(("divisor", "expected"), [(1, b"half"), (0, b"old")])
def test_a_clean_up_need_not_wait_for_a_task_that_only_closes(begin, stored_after, close, divisor, expected):
    async def main():
        file = begin()
        with contextlib.suppress(ZeroDivisionError):
            try:
                file.write(b"lf" * (1 // divisor))
            finally:
                closing = asyncio.create_task(close(file))
        await closing

    assert stored_after(main()) == expected


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="Needs Python 3.12")
def test_a_clean_up_may_make_a_task_that_ends_at_once(begin, stored_after):
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        file = begin()
        try:
            await fail()
        finally:
            await asyncio.create_task(call(file.close))

    assert stored_after(main()) == b"old"


def test_the_failure_of_another_task_costs_no_file(begin, stored_after):
    async def main():
        closing = asyncio.create_task(asyncio.to_thread(close, begin()))
        await asyncio.sleep(0)
        with contextlib.suppress(ZeroDivisionError):
            try:
                raise ZeroDivisionError
            finally:
                is_cleaning_up.release()
                is_closed.acquire(timeout=WAIT)
        await closing

    def close(file):
        is_cleaning_up.acquire(timeout=WAIT)
        file.close()
        is_closed.release()

    is_cleaning_up, is_closed = threading.Lock(), threading.Lock()
    assert [is_cleaning_up.acquire(), is_closed.acquire()] == [True, True]
    assert stored_after(main()) == b"ha"


def test_a_thread_that_dies_after_a_worker_has_written_publishes_nothing(fs, root, begin, monkeypatch):
    async def main():
        await asyncio.to_thread((_unclosed := begin()).write, b"l")
        await fail()

    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    (thread := threading.Thread(target=asyncio.run, args=[main()])).start()
    thread.join()
    gc.collect()
    assert fs.cat_file(f"{root}/a") == b"old"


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
