"""Which file to give up. `Policy` picks the victims, and `History` remembers them.

Bytes that were never seen displace the least recently used, so a new dataset is kept from its first pass.
Bytes that come back after eviction are the mark of a loop too long for the cache, in which the least
recently used file is the next one needed. They go on probation, in a small window where they displace only
each other, until they prove to be read more often than what they would displace.

A file's access time is its last use. There is no index to load or update: a hand goes round the folder, a
few files at a time, so that neither a pause nor memory grows with their number.
"""

import contextlib
import itertools
import os
import random
import stat
import struct
import time
import weakref
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence

from warmfs.cache.disk.folder import (
    BLOCK_BYTES,
    FEW_FILES,
    PROBATION,
    SHARDS,
    File,
    Folder,
    OpenFile,
    Trailer,
    digest_of,
    unlink_if_there,
)
from warmfs.runtime.interpreter import RLock

RECORDS_SHARE = 1 / 16  # Saved stats and listings are evicted last while they take no more.

_WINDOW_SHARE = 1 / 16
_VICTIM_SHARE = 1 / 16  # So many files go for each that is looked at.
_IDLE_FACTOR = 4

_HISTORY_SHARE, _MAX_HISTORY_BYTES = 0.01, 64 * 2**20
_BUCKET_BYTES = 256
_ENTRY = struct.Struct("<4sqq")

BlockId = tuple[bytes, int]  # The identity of a block's object, and the block's offset in it.


class _Hand:
    """Goes round the files of some directories, as a clock's hand does."""

    def __init__(self, folder: Folder, directories: Sequence[str]) -> None:
        self.rounds = 0.0
        self._folder = folder
        self._count = len(directories)
        self._directories = itertools.cycle(random.Random().sample(directories, self._count))
        self._inside: dict[str, Generator[File, None, None]] = {}  # The one directory that it has open.
        self._seen = 0  # Bytes, in that one.
        self._sizes: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._inside)

    def advance(self) -> tuple[dict[str, File], bool]:
        """The next few files by path, and whether they are all that there are."""
        files: dict[str, File] = {}
        opened, left = 0, FEW_FILES + 1
        while left:
            if not self._inside:
                if opened == self._count:
                    return files, True
                directory, opened, self._seen = next(self._directories), opened + 1, 0
                self._inside[directory] = self._folder.files(directory)
            ((directory, coming),) = self._inside.items()
            found = list(itertools.islice(coming, left))
            files.update((file.path, file) for file in found)
            self._seen += self._folder.cost_of(found)
            if left := left - len(found):
                self._inside.clear()
                self._sizes[directory] = self._seen
                self.rounds += 1 / self._count
        return files, False

    def take_sizes(self) -> dict[str, int]:
        """What each directory held that it has left since the last call."""
        sizes, self._sizes = self._sizes, {}
        return sizes


def _close_all(inside: dict[str, Generator[File, None, None]]) -> None:
    for files in list(inside.values()):
        with contextlib.suppress(ValueError):  # It was running in another thread, at a fork or at exit.
            files.close()


