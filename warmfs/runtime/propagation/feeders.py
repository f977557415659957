"""Whether the thread, task or job that fed a queue has ended with the exception for which it put a sentinel.

A feeder seldom waits for its worker. Nothing here keeps the exception, whose traceback may hold a model.
"""

import concurrent.futures
import contextlib
import functools
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from warmfs.runtime.interpreter import exceptions_of_other_threads
from warmfs.runtime.propagation import causes, endings, frames, tasks

_FATE = "_warmfs_fate"  # On a thread, a task or a job.
_RUNNERS = ("threading", "concurrent", "asyncio", "anyio")  # Their `except` only reports a death.
_MAX_SEARCHED_BYTES = 4096  # A larger container holds data, and no threads.

T = TypeVar("T")
Handles = list[weakref.ref[Any]]  # The objects through which a program can check on a feeder.


class Feeder(NamedTuple):
    handles: Handles
    has_died: Callable[[], bool]

    def is_known_to(self, stack: Iterable[FrameType]) -> bool:
        """Code that has the feeder in a variable, a list or an attribute can check on it by itself."""
        values = [value for frame in stack for value in frame.f_locals.values()]
        parts = gc.get_referents(*filter(_is_small, values))
        attributes = gc.get_referents(*(each for each in parts if type(each) is dict and _is_small(each)))
        known = {id(handle) for each in self.handles if (handle := each()) is not None}
        return not known.isdisjoint(map(id, (*values, *parts, *attributes)))


class _Fate:
    """How a feeder has ended. It outlives a future that the program has dropped."""

    def __init__(self, handles: Handles, future: Any = None) -> None:
        self.handles = handles
        self._thread = threading.get_ident()
        self._future = future and weakref.ref(future)  # It has its exception before it calls back.
        self._marks: set[str | None] = set()

    def note(self, error: BaseException | None) -> None:
        self._marks |= causes.known_marks(error)

    def note_future(self, future: Any) -> None:
        self.note(future._exception)  # Unlike `exception()`, this leaves asyncio's complaint in place.

    def is_death_of(self, mark: str) -> bool:
        """It looks in the order in which a death is reported, or it could miss one that is under way."""
        error = exceptions_of_other_threads().get(self._thread)
        catcher = error.__traceback__ if error is not None else None
        if catcher and _is_runner(catcher.tb_frame) and mark in causes.known_marks(error):
            return True
        if self._future and (future := self._future()):
            is_anyios = not (isinstance(future, concurrent.futures.Future) or tasks.is_task(future))
            if is_anyios and not future.done():  # Its thread reports through the loop.
                tasks.wait_for_turn(future.get_loop())
            self.note_future(future)
        return mark in self._marks


def watch(worker: Any, cause: causes.Cause) -> Feeder | None:
    """Call in the feeder's clean-up. None if that exception cannot be its death."""
    if worker is threading.main_thread():  # Any other exception is left in `sys.last_value`.
        return Feeder([weakref.ref(worker)], endings.watch_exit()) if cause.name == "SystemExit" else None
    waiting = [] if isinstance(worker, threading.Thread) else tasks.waiting_for(worker)
    if any(map(_may_catch, itertools.takewhile(tasks.awaits_one, waiting))):
        return None
    if not (fate := getattr(worker, _FATE, None)):
        object.__setattr__(worker, _FATE, fate := _follow(worker, [*map(weakref.ref, (worker, *waiting))]))
    return Feeder(fate.handles, functools.partial(fate.is_death_of, cause.mark))


def run_job(call: Callable[[], T], handles: Handles) -> T:
    """For a `ThreadPool`, whose jobs have no future."""
    state = vars(threading.current_thread())
    fate = state[_FATE] = _Fate(handles)
    try:
        return call()
    finally:
        fate.note(sys.exception())
        del state[_FATE]


def _follow(worker: Any, handles: Handles) -> _Fate:
    if isinstance(worker, threading.Thread):
        endings.on_death_of_this_thread((fate := _Fate(handles)).note)
        return fate
    fate = _Fate(handles, worker)
    if isinstance(worker, concurrent.futures.Future):
        worker.add_done_callback(fate.note_future)
    else:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            worker.get_loop().call_soon_threadsafe(worker.add_done_callback, fate.note_future)
    return fate


def _is_small(value: object) -> bool:
    return type(value) not in (list, tuple, set, dict) or sys.getsizeof(value) <= _MAX_SEARCHED_BYTES


def _is_runner(frame: FrameType) -> bool:
    return frames.module_of(frame).partition(".")[0] in _RUNNERS


def _may_catch(task: Any) -> bool:
    """A task that awaits just the feeder is its caller, though it hears of the exception a turn late."""
    own = itertools.filterfalse(_is_runner, tasks.stack_of(task))
    guards = (each for frame in own for each in frames.handlers_at(frame.f_code, frame.f_lasti).guarding)
    return any(each.catches for each in guards)
