"""From a name to its current version, and the reads that need no open file.

A lookup costs one request at most. If bytes are missing from the caches, that is the request for the first
of them, whose reply tells the version. Otherwise it is a stat, or nothing while `metadata_ttl` lasts.
"""

import errno
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Self

from warmfs.cache.pool import Block, FileKey, PiecesName
from warmfs.client.read import columns, hits
from warmfs.client.read.coverage import Coverage
from warmfs.client.read.disk import FirstBlockClaim
from warmfs.client.read.ranges import USUAL, Policy, Source, fetch_ahead, read_bytes, read_ranges, retry_read
from warmfs.client.read.streams import Stream
from warmfs.client.read.verification import Verification, can_verify, is_small
from warmfs.client.read.versions import REQUEST_BYTES, Extent, ObjectVersion, merge
from warmfs.client.session import Session
from warmfs.errors import os_error
from warmfs.options import MIB
from warmfs.runtime.loop import Event, Work
from warmfs.stores.base import UNKNOWN_SIZE, Download, Entry, is_private
from warmfs.stores.checksums import Span

_WHOLE = slice(None, None)


class Lookup:
    """The current version, and the download that told it, which the first `read_ranges` takes over.

    Close it, or use it as a context. That leaves a stream open, for its reader to close.
    """

    source: Source
    download: Download | None = None
    disk_claim: FirstBlockClaim | None = None
    _turn: tuple[dict[Hashable, Event], Hashable, Event] | None = None

    def resolve(self, session: Session, entry: Entry) -> Self:
        if entry.is_directory:
            self.close()
            raise os_error(errno.EISDIR, session.store.url(entry.name))
        if entry.is_streamed:  # A stream keeps its download.
            self.source, self.download = Stream(session, entry, self.download), None
        else:
            self.source = ObjectVersion(session, entry)
        return self

    def take_turn(self, in_flight: dict[Hashable, Event], key: Hashable) -> Event | None:
        """Make other tasks wait that would ask for the same bytes, or return what to wait for."""
        self._turn = in_flight, key, (mine := Event())
        return None if (current := in_flight.setdefault(key, mine)) is mine else current

    def end_turn(self) -> None:
        """Call once the blocks are claimed, so that those who waited find them pending."""
        if self._turn:
            in_flight, key, mine = self._turn
            if in_flight.get(key) is mine:
                del in_flight[key]
            mine.set()
            self._turn = None

    __del__ = end_turn  # Ctrl-C may come before its `with` block.

    def close(self) -> None:
        try:
            if self.download:
                self.download.close()
            if self.disk_claim:
                self.disk_claim.close()
        finally:
            self.end_turn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def look_up(session: Session, name: str, span: slice, *, detect_directories: bool = True) -> Work[Lookup]:
    """For reading `span`. Without `detect_directories`, a directory counts as missing."""
    return _look_up(session, name, lambda cached: _first_range(session, cached, span), detect_directories)


async def look_up_to_keep(session: Session, name: str) -> Lookup:
    """For `prefetch` and `local_path`. The stat is saved on disk, and a cold object's start is asked for."""
    saved = session.offline.for_prefetch() if session.offline else None
    asked = saved.now() if saved else None
    is_unsaved = saved is not None and not saved.stat(name)
    if is_unsaved:
        session.tree.forget_stat(name)
    lookup = await _look_up(session, name, lambda cached: None if cached else (0, REQUEST_BYTES))
    lookup.end_turn()
    if saved and asked and is_unsaved:
        saved.save_stat(asked, lookup.source.entry)
    return lookup


