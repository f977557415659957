"""When evicted files were last used. It only steers eviction, so races and damage do no harm."""

import os
import struct
import time
from typing import NamedTuple

from warmfs.cache.disk.folder import open_file

_ENTRY = struct.Struct("<4sqq")
_BUCKET_BYTES = 256
_ENTRIES = _BUCKET_BYTES // _ENTRY.size
_SHARE_OF_LIMIT = 0.01
_MOST_BYTES = 64 * 2**20


class Uses(NamedTuple):
    """In nanoseconds, at a file's last two evictions; 0 if there was only one."""

    last: int
    before: int


class History:
    def __init__(self, path: str, limit: float) -> None:
        self._path = path
        self._buckets = max(int(min(limit * _SHARE_OF_LIMIT, _MOST_BYTES)) // _BUCKET_BYTES, 1)
        self.size = self._buckets * _BUCKET_BYTES

    def recall(self, name: str) -> Uses | None:
        try:
            descriptor = open_file(self._path)
        except FileNotFoundError:
            return None
        try:
            return self._find(descriptor, name)[1]
        finally:
            os.close(descriptor)

    def remember(self, name: str, used_at: int) -> None:
        descriptor = open_file(self._path, os.O_RDWR | os.O_CREAT)
        try:
            if os.fstat(descriptor).st_size > self.size:  # The limit was higher once.
                os.ftruncate(descriptor, 0)
            offset, uses = self._find(descriptor, name)
            os.pwrite(descriptor, _ENTRY.pack(_tag(name), used_at, uses.last if uses else 0), offset)
        finally:
            os.close(descriptor)

    def _find(self, descriptor: int, name: str) -> tuple[int, Uses | None]:
        """The place of the name's entry, or else of the oldest in its bucket."""
        start = int(name[8:24], 16) % self._buckets * _BUCKET_BYTES
        size = _ENTRIES * _ENTRY.size
        tag, now, ages = _tag(name), time.time_ns(), []
        bucket = _ENTRY.iter_unpack(os.pread(descriptor, size, start).ljust(size, b"\0"))
        for index, (other, last, before) in enumerate(bucket):
            if other == tag:
                return start + index * _ENTRY.size, Uses(last, before)
            ages.append(abs(now - last))
        return start + ages.index(max(ages)) * _ENTRY.size, None


def _tag(name: str) -> bytes:
    return bytes.fromhex(name[24:32])
