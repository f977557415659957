"""`Client`: every operation on one store, through its caches. All faces of warmfs are built on it.

Methods take the store's own names, which `name_of` makes from a user's path. Those that act on many files
take a `Place`, which may be a pattern. Whatever waits for the store is a coroutine of `runtime.loop`, and a
blocking caller passes it to `run`. A `callback` is one of fsspec's, for progress.

Lookups may be answered from the metadata cache if `metadata_ttl` is set, unless they are said to be fresh.
"""

import contextlib
import errno
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from warmfs.cache.disk import Limits as DiskLimits
from warmfs.client.drivers import Driver, LocalDriver
from warmfs.client.layers import Readable, add_layers
from warmfs.client.namespace import directories, glob, inventory, scan
from warmfs.client.namespace.glob import Place, Purpose, Selection, Selector
from warmfs.client.namespace.tree import Tree, check_depth
from warmfs.client.namespace.walk import OnError, Walk
from warmfs.client.pinned import PinnedFiles
from warmfs.client.read import columns, hits, lookup
from warmfs.client.read.file import HeldReader, Reader, StreamReader
from warmfs.client.read.ranges import Policy, Source, retry_read
from warmfs.client.read.streams import Stream
from warmfs.client.read.versions import REQUEST_BYTES, ObjectVersion
from warmfs.client.session import HandlerSession, Session
from warmfs.client.transfer import copy, download, local_paths, prefetch
from warmfs.client.transfer.copy import Copier
from warmfs.client.transfer.plan import Places, Planner, Progress, Step
from warmfs.client.write import direct, upload
from warmfs.client.write.file import Writer
from warmfs.client.write.transactions import Transactions
from warmfs.client.write.upload import ObjectUpload
from warmfs.errors import MISSING, os_error
from warmfs.options import Options
from warmfs.runtime import native_threads
from warmfs.runtime.loop import run
from warmfs.runtime.parallel import Workers, blocking
from warmfs.runtime.signals import handler_depth
from warmfs.runtime.stats import Statistics, Stats
from warmfs.stores import base as stores
from warmfs.stores.base import Attributes, Condition, Entry, IfAbsent, PendingUpload, WriteSpec
from warmfs.stores.buckets import BucketStore
from warmfs.urls import prefix_of

if TYPE_CHECKING:
    from warmfs.client.async_files import AsyncReader, AsyncWriter

T = TypeVar("T")
R = TypeVar("R")

_NO_ATTRIBUTES: Attributes = MappingProxyType({})


