"""Which exceptions a stack is handling, and whether it has caught them or only cleans up as they pass."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

from warmfs.runtime.propagation import frames

_EXITS = ("__exit__", "__aexit__")
_FINALIZERS = ("__del__", "_finish_at_exit")  # These have nothing to do with the code that is under them.
_EXIT_STACKS = (contextlib.ExitStack.__exit__.__code__, contextlib.AsyncExitStack.__aexit__.__code__)
_CPP_RUNTIME = "libc++abi.dylib" if sys.platform == "darwin" else "libstdc++.so.6"


def in_flight(stack: Iterable[FrameType]) -> list[BaseException]:
    given = (each for frame in stack if frame.f_code.co_name in _EXITS for each in _given_to(frame))
    return [*with_contexts(sys.exception()), *given]


def passing_through(
    stack: list[FrameType], latest: BaseException | None, older: list[BaseException]
) -> list[BaseException]:
    """The exceptions, other than the older ones, whose `finally` or `__exit__` the stack is in."""
    handled = list(with_contexts(latest))
    settled, unplaced = older, handled[:1]
    for frame in stack:
        code = frame.f_code
        if code.co_name in _FINALIZERS:
            return []
        for handler in frames.handlers_at(code, frame.f_lasti).running if handled else ():
            errors = unplaced or [each for each in handled if _went_to(each, frame, handler)][:1]
            if errors and not handler.catches and not is_among(errors[0], settled):
                return errors
            settled, unplaced = settled + errors, []
        if code.co_name in _EXITS:
            if code in _EXIT_STACKS and _has_suppressed(frame):
                settled += handled[:1]
            elif errors := [each for each in _given_to(frame) if not is_among(each, settled)]:
                return errors
    is_whole = not stack or stack[-1].f_back is None  # Then it is compiled code that is handling it.
    return [each for each in unplaced if is_whole and not is_among(each, settled)]


def with_contexts(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__


def is_among(error: BaseException, others: list[BaseException]) -> bool:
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


def is_in_cpp_handler() -> bool:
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
