"""Files whose worker closes them after the feeder of its queue has failed."""

import asyncio
import contextlib
import functools
import gc
import queue
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest

from tests.client.write.workers import catching, either_ending, started, until_joined
from tests.helpers import WAIT
from warmfs.runtime.propagation import tasks

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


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


def in_a_thread_pool(work, *given):
    with ThreadPool(1) as pool:
        (result := pool.apply_async(work, given)).wait()
    return result


def as_a_task(work, *given):
    async def call():
        work(*given)

    async def main():
        await asyncio.wait([task := asyncio.create_task(call())])
        task.exception()
        return task

    return asyncio.run(main())


any_feeder = pytest.mark.parametrize("run_feeder", [on_a_thread, in_a_pool, in_a_thread_pool, as_a_task])


def write_all(file, pieces, sentinels=1):
    with file:
        for _ in range(sentinels):
            file.writelines(iter(pieces.get, None))


@pytest.fixture
def quiet_deaths(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)


@either_ending
@pytest.mark.parametrize("run", [on_a_thread, in_a_pool])
@any_feeder
def test_a_feeder_may_have_died_before_its_worker_closes(
    begin, stored, quiet_deaths, run, run_feeder, divisor, expected
):
    file, pieces = begin(), queue.Queue()
    run_feeder(feed, pieces, divisor)
    gc.collect()
    run(write_all, file, pieces)
    assert stored() == expected


@any_feeder
@pytest.mark.parametrize("divisor", [1, 0])
def test_a_feeder_that_has_caught_its_exception_may_die_of_another(
    begin, stored, quiet_deaths, run_feeder, divisor
):
    file, pieces = begin(), queue.Queue()
    run_feeder(lambda: (feed_and_catch(pieces, 0), 1 / divisor))
    on_a_thread(write_all, file, pieces)
    assert stored() == b"ha"


@any_feeder
def test_a_dead_feeder_keeps_no_traceback_alive(begin, quiet_deaths, run_feeder):
    def train():
        models.append(weakref.ref(_model := threading.Event()))
        feed(pieces, 0)

    models, pieces = [], queue.Queue()
    with begin():
        run_feeder(train)
        gc.collect()
        assert models[0]() is None


