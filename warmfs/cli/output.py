"""All that the command prints: lines, tables, JSON, errors, warnings and the progress bar.

Names, keys and messages come from others, so every line is escaped. An error is one line, with no secret.
"""

import contextlib
import datetime
import json
import logging
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import click

from warmfs.errors import logger, without_secrets
from warmfs.runtime.interpreter import Lock, RLock

EXPECTED = (OSError, ValueError, ImportError)  # Any other error is a bug.

# Controls, line separators, bidirectional marks, and the surrogates that stand for undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ADVICE_TO_PASS = re.compile(r"\b(pass|pass it as) (?=\w+=)", re.IGNORECASE)
_ADVICE_TO_CALL = re.compile(r", or create it with fs\.mkdir\(.*\)")
_EXTRA_ARGUMENTS = re.compile(r"(extra arguments?) \(.*", re.DOTALL)  # As from `-o secret= value`.
# The library logs these as well as raising them, for the frameworks that swallow errors.
_ALSO_RAISED = ("Nothing was copied", "Nothing was written", "A write to")
_BYTES = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
_FILES = {"unit": " files"}

_bars: list[Any] = []  # Those on the screen.
NO_PROGRESS = "warmfs.no_progress"  # A key of click's context.


class OutputClosed(Exception):
    """As after `| head`. A store's socket can raise `BrokenPipeError` too, and that is a failure."""


class AlreadyReported(Exception):
    """The command has failed, and has said why."""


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
        raise OutputClosed from None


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


class JsonArray:
    """Prints an array as its items come."""

    def __init__(self) -> None:
        self._held: str | None = None  # The last item, which may need a comma.

    def extend(self, items: Iterable[object]) -> None:
        lines = []
        for item in items:
            lines.append("[" if self._held is None else f"  {self._held},")
            self._held = json.dumps(item, allow_nan=False)
        show(lines)

    def close(self) -> None:
        show(["[]"] if self._held is None else [f"  {self._held}", "]"])


def show_error(message: str) -> None:
    with contextlib.suppress(OSError):  # There is nowhere left to say so.
        _erase_bars()
        sys.stderr.write(f"warmfs: {escaped(message)}\n")


def _erase_bars() -> None:
    """Each comes back below the new line, with its next step."""
    for shown in _bars:
        shown.clear()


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


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        cause = _for_command_line(error.strerror)
        return cause if error.filename is None else f"{error.filename}: {cause}"
    if isinstance(error, click.ClickException):
        cause = _for_command_line(_EXTRA_ARGUMENTS.sub(r"\1", error.format_message()))
        if isinstance(error, click.NoSuchOption) and (option := _storage_option(error.option_name)):
            cause = f"No such option {error.option_name!r}; write -o {option}=VALUE"
        if context := getattr(error, "ctx", None):
            return f"{cause}{'' if cause.endswith(('.', '?')) else '.'} See '{context.command_path} --help'."
        return cause
    cause = _for_command_line(str(error))
    return cause if isinstance(error, EXPECTED) else f"Unexpected {type(error).__name__}: {cause}"


def _storage_option(flag: str) -> str | None:
    """The vendors' commands have flags for these, such as --endpoint-url."""
    from warmfs.client import option_names
    from warmfs.options import meant_by

    return meant_by(flag.lstrip("-").lower().replace("-", "_"), option_names())


def _for_command_line(message: str) -> str:
    return _ADVICE_TO_PASS.sub(r"\1 -o ", _ADVICE_TO_CALL.sub("", without_secrets(message)))


class Failures:
    """For a command that goes on after an error, as `ls` does, and fails at the end of this context."""

    def __init__(self) -> None:
        self._has_failed = False

    def add(self, error: Exception) -> None:
        self._has_failed = True
        show_error(describe(error))

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.add(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if self._has_failed and kind is None:
            raise AlreadyReported


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (message := record.getMessage()).startswith(_ALSO_RAISED):
            show_error(without_secrets(message))


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    # With no handler at all, Python would print the vendors' warnings raw, tracebacks included.
    ours, theirs, level = _Warnings(logging.WARNING), logging.NullHandler(), logger.level
    logger.addHandler(ours)
    logging.root.addHandler(theirs)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(ours)
        logging.root.removeHandler(theirs)


def show_requests() -> None:
    """Until `showing_warnings` ends. The vendors' libraries log secrets, so they stay silent."""
    logger.setLevel(logging.DEBUG)
    for handler in logger.handlers:
        if isinstance(handler, _Warnings):
            handler.setLevel(logging.DEBUG)


def shows_progress() -> bool:
    context = click.get_current_context(silent=True)
    if context and context.meta.get(NO_PROGRESS):
        return False
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class ProgressBar:
    """On a terminal only, and erased at the end. `total` is None if unknown. Any thread may advance it."""

    def __init__(self, label: str, total: int | None, *, in_bytes: bool = True, enabled: bool = True):
        self._lock = Lock()
        self._bar = (
            _new_bar(label, total, _BYTES if in_bytes else _FILES) if enabled and shows_progress() else None
        )

    def advance(self, amount: int) -> None:
        if self._bar is not None:
            with self._lock:
                self._bar.update(amount)

    def __enter__(self) -> Self:
        if self._bar is not None:
            _bars.append(self._bar)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            # Not `remove`, since bars at one position compare equal.
            _bars[:] = [each for each in _bars if each is not self._bar]
            self._bar.close()


def _new_bar(label: str, total: int | None, units: Mapping[str, Any]) -> Any:
    from tqdm import tqdm

    tqdm.set_lock(RLock())  # Its own is for processes, and on macOS starts one.
    # The terminal of a container may claim to have no columns, and tqdm would then draw nothing.
    has_size = all(os.get_terminal_size(sys.stderr.fileno()))
    shape = {"dynamic_ncols": True} if has_size else {"ncols": 80, "nrows": 24}
    return tqdm(desc=label, total=total, leave=False, miniters=1, smoothing=0.1, **units, **shape)
