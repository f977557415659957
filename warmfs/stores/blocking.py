"""A `Store` made of plain, blocking methods, such as those of local files or of a vendor's SDK.

Write a class that has `endpoint` and the methods of `Store` without `async`, and pass an instance to
`unblocked`. The class inherits nothing: it has a capability if it has that capability's methods. Two methods
differ from those of `Store`:

- `read` returns a `BlockingDownload`. Simpler still, leave it out and write `get(name, start, end)`, which
  returns the object's `Entry` and the bytes `[start:end]` of that version. Neither number is negative, and
  either may lie past the end. The adapter then sees to versions and to ranges from the end.
- `start_upload`, if there is one, returns an object with the methods of `Upload` without `async`. One that
  takes its bytes only in order has `append(data)` in place of `put_part` and `copy_part`.
"""

import errno
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

from warmfs.errors import object_changed, os_error
from warmfs.options import MIB
from warmfs.runtime.buffers import OnLanded, Target, allocate, scatter, split_direct
from warmfs.runtime.cancellation import raise_if_cancelled
from warmfs.runtime.slots import Slots
from warmfs.stores.base import Capability, Download, Entry, Store, Upload, WriteSpec, clip, is_changed
from warmfs.stores.uploads import SequentialUpload


def unblocked(inner: object, concurrency: int) -> Store:
    """A `Store` that calls the plain methods of `inner`, in at most `concurrency` threads."""
    names = frozenset(name for name in _declared_methods() if hasattr(inner, name))
    return _adapter_class(names)(inner, concurrency)


class BlockingDownload(Protocol):
    """The bytes from `position` to `end` of the version in `entry`."""

    entry: Entry
    position: int
    end: int

    def read_into(self, offset: int, target: memoryview) -> None: ...

    def close(self) -> None: ...


class BytesDownload:
    """A range that is in memory already. `data` holds the object's bytes from `start` on."""

    def __init__(self, entry: Entry, start: int, data: bytes | memoryview) -> None:
        self.entry = entry
        self.position = self._start = start
        self.end = start + len(data)
        self._data = memoryview(data)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.position = offset + len(target)
        target[:] = self._data[offset - self._start : self.position - self._start]

    def close(self) -> None:
        self._data = memoryview(b"")


def write_whole(upload: Any, fill: Callable[[Any], None]) -> None:
    """Fill a blocking upload and complete it, or else abort it."""
    try:
        fill(upload)
        upload.complete()
    except BaseException:
        upload.abort()
        raise


def _declared_methods() -> set[str]:
    members = (item for each in (Store, *Capability.__subclasses__()) for item in vars(each).items())
    return {name for name, value in members if callable(value) and not name.startswith("_")}


@functools.cache
def _adapter_class(names: frozenset[str]) -> "type[_Adapter]":
    """A class that passes on those methods, and inherits the capabilities that they belong to."""
    capabilities = [each for each in Capability.__subclasses__() if not names.isdisjoint(vars(each))]
    adapter = type("BlockingAdapter", (_Adapter, *capabilities), {})
    for name in names - vars(_Adapter).keys():
        is_async = inspect.iscoroutinefunction(getattr(adapter, name))
        setattr(adapter, name, _in_thread(name) if is_async else property(attrgetter(f"inner.{name}")))
    return adapter


def _in_thread(name: str) -> Callable[..., Any]:
    """A coroutine method that calls the blocking one of `self.inner`."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.call(lambda: getattr(self.inner, name)(*args, **kwargs))

    return method


class _Adapter(Store):
    """The part of the adapter that does more than pass a call on."""

    def __init__(self, inner: Any, concurrency: int) -> None:
        self.inner = inner
        self.limits = getattr(inner, "limits", self.limits)
        self.remote_filesystem = getattr(inner, "remote_filesystem", None)
        self.call = Slots(concurrency).blocking

    @property
    def endpoint(self) -> str:  # type: ignore[override]
        return str(self.inner.endpoint)  # It may change at a fork.

    async def read(self, name: str, start: int, end: int, version: str | None = None) -> Download:
        read = getattr(self.inner, "read", None) or self._read_by_get
        return _Download(self, await self.call(read, name, start, end, version))

    async def start_upload(self, spec: WriteSpec, like: Entry | None = None) -> Upload:
        upload = await self.call(self.inner.start_upload, spec, like)
        return _Append(self, spec, upload) if hasattr(upload, "append") else _Upload(self, upload)

    def _read_by_get(self, name: str, start: int, end: int, version: str | None) -> BytesDownload:
        try:
            if start < 0:
                current = self.inner.stat(name)
                (start, end), version = clip(start, end, current.size), version or current.version
            entry, data = self.inner.get(name, start, end)
        except FileNotFoundError:
            if version is None:
                raise
            entry = None
        if is_changed(version, entry):
            raise object_changed(self.url(name))
        start, end = clip(start, end, entry.size)
        if len(data) != end - start:
            cause = f"The store gave {len(data):,} bytes for a range of {end - start:,}"
            raise os_error(errno.EIO, self.url(name), cause)
        return BytesDownload(entry, start, data)


class _Download(Download):
    def __init__(self, store: _Adapter, inner: BlockingDownload) -> None:
        self._store = store
        self._inner = inner
        self.entry, self.position, self.end = inner.entry, inner.position, inner.end

    async def receive(
        self,
        start: int,
        end: int,
        targets: Sequence[Target],
        algorithm: str | None = None,
        on_landed: OnLanded | None = None,
    ) -> None:
        await self._store.call(self._receive, start, min(end, self.end), targets)

    def close(self) -> None:
        self._inner.close()

    def _receive(self, start: int, end: int, targets: Sequence[Target]) -> None:
        """Each stretch between the targets' edges is read once, straight into a target's memory if it can."""
        edges = sorted({start, end, *(edge for t in targets for edge in t[:2] if start < edge < end)})
        for low, high in itertools.pairwise(edges):
            direct, others = split_direct(low, high, targets)
            if direct is None and not others:
                continue
            step = high - low if direct else MIB
            scratch = direct or allocate(min(high - low, step))
            for offset in range(low, high, step):
                raise_if_cancelled()
                self._inner.read_into(offset, piece := scratch[: high - offset])
                scatter(offset, piece, others)
        self.end = self._inner.end  # A stream's end is known only once it has been reached.
        self.position = min(end, self.end)


class _Upload(Upload):
    copy_part = _in_thread("copy_part")
    complete = _in_thread("complete")
    abort = _in_thread("abort")

    def __init__(self, store: _Adapter, inner: Any) -> None:
        self.call = store.call
        self.inner = inner

    async def put_part(
        self, number: int, offset: int, *pieces: memoryview, crc32c: int | None = None
    ) -> None:
        await self.call(self.inner.put_part, number, offset, *pieces)


class _Append(SequentialUpload, _Upload):
    def __init__(self, store: _Adapter, spec: WriteSpec, inner: Any) -> None:
        SequentialUpload.__init__(self, store, spec)
        _Upload.__init__(self, store, inner)

    async def _append(self, data: memoryview) -> None:
        await self.call(self.inner.append, data)
