"""Which file to give up, and where a new one goes, once the cache is full.

Bytes that were never seen displace the least recently used, so a new dataset is kept from its first pass.
Bytes that come back after eviction are the mark of a loop too long for the cache, in which the least
recently used file is the next one needed. They go on trial, in a small window where they displace only each
other, until they prove to be read more often than what they would displace.

A file's access time is its last use. Victims are found by sampling, so there is no index to load or update.
The caller's lock guards all of it.
"""

import os
import random
import time
from collections import deque
from collections.abc import Iterable

from warmfs.cache.disk.folder import SHARDS, TRIAL, Folder, Found
from warmfs.cache.disk.history import History

_WINDOW_SHARE = 1 / 16
_SAMPLE_FILES = 4096
_VICTIM_SHARE = 1 / 32  # Of a sample.
_LISTED_PER_SAMPLED = 8  # Listing a huge shard is paid for by a larger sample.
_IDLE_FACTOR = 4


class Eviction:
    def __init__(self, folder: Folder, history: History, capacity: float) -> None:
        self._folder = folder
        self._history = history
        self._window = capacity * _WINDOW_SHARE
        self._capacity = capacity
        self._random = random.Random()
        self.estimate: float | None = None  # Of all the bytes, by the latest sample.
        self._oldest: deque[Found] = deque()
        self._on_trial: deque[Found] = deque()
        self._shortfall = 0.0  # Bytes by which the window is to grow; if negative, to shrink.

    def goes_on_trial(self, name: str, total: int) -> bool:
        """`total` is what the cache would hold with the file."""
        if total <= self._capacity - self._window or not (uses := self._history.recall(name)):
            return False
        now = time.time_ns()
        while rival := self._first(self._oldest) or self._first(self._sample()):
            used_at = rival.status.st_atime_ns
            # No order of epochs reads one file three times, or twice so close together, while another waits.
            if uses.before <= used_at and now - used_at <= _IDLE_FACTOR * (now - uses.last):
                return True
            if _is_unchanged(rival):
                break
            self._oldest.popleft()
        return False

    def leaves_trial(self, cost: int) -> bool:
        """Whether the window has grown so large that a file which displaces from it should not join it."""
        is_crowded = self._shortfall < -cost
        self._shortfall += cost * is_crowded
        return is_crowded

    def victims(self, *, for_trial: bool) -> Iterable[Found]:
        """Best first, until every file has been offered or the sampling shows nothing new."""
        if for_trial:
            yield from self._from_trial()
        passed: set[str] = set()  # In use, since they are still there.
        while self._oldest or self._sample(passed):
            victim = self._oldest.popleft()
            if _is_unchanged(victim):
                passed.add(victim.path)
                yield victim

    def note_evicted(self, victim: Found) -> None:
        self._history.remember(os.path.basename(victim.path), victim.status.st_atime_ns)

    def _from_trial(self) -> Iterable[Found]:
        for _ in range(2):
            if not self._on_trial and self._shortfall <= 0:
                self._survey_trial()
            while self._shortfall > 0 and (self._oldest or self._sample()):
                victim = self._oldest.popleft()
                is_there = _is_unchanged(victim)
                if is_there or not os.path.lexists(victim.path):  # Other processes take the same ones.
                    self._shortfall = max(self._shortfall - victim.status.st_size - 1, 0)
                if is_there:
                    yield victim
            while self._on_trial:
                if _is_unchanged(victim := self._on_trial.popleft()):
                    yield victim

    def _survey_trial(self) -> None:
        files = _oldest_first(self._folder.files(TRIAL))
        held = self._cost_of(files)
        if not files or held < self._window * 0.75:
            self._shortfall = max(self._window / 8, 1)
        else:
            self._shortfall = min(self._window * 1.25 - held, 0)
            self._on_trial.extend(files[: len(files) // 2 + 1])

    def _sample(self, passed: Iterable[str] = ()) -> deque[Found]:
        directories = self._random.sample((*SHARDS, TRIAL), len(SHARDS) + 1)
        files: list[Found] = []
        held: dict[str, float] = {}
        while directories and len(files) < _SAMPLE_FILES:
            names = self._folder.names(directory := directories.pop())
            count = min(len(names), max(_SAMPLE_FILES, len(names) // _LISTED_PER_SAMPLED))
            found = list(self._folder.files(directory, self._random.sample(names, count)))
            held[directory] = self._cost_of(found) * len(names) / max(count, 1)
            files += (file for file in found if file.path not in passed)
        on_trial = held.pop(TRIAL, self._window)
        self.estimate = on_trial + sum(held.values()) * len(SHARDS) / len(held) if held else None
        share = _VICTIM_SHARE if directories else 1 / 4  # Having seen every file, it knows their order.
        self._oldest.extend(_oldest_first(files)[: int(len(files) * share) + 1])
        return self._oldest

    def _cost_of(self, files: list[Found]) -> int:
        return sum(self._folder.cost(file.status.st_size) for file in files)

    @staticmethod
    def _first(files: deque[Found]) -> Found | None:
        return files[0] if files else None


def _oldest_first(files: Iterable[Found]) -> list[Found]:
    return sorted(files, key=lambda file: file.status.st_atime_ns)


def _is_unchanged(file: Found) -> bool:
    try:
        status = os.lstat(file.path)
    except FileNotFoundError:
        return False
    return status.st_atime_ns == file.status.st_atime_ns and status.st_ino == file.status.st_ino
