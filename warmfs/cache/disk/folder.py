"""The cache folder: where its files lie, what each costs, and the trailer that ends each of them.

A trailer holds a checksum for each page of the file, and then a footer that says which bytes of which
version of an object they are. Every read checks it, so a damaged file is only a miss.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import re
import stat
import struct
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_digest

from warmfs.clock import Clock
from warmfs.errors import logger
from warmfs.runtime import forks

FORMAT_VERSION = 1
PAGE_BYTES = 64 * 1024
BLOCK_BYTES = 16 * PAGE_BYTES

# The directories in the folder.
SHARDS = tuple("0123456789abcdef")  # Cached files, by the first digit of their names.
PROBATION = "trial"  # Blocks that came back after eviction.
WORK = "work"  # Claims and temporary files.
LOCKS = "seats"  # A lock file for each process that writes.
HELD = "held"  # Links that keep local copies from eviction.

ABSENT = FileNotFoundError, NotADirectoryError  # The second, if a file is in a directory's place.

FEW_FILES = 2048  # The most that a call looks through at a time. It takes about 10 ms.

EXTENSION = r"(\.\w{1,16}){0,2}"  # A local copy keeps its object's, since libraries tell formats by it.
_CACHED = re.compile(rf"[0-9a-f]{{32}}\.(block|sums|facts|whole{EXTENSION})", re.ASCII)
_ENDING = re.compile(rf"{EXTENSION}\Z", re.ASCII)

_MIN_UNIT, _MAX_UNIT = 4096, 65536
_DIRECTORY_ENTRY_BYTES = 96
_QUIET_SECONDS = 3600
# Linux backs a larger write with contiguous memory, which a virtual machine must often ask its host for.
_WRITE_BYTES = 256 * 1024
_READ_BYTES = 8 * PAGE_BYTES  # So many are checked while the processor's cache still has them.
SUM_BYTES = 8
_FOOTER = struct.Struct("<16sQQ")
_FOOTER_BYTES = _FOOTER.size + SUM_BYTES
_new_hasher = hashlib.blake2b(digest_size=16).copy  # Quicker than making one.


class Damaged(OSError):
    def __init__(self, path: str) -> None:
        super().__init__(errno.EBADMSG, "A file was damaged", path)


class File(NamedTuple):
    path: str
    status: os.stat_result


class Folder:
    """Our own folder inside `cache_dir`, which may hold anything else and belong to anyone."""

    def __init__(self, cache_dir: str, clock: Clock) -> None:
        self.cache_dir = cache_dir
        self.clock = clock
        self.user = os.geteuid()
        self.root = os.path.join(cache_dir, f"warmfs-v{FORMAT_VERSION}-{self.user}")
        self.unit = _MIN_UNIT  # The disk's unit of allocation.
        self._lock = forks.Lock()  # Guards the time of the last warning.
        self._warned_at: float | None = None

    def prepare(self) -> None:
        os.makedirs(self.cache_dir, 0o700, exist_ok=True)
        self.make_directory("")
        if stat.S_IMODE(self.examine().st_mode) != 0o700:
            os.chmod(self.root, 0o700)
        self.make_directory(WORK)
        self.make_directory(LOCKS)

    def examine(self) -> os.stat_result:
        """Check that the folder is this user's, and learn the disk's unit."""
        status = os.lstat(self.root)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != self.user:
            raise PermissionError(errno.EACCES, "This is not a folder of this user's", self.root)
        self.unit = min(max(os.statvfs(self.root).f_frsize, _MIN_UNIT), _MAX_UNIT)
        return status

    def make_directory(self, directory: str) -> None:
        path = f"{self.root}/{directory}"
        if directory and exists(path) and not os.path.isdir(path):
            with contextlib.suppress(OSError):  # Another process may have made it meanwhile.
                os.unlink(path)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)

    def path(self, name: str, directory: str = "") -> str:
        """The directory is by default the name's shard."""
        return f"{self.root}/{directory or name[0]}/{name}"

    def cost(self, size: int) -> int:
        return -(-size // self.unit) * self.unit + _DIRECTORY_ENTRY_BYTES

    def cost_of(self, files: Iterable[File]) -> int:
        return sum(self.cost(file.status.st_size) for file in files)

    def names(self, directory: str, pattern: re.Pattern[str]) -> list[str]:
        """For the directories that hold only what running processes are using."""
        try:
            return list(filter(pattern.fullmatch, os.listdir(f"{self.root}/{directory}")))
        except ABSENT:
            return []

    def files(self, directory: str, names: list[str] | None = None) -> Generator[File, None, None]:
        """Those of the names that are plain files; by default, all that is cached in the directory."""
        for name in self._cached_names(directory) if names is None else names:
            path = self.path(name, directory)
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode):
                yield File(path, status)

    def has_few_files(self) -> bool:
        names = (name for directory in (PROBATION, *SHARDS) for name in self._cached_names(directory))
        return next(itertools.islice(names, FEW_FILES, None), None) is None

    def all_files(self) -> Iterator[File]:
        return (file for directory in (PROBATION, *SHARDS) for file in self.files(directory))

    def has_probation(self) -> bool:
        return exists(f"{self.root}/{PROBATION}")

    def was_used(self) -> bool:
        return any(os.path.isdir(f"{self.root}/{directory}") for directory in (*SHARDS, PROBATION))

    def report(self, error: OSError) -> None:
        """Warn of trouble once an hour, however many files it touches."""
        with self._lock:
            now = self.clock.now_seconds()
            is_repeat = self._warned_at is not None and abs(now - self._warned_at) < _QUIET_SECONDS
            if not is_repeat:
                self._warned_at = now
        message = "The disk cache in %r is in trouble, so some bytes come from the store: %s"
        (logger.debug if is_repeat else logger.warning)(message, self.cache_dir, str(error))

    def _cached_names(self, directory: str) -> Iterator[str]:
        """One by one, since there may be millions."""
        path = f"{self.root}/{directory}"
        with contextlib.suppress(*ABSENT), os.scandir(path) as entries:
            yield from (entry.name for entry in entries if _CACHED.fullmatch(entry.name))


