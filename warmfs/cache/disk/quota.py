"""How much the folder may hold, and how much it holds. Each is a small file that all processes share.

`FolderLimits` follows the size and age that the last process named. `Ledger` adds up the bytes without a
lock, since each process writes only the row of its own lock file, and now and then corrects the sum by
counting the files.
"""

import contextlib
import math
import os
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from xxhash import xxh3_64_digest

from warmfs.cache.disk.folder import (
    Damaged,
    File,
    Folder,
    OpenFile,
    clear_directory,
    exists,
    unlink_if_there,
    write_all,
)
from warmfs.cache.disk.locks import MAX_WRITERS, LockFile
from warmfs.errors import logger
from warmfs.options import size_text
from warmfs.runtime import forks
from warmfs.runtime.interpreter import RLock

MIN_LIMIT = 4096  # A smaller one has lost its unit, and must not empty the folder.

_DEFAULT_BYTES, _DEFAULT_AGE = 10 * 2**30, 7 * 86400
_LIMITS = struct.Struct("<2d")
_UNNAMED = -1.0
_READS = 4  # A read can see half of another process's write.

_ROW = struct.Struct("<3q")  # Two numbers, and a third that brings `a + 3 * b + c` to _CHECK.
_CHECK = 0x7761726D6673
_BASE_ROW, _TIMES_ROW, _FIRST_WRITER_ROW = 0, 1, 2
_ROWS = _FIRST_WRITER_ROW + MAX_WRITERS
_UNCOUNTED = -1
_LONG_AGO = -(2**40)
_BLANK_ROW = _ROW.pack(0, 0, _CHECK)
# Lock files are taken from the first, so on most machines the rest need no adding up.
_BLANK_RESTS = {rows: _BLANK_ROW * (_ROWS - rows) for rows in (12, 48, _ROWS)}
LEDGER_BYTES = _ROWS * _ROW.size

_ATTEMPTS = 3
_COUNT_SECONDS = 86_400
# These two space the counts out, so that they take a small share of the time.
_SECONDS_PER_FILE = 0.001
_REST_FACTOR = 50


class Limits(NamedTuple):
    """A limit that nobody has named is None."""

    size: float | None = None
    age: float | None = None

    def over(self, other: "Limits") -> "Limits":
        return Limits(*(theirs if ours is None else ours for ours, theirs in zip(self, other, strict=True)))

    @property
    def max_bytes(self) -> float:
        return _DEFAULT_BYTES if self.size is None else self.size

    @property
    def max_age(self) -> float:
        return _DEFAULT_AGE if self.age is None else self.age


_NONE_NAMED = Limits()


class FolderLimits:
    """This process's view of the folder's limits. What it last knew outlasts the loss of their file."""

    def __init__(self, folder: Folder, ledger: "Ledger", named: Limits) -> None:
        self._folder = folder
        self._path = f"{folder.root}/limits"
        self._ledger = ledger
        self._known = Limits()
        self.max_age = self._known.max_age  # Not a property, since every hit asks for it.
        self._written_at: int | None = None
        self._private_size: float | None = None  # Holds for this process alone.
        if named.max_bytes < MIN_LIMIT:
            message = "cache_dir_bytes is %d bytes, which holds nothing; give a unit, as in 10GiB"
            logger.warning(message, named.size)
            self._private_size, named = named.size, Limits(age=named.age)
        self._named = named
        self.impose()

    def impose(self) -> None:
        """Make the limits that this process names the folder's."""
        self.follow(False)
        before, held = self._known, self._ledger.peek()
        limits = self._named.over(before)
        if limits.size is None and held > limits.max_bytes:
            # The folder was filled under a higher limit, of which there is no record.
            limits = limits._replace(size=_needed_for(held))
        if limits != before:
            self._warn_if_lower(before, limits, held)
            self._known, self.max_age = limits, limits.max_age
            self._write()

    def follow(self, is_writing: bool) -> float:
        """Take in what others have named, which mostly costs one system call. Returns the size."""
        if self._known == _NONE_NAMED and not exists(self._path):
            return self._private_size or _DEFAULT_BYTES
        try:
            written_at = os.lstat(self._path).st_mtime_ns
        except OSError:
            written_at = None
        if written_at is None or written_at != self._written_at:
            found = Limits() if written_at is None else self._read()
            self._known = known = found.over(self._known)
            self.max_age = known.max_age
            if found == known != _NONE_NAMED:
                self._written_at = written_at
            elif found != known and is_writing:  # At other times the user may be deleting the folder.
                self._write()
        return self._private_size or self._known.max_bytes

    def _warn_if_lower(self, before: Limits, after: Limits, held: int) -> None:
        if after.size != before.size and after.max_bytes < (before.size or held):
            log = logger.warning if held and _needed_for(held) > after.max_bytes else logger.info
            log(
                "cache_dir_bytes shrinks the disk cache in %r%s to %s, for all processes. It holds %s, "
                "and what does not fit is deleted.",
                self._folder.cache_dir,
                f" from {_size_text(before.size)}" if before.size else "",
                *map(_size_text, (after.max_bytes, held)),
            )
        if after.max_age < before.max_age and held:
            logger.warning(
                "cache_dir_max_age for the disk cache in %r falls from %g to %g seconds, for all processes. "
                "What is older is deleted.",
                *(self._folder.cache_dir, before.max_age, after.max_age),
            )

    def _read(self) -> Limits:
        try:
            return read_limits(self._folder)
        except OSError as error:
            self._folder.report(error)
            if isinstance(error, Damaged):
                with contextlib.suppress(OSError):
                    unlink_if_there(self._path)
            return Limits()

    def _write(self) -> None:
        fields = _LIMITS.pack(*(_UNNAMED if each is None else each for each in self._known))
        try:
            self._folder.prepare()
            with OpenFile(self._path, os.O_RDWR | os.O_CREAT) as descriptor:
                os.pwrite(descriptor, fields + xxh3_64_digest(fields), 0)
                os.utime(descriptor, ns=(time.time_ns(),) * 2)  # The system's own stamp is too coarse.
        except OSError as error:
            self._folder.report(error)


