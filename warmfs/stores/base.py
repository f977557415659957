"""The interface between the client and a storage service.

A store subclasses `Store`, and needs only its six abstract methods to be correct and complete. Whatever
else its service can do, it offers by also inheriting a `Supports...` class, which callers test for with
`isinstance`. These are plain classes, since that test is slow for a `Protocol` or an `ABC`. Directory rules,
read-ahead, parallelism and caching are written once, above the store. For a blocking SDK, see `blocking`.

A name is a path without scheme or trailing slash, such as `bucket/a/b` or `/tmp/a`. A prefix is any start
of a name. Stores are safe to share between threads and across a fork, and raise only what `errors` lists.
"""

import errno
import os
import re
import uuid
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from glob import has_magic
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from warmfs.errors import object_changed, os_error
from warmfs.options import GIB, MIB
from warmfs.runtime.buffers import OnLanded, Target
from warmfs.stores.checksums import Checksum

UNKNOWN_SIZE = -1  # Only a streamed entry may have it.
ENDLESS = 2**63  # The end of a range that runs to the end of the object.

# Stores send empty pages while they pass over deleted objects, a thousand or more to a page.
MAX_EMPTY_PAGES = 5000
_PRIVATE = "\0"
_TEMP_NAME = re.compile(r"\.warmfs-([0-9a-f]{32})(-\d+)?\.part")


class Entry(NamedTuple):
    """A file or a directory, as `stat` or a listing describes it."""

    name: str
    size: int = 0
    version: str = ""  # Changes whenever the content does. A directory's is its marker's, if that matters.
    mtime: float | None = None
    is_directory: bool = False
    is_implied: bool = False  # A directory known only from the names under it.
    is_link: bool = False
    has_temp_files: bool = False  # A listing saw temporary files in this directory, and hid them.
    version_id: str = ""  # With `version_aware`: what names this version once it is replaced.
    is_streamed: bool = False  # To be read in order through one request, not as parallel ranges.
    has_ranges: bool = True  # If not, every download starts at the first byte.
    mode: int = 0  # As `st_mode`, where the store has those.

    @property
    def known_size(self) -> int | None:
        return None if self.size == UNKNOWN_SIZE else self.size

    @property
    def is_real_directory(self) -> bool:
        """A directory that is not a link to one."""
        return self.is_directory and not self.is_link


class Page(NamedTuple):
    entries: list[Entry]
    next_token: str | None = None


Fetch = Callable[[str | None], Awaitable[Page]]  # Gets the page of a token, and the first page for None.


@dataclass(frozen=True)
class IfAbsent:
    """Write only if there is no such object; otherwise `FileExistsError`."""


@dataclass(frozen=True)
class IfVersion:
    """Write only over this version; otherwise `ObjectChangedError`."""

    version: str


Condition = IfAbsent | IfVersion | None
Attributes = Mapping[str, Any]  # Content type, metadata, encryption and the like, in the store's own terms.


class WriteSpec(NamedTuple):
    """Everything about a write but its bytes. Most stores need only the name and the condition."""

    name: str
    condition: Condition = None
    attributes: Attributes = MappingProxyType({})
    tag: str = ""  # A few hexadecimal digits that tell this writer's temporary files from others'.
    is_commit: bool = False  # Others act on it, so its name too must outlast a power cut.
    mode: int = 0  # Of the file that it is a copy of. A file that is replaced keeps its own.
    # Receives the offset and bytes of whatever `copy_part` has to download. No download is open meanwhile.
    on_relayed: Callable[[int, memoryview], Awaitable[None]] | None = None
    on_written: Callable[[str], object] | None = None  # Is told the new version, if a reply names it.
    base: Mapping[str, Any] | None = None  # What a bucket said of the object that is being appended to.
    has_one_new_part: bool = False  # Of an append, after the copied ones.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes that a service takes, and how it differs from a plain object store."""

    min_part_size: int = 1  # The last part may be smaller.
    max_part_size: int = 5 * GIB  # Without multipart uploads, this is the largest object.
    first_part_size: int = 8 * MIB
    max_parts: int = 10_000
    equal_parts: bool = False
    max_whole_copy: int = 512 * MIB  # Larger objects are copied in parallel parts.
    max_copied_part: int | None = None  # If set, copied parts need not be the size of the others.
    max_delete_batch: int = 1000
    has_conditions: bool = True  # If not, they are checked just before, and hold within one process only.
    has_listings: bool = True
    has_folders: bool = False  # Or may have, so that `a`, `a/b` and `a//b` cannot all be files.


