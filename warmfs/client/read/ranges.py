"""`read_ranges`, the one way to an object's bytes.

It copies what RAM has and then what the disk has. It claims the blocks that are still missing, fetches them
in parallel requests, and waits for those that other readers have claimed. Bytes land in the cache and in the
caller's buffers at once, and are checked before the call returns.
"""

import contextlib
import errno
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from warmfs.cache.disk import LARGE_BLOCK_BYTES, Claimant
from warmfs.cache.pool import Block
from warmfs.client.read.checker import Checker
from warmfs.client.read.disk import Busy, DiskDownload
from warmfs.client.read.sealing import Sealer
from warmfs.client.read.streams import Stream
from warmfs.client.read.verification import has_cache, is_small, verify_whole
from warmfs.client.read.versions import REQUEST_BYTES, Extent, ObjectVersion, RangeRequest, merge
from warmfs.errors import ObjectChangedError, os_error
from warmfs.options import MIB
from warmfs.runtime.buffers import BytesBuilder, Target, allocate_together, ready_for_filling, scatter
from warmfs.runtime.parallel import both
from warmfs.runtime.signals import handler_depth
from warmfs.stores.base import Download
from warmfs.stores.checksums import DamagedDownload, Span

if TYPE_CHECKING:
    from warmfs.client.read.lookup import Lookup

T = TypeVar("T")

# A reader that has lost its block, and is within so many reads of the end of it, does not fetch it all again.
_READS_WORTH_A_BLOCK = 8
_RETRIES = 2

Source = ObjectVersion | Stream


class Policy(NamedTuple):
    """All that `cat`, open files, `get`, `prefetch` and checkpoints differ in."""

    uses_ram: bool = True
    keeps_in_ram: bool | None = None  # By default, unless the read is as large as the cache.
    uses_disk: bool = True
    is_wanted: bool = False  # The user has asked for these bytes to be on disk.
    max_gap: int = 0  # Ranges this close share a request.
    request_bytes: int = REQUEST_BYTES
    streak: int = 0  # How many bytes the caller has just read in sequence.
    is_verified: bool = True
    checker: Checker | None = None  # For a read that is one of several.
    waits_its_turn: bool = False  # The reads before it run beside it, and a hash takes them in order.
    on_progress: Callable[[int], None] | None = None  # It is told of bytes as they arrive.


USUAL = Policy()


async def read_ranges(
    version: Source,
    ranges: Sequence[Span],
    buffers: Sequence[memoryview | int] | None,
    policy: Policy = USUAL,
    lookup: "Lookup | None" = None,
) -> bool:
    """Fill each buffer with its range, which lies inside the object. An open file gets it at its offset.

    Without buffers, the bytes only go into the caches. Returns whether the disk kept all it was to keep.
    The `lookup` that found the version may have a download open, with some of the bytes.
    """
    targets = [Target(*span, place) for span, place in zip(ranges, buffers or (), strict=False)]
    if isinstance(version, Stream):
        await version.fill(targets)
        return True
    checker = policy.checker
    if checker is None and policy.is_verified:
        checker = Checker(version, reads_all=_is_all(version, ranges), may_be_offline=not policy.is_wanted)
    read = _Read(version, ranges, targets, policy, checker)
    if checker and checker.is_due(read.size) and checker.is_worth_asking(read.size):
        await both(checker.ask, lambda: read.run(lookup))
    else:
        await read.run(lookup)
    if checker and read.size and read.is_kept and checker.is_due(read.size):
        await checker.check(targets, may_wait=policy.waits_its_turn)
    return read.is_kept


async def read_bytes(
    version: Source, spans: Sequence[slice], policy: Policy = USUAL, lookup: "Lookup | None" = None
) -> list[bytes]:
    """`read_ranges` into new `bytes`, with Python's rules for slices."""
    if isinstance(version, Stream):
        return await version.read_spans(spans)
    size, opened = version.size, lookup and lookup.download
    is_small_whole = (
        0 < size < version.block_size and len(spans) == 1 and spans[0].indices(size)[:2] == (0, size)
    )
    if opened and is_small_whole and opened.end - opened.position == size and not version.disk:
        return [await _read_small(version, opened, policy)]
    if is_small_whole and version.disk and policy.uses_disk and not opened and (data := version.read_small()):
        return [data]
    ranges = [(start, max(start, end)) for start, end, _ in (span.indices(size) for span in spans)]
    try:
        builders = [BytesBuilder(end - start) for start, end in ranges]
    except MemoryError:
        cause = f"{sum(end - start for start, end in ranges):,} bytes do not fit in memory; read it in parts"
        raise os_error(errno.ENOMEM, version.url, cause) from None
    await read_ranges(version, ranges, [builder.view for builder in builders], policy, lookup)
    return [builder.finish() for builder in builders]


