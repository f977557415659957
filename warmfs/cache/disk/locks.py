"""Which processes are alive, and which of them fetches a file.

A process that writes keeps one numbered, empty file locked, so the system tells the others when it has ended.
Its temporary files carry that number. Its claim on a file that it is fetching is a hard link to its lock
file, and so shows whether the holder still runs.
"""

import contextlib
import errno
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warmfs.cache.disk.folder import (
    ABSENT,
    EXTENSION,
    LOCKS,
    WORK,
    Damaged,
    File,
    Folder,
    OpenFile,
    exists,
    open_file,
    try_lock,
    unlink_if_there,
)
from warmfs.clock import SYSTEM_CLOCK
from warmfs.runtime import forks
from warmfs.runtime.background import Periodic
from warmfs.runtime.interpreter import RLock
from warmfs.runtime.loop import sleep

MAX_WRITERS = 510

# These are real seconds, whatever the injected clock says: they measure other processes.
STOPPED_SECONDS = 3  # A process with claims touches its lock file every second.
_STALLED_SECONDS = 30  # It gives that up if it gets nothing done for this long.
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.05

_TEMPORARY = re.compile(rf"(\d{{1,3}})-(\d{{1,12}})-[0-9a-f]{{32}}\.draft{EXTENSION}", re.ASCII)
_TEMPORARY_OR_CLAIM = re.compile(rf"{_TEMPORARY.pattern}|[0-9a-f]{{32}}\.claim", re.ASCII)


class _Held(NamedTuple):
    number: int
    path: str
    descriptor: int
    status: os.stat_result


class LockFile:
    """This process's lock file. It is taken at first need, and again after a fork or the folder's loss."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._held: _Held | None = None
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._lock = RLock()  # Guards taking and leaving the lock file.
        self.progress_at = 0.0  # When this process last claimed or wrote something.
        self._random = random.Random()
        self._leave()

    def __del__(self) -> None:
        self._leave()

    def number(self) -> int:
        return (self._held or self.confirm()).number

    def confirm(self) -> _Held:
        """The lock file, which is a new one if the old has gone with its folder."""
        if held := self._held:
            with contextlib.suppress(*ABSENT):
                if os.path.samestat(os.lstat(held.path), held.status):
                    return held
        with self._lock:
            if held and held is self._held:
                self._folder.report(OSError(errno.ENOENT, "The folder was deleted", self._folder.root))
                self._leave()
            return self._held or self._take()

    def recover(self, error: OSError) -> None:
        """Call after finding that some of the folder is gone."""
        self.confirm()
        self._folder.report(error)
        self._folder.prepare()

    def touch(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._held:
                os.utime(self._held.descriptor)

    def is_ours(self, status: os.stat_result) -> bool:
        held = self._held
        return held is not None and os.path.samestat(status, held.status)

    def temporary_path(self, step: int, extension: str = "") -> str:
        """`step` is the most that the ledger will hold for the file beyond its size."""
        return self._work_path(self.number(), step, extension)

    @contextlib.contextmanager
    def deleting(self, cost: int) -> Iterator[None]:
        """Tell a count, by an empty temporary file, that the ledger may hold `cost` for a deleted file."""
        path = ""
        try:
            with contextlib.suppress(OSError):  # A disk with no room for it must still be able to evict.
                os.link(self._folder.path(str(self.number()), LOCKS), path := self.temporary_path(cost))
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def temporaries(self) -> list[File]:
        """The temporary files of all processes."""
        return self._work_files(_TEMPORARY)

    def most_reserved(self) -> dict[str, int]:
        """By path, the most that the ledger can hold for each temporary file."""
        return {
            file.path: int(os.path.basename(file.path).split("-")[1]) + self.least_reserved(file)
            for file in self.temporaries()
        }

    def least_reserved(self, file: File) -> int:
        """The least that the ledger holds for a temporary file. One with a second name counts under that."""
        status = file.status
        return self._folder.cost(status.st_size) if status.st_size and status.st_nlink == 1 else 0

    def leftovers(self) -> list[File]:
        """The claims and temporary files of processes that have died."""
        found = []
        is_alive: dict[str | int, bool] = {}
        for file in self._work_files(_TEMPORARY_OR_CLAIM):
            temporary = _TEMPORARY.fullmatch(os.path.basename(file.path))
            holder = self._folder.path(temporary[1], LOCKS) if temporary else file.path
            key = holder if temporary else file.status.st_ino
            if key not in is_alive:
                try:
                    is_alive[key] = _probe(holder)[1]
                except (*ABSENT, Damaged):
                    if not temporary:
                        continue  # The claim has just been released.
                    is_alive[key] = False
            if not is_alive[key]:
                found.append(file)
        return found

    def _work_path(self, number: int, step: int, extension: str = "") -> str:
        return self._folder.path(f"{number}-{step}-{self._random.randbytes(16).hex()}.draft{extension}", WORK)

    def _work_files(self, pattern: re.Pattern[str]) -> list[File]:
        return list(self._folder.files(WORK, self._folder.names(WORK, pattern)))

    def _take(self) -> _Held:
        self._folder.prepare()
        for number in range(MAX_WRITERS):
            try:
                descriptor = open_file(path := self._folder.path(str(number), LOCKS), os.O_RDWR | os.O_CREAT)
            except Damaged:  # Clearing it could delete the lock file of a process that has just done so.
                continue
            try:
                if try_lock(descriptor, shared=False):
                    self._disown_predecessor(number, status := os.fstat(descriptor))
                    self._held = _Held(number, path, descriptor, status)
                    return self._held
            finally:
                if not self._held:
                    os.close(descriptor)
        cause = f"More than {MAX_WRITERS} processes are writing to it"
        raise OSError(errno.EUSERS, cause, self._folder.root)

    def _disown_predecessor(self, number: int, status: os.stat_result) -> None:
        """What the lock file's last holder left would now pass for ours."""
        for file in self._work_files(_TEMPORARY_OR_CLAIM):
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(file.status, status):
                    os.unlink(file.path)
                elif os.path.basename(file.path).startswith(f"{number}-"):
                    # No lock file has this number, so any process will clear the file if we end first.
                    os.rename(file.path, self._work_path(MAX_WRITERS, 0))

    def _leave(self, close: Callable[[int], None] = os.close) -> None:
        held, self._held = self._held, None  # First, or a child that is forked meanwhile closes it again.
        if held:
            close(held.descriptor)


