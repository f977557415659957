"""Files that a worker closes after a clean-up has put something on its queue."""

import asyncio
import gzip
import io
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor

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
