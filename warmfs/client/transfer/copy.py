"""Taking the steps of a plan: copies and moves between stores, downloads and uploads.

Within one client the store copies, and no byte passes through this process. Anything else goes through
`relay`. Each target appears whole or not at all, and is of one version of its source.
"""

import contextlib
import errno
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, NamedTuple

from warmfs.client.namespace.directories import delete, is_only_a_marker, mark_directory
from warmfs.client.namespace.glob import Place
from warmfs.client.namespace.tree import Tree
from warmfs.client.read.ranges import retry_read
from warmfs.client.session import Session
from warmfs.client.transfer.commits import CommitOrder, check_pinned, is_commit_file
from warmfs.client.transfer.download import CHUNK_BYTES, LOCAL_FILES, download_version
from warmfs.client.transfer.plan import Planner, Progress, Step
from warmfs.client.transfer.relay import Relay
from warmfs.client.write.multipart import MultipartUploader
from warmfs.client.write.transactions import Transaction
from warmfs.client.write.unwinding import leaving_local_file
from warmfs.client.write.upload import ObjectUpload, log_discard
from warmfs.client.write.verifier import CopyVerifier
from warmfs.errors import MISSING, ObjectChangedError, describe, is_refusal, object_changed, os_error
from warmfs.options import MIB
from warmfs.runtime.cancellation import raise_if_cancelled
from warmfs.runtime.interpreter import shared_view
from warmfs.runtime.parallel import blocking
from warmfs.stores.base import (
    Condition,
    Entry,
    Store,
    SupportsCopy,
    SupportsPosix,
    SupportsRename,
    WriteSpec,
    is_changed,
)
from warmfs.stores.local.upload import sync_directory
from warmfs.urls import ancestors_of, prefix_of, url_of

_COPIED_PART_BYTES = 128 * MIB
_OPEN_TO_OTHERS = 0o055


