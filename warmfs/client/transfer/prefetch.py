"""Bringing files into the cache, with nobody to hand the bytes to.

`prefetch` shares out the room first, so that the last files do not evict the first. With a disk cache it
saves the stats and listings too, so that a later process can find and read the files without the store.
"""

import contextlib
import errno
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence

from warmfs.cache.disk import LARGE_BLOCK_BYTES, DiskTier
from warmfs.client.namespace.glob import Place, Purpose, Selector
from warmfs.client.namespace.tree import Tree
from warmfs.client.read.lookup import Lookup, look_up_to_keep
from warmfs.client.read.ranges import Policy, read_ranges, retry_read
from warmfs.client.read.streams import Stream
from warmfs.client.session import Session
from warmfs.client.transfer.plan import Progress, Step
from warmfs.errors import logger, os_error
from warmfs.options import size_text
from warmfs.runtime.parallel import blocking
from warmfs.stores.base import ENDLESS, UNKNOWN_SIZE, Entry, SupportsChecksums, is_private
from warmfs.urls import is_root, parent_of

Count = Callable[[int], None]
LookUp = Callable[[str], Awaitable[Lookup]]

# About what is saved of each file, beside its bytes.
_STAT_BYTES = 512
_LISTED_BYTES = 100


async def prefetch(
    session: Session, places: Sequence[Place], progress: Progress, *, recursive: bool
) -> list[str]:
    """Returns the files that are not wholly cached. A folder that fails, or a full disk, is an error."""
    if any(is_root(place.name) for place in places):
        raise ValueError("prefetch was given an empty path or the root, which would mean the whole store")
    check_folder = session.disk.watch_writes() if session.disk else lambda: None
    selections = await Selector(tree_to_keep(session), Purpose.PREFETCHING, recursive).select(places)
    for each in selections:
        if each.named and each.named.is_directory and not recursive:
            raise os_error(errno.EISDIR, session.store.url(each.name))
    files = {entry.name: entry for each in selections for entry in each.entries if not entry.is_directory}
    check_folder()
    return await warm_all(session, files, functools.partial(look_up_to_keep, session), progress)


async def warm_all(
    session: Session, files: Mapping[str, Entry], look_up: LookUp, progress: Progress
) -> list[str]:
    """`prefetch`, once the files are known by name."""
    check_folder = session.disk.watch_writes() if session.disk else lambda: None
    shares = _share_out(session, list(files.values()))
    limit = f"cache_dir_bytes ({session.disk.limit:,})" if session.disk else "cache_bytes"
    causes = dict.fromkeys(files, f"there is no room in {limit}")
    kept: dict[str, int] = {}  # By name: the size.

    async def warm_one(step: Step, branch: Progress) -> None:
        name = step.source.name

        async def attempt() -> None:
            with await look_up(name) as found:
                source = found.source
                branch.start(source.entry.known_size)
                if is_private(source.entry.version):
                    causes[name] = "the store gives it no version"
                if await warm(found, shares[name], branch.advance):
                    kept[name] = source.size or 0

        await retry_read(attempt)
        check_folder()

    await progress.run(session, [Step(files[name], name) for name in shares], warm_one)
    if session.disk and (lost := await blocking(_lost, session, kept)):
        check_disk(session.disk, session.disk.cost(LARGE_BLOCK_BYTES), replacing=0)
        for name in lost:
            causes[name] = "it was evicted meanwhile, since other files need the room in cache_dir_bytes"
            del kept[name]
    causes = {name: cause for name, cause in causes.items() if name not in kept}
    if causes:
        name, cause = next(iter(causes.items()))
        logger.warning(
            "prefetch left %d of %d files not wholly cached. The first is %r: %s",
            *(len(causes), len(files), session.store.url(name), cause),
        )
    return list(causes)


def tree_to_keep(session: Session) -> Tree:
    """It saves what it sees. What only this process has cached would not be saved, so it starts afresh."""
    saved, options = session.offline, session.options
    return Tree(session.store, options, options.metadata_ttl, saved.for_prefetch()) if saved else session.tree


async def warm(found: Lookup, most: int, count: Count) -> bool:
    """Bring the first `most` bytes into the cache. Returns whether that is all, and all was kept."""
    source, size = found.source, found.source.entry.size
    if is_private(source.entry.version):
        source.close()
        return False
    if isinstance(source, Stream):
        return await _warm_stream(source, most, count)
    end = min(size, most)
    if source.disk and end < size:
        end -= end % source.disk.block_size
    policy = Policy(uses_ram=not source.disk, keeps_in_ram=not source.disk, is_wanted=True, on_progress=count)
    return await read_ranges(source, [(0, end)], None, policy, found) and end == size


def _share_out(session: Session, files: list[Entry]) -> dict[str, int]:
    """The bytes that each file may take, in order, so that the last do not evict the first."""
    tier, block_size = session.disk, session.disk_block_size

    def cost(size: int) -> int:
        if tier is None:
            return size
        blocks, rest = divmod(size, block_size)
        is_large = size > min(block_size, session.pool.block_size)
        has_checksum = is_large and isinstance(session.store, SupportsChecksums)
        metadata = (1 + has_checksum) * tier.cost(_STAT_BYTES) + has_checksum * tier.cost(size // 8192)
        return blocks * tier.cost(block_size) + (tier.cost(rest) if rest else 0) + metadata

    left = session.pool.max_bytes
    if tier:
        tier.space.follow_limit()
        listings = len({parent_of(file.name) for file in files}) * tier.cost(0)
        left = tier.space.capacity - listings - sum(len(file.name) + _LISTED_BYTES for file in files)
    shares, taken = {}, 0
    for file in files:
        needed = cost(max(file.size, 0))
        if needed > left:
            if left >= cost(block_size):
                shares[file.name] = int(left // cost(block_size)) * block_size
                taken += cost(shares[file.name])
            break
        shares[file.name] = int(min(left, ENDLESS)) if file.size == UNKNOWN_SIZE else ENDLESS
        left, taken = left - needed, taken + needed
    if tier and taken:
        check_disk(tier, taken, replacing=tier.size())
    return shares


def check_disk(tier: DiskTier, needed: int, *, replacing: int) -> None:
    try:
        room = max(tier.space.free_on_disk() + replacing, 0)
    except OSError:
        return  # The first write mends the folder, or says what is wrong with it.
    if needed > room:
        cause = f"The disk of cache_dir is too full: it has room for {size_text(room)}"
        raise os_error(errno.ENOSPC, tier.folder.cache_dir, cause)


def _lost(session: Session, sizes: dict[str, int]) -> list[str]:
    """Files in use, other writers or a disk that fills up can make the last evict the first after all."""
    on_disk = ((name, session.name_on_disk(name)) for name in sizes)
    return [name for name, disk in on_disk if disk and not disk.may_have_all(sizes[name])]


async def _warm_stream(source: Stream, most: int, count: Count) -> bool:
    position = 0
    if source.on_disk:
        source.on_disk.is_wanted = True
    with contextlib.closing(source):
        while position < most and (data := await source.read_some(position, most - position)):
            position += len(data)
            count(len(data))
    return position == source.size and (not source.on_disk or source.on_disk.is_kept)
