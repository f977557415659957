"""The byte limit, across processes.

Bytes enter the ledger before they are written and leave it after they are deleted, so a process that is
killed in between can only make the cache seem fuller than it is, until the next count.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable

from warmfs import forks
from warmfs.cache.disk.account import Account
from warmfs.cache.disk.eviction import Eviction, Newcomer
from warmfs.cache.disk.folder import SHARDS, Folder, Found, open_file, try_lock
from warmfs.cache.disk.history import History
from warmfs.cache.disk.ledger import LEDGER_BYTES
from warmfs.cache.disk.seals import Seal
from warmfs.cache.disk.seats import Seat
from warmfs.clock import Clock

_FIXED_BYTES = LEDGER_BYTES + 4096 * (len(SHARDS) + 4)  # With the directories.
_LEFT_FREE_BYTES = 256 * 2**20  # For the user's other files, or a twentieth of a smaller disk.
_MOST_DRIFT = 0.08  # Between the ledger and a sample, before the files are counted.


class NoRoom(OSError):
    def __init__(self, cause: str) -> None:
        super().__init__(errno.ENOSPC, cause)


class Space:
    def __init__(
        self, folder: Folder, seat: Seat, limit: float, clock: Clock, report: Callable[[OSError], None]
    ) -> None:
        self._folder = folder
        self._seat = seat
        self._clock = clock
        self._report = report
        self.account = Account(folder, seat, clock, report)
        self.history = History(f"{folder.root}/history", limit)
        # Under a tiny limit, the fixed files would leave too little if they all counted.
        self.capacity = limit - self.history.size - max(_FIXED_BYTES - limit / 16, 0)
        self.evictions = 0
        self._is_first = True
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._eviction = Eviction(self._folder, self.history, self.capacity)

    def reserve(self, cost: int, newcomer: Newcomer | None = None) -> bool:
        """Make room for a draft, or raise `NoRoom`. Returns whether the `newcomer` goes on trial."""
        if cost > self.capacity:
            raise NoRoom("It is larger than cache_dir_bytes")
        if self._is_first:  # A short process may end before its pruner's first pass.
            self._is_first = False
            self._trim(self.account.peek())
        total = self.account.add(cost)
        try:
            is_on_trial = newcomer is not None and self._eviction.goes_on_trial(newcomer, total)
            if (excess := max(min(total - self.capacity, cost), self._lacking_on_disk(cost))) > 0:
                self._evict(excess, total, for_trial=is_on_trial)
            return is_on_trial and not self._eviction.leaves_trial(cost)
        except BaseException:
            self.account.subtract(cost)
            raise

    def remove(self, path: str, *, even_in_use: bool = True, reserved: int = 0) -> bool:
        """Whether this call deleted the file. For a draft, the ledger holds what was `reserved`."""
        with contextlib.ExitStack() as cleanup:
            try:
                status = os.lstat(path)
                if not stat.S_ISREG(status.st_mode):  # It has our name, and so is in the way.
                    (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
                    return False
                if not even_in_use and not path.endswith((".block", ".facts")):
                    cleanup.callback(os.close, descriptor := open_file(path))
                    if not try_lock(descriptor, shared=False):
                        return False
                os.unlink(path)
            except FileNotFoundError:
                return False
            self.account.subtract(reserved or self._folder.cost(status.st_size))
        return True

    def prune(self, max_age: float) -> None:
        """Clear what dead processes left, what is too old, and what a lowered limit has no room for."""
        if not self.account.exists():
            return  # Nothing was cached yet, or the user is deleting the folder.
        if self._seat.leftovers():
            self.account.ask_for_count()  # Their process may have died between a file and the ledger.
            self._seat.confirm()  # Taking a seat renames what was left at it.
            for file in self._seat.leftovers():
                with contextlib.suppress(FileNotFoundError):
                    (os.unlink if file.path.endswith(".claim") else self.remove)(file.path)
        if self.account.is_count_due(max_age):
            deadline = self._clock.now_seconds() - max_age
            self.account.count(
                lambda file: file.status.st_mtime < deadline and self.remove(file.path, even_in_use=False)
            )
        self._trim(self.account.balance().total)

    def _trim(self, total: int) -> None:
        """An excess that is due to drafts is their writers' to evict."""
        if total > self.capacity and (excess := total - self.capacity - self._seat.most_drafted()) > 0:
            with contextlib.suppress(NoRoom):
                self._evict(excess, total, for_trial=False)

    def _evict(self, excess: float, total: int, *, for_trial: bool) -> None:
        """`excess` bytes, or fewer if a count shows that the ledger's `total` was too high."""
        most = min(total - excess, self.capacity)
        for victim in self._eviction.victims(for_trial=for_trial):
            estimate = self._eviction.take_estimate()
            if (
                estimate is not None
                and abs(estimate - total) > total * _MOST_DRIFT
                and self.account.recount() <= most
            ):
                return
            seal = _seal_of_block(victim)
            if self.remove(victim.path, even_in_use=False):
                self.evictions += 1
                with contextlib.suppress(OSError):
                    if seal:
                        self._eviction.remember(victim, seal)
                if (excess := excess - self._folder.cost(victim.status.st_size)) <= 0:
                    return
        if self.account.recount() > most:
            raise NoRoom("Files that are in use fill cache_dir_bytes, or the disk is full")

    def _lacking_on_disk(self, cost: int) -> float:
        """What to give back to a disk that is nearly full: a little more than is taken, each time."""
        disk = os.statvfs(self._folder.root)
        left_free = min(disk.f_blocks * disk.f_frsize / 20, _LEFT_FREE_BYTES)
        lacking = left_free + cost - disk.f_bavail * disk.f_frsize
        if not disk.f_blocks or lacking <= 0:
            return 0
        self._report(OSError(errno.ENOSPC, "The disk is nearly full", self._folder.root))
        return min(lacking, 2 * cost)


def _seal_of_block(file: Found) -> Seal | None:
    """The history goes by it and not by the name, so that a new version is not taken for one that is back."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        if file.path.endswith(".block"):
            cleanup.callback(os.close, descriptor := open_file(file.path))
            return Seal.read(descriptor, file.status.st_size, file.path)
    return None