async def fetch_small(version: ObjectVersion) -> bytes | None:
    """All of a known version of less than a block, by the shortest way. None if a cache may have it."""
    disk, counts = version.disk, version.session.stats.counts
    if not (0 < version.size < version.block_size and is_small(version)) or version.pool.file(version.key):
        return None
    with contextlib.ExitStack() as holding:
        if disk:
            claimant = holding.enter_context(contextlib.closing(Claimant(disk.tier.claims)))
            if not claimant.take(disk.block_name(0)) or disk.may_have(0) or disk.is_being_assembled():
                return None
        with contextlib.closing(await version.download(0, version.size)) as download:
            data = await _read_small(version, download, Policy(uses_ram=False) if disk else USUAL)
        if disk:
            counts.ram_misses += 1
            counts.disk_misses += 1
            if version.is_doubted:
                disk.set_doubted(True)
            if not disk.store(0, memoryview(data)):
                version.pool.keep_small(version.key, data, version.is_doubted)
    return data


async def fetch_ahead(
    version: ObjectVersion, request: RangeRequest, opened: Download | None = None
) -> list[Extent]:
    """Fetch claimed blocks that nobody waits for. Returns those that another process is bringing to disk."""
    busy = await _Read(version, (), (), USUAL, None).fetch(request, opened)
    if version.has_downloaded and (sealer := Sealer.of(version)):
        sealer.start(may_read_on=True)
    return busy


async def retry_read(
    read: Callable[[], Awaitable[T]], after: tuple[type[OSError], ...] = (ObjectChangedError, DamagedDownload)
) -> T:
    """Start over after such an error. This is for calls that have handed the user nothing yet."""
    for _ in range(_RETRIES):
        try:
            return await read()
        except after:
            continue
    return await read()


def _is_all(version: ObjectVersion, ranges: Sequence[Span]) -> bool:
    reached = 0
    for start, end in sorted(ranges):
        reached = max(reached, end) if start <= reached else reached
    return reached == version.size


async def _read_small(version: ObjectVersion, opened: Download, policy: Policy) -> bytes:
    """The short way for all of an object of less than a block. The cache shares the caller's copy."""
    stats, data = version.session.stats, opened.take() or await _receive_whole(version, opened)
    stats.counts.bytes_fetched += len(data)
    if policy.is_verified:
        await verify_whole(version, opened.checksum, data)
    if policy.uses_ram:
        version.pool.keep_small(version.key, data, version.is_doubted)
        stats.counts.ram_misses += 1
    stats.counts.bytes_served += len(data)
    return data


async def _receive_whole(version: ObjectVersion, download: Download) -> bytes:
    builder = BytesBuilder(version.size)
    try:
        await download.read_into(0, builder.view)
    except ObjectChangedError:
        version.session.tree.forget(version.entry.name)
        raise
    finally:
        download.close()
    return builder.finish()


