"""Keeping the folder under its limit, across processes. `Space` makes room within a `Budget`.

Bytes enter the ledger before they are written and leave it after they are deleted, so a process that is
killed in between can only make the cache seem fuller than it is, until the next count.

A writer evicts only as much as it adds. Work on the whole folder is left to the pruner's thread, unless the
folder has few files.
"""

import contextlib
import errno
import math
import os
import stat
import time
from collections.abc import Callable

from warmfs.cache.disk.eviction import BlockId, History, Policy
from warmfs.cache.disk.folder import (
    ABSENT,
    FEW_FILES,
    HELD,
    LOCKS,
    PROBATION,
    SHARDS,
    WORK,
    File,
    Folder,
    OpenFile,
    Trailer,
    unlink_if_there,
)
from warmfs.cache.disk.locks import LockFile
from warmfs.cache.disk.pins import is_in_use, is_linked, live_holders
from warmfs.cache.disk.quota import LEDGER_BYTES, MIN_LIMIT, Ledger
from warmfs.runtime import forks
from warmfs.runtime.interpreter import RLock

_LEFT_FREE_BYTES = 256 * 2**20  # For the user's other files, or a twentieth of a smaller disk.
_EVICTIONS_PER_LOOK = 32
_MAX_DRIFT = 0.08  # Between the ledger and a sample, before the files are counted.
# A file's cost covers its directory's growth while it stays, so directories are measured before many can go.
_MEASURES_PER_LIMIT, _MIN_BYTES_PER_MEASURE = 64, 256 * 1024
_LIMIT_BYTES_PER_CLAIM = 16 * 1024  # Claims grow their directory for good, which a tiny limit cannot afford.

_OTHER_UNITS = 3  # Our folder, the one that holds it, and the file of the limits.
# Kept free for directories that grow before anyone looks, and for the system's maps of scattered files.
_MARGIN_SHARE, _MIN_MARGIN_UNITS = 1 / 256, 6
_MAX_GROWTH_SHARE = 1 / 4  # No number of files that fit could have grown the directories so far.

_FILLED = "Files that are in use fill cache_dir_bytes"


class NoRoom(OSError):
    """There is none under the limit. A disk that is full raises a plain `OSError`."""

    def __init__(self, cause: str) -> None:
        super().__init__(errno.ENOSPC, cause)


