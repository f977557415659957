"""Tells how a program, a `multiprocessing` child or a thread has ended, which Python tells no handler."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType

from warmfs.runtime import forks
from warmfs.runtime.interpreter import asyncio_loop, frames_of_other_threads
from warmfs.runtime.propagation import exits, frames

_program: "Run | None" = None
_raw_threads = threading.local()
_exit_numbers = itertools.count()


class _Exit:
    """A call of `sys.exit`. It lives as long as the traceback of its exception."""

    def __init__(self, run: "Run", status: object, stack: Iterable[FrameType]) -> None:
        self.status = status
        self.number = next(_exit_numbers)
        self._run = run
        self._offsets = [(frame, frame.f_lasti) for frame in stack]

    def was_never_caught(self) -> bool:
        return all(frames.has_let_exit_pass(frame, offset) for frame, offset in self._offsets)

    def __del__(self) -> None:
        self._run.has_ended(self)


class Run:
    """The work of a main script, a multiprocessing child or a raw thread.

    No hook tells of `SystemExit`, and a dying function's files are collected before any exit handler runs. So
    the outermost frame of the work is kept, and looked at afterwards.
    """

    def __init__(self, stack: list[FrameType], bootstrap: FrameType | None = None) -> None:
        self._frame = stack[-1] if stack else None
        self._bootstrap = bootstrap  # The frame of `multiprocessing` that gives a child its status.
        self._first_offset = self._frame.f_lasti if self._frame else 0
        self._identity = self._frame and (id(self._frame), self._frame.f_code)
        # `raise SystemExit(main())`, or an exit that was looked up before our import, shows only its result.
        self._main = _giving_status(stack)
        if self._main:  # Its variables must go before threads are joined, since a finalizer may stop one.
            with contextlib.suppress(RuntimeError):
                threading._register_atexit(self.has_ended)  # type: ignore[attr-defined]
        self._status = frames.UNKNOWN
        self._exits: weakref.WeakSet[_Exit] = weakref.WeakSet()
        self._last_offset: int | None = None  # Known once it has ended.
        self._has_reraised = False

    def note_exit(self, status: object, stack: list[FrameType]) -> _Exit | None:
        if self._frame not in stack:  # A spawned child exits once more, after its work.
            return None
        self._exits.add(call := _Exit(self, status, stack[: stack.index(self._frame) + 1]))
        return call

    def has_ended(self, *dying: _Exit) -> bool:
        """It then lets go of the frames, whose variables may have finalizers of their own."""
        if (main := self._main) and frames.has_ended(main):
            self._main, self._status = None, _status_given_by(main)
        if (frame := self._frame) and frames.has_ended(frame):
            self._frame = None
            self._has_reraised = frames.has_reraised(frame)
            if frames.has_returned(frame):
                self._status = 0
            elif calls := [each for each in (*dying, *self._exits) if each.was_never_caught()]:
                self._status = max(calls, key=lambda each: each.number).status
            elif self._status is frames.UNKNOWN:
                is_uncut = frames.has_finished_exit(frame, self._first_offset)
                self._status = None if is_uncut else frames.status_of(frame)
            self._last_offset = frame.f_lasti
        return self._last_offset is not None

    def has_failed(self, unless_of: BaseException | None) -> bool:
        if not self.has_ended():
            return False
        if self._was_ended_by(reported := getattr(sys, "last_value", None)):
            return reported is not unless_of
        is_success = _is_success(self._status) and _is_success(self._status_of_child())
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
        thread = _raw_threads.this = _RawThread(Run([outermost]))
    return thread.run


def running_program(stack: list[FrameType], watch_child: Callable[[str, Run], None]) -> Run | None:
    """In a child of `multiprocessing`, or of a copy of it, `watch_child` is given that package's name."""
    global _program
    if _program is None:
        exits.watch(_note_exit)
        if (main_thread := threading.main_thread().ident or 0) != threading.get_ident():
            stack = list(frames.outwards(frames_of_other_threads().get(main_thread)))
        names = [frame.f_code.co_qualname for frame in stack]
        if "BaseProcess._bootstrap" in names[1:]:
            depth = names.index("BaseProcess._bootstrap", 1)
            has_target = depth > 1 and names[depth - 1] == "BaseProcess.run"
            _program = Run(stack[: depth - has_target], stack[depth])
            watch_child(stack[depth].f_globals["__package__"], _program)
        elif "spawn_main" in names:  # A child that is still importing its program.
            return None
        else:
            scripts = (depth for depth, frame in enumerate(stack, 1) if _is_main_script(frame))
            _program = Run(stack[: max(scripts, default=0)])
    return None if _program.has_ended() else _program


def watch_exit() -> Callable[[], bool]:
    """Call as a `SystemExit` passes. The result tells whether the program has ended with a failure."""
    if program := _program:
        return lambda: program.has_failed(unless_of=None)
    stack = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])]
    is_failure = not _is_success(getattr(sys.exception(), "code", 1)) or _is_interrupted(stack)
    return lambda: is_failure and threading._SHUTTING_DOWN  # type: ignore[attr-defined]


def _note_exit(status: object) -> _Exit | None:
    if not _program or threading.get_ident() != threading.main_thread().ident:
        return None
    stack = list(frames.outwards(sys._getframe(2)))
    return _program.note_exit(frames.UNKNOWN if _is_interrupted(stack) else status, stack)


def _giving_status(stack: list[FrameType]) -> FrameType | None:
    """The call whose result goes to an exit, be it through `return run()` or `asyncio.run`."""
    depth = next((at for at, caller in enumerate(stack[1:]) if frames.is_about_to_exit(caller)), None)
    while depth and (frames.is_about_to_return(stack[depth]) or _is_runner(stack[depth - 1])):
        depth -= 1
        if _is_runner(stack[depth]):
            break
    return None if depth is None else stack[depth]


def _status_given_by(ended: FrameType) -> object:
    """If its result does not show, it is enough that no exception has cut it short."""
    if not frames.has_returned(ended):
        return frames.UNKNOWN
    result = ended.f_locals["task"].result() if _is_runner(ended) else frames.result_of(ended)
    return None if result is frames.UNKNOWN else result


def _is_runner(frame: FrameType) -> bool:
    return (frames.module_of(frame), frame.f_code.co_qualname) == ("asyncio.runners", "Runner.run")


def _is_success(status: object) -> bool:
    return status is None or (isinstance(status, int) and status == 0)


def _is_interrupted(stack: list[FrameType]) -> bool:
    """Whether this call answers Ctrl-C, or is inside a signal handler."""
    # A handler may have deleted its arguments, or put back the former handler, but hardly both.
    codes = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    handles = list(getattr(asyncio_loop(), "_signal_handlers", {}).values())
    for frame in stack:
        telling = {id(each) for each in (frame.f_back, *handles) if each}
        if frame.f_code in codes or any(id(each) in telling for each in frames.arguments_of(frame)):
            return True
    return isinstance(sys.exception(), KeyboardInterrupt)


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
