"""`local_path`: real files and folders in the disk cache, for libraries that need a path.

A file is prefetched by every process that wants it, and then one of them assembles its blocks into a local
copy. A folder is a view of such copies under their real names, which each call makes for itself.
"""

import contextlib
import errno
import fnmatch
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from warmfs.cache.disk import PAGE_BYTES, Claimant, DiskObject, DiskTier, Hold, view_bytes
from warmfs.client.namespace.glob import Place, Purpose, Selector
from warmfs.client.read.checker import Checker
from warmfs.client.read.lookup import look_up_to_keep
from warmfs.client.read.ranges import Policy, Source, read_ranges, retry_read
from warmfs.client.read.streams import Stream
from warmfs.client.read.verification import review
from warmfs.client.read.versions import REQUEST_BYTES
from warmfs.client.session import Session
from warmfs.client.transfer.prefetch import LookUp, check_disk, tree_to_keep, warm
from warmfs.errors import os_error
from warmfs.runtime.buffers import allocate
from warmfs.runtime.loop import run
from warmfs.runtime.parallel import blocking
from warmfs.runtime.slots import Slots
from warmfs.stores.base import ENDLESS, Entry
from warmfs.urls import ancestors_of, is_root, prefix_of

Patterns = str | Iterable[str] | None

_COPIES_AT_ONCE = 4  # That are being checked or assembled, each with a buffer and a few descriptors.
_MAX_NAME_BYTES = 255


class Choice(NamedTuple):
    """Which of a folder's files are wanted."""

    include: tuple[str, ...] | None
    exclude: tuple[str, ...]

    @classmethod
    def of(cls, include: Patterns, exclude: Patterns) -> Self | None:
        if include is None and exclude is None:
            return None
        return cls(None if include is None else _patterns(include), _patterns(exclude or ()))

    def takes(self, path: str) -> bool:
        paths = [path, *ancestors_of(path)]

        def matches(patterns: Sequence[str]) -> bool:
            return any(fnmatch.fnmatchcase(each, pattern) for pattern in patterns for each in paths)

        return (self.include is None or matches(self.include)) and not matches(self.exclude)


@contextlib.contextmanager
def local_path(
    session: Session, place: Place, include: Patterns, exclude: Patterns, pinned: LookUp | None = None
) -> Iterator[str]:
    """With `pinned`, the place is a file, and that finds its version."""
    if session.disk is None:
        raise ValueError("local_path needs a disk cache: give cache_dir, and cache_dir_bytes above 0")
    if is_root(place.name):
        raise ValueError("local_path was given an empty path or the root, which would mean the whole store")
    choice = Choice.of(include, exclude)
    with contextlib.closing(Hold(session.disk.pins)) as hold:
        yield run(_LocalPath(session, session.disk, hold, pinned).get(place, choice))


