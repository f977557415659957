"""A process's place among those that share the folder, and what it holds there: claims and drafts.

A seat is an empty file that its process keeps locked, so the system tells when that has died. A claim is a
hard link to the seat, so whoever finds a claim can ask the same of it.
"""

import contextlib
import errno
import os
import random
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from warmfs import forks
from warmfs.cache.disk.folder import SEATS, WORK, Folder, Found, open_file, try_lock
from warmfs.cache.disk.ledger import SEAT_COUNT
from warmfs.cache.pruner import Pruner
from warmfs.clock import SYSTEM_CLOCK

# These are real seconds, whatever the injected clock says: they measure other processes.
STOPPED_SECONDS = 3  # A process with claims touches its seat every second.
_STALLED_SECONDS = 30  # It gives that up if it gets nothing done for this long.

_DRAFT = re.compile(r"(\d{1,3})-(\d{1,12})-[0-9a-f]{32}\.draft(\.\w{1,16}){0,2}", re.ASCII)
_DRAFT_OR_CLAIM = re.compile(rf"{_DRAFT.pattern}|[0-9a-f]{{32}}\.claim", re.ASCII)


class _Taken(NamedTuple):
    number: int
    descriptor: int
    status: os.stat_result


class Seat:
    """Taken at first need, and again after a fork or the loss of the folder."""

    def __init__(self, folder: Folder, report: Callable[[OSError], None]) -> None:
        self._folder = folder
        self._report = report
        self._taken: _Taken | None = None
        self.after_fork()
        forks.reset_in_children(self)
        self._pulse = Pruner(self._beat, SYSTEM_CLOCK)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Guards taking and leaving the seat.
        self._claims: set[str] = set()
        self._progress_at = 0.0
        self._random = random.Random()
        self._leave()

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._taken:
            close(self._taken.descriptor)

    def number(self) -> int:
        return (self._taken or self.confirm()).number

    def confirm(self) -> _Taken:
        """The seat, which is a new one if the old has gone with its folder."""
        with self._lock:
            if self._taken:
                with contextlib.suppress(FileNotFoundError):
                    found = os.lstat(self._folder.path(str(self._taken.number), SEATS))
                    if os.path.samestat(found, self._taken.status):
                        return self._taken
                self._report(FileNotFoundError(errno.ENOENT, "The folder was deleted", self._folder.root))
                self._leave()
            return self._take()

    def recover(self, error: FileNotFoundError) -> None:
        """After finding that some of the folder is gone."""
        self.confirm()
        self._report(error)
        self._folder.prepare()

    def draft_path(self, step: int, suffix: str = "") -> str:
        """`step` is the most that the ledger will hold for the draft beyond its size."""
        return self._folder.path(
            f"{self.number()}-{step}-{self._random.randbytes(16).hex()}.draft{suffix}", WORK
        )

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def claim(self, name: str) -> bool:
        """Become the one who fetches this file, unless a running process is."""
        self._pulse.start()
        self.note_progress()
        if not self._claims:
            with self._lock:
                os.utime(self.confirm().descriptor)
        path = self._claim_path(name)
        for _ in range(2):
            try:
                os.link(self._folder.path(str(self.number()), SEATS), path)
            except FileExistsError:
                if self.is_claimed(name):
                    return False
            except FileNotFoundError as error:
                self.recover(error)
            else:
                self._claims.add(name)
                return True
        return False

    def release(self, name: str) -> None:
        if name in self._claims:
            self._claims.discard(name)
            with contextlib.suppress(OSError):
                path = self._claim_path(name)
                if self._taken and os.path.samestat(os.lstat(path), self._taken.status):
                    os.unlink(path)

    def is_claimed(self, name: str) -> bool:
        """A claim whose holder has died or stopped is broken on the way."""
        path = self._claim_path(name)
        try:
            status, is_alive = _probe(path)
            if is_alive and abs(time.time() - status.st_mtime) < STOPPED_SECONDS:
                return True
            if os.path.samestat(status, os.lstat(path)):
                os.unlink(path)
        except FileNotFoundError:
            pass
        return False

    def most_drafted(self) -> int:
        """The most that the ledger can hold for all drafts, and for the files being evicted for them."""
        steps = {name: int(name.split("-")[1]) for name in self._folder.names(WORK, _DRAFT)}
        sizes = (self._folder.cost(draft.status.st_size) for draft in self._folder.files(WORK, list(steps)))
        return 2 * sum(steps.values()) + sum(sizes)

    def leftovers(self) -> list[Found]:
        """The claims and drafts of processes that have died."""
        found = []
        is_alive: dict[str | int, bool] = {}
        for file in self._work():
            draft = _DRAFT.fullmatch(os.path.basename(file.path))
            holder = self._folder.path(draft[1], SEATS) if draft else file.path
            key = holder if draft else file.status.st_ino
            if key not in is_alive:
                try:
                    is_alive[key] = _probe(holder)[1]
                except FileNotFoundError:
                    if not draft:
                        continue  # It has just been released.
                    is_alive[key] = False
            if not is_alive[key]:
                found.append(file)
        return found

    def _work(self) -> list[Found]:
        return list(self._folder.files(WORK, self._folder.names(WORK, _DRAFT_OR_CLAIM)))

    def _claim_path(self, name: str) -> str:
        return self._folder.path(f"{name[:32]}.claim", WORK)

    def _take(self) -> _Taken:
        self._folder.prepare()
        for number in range(SEAT_COUNT):
            descriptor = open_file(self._folder.path(str(number), SEATS), os.O_RDWR | os.O_CREAT)
            try:
                if try_lock(descriptor, shared=False):
                    self._disown_predecessor(number, status := os.fstat(descriptor))
                    self._taken = _Taken(number, descriptor, status)
                    return self._taken
            finally:
                if not self._taken:
                    os.close(descriptor)
        raise OSError(errno.EUSERS, f"More than {SEAT_COUNT} processes are writing to it", self._folder.root)

    def _disown_predecessor(self, number: int, seat: os.stat_result) -> None:
        """What the seat's last holder left would now pass for ours."""
        for file in self._work():
            if os.path.samestat(file.status, seat):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file.path)
            elif os.path.basename(file.path).startswith(f"{number}-"):
                # No seat has this number, so any process will clear the draft if this one ends first.
                orphan = self._folder.path(f"{SEAT_COUNT}-0-{self._random.randbytes(16).hex()}.draft", WORK)
                with contextlib.suppress(FileNotFoundError):
                    os.rename(file.path, orphan)

    def _leave(self) -> None:
        taken, self._taken = self._taken, None
        if taken:
            os.close(taken.descriptor)

    def _beat(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._taken and self._claims and time.monotonic() - self._progress_at < _STALLED_SECONDS:
                os.utime(self._taken.descriptor)


def _probe(path: str) -> tuple[os.stat_result, bool]:
    """A seat's status, and whether a process holds it."""
    descriptor = open_file(path)
    try:
        return os.fstat(descriptor), not try_lock(descriptor, shared=True)
    finally:
        os.close(descriptor)
