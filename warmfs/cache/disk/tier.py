"""Checksummed files by name. Whatever goes wrong here is a miss and a warning, never the reader's error.

A new file is written under a temporary name, counts against the limit from its first byte, and is linked into
place once it is whole.
"""

import contextlib
import errno
import functools
import os
import stat
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from warmfs import engine
from warmfs.cache.disk.eviction import BlockId
from warmfs.cache.disk.folder import (
    ABSENT,
    PROBATION,
    Damaged,
    Folder,
    Trailer,
    digest_of,
    exists,
    extension_of,
    fits_seal,
    footer,
    load_ahead,
    open_file,
    page_sums,
    trailer_bytes,
    write_all,
)
from warmfs.cache.disk.locks import Claims, LockFile
from warmfs.cache.disk.pins import Pins
from warmfs.cache.disk.quota import FolderLimits, Ledger, Limits
from warmfs.cache.disk.space import NoRoom, Space
from warmfs.clock import SYSTEM_CLOCK, Clock
from warmfs.errors import os_error
from warmfs.runtime.background import Periodic

T = TypeVar("T")


class DiskTier:
    def __init__(self, cache_dir: str, named: Limits, clock: Clock) -> None:
        if os.name != "posix":
            raise ValueError("cache_dir needs Linux or macOS")
        self.folder = folder = Folder(cache_dir, clock)
        self.clock = clock
        self._root = os.fsencode(folder.root)
        self.lock_file = LockFile(folder)
        self._write_failure = errno.EIO, ""  # The latest. Not the error, whose traceback holds buffers.
        try:
            folder.prepare()
        except (FileExistsError, NotADirectoryError):
            raise ValueError(f"Bad value for cache_dir: {cache_dir!r} is not a folder") from None
        except OSError as error:
            folder.report(error)
        self._ledger = Ledger(folder, self.lock_file)
        self.limits = FolderLimits(folder, self._ledger, named)
        self.space = Space(folder, self.lock_file, self._ledger, self.limits.follow)
        self.claims = Claims(folder, self.lock_file, self.space.has_room_for_claim)
        self.pins = Pins(folder, functools.partial(_set_aside, weakref.proxy(self)))
        self._pruner = Periodic(self.prune, clock)
        self._pruner.start()

    @property
    def limit(self) -> float:
        return self.space.budget.limit

    def size(self) -> int:
        """The bytes that all processes have in the folder."""
        return self._ledger.peek()

    def cost(self, length: int) -> int:
        """What a file with that many cached bytes takes of the limit."""
        return self.folder.cost(length + trailer_bytes(length))

    def cost_of_copy(self, length: int) -> int:
        """The same for a local copy, with its trailer and its saved stat."""
        return self.folder.cost(length) + self.folder.cost(trailer_bytes(length)) + self.cost(1)

    def prune(self) -> None:
        try:
            self.space.follow_limit()
            self.space.prune(self.limits.max_age)
        except FileNotFoundError:
            pass  # The folder is being deleted, which its next writer reports.
        except OSError as error:
            self.folder.report(error)

    def is_present(self, *names: str) -> bool:
        """Whether there is a file of any of these names, in whatever version or state."""
        path = self.folder.path
        for name in names:
            if os.access(path(name), os.F_OK):
                return True
        return self.folder.has_probation() and any(
            os.access(path(name, PROBATION), os.F_OK) for name in names
        )

    def preload(self, name: str) -> bool:
        """Like `is_present`. The system reads ahead only within a file, so it is told of the next ones."""
        for directory in (name[0], PROBATION):
            with contextlib.suppress(OSError):
                descriptor = open_file(self.folder.path(name, directory))
                try:
                    load_ahead(descriptor)
                    return True
                finally:
                    os.close(descriptor)
        return False

    def read(
        self, name: str, identity: bytes, use: Callable[[Trailer], T], *, renew: bool = False
    ) -> T | None:
        """What `use` makes of the file, if that is there, sound and of this identity. It counts as a use.

        To `renew` is to count it as fetched now, and to end its probation.
        """
        for directory in (name[0], PROBATION):
            path, descriptor = self.folder.path(name, directory), -1
            if not exists(path):
                continue
            try:
                descriptor = open_file(path)
                return self._read(descriptor, path, identity, use, renew=renew)
            except OSError as error:
                if descriptor >= 0 or not isinstance(error, FileNotFoundError):
                    self._discard(path, error)
            finally:
                if descriptor >= 0:
                    os.close(descriptor)
        return None

    def read_pages(self, name: str, identity: bytes, start: int, end: int, seal: bytes = b"") -> bytes | None:
        """A quicker `read` of whole pages of a block. It may miss what `read` finds, or finds damaged."""
        if not engine.IS_USED:
            return self.read(name, identity, lambda trailer: trailer._replace(seal=seal).pages(start, end))
        files = ((self.folder.path(name), None),)
        hit = engine.native.read_pages(files, identity, start, end - start, self.terms())
        return hit[0] if hit and (not seal or fits_seal(seal, start, hit[1])) else None

    def read_short(self, name: str, identity: bytes) -> bytes | None:
        """`read_pages` of all of a file of one page, for which the engine has a yet quicker way."""
        return engine.native.read_short(self._root + f"/{name[0]}/{name}".encode(), identity, self.terms())

    def terms(self) -> tuple[int, float, int]:
        """For the engine: whose files it may serve, how old they may be, and the time of their use."""
        used_at = time.time_ns()
        now = used_at / 1e9 if self.clock is SYSTEM_CLOCK else self.clock.now_seconds()
        return self.folder.user, now - self.limits.max_age, used_at

    def touch(self, descriptor: int, status: os.stat_result, *, renew: bool) -> None:
        fetched_at = int(self.clock.now_seconds() * 1e9) if renew else status.st_mtime_ns
        os.utime(descriptor, ns=(time.time_ns(), fetched_at))

    def store(self, name: str, identity: bytes, start: int, data: memoryview, *, is_wanted: bool) -> bool:
        span = range(start, start + len(data))
        with contextlib.closing(BlockWriter(self, name, identity, span, is_wanted=is_wanted)) as writer:
            writer.add(data)
        return writer.is_kept

    def remove(self, name: str) -> None:
        for directory in (name[0], PROBATION):
            with contextlib.suppress(OSError):
                if os.access(path := self.folder.path(name, directory), os.F_OK):
                    self.space.remove(path)

    def load_record(self, key: Hashable, *, renew: bool) -> bytes | None:
        """A record is a little metadata, such as a saved stat or listing."""
        identity = digest_of(key)
        name = f"{identity.hex()}.facts"
        if engine.IS_USED and not renew and (data := self.read_short(name, identity)):
            return data
        if not exists(self.folder.path(name)):  # As for most names. No record goes on probation.
            return None
        return self.read(name, identity, lambda trailer: trailer.pages(0, trailer.length), renew=renew)

    def record_path(self, key: Hashable) -> bytes:
        """For one who often looks for a record that is seldom there."""
        name = digest_of(key).hex()
        return self._root + f"/{name[0]}/{name}.facts".encode()

    def save_record(self, key: Hashable, data: bytes | None) -> None:
        identity = digest_of(key)
        name = f"{identity.hex()}.facts"
        if data is None:
            self.remove(name)
        else:
            self.store(name, identity, 0, memoryview(data), is_wanted=True)

    def uncached_copy(
        self, base_name: str, chunks: Iterable[memoryview], holding: contextlib.ExitStack
    ) -> str:
        """The path of a file with these bytes, which is deleted when `holding` closes."""
        file = holding.enter_context(contextlib.closing(TempFile(self, extension_of(base_name))))
        for chunk in chunks:
            file.append(chunk)
        file.make_read_only()
        file.close_descriptor()
        return file.path

    def watch_writes(self) -> Callable[[], None]:
        """A function that raises if, since this call, bytes that the user wants on disk were not written."""
        before = self._write_failure

        def check() -> None:
            if (latest := self._write_failure) is not before:
                code, cause = latest
                raise os_error(code, self.folder.cache_dir, f"cache_dir cannot be written to: {cause}")

        return check

    def note_write_failure(self, error: OSError) -> None:
        code = None if error.errno in (errno.ENOENT, errno.EEXIST) else error.errno  # Not news of the object.
        self._write_failure = code or errno.EIO, error.strerror or str(error)

    def _read(
        self, descriptor: int, path: str, identity: bytes, use: Callable[[Trailer], T], *, renew: bool
    ) -> T | None:
        status, now = os.fstat(descriptor), self.clock.now_seconds()
        if status.st_uid != self.folder.user or not stat.S_ISREG(status.st_mode):
            raise Damaged(path)
        if now - status.st_mtime > self.limits.max_age:
            return None
        trailer = Trailer.read(descriptor, status.st_size, path)
        if trailer.identity != identity:
            return None
        result = use(trailer)
        with contextlib.suppress(OSError):  # A disk that has turned read-only still serves.
            self.touch(descriptor, status, renew=renew)
            if renew and path != (lasting := self.folder.path(name := os.path.basename(path))):
                self.folder.make_directory(name[0])
                os.rename(path, lasting)
        return result

    def _discard(self, path: str, error: OSError) -> None:
        self.folder.report(error)
        if isinstance(error, Damaged):
            with contextlib.suppress(OSError):
                self.space.remove(path)


