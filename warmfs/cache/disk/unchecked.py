"""An object on disk, for a client with `verify_downloads` off.

It reads what other clients have stored. Its own files have another identity, so they never read those.
"""

from collections.abc import Hashable

from warmfs.cache.disk.objects import DiskObject
from warmfs.cache.disk.pins import Hold
from warmfs.cache.disk.tier import DiskTier

UNCHECKED = " unchecked"  # It is added to the version.


class UncheckedObject(DiskObject):
    def __init__(
        self, tier: DiskTier, block_size: int, key: Hashable, version: str, size: int, base_name: str
    ) -> None:
        super().__init__(tier, block_size, key, version + UNCHECKED, size, base_name)
        self._checked = DiskObject(tier, block_size, key, version, size, base_name)

    def has(self, start: int, end: int) -> bool:
        return super().has(start, end) or self._checked.has(start, end)

    def has_block(self, start: int) -> bool:
        return super().has_block(start) or self._checked.has_block(start)

    def has_local_copy(self) -> bool:
        return super().has_local_copy() or self._checked.has_local_copy()

    def renew_local_copy(self) -> list[int]:
        return super().renew_local_copy() + self._checked.renew_local_copy()

    def pin_local_copy(self, hold: Hold) -> str | None:
        return super().pin_local_copy(hold) or self._checked.pin_local_copy(hold)

    def _read_some(self, start: int, view: memoryview, *, renew: bool) -> int | None:
        count = super()._read_some(start, view, renew=renew)
        return self._checked._read_some(start, view, renew=renew) if count is None else count
