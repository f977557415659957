"""Listing many small directories with few requests.

One recursive listing of a stem, the start that some siblings' names share, brings all that lies in them. The
caller knows the siblings, so it lists no stem that covers one which it does not want. Only a listing that has
reached its end is used, so nothing depends on the order in which a store lists.
"""

import bisect
import contextlib
import functools
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from warmfs.client.namespace.offline import Answer
from warmfs.stores.base import Entry, Page, each_page, implied_directory
from warmfs.urls import ancestors_of, prefix_of

if TYPE_CHECKING:
    from warmfs.client.namespace.tree import Tree

PAGE = 1000  # The entries that a request brings, from most stores.
MIN_SAVED = 4  # The directories that a stem must hold for its listing to be worth a try.

_MAX_CHANGES = 10_000
_MIN_WANTED = 32
_LAST_CHARACTER = chr(0x10FFFF)


class Siblings:
    """What one directory holds. Each name is a key: that of a directory ends in a slash."""

    def __init__(self, prefix: str, entries: Iterable[Entry], wanted: Iterable[str]) -> None:
        """`entries` is all that starts with `prefix`, and `wanted` has the keys of some directories."""
        self._shortest = len(prefix)
        self._keys = sorted({entry.name + "/" * entry.is_directory for entry in entries} - {prefix})
        wanted = set(wanted)
        self._unwanted = [key for key in self._keys if key.endswith("/") and key not in wanted]
        self._wanted = sorted(wanted)
        self.refused: set[str] = set()  # Stems that held too much.

    def stem(self, key: str, size: float, most: float) -> tuple[str, int]:
        """The shortest stem of `key` with `most` entries, at `size` a directory, and its directories.

        At least half of them come from `key` on. The count is 0 if there is no such stem.
        """
        for length in range(self._shortest, len(key) + 1):
            stem = key[:length]
            count = _count(self._wanted, stem, stem)
            if count * size + _count(self._keys, stem, stem) - count > most or stem in self.refused:
                continue
            if not _count(self._unwanted, stem, stem) and 2 * _count(self._wanted, key, stem) >= count:
                return key if count == 1 else stem, count
        return key, 0

    def refuse(self, stem: str, key: str) -> None:
        """Also the longer stems of `key` that hold the same directories."""
        count = _count(self._wanted, stem, stem)
        longer = (key[:length] for length in range(self._shortest, len(key) + 1))
        self.refused.update(each for each in longer if _count(self._wanted, each, each) >= count)


class Lookahead:
    """Listings that were made before they were needed, by prefix. This process's own changes void them."""

    def __init__(self, tree: "Tree", max_age: float = math.inf) -> None:
        self._tree = tree
        self._max_age = max_age
        self._listings: dict[str, Answer] = {}
        self._changed: set[str] = set()
        self._is_void = False
        self._listed_at = 0.0
        tree.lookaheads[id(self)] = weakref.ref(self)
        weakref.finalize(self, tree.lookaheads.pop, id(self), None)

    def __contains__(self, prefix: str) -> bool:
        return prefix in self._listings and not self.is_outdated

    @property
    def is_outdated(self) -> bool:
        return self._is_void or abs(self._tree.clock.now_seconds() - self._listed_at) >= self._max_age

    def take(self, prefix: str, *, recursive: bool) -> Answer | None:
        found = self._listings.pop(prefix, None)
        if not found or prefix in self._changed or self.is_outdated:
            return None
        entries = list(found.entries)
        below = {entry.name + "/" for entry in entries if entry.is_directory} - {prefix} if recursive else ()
        for other in below:
            if not (inner := self.take(other, recursive=True)):
                return None
            entries += inner.entries
        return found._replace(entries=tuple(entries))

    def forget(self, name: str, *, under: bool) -> None:
        if under or len(self._changed) > _MAX_CHANGES:
            self._is_void = True
        else:
            self._changed.update(map(prefix_of, (name, *ancestors_of(name))))

    async def fetch(self, stem: str, most: float) -> bool:
        """False if it has far more than `most` entries, or fails. Each directory then answers for itself."""
        tree, pages = self._tree, list[Page]()
        asked_at, count = tree.clock.now_seconds(), 0

        def take(page: Page) -> bool:
            nonlocal count
            pages.append(page)
            count += max(len(page.entries), PAGE)
            return count > most

        with contextlib.suppress(OSError):
            await each_page(functools.partial(tree.page, stem, recursive=True), tree.store.url(stem), take)
            if pages[-1].next_token is None:
                entries = itertools.chain.from_iterable(page.entries for page in pages)
                for prefix, listed in _by_directory(entries, stem).items():
                    self._listings[prefix] = Answer(asked_at, 0, tuple(listed))
                self._listed_at = tree.clock.now_seconds()
                return True
        return False

    def size_of(self, prefix: str) -> int:
        return sum(len(found.entries) for key, found in self._listings.items() if key.startswith(prefix))


def has_cheap_recursion(tree: "Tree", prefix: str) -> bool:
    """Real folders are listed one by one anyway, and no listing spans buckets. `prefetch` saves its own."""
    is_prefetching = tree.offline and tree.offline.is_prefetching
    return "/" in prefix and not tree.store.limits.has_folders and not is_prefetching


async def list_together(
    tree: "Tree", prefix: str, entries: Sequence[Entry], wanted: Sequence[str], ahead: Lookahead | None
) -> Lookahead | None:
    """For a caller that will list all the `wanted` among `entries`. Three of them show how large they are."""
    if len(wanted) < _MIN_WANTED or not has_cheap_recursion(tree, prefix) or (ahead and wanted[0] in ahead):
        return ahead
    wanted = sorted(set(wanted))
    samples, ahead = [wanted[0], wanted[len(wanted) // 2], wanted[-1]], Lookahead(tree)
    if tree.has_listing(samples[1]) or not all(await tree.each(lambda key: ahead.fetch(key, PAGE), samples)):
        return ahead
    size, siblings = max(1, *map(ahead.size_of, samples)), Siblings(prefix, entries, wanted)
    stems: list[str] = []
    for key in wanted if size * MIN_SAVED <= PAGE else ():
        if not (stems and key.startswith(stems[-1])):
            stem, count = siblings.stem(key, size, 4 * PAGE)
            stems += [stem] * (count >= MIN_SAVED)
    await tree.each(lambda stem: ahead.fetch(stem, 8 * PAGE), stems)
    return ahead


def _count(keys: Sequence[str], start: str, stem: str) -> int:
    """Of the keys from `start` on that have the stem."""
    return bisect.bisect_right(keys, stem + _LAST_CHARACTER) - bisect.bisect_left(keys, start)


def _by_directory(entries: Iterable[Entry], stem: str) -> dict[str, list[Entry]]:
    """From a recursive listing, those that are not: one for each directory that lies wholly under `stem`."""
    listings: dict[str, list[Entry]] = defaultdict(list)
    known: set[str] = set()  # The directories that their parents' listings have.
    for entry in entries:
        if entry.is_directory:
            prefix = entry.name + "/"
            listings[prefix].append(entry)
            if entry.version:  # Other markers show only in their own listing.
                listings[entry.name[: entry.name.rfind("/") + 1]].append(entry)
        else:
            listings[prefix := entry.name[: entry.name.rfind("/") + 1]].append(entry)
        while len(prefix) > len(stem) and prefix not in known:
            known.add(prefix)
            name, prefix = prefix[:-1], prefix[: prefix.rfind("/", 0, -1) + 1]
            listings[prefix].append(implied_directory(name))
    return {prefix: listed for prefix, listed in listings.items() if prefix.startswith(stem)}
