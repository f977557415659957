"""From a name to its current version, at the least cost: the first data request, or else one stat."""

import contextlib
import errno
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple

from warmfs import forks
from warmfs.buffers import filled_bytes
from warmfs.cache.blocks import Block, FileKey
from warmfs.cancellation import wait_for
from warmfs.errors import os_error
from warmfs.filesystems import checking
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.pieces import Piece
from warmfs.filesystems.ranges import REQUEST_BYTES, Arrival, ObjectVersion
from warmfs.filesystems.streams import Stream
from warmfs.filesystems.through_disk import FirstRequest
from warmfs.stores.base import UNKNOWN_SIZE, Download, Entry, is_private
from warmfs.stores.verifying import Check

Source = ObjectVersion | Stream


class _Found(NamedTuple):
    source: Source
    opened: Download | None
    on_claimed: Callable[[], None] | None


class Lookups:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pool = backend.pool
        self._can_cache = self._pool.max_bytes >= self._pool.block_size
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        # First requests in flight. Until one is answered, its blocks have no version to be claimed under.
        self._asking: dict[Hashable, threading.Event] = {}

    def open(self, name: str) -> Source:
        """The current version. If none of it is cached, its first block comes with the answer."""

        def first_range(known: FileKey | None) -> tuple[int, int] | None:
            return (0, self._pool.block_size) if self._can_cache and not known else None

        with self._look_up(name, first_range) as (source, opened, _):
            if isinstance(source, Stream):
                return source
            claims: list[Block] = []
            try:
                if opened and source.entry.size and isinstance(piece := source.claim(0, claims), Piece):
                    source.fetch([piece], opened)
            finally:
                self._pool.abandon(claims)
        return source

    def read(self, name: str, span: slice) -> tuple[Source, bytes]:
        """The current version, and that slice of it."""
        with self._look_up(name, lambda known: self._first_range(known, span)) as found:
            if isinstance(found.source, ObjectVersion):
                return found.source, _read_found(found.source, found, span)
        return found.source, found.source.read_span(span)

    def read_head(self, name: str, size: int) -> tuple[Source, bytes, Check | None]:
        """For a caller who will read the rest too. If that is due a check, it is the caller's to feed."""
        span = slice(0, size)
        with self._look_up(name, lambda known: self._first_range(known, span)) as found:
            if isinstance(source := found.source, ObjectVersion):
                is_due = source.entry.size > size and checking.is_due(source)
                head = _read_found(source, found, span)
        if isinstance(source, Stream):
            return source, source.read_span(span), None
        return source, head, checking.start_check(source) if is_due else None

    @contextlib.contextmanager
    def for_keeping(self, name: str) -> Iterator[_Found]:
        """The current version, whose stat is saved on disk; if cold, with a download of its start."""
        saved = self._backend.saved.renewing() if self._backend.saved else None
        asked = saved.now() if saved else None
        is_unsaved = saved is not None and not saved.stat(name)
        if is_unsaved:
            self._backend.tree.distrust(name)

        def first_range(known: FileKey | None) -> tuple[int, int] | None:
            return None if known else (0, REQUEST_BYTES)

        with self._look_up(name, first_range) as found:
            if found.on_claimed:
                found.on_claimed()
            if saved and asked and is_unsaved:
                saved.save_stat(asked, found.source.entry)
            yield found

    def _first_range(self, known: FileKey | None, span: slice) -> tuple[int, int] | None:
        """The first request that reading `span` will need, if that can be told without the size."""
        unit = self._pool.block_size if self._can_cache else 1
        most = max(REQUEST_BYTES // unit, 1)
        if known and known.size == UNKNOWN_SIZE:
            return None
        if known:
            start, end, _ = span.indices(known.size)
        else:
            start = span.start or 0
            end = span.stop if span.stop is not None and span.stop >= 0 else start + most * unit
            if start < 0:  # Enough of the tail to hold the whole block in which the span starts.
                return (start - unit + 1, 0) if -start <= REQUEST_BYTES and span.stop is None else None
        if end <= start:
            return None

        def is_missing(index: int) -> bool:
            return not (known and self._can_cache and self._pool.find(known, index))

        indexes = range(start // unit, -(-end // unit))
        first = next(filter(is_missing, indexes), None)
        if first is None:
            return None
        stop = min(first + most, indexes.stop)
        if known and self._can_cache:
            stop = next((index for index in range(first, stop) if not is_missing(index)), stop)
        return first * unit, stop * unit

    @contextlib.contextmanager
    def _look_up(
        self, name: str, first_range: Callable[[FileKey | None], tuple[int, int] | None]
    ) -> Iterator[_Found]:
        backend = self._backend
        with contextlib.ExitStack() as cleanup:
            known = self._pool.newest(backend.cache_name(name))
            entry = backend.tree.trusted_stat(name)
            if entry and known and entry.version == known.version:
                yield _Found(self._source_of(entry, known, None), None, None)
                return
            opened = on_claimed = None
            wanted = first_range(_if_shared(known))
            if wanted and self._can_cache:
                on_claimed = self._take_turn((name, wanted[0]), cleanup)
                known = self._pool.newest(backend.cache_name(name))
                wanted = first_range(_if_shared(known))
            first = None
            if wanted and (on_disk := backend.name_on_disk(name)):
                first = FirstRequest(on_disk, cleanup)
                wanted = None if entry and 0 <= entry.size <= wanted[0] else first.widen(*wanted)
                if on_claimed and not wanted:
                    on_claimed()
            try:
                if wanted:
                    ticket = backend.tree.ticket()
                    opened = backend.store.read(name, *wanted)
                    entry = opened.entry
                    if not entry.is_streamed:  # A stream keeps its download.
                        cleanup.callback(opened.close)
                    backend.tree.note_stat(ticket, entry)
                else:
                    entry = (not known and entry) or backend.tree.fresh_stat(name)
            except FileNotFoundError as error:
                backend.tree.note_missing(name)
                self._pool.drop(backend.cache_name(name))
                entry = backend.tree.directory_instead(name, error)
            source = self._source_of(entry, known, opened)
            yield _Found(source, first.settle(backend, source.disk, opened) if first else opened, on_claimed)

    def _take_turn(self, key: Hashable, cleanup: contextlib.ExitStack) -> Callable[[], None] | None:
        """Wait for a thread that is asking for the same bytes, or else make others wait until told."""
        mine = threading.Event()

        def end_turn() -> None:
            if self._asking.get(key) is mine:
                del self._asking[key]
            mine.set()

        cleanup.callback(end_turn)
        if (current := self._asking.setdefault(key, mine)) is mine:
            return end_turn
        wait_for(current.wait)
        return None

    def _source_of(self, entry: Entry, known: FileKey | None, opened: Download | None) -> Source:
        if entry.is_directory:
            raise os_error(errno.EISDIR, self._backend.store.url(entry.name))
        backend = self._backend
        source = Stream(backend, entry, opened) if entry.is_streamed else ObjectVersion(backend, entry)
        if known and known != source.key:
            self._pool.drop(known.name)
        return source


def _read_found(source: ObjectVersion, found: _Found, span: slice) -> bytes:
    start, end, _ = span.indices(source.entry.size)

    def fill(view: memoryview, on_arrival: Arrival | None = None) -> None:
        source.read_into(start, view, 0, found.opened, found.on_claimed, on_arrival)

    is_whole, opened = end - start == source.entry.size, found.opened
    is_small = is_whole and 0 < end < source.backend.pool.block_size and not source.disk
    if is_small and opened and (opened.position, opened.end) == (0, end):
        return source.read_small(opened, found.on_claimed)
    if is_whole and checking.is_due(source):
        return filled_bytes(end, lambda view: checking.fill_checked(source, view, partial(fill, view)))
    return filled_bytes(end - start, fill) if start < end else b""


def _if_shared(known: FileKey | None) -> FileKey | None:
    """Blocks of a private version will be of no use once the store has been asked again."""
    return None if known and is_private(known.version) else known