def _set_aside(tier: DiskTier, size: int, holding: contextlib.ExitStack) -> None:
    """An empty temporary file stands for the bytes, so that a count keeps them in the ledger."""
    file = holding.enter_context(contextlib.closing(TempFile(tier)))
    file.count(size)
    file.close_descriptor()


class BlockWriter:
    """Writes a `span` of an object and its trailer as the bytes arrive. A failure only drops the file."""

    def __init__(self, tier: DiskTier, name: str, identity: bytes, span: range, *, is_wanted: bool) -> None:
        self.span = span
        self.position = span.start
        self.is_kept = True
        self._tier = tier
        self._file = TempFile(tier)
        self._name = name
        self._identity = identity
        self._is_wanted = is_wanted  # The user asked for it to be on disk, so it skips probation.
        self._sums = b""

    @property
    def is_complete(self) -> bool:
        return self.position == self.span.stop

    def add(self, data: memoryview) -> None:
        """Take the next bytes, which are whole pages unless they are the last."""
        start, self.position = self.position, self.position + len(data)
        if self.is_kept:
            try:
                self._write(start, data)
            except NoRoom:
                self.is_kept = False
            except OSError as error:
                self.is_kept = False
                if self._is_wanted:
                    self._tier.note_write_failure(error)
                self._tier.folder.report(error)

    def close(self) -> None:
        self._file.close()

    def _write(self, start: int, data: memoryview) -> None:
        length = len(self.span)
        if start == self.span.start:
            make_room = self._file.count if self.is_complete else self._file.reserve
            make_room(length + trailer_bytes(length), None if self._is_wanted else (self._identity, start))
        self._sums += page_sums(self._identity, start, data)
        if self.is_complete:
            self._file.append(data, self._sums + footer(self._name, self._identity, self.span.start, length))
            self._file.publish(self._name, self._tier.clock.now_seconds())
        else:
            self._file.append(data)


