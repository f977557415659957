"""Whether a target holds the bytes of its source. No answer depends on which clock is ahead.

Files of one size are equal if neither has changed since they were last known to be. A `Record` remembers
their versions for that, and a download carries its source's version in its `stamp`. Both only save time:
without them the checksums are compared, or else the bytes.
"""

import contextlib
import errno
import hashlib
import os
import re
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Self

from warmfs.client.namespace.inventory import as_bytes
from warmfs.client.read.ranges import Policy, read_bytes
from warmfs.client.read.versions import REQUEST_BYTES, ObjectVersion
from warmfs.client.session import Session
from warmfs.errors import ObjectChangedError, logger, os_error
from warmfs.options import MIB
from warmfs.runtime.interpreter import shared_view
from warmfs.runtime.parallel import both
from warmfs.stores.base import Entry, SupportsChecksums, is_private
from warmfs.stores.checksums import Checksum, tally_for
from warmfs.stores.local.files import changed_at, set_time

_S3_ETAG = re.compile(r"[0-9a-f]{32}(-\d+)?")  # A digest of the content, or else random.
_COARSEST_TICK_SECONDS = 2  # FAT's.
_MICROSECONDS = 10**6
_SAVE_SECONDS = 1.0  # A killed run has this much to work out again.
_MOST_RECORDS, _MOST_BYTES = 256, 1024 * MIB  # Of all records together.
_CHANGE_TICK_NANOSECONDS = 50 * 10**6  # Coarse enough to foresee the one in which a time will be set.
_UNCACHED = Policy(uses_ram=False, uses_disk=False, is_verified=False)


