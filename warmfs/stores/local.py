"""Local files as a store, for slow mounts and for the local side of `get` and `put`.

A file's version is made from its inode, size and times, and is checked again after every read. A write goes
to a temporary file beside its target, which is then renamed into place. The kernel's files under /proc and
/sys are generated as they are read and state a false size, so they are read as streams.
"""

import contextlib
import ctypes
import errno
import functools
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from warmfs.errors import MISSING, object_changed, os_error
from warmfs.options import MIB
from warmfs.runtime import forks
from warmfs.runtime.buffers import allocate
from warmfs.runtime.stats import Stats
from warmfs.stores.base import (
    ENDLESS,
    UNKNOWN_SIZE,
    Entry,
    IfAbsent,
    Limits,
    Page,
    WriteSpec,
    check_condition,
    clip,
    is_temp_name,
    private_version,
    temp_name,
)
from warmfs.stores.blocking import BlockingDownload, write_whole
from warmfs.stores.credentials import this_user

# Linux stamps files from a clock that ticks at least every 10 ms.
_TIMESTAMP_TICK_SECONDS = 0.011
_KERNEL_MOUNTS = ("/proc", "/sys", "/sys/fs/cgroup")
_RIGHTS = 0o777
_OWN_RIGHTS = stat.S_IRUSR | stat.S_IWUSR
_ACCESS_LIST = "system.posix_acl_access"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SYNC_FILE_RANGE_WRITE = 2
_publishing = forks.Lock()  # Makes checking a version and renaming one step, within this process.


class LocalStore:
    """Names are absolute paths. With `durable`, a file's bytes are on the disk before it appears."""

    limits = Limits(max_delete_batch=64, has_folders=True)
    endpoint = "file"

    def __init__(self, stats: Stats, *, durable: bool) -> None:
        self._stats = stats
        self._durable = durable

    def credentials_identity(self) -> str | None:
        return this_user()

    def url(self, name: str) -> str:
        return name

    def stat(self, name: str) -> Entry:
        self._stats.counts.requests += 1
        return _stat_entry(name)

    def read(self, name: str, start: int, end: int, version: str | None = None) -> BlockingDownload:
        self._stats.counts.requests += 1
        if entry := kernel_file_entry(name, name):
            return KernelFileDownload(name, entry)
        return _FileDownload(name, start, end, version)

    def list_page(self, prefix: str, *, recursive: bool, token: str | None, limit: int | None = None) -> Page:
        self._stats.counts.requests += 1
        directory, _, stem = prefix.rpartition("/")
        try:
            os.stat(directory + "/")
        except MISSING:
            return Page([])
        if stem:
            return Page(list(_scan(directory, stem, recursive)))
        itself = _stat_entry(directory or "/")
        return Page([itself, *islice(_scan(directory, "", recursive), limit and limit - 1)])

    def check_writable(self, name: str) -> None:
        self.start_upload(WriteSpec(name)).abort()

    def put(self, spec: WriteSpec, data: memoryview) -> None:
        write_whole(self.start_upload(spec), lambda upload: upload.put_part(1, 0, data))

    def start_upload(self, spec: WriteSpec, like: Entry | None = None) -> "LocalUpload":
        self._stats.counts.requests += 1
        upload = LocalUpload(spec, durable=self._durable)
        upload.start()
        return upload

    def copy(self, source: Entry, spec: WriteSpec) -> bool:
        write_whole(self.start_upload(spec), lambda upload: upload.copy_part(1, 0, source, source.size))
        return True

    def rename(self, source: Entry, spec: WriteSpec) -> bool:
        self._stats.counts.requests += 1
        _make_parents(spec.name)
        try:
            if spec.condition:
                os.link(source.name, spec.name, follow_symlinks=False)  # This refuses to replace.
                os.unlink(source.name)
            else:
                os.replace(source.name, spec.name)
        except FileExistsError:
            raise os_error(errno.EEXIST, spec.name) from None
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
            raise
        return True

    def delete(self, files: Sequence[Entry]) -> None:
        self._stats.counts.requests += 1
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                if file.version and _stat_entry(file.name).version != file.version:
                    raise object_changed(file.name)
                os.unlink(file.name)

    def make_directory(self, name: str) -> None:
        self._stats.counts.requests += 1
        os.makedirs(name, exist_ok=True)

    def make_private_directory(self, name: str, mode: int) -> None:
        make_private_directory(name, mode)

    def delete_temp_files(self, directory: Entry, tag: str = "") -> None:
        with contextlib.suppress(FileNotFoundError):
            names = [name for name in os.listdir(directory.name) if is_temp_name(name, tag)]
            self.delete([Entry(f"{directory.name}/{name}") for name in names])

    def remove_directories(self, directories: Sequence[Entry]) -> None:
        self._stats.counts.requests += 1
        for name, *_ in directories:
            with contextlib.suppress(FileNotFoundError):
                if not os.listdir(name):
                    os.rmdir(name)

    def is_same_place(self, name: str, other: str) -> bool:
        return os.path.realpath(name) == os.path.realpath(other)


