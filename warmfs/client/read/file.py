"""Files open for reading. Each yields bytes of the version that it opened, or raises `ObjectChangedError`.

`Reader` serves a read by the cheapest of four ways: a copy from a popular block, a slice of the chunk that it
has last taken from disk, any other cache hit, or `read_ranges`. A Parquet file's chunks go to a
`ColumnReader` instead. `StreamReader` is for objects that must be read in order, and `HeldReader` for a small
one that is in memory whole. All can be pickled.
"""

import contextlib
import errno
import io
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from warmfs.cache.disk import BLOCK_BYTES, DiskStream
from warmfs.cache.pool import Block
from warmfs.client.read.checker import FileChecker
from warmfs.client.read.columns import ColumnReader, open_columns
from warmfs.client.read.ranges import Policy, Source, read_bytes, read_ranges, retry_read
from warmfs.client.read.readahead import ReadAhead
from warmfs.client.read.streams import Stream
from warmfs.client.read.versions import ObjectVersion
from warmfs.errors import object_changed, os_error
from warmfs.options import KIB, MIB
from warmfs.runtime import forks
from warmfs.runtime.buffers import BytesBuilder, Target, allocate, as_bytes
from warmfs.runtime.interpreter import IS_FREE_THREADED
from warmfs.runtime.loop import Work, run
from warmfs.stores.base import Entry, is_changed
from warmfs.stores.checksums import DamagedDownload

if TYPE_CHECKING:
    from warmfs.client.client import Client

T = TypeVar("T")

_LINE_BUFFER_BYTES = 16 * KIB
# A file streams from disk once it has read so much in sequence. A larger read has several threads of its own.
_STREAK_BYTES, _MAX_STREAMED_BYTES = 64 * KIB, 16 * MIB
_BYTES_AFTER_MISS = 32 * MIB  # Read-ahead is left in charge for so long.
_NO_CHUNK = 0, 0, b""


def _settable(attribute: Any) -> Any:
    """`blockcache::` sets `closed`, after closing the file."""
    return property(attribute.__get__, lambda file, value: None)


class _FsspecFile:
    """What fsspec and its users expect of a file, beyond Python's `io`."""

    fs: Any  # The fsspec filesystem that opened it, if one did.
    _client: "Client"
    _source: Source
    entry: Entry
    mode = "rb"
    # fsspec's `blockcache::` gives a file a cache of its own, which it fills through `_fetch_range`.
    blocksize = 4 * MIB
    cache: Any = None

    def info(self) -> dict[str, Any]:
        return dict(self.fs.details_of(self.entry))

    details = property(info)

    @property
    def full_name(self) -> str:
        return str((self.fs.unstrip_protocol if self.fs else self._client.url)(self.entry.name))

    def __repr__(self) -> str:
        return f"<warmfs reader of {self._client.url(self.entry.name)!r}>"

    def _fetch_range(self, start: int, end: int) -> bytes:
        return run(read_bytes(self._source, [slice(start, end)]))[0]


