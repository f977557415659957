"""The status of an exit on Python 3.11, which has no `sys.monitoring`.

`sys.exit` is wrapped on import, since `sys.exit(main())` looks it up before `main` opens any file. An exit
that was looked up even earlier, and a `raise SystemExit`, show only in the bytecode of the ended frames.
"""

import dis
import functools
import itertools
import sys
import threading
import weakref
from _sitebuiltins import Quitter
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, NoReturn

from warmfs.runtime.propagation import frames, replay
from warmfs.runtime.propagation.exits import UNKNOWN, is_interruption

Path = list[tuple[FrameType, range]]  # The frames that an exit has to leave, and where it comes to each.

_EXITS = ("exit", "quit", "SystemExit")
_GIVING_NOTHING = ("POP_", "STORE_", "DELETE_", "NOP", "EXTENDED_ARG")

_watching: "weakref.ref[InferredExit] | None" = None
_numbers = itertools.count(1)
exit, _quit = sys.exit, Quitter.__call__


class InferredExit:
    """Works out the status with which an exit has left the outermost frame of `stack`."""

    def __init__(self, stack: list[FrameType]) -> None:
        global _watching
        self._outermost = id(stack[-1]), stack[-1].f_code
        self._main, self._path = _giving_status(stack)
        self._offset = self._path[0][0].f_lasti if self._path else 0  # Of the call of `main`.
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        self._statuses: dict[int, object] = {}  # Of the exits that nothing has caught, by their numbers.
        _watching, Quitter.__call__ = weakref.ref(self), _noting_quit  # type: ignore[method-assign]

    def status(self, ended: FrameType) -> object:
        if (main := self._main) and frames.has_returned(main) and _has_passed(self._path):
            caller, span = self._path[0]
            is_untouched = all(frame.f_lasti in each for frame, each in self._path)
            result = _result_of(main, is_untouched)
            self._statuses[0] = replay.value_after(
                caller, self._offset, result, span.start, is_untouched=is_untouched
            )
        for call in self._calls:
            call.report()
        return self._statuses[max(self._statuses)] if self._statuses else _status_at_end(ended)

    def stop(self) -> None:
        """The variables of a `main` that has returned would have gone before the exit, so they go first."""
        if self._main and frames.has_returned(self._main):
            self._main = None

    def note_call(self, status: object, stack: list[FrameType]) -> "_Call | None":
        places = [(id(frame), frame.f_code) for frame in stack]
        if self._outermost not in places:  # A spawned child exits once more, after its work.
            return None
        if is_interruption(sys.exception(), stack):
            status = UNKNOWN
        call = _Call(status, _path_through(stack[: places.index(self._outermost) + 1]), self._statuses)
        self._calls.add(call)
        return call


class _Call:
    """A call of a wrapped exit. It lives as long as the traceback of its exception."""

    def __init__(self, status: object, path: Path, statuses: dict[int, object]) -> None:
        self._status, self._path, self._statuses, self._number = status, path, statuses, next(_numbers)

    def report(self) -> None:
        if _has_passed(self._path):
            self._statuses[self._number] = self._status

    __del__ = report


class _NotingExit:
    """Like the built-in function, it pickles by name, and is no method when it is a class's attribute."""

    def __call__(self, *given: Any, **named: Any) -> NoReturn:
        _kept = _watching and _note(next(iter((*given, *named.values())), None))
        exit(*given, **named)

    def __reduce__(self) -> str:
        return "exit"


def _noting_quit(self: Quitter, code: str | int | None = None) -> NoReturn:
    _kept = _watching and _note(code)
    _quit(self, code)


def _note(status: object) -> _Call | None:
    if not (watching := _watching and _watching()) or threading.get_ident() != threading.main_thread().ident:
        return None
    return watching.note_call(status, list(frames.outwards(sys._getframe(2))))


def _path_through(stack: list[FrameType]) -> Path:
    return [(frame, range(frame.f_lasti, frame.f_lasti + 1)) for frame in stack]


def _has_passed(path: Path) -> bool:
    """Whether all of its frames have ended with that exit, and not with another."""
    for frame, span in path:
        if not frames.has_ended(frame):
            return False
        if frame.f_lasti not in span:
            # The outermost handler passes on whatever comes out of those inside it.
            inner = frames.handlers_at(frame.f_code, span[-1]).guarding[:-1]
            if not frames.has_reraised(frame) or _may_set_status(frame.f_code):
                return False
            if any(_can_replace_exit(frame.f_code, each) for each in inner):
                return False
    return True


def _may_set_status(code: CodeType) -> bool:
    return any((each.opname, each.argval) == ("STORE_ATTR", "code") for each in frames.steps_of(code))