class TempFile:
    """A file on its way into the cache. It is made at its first `reserve` or `append`."""

    def __init__(self, tier: DiskTier, extension: str = "") -> None:
        self.path = ""
        self.size = 0
        self._descriptor = -1
        self._folder, self._lock_file, self._space = tier.folder, tier.lock_file, tier.space
        self._extension = extension
        self._reserved = 0
        self._counted = self._length = 0
        self._is_on_probation = False
        self._process = os.getpid()

    def reserve(self, size: int, block: BlockId | None = None) -> None:
        """Make room to grow to `size`, by no more than the first time. A `block` may go on probation."""
        self.count(size, block)
        if size > self._length:
            # So its size tells others what the ledger holds, and XFS sets nothing aside for it to grow into.
            os.ftruncate(self._descriptor, size)
            self._length = size

    def count(self, size: int, block: BlockId | None = None) -> None:
        """Like `reserve`, but the file stays as it is. That will do for one that is written at once."""
        more = self._folder.cost(size) - self._reserved
        if not self.path:  # Before its bytes enter the ledger, so that a count knows of them.
            self._space.get_ready(more)
            try:
                self._create(more)
            except ABSENT as error:
                self._lock_file.recover(error)
                self._create(more)
        if more > 0:
            self._is_on_probation = self._space.reserve(more, block)
            self._reserved += more
        self._counted = size

    def append(self, *parts: bytes | memoryview) -> None:
        size = self.size + sum(map(len, parts))
        if size > self._counted or not self.path:
            self.reserve(size)
        write_all(self._descriptor, *parts)
        self.size = size
        self._lock_file.progress_at = time.monotonic()

    def make_read_only(self) -> None:
        self.append()  # An empty object has had no chunk to make its file.
        os.fchmod(self._descriptor, 0o400)

    def publish(self, name: str, fetched_at: float) -> str:
        """Replace any file of that name. It is not synced: what a power cut spoils fails its checksum."""
        directory = PROBATION if self._is_on_probation else name[0]
        path = self._folder.path(name, directory)
        os.utime(self._descriptor, ns=(time.time_ns(), int(fetched_at * 1e9)))
        for other in (name[0], PROBATION):
            if exists(older := self._folder.path(name, other)):
                self._space.remove(older)
        # A rename could replace another process's copy, whose bytes would then stay in the ledger.
        with contextlib.suppress(FileExistsError):
            try:
                os.link(self.path, path)
            except ABSENT:
                self._folder.make_directory(directory)
                os.link(self.path, path)
            self._reserved = 0
        return path

    def close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        with contextlib.suppress(OSError):
            if descriptor >= 0:
                os.close(descriptor)

    def close(self) -> None:
        self.close_descriptor()
        path, self.path = self.path, ""
        if path and self._process == os.getpid():
            with contextlib.suppress(OSError):
                if self._reserved:
                    self._space.remove(path, reserved=self._reserved)
                else:
                    os.unlink(path)

    def _create(self, step: int) -> None:
        self.path = self._lock_file.temporary_path(step, self._extension)
        self._descriptor = open_file(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
