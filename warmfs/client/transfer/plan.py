"""Where each source of a `copy`, `mv`, `get` or `put` goes, by fsspec's rules.

A plan is a list of steps, each from an entry to a name. One that would lose a file, or lead out of the
target, is refused before anything is copied. `Progress` runs the steps, and reports on them.
"""

import contextlib
import errno
import re
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from warmfs.client.namespace.glob import Place, Purpose, Selection, Selector
from warmfs.client.namespace.tree import Tree
from warmfs.client.session import Session
from warmfs.errors import os_error
from warmfs.runtime.interpreter import RLock
from warmfs.stores.base import Entry
from warmfs.urls import ancestors_of, prefix_of

R = TypeVar("R")
Places = Place | Sequence[Place]  # A list differs from one place, as it does in fsspec's `copy`.

# Windows, and the servers that run on it, take a backslash for a slash.
_DOT_SEGMENT = re.compile(r"(^|[/\\])\.\.([/\\]|\Z)|(^|/)\.(/|\Z)")


class Step(NamedTuple):
    source: Entry
    target: str


class Planner(NamedTuple):
    source: Tree
    target: Tree

    async def plan(
        self,
        sources: Places,
        targets: Places,
        *,
        recursive: bool,
        maxdepth: int | None = None,
        moving: bool = False,
        missing_ok: bool = False,
        may_skip_directories: bool = True,
    ) -> list[Step]:
        """Directories are among the steps only if the call is recursive without limit."""
        purpose = Purpose.MOVING if moving else Purpose.READING
        selector = Selector(self.source, purpose, recursive, maxdepth, missing_ok)
        places = [sources] if isinstance(sources, Place) else sources
        selections = await selector.select(places)
        for each in selections:
            if (
                not recursive
                and each.named
                and each.named.is_directory
                and (moving or not may_skip_directories)
            ):
                cause = "Is a directory; pass recursive=True"
                raise os_error(errno.EISDIR, self.source.store.url(each.name), cause)
        if not recursive or maxdepth is not None:
            selections = [
                s._replace(entries=[e for e in s.entries if not e.is_directory]) for s in selections
            ]
        if isinstance(targets, Place):
            steps, is_list = [], not isinstance(sources, Place)
            for place, selection in zip(places, selections, strict=True):
                steps += await self._into_one(place, selection, targets, is_list, moving)
            self._refuse_escapes(steps, targets)
        else:
            steps = self._into_each(selections, targets)
        # A store can hold whatever names it has listed itself.
        into_folders = self.target.store.limits.has_folders and not self._is_one_store
        steps = self._unique(_without_placeholders(steps) if into_folders and not moving else steps)
        if into_folders:
            self._refuse_what_folders_cannot_hold(steps)
        await self._refuse_file_as_directory(steps, targets)
        return steps

    @property
    def _is_one_store(self) -> bool:
        return self.source.store.endpoint == self.target.store.endpoint

    async def _into_one(
        self, source: Place, selection: Selection, target: Place, is_list: bool, moving: bool
    ) -> list[Step]:
        if selection.named is None:
            from fsspec.utils import other_paths  # The command starts without fsspec.

            names = [entry.name for entry in selection.entries]
            is_one_file = len(names) == 1 and not selection.entries[0].is_directory
            targets = other_paths(names, target.name, exists=is_one_file, flatten=is_list) if names else []
            return list(map(Step, selection.entries, targets))
        if moving and self._is_one_store and self.source.store.naming.is_same_place(source.name, target.name):
            return []
        goes_inside = not (selection.named.is_directory and source.has_slash) and (
            is_list or target.has_slash or await self.target.visible_directory(target.name) is not None
        )
        return self._steps_to(selection, target, goes_inside)

    def _into_each(self, selections: list[Selection], targets: Sequence[Place]) -> list[Step]:
        if len(selections) == len(targets) and all(s.named or not s.entries for s in selections):
            steps: list[Step] = []
            for selection, target in zip(selections, targets, strict=True):
                is_file = selection.named is not None and not selection.named.is_directory
                steps += (added := self._steps_to(selection, target, target.has_slash and is_file))
                self._refuse_escapes(added, target)
            return steps
        entries = [entry for selection in selections for entry in sorted(selection.entries)]
        if len(entries) != len(targets):
            raise ValueError(
                f"There are {len(entries)} sources for {len(targets)} targets; the counts must match"
            )
        return [Step(entry, target.name) for entry, target in zip(entries, targets, strict=True)]

    def _steps_to(self, selection: Selection, target: Place, goes_inside: bool) -> list[Step]:
        """What was named becomes the target, or goes inside it, and takes along what lies under it."""
        top, skipped = target.name, len(prefix_of(selection.name))
        if goes_inside:
            top = prefix_of(top) + self.source.store.naming.base_name(selection.name)
        return [
            Step(entry, top if entry.name == selection.name else prefix_of(top) + entry.name[skipped:])
            for entry in selection.entries
        ]

    def _refuse_escapes(self, steps: list[Step], typed: Place) -> None:
        """What follows the target that the user typed has come from a listing, and so is not trusted."""
        prefix = prefix_of(typed.name)
        for source, target in steps:
            is_inside = target.startswith(prefix) and not leads_out(target[len(prefix) :])
            if target != typed.name and not is_inside:
                url = self.source.store.url(source.name)
                raise ValueError(f"The name {url!r} could lead out of the target folder; nothing was copied")

    def _unique(self, steps: list[Step]) -> list[Step]:
        unique: dict[tuple[str, bool], Step] = {}
        for step in steps:
            other = unique.setdefault((step.target, step.source.is_directory), step)
            if other.source.name != step.source.name and not step.source.is_directory:
                raise self._collision(other, step)
        return list(unique.values())

    def _refuse_what_folders_cannot_hold(self, steps: list[Step]) -> None:
        """In a bucket `a`, `a/b` and `a//b` are three objects. A move into a folder would lose one."""
        files: dict[str, Step] = {}
        directories: set[str] = set()
        for step in steps:
            if "\0" in step.target:
                url = self.target.store.url(step.target)
                raise ValueError(f"The name {url!r} holds a NUL, which no file's can; nothing was copied")
            path = re.sub("/+", "/", step.target).rstrip("/")
            if step.source.is_directory:
                directories.add(path)
            elif files.setdefault(path, step) is not step:
                raise self._collision(files[path], step)
            for ancestor in ancestors_of(path):
                if ancestor in directories:
                    break
                directories.add(ancestor)
        if both := directories & files.keys():
            url = self.target.store.url(min(both))
            raise ValueError(f"{url!r} would be both a file and a directory; nothing was copied")

    async def refuse_file(self, name: str) -> None:
        """For a target directory. Some stores would accept a file, and then hide what lies under it."""
        tree = self.target
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if not (await tree.store.stat(name)).is_directory and not await tree.directory(name):
                raise os_error(errno.ENOTDIR, tree.store.url(name))

    async def _refuse_file_as_directory(self, steps: list[Step], targets: Places) -> None:
        if not isinstance(targets, Place):
            directories = {step.target for step in steps if step.source.is_directory}
            await self.target.each(
                self.refuse_file, [target.name for target in targets if target.name in directories]
            )
        elif any(step.target != targets.name or step.source.is_directory for step in steps):
            await self.refuse_file(targets.name)

    def _collision(self, *steps: Step) -> ValueError:
        first, second = (self.source.store.url(step.source.name) for step in steps)
        url = self.target.store.url(steps[-1].target)
        return ValueError(f"Both {first!r} and {second!r} would be written to {url!r}")


