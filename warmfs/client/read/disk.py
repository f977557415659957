"""Downloads that pass through the disk cache, so that a machine's processes fetch each block once.

A process claims a block before it fetches it, and the others wait for that claim and read the block's file.
Nobody waits for a claim while holding another, so processes cannot wait for each other in a ring.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from warmfs.cache.disk import BlockWriter, Claimant, DiskName
from warmfs.client.read.sealing import Sealer
from warmfs.client.read.streams import Stream
from warmfs.client.read.verification import Verification, can_verify, conflict, is_small, verify_whole
from warmfs.client.read.versions import ObjectVersion
from warmfs.options import KIB
from warmfs.runtime.buffers import OnLanded, Target, allocate, scatter, split_direct
from warmfs.stores.base import Download
from warmfs.stores.checksums import DamagedDownload

T = TypeVar("T")

_INLINE_BYTES = 256 * KIB  # Reading or writing so few takes less than handing them to another thread.
_MAX_WAITS = 2  # After that, the block is evidently not being kept, and taking turns only wastes time.
_MAX_WAIT_SECONDS = 60  # For one block, even from a process that gets on with others.


class Busy(Exception):
    """Another process or thread is fetching these bytes."""


class DiskDownload(Download):
    """Takes what the disk has, and leaves there what it has to fetch."""

    def __init__(self, version: ObjectVersion, start: int, end: int, *, may_wait: bool = True) -> None:
        assert version.disk is not None
        self.entry = version.entry
        self.position, self.end = start, end
        self.is_wanted = False  # The user asked for these bytes to be on disk.
        self.is_kept = True
        self._version = version
        self._session = version.session
        self._blocking = version.session.disk_slots.blocking
        self._disk = version.disk
        self._may_wait = may_wait
        self._download: Download | None = None
        self._coming = range(0)  # The starts of the blocks that the download is yet to bring.
        self._claimant = Claimant(self._disk.tier.claims)
        self._scratch: memoryview | None = None
        self._spare: memoryview | None = None  # For bytes that no buffer takes.
        self._in_scratch = -1
        self._writer: BlockWriter | None = None

    def adopt(self, download: Download, claimant: Claimant) -> None:
        """Take over a download, and the claim of its first block."""
        self._download, self._claimant = download, claimant
        self._claim_following(download.position)

    async def receive(
        self,
        start: int,
        end: int,
        targets: Sequence[Target],
        algorithm: str | None = None,
        on_landed: OnLanded | None = None,
    ) -> None:
        size = self._disk.block_size
        while start < end:
            stop = min(start - start % size + size, end)
            piece, others = split_direct(start, stop, targets)
            if piece is None:
                self._spare = self._spare or allocate(size)
                piece = self._spare[: stop - start]
            await self._read_in_block(start, piece)
            if any(isinstance(target.place, int) for target in others):
                await self._blocking(scatter, start, piece, others)
            else:
                scatter(start, piece, others)
            start = stop

    def close(self) -> None:
        download, self._download, self._coming = self._download, None, range(0)
        try:
            if download:
                download.close()
        finally:
            self._close_writer()
            self._claimant.close()

    async def _read_in_block(self, offset: int, target: memoryview) -> None:
        disk = self._disk
        block = offset - offset % disk.block_size
        if block != self._in_scratch and block not in self._coming:
            self.close()
            if await self._read_or_claim(block, offset, target):
                self._session.stats.counts.disk_hits += 1
                return
            self._claim_following(block)
            self._download = await self._version.download(block, min(self._coming.stop, self._version.size))
        length = min(disk.block_size, self._version.size - block)
        if block != self._in_scratch:
            if len(target) == length:
                await self._receive(block, target)
                return
            self._scratch, self._in_scratch = self._scratch or allocate(disk.block_size), -1
            await self._receive(block, self._scratch[:length])
            self._in_scratch = block
        assert self._scratch is not None
        target[:] = self._scratch[offset - block :][: len(target)]

    async def _read_or_claim(self, block: int, offset: int, target: memoryview) -> bool:
        """False if the block is this download's to fetch."""
        disk, name = self._disk, self._disk.block_name(block)
        for _ in range(_MAX_WAITS):
            if await self._read(offset, target):
                return True
            awaited = disk.sums_name if disk.is_being_assembled() else name
            if awaited == name and self._claimant.take(name):
                break
            if not self._may_wait:
                raise Busy
            if awaited == name:
                await disk.tier.claims.wait(name, _MAX_WAIT_SECONDS, lambda: disk.has_block(block))
            else:
                await disk.tier.claims.wait(awaited, math.inf)
        if await self._read(offset, target):  # It may have arrived since the last look.
            self.close()
            return True
        if disk.is_being_assembled():  # Or have come, and be on its way into a local copy.
            self.close()
            return await self._read_or_claim(block, offset, target)
        if is_read := disk.has_local_copy() and await self._read(offset, target):
            self.close()
        return is_read

    async def _read(self, offset: int, target: memoryview) -> bool:
        read = functools.partial(self._disk.read, offset, target, renew=self.is_wanted)
        if await self._on_disk(read) != len(target):
            return False
        is_unchecked = self._disk.is_in_pieces and is_small(self._version) and can_verify(self._version)
        return not is_unchecked or await self._read_from_pieces(offset, target)

    async def _read_from_pieces(self, offset: int, target: memoryview) -> bool:
        """A process with smaller blocks has stored this small object, so no one reply has checked it."""
        version, whole = self._version, allocate(self._version.size)
        if await self._on_disk(self._disk.read, 0, whole) != len(whole):
            return False
        verification = Verification.of(version)
        try:
            await verify_whole(version, await verification.ask(version, may_be_offline=True), whole)
        except DamagedDownload:
            verification.fail(version)
            return False
        target[:] = whole[offset:][: len(target)]
        return True

    def _claim_following(self, first: int) -> None:
        size, end = self._disk.block_size, min(self.end, self._version.size)
        stop = first + size
        while stop < end and self._claimant.take(name := self._disk.block_name(stop)):
            if self._disk.has_block(stop):
                self._claimant.release(name)
                break
            stop += size
        self._coming = range(first, stop, size)

    async def _receive(self, block: int, data: memoryview) -> None:
        assert self._download is not None
        await self._download.read_into(block, data)
        self._session.stats.counts.bytes_fetched += len(data)
        self._session.stats.counts.disk_misses += 1
        self._coming = range(block + self._coming.step, self._coming.stop, self._coming.step)
        if not self._coming:
            self._download.close()  # It holds a request slot.
        if len(data) == self._version.size:  # It is small to others, if not to a reader with smaller blocks.
            await verify_whole(self._version, self._download.checksum, data)
            self._disk.set_doubted(self._version.is_doubted)
        if self._disk.breaks_seal(block, data):
            Verification.of(self._version).fail(self._version)
            raise conflict(self._version)
        if not is_small(self._version):
            self._version.has_downloaded = True
        if sealer := Sealer.of(self._version):
            sealer.found.fetched += len(data)
        try:
            await self._on_disk(self._write, block, data)
        finally:
            if sealer:
                sealer.found.writes += 1

    async def _on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        if self._version.size <= _INLINE_BYTES:
            return work(*arguments)
        return await self._blocking(work, *arguments)

    def _write(self, block: int, data: memoryview) -> None:
        if not self._writer or self._writer.position != block:
            self._close_writer()
            self._writer = self._disk.writer(block, self._coming.stop - block, is_wanted=self.is_wanted)
        self._writer.add(data)
        self.is_kept &= self._writer.is_kept
        if self._writer.is_complete:
            for start in self._writer.span[:: self._disk.block_size]:
                self._claimant.release(self._disk.block_name(start))
            self._close_writer()

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()


