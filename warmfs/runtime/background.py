"""Work that goes on between the user's calls.

`spawn` runs a coroutine on one shared thread, which starts when needed and ends when idle. `Periodic` calls a
method every second on a thread of its own, as the caches need for expiring blocks while nobody reads.
"""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from warmfs.clock import Clock, watch
from warmfs.errors import logger
from warmfs.runtime import forks
from warmfs.runtime.cancellation import CHECK_SECONDS, Scope, current_scope, interrupted_at
from warmfs.runtime.interpreter import RLock
from warmfs.runtime.loop import Loop, Task, Work, adopt, this_threads_loop
from warmfs.runtime.parallel import IDLE_SECONDS, try_to_start
from warmfs.runtime.signals import handler_depth

T = TypeVar("T")

# After Ctrl-C. These are real seconds, since a person is waiting.
_CLEAN_UP_SECONDS = 0.75
_EXIT_SECONDS = 1.5
_STUCK_SECONDS = 5

_INTERVAL_SECONDS = 1.0  # Between the calls of a `Periodic`.

# An event asks for a call and is set after it; None asks the thread to end.
_Inbox = queue.SimpleQueue[threading.Event | None]


class _Background:
    def __init__(self) -> None:
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self.loop = Loop()
        self.busy_at = 0.0  # When it last began a turn, or was given a task.
        self.clean_ups: dict[Task[Any], float] = {}  # And until when an exit waits for each.
        self._lock = RLock()  # Guards the flag, and adding a task while it is set.
        self._has_thread = False
        self._turning = threading.Lock()  # Ctrl-C can hide that a thread was started.

    def spawn(self, work: Work[T], scope: Scope) -> Task[T]:
        if handler_depth():
            return this_threads_loop().start(work, scope)
        with self._lock:
            self.busy_at = time.monotonic()
            # First, so that a new thread starts on it while it has the GIL.
            task = self.loop.start(work, scope)
            if not self._has_thread:
                thread = threading.Thread(target=self._serve, name="warmfs-background", daemon=True)
                try:
                    self._has_thread = try_to_start(thread)
                except BaseException:  # The caller will not hear of the task.
                    scope.cancel()
                    raise
            if self._has_thread or not self._turning.acquire(timeout=CHECK_SECONDS):
                return task
            task.withdraw()
            self._turning.release()
        task = this_threads_loop().start(work, scope)  # The interpreter is exiting.
        while not task.done.is_set:
            task.loop.turn()
        return task

    def _serve(self) -> None:
        with self._turning:
            adopt(loop := self.loop)
            idle_since = time.monotonic()
            while True:
                was_busy, self.busy_at = bool(loop.tasks), time.monotonic()
                loop.turn(CHECK_SECONDS if was_busy else IDLE_SECONDS)
                if was_busy or loop.tasks:
                    idle_since = time.monotonic()
                elif time.monotonic() - idle_since >= IDLE_SECONDS:
                    with self._lock:
                        if not loop.tasks:
                            self._has_thread = False
                            return


_background = _Background()


def spawn(work: Work[T], scope: Scope) -> Task[T]:
    """Start `work` on the background thread, or on this one where no other can serve."""
    return _background.spawn(work, scope)


def is_stuck(task: Task[Any]) -> bool:
    """Whether a signal handler waits in vain, since the thread needs a lock of the interrupted call's."""
    is_awaited = handler_depth() and task.loop is _background.loop and not task.done.is_set
    return bool(is_awaited) and time.monotonic() > _background.busy_at + _STUCK_SECONDS


def wake_background() -> None:
    """Call after cancelling a scope, so that its tasks see it at once."""
    _background.loop.wake_all()


async def clean_up(work: Work[None]) -> None:
    """Finish `work` even if cancelled. Ctrl-C waits only a moment, and leaves the rest to the background.

    It must deal with its own errors.
    """
    scope, clean_ups = current_scope(), _background.clean_ups
    since = interrupted_at()

    def is_overdue() -> bool:
        start = (scope and scope.call.interrupted_at) or since
        return start is not None and time.monotonic() >= start + _CLEAN_UP_SECONDS

    for ended in [each for each in list(clean_ups) if each.done.is_set]:
        clean_ups.pop(ended, None)
    clean_ups[task := spawn(work, Scope())] = time.monotonic() + _EXIT_SECONDS
    await task.done.wait(is_overdue)
    if task.done.is_set:
        clean_ups.pop(task, None)
        task.result()


@atexit.register
def wait_for_clean_ups() -> None:
    for task, deadline in list(_background.clean_ups.items()):
        while not task.done.is_set and time.monotonic() < deadline:
            time.sleep(CHECK_SECONDS / 10)


class Periodic:
    """Calls a method every second, and whenever a fake clock moves, without keeping its object alive."""

    def __init__(self, method: Callable[[], None], clock: Clock) -> None:
        self._method = weakref.WeakMethod(method)
        self._lock = RLock()  # Guards starting and stopping.
        self._running: tuple[threading.Thread, _Inbox] | None = None
        self._stopped = False
        watch(clock, self._wait_for_call)
        forks.reset_in_children(self)

    def start(self) -> None:
        if self._running:
            return
        with self._lock:
            if self._running or self._stopped:
                return
            inbox = _Inbox()
            thread = threading.Thread(
                target=_call_periodically, args=(self._method, inbox), name="warmfs-pruner", daemon=True
            )
            if try_to_start(thread):
                self._running = thread, inbox

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            running, self._running = self._running, None
        if running:
            thread, inbox = running
            inbox.put(None)
            if thread is not threading.current_thread():
                thread.join()

    def after_fork(self) -> None:
        self._lock = RLock()
        was_running, self._running = self._running, None
        if was_running:
            self.start()

    def __del__(self) -> None:
        if self._running:
            self._running[1].put(None)  # SimpleQueue.put is safe in a finalizer.

    def _wait_for_call(self) -> None:
        done = threading.Event()
        with self._lock:
            if not self._running or self._running[0] is threading.current_thread():
                return
            self._running[1].put(done)
        done.wait()


def _call_periodically(reference: weakref.WeakMethod[Callable[[], None]], inbox: _Inbox) -> None:
    while True:
        try:
            request = inbox.get(timeout=_INTERVAL_SECONDS)
        except queue.Empty:
            request = threading.Event()
        if request is None:
            return
        _call_once(reference)
        request.set()


def _call_once(reference: weakref.WeakMethod[Callable[[], None]]) -> None:
    try:
        if method := reference():
            method()
    except Exception:
        logger.exception("Pruning the cache failed")