class _Read:
    """One call of `read_ranges`. Its units are RAM's blocks, or the disk's if it bypasses RAM."""

    def __init__(
        self,
        version: ObjectVersion,
        ranges: Sequence[Span],
        targets: Sequence[Target],
        policy: Policy,
        checker: Checker | None,
    ) -> None:
        self._in_blocks = policy.uses_ram
        # In a signal handler, a file that was open already would wait for the interrupted call's claims.
        if handler_depth():
            policy = policy._replace(uses_ram=False, keeps_in_ram=False, uses_disk=False)
        self._version = version
        self._pool, self._stats, self._each = version.pool, version.session.stats, version.session.each
        self._ranges = ranges
        self._targets = targets
        self._policy = policy
        self._checker = checker
        self._disk = version.disk if policy.uses_disk else None
        version.has_bypassed_disk |= not policy.uses_disk
        self._unit = version.block_size if self._in_blocks else self._disk.block_size if self._disk else MIB
        self._wanted: dict[int, list[int]] = {}  # By unit: the places of the ranges that touch it.
        self.size, self._start, self._end = 0, 2**63, 0
        for number, (start, end) in enumerate(ranges):
            if start < end:
                self.size += end - start
                self._start, self._end = min(self._start, start), max(self._end, end)
                for index in range(start // self._unit, -(-end // self._unit)):
                    self._wanted.setdefault(index, []).append(number)
        self._streak = policy.streak + self.size
        if policy.is_wanted and policy.keeps_in_ram:
            self._pool.allow(self.size)
        self.is_kept = True

    async def run(self, lookup: "Lookup | None") -> None:
        if not self.size:
            return
        opened = None
        if lookup:
            opened, lookup.download = lookup.download, None
        try:
            await self._run(lookup, opened)
        finally:
            if opened:
                opened.close()

    async def _run(self, lookup: "Lookup | None", opened: Download | None) -> None:
        version, wanted = self._version, sorted(self._wanted)
        version.note_start(self._start)
        for _, _, place in self._targets:
            if not isinstance(place, int):
                ready_for_filling(place)
        may_skip_ram = self._disk and self._targets and not opened and version.is_direct(self.size)
        while wanted := [index for index in wanted if not self._copy(self._find(index))]:
            if may_skip_ram and not (wanted := await self._read_from_disk(wanted)):
                break
            claims: list[Block] = []
            try:
                extents, awaited = self._claim(wanted, claims)
                if lookup:
                    lookup.end_turn()
                await self._fetch_all(extents, opened)
            finally:
                self._pool.abandon(claims)
            opened, wanted = None, []
            for block in awaited:
                await block.wait()
                if not self._copy(block):
                    wanted.append(block.index)
        version.note_served(self._end, self.size if self._targets else 0)

    async def fetch(
        self, request: RangeRequest, opened: Download | None, *, may_wait: bool = False
    ) -> list[Extent]:
        """Make one request. Returns the extents that another process is bringing to disk."""
        version, start, end, busy = self._version, request.start, request.end, []
        lacking = {block: high - low for low, high, block in request.extents if block and not block.memory}
        for block, memory in zip(lacking, allocate_together([*lacking.values()]), strict=True):
            block.memory = memory
        try:
            if self._disk is None:
                with contextlib.closing(opened or await version.download(start, end)) as download:
                    crc = await self._land(download, request)
            else:
                crc, through = None, opened or DiskDownload(version, start, end, may_wait=may_wait)
                assert isinstance(through, DiskDownload)
                through.is_wanted = self._policy.is_wanted
                with contextlib.closing(through):
                    for part in merge(request.extents, max_gap=-1):
                        try:
                            if self.is_kept:
                                await self._land(through, part)
                        except Busy:
                            busy += part.extents
                        self.is_kept &= through.is_kept or not through.is_wanted
        except ObjectChangedError:
            version.session.tree.forget(version.entry.name)
            raise
        if self._checker and self._checker.is_active and self._is_all_wanted(request) and not busy:
            await self._checker.offer(start, end, self._targets_of(request), crc)
        return busy

    def _find(self, index: int) -> Block | None:
        return self._pool.find(self._version.key, index) if self._policy.uses_ram else None

    def _copy(self, block: Block | None) -> bool:
        if block is None or (data := block.data) is None:
            return False
        start = block.index * self._unit
        scatter(start, data, self._targets_in([block.index]))
        if block.data is not data:  # It was evicted during the copy.
            return False
        self._version.note_use(block, self._start, self._end, self._streak)
        self._count(start, start + len(data))
        return True

    async def _read_from_disk(self, indexes: list[int]) -> list[int]:
        """Returns the units that are left. Those that follow a miss are not tried."""
        disk, unit = self._disk, self._unit
        assert disk is not None

        def read(group: list[int]) -> list[int]:
            for done, index in enumerate(group):
                for first, last, place in self._targets_in([index]):
                    start, end = max(index * unit, first), min(index * unit + unit, last)
                    view = None if isinstance(place, int) else place[start - first : end - first]
                    if view is None or disk.read(start, view) != end - start:
                        return group[done:]
            return []

        async def read_group(group: list[int]) -> list[int]:
            left = await self._version.session.disk_slots.blocking(read, group)
            for index in group[: len(group) - len(left)]:
                self._version.has_bypassed_ram = True
                self._stats.counts.ram_misses += self._policy.uses_ram
                self._stats.counts.disk_hits += 1
                self._count(index * unit, index * unit + unit)
            return left

        step = max(LARGE_BLOCK_BYTES // unit, 1)
        if len(indexes) > step and not disk.may_have(indexes[0] * unit):
            return indexes  # Looking for them all would only hold up the requests.
        groups = [indexes[first : first + step] for first in range(0, len(indexes), step)]
        return [index for left in await self._each(read_group, groups) for index in left]

    def _claim(self, indexes: list[int], claims: list[Block]) -> tuple[list[Extent], list[Block]]:
        """What to fetch, and the blocks that others are fetching."""
        version, unit, keeps = self._version, self._unit, self._policy.keeps_in_ram
        if keeps is None:  # A read as large as the cache could only evict everything, itself included.
            keeps = self._policy.uses_ram and self.size < self._pool.max_bytes
        read_up_to = version.stopped_at
        if version.stopped_when == math.inf or read_up_to > self._start:  # A jump, or another thread's stop.
            read_up_to = 0
        extents, awaited = list[Extent](), []
        for index in indexes:
            start, end = index * unit, (index + 1) * unit
            is_lost = start < read_up_to
            if keeps and not (is_lost and end - self._start <= _READS_WORTH_A_BLOCK * self.size):
                found = version.claim(index, claims, resumed=is_lost)
            else:
                found = self._find(index)
            if isinstance(found, Block):
                awaited.append(found)
            elif found:
                extents.append(found)
            elif self._targets and self._in_blocks and is_small(version) and has_cache(version):
                extents.append(Extent(0, version.size))
            elif self._targets or self._disk:
                for number in self._wanted[index]:
                    first, last = self._ranges[number]
                    extents.append(Extent(max(start, first), min(end, last)))
        return extents, awaited

    async def _fetch_all(self, extents: list[Extent], opened: Download | None) -> None:
        policy, first = self._policy, None
        if opened:
            low, high = opened.position, opened.end
            coming = [extent for extent in extents if low <= extent.start and extent.end <= high]
            extents = [extent for extent in extents if extent.start < low or high < extent.end]
            if not (first := next(iter(merge(coming, max_gap=math.inf)), None)):
                opened.close()  # It holds a request slot.
        requests = merge(extents, policy.request_bytes, policy.max_gap, aligned=bool(self._disk))
        if first:
            requests.insert(0, first)
        busy = await self._each(lambda each: self.fetch(each, opened if each is first else None), requests)
        if any(busy):  # Waiting only now lets processes that want the same ranges share them out.
            left = (extent for extents in busy for extent in extents)
            requests = merge(left, policy.request_bytes, policy.max_gap, aligned=True)
            await self._each(lambda request: self.fetch(request, None, may_wait=True), requests)

    async def _land(self, download: Download, request: RangeRequest) -> int | None:
        """Bytes go to their blocks and to the caller at once. Returns their CRC, if it was taken."""
        version, start, end, extents = self._version, request.start, request.end, request.extents
        pending = deque((extent, extent.block, extent.block.memory) for extent in extents if extent.block)
        targets = [Target(extent.start, extent.end, memory) for extent, _, memory in pending if memory]
        targets += self._targets_of(request)

        def publish(position: int) -> int:
            """Publish the blocks that have landed. Returns the position at which to be called again."""
            while pending and pending[0][0].end <= position:
                _, block, memory = pending.popleft()
                if not (self._disk and self._disk.seal):
                    block.file.is_unchecked = not is_small(version)
                block.file.is_doubted |= version.is_doubted
                if memory:  # Unless Ctrl-C has emptied the pool.
                    self._pool.publish(block, memory)
                if self._targets:
                    version.note_use(block, self._start, self._end, self._streak)
            return pending[0][0].end if pending and not self._ranges else end  # A reader may be waiting.

        crc = None
        if not self._disk and is_small(version) and end - start == version.size:
            data = download.take() or await _receive_whole(version, download)
            if self._policy.is_verified:
                await verify_whole(version, download.checksum, data)
            scatter(0, memoryview(data), targets)
        else:
            checker = self._checker if self._is_all_wanted(request) else None
            algorithm = checker.algorithm_for(start, end) if checker else None
            crc = await download.receive(start, end, targets, algorithm, publish)
        publish(end)
        if not self._disk:
            self._stats.counts.bytes_fetched += end - start
        if bypassed := sum(not extent.block for extent in extents):
            version.has_bypassed_ram = True
            self._stats.counts.ram_misses += bypassed * self._policy.uses_ram
        self._count(start, end)
        return crc

    def _is_all_wanted(self, request: RangeRequest) -> bool:
        return len(self._targets) == 1 and self._start <= request.start and request.end <= self._end

    def _targets_of(self, request: RangeRequest) -> Sequence[Target]:
        return self._targets_in(extent.start // self._unit for extent in request.extents)

    def _targets_in(self, indexes: Iterable[int]) -> Sequence[Target]:
        if len(self._targets) < 2:
            return self._targets
        return [self._targets[number] for number in {n for index in indexes for n in self._wanted[index]}]

    def _count(self, start: int, end: int) -> None:
        if self._policy.on_progress:
            self._policy.on_progress(min(end, self._end) - max(start, self._start))
