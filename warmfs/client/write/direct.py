"""Writes that go straight to the store: nothing buffers them, and no transaction holds them back."""

import bisect
import contextlib
import errno
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

from warmfs.client.session import Session
from warmfs.client.write.multipart import MultipartUploader
from warmfs.errors import ObjectChangedError, os_error
from warmfs.runtime.buffers import allocate
from warmfs.runtime.parallel import blocking
from warmfs.stores.base import Condition, Entry, IfAbsent, IfVersion, WriteSpec, check_condition
from warmfs.stores.buckets import BucketStore

_MAX_VIEWS = 64  # In a part. Each takes a call to send, so more are better copied together.
_NO_SUCH_VERSION = "1"  # Well-formed on every store.


async def put_object(session: Session, spec: WriteSpec, data: memoryview, *, precheck: bool = True) -> None:
    """Write in one request. With `precheck`, a stat comes first if the server may ignore the condition."""
    store = session.store
    try:
        if (
            (condition := spec.condition)
            and precheck
            and isinstance(store, BucketStore)
            and store.may_ignore(condition)
        ):
            with contextlib.suppress(PermissionError):  # Some may only write.
                check_condition(condition, await stat_or_none(session, spec.name), store.url(spec.name))
        await store.put(spec, data)
    finally:
        session.forget(spec.name)
    session.stats.counts.bytes_uploaded += len(data)


class Segment(Protocol):
    """Some of an object's bytes, which need not lie in memory as they are."""

    size: int
    view: memoryview | None  # The bytes, if they do.

    def read(self, offset: int, target: memoryview) -> None: ...


async def put_segments(session: Session, spec: WriteSpec, segments: Sequence[Segment]) -> None:
    """Write them as one object. A part is sent from where its bytes lie, or else read into a buffer."""
    starts = list(itertools.accumulate((segment.size for segment in segments), initial=0))
    total = starts[-1]

    def spans(start: int, end: int) -> Iterator[tuple[Segment, int, int]]:
        """The segments that hold those bytes of the object, each with the range within it."""
        for index in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end)):
            if (segment := segments[index]).size:
                yield segment, max(start - starts[index], 0), min(end - starts[index], segment.size)

    def read(offset: int, target: memoryview) -> None:
        for segment, start, end in spans(offset, offset + len(target)):
            segment.read(start, target[: end - start])
            target = target[end - start :]

    parts = MultipartUploader(session, spec, total)
    if total <= parts.next_size:
        await blocking(read, 0, whole := allocate(total, huge_pages=True))
        await put_object(session, spec, whole, precheck=False)
        return
    async with parts:
        while size := min(parts.next_size, total - parts.offset):
            first = itertools.islice(spans(parts.offset, parts.offset + size), _MAX_VIEWS)
            views = [segment.view[start:end] for segment, start, end in first if segment.view]
            if sum(map(len, views)) == size:
                parts.send(*views)
            else:
                buffer = parts.next_buffer()
                await parts.send_buffer(buffer, buffer[:size], fill=lambda *place: blocking(read, *place))
        await parts.complete()
    session.stats.counts.bytes_uploaded += total


async def probe_conditions(session: Session, spec: WriteSpec) -> bool:
    """Whether the store refuses writes whose conditions are not met. It leaves a small file."""
    store = session.store

    async def is_refused(condition: Condition, content: bytes) -> bool:
        try:
            await store.put(spec._replace(condition=condition), memoryview(content))
        except (FileExistsError, ObjectChangedError):
            return True
        return False

    if not store.limits.has_conditions:
        raise os_error(errno.ENOTSUP, store.url(spec.name), "The store has no conditional writes")
    unmet: list[Condition] = [IfAbsent(), IfVersion(_NO_SUCH_VERSION)]
    try:
        await is_refused(IfAbsent(), b"{}")
        # Equal bytes could pass for a retry whose reply was lost.
        return all(await session.each(lambda condition: is_refused(condition, b"[]"), unmet))
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EPERM):
            raise
        cause = f"The store refused a conditional write ({error.strerror})"
        raise os_error(errno.ENOTSUP, store.url(spec.name), cause) from error


async def stat_or_none(session: Session, name: str) -> Entry | None:
    with contextlib.suppress(FileNotFoundError):
        return await session.store.stat(name)
    return None
