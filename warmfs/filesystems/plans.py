"""Where each source of a `copy`, `mv`, `get` or `put` goes, by fsspec's rules."""

import errno
from collections.abc import Sequence
from typing import NamedTuple

from fsspec.utils import other_paths

from warmfs.errors import os_error
from warmfs.filesystems.selection import Selection, select
from warmfs.filesystems.tree import Tree, prefix_of
from warmfs.stores.base import Entry


class Place(NamedTuple):
    """A path as the user gave it: its name in the store, and whether it ended in a slash."""

    name: str
    has_slash: bool


class Step(NamedTuple):
    source: Entry
    target: str


class Route(NamedTuple):
    source_tree: Tree
    sources: Place | Sequence[Place]
    target_tree: Tree
    targets: Place | Sequence[Place]


def plan(route: Route, *, recursive: bool, maxdepth: int | None, moving: bool = False) -> list[Step]:
    """Directories are among the steps only if the call is recursive without limit."""
    sources = [route.sources] if isinstance(route.sources, Place) else route.sources
    names = [source.name for source in sources]
    selections = select(
        route.source_tree, names, recursive=recursive, maxdepth=maxdepth, enter_links=not moving
    )
    for selection in selections:
        if moving and not recursive and selection.named and selection.named.is_directory:
            cause = "Is a directory; pass recursive=True"
            raise os_error(errno.EISDIR, route.source_tree.store.url(selection.name), cause)
    if not recursive or maxdepth is not None:
        selections = [s._replace(entries=[e for e in s.entries if not e.is_directory]) for s in selections]
    if isinstance(route.targets, Place):
        steps = _into_one(route, sources, selections, route.targets, moving)
    else:
        steps = _into_each(selections, route.targets)
    return _without_collisions(route.target_tree, steps)


def _into_one(
    route: Route, sources: Sequence[Place], selections: list[Selection], target: Place, moving: bool
) -> list[Step]:
    is_list = not isinstance(route.sources, Place)
    steps: list[Step] = []
    for source, selection in zip(sources, selections, strict=True):
        if selection.named is None:
            names = [entry.name for entry in selection.entries]
            is_one_file = len(names) == 1 and not selection.entries[0].is_directory
            targets = other_paths(names, target.name, exists=is_one_file, flatten=is_list) if names else []
            steps += map(Step, selection.entries, targets)
        elif moving and route.source_tree.store.is_same_place(source.name, target.name):
            continue
        elif (selection.named.is_directory and source.has_slash) or not (
            is_list or target.has_slash or _is_directory(route.target_tree, target.name)
        ):
            steps += _rebase(selection, target.name)
        else:
            steps += _rebase(selection, prefix_of(target.name) + source.name.rpartition("/")[2])
    return steps


def _into_each(selections: list[Selection], targets: Sequence[Place]) -> list[Step]:
    if len(selections) == len(targets) and all(selection.named for selection in selections):
        pairs = zip(selections, targets, strict=True)
        return [step for selection, target in pairs for step in _rebase(selection, target.name)]
    entries = [entry for selection in selections for entry in sorted(selection.entries)]
    if len(entries) != len(targets):
        raise ValueError(
            f"There are {len(entries)} sources for {len(targets)} targets; the counts must match"
        )
    return [Step(entry, target.name) for entry, target in zip(entries, targets, strict=True)]


def _rebase(selection: Selection, target: str) -> list[Step]:
    inside = len(prefix_of(selection.name))
    return [
        Step(entry, target if entry.name == selection.name else prefix_of(target) + entry.name[inside:])
        for entry in selection.entries
    ]


def _is_directory(tree: Tree, name: str) -> bool:
    try:
        return tree.directory(name) is not None
    except PermissionError:
        return False  # One may be allowed to write and not to list.


def _without_collisions(target_tree: Tree, steps: list[Step]) -> list[Step]:
    unique: dict[tuple[str, bool], Step] = {}
    for step in steps:
        other = unique.setdefault((step.target, step.source.is_directory), step)
        if other.source.name != step.source.name and not step.source.is_directory:
            url = target_tree.store.url(step.target)
            raise ValueError(
                f"Both {other.source.name!r} and {step.source.name!r} would be written to {url!r}"
            )
    return list(unique.values())
