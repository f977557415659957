"""Listing very many files: in parallel, and a page at a time, so that the caller need not hold them all.

Each page of a listing names the next, so one listing is one request after another. Where a store can start
after any name, the names still to come are cut into ranges, at places guessed from the latest page. Elsewhere
large directories are listed side by side.
"""

import errno
import functools
import os
import string
from collections.abc import Callable, Sequence
from itertools import pairwise

from warmfs.client.namespace.tree import check_within_prefix
from warmfs.errors import os_error
from warmfs.runtime.parallel import gather
from warmfs.stores.base import Entry, Page, Store, SupportsListingAfter, each_page
from warmfs.urls import ancestors_of, prefix_of

Take = Callable[[list[Entry]], object]

_MAX_RANGES = 32  # At once. Parsing so many pages takes as long as waiting for the next.
# A cut costs one request at most. After the first few, there is one for every so many pages.
_FREE_CUTS, _PAGES_PER_CUT = 24, 4
_MIN_FILES_PER_DIRECTORY = 100  # For a directory to be worth a listing of its own.
_MAX_NESTED_LINKS = 16
_ALPHABETS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)


class _Disorder(Exception):
    """The server does not list in order of name, so its ranges could leave files out."""


async def scan(
    store: Store,
    prefix: str,
    take: Take,
    *,
    recursive: bool,
    concurrency: int,
    directories: bool = False,
    on_restart: Callable[[], object] = bool,
) -> None:
    """Pass `take` the files whose names start with `prefix`, fresh and in any order. Links are entered.

    A file comes twice only if the server turns out to list in an order of its own, and the scan starts over.
    `directories` adds those that the store lists, which may come any number of times.
    """
    take_directories = take if directories else None
    if not isinstance(store, SupportsListingAfter):
        await _Directories(store, take, take_directories, recursive, concurrency).scan(prefix)
        return
    try:
        await _Ranges(store, prefix, take, take_directories, recursive, min(concurrency, _MAX_RANGES)).scan(
            "", None
        )
    except _Disorder:
        on_restart()
        await _Ranges(store, prefix, take, take_directories, recursive, 1).scan("", None)


async def list_from(
    store: Store, prefix: str, after: str, *, recursive: bool, most_pages: float
) -> list[Entry] | None:
    """One listing, which skips the names up to `after` if the store can. None if it has too many pages."""
    pages: list[Page] = []

    async def fetch(token: str | None) -> Page:
        if after and isinstance(store, SupportsListingAfter):
            return await store.list_after(prefix, after, recursive=recursive, token=token)
        return await store.list_page(prefix, recursive=recursive, token=token)

    def take(page: Page) -> bool:
        check_within_prefix(store, prefix, page)
        pages.append(page)
        return len(pages) >= most_pages

    await each_page(fetch, store.url(prefix), take)
    return None if pages[-1].next_token else [entry for page in pages for entry in page.entries]


