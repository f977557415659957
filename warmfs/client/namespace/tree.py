"""A store's flat names seen as files and directories, through the metadata cache.

A directory exists if it has a marker or anything lies under it. Where a file and a directory share a name,
the name means the file, except to a listing or with a slash after it. An answer comes from memory if it is
younger than `metadata_ttl`, else from the offline metadata on disk, and else from the store.
"""

import contextlib
import errno
import functools
import itertools
import os
import weakref
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from warmfs.cache.metadata import MetadataCache, Ticket
from warmfs.client.namespace.offline import Answer, OfflineMetadata
from warmfs.client.namespace.siblings import Lookahead, list_together
from warmfs.errors import MISSING, is_refusal, os_error
from warmfs.options import Options
from warmfs.runtime.loop import Work
from warmfs.runtime.parallel import gather
from warmfs.stores.base import Entry, Page, Store, all_entries, each_page, first_entries, implied_directory
from warmfs.urls import ancestors_of, directory_of, is_root, parent_of, prefix_of

T = TypeVar("T")
R = TypeVar("R")

_NO_TICKET = Ticket(0, 0)
_NAMES_PER_PAGE = 16  # One page of a listing costs about as much as this many stats.


class Tree:
    """Without a `ttl` it caches nothing, and every answer is fresh."""

    def __init__(
        self, store: Store, options: Options, ttl: float = 0, offline: OfflineMetadata | None = None
    ) -> None:
        self.store = store
        self.offline = offline
        self.clock = options.clock
        self.lookaheads: dict[int, weakref.ref[Lookahead]] = {}  # Those in use, which must hear of changes.
        self._saves_to = offline if offline and offline.is_prefetching else None
        self._concurrency = options.concurrency
        self._is_cached = ttl > 0
        # A stat shows that these credentials may read the file. A listing does not, so they are kept apart.
        self._stats = MetadataCache[Entry](ttl, options.clock)
        self._listed = MetadataCache[Entry](ttl, options.clock)
        self._listings = {recursive: MetadataCache[Entry](ttl, options.clock) for recursive in (False, True)}

    def each(self, function: Callable[[T], Awaitable[R]], items: Sequence[T]) -> Work[list[R]]:
        return gather(function, items, self._concurrency)

    # Files and directories by name

    async def info(self, name: str, *, has_slash: bool = False, or_directory: bool = True) -> Entry:
        """With a slash, the name means the file only if there is no directory.

        Without `or_directory`, no request is spent on telling a directory from nothing.
        """
        if has_slash:
            entry = await self.info(name)
            return entry if entry.is_directory else await self.visible_directory(name) or entry
        if found := self._trusted_info(name):
            return found
        try:
            return await self.fresh_stat(name)
        except FileNotFoundError as error:
            if self.offline:
                self.offline.note_stat(name, None)
            if not or_directory:
                raise
            return await self.directory_instead(name, error)
        except PermissionError as error:  # Credentials for one prefix may list it, and not stat it.
            return await self.directory_instead(name, error)

    async def info_many(self, names: Sequence[str]) -> list[Entry | OSError]:
        """Many names in one directory are looked up in its listing, as far as that saves requests."""
        listed = await self._find_in_listings(names, directories=False)

        async def look_up(name: str) -> Entry | OSError:
            try:
                return listed.get(name) or await self.info(name)
            except (*MISSING, PermissionError) as error:
                return error

        return await self.each(look_up, names)

    def trusted_stat(self, name: str, *, keep: bool = True) -> Entry | None:
        """`keep` says whether one that was saved on disk is then kept in memory."""
        if not self._is_cached:
            return None
        found = self._stats.get(name)
        if not found and keep:
            found = self._recall(self._stats, name, OfflineMetadata.stat)
        elif not found and self.offline and (saved := self.offline.stat(name)):
            found = saved.entries
        return found[0] if found else None

    async def fresh_stat(self, name: str) -> Entry:
        ticket, asked = self.ticket(), self._saves_to and self._saves_to.now()
        entry = await self.store.stat(name)
        self.note_stat(ticket, entry)
        if self._saves_to and asked and entry.is_directory:  # A file's stat is saved with its bytes.
            self._saves_to.save_stat(asked, entry)
        return entry

    async def directory(self, name: str) -> Entry | None:
        if is_root(name):
            return implied_directory(name)
        if (found := self._listed.get(name)) and found[0].is_directory:
            return found[0]
        if (recalled := self._recall(self._listed, name, OfflineMetadata.directory)) is not None:
            return next(iter(recalled), None)
        ticket, prefix = self._listed.ticket(), prefix_of(name)
        fetch = functools.partial(self.page, prefix, first_limit=1)
        if entries := await first_entries(fetch, self.store.url(prefix)):
            directory = next((entry for entry in entries if entry.name == name), implied_directory(name))
            self._listed.put(ticket, [(name, (directory,))])
            return directory
        if self.offline:
            self.offline.note_no_directory(name)
        return None

    async def visible_directory(self, name: str) -> Entry | None:
        """For writers, who may be allowed to write and not to list. Bad credentials still raise."""
        try:
            return await self.directory(name)
        except PermissionError as error:
            if not is_refusal(error):
                raise
            return None

    async def visible_directories(self, names: Sequence[str]) -> dict[str, Entry | None]:
        listed = await self._find_in_listings(names, directories=True)
        unknown = [name for name in names if name not in listed]
        return listed | dict(zip(unknown, await self.each(self.visible_directory, unknown), strict=True))

    async def is_directory(self, name: str) -> bool:
        """Asked before a write. It also finds a missing bucket or bad credentials before the work is done."""
        return await self.visible_directory(name) is not None and (await self.info(name)).is_directory

    async def directory_instead(self, name: str, error: OSError) -> Entry:
        """After a stat or read failed with `error`: the directory of that name, or else the error."""
        try:
            if directory := await self.directory(name):
                return directory
        except PermissionError as refusal:
            if self.store.naming.is_bucket(name):  # Only a listing can tell that one is missing.
                raise
            raise error from refusal  # The cause is the error for a caller who has asked for a directory.
        raise error

    # Listings

    async def listing(
        self, prefix: str, *, recursive: bool = False, ahead: Lookahead | None = None
    ) -> tuple[Entry, ...]:
        cache = self._listings[recursive]
        if found := cache.get(prefix):
            return found
        tickets = [cache.ticket(), self._listed.ticket()]
        if self.offline and (answer := self.offline.listing(prefix, recursive=recursive)):
            tickets = [ticket._replace(asked_at=answer.asked_at) for ticket in tickets]
            entries = answer.entries
        elif ahead and (answer := ahead.take(prefix, recursive=recursive)):
            tickets = [ticket._replace(asked_at=answer.asked_at) for ticket in tickets]
            entries = merge_directories(answer.entries)
        else:
            asked = self._saves_to and self._saves_to.now()
            fetch = functools.partial(self.page, prefix, recursive=recursive)
            entries = merge_directories(await all_entries(fetch, self.store.url(prefix)))
            if self._saves_to and asked:
                complete = _with_implied(entries, directory_of(prefix)) if recursive else entries
                self._saves_to.save_listing(asked, prefix, complete, recursive=recursive)
        cache.put(tickets[0], [(prefix, entries)])
        if self._is_cached:
            files_last = sorted(entries, key=lambda entry: not entry.is_directory)
            self._listed.put(tickets[1], ((entry.name, (entry,)) for entry in files_last))
        return entries

    def has_listing(self, prefix: str) -> bool:
        """Whether a listing of it is cached."""
        if any(cache.get(prefix) for cache in self._listings.values()):
            return True
        return bool(self.offline and self.offline.listing(prefix, recursive=False))

    async def children(self, name: str, ahead: Lookahead | None = None) -> list[Entry] | None:
        """In order of name; None if there is no such directory."""
        entries = await self.listing(prefix_of(name), ahead=ahead)
        if not entries and not is_root(name):
            return None
        return sorted((entry for entry in entries if entry.name != name), key=_by_name)

    async def find(
        self, prefix: str, maxdepth: int | None = None, ahead: Lookahead | None = None
    ) -> list[Entry]:
        """All that starts with `prefix`, and its directory, in order of name. Nothing if there is none."""
        return _with_implied(await self._descend(prefix, maxdepth, ahead), directory_of(prefix))

    # Keeping the caches true

    def ticket(self) -> Ticket:
        """Take one before a request whose reply will go to `note_stat`."""
        return self._stats.ticket() if self._is_cached else _NO_TICKET

    def note_stat(self, ticket: Ticket, entry: Entry) -> None:
        if self.offline:
            self.offline.note_stat(entry.name, entry)
        if self._is_cached:
            self._stats.put(ticket, [(entry.name, (entry,))])

    def note_missing(self, name: str) -> None:
        if self.offline:
            self.offline.note_stat(name, None)
        self._forget_in_memory(name)

    def forget_stat(self, name: str) -> None:
        self._stats.forget([name])

    def forget(self, name: str) -> None:
        """After a write or delete: forget the name, and whatever may list it or exist because of it."""
        if self.offline:
            self.offline.forget(name)
        if self.lookaheads:
            self._forget_ahead(name, under=False)
        self._forget_in_memory(name)

    def forget_under(self, name: str) -> None:
        self._forget_ahead(name, under=True)
        if self._is_cached:
            if self.offline:
                self.offline.forget_under(name)
            self.forget(name)
            for cache in (self._stats, self._listed, *self._listings.values()):
                cache.forget_under(prefix_of(name))

    def _forget_ahead(self, name: str, *, under: bool) -> None:
        for reference in self.lookaheads.copy().values():
            if ahead := reference():
                ahead.forget(name, under=under)

    def _forget_in_memory(self, name: str) -> None:
        if self._is_cached:
            for cache in (self._stats, self._listed):
                cache.forget([name, *ancestors_of(name)])
            for cache in self._listings.values():
                cache.forget((name + "/")[:length] for length in range(len(name) + 2))

    def _trusted_info(self, name: str) -> Entry | None:
        if not self._is_cached:
            return None
        found = (
            self._stats.get(name)
            or self._listed.get(name)
            or self._recall(self._stats, name, OfflineMetadata.stat)
            or self._recall(self._listed, name, OfflineMetadata.directory)
        )
        return found[0] if found else None

    def _recall(
        self, cache: MetadataCache[Entry], name: str, ask: Callable[[OfflineMetadata, str], Answer | None]
    ) -> tuple[Entry, ...] | None:
        """Bring an answer from the offline metadata into `cache`, with the age that it has."""
        if not self.offline or not self._is_cached:
            return None
        ticket = cache.ticket()
        if answer := ask(self.offline, name):
            cache.put(ticket._replace(asked_at=answer.asked_at), [(name, answer.entries)])
        return answer.entries if answer else None

    async def _descend(
        self, prefix: str, maxdepth: int | None, ahead: Lookahead | None = None
    ) -> list[Entry]:
        if maxdepth is None and "/" in prefix:  # No one listing spans buckets.
            return list(await self.listing(prefix, recursive=True, ahead=ahead))
        entries = list(await self.listing(prefix, ahead=ahead))
        if maxdepth != 1:
            below = [prefix_of(entry.name) for entry in entries if entry.is_real_directory]
            below, depth = [other for other in below if other != prefix], maxdepth and maxdepth - 1
            ahead = await list_together(self, prefix, entries, below, ahead)
            for found in await self.each(lambda other: self._descend(other, depth, ahead), below):
                entries += found
        return entries

    async def _find_in_listings(self, names: Sequence[str], *, directories: bool) -> dict[str, Entry | None]:
        """The files, or the directories, among many siblings. None says that a whole listing had none."""
        found: dict[str, Entry | None] = {}

        async def search(siblings: list[str]) -> None:
            prefix, wanted, pages = os.path.commonprefix(siblings), set(siblings), itertools.count(1)  # noqa: RUF071

            def take(page: Page) -> bool:
                for entry in page.entries:
                    if entry.name in wanted and entry.is_directory == directories:
                        found[entry.name] = entry
                if page.next_token is None:
                    found.update(dict.fromkeys(wanted - found.keys()))
                return next(pages) >= len(siblings) // _NAMES_PER_PAGE or wanted <= found.keys()

            with contextlib.suppress(*MISSING, PermissionError):  # Each stat will answer for itself.
                await each_page(functools.partial(self.page, prefix), self.store.url(prefix), take)

        by_parent = defaultdict(list)
        for name in names:
            if not self._trusted_info(name):
                by_parent[parent_of(name)].append(name)
        await self.each(search, [group for group in by_parent.values() if len(group) >= _NAMES_PER_PAGE])
        return found

    async def page(
        self, prefix: str, token: str | None, *, recursive: bool = False, first_limit: int | None = None
    ) -> Page:
        limit = first_limit if token is None else None
        page = await self.store.list_page(prefix, recursive=recursive, token=token, limit=limit)
        check_within_prefix(self.store, prefix, page)
        return page


