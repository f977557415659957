"""Samples in tar shards, by WebDataset's convention, and `TarIndex`, which says where each one lies."""

import bisect
import io
import itertools
import re
import struct
import tarfile
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from fsspec.compression import compr

from warmfs.client import Part, PinnedFiles
from warmfs.data import saved
from warmfs.data.saved import Kind, Saved
from warmfs.data.snapshot import Snapshot
from warmfs.data.table import MAX_BYTES, little_endian
from warmfs.options import MIB
from warmfs.runtime.cancellation import raise_if_cancelled
from warmfs.runtime.hashing import crc

_KIND = Kind(b"WARMTIDX", "tar index", {"snapshot": str, "count": int})
_SPAN = struct.Struct("<QQI")  # A sample's start and end, and the CRC-32 of what lies between.
_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_METADATA = re.compile(r"__[^/]*__($|/)")
_END_MARKER = bytes(tarfile.BLOCKSIZE)
_SHARDS_AT_ONCE = 8


class Found(NamedTuple):
    """A sample, and the range of the archive that holds its members with their headers."""

    start: int
    end: int
    sample: dict[str, Any]
    crc32: int  # Of that range, if it is being indexed.


def walk(file: Any, url: str, start: int = 0) -> Iterator[Found]:
    """The samples of a shard from an offset on, which counts its bytes after decompression."""
    if compression := compression_of(file):
        if compression not in compr:
            raise ValueError(f"{url!r} is compressed with {compression}, for which fsspec lacks a package")
        file = compr[compression](file, mode="rb")
    return _samples(_Forward(file, may_jump=not compression), url, start)


def compression_of(file: Any) -> str | None:
    head = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if head[257:262] == b"ustar":  # It starts with a member's name, which may be anything.
        return None
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def _samples(file: "_Forward", url: str, start: int = 0) -> Iterator[Found]:
    """Members in a row whose names are equal up to the first dot of the base name make one sample."""
    sample: dict[str, Any] = {}
    end, checksum = start, 0
    for offset, member, data in _members(file, url, start):
        folder, slash, base_name = member.name.rpartition("/")
        stem, dot, extension = base_name.partition(".")
        if not (stem and dot) or _METADATA.match(member.name):
            continue
        if not member.isreg():
            advice = "make the archive with tar's --dereference and --hard-dereference"
            raise ValueError(f"{url!r} holds {member.name!r} as a link, without its bytes; {advice}")
        if (key := folder + slash + stem) != sample.get("__key__"):
            if sample:
                yield Found(start, end, sample, checksum)
            sample, start = {"__key__": key, "__url__": url}, offset
            file.sample_crc = file.member_crc
        if extension.lower() in sample:
            raise ValueError(f"{url!r} holds {member.name!r} twice in one sample")
        sample[extension.lower()], end, checksum = data, file.tell(), file.sample_crc
    if sample:
        yield Found(start, end, sample, checksum)


def _members(file: "_Forward", url: str, offset: int) -> Iterator[tuple[int, tarfile.TarInfo, bytes]]:
    """The files and links, each with its offset and its bytes. `file` then stands at the next one."""
    try:
        file.skip_to(offset)
        archive = tarfile.TarFile(fileobj=file, encoding="utf-8")  # type: ignore[arg-type]
        for member in iter(archive.next, None) if archive.members else ():  # type: ignore[attr-defined]
            archive.members.clear()  # type: ignore[attr-defined]
            if member.issparse():
                raise tarfile.ReadError(f"{member.name!r} is a sparse file")
            data = file.read(member.size) if member.isreg() and not file.is_indexing else b""
            file.seek(archive.offset)
            if member.isreg() or member.islnk() or member.issym():
                yield offset, member, data
            offset, file.member_crc = archive.offset, 0
        # tarfile takes a cut or a damaged header for the end. Reading on also has the checksums checked.
        if len(file.latest) < len(_END_MARKER):
            raise tarfile.ReadError("it has no end marker, so it was cut short or was never closed")
        for rest in itertools.chain([file.latest], iter(lambda: file.read(MIB), b"")):
            if rest.count(0) < len(rest):
                raise tarfile.ReadError("a header is damaged, or more follows the end of the archive")
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise ValueError(f"{url!r} is not a whole tar archive: {error}") from error


class _Forward:
    """What tarfile needs of a file. It remembers the latest read, and seeks by reading on."""

    def __init__(self, file: Any, *, may_jump: bool = True, is_indexing: bool = False) -> None:
        self._file = file
        self._may_jump = may_jump
        self._position = 0
        self.latest: bytes = b""
        self.is_indexing = is_indexing
        # A member's header must be read before it is known whether a sample starts with it.
        self.member_crc = self.sample_crc = 0

    def read(self, size: int) -> bytes:
        data: bytes = self._file.read(size)
        self.latest, self._position = data, self._position + len(data)
        if self.is_indexing:
            self.member_crc = crc("crc32", memoryview(data), before=self.member_crc)
            self.sample_crc = crc("crc32", memoryview(data), before=self.sample_crc)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        while self._position < offset and self.read(min(offset - self._position, MIB)):
            pass

    def skip_to(self, offset: int) -> None:
        if self._may_jump:
            self._position = self._file.seek(offset)
        self.seek(offset)


