"""Bringing files into the cache, with nobody to hand the bytes to.

`prefetch` shares out the room first, so that the last files do not evict the first. With a disk cache it
saves the stats and listings too, so that a later process can find and read the files without the store.
"""

import contextlib
import errno
import functools
from array import array
from collections.abc import Awaitable, Callable, Iterable, Sequence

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
from warmfs.runtime.parallel import blocking, for_each
from warmfs.stores.base import ENDLESS, UNKNOWN_SIZE, Entry, SupportsChecksums, is_private
from warmfs.urls import is_root, parent_of

Count = Callable[[int], None]
LookUp = Callable[[str], Awaitable[Lookup]]

# About what is saved of each file, beside its bytes.
_STAT_BYTES = 512
_LISTED_BYTES = 100
_NOT_KEPT = -1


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
    entries = list(files.values())

    async def look_up(number: int) -> Lookup:
        return await look_up_to_keep(session, entries[number].name)

    check_folder()
    left_out = await warm_all(session, range(len(entries)), entries.__getitem__, look_up, progress)
    return [entries[number].name for number in left_out]


async def warm_all(
    session: Session,
    numbers: Sequence[int],
    entry_of: Callable[[int], Entry],
    look_up: Callable[[int], Awaitable[Lookup]],
    progress: Progress,
) -> list[int]:
    """`prefetch`, for numbered files. There may be millions, so it holds no object for each."""
    check_folder = session.disk.watch_writes() if session.disk else lambda: None
    shares = _share_out(session, lambda: map(entry_of, numbers))
    kept = array("q", [_NOT_KEPT]) * len(numbers)  # The sizes, by place in `numbers`.
    causes: dict[int, str] = {}  # By that place, unless it is the lack of room.

    async def warm_one(place: int, _: Step, branch: Progress) -> None:
        async def attempt() -> None:
            with await look_up(numbers[place]) as found:
                source = found.source
                branch.start(source.entry.known_size)
                if is_private(source.entry.version):
                    causes[place] = "the store gives it no version"
                if await warm(found, shares[place], branch.advance):
                    kept[place] = source.size or 0

        await retry_read(attempt)
        check_folder()

    async def take(place: int) -> None:
        entry = entry_of(numbers[place])
        await progress.take(Step(entry, entry.name), functools.partial(warm_one, place))

    def is_lost(place: int) -> bool:
        """Files in use, other writers or a disk that fills up can make the last evict the first after all."""
        disk = kept[place] > 0 and session.name_on_disk(entry_of(numbers[place]).name)
        return bool(disk and not disk.may_have_all(kept[place]))

    progress.start(len(shares))
    await for_each(take, range(len(shares)), session.options.concurrency)
    if session.disk and (lost := await blocking(lambda: list(filter(is_lost, range(len(shares)))))):
        check_disk(session.disk, session.disk.cost(LARGE_BLOCK_BYTES), replacing=0)
        for place in lost:
            causes[place] = "it was evicted meanwhile, since other files need the room in cache_dir_bytes"
            kept[place] = _NOT_KEPT
    left_out = [number for number, size in zip(numbers, kept, strict=True) if size == _NOT_KEPT]
    if left_out:
        limit = f"cache_dir_bytes ({session.disk.limit:,})" if session.disk else "cache_bytes"
        cause = causes.get(kept.index(_NOT_KEPT), f"there is no room in {limit}")
        logger.warning(
            "prefetch left %d of %d files not wholly cached. The first is %r: %s",
            *(len(left_out), len(numbers), session.store.url(entry_of(left_out[0]).name), cause),
        )
    return left_out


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


def _share_out(session: Session, files: Callable[[], Iterable[Entry]]) -> Sequence[int]:
    """The bytes that each of the first files may take, so that the last do not evict the first."""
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
        listings = len({parent_of(file.name) for file in files()}) * tier.cost(0)
        left = tier.space.capacity - listings - sum(len(file.name) + _LISTED_BYTES for file in files())
    shares, taken = array("Q"), 0
    for file in files():
        needed = cost(max(file.size, 0))
        if needed > left:
            if left >= cost(block_size):
                shares.append(int(left // cost(block_size)) * block_size)
                taken += cost(shares[-1])
            break
        shares.append(int(min(left, ENDLESS)) if file.size == UNKNOWN_SIZE else ENDLESS)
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


async def _warm_stream(source: Stream, most: int, count: Count) -> bool:
    position = 0
    if source.on_disk:
        source.on_disk.is_wanted = True
    with contextlib.closing(source):
        while position < most and (data := await source.read_some(position, most - position)):
            position += len(data)
            count(len(data))
    return position == source.size and (not source.on_disk or source.on_disk.is_kept)
