"""One object from one store into another, through this process and in bounded memory."""

from collections.abc import Callable
from typing import NamedTuple

from warmfs.filesystems.backend import Backend
from warmfs.filesystems.checking import finish_check
from warmfs.filesystems.lookups import Lookups
from warmfs.filesystems.parts import PartSizes, PartUpload
from warmfs.filesystems.progress import Progress
from warmfs.filesystems.ranges import ObjectVersion
from warmfs.filesystems.restarts import restarting
from warmfs.filesystems.streams import Stream
from warmfs.stores.base import Draft, Entry, Store
from warmfs.stores.verifying import Check


class Outlet(NamedTuple):
    store: Store
    backend: Backend  # Whose threads and part buffers do the work.
    part_size: int | None


def relay(lookups: Lookups, name: str, outlet: Outlet, draft: Draft, progress: Progress) -> Entry:
    """The target appears whole or not at all. Returns the version that it is a copy of, with its size."""
    store, backend, part_size = outlet

    def attempt() -> Entry:
        source, head, check = lookups.read_head(name, PartSizes(store.limits, part_size, None).size(1))
        size = source.size if isinstance(source, Stream) else source.entry.size
        progress.set_size(size)
        progress.start_over()
        if len(head) == size:
            progress.advance(size)
            store.put(draft, memoryview(head))
            return source.entry
        sizes = PartSizes(store.limits, part_size, size)
        with PartUpload(store, backend.workers, backend.part_buffers, draft, sizes, None) as parts:
            if len(head) == parts.next_size:  # A huge object needs larger parts than was assumed.
                progress.advance(len(head))
                if check:
                    check.add(0, head)
                parts.send_view(memoryview(head))
            if isinstance(source, Stream):
                _send_in_order(source, parts, progress.advance)
            else:
                _send_in_parallel(source, parts, check, progress.advance)
            parts.complete()
        return source.entry._replace(size=parts.offset)

    return restarting(attempt)


def _send_in_parallel(
    source: ObjectVersion, parts: PartUpload, check: Check | None, count: Callable[[int], None]
) -> None:
    def fill(offset: int, view: memoryview) -> None:
        source.read_into(offset, view, streak=offset)
        if check:
            check.add(offset, view)
        count(len(view))

    while (left := source.entry.size - parts.offset) > 0:
        parts.send_buffer(parts.next_buffer(), min(parts.next_size, left), fill)
    if check:
        parts.drain()
        finish_check(source, check)


def _send_in_order(source: Stream, parts: PartUpload, count: Callable[[int], None]) -> None:
    while source.size is None or parts.offset < source.size:
        buffer, filled = parts.next_buffer(), 0
        while filled < len(buffer) and (
            data := source.read_some(parts.offset + filled, len(buffer) - filled)
        ):
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            count(len(data))
        if filled:
            parts.send_filled(buffer, buffer[:filled])
