"""What the paths given to a bulk call stand for. A name that exists means itself, whatever it looks like."""

import errno
from collections.abc import Sequence
from glob import has_magic
from typing import NamedTuple

from warmfs.errors import os_error
from warmfs.filesystems.patterns import glob
from warmfs.filesystems.tree import MISSING, Tree, ancestors_of, check_depth
from warmfs.stores.base import Entry


class Selection(NamedTuple):
    name: str
    named: Entry | None  # None for a pattern.
    entries: list[Entry]  # What was named or matched and, if the call is recursive, what lies under it.


def select(
    tree: Tree,
    names: Sequence[str],
    *,
    recursive: bool = False,
    maxdepth: int | None = None,
    enter_links: bool = True,
) -> list[Selection]:
    """Raises `FileNotFoundError` if any name stands for nothing."""
    check_depth(maxdepth)

    def with_contents(entry: Entry, depth: int | None) -> list[Entry]:
        if not recursive or not entry.is_directory or depth == 0 or (entry.is_link and not enter_links):
            return [entry]
        return tree.find(entry.name, depth) or [entry]

    def select_matches(name: str, error: OSError) -> Selection:
        if not has_magic(name):
            raise error
        matches = glob(tree, name, maxdepth)
        if not matches:
            raise os_error(
                errno.ENOENT, tree.store.url(name), "Nothing has this name or matches it as a pattern"
            )
        if maxdepth is None and recursive:  # Listing the outermost matches covers the rest.
            entered = {entry.name for entry in matches if entry.is_directory and not entry.is_link}
            matches = [entry for entry in matches if entered.isdisjoint(ancestors_of(entry.name))]
        groups = tree.workers.map(lambda entry: with_contents(entry, maxdepth and maxdepth - 1), matches)
        return Selection(name, None, list({(e.name, e.is_directory): e for g in groups for e in g}.values()))

    def select_one(item: tuple[str, Entry | OSError]) -> Selection:
        name, found = item
        if isinstance(found, OSError):
            return select_matches(name, found)
        return Selection(name, found, with_contents(found, maxdepth))

    return tree.workers.map(select_one, list(zip(names, tree.info_many(names), strict=True)))


def expand(
    tree: Tree, names: Sequence[str], *, recursive: bool, maxdepth: int | None, to_read: bool
) -> list[str]:
    """Like `select`, but plain names are looked up only if `recursive`, and what is missing is no error.

    `to_read` leaves out directories, and keeps a name that stands for nothing so that reading it fails.
    """

    def expand_one(name: str) -> list[str]:
        try:
            (selection,) = select(tree, [name], recursive=recursive, maxdepth=maxdepth)
        except MISSING:
            return [name] if to_read else []
        return sorted(entry.name for entry in selection.entries if not (to_read and entry.is_directory))

    check_depth(maxdepth)
    doubtful = [name for name in names if recursive or has_magic(name)]
    expanded = dict(zip(doubtful, tree.workers.map(expand_one, doubtful), strict=True))
    return list(dict.fromkeys(found for name in names for found in expanded.get(name, [name])))
