"""Memory in which the processes that are forked from one program report to their ancestors.

Each forked process takes a number, which gives it a row in every `Table`. Only it writes there, so no row
needs a lock. It holds the number by locking one byte of an empty file. When it ends, the number goes to the
next child of the same parent, which adds to what is in the row.
"""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import tempfile
import weakref
from collections import Counter, defaultdict
from typing import Any

from warmfs.runtime import forks

_ROWS = 1024  # Processes beyond these count only for themselves.
_SLOTS, _LABEL_BYTES, _SLOT_NUMBERS = 32, 96, 192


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

    def __init__(self, row: "type[ctypes.Structure | ctypes.Array[Any]]") -> None:
        _family.prepare()
        self._rows = _shared_array(row)

    def own_row(self) -> Any:
        """In a child. None if it has found no number."""
        return self._rows[_family.number] if _family.number else None

    def rows_of_descendants(self) -> list[Any]:
        return [self._rows[number] for number in _family.descendants()]


class _Slot(ctypes.Structure):
    _fields_ = (("label", ctypes.c_char * _LABEL_BYTES), ("numbers", ctypes.c_int64 * _SLOT_NUMBERS))


class Board:
    """Labelled counters for what a child makes itself, for which its ancestors can have no `Table`."""

    def __init__(self) -> None:
        self._table: Table | None = None
        self.after_fork()
        forks.reset_in_children(self)

    def before_fork(self) -> None:
        with forks.postponed, contextlib.suppress(OSError):
            self._table = self._table or Table(_Slot * _SLOTS)

    def after_fork(self) -> None:
        self._owners = weakref.WeakValueDictionary[int, Any]()
        self._earlier: dict[str, Counter[int]] = {}
        self._earlier = self.sums()  # From the children of those who had this process's number before.

    def take(self, label: str, owner: object) -> Any:
        """Counters that are `owner`'s while it lives, and may have been another's. None if there are none."""
        text = label.encode()[:_LABEL_BYTES]
        with forks.postponed:
            for index, slot in enumerate((self._table and self._table.own_row()) or ()):
                if slot.label in (b"", text) and index not in self._owners:
                    slot.label, self._owners[index] = text, owner
                    return slot.numbers
        return None

    def sums(self) -> dict[str, Counter[int]]:
        """What this process's descendants have counted, by label and position."""
        sums = defaultdict[str, Counter[int]](Counter)
        for row in self._table.rows_of_descendants() if self._table else ():
            for slot in itertools.takewhile(lambda slot: slot.label, row):
                if counted := {place: count for place, count in enumerate(slot.numbers[:]) if count}:
                    sums[slot.label.decode(errors="replace")].update(counted)
        return {label: counts - self._earlier.get(label, Counter()) for label, counts in sums.items()}


board = Board()
os.register_at_fork(before=board.before_fork)


def _shared_array(element: Any) -> Any:
    """Only the pages that are touched take memory."""
    return (element * _ROWS).from_buffer(mmap.mmap(-1, ctypes.sizeof(element) * _ROWS))
