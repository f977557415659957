"""The status of the `SystemExit` that ends a program, which Python tells no exit handler."""

import functools
import sys
import threading
import traceback
from types import CodeType, FrameType

from warmfs.runtime import signals
from warmfs.runtime.interpreter import asyncio_loop
from warmfs.runtime.propagation import frames

UNKNOWN = object()  # As a status it counts as a failure, since only a known success may publish a file.

_IS_INTERRUPTION = "_warmfs_is_interruption"  # On a `SystemExit`.


def is_success(status: object) -> bool:
    return status is None or (isinstance(status, int) and status == 0)


def is_interruption(error: BaseException | None, stack: list[FrameType]) -> bool:
    """Whether a signal has caused it, or an error that it answers. It has yet to leave those frames."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)], error = error, error.__context__
    if any(isinstance(each, KeyboardInterrupt) for each in chain.values()):
        return True
    left = [frame for each in chain.values() for frame, _ in traceback.walk_tb(each.__traceback__)]
    return _has_signal_handler(left + stack)


def _has_signal_handler(stack: list[FrameType]) -> bool:
    """A handler is given the frame that it interrupts. Many are also called as ordinary functions."""
    codes = signals.handlers()
    handles = list(getattr(asyncio_loop(), "_signal_handlers", {}).values())
    for frame in stack:
        telling = {id(each) for each in (frame.f_back, *handles) if each}
        if any(id(each) in telling for each in frames.arguments_of(frame)):
            return True
        if frame.f_code in codes and frames.may_change_arguments(frame.f_code):
            return True
    return False


if sys.version_info >= (3, 12):

    class MonitoredExit:
        """Sees the exit leave the outermost frame of `stack`. Only code that raises pays for the event."""

        def __init__(self, stack: list[FrameType]) -> None:
            self._outermost = id(stack[-1]), stack[-1].f_code
            self._status = UNKNOWN
            if (tool := _monitoring_tool()) is not None:
                sys.monitoring.register_callback(tool, sys.monitoring.events.PY_UNWIND, self._note_unwinding)
                sys.monitoring.set_events(tool, sys.monitoring.events.PY_UNWIND)

        def status(self, ended: FrameType) -> object:
            return self._status

        def stop(self) -> None:
            if (tool := _monitoring_tool()) is not None:
                sys.monitoring.set_events(tool, 0)

        def _note_unwinding(self, code: CodeType, offset: int, error: BaseException) -> None:
            if isinstance(error, SystemExit) and threading.get_ident() == threading.main_thread().ident:
                frame, notes = sys._getframe(1), vars(error)
                if _IS_INTERRUPTION not in notes:  # An event loop forgets its handlers as it closes.
                    notes[_IS_INTERRUPTION] = is_interruption(error, list(frames.outwards(frame)))
                if (id(frame), code) == self._outermost and not notes[_IS_INTERRUPTION]:
                    self._status = error.code

    @functools.cache
    def _monitoring_tool() -> int | None:
        """The ids below 3 are for debuggers, coverage and profilers, and Hypothesis wants 3."""
        tool = next((each for each in (4, 3, 5) if sys.monitoring.get_tool(each) is None), None)
        if tool is not None:
            sys.monitoring.use_tool_id(tool, "warmfs")
        return tool
