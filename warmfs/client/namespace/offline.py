"""Offline metadata: the stats and listings that `prefetch` saw, saved on disk for later processes.

Each name has up to three JSON records in the disk cache. Its stat and its listing hold answers by the
credentials that asked, and then by the start that the listed names were asked to have. An answer is trusted
for `metadata_ttl`, and by the same credentials only. The third record is the time at which everything under
the name was invalidated.
"""

import copy
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from cachetools import LRUCache

from warmfs.cache.disk import DiskTier, digest_of
from warmfs.runtime import forks
from warmfs.stores.base import Entry, Store, implied_directory, is_private
from warmfs.urls import ancestors_of, directory_of, is_root, parent_of, prefix_of

STAT, LISTING, VOID = "stat", "listing", "void"

_STAT_FIELDS = (  # Without the name, which may be a URL that holds a secret.
    *("size", "version", "mtime", "is_directory", "is_implied", "is_link"),
    *("version_id", "is_streamed", "has_ranges"),
)
_FIELDS = {STAT: _STAT_FIELDS, LISTING: (*_STAT_FIELDS, "name")}
_REMEMBERED_CHANGES, _REMEMBERED_DIRECTORIES = 10_000, 2048
_parse = json.JSONDecoder().raw_decode  # A third quicker than `json.loads`.


class Answer(NamedTuple):
    asked_at: float  # By the injected clock, for `metadata_ttl`.
    order: int  # By the system's, to tell what came first.
    entries: tuple[Entry, ...] = ()


