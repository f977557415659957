"""Faults in what is stored, and the checks that find them in JSON that anyone may have written.

Parsers raise `Malformed` or `Incompatible`, and know no URL. Their callers use `parsing`, which turns those
into the errors that users see.
"""

import errno
import json
import math
import reprlib
from typing import Any, TypeVar

from warmfs.errors import Translating

T = TypeVar("T")

MAX_DIMENSIONS = 64
MAX_ELEMENT_BYTES = 16
_MAX_COUNT = 2**63 - 1


class _Repr(reprlib.Repr):
    def repr_int(self, number: int, level: int) -> str:
        """Python refuses to print thousands of digits."""
        bits = number.bit_length()
        return super().repr_int(number, level) if bits < 1000 else f"<an integer of {bits:,} bits>"


_repr = _Repr()
_repr.maxother = 80
_repr.maxstring = 200


class DamagedCheckpointError(OSError):
    """A manifest, a shard or a safetensors file is malformed, incomplete, or fails its checksum.

    The message names the step, the shard and the tensor. A step of a newer format, or with a type that the
    installed library lacks, is not damaged: it raises another `OSError`, and `fallback=True` never skips it.
    """


class IncompatibleCheckpointError(OSError):
    """This installation cannot read the step. It is not damage: falling back would lose sound work."""


UNREADABLE = (DamagedCheckpointError, IncompatibleCheckpointError)


class Malformed(Exception):
    """Says what is wrong with a document."""


class Incompatible(Exception):
    """Says why a document that may be sound needs a newer or another library than is installed."""


def damaged(url: str, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(errno.EBADMSG, cause, url)


def parsing(url: str, subject: str) -> Translating:
    def translate(error: Exception) -> OSError:
        if isinstance(error, MemoryError):
            return OSError(errno.ENOMEM, f"{subject} does not fit in memory", url)
        cause = f"{subject} cannot be read: {error}"
        if isinstance(error, Malformed):
            return damaged(url, cause)
        return IncompatibleCheckpointError(errno.ENOTSUP, cause, url)

    return Translating((Malformed, Incompatible, MemoryError), translate)


def brief(value: object) -> str:
    """A short `repr`, with nothing in it that could drive a terminal."""
    return _repr.repr(value)


def parse_object(data: bytes) -> dict[str, Any]:
    try:
        return expect(json.loads(data.decode()), dict, "the document")
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    except ValueError as error:
        raise Malformed(f"it is not JSON ({error})") from None


def expect(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind) or type(value) is not kind:  # A bool is no int here.
        raise Malformed(f"{what} should be of type {kind.__name__}, not {brief(value)}")
    return value


def field(record: object, name: str, kind: type[T]) -> T:
    if type(record) is dict and isinstance(value := record.get(name), kind) and type(value) is kind:
        return value  # Wording the error in advance would take most of the time.
    return expect(expect(record, dict, f"what holds {name!r}").get(name), kind, repr(name))


def count(value: object, what: str) -> int:
    number = expect(value, int, what)
    if not 0 <= number <= _MAX_COUNT:
        raise Malformed(f"{what} is out of range")
    return number


def dimensions(record: object, name: str) -> tuple[int, ...]:
    listed = field(record, name, list)
    if len(listed) > MAX_DIMENSIONS:
        raise Malformed(f"{name!r} has more than {MAX_DIMENSIONS} dimensions")
    found = tuple(count(each, repr(name)) for each in listed)
    count(math.prod(each or 1 for each in found) * MAX_ELEMENT_BYTES, repr(name))
    return found
