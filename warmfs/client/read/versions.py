"""One version of one object, as one call or open file sees it in the caches.

`ObjectVersion` serves cache hits, claims missing blocks, and tells the pool how each block was used. What is
missing is described as extents, which `merge` groups into requests.

A piece is a range that is cached by itself, for a reader who is known not to want the rest of its blocks.
"""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from warmfs.cache.pool import NEVER, Block, BlockPool, FileKey
from warmfs.client.session import Session
from warmfs.errors import ObjectChangedError, object_changed
from warmfs.options import KIB, MIB
from warmfs.stores.base import Download, Entry

# S3's advice is 8 to 16 MB a request: the wait for the first byte is then a quarter of the time.
REQUEST_BYTES = 8 * MIB
# A read this large takes what is on disk without a copy in RAM, where the system keeps one already.
_DIRECT_BYTES = 128 * KIB
_MAX_GATHERED_BYTES = 4 * MIB
_MAX_STOPS = 128
_PIECE_SHIFT = 40  # A piece's index is its start, followed by so many bits of its length.


class Extent(NamedTuple):
    """Bytes to fetch: a whole claimed block or, with no block, just what the caller wants of one."""

    start: int
    end: int
    block: Block | None = None


@dataclass(slots=True, eq=False, repr=False)
class RangeRequest:
    start: int
    end: int
    extents: list[Extent]