class Space:
    """Gives room to new files by evicting old ones, and keeps the ledger true as files go."""

    def __init__(
        self, folder: Folder, lock_file: LockFile, ledger: Ledger, limit: Callable[[bool], float]
    ) -> None:
        """`limit` gives the folder's present limit, and is told whether a write is about to follow."""
        self._folder = folder
        self._lock_file = lock_file
        self._limit = limit
        self._ledger = ledger
        self.budget = Budget(folder, limit(False))
        self.evictions = 0
        self._measured_at = 0  # By the bytes ever added.
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._policy = self.budget.new_policy()
        self._fitting = RLock()  # Held while the folder is brought under a limit.
        self._fitted: Budget | None = None
        self._bloated: list[str] = []  # Directories that are yet to be made anew.

    @property
    def capacity(self) -> float:
        return self.budget.capacity

    def follow_limit(self, *, is_writing: bool = False) -> None:
        if (limit := self._limit(is_writing)) != self.budget.limit:
            self.budget = Budget(self._folder, limit)
            self._policy = self.budget.new_policy()

    def has_room_for_claim(self, held: int) -> bool:
        return held <= self.budget.limit / _LIMIT_BYTES_PER_CLAIM and not self.budget.is_work_outgrown()

    def get_ready(self, cost: int) -> None:
        """Call before making a temporary file, whose name takes room too."""
        self.follow_limit(is_writing=True)
        self._fit()  # A short process may end before its pruner's first pass.
        if cost > self.capacity:
            raise NoRoom("It is larger than cache_dir_bytes")
        if self.budget.is_work_outgrown():
            growth, total = self._measure(), self._ledger.peek()
            if (excess := min(total - self.capacity, growth)) > 0:
                self._evict(excess, total)

    def reserve(self, cost: int, block: BlockId | None = None) -> bool:
        """Make room for a temporary file, or raise `NoRoom`. Returns whether `block` goes on probation."""
        balance = self._ledger.add(cost)
        try:
            total, owed = balance.total, float(cost)  # Any further excess is other writers' to evict.
            if not balance.is_counted and self.capacity < math.inf:
                total = int(self.capacity) + cost + 1  # Until the pruner has counted, it may be full.
            step = max(self.budget.limit / _MEASURES_PER_LIMIT, _MIN_BYTES_PER_MEASURE)
            if abs(balance.added - self._measured_at) > step:
                self._measured_at = balance.added
                owed += self._measure()
            on_probation = block is not None and self._policy.goes_on_probation(block, total)
            if (excess := max(min(total - self.capacity, owed), self._lacking_on_disk(cost))) > 0:
                self._evict(excess, total, for_probation=on_probation, may_give_up=block is not None)
            return on_probation and not self._policy.leaves_probation(cost)
        except BaseException:
            self._ledger.subtract(cost)
            raise

    def remove(self, path: str, *, even_in_use: bool = True, reserved: int = 0) -> bool:
        """Whether this call deleted the file. For a temporary one, the ledger holds what was `reserved`."""
        with contextlib.suppress(*ABSENT), contextlib.ExitStack() as cleanup:
            status = os.lstat(path)
            if not stat.S_ISREG(status.st_mode):  # It has our name, and so is in the way.
                unlink_if_there(path)
                return False
            if not even_in_use and is_in_use(self._folder, path, cleanup):
                return False
            if even_in_use and is_linked(self._folder, status):
                # Its holders keep its bytes, so it stays in the count, under a name that nobody looks for.
                shard = os.path.basename(path)[0]
                os.rename(path, self._folder.path(f"{shard}{os.urandom(16).hex()[1:]}.whole"))
                return False
            if status.st_nlink > 1:
                self._unlink_temporary_of(File(path, status))
            with self._lock_file.deleting(cost := reserved or self._folder.cost(status.st_size)):
                os.unlink(path)
                self._ledger.subtract(cost)
            return True
        return False

    def prune(self, max_age: float) -> None:
        """Clear what dead processes left, what is too old, and what a lowered limit has no room for."""
        if not self._ledger.exists():
            return  # Nothing was cached yet, or the user is deleting the folder.
        live_holders(self._folder)
        if self._lock_file.leftovers():
            self._ledger.ask_for_count()  # Their process may have died between a file and the ledger.
            self._lock_file.confirm()  # Taking a lock file renames what its last holder left.
            for file in self._lock_file.leftovers():
                (self.remove if self._lock_file.least_reserved(file) else unlink_if_there)(file.path)
        if self._ledger.is_count_due(max_age):
            deadline = self._folder.clock.now_seconds() - max_age
            self._ledger.count(
                lambda file: file.status.st_mtime < deadline and self.remove(file.path, even_in_use=False)
            )
        self._fit()
        self._renew_bloated()
        self._trim(self._ledger.balance().total)

    def free_on_disk(self) -> float:
        """What the cache may still take of the disk; negative if it is to give some back."""
        disk = os.statvfs(self._folder.root)
        left_free = min(disk.f_blocks * disk.f_frsize / 20, _LEFT_FREE_BYTES)
        return disk.f_bavail * disk.f_frsize - left_free if disk.f_blocks else math.inf

    def _measure(self) -> float:
        """By how much the directories have grown."""
        before = self.capacity
        self.budget.measure()
        return before - self.capacity if self.capacity < before else 0

    def _unlink_temporary_of(self, file: File) -> None:
        """If its writer was killed just after publishing it, the temporary name would keep its bytes."""
        for other in self._lock_file.temporaries():
            is_published = other.status.st_nlink > 1  # Else the file has gone, and a new one has its inode.
            if is_published and other.path != file.path and os.path.samestat(other.status, file.status):
                unlink_if_there(other.path)

    def _fit(self) -> None:
        """Bring a folder of few files under its limit, once for each limit. The pruner does it for others."""
        if self._fitted is self.budget:
            return
        with self._fitting:
            if self._fitted is (budget := self.budget) or budget.limit < MIN_LIMIT:
                return
            budget.history.fit()
            budget.measure()
            self._bloated = budget.bloated()
            if (self._bloated or self._ledger.peek() > budget.capacity) and self._folder.has_few_files():
                self._renew_bloated()
                self._trim(self._ledger.peek())
            self._fitted = budget

    def _renew_bloated(self) -> None:
        directories, self._bloated = self._bloated, []
        for directory in directories:
            for file in self._folder.files(directory):
                self.remove(file.path, even_in_use=False)
            with contextlib.suppress(OSError):
                os.rmdir(f"{self._folder.root}/{directory}")
                self._folder.make_directory(directory)
        if directories:
            self.budget.measure()
            self._policy = self.budget.new_policy()

    def _trim(self, total: int) -> None:
        """An excess that is due to temporary files is their writers' to evict."""
        if total <= max(self.capacity, 0) or self.budget.limit < MIN_LIMIT:
            return
        if (excess := total - self.capacity - sum(self._lock_file.most_reserved().values())) > 0:
            with contextlib.suppress(NoRoom):
                self._evict(excess, total)

    def _evict(
        self, excess: float, total: int, *, for_probation: bool = False, may_give_up: bool = False
    ) -> None:
        """Evict `excess` bytes, or fewer if a count shows that the ledger's `total` was too high."""
        most, policy, in_use = min(total - excess, self.capacity), self._policy, set[str]()
        for victim in policy.victims(in_use, excess / max(total, 1), for_probation=for_probation):
            estimate = policy.take_estimate()
            has_drifted = estimate is not None and abs(estimate - total) > total * _MAX_DRIFT
            if has_drifted and self._ledger.recount() <= most:
                return
            trailer = _trailer_of_block(victim)
            if self.remove(victim.path, even_in_use=False):
                self.evictions += 1
                if trailer:
                    self.budget.history.remember(trailer, victim.status.st_atime_ns)
                if (excess := excess - self._folder.cost(victim.status.st_size)) <= 0:
                    return
                if not self.evictions % _EVICTIONS_PER_LOOK:  # Others may be trimming the same excess.
                    balance = self._ledger.balance()
                    if balance.is_counted and balance.total <= most:
                        return
                continue
            with contextlib.suppress(OSError):  # As a use, so that the next search does not begin with it.
                os.utime(victim.path, ns=(time.time_ns(), victim.status.st_mtime_ns))
            in_use.add(victim.path)
            if may_give_up and len(in_use) > FEW_FILES:
                raise NoRoom(_FILLED)
        if (counted := self._ledger.recount()) > self.capacity:
            raise NoRoom(_FILLED)
        if counted > most and self.free_on_disk() < excess:
            raise OSError(errno.ENOSPC, "The disk is full", self._folder.root)

    def _lacking_on_disk(self, cost: int) -> float:
        """What to give back to a disk that is nearly full: a little more than is taken, each time."""
        if (lacking := cost - self.free_on_disk()) <= 0:
            return 0
        self._folder.report(OSError(errno.ENOSPC, "The disk is nearly full", self._folder.root))
        return min(lacking, 2 * cost)