class _Ranges:
    def __init__(
        self, store: Store, prefix: str, take: Take, take_directories: Take | None, recursive: bool, most: int
    ) -> None:
        self._store = store
        self._prefix = prefix
        self._take = take
        self._take_directories = take_directories
        self._recursive = recursive
        self._idle = most - 1  # How many more ranges may run.
        self._pages = self._cuts = 0
        self._is_cut = False

    async def scan(self, after: str, until: str | None) -> None:
        """The names above `after`, up to and with `until`."""
        reached, cuts = after, list[str]()

        def take(page: Page) -> bool:
            nonlocal reached
            files = _files(page)
            if self._take_directories:
                self._take_directories([entry for entry in page.entries if entry.is_directory])
            names = [file.name for file in files]
            if any(one > other for one, other in pairwise([reached, *names])):
                if self._is_cut:
                    raise _Disorder
                self._idle = 0
            if wanted := [file for file in files if after < file.name and not (until and file.name > until)]:
                self._take(wanted)
                self._pages += 1
                reached = names[-1]
            if until and names and names[-1] >= until:
                return True
            if wanted and page.next_token and self._pages > 1:
                cuts.extend(self._cut(names, until))
            return bool(cuts)

        await each_page(functools.partial(self._page, after), self._store.url(self._prefix), take)
        if cuts:
            ranges: list[tuple[str, str | None]] = [*zip([reached, *cuts], [*cuts, until], strict=True)]
            await gather(lambda each: self.scan(*each), ranges, len(ranges))
        else:
            self._idle += 1

    def _cut(self, names: Sequence[str], until: str | None) -> list[str]:
        most = min(self._idle, _FREE_CUTS + self._pages // _PAGES_PER_CUT - self._cuts)
        cuts = _guess_cuts(names, until, len(self._prefix))[:most] if most > 0 else []
        self._idle -= len(cuts)
        self._cuts += len(cuts)
        self._is_cut |= bool(cuts)
        return sorted(cuts)

    async def _page(self, after: str, token: str | None) -> Page:
        store = self._store
        assert isinstance(store, SupportsListingAfter)
        page = await store.list_after(
            self._prefix,
            after,
            recursive=self._recursive,
            token=token,
            directories=bool(self._take_directories),
        )
        check_within_prefix(store, self._prefix, page)
        self._cuts -= bool(after) and not (token or page.entries)  # A guess past the end costs little.
        return page


def _guess_cuts(names: Sequence[str], until: str | None, fixed: int) -> list[str]:
    """Names between a page's last and `until`, the farthest first.

    The names of the page share their start. Each character of that may be a counter with further to go, so
    each gives a cut halfway through the values that it has left.
    """
    last, shared = names[-1], len(os.path.commonprefix([names[0], names[-1]]))  # noqa: RUF071
    seen = "".join(sorted({character for name in names for character in name[shared : shared + 2]}))
    cuts = []
    for place in range(fixed, shared):
        alphabet = next((each for each in (seen, *_ALPHABETS) if last[place] in each), "")
        if not alphabet and last[place].isalpha():  # Of another script, only the next letter is a fair guess.
            alphabet = chr(ord(last[place]) + 1)
        later = [last[:place] + character for character in alphabet if character > last[place]]
        if later := [name for name in later if until is None or name < until]:
            cuts.append(later[len(later) // 2])
    return cuts


class _Directories:
    def __init__(
        self, store: Store, take: Take, take_directories: Take | None, recursive: bool, concurrency: int
    ) -> None:
        self._store = store
        self._take = take
        self._take_directories = take_directories
        self._recursive = recursive
        self._concurrency = concurrency

    async def scan(self, prefix: str, nested_links: int = 0) -> None:
        links: list[Entry] = []
        below: set[str] = set()
        is_first, is_split = True, False

        def take(page: Page) -> bool:
            nonlocal is_first, is_split
            if is_first and self._recursive and page.next_token and _has_large_directories(page, prefix):
                is_split = True
                return True
            is_first = False
            if files := _files(page):
                self._take(files)
            if self._take_directories:
                self._take_directories([entry for entry in page.entries if entry.is_directory])
            directories = [e for e in page.entries if e.is_directory and e.name.startswith(prefix)]
            links.extend(entry for entry in directories if entry.is_link and self._recursive)
            below.update(prefix_of(entry.name) for entry in directories if is_split and not entry.is_link)
            return False

        url = self._store.url(prefix)
        await each_page(functools.partial(self._page, prefix, self._recursive), url, take)
        if is_split:
            is_first = False
            await each_page(functools.partial(self._page, prefix, False), url, take)
            await gather(self.scan, sorted(below - {prefix}), self._concurrency)
        for link in links:  # One at a time, so that a loop is met before its branches multiply.
            refuse_link_loop(self._store, link.name, nested_links)
            await self.scan(prefix_of(link.name), nested_links + 1)

    async def _page(self, prefix: str, recursive: bool, token: str | None) -> Page:
        page = await self._store.list_page(prefix, recursive=recursive, token=token)
        check_within_prefix(self._store, prefix, page)
        return page


def refuse_link_loop(store: Store, link: str, nesting: int) -> None:
    """The count ends a loop where the store cannot tell where a link leads. macOS gives up at 32."""
    above = (*ancestors_of(link), "/")
    if nesting == _MAX_NESTED_LINKS or any(store.naming.is_same_place(link, each) for each in above):
        cause = "This link leads back to a directory that holds it; remove it, or name the rest"
        raise os_error(errno.ELOOP, store.url(link), cause)


def _has_large_directories(page: Page, prefix: str) -> bool:
    inside = [file.name[len(prefix) :].partition("/") for file in _files(page)]
    nested = [directory for directory, slash, _ in inside if slash]
    return len(nested) >= _MIN_FILES_PER_DIRECTORY * max(len(set(nested)), 1)


def _files(page: Page) -> list[Entry]:
    return [entry for entry in page.entries if not entry.is_directory]
