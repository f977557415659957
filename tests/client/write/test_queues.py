"""Files that a worker closes after a clean-up has put something on its queue."""

import asyncio
import contextlib
import gc
import gzip
import io
import queue
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.client.write.workers import catching, either_ending, started, until_joined
from tests.helpers import WAIT

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


class Consumer:
    """Each of its loops writes what it is sent, until it is stopped."""

    def __init__(self, begin, pieces):
        self.begin, self.pieces, self.is_open = begin, pieces, threading.Event()

    def open(self):
        file = self.begin()
        self.is_open.set()
        return file

    def stop(self):
        self.pieces.put(None)

    def in_a_block(self):
        with self.open() as file:
            file.writelines(iter(self.pieces.get, None))

    def closing_in_the_loop(self):
        file = self.open()
        while True:
            if (piece := self.pieces.get()) is None:
                return file.close()
            file.write(piece)

    def opening_in_the_loop(self):
        file = None
        for piece in iter(self.pieces.get, None):
            (file := file or self.open()).write(piece)
        file.close()


@either_ending
@pytest.mark.parametrize("loop", ["in_a_block", "closing_in_the_loop", "opening_in_the_loop"])
@pytest.mark.parametrize("is_opened_there", [False, True])
@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_worker_that_a_queue_feeds_shares_the_fate_of_its_feeder(
    begin, stored, loop, is_opened_there, is_pooled, divisor, expected
):
    consumer = Consumer(begin if is_opened_there else [begin()].pop, queue.Queue())
    with catching(), ThreadPoolExecutor(1) as pool:
        worker = (pool.submit if is_pooled else started)(getattr(consumer, loop))
        try:
            consumer.pieces.put(b"")
            assert consumer.is_open.wait(WAIT)
            consumer.pieces.put(b"lf" * (1 // divisor))
        finally:
            consumer.stop()
            if not is_pooled:
                worker.join()
    assert stored() == expected


def test_a_task_may_stop_a_fed_thread_and_have_a_job_wait_for_it(begin, stored):
    async def main():
        try:
            raise ZeroDivisionError(consumer.is_open.wait(WAIT))
        finally:
            await asyncio.to_thread(lambda: (consumer.stop(), thread.join()))

    thread = started((consumer := Consumer(begin, queue.Queue())).in_a_block)
    with catching():
        asyncio.run(main())
    assert stored() == b"old"


def test_content_that_had_ended_before_the_exception_is_written(begin, stored):
    def consume():
        with begin() as file:
            is_open.set()
            until_joined()
            file.writelines(iter(pieces.get, None))

    pieces, is_open = queue.Queue(), threading.Event()
    thread = started(consume)
    with catching():
        try:
            assert is_open.wait(WAIT)
            pieces.put(b"lf")
            pieces.put(None)
            raise ZeroDivisionError
        finally:
            pieces.put(None)
            thread.join()
    assert stored() == b"half"


def test_a_thread_that_closes_for_many_discards_only_the_file_of_a_clean_up(fs, root, begin, stored):
    def close():
        until_joined()
        for file in iter(files.get, "stop"):
            file.close()

    before, after = (fs.open(f"{root}/{name}", "wb") for name in ("before", "after"))
    files, file = queue.Queue(), begin()
    thread, has_failed = started(close), threading.Event()
    with catching(), ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: (has_failed.wait(WAIT), files.put(after), files.put("stop")))
        try:
            raise ZeroDivisionError(files.put(before))
        finally:
            files.put(file)
            has_failed.set()
            other.result()
            thread.join()
    assert (stored(), len(fs.ls(root))) == (b"old", 3)


@pytest.mark.parametrize("value", [Future(), memoryview(b"")])
def test_a_programs_own_run_is_not_taken_for_a_pools(begin, stored, value):
    def run():
        with begin():
            is_open.set()
            future = value
            orders.get()
        return future

    if isinstance(value, memoryview):
        value.release()  # Like an array, it now has no truth value.
    orders, is_open = queue.Queue(), threading.Event()
    thread = started(run)
    with catching():
        try:
            raise ZeroDivisionError(is_open.wait(WAIT))
        finally:
            orders.put(None)
            thread.join()
    assert stored() == b"old"


def test_a_message_from_a_clean_up_costs_no_file(begin, stored):
    lines, file = queue.Queue(), begin()
    thread = started(lambda: (lines.get(), file.close()))
    with catching():
        try:
            raise ZeroDivisionError
        finally:
            lines.put("The request has failed")
            thread.join()
    assert stored() == b"ha"


def test_a_token_from_a_request_whose_exception_was_caught_costs_no_file(begin, stored):
    tokens, file = queue.Queue(), begin()
    thread = started(lambda: (tokens.get(), until_joined(), file.close()))
    try:
        try:
            raise ZeroDivisionError
        finally:
            tokens.put(None)
    except ZeroDivisionError:
        thread.join()
    assert stored() == b"ha"


def test_a_worker_that_opens_late_publishes_nothing(begin, stored):
    consumer = Consumer(lambda: until_joined() or begin(), queue.Queue())
    begin().discard()
    thread = started(consumer.in_a_block)
    with catching():
        try:
            raise ZeroDivisionError
        finally:
            consumer.stop()
            thread.join()
    assert stored() == b"old"


@pytest.mark.parametrize("is_opened_there", [False, True])
def test_a_worker_that_takes_whole_files_from_a_queue_finishes_them(begin, stored, is_opened_there):
    def save():
        for file, pieces in iter(states.get, None):
            with file or begin() as file:
                for piece in pieces:
                    file.write(piece)
                is_written.set()
                until_joined()

    states, is_written = queue.Queue(), threading.Event()
    thread = started(save)
    with catching():
        try:
            states.put((None if is_opened_there else begin(), [b"l", b"f"]))
            raise ZeroDivisionError(is_written.wait(WAIT))
        finally:
            states.put(None)
            thread.join()
    assert stored() == b"half"


def finish_in_a_slot(file, slots, is_closed_inside):
    token = slots.get()
    file.write(b"lf")
    if is_closed_inside:
        file.close()
    slots.put(token)
    file.close()


def fail_in_a_slot(slots, token, start_waiter):
    with catching():
        waiter = start_waiter()
        try:
            raise ZeroDivisionError
        finally:
            slots.put(token)
            waiter.join()


@pytest.mark.parametrize("make_token", [lambda: None, object, io.BytesIO])
@pytest.mark.parametrize("is_closed_inside", [False, True])
def test_a_token_that_a_failing_holder_returns_costs_no_file(begin, stored, make_token, is_closed_inside):
    file, slots = begin(), queue.Queue()
    slots.put(make_token())
    fail_in_a_slot(slots, slots.get(), lambda: started(finish_in_a_slot, file, slots, is_closed_inside))
    assert stored() == b"half"


def test_a_pool_that_gets_none_for_a_broken_connection_costs_no_file(begin, stored):
    def finish():
        connection = connections.get() or "new"
        file.write(b"lf")
        connections.put(connection)
        file.close()

    file, connections = begin(), queue.Queue()
    connections.put("old")
    connections.get()
    fail_in_a_slot(connections, None, lambda: started(finish))
    assert stored() == b"half"


def test_a_token_that_a_failing_task_returns_costs_no_file(begin, stored):
    async def finish():
        with file:
            await slots.get()
            file.write(b"lf")

    async def main():
        await slots.get()
        waiter = asyncio.create_task(finish())
        try:
            raise ZeroDivisionError
        finally:
            slots.put_nowait(None)
            await waiter

    file, slots = begin(), asyncio.Queue()
    slots.put_nowait(None)
    with catching():
        asyncio.run(main())
    assert stored() == b"half"


@pytest.mark.parametrize("pieces_sent", [0, 3])
@pytest.mark.parametrize("is_passed_on", [False, True])
def test_a_clean_up_may_stop_many_workers(fs, root, pieces_sent, is_passed_on):
    def consume(file):
        with file:
            file.writelines(iter(pieces.get, None))
            if is_passed_on:
                pieces.put(None)

    pieces = queue.Queue()
    workers = [started(consume, fs.open(f"{root}/{name}", "wb")) for name in "bcd"]
    with catching():
        try:
            for _ in range(pieces_sent):
                pieces.put(b"ha")
            raise ZeroDivisionError
        finally:
            for _ in workers[: 1 if is_passed_on else None]:
                pieces.put(None)
            for worker in workers:
                worker.join()
    assert len(fs.ls(root)) == 1


def feed(pieces, divisor):
    try:
        pieces.put_nowait(b"lf" * (1 // divisor))
    finally:
        pieces.put_nowait(None)


def feed_and_catch(pieces, divisor):
    with catching():
        feed(pieces, divisor)


def on_a_thread(work, *given):
    (thread := started(work, *given)).join()
    return thread


def in_a_pool(work, *given):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *given)


def write_all(file, pieces, sentinels=1):
    with file:
        for _ in range(sentinels):
            file.writelines(iter(pieces.get, None))


@pytest.fixture
def quiet_deaths(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)


@either_ending
@pytest.mark.parametrize("run", [on_a_thread, in_a_pool])
def test_a_feeder_may_have_died_before_its_worker_closes(begin, stored, quiet_deaths, run, divisor, expected):
    file, pieces = begin(), queue.Queue()
    on_a_thread(feed, pieces, divisor)
    gc.collect()
    run(write_all, file, pieces)
    assert stored() == expected


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_feeder_that_has_caught_its_exception_may_die_of_another(begin, stored, quiet_deaths, divisor):
    file, pieces = begin(), queue.Queue()
    on_a_thread(lambda: (feed_and_catch(pieces, 0), 1 / divisor))
    on_a_thread(write_all, file, pieces)
    assert stored() == b"ha"


@pytest.mark.parametrize("divisors", [(0, 1), (1, 0), (1, 0, 0)])
def test_one_of_several_feeders_may_die(begin, stored, quiet_deaths, divisors):
    file, pieces = begin(), queue.Queue()
    for divisor in divisors:
        on_a_thread(feed, pieces, divisor)
    in_a_pool(write_all, file, pieces, len(divisors))
    assert stored() == b"half"


@pytest.mark.parametrize("run", [on_a_thread, in_a_pool])
@pytest.mark.parametrize("keep", [lambda it: it, lambda it: [it], lambda it: SimpleNamespace(feeder=it)])
def test_a_worker_that_holds_its_feeder_decides_by_itself(begin, stored, quiet_deaths, run, keep):
    def oversee():
        _kept = keep(run(feed, pieces, 0))
        write_all(file, pieces)

    file, pieces = begin(), queue.Queue()
    run(oversee)
    assert stored() == b"ha"


def test_a_job_whose_exception_has_been_caught_costs_no_file(begin, stored):
    file, pieces = begin(), queue.Queue()
    feeder = in_a_pool(feed, pieces, 0)
    assert isinstance(feeder.exception(), ZeroDivisionError)
    in_a_pool(write_all, file, pieces)
    assert stored() == b"ha"


def test_a_worker_that_has_moved_on_to_another_queue_writes(begin, stored, quiet_deaths):
    def serve():
        with file:
            for pieces in requests:
                file.writelines(iter(pieces.get, None))

    file, requests = begin(), [queue.Queue(), queue.Queue()]
    for divisor, pieces in enumerate(requests):
        on_a_thread(feed, pieces, divisor)
    on_a_thread(serve)
    assert stored() == b"half"


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_sentinel_keeps_no_traceback_alive(begin, is_taken):
    def train():
        models.append(weakref.ref(_model := threading.Event()))
        try:
            raise ZeroDivisionError
        finally:
            pieces.put(None)
            if is_taken:
                on_a_thread(pieces.get)

    models, pieces = [], queue.Queue()
    with begin(), catching():
        train()
    assert models[0]() is None


def test_an_exception_that_is_raised_again_as_another_is_still_on_its_way(begin, stored):
    file, pieces = begin(), queue.Queue()
    thread = started(lambda: until_joined() or write_all(file, pieces))
    with contextlib.suppress(RuntimeError):
        try:
            feed(pieces, 0)
        except ZeroDivisionError as error:
            raise RuntimeError from error
        finally:
            thread.join()
    assert stored() == b"old"


async def feed_as_a_task(pieces, divisor):
    feed(pieces, divisor)


async def write_all_as_a_task(file, pieces):
    with file:
        while piece := await pieces.get():
            file.write(piece)


async def in_a_group(*works):
    async with asyncio.TaskGroup() as group:
        for work in works:
            group.create_task(work)


@either_ending
@pytest.mark.parametrize("together", [asyncio.gather, in_a_group])
def test_a_task_that_feeds_its_sibling_may_die(begin, stored, together, divisor, expected):
    async def main():
        pieces = asyncio.Queue()
        await together(write_all_as_a_task(begin(), pieces), feed_as_a_task(pieces, divisor))

    with contextlib.suppress(ZeroDivisionError, ExceptionGroup):
        asyncio.run(main())
    assert stored() == expected


@pytest.mark.parametrize(
    "together",
    [
        lambda *works: asyncio.gather(*works, return_exceptions=True),
        lambda *works: asyncio.wait([*map(asyncio.create_task, works)]),
    ],
)
def test_a_feeders_exception_that_is_kept_as_a_result_costs_no_file(begin, stored, together):
    async def main():
        pieces = asyncio.Queue()
        await together(write_all_as_a_task(begin(), pieces), feed_as_a_task(pieces, 0))

    asyncio.run(main())
    assert stored() == b"ha"


def test_a_task_may_do_without_a_feeder_that_it_has_started(begin, stored):
    async def main():
        file, pieces = begin(), asyncio.Queue()
        await asyncio.gather(feed_as_a_task(pieces, 0), return_exceptions=True)
        await write_all_as_a_task(file, pieces)

    asyncio.run(main())
    assert stored() == b"ha"


def test_a_task_that_waits_to_catch_a_feeders_exception_costs_no_file(begin, stored):
    async def main():
        pieces = asyncio.Queue()
        writer = asyncio.create_task(write_all_as_a_task(begin(), pieces))
        try:
            await asyncio.create_task(feed_as_a_task(pieces, 0))
        except ZeroDivisionError:
            await writer

    asyncio.run(main())
    assert stored() == b"ha"


def test_a_feeder_may_be_cancelled_to_end_its_stream(begin, stored):
    async def feed_for_ever():
        try:
            pieces.put_nowait(b"lf")
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        finally:
            pieces.put_nowait(None)

    async def main():
        await asyncio.gather(write_all_as_a_task(begin(), pieces), feed_for_ever(), return_exceptions=True)

    pieces = asyncio.Queue()
    asyncio.run(main())
    assert stored() == b"half"


WRAPPERS = {
    "text": lambda file: io.TextIOWrapper(io.BufferedWriter(file), "ascii"),
    "gzip": lambda file: gzip.GzipFile(fileobj=file, mode="wb"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_on_a_queue_stands_for_its_own_file_alone(fs, root, begin, stored, wrapper):
    def close():
        with own, file:
            files.get().close()

    own, file, files = fs.open(f"{root}/own", "wb"), begin(), queue.Queue()
    thread = started(close)
    with catching():
        try:
            raise ZeroDivisionError
        finally:
            files.put(WRAPPERS[wrapper](file))
            thread.join()
    assert (stored(), fs.exists(f"{root}/own")) == (b"old", True)
