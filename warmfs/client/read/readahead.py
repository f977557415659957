"""Read-ahead: predicting an open file's next reads from its past ones, and fetching them in the background.

`ReadAhead` sees the reads. While they are sequential, it keeps a growing window of blocks in front of them.
Jumps go to `_JumpReadAhead`, which follows reads that recur at even strides. Each hands the blocks that it
predicts to a `Prefetcher`.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warmfs.cache.pool import Block
from warmfs.client.read.ranges import fetch_ahead
from warmfs.client.read.versions import REQUEST_BYTES, Extent, ObjectVersion, RangeRequest, merge
from warmfs.errors import logger
from warmfs.options import KIB, MIB
from warmfs.runtime import forks
from warmfs.runtime.background import spawn
from warmfs.runtime.buffers import allocate
from warmfs.runtime.cancellation import Cancelled, Scope, raise_if_cancelled
from warmfs.runtime.interpreter import RLock
from warmfs.runtime.loop import Task
from warmfs.stores.checksums import Span

_SMALL_HOP_BYTES = 64 * KIB  # Archives are read in order, but hop over headers and padding.
# The window is a multiple of what was read in sequence, which bounds the waste when the sequence ends.
_CAUTIOUS_FACTOR = 2
_CONFIDENT_FACTOR = 8
_CONFIDENT_BYTES = MIB
_REQUESTS_PER_WINDOW = 12
_FIRST_REQUESTS = 2
_PIECES_REQUEST_BYTES = 4 * MIB

_STRIDES_PER_VISIT = 4  # Each visit that keeps to a pattern lets it be fetched so much further ahead.
_MAX_STRIDES = 16
_MAX_VISITS = 16  # That are remembered.
_MAX_UNPREDICTED = 8  # Visits in a row, before the patterns count as ended.
_MAX_STRAYS = 8  # Among more visits that were not expected, three line up by chance.
_LARGE_VISIT_BYTES = 64 * KIB
_LEEWAY = 8  # Compressed chunks differ in size, so a large read may be off by this part of its length.


class ReadAhead:
    has_columns = False  # Then what lies beside a read is seldom wanted.

    def __init__(self, version: ObjectVersion) -> None:
        self._version = version
        self._block_size = version.block_size
        self._hop = min(_SMALL_HOP_BYTES, self._block_size // 2)
        self.streak = 0  # Bytes read in sequence before the latest read.
        self._start = self._end = 0  # The latest read.
        self._frontier = 0  # The first block that has not been asked for.
        self._next_check = 0  # The position at which there may be enough to ask for.
        self._window: Prefetcher | None = None
        self._jumps: _JumpReadAhead | None = None
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        # Threads may share a file. This guards `_window` and `_jumps`, and is not held during a request.
        self._lock = RLock()

    def observe(self, start: int, end: int, unobserved: int) -> None:
        """Call before a read. The `unobserved` bytes were read since the last call, perhaps in sequence."""
        with self._lock:
            self._end += unobserved
            gap = start - self._end
            if -self._hop <= gap <= self._hop or (gap > 0 and start < self._frontier * self._block_size):
                self.streak = max(self.streak + self._end - self._start - abs(gap), 0)
            else:
                self.streak = 0
                if self._window:
                    self._close_window()
                self._jumps = self._jumps or _JumpReadAhead(self._version)
                self._jumps.observe(start, end, self._end)
            self._start, self._end = start, end
            if not start and end >= _CONFIDENT_BYTES:
                self.streak = _CONFIDENT_BYTES  # Headers are shorter.
            elif start < _CONFIDENT_BYTES and end - start >= REQUEST_BYTES and not self.has_columns:
                # A first tensor or member, behind a header. As much again is fetched beside it.
                self.streak = max(self.streak, (end - start) // _CONFIDENT_FACTOR)
            if self.streak * _CAUTIOUS_FACTOR >= self._block_size and end >= self._next_check:
                self._top_up()

    def after_large_read(self) -> None:
        """The read has freed room that was not there before it."""
        with self._lock:
            if self._window and self._end >= self._next_check:
                self._top_up()

    def stop(self) -> None:
        with self._lock:
            self._close_window()
            if self._jumps:
                self._jumps.stop()

    def _close_window(self) -> None:
        window, self._window = self._window, None
        if window:
            window.stop()
        self._frontier = self._next_check = 0

    def _top_up(self) -> None:
        version, block_size = self._version, self._block_size
        self._window = window = self._window or Prefetcher(version)
        current, following = self._start // block_size, -(-self._end // block_size)
        window.release_while(lambda block: block.index < current)
        # Blocks that were asked for can be lost: to the pruner, a failed request or a fork.
        is_lost = not version.pool.find(version.key, following) and following not in window.on_disk
        window.on_disk.difference_update(range(current, following))
        self._frontier = following if is_lost else max(self._frontier, following)
        block_count, has_room = -(-version.size // block_size), True
        if self._frontier >= block_count:
            window.leave_share()
            self._next_check = following * block_size + 1
            return
        factor = _CONFIDENT_FACTOR if self.streak >= _CONFIDENT_BYTES else _CAUTIOUS_FACTOR
        size = min(self.streak * factor, window.share())
        if not self._start:  # It may read no further, so its next reads open the window.
            size = min(size, _FIRST_REQUESTS * min(max(self._end, block_size), REQUEST_BYTES))
        requests = _REQUESTS_PER_WINDOW if self._start else _FIRST_REQUESTS
        per_request = max(int(min(size / requests, REQUEST_BYTES)) // block_size, 1)
        limit = following + int(size) // block_size
        while has_room and self._frontier < block_count and self._frontier + per_request <= limit:
            stop = self._frontier + per_request
            if version.disk:  # So that all processes cut the object alike.
                stop -= stop % per_request
            stop = min(stop, block_count)
            self._frontier = window.request(self._frontier, stop)
            has_room = self._frontier >= stop
        self._next_check = following * block_size + 1 if has_room else self._end


@dataclass(slots=True)
class _Visit:
    """What was read after a jump, up to the next jump."""

    start: int
    end: int
    size: int  # How long the next visit of its pattern may be.
    stride: int = 0  # The distance to the next visit of its pattern, until that has come.
    streak: int = 0  # 1 for the third in a row, and so on.
    predicted: int = 0  # How many of the visits that would follow have been asked for.


class _JumpReadAhead:
    """Strides come from a column of a table, a slice of an array, or one of several streams in a file.

    Several such patterns may be mixed in any order, as when threads share a file.
    """

    def __init__(self, version: ObjectVersion) -> None:
        self._version = version
        self._block_size = version.block_size
        self._prefetcher: Prefetcher | None = None
        self._visits: deque[_Visit] = deque(maxlen=_MAX_VISITS)
        self._current: _Visit | None = None
        self._unpredicted = 0

    def observe(self, start: int, end: int, left_at: int) -> None:
        """Call before a read that does not follow the one before, which ended at `left_at`."""
        version = self._version
        if self._current:
            self._current.end, self._current = max(left_at, self._current.end), None
        last = version.pool.find(version.key, (end - 1) // self._block_size)
        if not (last and last.served):  # Or the reader has been here before.
            self._follow_strides(start, end)

    def stop(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.stop()

    def _follow_strides(self, start: int, end: int) -> None:
        # One of several streams follows only itself, however evenly they are spaced.
        longest = 2 * max(self._block_size, end - start) if start in self._version.earlier_stops else math.inf
        self._current = visit = _Visit(start, end, end - start)
        confidence = _match_stride(visit, list(self._visits), longest)
        self._visits.append(visit)
        self._unpredicted = 0 if confidence else self._unpredicted + 1
        if self._unpredicted > _MAX_UNPREDICTED:
            self.stop()
        if not confidence:
            return
        affordable = self._room() // (visit.size + self._block_size)
        while visit.predicted < min(confidence * _STRIDES_PER_VISIT, _MAX_STRIDES, affordable):
            start = visit.start + (visit.predicted + 1) * visit.stride
            if not (0 <= start < self._version.size and self._request(start, start + visit.size)):
                return
            visit.predicted += 1

    def _room(self) -> float:
        """Half of its share, since a reader may have two patterns."""
        return self._tidy_prefetcher().share() / 2

    def _request(self, start: int, end: int) -> bool:
        """False if there was no room."""
        stop = -(-min(end, self._version.size) // self._block_size)
        return self._tidy_prefetcher().request(start // self._block_size, stop) >= stop

    def _tidy_prefetcher(self) -> "Prefetcher":
        self._prefetcher = prefetcher = self._prefetcher or Prefetcher(self._version)
        prefetcher.release_while(lambda block: block.served or (block.data is None and not block.gate))
        prefetcher.on_disk.clear()
        return prefetcher


def _match_stride(visit: _Visit, known: list[_Visit], longest_stride: float) -> int:
    """Join `visit` to the pattern that it continues. Returns how much of its streak is beyond chance."""
    start, is_large = visit.start, visit.size >= _LARGE_VISIT_BYTES
    leeway = visit.size // _LEEWAY if is_large else visit.size
    near = [each for each in known if abs(start - each.start) <= longest_stride]
    if before := next((v for v in near if v.stride and abs(v.start + v.stride - start) <= leeway), None):
        visit.streak, visit.predicted, before.stride = before.streak + 1, max(before.predicted - 1, 0), 0
    elif before := _middle_of_three(near, known, start, leeway):
        visit.streak = 1
    else:
        return 0
    visit.stride, visit.size = start - before.start, max(visit.size, before.end - before.start)
    is_noisy = sum(each.streak < 2 for each in known) > _MAX_STRAYS
    doubt = (not is_large) + 2 * is_noisy if longest_stride == math.inf else 0
    return max(visit.streak - doubt, 0)


def _middle_of_three(near: list[_Visit], known: list[_Visit], start: int, leeway: int) -> _Visit | None:
    """A visit that lies halfway between `start` and another visit of about its size."""
    for middle in reversed(near):
        stride, size = start - middle.start, middle.end - middle.start
        for first in known if abs(stride) > 2 * leeway else ():
            if (
                abs(middle.start - stride - first.start) <= leeway
                and size / 2 <= first.end - first.start <= size * 2
            ):
                return middle
    return None


class Prefetcher:
    """Fetches blocks in the background for one reader, and keeps them from eviction until it has passed."""

    def __init__(self, version: ObjectVersion) -> None:
        self._version = version
        self._pool = version.pool
        self._fetches: deque[tuple[Task[None], Scope]] = deque()
        self._held: deque[Block] = deque()
        self.on_disk: set[int] = set()  # Requested blocks that are there, or that another process brings.

    def share(self) -> float:
        """The bytes that it may hold. Asking counts it among those who share the room."""
        most = self._version.session.options.concurrency * max(REQUEST_BYTES, self._pool.block_size)
        return min(self._pool.share_of_read_ahead(id(self)), most)

    def leave_share(self) -> None:
        self._pool.end_read_ahead(id(self))

    def request(self, index: int, stop: int) -> int:
        """Ask for those of these blocks that are missing. Returns how far it got before room ran out."""
        version, disk, size = self._version, self._version.disk, self._pool.block_size
        if not self._pool.has_room_ahead((stop - index) * size):
            return index
        claims: list[Block] = []
        try:
            extents, is_on_disk = [], False
            while index < stop:
                start, end = index * size, min(index * size + size, version.size)
                # A block that follows one of this version on disk is taken to be of that version too.
                is_on_disk = bool(disk and disk.preload(start) and (is_on_disk or disk.has(start, end)))
                if is_on_disk:
                    self.on_disk.add(index)
                elif not (found := version.claim(index, claims, ahead=True)):
                    break
                elif isinstance(found, Extent):
                    extents.append(found)
                index += 1
            for request in merge(extents, REQUEST_BYTES):
                self._submit(request)
        except BaseException:
            self._pool.abandon(block for block in claims if not block.prioritize)
            raise
        self._held += claims
        return index

    def request_pieces(self, pieces: Sequence[Span]) -> bool:
        """Ask for those that are missing. False if there is no room."""
        if not self._pool.has_room_ahead(sum(end - start for start, end in pieces)):
            return False
        claims: list[Block] = []
        try:
            lacking = [piece for piece in pieces if not self._version.has_blocks(*piece)]
            found = [self._version.claim_piece(*piece, claims, ahead=True) for piece in lacking]
            extents = [each for each in found if isinstance(each, Extent)]
            for block, (start, end, _) in zip(claims, extents, strict=True):
                # The requests are short, but the system puts their buffers side by side.
                block.memory = block.memory or allocate(end - start, huge_pages=True)
            for request in merge(extents, _PIECES_REQUEST_BYTES):
                self._submit(request)
        except BaseException:
            self._pool.abandon(block for block in claims if not block.prioritize)
            raise
        self._held += claims
        return all(found)

    def release_while(self, is_passed: Callable[[Block], bool]) -> None:
        """Let blocks be evicted again, in the order in which they were asked for."""
        while self._held and is_passed(self._held[0]):
            block = self._held.popleft()
            self._pool.release(block)
            if not block.served and (data := block.data) is not None:
                self._version.session.stats.counts.read_ahead_wasted += len(data)

    def stop(self) -> None:
        for task, scope in self._fetches:
            scope.cancel()
            task.wake()
        self._fetches.clear()
        self.release_while(lambda block: True)
        self.leave_share()

    def _submit(self, request: RangeRequest) -> None:
        version, on_disk, scope = self._version, self.on_disk, Scope()
        blocks = [extent.block for extent in request.extents if extent.block]

        async def fetch() -> None:
            try:
                raise_if_cancelled()
                on_disk.update(each.block.index for each in await fetch_ahead(version, request) if each.block)
            except Cancelled:
                pass
            except Exception as error:  # The reader meets it again if it does want these bytes.
                logger.debug("Reading ahead failed: %s", error)
            finally:
                version.pool.abandon(blocks)

        def prioritize() -> None:
            if scope.call.is_ahead:
                scope.call.is_ahead = False
                task.wake()

        scope.call.is_ahead = True
        while self._fetches and self._fetches[0][0].done.is_set:
            self._fetches.popleft()
        self._fetches.append((task := spawn(fetch(), scope), scope))
        for block in blocks:
            block.prioritize = prioritize if block.gate else None
