"""An object store in this process's memory, for tests of code that will run against a cloud."""

import errno
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from warmfs.clock import Clock
from warmfs.errors import object_changed, os_error
from warmfs.runtime import forks
from warmfs.runtime.stats import Stats
from warmfs.stores.base import Entry, Limits, Page, WriteSpec, check_condition, clip, page_of
from warmfs.stores.blocking import BytesDownload
from warmfs.stores.credentials import this_process


class _Object(NamedTuple):
    entry: Entry
    data: bytes


# By name; a directory's marker is under its name and a slash.
_objects: dict[str, _Object] = {}
_lock = forks.Lock()  # Makes checking a condition and writing one step.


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
        entries = [entry for key, (entry, _) in _objects.copy().items() if key.startswith(prefix)]
        return page_of(entries, prefix, recursive=recursive)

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

    def make_directory(self, name: str) -> None:
        self._stats.counts.requests += 1
        _objects[name + "/"] = _Object(Entry(name, mtime=self._clock.now_seconds(), is_directory=True), b"")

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
            _objects[name] = _Object(entry, data)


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