class _FileDownload:
    """Reads one version of a regular file, and fails once the file has changed."""

    def __init__(self, name: str, start: int, end: int, version: str | None) -> None:
        try:
            self._file = open(name, "rb", buffering=0, opener=_open_without_waiting)  # noqa: SIM115
        except FileNotFoundError:
            if version is None:
                raise
            raise object_changed(name) from None
        try:
            status = os.fstat(self._file.fileno())
            if not stat.S_ISREG(status.st_mode) and not os.path.samestat(status, os.stat(os.devnull)):
                raise os_error(errno.EINVAL, name, "Not a regular file; use Python's own open, or put_file")
            self.entry = _to_entry(name, status)
            if version not in (None, self.entry.version):
                raise object_changed(name)
            # A second write within the tick would leave the version as it is, and the cache stale for good.
            age = time.time() - status.st_ctime
            if 0 <= age < _TIMESTAMP_TICK_SECONDS:
                time.sleep(_TIMESTAMP_TICK_SECONDS - age)
        except BaseException:
            self._file.close()
            raise
        self.position, self.end = clip(start, end, self.entry.size)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.position = self._file.seek(offset) + len(target)
        while target and (count := self._file.readinto(target)):
            target = target[count:]
        if target or _to_entry(self.entry.name, os.fstat(self._file.fileno())).version != self.entry.version:
            raise object_changed(self.entry.name)

    def close(self) -> None:
        self._file.close()


class KernelFileDownload:
    """Reads in order from the first byte. `end` is set once the end has been reached."""

    def __init__(self, path: str, entry: Entry) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.entry = entry
        self.position, self.end = 0, ENDLESS

    def read_into(self, offset: int, target: memoryview) -> None:
        while target and (count := self._file.readinto(target)):
            target, self.position = target[count:], self.position + count
        if target:
            self.end = self.position

    def close(self) -> None:
        self._file.close()


