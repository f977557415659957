"""Copies and moves within a store. No byte passes through this process."""

import errno
import re
import unicodedata
from collections.abc import Sequence

from warmfs.errors import ObjectChangedError, logger, object_changed, os_error
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.cat import restarting
from warmfs.filesystems.directories import delete, mark_directory
from warmfs.filesystems.outgoing import describe
from warmfs.filesystems.parts import PartSizes
from warmfs.filesystems.plans import Step
from warmfs.filesystems.progress import Progress
from warmfs.filesystems.tree import prefix_of
from warmfs.stores.base import Entry

_PARTS_PER_WHOLE_COPY = 4


def copy_file(backend: Backend, source: Entry, target: str) -> Entry:
    """Copy that version of the source or, if it has been replaced, the current one. Returns which."""
    try:
        _copy_version(backend, source, target)
    except ObjectChangedError:
        return restarting(lambda: _copy_version(backend, backend.store.stat(source.name), target))
    return source


def copy(backend: Backend, steps: Sequence[Step], progress: Progress, *, ignore_missing: bool) -> None:
    def copy_one(step: Step, _: Progress) -> None:
        try:
            if step.source.is_directory:
                _copy_directory(backend, step)
            else:
                copy_file(backend, *step)
        except FileNotFoundError as error:
            if not ignore_missing or error.filename != backend.store.url(step.source.name):
                raise

    progress.run(backend.workers, _real_steps(backend, steps), copy_one)


def move(backend: Backend, steps: Sequence[Step], progress: Progress) -> None:
    """Copy everything, then delete the versions that were copied, and nothing else."""
    steps = _real_steps(backend, steps)
    for source, target in steps:
        if source.is_directory and target.startswith(prefix_of(source.name)):
            raise os_error(
                errno.EINVAL, backend.store.url(source.name), "Cannot move a directory into itself"
            )

    def move_one(step: Step, _: Progress) -> Entry | None:
        source, target = step
        if source.is_directory and not source.is_link:
            _copy_directory(backend, step)
            return source
        if backend.store.rename(source.name, target):
            backend.forget(source.name)
            backend.forget(target)
            return None
        if source.is_directory:
            raise os_error(
                errno.EXDEV, backend.store.url(source.name), "Cannot move a link to another device"
            )
        return copy_file(backend, source, target)

    copied = [entry for entry in progress.run(backend.workers, steps, move_one) if entry]
    files = [entry for entry in copied if not entry.is_directory]
    # Not every store honours a condition on a delete, so look again just before.
    current = backend.fresh_tree.info_many([file.name for file in files])
    replaced = {
        file.name
        for file, now in zip(files, current, strict=True)
        if isinstance(now, Entry) and now.version != file.version
    }
    delete(backend, [e for e in copied if e.name not in replaced and not backend.store.is_bucket(e.name)])
    for name in sorted(replaced):
        cause = "The object was replaced while being moved; the old version was moved, and the new one stays"
        raise object_changed(backend.store.url(name), cause)


def _copy_directory(backend: Backend, step: Step) -> None:
    if not step.source.is_implied and not backend.store.is_bucket(step.target):
        mark_directory(backend, step.target)


def _copy_version(backend: Backend, source: Entry, target: str) -> Entry:
    limits = backend.store.limits
    try:
        if source.size <= limits.max_whole_copy:
            backend.store.copy(source, target)
            return source
        part_size = max(limits.max_whole_copy // _PARTS_PER_WHOLE_COPY, -(-source.size // limits.max_parts))
        with backend.part_upload(target, PartSizes(limits, part_size, source.size), like=source) as parts:
            while parts.offset < source.size:
                parts.send_copy(source, min(part_size, source.size - parts.offset))
            parts.drain()
            if backend.store.stat(source.name).version != source.version:  # R2 does not pin a part's source.
                raise object_changed(backend.store.url(source.name))
            parts.complete(None)
        return source
    except Exception as error:
        logger.warning("Nothing was copied to %r: %s", backend.store.url(target), describe(error))
        raise
    finally:
        backend.forget(target)


def _real_steps(backend: Backend, steps: Sequence[Step]) -> list[Step]:
    """Without those from an object to itself. Refuses a target that is another step's source."""
    real = [step for step in steps if not _is_onto_itself(backend, step)]
    sources = {step.source.name for step in real if not step.source.is_directory}
    for source, target in real:
        if target in sources and not source.is_directory:
            raise ValueError(f"{backend.store.url(target)!r} is both a source and a target; use two calls")
    return real


def _is_onto_itself(backend: Backend, step: Step) -> bool:
    source, target = step
    if backend.store.is_same_place(source.name, target):
        return True
    # Some stores take these spellings for one name.
    spellings = {unicodedata.normalize("NFC", re.sub("/+", "/", name)) for name in (source.name, target)}
    if len(spellings) > 1 or source.is_directory:
        return False
    try:
        return backend.store.stat(target).version == source.version
    except FileNotFoundError:
        return False
