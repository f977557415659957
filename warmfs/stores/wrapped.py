"""Any other fsspec filesystem as a store.

Such a filesystem cannot pin a version, so a version is made from what `info` tells, and checked after each
read. A write goes to a temporary name, and is then renamed or copied into place. fsspec's deferred commit is
the last resort, since filesystems are free to ignore it, and some do.
"""

import contextlib
import datetime
import errno
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fsspec import AbstractFileSystem

from warmfs.errors import MISSING, object_changed, os_error
from warmfs.runtime import forks
from warmfs.runtime.cancellation import Scope
from warmfs.runtime.stats import Stats
from warmfs.stores.base import (
    Entry,
    Limits,
    Page,
    WriteSpec,
    check_condition,
    clip,
    implied_directory,
    is_changed,
    is_temp_name,
    private_version,
    temp_name,
)
from warmfs.stores.blocking import BlockingDownload, BytesDownload, write_whole
from warmfs.stores.credentials import as_text, this_user
from warmfs.stores.inner import (
    Inner,
    fingerprint,
    has_known_credentials,
    local_path,
    protocols_of,
    underneath,
    unreported_links,
)
from warmfs.stores.local.files import KernelFileDownload, kernel_file_entry
from warmfs.stores.local.permissions import Permissions, make_private_directory

# Keys of `info`, in lower case, with the most reliable first.
_IDENTITIES = ("generation", "etag", "blob_id", "sha", "sha256", "md5", "md5hash", "content_hash", "crc")
_MODIFIED = ("mtime", "lastmodified", "last_modified", "modified", "updated", "modificationtime", "modify")
_OTHER_TIMES = ("created", "ctime", "date_time")
_FINE_TICK_SECONDS = 0.011
_COARSE_TICK_SECONDS = 2  # FAT's, and a margin for another machine's clock.
_publishing = forks.Lock()  # Makes checking a condition and publishing one step, within this process.


# A file that is finalized flushes or publishes, which a child must not do for its parent.
_open_files: set[Any] = set()
os.register_at_fork(after_in_child=lambda: forks.never_finalize(_open_files))


