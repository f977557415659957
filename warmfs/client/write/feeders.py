"""Whether the code that fed a queue has died of the exception for which it put the sentinel.

A feeder seldom waits for its worker. Nothing here keeps the exception, whose traceback may hold a model.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from types import FrameType
from typing import Any

from warmfs.client.write import endings, frames, tasks, unclosed


class Feeder:
    """Made in its clean-up. An exception that somebody has collected, or is waiting to catch, is no death."""

    def __init__(self, worker: Any) -> None:
        self._worker = weakref.ref(worker)
        self.has_died: Callable[[], bool]
        if worker is threading.main_thread():
            self.has_died = endings.has_program_failed
        elif isinstance(worker, threading.Thread):
            unclosed.watch_this_thread()
            self.has_died = functools.partial(unclosed.has_died, worker)
        elif isinstance(worker, Future):
            self.has_died = functools.partial(_is_uncollected_job, self._worker)
        else:
            is_awaited = any(map(_may_catch, tasks.waiting_for(None)))
            self.has_died = bool if is_awaited else functools.partial(_is_uncollected_task, self._worker)

    def is_known_to(self, stack: Iterable[FrameType]) -> bool:
        """Code that has the feeder in a variable, a list or an attribute can check on it by itself."""
        values = [value for frame in stack for value in frame.f_locals.values()]
        parts = gc.get_referents(*values)
        attributes = gc.get_referents(*(each for each in parts if type(each) is dict))
        return (worker := self._worker()) is not None and any(
            each is worker for each in (*values, *parts, *attributes)
        )


def _is_uncollected_job(reference: "weakref.ref[Any]") -> bool:
    """A traceback starts at the last frame that its exception has reached."""
    entry = getattr(getattr(reference(), "_exception", None), "__traceback__", None)
    return entry is not None and frames.module_of(entry.tb_frame) == "concurrent.futures.thread"


def _is_uncollected_task(reference: "weakref.ref[Any]") -> bool:
    return bool(getattr(reference(), "_log_traceback", False))


def _may_catch(task: Any) -> bool:
    own = (each for each in tasks.stack_of(task) if not frames.module_of(each).startswith("asyncio."))
    return any(
        each.catches for frame in own for each in frames.handlers_at(frame.f_code, frame.f_lasti).guarding
    )