class Store:
    """A set of named objects, each of which is replaced whole and read by ranges."""

    endpoint: str  # With a name, identifies an object among all stores, in any process on this machine.
    limits: Limits = Limits()
    remote_filesystem: object = None  # Another library's, whose connections it uses. They may close at exit.

    @abstractmethod
    def url(self, name: str) -> str:
        """The name as users see it in messages."""

    @abstractmethod
    async def stat(self, name: str) -> Entry:
        """The file of that name, or `FileNotFoundError`. A store with real directories may give one."""

    @abstractmethod
    async def read(self, name: str, start: int, end: int, version: str | None = None) -> "Download":
        """Open a range, clipped to the object. A negative `start` asks for that many bytes at the end.

        With a `version`, any other raises `ObjectChangedError`. A streamed entry's download runs to the
        object's end, and may start before the range.
        """

    @abstractmethod
    async def list_page(
        self, prefix: str, *, recursive: bool, token: str | None, limit: int | None = None
    ) -> Page:
        """Entries whose names start with `prefix`, in any order. Any page may be empty.

        A prefix that ends in a slash also yields the directory itself, if that is more than implied; a
        listing that is not recursive need do so only when it is otherwise empty. A directory may come twice.
        """

    @abstractmethod
    async def put(self, spec: WriteSpec, data: memoryview) -> None:
        """Write an object, which appears whole or not at all. The caller reuses `data` afterwards."""

    @abstractmethod
    async def delete(self, files: Sequence[Entry]) -> None:
        """Delete up to a batch; missing ones count as deleted. An entry's version is a condition."""

    async def check_writable(self, name: str) -> None:
        """Raise now what a write would raise later, if finding out is cheap."""

    def credentials_identity(self) -> str | None:
        """Text that is equal in any process with the same credentials, or None if that cannot be told.

        It may hold secrets. It outlasts tokens, costs no request, and does not raise for bad credentials.
        """
        return None

    @property
    def naming(self) -> "NamingRules":
        return self if isinstance(self, NamingRules) else _PLAIN_NAMING


class Download(Protocol):
    """The bytes from `position` to `end` of the version in `entry`, for one task to take in order."""

    entry: Entry
    position: int
    end: int
    checksum: Checksum | None = None  # Of the whole object, if the reply has told.

    async def receive(
        self,
        start: int,
        end: int,
        targets: Sequence[Target],
        algorithm: str | None = None,
        on_landed: OnLanded | None = None,
    ) -> int | None:
        """Bring those bytes, from `position` or later, to their targets.

        If the size was unknown and the object ends sooner, `position` and `end` say where. A download
        that can do so cheaply calls `on_landed` on the way, and returns the bytes' CRC by `algorithm`.
        """

    async def read_into(self, offset: int, target: memoryview) -> None:
        end = offset + len(target)
        await self.receive(offset, end, [Target(offset, end, target)])

    def take(self) -> bytes | None:
        """All the bytes that are left, if they have come already."""
        return None

    def close(self) -> None: ...


class Upload(Protocol):
    """An object being sent in parts, numbered from 1, in any order. Invisible until it is completed."""

    async def put_part(
        self, number: int, offset: int, *pieces: memoryview, crc32c: int | None = None
    ) -> None:
        """The part is the pieces, one after another. `crc32c` is their checksum, if it is known already."""

    async def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        """Take the part from the same offset in that version of `source`."""

    async def complete(self) -> None: ...

    async def abort(self) -> None: ...


class PendingUpload(NamedTuple):
    name: str
    id: str
    mtime: float | None  # When it was begun.


class ConnectionInfo(NamedTuple):
    """How a store is reached, in words for people, and with no secret."""

    endpoint: str | None = None
    region: str | None = None
    credentials: str | None = None
    proxy: str | None = None
    certificates: str | None = None


