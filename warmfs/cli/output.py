"""All that the command prints. Names, keys and messages come from others, so every line is escaped."""

import contextlib
import datetime
import json
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

# Controls, line separators, bidirectional marks, and the surrogates that stand for undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

bar_erasers: list[Callable[[], None]] = []  # Of the progress bars that are on the screen.


class ReaderGone(Exception):
    """As after `| head`. A store's socket can raise `BrokenPipeError` too, and that is a failure."""


def escaped(text: str) -> str:
    """In a pipe too, since the far end of `| grep` is a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def write(data: bytes) -> None:
    rest = memoryview(data)
    try:
        while rest:  # Under `python -u` one call may take only a part.
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise ReaderGone from None


def show(lines: Iterable[str]) -> None:
    _erase_bars()
    write("".join(escaped(line) + "\n" for line in lines).encode(sys.stdout.encoding, "backslashreplace"))


def show_table(rows: Iterable[Sequence[str]], *, right: Collection[int] = ()) -> None:
    """`right` has the numbers of the columns that are aligned to the right."""
    cells = [list(map(escaped, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str]) -> str:
        padded = [(cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(row)]
        if len(row) - 1 not in right:
            padded[-1] = row[-1]
        return "  ".join(padded) if row[-1] else "  ".join(padded).rstrip()

    show(map(line, cells))


def show_json(document: object) -> None:
    show(json.dumps(document, indent=2, allow_nan=False).splitlines())


def complain(message: str) -> None:
    with contextlib.suppress(OSError):  # There is nowhere left to say so.
        _erase_bars()
        sys.stderr.write(f"warmfs: {escaped(message)}\n")


def _erase_bars() -> None:
    """Each comes back below the new line, with its next step."""
    for erase in bar_erasers:
        erase()


def finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def time_text(seconds: float | None) -> str | None:
    """None for a time that no calendar has, too."""
    with contextlib.suppress(OverflowError, ValueError, OSError):
        if seconds is not None:
            return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