class FirstBlockClaim:
    """A claim for the request that learns an object's version, so that only one process fetches its bytes."""

    def __init__(self, disk: DiskName) -> None:
        self._disk = disk
        self._awaited: int | None = None
        self._claimant = Claimant(disk.tier.claims)

    def take(self, start: int, end: int) -> tuple[int, int] | None:
        """The whole blocks to ask for; or None if a stat is better, since they may be or come on disk."""
        disk, size = self._disk, self._disk.block_size
        if start < 0 or self._may_have(start):
            return None
        if not self._claimant.take(disk.block_name(start)):
            self._awaited = start
            return None
        if self._may_have(start) or disk.tier.claims.is_claimed(disk.stream_name):
            self._claimant.close()
            return None
        return start - start % size, end + -end % size

    async def hand_over(self, source: ObjectVersion | Stream, opened: Download | None) -> Download | None:
        """Call with the answer. Returns the download to read in place of `opened`."""
        disk = source.disk
        if disk and (start := self._awaited) is not None:  # Until its asker has claimed the rest too.
            await disk.tier.claims.wait(
                disk.block_name(start), _MAX_WAIT_SECONDS, lambda: disk.may_have(start)
            )
        if not (disk and opened and isinstance(source, ObjectVersion)) or opened.position >= opened.end:
            self._claimant.close()
            return opened
        download = DiskDownload(source, opened.position, opened.end)
        download.adopt(opened, self._claimant)
        return download

    def close(self) -> None:
        self._claimant.close()

    def _may_have(self, start: int) -> bool:
        """The block may move into a local copy between any two looks."""
        disk = self._disk
        return disk.may_have(start) or disk.is_being_assembled() or disk.tier.is_present(disk.sums_name)
