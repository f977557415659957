"""Which asyncio task a call is made for, directly or through a worker thread, and how that task has ended."""

import concurrent.futures
import contextlib
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeGuard

from warmfs.runtime.interpreter import asyncio_loop, frames_of_other_threads
from warmfs.runtime.propagation import frames

if TYPE_CHECKING:
    from asyncio import Future, Task

_RUN = "_warmfs_run"  # On a task. A weak map would keep one alive that never ends.
_POOLS = ("concurrent.futures.thread", "anyio.")
_POOL_FRAMES = 7  # A worker's outermost ones, of which one has the future of its job.
_HANDING_OVER = ("to_thread", "run_in_executor", "run_sync")
_AWAITING_MANY = ("_wait", "_wait_for_one", "__aexit__", "_aexit")
_MAX_FUTURES = 32  # Between a job and its task.
_HANDOVER_POLLS, _POLL_SECONDS, _TURN_SECONDS = 50, 0.001, 0.25


class TaskRun:
    """An exception that somebody awaits goes on as a call's does. Any other ends the task like a thread."""

    def __init__(self, task: "Task[Any]") -> None:
        self._task: Task[Any] | None = task  # Until its end has been noted, since it holds its exception.
        self._alive = weakref.ref(task)  # The collector clears this before it runs any finalizer.
        self._is_cancelled = False
        self._lost_error_id: int | None = None
        loop = task.get_loop()
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            # One turn later, whoever awaits the task has taken its exception.
            loop.call_soon_threadsafe(task.add_done_callback, lambda _: loop.call_soon(self._note_end))

    @classmethod
    def of(cls, task: "Task[Any]") -> "TaskRun":
        if not (run := getattr(task, _RUN, None)):
            setattr(task, _RUN, run := cls(task))
        return run

    def has_failed(self, unless_of: list[BaseException]) -> bool:
        if task := self._task:
            if not task.done():
                return task.get_loop().is_closed() or self._alive() is None
            self._note_end()
        if self._is_cancelled:
            return not any(isinstance(each, sys.modules["asyncio"].CancelledError) for each in unless_of)
        return self._lost_error_id not in (None, *map(id, unless_of))

    def _note_end(self) -> None:
        if task := self._task:
            error = task._exception if task._log_traceback else None
            is_lost = error is not None and not isinstance(error, SystemExit)  # That one ends the program.
            self._is_cancelled, self._lost_error_id = task.cancelled(), id(error) if is_lost else None
            self._task = None


def current_task() -> "Task[Any] | None":
    return sys.modules["asyncio"].current_task(loop) if (loop := asyncio_loop()) else None


def current_worker() -> object:
    """The task, job or thread that uses a queue. A task may have had `wait_for` or a thread do it."""
    if task := current_task():
        return task if is_working(task) else next(filter(is_working, waiting_for(None)), task)
    if (job := current_job()) is None:
        return threading.current_thread()
    if all(map(_only_uses_a_queue, frames.outwards(sys._getframe()))):
        return next(filter(is_working, filter(is_task, woken_by_end_of(job))), job)
    return job


def current_job() -> Any:
    """The future of what this thread is doing, if it is a pool's worker."""
    if threading.current_thread() is threading.main_thread():
        return None
    for frame in list(frames.outwards(sys._getframe(1)))[-_POOL_FRAMES:]:
        code, is_pools = frame.f_code, frames.module_of(frame).startswith(_POOLS)
        if is_pools and code.co_name in ("run", "_run_job") and "future" in code.co_names + code.co_varnames:
            values = frame.f_locals
            job = values.get("future") or getattr(values.get("self"), "future", None)
            if type(values) is dict:  # Before Python 3.13 the frame keeps this copy, and so the job's error.
                values.clear()
            return job if hasattr(job, "add_done_callback") else None
    return None


def jobs_run_by(task: "Task[Any]") -> list[object]:
    """`run_coroutine_threadsafe` makes a task for a job."""
    woken = _woken_by(pair[0] for pair in task._callbacks or ())
    return [each for each in woken if issubclass(type(each), concurrent.futures.Future)]


def waiting_for(job: object) -> "list[Task[Any]]":
    """The tasks that await this task or else that job, nearest first. A job may start before they do."""
    if task := current_task():
        return _waiters([task])[1:]
    if job is None or "asyncio" not in sys.modules:
        return []
    _wait_for_handover(lambda: _futures_of(job))
    futures = [each for each in _futures_of(job) if not each.done()]
    if futures and not any(map(is_working, _waiters(futures))):
        wait_for_turn(futures[0].get_loop())
    return _waiters(futures)


