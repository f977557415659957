"""`WarmFileSystem`: fsspec's interface. Each method checks its arguments, and calls the client.

An `operation` is written as a coroutine, and serves both this class and its asynchronous face.
"""

import contextlib
import datetime
import errno
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fsspec.core import get_compression
from fsspec.utils import isfilelike, tokenize

from warmfs.client import (
    Place,
    Visit,
    Walk,
    WriteSpec,
    is_upload_abandoned,
)
from warmfs.errors import MISSING, os_error
from warmfs.filesystems import conventions
from warmfs.filesystems.conventions import (
    Details,
    check_choice,
    has_slash,
    is_many,
    operation,
    refuse_arguments,
)
from warmfs.filesystems.instances import forget_instances
from warmfs.filesystems.transactions import TransactionBlock
from warmfs.filesystems.translation import Translator
from warmfs.runtime.buffers import as_bytes
from warmfs.runtime.stats import Statistics
from warmfs.urls import local_name, url_of

_ANY_ACCESS = 0o777  # The default of os.mkdir, which wrappers pass on. It restricts nothing.


class WarmFileSystem(Translator):
    """An fsspec filesystem over one store, with a block cache. Safe to share between threads.

    A subclass names its `driver`, and needs nothing else.
    """

    _detect_directories = True  # Whether `cat` spends a request on telling a directory from nothing.

    @classmethod
    def clear_instance_cache(cls) -> None:
        forget_instances(cls)

    def stats(self) -> Statistics:
        """Return this filesystem's requests, bytes and cache hits so far."""
        return self.client.statistics()

    def invalidate_cache(self, path: Any = None) -> None:
        """Forget the cached stats and listings of `path` and everything under it. Cached data stays."""
        self.client.invalidate(self.root_marker if path is None else self._name(path))

    # Reading

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        autocommit: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        conventions.check_mode(mode)
        compression = None if compression is None else get_compression(url_of(path), compression)
        text = None if "b" in mode else {"encoding": encoding, "errors": errors, "newline": newline}
        opening = self._opening(path, mode.strip("bt"), kwargs)
        try:
            return self.client.open(
                *opening, compression=compression, text=text, autocommit=autocommit, fs=self
            )
        except (IsADirectoryError, NotADirectoryError) as error:
            if conventions.pyarrow_opener(1):  # Its `isfile` was left to this call.
                raise os_error(errno.ENOENT, error.filename, error.strerror or "") from None
            raise

    def _open(self, path: Any, mode: str = "rb", autocommit: bool = True, **kwargs: Any) -> Any:
        """fsspec's caching filesystems call this."""
        return self.client.open(*self._opening(path, mode[0], kwargs), autocommit=autocommit, fs=self)

    def _cat_cached(self, path: Any, start: Any = None, end: Any = None, **kwargs: Any) -> bytes | None:
        if self.client.trusts_disk and start is None and end is None and not kwargs:
            return self.client.cat_cached(self._name(path))
        return None

    @conventions.operation_after(_cat_cached)
    async def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        name = self._name_to_read(path, kwargs) if kwargs else self._name(path)
        refuse_arguments(kwargs)
        return await self.client.cat(name, start, end, detect_directories=self._detect_directories)

    @operation
    async def cat(
        self,
        path: Any,
        recursive: bool = False,
        on_error: str = "raise",
        *,
        start: int | None = None,
        end: int | None = None,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> Any:
        path = self._name_to_read(path, kwargs) if conventions.asks_for_version(kwargs) else path
        refuse_arguments(kwargs)
        check_choice("on_error", on_error, "raise", "omit", "return")
        given = self._place_list(path)
        names = await self.client.expand(given, recursive=recursive, maxdepth=maxdepth, to_read=True)
        if not is_many(path) and names == [given[0].name]:
            return await self.client.cat(names[0], start, end, detect_directories=self._detect_directories)
        found = await self.client.cat_many(
            names,
            [start] * len(names),
            [end] * len(names),
            return_errors=on_error != "raise",
            detect_directories=self._detect_directories and on_error != "omit",
        )
        pairs = zip(names, found, strict=True)
        return {name: data for name, data in pairs if on_error == "return" or isinstance(data, bytes)}

    @operation
    async def cat_ranges(
        self,
        paths: Any,
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[bytes | Exception]:
        refuse_arguments(kwargs)
        check_choice("on_error", on_error, "raise", "return")
        if not is_many(paths):
            raise TypeError("cat_ranges takes a list of paths, one for each range")
        names = [self._name(path) for path in paths]
        return await self.client.cat_many(
            names,
            *conventions.one_range_each(len(names), starts, ends),
            max_gap=max_gap or 0,
            return_errors=on_error == "return",
            detect_directories=self._detect_directories,
        )

    def head(self, path: Any, size: int = 1024) -> bytes:
        return self.cat_file(path, 0, size)

    def tail(self, path: Any, size: int = 1024) -> bytes:
        return self.cat_file(path, -size, None if size else 0)

    @operation
    async def prefetch(self, paths: Any, *, recursive: bool = True, callback: Any = None) -> list[str]:
        """Download files, patterns and directories into `cache_dir`, or into RAM if there is none.

        Returns the files that are not wholly cached at the end, and logs a warning if there are any. Those
        are the files that did not fit, have no version, or were evicted again meanwhile. What is cached
        already is checked, and its age is renewed. As in `get`, the `callback` counts files, and its branches
        count bytes.

        Raises `FileNotFoundError` before any download if a path matches nothing, and `OSError` if the folder
        cannot be written to or its disk is too full (`ENOSPC`).
        """
        return await self.client.prefetch(self._place_list(paths), recursive=recursive, callback=callback)

    def local_path(
        self, path: Any, *, include: Any = None, exclude: Any = None
    ) -> contextlib.AbstractContextManager[str]:
        """Return a context manager that gives the path of a read-only local copy of a file or a folder.

        The copy lies in `cache_dir`, and is checked in full on entry. It counts towards `cache_dir_bytes`,
        but is not evicted while any process is inside the block or was forked there. A memory map stays
        valid afterwards. A file keeps its extension. A folder keeps all its names, and is deleted with
        whatever was added to it when the block ends, as is the copy of an object with no version.

        `include` and `exclude` each take a shell pattern or a list of them, for paths inside the folder. A
        `*` matches slashes too, a subfolder stands for all in it, and `exclude` wins. Raises `OSError` if
        the cache cannot be written to, or the copy does not fit beside the files in use (`ENOSPC`).
        """
        if is_many(path):
            raise TypeError("local_path takes one path")
        return self.client.local_path(Place.of(path, self._name(path)), include, exclude)

    @operation
    async def sign(self, path: Any, expiration: int | datetime.timedelta = 100, **kwargs: Any) -> str:
        """Return a URL that lets anyone read the object for `expiration` seconds, at most 7 days."""
        name = self._name_to_read(path, kwargs)
        refuse_arguments(kwargs)
        seconds = expiration.total_seconds() if isinstance(expiration, datetime.timedelta) else expiration
        if (signed := await self.client.sign(name, int(seconds))) is None:
            raise NotImplementedError(f"A {self.protocol[0]} filesystem has no signed URLs")
        return signed

    # Writing

    @operation
    async def pipe(self, path: Any, value: Any = None, mode: str = "overwrite", **kwargs: Any) -> None:
        client, how = self.client, (conventions.take_condition(mode, kwargs), self._attributes(kwargs))
        items = [
            (WriteSpec(client.file_name_of(self._text(each)), *how), as_bytes(data))
            for each, data in (path.items() if isinstance(path, Mapping) else [(path, value)])
        ]
        await client.put(items)

    pipe_file = pipe

    def touch(self, path: Any, truncate: bool = True, **kwargs: Any) -> None:
        """Without `truncate`, an existing file is left as it is: objects have no time to set."""
        with contextlib.suppress(*([] if truncate else [FileExistsError])):
            self.open(path, "wb" if truncate else "xb", **kwargs).close()

    @property
    def transaction(self) -> TransactionBlock:
        """A context manager whose writes appear when its block ends, or not at all after an exception.

        A file that is still open at the end shares the outcome when it is closed. A signal handler does not
        join the transaction that it interrupts. Modes `a` and `x` refuse a name that the block has written.
        """
        return TransactionBlock(self, self.client.transactions)

    def start_transaction(self) -> TransactionBlock:
        return self.transaction.__enter__()

    def end_transaction(self) -> None:
        self.transaction.complete()

    # Files and directories

    @operation
    async def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> Details:
        name = self._refreshed(self._name_to_read(path, kwargs), refresh, kwargs)
        return self.details_of(await self.client.info(name, has_slash=has_slash(path)))

    @operation
    async def exists(self, path: Any, refresh: bool = False, **kwargs: Any) -> bool:
        name = self._refreshed(self._name_to_read(path, kwargs), refresh, kwargs)
        return await self.client.exists(name, has_slash=has_slash(path))

    @conventions.operation_after(conventions.is_left_to_open)
    async def isfile(self, path: Any) -> bool:
        return await self.client.is_file(self._name(path), has_slash=has_slash(path))

    @operation
    async def isdir(self, path: Any) -> bool:
        return await self.client.directory(self._name(path)) is not None

    @operation
    async def size(self, path: Any) -> int | None:
        return (await self._entry(path)).known_size

    @operation
    async def sizes(self, paths: Any, batch_size: int | None = None) -> list[int | None]:
        return [entry.known_size for entry in await self.client.each(self._entry, list(paths))]

    @operation
    async def modified(self, path: Any) -> datetime.datetime:
        entry = await self._entry(path)
        if entry.mtime is None:
            code = errno.EISDIR if entry.is_directory else errno.ENOTSUP
            raise os_error(code, self.client.url(entry.name), "The store keeps no time for this")
        return datetime.datetime.fromtimestamp(entry.mtime, datetime.UTC)

    @operation
    async def ukey(self, path: Any) -> str:
        entry = await self._entry(path)
        return str(tokenize((self.client.endpoint, entry.name), entry.version))

    def checksum(self, path: Any) -> int:
        return int(self.ukey(path), 16)

    @operation
    async def ls(
        self, path: Any, detail: bool | None = None, refresh: bool = False, **kwargs: Any
    ) -> list[Any]:
        name = self._refreshed(self._name(path), kwargs.pop("invalidate_cache", False) or refresh, kwargs)
        if (entries := await self.client.children(name)) is None:
            entries = [await self.client.info(name)]
        if detail is None:
            return conventions.listed_names(path, entries)
        return [self.details_of(entry) if detail else entry.name for entry in entries]

    @operation
    async def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        refresh: bool = False,
        prefix: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """With a `prefix`, only what lies in `path` under a name that starts so."""
        name = self._refreshed(self._name(path), refresh, kwargs)
        entries = await self.client.find(name, maxdepth, prefix=prefix or "")
        if not entries and not prefix:
            with contextlib.suppress(*MISSING):
                entries = [await self.client.info(name)]
        return self._report([e for e in entries if not e.is_directory or (withdirs and e.name)], detail)

    @operation
    async def glob(
        self,
        path: Any,
        maxdepth: int | None = None,
        detail: bool = False,
        withdirs: bool = True,
        refresh: bool = False,
        **kwargs: Any,
    ) -> Any:
        refuse_arguments(kwargs)
        found = await self.client.glob(self._name(path), maxdepth, has_slash=has_slash(path), refresh=refresh)
        return self._report([entry for entry in found if withdirs or not entry.is_directory], detail)

    def walk(self, path: Any, maxdepth: int | None = None, *given: Any, **named: Any) -> Iterator[Visit]:
        """As `os.walk`. "omit" passes over only what is missing: a refusal is not an empty directory."""
        return iter(self._start_walk(path, maxdepth, *given, **named))

    def _start_walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: str | Callable[[OSError], object] = "omit",
        detail: bool = False,
        refresh: bool = False,
        **kwargs: Any,
    ) -> Walk:
        top = self._refreshed(self._name(path), refresh, kwargs)
        return self.client.walk(top, maxdepth, topdown, on_error, self.details_of if detail else None)

    @operation
    async def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> Any:
        find = conventions.coroutine_of(WarmFileSystem.find)
        found = await find(self, path, maxdepth, withdirs, detail=True, **kwargs)
        sizes = {name: details["size"] for name, details in found.items()}
        if total and None in sizes.values():
            url = self.client.url(self._name(path))
            raise os_error(errno.ENOTSUP, url, "The server does not say how large it is")
        return sum(sizes.values()) if total else sizes

    @operation
    async def expand_path(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        **kwargs: Any,
    ) -> list[str]:
        refuse_arguments(kwargs)
        places = [place._replace(is_literal=assume_literal) for place in self._place_list(path)]
        found = await self.client.expand(places, recursive=recursive, maxdepth=maxdepth, to_read=False)
        if not found:
            raise os_error(errno.ENOENT, ", ".join(self.client.url(place.name) for place in places))
        return sorted(found)

    @operation
    async def mkdir(self, path: Any, create_parents: bool = True, **kwargs: Any) -> None:
        """The one call that creates a bucket, and only when given the bucket itself."""
        exist_ok = kwargs.pop("exist_ok", False)
        if kwargs.get("mode") == _ANY_ACCESS:
            del kwargs["mode"]
        refuse_arguments(kwargs)
        await self.client.mkdir(self._name(path), exist_ok=exist_ok, parents=create_parents, bucket=True)

    @operation
    async def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        await self.client.mkdir(self._name(path), exist_ok=exist_ok)

    @operation
    async def rmdir(self, path: Any) -> None:
        await self.client.rmdir(self._name(path))

    @operation
    async def rm_file(self, path: Any, **kwargs: Any) -> None:
        refuse_arguments(kwargs)
        await self.client.remove([Place(self._name(path), has_slash=False, is_literal=True)])

    @operation
    async def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        refuse_arguments(kwargs)
        await self.client.remove(self._place_list(path), recursive=recursive, maxdepth=maxdepth)

    # Transfers

    @operation
    async def get_file(
        self, rpath: Any, lpath: Any = None, callback: Any = None, outfile: Any = None, **kwargs: Any
    ) -> None:
        name = self._name_to_read(rpath, kwargs)
        refuse_arguments(kwargs)
        if outfile is None:
            outfile = lpath if isfilelike(lpath) else local_name(lpath)
        await self.client.download_file(name, outfile, callback)

    @operation
    async def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = None,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        rpath = self._name_to_read(rpath, kwargs) if conventions.asks_for_version(kwargs) else rpath
        refuse_arguments(kwargs)
        ends = self._places(rpath), conventions.to_places(lpath, local_name)
        await self.client.download(*ends, recursive=recursive, maxdepth=maxdepth, callback=callback)

    @operation
    async def put_file(
        self, lpath: Any, rpath: Any, callback: Any = None, mode: str = "overwrite", **kwargs: Any
    ) -> None:
        how, path = (conventions.take_condition(mode, kwargs), self._attributes(kwargs)), local_name(lpath)
        name = self._name(rpath) if os.path.isdir(path) else self.client.file_name_of(self._text(rpath))
        await self.client.upload_file(path, WriteSpec(name, *how), callback)

    @operation
    async def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = None,
        maxdepth: int | None = None,
        *,
        mode: str = "overwrite",
        **kwargs: Any,
    ) -> None:
        how = conventions.take_condition(mode, kwargs), self._attributes(kwargs)
        if not is_upload_abandoned(lpath, rpath):
            ends = conventions.to_places(lpath, local_name), self._places(rpath)
            await self.client.upload(*ends, *how, recursive=recursive, maxdepth=maxdepth, callback=callback)

    @operation
    async def cp_file(self, path1: Any, path2: Any, **kwargs: Any) -> None:
        refuse_arguments(kwargs)
        await self.client.copy_file(self._name(path1), self.client, self.client.place_of(self._text(path2)))

    @operation
    async def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Any = None,
        **kwargs: Any,
    ) -> None:
        """`on_error="ignore"` skips missing sources. A recursive copy skips what vanishes anyway."""
        refuse_arguments(kwargs)
        check_choice("on_error", on_error, None, "raise", "ignore")
        route, ignores = (self._places(path1), self.client, self._places(path2)), on_error == "ignore"
        steps = await self.client.plan(*route, recursive=recursive, maxdepth=maxdepth, missing_ok=ignores)
        ignore_missing = recursive if on_error is None else ignores
        await self.client.copy(steps, self.client, ignore_missing=ignore_missing, callback=callback)

    @operation
    async def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        callback = kwargs.pop("callback", None)
        refuse_arguments(kwargs)
        route = self._places(path1), self.client, self._places(path2)
        steps = await self.client.plan(*route, recursive=recursive, maxdepth=maxdepth, moving=True)
        await self.client.move(steps, self.client, callback=callback)
