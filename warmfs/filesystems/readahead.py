"""Fetching what a sequential reader is about to want. A random reader triggers nothing."""

from collections import deque

from warmfs.cache.blocks import Block
from warmfs.cancellation import Cancelled, Scope
from warmfs.errors import logger
from warmfs.filesystems.ranges import REQUEST_BYTES, ObjectVersion, Piece, join_adjacent
from warmfs.options import KIB, MIB

_SMALL_HOP_BYTES = 64 * KIB  # Archives are read in order, but hop over headers and padding.
# The window is a multiple of what was read in sequence, which bounds the waste when the sequence ends.
_CAUTIOUS_FACTOR = 2
_CONFIDENT_FACTOR = 8
_CONFIDENT_BYTES = 4 * MIB
_REQUESTS_PER_WINDOW = 8


class ReadAhead:
    def __init__(self, source: ObjectVersion) -> None:
        self._source = source
        self._pool = source.backend.pool
        self._block_size = self._pool.block_size
        self._block_count = -(-source.entry.size // self._block_size)
        self._hop = min(_SMALL_HOP_BYTES, self._block_size // 2)
        self.streak = 0  # Bytes read in sequence before the latest read.
        self._start = self._end = 0  # The latest read.
        self._frontier = 0  # The first block that has not been asked for.
        self._next_check = 0  # The position at which there may be enough to ask for.
        self._held: deque[Block] = deque()
        self._on_disk: set[int] = set()  # Blocks of the window that are, or that another process brings.
        self._scope: Scope | None = None

    def observe(self, start: int, end: int) -> None:
        """Call before each read."""
        gap = start - self._end
        if -self._hop <= gap <= self._hop or (gap > 0 and start < self._frontier * self._block_size):
            self.streak = max(self.streak + self._end - self._start - abs(gap), 0)
        else:
            self.streak = 0
            if self._scope:
                self.stop()
        self._start, self._end = start, end
        if self.streak * _CAUTIOUS_FACTOR >= self._block_size and end >= self._next_check:
            self._top_up()

    def after_large_read(self) -> None:
        """The read has freed room that was not there before it."""
        if self._scope and self._end >= self._next_check:
            self._top_up()

    def stop(self) -> None:
        scope, self._scope = self._scope, None
        if scope:
            scope.cancel()
            self._release(before=self._block_count)
            self._pool.end_read_ahead(id(self))
        self._frontier = self._next_check = 0
        self._on_disk = set()

    def _top_up(self) -> None:
        block_size = self._block_size
        self._scope = scope = self._scope or Scope()
        self._release(before=self._start // block_size)
        following = -(-self._end // block_size)
        # Blocks that were asked for can be lost: to the pruner, a failed request or a fork.
        is_lost = not self._pool.find(self._source.key, following) and following not in self._on_disk
        self._on_disk.difference_update(range(self._start // block_size, following))
        self._frontier = following if is_lost else max(self._frontier, following)
        if self._frontier >= self._block_count:
            self._pool.end_read_ahead(id(self))
            self._next_check = following * block_size + 1
            return
        window = min(
            self.streak * (_CONFIDENT_FACTOR if self.streak >= _CONFIDENT_BYTES else _CAUTIOUS_FACTOR),
            self._source.backend.workers.limit * max(REQUEST_BYTES, block_size),
            self._pool.share_of_read_ahead(id(self)),
        )
        per_request = max(int(min(window / _REQUESTS_PER_WINDOW, REQUEST_BYTES)) // block_size, 1)
        limit = following + int(window) // block_size
        has_room = True
        while has_room and self._frontier < self._block_count and self._frontier + per_request <= limit:
            stop = self._frontier + per_request
            if self._source.disk:  # So that all processes cut the object alike.
                stop -= stop % per_request
            has_room = self._request(min(stop, self._block_count), scope)
        self._next_check = following * block_size + 1 if has_room else self._end

    def _request(self, stop: int, scope: Scope) -> bool:
        """Ask for the missing blocks from the frontier to `stop`. False if the cache ran out of room."""
        if not self._pool.has_room_ahead((stop - self._frontier) * self._block_size):
            return False
        claims: list[Block] = []
        try:
            pieces, is_on_disk = [], False
            while self._frontier < stop:
                if is_on_disk := self._source.disk_has(self._frontier, follows_one=is_on_disk):
                    self._on_disk.add(self._frontier)
                elif not (found := self._source.claim(self._frontier, claims, ahead=True)):
                    break
                elif isinstance(found, Piece):
                    pieces.append(found)
                self._frontier += 1
            for run in join_adjacent(pieces, float("inf")):
                self._submit(run, scope)
        except BaseException:
            self._pool.abandon(block for block in claims if not block.hasten)
            raise
        self._held += claims
        return self._frontier >= stop

    def _submit(self, run: list[Piece], scope: Scope) -> None:
        source, pool, on_disk = self._source, self._pool, self._on_disk
        blocks = [piece.block for piece in run if piece.block]

        def fetch() -> None:
            try:
                busy = scope.run(lambda: [] if scope.cancelled else source.fetch(run))
                on_disk.update(piece.block.index for piece in busy if piece.block)
            except Cancelled:
                pass
            except Exception as error:  # The reader meets it again if it does want these bytes.
                logger.debug("Reading ahead failed: %s", error)
            finally:
                pool.abandon(blocks)

        task = source.backend.workers.submit(fetch)

        def hasten() -> None:
            try:
                task.hasten()
            except BaseException:
                pool.abandon(blocks)  # On the reader's thread, Ctrl-C can come before `fetch` has begun.
                raise

        for block in blocks:
            block.hasten = hasten

    def _release(self, before: int) -> None:
        while self._held and self._held[0].index < before:
            self._pool.release(self._held.popleft())
