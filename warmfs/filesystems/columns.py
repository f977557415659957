"""Where a Parquet file's columns lie. They are too uneven, and read in too mixed an order, to be guessed."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import cachetools

from warmfs import forks
from warmfs.filesystems import thrift
from warmfs.filesystems.ranges import ObjectVersion
from warmfs.options import MIB

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
_MOST_FOOTER_BYTES = MIB  # Reading one takes about a fifth of a second for each MiB.
_MOST_REMEMBERED_CHUNKS = 20_000
# The numbers of fields in parquet.thrift.
_ROW_GROUPS, _COLUMNS, _META_DATA = 4, 1, 3
_COMPRESSED_SIZE, _DATA_PAGE_OFFSET, _DICTIONARY_PAGE_OFFSET = 7, 9, 11


class Chunk(NamedTuple):
    start: int
    end: int
    group: int
    column: int


_lock = forks.Lock()  # Guards the layouts.
_layouts: cachetools.LRUCache[object, list[Chunk]] = cachetools.LRUCache(
    _MOST_REMEMBERED_CHUNKS, lambda chunks: min(len(chunks) + 10, _MOST_REMEMBERED_CHUNKS)
)


class Scan:
    """One reader's way through the chunks."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self._chunks = chunks
        self._groups: set[int] = set()
        self._columns: set[int] = set()
        self._asked: set[Chunk] = set()  # By the reader, or ahead of it.
        self._upcoming: Iterator[Chunk] = iter(())
        self._first_group = len(chunks)
        self._ahead: set[Chunk] = set()
        self.bytes_ahead = 0
        self.bytes_read = 0

    def note(self, start: int, end: int) -> None:
        index = max(bisect.bisect_right(self._chunks, start, key=lambda chunk: chunk.start) - 1, 0)
        for chunk in self._chunks[index : bisect.bisect_left(self._chunks, end, key=lambda c: c.start)]:
            covered = min(end, chunk.end) - max(start, chunk.start)
            if start == chunk.start or 2 * covered > chunk.end - chunk.start:  # A buffer may only graze it.
                self._note_chunk(chunk)
        self.bytes_read += end - start

    def take_next(self) -> Chunk | None:
        """One row group is no scan: a worker may have been given just that."""
        chunk = next(self._upcoming, None) if len(self._groups) > 1 else None
        if chunk:
            self._asked.add(chunk)
            self._ahead.add(chunk)
            self.bytes_ahead += chunk.end - chunk.start
        return chunk

    def _note_chunk(self, chunk: Chunk) -> None:
        if chunk in self._ahead:
            self._ahead.remove(chunk)
            self.bytes_ahead -= chunk.end - chunk.start
        self._asked.add(chunk)
        self._groups.add(chunk.group)
        if chunk.column not in self._columns or chunk.group < self._first_group:
            self._columns.add(chunk.column)
            self._first_group = first = min(self._first_group, chunk.group)
            columns, asked = self._columns, self._asked
            self._upcoming = (
                c for c in self._chunks if c.column in columns and c.group >= first and c not in asked
            )


def is_parquet(source: ObjectVersion) -> bool:
    """As far as the cache can tell. It makes no request."""
    return (source.peek(source.entry.size - len(_MAGIC), source.entry.size) or b"") == _MAGIC


def find_scan(source: ObjectVersion) -> Scan | None:
    """From a footer that a reader has brought into the cache."""
    end = source.entry.size - _TRAILER_BYTES
    with _lock:
        chunks = _layouts.get(source.key)
    if chunks is None:
        length = int.from_bytes(source.peek(end, end + 4) or b"", "little")
        if not 0 < length <= _MOST_FOOTER_BYTES or not (footer := source.peek(end - length, end)):
            return None
        try:
            chunks = sorted(_chunks_in(footer, end - length))
        except (AttributeError, LookupError, TypeError, ValueError):
            chunks = []
        with _lock:
            _layouts[source.key] = chunks
    return Scan(chunks) if chunks else None


def _chunks_in(footer: bytes, data_end: int) -> Iterator[Chunk]:
    for group, row_group in enumerate(thrift.read_struct(footer, _ROW_GROUPS)[_ROW_GROUPS]):
        for column, described in enumerate(row_group[_COLUMNS]):
            meta = described[_META_DATA]
            start = min(meta[_DATA_PAGE_OFFSET], meta.get(_DICTIONARY_PAGE_OFFSET) or data_end)
            if 0 <= start < (end := start + meta[_COMPRESSED_SIZE]) <= data_end:
                yield Chunk(start, end, group, column)