class Copier(NamedTuple):
    source: Session
    target: Session
    condition: Condition = None
    tag: str = ""  # Of its temporary files.

    async def copy(self, steps: Sequence[Step], progress: Progress, *, ignore_missing: bool = False) -> None:
        async def copy_step(step: Step, branch: Progress) -> None:
            if not step.source.is_directory:
                await self.copy_one(step, order.pinned_version(step.source), branch)

        steps = await self._real_steps(steps)
        order = CommitOrder(self.source.tree, self.target.tree, steps, ignore_missing, self.condition is None)
        await make_directories(self.target, steps)
        await order.run(copy_step, progress, self.target.options.concurrency)

    async def move(self, steps: Sequence[Step], progress: Progress) -> None:
        """Copy everything, then delete the versions that were copied, and nothing else."""

        async def move_one(step: Step, branch: Progress) -> Entry | None:
            return await self._move_one(step, order.pinned_version(step.source), branch)

        store = self.source.store
        steps = await self._real_steps(steps)
        for source, target in steps:
            store.naming.check_removable(source.name)
            if self._is_one_store and source.is_directory and target.startswith(prefix_of(source.name)):
                raise os_error(errno.EINVAL, store.url(source.name), "Cannot move a directory into itself")
        steps = await self._rename_committed_folders(steps)
        order = CommitOrder(self.source.tree, self.target.tree, steps, False, self.condition is None)
        await make_directories(self.target, [step for step in steps if not step.source.is_link])
        copied = await order.run(move_one, progress, self.target.options.concurrency)
        files = [entry for entry in copied if not entry.is_directory]
        if files and self.target.store.endpoint == LOCAL_FILES.endpoint:  # The names must be durable too.
            folders = {folder for step in steps for folder in ancestors_of(step.target)}
            await self.target.each(lambda folder: blocking(sync_directory, folder), list(folders))
        # Not every store honours a condition on a delete, so look again just before.
        current = zip(files, await self.source.fresh_tree.info_many([f.name for f in files]), strict=True)
        replaced = {
            old.name for old, now in current if isinstance(now, Entry) and is_changed(old.version, now)
        }
        moved = [
            each for each in copied if each.name not in replaced and not store.naming.is_bucket(each.name)
        ]
        await delete(self.source, list(filter(is_commit_file, moved)))
        await delete(self.source, [entry for entry in moved if not is_commit_file(entry)])
        if replaced:
            cause = (
                "The object was replaced while being moved; the old version was moved, and the new one stays"
            )
            raise object_changed(store.url(min(replaced)), cause)

    async def copy_file(self, name: str, target: Place) -> None:
        """Copy one file to exactly that name."""
        step = await self._file_step(name, target)
        await self._refuse_existing(target)
        await self.copy([step], Progress())

    async def rename(self, source: Place, target: Place, *, is_one_disk: bool) -> None:
        """Move one file or directory to exactly that name. A file with the directory's name goes along."""
        store, tree = self.source.store, self.source.fresh_tree
        entry = await tree.info(source.name, has_slash=True)
        await self._refuse_existing(target)
        can_rename = entry.is_directory and is_one_disk
        if (
            can_rename
            and isinstance(store, SupportsRename)
            and await store.rename(entry, WriteSpec(target.name))
        ):
            self.source.tree.forget_under("/")
            return
        if entry.is_directory or source.has_slash:
            # In a list the target is the new name, not a folder to move into.
            places = [source._replace(is_literal=True)], [Place(target.name, has_slash=False)]
            steps = await Planner(tree, self.target.fresh_tree).plan(*places, recursive=True, moving=True)
        else:
            steps = [await self._file_step(source.name, target)]
        await self.move(steps, Progress())

    @property
    def _is_one_store(self) -> bool:
        return self.source.store.endpoint == self.target.store.endpoint

    async def _file_step(self, name: str, target: Place) -> Step:
        source = await self.source.fresh_tree.info(name)
        if target.has_slash:
            raise slash_after_file(self.target.store.url(target.name))
        if source.is_directory:
            raise os_error(errno.EISDIR, self.source.store.url(name))
        if await self.target.fresh_tree.is_directory(target.name):
            raise os_error(errno.EISDIR, self.target.store.url(target.name))
        return Step(source, target.name)

    async def _refuse_existing(self, target: Place) -> None:
        """This spares the copying. It is the condition on the write that settles a race."""
        if self.condition is None:
            return
        try:
            await self.target.fresh_tree.info(target.name)
        except OSError as error:
            if isinstance(error, MISSING) or is_refusal(error):  # One who may only write cannot look.
                return
            raise
        raise os_error(errno.EEXIST, self.target.store.url(target.name))

    async def _real_steps(self, steps: Sequence[Step]) -> list[Step]:
        """Without those from an object to itself. Refuses a target that is another step's source."""
        if not self._is_one_store:
            return list(steps)
        real = [step for step in steps if not await self._is_onto_itself(step)]
        sources = {step.source.name for step in real if not step.source.is_directory}
        for source, target in real:
            if target in sources and not source.is_directory:
                url = self.target.store.url(target)
                raise ValueError(f"{url!r} is both a source and a target; use two calls")
        return real

    async def _is_onto_itself(self, step: Step) -> bool:
        source, target = step
        if self.source.store.naming.is_same_place(source.name, target):
            return True
        # Some stores take these spellings for one name.
        spellings = {unicodedata.normalize("NFC", re.sub("/+", "/", name)) for name in (source.name, target)}
        return len(spellings) == 1 and not source.is_directory and await _has_version(self.source, step)

    async def _rename_committed_folders(self, steps: list[Step]) -> list[Step]:
        """On a local disk, a step or a model moves at once, where it can. Returns the steps that are left."""
        store, tree = self.source.store, self.source.fresh_tree
        if not (self._is_one_store and store.endpoint == LOCAL_FILES.endpoint):
            return steps
        assert isinstance(store, SupportsRename)
        order, targets = CommitOrder(tree, tree, steps), {source.name: target for source, target in steps}
        for folder, target in steps:
            is_there = folder.name in targets and order.has_commit_file(folder.name)
            if not (is_there and folder.is_real_directory) or await blocking(os.path.lexists, target):
                continue
            inside = {each.name for each in await tree.find(prefix_of(folder.name), None)} | {folder.name}
            if all(targets.get(name) == target + name.removeprefix(folder.name) for name in inside):
                above = [Step(each, to) for each, to in steps if target.startswith(prefix_of(to))]
                await make_directories(self.target, above)
                if await store.rename(folder, WriteSpec(target)):
                    self.source.tree.forget_under("/")
                    self.target.tree.forget_under("/")
                    for name in inside:
                        del targets[name]
        return [step for step in steps if step.source.name in targets]

    async def _move_one(self, step: Step, pinned: str | None, progress: Progress) -> Entry | None:
        """Returns what is left to delete. Renaming a pinned file would leave its folder whole nowhere."""
        source, target = step
        if source.is_real_directory:
            return source
        store, spec = self.source.store, WriteSpec(target, self.condition)
        if (
            self.source is self.target
            and (pinned is None or source.is_link)
            and isinstance(store, SupportsRename)
            and await store.rename(source, spec)
        ):
            self.source.forget(source.name)
            self.source.forget(target)
            return None
        if source.is_directory:
            raise os_error(errno.EXDEV, store.url(source.name), "Cannot move a link to another device")
        # Two endpoints can reach one store, where a copy onto itself may leave the version as it is.
        is_alike = target.endswith(source.name) or source.name.endswith(target)
        if is_alike and not self._is_one_store and await _has_version(self.target, step):
            cause = "The target has this object's name and version, so it may be this object, which stays"
            raise os_error(errno.EINVAL, store.url(source.name), cause)
        return await self.copy_one(step, pinned, progress)

    async def copy_one(
        self,
        step: Step,
        pinned: str | None,
        progress: Progress,
        on_written: Callable[[str], object] | None = None,
    ) -> Entry:
        """Copy that version of the source or, unless it is pinned, the current one. Returns which."""
        source, target = step.source, self.target
        spec = WriteSpec(step.target, self.condition, tag=self.tag, mode=source.mode, on_written=on_written)

        async def copy_current() -> Entry:
            current = await target.store.stat(source.name)
            check_pinned(target.store, pinned, current)
            return await copy_version(target, current, spec)

        try:
            if self.source is not target or source.is_streamed:  # One side's credentials may not do.
                self.source.tree.forget(source.name)
                relay = Relay(self.source, target)
                return await retry_read(lambda: relay.copy(source, pinned, spec, progress))
            try:
                return await copy_version(target, source, spec)
            except ObjectChangedError:
                return await retry_read(copy_current)
        except Exception as error:
            log_discard(target.store.url(spec.name), describe(error), "Nothing was copied to")
            raise