class WrappedStore:
    """Names are the inner filesystem's own. Its default `mv` and `rm` take patterns, so are not used."""

    limits = Limits(max_delete_batch=8, has_conditions=False, has_folders=True)

    def __init__(self, fs: AbstractFileSystem, concurrency: int | None, stats: Stats) -> None:
        self._inner = Inner(fs, concurrency, stats)
        working = underneath(fs, "")[0]
        self.remote_filesystem = None if {"file", "memory"} & protocols_of(working) else working
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self.endpoint = f"wrapped {fingerprint(self._inner.original)}"

    def credentials_identity(self) -> str | None:
        """The endpoint covers the options, and the user stands for file modes and SSH keys."""
        return as_text(self.endpoint, this_user()) if has_known_credentials(self._inner.original) else None

    def url(self, name: str) -> str:
        return self._inner.url(name)

    def stat(self, name: str, *, is_read: bool = False) -> Entry:
        with self._inner.calling(name) as fs:
            _forget(fs, name)
            info = fs.info(name)
            if (path := local_path(fs, name)) and (entry := kernel_file_entry(name, path)):
                return entry
        if info.get("size") is None and info.get("type") != "directory":
            raise os_error(errno.ENOTSUP, self.url(name), "The filesystem underneath does not know the size")
        return _to_entry(name, info, is_read=is_read)

    def read(self, name: str, start: int, end: int, version: str | None = None) -> BlockingDownload:
        try:
            entry = self.stat(name, is_read=True)
            if entry.is_streamed and (path := local_path(self._inner.original, name)):
                return KernelFileDownload(path, entry)
            start, end = clip(start, end, entry.size)
            data = b""
            if start < end and not is_changed(version, entry):
                with self._inner.calling(name) as fs:
                    data = fs.cat_file(name, start=start, end=end, **self._inner.range_options)
                data = data[start:end] if len(data) == entry.size else data  # It may ignore the range.
                if is_changed(entry.version, self.stat(name)) or len(data) != end - start:
                    raise object_changed(self.url(name))
        except FileNotFoundError:
            if version is None:
                raise
            raise object_changed(self.url(name)) from None
        if is_changed(version, entry):
            raise object_changed(self.url(name))
        return BytesDownload(entry, start, data)

    def list_page(self, prefix: str, *, recursive: bool, token: str | None, limit: int | None = None) -> Page:
        directory, slash, stem = prefix.rpartition("/")
        directory = directory or slash
        try:
            itself = self.stat(directory) if directory.strip("/") else Entry(directory, is_directory=True)
        except MISSING:
            return Page([])
        if not itself.is_directory:
            if not self._inner.has_flat_names or not any(self._children(directory)):
                return Page([])
            itself = implied_directory(directory)
        if limit == 1 and not stem:
            return Page([itself])
        found = [] if stem or not directory.strip("/") else [itself]
        pending = [entry for entry in self._children(directory) if entry.name.startswith(prefix)]
        while pending:
            if not is_temp_name((entry := pending.pop()).name):
                found.append(entry)
                if recursive and entry.is_real_directory:
                    pending += self._children(entry.name)
        return Page(found)

    def put(self, spec: WriteSpec, data: memoryview) -> None:
        write_whole(self.start_upload(spec), lambda upload: upload.append(data))

    def start_upload(self, spec: WriteSpec, like: Entry | None = None) -> "_Upload":
        return _Upload(self, self._inner, spec)

    def rename(self, source: Entry, spec: WriteSpec) -> bool:
        if not self._inner.overrides("mv"):
            return False
        with self.publishing(spec), self._inner.calling(source.name) as fs:
            self.make_parent(fs, spec.name)
            fs.mv(source.name, spec.name)
        return True

    def delete(self, files: Sequence[Entry]) -> None:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                if file.version and is_changed(file.version, self.stat(file.name)):
                    raise object_changed(self.url(file.name))
                with self._inner.calling(file.name) as fs:
                    fs.rm_file(file.name)
            if file.is_link and file.is_directory and self._exists(file.name):
                raise os_error(
                    errno.ENOTSUP, self.url(file.name), "The filesystem underneath cannot remove this link"
                )

    def make_directory(self, name: str) -> None:
        with self._inner.calling(name) as fs:
            fs.makedirs(name, exist_ok=True)

    def make_private_directory(self, name: str, mode: int) -> None:
        if path := local_path(self._inner.original, name):
            make_private_directory(path, mode)

    def delete_temp_files(self, directory: Entry, tag: str = "") -> None:
        self.delete(
            [Entry(entry.name) for entry in self._children(directory.name) if is_temp_name(entry.name, tag)]
        )

    def remove_directories(self, directories: Sequence[Entry]) -> None:
        for name, *_ in directories:
            # One that was only implied has gone with its last file.
            if not any(self._children(name)) and self._exists(name):
                with self._inner.calling(name) as fs:
                    fs.rmdir(name)

    def detect_link(self, directory: Entry) -> Entry:
        parent, slash, _ = directory.name.rpartition("/")
        with contextlib.suppress(PermissionError):
            siblings = self._children(parent or slash)
            return next(
                (each for each in siblings if each.name == directory.name and each.is_link), directory
            )
        return directory

    def is_same_place(self, name: str, other: str) -> bool:
        path, other_path = (local_path(self._inner.original, each) for each in (name, other))
        return (
            os.path.realpath(path) == os.path.realpath(other_path) if path and other_path else name == other
        )

    def sign(self, name: str, seconds: int) -> str | None:
        if not self._inner.overrides("sign"):
            return None
        with self._inner.calling(name) as fs:
            return str(fs.sign(name, expiration=seconds))

    @contextlib.contextmanager
    def publishing(self, spec: WriteSpec) -> Iterator[None]:
        """Checks a write's condition. It goes around the call that makes the name appear."""
        with _publishing if spec.condition else contextlib.nullcontext():
            current: Entry | None = None
            with contextlib.suppress(FileNotFoundError):
                current = self.stat(spec.name)
            check_condition(spec.condition, current, self.url(spec.name))
            if current and current.is_directory:  # A rename may move the file into it.
                raise os_error(errno.EISDIR, self.url(spec.name))
            yield

    def make_parent(self, fs: Any, name: str) -> None:
        if (
            (parent := fs._parent(name)).strip("/")
            and not self._inner.has_flat_names
            and not fs.exists(parent)
        ):
            fs.makedirs(parent, exist_ok=True)

    def _children(self, directory: str) -> Iterator[Entry]:
        try:
            with self._inner.calling(directory) as fs:
                _forget(fs, directory)
                listed = fs.ls(directory, detail=True)
                has_directories = any(info.get("type") == "directory" for info in listed)
                links = unreported_links(fs, directory) if has_directories else set()
        except MISSING:
            return
        prefix = directory if directory in ("", "/") else directory + "/"
        for info in listed:
            # Filesystems differ on the slashes around a name, and some list the directory itself.
            if (name := info["name"].strip("/")) != directory.strip("/"):
                entry = _to_entry(prefix + (base := name.rpartition("/")[2]), info)
                if base in links and entry.is_directory:
                    entry = entry._replace(is_link=True)
                elif entry.is_link:  # A listing describes the link, and not where it leads.
                    with contextlib.suppress(*MISSING):
                        entry = self.stat(entry.name)._replace(is_link=True)
                yield entry

    def _exists(self, name: str) -> bool:
        with contextlib.suppress(*MISSING):
            return bool(self.stat(name))
        return False