class Client:
    """Safe to share between threads, to use after a fork or in a signal handler, and to pickle.

    An unpickled copy is what `find_shared` returns, so that a process need not connect anew for each.
    """

    def __init__(self, driver: Driver, find_shared: "Callable[[], Client] | None" = None) -> None:
        self.driver = driver
        self.name_of = driver.name_of
        self.options = Options.parse(driver.given)
        self.stats = Stats(driver.protocol[0].removeprefix("warm") or "warm")
        self._find_shared = find_shared
        self._usual = Session(driver.make_store(self.options, self.stats), self.options, self.stats)
        self.trusts_disk = bool(self._usual.disk and self.options.metadata_ttl)  # Hits need no request.
        self.has_just_written_in = self._usual.has_just_written_in
        self._handler_sessions: dict[int, Session] = {}
        self.transactions = Transactions()

    def __reduce__(self) -> tuple[Any, ...]:
        return (self._find_shared, ()) if self._find_shared else (Client, (self.driver,))

    # Names, and the store's properties. None of these sends a request.

    def place_of(self, path: str) -> Place:
        return Place.of(path, self.name_of(path))

    def file_name_of(self, path: str) -> str:
        """`name_of` for a file that is to be written."""
        name = self.name_of(path)
        if path.endswith("/"):
            raise copy.slash_after_file(self.url(name))
        return name

    def name_of_version(self, name: str, version_id: str) -> str:
        return self._usual.name_of_version(name, version_id)

    def url(self, name: str) -> str:
        """The name as users see it in messages, with no secret."""
        return self._usual.store.url(name)

    @property
    def endpoint(self) -> str:
        """Equal for two clients of one store."""
        return self._usual.store.endpoint

    @property
    def naming(self) -> stores.NamingRules:
        return self._usual.store.naming

    @property
    def limits(self) -> stores.Limits:
        return self._usual.store.limits

    @property
    def has_server_copies(self) -> bool:
        return isinstance(self._usual.store, stores.SupportsCopy)

    @property
    def can_list_after(self) -> bool:
        return isinstance(self._usual.store, stores.SupportsListingAfter)

    @property
    def emulates_conditions(self) -> bool:
        """Whether the service has refused a write's condition, which is now checked just before instead."""
        store = self._session.store
        return isinstance(store, BucketStore) and store.emulates_conditions()

    @property
    def disk_limits(self) -> DiskLimits | None:
        """Those in force in the disk cache, or None without one."""
        disk = self._session.disk
        return DiskLimits(disk.limit, disk.limits.max_age) if disk else None

    def connection(self, name: str) -> stores.ConnectionInfo:
        if isinstance(store := self._session.store, stores.SupportsDiagnostics):
            return store.connection(name)
        return stores.ConnectionInfo()

    def statistics(self) -> Statistics:
        """The counters of `stats` as they are now, with the sizes of the caches."""
        pool, disk, taken = self._session.pool, self._session.disk, self.stats.statistics()
        taken.ram_evictions, taken.ram_bytes = pool.evictions, pool.size
        if disk:
            taken.disk_evictions, taken.disk_bytes = disk.space.evictions, disk.size()
        return taken

    @property
    def workers(self) -> Workers:
        """Threads for work that keeps a core busy, as many as `max_concurrency`."""
        return self._session.workers

    async def each(self, function: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
        """Apply `function` to many items at once. It must hold no large buffer."""
        return await self._session.each_small(function, items)

    # Read

    async def cat(
        self, name: str, start: int | None = None, end: int | None = None, *, detect_directories: bool = True
    ) -> bytes:
        """Without `detect_directories`, a directory counts as missing, which saves a request on a miss."""
        return (await lookup.cat(self._session, name, [lookup.to_slice(start, end)], detect_directories))[0]

    def cat_cached(self, name: str) -> bytes | None:
        """All of a small file, if the disk cache has it and may serve it with no request."""
        return hits.cat(self._session, name)

    async def cat_many(
        self,
        names: Sequence[str],
        starts: Sequence[int | None],
        ends: Sequence[int | None],
        *,
        max_gap: int = 0,
        return_errors: bool = False,
        detect_directories: bool = True,
    ) -> list[bytes | Exception]:
        """A range for each name. Those of one file are of one version, and share requests if close."""
        wanted = list(zip(names, map(lookup.to_slice, starts, ends), strict=True))
        policy = Policy(max_gap=max_gap)
        return await lookup.cat_many(self._session, wanted, policy, return_errors, detect_directories)

    def open(
        self,
        name: str,
        mode: str = "r",
        attributes: Attributes = _NO_ATTRIBUTES,
        *,
        compression: str | None = None,
        text: dict[str, Any] | None = None,
        autocommit: bool | None = None,
        fs: Any = None,
    ) -> Any:
        """A blocking file in mode r, w, x or a. It is binary unless `text` has `TextIOWrapper`'s arguments.

        A writer joins the current transaction, unless `autocommit`. `fs` is the filesystem that it shows.
        """
        transaction = self.transactions.current() if mode != "r" and autocommit is not True else None
        native_threads.note_opening()
        if held := self._open_cached(name, mode, fs):
            return add_layers(held, compression, text)
        opened = run(self._begin(name, mode, attributes))
        if isinstance(opened, ObjectUpload):
            if transaction:
                run(opened.join(transaction))
            autocommit = transaction is None if autocommit is None else autocommit
            writer = Writer(fs, opened, mode + "b", autocommit=autocommit)
            layered = add_layers(writer, compression, text)
            if transaction:
                transaction.add_open(layered, writer.commit_once_closed)
            return layered
        return self.reader(opened, compression, text, fs)

    def reader(self, opened: Source, compression: str | None, text: dict[str, Any] | None, fs: Any) -> Any:
        """A blocking file over a version that has been looked up."""
        reader = StreamReader(self, opened, fs) if isinstance(opened, Stream) else Reader(self, opened, fs)
        return add_layers(reader, compression, text)

    async def open_async(
        self, name: str, mode: str = "r", attributes: Attributes = _NO_ATTRIBUTES, *, fs: Any = None
    ) -> "AsyncReader | AsyncWriter":
        """A binary file for asyncio. Unlike the other coroutines here, asyncio awaits this one itself."""
        from warmfs.client.async_files import AsyncReader, AsyncWriter  # asyncio is slow to import.
        from warmfs.runtime.aio import in_asyncio

        if held := self._open_cached(name, mode, fs):
            return AsyncReader(held, held.entry)
        opened = await in_asyncio(self._begin(name, mode, attributes))
        if isinstance(opened, ObjectUpload):
            return AsyncWriter(fs, opened, mode + "b", self.transactions.current())
        return AsyncReader(opened if isinstance(opened, Stream) else Reader(self, opened, fs), opened.entry)

    def reopen(self, entry: Entry, position: int, fs: Any, checksums: Mapping[int, int] = {}) -> Readable:
        """Unpickles a reader. It asks nothing yet, since worker pools hang on an error while unpickling."""
        if not entry.is_streamed:
            return Reader(self, ObjectVersion(self._session, entry), fs, position)
        stream = Stream(self._session, entry)
        stream.checksums.update(checksums)
        return StreamReader(self, stream, fs, position)

    async def open_direct(
        self,
        source: str | Entry,
        first: Sequence[tuple[int, int]] = ((0, stores.ENDLESS),),
        *,
        use_disk: bool = False,
        verify: bool = True,
        max_gap: int = 0,
        request_bytes: int = REQUEST_BYTES,
    ) -> lookup.DirectReader:
        """One version, to be read past the RAM cache. An entry is read through the disk cache if `use_disk`.

        An entry costs no request. A name costs a fresh one, which brings the start of the ranges `first`.
        """
        policy = Policy(
            uses_ram=False,
            uses_disk=use_disk and isinstance(source, Entry),
            max_gap=max_gap,
            request_bytes=request_bytes,
            is_verified=verify,
        )
        return await lookup.DirectReader(policy).open(self._session, source, first)

    def whole_check(self, entry: Entry) -> lookup.WholeCheck:
        """For one who reads all of that version in parts, with `verify` off."""
        return lookup.WholeCheck(ObjectVersion(self._session, entry))

    def local_path(
        self, place: Place, include: local_paths.Patterns, exclude: local_paths.Patterns
    ) -> contextlib.AbstractContextManager[str]:
        """A read-only file or folder in the disk cache, which stays until the block ends."""
        return local_paths.local_path(self._session, place, include, exclude)

    def pin(self, entry_of: Callable[[int], Entry], count: int, key: bytes) -> PinnedFiles:
        """For reading a list of known versions, with no request for what is cached."""
        return PinnedFiles(lambda: self._session, entry_of, count, key)

    async def sign(self, name: str, seconds: int) -> str | None:
        """A URL that lets anyone read the file for so long, or None if the store has none."""
        store = self._session.store
        return await store.sign(name, seconds) if isinstance(store, stores.SupportsSigning) else None

    # Write. A file appears whole or not at all. To write as a stream, use `open`.

    async def put(self, files: Sequence[tuple[WriteSpec, memoryview]]) -> None:
        """Write files of any size, as part of the current transaction if there is one."""
        session, transaction = self._session, self.transactions.current()
        if len(files) == 1:
            await upload.put(session, *files[0], transaction)
        else:
            await session.each_small(lambda file: upload.put(session, *file, transaction, len(files)), files)

    async def put_direct(self, spec: WriteSpec, data: memoryview) -> None:
        """Write in one request, outside any transaction. Only the store judges the condition."""
        await direct.put_object(self._session, spec, data, precheck=False)

    async def put_segments(self, spec: WriteSpec, segments: Sequence[direct.Segment]) -> None:
        """Write them as one file of any size, outside any transaction. Large views are sent uncopied."""
        await direct.put_segments(self._session, spec, segments)

    async def probe_conditions(self, spec: WriteSpec) -> bool:
        """Whether writes' conditions are honoured, or ENOTSUP if they are refused. It leaves a small file."""
        return await direct.probe_conditions(self._session, spec)

    async def check_writable(self, name: str) -> None:
        await self._session.store.check_writable(name)

    async def pending_uploads(self, prefix: str) -> list[PendingUpload]:
        """Anyone's unfinished multipart uploads, which are billed and show in no listing."""
        store = self._session.store
        return await store.pending_uploads(prefix) if isinstance(store, stores.SupportsCleanup) else []

    async def abort_uploads(self, uploads: Sequence[PendingUpload]) -> None:
        if isinstance(store := self._session.store, stores.SupportsCleanup):
            await self._session.each(store.abort_upload, uploads)

    async def delete_temp_files(self, folders: Sequence[Entry], tag: str = "") -> None:
        """Delete what dead writers have left in these directories: all, or that with a `WriteSpec`'s tag."""
        await directories.delete_temp_files(self._session, folders, tag)

    # Namespace. Where a file and a directory share a name, it means the file unless it `has_slash`.

    async def stat(self, name: str) -> Entry:
        """The file, by one fresh request. In an object store, a directory counts as missing."""
        return await self._session.store.stat(name)

    async def info(self, name: str, *, has_slash: bool = False, fresh: bool = False) -> Entry:
        """The file or the directory."""
        tree = self._session.fresh_tree if fresh else self._session.tree
        return await tree.info(name, has_slash=has_slash)

    async def info_many(self, names: Sequence[str]) -> list[Entry | OSError]:
        """Fresh, and through listings where that saves requests."""
        return await self._session.fresh_tree.info_many(names)

    async def exists(self, name: str, *, has_slash: bool = False) -> bool:
        try:
            await self._session.tree.info(name, has_slash=has_slash)
        except MISSING:
            return False
        return True

    async def is_file(self, name: str, *, has_slash: bool = False) -> bool:
        try:
            entry = await self._session.tree.info(name, has_slash=has_slash, or_directory=False)
        except MISSING:
            return False
        columns.note_probe(self._session, name, entry.size)
        return not entry.is_directory

    def expect_seeks(self, name: str) -> None:
        """Say that this file is about to be opened by a reader who may begin at its end."""
        columns.note_probe(self._session, name, math.inf)

    async def directory(self, name: str, *, fresh: bool = False) -> Entry | None:
        """The directory of that name, if there is one."""
        try:
            return await (self._session.fresh_tree if fresh else self._session.tree).directory(name)
        except MISSING:
            return None

    async def metadata(self, name: str) -> dict[str, str]:
        """What was written as `metadata`, fresh. Only buckets keep any."""
        store = self._session.store
        return dict((await store.labels(name)).metadata) if isinstance(store, BucketStore) else {}

    async def children(self, name: str) -> list[Entry] | None:
        """What a directory holds, in order of name. None if there is no such directory."""
        return await self._tree_to_list(name).children(name)

    async def find(self, name: str, maxdepth: int | None = None, *, prefix: str = "") -> list[Entry]:
        """The directory and all under it that starts with `prefix`, in order of name."""
        check_depth(maxdepth)
        return await self._tree_to_list(name).find(prefix_of(name) + prefix, maxdepth)

    async def list_prefix(
        self, prefix: str, *, recursive: bool = False, limit: int | None = None
    ) -> Sequence[Entry]:
        """A fresh listing of the names that start so, in any order. With a `limit`, only its first page."""
        if limit is None:
            return await self._session.fresh_tree.listing(prefix, recursive=recursive)
        page = await self._session.store.list_page(prefix, recursive=recursive, token=None, limit=limit)
        return page.entries

    async def list_from(
        self, prefix: str, after: str, *, recursive: bool = False, most_pages: float = math.inf
    ) -> list[Entry] | None:
        """A fresh listing, past `after` if the store `can_list_after`. None if it has too many pages."""
        store = self._session.store
        return await scan.list_from(store, prefix, after, recursive=recursive, most_pages=most_pages)

    async def scan(self, prefix: str, take: scan.Take, *, recursive: bool = True) -> None:
        """Pass `take` the files whose names start so, a page at a time. It is fresh, and in no order."""
        store = self._tree_to_list(prefix).store
        await scan.scan(store, prefix, take, recursive=recursive, concurrency=self.options.concurrency)

    async def list_tree(
        self, prefix: str, take: Callable[[list[Entry]], object], *how: Any, **more: Any
    ) -> None:
        """As `inventory.list_tree`."""
        await inventory.list_tree(self._tree_to_list(prefix).store, prefix, take, *how, **more)

    async def glob(
        self,
        pattern: str,
        maxdepth: int | None = None,
        *,
        under: str = "",
        has_slash: bool = False,
        refresh: bool = False,
    ) -> list[Entry]:
        """The matches of one of fsspec's patterns, in order of name. A slash asks for directories.

        The pattern may be relative to the directory `under`, no character of which is a wildcard.
        """
        prefix = prefix_of(under)
        if refresh:
            self.invalidate(glob.fixed_directory(pattern, prefix))
        tree = self._tree_to_list(prefix or pattern)
        return await glob.glob(tree, pattern, maxdepth, prefix=prefix, has_slash=has_slash)

    def walk(
        self,
        top: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: OnError = "omit",
        describe: Callable[[Entry], Any] | None = None,
    ) -> Walk:
        return Walk(self._tree_to_list(top), top, maxdepth, topdown, on_error, describe)

    async def select(
        self,
        places: Sequence[Place],
        purpose: Purpose = Purpose.READING,
        *,
        recursive: bool = False,
        missing_ok: bool = False,
        fresh: bool = False,
    ) -> list[Selection]:
        """What each place stands for: a file, a directory, or the matches of a pattern."""
        tree = self._session.fresh_tree if fresh else self._session.tree
        return await Selector(tree, purpose, recursive, missing_ok=missing_ok).select(places)

    async def expand(
        self, places: Sequence[Place], *, recursive: bool = False, maxdepth: int | None = None, to_read: bool
    ) -> list[str]:
        """The names alone, with no request for a plain one. `to_read` leaves out directories."""
        return await glob.expand(
            self._session.tree, places, recursive=recursive, maxdepth=maxdepth, to_read=to_read
        )

    def invalidate(self, name: str) -> None:
        """Forget the stats and listings of `name` and all under it. Blocks stay: they carry a version."""
        self._session.tree.forget_under(name)

    async def mkdir(self, name: str, *, exist_ok: bool, parents: bool = True, bucket: bool = False) -> None:
        """A bucket is created only if `name` is that bucket, and `bucket` allows it."""
        if bucket and self.naming.is_bucket(name) and not await self.directory(name):
            await directories.mark_directory(self._session, name)
        else:
            await directories.make_directory(self._session, name, exist_ok=exist_ok, create_parents=parents)

    async def rmdir(self, name: str) -> None:
        await directories.remove_directory(self._session, name)

    async def remove(
        self,
        places: Sequence[Place],
        *,
        recursive: bool = False,
        maxdepth: int | None = None,
        keep_buckets: bool = False,
    ) -> None:
        """Look the places up and delete them. Nothing is deleted if one is missing, or may not be."""
        await directories.remove(
            self._session, places, recursive=recursive, maxdepth=maxdepth, keep_buckets=keep_buckets
        )

    async def delete(self, entries: Sequence[Entry]) -> None:
        """Delete exactly these, unseen. A file's version is a condition, and missing ones are no error."""
        await directories.delete(self._session, entries)

    # Transfer. `to` is the client of the target, which may be this one.

    def copier(self, to: "Client", overwrite: bool = True) -> Copier:
        return Copier(self._session, to._session, None if overwrite else IfAbsent())

    async def plan(
        self,
        sources: Places,
        to: "Client",
        targets: Places,
        *,
        recursive: bool = False,
        maxdepth: int | None = None,
        moving: bool = False,
        missing_ok: bool = False,
        may_skip_directories: bool = True,
    ) -> list[Step]:
        """Where each source goes, by fsspec's rules. `copy` or `move` then takes the steps."""
        return await Planner(self._session.fresh_tree, to._session.fresh_tree).plan(
            sources,
            targets,
            recursive=recursive,
            maxdepth=maxdepth,
            moving=moving,
            missing_ok=missing_ok,
            may_skip_directories=may_skip_directories,
        )

    async def copy(
        self,
        steps: Sequence[Step],
        to: "Client",
        *,
        overwrite: bool = True,
        ignore_missing: bool = False,
        callback: Any = None,
    ) -> None:
        await self.copier(to, overwrite).copy(steps, Progress(callback), ignore_missing=ignore_missing)

    async def move(self, steps: Sequence[Step], to: "Client", *, callback: Any = None) -> None:
        await self.copier(to, overwrite=True).move(steps, Progress(callback))

    async def copy_file(self, name: str, to: "Client", target: Place, *, overwrite: bool = True) -> None:
        """One file to exactly that name."""
        await self.copier(to, overwrite).copy_file(name, target)

    async def rename(self, source: Place, to: "Client", target: Place, *, overwrite: bool = True) -> None:
        """One file or directory to exactly that name. It is atomic only within a local disk."""
        is_one_disk = to is self and isinstance(self.driver, LocalDriver)
        await self.copier(to, overwrite).rename(source, target, is_one_disk=is_one_disk)

    async def copy_version(self, source: Entry, spec: WriteSpec) -> None:
        """Copy that version within the store, or raise `ObjectChangedError`."""
        await copy.copy_version(self._session, source, spec)

    async def download(
        self, sources: Places, paths: Places, *, recursive: bool, maxdepth: int | None, callback: Any = None
    ) -> None:
        planner = Planner(self._session.tree, Tree(download.LOCAL_FILES, self.options))
        steps = await planner.plan(sources, paths, recursive=recursive, maxdepth=maxdepth)
        await copy.download(self._session, steps, Progress(callback))

    async def download_file(self, name: str, target: Any, callback: Any = None) -> None:
        """One file to exactly that local path, or into a file that is open for writing."""
        if isinstance(target, str):
            await copy.download_file(self._session, name, target, Progress(callback))
        else:
            await blocking(copy.download_into, target, lambda: self.open(name), Progress(callback))

    async def upload(
        self,
        paths: Places,
        targets: Places,
        condition: Condition,
        attributes: Attributes,
        *,
        recursive: bool,
        maxdepth: int | None,
        callback: Any = None,
    ) -> None:
        session, transaction = self._session, self.transactions.current()
        planner = Planner(Tree(download.LOCAL_FILES, self.options), session.fresh_tree)
        steps = await planner.plan(paths, targets, recursive=recursive, maxdepth=maxdepth)
        await copy.upload(
            session, steps, WriteSpec("", condition, attributes), transaction, Progress(callback)
        )

    async def upload_file(self, path: str, spec: WriteSpec, callback: Any = None) -> None:
        """One local file to exactly that name."""
        await copy.upload_file(self._session, path, spec, self.transactions.current(), Progress(callback))

    async def prefetch(self, places: Sequence[Place], *, recursive: bool, callback: Any = None) -> list[str]:
        """Bring files into the disk cache, or else into RAM. Returns those that are not wholly cached."""
        return await prefetch.prefetch(self._session, places, Progress(callback), recursive=recursive)

    # The state behind it. A signal handler's call gets a spare session, since the call that it has
    # interrupted may hold locks and connections. `run` finds that out, so coroutines ask only once running.

    @property
    def _session(self) -> Session:
        if not (depth := handler_depth()):
            return self._usual
        if depth not in self._handler_sessions:
            self._handler_sessions[depth] = HandlerSession(self._usual, self.driver.make_store)
        return self._handler_sessions[depth]

    def _open_cached(self, name: str, mode: str, fs: Any) -> HeldReader | None:
        held = hits.hold(self._session, name) if self.trusts_disk and mode == "r" else None
        return held and HeldReader(self, *held, fs)

    async def _begin(self, name: str, mode: str, attributes: Attributes) -> Source | ObjectUpload:
        if mode == "r":
            return await retry_read(lambda: lookup.open_version(self._session, name))
        return await ObjectUpload.open(self._session, name, mode, attributes)

    def _tree_to_list(self, name: str) -> Tree:
        if reason := self.driver.why_unlistable(name):
            raise os_error(errno.ENOTSUP, self.url(name), reason)
        return self._session.tree
