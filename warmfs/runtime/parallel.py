"""Doing many things at once inside one call.

`gather` runs coroutines side by side on the caller's loop, for work that waits for a store. `Workers.map`
does the same with plain functions on threads, for work that keeps a core busy. `blocking` lets a coroutine
call a function that blocks.
"""

import itertools
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from warmfs.clock import Clock, SystemClock
from warmfs.runtime import forks
from warmfs.runtime.cancellation import CHECK_SECONDS, Cancelled, Scope, current_scope, raise_if_cancelled
from warmfs.runtime.interpreter import Lock, RLock
from warmfs.runtime.loop import Event, Task, current_task, sleep
from warmfs.runtime.signals import handler_depth

T = TypeVar("T")
R = TypeVar("R")

IDLE_SECONDS = 2.0  # After which any of our threads ends.
_BRIEF_SECONDS = 0.001
_SLOW_IN_A_ROW, _HANDED_OVER = 4, 64  # After so many slow calls, so many go to threads before the next try.


async def gather(function: Callable[[T], Awaitable[R]], items: Sequence[T], most: int) -> list[R]:
    """Apply `function` to `most` items at a time, in order.

    The first error cancels the rest, and is raised once none of it is running.
    """
    if len(items) < 2 or most < 2:
        return [await function(item) for item in items]
    batch: _Batch[R] = _Batch()
    loop, results, indexes = current_task().loop, batch.results, iter(range(len(items)))

    def stop(error: BaseException) -> None:
        is_first = not batch.errors
        batch.fail(error)
        if is_first and batch.errors:
            loop.wake_all()

    async def drain() -> None:
        try:
            for index in indexes:
                raise_if_cancelled()
                results[index] = await function(items[index])
        except BaseException as error:
            stop(error)

    tasks: list[Task[None]] = []
    try:
        for _ in range(min(len(items), most)):
            tasks.append(loop.start(drain(), batch.scope))
        for task in tasks:
            await task.done.wait_shielded()
            task.result()
    except BaseException as interrupt:
        stop(interrupt)
        for task in tasks:
            await task.done.wait_shielded()
    return batch.finish(len(items))


async def for_each(function: Callable[[T], Awaitable[object]], items: Iterable[T], most: int) -> None:
    """As `gather`, for more items than should be held at once."""
    remaining = iter(items)
    first = list(itertools.islice(remaining, most))
    remaining = itertools.chain(first, remaining)

    async def drain(_: object) -> None:
        for item in remaining:
            raise_if_cancelled()
            await function(item)

    await gather(drain, range(len(first)), most)


async def both(first: Callable[[], Awaitable[T]], second: Callable[[], Awaitable[R]]) -> tuple[T, R]:
    jobs: list[Callable[[], Awaitable[Any]]] = [first, second]
    one, other = await gather(lambda job: job(), jobs, 2)
    return one, other


async def blocking(function: Callable[..., T], *arguments: Any) -> T:
    """Call what may block, on another thread if this one has more to do. It has ended when this returns."""
    if current_task().may_block:
        return function(*arguments)
    scope, done, values, errors = Scope(current_scope()), Event(), list[T](), list[BaseException]()

    def work() -> None:
        try:
            values.append(scope.run(lambda: function(*arguments)))
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    jobs: list[Any] = []
    try:
        _blocking_workers.submit(work, jobs).run_if_queued()  # As when no thread can be started.
        await done.wait_shielded()
    except BaseException:
        scope.cancel()
        for job in jobs:
            job.withdraw()
        raise
    if errors:
        raise errors.pop()
    return values.pop()


class _Brief:
    """Calls on a small local file. A thread costs more than they do, unless the mount proves slow."""

    _slow = _to_hand_over = 0  # Hints, which no lock guards.

    async def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._to_hand_over > 0:
            self._to_hand_over -= 1
            return await blocking(function, *arguments)
        start = time.monotonic()
        result = function(*arguments)
        self._slow = self._slow + 1 if time.monotonic() - start > _BRIEF_SECONDS else 0
        self._to_hand_over = _HANDED_OVER if self._slow >= _SLOW_IN_A_ROW else 0
        return result


briefly = _Brief()


async def sleep_on(clock: Clock, seconds: float) -> None:
    """Sleep by that clock. Any other than the system's is a test's, and takes no time."""
    if isinstance(clock, SystemClock):
        await sleep(seconds)
    else:
        raise_if_cancelled()
        clock.sleep(seconds)


class SingleFlight:
    """Lets one caller do the work that many need at once."""

    def __init__(self) -> None:
        # By process, since a child would wait for ever for its parent's.
        self._current: dict[tuple[int, str], Event] = {}

    async def lead(self, work: Callable[[], Awaitable[object]], subject: str = "") -> bool:
        """Do `work`; or wait for whoever is doing it on that subject, and return False."""
        if handler_depth():  # The leader may be the interrupted call.
            await work()
            return True
        mine, key = Event(), (os.getpid(), subject)
        try:
            if (current := self._current.setdefault(key, mine)) is mine:
                await work()
                return True
            await current.wait()
            return False
        finally:
            if self._current.get(key) is mine:
                del self._current[key]
            mine.set()