class Capability:
    """Something that a store may offer beyond `Store`. Each direct subclass is one."""


class SupportsMultipart(Capability):
    """Without it, an object is gathered in memory and sent by one `put`."""

    @abstractmethod
    async def start_upload(self, spec: WriteSpec, like: Entry | None = None) -> Upload:
        """`like` is the object that parts will be copied from, and whose metadata the new one takes."""


class SupportsCopy(Capability):
    """Without it, a copy's bytes pass through this process."""

    @abstractmethod
    async def copy(self, source: Entry, spec: WriteSpec) -> bool:
        """Copy that version of `source` in one step, or return False to have it copied in parts."""


class SupportsRename(Capability):
    """Without it, a move is a copy and a delete."""

    @abstractmethod
    async def rename(self, source: Entry, spec: WriteSpec) -> bool:
        """Rename a file atomically, or return False if that cannot be done."""


class SupportsDirectories(Capability):
    """Without it, a directory exists only while there is a file under it."""

    @abstractmethod
    async def make_directory(self, name: str) -> None: ...

    @abstractmethod
    async def remove_directories(self, directories: Sequence[Entry]) -> None:
        """Remove up to a batch of one depth. One that still holds anything stays, without error."""


class SupportsPosix(Capability):
    """For stores with file modes and symbolic links."""

    @abstractmethod
    async def make_private_directory(self, name: str, mode: int) -> None:
        """If there is no such directory yet, make it open to no more than `mode` allows."""

    async def detect_link(self, directory: Entry) -> Entry:
        """The entry again, marked if it is a link. Only a store whose `stat` cannot tell overrides this."""
        return directory


class SupportsListingAfter(Capability):
    """For stores that list in order of name. Without it, one directory is listed a page at a time."""

    @abstractmethod
    async def list_after(
        self, prefix: str, after: str, *, recursive: bool, token: str | None, directories: bool = False
    ) -> Page:
        """As `list_page`, from the name `after` on, if any. It may leave out `directories` not asked for."""


class SupportsChecksums(Capability):
    """Without it, downloads are not verified."""

    @abstractmethod
    async def checksum(self, name: str, entry: Entry) -> Checksum | None:
        """The checksum of all the bytes of that version, if it has one. It may take a request."""

    def guess_about(self, entry: Entry) -> str:
        """If that version looks like a checksum and may be none, the name of the `Guess` that it is one."""
        return ""


class SupportsVersions(Capability):
    """For stores that can keep a version after it has been replaced."""

    @abstractmethod
    def name_of_version(self, name: str, version_id: str) -> str:
        """A name that reads that version."""


class SupportsSigning(Capability):
    @abstractmethod
    async def sign(self, name: str, seconds: int) -> str | None:
        """A URL that lets anyone read the object for a while, or None if this store has none after all."""


class SupportsCleanup(Capability):
    """For stores where a writer that dies leaves temporary files, or an upload that is still billed."""

    async def delete_temp_files(self, directory: Entry, tag: str = "") -> None:
        """Delete the files in a directory that `temp_name` has named: all, or those with that tag."""

    async def pending_uploads(self, prefix: str) -> list[PendingUpload]:
        """Anyone's unfinished uploads that neither show in a listing nor expire by themselves."""
        return []

    async def abort_upload(self, upload: PendingUpload) -> None:
        """One that has ended counts as aborted."""


class SupportsDiagnostics(Capability):
    @abstractmethod
    def connection(self, name: str) -> ConnectionInfo:
        """For `warmfs doctor`. It may search for credentials, and asks nothing of the service."""


class NamingRules(Capability):
    """What names mean. A store whose names are more than plain paths inherits this, and overrides some.

    Callers ask `store.naming`, which gives these defaults for any other store.
    """

    def is_pattern(self, name: str) -> bool:
        """Whether `name` may stand for others."""
        return has_magic(name)

    def base_name(self, name: str) -> str:
        """What a copy is called that goes into a directory."""
        return name.rpartition("/")[2]

    def is_same_place(self, name: str, other: str) -> bool:
        return name == other

    def is_bucket(self, name: str) -> bool:
        """Whether `name` is a directory that must never be made as a side effect."""
        return False

    def check_removable(self, name: str) -> None:
        """Raise if nothing of this name could ever be deleted, before a move has copied it."""


