"""Objects as runs of one block of memory, so that completing an upload or copying moves no bytes."""

import mmap
import os
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

Extent = tuple[int, int]  # An offset in the arena, and a length.


class Arena:
    """Touched once and then reused: the first touch of a page costs more than receiving into it."""

    def __init__(self, size: int) -> None:
        self.file = os.memfd_create("arena")  # A file, for sendfile.
        os.ftruncate(self.file, size)
        memory = mmap.mmap(self.file, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))
        self.memory = memoryview(memory)
        self._used = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> int:
        with self._lock:
            offset = self._used
            if offset + size > len(self.memory):
                raise MemoryError("The arena is full")
            self._used += size
        return offset

    def clear(self) -> None:
        self._used = 0


@dataclass(frozen=True)
class Blob:
    extents: list[Extent]
    headers: dict[str, str] = field(default_factory=dict)
    # With a count of parts, or clients would take it for an MD5.
    etag: str = field(default_factory=lambda: f'"{uuid.uuid4().hex}-1"')

    @property
    def size(self) -> int:
        return sum(length for _, length in self.extents)

    def between(self, start: int, end: int) -> Iterator[Extent]:
        position = 0
        for offset, length in self.extents:
            first, last = max(start - position, 0), min(end - position, length)
            if first < last:
                yield offset + first, last - first
            position += length