def _can_replace_exit(code: CodeType, handler: frames.Handler) -> bool:
    """Whether it runs for a `SystemExit`, and has an exit of its own other than `sys.exit`."""
    steps = frames.steps_of(code)
    takes_exit = not handler.catches or frames.is_bare_except(code, handler.start)
    raises_exit = False
    for index, step in enumerate(steps):
        is_named = step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in (*_EXITS, "BaseException")
        if is_named and handler in frames.handlers_at(code, step.offset).running:
            use = next(each for each in steps[index:] if not each.opname.startswith(("LOAD_", "BUILD_TUPLE")))
            takes_exit |= use.opname in frames.MATCHES
            raises_exit |= use.opname not in frames.MATCHES and step.argval in _EXITS
    return takes_exit and raises_exit


def _giving_status(stack: list[FrameType]) -> tuple[FrameType | None, Path]:
    """The call whose result goes to an exit, be it through `return run()` or `asyncio.run`."""
    for depth, caller in enumerate(stack[1:]):
        if span := _exit_after_call(caller):
            path = [(caller, span), *_path_through(stack[depth + 2 :])]
            while depth and (_is_about_to_return(stack[depth]) or _is_runner(stack[depth - 1])):
                depth -= 1
                if _is_runner(stack[depth]):
                    break
            return stack[depth], path
    return None, []


def _exit_after_call(frame: FrameType) -> range | None:
    """Where it will exit with the result of the call that it is making, as in `sys.exit(main() or 0)`."""
    if not any(name in frame.f_code.co_names for name in _EXITS):
        return None
    steps = frames.steps_of(frame.f_code)
    done = [each for each in steps if each.offset <= frame.f_lasti]
    later = list(itertools.dropwhile(lambda each: each.opname != "PRECALL", steps[len(done) :]))
    if not later:
        return None
    parts = itertools.takewhile(lambda each: frames.start_of(each) >= frames.start_of(later[0]), done[::-1])
    names = [each.argval for each in parts if each.opname.startswith("LOAD_") and each.argval != "sys"]
    last = later[2 if later[2].opname == "RAISE_VARARGS" else 1]
    return range(later[0].offset, last.offset + 1) if names and names[-1] in _EXITS else None


def _is_about_to_return(frame: FrameType) -> bool:
    """Whether the call that it is making ends it, with a result or an exception."""
    return (
        frames.is_returning_its_call(frame) and not frames.handlers_at(frame.f_code, frame.f_lasti).guarding
    )


def _is_runner(frame: FrameType) -> bool:
    return (frames.module_of(frame), frame.f_code.co_qualname) == ("asyncio.runners", "Runner.run")


def _result_of(ended: FrameType, is_untouched: bool = True) -> object:
    """What it has returned. A clean-up may have run between the expression and the return."""
    if _is_runner(ended):
        return ended.f_locals["task"].result()
    *steps, after = (each for each in frames.steps_of(ended.f_code) if each.offset <= ended.f_lasti)
    depth = 0  # How far the result is from the top of the stack.
    while depth or steps[-1].opname.startswith(("SWAP", *_GIVING_NOTHING)):
        if after.is_jump_target or depth < 0:
            return UNKNOWN
        if (after := steps.pop()).opname == "SWAP":
            depth = {0: after.argval - 1, after.argval - 1: 0}.get(depth, depth)
        else:
            depth -= dis.stack_effect(after.opcode, after.arg)
    return replay.value_before(
        ended, after.offset, is_untouched=is_untouched and after.offset == ended.f_lasti
    )


def _status_at_end(ended: FrameType) -> object:
    """The status, if its own `raise SystemExit(...)` has ended it."""
    if frames.handlers_at(ended.f_code, ended.f_lasti).running:  # It may answer Ctrl-C.
        return UNKNOWN
    last = [each for each in frames.steps_of(ended.f_code) if each.offset <= ended.f_lasti][-1]
    error = (
        replay.value_before(ended, last.offset) if (last.opname, last.arg) == ("RAISE_VARARGS", 1) else None
    )
    return None if error is SystemExit else error.code if isinstance(error, SystemExit) else UNKNOWN


def _wrap_exit() -> None:
    sys.exit = functools.update_wrapper(_NotingExit(), exit, updated=())
    if isinstance(exit, BuiltinFunctionType):  # Experiment trackers put hooks of their own there.
        exit.__module__ = __name__  # Where pickle now finds it, for modules that have imported it earlier.
    script = vars(sys.modules["__main__"])
    if script.get("exit") is exit:
        script["exit"] = sys.exit


_wrap_exit()