class OfflineMetadata:
    is_prefetching = False

    def __init__(self, tier: DiskTier, store: Store, ttl: float) -> None:
        self._tier = tier
        self._store = store
        self._ttl = ttl
        self._lock = forks.Lock()  # Guards `_voided`.
        # Our own changes must show even if their records cannot be deleted, or are saved late.
        self._voided: LRUCache[tuple[str, str], int] = LRUCache(_REMEMBERED_CHANGES)
        self._identities: dict[int, str] = {}  # By process: a memory store's credentials are its process.
        self._voids_above: dict[str, list[tuple[str, bytes]]] = {}  # By directory: names and records' paths.

    def for_prefetch(self) -> Self:
        """The same metadata, for a caller that saves what it learns, and renews the records that it reads."""
        twin = copy.copy(self)
        twin.is_prefetching = True
        return twin

    def now(self) -> Answer:
        """The times for an answer that is about to be asked for."""
        return Answer(self._tier.clock.now_seconds(), time.time_ns())

    def stat(self, name: str) -> Answer | None:
        return self._trusted(STAT, name, "")

    def listing(self, prefix: str, *, recursive: bool) -> Answer | None:
        directory = directory_of(prefix)
        start = prefix[len(prefix_of(directory)) :]
        if not (saved := self._trusted(LISTING, directory, start)):
            return self._nothing_under_a_file(directory)
        asked_at = saved.asked_at
        entries = [entry for entry in saved.entries if not start or entry.name.startswith(prefix)]
        for entry in entries.copy() if recursive else ():
            if entry.is_real_directory and entry.name != directory:
                if not (below := self.listing(prefix_of(entry.name), recursive=True)):
                    return None
                asked_at = min(asked_at, below.asked_at)
                entries += (other for other in below.entries if other.name != entry.name)
        return Answer(asked_at, saved.order, tuple(entries))

    def directory(self, name: str) -> Answer | None:
        """With no entries if the name is known as a file only."""
        if not (saved := self._trusted(LISTING, name, None)):
            return self._nothing_under_a_file(name)
        itself = (entry for entry in saved.entries if entry.name == name)
        return saved._replace(entries=(next(itself, implied_directory(name)),))

    def save_stat(self, asked: Answer, entry: Entry) -> None:
        self._save(STAT, entry.name, "", asked, [entry])

    def save_listing(self, asked: Answer, prefix: str, entries: Sequence[Entry], *, recursive: bool) -> None:
        """One record for each directory. If `recursive`, `entries` holds the implied ones too."""
        top = directory_of(prefix)
        groups: dict[str, list[Entry]] = defaultdict(list, {top: []})
        for entry in entries:
            if entry.name != top:
                groups[parent_of(entry.name)].append(entry)
            is_listed = entry.name == top or (recursive and not entry.is_link)
            if entry.is_directory and is_listed and not entry.is_implied:
                groups[entry.name].append(entry)
        for directory, group in groups.items():
            start = prefix[len(prefix_of(top)) :] if directory == top else ""
            self._drop_outdated(directory, start, group)
            self._save(LISTING, directory, start, asked, group)

    def note_stat(self, name: str, current: Entry | None) -> None:
        """The store has just said what the name holds, which may not be what was saved."""
        if any(not current or entry.version != current.version for entry in self._all_entries(STAT, name)):
            self._write(STAT, name, None)
            self._write(LISTING, parent_of(name), None)

    def note_no_directory(self, name: str) -> None:
        if self._all_entries(LISTING, name):
            self.forget_under(name)
            self._write(LISTING, parent_of(name), None)

    def forget(self, name: str) -> None:
        for each in _with_ancestors(name):
            for kind in (STAT, LISTING):
                self._void(kind, each)
                self._write(kind, each, None)

    def forget_under(self, name: str) -> None:
        name = "" if is_root(name) else name
        self._write(VOID, name, self._void(VOID, name))

    def _nothing_under_a_file(self, name: str) -> Answer | None:
        found = self.stat(name)
        return found._replace(entries=()) if found and not found.entries[0].is_directory else None

    def _drop_outdated(self, directory: str, start: str, listed: list[Entry]) -> None:
        """Drop what was saved of the names that a new listing lacks, or has in another version."""
        current = {(entry.name, entry.is_directory or entry.version) for entry in listed}
        for entry in self._all_entries(LISTING, directory):
            is_covered = entry.name != directory and entry.name.startswith(prefix_of(directory) + start)
            if is_covered and (entry.name, entry.is_directory or entry.version) not in current:
                if entry.is_directory:
                    self.forget_under(entry.name)
                else:
                    self._write(STAT, entry.name, None)

    def _void(self, kind: str, name: str) -> int:
        with self._lock:
            now = self._voided[kind, name] = time.time_ns()
        return now

    def _trusted(self, kind: str, name: str, start: str | None) -> Answer | None:
        """The newest answer that covers `start`, or any start."""
        if not self._ttl or not (record := self._read(kind, name)):
            return None
        voided_at = self._voided_at(kind, name)
        newest = None
        for saved_start, (asked_at, order, rows) in record.get(self._identity(), {}).items():
            is_young = math.isinf(self._ttl) or 0 <= self._tier.clock.now_seconds() - asked_at < self._ttl
            if (start is None or start.startswith(saved_start)) and order > voided_at and is_young:
                newest, voided_at = Answer(asked_at, order, _decode(kind, name, rows)), order
        return newest

    def _voided_at(self, kind: str, name: str) -> int:
        """When any process last voided that record."""
        parent, latest = parent_of(name), 0
        if (above := self._voids_above.get(parent)) is None:
            if len(self._voids_above) > _REMEMBERED_DIRECTORIES:
                self._voids_above.clear()
            places = (each for each in _with_ancestors(parent) if each != "/")
            above = self._voids_above[parent] = [*map(self._void_of, places)]
        voids = self._void_of(name), *above
        for place, path in voids:
            if os.access(path, os.F_OK):
                latest = max(latest, self._read(VOID, place) or 0)
        if self._voided:
            keys = (kind, name), *((VOID, place) for place, _ in voids)
            with self._lock:
                return max(latest, *(self._voided.get(key, 0) for key in keys))
        return latest

    def _void_of(self, place: str) -> tuple[str, bytes]:
        return place, self._tier.record_path((VOID, self._store.endpoint, place))

    def _all_entries(self, kind: str, name: str) -> list[Entry]:
        """Whoever saved them, and when."""
        answers = (each for by_start in (self._read(kind, name) or {}).values() for each in by_start.values())
        return [entry for _, _, rows in answers for entry in _decode(kind, name, rows)]

    def _save(self, kind: str, name: str, start: str, asked: Answer, entries: list[Entry]) -> None:
        if (identity := self._identity()) is None:
            return
        record = self._read(kind, name) or {}
        older = record.pop(identity, {})
        answers = {other: answer for other, answer in older.items() if not other.startswith(start)}
        if entries and not any(is_private(entry.version) for entry in entries):
            rows = [[getattr(entry, field) for field in _FIELDS[kind]] for entry in entries]
            answers[start] = [asked.asked_at, asked.order, rows]
        self._write(kind, name, record | ({identity: answers} if answers else {}))

    def _identity(self) -> str | None:
        """A digest of the credentials. It is kept, since finding them may mean reading several files."""
        process = os.getpid()
        if process not in self._identities and (identity := self._store.credentials_identity()) is not None:
            self._identities[process] = digest_of(identity).hex()
        return self._identities.get(process)

    def _read(self, kind: str, name: str) -> Any:
        data = self._tier.load_record((kind, self._store.endpoint, name), renew=self.is_prefetching)
        return _parse(data.decode())[0] if data else None

    def _write(self, kind: str, name: str, value: object) -> None:
        """An empty value deletes the record."""
        data = json.dumps(value, separators=(",", ":")).encode() if value else None
        self._tier.save_record((kind, self._store.endpoint, name), data)


def _decode(kind: str, name: str, rows: list[list[Any]]) -> tuple[Entry, ...]:
    entries = []
    for size, version, mtime, is_dir, implied, is_link, version_id, streamed, ranges, *listed in rows:
        own = listed[0] if kind == LISTING else name
        entries.append(
            Entry(own, size, version, mtime, is_dir, implied, is_link, False, version_id, streamed, ranges)
        )
    return tuple(entries)


def _with_ancestors(name: str) -> list[str]:
    return list(dict.fromkeys([name, *ancestors_of(name), "/" if name.startswith("/") else "", ""]))
