"""Tells how a program, a `multiprocessing` child or a thread has ended, which Python tells no handler."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType

from warmfs.runtime import forks
from warmfs.runtime.interpreter import frames_of_other_threads
from warmfs.runtime.propagation import exits, frames

if sys.version_info >= (3, 12):
    from warmfs.runtime.propagation.exits import MonitoredExit as Exit
else:
    from warmfs.runtime.propagation.inferred_exits import InferredExit as Exit

_program: "Run | None" = None
_raw_threads = threading.local()


class Run:
    """The work of a main script, a multiprocessing child or a raw thread.

    A dying function's files are collected before any exit handler runs. So the outermost frame of the work is
    kept, and looked at afterwards.
    """

    def __init__(
        self, frame: FrameType | None, exit: Exit | None = None, bootstrap: FrameType | None = None
    ) -> None:
        self._frame, self._exit = frame, exit
        self._bootstrap = bootstrap  # The frame of `multiprocessing` that gives a child its status.
        self._identity = frame and (id(frame), frame.f_code)
        self._status = exits.UNKNOWN
        self._last_offset: int | None = None  # Known once it has ended.
        self._has_reraised = False
        self._collectors: set[int] = set()  # Threads that are collecting what was dropped before the end.

    def has_ended(self) -> bool:
        """It then lets go of the frames, whose variables may have finalizers of their own."""
        exit = self._exit
        if (frame := self._frame) and frames.has_ended(frame):
            if frames.has_returned(frame):
                self._status = 0
            elif exit:
                self._status = exit.status(frame)
            self._has_reraised, self._last_offset = frames.has_reraised(frame), frame.f_lasti
            self._frame = self._exit = None
            if exit:
                self._collectors.add(threading.get_ident())
                exit.stop()
                self._collectors.discard(threading.get_ident())
        return self._last_offset is not None

    def has_failed(self, unless_of: BaseException | None) -> bool:
        if not self.has_ended() or threading.get_ident() in self._collectors:
            return False
        if self._was_ended_by(reported := getattr(sys, "last_value", None)):
            return reported is not unless_of
        is_success = exits.is_success(self._status) and exits.is_success(self._status_of_child())
        return not (is_success or isinstance(unless_of, SystemExit) or self._was_ended_by(unless_of))

    def _status_of_child(self) -> object:
        """Some versions of `multiprocessing` run a child's finalizers before they catch its exception."""
        if not self._bootstrap:
            return None
        error = sys.exception() if threading.current_thread() is threading.main_thread() else None
        return self._bootstrap.f_locals.get(
            "exitcode", error.code if isinstance(error, SystemExit) else error
        )

    def _was_ended_by(self, error: BaseException | None) -> bool:
        entry = error.__traceback__ if error is not None else None
        while entry and (id(entry.tb_frame), entry.tb_frame.f_code) != self._identity:
            entry = entry.tb_next
        return entry is not None and (self._has_reraised or entry.tb_lasti == self._last_offset)


class _RawThread:
    """It is collected as its thread ends, and then has the run let go of its frame."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def __del__(self) -> None:
        self.run.has_ended()


class _DeathHooks(list[Callable[[BaseException | None], object]]):
    """Stands in for a thread's report of its exception. Programs replace `threading.excepthook`."""

    def __init__(self, report: Callable[[threading.Thread], None]) -> None:
        self._report = report

    def __call__(self, thread: threading.Thread) -> None:
        try:
            for tell in self:
                tell(sys.exception())
        finally:
            self._report(thread)


def on_death_of_this_thread(tell: Callable[[BaseException | None], object]) -> None:
    """Have the thread call `tell` with the exception that ends it."""
    state = vars(threading.current_thread())
    if (report := state.get("_invoke_excepthook")) is not None:
        if not isinstance(report, _DeathHooks):
            report = state["_invoke_excepthook"] = _DeathHooks(report)
        if tell not in report:
            report.append(tell)


def running_raw_thread(outermost: FrameType) -> Run | None:
    """One that `threading` did not start has no hook for its exception."""
    if not isinstance(threading.current_thread(), threading._DummyThread):
        return None
    thread: _RawThread | None = getattr(_raw_threads, "this", None)
    if not thread or thread.run.has_ended():  # A native thread calls into Python again and again.
        thread = _raw_threads.this = _RawThread(Run(outermost))
    return thread.run


def running_program(stack: list[FrameType], watch_child: Callable[[str, Run], None]) -> Run | None:
    """In a child of `multiprocessing`, or of a copy of it, `watch_child` is given that package's name."""
    global _program
    if _program is None:
        if (main_thread := threading.main_thread().ident or 0) != threading.get_ident():
            stack = list(frames.outwards(frames_of_other_threads().get(main_thread)))
        names = [frame.f_code.co_qualname for frame in stack]
        if "BaseProcess._bootstrap" in names[1:]:
            depth = names.index("BaseProcess._bootstrap", 1)
            has_target = depth > 1 and names[depth - 1] == "BaseProcess.run"
            _program = _watch_program(stack[: depth - has_target], stack[depth])
            watch_child(stack[depth].f_globals["__package__"], _program)
        elif "spawn_main" in names:  # A child that is still importing its program.
            return None
        else:
            scripts = (depth for depth, frame in enumerate(stack, 1) if _is_main_script(frame))
            _program = _watch_program(stack[: max(scripts, default=0)])
    return None if _program.has_ended() else _program


def _watch_program(stack: list[FrameType], bootstrap: FrameType | None = None) -> Run:
    run = Run(stack[-1], Exit(stack), bootstrap) if stack else Run(None)
    # The frames' variables must go before threads are joined, since a finalizer may stop one.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(run.has_ended)  # type: ignore[attr-defined]
    return run


def watch_exit() -> Callable[[], bool]:
    """Call as a `SystemExit` passes. The result tells whether the program has ended with a failure."""
    if program := _program:
        return lambda: program.has_failed(unless_of=None)
    error = sys.exception()
    is_failure = not exits.is_success(getattr(error, "code", 1)) or exits.is_interruption(error, [])
    return lambda: is_failure and threading._SHUTTING_DOWN  # type: ignore[attr-defined]


def is_leaving_fork() -> bool:
    """An exception that has got back to where `os.fork` was called has left the child's work."""
    stack = frames.outwards(sys._getframe(1)) if forks.site else ()
    forking = (frame for frame in stack if (id(frame), frame.f_code) == forks.site)
    return any(map(frames.is_ending_except_clause, forking))


def _is_main_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frames.module_of(frame) == "__main__"


def fatal_errors() -> list[BaseException]:
    """In an exit handler: the exception that has ended the program."""
    main, error = threading.main_thread(), getattr(sys, "last_value", None)
    is_exiting = error is not None and threading.current_thread() is main and not main.is_alive()
    return [error] if error is not None and is_exiting and not hasattr(sys, "ps1") else []


def release_program() -> None:
    """At exit. Its frame would keep the script's globals until their finalizers could no longer work."""
    if _program:
        _program.has_ended()


def _forget_parent() -> None:
    global _program
    _program = None


os.register_at_fork(after_in_child=_forget_parent)
