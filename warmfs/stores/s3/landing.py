"""Telling whether a write whose reply was lost is the object that S3 now holds.

Its write id tells. On a service that stores no metadata, the content has to.
"""

import contextlib
from collections.abc import Sequence

from warmfs.options import MIB
from warmfs.runtime.buffers import allocate
from warmfs.runtime.hashing import crc_of
from warmfs.stores.base import Entry, IfVersion, Store, WriteSpec
from warmfs.stores.checksums import Piece, join_pieces
from warmfs.stores.rest.formats import to_version
from warmfs.stores.s3.dialect import S3Client, object_headers
from warmfs.stores.write_ids import WRITE_ID, holds_write, id_of, write_id_for

WRITE_ID_HEADER = f"x-amz-meta-{WRITE_ID}"

_STEP_BYTES = 8 * MIB


def make_write_id(spec: WriteSpec) -> str:
    return write_id_for(spec, spec.base and spec.base.get(WRITE_ID_HEADER))


async def has_landed(
    store: Store, client: S3Client, spec: WriteSpec, write_id: str, sent: Sequence[Piece]
) -> bool | None:
    """None if the object does not tell."""
    head = await object_headers(client, spec.name)
    version = to_version(head.get("etag"))
    if not client.dialect.service.drops_metadata:
        return holds_write(id_of(head.get(WRITE_ID_HEADER), version), write_id)
    if spec.condition == IfVersion(version):
        return False
    entry, size = await store.stat(spec.name), sum(piece.size for piece in sent)
    if entry.size < size or not await _starts_with(store, entry, sent):
        return False
    # A longer one may be ours with another's append, and an empty one may be a rival's lock.
    is_telling = any(piece.size and piece.crc is not None for piece in sent)  # Copied parts have no CRC.
    return True if entry.size == size and is_telling else None


async def _starts_with(store: Store, entry: Entry, pieces: Sequence[Piece]) -> bool:
    start = 0
    for piece in pieces:
        if piece.crc is not None and piece.size and await _download(store, entry, start, piece.size) != piece:
            return False
        start += piece.size
    return True


async def _download(store: Store, entry: Entry, start: int, size: int) -> Piece:
    buffer, steps, end = allocate(min(size, _STEP_BYTES)), [], start + size
    with contextlib.closing(await store.read(entry.name, start, end, entry.version)) as download:
        for offset in range(start, end, _STEP_BYTES):
            await download.read_into(offset, step := buffer[: end - offset])
            steps.append(Piece(len(step), await crc_of("crc32c", step)))
    return join_pieces("crc32c", steps)
