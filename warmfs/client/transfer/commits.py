"""The order of a transfer's steps, so that one which stops half-way leaves only whole checkpoints and models.

A commit file declares its folder complete: a step's manifest, or a sharded model's index. It goes once all
else in that folder has arrived, and whichever step ends last takes it, so nothing ever waits. It names the
shards that were listed with it, so it and they are pinned: a later version will not do in their place.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from warmfs.client.namespace.tree import Tree
from warmfs.client.transfer.plan import Progress, Step
from warmfs.errors import MISSING, ObjectChangedError, is_refusal, logger, object_changed
from warmfs.runtime.parallel import for_each
from warmfs.stores.base import Entry, Store, is_changed, is_private
from warmfs.urls import ancestors_of, parent_of

R = TypeVar("R")

_MANIFEST = "/manifest.json"
_INDEX = re.compile(r"\.safetensors\.index(\.[^/.]+)?\.json\Z")  # A variant's is `.index.fp16.json`.
_SHARD = ".safetensors"


@dataclass
class _Folder:
    commits: list[Step] = field(default_factory=list)
    awaited: int = 0  # The other files under it, at any depth, that have not been taken yet.
    fault: Exception | None = None  # Of one that has not arrived.


@dataclass
class CommitOrder:
    """Takes the steps of one plan, once."""

    source: Tree
    target: Tree
    steps: Iterable[Step]  # It is gone through several times.
    ignore_missing: bool = False  # A source that has vanished is passed over.
    replaces_at_once: bool = True  # Not so in a transaction, or if targets must be new.
    refused: Mapping[str, OSError] = field(default_factory=dict)  # By name: sources that count as failed.
    on_error: Callable[[Exception], object] | None = None  # With it, one failure does not end the others.

    def __post_init__(self) -> None:
        self._folders: dict[str, _Folder] = {}  # By the source's name.
        self._withheld: list[tuple[Step, Exception]] = []
        self._count = 0
        for step in self.steps:
            self._count += 1
            if is_commit_file(step.source):
                self._folders.setdefault(parent_of(step.source.name), _Folder()).commits.append(step)
        for step in self.steps if self._folders else ():
            for folder in self._awaiting(step.source):
                folder.awaited += 1
        self._folders = {name: folder for name, folder in self._folders.items() if folder.awaited}

    def has_commit_file(self, folder: str) -> bool:
        return folder in self._folders

    def pinned_version(self, source: Entry) -> str | None:
        """The only version that may be copied, or None if the current one will do."""
        is_pinned = self._is_held(source) or (is_shard(source) and self._awaiting(source))
        return source.version if is_pinned and not source.is_streamed else None

    async def run(
        self, work: Callable[[Step, Progress], Awaitable[R | None]], progress: Progress, at_once: int
    ) -> list[R]:
        """Returns the results of the steps that were taken, in any order and without None."""
        results: list[R] = []

        async def take(step: Step) -> None:
            folders, fault = self._awaiting(step.source), None
            try:
                if refusal := self.refused.get(step.source.name):
                    raise refusal
                if folders and self.replaces_at_once and is_shard(step.source):
                    await self._withdraw_index(step, folders[0])
                if (result := await progress.take(step, work)) is not None:
                    results.append(result)
            except (OSError, ValueError) as error:
                if not self._may_go_on(step.source, error):
                    self._fail(error)
                elif self._is_held(step.source):
                    self._withheld.append((step, error))
                progress.advance(1)
                fault = error
            await finish(folders, fault)

        async def finish(folders: list[_Folder], fault: Exception | None) -> None:
            for folder in folders:
                folder.awaited -= 1
                folder.fault = folder.fault or fault
                for commit in () if folder.awaited else folder.commits:
                    if folder.fault:
                        self._withheld.append((commit, folder.fault))
                        await finish(self._awaiting(commit.source), folder.fault)
                    else:
                        await take(commit)

        progress.start(self._count)
        await for_each(take, (step for step in self.steps if not self._is_held(step.source)), at_once)
        await self._report_withheld()
        return results

    def _is_held(self, source: Entry) -> bool:
        return is_commit_file(source) and parent_of(source.name) in self._folders

    def _awaiting(self, source: Entry) -> list[_Folder]:
        """The folders whose commit files wait for this one, nearest first."""
        if not self._folders or source.is_directory:
            return []
        above = list(ancestors_of(source.name))[is_commit_file(source) :]
        return [self._folders[name] for name in above if name in self._folders]

    def _fail(self, error: Exception) -> None:
        if self.on_error is None:
            raise error
        self.on_error(error)

    def _may_go_on(self, source: Entry, error: Exception) -> bool:
        """A step that changes while its run is being copied is no reason to leave out the other steps."""
        if not isinstance(error, FileNotFoundError | ObjectChangedError):
            return False
        if error.filename != self.source.store.url(source.name):
            return False
        if isinstance(error, ObjectChangedError):
            return self.pinned_version(source) is not None
        return self.ignore_missing

    async def _withdraw_index(self, shard: Step, folder: _Folder) -> None:
        """Models share their shards' names, so an old index would make a mix of two load as if whole."""
        indexes = [step.target for step in folder.commits if is_index(step.source)]
        try:
            if indexes and is_changed(shard.source.version, await self.target.store.stat(shard.target)):
                for name in indexes:
                    await self.target.store.delete([Entry(name)])
                    self.target.forget(name)
        except OSError as error:
            if not (isinstance(error, MISSING) or is_refusal(error)):  # Some may only write.
                raise

    async def _report_withheld(self) -> None:
        """A folder that has been deleted meanwhile, as retention does, is not missed."""
        for step, fault in self._withheld:
            name = step.source.name
            self.source.forget_under(parent_of(name))
            try:
                await self.source.store.stat(name)
            except FileNotFoundError:
                if self.ignore_missing:
                    logger.info("%r was deleted while it was being copied", self.source.store.url(name))
                    continue
            has_changed = isinstance(fault, FileNotFoundError | ObjectChangedError)
            what = "changed or vanished meanwhile" if has_changed else "has failed"
            other = getattr(fault, "filename", "another file")
            cause = f"This was not copied, since {other!r} {what}; copy again"
            withheld = object_changed(self.source.store.url(name), cause)
            withheld.__cause__ = fault
            self._fail(withheld)


def check_pinned(store: Store, pinned: str | None, found: Entry) -> None:
    if is_changed(pinned, found) and not is_private(found.version):
        raise object_changed(store.url(found.name))


def is_shard(entry: Entry) -> bool:
    return entry.name.endswith(_SHARD)


def is_index(entry: Entry) -> bool:
    return is_commit_file(entry) and not entry.name.endswith(_MANIFEST)


def is_commit_file(entry: Entry) -> bool:
    name = entry.name
    return (
        name.endswith(".json")
        and not entry.is_directory
        and bool(name.endswith(_MANIFEST) or _INDEX.search(name))
    )