class Reader(_FsspecFile, io.BufferedIOBase):
    # For speed.
    __slots__ = ("_block_size", "_cached", "_chunk", "_is_ready", "_position", "_stats", "_unobserved")

    closed = _settable(io.BufferedIOBase.closed)
    _source: ObjectVersion
    _stream: DiskStream | None = None
    _columns: ColumnReader | None = None
    _missed = range(0)  # What follows the stream's last miss.
    _lines, _lines_start = b"", 0
    _lines_failures = 0  # The version's failed checks when the line buffer was filled.
    _is_unread = True
    _read_to = 0  # How far it has read from the start, with no gap.
    _streak = range(0)  # The reads in sequence, up to the last that was observed.

    def __init__(self, client: "Client", source: ObjectVersion, fs: Any, position: int | None = None) -> None:
        """An unpickled one is given its `position`, and checks its version at the first read."""
        self.fs = fs
        self._client = client
        self.path = source.entry.name
        self.size = source.size
        self._source, self.entry = source, source.entry
        self._block_size = source.block_size
        self._position = position or 0
        if IS_FREE_THREADED:
            self._position_lock = forks.Lock()
        self._is_ready = position is None  # Open, and known to be allowed the cached blocks of its version.
        self._stats = source.session.stats
        self._cached: Mapping[int, Block] = {}  # The blocks that `read` may copy from with no other work.
        self._unobserved = 0  # Bytes of such hits since the last read that did not.
        self._chunk = _NO_CHUNK  # Its start and end, and bytes that are sound.
        self._ahead = ReadAhead(source)
        self._find_columns()
        self._checker = FileChecker(source)

    def readable(self) -> bool:
        self._check_open()
        return True

    seekable = readable

    def tell(self) -> int:
        if not self._is_ready:
            self._check_open()
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if not whence and self._is_ready and type(offset) is int and offset >= 0:
            self._position = offset
            return offset
        if not self._is_ready:
            self._check_open()
        self._position = position = _position_after_seek(self, offset, whence)
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        # A hit inside a popular block takes no lock. A read in sequence leaves this path at each new block.
        start = self._position
        block = self._cached.get(start // self._block_size)
        if block and block.is_popular and type(size) is int and size > 0:
            data, offset = block.data, start % self._block_size
            if offset and data is not None:
                found = data[offset : offset + size].tobytes()
                if len(found) == size and block.data is data and self._position == start:
                    self._position = start + size
                    self._unobserved += size
                    self._stats.counts.ram_hits += 1
                    self._stats.counts.bytes_served += size
                    block.is_touched = True
                    return found
        first, last, chunk = self._chunk
        if type(size) is int and first <= start < start + size <= last and self._position == start:
            self._position = start + size
            self._unobserved += size
            self._stats.counts.bytes_served += size
            return chunk[start - first : start - first + size]
        start, end = self._advance(size)
        if start == end:
            return b""
        try:
            if self._lines and self._lines_hold(start, end):
                return self._lines[start - self._lines_start : end - self._lines_start]
            return self._read(start, end)
        except BaseException:
            self._position = start
            raise

    @property
    def read_buffer(self) -> Callable[[int], bytes | memoryview]:
        """pyarrow prefers this to `read`, and so takes a cached chunk without a copy.

        Only a Parquet file has it, since a wrapper that decodes what it reads may pass attributes on.
        """
        if not self._columns or self.cache is not None:
            raise AttributeError("read_buffer")
        return self._read_buffer

    def _read_buffer(self, size: int, /) -> bytes | memoryview:
        start, end = self._advance(size)
        try:
            if start < end and self._columns and self._columns.takes(start, end):
                return run(self._read_columns(self._columns, start, end))
            return self._read(start, end) if start < end else b""
        except BaseException:
            self._position = start
            raise

    def read1(self, size: int | None = -1, /) -> bytes:
        return self.read(self._block_size if size is None or size < 0 else size)

    def readinto(self, buffer: Any, /) -> int:
        view = as_bytes(buffer)
        if view.readonly:
            raise TypeError("readinto() needs a writable buffer")
        start, end = self._advance(len(view))
        if start == end:
            return 0
        try:
            if self.cache is not None:
                view[: end - start] = self._read(start, end)
            elif pieces := self._from_chunks(start, end):
                for piece in pieces:
                    view[: len(piece)], view = piece, view[len(piece) :]
            else:
                run(self.read_span(slice(start, end), view[: end - start]))
        except BaseException:
            self._position = start
            raise
        return end - start

    readinto1 = readinto

    def readline(self, size: int | None = -1, /) -> bytes:
        start, limit = self._advance(size)
        self._position = position = start
        pieces = []
        while position < limit:
            if not self._lines_hold(position, position + 1):
                self._lines = self._read(position, min(position + _LINE_BUFFER_BYTES, self.size))
                self._lines_start, self._lines_failures = position, self._checker.failures()
            offset, stop = position - self._lines_start, limit - self._lines_start
            line_end = self._lines.find(b"\n", offset, stop) + 1
            pieces.append(self._lines[offset : line_end or stop])
            position += len(pieces[-1])
            if line_end:
                break
        self._position = position
        return b"".join(pieces)

    def close(self) -> None:
        self._is_ready = False
        self._lines, self._cached, self._chunk, self._stream = b"", {}, _NO_CHUNK, None
        if hasattr(self, "_checker"):  # Not if Ctrl-C has interrupted `__init__`.
            self._ahead.stop()
            if self._columns:
                self._columns.stop()
            if self._position >= self.size and self._read_to + self._unobserved >= self.size:
                self._checker.note_read_through()
            self._checker.close()
        super().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._client.reopen, (self._source.entry, self.tell(), self.fs)

    def _advance(self, size: int | None) -> tuple[int, int]:
        if not self._is_ready:
            self._check_open()
            run(_confirm_version(self._source))
            self._is_ready = True
        size = -1 if size is None else operator.index(size)
        # No call between taking the position and moving it, so threads that share a file never overlap.
        start = self._position
        end = self.size if size < 0 or start + size > self.size else start + size
        if end <= start:
            return start, start
        self._position = end
        return start, end

    if IS_FREE_THREADED:  # There that takes a lock. `read` moves the position too, so it holds it throughout.
        _advance_unlocked, _read_unlocked = _advance, read

        def read(self, size: int | None = -1, /) -> bytes:
            with self._position_lock:
                return self._read_unlocked(size)

        def _advance(self, size: int | None) -> tuple[int, int]:
            with self._position_lock:
                return self._advance_unlocked(size)

    def _lines_hold(self, start: int, end: int) -> bool:
        is_inside = self._lines_start <= start and end <= self._lines_start + len(self._lines)
        return is_inside and self._lines_failures == self._checker.failures()

    def _read(self, start: int, end: int) -> bytes:
        if self.cache is not None:
            return bytes(self.cache._fetch(start, end))
        if self._columns and self._columns.takes(start, end):
            return run(self._copy_columns(self._columns, start, end))
        if self._source.disk and (pieces := self._from_chunks(start, end)):
            whole = cast(bytes, pieces[0].obj)
            return whole if len(whole) == len(pieces[0]) == end - start else b"".join(pieces)
        self._observe(start, end)
        is_checked = self._checker.is_due(end - start)
        is_hit_allowed = not (is_checked and self._may_retry(start, end))
        data = self._source.read_cached(start, end, self._ahead.streak) if is_hit_allowed else None
        if data is None:
            data = run(self._fetch(start, end))
        elif is_checked:
            run(self._checker.check([Target(start, end, memoryview(data))]))
        self._note_read(start, end)
        return data

    def _from_chunks(self, start: int, end: int) -> list[memoryview] | None:
        """A read in sequence of what is on disk alone, and needs no check but the disk's own."""
        pieces, position = list[memoryview](), start
        while position < end:
            first, last, chunk = self._chunk
            if not first <= position < last:
                if not (pieces or self._may_stream(start, end)) or not (found := self._next_chunk(position)):
                    return None
                first, last, chunk = self._chunk = found
            pieces.append(memoryview(chunk)[position - first : min(end, last) - first])
            position = last
        self._unobserved += end - start
        self._source.note_served(end, end - start)
        return pieces

    def _streak_start(self, start: int) -> int:
        """Where the sequence began that a read from there continues, perhaps after a small hop."""
        gap = start - self._streak.stop - self._unobserved
        return self._streak.start if -_STREAK_BYTES <= gap <= _STREAK_BYTES else start

    def _may_stream(self, start: int, end: int) -> bool:
        since = self._streak_start(start)
        is_in_sequence = (since < start or not start) and end - since >= _STREAK_BYTES
        return is_in_sequence and end - start <= _MAX_STREAMED_BYTES and start not in self._missed

    def _next_chunk(self, position: int) -> tuple[int, int, bytes] | None:
        source, start = self._source, position - position % BLOCK_BYTES
        if not source.disk or source.size <= BLOCK_BYTES:
            return None
        if source.pool.find(source.key, position // self._block_size) or self._checker.is_due(0):
            return None
        self._stream = stream = self._stream or DiskStream(source.disk)
        if not (chunk := stream.read_block(start)):
            self._chunk, self._missed = _NO_CHUNK, range(start, start + _BYTES_AFTER_MISS)
            return None
        self._is_unread, source.has_bypassed_ram = False, True
        self._stats.counts.ram_misses += 1
        self._stats.counts.disk_hits += 1
        return start, start + len(chunk), chunk

    async def read_span(self, span: slice, into: memoryview | None = None) -> bytes:
        """Return those bytes, or put them `into` a buffer. The position stays where it is."""
        start, end, _ = span.indices(self.size)
        if end <= start:
            return b""
        if self._columns and self._columns.takes(start, end):
            return await self._copy_columns(self._columns, start, end, into)
        return await self._read_blocks(start, end, into)

    def _find_columns(self) -> None:
        self._columns = open_columns(self._source)
        self._ahead.has_columns = bool(self._columns)

    async def _copy_columns(
        self, columns: ColumnReader, start: int, end: int, into: memoryview | None = None
    ) -> bytes:
        builder = BytesBuilder(end - start if into is None else 0)
        await self._read_columns(columns, start, end, builder.view if into is None else into)
        return builder.finish()

    async def _read_columns(
        self, columns: ColumnReader, start: int, end: int, into: memoryview | None = None
    ) -> memoryview:
        if not await columns.observe(start, end):
            await self._read_blocks(start, end, into := allocate(end - start) if into is None else into)
            return into
        view = await self._retrying(start, end, lambda: columns.read(start, end, into, self._checker))
        self._is_unread = False
        if self._is_ready:
            self._cached = self._checker.checked_blocks()
        return view

    async def _read_blocks(self, start: int, end: int, into: memoryview | None = None) -> bytes:
        self._observe(start, end)
        data = await self._fetch(start, end, into)
        self._note_read(start, end)
        return data

    def _fetch(self, start: int, end: int, into: memoryview | None = None) -> Work[bytes]:
        async def read() -> bytes:
            policy = Policy(
                streak=self._ahead.streak, checker=None if end - start == self.size else self._checker
            )
            if into is None:
                return (await read_bytes(self._source, [slice(start, end)], policy))[0]
            await read_ranges(self._source, [(start, end)], [into], policy)
            return b""

        return self._retrying(start, end, read)

    def _retrying(self, start: int, end: int, read: Callable[[], Work[T]]) -> Work[T]:
        def attempt() -> Work[T]:
            self._checker.stop()
            self._checker, self._lines = FileChecker(self._source), b""
            return read()

        return retry_read(attempt, after=(DamagedDownload,)) if self._may_retry(start, end) else read()

    def _may_retry(self, start: int, end: int) -> bool:
        """Whether damage can be mended by downloading again, since no earlier read matters."""
        return self._is_unread or end - start == self.size

    def _note_read(self, start: int, end: int) -> None:
        self._is_unread = False
        if end == self.size and start and not self._columns:
            self._find_columns()
        if end - start > self._block_size:
            self._ahead.after_large_read()
        if self._is_ready:
            self._cached = self._checker.checked_blocks()

    def _observe(self, start: int, end: int) -> None:
        if self._source.disk:
            self._streak = range(self._streak_start(start), end)
        unobserved, self._unobserved = self._unobserved, 0
        if start <= self._read_to + unobserved:
            self._read_to = end
        self._ahead.observe(start, end, unobserved)

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")


class HeldReader(_FsspecFile, io.BufferedReader):
    """It is no `BytesIO` itself, since libraries read those whole and leave their position alone."""

    closed = _settable(io.BufferedReader.closed)

    def __init__(self, client: "Client", entry: Entry, content: bytes, fs: Any) -> None:
        io.BufferedReader.__init__(self, io.BytesIO(content))
        self.fs = fs
        self._client = client
        self.path = entry.name
        self.size = entry.size
        self.entry = entry

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return super().seek(_position_after_seek(self, offset, whence))

    async def read_span(self, span: slice) -> bytes:
        return cast(io.BytesIO, self.raw).getvalue()[span]

    def _fetch_range(self, start: int, end: int) -> bytes:
        return cast(io.BytesIO, self.raw).getvalue()[start:end]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._client.reopen, (self.entry, self.tell(), self.fs)


class StreamReader(_FsspecFile, io.BufferedReader):
    closed = _settable(io.BufferedReader.closed)
    _source: Stream

    def __init__(self, client: "Client", stream: Stream, fs: Any, position: int | None = None) -> None:
        """An unpickled one is given its `position`, and checks its version at the first read."""
        super().__init__(_RawStream(stream, position or 0, is_confirmed=position is None))
        self.fs = fs
        self._client = client
        self.path = stream.entry.name
        self._source, self.entry = stream, stream.entry

    @property
    def size(self) -> int | None:
        """None until the end has been reached, if the server does not say."""
        return self._source.size

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._client.reopen, (self._source.entry, self.tell(), self.fs, self._source.checksums)


class _RawStream(io.RawIOBase):
    def __init__(self, stream: Stream, position: int, *, is_confirmed: bool) -> None:
        self._stream = stream
        self._position = position
        self._is_confirmed = is_confirmed

    def readable(self) -> bool:
        return True

    seekable = readable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origin = run(self._ready().find_size()) if whence == io.SEEK_END else self._position * whence
        if (position := origin + operator.index(offset)) < 0:
            raise _before_the_start(self._stream.url)
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        view = as_bytes(buffer)
        data = run(self._ready().read_some(self._position, len(view)))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        data = run(self._ready().read_span(slice(self._position, None)))
        self._position += len(data)
        return data

    def close(self) -> None:
        with contextlib.closing(self._stream):
            super().close()

    def _ready(self) -> Stream:
        if not self._is_confirmed:
            run(_confirm_version(self._stream))
            self._is_confirmed = True
        return self._stream


async def _confirm_version(source: Source) -> None:
    """Raise unless the store still has this version, and lets these credentials read it."""
    tree, name = source.session.tree, source.session.pinned_name(source.entry)
    try:
        current = tree.trusted_stat(name) or await tree.fresh_stat(name)
    except FileNotFoundError:
        current = None
    if is_changed(source.entry.version, current):
        raise object_changed(source.url)


def _position_after_seek(file: Reader | HeldReader, offset: int, whence: int) -> int:
    position = operator.index(offset)
    if whence == io.SEEK_CUR:
        position += file.tell()
    elif whence == io.SEEK_END:
        position += file.size
    elif whence != io.SEEK_SET:
        raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
    if position < 0:
        raise _before_the_start(file._client.url(file.path))
    return position


def _before_the_start(url: str) -> OSError:
    """zipfile and others expect a local file's error."""
    return os_error(errno.EINVAL, url, "Cannot seek before the start of the file")