class _LocalPath:
    """One call. What it gives lasts for as long as its `hold` is open."""

    def __init__(self, session: Session, tier: DiskTier, hold: Hold, pinned: LookUp | None) -> None:
        self._session = session
        self._tier = tier
        self._hold = hold
        self._pinned = pinned
        self._url = session.store.url
        self._blocking = Slots(_COPIES_AT_ONCE).blocking

    async def get(self, place: Place, choice: Choice | None) -> str:
        url = self._url(place.name)
        try:
            if self._pinned:
                return (await retry_read(lambda: self._file(place.name)))[0]
            is_folder = choice is not None or await self._is_known_as_folder(place)
            path = None if is_folder else await self._file_unless_folder(place.name)
            return path or await self._folder(place.name, choice or Choice(None, ()))
        except OSError as error:
            if error.errno == errno.ENOSPC and error.filename != url:
                cause = f"There is no room in cache_dir. {error.strerror}"
                raise os_error(errno.ENOSPC, url, cause) from None
            raise

    async def _is_known_as_folder(self, place: Place) -> bool:
        """Offline too, where asking for the file first would fail."""
        tree, saved = self._session.tree, self._session.offline
        if place.has_slash:
            return await tree.visible_directory(place.name) is not None
        file = saved and tree.trusted_stat(place.name)
        found = saved and not (file and file.size) and saved.directory(place.name)
        return bool(found and found.entries)

    async def _file_unless_folder(self, name: str) -> str | None:
        """An empty file may be a folder's placeholder, unless it is one that must work offline."""
        session = self._session
        may_list = session.store.limits.has_listings and not (session.offline and session.offline.stat(name))
        try:
            path, _ = await retry_read(lambda: self._file(name))
        except (IsADirectoryError, PermissionError) as error:
            if error.filename != self._url(name):
                raise
            if isinstance(error, PermissionError):  # Credentials for one prefix may list it, and not read it.
                await self._session.tree.directory_instead(name, error)
            return None
        if os.path.getsize(path) or not (may_list and await session.fresh_tree.visible_directory(name)):
            return path
        if session.offline and session.offline.stat(name):  # Saved just now, it would hide the folder.
            session.offline.note_stat(name, None)
        return None

    async def _file(self, name: str) -> tuple[str, bool]:
        """The path of the current version, and whether that is cached and not a private copy."""
        session, tier, hold = self._session, self._tier, self._hold
        was_prefetched = session.offline and session.offline.stat(name)  # Then it must work offline.
        with contextlib.ExitStack() as cleanup:
            finding = self._pinned(name) if self._pinned else look_up_to_keep(session, name)
            source = (lookup := cleanup.enter_context(await finding)).source
            cleanup.callback(source.close)
            self._check_room(name, source.entry.size, source.entry.size)
            disk = source.disk
            if disk is None:
                lookup.close()
                copy = session.store.naming.base_name(name), _chunks(source), hold.resources
                return await self._blocking(tier.uncached_copy, *copy), False
            if not isinstance(source, Stream):
                review(source)
            if not lookup.download and (path := await self._pin(disk)):
                return path, True
            check_folder = tier.watch_writes()
            if not (was_prefetched and source.entry.size > 0 and disk.has(0, source.entry.size)):
                await warm(lookup, ENDLESS, lambda size: None)  # With every process that wants it.
            check_folder()
        with contextlib.closing(source), contextlib.closing(Claimant(tier.claims)) as claimant:
            while not claimant.take(disk.sums_name):
                await tier.claims.wait(disk.sums_name, math.inf)
                if path := await self._pin(disk):
                    return path, True
            disk.is_assembling = True
            path = await self._pin(disk)
            return path or await self._blocking(disk.assemble_local_copy, _chunks(source), hold), True

    async def _pin(self, disk: DiskObject) -> str | None:
        if not self._tier.is_present(disk.sums_name):
            return None
        if 0 <= disk.size <= PAGE_BYTES:  # Checking it takes less than handing it to another thread.
            return disk.pin_local_copy(self._hold)
        return await self._blocking(disk.pin_local_copy, self._hold)

    async def _folder(self, name: str, choice: Choice) -> str:
        session, check_folder = self._session, self._tier.watch_writes()
        selector = Selector(tree_to_keep(session), Purpose.PREFETCHING, recursive=True)
        (selection,) = await selector.select([Place(name, has_slash=True, is_literal=True)])
        check_folder()
        directories, files = self._layout(name, selection.entries, choice)
        await blocking(self._check_folder_room, name, directories, files)
        top = session.store.naming.base_name(name)
        view = self._hold.make_view(top if _is_plain(top) else "folder", directories, files)

        async def add(path: str) -> None:
            try:
                copy, is_cached = await retry_read(lambda: self._file(files[path].name))
            except FileNotFoundError as error:
                if error.filename == self._url(files[path].name):
                    return  # It was deleted since the listing.
                raise
            (os.link if is_cached else os.symlink)(copy, f"{view}/{path}")

        await session.each(add, sorted(files, key=lambda path: -files[path].size))
        return view

    def _layout(self, name: str, entries: list[Entry], choice: Choice) -> tuple[set[str], dict[str, Entry]]:
        """The directories and the files, by their paths in the folder. A listing's names are not trusted."""
        prefix = prefix_of(name)
        chosen = [(entry.name.removeprefix(prefix), entry) for entry in entries if entry.name != name]
        chosen = [(path, entry) for path, entry in chosen if choice.takes(path)]
        files = {path: entry for path, entry in chosen if not entry.is_directory}
        empty = [path for path, entry in chosen if entry.is_directory and not entry.is_implied]
        directories = {path for path in empty if all(map(_is_plain, path.split("/")))}
        directories.update([each for path in (*files, *directories) for each in ancestors_of(path)])
        for path, entry in list(files.items()):
            if path in directories and not entry.size:  # It only marks the directory.
                del files[path]
            elif path in directories or not all(map(_is_plain, path.split("/"))):
                raise ValueError(
                    f"A local folder cannot hold {self._url(entry.name)!r} under its name; "
                    "leave it out with exclude="
                )
        if not files and choice.include is not None:
            raise os_error(errno.ENOENT, self._url(name), f"No file in it matches include={choice.include!r}")
        return directories, files

    def _check_folder_room(self, name: str, directories: set[str], files: dict[str, Entry]) -> None:
        """What it has already counts as used now, so that the rest does not evict it."""
        tier, sizes = self._tier, [max(entry.size, 0) for entry in files.values()]
        disks = filter(None, map(self._session.on_disk, files.values()))
        own = {inode for disk in disks for inode in disk.renew_local_copy()}
        needed = view_bytes(tier.folder, directories, files) + sum(map(tier.cost_of_copy, sizes))
        pinned = tier.pins.linked() if needed + tier.size() > tier.space.capacity else {}
        others = sum(cost for inode, cost in pinned.items() if inode not in own)
        self._check_room(name, sum(sizes), needed, others)
        check_disk(tier, needed, replacing=tier.size())

    def _check_room(self, name: str, size: int, needed: int, in_use: int = 0) -> None:
        tier = self._tier
        tier.space.follow_limit()
        if needed + in_use > tier.space.capacity:
            cause = f"Its {size:,} bytes do not fit in cache_dir_bytes ({tier.limit:,})"
            if needed <= tier.space.capacity:
                cause += f" beside the {in_use:,} that are in use"
            elif needed > size:
                cause += f", of which they would take {needed:,}"
            raise os_error(errno.ENOSPC, self._url(name), cause)


def _patterns(given: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(each, str) for each in patterns):
        raise TypeError(f"include and exclude take a pattern or a list of patterns, not {given!r}")
    return tuple(each.removeprefix("./").strip("/") for each in patterns)


def _is_plain(name: str) -> bool:
    """Whether a file can have that name, and it leads nowhere else."""
    return name not in ("", ".", "..") and "\0" not in name and len(os.fsencode(name)) <= _MAX_NAME_BYTES


def _chunks(source: Source) -> Iterator[memoryview]:
    """Each is valid until the next."""
    if isinstance(source, Stream):
        start = 0
        while data := run(source.read_span(slice(start, start + REQUEST_BYTES))):
            start += len(data)
            yield memoryview(data)
        return
    size, policy = source.entry.size, Policy(uses_ram=False, checker=Checker(source, reads_all=True))
    buffer = allocate(min(size, REQUEST_BYTES * (1 if source.disk else 8)))  # Without blocks, it is one read.
    for start in range(0, size, len(buffer) or 1):
        chunk = buffer[: size - start]
        run(read_ranges(source, [(start, start + len(chunk))], [chunk], policy))
        yield chunk