async def open_version(session: Session, name: str) -> Source:
    """For a file that is being opened. If none of it is cached, its start is fetched, or a table's tail."""
    size = session.pool.block_size
    if 2 * size == MIB and not session.options.cache_block_size:
        size = MIB  # Readers often begin with a MiB, which should take no second round trip.
    first: Span | None = (-columns.TAIL_BYTES, 0) if columns.may_be_table(session, name) else (0, size)
    if pieces := session.pool.newest(PiecesName(session.cache_name(name))):
        columns.prepare(session, name, pieces)
    if pieces or not session.has_ram_cache:
        first = None
    with await _look_up(session, name, lambda cached: None if cached else first) as lookup:
        if (download := lookup.download) and isinstance(version := lookup.source, ObjectVersion):
            claims: list[Block] = []
            try:
                if download.position:  # A small object is fetched and checked whole.
                    tail = [] if is_small(version) else [(download.position, version.size)]
                    found = [version.claim_piece(*piece, claims) for piece in tail]
                else:
                    count = -(-min(version.size, size, download.end) // version.block_size)
                    found = [version.claim(index, claims) for index in range(count)]
                # There are two blocks at most, and so one request.
                for request in merge(each for each in found if isinstance(each, Extent)):
                    await fetch_ahead(version, request, download)
            finally:
                version.pool.abandon(claims)
        return lookup.source


async def _look_up(
    session: Session,
    name: str,
    first_range: Callable[[FileKey | None], Span | None],
    detect_directories: bool = True,
) -> Lookup:
    """`first_range` is given the version that RAM has blocks of, and says what to ask for, if anything."""
    pool, tree, lookup = session.pool, session.tree, Lookup()
    cache_name = session.cache_name(name)
    cached, entry = pool.newest(cache_name), tree.trusted_stat(name)
    if entry and cached and entry.version == cached.version:
        return lookup.resolve(session, entry)
    try:
        wanted = first_range(cached and _if_reusable(cached))
        on_disk = session.name_on_disk(name) if wanted and session.disk else None
        if entry and not cached and wanted and on_disk and wanted[0] >= 0 and on_disk.may_have(wanted[0]):
            return lookup.resolve(session, entry)
        if (
            wanted
            and session.has_ram_cache
            and (other := lookup.take_turn(session.first_requests, (name, wanted[0])))
        ):
            await other.wait()
            cached = pool.newest(cache_name)
            wanted = first_range(cached and _if_reusable(cached))
        if wanted and on_disk:
            lookup.disk_claim = FirstBlockClaim(on_disk)
            wanted = None if entry and 0 <= entry.size <= wanted[0] else lookup.disk_claim.take(*wanted)
            if not wanted:
                lookup.end_turn()
        try:
            if wanted:
                ticket = tree.ticket()
                lookup.download = await session.store.read(name, *wanted)
                tree.note_stat(ticket, entry := lookup.download.entry)
            else:
                entry = (not cached and entry) or await tree.fresh_stat(name)
        except FileNotFoundError as error:
            tree.note_missing(name)
            pool.drop(cache_name)
            if not detect_directories:
                raise
            entry = await tree.directory_instead(name, error)
        source = lookup.resolve(session, entry).source
        if cached and cached != source.key:
            pool.drop(cache_name)
        if lookup.disk_claim:
            lookup.download = await lookup.disk_claim.hand_over(source, lookup.download)
        return lookup
    except BaseException:
        lookup.close()
        raise


def _first_range(session: Session, cached: FileKey | None, span: slice) -> Span | None:
    """The first request that reading `span` will need, if that can be told without asking for the size."""
    unit = session.pool.block_size if session.has_ram_cache else 1
    most = REQUEST_BYTES // unit or 1
    if not cached and span.start is None and span.stop is None:
        return 0, most * unit
    if not cached:
        start = span.start or 0
        end = span.stop if span.stop is not None and span.stop >= 0 else start + most * unit
        if start < 0:  # Enough of the tail to hold the whole block in which the span starts.
            return (start - unit + 1, 0) if -start <= REQUEST_BYTES and span.stop is None else None
        first = start // unit
        return (first * unit, min(first + most, -(-end // unit)) * unit) if start < end else None
    if cached.size == UNKNOWN_SIZE:
        return None
    start, end, _ = span.indices(cached.size)
    first, stop = start // unit, -(-end // unit)
    while session.has_ram_cache and first < stop and session.pool.find(cached, first):
        first += 1
    if end <= start or first >= stop:
        return None
    stop = min(first + most, stop)
    if session.has_ram_cache:
        stop = next((index for index in range(first, stop) if session.pool.find(cached, index)), stop)
    return first * unit, stop * unit


def _if_reusable(cached: FileKey) -> FileKey | None:
    """Blocks of a private version will be of no use once the store has been asked again."""
    return None if is_private(cached.version) else cached


def to_slice(start: int | None, end: int | None) -> slice:
    """Plain integers, whatever was given: NumPy's would overflow in the arithmetic that follows."""
    if start is None and end is None:
        return _WHOLE
    return slice(*(None if edge is None else operator.index(edge) for edge in (start, end)))


def cat(
    session: Session, name: str, spans: Sequence[slice], detect_directories: bool, policy: Policy = USUAL
) -> Work[list[bytes]]:
    """Those slices of one object, all of one version."""
    first = spans[0]
    if len(spans) > 1:  # The request that learns the version fetches the first group that needs no size.
        edges = ((span.start or 0, -1 if span.stop is None else span.stop) for span in spans)
        groups = merge((Extent(*each) for each in edges if 0 <= each[0] < each[1]), max_gap=policy.max_gap)
        first = slice(groups[0].start, groups[0].end) if groups else slice(0, 0)

    async def attempt() -> list[bytes]:
        if session.disk and first is _WHOLE and policy.uses_disk and (data := hits.cat(session, name)):
            return [data]
        with await look_up(session, name, first, detect_directories=detect_directories) as lookup:
            return await read_bytes(lookup.source, spans, policy, lookup)

    return retry_read(attempt)


async def cat_many(
    session: Session,
    wanted: Sequence[tuple[str, slice]],
    policy: Policy,
    return_errors: bool,
    detect_directories: bool,
) -> list[bytes | Exception]:
    spans_by_name = defaultdict(list)
    for name, span in wanted:
        spans_by_name[name].append(span)

    async def cat_one(name: str) -> Sequence[bytes | Exception]:
        try:
            return await cat(session, name, spans_by_name[name], detect_directories, policy)
        except Exception as error:
            if not return_errors:
                raise
            return [error] * len(spans_by_name[name])

    names = list(spans_by_name)
    results = dict(zip(names, map(iter, await session.each_small(cat_one, names)), strict=True))
    return [next(results[name]) for name, _ in wanted]


class WholeCheck:
    """Compares all of a version, which direct readers have fetched in parts, with the store's checksum."""

    def __init__(self, version: ObjectVersion) -> None:
        self._version = version
        self._seen = Coverage()

    @property
    def is_lacking(self) -> bool:
        return bool(self._seen.tally and self._seen.tally.lacking(0, self._version.size))

    async def add(self, offset: int, data: memoryview, *, may_wait: bool = False) -> None:
        """A hash takes only the bytes that come next. With `may_wait`, these wait for their turn."""
        version = self._version
        if can_verify(version) and (
            checksum := await Verification.of(version).ask(version, may_be_offline=True)
        ):
            await self._seen.start_tally(checksum).add(offset, data, may_wait=may_wait)

    async def conclude(self) -> None:
        if self._seen.tally:
            await Verification.of(self._version).conclude(self._version, self._seen)


class DirectReader(Lookup):
    """Reads one version past the RAM cache, for callers that have buffers and a plan of their own.

    It yields bytes of the version in `entry`, or raises `ObjectChangedError`. Use it as a context.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    async def open(self, session: Session, source: str | Entry, first: Sequence[Span]) -> Self:
        """A name is looked up afresh whatever the caches hold, by a request for the start of `first`."""
        if isinstance(source, str):
            request = merge((Extent(*span) for span in first), max_gap=self._policy.max_gap)[0]
            self.download = await session.store.read(source, request.start, request.end)
            source = self.download.entry
        self.entry = source
        return self.resolve(session, source)

    @property
    def size(self) -> int | None:
        """If the server has not said, None until the end has been reached."""
        return self.source.size

    async def read(self, start: int, end: int) -> bytes:
        """That range, clipped to the object."""
        return (await read_bytes(self.source, [slice(start, end)], self._policy, self))[0]

    async def read_ranges(self, ranges: Sequence[Span], buffers: Sequence[memoryview]) -> None:
        """Fill each buffer with its range, which lies inside the object."""
        await read_ranges(self.source, ranges, buffers, self._policy, self)

    def __exit__(self, *exception: object) -> None:
        self.close()
        self.source.close()