class LocalUpload:
    """Fills a temporary file in any order, and renames it to its target."""

    def __init__(self, spec: WriteSpec, *, durable: bool) -> None:
        self._name = spec.name
        self._condition = spec.condition
        self._durable = durable
        self._is_commit = spec.is_commit
        is_plain = os.path.isabs(spec.name) and not spec.is_commit and not os.path.islink(spec.name)
        # Write through a link, as `open` does.
        self._target = spec.name if is_plain else os.path.realpath(spec.name)
        self.temp = temp_name(self._target, spec.tag)
        self._permissions = Permissions(self.temp, self._target, spec.mode)

    def start(self, data: bytes | memoryview = b"") -> None:
        with self.errors_naming_target():
            self._check_target()
            try:
                self._permissions.create(data)
            except MISSING:
                _make_parents(self._target)
                self._permissions.create(data)

    @contextlib.contextmanager
    def writing(self) -> Iterator[int]:
        """The file's descriptor, for a caller who fills it at its offsets."""
        with self.errors_naming_target():
            descriptor = os.open(self.temp, os.O_RDWR)
        try:
            yield descriptor
        except OSError as error:
            if error.filename is None and error.errno in _DISK_FULL:
                error.filename = self._name
            raise
        finally:
            os.close(descriptor)

    def put_part(self, number: int, offset: int, *pieces: memoryview) -> None:
        with self.errors_naming_target(), open(self.temp, "r+b") as file:
            file.seek(offset)
            file.writelines(pieces)

    def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        end = offset + size
        buffer = allocate(min(size, MIB))
        with contextlib.closing(_FileDownload(source.name, offset, end, source.version)) as download:
            for start in range(offset, end, MIB):
                piece = buffer[: end - start]
                download.read_into(start, piece)
                self.put_part(number, start, piece)

    def complete(self) -> None:
        condition = self._condition
        with self.errors_naming_target():
            if self._durable:
                with open(self.temp, "r+b") as file:
                    os.fsync(file.fileno())
            self._permissions.settle()
            if isinstance(condition, IfAbsent):
                os.link(self.temp, self._target)  # Unlike a rename, this refuses to replace.
                os.unlink(self.temp)
                self._sync_names()
                return
            with (
                _publishing,
                _locked(os.path.dirname(self._target)) if condition else contextlib.nullcontext(),
            ):
                current = _stat_entry(self._target) if condition and os.path.exists(self._target) else None
                check_condition(condition, current, self._name)
                os.replace(self.temp, self._target)
            self._sync_names()

    def abort(self) -> None:
        with contextlib.suppress(*MISSING):
            os.unlink(self.temp)

    def _sync_names(self) -> None:
        directory = os.path.dirname(self._target)
        for each in [directory, os.path.dirname(directory)] if self._durable and self._is_commit else []:
            sync_directory(each)

    def _check_target(self) -> None:
        """A rename would replace things that `open` refuses to, or must not be replaced."""
        if os.path.exists(self._target):
            if os.path.isdir(self._target):
                raise os_error(errno.EISDIR, self._name)
            if not os.path.isfile(self._target):
                raise os_error(errno.EINVAL, self._name, "Not a regular file")
            if not os.access(self._target, os.W_OK):
                raise os_error(errno.EACCES, self._name)

    @contextlib.contextmanager
    def errors_naming_target(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise type(error)(error.errno, error.strerror, self._name) from None


class Permissions:
    """Creates a temporary file, which is never open to more people than its target will be.

    As with `cp`, a replaced file keeps its permissions, and a new one has its source's less the umask.
    """

    def __init__(self, temp: str, target: str, source_mode: int) -> None:
        self._temp = temp
        self._target = target
        self._mode = source_mode & _RIGHTS if stat.S_ISREG(source_mode) else 0o666
        self._replaced: os.stat_result | None = None

    def create(self, data: bytes | memoryview = b"") -> None:
        """It has its mode from the start, since whoever opened it before a `chmod` could read on after."""
        self._look_at_target()
        mode = _OWN_RIGHTS if self._replaced else self._mode | _OWN_RIGHTS
        descriptor = os.open(self._temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        finally:
            os.close(descriptor)

    def settle(self) -> None:
        """Give the written file its final permissions. Some mounts have no modes, and refuse."""
        self._look_at_target()
        with contextlib.suppress(OSError):
            if self._replaced:
                self._take_over(self._replaced)
            elif lent := _OWN_RIGHTS & ~self._mode:
                os.chmod(self._temp, os.stat(self._temp).st_mode & ~lent)

    def _look_at_target(self) -> None:
        with contextlib.suppress(OSError):
            self._replaced = os.stat(self._target)

    def _take_over(self, old: os.stat_result) -> None:
        self._take_attributes()
        with contextlib.suppress(OSError):
            os.chown(self._temp, -1, old.st_gid)
            os.chown(self._temp, old.st_uid, -1)  # Only root may.
        mode = old.st_mode & _RIGHTS
        if os.stat(self._temp).st_gid != old.st_gid:  # Another group gets no more than everyone had.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        elif sys.platform == "linux":  # With a list, the group's bits are only its mask.
            with contextlib.suppress(OSError):
                os.removexattr(self._temp, _ACCESS_LIST)  # The directory may have handed one down.
            with contextlib.suppress(OSError):
                os.setxattr(self._temp, _ACCESS_LIST, os.getxattr(self._target, _ACCESS_LIST))
        os.chmod(self._temp, mode)

    def _take_attributes(self) -> None:
        """Users' extended attributes are a local file's tags."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                for name in os.listxattr(self._target):
                    if name.startswith("user."):
                        os.setxattr(self._temp, name, os.getxattr(self._target, name))


def make_private_directory(path: str, mode: int) -> None:
    """Its owner keeps every right, or nothing could be copied into it."""
    os.makedirs(path, mode & _RIGHTS | stat.S_IRWXU, exist_ok=True)


def read_file(path: str, most: int) -> tuple[Entry, memoryview | None]:
    """One version of a file, and its bytes unless there are more than `most`."""
    with contextlib.closing(_FileDownload(path, 0, ENDLESS, None)) as download:
        if not 0 <= download.entry.size <= most:
            return download.entry, None
        download.read_into(0, data := allocate(download.entry.size))
        return download.entry, data


def set_time(path: str, microseconds: int | None) -> Entry:
    """Set when a file was modified, if that is given and the mount allows. Returns the file as it is then."""
    if microseconds is not None:
        with contextlib.suppress(OSError, OverflowError):
            os.utime(path, ns=(time.time_ns(), microseconds * 1000))
    return _stat_entry(path)


def walk(
    top: str, is_skipped: Callable[[str], bool], on_error: Callable[[OSError], object]
) -> Iterator[Entry]:
    """A directory and all under it, in order of name. Only the names of the open directories are held.

    Links are not entered. What vanishes meanwhile is passed over, unless it is the top.
    """

    def enter(directory: Entry) -> Iterator[Entry]:
        with os.scandir(prefix := directory.name.rstrip("/") + "/") as found:
            names = sorted(each.name + "/" * each.is_dir(follow_symlinks=False) for each in found)
        shown = [name for name in names if not is_temp_name(name)]
        yield directory._replace(has_temp_files=len(shown) < len(names))
        for name in shown:
            try:
                entry = _stat_entry(prefix + name.removesuffix("/"))
                if not entry.is_real_directory:
                    yield entry
                elif not is_skipped(entry.name):
                    yield from enter(entry)
            except FileNotFoundError:
                continue
            except OSError as error:
                on_error(os_error(error.errno or errno.EIO, prefix + name.removesuffix("/")))

    if os.path.isdir(top):
        yield from enter(_stat_entry(top)._replace(is_link=False))
        os.stat(top)


def reserve_room(descriptor: int, start: int, end: int) -> None:
    """Preallocate a range. `os.posix_fallocate` would write every block where a mount cannot do so."""
    if sys.platform == "linux":
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(start), ctypes.c_int64(end - start))


def write_back(descriptor: int) -> None:
    """Have the disk work on what has been written so far."""
    if sys.platform != "linux":
        return
    if os.major(os.fstat(descriptor).st_dev):  # A block device, whose own cache takes as long to empty.
        os.fdatasync(descriptor)
    else:  # Some other mounts would upload the whole file each time.
        whole = ctypes.c_int64(0)
        ctypes.CDLL(None).sync_file_range(descriptor, whole, whole, _SYNC_FILE_RANGE_WRITE)


def sync_directory(path: str) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:  # Some mounts cannot.
        cleanup.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        os.fsync(descriptor)


def kernel_file_entry(name: str, path: str) -> Entry | None:
    """An entry called `name`, if `path` is a file that the kernel generates."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _to_entry(name, status) if _is_kernel_file(status) else None


def _is_kernel_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_dev in _kernel_devices()


@functools.cache
def _kernel_devices() -> frozenset[int]:
    return frozenset(os.stat(path).st_dev for path in _KERNEL_MOUNTS if os.path.ismount(path))


def _to_entry(name: str, status: os.stat_result, *, is_link: bool = False) -> Entry:
    if stat.S_ISDIR(status.st_mode):
        return Entry(name, mtime=status.st_mtime, is_directory=True, is_link=is_link, mode=status.st_mode)
    if _is_kernel_file(status):
        entry = Entry(name, UNKNOWN_SIZE, private_version("generated"), status.st_mtime, mode=status.st_mode)
        return entry._replace(is_link=is_link, is_streamed=True, has_ranges=False)
    # Tools such as `cp -p` and rsync put mtime back, but nothing can do that to ctime.
    version = f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"
    return Entry(name, status.st_size, version, status.st_mtime, is_link=is_link, mode=status.st_mode)


def changed_at(file: Entry) -> int:
    """The `ctime` in a local file's version, in nanoseconds."""
    return 0 if file.is_streamed else int(file.version.rpartition("-")[2], 16)


def _stat_entry(name: str) -> Entry:
    """Follows a link, unless it dangles."""
    status = os.lstat(name)
    is_link = stat.S_ISLNK(status.st_mode)
    return _to_entry(name, os.stat(name) if is_link and os.path.exists(name) else status, is_link=is_link)


def _scan(directory: str, stem: str, recursive: bool) -> Iterator[Entry]:
    """Links to directories are listed, and not entered. What vanishes meanwhile is passed over."""
    remaining = [(directory, stem)]
    while remaining:
        directory, stem = remaining.pop()
        try:
            children = os.listdir(directory + "/")
        except MISSING:
            continue
        for child in children:
            if child.startswith(stem) and not is_temp_name(child):
                try:
                    entry = _stat_entry(f"{directory}/{child}")
                except FileNotFoundError:
                    continue
                yield entry
                if recursive and entry.is_real_directory:
                    remaining.append((entry.name, ""))


def _open_without_waiting(name: str, flags: int) -> int:
    """A plain `open` of a pipe would wait for its writer."""
    return os.open(name, flags | getattr(os, "O_NONBLOCK", 0))


def _make_parents(name: str) -> None:
    try:
        os.makedirs(os.path.dirname(name), exist_ok=True)
    except FileExistsError:
        raise os_error(errno.ENOTDIR, name) from None


@contextlib.contextmanager
def _locked(directory: str) -> Iterator[None]:
    """Extends `_publishing` to other processes, where the system and the mount have such locks."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            cleanup.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child shares the descriptor.
        yield
