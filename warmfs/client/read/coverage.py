"""What verification remembers of the bytes that readers have been given.

A `Coverage` records reads until they add up to the object. Hits on a whole, checked copy in RAM are not
recorded. That copy leaves `BlockSums` behind instead, with which any later read can be checked by itself.
"""

import bisect
import contextlib
import os
from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence

from warmfs.cache.pool import Block, CachedFile
from warmfs.client.read.versions import REQUEST_BYTES, ObjectVersion
from warmfs.errors import ObjectChangedError
from warmfs.options import KIB, MIB
from warmfs.runtime import forks
from warmfs.runtime.buffers import Target, allocate
from warmfs.runtime.hashing import crc, crc_of, join_crcs
from warmfs.runtime.parallel import SingleFlight, blocking
from warmfs.stores.checksums import Checksum, CrcTally, DamagedDownload, Tally, tally_for

_CRC = "crc32c"
_PAGE_BYTES = 64 * KIB  # A read of less is checked together with the rest of its page.
_SPAN_RECORD_BYTES, _BLOCK_RECORD_BYTES = 512, 192  # What they take in memory, besides the CRCs of pages.

_Sink = Callable[[int, memoryview], Awaitable[None]]  # It is given offsets and bytes, in order.


class Coverage:
    """The bytes of a version that have been handed over, to one reader or to any.

    Until the checksum is known, and with it the algorithm, there is no tally. A reader then keeps copies of
    its bytes. Unless it has been asked for, a version keeps only their CRCs, since thousands may be waiting.
    """

    def __init__(self) -> None:
        self.count = 0  # Bytes that came twice count twice.
        self.tally: Tally | None = None
        self.backlog: list[Target] = []  # The copies.
        self._early: CrcTally | None = None  # The CRCs.
        self.has_conflict = False  # Bytes that were read again for the tally did not have their CRC.
        self._lock = forks.Lock()  # Guards the edges, and the making of the tallies.
        self.edges: list[int] = []  # The starts and ends of the covered spans, in turn.
        self._ram: tuple[CachedFile, int] | None = None  # With its count of drops at the first read.

    @property
    def footprint(self) -> int:
        return len(self.edges) // 2 * _SPAN_RECORD_BYTES

    def note(self, version: ObjectVersion, targets: list[Target]) -> None:
        if version.has_bypassed_ram:
            self._ram = None
        elif not self.count and (file := version.pool.file(version.key)):
            self._ram = file, file.drops
        for start, end, _ in targets:
            with self._lock:
                low, high = bisect.bisect_left(self.edges, start), bisect.bisect_right(self.edges, end)
                self.edges[low:high] = [edge for edge, at in ((start, low), (end, high)) if not at % 2]
                self.count += end - start

    async def defer(self, version: ObjectVersion, targets: list[Target]) -> None:
        with self._lock:
            self._early = self._early or CrcTally(Checksum(_CRC, bytes(4)))
        await feed(self._early, targets, 0, version.size)

    def start_tally(self, checksum: Checksum) -> Tally:
        with self._lock:
            self.tally = self.tally or tally_for(checksum)
            return self.tally

    async def catch_up(self, version: ObjectVersion, *, is_last_chance: bool) -> None:
        """Give the tally the deferred bytes. It downloads only those that cannot wait."""
        tally = self.tally
        assert tally is not None
        for start, end, value in list(self._early.runs) if self._early else ():
            if isinstance(tally, CrcTally) and tally.algorithm == _CRC:
                tally.add_crc(start, end, value)
            if tally.lacking(start, end):
                is_urgent = is_last_chance or not (start or tally.checksum.is_crc)  # A hash starts at 0.
                found = await _add_again(tally, version, start, end, may_download=is_urgent)
                self.has_conflict |= found not in (None, value)

    def covers(self, size: int) -> bool:
        return self.edges == [0, size]

    def was_offered_all(self, version: ObjectVersion) -> bool:
        """Whether the tally is a hash that has met every byte, if not in turn."""
        offered = self.tally and self.tally.offered
        return bool(offered and not offered.lacking(0, version.size))

    def is_what_ram_holds(self, version: ObjectVersion) -> bool:
        """A block that was dropped and fetched again may differ from what was handed over."""
        file = version.pool.file(version.key)
        return file is not None and self._ram == (file, file.drops)


class DiskCoverage:
    """What a process knows of a version's way to being whole in one disk cache."""

    def __init__(self, size: int) -> None:
        self.gap_end = size  # Gaps are sought from the end, which most readers reach last.
        self.fetched = 0  # Bytes.
        self.writes, self.looked_after = 0, -1  # A look is due while these differ.
        self.looking = SingleFlight()
        self.process = 0  # The one that is looking in the background, which a forked child is not.
        self.damage: DamagedDownload | None = None  # The latest.


