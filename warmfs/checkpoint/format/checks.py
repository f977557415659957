"""Reading JSON that anyone may have written."""

import json
import math
import reprlib
from typing import Any, TypeVar

T = TypeVar("T")

MOST_DIMENSIONS = 64
LARGEST_ELEMENT = 16  # In bytes.
_LARGEST_COUNT = 2**63 - 1

_brief = reprlib.Repr()
_brief.maxstring = 200


class Malformed(Exception):
    """Says what is wrong with a document. Whoever fetched it adds which one."""


class Unreadable(Exception):
    """Likewise, for what may be sound, and needs a newer or other library than is installed."""


def shown(value: object) -> str:
    """Short, and with nothing that could drive a terminal."""
    return _brief.repr(value)


def parse_object(data: bytes) -> dict[str, Any]:
    try:
        return expect(json.loads(data.decode()), dict, "the document")
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    except ValueError as error:
        raise Malformed(f"it is not JSON ({error})") from None


def expect(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind) or type(value) is not kind:  # A bool is no int here.
        raise Malformed(f"{what} should be of type {kind.__name__}, not {shown(value)}")
    return value


def field(record: object, name: str, kind: type[T]) -> T:
    return expect(expect(record, dict, f"what holds {name!r}").get(name), kind, repr(name))


def count(value: object, what: str) -> int:
    number = expect(value, int, what)
    if not 0 <= number <= _LARGEST_COUNT:
        raise Malformed(f"{what} is out of range")
    return number


def dimensions(record: object, name: str) -> tuple[int, ...]:
    listed = field(record, name, list)
    if len(listed) > MOST_DIMENSIONS:
        raise Malformed(f"{name!r} has more than {MOST_DIMENSIONS} dimensions")
    found = tuple(count(each, repr(name)) for each in listed)
    count(math.prod(each or 1 for each in found) * LARGEST_ELEMENT, repr(name))
    return found
