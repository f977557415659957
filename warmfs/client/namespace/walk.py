"""`os.walk` over a store, a directory at a time, so that the caller can prune what comes next.

Once the caller has gone through some directories without pruning, their later siblings are listed together.
How many grows with what it has walked, up to a bound, so one that stops early has paid for little more.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from warmfs.client.namespace.siblings import MIN_SAVED, PAGE, Lookahead, Siblings, has_cheap_recursion
from warmfs.client.namespace.tree import Tree, check_depth
from warmfs.errors import MISSING
from warmfs.runtime.loop import run
from warmfs.stores.base import Entry
from warmfs.urls import prefix_of

Visit = tuple[str, Any, Any]  # A directory, and the directories and the files in it.
OnError = str | Callable[[OSError], object]  # "omit" what is missing, "raise", or a function to tell.

_GROWTH = 16  # Times what has been walked may be listed ahead.
_MAX_AHEAD = 50_000  # Entries. A listing is given up at twice what was expected.
_MAX_AGE_SECONDS = 10  # Whoever takes longer over some directories has time to list them anew.


@dataclass
class _Count:
    subtrees: int = 0
    directories: int = 0
    entries: int = 0

    def add(self, subtree: "_Count") -> None:
        self.subtrees += 1
        self.directories += subtree.directories
        self.entries += subtree.entries


@dataclass
class _Level:
    """A directory that has been entered."""

    visit: Visit
    children: list[Entry]
    folders: dict[str, Entry]
    total: _Count  # Of itself, and what has been walked in it.
    sample: _Count = field(default_factory=_Count)  # Of its subtrees since the last one that was pruned.
    is_pruned: bool = False  # Anywhere in it.
    remaining: Iterator[str] | None = None  # It is made only after the caller has had the chance to prune.
    siblings: Siblings | None = None

    def wanted(self) -> Iterator[str]:
        """The caller may also have added names."""
        for key in self.visit[1]:
            if (folder := self.folders.get(key)) is None or not folder.is_link:
                yield folder.name if folder else prefix_of(self.visit[0]) + key


@dataclass
class Walk:
    """With `describe`, a directory's content comes as a dict of details, and otherwise as a list of names."""

    tree: Tree
    top: str
    maxdepth: int | None
    topdown: bool
    on_error: OnError
    describe: Callable[[Entry], Any] | None

    def __post_init__(self) -> None:
        check_depth(self.maxdepth)
        self._stack: list[_Level] = []
        self._has_begun = False
        self._ahead: Lookahead | None = None

    def __iter__(self) -> Iterator[Visit]:
        while visit := run(self.step()):
            yield visit

    async def step(self) -> Visit | None:
        """None at the end."""
        if not self._has_begun:
            self._has_begun = True
            if (visit := await self._enter(self.top)) and self.topdown:
                return visit
        while self._stack:
            level = self._stack[-1]
            if level.remaining is None:
                level.remaining = iter(()) if len(self._stack) == self.maxdepth else level.wanted()
            if (name := next(level.remaining, None)) is None:
                self._leave()
                if not self.topdown:
                    return level.visit
                continue
            await self._look_ahead(level, prefix_of(name))
            if (visit := await self._enter(name)) and self.topdown:
                return visit
        self._ahead = None
        return None

    async def _enter(self, name: str) -> Visit | None:
        try:
            children = await self.tree.children(name, self._ahead)
            folders = {e.name.rpartition("/")[2]: e for e in children or () if e.is_directory}
            files = {e.name.rpartition("/")[2]: e for e in children or () if not e.is_directory}
            if children is None:
                files = {"": await self.tree.info(name)}
        except OSError as error:
            if callable(self.on_error):
                self.on_error(error)
            elif self.on_error == "raise" or not isinstance(error, MISSING):
                raise
            return None
        visit = name, self._shown(folders), self._shown(files)
        self._stack.append(_Level(visit, children or [], folders, _Count(0, 1, len(files) or 1)))
        return visit

    def _leave(self) -> None:
        level = self._stack.pop()
        if self._stack:
            parent = self._stack[-1]
            parent.total.add(level.total)
            parent.sample.add(level.total)
            if level.is_pruned or level.total.subtrees < len(level.folders):
                parent.is_pruned, parent.sample = True, _Count()

    async def _look_ahead(self, level: _Level, key: str) -> None:
        """List `key` with some of its siblings, if those before it suggest that this saves requests."""
        tree, prefix, sample = self.tree, prefix_of(level.visit[0]), level.sample
        if self._ahead and self._ahead.is_outdated:  # At the caller's pace, so much was too much.
            self._ahead, level.sample = None, _Count()
            return
        if sample.directories < MIN_SAVED or (self._ahead and key in self._ahead):
            return
        if not has_cheap_recursion(tree, prefix) or tree.has_listing(key):
            return
        level.siblings = level.siblings or Siblings(prefix, level.children, map(prefix_of, level.wanted()))
        size, most = sample.entries / sample.subtrees, min(max(_GROWTH * sample.entries, PAGE), _MAX_AHEAD)
        stem, count = level.siblings.stem(key, size, most)
        if count * sample.directories >= MIN_SAVED * sample.subtrees:
            self._ahead = ahead = Lookahead(tree, _MAX_AGE_SECONDS)
            if not await ahead.fetch(stem, 2 * count * size + PAGE):
                self._ahead = None
                level.siblings.refuse(stem, key)

    def _shown(self, entries: dict[str, Entry]) -> Any:
        return {key: self.describe(each) for key, each in entries.items()} if self.describe else list(entries)
