"""Which column chunks of a Parquet file a reader will want next.

Libraries read a Python file one chunk at a time, however many threads they have, so each chunk that is not
foreseen costs a round trip. Without a `Plan`, a column or a row group is known to be wanted once it has been
read. Further row groups are guessed, and only a little if the reader may be choosing among them.
"""

import bisect
import weakref
from typing import NamedTuple

from warmfs.client.read.parquet import Chunk, Layout
from warmfs.client.read.plans import Plan
from warmfs.client.read.versions import ObjectVersion
from warmfs.client.session import Session
from warmfs.options import KIB, MIB
from warmfs.runtime import forks

_MAX_HOP = 16  # In row groups. A library's threads take about so many in a mixed order.
_MAX_GAP_BYTES = 4 * KIB  # Some writers put a chunk's description after it.
# So many times what has been read may be fetched ahead, which bounds the waste when a scan ends early.
_FACTOR, _LEAST_AHEAD_BYTES = 16, 4 * MIB
_CAUTIOUS_FACTOR = 0.1  # For a reader who may stop at any row group.


class _Habit(NamedTuple):
    """A filesystem's last scan, if it went through all the row groups of its file."""

    name: str
    schema: int
    columns: set[int]
    is_repeated: bool  # The scan before it took the same columns of another file.
    bytes_read: int  # By all such scans in a row.


_lock = forks.Lock()  # Guards the habits.
_habits = weakref.WeakKeyDictionary[Session, _Habit]()


class ColumnScan:
    """One reader's way through the chunks. A stretch is the row groups since its last long leap."""

    def __init__(self, layout: Layout, version: ObjectVersion, *, has_seen_footer: bool) -> None:
        """`has_seen_footer` means through another open file, as a scan of whole files does."""
        self.layout = layout
        self._chunks = layout.chunks
        self._starts = [chunk.start for chunk in layout.chunks]
        self._session, self._name = version.session, version.entry.name
        self._has_seen_footer = has_seen_footer
        self._plan: Plan | None = None
        self._groups: set[int] = set()  # Those of the stretch that it has been in.
        self._first_group = self._last_group = 0
        self._has_neighbours = False  # Whether any two of them are next to each other.
        self._columns: set[int] = set()
        self._expected: set[int] = set()  # The columns of its habit.
        self._bytes_before = 0  # Those of its habit.
        self._asked: set[Chunk] = set()  # By the reader, or ahead of it.
        self._finished: set[Chunk] = set()  # Read to their end.
        self._next = 0  # No chunk before this one is wanted.
        self._ahead: set[Chunk] = set()
        self._bytes_read = 0  # In the stretch.
        self.bytes_ahead = 0

    @property
    def has_read_all(self) -> bool:
        return len(self._finished) == len(self._chunks)

    def unplanned_group(self, start: int) -> int | None:
        """The row group at that offset, if reading there may be the start of another call."""
        chunk, plan = self._chunks[max(bisect.bisect_right(self._starts, start) - 1, 0)], self._plan
        is_known = chunk.column in self._columns and (not plan or chunk.group in plan.groups)
        return None if is_known else chunk.group

    def follow(self, plan: Plan | None) -> None:
        if plan and plan != self._plan:
            self._columns, self._expected = set(plan.columns), set()
            self._next = self._first_of(min(plan.groups))
        self._plan = plan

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
        chunks, sure = self._chunks, self._plan.groups if self._plan else self._groups
        if (room := most_ahead - self.bytes_ahead) <= 0 or not sure:
            return []
        first_guess, most_guessed = self._guess(last_sure := max(sure))
        last_group = chunks[-1].group if most_guessed else last_sure

        def is_wanted(chunk: Chunk) -> bool:
            is_chosen = chunk.column in self._columns or chunk.column in self._expected
            is_near = chunk.group in sure or first_guess <= chunk.group <= last_group
            return is_chosen and is_near and chunk not in self._asked

        while self._next < len(chunks) and (each := chunks[self._next]).group <= last_group:
            if is_wanted(each):
                break
            self._next += 1
        found: list[Chunk] = []
        for index in range(self._next, len(chunks)):
            chunk = chunks[index]
            size = chunk.end - chunks[self._next].start
            if found and (size > room or chunk.start - found[-1].end > _MAX_GAP_BYTES):
                break
            if not is_wanted(chunk) or (chunk.group not in sure and self.bytes_ahead + size > most_guessed):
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
        count = self._bytes_read + (last.bytes_read if last and is_repeated else 0)
        habit = _Habit(self._name, self.layout.schema, self._columns, is_repeated, count)
        with _lock:
            if len(self._groups) > self._chunks[-1].group:
                _habits[self._session] = habit
            else:
                _habits.pop(self._session, None)

    def _habit(self) -> _Habit | None:
        """If it is from another file like this one."""
        with _lock:
            habit = _habits.get(self._session)
        return habit if habit and habit.schema == self.layout.schema and habit.name != self._name else None

    def _guess(self, last_sure: int) -> tuple[int, float]:
        """The first row group that may be fetched on a guess, and how many bytes may then be ahead."""
        span, clustered = self._last_group - self._first_group + 1, self.layout.clustered
        # A worker may have been given one row group or every nth, and a filter skips those that fail it.
        is_thorough = self._has_neighbours and 2 * len(self._groups) >= span
        is_from_start = not self._first_group
        if self._plan:  # One call after another may be going through the file.
            is_cautious, goes_on = True, is_thorough and not self._groups <= self._plan.groups
        elif not clustered.isdisjoint(self._columns | self._expected):  # A filter's column is read too.
            is_cautious, goes_on = True, is_thorough or (is_from_start and bool(self._expected))
        else:
            # By a column that is yet to come.
            may_be_filtered = max(clustered, default=-1) > max(self._columns, default=-1)
            is_whole = bool(self._expected) or (self._has_seen_footer and not may_be_filtered)
            is_cautious, goes_on = False, is_thorough or (is_from_start and is_whole)
        if not goes_on:
            return last_sure + 1, 0
        if is_cautious:
            return last_sure + 1, (self._bytes_before + self._bytes_read) * _CAUTIOUS_FACTOR
        return self._first_group, max(self._bytes_read * _FACTOR, _LEAST_AHEAD_BYTES)

    def _first_of(self, group: int) -> int:
        return bisect.bisect_left(self._chunks, group, key=lambda chunk: chunk.group)

    def _note_chunk(self, chunk: Chunk) -> None:
        if chunk in self._ahead:
            self._ahead.remove(chunk)
            self.bytes_ahead -= chunk.end - chunk.start
        group, is_unforeseen = chunk.group, chunk not in self._asked
        self._asked.add(chunk)
        if not (self._groups or self._plan) and (habit := self._habit()) and habit.is_repeated:
            self._expected, self._bytes_before = habit.columns, habit.bytes_read
        if not self._groups or max(self._first_group - group, group - self._last_group) > _MAX_HOP:
            self._groups.clear()
            self._has_neighbours = False
            self._first_group = self._last_group = group
            self._next = self._bytes_read = 0
        if chunk.column not in self._expected:
            self._expected, self._bytes_before = set(), 0
        if chunk.column not in self._columns:
            self._next = 0
        elif is_unforeseen:  # The rest of its row group may have been passed over.
            self._next = min(self._next, self._first_of(group))
        self._columns.add(chunk.column)
        self._groups.add(group)
        self._has_neighbours |= group - 1 in self._groups or group + 1 in self._groups
        self._first_group, self._last_group = min(self._first_group, group), max(self._last_group, group)
