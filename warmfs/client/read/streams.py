"""Objects that must be read in order, since their server gives no ranges, no length or no validator.

One request runs through the object, and the blocks that it passes are cached. Going back takes another
request. Where there is no version, the CRC of each block shows whether that has brought the same object.
"""

import io
import zlib
from collections.abc import Sequence

from warmfs.cache.disk import Claimant, DiskObject
from warmfs.cache.pool import Block, FileKey
from warmfs.client.session import Session
from warmfs.errors import object_changed
from warmfs.runtime import forks
from warmfs.runtime.buffers import Target, allocate, scatter
from warmfs.runtime.interpreter import shared_view
from warmfs.stores.base import ENDLESS, Download, Entry

_SKIP_BLOCKS = 4  # Reading through this many is cheaper than a new request.
_PATIENCE_SECONDS = 3  # For each block: a stream moves only while its reader does.


class Stream:
    """It is for one task at a time."""

    def __init__(self, session: Session, entry: Entry, opened: Download | None = None) -> None:
        self.session = session
        self.entry = entry
        self.key = FileKey(session.cache_name(entry.name), entry.version, entry.size)
        self.size = entry.known_size  # Learnt at the end, if not before.
        self.checksums: dict[int, int] = {}
        self.disk = session.on_disk(entry)
        self._pool = session.pool
        self._block_size = session.pool.block_size
        self.after_fork()
        self._download: Download | None = opened
        if opened and self.on_disk and not self.on_disk.lead():
            self.close()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._download = None
        self.on_disk = StreamDiskCache(self.disk) if self.disk else None
        self._held: tuple[int, bytes] = -1, b""  # The latest block, which the cache may have no room for.

    @property
    def url(self) -> str:
        return self.session.store.url(self.entry.name)

    async def read_some(self, start: int, most: int) -> memoryview:
        """Bytes from `start`, up to the end of their block. Empty only at the end of the object."""
        index, offset = divmod(start, self._block_size)
        if self.size is not None and start >= self.size:
            return memoryview(b"")
        if self._held[0] != index:
            self._held = index, self._cached(index) or await self._fetch(index)
        data = memoryview(self._held[1])[offset : offset + most]
        self.session.stats.counts.bytes_served += len(data)
        return data

    async def fill(self, targets: Sequence[Target]) -> None:
        for target in sorted(targets, key=lambda each: each.start):
            start = target.start
            while start < target.end:
                if not (data := await self.read_some(start, target.end - start)):
                    raise object_changed(self.url, "The object ends too soon")
                scatter(start, data, [target])
                start += len(data)

    async def read_spans(self, spans: Sequence[slice]) -> list[bytes]:
        """Those that count from the end come last, since finding it may take a pass."""
        starts = [span.start or 0 for span in spans]
        order = sorted(range(len(spans)), key=lambda index: (starts[index] < 0, starts[index]))
        found = {index: await self.read_span(spans[index]) for index in order}
        return [found[index] for index in range(len(spans))]

    async def read_span(self, span: slice) -> bytes:
        start, end = span.start or 0, ENDLESS if span.stop is None else span.stop
        if start < 0 or end < 0:
            start, end, _ = span.indices(await self.find_size())
        result = io.BytesIO()
        while start < end and (data := await self.read_some(start, end - start)):
            start += result.write(data)
        return result.getvalue()

    async def find_size(self) -> int:
        index = max(self.checksums, default=0)
        while self.size is None:
            self._held = index, self._cached(index) or await self._fetch(index)
            index += 1
        return self.size

    def close(self) -> None:
        download, self._download = self._download, None
        if self.on_disk:
            self.on_disk.stop()
        if download:
            download.close()

    def _cached(self, index: int) -> bytes | None:
        block = self._pool.find(self.key, index)
        if block is None or (view := block.data) is None:
            return None
        data = view.tobytes()
        if block.data is not view:
            return None
        self._pool.use(block)
        self.session.stats.counts.ram_hits += 1
        self._note(index, data)
        return data

    async def _fetch(self, index: int) -> bytes:
        self.session.stats.counts.ram_misses += 1
        try:
            if (data := await self._from_disk(index)) is not None:
                return data
            download = await self._download_before(index * self._block_size)
            while True:
                passed = -(-download.position // self._block_size)
                data = await self._receive(download, passed)
                if self.size is not None and download.position >= self.size:
                    self.close()
                    return data if passed == index else b""
                if passed == index:
                    return data
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                self.session.tree.forget(self.entry.name)
            raise

    async def _from_disk(self, index: int) -> bytes | None:
        start = index * self._block_size
        if not self.on_disk or (self._download and self._download.position == start):
            return None
        data = await self.on_disk.read(start, self._length_at(start), may_wait=not self._download)
        if not data and self.size is None and index:
            return b"" if await self._ends_on_disk_before(index, self.on_disk) else None
        if data is None:
            return None
        self.session.stats.counts.disk_hits += 1
        self._keep(index, data, shared_view(bytearray(data)))
        return data

    async def _ends_on_disk_before(self, stop: int, on_disk: "StreamDiskCache") -> bool:
        """With no size, only going through the blocks that are there can tell."""
        for index in range(max(self.checksums, default=-1) + 1, stop + 1):
            data = await on_disk.read(index * self._block_size, self._block_size, may_wait=False)
            if data is None:
                break
            self._note(index, data)
            if self.size is not None:
                return self.size <= stop * self._block_size
        return False

    def _length_at(self, start: int) -> int:
        return self._block_size if self.size is None else min(self._block_size, self.size - start)

    async def _download_before(self, start: int) -> Download:
        entry, gap = self.entry, start - self._download.position if self._download else -1
        if self._download is None or gap < 0 or (entry.has_ranges and gap > _SKIP_BLOCKS * self._block_size):
            self.close()
            if self.on_disk:
                self.on_disk.lead()
            start = start if entry.has_ranges else 0
            self._download = await self.session.store.read(entry.name, start, ENDLESS, entry.version)
        return self._download

    async def _receive(self, download: Download, index: int) -> bytes:
        start = index * self._block_size
        buffer = allocate(self._length_at(start))
        await download.read_into(start, buffer)
        data = buffer[: max(download.position - start, 0)].tobytes()
        self.session.stats.counts.bytes_fetched += len(data)
        self._keep(index, data, buffer)
        if self.on_disk:
            self.session.stats.counts.disk_misses += 1
            self.on_disk.keep(start, data, is_last=start + len(data) == self.size)
        return data

    def _keep(self, index: int, data: bytes, buffer: memoryview) -> None:
        self._note(index, data)
        claims: list[Block] = []
        try:
            if data and self._pool.claim(self.key, index, len(data), claims) and claims:
                self._pool.publish(claims[0], buffer if len(data) == len(buffer) else shared_view(data))
        finally:
            self._pool.abandon(claims)

    def _note(self, index: int, data: bytes) -> None:
        checksum, end = zlib.crc32(data), index * self._block_size + len(data)
        is_last = len(data) < self._block_size
        has_other_size = is_last and self.size not in (None, end)
        if self.checksums.setdefault(index, checksum) != checksum or has_other_size:
            raise object_changed(self.url)
        if is_last:
            self.size = end


class StreamDiskCache:
    """Keeps the blocks that a stream passes. One process streams, and the others follow it on disk."""

    def __init__(self, disk: DiskObject) -> None:
        self.disk = disk
        self.is_wanted = False
        self.is_kept = True
        self._name = disk.stream_name
        self._claimant = Claimant(disk.tier.claims)
        self._is_leading = False
        self._block = bytearray()
        self._block_start = 0

    async def read(self, start: int, size: int, *, may_wait: bool) -> bytes | None:
        """None if the caller is to fetch the bytes."""
        buffer, claims = allocate(size), self.disk.tier.claims
        count = self.disk.read(start, buffer, renew=self.is_wanted)
        if count is None and may_wait and not self._is_leading:
            if not self.lead() and not claims.is_this_threads(self._name):
                await claims.wait(self._name, _PATIENCE_SECONDS, lambda: self.disk.has(start, start + size))
                self.lead()
            count = self.disk.read(start, buffer, renew=self.is_wanted)
            if count is not None:
                self.stop()
        return None if count is None else buffer[:count].tobytes()

    def lead(self) -> bool:
        self._is_leading = self._claimant.take(self._name)
        return self._is_leading

    def stop(self) -> None:
        self._is_leading = False
        self._claimant.close()

    def keep(self, start: int, data: bytes, *, is_last: bool) -> None:
        size = self.disk.block_size
        if start != self._block_start + len(self._block):
            skipped = -start % size
            self._block, self._block_start, data = bytearray(), start + skipped, data[skipped:]
            is_last = is_last and bool(data)
        self._block += data
        while len(self._block) >= size:
            self._store(size)
        if is_last and (self._block or self.disk.size < 0):  # A short block marks the end, even if empty.
            self._store(len(self._block))

    def _store(self, length: int) -> None:
        start, block = self._block_start, memoryview(self._block[:length])
        del self._block[:length]
        self._block_start += self.disk.block_size
        if not self.disk.has_block(start):
            self.is_kept &= self.disk.store(start, block, is_wanted=self.is_wanted)
