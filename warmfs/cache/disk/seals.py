"""What follows cached bytes and vouches for them: a checksum for each page, then whose bytes they are."""

import os
import struct
from typing import NamedTuple

from xxhash import xxh3_64_digest

from warmfs.cache.disk.folder import Damaged

PAGE_BYTES = 64 * 1024
BLOCK_BYTES = 16 * PAGE_BYTES

_STEP_BYTES = 8 * PAGE_BYTES  # Checked while the processor still has them.
_SUM_BYTES = 8
_FOOTER = struct.Struct("<16sQQ")
_FOOTER_BYTES = _FOOTER.size + _SUM_BYTES


def seal_bytes(length: int) -> int:
    return -(-length // PAGE_BYTES) * _SUM_BYTES + _FOOTER_BYTES


def page_sums(identity: bytes, start: int, data: memoryview) -> bytes:
    """Each is seeded with the page's place, so it vouches for no other page of any version of any object."""
    seed = int.from_bytes(identity[:8], "little")
    return b"".join(
        [
            xxh3_64_digest(data[offset : offset + PAGE_BYTES], seed ^ (start + offset))
            for offset in range(0, len(data), PAGE_BYTES)
        ]
    )


def footer(name: str, identity: bytes, start: int, length: int) -> bytes:
    fields = _FOOTER.pack(identity, start, length)
    return fields + xxh3_64_digest(fields + name.encode())


class Seal(NamedTuple):
    identity: bytes
    start: int  # Where in the object the bytes belong.
    length: int
    descriptor: int
    sums_at: int
    path: str

    @classmethod
    def read(cls, descriptor: int, size: int, path: str) -> "Seal":
        found = os.pread(descriptor, _FOOTER_BYTES, max(size - _FOOTER_BYTES, 0))
        if len(found) == _FOOTER_BYTES:
            identity, start, length = _FOOTER.unpack_from(found)
            if found == footer(path.rpartition("/")[2], identity, start, length) and size >= seal_bytes(
                length
            ):
                return cls(identity, start, length, descriptor, size - seal_bytes(length), path)
        raise Damaged(path)

    def read_into(self, data: int, start: int, view: memoryview) -> int:
        """Fill as much of `view` as the seal covers, from the file `data`. `start` counts in the object."""
        first = start - self.start
        position, end = first, min(first + len(view), self.length)
        while position < end:
            page = position - position % PAGE_BYTES
            stop = min(end if end == self.length else end - end % PAGE_BYTES, page + _STEP_BYTES)
            if page == position < stop:
                self._read_pages(data, position, view[position - first : stop - first])
            else:  # Part of a page can only be checked with the rest of it.
                scratch = memoryview(bytearray(min(PAGE_BYTES, self.length - page)))
                self._read_pages(data, page, scratch)
                stop = min(end, page + PAGE_BYTES)
                view[position - first : stop - first] = scratch[position - page : stop - page]
            position = stop
        return position - first

    def pages(self, start: int, end: int) -> bytes:
        data = os.pread(self.descriptor, end - start, start - self.start)
        self._check(start - self.start, memoryview(data), is_complete=len(data) == end - start)
        return data

    def _read_pages(self, data: int, offset: int, view: memoryview) -> None:
        self._check(offset, view, is_complete=os.preadv(data, [view], offset) == len(view))

    def _check(self, offset: int, view: memoryview, *, is_complete: bool) -> None:
        sums = page_sums(self.identity, self.start + offset, view)
        stored = os.pread(self.descriptor, len(sums), self.sums_at + offset // PAGE_BYTES * _SUM_BYTES)
        if not is_complete or sums != stored:
            raise Damaged(self.path)
