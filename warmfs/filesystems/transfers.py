"""Between a store and local files: `get`, `put`, and `pipe` from memory."""

import os
from collections.abc import Sequence
from typing import IO

from warmfs.cancellation import raise_if_cancelled
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.directories import mark_directory
from warmfs.filesystems.lookups import Lookups
from warmfs.filesystems.outgoing import Outgoing
from warmfs.filesystems.progress import Progress
from warmfs.filesystems.relaying import Outlet, relay
from warmfs.filesystems.routes import Step
from warmfs.filesystems.transactions import Transaction
from warmfs.options import MIB
from warmfs.stats import Stats
from warmfs.stores.base import Draft
from warmfs.stores.local.store import LocalStore

LOCAL_FILES = LocalStore(Stats(), durable=False)

_CHUNK_BYTES = MIB


def download(backend: Backend, lookups: Lookups, name: str, path: str, progress: Progress) -> None:
    """The local file appears whole or not at all."""
    relay(lookups, name, Outlet(LOCAL_FILES, backend, None), Draft(path), progress)


def download_all(backend: Backend, lookups: Lookups, steps: Sequence[Step], progress: Progress) -> None:
    def download_one(step: Step, branch: Progress) -> None:
        if step.source.is_directory:
            LOCAL_FILES.make_directory(step.target)
        else:
            download(backend, lookups, step.source.name, step.target, branch)

    progress.run(backend.workers, steps, download_one)


def stream_out(file: IO[bytes], size: int | None, target: IO[bytes], progress: Progress) -> None:
    progress.set_size(size)
    while chunk := file.read(_CHUNK_BYTES):
        target.write(chunk)
        progress.advance(len(chunk))


def pipe(backend: Backend, draft: Draft, data: memoryview, transaction: Transaction | None) -> None:
    with Outgoing(backend, draft, total=len(data)) as outgoing:
        outgoing.send_all(data)
        _finish(outgoing, transaction)


def upload(
    backend: Backend, path: str, draft: Draft, transaction: Transaction | None, progress: Progress
) -> None:
    if os.path.isdir(path):
        if not backend.store.is_bucket(draft.name):
            mark_directory(backend, draft.name)
        return
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        progress.set_size(size)
        with Outgoing(backend, draft, total=size) as outgoing:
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
        transaction.add(outgoing)
