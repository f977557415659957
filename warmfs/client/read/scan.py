"""Which column chunks of a Parquet file a reader will want next.

Libraries read a Python file one chunk at a time, however many threads they have, so each chunk that is not
foreseen costs a round trip. But they do not say which columns or row groups they are after. A column is
known to be wanted once it has been read. Row groups are guessed from the strongest evidence that there is.
"""

import bisect
import math
import weakref
from typing import NamedTuple

from warmfs.client.read.parquet import Chunk, Layout
from warmfs.client.read.versions import ObjectVersion
from warmfs.client.session import Session
from warmfs.options import KIB, MIB
from warmfs.runtime import forks

_MAX_HOP = 16  # In row groups. A library's threads take about so many in a mixed order.
_MAX_GAP_BYTES = 4 * KIB  # Some writers put a chunk's description after it.
# So many times what has been read may be fetched ahead, which bounds the waste when a scan ends early.
_FACTOR, _LEAST_AHEAD_BYTES = 16, 4 * MIB
# A filter may end a scan at any row group. One that has skipped the first groups is surely at work.
_GROUPS_FACTOR_FROM_START, _GROUPS_FACTOR = 3, 1


class _Habit(NamedTuple):
    """A filesystem's last scan, if it went through all the row groups of its file."""

    name: str
    schema: int
    columns: set[int]
    is_repeated: bool  # The scan before it took the same columns of another file.


_lock = forks.Lock()  # Guards the habits.
_habits = weakref.WeakKeyDictionary[Session, _Habit]()


class ColumnScan:
    """One reader's way through the chunks. A stretch is the row groups since its last long leap."""

    def __init__(self, layout: Layout, version: ObjectVersion, *, is_planned: bool) -> None:
        """A scan `is_planned` if its footer was read beforehand, as only those of whole files do."""
        self._layout = layout
        self._chunks = layout.chunks
        self._starts = [chunk.start for chunk in layout.chunks]
        self._session, self._name = version.session, version.entry.name
        self._is_planned = is_planned
        self._groups: set[int] = set()  # Those of the stretch that it has been in.
        self._first_group = self._last_group = 0
        self._has_neighbours = False  # Whether any two of them are next to each other.
        self._columns: set[int] = set()
        self._expected: set[int] = set()  # The columns of its habit.
        self._asked: set[Chunk] = set()  # By the reader, or ahead of it.
        self._finished: set[Chunk] = set()  # Read to their end.
        self._next = 0  # No chunk before this one is wanted.
        self._ahead: set[Chunk] = set()
        self._bytes_read = 0  # In the stretch.
        self.bytes_ahead = 0

    @property
    def has_read_all(self) -> bool:
        return len(self._finished) == len(self._chunks)

    def note_read(self, start: int, end: int) -> None:
        first = max(bisect.bisect_right(self._starts, start) - 1, 0)
        for chunk in self._chunks[first : bisect.bisect_left(self._starts, end)]:
            covered = min(end, chunk.end) - max(start, chunk.start)
            if start == chunk.start or 2 * covered > chunk.end - chunk.start:  # A buffer may only graze it.
                self._note_chunk(chunk)
            if start < chunk.end <= end:
                self._finished.add(chunk)
        self._bytes_read += end - start

    def chunk_around(self, offset: int) -> Chunk | None:
        """The chunk of a wanted column that goes on past that offset."""
        chunk = self._chunks[bisect.bisect_left(self._starts, offset) - 1]
        return chunk if chunk.start < offset < chunk.end and chunk.column in self._columns else None

    def predict(self, most_ahead: float) -> list[Chunk]:
        """The next chunks that the reader will want, as many as lie side by side."""
        chunks, last_group = self._chunks, self._horizon()
        room = min(max(self._bytes_read * _FACTOR, _LEAST_AHEAD_BYTES), most_ahead) - self.bytes_ahead
        if room <= 0 or last_group < 0:
            return []
        while self._next < len(chunks) and not self._is_wanted(chunks[self._next]):
            self._next += 1
        found: list[Chunk] = []
        for index in range(self._next, len(chunks)):
            chunk = chunks[index]
            if found and (chunk.end - found[0].start > room or chunk.start - found[-1].end > _MAX_GAP_BYTES):
                break
            if chunk.group > last_group or not self._is_wanted(chunk):
                break
            found.append(chunk)
        return found

    def note_requested(self, chunks: list[Chunk]) -> None:
        self._asked.update(chunks)
        self._ahead.update(chunks)
        self.bytes_ahead += sum(chunk.end - chunk.start for chunk in chunks)

    def stop(self) -> None:
        """A folder's files are scanned alike, so the next need not show each of its columns first."""
        if not self._groups:
            return
        is_repeated = (last := self._habit()) is not None and last.columns == self._columns
        with _lock:
            if len(self._groups) > self._chunks[-1].group:
                _habits[self._session] = _Habit(self._name, self._layout.schema, self._columns, is_repeated)
            else:
                _habits.pop(self._session, None)

    def _habit(self) -> _Habit | None:
        """If it is from another file like this one."""
        with _lock:
            habit = _habits.get(self._session)
        return habit if habit and habit.schema == self._layout.schema and habit.name != self._name else None

    def _horizon(self) -> float:
        """The last row group that may be fetched ahead, or -1."""
        span, clustered = self._last_group - self._first_group + 1, self._layout.clustered
        # A worker may have been given one row group or every nth, and a filter skips those that fail it.
        is_thorough = self._has_neighbours and 2 * len(self._groups) >= span
        if not clustered.isdisjoint(self._columns | self._expected):  # A filter's column is read too.
            factor = _GROUPS_FACTOR if self._first_group else _GROUPS_FACTOR_FROM_START
            if is_thorough:
                return self._last_group + factor * span
            return self._last_group if self._expected and span == 1 else -1
        if is_thorough:
            return math.inf
        if self._first_group or not self._groups:
            return -1
        may_be_filtered = max(clustered, default=-1) > max(self._columns)  # By a column that is yet to come.
        return math.inf if self._expected or (self._is_planned and not may_be_filtered) else -1

    def _is_wanted(self, chunk: Chunk) -> bool:
        is_chosen = chunk.column in self._columns or chunk.column in self._expected
        return is_chosen and chunk.group >= self._first_group and chunk not in self._asked

    def _note_chunk(self, chunk: Chunk) -> None:
        if chunk in self._ahead:
            self._ahead.remove(chunk)
            self.bytes_ahead -= chunk.end - chunk.start
        self._asked.add(chunk)
        group = chunk.group
        if not self._groups:
            habit = self._habit()
            self._expected = habit.columns if habit and habit.is_repeated else set()
        if not self._groups or max(self._first_group - group, group - self._last_group) > _MAX_HOP:
            self._groups.clear()
            self._has_neighbours = False
            self._first_group = self._last_group = group
            self._next = self._bytes_read = 0
        if chunk.column not in self._expected:
            self._expected = set()
        if chunk.column not in self._columns or group < self._first_group:
            self._next = 0
        self._columns.add(chunk.column)
        self._groups.add(group)
        self._has_neighbours |= group - 1 in self._groups or group + 1 in self._groups
        self._first_group, self._last_group = min(self._first_group, group), max(self._last_group, group)