class ObjectVersion:
    has_downloaded = False  # To disk.
    has_bypassed_ram = False  # Since its reads were last checked.
    has_bypassed_disk = False
    is_pinned = False  # A snapshot has named it, and the store has not been asked.
    is_doubted = False  # As `doubt` describes.

    def __init__(self, session: Session, entry: Entry) -> None:
        self.session = session
        self.entry = entry
        self.size = entry.size
        self.key = FileKey(session.cache_name(entry.name), entry.version, entry.size)
        self.disk = session.on_disk(entry) if session.disk else None
        self.pool = pool = session.pool
        self.block_size = pool.block_size
        self._stats = session.stats
        # A pass this long through a file that cannot fit will have evicted its start before it comes again.
        self._scan_bytes = pool.max_bytes / 8 if entry.size > pool.max_bytes else math.inf
        # Where reads have stopped, which tells a sequential read from a jump. A file may be read in sequence
        # at several places in turn, as an archive's members are. These are hints, and no lock guards them.
        self.stopped_at = 0
        self.stopped_when: float = pool.traffic  # Time is the pool's traffic. It is infinite after a jump.
        self.earlier_stops: dict[int, float] = {}

    @property
    def url(self) -> str:
        return self.session.store.url(self.entry.name)

    async def download(self, start: int, end: int) -> Download:
        session, entry = self.session, self.entry
        try:
            download = await session.store.read(session.pinned_name(entry), start, end, entry.version)
            if download.entry.size != self.size:
                download.close()
                raise object_changed(self.url)
        except ObjectChangedError:
            session.tree.forget(entry.name)
            raise
        return download

    def close(self) -> None:
        """Unlike a stream, it holds no request open."""

    def read_cached(self, start: int, end: int, streak: int = 0) -> bytes | None:
        """A hit, which needs no coroutine. `streak` is how many bytes have just been read in sequence."""
        self.note_start(start)
        index, offset = divmod(start, self.block_size)
        block = self.pool.find(self.key, index) if offset + end - start <= self.block_size else None
        if block and (data := block.data) is not None:
            result = data[offset : offset + end - start].tobytes()
            if block.data is data:
                self.note_use(block, start, end, streak)
                self.note_served(end, end - start)
                return result
        elif offset + end - start > self.block_size and (found := self._gather(start, end)):
            for each in found[1]:
                self.note_use(each, start, end, streak + end - start)
            self.note_served(end, end - start)
            return found[0]
        if block or not self.disk:
            return None
        if not self.is_direct(end - start):
            return self.read_small() if end - start == self.size else None
        if pages := self.disk.read_pages(start, end):
            self.has_bypassed_ram = True
            self._stats.counts.ram_misses += 1
            self._stats.counts.disk_hits += 1
            self.note_served(end, end - start)
        return pages or None

    def read_small(self) -> bytes | None:
        """All of an object of one block, if it is on disk and not in RAM."""
        return None if self.pool.file(self.key) else self.session.read_small_from_disk(self.entry)

    def claim(
        self, index: int, claims: list[Block], *, ahead: bool = False, resumed: bool = False
    ) -> Extent | Block | None:
        """An extent to fetch; or the block, if it is cached or on its way; or None if there is no room."""
        start = index * self.block_size
        end, count = min(start + self.block_size, self.size), len(claims)
        block = self.pool.claim(
            self.key, index, end - start, claims, ahead=ahead, spare_since=self.stopped_when, resumed=resumed
        )
        return Extent(start, end, block) if len(claims) > count else block

    def claim_piece(
        self, start: int, end: int, claims: list[Block], *, ahead: bool = False
    ) -> Extent | Block | None:
        """As `claim`. The answer is also None if its blocks are all cached or on their way."""
        if self.has_blocks(start, end):
            return None
        index, count = start << _PIECE_SHIFT | end - start, len(claims)
        block = self.pool.claim(self.key.pieces, index, end - start, claims, ahead=ahead)
        return Extent(start, end, block) if len(claims) > count else block

    def has_blocks(self, start: int, end: int) -> bool:
        indexes = range(start // self.block_size, -(-end // self.block_size))
        return all(self.pool.find(self.key, index) for index in indexes)

    def peek(self, start: int, end: int) -> bytes | None:
        """These bytes, if RAM has them all. It does not count as a use of their blocks."""
        return peek(self.pool, self.key, start, end)

    def is_direct(self, size: int) -> bool:
        """Whether a read of that size takes bytes from disk without keeping them in RAM."""
        return size >= _DIRECT_BYTES and self.size > self.block_size

    def note_start(self, start: int) -> None:
        """Call before each read. One that skips only a little is still in sequence."""
        if 0 <= start - self.stopped_at <= self.block_size // 16:
            return
        if len(self.earlier_stops) >= _MAX_STOPS:  # Only jumps leave so many behind.
            self.earlier_stops.clear()
        if self.stopped_when < math.inf:
            self.earlier_stops[self.stopped_at] = self.stopped_when
        self.stopped_when = self.earlier_stops.pop(start, math.inf)
        if self.stopped_when < math.inf:
            self.stopped_at = start

    def note_use(self, block: Block, start: int, end: int, streak: int) -> None:
        block_start = block.index * self.block_size
        finished = end >= block_start + self.block_size or end == self.size
        if self.stopped_when < math.inf:
            block.left_at = NEVER if finished else self.pool.traffic
        if streak > self._scan_bytes:
            self.pool.use_in_scan(block, finished=finished)
        elif not block_start < self.stopped_at <= start:  # Reading on through a block is one use of it.
            self.pool.use(block)
        if block.served:
            self._stats.counts.ram_hits += 1
        else:
            block.served = True
            self._stats.counts.ram_misses += 1

    def note_served(self, end: int, count: int) -> None:
        self.stopped_at, self.stopped_when = end, self.pool.traffic
        self._stats.counts.bytes_served += count

    def _gather(self, start: int, end: int) -> tuple[bytes, list[Block]] | None:
        """Join ready blocks with one copy. A large read is left to `read_bytes`, which uses huge pages."""
        if end - start >= _MAX_GATHERED_BYTES:
            return None
        ready, size = self.pool.ready_blocks(self.key), self.block_size
        held: dict[Block, memoryview] = {}
        for index in range(start // size, -(-end // size)):
            if (block := ready.get(index)) is None or (data := block.data) is None:
                return None
            held[block] = data
        found = b"".join(
            [data[max(start - b.index * size, 0) : end - b.index * size] for b, data in held.items()]
        )
        return (found, [*held]) if all(block.data is data for block, data in held.items()) else None


def peek(pool: BlockPool, key: FileKey, start: int, end: int) -> bytes | None:
    """These bytes, if blocks and pieces in RAM have them all."""
    blocks, pieces = pool.ready_blocks(key), pool.file(key.pieces)
    indexes = sorted(pieces.ready.copy()) if pieces else []
    held, views = [], []
    while 0 <= start < end:
        block, offset = blocks.get(start // pool.block_size), start % pool.block_size
        if pieces and not block and (at := bisect.bisect_left(indexes, start + 1 << _PIECE_SHIFT)):
            block, offset = pieces.ready.get(indexes[at - 1]), start - (indexes[at - 1] >> _PIECE_SHIFT)
        if not block or (data := block.data) is None or offset >= len(data):
            return None
        held.append((block, data))
        views.append(data[offset : offset + end - start])
        start += len(views[-1])
    found = b"".join(views)
    return found if found and all(block.data is data for block, data in held) else None


def merge(
    extents: Iterable[Extent], most_bytes: float = math.inf, max_gap: float = 0, *, aligned: bool = False
) -> list[RangeRequest]:
    """`aligned` requests start at multiples of `most_bytes`, so that all processes cut an object alike."""
    requests: list[RangeRequest] = []
    for extent in sorted(extents, key=lambda each: each.start):
        start, end, _ = extent
        if (
            requests
            and start <= (last := requests[-1]).end + max_gap
            and end - last.start <= most_bytes
            and not (aligned and start % most_bytes == 0 and start >= last.end)
        ):
            last.extents.append(extent)
            last.end = max(last.end, end)
        else:
            requests.append(RangeRequest(start, end, [extent]))
    return requests