class Balance(NamedTuple):
    base: int  # The correction that the last count of the files called for.
    file_count: int  # At that count.
    oldest: int  # No file was fetched before this second.
    counted_at: int
    added: int
    removed: int

    @property
    def total(self) -> int:
        return self.base + self.added - self.removed

    @property
    def is_counted(self) -> bool:
        return self.file_count != _UNCOUNTED


class Ledger:
    """The bytes that the folder holds. Its file is opened for each use, since another may replace it."""

    def __init__(self, folder: Folder, lock_file: LockFile) -> None:
        self._folder = folder
        self._lock_file = lock_file
        self._path = f"{folder.root}/ledger"
        self._next_recount = -math.inf
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._lock = RLock()  # Guards this process's row.
        self._replacing = RLock()  # Lets one thread at a time make a new file.

    def exists(self) -> bool:
        return os.path.lexists(self._path)

    def peek(self) -> int:
        """The total, or 0 if there is no sound ledger."""
        with contextlib.suppress(OSError), self._open() as file:
            return max(self._read_balance(file).total, 0)
        return 0

    def add(self, cost: int) -> Balance:
        for _ in range(_ATTEMPTS):
            try:
                with self._open() as file:
                    self._enter(file, added=cost)
                    balance = self._read_balance(file)
                return balance if balance.is_counted else self.balance()
            except (FileNotFoundError, Damaged) as error:
                self._replace(error)
        raise Damaged(self._path)

    def subtract(self, cost: int) -> None:
        with contextlib.suppress(OSError), self._open() as file:  # A count makes up for a failure.
            self._enter(file, removed=cost)

    def balance(self) -> Balance:
        """A ledger that is missing or damaged is made anew. In a large folder, the pruner counts for it."""
        for _ in range(_ATTEMPTS):
            try:
                with self._open() as file:
                    balance = self._read_balance(file)
                    is_new = not balance.is_counted and balance.oldest != _LONG_AGO
                    if is_new and not self._folder.has_few_files():
                        _write_row(file, _TIMES_ROW, _LONG_AGO, balance.counted_at)
                        balance = balance._replace(oldest=_LONG_AGO)
                if balance.is_counted or balance.oldest == _LONG_AGO:
                    return balance
                self.count()
            except (FileNotFoundError, Damaged) as error:
                self._replace(error)
        raise Damaged(self._path)

    def is_count_due(self, max_age: float) -> bool:
        balance, now = self.balance(), self._folder.clock.now_seconds()
        waited = now - balance.counted_at
        is_due = balance.oldest == _LONG_AGO or now - balance.oldest > max_age or waited > _COUNT_SECONDS
        return waited < 0 or (is_due and waited >= int(balance.file_count * _SECONDS_PER_FILE))

    def ask_for_count(self) -> None:
        counted_at = self.balance().counted_at
        with self._open() as file:
            _write_row(file, _TIMES_ROW, _LONG_AGO, counted_at)

    def recount(self) -> float:
        """The total, after a count if that is quick and takes a small share of the real time."""
        if (started := time.monotonic()) >= self._next_recount:
            self._next_recount = started + 1  # Other threads need not count too.
            if self._folder.has_few_files():
                self.count()
            else:
                self.ask_for_count()
            self._next_recount = started + (time.monotonic() - started) * _REST_FACTOR
        balance = self.balance()
        return balance.total if balance.is_counted else math.inf

    def count(self, expire: Callable[[File], bool] = lambda file: False) -> None:
        """Correct the total by the files. `expire` may delete each, and says whether it has."""
        started, lock_file = math.floor(self._folder.clock.now_seconds()), self._lock_file
        with self._open() as file:
            before = self._read_balance(file)
            _write_row(file, _TIMES_ROW, before.oldest, started)  # So that other pruners do not begin one.
            reserved = lock_file.most_reserved()
            # Room is given only by a ledger that has been counted, so these had theirs from an earlier one.
            inherited = sum(map(lock_file.least_reserved, lock_file.temporaries()))
            oldest, counted, file_count = started, 0, 0
            for cached in self._folder.all_files():
                if not expire(cached):
                    counted += self._folder.cost(cached.status.st_size)
                    oldest, file_count = min(oldest, math.floor(cached.status.st_mtime)), file_count + 1
            reserved = lock_file.most_reserved() | reserved  # Now with the deletions that hid files from us.
            after = self._read_balance(file)
            # The count may have missed any change that was made meanwhile.
            least = counted - (after.removed - before.removed)
            most = counted + sum(reserved.values()) + (after.added - before.added)
            if after.is_counted:
                total = min(max(after.total, least), most)
            elif after.oldest == _LONG_AGO:  # Writers have not waited for this count.
                total = most
            else:  # A new ledger holds only the temporary files that were begun since it was made.
                total = after.total + counted + inherited
            _write_row(file, _BASE_ROW, total - after.added + after.removed, file_count)
            _write_row(file, _TIMES_ROW, oldest, started)

    def _open(self) -> OpenFile:
        return OpenFile(self._path, os.O_RDWR)

    def _read(self, file: int, offset: int, size: int) -> bytes:
        try:
            return os.pread(file, size, offset)
        except OSError:
            raise Damaged(self._path) from None

    def _read_balance(self, file: int) -> Balance:
        for _ in range(_READS):
            table = self._read(file, 0, LEDGER_BYTES + 1)
            if len(table) != LEDGER_BYTES:
                break
            rows = next(rows for rows, rest in _BLANK_RESTS.items() if table.endswith(rest))
            words = struct.unpack_from(f"<{3 * rows}q", table)
            added, removed = sum(words[6::3]), sum(words[7::3])
            base, file_count, _, oldest, counted_at = words[:5]
            firsts, seconds = added + base + oldest, removed + file_count + counted_at
            if firsts + 3 * seconds + sum(words[2::3]) == rows * _CHECK:
                return Balance(base, file_count, oldest, counted_at, added, removed)
        raise Damaged(self._path)

    def _enter(self, file: int, *, added: int = 0, removed: int = 0) -> None:
        row = _FIRST_WRITER_ROW + self._lock_file.number()
        with self._lock:
            found = self._read(file, row * _ROW.size, _ROW.size)
            was_added, was_removed, check = _ROW.unpack(found.ljust(_ROW.size, b"\0"))
            if was_added + 3 * was_removed + check != _CHECK:
                raise Damaged(self._path)
            _write_row(file, row, was_added + added, was_removed + removed)

    def _replace(self, error: OSError) -> None:
        with self._replacing:
            with contextlib.suppress(FileNotFoundError, Damaged), self._open() as file:
                self._read_balance(file)
                return  # Another thread or process has seen to it.
            is_trouble = isinstance(error, Damaged) or self._folder.was_used()
            self._lock_file.confirm()
            temporary = self._lock_file.temporary_path(0)
            try:
                with OpenFile(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                    write_all(file, _row(0, _UNCOUNTED) + _BLANK_ROW * (_ROWS - 1))
                clear_directory(self._path)
                (os.rename if isinstance(error, Damaged) else os.link)(temporary, self._path)
                if is_trouble:
                    self._folder.report(error)
            except FileExistsError:
                pass  # Another process was first.
            finally:
                unlink_if_there(temporary)


def read_limits(folder: Folder) -> Limits:
    try:
        file = OpenFile(path := f"{folder.root}/limits")
    except FileNotFoundError:
        return Limits()
    with file as descriptor, contextlib.suppress(OSError):  # Reading fails if it is no plain file.
        for _ in range(_READS):
            if not (record := os.pread(descriptor, 64, 0)):
                return Limits()  # It is being made.
            if record[_LIMITS.size :] == xxh3_64_digest(record[: _LIMITS.size]):
                size, age = _LIMITS.unpack_from(record)
                size = size if math.isinf(size) else int(size)
                return Limits(*(None if each == _UNNAMED else each for each in (size, age)))
    raise Damaged(path)


def _row(first: int, second: int) -> bytes:
    return _ROW.pack(first, second, _CHECK - first - 3 * second)


def _write_row(file: int, row: int, first: int, second: int) -> None:
    os.pwrite(file, _row(first, second), row * _ROW.size)


def _needed_for(held: int) -> int:
    """A limit that has room for so many cached bytes, with any overhead."""
    return held + held // 16 + 256 * 1024


def _size_text(size: float) -> str:
    return "no limit" if math.isinf(size) else size_text(size)
