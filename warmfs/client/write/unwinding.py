"""Decides whether a file is discarded: whether an exception raised since its opening is on its way out.

`close()` and finalizers are told nothing about that, so it is read from how the exception is being handled.
A `Watch` follows one file, and `endings` and `tasks` tell it how the code that holds the file has ended.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from warmfs.client.write import endings, frames, tasks, unclosed
from warmfs.errors import describe
from warmfs.runtime.interpreter import frames_of_other_threads

Finish = Callable[[str | None], None]  # Takes the reason to discard.

_EXITS = ("__exit__", "__aexit__")
_FINALIZERS = ("__del__", "_finish_at_exit")  # These have nothing to do with the code that is under them.
_EXIT_STACKS = (contextlib.ExitStack.__exit__.__code__, contextlib.AsyncExitStack.__aexit__.__code__)
_WAITING = ("threading", "queue", "concurrent.futures")  # The modules in which a thread waits for another.
_OPENED_SINCE = "_warmfs_opened"  # On an exception: the names of local files opened since it was raised.
_CPP_RUNTIME = "libc++abi.dylib" if sys.platform == "darwin" else "libstdc++.so.6"


class _User:
    """A thread that uses a file. A pool's worker is done with it once its job has ended."""

    def __init__(self) -> None:
        self.thread = unclosed.watch_this_thread()
        self._job = weakref.ref(job) if (job := tasks.current_job()) else None

    def job(self) -> Any:
        return self._job and self._job()

    def is_this_job(self) -> bool:
        return (job := self.job()) is not None and job is tasks.current_job()

    def stack_if_waiting(self) -> list[FrameType]:
        """One that waits for no other thread has not asked this one for anything."""
        thread, job = self.thread(), self.job()
        if not thread or thread is threading.current_thread() or (self._job and (not job or job.done())):
            return []
        stack = list(frames.outwards(frames_of_other_threads().get(thread.ident or 0)))
        return stack if stack and str(stack[0].f_globals.get("__name__")).startswith(_WAITING) else []


