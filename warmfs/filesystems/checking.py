"""Whole objects of several blocks are checked as they are handed over. The store checks smaller ones."""

import copy
from collections.abc import Callable

from warmfs.buffers import allocate
from warmfs.filesystems.ranges import REQUEST_BYTES, Arrival, ObjectVersion
from warmfs.filesystems.restarts import restarting
from warmfs.options import KIB, MIB
from warmfs.stores.verifying import Check, DamagedDownload

_GLANCE_BYTES = 16 * KIB  # A look at a file's header must not cost the request that finds its checksum.
_MOST_SOUGHT_BYTES = 64 * MIB  # Of a stream, in the cache. Its reader may never get further.


def is_due(source: ObjectVersion, most: int | None = None) -> bool:
    """Whether reading all of it will download something. Ask before it does."""
    backend, size = source.backend, source.entry.size
    block_size = backend.pool.block_size
    if not (backend.options.verify_downloads and backend.store.limits.has_checksums):
        return False
    if size <= min(block_size, source.disk.block_size if source.disk else size):
        return False
    end = min(size, most or size)
    blocks = (backend.pool.find(source.key, index) for index in range(-(-end // block_size)))
    is_in_ram = all(block and block.data is not None for block in blocks)
    return not (is_in_ram or (source.disk and source.disk.has(0, end)))


def start_check(source: ObjectVersion) -> Check | None:
    """It may take a request, so no download of this thread's may be open."""
    return source.backend.store.start_check(source.backend.pinned_name(source.entry), source.entry)


def finish_check(source: ObjectVersion, check: Check) -> None:
    """Nothing tells which block is damaged, so all go."""
    try:
        check.finish()
    except DamagedDownload:
        source.backend.forget(source.entry.name)
        if source.disk:
            source.disk.remove_blocks(0, source.entry.size)
        raise


def fill_checked(source: ObjectVersion, view: memoryview, fill: Callable[[Arrival], None]) -> None:
    """`view` is for all of the object. A CRC takes in what it can while the rest is on its way."""
    checks: list[Check | None] = []
    taken: dict[int, int] = {}  # The ends of those pieces, by their starts.

    def take(start: int, data: memoryview) -> None:
        if checks and (check := checks[0]) and check.checksum.is_crc:
            check.add(start, data)
            taken[start] = start + len(data)

    if source.entry.size > REQUEST_BYTES:
        source.backend.workers.both(lambda: fill(take), lambda: checks.append(start_check(source)))
    else:
        fill(take)
        checks.append(start_check(source))
    if check := checks[0]:
        position = 0
        for start, end in [*sorted(taken.items()), (len(view), 0)]:
            check.add(position, view[position:start])
            position = end
        finish_check(source, check)


def read_whole(source: ObjectVersion, view: memoryview) -> None:
    """Starts over if the bytes arrive damaged."""

    def fill(on_arrival: Arrival) -> None:
        source.read_into(0, view, on_arrival=on_arrival)

    restarting(lambda: fill_checked(source, view, fill), after=(DamagedDownload,))


def check_cached(source: ObjectVersion) -> None:
    """Unless some of it is gone already."""
    if not (check := start_check(source)):
        return
    pool, size = source.backend.pool, source.entry.size
    scratch = allocate(min(size, MIB if source.disk else pool.block_size))
    for start in range(0, size, len(scratch)):
        view = scratch[: size - start]
        if source.disk:
            if source.disk.read(start, view) != len(view):
                return
        else:
            block = pool.find(source.key, start // pool.block_size)
            if block is None or (data := block.data) is None:
                return
            view[:] = data
            if block.data is not data:
                return
        check.add(start, view)
    finish_check(source, check)


class StreamCheck:
    """Follows a reader while it reads on from the start. A mismatch fails the last read and any later."""

    def __init__(self, source: ObjectVersion) -> None:
        self._source = source
        self._position = 0
        self._glance: bytes | None = b""
        self._check: Check | None = None
        self._damage: DamagedDownload | None = None

    def follow(self, start: int, data: bytes | memoryview) -> bool:
        """False once there is nothing more to follow."""
        if self._damage:  # A caller that tries the last read again still holds the earlier ones.
            raise copy.copy(self._damage)
        end = start + len(data)
        if start > self._position:
            return False
        if end <= self._position:
            return True
        position, self._position = self._position, end
        data = memoryview(data)[position - start :]
        if self._glance is not None:
            if end <= _GLANCE_BYTES and end < self._source.entry.size:
                self._glance += data
                return True
            check = start_check(self._source)
            if check is None or check.checksum.is_guess:  # Settling that takes a second download.
                return False
            check.add(0, self._glance)
            self._check, self._glance = check, None
        assert self._check is not None
        self._check.add(position, data)
        if end == self._source.entry.size:
            try:
                finish_check(self._source, self._check)
            except DamagedDownload as damage:
                self._damage = copy.copy(damage)
                raise
        return end < self._source.entry.size


def stream_check(source: ObjectVersion) -> StreamCheck | None:
    return StreamCheck(source) if is_due(source, _MOST_SOUGHT_BYTES) else None
