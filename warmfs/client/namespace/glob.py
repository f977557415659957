"""Glob patterns, and what the paths given to a bulk call stand for.

`glob` matches a pattern a level at a time, so that only what could match is listed. `Selector` looks each
path up as a name first, and takes it for a pattern only if nothing has that name.
"""

import contextlib
import enum
import errno
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from warmfs.client.namespace.scan import refuse_link_loop
from warmfs.client.namespace.siblings import Lookahead, list_together
from warmfs.client.namespace.tree import Tree, check_depth
from warmfs.errors import MISSING, is_refusal, os_error
from warmfs.stores.base import Entry, SupportsPosix
from warmfs.urls import ancestors_of, directory_of, is_root, prefix_of, url_of

_FIXED_START = re.compile(r"[^*?[]*")


class Place(NamedTuple):
    """A path as the user gave it: its name in the store, and whether it ended in a slash or a dot."""

    name: str
    has_slash: bool
    is_literal: bool = False  # Never a pattern, even if nothing has the name.

    @classmethod
    def of(cls, path: object, name: str) -> "Place":
        return cls(name, url_of(path).rpartition("/")[2] in ("", ".", ".."))


class Purpose(enum.Enum):
    """What will be done with the files, which decides whether links to directories are entered."""

    NAMING = enum.auto()  # As in a shell, all wildcards but `**` enter them. The caller may go on to delete.
    READING = enum.auto()  # All are entered.
    PREFETCHING = enum.auto()  # As reading, but only an empty file is taken for a possible placeholder.
    MOVING = enum.auto()  # None is entered, here and for deleting.
    DELETING = enum.auto()

    @property
    def deletes(self) -> bool:
        return self in (Purpose.MOVING, Purpose.DELETING)


class Selection(NamedTuple):
    name: str
    named: Entry | None  # None for a pattern. Of a file and a directory that are both meant, the directory.
    entries: list[Entry]  # What was named or matched and, if the call is recursive, what lies under it.
    top: str = ""  # The directory under which a pattern's matches lie.


async def glob(
    tree: Tree,
    pattern: str,
    maxdepth: int | None = None,
    *,
    prefix: str = "",
    has_slash: bool = False,
    purpose: Purpose = Purpose.NAMING,
) -> list[Entry]:
    """The matches under `prefix`, whose own characters are plain, in order of name and directories first.

    `maxdepth` limits how far a `**` reaches, and a slash asks for directories only.
    """
    check_depth(maxdepth)
    found = {}
    if prefix or tree.store.naming.is_pattern(pattern):
        matches = _compiled(pattern).match
        slash = "/" if pattern.endswith("/**") else ""  # `a/**` matches the directory `a` too.
        for entry in await _candidates(tree, prefix, pattern, maxdepth, purpose):
            if not is_root(entry.name) and matches(entry.name[len(prefix) :] + slash * entry.is_directory):
                found[entry.name, not entry.is_directory] = entry
    else:
        with contextlib.suppress(*MISSING):
            found[pattern, False] = await tree.info(pattern, has_slash=has_slash)
    return [found[key] for key in sorted(found) if found[key].is_directory or not has_slash]


def fixed_directory(pattern: str, prefix: str = "") -> str:
    """The directory under which all matches lie."""
    return directory_of(prefix + _FIXED_START.findall(pattern)[0])