class _Upload:
    """Appends to a temporary file, if the filesystem can rename or copy one, and else to the target."""

    def __init__(self, store: WrappedStore, inner: Inner, spec: WriteSpec) -> None:
        self._store = store
        self._inner = inner
        self._spec = spec
        self._name = spec.name
        if local_path(inner.original, spec.name) == spec.name and os.path.islink(spec.name):
            self._name = os.path.realpath(spec.name)  # Write through a link, as `open` does.
        self._is_staged = any(map(inner.overrides, ("mv", "cp_file", "_cp_file")))
        self._path = temp_name(self._name, spec.tag) if self._is_staged else self._name
        self._permissions: Permissions | None = None
        with inner.calling(self._name) as fs, contextlib.ExitStack() as undo:
            if self._is_staged:
                store.make_parent(fs, self._name)
                if (temp := local_path(fs, self._path)) and (target := local_path(fs, self._name)):
                    self._permissions = Permissions(temp, target, spec.mode)
                    self._permissions.create()
                    undo.callback(os.unlink, temp)
            self._file = fs.open(self._path, "wb", autocommit=self._is_staged)
            undo.pop_all()
            if self._is_staged:
                _keep_mode_over_sftp(fs, self._path, self._name, spec.mode)
        _open_files.add(self._file)

    def complete(self) -> None:
        if self._is_staged:
            with self._inner.calling(self._name):
                self._file.close()
        if self._permissions:
            self._permissions.settle()
        with self._store.publishing(self._spec), self._inner.calling(self._name) as fs:
            if not self._is_staged:
                self._file.close()
                if hasattr(self._file, "commit"):
                    self._file.commit()
            elif self._inner.overrides("mv"):
                fs.mv(self._path, self._name)
            else:
                fs.cp_file(self._path, self._name)
                fs.rm_file(self._path)
            fs.invalidate_cache(self._name)
        _open_files.discard(self._file)

    def abort(self) -> None:
        Scope().run(self._abort)  # A cancelled write may make no more calls of its own.

    def _abort(self) -> None:
        _open_files.discard(self._file)
        with contextlib.suppress(FileNotFoundError), self._inner.calling(self._name) as fs:
            if self._is_staged:
                try:
                    self._file.close()
                finally:
                    fs.rm_file(self._path)
            else:
                _discard(self._file)

    def append(self, data: memoryview) -> None:
        with self._inner.calling(self._name):
            self._file.write(data.tobytes())  # It may keep what it is given, and our buffer is reused.


def _discard(file: Any) -> None:
    try:
        if hasattr(file, "discard"):
            file.discard()
    finally:
        with contextlib.suppress(AttributeError):
            file.closed = True  # So that it is not flushed when it is collected.


def _keep_mode_over_sftp(fs: Any, temp: str, target: str, source_mode: int) -> None:
    """Call before the first byte. fsspec has no call for modes, so this asks its paramiko client."""
    (base, temp), (_, target) = underneath(fs, temp), underneath(fs, target)
    if "sftp" in protocols_of(base) and hasattr(base, "ftp"):
        with contextlib.suppress(OSError):  # Some servers have no modes.
            try:
                base.ftp.chmod(temp, base.ftp.stat(target).st_mode & 0o777)
            except FileNotFoundError:
                if source_mode:  # The server's umask shows in the mode that it gave.
                    base.ftp.chmod(temp, source_mode & (base.ftp.stat(temp).st_mode | 0o100) & 0o777)


def _forget(fs: AbstractFileSystem, name: str) -> None:
    """The filesystem's cached listings never expire, and answer `info` too."""
    fs.invalidate_cache(name)
    fs.invalidate_cache(fs._parent(name))


def _to_entry(name: str, info: Mapping[str, Any], *, is_read: bool = False) -> Entry:
    """`is_read` says that bytes will be cached under the version, so it must never name any others."""
    fields = {key.lower(): value for key, value in info.items() if value is not None}
    times = [fields[key] for key in (*_MODIFIED, *_OTHER_TIMES) if key in fields]
    mtime = _seconds(times[0]) if times else None
    is_link = bool(fields.get("islink")) or fields.get("type") == "link"
    mode = fields["mode"] if isinstance(fields.get("mode"), int) else 0
    if fields.get("type") == "directory":
        return Entry(name, mtime=mtime, is_directory=True, is_link=is_link, mode=mode)
    size = int(fields.get("size", 0))
    identity = next((str(fields[key]) for key in _IDENTITIES if fields.get(key)), "")
    if identity and not identity.startswith("W/"):
        version = identity.strip('"')
    else:
        version = " ".join(
            map(str, [identity, size, fields.get("ino", ""), *(_seconds(each) or each for each in times)])
        )
        if not times or not _has_settled(times, may_wait=is_read):
            version = private_version(version)
    return Entry(name, size, version, mtime, is_link=is_link, mode=mode)


def _has_settled(times: list[Any], *, may_wait: bool) -> bool:
    """Whether another write would get another time."""
    latest = max((seconds for seconds in map(_seconds, times) if seconds is not None), default=None)
    if latest is None:
        return True
    age = time.time() - latest
    if latest % 1 == 0:
        return abs(age) > _COARSE_TICK_SECONDS
    if may_wait and 0 <= age < _FINE_TICK_SECONDS:
        time.sleep(_FINE_TICK_SECONDS - age)
    return True


def _seconds(moment: object) -> float | None:
    if isinstance(moment, str):
        try:  # FTP runs the date and the time together.
            moment = datetime.datetime.fromisoformat(
                f"{moment[:8]}T{moment[8:]}" if moment[:9].isdigit() else moment
            )
        except ValueError:
            return None
    if isinstance(moment, datetime.datetime):
        return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
    return float(moment) if isinstance(moment, int | float) else None
