"""The byte limit, across processes.

Bytes enter the ledger before their file is made and leave it after that is deleted, so a process that is
killed in between can only make the cache seem fuller than it is, until the next count.
"""

import contextlib
import errno
import math
import os
import stat
import threading
import time
from collections.abc import Callable

from warmfs import forks
from warmfs.cache.disk.eviction import Eviction
from warmfs.cache.disk.folder import (
    SHARDS,
    TRIAL,
    Damaged,
    Folder,
    Found,
    open_file,
    try_lock,
    write_all,
)
from warmfs.cache.disk.history import History
from warmfs.cache.disk.ledger import BLANK, LEDGER_BYTES, Balance, Ledger
from warmfs.cache.disk.seats import Seat
from warmfs.clock import Clock

_FIXED_BYTES = LEDGER_BYTES + 4096 * (len(SHARDS) + 4)  # With the directories.
_LEFT_FREE_BYTES = 256 * 2**20  # For the user's other files, or a twentieth of a smaller disk.
_COUNT_SECONDS = 86_400
_SECONDS_PER_FILE = 0.001  # Between sweeps, so that they take a small share of the time.
_MOST_DRIFT = 0.08  # Between the ledger and a sample, before the files are counted.
_REST_FACTOR = 50
_LONG_AGO = -(2**40)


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
        self._ledger_path = f"{folder.root}/ledger"
        self._history = History(f"{folder.root}/history", limit)
        # Under a tiny limit, the fixed files would leave too little if they all counted.
        self.capacity = limit - self._history.size - max(_FIXED_BYTES - limit / 16, 0)
        self.evictions = 0
        self._next_count = -math.inf
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Guards the seat's row and the eviction order.
        self._eviction = Eviction(self._folder, self._history, self.capacity)

    def total(self) -> int:
        with contextlib.suppress(OSError), Ledger(self._ledger_path) as ledger:
            return max(ledger.balance().total, 0)
        return 0

    def open_ledger(self) -> None:
        """Call before making a draft, which a first count would take for bytes that are in the ledger."""
        with self._lock:
            self._balance()

    def reserve(self, cost: int, newcomer: str | None = None) -> bool:
        """Make room for a draft, or raise `NoRoom`. Returns whether the file `newcomer` goes on trial."""
        if cost > self.capacity:
            raise NoRoom("It is larger than cache_dir_bytes")
        with self._lock:
            total = self._enter(added=cost)
            try:
                is_on_trial = newcomer is not None and self._eviction.goes_on_trial(newcomer, total)
                self._evict_to(min(self.capacity, total - self._lacking_on_disk(cost)), for_trial=is_on_trial)
                return is_on_trial and not self._eviction.leaves_trial(cost)
            except BaseException:
                self._release(cost)
                raise

    def remove(self, path: str, *, even_in_use: bool = True, reserved: int = 0) -> bool:
        """Whether this call deleted the file. For a draft, the ledger holds what was `reserved`."""
        with self._lock, contextlib.ExitStack() as cleanup:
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
            self._release(reserved or self._folder.cost(status.st_size))
        return True

    def prune(self, max_age: float) -> None:
        """Clear what dead processes left, what is too old, and what a lowered limit has no room for."""
        if not os.path.lexists(self._ledger_path):
            return  # Nothing was cached yet, or the user is deleting the folder.
        leftovers = self._seat.leftovers()
        for file in leftovers:
            with contextlib.suppress(FileNotFoundError):
                (os.unlink if file.path.endswith(".claim") else self.remove)(file.path)
        balance, now = self._balance(), self._clock.now_seconds()
        if leftovers:  # Their process may have died between a file and the ledger.
            balance = balance._replace(oldest=_LONG_AGO, swept_at=min(balance.swept_at, int(now)))
            with Ledger(self._ledger_path) as ledger:
                ledger.note_sweep(balance.oldest, balance.swept_at)
        waited = now - balance.swept_at
        is_due = balance.oldest == _LONG_AGO or now - balance.oldest > max_age or waited > _COUNT_SECONDS
        if waited < 0 or (is_due and waited >= int(balance.file_count * _SECONDS_PER_FILE)):
            self._sweep(max_age)
        if self._balance().total > self.capacity * 1.05:  # Less than that is others' writes in progress.
            with self._lock, contextlib.suppress(NoRoom):
                self._evict_to(self.capacity, for_trial=False)

    def _evict_to(self, most: float, *, for_trial: bool) -> None:
        if math.isinf(most) or (total := self._balance().total) <= most:
            return
        for victim in self._eviction.victims(for_trial=for_trial):
            estimate, self._eviction.estimate = self._eviction.estimate, None
            if (
                estimate is not None
                and abs(estimate - total) > total * _MOST_DRIFT
                and self._recount() <= most
            ):
                return
            if self.remove(victim.path, even_in_use=False):
                self.evictions += 1
                with contextlib.suppress(OSError):
                    self._eviction.note_evicted(victim)
            if (total := self._balance().total) <= most:
                return
        if self._recount() > most:
            raise NoRoom("Files that are in use fill cache_dir_bytes, or the disk is full")

    def _recount(self) -> int:
        """Files may have been deleted by hand. Counting is kept to a small share of the real time."""
        if (started := time.monotonic()) >= self._next_count:
            self._sweep()
            self._next_count = started + (time.monotonic() - started) * _REST_FACTOR
        return self._balance().total

    def _lacking_on_disk(self, cost: int) -> float:
        """What to give back to a disk that is nearly full: a little more than is taken, each time."""
        disk = os.statvfs(self._folder.root)
        left_free = min(disk.f_blocks * disk.f_frsize / 20, _LEFT_FREE_BYTES)
        lacking = left_free + cost - disk.f_bavail * disk.f_frsize
        if not disk.f_blocks or lacking <= 0:
            return -math.inf
        self._report(OSError(errno.ENOSPC, "The disk is nearly full", self._folder.root))
        return min(lacking, 2 * cost)

    def _sweep(self, max_age: float = math.inf) -> None:
        """Count the files, and delete those past `max_age`."""
        now = self._clock.now_seconds()
        with Ledger(self._ledger_path) as ledger:
            before = ledger.balance()
            ledger.note_sweep(before.oldest, math.floor(now))  # So that other processes do not begin one.
            drafted = self._seat.most_drafted()
            oldest, counted, file_count = now, 0, 0
            for directory in (TRIAL, *SHARDS):
                for file in self._folder.files(directory):
                    if not self._expire(file, now - max_age):
                        counted += self._folder.cost(file.status.st_size)
                        oldest, file_count = min(oldest, file.status.st_mtime), file_count + 1
            ledger.correct(before, counted, drafted, file_count)
            ledger.note_sweep(math.floor(oldest), math.floor(now))

    def _expire(self, file: Found, deadline: float) -> bool:
        return file.status.st_mtime < deadline and self.remove(file.path, even_in_use=False)

    def _release(self, cost: int) -> None:
        with contextlib.suppress(OSError):  # The next count puts it right.
            self._enter(removed=cost)

    def _enter(self, *, added: int = 0, removed: int = 0) -> int:
        with self._lock:
            seat = self._seat.number()
            with Ledger(self._ledger_path) as ledger:
                ledger.enter(seat, added=added, removed=removed)
                return ledger.balance().total if added else 0

    def _balance(self) -> Balance:
        """Of a ledger that is sound, or else has been made anew."""
        for _ in range(3):
            try:
                with Ledger(self._ledger_path) as ledger:
                    balance = ledger.balance()
                if balance.is_counted:
                    return balance
                self._sweep()
            except (FileNotFoundError, Damaged) as error:
                self._start_ledger(error)
        raise Damaged(self._ledger_path)

    def _start_ledger(self, error: OSError) -> None:
        is_trouble = isinstance(error, Damaged) or self._folder.was_used()
        draft = self._seat.draft_path(0)
        descriptor = open_file(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            write_all(descriptor, BLANK)
            (os.rename if isinstance(error, Damaged) else os.link)(draft, self._ledger_path)
            if is_trouble:
                self._report(error)
        except FileExistsError:
            pass  # Another process was first.
        finally:
            os.close(descriptor)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
