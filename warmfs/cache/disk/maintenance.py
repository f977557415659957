"""What `warmfs cache` does to a folder. It looks at every file, and keeps none of them in memory."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from warmfs.cache.disk.eviction import RECORDS_SHARE
from warmfs.cache.disk.folder import Damaged, File, Folder, trailer_bytes
from warmfs.cache.disk.locks import LockFile
from warmfs.cache.disk.pins import is_in_use
from warmfs.cache.disk.quota import Ledger, Limits, read_limits
from warmfs.cache.disk.space import Space
from warmfs.clock import Clock

_MAX_PERIODS = 65_536
_VOID_BYTES = trailer_bytes(1) + 20  # Such a record holds one number.


class Summary(NamedTuple):
    files: int = 0
    size: int = 0
    records: int = 0  # Their part of the size.
    oldest: float | None = None  # The times of fetching.
    newest: float | None = None


class Maintenance:
    """Looks into a folder and shrinks it. A `DiskTier` would make the folder, and impose limits on it."""

    def __init__(self, cache_dir: str, clock: Clock) -> None:
        self._folder = Folder(cache_dir, clock)
        with contextlib.suppress(FileNotFoundError):
            self._folder.examine()

    def limits(self) -> Limits:
        """The limits that the folder remembers."""
        with contextlib.suppress(Damaged):
            return read_limits(self._folder)
        return Limits()

    def summary(self, files: Iterable[File] | None = None) -> Summary:
        """By default, of the whole folder."""
        count, size, records, oldest, newest = 0, 0, 0, math.inf, -math.inf
        for path, status in self._folder.all_files() if files is None else files:
            cost = self._folder.cost(status.st_size)
            count, size, records = count + 1, size + cost, records + cost * path.endswith(".facts")
            oldest, newest = min(oldest, status.st_mtime), max(newest, status.st_mtime)
        return Summary(count, size, records, oldest, newest) if count else Summary()

    def surplus(self, held: Summary, max_bytes: float, max_age: float) -> Callable[[], Iterator[File]]:
        """A function that yields the files that are too old, and the least used for as long as it takes."""
        folder, deadline = self._folder, self._folder.clock.now_seconds() - max_age
        keeps_records, shift = held.records <= max_bytes * RECORDS_SHARE, 0

        def rank(file: File) -> tuple[bool, int]:
            return keeps_records and file.path.endswith(".facts"), file.status.st_atime_ns >> shift

        excess, periods = held.size - max_bytes, Counter[tuple[bool, int]]()  # The bytes last used in each.
        for file in self._unpinned() if excess > 0 else ():
            if file.status.st_mtime < deadline:
                excess -= folder.cost_of([file])
                continue
            periods[rank(file)] += folder.cost_of([file])
            while len(periods) > _MAX_PERIODS:
                finer, periods, shift = periods, Counter(), shift + 2
                for (is_kept, period), cost in finer.items():
                    periods[is_kept, period >> 2] += cost
        last, latest = None, max(periods, default=None)  # The rest of the excess lies in the `last` period.
        for last in sorted(periods) if excess > 0 else ():
            if excess <= periods[last] or last == latest:
                break
            excess -= periods[last]

        def files() -> Iterator[File]:
            left = excess
            for file in self._unpinned():
                if file.status.st_mtime < deadline or (last and rank(file) < last):
                    yield file
                elif rank(file) == last and left > 0:
                    left -= folder.cost_of([file])
                    yield file

        return files

    def remove(self, files: Iterable[File], count: Callable[[int], None]) -> Iterator[File]:
        """Yields the files that it deletes. At the end it clears what dead processes left."""
        lock_file = LockFile(self._folder)
        space = Space(self._folder, lock_file, Ledger(self._folder, lock_file), lambda _: math.inf)
        for file in _voids_last(files):
            if space.remove(file.path, even_in_use=False):
                yield file
            count(1)
        with contextlib.suppress(FileNotFoundError):  # The folder may be deleted at any time.
            space.prune(math.inf)

    def _unpinned(self) -> Iterator[File]:
        for file in self._folder.all_files():
            is_pinned = True
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as locks:
                is_pinned = is_in_use(self._folder, file.path, locks)
            if not is_pinned:
                yield file


def _voids_last(files: Iterable[File]) -> Iterator[File]:
    """So that a record which voids others outlasts them."""
    voids = []
    for file in files:
        if file.path.endswith(".facts") and file.status.st_size <= _VOID_BYTES:
            voids.append(file)
        else:
            yield file
    yield from voids