_PLAIN_NAMING = NamingRules()


def clip(start: int, end: int, size: int) -> tuple[int, int]:
    """The range that `Store.read` opens in an object of `size` bytes."""
    return (max(size + start, 0), size) if start < 0 else (min(start, size), min(end, size))


def implied_directory(name: str) -> Entry:
    return Entry(name, is_directory=True, is_implied=True)


def private_version(validator: str) -> str:
    """A version for content that can change while its validator, such as a weak ETag, stays the same.

    No two are equal, so nothing that is cached under one is ever served for another.
    """
    return f"{validator}{_PRIVATE}{uuid.uuid4().hex}"


def is_private(version: str) -> bool:
    return _PRIVATE in version


def validator_of(version: str) -> str:
    """The part of a version that can be compared. If it differs, the content has changed."""
    return version.partition(_PRIVATE)[0]


def is_changed(version: str | None, current: Entry | None) -> bool:
    return version is not None and (current is None or validator_of(current.version) != validator_of(version))


def check_condition(condition: Condition, current: Entry | None, url: str) -> None:
    """For stores that decide conditions themselves."""
    if isinstance(condition, IfAbsent) and current is not None:
        raise condition_failed(condition, url)
    if isinstance(condition, IfVersion) and is_changed(condition.version, current):
        raise condition_failed(condition, url)


def condition_failed(condition: Condition, url: str) -> OSError:
    if isinstance(condition, IfAbsent):
        return os_error(errno.EEXIST, url)
    return object_changed(url, "Another writer changed the object first, so nothing was written; try again")


def temp_name(name: str, tag: str) -> str:
    """A new name beside `name`, for a temporary file that will become it. Listings hide such names."""
    return f"{name[: name.rfind('/') + 1]}.warmfs-{tag}{os.urandom(16).hex()[len(tag) :]}.part"


def is_temp_name(name: str, tag: str = "") -> bool:
    match = _TEMP_NAME.fullmatch(name.rpartition("/")[2]) if name.endswith(".part") else None
    return match is not None and match[1].startswith(tag)


def page_of(entries: Iterable[Entry], prefix: str, *, recursive: bool) -> Page:
    """The listing of a store that can only name all that lies under `prefix`, with no delimiter."""
    if recursive:
        return Page(list(entries))
    found = {}
    for entry in entries:
        key = entry.name + "/" if entry.is_directory else entry.name
        if (slash := key.find("/", len(prefix))) < 0:
            found[key] = entry
        else:
            found[key[: slash + 1]] = implied_directory(key[:slash])
    return Page(list(found.values()))


async def each_page(fetch: Fetch, url: str, take: Callable[[Page], object]) -> None:
    """Pass each page to `take`, which can end the listing by returning True. An endless listing raises."""
    seen: set[str | None] = set()
    token = None
    previous: list[Entry] = []
    empty = 0  # Pages in a row that were empty, or repeated the one before.
    while token not in seen:
        seen.add(token)
        page = await fetch(token)
        if take(page) or (token := page.next_token) is None:
            return
        empty += 1
        if page.entries and page.entries != previous:
            empty, previous = 0, page.entries
        if empty >= MAX_EMPTY_PAGES:
            raise os_error(errno.EIO, url, f"The listing has sent {empty:,} pages in a row with nothing new")
    raise os_error(errno.EIO, url, "The listing repeats a page token and would never end")


async def all_entries(fetch: Fetch, url: str) -> list[Entry]:
    entries: list[Entry] = []
    await each_page(fetch, url, lambda page: entries.extend(page.entries))
    return entries


async def first_entries(fetch: Fetch, url: str) -> list[Entry]:
    """The entries of the first page that has any."""
    entries: list[Entry] = []

    def take(page: Page) -> bool:
        entries.extend(page.entries)
        return bool(entries)

    await each_page(fetch, url, take)
    return entries
