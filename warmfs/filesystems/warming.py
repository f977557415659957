"""`prefetch`: bytes into the cache, with nobody to hand them to."""

import contextlib
import errno
import threading
from collections.abc import Callable, Sequence

from warmfs.buffers import allocate
from warmfs.errors import logger, os_error
from warmfs.filesystems import checking
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.lookups import Lookups, Source
from warmfs.filesystems.names import is_root
from warmfs.filesystems.progress import Progress
from warmfs.filesystems.ranges import REQUEST_BYTES, ObjectVersion
from warmfs.filesystems.restarts import restarting
from warmfs.filesystems.routes import Step
from warmfs.filesystems.selection import Place, select
from warmfs.filesystems.streams import Stream
from warmfs.filesystems.through_disk import Busy, DiskRun
from warmfs.stores.base import ENDLESS, UNKNOWN_SIZE, Download, Entry, is_private

Count = Callable[[int], None]

# About what is saved of each file, beside its bytes.
_STAT_BYTES = 512
_LISTED_BYTES = 100


def prefetch(
    backend: Backend, lookups: Lookups, places: Sequence[Place], progress: Progress, *, recursive: bool
) -> None:
    if any(is_root(place.name) for place in places):
        raise ValueError("prefetch was given an empty path or the root, which would mean the whole store")
    selections = select(backend.saving_tree(), places, recursive=recursive)
    for each in selections:
        if each.named and each.named.is_directory and not recursive:
            raise os_error(errno.EISDIR, backend.store.url(each.name))
    files = {entry.name: entry for each in selections for entry in each.entries if not entry.is_directory}
    shares = _share_out(backend, list(files.values()))
    no_room = f"there is no room in {'cache_dir_bytes, or on the disk' if backend.disk else 'cache_bytes'}"
    causes = dict.fromkeys(files, no_room)

    def warm_one(step: Step, branch: Progress) -> None:
        name = step.source.name

        def attempt() -> bool:
            branch.start_over()
            with lookups.for_keeping(name) as (source, opened, _):
                branch.set_size(source.entry.known_size)
                if is_private(source.entry.version):
                    causes[name] = "the store gives it no version"
                return warm(source, opened, shares[name], branch.advance)

        if restarting(attempt):
            del causes[name]

    progress.run(backend.workers, [Step(files[name], name) for name in shares], warm_one)
    if causes:
        name, cause = next(iter(causes.items()))
        logger.warning(
            "prefetch left %d of %d files not wholly cached. The first is %r: %s",
            *(len(causes), len(files), backend.store.url(name), cause),
        )


def warm(source: Source, opened: Download | None, most: int, count: Count) -> bool:
    """Bring the first `most` bytes into the cache. Returns whether that is all, and all was kept."""
    if is_private(source.entry.version):
        if isinstance(source, Stream):
            source.close()
        return False
    if isinstance(source, Stream):
        return _warm_stream(source, most, count)
    end = min(source.entry.size, most)
    is_due = end == source.entry.size and checking.is_due(source)
    is_kept = (_warm_disk if source.disk else _warm_ram)(source, opened, end, count)
    if is_kept and is_due:
        checking.check_cached(source)
    return is_kept and end == source.entry.size


def _warm_ram(source: ObjectVersion, opened: Download | None, end: int, count: Count) -> bool:
    def read(start: int) -> None:
        view = allocate(min(REQUEST_BYTES, end - start))
        source.read_into(start, view, opened=None if start else opened)
        count(len(view))

    source.backend.workers.map(read, range(0, end, REQUEST_BYTES))
    return True


def _share_out(backend: Backend, files: list[Entry]) -> dict[str, int]:
    """The bytes that each file may take, in order, so that the last do not evict the first."""
    tier, block_size = backend.disk, backend.disk_block_size

    def cost(size: int) -> int:
        if tier is None:
            return size
        blocks, rest = divmod(size, block_size)
        return blocks * tier.cost(block_size) + (tier.cost(rest) if rest else 0) + tier.cost(_STAT_BYTES)

    left = backend.pool.max_bytes
    if tier:
        left = tier.space.capacity - sum(len(file.name) + _LISTED_BYTES for file in files)
    shares = {}
    for file in files:
        needed = cost(max(file.size, 0))
        if needed > left:
            if left >= cost(block_size):
                shares[file.name] = int(left // cost(block_size)) * block_size
            break
        shares[file.name] = int(min(left, ENDLESS)) if file.size == UNKNOWN_SIZE else ENDLESS
        left -= needed
    return shares


def _warm_stream(source: Stream, most: int, count: Count) -> bool:
    position = 0
    if source.on_disk:
        source.on_disk.is_wanted = True
    with contextlib.closing(source):
        while position < most and (data := source.read_some(position, most - position)):
            position += len(data)
            count(len(data))
    return position == source.size and (not source.on_disk or source.on_disk.is_kept)


def _warm_disk(source: ObjectVersion, opened: Download | None, end: int, count: Count) -> bool:
    """What another process is fetching is left for last, so that all of them work on different ranges."""
    disk, backend = source.disk, source.backend
    assert disk is not None
    has_failed = threading.Event()

    def warm_blocks(blocks: Sequence[int], run: DiskRun | None, *, may_wait: bool) -> list[int]:
        stop = min(blocks[-1] + disk.block_size, source.entry.size)
        run = run or DiskRun(backend, source.entry, disk, blocks[0], stop, may_wait=may_wait)
        run.is_wanted = True
        scratch, busy = allocate(min(disk.block_size, stop - blocks[0])), []
        with contextlib.closing(run):
            for block in blocks:
                if not has_failed.is_set():
                    try:
                        run.read_into(block, view := scratch[: stop - block])
                        count(len(view))
                    except Busy:
                        busy.append(block)
                if not run.is_kept:
                    has_failed.set()
        return busy

    if end < source.entry.size:
        end -= end % disk.block_size
    starts = range(0, end, REQUEST_BYTES)
    runs = [range(start, min(start + REQUEST_BYTES, end), disk.block_size) for start in starts]
    first = opened if isinstance(opened, DiskRun) else None
    busy = backend.workers.map(lambda run: warm_blocks(run, None if run[0] else first, may_wait=False), runs)
    backend.workers.map(lambda run: warm_blocks(run, None, may_wait=True), [run for run in busy if run])
    return not has_failed.is_set()
