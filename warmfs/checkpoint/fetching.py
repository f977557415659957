"""Many ranges of many files, joined into parallel requests and read straight to where they belong.

The RAM cache is passed by: a copy of each byte there would cost time, and evict the dataset.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmfs.buffers import allocate
from warmfs.checkpoint.arrays.bodies import Body
from warmfs.checkpoint.format.checks import shown
from warmfs.checkpoint.format.dtypes import Tensor
from warmfs.checkpoint.format.manifest import checksum
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.through_disk import DiskRun
from warmfs.options import KIB, MIB
from warmfs.stores.base import Download, Entry

Count = Callable[[int], None]

_REQUEST_BYTES = 16 * MIB
_SMALL_REQUEST_BYTES = 4 * MIB
_LARGEST_GAP = 256 * KIB  # Passing over this much takes a tenth of the time of a new request.
_MOST_STAGED_BYTES = 256 * MIB


class Piece(NamedTuple):
    tensor: str | None  # None for a header.
    start: int  # In the file.
    size: int
    checksum: str | None = None
    bodies: Sequence[Body] = ()
    offset: int = 0  # In the bodies.

    @property
    def label(self) -> str:
        return "the header" if self.tensor is None else f"tensor {shown(self.tensor)}"

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass
class File:
    name: str
    size: int
    pieces: list[Piece]  # In order.
    entry: Entry | None = None  # If known, the version to read.


class Unsound(Exception):
    def __init__(self, file: File, piece: Piece, cause: str) -> None:
        self.name, self.label, self.cause = file.name, piece.label, cause


def pieces_of(start: int, tensor: Tensor, block_size: int, bodies: Sequence[Body]) -> Iterator[Piece]:
    """The blocks that the bodies want. With no bodies, all of them, to be checked and dropped."""
    for number, offset in enumerate(range(0, tensor.size, block_size)):
        size = min(block_size, tensor.size - offset)
        takers = [body for body in bodies if body.wants(offset, size)]
        if takers or not bodies:
            yield Piece(
                tensor.name,
                start + offset,
                size,
                tensor.checksums[number] if tensor.checksums else None,
                takers,
                offset,
            )


def fetch(
    backend: Backend, files: Sequence[File], *, may_use_disk: bool = True, count: Count | None = None
) -> None:
    """`count` is told the bytes of each request that has ended, on that request's thread."""

    def send(request: _Request) -> None:
        request.run()
        if count:
            count(request.size)

    files = [file for file in files if file.pieces]
    uses_disk = may_use_disk and backend.disk is not None
    if uses_disk:  # The stat also shows that these credentials may have what the disk holds.
        backend.workers.map(functools.partial(_learn_version, backend), [f for f in files if not f.entry])
    total = sum(piece.size for file in files for piece in file.pieces)
    most = min(max(total // backend.workers.limit, _SMALL_REQUEST_BYTES), _REQUEST_BYTES)
    requests = [_Request(backend, file, run, uses_disk) for file in files for run in _runs(file, most)]
    requests.sort(key=lambda request: -request.size)  # The short ones then even out the end.
    backend.workers.map(send, requests, most=_MOST_STAGED_BYTES // _SMALL_REQUEST_BYTES)


def _learn_version(backend: Backend, file: File) -> None:
    try:
        file.entry = backend.store.stat(file.name)
    except FileNotFoundError:
        raise _wrong_size(file, None) from None


def _runs(file: File, most_bytes: int) -> list[list[Piece]]:
    if file.entry and file.entry.is_streamed:  # Every request might start at the first byte.
        return [file.pieces]
    runs: list[list[Piece]] = []
    for piece in file.pieces:
        if (
            runs
            and piece.start - runs[-1][-1].end <= _LARGEST_GAP
            and piece.end - runs[-1][0].start <= most_bytes
        ):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def _wrong_size(file: File, size: int | None) -> Unsound:
    lost = [piece for piece in file.pieces if piece.end > (size or 0) and piece.tensor is not None]
    cause = "the shard is missing" if size is None else f"the shard has {size:,} bytes, not {file.size:,}"
    return Unsound(file, lost[0] if lost else file.pieces[-1], cause)


class _Request:
    def __init__(self, backend: Backend, file: File, pieces: list[Piece], uses_disk: bool) -> None:
        self._backend = backend
        self._file = file
        self._pieces = pieces
        self._disk = (
            backend.on_disk(file.entry) if uses_disk and file.entry and not file.entry.is_streamed else None
        )
        self.size = pieces[-1].end - pieces[0].start

    def run(self) -> None:
        scratch = functools.cache(
            lambda: allocate(max(piece.size for piece in self._pieces), huge_pages=True)
        )
        with contextlib.closing(self._open()) as download:
            doubtful = [piece for piece in self._pieces if not self._receive(download, piece, scratch)]
        for piece in doubtful:  # The fault may be the network's or the disk's, and not the store's.
            with contextlib.closing(self._from_store(piece.start, piece.end)) as download:
                if not self._receive(download, piece, scratch, is_repeat=True):
                    raise Unsound(self._file, piece, "its bytes do not match their checksum")
        self._backend.stats.bytes_served += sum(piece.size for piece in self._pieces)

    def _open(self) -> Download:
        start, end, entry = self._pieces[0].start, self._pieces[-1].end, self._file.entry
        if self._disk is None or entry is None:
            return self._from_store(start, end)
        if entry.size != self._file.size:
            raise _wrong_size(self._file, entry.size)
        return DiskRun(self._backend, entry, self._disk, start, end)

    def _from_store(self, start: int, end: int) -> Download:
        backend, file = self._backend, self._file
        try:
            if file.entry:
                download = backend.store.read(backend.pinned_name(file.entry), start, end, file.entry.version)
            else:
                download = backend.store.read(file.name, start, end)
        except FileNotFoundError:
            raise _wrong_size(file, None) from None
        if download.entry.known_size not in (None, file.size):
            download.close()
            raise _wrong_size(file, download.entry.size)
        backend.stats.bytes_fetched += end - start
        return download

    def _receive(
        self, download: Download, piece: Piece, scratch: Callable[[], memoryview], *, is_repeat: bool = False
    ) -> bool:
        """False if the bytes are wrong."""
        # Arrays that overlap can spoil each other's checksums, so a repeat is read apart from them.
        direct = next((body for body in piece.bodies if body.view is not None and not is_repeat), None)
        data = (
            direct.view[piece.offset :][: piece.size] if direct and direct.view else scratch()[: piece.size]
        )
        download.read_into(piece.start, data)
        if download.end < piece.end:  # A server that gave no length.
            raise _wrong_size(self._file, download.end)
        if piece.checksum is not None and piece.checksum != checksum(data):
            return False
        for body in piece.bodies:
            if body is not direct:
                body.write(piece.offset, data)
        return True
