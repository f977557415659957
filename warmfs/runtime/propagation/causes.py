"""Which clean-up has handed this thread or task its work, and whether its exception is still on its way out.

Later on, nothing tells such work from what was handed over before the exception. So `handovers` and `queues`
note a `Cause` on the job, thread or task that takes it.
"""

import inspect
import itertools
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any, NamedTuple

from warmfs.runtime.interpreter import asyncio_loop, exceptions_of_other_threads, frames_of_other_threads
from warmfs.runtime.propagation import frames, handling, tasks

_CAUSE = "_warmfs_cause"  # On a job, a thread or a task.
_MARK = "_warmfs_mark"  # On an exception. A reference to it would keep its traceback alive.

moments = itertools.count()
_caused_jobs: set[int] = set()  # The numbers of those that have not ended.
# Those with any cause, by id. Without one, there is no need to find a thread's job, which is slow.
_noted_jobs: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()
_marks_before_watching: set[str] = set()
_openings: "weakref.WeakSet[Opening]" = weakref.WeakSet()


class Death(NamedTuple):
    """That of a queue's feeder, for the worker that has taken its sentinel."""

    has_come: Callable[[], bool]
    worker: "weakref.ref[Any]"
    since: int  # The end of the worker's last stream. An older file has had several feeders, and is spared.


class Cause(NamedTuple):
    """An exception that was on its way out of a thread, and maybe a task, as work was handed over."""

    mark: str
    name: str
    moment: int
    thread: int
    task: "weakref.ref[Any] | None"
    job: int | None = None  # The number of the first that it was handed to.
    files: frozenset[int] | None = None  # The ids of the only ones that it concerns.
    death: Death | None = None

    def holds(self) -> bool:
        # The death comes last, since the feeder may die meanwhile.
        return self.is_on_its_way() or bool(self.death and self.death.has_come())

    def is_on_its_way(self) -> bool:
        """A job is one piece of work. A thread or a task may go on to other things after the clean-up."""
        return self.job in _caused_jobs or any(self.mark in known_marks(each) for each in self._leaving())

    def _leaving(self) -> Iterator[BaseException | None]:
        yield getattr(sys, "last_value", None)
        if self.task and (task := self.task()):
            yield from handling.passing_through(tasks.stack_of(task), tasks.exception_of(task), [])
        is_here = self.thread == threading.get_ident()
        if latest := sys.exception() if is_here else exceptions_of_other_threads().get(self.thread):
            innermost = sys._getframe(1) if is_here else frames_of_other_threads().get(self.thread)
            yield from handling.passing_through(list(frames.outwards(innermost)), latest, [])


class Opening:
    """When a file was opened, and for which exceptions it is thus an emergency save."""

    def __init__(self, file: object, errors: Iterable[BaseException | None]) -> None:
        self._file = id(file)
        self._marks = _marks_of(errors) | _marks_before_watching
        self._marks |= {cause.mark} if (cause := _handed_cause()) else set()
        self._moment = next(moments)
        _openings.add(self)

    def end(self) -> None:
        _openings.discard(self)

    def has_seen(self, error: BaseException) -> bool:
        return _known_mark(error) in self._marks

    def is_hit_by(self, cause: Cause) -> bool:
        is_meant = cause.files is None or self._file in cause.files
        is_meant &= not cause.death or cause.death.since < self._moment or cause.is_on_its_way()
        return is_meant and self._moment < cause.moment and cause.mark not in self._marks


def is_any_file_open() -> bool:
    return bool(_openings)


def cause_of_close() -> Cause | None:
    job = None if tasks.current_task() else tasks.current_job()
    if job is None or isinstance(job, Future):
        return _cause_of(job) if job else _handed_cause()
    # AnyIO's jobs cannot be wrapped, but the task that makes one always awaits it at once.
    for task in tasks.waiting_for(job)[:1]:
        return _cause_in(tasks.stack_of(task), tasks.exception_of(task), task) or _cause_of(task, job)
    return _cause_of(job)


def own_stack() -> list[FrameType]:
    """What a loop runs has nothing to do with the code that runs the loop, unless that has made the task."""
    stack = list(frames.outwards(sys._getframe(1)))
    if not hasattr(getattr(asyncio_loop(), "create_task", None), "__wrapped__"):
        return stack
    depths = (depth for depth, frame in enumerate(stack, 1) if _is_run_by_loop(frame))
    return stack[: max(depths, default=len(stack))]


def _is_run_by_loop(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE) or frame.f_code.co_qualname == "Handle._run"


def current_cause() -> Cause | None:
    latest = sys.exception()
    cause = None if latest is None else _cause_in(own_stack(), latest, tasks.current_task())
    return cause or _handed_cause()


def _handed_cause() -> Cause | None:
    if task := tasks.current_task():
        return _cause_of(task, *(tasks.jobs_run_by(task) if _caused_jobs else ()))
    thread = threading.current_thread()
    may_have_one = _noted_jobs or hasattr(thread, _CAUSE)
    return _cause_of(tasks.current_job() or thread) if may_have_one else None


def _cause_in(stack: list[FrameType], latest: BaseException | None, task: object) -> Cause | None:
    for error in handling.passing_through(stack, latest, []):
        origin = threading.get_ident(), weakref.ref(task) if task else None
        return Cause(_mark_of(error), type(error).__name__, next(moments), *origin)
    return None


def _cause_of(*workers: object) -> Cause | None:
    for worker in workers:
        cause: Cause | None = getattr(worker, _CAUSE, None)
        if cause and cause.holds():
            return cause
    return None


def note(worker: object, cause: Cause | None) -> None:
    object.__setattr__(worker, _CAUSE, cause)  # It may be frozen.
    if cause and isinstance(worker, Future):
        _noted_jobs[id(worker)] = worker


def forget_feeder(worker: object) -> None:
    if cause := getattr(worker, _CAUSE, None):
        note(worker, cause._replace(death=None))


def _mark_of(error: BaseException) -> str:
    return _known_mark(error) or str(vars(error).setdefault(_MARK, uuid.uuid4().hex))


def _known_mark(error: BaseException | None) -> str | None:
    return None if error is None else vars(error).get(_MARK)


def known_marks(error: BaseException | None) -> set[str | None]:
    """With those of the exceptions that it has taken the place of."""
    return set(map(_known_mark, handling.with_contexts(error)))


def _marks_of(errors: Iterable[BaseException | None]) -> set[str]:
    return {_mark_of(each) for error in errors for each in handling.with_contexts(error)}


def begin_watching() -> None:
    """Nothing has noted the work that the clean-ups of these exceptions have handed over so far."""
    _marks_before_watching.update(_marks_of([sys.exception(), *exceptions_of_other_threads().values()]))


def note_job(job: object, cause: Cause) -> Callable[[object], object]:
    """The cause holds until the job is collected, or the result is called."""
    _caused_jobs.add(number := next(moments))
    note(job, cause if cause.job in _caused_jobs else cause._replace(job=number))
    end = weakref.finalize(job, _caused_jobs.discard, number)
    return lambda _: end()
