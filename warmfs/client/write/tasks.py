"""The asyncio task that has opened a file, itself or through a worker thread, and how it has ended."""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from warmfs.client.write import frames
from warmfs.runtime.interpreter import asyncio_loop, frames_of_other_threads

if TYPE_CHECKING:
    from asyncio import Task

_RUN = "_warmfs_run"  # On a task. A weak map would keep one alive that never ends.
_POOL_FRAMES = 6  # A worker's outermost ones, of which one has the future of its job.
_HANDING_OVER = {"to_thread", "run_in_executor", "run_sync_in_worker_thread"}
_HANDOVER_POLLS, _POLL_SECONDS = 50, 0.001


class TaskRun:
    """An exception that somebody awaits goes on as a call's does. Any other ends the task like a thread."""

    def __init__(self, task: "Task[Any]") -> None:
        self.task: Task[Any] | None = task  # Until its end has been noted, since it holds its exception.
        self._alive = weakref.ref(task)  # The collector clears this before it runs any finalizer.
        self._is_cancelled = False
        self._lost_error_id: int | None = None
        loop = task.get_loop()
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            # One turn later, whoever awaits the task has taken its exception.
            loop.call_soon_threadsafe(task.add_done_callback, lambda _: loop.call_soon(self._note_end))

    def has_failed(self, unless_of: list[BaseException]) -> bool:
        if task := self.task:
            if not task.done():
                return task.get_loop().is_closed() or self._alive() is None
            self._note_end()
        if self._is_cancelled:
            return not any(isinstance(each, sys.modules["asyncio"].CancelledError) for each in unless_of)
        return self._lost_error_id not in (None, *map(id, unless_of))

    def _note_end(self) -> None:
        if task := self.task:
            error = task._exception if task._log_traceback else None
            is_lost = error is not None and not isinstance(error, SystemExit)  # That one ends the program.
            self._is_cancelled, self._lost_error_id = task.cancelled(), id(error) if is_lost else None
            self.task = None


class Opener:
    """The task behind one file."""

    def __init__(self, task: "Task[Any]", job: object = None) -> None:
        if not (run := getattr(task, _RUN, None)):
            setattr(task, _RUN, run := TaskRun(task))
        self._run: TaskRun = run
        self._job = weakref.ref(job) if job else None
        # A worker thread cannot see which exception the task is handling.
        self._may_be_saving = bool(job) and any(
            frames.handlers_at(frame.f_code, frame.f_lasti).running for frame in self._awaiting()
        )

    def stack(self) -> list[FrameType]:
        """Where the task waits, if it may be waiting for this thread."""
        return [] if _current_task() or self._is_in_first_job() else list(self._awaiting())

    def stack_at_opening(self) -> list[FrameType]:
        return list(self._awaiting()) if self._job else []

    def has_failed(self, unless_of: list[BaseException]) -> bool:
        return not (self._may_be_saving or self._is_in_first_job()) and self._run.has_failed(unless_of)

    def _awaiting(self) -> Iterator[FrameType]:
        return frames.awaiting(task.get_coro() if (task := self._run.task) else None)

    def _is_in_first_job(self) -> bool:
        """A job that opens a file and finishes it goes on whatever becomes of its task."""
        job = self._job and self._job()
        return job is not None and job is _job_of(list(frames.outwards(sys._getframe())))


def find_opener(stack: list[FrameType]) -> Opener | None:
    if "asyncio" not in sys.modules:
        return None
    if task := _current_task():
        return Opener(task)
    for _ in range(_HANDOVER_POLLS) if (job := _job_of(stack)) else ():
        # A worker may start on its job before the task has begun to wait for it.
        others = map(frames.outwards, frames_of_other_threads().values())
        is_early = any(frame.f_code.co_name in _HANDING_OVER for each in others for frame in each)
        if task := _waiter_of(job):
            return Opener(task, job)
        if not is_early:
            break
        time.sleep(_POLL_SECONDS)
    return None


def _current_task() -> "Task[Any] | None":
    return sys.modules["asyncio"].current_task(loop) if (loop := asyncio_loop()) else None


def _job_of(stack: list[FrameType]) -> object:
    """The future of what this thread is doing, if it is a pool's worker."""
    if threading.current_thread() is threading.main_thread():
        return None
    for frame in stack[-_POOL_FRAMES:]:
        if frame.f_code.co_name == "run" and "future" in frame.f_code.co_names + frame.f_code.co_varnames:
            job = frame.f_locals.get("future") or getattr(frame.f_locals.get("self"), "future", None)
            return job if hasattr(job, "add_done_callback") else None
    return None


def _waiter_of(job: object) -> "Task[Any] | None":
    """A pool's future wakes one of asyncio's through a closure, and that one wakes the task."""
    asyncio, futures = sys.modules["asyncio"], [job]
    for callback in list(getattr(job, "_done_callbacks", ())):
        with contextlib.suppress(ValueError):  # An empty cell.
            futures += [cell.cell_contents for cell in getattr(callback, "__closure__", None) or ()]
    callbacks = (pair[0] for each in filter(asyncio.isfuture, futures) for pair in each._callbacks or ())
    owners = (getattr(callback, "__self__", None) for callback in callbacks)
    return next((each for each in owners if isinstance(each, asyncio.Task)), None)