class TarIndex:
    """Where each sample lies in a snapshot of uncompressed tar shards. Make one with `build` or `load`.

    With it, a dataset reads samples in any order, as it does loose files, and checks each against its CRC.
    It takes 20 bytes for a sample, in one flat buffer, and can be pickled. `len` gives the number of samples.
    """

    def __init__(self, snapshot: Snapshot, contents: Saved) -> None:
        self._snapshot = snapshot
        self._contents = contents
        # The body has the number of samples up to the end of each shard, and then each sample's span.
        self._ends = little_endian(array("Q", contents.body[: 8 * len(snapshot)]))

    @classmethod
    def build(
        cls, snapshot: Snapshot, *, keep_at: Any = None, file_options: Mapping[str, Any] | None = None
    ) -> Self:
        """Read through the shards, several at a time.

        Args:
            snapshot: The shards.
            keep_at: Where to keep the index. If it is there already, it is loaded instead.
            file_options: The options for `keep_at`, as for `Snapshot.save`.
        """
        if keep_at is None:
            return cls(snapshot, _index(snapshot))
        place = snapshot._locate(keep_at, file_options)
        return cls._checked(place, snapshot, saved.read_or_make(place, _KIND, lambda: _index(snapshot)))

    @classmethod
    def load(cls, url: Any, snapshot: Snapshot, *, file_options: Mapping[str, Any] | None = None) -> Self:
        """Open a saved index. One that is damaged, or is of another snapshot, raises `ValueError`."""
        place = snapshot._locate(url, file_options)
        return cls._checked(place, snapshot, saved.read(place, _KIND))

    def save(self, url: Any, *, file_options: Mapping[str, Any] | None = None) -> None:
        """Write the index to a URL, a local path or a `UPath`, as `Snapshot.save` does."""
        saved.write(self._snapshot._locate(url, file_options), _KIND, self._contents)

    def __len__(self) -> int:
        return self._ends[-1]

    def __repr__(self) -> str:
        return f"<warmfs index of {len(self):,} samples in {len(self._snapshot):,} tar shards>"

    @classmethod
    def _checked(cls, place: Any, snapshot: Snapshot, contents: Saved) -> Self:
        if contents.header["snapshot"] != snapshot.digest:
            cause = "is the index of other shards, or of other versions; delete it, and build it again"
            raise ValueError(f"{place.client.url(place.name)!r} {cause}")
        count = contents.header["count"]
        if count >= 0 and len(contents.body) == 8 * len(snapshot) + _SPAN.size * count:
            index = cls(snapshot, contents)
            if index._ends[-1] == count and index._ends.tolist() == sorted(index._ends):
                return index
        raise saved.damaged(place, _KIND, "its list of samples is malformed")


class IndexedSamples:
    """The `Samples` of a `TarIndex`."""

    def __init__(self, index: TarIndex) -> None:
        self._snapshot, self._ends, self._body = index._snapshot, index._ends, index._contents.body
        self.digest = f"{self._snapshot.digest} tar"

    @property
    def files(self) -> PinnedFiles:
        return self._snapshot._files

    def __len__(self) -> int:
        return self._ends[-1]

    def part(self, number: int) -> Part:
        start, end, checksum = self._span(number)
        return Part(bisect.bisect_right(self._ends, number), slice(start, end), checksum)

    def size(self, number: int) -> int:
        start, end, _ = self._span(number)
        return end - start

    def decode(self, number: int, data: bytes) -> dict[str, Any]:
        url = self._snapshot.url(bisect.bisect_right(self._ends, number))
        found = list(_samples(_Forward(io.BytesIO(data + _END_MARKER)), url))
        if len(found) != 1:
            raise ValueError(f"The tar index does not match {url!r}; build it again")
        return found[0].sample

    def _span(self, number: int) -> tuple[int, int, int]:
        return _SPAN.unpack_from(self._body, 8 * len(self._ends) + _SPAN.size * number)


def _index(snapshot: Snapshot) -> Saved:
    def spans_of(shard: int) -> bytearray:
        url, spans = snapshot.url(shard), bytearray()
        with snapshot.open(shard) as file:
            if compression_of(file):
                raise ValueError(f"{url!r} is compressed, so it can only be read in order; use TarStream")
            for start, end, _, checksum in _samples(_Forward(file, is_indexing=True), url):
                raise_if_cancelled()
                spans += _SPAN.pack(start, end, checksum)
        return spans

    shards = snapshot._client.workers.map(spans_of, range(len(snapshot)), _SHARDS_AT_ONCE)
    ends = array("Q", itertools.accumulate(len(spans) // _SPAN.size for spans in shards))
    if not (count := ends[-1]):
        raise ValueError("These shards hold no sample, which is a run of files such as 1.jpg and 1.json")
    if 8 * len(ends) + _SPAN.size * count > MAX_BYTES:
        raise ValueError("A tar index can take 4 GiB at most; index fewer shards, or use TarStream")
    return Saved({"snapshot": snapshot.digest, "count": count}, b"".join([little_endian(ends), *shards]))
