"""The last bytes of the objects that this process wrote last, so that an append need not download them.

Reads never see them. They take their room from the pool, whose lock guards them.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

_MAX_BYTES = 40 * 2**20  # More than the largest part that a store takes by default.
_RECORD_BYTES = 2048


class Written(NamedTuple):
    version: str
    end: memoryview  # All the bytes, or those of the last part.
    held: int  # The size of the memory that they lie in.
    written_at: float


class RecentWrites:
    """Most objects are written once, so those go first, and give way to reads."""

    def __init__(self, pool_bytes: float) -> None:
        self.limit = min(pool_bytes / 2, _MAX_BYTES) - _RECORD_BYTES  # For one object.
        self.cost = 0
        self._once: OrderedDict[Hashable, Written] = OrderedDict()  # By name, oldest first.
        self._appended: OrderedDict[Hashable, Written] = OrderedDict()

    def get(self, name: Hashable) -> Written | None:
        """Takes no lock."""
        return self._once.get(name) or self._appended.get(name)

    def add(self, name: Hashable, written: Written, *, is_appended: bool) -> None:
        self.drop(name)
        while self.cost and self.cost + written.held > self.limit:
            self.drop(next(iter(self._once or self._appended)))
        (self._appended if is_appended else self._once)[name] = written
        self.cost += written.held + _RECORD_BYTES

    def drop(self, name: Hashable) -> None:
        if written := self._once.pop(name, None) or self._appended.pop(name, None):
            self.cost -= written.held + _RECORD_BYTES

    def give_way(self, most: float) -> None:
        while self.cost > most and self._once:
            self.drop(next(iter(self._once)))

    def drop_older(self, than: float) -> None:
        for each in (self._once, self._appended):
            while each and each[name := next(iter(each))].written_at < than:
                self.drop(name)