class Record:
    """The versions at which each file of one source and one target were last equal. Use it as a context.

    It is an SQLite file in the user's cache folder. If that cannot be used, nothing is remembered.
    """

    def __init__(self, source: str, target: str, *, is_read_only: bool) -> None:
        import sqlite3  # Only the command needs it.

        cache = os.environ.get("XDG_CACHE_HOME", "")
        folder = os.path.join(
            cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "warmfs-sync"
        )
        name = hashlib.sha256(as_bytes(f"{source}\0{target}")).hexdigest()[:32]
        self._path = os.path.join(folder, f"{name}.sqlite")
        self._errors = OSError, sqlite3.Error
        self._is_read_only = is_read_only
        self._database: sqlite3.Connection | None = None
        self._save_at = time.monotonic() + _SAVE_SECONDS
        if not os.path.isabs(folder) or (is_read_only and not os.path.exists(self._path)):
            return
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            if (
                hasattr(os, "geteuid") and os.stat(folder).st_uid != os.geteuid()
            ):  # Its owner could forge them.
                raise os_error(errno.EACCES, folder, "It is another user's")
            if not is_read_only:
                os.chmod(folder, 0o700)
                Path(self._path).touch(0o600)
                _prune(Path(folder), spared=self._path)
            self._database = database = sqlite3.connect(self._path, timeout=0)
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # Or each lookup would lock the file anew.
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE IF NOT EXISTS equal (path PRIMARY KEY, versions) WITHOUT ROWID")
        except self._errors as error:
            self._give_up(error)

    def is_equal(self, path: str, source: Entry, target: Entry) -> bool | None:
        """None if there is no record of the file."""
        row = self._execute("SELECT versions FROM equal WHERE path = ?", as_bytes(path))
        return None if row is None else row[0] == as_bytes(f"{source.version}\n{target.version}")

    def note(self, path: str, source: Entry, target: Entry) -> None:
        """Call when the two are equal."""
        if not self._is_read_only:
            versions = (
                f"{source.version}\n{target.version}" if _is_settled(source) and _is_settled(target) else ""
            )
            self._execute("REPLACE INTO equal VALUES (?, ?)", as_bytes(path), as_bytes(versions))
            if time.monotonic() > self._save_at:
                self._save()

    def keep_only(self, most: int, is_wanted: Callable[[str], object]) -> None:
        """If there are notes on more than `most` files, drop those that are not wanted."""
        if not self._is_read_only and self._execute(f"SELECT path FROM equal LIMIT 1 OFFSET {most}"):
            assert self._database
            self._database.create_function(
                "is_wanted", 1, lambda path: bool(is_wanted(path.decode("utf-8", "surrogatepass")))
            )
            self._execute("DELETE FROM equal WHERE NOT is_wanted(path)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._save()
        if self._database:
            self._database.close()

    def _save(self) -> None:
        self._save_at = time.monotonic() + _SAVE_SECONDS
        if self._database and self._database.in_transaction:
            self._execute("COMMIT")

    def _execute(self, statement: str, *values: bytes) -> tuple[bytes] | None:
        try:
            return self._database.execute(statement, values).fetchone() if self._database else None
        except self._errors as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        logger.info("Without %r, files of equal size are compared by content: %s", self._path, error)
        if self._database:
            self._database.close()
        self._database = None
        if getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            with contextlib.suppress(OSError):
                os.unlink(self._path)


def _prune(folder: Path, spared: str) -> None:
    """Delete the records that were used longest ago. A run that has one open loses only its notes."""
    with contextlib.suppress(FileNotFoundError):  # Another run is at it.
        found = {path: path.stat() for path in folder.glob("*.sqlite*") if not str(path).startswith(spared)}
        size = 0
        for count, path in enumerate(sorted(found, key=lambda path: -found[path].st_mtime), 1):
            size += found[path].st_size
            if count >= _MOST_RECORDS or size > _MOST_BYTES:
                path.unlink()


def _is_settled(entry: Entry) -> bool:
    """Whether the next change must give another version. On a coarse disk, one within the tick does not."""
    is_coarse = bool(entry.mode) and entry.mtime is not None and entry.mtime % 1 == 0
    is_in_tick = is_coarse and abs(time.time() - (entry.mtime or 0)) <= _COARSEST_TICK_SECONDS
    return bool(entry.version) and not is_private(entry.version) and not is_in_tick


def stamp(source: Entry, path: str) -> Entry:
    """Give a local copy its time, and return it as it is then."""
    for _ in range(2):  # The tick may end meanwhile.
        wanted = _stamp(source, time.time_ns())
        target = set_time(path, wanted)
        if wanted is None or has_stamp(source, target):
            break
    return target


def has_stamp(source: Entry, target: Entry) -> bool:
    """For a local target."""
    return round((target.mtime or 0) * _MICROSECONDS) == _stamp(source, changed_at(target))


def _stamp(source: Entry, changed: int) -> int | None:
    """In microseconds: the source's second, and a digest of its version and of the copy's `ctime`.

    Whoever edits the copy can put its `mtime` back, but not its `ctime`.
    """
    if source.mtime is None or not _is_settled(source):
        return None
    digest = zlib.crc32(as_bytes(f"{source.version}\n{changed // _CHANGE_TICK_NANOSECONDS}"))
    return int(source.mtime) * _MICROSECONDS + digest % (_MICROSECONDS - 1) + 1


def has_same_etag(source: Entry, target: Entry) -> bool:
    """Only for buckets. Other stores' versions may be made of a size and a time."""
    return source.version == target.version and bool(_S3_ETAG.fullmatch(source.version))


async def has_same_content(source: Session, one: Entry, target: Session, other: Entry) -> bool:
    """For files of one size. A side that states a checksum is not read."""
    if one.is_streamed or other.is_streamed:
        return False
    ours, theirs = ObjectVersion(source, one), ObjectVersion(target, other)
    try:
        first, second = await both(lambda: _stated(ours), lambda: _stated(theirs))
        if first and second and (first.algorithm, first.part_size) == (second.algorithm, second.part_size):
            return first.digest == second.digest
        if second:
            return await _has_checksum(ours, second)
        return await _has_checksum(theirs, first) if first else await _has_same_bytes(ours, theirs)
    except (ObjectChangedError, FileNotFoundError, PermissionError):  # A copy will do, or say what is wrong.
        return False


async def _stated(version: ObjectVersion) -> Checksum | None:
    session, entry = version.session, version.entry
    if not isinstance(session.store, SupportsChecksums):
        return None
    checksum = session.verifier.usable(await session.store.checksum(entry.name, entry))
    return None if checksum and checksum.recompute else checksum  # It may be that of earlier content.


async def _has_checksum(version: ObjectVersion, checksum: Checksum) -> bool:
    tally = tally_for(checksum)
    for start in range(0, version.size, REQUEST_BYTES):
        await tally.add(start, shared_view(await _read(version, start)))
    return tally.digest() == checksum.digest


async def _has_same_bytes(one: ObjectVersion, other: ObjectVersion) -> bool:
    for start in range(0, one.size, REQUEST_BYTES):
        if await _read(one, start) != await _read(other, start):
            return False
    return True


async def _read(version: ObjectVersion, start: int) -> bytes:
    return (await read_bytes(version, [slice(start, start + REQUEST_BYTES)], _UNCACHED))[0]
