"""Lets one thread ask the work that it gave to others to stop, and bounds what Ctrl-C waits for."""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

from warmfs.threads import try_to_start

T = TypeVar("T")

CHECK_SECONDS = 0.1  # No wait goes on for longer without a look at whether it is still wanted.

# After Ctrl-C. These are real seconds, since a person is waiting.
_REPLY_SECONDS = 0.3
_CLEAN_UP_SECONDS = 0.75
_EXIT_SECONDS = 1.5


class Cancelled(BaseException):
    """Unwinds cancelled work. Whoever cancelled has an error of their own, so users never see this one."""


class Scope:
    """Work that is cancelled together. A new scope without a parent shields its work."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self._parent = parent
        self._cancelled = False
        self.call: Call = parent.call if parent else Call()

    @property
    def cancelled(self) -> bool:
        is_stopped = self._cancelled or self.call.interrupted_at is not None
        return is_stopped or (self._parent is not None and self._parent.cancelled)

    def cancel(self) -> None:
        """While Ctrl-C is being handled, this stops the enclosing scopes too, which it will unwind."""
        self._cancelled = True
        self.call.notice_interrupt()

    def run(self, work: Callable[[], T]) -> T:
        # In a copy of the context there is nothing to undo, which an interrupt could skip.
        context = copy_context()
        context.run(_current.set, self)
        return context.run(work)


class Call:
    """What all the scopes of one call of the user's share."""

    def __init__(self) -> None:
        self.interrupted_at: float | None = None
        self.has_given_up = False  # On a request, and none has succeeded since.
        self._handled_at_start = id(sys.exception())  # An emergency save is not what was interrupted.

    def notice_interrupt(self) -> None:
        if self.interrupted_at is None and id(sys.exception()) != self._handled_at_start:
            self.interrupted_at = _interrupted_at()


_current: ContextVar[Scope | None] = ContextVar("warmfs_scope", default=None)
_unfinished: dict[threading.Thread, float] = {}  # Clean-ups, and until when an exit waits for each.


def current_scope() -> Scope | None:
    return _current.get()


def raise_if_cancelled() -> None:
    scope = _current.get()
    if scope is not None and scope.cancelled:
        raise Cancelled


def raise_if_abandoned() -> None:
    """For work that may be taking effect, whose outcome a clean-up needs: only Ctrl-C gives up on it."""
    scope = _current.get()
    since = scope and scope.call.interrupted_at
    if since and time.monotonic() > since + _REPLY_SECONDS:
        raise Cancelled


def wait_for(is_done_within: Callable[[float], bool]) -> None:
    """Wait for other threads' work, as on `event.wait`, for as long as this thread's own is wanted."""
    while not is_done_within(CHECK_SECONDS):
        raise_if_cancelled()


def clean_up(work: Callable[[], object]) -> None:
    """Run `work` even if cancelled. Ctrl-C waits only a moment, and leaves the rest to a thread.

    It must deal with its own errors.
    """
    scope = _current.get()
    since = (scope and scope.call.interrupted_at) or _interrupted_at()
    # A Ctrl-C that is yet to come stops the main thread by itself, and then waits for the others in its call.
    if since is None and (scope is None or threading.current_thread() is threading.main_thread()):
        Scope().run(work)
        return

    def finish() -> None:
        try:
            work()
        finally:
            del _unfinished[thread]

    thread = threading.Thread(target=Scope().run, args=(finish,), name="warmfs-clean-up", daemon=True)
    _unfinished[thread] = time.monotonic() + _EXIT_SECONDS
    if not try_to_start(thread):
        thread.run()
        return
    while scope and since is None and thread.is_alive():
        thread.join(CHECK_SECONDS)
        since = scope.call.interrupted_at
    if since is not None:
        thread.join(since + _CLEAN_UP_SECONDS - time.monotonic())


def _interrupted_at() -> float | None:
    """When the Ctrl-C that is being handled was first seen. Everything that it unwinds shares that time."""
    error = sys.exception()
    if not isinstance(error, KeyboardInterrupt):
        return None
    return float(vars(error).setdefault("_warmfs_seen_at", time.monotonic()))


@atexit.register
def _wait_at_exit() -> None:
    for thread, deadline in list(_unfinished.items()):
        if thread.is_alive():
            thread.join(deadline - time.monotonic())
