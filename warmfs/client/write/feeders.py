"""Whether the code that fed a queue has died of the exception for which it put the sentinel.

A feeder seldom waits for its worker. Nothing here keeps the exception, whose traceback may hold a model.
An exception that is stored for somebody to look at, as by a pool or `asyncio.wait`, counts as caught.
"""

import functools
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

from warmfs.client.write import causes, endings, frames, tasks, unclosed

# The callbacks by which `await`, a `TaskGroup`, `asyncio.run` and `gather` pass a task's exception on.
_PASSING_ON = ("task_wakeup", "_on_task_done", "_run_until_complete_cb", "_done_callback")
_MAX_SEARCHED_BYTES = 4096  # A larger container holds data, and no threads.


class Feeder(NamedTuple):
    worker: "weakref.ref[Any]"
    has_died: Callable[[], bool]

    def is_known_to(self, stack: Iterable[FrameType]) -> bool:
        """Code that has the feeder in a variable, a list or an attribute can check on it by itself."""
        values = [value for frame in stack for value in frame.f_locals.values()]
        parts = gc.get_referents(*filter(_is_small, values))
        attributes = gc.get_referents(*(each for each in parts if type(each) is dict and _is_small(each)))
        worker = self.worker()
        return worker is not None and any(each is worker for each in (*values, *parts, *attributes))


def watch(worker: Any, cause: causes.Cause) -> Feeder | None:
    """Call in the feeder's clean-up. None if that exception cannot be its death."""
    reference = weakref.ref(worker)
    if worker is threading.main_thread():  # Any other exception is left in `sys.last_value`.
        return Feeder(reference, endings.has_program_failed) if cause.name == "SystemExit" else None
    if isinstance(worker, threading.Thread):
        unclosed.watch_this_thread()
        return Feeder(reference, functools.partial(unclosed.has_died_of, worker, cause.mark))
    if task := tasks.current_task():
        is_passed_on = any(_passes_on(callback) for callback, _ in task._callbacks or ())
        if is_passed_on and not any(map(_may_catch, tasks.waiting_for(None))):
            return Feeder(reference, functools.partial(_has_died_unseen, weakref.ref(task), cause.mark))
    return None


def _is_small(value: object) -> bool:
    return type(value) not in (list, tuple, set, dict) or sys.getsizeof(value) <= _MAX_SEARCHED_BYTES


def _passes_on(callback: Any) -> bool:
    if (name := getattr(callback, "__name__", None)) == "_done_callback" and inspect.isfunction(callback):
        return inspect.getclosurevars(callback).nonlocals.get("return_exceptions") is False
    return name in _PASSING_ON


def _may_catch(task: Any) -> bool:
    own = [each for each in tasks.stack_of(task) if not frames.module_of(each).startswith("asyncio.")]
    guards = (each for frame in own for each in frames.handlers_at(frame.f_code, frame.f_lasti).guarding)
    return any(each.catches for each in guards)


def _has_died_unseen(reference: "weakref.ref[Any]", mark: str) -> bool:
    task = reference()
    return task is not None and task._log_traceback and mark in causes.known_marks(task._exception)
