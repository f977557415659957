"""Decides whether a file is discarded: whether an exception raised since its opening is on its way out.

`close()` and finalizers are told nothing about that, so it is read from how the exception is being handled.
A `Watch` follows one file. `handling` tells it of this thread's exceptions, `causes` of those in the code
that has had this thread close the file, and `endings` and `tasks` of how the code that holds it has ended.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from warmfs.client.write import unclosed
from warmfs.errors import describe
from warmfs.runtime.interpreter import frames_of_other_threads
from warmfs.runtime.propagation import causes, endings, frames, handling, tasks

Finish = Callable[[str | None], None]  # Takes the reason to discard.

_OPENED_SINCE = "_warmfs_opened"  # On an exception: the names of local files opened since it was raised.


class Watch:
    """Made as a file is opened. A reason is why the file must be discarded, or None if it is written."""

    def __init__(self, file: object) -> None:
        stack = list(frames.outwards(sys._getframe(1)))
        # A file that is opened while these are being handled is an emergency save.
        self._older = handling.in_flight(stack)
        self._was_in_cpp_handler = handling.is_in_cpp_handler()
        # Where each caller stood. Holding the frames would keep their variables alive.
        self._offsets = {(id(frame), id(frame.f_code)): frame.f_lasti for frame in stack}
        self._site = next(((frame.f_code, frame.f_lasti) for frame in stack if not _is_library(frame)), None)
        self.opener = self._holder = unclosed.watch_this_thread()  # The holder wrote last.
        self._job = weakref.ref(job) if (job := tasks.current_job()) else None
        own, waiting = tasks.current_task(), tasks.waiting_for(job)
        self._opening = causes.Opening(file, [*self._older, *map(tasks.exception_of, waiting)])
        task = own or next(filter(tasks.is_working, waiting), None)
        is_emergency = task and not own and tasks.exception_of(task) is not None
        self._task = tasks.TaskRun.of(task) if task and not is_emergency else None
        self._raw_thread = endings.running_raw_thread(stack[-1])
        self._program = endings.running_program(stack, unclosed.watch_this_child)
        self.is_in_with_block = False
        # The last write was a wrapper's that an exception made finish, or came from a thread that then died.
        self._is_cut_short = False

    def forget(self) -> None:
        self._older = []  # A traceback may hold a whole model.
        self._opening.end()

    def note_write(self) -> None:
        if threading.current_thread() is not self._holder():
            self._holder, self._raw_thread = unclosed.watch_this_thread(), None
        self._is_cut_short = sys.exception() is not None and bool(self._leaving_block())

    def note_death(self, thread: threading.Thread, error: BaseException) -> bool:
        """Whether it has cut the file short, and nobody else has written since it did."""
        is_hit = thread in (self._holder(), self.opener()) and not handling.is_among(error, self._older)
        self._is_cut_short |= is_hit
        return is_hit and self._holder() is thread

    def reason_at_close(self) -> str | None:
        reason = self._leaving_block() or self._leaving_elsewhere()
        return reason or self._leaving_call() or self._leaving_run()

    def reason_if_cut_short(self) -> str | None:
        return "an exception cut its content short, and it was never closed" if self._is_cut_short else None

    def reason_if_unclosed(self) -> str | None:
        if self.is_in_with_block:
            return "its `with` block was cut short"
        # A job that opens a file and drops it goes on whatever becomes of its task.
        is_that_job = self._job and (job := self._job()) and job is tasks.current_job()
        if self._task and self._task.has_failed(unless_of=self._older) and not is_that_job:
            return "its asyncio task was cancelled, died or never ended"
        reason = self.reason_if_cut_short() or self._leaving_library()
        return reason or self._leaving_call() or self._leaving_run(self._holder())

    def reason_at_exit(self) -> str | None:
        """Python waits for no daemon thread, and for no other once a signal has interrupted the wait."""
        holder, others = self._holder(), frames_of_other_threads().keys()
        # Ids are used again, and an interrupted `join` can make `is_alive` false for a thread that runs.
        is_running = holder and holder.ident in others and holder in threading.enumerate()
        is_cut_off = is_running and holder is not threading.main_thread()
        return "the program ended while another thread was writing it" if is_cut_off else None

    def defer(self, finish: Finish) -> bool:
        """In a finalizer: calls `finish` once the call that alone held the file has ended. False if none did.

        If compiled code fails in `pickle.dump(value, open(url, "wb"))`, no traceback keeps its arguments.
        They are collected at once, and Python hides the exception from their finalizers.
        """
        caller = unclosed.dropping_frame()
        if caller is None or (offset := self._offsets.get((id(caller), id(caller.f_code)))) is None:
            return False
        return frames.is_using_result_of(caller, offset) and _after_next_step(caller, finish)

    def _leaving_block(self) -> str | None:
        """Through an `__exit__` or a `finally` that this call is in."""
        if (error := _passing_here(self._older)) and not self._opening.has_seen(error[0]):
            return f"it was closed while {describe(error[0])} was on its way out"
        return self._leaving_library()

    def _leaving_library(self) -> str | None:
        """DuckDB closes its file after an error, and only drops it after Ctrl-C."""
        has_failed = handling.is_in_cpp_handler() and not self._was_in_cpp_handler
        return "the library that was writing it failed" if has_failed else None

    def _leaving_elsewhere(self) -> str | None:
        """Through a `finally` or an `__exit__` that has had this thread or task close the file."""
        if (cause := causes.cause_of_close()) and self._opening.is_hit_by(cause):
            return f"it was closed for code that {cause.name} was leaving"
        return None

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
    for error in [*handling.in_flight(frames.outwards(sys._getframe(1))), *endings.fatal_errors()]:
        vars(error).setdefault(_OPENED_SINCE, set()).add(name)


def leaving_local_file(local_names: object, names: object) -> str | None:
    """The reason to discard an upload that is how such a local file closes."""
    stack = list(frames.outwards(sys._getframe(1)))
    if not (isinstance(names, list) and any(_is_closing(frame, local_names) for frame in stack)):
        return None
    known = [*handling.in_flight(stack), *(fatal := endings.fatal_errors())]
    older = [each for each in known if vars(each).get(_OPENED_SINCE, set()).issuperset(names)]
    errors = _passing_here(older) or [each for each in fatal if not handling.is_among(each, older)]
    return f"it was closed while {describe(errors[0])} was on its way out" if errors else None


def _is_closing(frame: FrameType, local_names: object) -> bool:
    if frame.f_code.co_name == "close":
        return local_names == [getattr(frame.f_locals.get("self"), "name", None)]
    return frame.f_code.co_name == "commit_many"  # That of `fsspec.open_files`.


def _passing_here(older: list[BaseException]) -> list[BaseException]:
    return handling.passing_through(causes.own_stack(), sys.exception(), older)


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


def _is_library(frame: FrameType) -> bool:
    return frames.module_of(frame).startswith(("warmfs.", "fsspec."))