class Trailer(NamedTuple):
    identity: bytes  # Of the object's version.
    start: int  # Where in the object the bytes belong.
    length: int
    descriptor: int
    sums_at: int
    path: str
    seal: bytes = b""  # The object's, if the pages must match that too.

    @classmethod
    def read(cls, descriptor: int, size: int, path: str) -> "Trailer":
        found = os.pread(descriptor, _FOOTER_BYTES, max(size - _FOOTER_BYTES, 0))
        if len(found) == _FOOTER_BYTES:
            identity, start, length = _FOOTER.unpack_from(found)
            sums_at = size - trailer_bytes(length)
            if found == footer(path.rpartition("/")[2], identity, start, length) and sums_at >= 0:
                return cls(identity, start, length, descriptor, sums_at, path)
        raise Damaged(path)

    def read_into(self, data: int, start: int, view: memoryview) -> int:
        """Fill as much of `view` as the trailer covers from the file `data`. `start` counts in the object."""
        first = start - self.start
        position, end = first, min(first + len(view), self.length)
        while position < end:
            page = position - position % PAGE_BYTES
            stop = min(end if end == self.length else end - end % PAGE_BYTES, page + _READ_BYTES)
            if page == position < stop:
                self._read_pages(data, position, view[position - first : stop - first])
            else:  # Part of a page can only be checked with the rest of it.
                scratch = memoryview(bytearray(min(PAGE_BYTES, self.length - page)))
                self._read_pages(data, page, scratch)
                stop = min(end, page + PAGE_BYTES)
                view[position - first : stop - first] = scratch[position - page : stop - page]
            position = stop
        return position - first

    def pages(self, start: int, end: int) -> bytes:
        data = os.pread(self.descriptor, end - start, start - self.start)
        self._check(start - self.start, memoryview(data), is_complete=len(data) == end - start)
        return data

    def _read_pages(self, data: int, offset: int, view: memoryview) -> None:
        self._check(offset, view, is_complete=os.preadv(data, [view], offset) == len(view))

    def _check(self, offset: int, view: memoryview, *, is_complete: bool) -> None:
        sums = page_sums(self.identity, self.start + offset, view)
        stored = os.pread(self.descriptor, len(sums), self.sums_at + offset // PAGE_BYTES * SUM_BYTES)
        if not is_complete or sums != stored or not fits_seal(self.seal, self.start + offset, sums):
            raise Damaged(self.path)


def trailer_bytes(length: int) -> int:
    return -(-length // PAGE_BYTES) * SUM_BYTES + _FOOTER_BYTES


def page_sums(identity: bytes, start: int, data: memoryview) -> bytes:
    """Each is seeded with the page's place, so it matches no other page of any version of any object."""
    seed = page_seed(identity, 0)
    offsets = range(0, len(data), PAGE_BYTES)
    return b"".join([xxh3_64_digest(data[at : at + PAGE_BYTES], seed ^ (start + at)) for at in offsets])


def page_seed(identity: bytes, start: int) -> int:
    return int.from_bytes(identity[:8], "little") ^ start


def fits_seal(seal: bytes, start: int, sums: bytes) -> bool:
    """Whether these are the checksums of the pages from `start` on, or else there is no seal."""
    return not seal or seal.startswith(sums, start // PAGE_BYTES * SUM_BYTES)


def footer(name: str, identity: bytes, start: int, length: int) -> bytes:
    fields = _FOOTER.pack(identity, start, length)
    return fields + xxh3_64_digest(fields + name.encode())


def digest_of(*parts: object) -> bytes:
    """Hash texts, numbers and tuples of them. Only digests reach file names, so no name leads outside."""
    hasher = _new_hasher()  # A hit takes four of these, and a call of `digest_of_bytes` would show.
    hasher.update(ascii(parts).encode())
    return hasher.digest()


def digest_of_bytes(data: bytes) -> bytes:
    hasher = _new_hasher()
    hasher.update(data)
    return hasher.digest()


def extension_of(base_name: str) -> str:
    return next(_ENDING.finditer(base_name[-40:]))[0]


def exists(path: str) -> bool:
    """As `os.path.lexists`, at a third of the cost when there is nothing."""
    return os.access(path, os.F_OK, follow_symlinks=False)


def open_file(path: str, flags: int = os.O_RDONLY) -> int:
    # Something else in a file's place must neither lead outside the folder nor block its reader.
    try:
        return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EISDIR):
            raise Damaged(path) from None
        raise


class OpenFile:
    """`open_file` for a `with` block."""

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self._descriptor = open_file(path, flags)

    def __enter__(self) -> int:
        return self._descriptor

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)


def try_lock(descriptor: int, *, shared: bool) -> bool:
    import fcntl  # Here, so that warmfs can be imported without POSIX.

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def load_ahead(descriptor: int) -> None:
    """Have the system load the file, unless it has its middle: asking makes it look for every page."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError, NotImplementedError):  # Not every system can tell.
            if os.preadv(descriptor, [bytearray(1)], os.fstat(descriptor).st_size // 2, os.RWF_NOWAIT):
                return
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_WILLNEED)


def write_all(descriptor: int, *parts: bytes | memoryview) -> None:
    if len(parts) > 1 and sum(map(len, parts)) <= _WRITE_BYTES:  # A copy costs less than a second write.
        parts = (b"".join(parts),)
    for part in parts:
        rest = memoryview(part)
        while rest:
            rest = rest[os.write(descriptor, rest[:_WRITE_BYTES]) :]


def unlink_if_there(path: str) -> None:
    """A directory in the file's place goes too."""
    with contextlib.suppress(*ABSENT):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            clear_directory(path)
        else:
            os.unlink(path)


def clear_directory(path: str) -> None:
    """Free a file's name of a directory, and of nothing else. What it holds is not ours, and is kept."""
    with contextlib.suppress(*ABSENT):
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            os.rename(f"{path}/", f"{path}.{os.urandom(4).hex()}.set-aside")
