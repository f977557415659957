"""The status of each call of `sys.exit`, `exit` or `quit`, which Python tells no exit handler.

`sys.exit(main())` looks up `exit` before `main` opens any file, so that one is wrapped on import.
"""

import functools
import sys
from _sitebuiltins import Quitter
from collections.abc import Callable
from typing import NoReturn

_note: Callable[[object], object] | None = None
_exit, _quit = sys.exit, Quitter.__call__


def watch(note: Callable[[object], object]) -> None:
    """`note` is given each status. Its result lives as long as the traceback of that exit."""
    global _note
    _note = note
    Quitter.__call__ = _noting_quit  # type: ignore[method-assign]


@functools.wraps(_exit)
def _noting_exit(status: str | int | None = None, /) -> NoReturn:
    _kept = _note and _note(status)
    _exit(status)


def _noting_quit(self: Quitter, code: str | int | None = None) -> NoReturn:
    _kept = _note and _note(code)
    _quit(self, code)


sys.exit = _noting_exit
