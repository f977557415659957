"""Whether a target holds the bytes of its source. No answer depends on which clock is ahead.

Files of one size are equal if neither has changed since they were last known to be. A `Record` remembers
their versions for that, and a download carries its source's version in its `stamp`. Both only save time:
without them the checksums are compared, or else the bytes.
"""

import contextlib
import hashlib
import os
import re
import time
import zlib
from typing import TYPE_CHECKING, Self

from warmfs.client.namespace.inventory import as_bytes
from warmfs.client.read.ranges import Policy, read_bytes
from warmfs.client.read.versions import REQUEST_BYTES, ObjectVersion
from warmfs.client.session import Session
from warmfs.errors import ObjectChangedError, logger
from warmfs.runtime.interpreter import shared_view
from warmfs.runtime.parallel import both
from warmfs.stores.base import Entry, SupportsChecksums, is_private
from warmfs.stores.checksums import Checksum, tally_for

if TYPE_CHECKING:
    pass

_S3_ETAG = re.compile(r"[0-9a-f]{32}(-\d+)?")  # A digest of the content, or else random.
_COARSEST_TICK_SECONDS = 2  # FAT's.
_MICROSECONDS = 10**6
_SAVE_SECONDS = 1.0  # A killed run has this much to work out again.
_UNCACHED = Policy(uses_ram=False, uses_disk=False, is_verified=False)


class Record:
    """The versions at which each file of one source and one target were last equal. Use it as a context.

    It is an SQLite file in the user's cache folder. If that cannot be used, nothing is remembered.
    """

    def __init__(self, source: str, target: str, *, is_read_only: bool) -> None:
        import sqlite3  # Only the command needs it.

        folder = os.path.join(
            os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "warmfs-sync"
        )
        name = hashlib.sha256(as_bytes(f"{source}\0{target}")).hexdigest()[:32]
        self._path = os.path.join(folder, f"{name}.sqlite")
        self._errors = OSError, sqlite3.Error
        self._is_read_only = is_read_only
        self._database: sqlite3.Connection | None = None
        self._save_at = time.monotonic() + _SAVE_SECONDS
        if is_read_only and not os.path.exists(self._path):
            return
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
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

    def forget(self, path: str) -> None:
        self._execute("DELETE FROM equal WHERE path = ?", as_bytes(path))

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


def _is_settled(entry: Entry) -> bool:
    """Whether the next change must give another version. On a coarse disk, one within the tick does not."""
    is_coarse = bool(entry.mode) and entry.mtime is not None and entry.mtime % 1 == 0
    is_in_tick = is_coarse and abs(time.time() - (entry.mtime or 0)) <= _COARSEST_TICK_SECONDS
    return bool(entry.version) and not is_private(entry.version) and not is_in_tick


def stamp(source: Entry) -> int | None:
    """The time for a local copy, in microseconds: its source's second, and a digest of the version."""
    if source.mtime is None or not _is_settled(source):
        return None
    return int(source.mtime) * _MICROSECONDS + zlib.crc32(as_bytes(source.version)) % (_MICROSECONDS - 1) + 1


def has_stamp(source: Entry, target: Entry) -> bool:
    return target.mtime is not None and round(target.mtime * _MICROSECONDS) == stamp(source)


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
    return session.verifier.usable(await session.store.checksum(entry.name, entry))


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
