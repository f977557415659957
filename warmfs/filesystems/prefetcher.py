"""Blocks fetched in the background for one reader, and kept from eviction until it has come by."""

from collections import deque
from collections.abc import Callable

from warmfs.cache.blocks import Block
from warmfs.cancellation import Cancelled, Scope
from warmfs.errors import logger
from warmfs.filesystems.pieces import Piece, join_adjacent
from warmfs.filesystems.ranges import REQUEST_BYTES, ObjectVersion


class Prefetcher:
    def __init__(self, source: ObjectVersion) -> None:
        self._source = source
        self._pool = source.backend.pool
        self._scope = Scope()
        self._held: deque[Block] = deque()
        self.on_disk: set[int] = set()  # Blocks asked for that are, or that another process brings.

    def share(self) -> float:
        """The bytes that it may hold. Asking counts it among those who share the room."""
        most = self._source.backend.workers.limit * max(REQUEST_BYTES, self._pool.block_size)
        return min(self._pool.share_of_read_ahead(id(self)), most)

    def leave_share(self) -> None:
        self._pool.end_read_ahead(id(self))

    def request(self, index: int, stop: int) -> int:
        """Ask for those of these blocks that are missing. Returns how far it got before room ran out."""
        if not self._pool.has_room_ahead((stop - index) * self._pool.block_size):
            return index
        claims: list[Block] = []
        try:
            pieces, is_on_disk = [], False
            while index < stop:
                if is_on_disk := self._source.disk_has(index, follows_one=is_on_disk):
                    self.on_disk.add(index)
                elif not (found := self._source.claim(index, claims, ahead=True)):
                    break
                elif isinstance(found, Piece):
                    pieces.append(found)
                index += 1
            for run in join_adjacent(pieces, REQUEST_BYTES):
                self._submit(run)
        except BaseException:
            self._pool.abandon(block for block in claims if not block.hasten)
            raise
        self._held += claims
        return index

    def release_while(self, is_passed: Callable[[Block], bool]) -> None:
        """In the order in which they were asked for."""
        while self._held and is_passed(self._held[0]):
            block = self._held.popleft()
            self._pool.release(block)
            if not block.served and (data := block.data) is not None:
                self._source.backend.stats.read_ahead_wasted += len(data)

    def stop(self) -> None:
        self._scope.cancel()
        self.release_while(lambda block: True)
        self.leave_share()

    def _submit(self, run: list[Piece]) -> None:
        source, pool, scope, on_disk = self._source, self._pool, self._scope, self.on_disk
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