def test_a_failed_job_needs_no_collection_to_be_freed():
    def train():
        models.append(weakref.ref(_model := threading.Event()))
        feed(queue.Queue(), 0)

    models = []
    gc.disable()
    try:
        in_a_pool(train)
        assert models[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("divisors", [(0, 1), (1, 0), (1, 0, 0)])
def test_one_of_several_feeders_may_die(begin, stored, quiet_deaths, divisors):
    file, pieces = begin(), queue.Queue()
    for divisor in divisors:
        on_a_thread(feed, pieces, divisor)
    in_a_pool(write_all, file, pieces, len(divisors))
    assert stored() == b"half"


global_feeder = None


class Pipeline:
    def __init__(self, file, pieces):
        self.file, self.pieces, self.feeder, self.feeders = file, pieces, None, []

    def write(self):
        write_all(self.file, self.pieces)

    def run(self):
        """The file's own methods use this name too."""
        self.check()

    def write_beside_an_attribute(self):
        assert self.feeder
        self.write()

    def write_beside_a_list(self):
        self.write()
        self.check()

    def check(self):
        assert self.has_feeders

    @property
    def has_feeders(self):
        return bool(self.feeders)


@any_feeder
@pytest.mark.parametrize("run", [on_a_thread, in_a_pool])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_worker_that_holds_its_feeder_decides_by_itself(
    begin, stored, quiet_deaths, run, run_feeder, is_listed
):
    def oversee():
        _kept = [run_feeder(feed, pieces, 0)] if is_listed else run_feeder(feed, pieces, 0)
        write_all(file, pieces)

    file, pieces = begin(), queue.Queue()
    run(oversee)
    assert stored() == b"ha"


@any_feeder
@pytest.mark.parametrize(
    ("method", "expected"),
    [("write", b"old"), ("write_beside_an_attribute", b"ha"), ("write_beside_a_list", b"ha")],
)
def test_a_method_holds_only_the_attributes_that_it_uses(
    begin, stored, quiet_deaths, run_feeder, method, expected
):
    pipeline = Pipeline(begin(), queue.Queue())
    pipeline.feeder = run_feeder(feed, pipeline.pieces, 0)
    pipeline.feeders.append(pipeline.feeder)
    on_a_thread(getattr(pipeline, method))
    assert stored() == expected


class Export(Pipeline):
    """Only its owner calls the methods that look at the feeder, whose names a file or a queue has too."""

    def consume(self):
        file = self.file
        while piece := self.pieces.get():
            file.write(piece)
        file.close()

    def consume_in_steps(self):
        self.file.writelines(each for each in iter(lambda: self.pieces.get(), None))
        self.finish()

    def finish(self):
        self.file.close()

    def close(self):
        return self.feeder

    get = write = writelines = close


@pytest.mark.parametrize("method", ["consume", "consume_in_steps"])
def test_a_call_on_the_file_is_not_taken_for_the_workers_method_of_that_name(begin, stored, method):
    export = Export(begin(), queue.Queue())
    export.feeder = in_a_pool(feed, export.pieces, 0)
    on_a_thread(getattr(export, method))
    assert stored() == b"old"


def failure_of(source):
    return source.feeder.exception()


def check_through(jobs):
    return lambda: jobs["a"].part.plain()


def traced(function):
    return lambda *given: function(*given)


class Source:
    def __init__(self, feeder):
        self.feeder = feeder

    def plain(self):
        return self.feeder.exception()

    def line(self):
        return b""

    decorated, cached, static = traced(plain), functools.cached_property(plain), staticmethod(failure_of)


class DerivedSource(Source):
    def plain(self):
        return super().plain()

    def other(self):
        return super().decorated()


@pytest.mark.parametrize(
    "check",
    [
        lambda source: failure_of(source),
        lambda source: source.plain(),
        lambda source: source.other(),
        lambda source: source.decorated(),
        lambda source: source.cached,
        lambda source: source.static(source),
    ],
)
def test_a_worker_may_check_on_its_feeder_through_any_function(begin, stored, check):
    def oversee():
        with file:
            file.writelines(iter(pieces.get, None))
            file.write(b" failed" if check(source) else b"")

    file, pieces = begin(), queue.Queue()
    source = DerivedSource(in_a_pool(feed, pieces, 0))
    on_a_thread(oversee)
    assert stored() == b"ha failed"


@pytest.mark.parametrize(
    "make_check",
    [
        lambda source: source.plain,
        lambda source: check_through({"a": SimpleNamespace(part=source)}),
    ],
)
def test_a_check_is_seen_from_afar_and_among_many_other_objects(begin, stored, make_check):
    def oversee():
        with file:
            file.writelines(iter(pieces.get, None))
            file.writelines(row.line() for row in rows)
            file.write(b" failed" if check() else b"")

    file, pieces, rows = begin(), queue.Queue(), [Source(None) for _ in range(200)]
    check = make_check(Source(in_a_pool(feed, pieces, 0)))
    on_a_thread(oversee)
    assert stored() == b"ha failed"


def test_a_workers_variable_is_not_the_global_of_that_name(begin, stored, monkeypatch):
    def consume():
        write_all(file, pieces)
        global_feeder = "its own"
        assert global_feeder

    file, pieces = begin(), queue.Queue()
    monkeypatch.setitem(globals(), "global_feeder", in_a_pool(feed, pieces, 0))
    on_a_thread(consume)
    assert stored() == b"old"


def test_an_object_that_cannot_be_looked_at_costs_no_item(begin, stored):
    class Touchy(type):
        def __eq__(cls, other):
            raise RuntimeError

        __hash__ = type.__hash__

    file, pieces = begin(), queue.Queue()
    in_a_pool(feed, pieces, 0)
    assert in_a_pool(lambda _: write_all(file, pieces), Touchy("Odd", (), {})()).exception() is None
    assert stored() == b"old"


def test_a_worker_may_check_on_its_feeder_through_other_objects(begin, stored):
    def oversee():
        write_all(owner.pipeline.file, owner.pipeline.pieces)
        owner.pipeline.check()

    owner = SimpleNamespace(pipeline=Pipeline(begin(), queue.Queue()))
    owner.pipeline.feeders.append(in_a_pool(feed, owner.pipeline.pieces, 0))
    on_a_thread(oversee)
    assert stored() == b"ha"


@any_feeder
@pytest.mark.parametrize("divisors", [(0, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_a_dead_feeder_costs_only_the_file_of_its_own_stream(
    fs, root, begin, stored, quiet_deaths, run_feeder, divisors
):
    def feed_more(pieces, divisor):
        pieces.put(b"first")
        feed(pieces, divisor)

    def serve():
        with begin():
            for number, divisor in enumerate(divisors):
                run_feeder(feed_more, pieces := queue.Queue(), divisor)
                pieces.get()
                write_all(fs.open(f"{root}/{number}", "wb"), pieces)

    on_a_thread(serve)
    assert (stored(), [fs.exists(f"{root}/{each}") for each in range(3)]) == (b"ha", [*map(bool, divisors)])


def feed_until(pieces, items, sentinel, divisor):
    try:
        for item in items:
            pieces.put(item)
        return 1 / divisor
    finally:
        pieces.put(sentinel)


@pytest.mark.parametrize("sentinel", [None, object(), b"", ""], ids=["None", "object", "bytes", "str"])
@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize(("divisors", "expected"), [((1, 0), b"halflf"), ((0,), b"old")])
def test_any_sentinel_ends_a_stream(begin, stored, sentinel, is_reused, divisors, expected):
    def serve():
        with begin() as file:
            for divisor in divisors:
                in_a_pool(feed_until, pieces := reused or queue.Queue(), [b"lf"], sentinel, divisor)
                file.writelines(iter(pieces.get, sentinel))

    reused = is_reused and queue.Queue()
    on_a_thread(serve)
    assert stored() == expected


def test_an_empty_piece_ends_no_stream(begin, stored):
    file, pieces = begin(), queue.Queue()
    in_a_pool(feed_until, pieces, [b"l", b"", b"f"], None, 0)
    on_a_thread(write_all, file, pieces)
    assert stored() == b"old"


def test_an_empty_item_of_another_queue_ends_no_stream(begin, stored):
    file, pieces, labels = begin(), queue.Queue(), queue.Queue()
    labels.put("")
    in_a_pool(feed, pieces, 0)
    on_a_thread(lambda: (labels.get(), write_all(file, pieces)))
    assert stored() == b"old"


def test_a_stream_stays_ended_though_its_worker_puts_an_item_back(begin, stored):
    def serve():
        file.writelines(iter(first.get, None))
        first.put(b"again")
        write_all(file, second)

    file, first, second = begin(), queue.Queue(), queue.Queue()
    in_a_pool(feed, first, 1)
    in_a_pool(feed, second, 0)
    on_a_thread(serve)
    assert stored() == b"half"


def test_a_free_place_in_a_pool_of_connections_ends_no_stream(begin, stored):
    def consume():
        with file:
            for piece in iter(pieces.get, None):
                connection = connections.get() or ["connection"]
                file.write(piece)
                connections.put(connection)

    file, pieces, connections = begin(), queue.Queue(), queue.Queue()
    for _ in range(2):
        connections.put(None)
    in_a_pool(feed_until, pieces, [b"l", b"f"], None, 0)
    on_a_thread(consume)
    assert stored() == b"old"


@either_ending
def test_a_death_is_passed_down_a_pipeline(begin, stored, quiet_deaths, divisor, expected):
    def pass_on():
        for piece in iter(first.get, None):
            second.put(piece)
        second.put(None)

    file, first, second = begin(), queue.Queue(), queue.Queue()
    on_a_thread(feed, first, divisor)
    in_a_pool(pass_on)
    in_a_pool(write_all, file, second)
    assert stored() == expected


def test_a_dead_proxy_in_a_callback_costs_no_item(quiet_deaths):
    async def main(proxy):
        asyncio.current_task().add_done_callback(lambda _: [proxy])
        return await asyncio.to_thread(pieces.get)

    on_a_thread(feed, pieces := queue.Queue(), 0)
    assert asyncio.run(main(weakref.proxy(threading.Event()))) is None


def test_a_worker_may_hold_its_feeder_in_a_global(begin, stored, monkeypatch):
    def oversee():
        assert global_feeder.exception()
        write_all(file, pieces)

    file, pieces = begin(), queue.Queue()
    monkeypatch.setitem(globals(), "global_feeder", in_a_pool(feed, pieces, 0))
    on_a_thread(oversee)
    assert stored() == b"ha"


def test_a_worker_may_close_while_the_pool_is_reporting_its_feeders_death(begin, stored, monkeypatch):
    def report(job, error, original=Future.set_exception):
        is_reporting.set()
        worker.join()
        original(job, error)

    file, pieces, is_reporting = begin(), queue.Queue(), threading.Event()
    monkeypatch.setattr(Future, "set_exception", report)
    worker = started(lambda: is_reporting.wait(WAIT) and write_all(file, pieces))
    in_a_pool(feed, pieces, 0)
    assert (file.closed, stored()) == (True, b"old")


def test_a_worker_may_close_before_all_have_heard_of_its_feeders_death(begin, stored):
    def hear_first(job):
        with catching():
            job.result()
        on_a_thread(write_all, file, pieces)

    file, pieces, is_heard = begin(), queue.Queue(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: is_heard.wait(WAIT) and feed(pieces, 0)).add_done_callback(hear_first)
        is_heard.set()
    assert (file.closed, stored()) == (True, b"old")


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


async def keeping_exceptions(*works):
    await asyncio.gather(*works, return_exceptions=True)


async def waiting_for_all(*works):
    await asyncio.wait([*map(asyncio.create_task, works)])


async def catching_for_all(*works):
    running = [*map(asyncio.create_task, works)]
    try:
        await asyncio.gather(*running)
    except ZeroDivisionError:
        await running[0]


any_siblings = pytest.mark.parametrize(
    "together", [asyncio.gather, in_a_group, keeping_exceptions, waiting_for_all, catching_for_all]
)


@either_ending
@any_siblings
@pytest.mark.parametrize("are_jobs", [False, True])
def test_a_feeder_may_die_beside_its_worker(begin, stored, together, are_jobs, divisor, expected):
    async def main():
        if are_jobs:
            pieces, run = queue.Queue(), asyncio.to_thread
            await together(run(write_all, begin(), pieces), run(feed, pieces, divisor))
        else:
            pieces = asyncio.Queue()
            await together(write_all_as_a_task(begin(), pieces), feed_as_a_task(pieces, divisor))

    with contextlib.suppress(ZeroDivisionError, ExceptionGroup):
        asyncio.run(main())
    assert stored() == expected


@either_ending
def test_a_feeder_that_nobody_awaits_may_die(begin, stored, divisor, expected):
    async def main():
        asyncio.get_running_loop().call_soon(asyncio.create_task, feed_as_a_task(pieces, divisor))
        await write_all_as_a_task(begin(), pieces)

    pieces = asyncio.Queue()
    asyncio.run(main())
    assert stored() == expected


@pytest.mark.parametrize("start", [asyncio.create_task, asyncio.gather, asyncio.shield])
@pytest.mark.parametrize(("is_checked", "expected"), [(True, b"ha"), (False, b"old")])
def test_a_task_may_check_on_a_feeder_that_it_holds(begin, stored, start, is_checked, expected):
    async def main():
        feeder = start(feed_as_a_task(pieces := asyncio.Queue(), 0))
        with begin():
            await pieces.get()
            if is_checked:
                await asyncio.gather(feeder, return_exceptions=True)
        await feeder

    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())
    assert stored() == expected


@pytest.mark.parametrize(
    "start",
    [
        lambda *call: asyncio.create_task(asyncio.to_thread(*call)),
        lambda *call: asyncio.get_running_loop().run_in_executor(None, *call),
    ],
)
def test_a_task_that_checks_its_job_only_after_the_close_publishes_nothing(begin, stored, start):
    async def main():
        feeder = start(lambda: is_held.wait(WAIT) and feed(pieces, 0))
        await asyncio.sleep(0)
        with begin():
            is_held.set()
            await asyncio.to_thread(pieces.get)
            await asyncio.wait([feeder])
        await feeder

    pieces, is_held = queue.Queue(), threading.Event()
    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())
    assert stored() == b"old"


def next_item(pieces):
    try:
        return pieces.get(timeout=WAIT)
    except queue.Empty:
        return b"late"


@either_ending
@pytest.mark.parametrize("run_feeder", [on_a_thread, in_a_pool])
@pytest.mark.parametrize(
    "getter",
    [lambda it: it.get, lambda it: lambda: it.get(timeout=WAIT), lambda it: functools.partial(next_item, it)],
)
def test_a_task_may_have_a_thread_wait_for_its_items(
    begin, stored, quiet_deaths, run_feeder, getter, divisor, expected
):
    async def main():
        while piece := await asyncio.to_thread(getter(pieces)):
            file.write(piece)
        file.close()

    file, pieces = begin(), queue.Queue()
    run_feeder(feed, pieces, divisor)
    asyncio.run(main())
    assert stored() == expected


def test_a_task_may_poll_the_queue_of_a_job_that_it_holds(begin, stored, monkeypatch):
    async def main():
        with begin():
            feeder = asyncio.get_running_loop().run_in_executor(None, feed_when_held)
            is_held.set()
            pieces.get(timeout=WAIT)
            with catching():
                await feeder

    def feed_when_held():
        is_held.wait(WAIT)
        with monkeypatch.context() as patches:  # The loop is waiting for the sentinel.
            patches.setattr(tasks, "wait_for_turn", lambda _: pytest.fail("It has waited for the loop"))
            feed(pieces, 0)

    pieces, is_held = queue.Queue(), threading.Event()
    asyncio.run(main())
    assert stored() == b"ha"


def test_a_groups_failure_that_is_caught_costs_only_the_file_inside_it(fs, root, begin, stored):
    async def main():
        with fs.open(f"{root}/report", "wb"):
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(feed_as_a_task(pieces := asyncio.Queue(), 0))
                    await write_all_as_a_task(begin(), pieces)
            except* ZeroDivisionError:
                pass

    asyncio.run(main())
    assert (stored(), fs.exists(f"{root}/report")) == (b"old", True)


CALLS = {
    "task": lambda pieces: asyncio.create_task(feed_as_a_task(pieces, 0)),
    "wait_for": lambda pieces: asyncio.wait_for(feed_as_a_task(pieces, 0), WAIT),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_task_that_waits_to_catch_a_feeders_exception_costs_no_file(begin, stored, call):
    async def main():
        pieces = asyncio.Queue()
        writer = asyncio.create_task(write_all_as_a_task(begin(), pieces))
        try:
            await CALLS[call](pieces)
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


def test_a_task_that_waits_to_catch_a_jobs_exception_costs_no_file(begin, stored):
    async def main():
        try:
            await asyncio.to_thread(feed, pieces, 0)
        except ZeroDivisionError:
            on_a_thread(write_all, file, pieces)

    file, pieces = begin(), queue.Queue()
    asyncio.run(main())
    assert stored() == b"ha"
