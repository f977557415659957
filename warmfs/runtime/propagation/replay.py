"""The value that an expression had in a frame that has ended, worked out again from Python 3.11's bytecode.

Only expressions that read, compare, choose and count are followed, so none of the user's code runs twice.
"""

import dis
import operator
from collections import ChainMap
from collections.abc import Callable
from types import FrameType, NoneType
from typing import Any

from warmfs.runtime.propagation import frames
from warmfs.runtime.propagation.exits import UNKNOWN

_IMMUTABLE = (NoneType, bool, int, float, str, tuple)
_PLAIN = (*_IMMUTABLE, list, set, dict)
_CALLABLE = (int, bool, len, SystemExit)
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_CONDITIONS: dict[str, Callable[[Any], bool]] = {
    "TRUE": bool,
    "FALSE": operator.not_,
    "NONE": lambda value: value is None,
    "NOT_NONE": lambda value: value is not None,
}
_CANNOT_FOLLOW = (KeyError, TypeError, ValueError, ArithmeticError)


def value_before(ended: FrameType, end: int, *, is_untouched: bool = True) -> object:
    """What was on top of its stack as it came to `end`. It `is_untouched` if no clean-up has run since."""
    steps = frames.steps_of(ended.f_code)
    jumps = [(each.offset, each.argval) for each in steps if each.opcode in dis.hasjrel]
    for start in (each.offset for each in reversed(steps) if each.offset < end):
        if any(start < target <= end and not start <= source < end for source, target in jumps):
            continue  # It may have come past this place.
        try:
            return _run(ended, start, end, [], is_untouched)
        except IndexError:  # The expression starts further back.
            continue
        except _CANNOT_FOLLOW:
            break
    return UNKNOWN


def value_after(ended: FrameType, call: int, result: object, end: int, *, is_untouched: bool) -> object:
    """What the `result` of its call had become as it came to `end`."""
    try:
        return _run(ended, call + 1, end, [result], is_untouched)
    except (IndexError, *_CANNOT_FOLLOW):
        return UNKNOWN


def _run(ended: FrameType, start: int, end: int, stack: list[Any], is_untouched: bool) -> object:
    steps = frames.steps_of(ended.f_code)
    later = [each for each in steps if end <= each.offset <= ended.f_lasti]
    changed = {each.argval for each in later if each.opname.startswith("STORE_")}
    for step in steps:
        if not start <= step.offset < end:
            continue
        if step.opcode not in dis.hasjrel:
            _apply(step, ended, stack)
            if not (is_untouched or _is_lasting(step, stack, changed)):
                raise ValueError
        elif _is_taken(step, stack):
            if not step.offset < step.argval <= end:
                raise ValueError
            start = step.argval
    return stack[-1]


def _is_lasting(step: dis.Instruction, stack: list[Any], changed: set[object]) -> bool:
    """Whether no clean-up can have changed what the step has loaded."""
    if step.opname == "LOAD_FAST":
        return step.argval not in changed and type(stack[-1]) in _IMMUTABLE
    is_variable = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"
    return not is_variable or any(stack[-1] is each for each in _CALLABLE)


def _apply(step: dis.Instruction, ended: FrameType, stack: list[Any]) -> None:
    match step.opname:
        case "CALL" | "PUSH_NULL" | "NOP" | "EXTENDED_ARG":  # PRECALL stands for the whole call.
            pass
        case "LOAD_CONST":
            stack.append(step.argval)
        case "LOAD_FAST" | "LOAD_DEREF":
            stack.append(ended.f_locals[step.argval])
        case "LOAD_GLOBAL" | "LOAD_NAME":
            stack.append(ChainMap(ended.f_globals, ended.f_builtins)[step.argval])
        case "LOAD_ATTR":
            stack.append(vars(stack.pop())[step.argval])
        case "UNARY_NOT":
            stack.append(not _plain(stack.pop()))
        case "COMPARE_OP":
            right, left = _plain(stack.pop()), _plain(stack.pop())
            stack.append(getattr(operator, _COMPARISONS[step.argval])(left, right))
        case "PRECALL" if step.argval <= 1:
            given = [_plain(stack.pop()) for _ in range(step.argval)]
            if not any(stack[-1] is each for each in _CALLABLE):
                raise TypeError
            stack.append(stack.pop()(*given))
        case _:
            raise ValueError


def _is_taken(jump: dis.Instruction, stack: list[Any]) -> bool:
    if jump.opname == "JUMP_FORWARD":
        return True
    condition, keeps, _ = jump.opname.partition("_IF_")[2].partition("_OR_POP")
    is_taken = _CONDITIONS[condition](_plain(stack[-1]))
    if not (is_taken and keeps):
        stack.pop()
    return is_taken


def _plain(value: object) -> Any:
    if type(value) not in _PLAIN:
        raise TypeError
    return value
