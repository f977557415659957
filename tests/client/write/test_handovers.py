"""Files that one thread closes while an exception passes through another."""

import io
import queue
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.pool import ThreadPool

import pytest

from tests.client.write.workers import catching, either_ending, started, until_joined, until_test_is_in
from tests.helpers import WAIT

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def through_another_pool(pool, file):
    with ThreadPoolExecutor(1) as other:
        pool.submit(lambda: other.submit(file.close).result()).result()


def through_a_thread(pool, file):
    pool.submit(lambda: started(file.close).join()).result()


CLOSES = {
    "result": lambda pool, file: pool.submit(file.close).result(),
    "wait": lambda pool, file: wait([pool.submit(file.close)]),
    "map": lambda pool, file: list(pool.map(lambda each: each.close(), [file])),
    "no wait": lambda pool, file: pool.submit(file.close),
    "footer": lambda pool, file: pool.submit(lambda: (file.write(b""), file.close())),
    "another pool": through_another_pool,
    "job and thread": through_a_thread,
    "thread": lambda pool, file: started(file.close).join(),
}


@either_ending
@pytest.mark.parametrize("close", CLOSES)
@pytest.mark.parametrize("is_opened_there", [False, True])
def test_a_worker_may_close_the_file_for_a_finally(begin, stored, close, is_opened_there, divisor, expected):
    with catching(), ThreadPoolExecutor(1) as pool:
        file = pool.submit(begin).result() if is_opened_there else begin()
        try:
            pool.submit(file.write, b"lf" * (1 // divisor)).result()
        finally:
            CLOSES[close](pool, file)
    assert stored() == expected


@pytest.mark.parametrize("close", CLOSES)
def test_a_worker_may_close_the_file_for_an_except_clause(begin, stored, close):
    with ThreadPoolExecutor(1) as pool:
        file = begin()
        try:
            raise ZeroDivisionError
        except ZeroDivisionError:
            CLOSES[close](pool, file)
    assert stored() == b"ha"


@pytest.mark.parametrize("close", [*CLOSES.values(), lambda _, file: file.close()])
@pytest.mark.parametrize("is_opened_there", [False, True])
def test_workers_may_make_an_emergency_save(begin, stored, close, is_opened_there):
    with catching(), ThreadPoolExecutor(1) as pool:
        try:
            raise ZeroDivisionError
        finally:
            close(pool, pool.submit(begin).result() if is_opened_there else begin())
    assert stored() == b"ha"


def test_a_job_belongs_to_its_clean_up_though_the_exception_has_since_been_caught(begin, stored):
    with ThreadPoolExecutor(1) as pool:
        file, is_caught = begin(), threading.Event()
        pool.submit(is_caught.wait, WAIT)
        with catching():
            try:
                raise ZeroDivisionError
            finally:
                pool.submit(file.close)
        is_caught.set()
    assert stored() == b"old"


def test_a_clean_up_is_not_blamed_for_what_follows_its_job(begin, stored):
    with ThreadPoolExecutor(1) as pool:
        file = begin()
        with catching():
            try:
                raise ZeroDivisionError
            finally:
                restart = pool.submit(pool.submit, file.close)
        restart.result().result()
    assert stored() == b"ha"


def test_a_clean_ups_job_may_close_a_file_that_was_opened_later(begin, stored):
    files = queue.Queue()
    with ThreadPoolExecutor(1) as pool, begin() as earlier:
        with catching():
            try:
                raise ZeroDivisionError
            finally:
                pool.submit(lambda: files.get().close())
        earlier.discard()
        files.put(begin())
    assert stored() == b"ha"


def test_a_clean_ups_job_keeps_no_traceback_alive(begin):
    class FailureError(ZeroDivisionError):
        pass

    def fail():
        try:
            raise FailureError
        except FailureError as error:
            errors.append(weakref.ref(error))
            raise

    errors = []
    with ThreadPoolExecutor(1) as pool, begin():
        with catching():
            try:
                fail()
            finally:
                job = pool.submit(int)
        assert (job.result(), errors[0]()) == (0, None)


@either_ending
@pytest.mark.parametrize("call", ["apply", "map", "imap"])
def test_a_pool_of_multiprocessing_may_close_the_file(begin, stored, call, divisor, expected):
    with catching(), ThreadPool(1) as pool:
        file = begin()
        try:
            file.write(b"lf" * (1 // divisor))
        finally:
            list(getattr(pool, call)(lambda each: [each.close()], [file]))
    assert stored() == expected


def test_that_pools_other_work_is_not_the_clean_ups(begin, stored):
    with catching(), ThreadPool(1) as pool:
        pool.apply_async(func=(has_failed := threading.Event()).wait, args=[WAIT])
        pool.apply_async(begin().close)
        try:
            raise ZeroDivisionError
        finally:
            last = pool.apply_async(int)
            has_failed.set()
            last.get(WAIT)
    assert stored() == b"ha"


def test_a_close_from_before_the_exception_is_written(begin, stored):
    with catching(), ThreadPoolExecutor(1) as pool:
        pool.submit(until_joined)
        pool.submit(begin().close)
        try:
            raise ZeroDivisionError
        finally:
            pool.submit(int)
    assert stored() == b"ha"


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("is_opened_there", [False, True])
def test_a_finally_may_wait_for_the_work_that_finishes_a_file(begin, stored, is_pooled, is_opened_there):
    def finish(file):
        (file := file or begin()).write(b"lf")
        is_begun.set()
        until_test_is_in("join", "shutdown", "result")
        file.close()

    is_begun, file = threading.Event(), None if is_opened_there else begin()
    with catching(), ThreadPoolExecutor(1) as pool:
        wait_for_it = pool.submit(finish, file).result if is_pooled else started(finish, file).join
        try:
            raise ZeroDivisionError(is_begun.wait(WAIT))
        finally:
            is_begun.clear()
            wait_for_it()
    assert stored() == b"half"


def test_requests_that_fail_alike_are_told_apart(begin, stored):
    def fail(clean_up):
        with catching():
            try:
                raise ZeroDivisionError
            finally:
                clean_up()

    def open_elsewhere():
        orders.put("open")
        files.append(opened.get())

    files, orders, opened = [], queue.SimpleQueue(), queue.SimpleQueue()
    begin().discard()
    thread = started(lambda: [opened.put(begin()) for _ in iter(orders.get, "stop")])
    for _ in range(20):  # The next exception often gets the address of the last.
        fail(open_elsewhere)
        fail(files.pop().close)
    orders.put("stop")
    thread.join()
    assert stored() == b"old"


def test_a_thread_that_a_clean_up_has_started_may_go_on_to_other_things(begin, stored):
    file, is_caught = begin(), threading.Event()
    with catching():
        try:
            raise ZeroDivisionError
        finally:
            thread = started(lambda: is_caught.wait(WAIT) and file.close())
    is_caught.set()
    thread.join()
    assert stored() == b"ha"


@pytest.mark.parametrize(
    ("make_thread", "expected"),
    [(threading.Thread, b"old"), (lambda target: threading.Timer(0, target), b"ha")],
)
def test_a_clean_up_need_not_wait_for_a_thread_that_only_closes(begin, stored, make_thread, expected):
    """A timer, such as one that closes a log that has gone idle, is meant for after the clean-up."""

    def close():
        assert is_caught.wait(WAIT)
        file.close()

    file, is_caught = begin(), threading.Event()
    with catching():
        try:
            raise ZeroDivisionError
        finally:
            (thread := make_thread(target=close)).start()
    is_caught.set()
    thread.join()
    assert stored() == expected


def test_a_thread_that_began_to_close_before_the_exception_writes(begin, stored):
    file = begin()
    thread = started(lambda: (until_joined(), file.close()))
    with catching():
        try:
            raise ZeroDivisionError
        finally:
            started(int)
            thread.join()
    assert stored() == b"ha"


def test_the_failure_of_a_sibling_costs_no_file(begin, stored):
    def job():
        with begin():
            is_open.set()
            while not must_stop.is_set() and progress.empty():
                progress.put(until_joined())

    is_open, must_stop, progress = threading.Event(), threading.Event(), queue.Queue()
    with catching(), ThreadPoolExecutor(2) as pool:
        pool.submit(job)
        pool.submit(lambda: is_open.wait(WAIT) / 0).result()
    assert stored() == b"ha"


def test_a_future_of_any_class_can_be_made_in_a_clean_up(begin):
    class Request(Future):
        __hash__ = None

    with begin(), catching():
        try:
            raise ZeroDivisionError
        finally:
            (request := Request()).set_result(1)
    assert request.result() == 1


@pytest.mark.parametrize("is_opened_there", [False, True])
def test_the_failure_of_a_workers_next_job_costs_no_file(begin, stored, is_opened_there):
    def unrelated():
        try:
            raise ZeroDivisionError
        finally:
            is_cleaning_up.set()
            assert is_closed.wait(WAIT)

    is_cleaning_up, is_closed = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with pool.submit(begin).result() if is_opened_there else begin() as file:
            pool.submit(file.write, b"lf").result()
            pool.submit(unrelated)
            assert is_cleaning_up.wait(WAIT)
        is_closed.set()
    assert stored() == b"half"


def test_a_job_finishes_its_file_while_a_failed_program_waits_for_the_pool(begin, stored):
    def finish(file):
        file.write(b"lf")
        until_joined()
        file.close()

    with catching(), ThreadPoolExecutor(1) as pool:
        pool.submit(finish, begin())
        raise ZeroDivisionError
    assert stored() == b"half"


def test_a_finally_that_waits_for_another_job_costs_no_file(begin, stored):
    def finish(file):
        file.write(b"lf")
        until_test_is_in("result")
        file.close()

    with catching(), ThreadPoolExecutor(1) as pool:
        pool.submit(finish, begin())
        try:
            raise ZeroDivisionError
        finally:
            pool.submit(int).result()
    assert stored() == b"half"


def test_a_finally_may_have_a_worker_flush_and_close_a_wrapper(begin, stored):
    def close(file):
        until_test_is_in("result")
        file.close()

    with catching(), ThreadPoolExecutor(1) as pool:
        (file := io.BufferedWriter(begin())).write(b"l")
        try:
            raise ZeroDivisionError
        finally:
            pool.submit(close, file).result()
    assert stored() == b"old"
