"""Whether the thread, task or job that fed a queue has ended with the exception for which it put a sentinel.

A feeder seldom waits for its worker. Nothing here keeps the exception, whose traceback may hold a model.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from warmfs.runtime.interpreter import exceptions_of_other_threads
from warmfs.runtime.propagation import causes, endings, frames, reach, tasks

_FATE = "_warmfs_fate"  # On a thread, a task or a job.
_RUNNERS = ("threading", "concurrent", "asyncio", "anyio")  # Their `except` only reports a death.
_IMPLIED_NAMES = {"__await__", "_tasks"}  # `await` uses the first, and the end of a task group the second.


class Feeder(NamedTuple):
    handles: "list[weakref.ref[Any]]"  # The objects through which a program can check on it.
    has_died: Callable[[], bool]

    def death_for(self, stack: list[FrameType]) -> Callable[[], bool]:
        """A worker that holds the feeder may have checked on it, and want its file all the same."""
        own = [
            each for each in stack if not (_is_runner(each) or frames.module_of(each).startswith(__package__))
        ]
        found = set(map(id, reach.used_by(own, _IMPLIED_NAMES)))
        held = [each for each in self.handles if (handle := each()) is not None and id(handle) in found]
        return lambda: self.has_died() and all(_is_unchecked(each()) for each in held)


class _Fate:
    """How a feeder has ended. It outlives a future that the program has dropped."""

    def __init__(self, future: Any = None) -> None:
        self._future = future and weakref.ref(future)  # It has its exception before it calls back.
        self._marks: set[str | None] = set()

    def note(self, error: BaseException | None) -> None:
        self._marks |= causes.known_marks(error)

    def note_future(self, future: Any) -> None:
        self.note(future._exception)  # Unlike `exception()`, this leaves asyncio's complaint in place.

    def is_death_of(self, cause: causes.Cause) -> bool:
        """It looks in the order in which a death is reported, or it could miss one that is under way."""
        error = exceptions_of_other_threads().get(cause.thread)
        catcher = error.__traceback__ if error is not None else None
        if catcher and _is_runner(catcher.tb_frame) and cause.mark in causes.known_marks(error):
            return True
        if self._future and (future := self._future()):
            is_anyios = not (isinstance(future, concurrent.futures.Future) or tasks.is_task(future))
            if is_anyios and not future.done():  # Its thread reports through the loop.
                tasks.wait_for_turn(future.get_loop())
            self.note_future(future)
        return cause.mark in self._marks


class PoolCall:
    """A function that a `ThreadPool` has been given, whose jobs have no future."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self.handles: list[weakref.ref[Any]] = []
        self.fate = _Fate()

    def run(self, /, *given: Any, **named: Any) -> object:
        try:
            return self._function(*given, **named)
        finally:
            if sys.exception() is not None:
                self.fate.note(sys.exception())


def watch(worker: Any, cause: causes.Cause) -> Feeder | None:
    """Call in the feeder's clean-up. None if that exception cannot be its death."""
    is_thread = isinstance(worker, threading.Thread)
    if worker is threading.main_thread():  # Any other exception is left in `sys.last_value`.
        return Feeder([weakref.ref(worker)], endings.watch_exit()) if cause.name == "SystemExit" else None
    for frame in frames.outwards(sys._getframe(1)) if is_thread else ():
        if frame.f_code is PoolCall.run.__code__:
            call = frame.f_locals["self"]
            return Feeder(call.handles, functools.partial(call.fate.is_death_of, cause))
    woken = [] if is_thread else tasks.woken_by_end_of(worker)
    if any(map(_may_catch, itertools.takewhile(tasks.awaits_one, filter(tasks.is_task, woken)))):
        return None
    if not (fate := getattr(worker, _FATE, None)):
        object.__setattr__(worker, _FATE, fate := _follow(worker))
    return Feeder([*map(weakref.ref, (worker, *woken))], functools.partial(fate.is_death_of, cause))


def _follow(worker: Any) -> _Fate:
    if isinstance(worker, threading.Thread):
        endings.on_death_of_this_thread((fate := _Fate()).note)
        return fate
    fate = _Fate(worker)
    if isinstance(worker, concurrent.futures.Future):
        worker.add_done_callback(fate.note_future)
    else:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            worker.get_loop().call_soon_threadsafe(worker.add_done_callback, fate.note_future)
    return fate


def _is_unchecked(handle: Any) -> bool:
    """Only asyncio's futures show whether anybody has looked."""
    return hasattr(handle, "_log_traceback") and (handle._log_traceback or not handle.done())


def _is_runner(frame: FrameType) -> bool:
    return frames.module_of(frame).partition(".")[0] in _RUNNERS


def _may_catch(task: Any) -> bool:
    """A task that awaits just the feeder is its caller, though it hears of the exception a turn late."""
    own = itertools.filterfalse(_is_runner, tasks.stack_of(task))
    guards = (each for frame in own for each in frames.handlers_at(frame.f_code, frame.f_lasti).guarding)
    return any(each.catches for each in guards)
