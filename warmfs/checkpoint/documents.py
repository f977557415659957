"""Small files, read whole in one request and never from a cache."""

import contextlib

from warmfs.buffers import allocate
from warmfs.checkpoint.format.checks import Malformed
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.restarts import restarting
from warmfs.stores.base import ENDLESS, Entry


def read_document(backend: Backend, name: str, most_bytes: int) -> tuple[Entry, bytes]:
    def read() -> tuple[Entry, bytes]:
        with contextlib.closing(backend.store.read(name, 0, ENDLESS)) as download:
            size = download.entry.known_size
            if size is None or size <= most_bytes:
                memory = allocate(most_bytes + 1 if size is None else size)
                download.read_into(0, memory)
            if download.end > most_bytes:
                raise Malformed(f"it is larger than the limit of {most_bytes:,} bytes")
            backend.stats.bytes_fetched += download.end
            return download.entry, memory[: download.end].tobytes()

    return restarting(read)
