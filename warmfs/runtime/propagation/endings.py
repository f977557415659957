"""Tells how a program, a `multiprocessing` child or a thread has ended, which Python tells no handler."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from warmfs.runtime import forks
from warmfs.runtime.interpreter import frames_of_other_threads
from warmfs.runtime.propagation import exits, frames

if sys.version_info >= (3, 12):
    from warmfs.runtime.propagation.exits import MonitoredExit as Exit
else:
    from warmfs.runtime.propagation.inferred_exits import InferredExit as Exit

_programs: list["Run"] = []  # Threads may race to add one. Only the first counts.
_raw_threads = threading.local()


class Run:
    """The work of a main script, a multiprocessing child or a raw thread.

    A dying function's files are collected before any exit handler runs. So the outermost frame of the work is
    kept, and looked at afterwards.
    """

    def __init__(self) -> None:
        self._collectors: set[int] = set()  # Threads that are collecting what was dropped before the end.
        self.follow(None)

    def follow(
        self, frame: FrameType | None, exit: Exit | None = None, bootstrap: FrameType | None = None
    ) -> None:
        self._frame, self._exit = frame, exit
        self._bootstrap = bootstrap  # The frame of `multiprocessing` that gives a child its status.
        self._identity = frame and (id(frame), frame.f_code)
        self._status = exits.UNKNOWN
        self._last_offset: int | None = None  # Known once it has ended.
        self._has_reraised = False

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
        thread = _raw_threads.this = _RawThread(Run())
        thread.run.follow(outermost)
    return thread.run


def running_program(stack: list[FrameType], watch_child: Callable[[str, Run], None]) -> Run | None:
    """In a child of `multiprocessing`, or of a copy of it, `watch_child` is given that package's name."""
    if not _programs:
        _programs.append(program := Run())
        if _programs[0] is program:
            _start_following(program, stack, watch_child)
    return None if _programs[0].has_ended() else _programs[0]


def _start_following(program: Run, stack: list[FrameType], watch_child: Callable[[str, Run], None]) -> None:
    if (main_thread := threading.main_thread().ident or 0) != threading.get_ident():
        stack = list(frames.outwards(frames_of_other_threads().get(main_thread)))
    _follow_program(program, stack, watch_child)
    # The frames' variables must go before threads are joined, since a finalizer may stop one.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(program.has_ended)  # type: ignore[attr-defined]


def _follow_program(program: Run, stack: list[FrameType], watch_child: Callable[[str, Run], None]) -> None:
    names = [frame.f_code.co_qualname for frame in stack]
    spawns = (depth for depth, frame in enumerate(stack) if _is_spawning(frame))
    if "BaseProcess._bootstrap" in names[1:]:
        depth = names.index("BaseProcess._bootstrap", 1)
        work = stack[: depth - (depth > 1 and names[depth - 1] == "BaseProcess.run")]
        program.follow(work[-1], Exit(work), stack[depth])
        watch_child(stack[depth].f_globals["__package__"], program)
    elif (spawn := next(spawns, None)) is not None:  # A child that is still importing its program.
        program.follow(stack[spawn], Exit(stack[: spawn + 1]))
        package = stack[spawn].f_globals["__package__"]
        _as_child_starts(package, lambda later: _follow_program(program, later, watch_child))
    elif scripts := [depth for depth, frame in enumerate(stack) if _is_main_script(frame)]:
        program.follow(stack[scripts[-1]], Exit(stack[: scripts[-1] + 1]))
    elif names[-1:] == ["_run_module_as_main"]:  # `python -m` is still importing the module's package.
        program.follow(stack[-1], Exit(stack))


def _as_child_starts(package: str, tell: Callable[[list[FrameType]], None]) -> None:
    """Have this child call `tell` with its stack, just before its `run`."""
    base = importlib.import_module(".process", package).BaseProcess
    bootstrap = base._bootstrap

    def start(process: Any, *given: Any, **named: Any) -> Any:
        def run() -> None:
            del process.run
            tell(list(frames.outwards(sys._getframe())))
            process.run()

        base._bootstrap, process.run = bootstrap, run
        return bootstrap(process, *given, **named)

    base._bootstrap = start


def _is_spawning(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_main" and frames.module_of(frame).endswith(".spawn")


def watch_exit() -> Callable[[], bool]:
    """Call as a `SystemExit` passes. The result tells whether the program has ended with a failure."""
    if _programs:
        return functools.partial(_programs[0].has_failed, unless_of=None)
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
    if _programs:
        _programs[0].has_ended()


os.register_at_fork(after_in_child=_programs.clear)