class Policy:
    """Which file to give up, and whether a new block goes on probation."""

    def __init__(self, folder: Folder, history: "History", capacity: Callable[[], float]) -> None:
        self._folder = folder
        self._history = history
        self._capacity = capacity
        self._window = capacity() * _WINDOW_SHARE
        self._lock = RLock()  # Guards what follows. Files are deleted outside it.
        self._hand = _Hand(folder, (*SHARDS, PROBATION))
        self._probation_hand = _Hand(folder, [PROBATION])
        self._estimate: float | None = None
        self._oldest: deque[File] = deque()
        self._due = 0  # How many of those may go before more files are looked at.
        self._on_probation: deque[File] = deque()
        self._shortfall = 0.0  # Bytes by which the window is to grow; if negative, to shrink.

    def goes_on_probation(self, block: BlockId, total: int) -> bool:
        """`total` is what the cache would hold with the block."""
        if total <= self._capacity() - self._window or not (uses := self._history.recall(*block)):
            return False
        now, (last_use, use_before) = time.time_ns(), uses
        while True:
            with self._lock:
                if not self._oldest and not self._sample():
                    return False
                rival = self._oldest[0]
            used_at = rival.status.st_atime_ns
            # Epochs seldom read one file three times, or twice so close together, while another waits.
            if use_before <= used_at and now - used_at <= _IDLE_FACTOR * (now - last_use):
                return True
            if _is_unchanged(rival):
                return False
            with self._lock:
                if self._oldest and self._oldest[0] is rival:
                    self._oldest.popleft()

    def leaves_probation(self, cost: int) -> bool:
        """Whether the window has grown so large that a file which displaces from it should not join it."""
        with self._lock:
            is_crowded = self._shortfall < -cost
            self._shortfall += cost * is_crowded
        return is_crowded

    def victims(self, in_use: Container[str], share: float, *, for_probation: bool) -> Iterator[File]:
        """The best come first, until only those `in_use` are left. About a `share` of all bytes is to go."""
        found_at = self._hand.rounds
        while True:
            with self._lock:
                victim = self._next_for_probation(in_use) if for_probation else None
                victim = victim or self._next_oldest(in_use, share)
            if victim is None:
                if self._hand.rounds > found_at + 1:
                    return
            elif victim.path not in in_use and _is_unchanged(victim):
                yield victim
                found_at = self._hand.rounds

    def take_estimate(self) -> float | None:
        """What the latest sample says that the cache holds. Each sample says so once."""
        estimate, self._estimate = self._estimate, None
        return estimate

    def _next_oldest(self, in_use: Container[str], share: float = 0) -> File | None:
        if not self._oldest or self._due <= 0:
            self._sample(in_use, share)
        if not self._oldest:
            return None
        victim = self._oldest.popleft()
        self._due -= _is_unchanged(victim)
        return victim

    def _next_for_probation(self, in_use: Container[str]) -> File | None:
        if not self._on_probation and self._shortfall <= 0:
            found, is_all = self._probation_hand.advance()
            files = oldest_first(file for file in found.values() if file.path not in in_use)
            held = self._probation_hand.take_sizes().get(PROBATION)  # Known at the end of each round.
            if held is not None and (not files or held < self._window * 0.75):
                self._shortfall = max(self._window / 8, 1)
            else:
                if held is not None:
                    self._shortfall = min(self._window * 1.25 - held, 0)
                # Taking more of a part would change the window too much while the hand measures it.
                self._on_probation.extend(files[: len(files) // (2 if is_all else 8) + 1])
        if self._on_probation:
            return self._on_probation.popleft()
        if victim := self._next_oldest(in_use):  # It counts even if gone: other processes take the same ones.
            self._shortfall = max(self._shortfall - self._folder.cost_of([victim]), 0)
        return victim

    def _sample(self, in_use: Container[str] = (), share: float = 0) -> deque[File]:
        (found, is_all), cost_of = self._hand.advance(), self._folder.cost_of
        sizes = self._hand.take_sizes()
        on_probation = sizes.pop(PROBATION, self._window)
        self._estimate = on_probation + sum(sizes.values()) * len(SHARDS) / len(sizes) if sizes else None
        files = [file for file in found.values() if file.path not in in_use]
        # A process reads saved stats and listings only once, but needs them as long as the blocks.
        others = [file for file in files if not file.path.endswith(".facts")]
        if cost_of(others) >= cost_of(files) * (1 - RECORDS_SHARE):
            files = others
        self._due = int(len(files) * (1 / 4 if is_all else max(share, _VICTIM_SHARE))) + 1
        if is_all:
            self._oldest = deque(oldest_first(files)[: self._due])
        else:  # Some filesystems list files in order of age, so the oldest of earlier samples compete too.
            earlier = itertools.islice(self._oldest, FEW_FILES)
            self._oldest = deque(
                oldest_first([*(file for file in earlier if file.path not in found), *files])
            )
        return self._oldest


class History:
    """A hash table, in a file, of evicted blocks. It only steers eviction, so races and damage do no harm."""

    def __init__(self, path: str, limit: float) -> None:
        self._path = path
        self._buckets = max(int(min(limit * _HISTORY_SHARE, _MAX_HISTORY_BYTES)) // _BUCKET_BYTES, 1)
        self.size = self._buckets * _BUCKET_BYTES

    def recall(self, identity: bytes, start: int) -> tuple[int, int] | None:
        """The block's last use at its latest eviction and at the one before, or 0. Both are nanoseconds."""
        with contextlib.suppress(OSError), OpenFile(self._path) as file:
            return self._find(file, digest_of(identity, start))[1]
        return None

    def remember(self, block: Trailer, used_at: int) -> None:
        with contextlib.suppress(OSError), OpenFile(self._path, os.O_RDWR | os.O_CREAT) as file:
            for start in range(block.start, block.start + block.length, BLOCK_BYTES):
                offset, uses = self._find(file, key := digest_of(block.identity, start))
                os.pwrite(file, _ENTRY.pack(key[-4:], used_at, uses[0] if uses else 0), offset)

    def fit(self) -> None:
        """Start over if the limit was lowered, or something else is in the file's place."""
        with contextlib.suppress(OSError):
            if (status := os.lstat(self._path)).st_size > self.size or not stat.S_ISREG(status.st_mode):
                unlink_if_there(self._path)

    def _find(self, file: int, key: bytes) -> tuple[int, tuple[int, int] | None]:
        """The place and content of the key's entry, or else the place of the oldest in its bucket."""
        start = int.from_bytes(key[:8], "little") % self._buckets * _BUCKET_BYTES
        size = _BUCKET_BYTES - _BUCKET_BYTES % _ENTRY.size
        tag, now, ages = key[-4:], time.time_ns(), []
        bucket = _ENTRY.iter_unpack(os.pread(file, size, start).ljust(size, b"\0"))
        for index, (other, last, before) in enumerate(bucket):
            if other == tag:
                return start + index * _ENTRY.size, (last, before)
            ages.append(abs(now - last))
        return start + ages.index(max(ages)) * _ENTRY.size, None


def oldest_first(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: file.status.st_atime_ns)


def _is_unchanged(file: File) -> bool:
    try:
        status = os.lstat(file.path)
    except FileNotFoundError:
        return False
    return status.st_atime_ns == file.status.st_atime_ns and status.st_ino == file.status.st_ino
