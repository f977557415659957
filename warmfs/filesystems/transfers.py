"""Between a store and local files: `get`, `put`, and `pipe` from memory."""

import os
from collections.abc import Sequence
from typing import IO

from warmfs.cancellation import raise_if_cancelled
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.cat import restarting
from warmfs.filesystems.directories import mark_directory
from warmfs.filesystems.lookups import Lookups
from warmfs.filesystems.outgoing import Outgoing
from warmfs.filesystems.parts import PartSizes, PartUpload
from warmfs.filesystems.plans import Step
from warmfs.filesystems.progress import Progress
from warmfs.filesystems.transactions import Transaction
from warmfs.options import MIB
from warmfs.stats import Stats
from warmfs.stores.base import Condition
from warmfs.stores.local.store import LocalStore

LOCAL_FILES = LocalStore(Stats(), durable=False)

_CHUNK_BYTES = MIB


def download(backend: Backend, lookups: Lookups, name: str, path: str, progress: Progress) -> None:
    """The local file appears whole or not at all."""
    reported = 0

    def attempt() -> None:
        nonlocal reported
        sizes = PartSizes(LOCAL_FILES.limits, None, None)
        source, head = lookups.read(name, slice(0, sizes.size(1)))
        size = source.entry.size
        progress.set_size(size)
        if reported:
            progress.advance(-reported)
        counts = [len(head)]

        def fill(offset: int, view: memoryview) -> None:
            source.read_into(offset, view, streak=offset)
            counts.append(len(view))
            progress.advance(len(view))

        try:
            progress.advance(len(head))
            if len(head) == size:
                LOCAL_FILES.put(path, memoryview(head), None)
                return
            with PartUpload(LOCAL_FILES, backend.workers, backend.part_buffers, path, sizes, None) as parts:
                parts.send_view(memoryview(head))
                while parts.offset < size:
                    parts.send_buffer(parts.next_buffer(), min(parts.next_size, size - parts.offset), fill)
                parts.complete(None)
        finally:
            reported = sum(counts)

    restarting(attempt)


def download_all(backend: Backend, lookups: Lookups, steps: Sequence[Step], progress: Progress) -> None:
    def download_one(step: Step, branch: Progress) -> None:
        if step.source.is_directory:
            LOCAL_FILES.make_directory(step.target)
        else:
            download(backend, lookups, step.source.name, step.target, branch)

    for source, target in steps:
        if ".." in target.replace(os.sep, "/").split("/"):  # Only a listed name can have put it there.
            url = backend.store.url(source.name)
            raise ValueError(f"The name {url!r} could lead out of the local folder; nothing was downloaded")
    progress.run(backend.workers, steps, download_one)


def stream_out(file: IO[bytes], size: int, target: IO[bytes], progress: Progress) -> None:
    progress.set_size(size)
    while chunk := file.read(_CHUNK_BYTES):
        target.write(chunk)
        progress.advance(len(chunk))


def pipe(
    backend: Backend, name: str, data: memoryview, condition: Condition, transaction: Transaction | None
) -> None:
    with Outgoing(backend, name, condition, total=len(data)) as outgoing:
        outgoing.send_all(data)
        _finish(outgoing, transaction)


def upload(
    backend: Backend,
    path: str,
    name: str,
    condition: Condition,
    transaction: Transaction | None,
    progress: Progress,
) -> None:
    if os.path.isdir(path):
        if not backend.store.is_bucket(name):
            mark_directory(backend, name)
        return
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        progress.set_size(size)
        with Outgoing(backend, name, condition, total=size) as outgoing:
            while chunk := file.read(_CHUNK_BYTES):
                raise_if_cancelled()
                outgoing.write(memoryview(chunk))
                progress.advance(len(chunk))
            _finish(outgoing, transaction)


def _finish(outgoing: Outgoing, transaction: Transaction | None) -> None:
    if transaction is None:
        outgoing.commit()
    else:
        outgoing.stage()
        transaction.files.append(outgoing)
