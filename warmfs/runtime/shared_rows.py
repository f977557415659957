"""Memory in which the processes that are forked from one program report to their ancestors.

Each forked process takes a number, which gives it a row in every `Table`. Only it writes there, so no row
needs a lock. It holds the number by locking one byte of an empty file. When it ends, the number goes to the
next child of the same parent, which adds to what is in the row.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import tempfile
from typing import Any

from warmfs.runtime import forks

_ROWS = 1024  # Processes beyond these count only for themselves.


class _Family:
    def __init__(self) -> None:
        self.number: int | None = 0  # The first process has no row.
        self._locks: int | None = None
        self._parents: Any = []  # For each number, its parent's plus one; 0 while it has never been taken.
        forks.reset_in_children(self)

    def prepare(self) -> None:
        if self._locks is None:
            with tempfile.TemporaryFile() as file:
                self._parents = _shared_array(ctypes.c_int16)
                self._locks = os.dup(file.fileno())

    def after_fork(self) -> None:
        if self._locks is None:  # Nothing is shared yet, so this is the first process of a new family.
            return
        parent, self.number = self.number, None
        for number in range(1, _ROWS) if parent is not None else ():
            mark = (parent or 0) + 1
            if self._parents[number] in (0, mark):
                with contextlib.suppress(OSError):
                    fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
                    if self._parents[number] in (0, mark):  # Another may have come and gone meanwhile.
                        self._parents[number], self.number = mark, number
                        return

    def descendants(self) -> list[int]:
        found = [] if self.number is None else [self.number]
        taken = [(number, mark - 1) for number, mark in enumerate(self._parents[:]) if mark]
        for ancestor in found:
            found += [number for number, parent in taken if parent == ancestor]
        return found[1:]


_family = _Family()


class Table:
    """Made just before a fork, and inherited."""

    def __init__(self, row: type[ctypes.Structure]) -> None:
        _family.prepare()
        self._rows = _shared_array(row)

    def own_row(self) -> Any:
        """In a child. None if it has found no number."""
        return self._rows[_family.number] if _family.number else None

    def rows_of_descendants(self) -> list[Any]:
        return [self._rows[number] for number in _family.descendants()]


def _shared_array(element: Any) -> Any:
    """Only the pages that are touched take memory."""
    return (element * _ROWS).from_buffer(mmap.mmap(-1, ctypes.sizeof(element) * _ROWS))
