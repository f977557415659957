"""Where each source of a `copy`, `mv`, `get` or `put` goes, by fsspec's rules."""

import contextlib
import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

from fsspec.utils import other_paths

from warmfs.errors import os_error
from warmfs.filesystems.names import prefix_of
from warmfs.filesystems.selection import Place, Selection, select
from warmfs.filesystems.tree import Tree
from warmfs.stores.base import Entry, Store


class Step(NamedTuple):
    source: Entry
    target: str


class Route(NamedTuple):
    source_tree: Tree
    sources: Place | Sequence[Place]
    target_tree: Tree
    targets: Place | Sequence[Place]

    def is_same_place(self, source: str, target: str) -> bool:
        store = self.source_tree.store
        return store.endpoint == self.target_tree.store.endpoint and store.is_same_place(source, target)


def plan(
    route: Route,
    *,
    recursive: bool,
    maxdepth: int | None,
    moving: bool = False,
    missing_ok: bool = False,
    may_skip_directories: bool = True,
) -> list[Step]:
    """Directories are among the steps only if the call is recursive without limit."""
    sources = [route.sources] if isinstance(route.sources, Place) else route.sources
    selections = select(
        route.source_tree,
        sources,
        recursive=recursive,
        maxdepth=maxdepth,
        enter_links=not moving,
        missing_ok=missing_ok,
    )
    for selection in selections:
        is_left_out = not recursive and selection.named and selection.named.is_directory
        if is_left_out and (moving or not may_skip_directories):
            cause = "Is a directory; pass recursive=True"
            raise os_error(errno.EISDIR, route.source_tree.store.url(selection.name), cause)
    if not recursive or maxdepth is not None:
        selections = [s._replace(entries=[e for e in s.entries if not e.is_directory]) for s in selections]
    if isinstance(route.targets, Place):
        steps = _into_one(route, sources, selections, route.targets, moving)
    else:
        steps = _into_each(route.source_tree.store, selections, route.targets)
    steps = _without_collisions(route, steps)
    _refuse_escapes(route, steps)
    _refuse_file_as_directory(route, steps)
    return steps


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
        elif moving and route.is_same_place(source.name, target.name):
            continue
        elif (selection.named.is_directory and source.has_slash) or not (
            is_list or target.has_slash or route.target_tree.shows_directory(target.name)
        ):
            steps += _rebase(selection, target.name)
        else:
            steps += _rebase(selection, _inside(target, route.source_tree.store.base_name(source.name)))
    return steps


def _into_each(store: Store, selections: list[Selection], targets: Sequence[Place]) -> list[Step]:
    if len(selections) == len(targets) and all(s.named or not s.entries for s in selections):
        pairs = zip(selections, targets, strict=True)
        return [step for each, target in pairs for step in _rebase(each, _spot(store, each, target))]
    entries = [entry for selection in selections for entry in sorted(selection.entries)]
    if len(entries) != len(targets):
        raise ValueError(
            f"There are {len(entries)} sources for {len(targets)} targets; the counts must match"
        )
    return [Step(entry, target.name) for entry, target in zip(entries, targets, strict=True)]


def _spot(store: Store, selection: Selection, target: Place) -> str:
    is_file_into_directory = target.has_slash and selection.named and not selection.named.is_directory
    return _inside(target, store.base_name(selection.name)) if is_file_into_directory else target.name


def _inside(directory: Place, base_name: str) -> str:
    return prefix_of(directory.name) + base_name


def _rebase(selection: Selection, target: str) -> list[Step]:
    inside = len(prefix_of(selection.name))
    return [
        Step(entry, target if entry.name == selection.name else prefix_of(target) + entry.name[inside:])
        for entry in selection.entries
    ]


def _without_collisions(route: Route, steps: list[Step]) -> list[Step]:
    unique: dict[tuple[str, bool], Step] = {}
    for step in steps:
        other = unique.setdefault((step.target, step.source.is_directory), step)
        if other.source.name != step.source.name and not step.source.is_directory:
            first, second = (route.source_tree.store.url(each.source.name) for each in (other, step))
            url = route.target_tree.store.url(step.target)
            raise ValueError(f"Both {first!r} and {second!r} would be written to {url!r}")
    return list(unique.values())


def _refuse_escapes(route: Route, steps: list[Step]) -> None:
    """Any `..` beyond those that the user typed has come from a listed name."""

    def climbs(name: str) -> int:
        return name.replace(os.sep, "/").split("/").count("..") if ".." in name else 0

    targets = [route.targets] if isinstance(route.targets, Place) else route.targets
    typed = max((climbs(target.name) for target in targets), default=0)
    for source, target in steps:
        if climbs(target) > typed:
            url = route.source_tree.store.url(source.name)
            raise ValueError(f"The name {url!r} could lead out of the target folder; nothing was copied")


def _refuse_file_as_directory(route: Route, steps: list[Step]) -> None:
    """Some stores would accept this, and then hide what lies under the file's name."""
    if not isinstance(route.targets, Place) or all(
        step.target == route.targets.name and not step.source.is_directory for step in steps
    ):
        return
    store, name = route.target_tree.store, route.targets.name
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if not store.stat(name).is_directory:
            raise os_error(errno.ENOTDIR, store.url(name))