def check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise ValueError("maxdepth must be at least 1")


def _by_name(entry: Entry) -> tuple[str, bool]:
    return entry.name, not entry.is_directory


def merge_directories(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """Keep one entry of a directory that comes more than once, with all that is said about it."""
    files: list[Entry] = []
    directories: dict[str, Entry] = {}
    for entry in entries:
        if not entry.is_directory:
            files.append(entry)
        elif (other := directories.setdefault(entry.name, entry)) is not entry:
            fuller = entry if other.is_implied or entry.version else other
            has_temp_files = entry.has_temp_files or other.has_temp_files
            directories[entry.name] = fuller._replace(has_temp_files=has_temp_files)
    return *files, *directories.values()


def _with_implied(entries: Sequence[Entry], top: str) -> list[Entry]:
    """The entries in order of name, with each directory up to `top` once, even if it is only implied."""
    files = [entry for entry in entries if not entry.is_directory]
    directories = {entry.name: entry for entry in merge_directories(entries) if entry.is_directory}
    for entry in entries:
        name = parent_of(entry.name)
        while name not in directories and len(name) >= len(top):
            directories[name] = implied_directory(name)
            name = parent_of(name)
    return sorted([*files, *directories.values()], key=_by_name)


def check_within_prefix(store: Store, prefix: str, page: Page) -> None:
    """What a server lists beyond the prefix would otherwise be copied, or deleted, with the rest."""
    # A temporary file, which is hidden, is listed as the directory that holds it.
    directory = prefix.rpartition("/")[0].rstrip("/")
    for entry in page.entries:
        if entry.name.startswith(prefix):
            continue
        if not entry.is_directory or entry.name.rstrip("/") != directory:
            cause = f"The server listed {store.url(entry.name)!r}, which lies outside what was asked for"
            raise os_error(errno.EIO, store.url(prefix), cause)
