"""Byte ranges of one version of one object: from the cache where it has them, and in parallel where not."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from warmfs.buffers import allocate, filled_bytes, ready_for_filling
from warmfs.cache.blocks import NEVER, Block, FileKey
from warmfs.cache.disk.objects import LARGE_BLOCK_BYTES
from warmfs.errors import ObjectChangedError
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.bookmarks import Bookmarks
from warmfs.filesystems.pieces import Piece, give_memory, join_adjacent
from warmfs.filesystems.through_disk import Busy, DiskRun
from warmfs.options import KIB, MIB
from warmfs.stores.base import Download, Entry

# S3's advice is 8 to 16 MB a request: the wait for the first byte is then a quarter of the time.
REQUEST_BYTES = 8 * MIB
# A read this large takes what is on disk without a copy in RAM, where the system keeps one already.
_DIRECT_BYTES = 128 * KIB
# A reader that has lost its block, and is within so many reads of the end of it, does not fetch it all again.
_READS_WORTH_A_BLOCK = 8
_MOST_GATHERED_BYTES = 4 * MIB

# Is given bytes that a request has just brought, and their offset.
Arrival = Callable[[int, memoryview], None]


class _Target(NamedTuple):
    start: int
    end: int
    view: memoryview
    on_arrival: Arrival | None


class ObjectVersion:
    def __init__(self, backend: Backend, entry: Entry) -> None:
        self.backend = backend
        self.entry = entry
        self.key = FileKey(backend.cache_name(entry.name), entry.version, entry.size)
        self.disk = backend.on_disk(entry)
        self._name = backend.pinned_name(entry)
        self._pool = backend.pool
        self._stats = backend.stats
        self._block_size = backend.pool.block_size
        self._mark = Bookmarks(self._block_size // 16, self._pool.traffic)
        # A pass this long through a file that cannot fit will have evicted its start before it comes again.
        self._scan_bytes = self._pool.max_bytes / 8 if entry.size > self._pool.max_bytes else float("inf")

    def read(self, start: int, end: int, streak: int = 0) -> bytes:
        """`streak` is how many bytes the caller has just read in sequence."""
        self._mark.go_to(start)
        index, offset = divmod(start, self._block_size)
        block = self._pool.find(self.key, index) if offset + end - start <= self._block_size else None
        if block and (data := block.data) is not None:
            result = data[offset : offset + end - start].tobytes()
            if block.data is data:
                self._note_use(block, start, end, streak)
                self._note_served(start, end)
                return result
        elif offset + end - start > self._block_size and (found := self._gather(start, end)):
            for each in found[1]:
                self._note_use(each, start, end, streak + end - start)
            self._note_served(start, end)
            return found[0]
        if (
            not block
            and self.disk
            and self._is_direct(end - start)
            and (pages := self.disk.read_pages(start, end))
        ):
            self._note_disk_hit()
            self._note_served(start, end)
            return pages
        return filled_bytes(end - start, lambda view: self.read_into(start, view, streak))

    def read_into(
        self,
        start: int,
        view: memoryview,
        streak: int = 0,
        opened: Download | None = None,
        on_claimed: Callable[[], None] | None = None,
        on_arrival: Arrival | None = None,
    ) -> None:
        """Fill `view`. `opened` is a download that may hold some of the bytes; its owner closes it."""
        self._mark.go_to(start)
        ready_for_filling(view)
        target = _Target(start, start + len(view), view, on_arrival)
        streak += len(view)
        wanted: Iterable[int] = range(start // self._block_size, -(-target.end // self._block_size))
        is_direct = not opened and self._is_direct(len(view))
        while wanted := [i for i in wanted if not self._copy(self._pool.find(self.key, i), target, streak)]:
            if is_direct and self.disk and not (wanted := self._read_from_disk(wanted, target)):
                break
            claims: list[Block] = []
            try:
                pieces, awaited = self._claim(wanted, target, claims)
                if on_claimed:
                    on_claimed()
                self._fetch_all(pieces, target, streak, opened)
            finally:
                self._pool.abandon(claims)
            opened = None
            wanted = []
            for block in awaited:
                block.wait()
                if not self._copy(block, target, streak):
                    wanted.append(block.index)
        self._note_served(start, target.end)

    def claim(
        self, index: int, claims: list[Block], *, ahead: bool = False, resumed: bool = False
    ) -> Piece | Block | None:
        """A piece to fetch; or the block, if it is cached or on its way; or None if there is no room."""
        start = index * self._block_size
        end = min(start + self._block_size, self.entry.size)
        count = len(claims)
        block = self._pool.claim(
            self.key, index, end - start, claims, ahead=ahead, spare_since=self._mark.turn, resumed=resumed
        )
        return Piece(start, end, block) if len(claims) > count else block

    def fetch(
        self,
        run: list[Piece],
        opened: Download | None = None,
        target: _Target | None = None,
        streak: int = 0,
        *,
        may_wait: bool = False,
    ) -> list[Piece]:
        """Fetch adjacent pieces in one request. Returns those that another process is bringing to disk."""
        busy = []
        give_memory(run)
        try:
            with contextlib.closing(opened or self._open(run[0].start, run[-1].end, may_wait)) as download:
                for piece in run:
                    try:
                        self._receive(download, piece, target, streak)
                    except Busy:
                        busy.append(piece)
                    if not self.disk:
                        self._stats.bytes_fetched += piece.end - piece.start
        except ObjectChangedError:
            self.backend.tree.forget(self.entry.name)
            raise
        return busy

    def read_small(self, opened: Download, on_claimed: Callable[[], None] | None) -> bytes:
        """All of an object of less than a block, which `opened` holds. The cache shares the caller's copy."""
        size, claims = self.entry.size, list[Block]()
        try:
            self.claim(0, claims)
            if on_claimed:
                on_claimed()
            data = filled_bytes(size, lambda view: opened.read_into(0, view))
            for block in claims:
                self._pool.publish(block, memoryview(data))
                block.used = block.served = True
        except ObjectChangedError:
            self.backend.tree.forget(self.entry.name)
            raise
        finally:
            self._pool.abandon(claims)
        self._stats.ram_misses += 1
        self._stats.bytes_fetched += size
        self._stats.bytes_served += size
        return data

    def peek(self, start: int, end: int) -> bytes | None:
        """These bytes, if RAM has them all. It counts as no use."""
        found = self._gather(start, end) if 0 <= start < end else None
        return found[0] if found else None

    def reads_on_at(self, start: int) -> bool:
        """Whether an earlier read has stopped there."""
        return start in self._mark.others

    def disk_has(self, index: int, *, follows_one: bool) -> bool:
        """If so, it starts to load. A block that `follows_one` of this version is taken to be of it too."""
        start = index * self._block_size
        if self.disk is None or not self.disk.preload(start):
            return False
        return follows_one or self.disk.has(start, min(start + self._block_size, self.entry.size))

    def _open(self, start: int, end: int, may_wait: bool) -> Download:
        if self.disk:
            return DiskRun(self.backend, self.entry, self.disk, start, end, may_wait=may_wait)
        return self.backend.store.read(self._name, start, end, self.entry.version)

    def _gather(self, start: int, end: int) -> tuple[bytes, list[Block]] | None:
        """With one copy, if the blocks are all ready. Much is better copied into huge pages."""
        if end - start >= _MOST_GATHERED_BYTES:
            return None
        ready, size = self._pool.ready_blocks(self.key), self._block_size
        held: dict[Block, memoryview] = {}
        for index in range(start // size, -(-end // size)):
            if (block := ready.get(index)) is None or (data := block.data) is None:
                return None
            held[block] = data
        found = b"".join(
            [data[max(start - b.index * size, 0) : end - b.index * size] for b, data in held.items()]
        )
        return (found, [*held]) if all(block.data is data for block, data in held.items()) else None

    def _is_direct(self, size: int) -> bool:
        return size >= _DIRECT_BYTES and self.entry.size > self._block_size

    def _read_from_disk(self, indexes: list[int], target: _Target) -> list[int]:
        """Returns the blocks that are left. Those that follow a miss are not tried."""
        disk, size = self.disk, self._block_size
        assert disk is not None

        def read(group: list[int]) -> list[int]:
            for done, index in enumerate(group):
                start, end = max(index * size, target.start), min(index * size + size, target.end)
                if disk.read(start, target.view[start - target.start : end - target.start]) != end - start:
                    return group[done:]
                self._note_disk_hit()
            return []

        step = max(LARGE_BLOCK_BYTES // size, 1)
        if len(indexes) > step and not disk.may_have(indexes[0] * size):
            return indexes  # Looking for them all would only hold up the requests.
        groups = [indexes[first : first + step] for first in range(0, len(indexes), step)]
        return [index for missed in self.backend.workers.map(read, groups) for index in missed]

    def _claim(
        self, indexes: list[int], target: _Target, claims: list[Block]
    ) -> tuple[list[Piece], list[Block]]:
        # A read as large as the cache could only evict everything, itself included.
        keep = len(target.view) < self._pool.max_bytes
        read_up_to = self._mark.end
        if self._mark.turn == math.inf or read_up_to > target.start:  # A jump, or another thread's mark.
            read_up_to = 0
        pieces, awaited = [], []
        for index in indexes:
            start, end = index * self._block_size, (index + 1) * self._block_size
            is_lost = start < read_up_to
            if keep and not (is_lost and end - target.start <= _READS_WORTH_A_BLOCK * len(target.view)):
                found = self.claim(index, claims, resumed=is_lost)
            else:
                found = self._pool.find(self.key, index)
            if isinstance(found, Block):
                awaited.append(found)
            else:
                pieces.append(found or Piece(max(start, target.start), min(end, target.end), None))
        return pieces, awaited

    def _fetch_all(self, pieces: list[Piece], target: _Target, streak: int, opened: Download | None) -> None:
        first: list[Piece] = []
        if opened:
            inside = [piece for piece in pieces if opened.position <= piece.start and piece.end <= opened.end]
            first = next(iter(join_adjacent(inside, opened.end)), [])
            if not first:
                opened.close()  # It holds a request slot.
        others = [piece for piece in pieces if not first or not first[0].start <= piece.start < first[-1].end]
        runs = ([first] if first else []) + join_adjacent(others, REQUEST_BYTES, aligned=bool(self.disk))
        each = self.backend.workers.map
        busy = each(lambda run: self.fetch(run, opened if run is first else None, target, streak), runs)
        # Waiting only now lets processes that want the same ranges share them out.
        runs = join_adjacent([piece for pieces in busy for piece in pieces], REQUEST_BYTES, aligned=True)
        each(lambda run: self.fetch(run, None, target, streak, may_wait=True), runs)

    def _receive(self, download: Download, piece: Piece, target: _Target | None, streak: int) -> None:
        start, end, block = piece
        if block is None:
            assert target is not None, "a piece that is not kept was asked for by someone"
            data = target.view[start - target.start : end - target.start]
        else:
            data = block.memory or allocate(end - start)
        download.read_into(start, data)
        if target and target.on_arrival:
            target.on_arrival(start, data)
        if block is None:
            self._stats.ram_misses += 1
            return
        if target:  # Once published, the block may be evicted.
            _copy_overlap(data, start, target)
        self._pool.publish(block, data)
        if target:
            self._note_use(block, target.start, target.end, streak)

    def _copy(self, block: Block | None, target: _Target, streak: int) -> bool:
        if block is None or (data := block.data) is None:
            return False
        _copy_overlap(data, block.index * self._block_size, target)
        if block.data is not data:
            return False
        self._note_use(block, target.start, target.end, streak)
        return True

    def _note_use(self, block: Block, start: int, end: int, streak: int) -> None:
        block_start = block.index * self._block_size
        finished = end >= block_start + self._block_size or end == self.key.size
        if self._mark.turn < math.inf:
            block.left_at = NEVER if finished else self._pool.traffic
        if streak > self._scan_bytes:
            self._pool.use_in_scan(block, finished=finished)
        elif not block_start < self._mark.end <= start:  # Reading on through a block is one use of it.
            self._pool.use(block)
        if block.served:
            self._stats.ram_hits += 1
        else:
            block.served = True
            self._stats.ram_misses += 1

    def _note_disk_hit(self) -> None:
        self._stats.ram_misses += 1
        self._stats.disk_hits += 1

    def _note_served(self, start: int, end: int) -> None:
        self._mark.end, self._mark.turn = end, self._pool.traffic
        self._stats.bytes_served += end - start


def _copy_overlap(data: memoryview, data_start: int, target: _Target) -> None:
    start, end = max(data_start, target.start), min(data_start + len(data), target.end)
    target.view[start - target.start : end - target.start] = data[start - data_start : end - data_start]
