"""Reading files whose versions the caller knows already, with no request for what is cached.

Knowing a version does not show that one may read it, and the caches are shared between credentials. So a
file's first read is an ordinary one, which asks the store. That it was allowed is then kept in `Grants`.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from warmfs.client.grants import Grants
from warmfs.client.namespace.glob import Place
from warmfs.client.namespace.offline import OfflineMetadata
from warmfs.client.read.lookup import Lookup, look_up, to_slice
from warmfs.client.read.ranges import Policy, Source, fetch_small, read_bytes, read_ranges, retry_read
from warmfs.client.read.verification import Verification, can_verify, conflict, is_small, review
from warmfs.client.read.versions import ObjectVersion
from warmfs.client.session import Session
from warmfs.client.transfer.local_paths import local_path
from warmfs.client.transfer.plan import Progress
from warmfs.client.transfer.prefetch import warm_all
from warmfs.errors import MISSING, ObjectChangedError, Translating, object_changed
from warmfs.options import KIB, MIB
from warmfs.runtime.background import clean_up, spawn
from warmfs.runtime.cancellation import Scope
from warmfs.runtime.hashing import crc
from warmfs.runtime.loop import run
from warmfs.runtime.parallel import SingleFlight
from warmfs.stores.base import Entry
from warmfs.stores.checksums import DamagedDownload

WHOLE, NOTHING = to_slice(None, None), slice(0, 0)

_MAX_GAP_BYTES = 16 * KIB
_FIRST_BYTES = 4 * MIB
_CHANGED = "The object was replaced or deleted after the snapshot was taken; take a new snapshot"


class Part(NamedTuple):
    """Some bytes of a file in the list.

    One with a CRC-32 is a small piece whose neighbours nobody will read soon. So it fills no block of RAM,
    and is checked by itself and not as a part of the whole file.
    """

    number: int
    span: slice = WHOLE
    crc32: int | None = None

    def matches(self, data: bytes) -> bool:
        return self.crc32 is None or self.crc32 == crc("crc32", memoryview(data))


class PinnedFiles:
    """A numbered list of versions. Reads give bytes of those versions, or raise `ObjectChangedError`.

    `key` is equal only for equal lists.
    """

    def __init__(
        self, session: Callable[[], Session], entry_of: Callable[[int], Entry], count: int, key: bytes
    ) -> None:
        self._session = session  # A signal handler gets another.
        self.entry_of = entry_of
        self.count = count
        usual = session()
        self.grants = Grants(usual, key, count)
        self._prefetched = usual.disk and OfflineMetadata(usual.disk, usual.store, math.inf)
        self._asking = SingleFlight()

    def read_cached(self, part: Part) -> bytes | None:
        """A hit on a small file, which was checked as it came, and so needs no coroutine."""
        number, span, _ = part
        if number not in self.grants or (entry := self.entry_of(number)).is_streamed:
            return None
        session = self._session()
        if span is WHOLE and (data := session.read_small_from_disk(entry)):
            return data
        start, end, _ = span.indices(entry.size)
        if start >= end:
            return b""
        version = ObjectVersion(session, entry)
        data = version.read_cached(start, end) if is_small(version) and not review(version) else None
        return data if data and part.matches(data) else None

    async def read_many(self, parts: Sequence[Part]) -> tuple[list[bytes | OSError], bool]:
        """Each part's bytes or error, and whether any was no hit. Close parts of one file share requests."""
        await self.load_grants(part.number for part in parts)
        hits = list(map(self.read_cached, parts))
        missing = [part for part, hit in zip(parts, hits, strict=True) if hit is None]
        fetched = iter(await self._fetch(missing) if missing else ())
        return [next(fetched) if hit is None else hit for hit in hits], bool(missing)

    async def _fetch(self, parts: Sequence[Part]) -> list[bytes | OSError]:
        session, parts_of = self._session(), defaultdict[int, list[Part]](list)
        for part in parts:
            parts_of[part.number].append(part)
        is_sparse = parts[0].crc32 is not None
        policy = Policy(uses_ram=not is_sparse, is_verified=not is_sparse, max_gap=_MAX_GAP_BYTES)

        async def read_file(number: int) -> Sequence[bytes | OSError]:
            spans = [part.span for part in parts_of[number]]

            async def attempt() -> list[bytes]:
                entry = self.entry_of(number)
                is_whole = spans == [WHOLE] and not entry.is_streamed
                if is_whole and (data := await fetch_small(ObjectVersion(session, entry))):
                    self.grants.add(number)
                    return [data]
                is_new = number not in self.grants
                lookup = await self.look_up(number, NOTHING if is_sparse else spans[0])
                with lookup, contextlib.closing(source := lookup.source):
                    found = await read_bytes(source, spans, policy, lookup)
                if is_sparse and not all(map(Part.matches, parts_of[number], found)):
                    Verification.of(version := ObjectVersion(session, entry)).fail(version)
                    raise conflict(version)
                if is_new:
                    await self.keep_checksum(number)
                return found

            try:
                return await retry_read(attempt, after=(DamagedDownload,))
            except OSError as error:
                return [self.explained(number, error)] * len(spans)

        numbers = list(parts_of)
        results = dict(zip(numbers, map(iter, await session.each_small(read_file, numbers)), strict=True))
        await self.grants.save()
        return [next(results[part.number]) for part in parts]

    async def open(self, number: int) -> Source:
        """For a file that is being opened."""
        await self.load_grants([number])
        is_new = number not in self.grants
        with await self.look_up(number, NOTHING) as lookup:
            if is_new:
                await self.keep_checksum(number)
            await self.grants.save()
            return lookup.source

    @contextlib.contextmanager
    def local_path(self, number: int) -> Iterator[str]:
        run(self.open(number)).close()
        place = Place(self.entry_of(number).name, has_slash=False)
        with contextlib.ExitStack() as holding:
            with Translating((ObjectChangedError,), lambda error: self.explained(number, error)):
                copy = local_path(self._session(), place, None, None, lambda _: self.look_up(number, WHOLE))
                path = holding.enter_context(copy)
            yield path

    async def prefetch(self, numbers: Sequence[int], callback: Any) -> list[int]:
        """Returns the files that are not wholly cached."""
        await self.load_grants(numbers)
        look_up_whole = functools.partial(self.look_up, span=WHOLE)
        try:
            return await warm_all(self._session(), numbers, self.entry_of, look_up_whole, Progress(callback))
        finally:
            await clean_up(self.grants.save())

    def fetch_start(self, number: int) -> None:
        """Begin to bring a file's first bytes into the caches, since it will be opened soon."""

        async def fetch() -> None:
            with contextlib.suppress(OSError):  # Whoever opens it meets the error again.
                (source := await self.open(number)).close()
                if isinstance(source, ObjectVersion) and source.session.has_ram_cache:
                    span = 0, min(source.size, _FIRST_BYTES)
                    await read_ranges(source, [span], None, Policy(request_bytes=MIB))

        spawn(fetch(), Scope())

    async def load_grants(self, numbers: Iterable[int]) -> None:
        if not all(number in self.grants for number in numbers):
            await self.grants.load()

    async def look_up(self, number: int, span: slice) -> Lookup:
        """For reading `span`. Until the file has been allowed, this makes a request."""
        session, entry = self._session(), self.entry_of(number)
        found: list[Lookup] = []

        async def ask() -> None:
            saved = self._prefetched and self._prefetched.stat(entry.name)
            if not (saved and saved.entries[0].version == entry.version):
                found.append(await _confirm(session, entry, span))
            self.grants.add(number)

        while number not in self.grants:
            await self._asking.lead(ask, entry.name)
        lookup = found[0] if found else Lookup().resolve(session, entry)
        if isinstance(lookup.source, ObjectVersion):
            lookup.source.is_pinned = not found
        return lookup

    async def keep_checksum(self, number: int) -> None:
        """Call after a file's first read, so that checking it later takes no request."""
        session = self._session()
        if not session.disk or (entry := self.entry_of(number)).is_streamed:
            return
        if can_verify(version := ObjectVersion(session, entry)) and not is_small(version):
            with contextlib.suppress(ObjectChangedError):  # The next read finds that out for itself.
                found = await (verification := Verification.of(version)).ask(version, may_be_offline=False)
                # A saved one is beyond doubt, so one that the store may take back is saved once it matches.
                if not (found and (found.guess or found.confirm or found.recompute)):
                    verification.note_sound(version, in_ram=False)

    def explained(self, number: int, error: OSError) -> OSError:
        """The usual advice, to open the file again, would not help."""
        if not isinstance(error, ObjectChangedError):
            return error
        return object_changed(self._session().store.url(self.entry_of(number).name), _CHANGED)


async def _confirm(session: Session, entry: Entry, span: slice) -> Lookup:
    session.tree.forget_stat(entry.name)  # Under `metadata_ttl`, it may be older than the list.
    try:
        lookup = await look_up(session, entry.name, span, detect_directories=False)
    except (*MISSING, IsADirectoryError):
        raise object_changed(session.store.url(entry.name), _CHANGED) from None
    if lookup.source.entry.version != entry.version:
        lookup.close()
        lookup.source.close()
        raise object_changed(session.store.url(entry.name), _CHANGED)
    return lookup
