"""The half of fsspec's interface that only looks: paths, listings and metadata."""

import dataclasses
import datetime
import errno
import os
from collections.abc import Callable, Iterator, KeysView, Mapping
from typing import Any, ClassVar

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path, tokenize

from warmfs.errors import os_error
from warmfs.filesystems import patterns
from warmfs.filesystems.backend import Backend
from warmfs.filesystems.details import to_details
from warmfs.filesystems.instances import SharedInstances, forget_instances
from warmfs.filesystems.selection import Place, expand
from warmfs.filesystems.tree import MISSING, Tree, check_depth
from warmfs.filesystems.urls import split_scheme
from warmfs.options import OPTION_PARSERS, Options, Parser, refuse_unknown
from warmfs.stats import Stats
from warmfs.stores.base import Entry, Store

Details = dict[str, Any]

# What libraries pass to any filesystem. None of it can change a result, so it is accepted and ignored.
_FILESYSTEM_HINTS = {
    "asynchronous",
    "auto_mkdir",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "listings_expiry_time",
    "loop",
    "max_paths",
    "use_listings_cache",
}
_CALL_HINTS = {
    "batch_size",
    "block_size",
    "buffering",
    "cache_options",
    "cache_type",
    "chunksize",
    "fill_cache",
    "size",
}


def refuse_arguments(arguments: Mapping[str, Any]) -> None:
    if arguments:
        refuse_unknown(arguments, _CALL_HINTS, "argument")


