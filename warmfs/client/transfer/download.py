"""Downloading one version of an object to a local file, which appears whole or not at all.

A small object is read into memory and written in one call. Any other lands straight in the temporary file.
"""

import os
from collections.abc import Awaitable, Callable

from warmfs.client.read.checker import Checker
from warmfs.client.read.lookup import Lookup, look_up
from warmfs.client.read.ranges import Policy, read_bytes, read_ranges
from warmfs.client.read.streams import Stream
from warmfs.client.read.versions import REQUEST_BYTES, ObjectVersion
from warmfs.client.session import Session
from warmfs.client.transfer.commits import check_pinned
from warmfs.client.transfer.plan import Progress
from warmfs.options import KIB, MIB, Options
from warmfs.runtime.buffers import Target, scatter
from warmfs.runtime.interpreter import shared_view
from warmfs.runtime.loop import Event, sleep
from warmfs.runtime.parallel import blocking, both, briefly
from warmfs.runtime.stats import Stats
from warmfs.runtime.syncing import sync_file
from warmfs.stores.base import Entry, WriteSpec
from warmfs.stores.blocking import unblocked
from warmfs.stores.local.store import LocalStore
from warmfs.stores.local.upload import LocalUpload, reserve_room, write_back

LOCAL_FILES = unblocked(LocalStore(Stats(), durable=False), Options().concurrency)

CHUNK_BYTES = MIB  # Of what is copied in order.
SMALL_BYTES = 256 * KIB  # Such a local file is read or written in one brief call.

_WINDOW_BLOCKS = 8192  # Of a download that are planned at once. The plan takes memory too.
_WRITEBACK_SECONDS = 0.02


async def download_version(
    session: Session,
    name: str,
    spec: WriteSpec,
    progress: Progress,
    pinned: str | None = None,
    *,
    durable: bool = False,
) -> Entry:
    """With `durable`, the bytes are on the disk before the file has its name."""
    with await look_up(session, name, slice(0, REQUEST_BYTES)) as found:
        entry = found.source.entry
        check_pinned(session.store, pinned, entry)
        progress.start(entry.known_size)
        file = LocalUpload(spec._replace(mode=entry.mode), durable=False)
        write = _write_small if not entry.is_streamed and entry.size <= SMALL_BYTES else _write_large
        try:
            await write(found, file, progress, durable)
        except BaseException:
            file.abort()
            raise
        return entry


async def _write_small(found: Lookup, file: LocalUpload, progress: Progress, durable: bool) -> None:
    (data,) = await read_bytes(found.source, [slice(None)], lookup=found)
    progress.advance(len(data))
    await briefly(file.start, shared_view(data))
    if durable:
        with file.errors_naming_target():
            await sync_file(file.temp)
    await briefly(file.complete)


async def _write_large(found: Lookup, file: LocalUpload, progress: Progress, durable: bool) -> None:
    async def fill() -> None:
        if isinstance(source := found.source, Stream):
            await _fill_in_order(source, descriptor, progress)
        else:
            await _fill_in_parallel(source, found, descriptor, progress)

    await blocking(file.start)
    with file.writing() as descriptor:
        await (_durably(descriptor, fill) if durable else fill())
    await blocking(file.complete)


async def _durably(descriptor: int, write: Callable[[], Awaitable[None]]) -> None:
    """The disk works while the bytes arrive, which leaves little for the `fsync` at the end."""
    done = Event()

    async def fill() -> None:
        try:
            await write()
        finally:
            done.set()
        await blocking(os.fsync, descriptor)

    async def keep_writing_back() -> None:
        while not done.is_set:
            await blocking(write_back, descriptor)
            await sleep(_WRITEBACK_SECONDS)

    await both(fill, keep_writing_back)


async def _fill_in_order(source: Stream, descriptor: int, progress: Progress) -> None:
    position = 0
    while data := await source.read_some(position, CHUNK_BYTES):
        await blocking(scatter, position, data, [Target(position, position + len(data), descriptor)])
        position += len(data)
        progress.advance(len(data))


async def _fill_in_parallel(
    source: ObjectVersion, found: Lookup, descriptor: int, progress: Progress
) -> None:
    size = source.entry.size
    # The file is a copy already, so another in RAM is worth having only if it is small.
    keeps = None if size <= REQUEST_BYTES else False
    step = max(_WINDOW_BLOCKS * source.block_size // REQUEST_BYTES, 1) * REQUEST_BYTES
    checker = Checker(source, reads_all=True)
    policy = Policy(keeps_in_ram=keeps, checker=checker, on_progress=progress.advance)
    for start in range(0, size, step):
        window = start, min(start + step, size)
        if size > REQUEST_BYTES:
            await blocking(reserve_room, descriptor, *window)
        await read_ranges(source, [window], [descriptor], policy, found)