class Claims:
    """The claims of this process. If claiming fails, everyone fetches."""

    def __init__(self, folder: Folder, lock_file: LockFile, has_room: Callable[[int], bool]) -> None:
        """`has_room` says whether the folder can afford a claim beside that many."""
        self._folder = folder
        self._lock_file = lock_file
        self._has_room = has_room
        self.after_fork()
        forks.reset_in_children(self)
        self._heartbeat = Periodic(self._beat, SYSTEM_CLOCK)

    def after_fork(self) -> None:
        self._held: dict[tuple[int, str], int] = {}  # By claimant and name: the thread.
        self._touched_at = 0.0

    def take(self, claimant: int, name: str) -> bool:
        """False if a running process is fetching the file."""
        if not self._has_room(len(self._held)):
            return not self.is_claimed(name)
        self._heartbeat.start()
        self._held[claimant, name] = threading.get_ident()  # First, or Ctrl-C could leave a link unknown.
        try:
            is_taken = self._link(name)
        except OSError as error:
            self._folder.report(error)
            del self._held[claimant, name]
            return True
        if is_taken:
            self._lock_file.progress_at = time.monotonic()
        else:
            del self._held[claimant, name]
        return is_taken

    def release(self, claimant: int, name: str) -> None:
        if (claimant, name) in self._held:
            with contextlib.suppress(OSError):
                if self._lock_file.is_ours(os.lstat(path := self._path(name))):
                    os.unlink(path)
            self._held.pop((claimant, name), None)

    def is_claimed(self, name: str) -> bool:
        """A claim whose holder has died or stopped is broken on the way."""
        if not exists(path := self._path(name)):
            return False
        with contextlib.suppress(OSError):
            try:
                status, is_alive = _probe(path)
            except Damaged:
                status, is_alive = os.lstat(path), False
            if is_alive and abs(time.time() - status.st_mtime) < STOPPED_SECONDS:
                return True
            if os.path.samestat(status, os.lstat(path)):
                unlink_if_there(path)
        return False

    def is_this_threads(self, name: str) -> bool:
        ours = name, threading.get_ident()
        return any((held, thread) == ours for (_, held), thread in self._held.copy().items())

    async def wait(self, name: str, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Wait while the file is claimed by a process that is making progress."""
        pause, waited = _FIRST_POLL_SECONDS, 0.0
        while waited < seconds and self.is_claimed(name) and not until():
            await sleep(pause)
            waited, pause = waited + pause, min(pause * 1.5, _MAX_POLL_SECONDS)

    def _link(self, name: str) -> bool:
        for _ in range(2):
            source = self._lock_file.confirm().path
            if time.monotonic() - self._touched_at > 1:
                self._touch()
            try:
                os.link(source, self._path(name))
                return True
            except FileExistsError:
                if self.is_claimed(name):
                    break
            except ABSENT as error:
                self._lock_file.recover(error)
        return False

    def _path(self, name: str) -> str:
        return self._folder.path(f"{name[:32]}.claim", WORK)

    def _beat(self) -> None:
        if self._held and time.monotonic() - self._lock_file.progress_at < _STALLED_SECONDS:
            self._touch()

    def _touch(self) -> None:
        self._lock_file.touch()
        self._touched_at = time.monotonic()


class Claimant:
    """The claims of one piece of work. They end with it at the latest."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._names: list[str] = []

    def take(self, name: str) -> bool:
        if name not in self._names:
            self._names.append(name)
            if not self._claims.take(id(self), name):
                self._names.remove(name)
        return name in self._names

    def release(self, name: str) -> None:
        if name in self._names:
            self._claims.release(id(self), name)
            self._names.remove(name)

    def close(self) -> None:
        for name in self._names.copy():
            self.release(name)

    def __del__(self) -> None:
        if getattr(self, "_names", None):  # Ctrl-C came before `close`, or a stream was dropped.
            self.close()


def _probe(path: str) -> tuple[os.stat_result, bool]:
    """A lock file's status, and whether a process holds it."""
    with OpenFile(path) as descriptor:
        return os.fstat(descriptor), not try_lock(descriptor, shared=True)
