"""The file in which a snapshot or a tar index is saved. docs/snapshot-format.md describes it."""

import hashlib
import json
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from warmfs.api import Location
from warmfs.client import IfAbsent, WriteSpec
from warmfs.data.table import MAX_BYTES
from warmfs.runtime.loop import run

T = TypeVar("T")

_VERSION = 1
_PRELUDE = struct.Struct("<8sIIQ")  # The kind, the version, and the lengths of the header and the body.
_MAX_HEADER_BYTES = 64 * 1024
_DIGEST_BYTES = hashlib.sha256().digest_size


class Kind(NamedTuple):
    mark: bytes
    title: str
    fields: Mapping[str, type]  # Of its header.


class Saved(NamedTuple):
    header: dict[str, Any]
    body: bytes


def write(place: Location, kind: Kind, saved: Saved, *, overwrite: bool = True) -> None:
    header = json.dumps(saved.header, sort_keys=True).encode()
    start = _PRELUDE.pack(kind.mark, _VERSION, len(header), len(saved.body)) + header
    data = b"".join([start, saved.body, _digest(start, saved.body)])
    spec = WriteSpec(place.client.file_name_of(place.url), None if overwrite else IfAbsent())
    run(place.client.put([(spec, memoryview(data))]))


def read(place: Location, kind: Kind) -> Saved:
    """The lengths are checked against the file's before the rest is downloaded."""

    async def download() -> tuple[bytes, bytes, bytes]:
        with await place.client.open_direct(place.name, [(0, _PRELUDE.size)]) as file:
            prelude = await file.read(0, _PRELUDE.size)
            if len(prelude) < _PRELUDE.size or not prelude.startswith(kind.mark):
                raise ValueError(f"{place.client.url(place.name)!r} is not a saved {kind.title}")
            _, _, header_bytes, body_bytes = _PRELUDE.unpack(prelude)
            if header_bytes > _MAX_HEADER_BYTES or body_bytes > MAX_BYTES:
                raise damaged(place, kind, "it claims more than 64 KiB of header or 4 GiB of body")
            end = (start := len(prelude) + header_bytes) + body_bytes
            if file.size not in (None, end + _DIGEST_BYTES):
                raise damaged(place, kind, f"it has {file.size:,} bytes, and not {end + _DIGEST_BYTES:,}")
            header = await file.read(len(prelude), start)
            return prelude + header, await file.read(start, end), await file.read(end, end + _DIGEST_BYTES)

    start, body, digest = run(download())
    if digest != _digest(start, body):
        raise damaged(place, kind, "it does not match its checksum")
    if (
        version := _PRELUDE.unpack_from(start)[1]
    ) != _VERSION:  # Only now, since a flipped bit is no upgrade.
        raise ValueError(
            f"{place.client.url(place.name)!r} is in format {version}; upgrade warmfs to open it"
        )
    try:
        header = json.loads(start[_PRELUDE.size :])
    except (ValueError, RecursionError):
        header = None
    if type(header) is not dict or any(
        type(header.get(key)) is not each for key, each in kind.fields.items()
    ):
        raise damaged(place, kind, "its header is malformed")
    return Saved(header, body)


def read_or_make(place: Location, kind: Kind, make: Callable[[], Saved]) -> Saved:
    """Of any number of callers, the first to write decides what all get."""
    try:
        return read(place, kind)
    except FileNotFoundError:
        made = make()
    try:
        write(place, kind, made, overwrite=False)
    except FileExistsError:
        return read(place, kind)
    return made


def damaged(place: Location, kind: Kind, cause: str) -> ValueError:
    return ValueError(f"The {kind.title} {place.client.url(place.name)!r} is damaged: {cause}")


def _digest(start: bytes, body: bytes) -> bytes:
    digest = hashlib.sha256(start)
    digest.update(body)
    return digest.digest()
