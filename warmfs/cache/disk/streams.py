"""Reading an object from disk in order, as fast as a plain file although every page is checked.

The engine's threads read and check the next few MiB while the reader takes this one. A reader that has to
wait for them reads one of those itself, so that two cores share the work.
"""

from collections import deque

from warmfs import engine
from warmfs.cache.disk.folder import BLOCK_BYTES
from warmfs.cache.disk.objects import LARGE_BLOCK_BYTES, DiskObject
from warmfs.runtime import forks
from warmfs.runtime.buffers import BytesBuilder

_MAX_AHEAD = 4  # Blocks. It takes two more at each, so a look at a header costs one.
_PRELOAD_BYTES = 4 * LARGE_BLOCK_BYTES


class DiskStream:
    """One open file's. Threads may share it."""

    def __init__(self, disk: DiskObject) -> None:
        self._disk = disk
        self._lock = forks.Lock()  # Guards what follows.
        self._ahead: deque[engine.native.PagesAhead] = deque()
        self._next = -1  # The start of the first of those.
        self._taken = 0  # Blocks in a row.

    def read_block(self, start: int) -> bytes | None:
        """The MiB that begins there. None if it or one soon after is missing, and is to be fetched."""
        disk = self._disk
        with self._lock:
            if start != self._next:
                self._ahead.clear()
                self._taken = 0
            self._next, soon = -1, start + _PRELOAD_BYTES
            is_far_in = self._taken >= _MAX_AHEAD and not soon % LARGE_BLOCK_BYTES
            if is_far_in and soon < disk.size and not disk.preload(soon):
                self._ahead.clear()
                return None
            data = (engine.IS_USED and self._from_engine(start)) or self._from_any_file(start)
            self._next, self._taken = start + BLOCK_BYTES, self._taken + 1
            if data is None:
                self._ahead.clear()
                self._next = -1
            return data

    def _from_engine(self, start: int) -> bytes | None:
        disk, ahead = self._disk, self._ahead
        stop = min(start + (min(2 * self._taken, _MAX_AHEAD) + 1) * BLOCK_BYTES, disk.size)
        wanted = ahead.popleft() if ahead else None
        for at in range(start + (len(ahead) + 1) * BLOCK_BYTES, stop, BLOCK_BYTES):
            ahead.append(engine.native.PagesAhead(*disk.request(at, self._end_of(at))))
        if wanted is None:
            return disk.accept(start, engine.native.read_pages(*disk.request(start, self._end_of(start))))
        for other in (wanted, *ahead):
            if wanted.is_hit():
                break
            other.run()
        return disk.accept(start, wanted.result())

    def _from_any_file(self, start: int) -> bytes | None:
        end = self._end_of(start)
        if not engine.IS_USED and (data := self._disk.read_pages(start, end)):
            return data
        builder = BytesBuilder(end - start)
        return builder.finish() if self._disk.read(start, builder.view) == end - start else None

    def _end_of(self, start: int) -> int:
        return min(start + BLOCK_BYTES, self._disk.size)
