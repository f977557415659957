"""The status of each call of `sys.exit`, `exit` or `quit`, which Python tells no exit handler.

`sys.exit(main())` looks up `exit` before `main` opens any file, so that one is wrapped on import.
"""

import functools
import sys
from _sitebuiltins import Quitter
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, NoReturn

_note: Callable[[object], object] | None = None
exit, _quit = sys.exit, Quitter.__call__


def watch(note: Callable[[object], object]) -> None:
    """`note` is given each status. Its result lives as long as the traceback of that exit."""
    global _note
    _note = note
    Quitter.__call__ = _noting_quit  # type: ignore[method-assign]


class _NotingExit:
    """Like the built-in function, it pickles by name, and is no method when it is a class's attribute."""

    def __call__(self, *given: Any, **named: Any) -> NoReturn:
        _kept = _note and _note(next(iter((*given, *named.values())), None))
        exit(*given, **named)

    def __reduce__(self) -> str:
        return "exit"


def _noting_quit(self: Quitter, code: str | int | None = None) -> NoReturn:
    _kept = _note and _note(code)
    _quit(self, code)


def _wrap_exit() -> None:
    sys.exit = functools.update_wrapper(_NotingExit(), exit, updated=())
    if isinstance(exit, BuiltinFunctionType):  # Experiment trackers put hooks of their own there.
        exit.__module__ = __name__  # Where pickle now finds it, for modules that have imported it earlier.
    script = vars(sys.modules["__main__"])
    if script.get("exit") is exit:
        script["exit"] = sys.exit


_wrap_exit()