class Watch:
    """Made as a file is opened. A reason is why the file must be discarded, or None if it is written."""

    def __init__(self) -> None:
        stack = list(frames.outwards(sys._getframe(1)))
        # A file that is opened while these are being handled is an emergency save.
        self._older = _in_flight(stack)
        self._older_clean_ups = _clean_ups(stack) if self._older else set()
        self._was_in_cpp_handler = _is_in_cpp_handler()
        # Where each caller stood. Holding the frames would keep their variables alive.
        self._offsets = {(id(frame), id(frame.f_code)): frame.f_lasti for frame in stack}
        self._site = next(((frame.f_code, frame.f_lasti) for frame in stack if not _is_library(frame)), None)
        self._opener = self._holder = _User()  # The holder wrote last.
        self.opener = self._opener.thread
        self._task = self._find_task()
        self._raw_thread = endings.running_raw_thread(stack[-1])
        self._program = endings.running_program(stack)
        self.is_in_with_block = False
        # The last write was a wrapper's that an exception made finish, or came from a thread that then died.
        self._is_cut_short = False

    def forget(self) -> None:
        self._older = []  # A traceback may hold a whole model.

    def note_write(self) -> None:
        if threading.current_thread() is not self._holder.thread():
            self._holder, self._raw_thread = _User(), None
        self._is_cut_short = sys.exception() is not None and bool(self._leaving_block())

    def note_death(self, thread: threading.Thread, error: BaseException) -> bool:
        """Whether it has cut the file short, and nobody else has written since it did."""
        is_hit = thread in (self._holder.thread(), self.opener()) and not _is_among(error, self._older)
        self._is_cut_short |= is_hit
        return is_hit and self._holder.thread() is thread

    def reason_at_close(self) -> str | None:
        reason = self._leaving_block() or self._leaving_elsewhere()
        return reason or self._leaving_call() or self._leaving_run()

    def reason_if_cut_short(self) -> str | None:
        return "an exception cut its content short, and it was never closed" if self._is_cut_short else None

    def reason_if_unclosed(self) -> str | None:
        if self.is_in_with_block:
            return "its `with` block was cut short"
        # A job that opens a file and drops it goes on whatever becomes of its task.
        if self._task and self._task.has_failed(unless_of=self._older) and not self._opener.is_this_job():
            return "its asyncio task was cancelled, died or never ended"
        return self.reason_if_cut_short() or self._leaving_call() or self._leaving_run(self._holder.thread())

    def reason_at_exit(self) -> str | None:
        holder, others = self._holder.thread(), frames_of_other_threads().keys()
        is_cut_off = holder and holder.daemon and holder.ident in others
        return "the program ended while a daemon thread was writing it" if is_cut_off else None

    def defer(self, finish: Finish) -> bool:
        """In a finalizer: calls `finish` once the call that alone held the file has ended. False if none did.

        If compiled code fails in `pickle.dump(value, open(url, "wb"))`, no traceback keeps its arguments.
        They are collected at once, and Python hides the exception from their finalizers.
        """
        caller = unclosed.dropping_frame()
        if caller is None or (offset := self._offsets.get((id(caller), id(caller.f_code)))) is None:
            return False
        return frames.is_using_result_of(caller, offset) and _after_next_step(caller, finish)

    def _find_task(self) -> tasks.TaskRun | None:
        if not (task := tasks.current_task()):
            stack = tasks.stack_of(task := tasks.waiter_of(self._opener.job()))
            self._older_clean_ups |= _clean_ups(stack)
            if any(frames.handlers_at(frame.f_code, frame.f_lasti).running for frame in stack):
                return None  # An emergency save, for an exception that this thread cannot see.
        return tasks.TaskRun.of(task) if task else None

    def _leaving_block(self) -> str | None:
        """Through an `__exit__` or a `finally` that this call is in."""
        if error := _passing_through(self._older):
            return f"it was closed while {describe(error[0])} was on its way out"
        if _is_in_cpp_handler() and not self._was_in_cpp_handler:
            return "the library that was writing it failed"
        return None

    def _leaving_elsewhere(self) -> str | None:
        """Through a `finally` or an `__exit__` that has had this thread close the file."""
        if (job := tasks.current_job()) and job is self._opener.job():
            return None
        stack = tasks.stack_of(tasks.waiter_of(job))
        is_own_work = self._holder.thread() is threading.current_thread() and self._holder.job() is job
        for waiting in (user.stack_if_waiting() for user in {self._opener, self._holder}):
            # Code that only waits for its workers to end has not asked for this.
            if not is_own_work or any(_asks_for(job, frame) for frame in waiting):
                stack += waiting
        is_leaving = _clean_ups(stack) - self._older_clean_ups
        return "it was closed for code that an exception was leaving" if is_leaving else None

    def _leaving_call(self) -> str | None:
        """A file that was handed straight to a call, and goes with a traceback, has seen that call fail."""
        caller = unclosed.dropping_frame()
        goes_with_traceback = caller and frames.is_ending_except_clause(caller)
        if goes_with_traceback and self._site and frames.is_handed_to_call(*self._site):
            return "the call that held it ended with an exception"
        return None

    def _leaving_run(self, holder: threading.Thread | None = None) -> str | None:
        """Out of a raw thread or the process. A thread that outlives the main one may finish its files."""
        older = self._older[0] if self._older else None
        if self._raw_thread and self._raw_thread.has_failed(unless_of=older):
            return "its thread ended with an exception"
        main = threading.main_thread()
        if not self._program or (holder is not main and threading.get_ident() != main.ident):
            return None
        if endings.is_leaving_fork() or (
            self._program.has_failed(unless_of=older) and not hasattr(sys, "ps1")
        ):
            return "its process ended with an exception, or with a status not known to be 0"
        return None


def note_local_file(name: str) -> None:
    """fsspec's caches write to a local file. All that shows of its opening is that they parse its name."""
    for error in [*_in_flight(frames.outwards(sys._getframe(1))), *endings.fatal_errors()]:
        vars(error).setdefault(_OPENED_SINCE, set()).add(name)


def leaving_local_file(local_names: object, names: object) -> str | None:
    """The reason to discard an upload that is how such a local file closes."""
    stack = list(frames.outwards(sys._getframe(1)))
    if not (isinstance(names, list) and any(_is_closing(frame, local_names) for frame in stack)):
        return None
    known = [*_in_flight(stack), *(fatal := endings.fatal_errors())]
    older = [each for each in known if vars(each).get(_OPENED_SINCE, set()).issuperset(names)]
    errors = _passing_through(older) or [each for each in fatal if not _is_among(each, older)]
    return f"it was closed while {describe(errors[0])} was on its way out" if errors else None


def _is_closing(frame: FrameType, local_names: object) -> bool:
    if frame.f_code.co_name == "close":
        return local_names == [getattr(frame.f_locals.get("self"), "name", None)]
    return frame.f_code.co_name == "commit_many"  # That of `fsspec.open_files`.


def _in_flight(stack: Iterable[FrameType]) -> list[BaseException]:
    given = (each for frame in stack if frame.f_code.co_name in _EXITS for each in _given_to(frame))
    return [*_with_contexts(sys.exception()), *given]