def woken_by_end_of(worker: object) -> "list[Future[Any]]":
    """asyncio's futures and tasks, nearest first. It waits for no loop, which may need the caller's lock."""
    if "asyncio" not in sys.modules:
        return []
    _wait_for_handover(lambda: _waiters(_futures_of(worker)))
    return [each for each in _with_woken(_futures_of(worker)) if each is not worker]


def wait_for_turn(loop: Any) -> None:
    """Let another thread's loop run what it has been given, unless it is stuck."""
    if loop is not asyncio_loop():
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe((has_turned := threading.Event()).set)
            has_turned.wait(_TURN_SECONDS * loop.is_running())


def is_task(future: object) -> "TypeGuard[Task[Any]]":
    return isinstance(future, getattr(sys.modules.get("asyncio"), "Task", ()))


def awaits_one(task: Any) -> bool:
    """Whether it waits as a caller does, and not in `gather`, `wait`, `as_completed` or a task group."""
    if any(map(_hands_over, stack := stack_of(task))):  # AnyIO's own call waits in `wait`.
        return True
    is_in_group = any(frame.f_code.co_name in _AWAITING_MANY for frame in stack[:1])
    return not (is_in_group or hasattr(task._fut_waiter, "_children"))


def is_working(task: "Task[Any]") -> bool:
    """Whether it is more than what `gather` and its like make of a `to_thread` or a queue's `get`."""
    return any(
        not _hands_over(each) and each.f_code.co_qualname != "Queue.get" for each in stack_of(task)[-1:]
    )


def call_of(task: "Task[Any]") -> object:
    """Its coroutine, or what that gives to a thread if it is a `to_thread` or its like."""
    for coroutine, frame in _awaiting(task):
        return frame.f_locals.get("func") if _hands_over(frame) else coroutine
    return None


def stack_of(task: "Task[Any]") -> list[FrameType]:
    """The innermost frame comes first."""
    return [frame for _, frame in reversed(_awaiting(task))]


def exception_of(task: "Task[Any]") -> BaseException | None:
    """The one that a waiting task is handling. A coroutine shows it to the collector last of all."""
    for coroutine, frame in reversed(_awaiting(task)):
        if frames.handlers_at(frame.f_code, frame.f_lasti).running:
            last = gc.get_referents(coroutine)[-1]
            return last if issubclass(type(last), BaseException) else None
    return None


def _awaiting(task: "Task[Any]") -> list[tuple[object, FrameType]]:
    """Early releases of Python 3.12 crash when asked for the coroutine of an eager task that is done."""
    return [] if task.done() else list(frames.awaiting(task.get_coro()))


def _only_uses_a_queue(frame: FrameType) -> bool:
    module = frames.module_of(frame)
    is_library = module in ("queue", "threading") or module.startswith((*_POOLS, __package__))
    return is_library or frame.f_code.co_name == "<lambda>" or frames.is_returning_its_call(frame)


def _is_future(value: object) -> "TypeGuard[Future[Any]]":
    """`asyncio.isfuture` would ask a proxy for its class, which may raise."""
    return hasattr(type(value), "_asyncio_future_blocking")


def _wait_for_handover(is_done: Callable[[], object]) -> None:
    for _ in range(_HANDOVER_POLLS):
        if is_done() or not _is_any_handing_over():
            break
        time.sleep(_POLL_SECONDS)


def _is_any_handing_over() -> bool:
    stacks = map(frames.outwards, frames_of_other_threads().values())
    return any(_hands_over(frame) for stack in stacks for frame in stack)


def _hands_over(frame: FrameType) -> bool:
    module = frames.module_of(frame)
    return frame.f_code.co_name in _HANDING_OVER and module.startswith(("asyncio.", "anyio."))


def _futures_of(job: object) -> "list[Future[Any]]":
    """asyncio's, which the job is or wakes."""
    woken = _woken_by(list(getattr(job, "_done_callbacks", ())))
    return list(filter(_is_future, [job, *woken]))


def _waiters(futures: "list[Future[Any]]") -> "list[Task[Any]]":
    return list(filter(is_task, _with_woken(futures)))


def _with_woken(futures: "list[Future[Any]]") -> "list[Future[Any]]":
    """Past what `gather`, `shield`, `wait_for` and `TaskGroup` put in between."""
    found = list(futures)
    for future in found:
        if len(found) < _MAX_FUTURES:
            woken = filter(_is_future, _woken_by(pair[0] for pair in future._callbacks or ()))
            found += [each for each in woken if each not in found]
    return found


def _woken_by(callbacks: Iterable[object]) -> Iterator[Any]:
    for callback in callbacks:
        owner = getattr(callback, "__self__", None)
        yield getattr(owner, "_on_completed_fut", owner)  # What the end of a `TaskGroup` waits for.
        yield from getattr(callback, "args", ())
        for cell in getattr(callback, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents
