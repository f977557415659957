"""The stats and listings that `prefetch` saw, kept on disk for later processes with the same credentials."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from warmfs import forks
from warmfs.cache.disk.folder import digest_of
from warmfs.cache.disk.tier import DiskTier
from warmfs.filesystems.names import ancestors_of, directory_of, is_root, parent_of, prefix_of
from warmfs.stores.base import Entry, Store, implied_directory, is_private

_STAT, _LISTING, _VOID = "stat", "listing", "void"
_REMEMBERED_CHANGES = 10_000
# What the format holds of an entry. Its name may be a URL with a secret, so a stat goes without.
_FIELDS = (
    "size",
    "version",
    "mtime",
    "is_directory",
    "is_implied",
    "is_link",
    "version_id",
    "is_streamed",
    "has_ranges",
)


class Moment(NamedTuple):
    seconds: float  # By the injected clock, for `metadata_ttl`.
    order: int  # By the system's, to tell what came first.


class Answer(NamedTuple):
    asked_at: float
    entries: tuple[Entry, ...]


class SavedFacts:
    """A record maps each credential, and for listings each start of a name, to an answer."""

    def __init__(self, tier: DiskTier, store: Store, ttl: float) -> None:
        self._tier = tier
        self._store = store
        self._ttl = ttl
        self._lock = forks.Lock()  # Guards the map.
        # Our own changes must show even if their records cannot be deleted, or are saved late.
        self._voided: LRUCache[tuple[str, str], int] = LRUCache(_REMEMBERED_CHANGES)
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._asker: str | None = None

    @property
    def asker(self) -> str | None:
        if self._asker is None and (identity := self._store.credentials_identity()) is not None:
            self._asker = digest_of(identity).hex()
        return self._asker

    def now(self) -> Moment:
        return Moment(self._tier.clock.now_seconds(), time.time_ns())

    def stat(self, name: str) -> Answer | None:
        for asked_at, rows in self._trusted(_STAT, name, ""):
            return Answer(asked_at, (_to_entry(name, rows[0]),))
        return None

    def listing(self, prefix: str, *, recursive: bool) -> Answer | None:
        directory = directory_of(prefix)
        start = prefix[len(prefix_of(directory)) :]
        for asked_at, rows in self._trusted(_LISTING, directory, start):
            entries = [_to_entry(row[-1], row) for row in rows if not start or row[-1].startswith(prefix)]
            for entry in entries.copy() if recursive else ():
                if entry.is_directory and not entry.is_link and entry.name != directory:
                    if not (below := self.listing(prefix_of(entry.name), recursive=True)):
                        return None
                    asked_at = min(asked_at, below.asked_at)
                    entries += (other for other in below.entries if other.name != entry.name)
            return Answer(asked_at, tuple(entries))
        return None

    def directory(self, name: str) -> Answer | None:
        for asked_at, rows in self._trusted(_LISTING, name, None):
            itself = (_to_entry(name, row) for row in rows if row[-1] == name)
            return Answer(asked_at, (next(itself, implied_directory(name)),))
        return None

    def save_stat(self, asked: Moment, entry: Entry) -> None:
        if not is_private(entry.version):
            self._save(_STAT, entry.name, "", asked, [_to_row(entry)])

    def save_listing(self, asked: Moment, prefix: str, entries: Sequence[Entry], *, recursive: bool) -> None:
        """One record for each directory. If `recursive`, `entries` holds the implied ones too."""
        top = directory_of(prefix)
        groups = defaultdict(list)
        for entry in entries:
            if entry.name != top:
                groups[parent_of(entry.name)].append(entry)
            is_listed = entry.name == top or (recursive and not entry.is_link)
            if entry.is_directory and is_listed and not entry.is_implied:
                groups[entry.name].append(entry)
        for directory, group in groups.items():
            start = prefix[len(prefix_of(top)) :] if directory == top else ""
            if not any(is_private(entry.version) for entry in group):
                self._save(_LISTING, directory, start, asked, [[*_to_row(e), e.name] for e in group])

    def notice(self, name: str, current: Entry | None) -> None:
        """The store has just said what the name holds, which may not be what was saved."""
        answers = (answer for by_start in self._load(_STAT, name).values() for answer in by_start.values())
        if any(not current or _to_entry(name, rows[0]).version != current.version for _, _, rows in answers):
            self._tier.save_facts(self._key(_STAT, name), None)

    def forget(self, name: str) -> None:
        for each in _with_ancestors(name):
            for kind in (_STAT, _LISTING):
                self._void(kind, each)
                self._tier.save_facts(self._key(kind, each), None)

    def forget_under(self, name: str) -> None:
        name = "" if is_root(name) else name
        self._tier.save_facts(self._key(_VOID, name), json.dumps(self._void(_VOID, name)).encode())

    def _void(self, kind: str, name: str) -> int:
        with self._lock:
            now = self._voided[kind, name] = time.time_ns()
        return now

    def _trusted(self, kind: str, name: str, start: str | None) -> list[tuple[float, list[list[Any]]]]:
        """The answers that cover `start`, or any start, newest first."""
        record = self._load(kind, name) if self._ttl else {}
        if not record:
            return []
        places = [each for each in _with_ancestors(name) if each != "/"]
        voids = [self._load(_VOID, each) or 0 for each in places]
        with self._lock:
            voids += [self._voided.get(key, 0) for key in [(kind, name), *((_VOID, each) for each in places)]]
        now = self._tier.clock.now_seconds()
        answers = [
            (order, asked_at, rows)
            for saved_start, (asked_at, order, rows) in record.get(self.asker, {}).items()
            if (start is None or start.startswith(saved_start))
            and order > max(voids)
            and (math.isinf(self._ttl) or 0 <= now - asked_at < self._ttl)
        ]
        return [(asked_at, rows) for _, asked_at, rows in sorted(answers, key=lambda each: -each[0])]

    def _save(self, kind: str, name: str, start: str, asked: Moment, rows: list[list[Any]]) -> None:
        if self.asker is not None:
            record = self._load(kind, name)
            older = record.get(self.asker, {}).items()
            kept = {other: answer for other, answer in older if not other.startswith(start)}
            record[self.asker] = kept | {start: [*asked, rows]}
            self._tier.save_facts(self._key(kind, name), json.dumps(record, separators=(",", ":")).encode())

    def _load(self, kind: str, name: str) -> Any:
        return json.loads(self._tier.load_facts(self._key(kind, name)) or "{}")

    def _key(self, kind: str, name: str) -> tuple[str, str, str]:
        return kind, self._store.endpoint, name


def _with_ancestors(name: str) -> Iterable[str]:
    return dict.fromkeys([name, *ancestors_of(name), "/" if name.startswith("/") else "", ""])


def _to_row(entry: Entry) -> list[Any]:
    return [getattr(entry, field) for field in _FIELDS]


def _to_entry(name: str, row: list[Any]) -> Entry:
    return Entry(name, **dict(zip(_FIELDS, row, strict=False)))
