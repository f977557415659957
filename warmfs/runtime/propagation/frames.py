"""What a frame's bytecode shows and Python does not tell: which handlers it is in, and how it has ended.

Everything here only reads, through `dis` and `inspect`.
"""

import dis
import functools
import gc
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

MATCHES = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH")

_COLLECTING = ("append", "appendleft", "extend", "insert", "add", "setdefault")


class Handler(NamedTuple):
    start: int
    catches: bool  # It is an `except` clause. A `finally` or the end of a `with` passes the exception on.


class Handlers(NamedTuple):
    """Around one instruction, innermost first."""

    running: list[Handler]  # It is part of these.
    guarding: list[Handler]  # An exception from it would go to these.


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def awaiting(coroutine: object) -> Iterator[tuple[object, FrameType]]:
    while True:
        if type(coroutine).__name__ in ("async_generator_asend", "async_generator_athrow"):
            coroutine = next(filter(inspect.isasyncgen, gc.get_referents(coroutine)), None)
        kind = "ag" if inspect.isasyncgen(coroutine) else "cr"
        if not (frame := getattr(coroutine, f"{kind}_frame", None)):
            return
        yield coroutine, frame
        coroutine = getattr(coroutine, f"{kind}_await", None)


@functools.lru_cache(512)
def handlers_at(code: CodeType, offset: int) -> Handlers:
    """A handler starts with PUSH_EXC_INFO, and the exception table leads all of it to one clean-up."""
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def target_of(place: int | None) -> int | None:
        covering = (entry.target for entry in table if place is not None and entry.start <= place < entry.end)
        return next(covering, None)

    matching = {target_of(at) for at in range(0, len(code.co_code), 2) if _operation(code, at) in MATCHES}
    by_clean_up = {}
    for start in {entry.target for entry in table if _operation(code, entry.target) == "PUSH_EXC_INFO"}:
        catches = is_bare_except(code, start) or target_of(start) in matching
        by_clean_up[target_of(start)] = Handler(start, catches)
    found, place = Handlers([], []), target_of(offset)
    while place is not None:
        if _operation(code, place) == "PUSH_EXC_INFO":
            found.guarding.append(by_clean_up[place := target_of(place)])
        elif place in by_clean_up:
            found.running.append(by_clean_up[place])
        place = target_of(place)
    return found


@functools.lru_cache(128)
def steps_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def start_of(instruction: dis.Instruction) -> tuple[int, int]:
    place = instruction.positions or dis.Positions()
    return place.lineno or 0, place.col_offset or 0


def is_bare_except(code: CodeType, start: int) -> bool:
    return _operation(code, start + 2) == "POP_TOP"


def is_ending_except_clause(frame: FrameType) -> bool:
    """Whether it is dropping the exception: by POP_EXCEPT, or the `error = None` that follows it."""
    code, offset = frame.f_code, frame.f_lasti
    last = [_operation(code, at) for at in range(max(offset - 4, 0), offset + 2, 2)]
    return last[-1] == "POP_EXCEPT" or (last[:2] == ["POP_EXCEPT", "LOAD_CONST"] and "STORE" in last[-1])


def is_returning_its_call(frame: FrameType) -> bool:
    """Whether it will return, as it is, the result of the call that it is in."""
    code = frame.f_code
    later = (_operation(code, at) for at in range(frame.f_lasti + 2, len(code.co_code), 2))
    return next((each for each in later if each not in ("CACHE", "NOP")), "") == "RETURN_VALUE"


def is_using_result_of(frame: FrameType, offset: int) -> bool:
    """Whether the expression that it is working out holds the one at `offset`, as a call does an argument."""
    places = list(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2 + 1))
    if offset // 2 >= len(places) - 1 or places[offset // 2] == places[-1]:
        return False
    outer, inner = ([part or 0 for part in place] for place in (places[-1], places[offset // 2]))
    return outer[::2] <= inner[::2] and inner[1::2] <= outer[1::2]


def is_handed_to_call(code: CodeType, offset: int) -> bool:
    """Whether the result at `offset` goes to a call that is the whole statement, as in `dump(x, open())`."""
    steps = steps_of(code)
    calls: list[dis.Instruction] = []
    for step in (each for each in steps if each.offset > offset):
        if step.opname.startswith(("POP_TOP", "STORE_", "RETURN_")):
            is_kept = len(calls) == 1 and _is_collecting(steps, calls[0], offset)
            return bool(calls) and step.opname == "POP_TOP" and not is_kept
        if step.opname.startswith("CALL"):
            calls.append(step)
    return False


def has_ended(frame: FrameType) -> bool:
    return gc.is_tracked(frame)  # Until then its variables belong to its thread.


def has_returned(ended: FrameType) -> bool:
    return _operation(ended.f_code, ended.f_lasti).startswith("RETURN_")


def has_reraised(ended: FrameType) -> bool:
    name, argument = _operation(ended.f_code, ended.f_lasti), ended.f_code.co_code[ended.f_lasti + 1]
    return name == "RERAISE" or (name == "RAISE_VARARGS" and not argument)


def arguments_of(frame: FrameType) -> list[object]:
    names, values = inspect.getargs(frame.f_code), frame.f_locals
    given = [values.get(name) for name in (*names.args, names.varargs) if name]
    return given + [each for value in given if type(value) is tuple for each in value]  # Asks no proxy.


def may_change_arguments(code: CodeType) -> bool:
    names = inspect.getargs(code)
    changes = [each.argval for each in steps_of(code) if each.opname.startswith(("STORE_", "DELETE_"))]
    changed = {name for each in changes for name in (each if isinstance(each, tuple) else [each]) if name}
    return not changed.isdisjoint([*names.args, names.varargs])


def _is_collecting(steps: list[dis.Instruction], call: dis.Instruction, offset: int) -> bool:
    """Whether it only keeps its argument at `offset` for later, as in `files.append(open())`."""
    before = reversed([each for each in steps if each.offset < offset])
    loads = itertools.takewhile(lambda each: start_of(each) >= start_of(call), before)
    return any(each.opname in ("LOAD_METHOD", "LOAD_ATTR") and each.argval in _COLLECTING for each in loads)


def _operation(code: CodeType, offset: int) -> str:
    return dis.opname[code.co_code[offset]]
