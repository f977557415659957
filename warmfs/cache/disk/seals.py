"""A version's *seal*: the checksums of its pages, as they were when all of it matched the store's checksum.

Every disk hit works out its pages' checksums anyway. Comparing them with the seal shows at no further cost
that these are the bytes that were verified, even if their block has been evicted and fetched again since.
"""

from xxhash import xxh3_64

from warmfs.cache.disk.folder import PAGE_BYTES, SUM_BYTES, page_seed, page_sums
from warmfs.runtime import forks

MAX_SEALED_BYTES = 64 * 2**30  # Its seal takes 8 MiB.


class SealMaker:
    """Is shown the bytes that are being verified: whole pages in any order, and parts of one in turn."""

    def __init__(self, identity: bytes, size: int) -> None:
        self._identity = identity
        self._size = size
        self._lock = forks.Lock()  # Guards what follows.
        self._sums = self._known = bytearray()  # The second has a flag for each page.
        self._part: tuple[int, xxh3_64] | None = None  # How far a page has come, and its hash.
        self._has_conflict = False

    def __call__(self, start: int, data: memoryview) -> None:
        end = start + len(data)
        first = min(start + -start % PAGE_BYTES, end)
        last = end if end == self._size else max(end - end % PAGE_BYTES, first)
        sums = page_sums(self._identity, first, data[first - start : last - start]) if first < last else b""
        with self._lock:
            part = self._part
            if part and part[0] == start < first:
                part[1].update(data[: first - start])
                self._part = first, part[1]
                if first == self._size or not first % PAGE_BYTES:
                    self._note(start // PAGE_BYTES, part[1].digest())
            if sums:
                self._note(first // PAGE_BYTES, sums)
            if last < end:
                self._part = end, xxh3_64(data[last - start :], page_seed(self._identity, last))

    def finish(self) -> bytes | None:
        """None unless it has seen every page, and none in two forms."""
        with self._lock:
            return (
                bytes(self._sums) if self._known and 0 not in self._known and not self._has_conflict else None
            )

    def _note(self, page: int, sums: bytes) -> None:
        if not self._known:
            self._known = bytearray(-(-self._size // PAGE_BYTES))
            self._sums = bytearray(len(self._known) * SUM_BYTES)
        count, place = len(sums) // SUM_BYTES, slice(page * SUM_BYTES, page * SUM_BYTES + len(sums))
        if 1 in (known := self._known[page : page + count]):
            before = self._sums[place]
            places = (slice(at * SUM_BYTES, (at + 1) * SUM_BYTES) for at in range(count) if known[at])
            self._has_conflict |= any(before[each] != sums[each] for each in places)
        self._sums[place], self._known[page : page + count] = sums, b"\1" * count