class Workers:
    """A pool of daemon threads that cannot deadlock: whoever waits for a job that has no thread runs it.

    Threads start when needed, and end when idle or when the pool is collected.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._threads = _Threads(self.limit)

    def __del__(self) -> None:
        if hasattr(self, "_threads"):  # Not if Ctrl-C cut its making short.
            self._threads.dismiss()

    def submit(self, work: Callable[[], None], record: list["Job"] | None = None) -> "Job":
        """The job joins `record` before it can start, so that an interrupt here leaves none untracked."""
        job = Job(work, self._threads)
        if record is not None:
            record.append(job)
        if handler_depth():
            job.run()
        else:
            self._threads.add(job)
        return job

    def map(self, function: Callable[[T], R], items: Sequence[T], most: int | None = None) -> list[R]:
        """Apply `function` in parallel, on at `most` so many threads; the calling one takes the first item.

        The first error cancels the rest, and is raised once none of it is running.
        """
        if len(items) < 2 or handler_depth():
            return [function(item) for item in items]
        batch: _Batch[R] = _Batch()
        # Without the GIL, a range's iterator can give two threads the same index.
        indexes = itertools.takewhile(len(items).__gt__, itertools.count(1))

        def drain(own: int | None = None) -> None:
            try:
                if own is not None:
                    batch.results[own] = function(items[own])
                for index in indexes:
                    raise_if_cancelled()
                    batch.results[index] = function(items[index])
            except BaseException as error:
                batch.fail(error)

        helpers: list[Job] = []
        try:
            for _ in range(min(len(items), self.limit, most or self.limit) - 1):
                self.submit(lambda: batch.scope.run(drain), helpers)
            batch.scope.run(lambda: drain(0))
            for helper in helpers:
                helper.withdraw()
        except BaseException:
            batch.scope.cancel()
            for helper in helpers:
                helper.withdraw()
            raise
        return batch.finish(len(items))

    def both(self, first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
        jobs: list[Callable[[], Any]] = [first, second]
        one, other = self.map(lambda job: job(), jobs)
        return one, other


class Job:
    """Work that runs at most once. It must deal with its own errors."""

    def __init__(self, work: Callable[[], None], threads: "_Threads") -> None:
        self._work: Callable[[], None] | None = work
        self._threads = threads
        self._running = Lock()  # Is taken before `_work` is read, and held while it runs.
        self._done = Latch()

    def run(self) -> None:
        if not self._running.locked():
            with self._running:
                try:
                    if (work := self._work) is not None:
                        work()
                finally:
                    self._work = work = None
                    self._done.open()

    def run_if_queued(self) -> None:
        """Run here and now, if the job is queued and the threads are all busy."""
        if self._threads.idle < 0:
            self.run()

    def withdraw(self) -> None:
        """Keep the job from starting, or wait for it if it has."""
        self._work = None
        while self._running.locked() and not self._done.is_open:
            self._done.wait_briefly()


class _Threads:
    """The threads and their queue. They do not keep their `Workers` alive."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = RLock()  # Guards both counts.
        self._count = 0
        self.idle = 0  # Threads without a job, less jobs without a thread.

    def add(self, job: Job) -> None:
        with self._lock:
            self.idle -= 1
            self._queue.put(job)
            if self.idle < 0 and self._count < self._limit:
                thread = threading.Thread(target=self._serve, name="warmfs-worker", daemon=True)
                if try_to_start(thread):
                    self._count += 1
                    self.idle += 1

    def dismiss(self) -> None:
        """End the threads once what is queued has been done. Each tells the next."""
        self._queue.put(None)  # SimpleQueue.put is safe in a finalizer.

    def _serve(self) -> None:
        while True:
            try:
                job = self._queue.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self.idle > 0:
                        self.idle -= 1
                        self._count -= 1
                        return
                continue
            if job is None:
                self.dismiss()
                return
            job.run()
            with self._lock:
                self.idle += 1


class _Batch(Generic[R]):
    """What the tasks of one `gather`, or the threads of one `map`, share."""

    def __init__(self) -> None:
        self.scope = Scope(current_scope())
        self.results: dict[int, R] = {}
        self.errors: list[BaseException] = []

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, Cancelled):
            self.errors.append(error)
            self.scope.cancel()

    def finish(self, count: int) -> list[R]:
        if errors := self.errors:
            errors.sort(key=lambda error: isinstance(error, Exception))  # An interrupt outranks the others.
            del errors[1:]
            raise errors.pop()
        raise_if_cancelled()
        return [self.results[index] for index in range(count)]


class Latch:
    """A `threading.Event` that a signal handler can wait for, even if it has interrupted a wait for it."""

    def __init__(self) -> None:
        self.is_open = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def open(self) -> None:
        """Only one thread at a time may call it."""
        if not self.is_open:
            self.is_open = True
            self._gate.release()

    def wait_briefly(self) -> None:
        """A signal that lands on another thread, or just before the wait, does not wake the main thread."""
        if not self.is_open and self._gate.acquire(timeout=CHECK_SECONDS):
            self._gate.release()


def try_to_start(thread: threading.Thread) -> bool:
    """False if there is no thread to be had, as in an interpreter that is exiting."""
    try:
        thread.start()
    except RuntimeError as error:
        if "release unlocked lock" in str(error) and error.__context__:
            raise error.__context__ from None  # A signal's exception broke the wait inside `start`.
        return False
    return True


# Callers bound their own work. A limit here could deadlock, since what blocks may wait for more of the same.
_blocking_workers = Workers(4096)
