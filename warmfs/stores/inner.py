"""The fsspec filesystem inside a `WrappedStore`.

It may be neither safe for threads nor able to survive a fork, so `Inner` guards every call. The functions
below find out what fsspec's interface does not tell: where its files really lie, and a name for it that
another process gives only to a filesystem with the same files.
"""

import contextlib
import errno
import ftplib
import hashlib
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from warmfs.errors import Translating, os_error
from warmfs.runtime import forks
from warmfs.runtime.cancellation import raise_if_cancelled
from warmfs.runtime.interpreter import Lock
from warmfs.runtime.stats import Stats
from warmfs.stores.credentials import as_text, this_process
from warmfs.stores.rest.urls import redacted

_BUCKET_PROTOCOLS = {"s3", "gs", "gcs", "az", "abfs"}
_ERRNO_BY_TYPE: dict[type[Exception], int] = {
    FileExistsError: errno.EEXIST,
    FileNotFoundError: errno.ENOENT,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    NotImplementedError: errno.ENOTSUP,
    PermissionError: errno.EACCES,
    ftplib.error_perm: errno.EACCES,
}


class Inner:
    """`concurrency` is None unless the user has said that calls may overlap."""

    def __init__(self, fs: AbstractFileSystem, concurrency: int | None, stats: Stats) -> None:
        self.original = fs
        self._current: AbstractFileSystem | None = fs
        self._stats = stats
        self._base, _ = underneath(fs, "")
        # If so, a file needs no parent, and may share its name with a directory.
        self.has_flat_names = not _BUCKET_PROTOCOLS.isdisjoint(protocols_of(self._base))
        # Otherwise pyarrow's opens a range that starts at 0 as a stream, and then fails to seek in it.
        self.range_options = {"seekable": True} if isinstance(self._base, ArrowFSWrapper) else {}
        # FTP has one connection, and tar one file position.
        is_safe = self._base.async_impl or isinstance(self._base, LocalFileSystem | MemoryFileSystem)
        self._concurrency = concurrency or (None if is_safe else 1)
        self._reset_locks()
        forks.reset_in_children(self)

    def url(self, name: str) -> str:
        return redacted(name) if "://" in name else str(self.original.unstrip_protocol(name))

    def overrides(self, method: str) -> bool:
        """Whether the filesystem has that method of its own, and not just fsspec's default."""
        owner = next((cls for cls in type(self._base).__mro__ if method in vars(cls)), AbstractFileSystem)
        return owner not in (AbstractFileSystem, AsyncFileSystem)

    def calling(self, name: str) -> "_Call":
        """The filesystem, for one request about `name`. Its errors come out with a code and that name."""

        def translate(error: Exception) -> OSError:
            code = next(code for kind, code in _ERRNO_BY_TYPE.items() if isinstance(error, kind))
            cause = "" if code == errno.ENOENT else getattr(error, "strerror", None) or str(error)
            return os_error(code, self.url(name), cause)

        return _Call(self._turn(), Translating(tuple(_ERRNO_BY_TYPE), translate))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Any]:
        with self._turns:
            raise_if_cancelled()
            self._stats.counts.requests += 1
            yield self._current or self._remade()

    def after_fork(self) -> None:
        forks.never_finalize(self._current)  # That could end the session that it shares with the parent.
        self._current = None
        self._reset_locks()

    def _reset_locks(self) -> None:
        self._remaking = Lock()
        self._turns = (
            threading.Semaphore(self._concurrency) if self._concurrency else contextlib.nullcontext()
        )

    def _remade(self) -> AbstractFileSystem:
        with self._remaking:
            if self._current is None:
                self._current = _made_again(self.original)
            return self._current


class _Call(NamedTuple):
    """Takes a turn at the filesystem, and translates the errors that are raised meanwhile."""

    turn: contextlib.AbstractContextManager[Any]
    translating: Translating

    def __enter__(self) -> Any:
        return self.turn.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.turn.__exit__(None, None, None)
        self.translating.__exit__(kind, error, traceback)


def underneath(fs: Any, name: str) -> tuple[Any, str]:
    """The filesystem that does the work, and its name for the file. A `DirFileSystem` does none."""
    while isinstance(fs, DirFileSystem):
        fs, name = fs.fs, fs._join(name)
    return fs, name


def local_path(fs: Any, name: str) -> str | None:
    fs, name = underneath(fs, name)
    is_local = isinstance(fs, LocalFileSystem) or (
        isinstance(fs, ArrowFSWrapper) and fs.fs.type_name == "local"
    )
    return str(fs._strip_protocol(name)) if is_local else None


def unreported_links(fs: Any, directory: str) -> set[str]:
    """The base names of links in an FTP directory. MLSD may show one as a directory, and LIST does not."""
    fs, directory = underneath(fs, directory)
    lines: list[str] = []
    if isinstance(client := getattr(fs, "ftp", None), ftplib.FTP):
        with contextlib.suppress(ftplib.error_perm):
            client.dir(directory or "/", lines.append)
    return {line.split(maxsplit=8)[-1].partition(" -> ")[0] for line in lines if line.startswith("l")}


def protocols_of(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def fingerprint(fs: AbstractFileSystem) -> str:
    return hashlib.sha256(as_text(_described(fs)).encode()).hexdigest()


def has_known_credentials(fs: AbstractFileSystem) -> bool:
    """Those of fsspec take them as options. Others, such as s3fs, also search variables and files."""
    return all(
        any(cls.__module__.startswith("fsspec.implementations.") for cls in type(layer).__mro__)
        for layer in _layers(fs)
    )


def _layers(fs: Any) -> Iterator[AbstractFileSystem]:
    while isinstance(fs, AbstractFileSystem):
        yield fs
        fs = vars(fs).get("fs")


def _described(value: Any) -> object:
    if isinstance(value, AbstractFileSystem):
        return [_layer(layer) for layer in _layers(value)]
    if isinstance(value, Mapping):
        return {repr(name): _described(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)  # If it is a relative path, the working directory is part of its meaning.
        return [text, os.path.abspath(text)] if os.path.exists(text) else text
    if isinstance(value, int | float | None):
        return value
    raise TypeError


def _layer(fs: AbstractFileSystem) -> object:
    kind = f"{type(fs).__module__}.{type(fs).__qualname__}"
    if type(fs) is DirFileSystem:
        return kind, fs.path
    if isinstance(fs, MemoryFileSystem):
        if fs.store is MemoryFileSystem.store:
            return kind, this_process()
    # An archive, for one, is read when its filesystem is made, and the next may find another.
    elif fs.cachable or isinstance(fs, FTPFileSystem):
        try:
            return kind, _described(fs.storage_args), _described(fs.storage_options)
        except TypeError:
            pass
    # A mark on the instance, since addresses are reused. A child makes the filesystem again.
    return vars(fs).setdefault("_warmfs_mark", uuid.uuid4().hex), this_process()


def _made_again(option: Any) -> Any:
    """A filesystem from its options, among which may be another."""
    if not isinstance(option, AbstractFileSystem):
        return option
    if type(option) is DirFileSystem:  # Its option may be relative to a working directory that was left.
        return DirFileSystem(option.path, _made_again(option.fs))
    named = {name: _made_again(value) for name, value in option.storage_options.items()}
    return type(option)(*map(_made_again, option.storage_args), **named)