class Browsing(AbstractFileSystem, metaclass=SharedInstances):  # type: ignore[misc]
    protocol: ClassVar[tuple[str, ...]]
    _store_options: ClassVar[Mapping[str, Parser]] = {}

    def __init__(self, **options: Any) -> None:
        refuse_unknown(options.keys() - _FILESYSTEM_HINTS, {*OPTION_PARSERS, *self._store_options})
        super().__init__()
        parsed, stats = Options.parse(options), Stats()
        self._backend = Backend(self._make_store(options, parsed, stats), parsed, stats)

    def _make_store(self, given: Mapping[str, Any], options: Options, stats: Stats) -> Store:
        raise NotImplementedError

    @classmethod
    def _to_name(cls, path: str, *, had_scheme: bool) -> str:
        """The store's name for a path whose scheme, if it had one, is gone."""
        raise NotImplementedError

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        scheme, rest = split_scheme(path)
        if scheme and scheme not in cls.protocol:
            raise ValueError(f"A {cls.protocol[0]} filesystem cannot open a {scheme}:// URL; use warmfs.open")
        return cls._to_name(rest, had_scheme=bool(scheme))

    @classmethod
    def clear_instance_cache(cls) -> None:
        forget_instances(cls)

    def stats(self) -> Stats:
        """A snapshot of what this filesystem has done."""
        pool = self._backend.pool
        return dataclasses.replace(self._backend.stats, ram_evictions=pool.evictions, ram_bytes=pool.size)

    def invalidate_cache(self, path: Any = None) -> None:
        """Forget the stats and listings of `path` and all under it. Blocks are kept: they carry a version."""
        self._backend.tree.forget_under(self.root_marker if path is None else self._strip_protocol(path))

    def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> Details:
        return to_details(self._entry(path, refresh, kwargs))

    def exists(self, path: Any, refresh: bool = False, **kwargs: Any) -> bool:
        try:
            self._entry(path, refresh, kwargs)
        except MISSING:
            return False
        return True

    def isfile(self, path: Any) -> bool:
        name, tree = self._strip_protocol(path), self._backend.tree
        try:
            return not tree.info(name).is_directory
        except MISSING:
            return False

    def isdir(self, path: Any) -> bool:
        try:
            return self._backend.tree.directory(self._strip_protocol(path)) is not None
        except MISSING:
            return False

    def sizes(self, paths: Any) -> list[int]:
        return self._backend.workers.map(self.size, list(paths))

    def modified(self, path: Any) -> datetime.datetime:
        entry = self._entry(path)
        if entry.mtime is None:
            raise os_error(errno.EISDIR, self._backend.store.url(entry.name), "This directory has no time")
        return datetime.datetime.fromtimestamp(entry.mtime, datetime.UTC)

    def ukey(self, path: Any) -> str:
        entry = self._entry(path)
        return str(tokenize(self._backend.cache_name(entry.name), entry.version))

    def checksum(self, path: Any) -> int:
        return int(self.ukey(path), 16)

    def sign(self, path: Any, expiration: int = 100, **kwargs: Any) -> str:
        refuse_arguments(kwargs)
        signed = self._backend.store.sign(self._strip_protocol(path), int(expiration))
        if signed is None:
            raise NotImplementedError(f"A {self.protocol[0]} filesystem has no signed URLs")
        return signed

    def ls(self, path: Any, detail: bool = False, refresh: bool = False, **kwargs: Any) -> list[Any]:
        name = self._strip_protocol(path)
        tree = self._tree(name, refresh, kwargs)
        entries = tree.children(name)
        if entries is None:
            entries = [tree.info(name)]
        return [to_details(entry) if detail else entry.name for entry in entries]

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        refresh: bool = False,
        **kwargs: Any,
    ) -> Any:
        check_depth(maxdepth)
        name = self._strip_protocol(path)
        tree = self._tree(name, refresh, kwargs)
        entries = tree.find(name, maxdepth)
        if not entries:
            try:
                entries = [tree.info(name)]
            except MISSING:
                entries = []
        return _report([e for e in entries if not e.is_directory or (withdirs and e.name)], detail)

    def glob(
        self,
        path: Any,
        maxdepth: int | None = None,
        detail: bool = False,
        withdirs: bool = True,
        refresh: bool = False,
        **kwargs: Any,
    ) -> Any:
        tree = self._tree(self.root_marker, refresh, kwargs)
        entries = patterns.glob(tree, self._strip_protocol(path), maxdepth)
        wants_files = not stringify_path(path).endswith("/")
        return _report(
            [entry for entry in entries if (withdirs if entry.is_directory else wants_files)], detail
        )

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: str | Callable[[OSError], object] = "omit",
        detail: bool = False,
        refresh: bool = False,
        **kwargs: Any,
    ) -> Iterator[tuple[str, Any, Any]]:
        """As `os.walk`. "omit" passes over only what is missing: a refusal is not an empty directory."""
        check_depth(maxdepth)
        top = self._strip_protocol(path)
        tree = self._tree(top, refresh, kwargs)

        def visit(name: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
            try:
                children = tree.children(name)
                named = {
                    entry.name.rpartition("/")[2]: entry for entry in children or () if entry.is_directory
                }
                files = {e.name.rpartition("/")[2]: e for e in children or () if not e.is_directory}
                if children is None:
                    files = {"": tree.info(name)}
            except OSError as error:
                if callable(on_error):
                    on_error(error)
                elif on_error == "raise" or not isinstance(error, MISSING):
                    raise
                return
            directories, file_names = (
                {key: to_details(entry) for key, entry in group.items()} if detail else list(group)
                for group in (named, files)
            )
            if topdown:
                yield name, directories, file_names
            for key in directories if depth != maxdepth else ():  # The caller may have pruned them.
                if not named[key].is_link:
                    yield from visit(named[key].name, depth + 1)
            if not topdown:
                yield name, directories, file_names

        return visit(top, 1)

    def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> Any:
        found = self.find(path, maxdepth, withdirs, detail=True, **kwargs)
        sizes = {name: details["size"] for name, details in found.items()}
        return sum(sizes.values()) if total else sizes

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        refuse_arguments(kwargs)
        places = self._places(path)
        found = expand(self._backend.tree, places, recursive=recursive, maxdepth=maxdepth, to_read=False)
        if not found:
            raise os_error(errno.ENOENT, ", ".join(self._backend.store.url(place.name) for place in places))
        return sorted(found)

    def _places(self, paths: Any) -> list[Place]:
        places = to_places(paths, self._strip_protocol)
        return [places] if isinstance(places, Place) else places

    def _entry(self, path: Any, refresh: bool = False, arguments: Mapping[str, Any] = {}) -> Entry:
        name = self._strip_protocol(path)
        return self._tree(name, refresh, arguments).info(name)

    def _tree(self, name: str, refresh: bool, arguments: Mapping[str, Any]) -> Tree:
        refuse_arguments(arguments)
        if refresh:
            self._backend.tree.forget_under(name)
        return self._backend.tree


def is_many(paths: Any) -> bool:
    return isinstance(paths, list | tuple | set | frozenset | Iterator | KeysView)


def to_places(paths: Any, to_name: Callable[[Any], str]) -> Place | list[Place]:
    def place(path: Any) -> Place:
        last_segment = stringify_path(path).replace(os.sep, "/").rpartition("/")[2]
        return Place(to_name(path), last_segment in ("", ".", ".."))

    return [place(path) for path in paths] if is_many(paths) else place(paths)


def _report(entries: list[Entry], detail: bool) -> Any:
    by_name = {entry.name: entry for entry in entries}
    return {name: to_details(entry) for name, entry in by_name.items()} if detail else list(by_name)