class BlockSums:
    """A CRC of each page of a checked copy. A block's are taken when it leaves RAM, or when first needed."""

    def __init__(self, version: ObjectVersion, checked: Mapping[int, Block]) -> None:
        self._size, self._block_size = version.size, version.block_size
        self._checked = checked  # Those that are still in RAM.
        self._count = -(-version.size // version.block_size)
        self.taken: dict[int, Sequence[int]] = {}  # By block.
        self.footprint = self._count * _BLOCK_RECORD_BYTES + version.size // _PAGE_BYTES * 4

    @property
    def is_complete(self) -> bool:
        return len(self.taken) == self._count

    def take(self, block: Block) -> None:
        if block.index not in self.taken and (data := block.data) is not None:
            pages = (data[at : at + _PAGE_BYTES] for at in range(0, len(data), _PAGE_BYTES))
            sums = array("I", [crc(_CRC, page) for page in pages])
            if block.data is data:
                self.taken[block.index] = sums

    async def match(self, version: ObjectVersion, targets: Sequence[Target]) -> bool | None:
        """Whether these are the bytes of the checked copy, or None if that cannot be told."""
        for target in targets:
            position = target.start
            while position < target.end:
                index, offset = divmod(position, self._block_size)
                if block := self._checked.get(index):
                    self.take(block)
                start = position - offset % _PAGE_BYTES
                position = min(start + _PAGE_BYTES, (index + 1) * self._block_size, self._size)
                sums = self.taken.get(index)
                if not sums or (found := await _crc_around(version, target, start, position)) is None:
                    return None
                if found != sums[offset // _PAGE_BYTES]:
                    return False
        return True


async def feed(
    tally: Tally, targets: Sequence[Target], low: int, high: int, *, may_wait: bool = False
) -> None:
    """Add what the tally lacks of the targets, between `low` and `high`."""
    for first, last, place in sorted(targets, key=lambda each: each.start):
        for start, end in tally.lacking(max(first, low), min(last, high)):
            if not isinstance(place, int):
                await tally.add(start, place[start - first : end - first], may_wait=may_wait)
                continue
            for offset in range(start, end, MIB):
                written = await blocking(os.pread, place, min(end - offset, MIB), offset)
                await tally.add(offset, memoryview(written))


async def feed_from_cache(tally: Tally, version: ObjectVersion, *, uses_ram: bool) -> bool:
    """Returns whether the tally is now complete. Some of what it lacks may have been evicted."""
    for start, end in tally.lacking(0, version.size):
        if await _read_cached(version, start, end, tally.add, uses_ram=uses_ram) < end:
            return False
    return True


async def feed_from_store(tally: Tally, version: ObjectVersion, *, end: int | None = None) -> None:
    for span in tally.lacking(0, min(end or version.size, version.size)):
        await _download(version, *span, tally.add)


async def _add_again(
    tally: Tally, version: ObjectVersion, start: int, end: int, *, may_download: bool
) -> int | None:
    """Returns the CRC of these bytes, unless some of them are not to be had."""
    value = 0

    async def add(offset: int, data: memoryview) -> None:
        nonlocal value
        value = join_crcs(_CRC, value, await crc_of(_CRC, data), len(data))
        await tally.add(offset, data)

    return value if await _read_again(version, start, end, add, may_download=may_download) else None


async def _crc_around(version: ObjectVersion, target: Target, start: int, end: int) -> int | None:
    """The CRC of a page, of which the target may hold only a part."""
    first, last, place = target
    if isinstance(place, int):
        return None
    low, high = max(start, first), min(end, last)
    given = place[low - first : high - first]
    if len(given) == end - start:
        return crc(_CRC, given)
    value = 0

    async def add(_: int, page: memoryview) -> None:
        nonlocal value
        value = crc(_CRC, page[: low - start], given, page[high - start :])

    return value if await _read_again(version, start, end, add, may_download=True) else None


async def _read_again(
    version: ObjectVersion, start: int, end: int, sink: _Sink, *, may_download: bool
) -> bool:
    reached = await _read_cached(version, start, end, sink, uses_ram=True)
    if reached < end and may_download:
        with contextlib.suppress(ObjectChangedError):
            await _download(version, reached, end, sink)
            return True
    return reached == end


async def _read_cached(version: ObjectVersion, start: int, end: int, sink: _Sink, *, uses_ram: bool) -> int:
    """Returns how far it got."""
    for offset in range(start, end, MIB):
        stop = min(offset + MIB, end)
        if uses_ram and (found := version.peek(offset, stop)) is not None:
            await sink(offset, memoryview(found))
            continue
        view = allocate(stop - offset)
        if not version.disk or await blocking(version.disk.read, offset, view) != len(view):
            return offset
        await sink(offset, view)
    return end


async def _download(version: ObjectVersion, start: int, end: int, sink: _Sink) -> None:
    buffer = allocate(min(end - start, REQUEST_BYTES))
    with contextlib.closing(await version.download(start, end)) as download:
        for offset in range(start, end, len(buffer)):
            await download.read_into(offset, piece := buffer[: end - offset])
            await sink(offset, piece)