@dataclass
class Selector:
    """Finds what the paths of one bulk call stand for.

    Where a file and a directory share a name, it means the directory if it ends in a slash, and otherwise
    the file, or both if the call is recursive.
    """

    tree: Tree
    purpose: Purpose
    recursive: bool = False
    maxdepth: int | None = None
    missing_ok: bool = False  # Or else a path that stands for nothing raises `FileNotFoundError`.

    async def select(self, places: Sequence[Place]) -> list[Selection]:
        check_depth(self.maxdepth)
        found = await self._look_up(places)
        is_prefetching = self.purpose is Purpose.PREFETCHING
        maybe_also_directories = [
            place.name
            for place, file in found.items()
            if isinstance(file, Entry)
            and not file.is_directory
            and (place.has_slash or (self.recursive and not (file.size and is_prefetching)))
        ]
        directories = await self.tree.visible_directories(maybe_also_directories)

        async def select_one(place: Place) -> Selection:
            if isinstance(entry := found[place], Entry):
                return await self._select_named(place, entry, directories.get(place.name))
            if self._may_delete_unseen(place, entry):
                return Selection(place.name, Entry(place.name), [Entry(place.name)])
            with contextlib.suppress(*(MISSING if self.missing_ok else ())):
                return await self._select_matches(place, entry)
            return Selection(place.name, None, [])

        return await self.tree.each(select_one, places)

    async def _look_up(self, places: Sequence[Place]) -> dict[Place, Entry | OSError]:
        """What each place is as a name."""
        tree = self.tree
        found: dict[Place, Entry | OSError] = {
            place: self._missing(place) for place in places if await self._is_prefetched_pattern(place)
        }
        asked = [place for place in places if place not in found]
        found.update(zip(asked, await tree.info_many([place.name for place in asked]), strict=True))

        async def list_instead(place: Place) -> None:
            same = (entry for entry in await tree.listing(place.name) if entry.name == place.name)
            found[place] = next(iter(same), self._missing(place))

        if self.purpose is Purpose.DELETING and self.recursive:  # It takes the right to list, not to read.
            refused = [place for place, e in found.items() if isinstance(e, OSError) and is_refusal(e)]
            await tree.each(list_instead, refused)
        return found

    async def _is_prefetched_pattern(self, place: Place) -> bool:
        """Whether the offline metadata shows, without the store, that it has matches and is no name."""
        tree, pattern = self.tree, place.name
        if place.is_literal or not tree.offline or not tree.store.naming.is_pattern(pattern):
            return False
        if tree.trusted_stat(pattern):  # Or each of many such names would load its whole directory's listing.
            return False
        fixed = _FIXED_START.findall(pattern)[0]
        literal = fixed + pattern[len(fixed) :].partition("/")[0]
        listed = tree.offline.listing(fixed, recursive=False)
        if not listed or any(entry.name == literal for entry in listed.entries):
            return False
        return bool(await glob(tree, pattern, self.maxdepth))

    def _may_delete_unseen(self, place: Place, error: OSError) -> bool:
        """The right to delete is granted apart from the rights to read and to list."""
        is_one_file = not (self.recursive or place.has_slash) and (place.is_literal or "*" not in place.name)
        return self.purpose is Purpose.DELETING and is_one_file and is_refusal(error)

    async def _select_named(self, place: Place, entry: Entry, directory: Entry | None) -> Selection:
        """`directory` is one that shares the name of the file `entry`."""
        name, store = place.name, self.tree.store
        if entry.is_directory:
            if self.purpose.deletes and isinstance(store, SupportsPosix):
                entry = await store.detect_link(entry)
            return Selection(name, entry, await self._with_contents(entry, self.maxdepth))
        if directory and (self.recursive or place.has_slash):
            entries = await self._with_contents(directory, self.maxdepth)
            return Selection(name, directory, entries if place.has_slash else [entry, *entries])
        if place.has_slash and (self.recursive or self.purpose.deletes):
            if self.missing_ok:
                return Selection(name, None, [])
            raise os_error(errno.ENOTDIR, store.url(name))
        return Selection(name, entry, [entry])

    async def _select_matches(self, place: Place, error: OSError) -> Selection:
        """Take a name for a pattern, after its lookup has failed with `error`."""
        tree, name, maxdepth, deletes = self.tree, place.name, self.maxdepth, self.purpose.deletes
        if place.is_literal or not tree.store.naming.is_pattern(name):
            is_unlisted = isinstance(error, MISSING) and isinstance(error.__cause__, PermissionError)
            raise (
                cast(OSError, error.__cause__)
                if is_unlisted and (self.recursive or place.has_slash)
                else error
            )
        if deletes and "*" not in name:  # Or deleting `img[1].png` twice would take `img1.png`.
            cause = "Nothing has this name, and only a pattern with * is expanded for deleting; use glob"
            raise self._missing(place, cause) if isinstance(error, MISSING) else error
        # In `run[1]/*`, the directory is plain if it exists and, for the same reason, always for deleting.
        top = directory_of(name.partition("*")[0])
        is_plain = tree.store.naming.is_pattern(top) and (deletes or await tree.visible_directory(top))
        prefix = prefix_of(top) if is_plain else ""
        pattern = name[len(prefix) :]
        matches = await glob(
            tree, pattern, maxdepth, prefix=prefix, has_slash=place.has_slash, purpose=self.purpose
        )
        if not matches:
            cause = "Nothing has this name or matches it as a pattern"
            if prefix and deletes:
                cause += ", and the directories before the first * are not expanded for deleting; use glob"
            raise self._missing(place, cause)
        matches = [entry for entry in matches if entry.name == name] or matches  # Its stat may be refused.
        if maxdepth is None and self.recursive:  # Listing the outermost matches covers the rest.
            entered = {entry.name for entry in matches if entry.is_real_directory}
            matches = [entry for entry in matches if entered.isdisjoint(ancestors_of(entry.name))]
        depth = maxdepth and maxdepth - 1
        below = [prefix_of(e.name) for e in matches if e.is_directory and self.recursive and depth != 0]
        ahead = await list_together(tree, os.path.commonprefix(below), matches, below, None)  # noqa: RUF071
        groups = await tree.each(lambda entry: self._with_contents(entry, depth, ahead), matches)
        entries = list({(e.name, e.is_directory): e for group in groups for e in group}.values())
        return Selection(name, None, entries, fixed_directory(pattern, prefix))

    async def _with_contents(
        self, entry: Entry, depth: int | None, ahead: Lookahead | None = None
    ) -> list[Entry]:
        if (
            not (self.recursive and entry.is_directory)
            or depth == 0
            or (entry.is_link and self.purpose.deletes)
        ):
            return [entry]
        found = await _find(self.tree, prefix_of(entry.name), depth, self.purpose, ahead)
        if not entry.is_implied:  # A listing may not know of the marker that a stat has found.
            found = [entry if other.is_implied and other.name == entry.name else other for other in found]
        return found or [entry]

    def _missing(self, place: Place, cause: str = "") -> OSError:
        return os_error(errno.ENOENT, self.tree.store.url(place.name), cause)