class Callback:
    """The methods of fsspec's callbacks that `Progress` calls. These do nothing."""

    def set_size(self, size: int | None) -> None: ...

    def relative_update(self, amount: int) -> None: ...

    def branched(self, source: str, target: str) -> "Callback":
        return self

    def close(self) -> None: ...


class Progress:
    """One of fsspec's callbacks, which expect one thread, fed from many."""

    def __init__(self, callback: Any = None, lock: "threading.RLock | None" = None) -> None:
        self._callback = Callback() if callback is None else callback
        self._lock = lock or RLock()  # One call at a time into the callback and its branches.
        self._advanced = 0

    def start(self, size: int | None) -> None:
        """For an object that has changed and is read again, this takes back what was counted."""
        with self._lock:
            self._callback.set_size(size)
            if self._advanced:
                self.advance(-self._advanced)

    def advance(self, amount: int) -> None:
        with self._lock:
            self._advanced += amount
            self._callback.relative_update(amount)

    async def run(
        self, session: Session, steps: Sequence[Step], work: "Callable[[Step, Progress], Awaitable[R]]"
    ) -> list[R]:
        """Take the steps in parallel."""
        self.start(len(steps))
        return await session.each(lambda step: self.take(step, work), steps)

    async def take(self, step: Step, work: "Callable[[Step, Progress], Awaitable[R]]") -> R:
        """Take one step, and count it. It gets a branch to count its bytes on."""
        with self._lock:
            branch = self._callback.branched(step.source.name, step.target)
        try:
            result = await work(step, Progress(branch, self._lock))
        finally:
            with self._lock:
                branch.close()
        self.advance(1)
        return result


def leads_out(path: str) -> bool:
    """Whether a path from a listing could leave the folder that it is joined to."""
    return _DOT_SEGMENT.search(path) is not None


def _without_placeholders(steps: list[Step]) -> list[Step]:
    """An empty object with a directory's name only marks it, and a folder has no room for both."""
    empty = {source.name for source, _ in steps if not source.is_directory and not source.size}
    if not empty:
        return steps
    directories = {each for source, _ in steps for each in ancestors_of(source.name)}
    directories.update(source.name for source, _ in steps if source.is_directory)
    placeholders = empty & directories
    return [step for step in steps if step.source.is_directory or step.source.name not in placeholders]
