"""An object store in this process's memory, for tests of code that will run against a cloud."""

import bisect
import errno
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from warmfs.clock import Clock
from warmfs.errors import object_changed, os_error
from warmfs.runtime import forks
from warmfs.runtime.stats import Stats
from warmfs.stores.base import Entry, Limits, Page, WriteSpec, check_condition, clip, implied_directory
from warmfs.stores.blocking import BytesDownload
from warmfs.stores.credentials import this_process

_PAGE = 1000  # Entries, as from a cloud.
_MAX_RUN = 1024


class _Object(NamedTuple):
    entry: Entry
    data: bytes


class _SortedKeys:
    """They are kept in short runs, so that adding or removing one moves few others."""

    def __init__(self) -> None:
        self._runs: list[list[str]] = [[""]]  # None is empty, and no object has the first key.

    def add(self, key: str) -> None:
        index, run, place = self._find(key)
        if run[place : place + 1] != [key]:
            run.insert(place, key)
            if len(run) > _MAX_RUN:
                self._runs[index : index + 1] = run[: len(run) // 2], run[len(run) // 2 :]

    def discard(self, key: str) -> None:
        index, run, place = self._find(key)
        if key and run[place : place + 1] == [key]:
            self._runs[index : index + 1] = filter(None, [run[:place] + run[place + 1 :]])

    def first_from(self, key: str) -> str | None:
        _, run, place = self._find(key)
        return run[place] if place < len(run) else None

    def _find(self, key: str) -> tuple[int, list[str], int]:
        """The run where the key belongs, with its index, and the key's place in it."""
        index = min(bisect.bisect_left(self._runs, key, key=lambda run: run[-1]), len(self._runs) - 1)
        return index, self._runs[index], bisect.bisect_left(self._runs[index], key)


# By name; a directory's marker is under its name and a slash.
_objects: dict[str, _Object] = {}
_keys = _SortedKeys()
_lock = forks.Lock()  # Guards changes to both, and makes checking a condition and writing one step.


class MemoryStore:
    """All instances share one set of objects."""

    limits = Limits()
    endpoint = "memory"

    def __init__(self, clock: Clock, stats: Stats) -> None:
        self._clock = clock
        self._stats = stats

    def credentials_identity(self) -> str | None:
        return this_process()  # No other can reach these objects.

    def url(self, name: str) -> str:
        return f"memory://{name.removeprefix('/')}"

    def stat(self, name: str) -> Entry:
        return self._get(name).entry

    def read(self, name: str, start: int, end: int, version: str | None = None) -> BytesDownload:
        entry, data = self._get(name, version)
        start, end = clip(start, end, entry.size)
        return BytesDownload(entry, start, memoryview(data)[start:end])

    def list_page(self, prefix: str, *, recursive: bool, token: str | None, limit: int | None = None) -> Page:
        self._stats.counts.requests += 1
        entries: list[Entry] = []
        start = token or prefix
        with _lock:
            while (key := _keys.first_from(start)) is not None and key.startswith(prefix):
                if len(entries) == (limit or _PAGE):
                    return Page(entries, key)
                start = key + "\0"
                if key not in _objects:
                    continue
                if recursive or (slash := key.find("/", len(prefix))) < 0:
                    entries.append(_objects[key].entry)
                else:
                    entries.append(implied_directory(key[:slash]))
                    start = key[:slash] + "0"  # The character after the slash.
        return Page(entries)

    def put(self, spec: WriteSpec, data: memoryview) -> None:
        self._write(spec, data.tobytes())

    def start_upload(self, spec: WriteSpec, like: Entry | None = None) -> "_Upload":
        return _Upload(self, spec)

    def copy(self, source: Entry, spec: WriteSpec) -> bool:
        self._write(spec, self._get(source.name, source.version).data)
        return True

    def delete(self, files: Sequence[Entry]) -> None:
        self._stats.counts.requests += 1
        with _lock:
            for file in files:
                if file.version and file.name in _objects:
                    self._get(file.name, file.version)
                _objects.pop(file.name, None)
                _keys.discard(file.name)

    def make_directory(self, name: str) -> None:
        self._stats.counts.requests += 1
        entry = Entry(name, mtime=self._clock.now_seconds(), is_directory=True)
        with _lock:
            _keys.add(name + "/")
            _objects[name + "/"] = _Object(entry, b"")

    def remove_directories(self, directories: Sequence[Entry]) -> None:
        self.delete([Entry(directory.name + "/") for directory in directories])

    def _get(self, name: str, version: str | None = None) -> _Object:
        self._stats.counts.requests += 1
        found = _objects.get(name)
        if version is not None and (found is None or found.entry.version != version):
            raise object_changed(self.url(name))
        if found is None:
            raise os_error(errno.ENOENT, self.url(name))
        return found

    def _write(self, spec: WriteSpec, data: bytes) -> None:
        self._stats.counts.requests += 1
        name, condition = spec.name, spec.condition
        entry = Entry(name, len(data), uuid.uuid4().hex, self._clock.now_seconds())
        with _lock:
            current = _objects.get(name)
            check_condition(condition, current.entry if current else None, self.url(name))
            _keys.add(name)
            _objects[name] = _Object(entry, data)
        if spec.on_written:
            spec.on_written(entry.version)


class _Upload:
    def __init__(self, store: MemoryStore, spec: WriteSpec) -> None:
        self._store = store
        self._spec = spec
        self._parts: dict[int, bytes] = {}

    def put_part(self, number: int, offset: int, *pieces: memoryview) -> None:
        self._parts[number] = b"".join(pieces)

    def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        self._parts[number] = self._store._get(source.name, source.version).data[offset : offset + size]

    def complete(self) -> None:
        self._store._write(self._spec, b"".join(self._parts[n] for n in sorted(self._parts)))

    def abort(self) -> None:
        self._parts.clear()