async def expand(
    tree: Tree, places: Sequence[Place], *, recursive: bool, maxdepth: int | None, to_read: bool
) -> list[str]:
    """The names that the places stand for. A plain one costs no request unless `recursive`.

    `to_read` leaves out directories, and keeps a name that stands for nothing so that reading it fails.
    """

    async def expand_one(place: Place) -> list[str]:
        purpose = Purpose.READING if to_read else Purpose.NAMING
        (selection,) = await Selector(tree, purpose, recursive, maxdepth, missing_ok=True).select([place])
        if to_read and not selection.entries:
            return [place.name]
        return sorted(entry.name for entry in selection.entries if not (to_read and entry.is_directory))

    check_depth(maxdepth)
    is_pattern = tree.store.naming.is_pattern
    asked = [place for place in places if recursive or (not place.is_literal and is_pattern(place.name))]
    expanded = dict(zip(asked, await tree.each(expand_one, asked), strict=True))
    return list(dict.fromkeys(name for place in places for name in expanded.get(place, [place.name])))


async def _candidates(
    tree: Tree, prefix: str, pattern: str, depth: int | None, purpose: Purpose, ahead: Lookahead | None = None
) -> list[Entry]:
    """What may match `pattern` under `prefix`. It lists the first level that has a wildcard, and goes on."""
    fixed = _FIXED_START.findall(pattern)[0]
    skipped = fixed[: fixed.rfind("/") + 1]
    directory = prefix + skipped
    segment, _, deeper = pattern[len(skipped) :].partition("/")
    if segment == "**":
        return await _find(tree, directory, depth, purpose, ahead)
    is_at_hand = ahead and directory in ahead
    matches = _compiled(segment).match
    listed = await tree.listing(directory if is_at_hand else prefix + fixed, ahead=ahead)
    level = [e for e in listed if e.name.startswith(directory) and matches(e.name[len(directory) :])]
    if not deeper:
        return level
    below = [prefix_of(e.name) for e in level if e.is_directory and not (e.is_link and purpose.deletes)]
    ahead = await list_together(tree, prefix + fixed, listed, below, ahead)
    listings = await tree.each(lambda other: _candidates(tree, other, deeper, depth, purpose, ahead), below)
    return [entry for listing in listings for entry in listing]


async def _find(
    tree: Tree, prefix: str, maxdepth: int | None, purpose: Purpose, ahead: Lookahead | None, nesting: int = 0
) -> list[Entry]:
    """As `tree.find`, but a reader also enters links. One that leads back to a directory above it raises."""
    listed = await tree.find(prefix, maxdepth, ahead)
    if purpose not in (Purpose.READING, Purpose.PREFETCHING):
        return listed
    found: list[Entry] = []
    for entry in listed:
        found.append(entry)
        if entry.is_link and entry.is_directory and prefix_of(entry.name) != prefix:
            depth = maxdepth and maxdepth - 1 - entry.name.count("/", len(prefix))
            if depth == 0:
                continue
            refuse_link_loop(tree.store, entry.name, nesting)
            # One at a time, so that a loop is met before its branches multiply.
            below = await _find(tree, prefix_of(entry.name), depth, purpose, None, nesting + 1)
            found += (other for other in below if other.name != entry.name)
    return found


def _compiled(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate  # The command starts without fsspec.

    return re.compile(glob_translate(pattern))