class Budget:
    """What one limit leaves for cached files, after the ledger, the history and the directories."""

    def __init__(self, folder: Folder, limit: float) -> None:
        self.limit = limit
        self.history = History(f"{folder.root}/history", limit)
        self._folder = folder
        self._margin = max(0 if math.isinf(limit) else limit * _MARGIN_SHARE, _MIN_MARGIN_UNITS * folder.unit)
        bookkeeping = folder.cost(LEDGER_BYTES) + folder.cost(self.history.size)
        self._fixed = bookkeeping + _OTHER_UNITS * folder.unit + self._margin
        self.measure()

    def measure(self) -> None:
        """Directories grow, and never shrink."""
        self._sizes = sizes = {each: self._size_of(each) for each in (*SHARDS, PROBATION, WORK, LOCKS, HELD)}
        self.capacity = self.limit - self._fixed - sum(sizes.values())

    def new_policy(self) -> Policy:
        return Policy(self._folder, self.history, lambda: self.capacity)

    def is_work_outgrown(self) -> bool:
        """Whether claims and temporary files, which are made before they have room, must await `measure`."""
        return self._size_of(WORK) > self._sizes[WORK] + self._margin / 4 and not math.isinf(self.limit)

    def bloated(self) -> list[str]:
        """The directories that a higher limit has left too large for this one."""
        growth = {directory: max(size - self._folder.unit, 0) for directory, size in self._sizes.items()}
        is_too_much = sum(growth.values()) > self.limit * _MAX_GROWTH_SHARE
        return [each for each, grown in growth.items() if is_too_much and grown and each != LOCKS]

    def _size_of(self, directory: str) -> int:
        try:
            status = os.lstat(f"{self._folder.root}/{directory}")
        except OSError:
            # Anyone may make it at any time. The margin has room for one that most folders never get.
            return 0 if directory == HELD else self._folder.unit
        return max(status.st_size, status.st_blocks * 512, self._folder.unit)


def _trailer_of_block(file: File) -> Trailer | None:
    """The history goes by it and not by the name, so that a new version is not taken for one that is back."""
    if file.path.endswith(".block"):
        with contextlib.suppress(OSError), OpenFile(file.path) as descriptor:
            return Trailer.read(descriptor, file.status.st_size, file.path)
    return None