async def copy_version(session: Session, source: Entry, spec: WriteSpec) -> Entry:
    """Have the store copy that version, whole or in parts, or raise `ObjectChangedError`."""
    store, limits = session.store, session.store.limits
    if isinstance(store, SupportsCopy) and source.size <= limits.max_whole_copy:
        try:
            if await store.copy(source, spec):
                return source
        finally:
            session.forget(spec.name)
    part_size = max(min(limits.max_whole_copy // 4, _COPIED_PART_BYTES), -(-source.size // limits.max_parts))
    verifier = CopyVerifier(session, source)
    spec = spec._replace(on_relayed=verifier.add)
    async with MultipartUploader(session, spec, source.size, source, part_size) as parts:
        if not source.size:
            parts.send(memoryview(b""))
        while parts.offset < source.size:
            parts.send_copy(source, min(part_size, source.size - parts.offset))
        await parts.drain()
        await verifier.check()
        if is_changed(source.version, await store.stat(source.name)):  # R2 does not pin a part's source.
            raise object_changed(store.url(source.name))
        await parts.complete()
    return source


async def download(session: Session, steps: Sequence[Step], progress: Progress) -> None:
    async def download_one(step: Step, branch: Progress) -> None:
        if step.source.is_directory:
            await blocking(lambda: os.makedirs(step.target, exist_ok=True))
        else:
            pinned = order.pinned_version(step.source)
            await retry_read(
                lambda: download_version(session, step.source.name, WriteSpec(step.target), branch, pinned)
            )

    order = CommitOrder(session.tree, Tree(LOCAL_FILES, session.options), steps)
    await make_private_directories(LOCAL_FILES, steps)
    await order.run(download_one, progress, session.options.concurrency)


async def download_file(session: Session, name: str, path: str, progress: Progress) -> None:
    """Of a directory, only the directory itself is made."""
    try:
        await retry_read(lambda: download_version(session, name, WriteSpec(path), progress))
    except IsADirectoryError:
        directory = None
        with contextlib.suppress(*MISSING):
            directory = await session.tree.directory(name)
        if directory is None:  # It is the local path that is one.
            raise
        os.makedirs(path, exist_ok=True)


def download_into(target: IO[bytes], open_source: Callable[[], Any], progress: Progress) -> None:
    with open_source() as file:
        progress.start(file.size)
        while chunk := file.read(CHUNK_BYTES):
            target.write(chunk)
            progress.advance(len(chunk))


async def upload(
    session: Session,
    steps: Sequence[Step],
    spec: WriteSpec,
    transaction: Transaction | None,
    progress: Progress,
) -> None:
    """Each file is written as `spec` says, under its step's name."""

    async def upload_one(step: Step, branch: Progress) -> None:
        if not step.source.is_directory:
            own, pinned = spec._replace(name=step.target), order.pinned_version(step.source)
            await _upload(session, step.source.name, own, transaction, branch, pinned)

    at_once = transaction is None and spec.condition is None
    order = CommitOrder(Tree(LOCAL_FILES, session.options), session.tree, steps, replaces_at_once=at_once)
    await make_directories(session, steps)
    await order.run(upload_one, progress, session.options.concurrency)


async def upload_file(
    session: Session, path: str, spec: WriteSpec, transaction: Transaction | None, progress: Progress
) -> None:
    """Of a directory, only the directory itself is made."""
    if os.path.isdir(path):
        if not session.store.naming.is_bucket(spec.name):
            await mark_directory(session, spec.name)
    elif await session.fresh_tree.is_directory(spec.name):
        raise os_error(errno.EISDIR, session.store.url(spec.name))
    else:
        await _upload(session, path, spec, transaction, progress)


def is_upload_abandoned(paths: Any, targets: Any) -> bool:
    """Whether, as `simplecache::` does, a local copy is uploaded as an exception closes it. Logs it."""
    if reason := leaving_local_file(paths, targets):
        for target in targets:
            log_discard(url_of(target), reason)
    return bool(reason)


def slash_after_file(url: str) -> OSError:
    return os_error(errno.EISDIR, url, "A file's name cannot end in a slash")


async def _has_version(session: Session, step: Step) -> bool:
    """Whether the step's target has the version of its source."""
    try:
        return not is_changed(step.source.version, await session.store.stat(step.target))
    except FileNotFoundError:
        return False


async def make_directories(session: Session, steps: Sequence[Step], filled: Iterable[str] = ()) -> None:
    """Before the files of a copy. A directory above a step, or above `filled`, can do without its marker."""
    store = session.store
    await make_private_directories(store, steps)
    marked = [
        target
        for source, target in steps
        if source.is_directory and not source.is_implied and not store.naming.is_bucket(target)
    ]

    @functools.cache
    def holders() -> set[str]:
        names = itertools.chain((step.target for step in steps), filled)
        return {each for name in names for each in ancestors_of(name)}

    async def mark(name: str) -> None:
        try:
            await mark_directory(session, name)
        except PermissionError as error:
            if not (is_refusal(error) and name in holders() and is_only_a_marker(store, name)):
                raise

    await session.each(mark, marked)


async def make_private_directories(store: Store, steps: Sequence[Step]) -> None:
    """From the top down, since a directory that is made for the sake of another is open to all."""
    if isinstance(store, SupportsPosix):
        for source, target in sorted(steps, key=lambda step: step.target):
            if source.is_directory and source.mode and ~source.mode & _OPEN_TO_OTHERS:
                await store.make_private_directory(target, source.mode)


async def _upload(
    session: Session,
    path: str,
    spec: WriteSpec,
    transaction: Transaction | None,
    progress: Progress,
    pinned: str | None = None,
) -> None:
    with open(path, "rb", buffering=0) as file:
        if pinned is not None:
            check_pinned(LOCAL_FILES, pinned, await LOCAL_FILES.stat(path))
        status = os.fstat(file.fileno())
        progress.start(status.st_size)
        async with ObjectUpload(session, spec._replace(mode=status.st_mode), status.st_size) as target:
            while chunk := await blocking(file.read, CHUNK_BYTES):
                raise_if_cancelled()
                await target.write(shared_view(chunk))
                progress.advance(len(chunk))
            await target.finish(transaction)