def _passing_through(older: list[BaseException]) -> list[BaseException]:
    """The exceptions, other than those, whose `finally` or `__exit__` this call is in."""
    handled = list(_with_contexts(sys.exception()))
    settled, unplaced = older, handled[:1]
    for frame in frames.outwards(sys._getframe(1)):
        code = frame.f_code
        if code.co_name in _FINALIZERS:
            return []
        for handler in frames.handlers_at(code, frame.f_lasti).running if handled else ():
            errors = unplaced or [each for each in handled if _went_to(each, frame, handler)][:1]
            if errors and not handler.catches and not _is_among(errors[0], settled):
                return errors
            settled, unplaced = settled + errors, []
        if code.co_name in _EXITS:
            if code in _EXIT_STACKS and _has_suppressed(frame):
                settled += handled[:1]
            elif errors := [each for each in _given_to(frame) if not _is_among(each, settled)]:
                return errors
    return [each for each in unplaced if not _is_among(each, settled)]  # Compiled code is handling it.


def _after_next_step(frame: FrameType, finish: Finish) -> bool:
    """Traces one instruction of a running frame, and puts back a debugger's hooks. False if it cannot."""
    former, former_local, traced_opcodes = sys.gettrace(), frame.f_trace, frame.f_trace_opcodes

    def step(frame: FrameType, event: str, details: Any) -> None:
        frame.f_trace, frame.f_trace_opcodes = former_local, traced_opcodes
        sys.settrace(former)
        finish(f"the call that held it ended with {describe(details[1])}" if event == "exception" else None)
        if former_local and (event != "opcode" or traced_opcodes):
            frame.f_trace = former_local(frame, event, details) or frame.f_trace

    calls: list[None] = []
    frame.f_trace, frame.f_trace_opcodes = step, True
    sys.settrace(lambda *_: calls.append(None))
    _is_library(frame)  # Any call will do. Inside a hook nothing is traced, so the step would never come.
    if not calls:
        frame.f_trace, frame.f_trace_opcodes = former_local, traced_opcodes
        sys.settrace(former)
    return bool(calls)


def _asks_for(job: object, frame: FrameType) -> bool:
    name = {"Future.result": "self", "ThreadPoolExecutor.submit": "f"}.get(frame.f_code.co_qualname)
    return name is not None and job is not None and frame.f_locals.get(name) is job


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("warmfs.", "fsspec."))


def _clean_ups(stack: list[FrameType]) -> set[tuple[int, frames.Handler]]:
    """The handlers that are running, and will pass their exception on."""
    running = ((frame, frames.handlers_at(frame.f_code, frame.f_lasti).running) for frame in stack)
    return {(id(frame), each) for frame, handlers in running for each in handlers if not each.catches}


def _with_contexts(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__


def _is_among(error: BaseException, others: list[BaseException]) -> bool:
    return any(error is other for other in others)


def _went_to(error: BaseException, frame: FrameType, handler: frames.Handler) -> bool:
    entry = error.__traceback__
    while entry and entry.tb_frame is not frame:
        entry = entry.tb_next
    return entry is not None and handler in frames.handlers_at(frame.f_code, entry.tb_lasti).guarding


def _given_to(exit_frame: FrameType) -> list[BaseException]:
    """The exception among the arguments of an `__exit__`. An `ExitStack` keeps its latest one likewise."""
    given = frames.arguments_of(exit_frame)
    given += [exit_frame.f_locals.get("exc")] if exit_frame.f_code in _EXIT_STACKS else []
    return [each for each in given if isinstance(each, BaseException)]


def _has_suppressed(exit_stack_frame: FrameType) -> bool:
    values = exit_stack_frame.f_locals
    return bool(values.get("suppressed_exc")) and not values.get("pending_raise")


def _is_in_cpp_handler() -> bool:
    """DuckDB closes its output after a failure as after success, but from inside a `catch`."""
    runtime = _loaded_cpp_runtime(len(sys.modules))
    return runtime is not None and bool(
        runtime._ZSt19uncaught_exceptionsv() or getattr(runtime, "__cxa_current_exception_type")()
    )


@functools.lru_cache(1)
def _loaded_cpp_runtime(module_count: int) -> ctypes.PyDLL | None:
    """Only an import brings it in. Loading it here could shadow the newer one that a package carries."""
    try:
        runtime = ctypes.PyDLL(_CPP_RUNTIME, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    getattr(runtime, "__cxa_current_exception_type").restype = ctypes.c_void_p
    return runtime
