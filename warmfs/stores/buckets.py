"""What the stores of S3, GCS and Azure have in common.

Their names are `bucket/key`, and a key may ask for an old version. `BucketStore` checks names, tells buckets
from directories, and runs downloads. Each service adds the requests.
"""

import contextlib
import errno
import functools
import mimetypes
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from glob import has_magic
from typing import TYPE_CHECKING, Any, ClassVar

from warmfs.errors import os_error
from warmfs.options import Parser, parse_all
from warmfs.stores.base import (
    Attributes,
    Condition,
    ConnectionInfo,
    Download,
    Entry,
    NamingRules,
    Page,
    Store,
    SupportsChecksums,
    SupportsCleanup,
    SupportsCopy,
    SupportsDiagnostics,
    SupportsDirectories,
    SupportsMultipart,
    SupportsSigning,
    SupportsVersions,
    WriteSpec,
)
from warmfs.stores.checksums import Checksum, ChecksumCache
from warmfs.stores.credentials import as_text
from warmfs.stores.labels import LabelRules, Labels
from warmfs.stores.rest.download import Attempt, Body, HttpDownload
from warmfs.stores.rest.errors import as_os_errors
from warmfs.stores.write_ids import WRITE_ID

if TYPE_CHECKING:  # Users of other stores need not load it.
    from warmfs.stores.rest.client import Dialect, RestClient


_SMALL_BYTES = 64 * 1024  # An object this small that comes whole is checked by the same reply.
_MAX_SIGNATURE_SECONDS = 7 * 86400
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._:-]{0,254}")  # Ceph has `tenant:bucket`, and Azure `$web`.
_WITH_KEY = re.compile(f"{_BUCKET.pattern}/.")


class BucketStore(
    Store,
    NamingRules,
    SupportsChecksums,
    SupportsCleanup,
    SupportsCopy,
    SupportsDiagnostics,
    SupportsDirectories,
    SupportsMultipart,
    SupportsSigning,
    SupportsVersions,
):
    """The empty name is the directory of all buckets."""

    version_suffix: ClassVar[re.Pattern[str]]  # Its one group is the id.
    version_format: ClassVar[str]
    label_rules: ClassVar[LabelRules]

    def __init__(self, client: "RestClient[Any]", defaults: Attributes, *, version_aware: bool) -> None:
        self._default_attributes = defaults
        self._client = client
        self._dialect: Dialect = client.dialect
        self._is_version_aware = version_aware
        self._stated = ChecksumCache()

    def connection(self, name: str) -> ConnectionInfo:
        return self._dialect.connection(name)

    def credentials_identity(self) -> str | None:
        # With versions, a name can mean another object, and an entry says more.
        described = self._dialect.identity()
        return described and as_text(described, self._is_version_aware)

    def url(self, name: str) -> str:
        return self._dialect.prefix + name

    async def stat(self, name: str) -> Entry:
        return (await self.describe(name))[0]

    @abstractmethod
    async def describe(self, name: str) -> tuple[Entry, Mapping[str, Any] | None]:
        """A stat, and its reply if that shows the metadata. A write with that as its `base` keeps it."""

    async def describe_for_append(self, name: str, expected: str) -> tuple[Entry, Mapping[str, Any] | None]:
        """`describe`, with the access list too. `expected` is the version last known to be there, if any."""
        return await self.describe(name)

    def kept_access(self, spec: WriteSpec) -> object:
        """The access list that an append fixes as its upload starts, if it does. It is only for comparing."""
        return None

    async def read(self, name: str, start: int, end: int, version: str | None = None) -> Download:
        self._require_key(name, errno.ENOENT)
        return await self._download(name, start, end, version, functools.partial(self._request_range, name))

    async def checksum(self, name: str, entry: Entry) -> Checksum | None:
        with contextlib.suppress(KeyError):
            return self._stated.recall(name, entry.version)
        with contextlib.closing(await self.read(name, 0, 1, entry.version)) as download:
            # Reading the byte leaves the connection fit for reuse.
            await download.read_into(0, memoryview(bytearray(1)))
            return download.checksum

    async def list_page(
        self, prefix: str, *, recursive: bool, token: str | None, limit: int | None = None
    ) -> Page:
        if "/" not in prefix:
            return await self._list_buckets(prefix, token)
        bucket, key = split_name(prefix)
        page = await self._list_objects(bucket, key, recursive, token, limit)
        if not key and not token:
            page.entries.append(Entry(bucket, is_directory=True))
        return page

    async def check_writable(self, name: str) -> None:
        self.check_removable(name)
        self._require_key(name, errno.EISDIR)

    async def delete(self, files: Sequence[Entry]) -> None:
        for file in files:
            self.check_removable(file.name)
        for bucket, batch in _by_bucket(files).items():
            await self._delete(bucket, batch)

    async def make_directory(self, name: str) -> None:
        await (self._make_bucket if self.is_bucket(name) else self._mark_directory)(name)

    async def remove_directories(self, directories: Sequence[Entry]) -> None:
        for bucket, batch in _by_bucket(directories).items():
            if self.is_bucket(batch[0].name):
                await self._remove_bucket(bucket)
            else:
                await self._unmark_directories(bucket, batch)

    async def sign(self, name: str, seconds: int) -> str:
        if not 1 <= seconds <= _MAX_SIGNATURE_SECONDS:
            raise ValueError(f"expiration must be from 1 second to 7 days, not {seconds} seconds")
        self._require_key(name, errno.EISDIR)
        return await self._sign(*self.split_version(name), seconds)

    async def labels(self, name: str) -> Labels:
        self._require_key(name, errno.EISDIR)
        with as_os_errors(name):
            found = await self._labels(*self.split_version(name))
        own = {key: text for key, text in found.metadata.items() if key.lower().replace("_", "-") != WRITE_ID}
        return found._replace(metadata=own)

    def attributes_from(self, labels: Labels, name: str) -> Attributes:
        """For a copy of another store's object. The filesystem's own options win."""
        attributes = self.label_rules.attributes(labels, self.url(name))
        return {field: value for field, value in attributes.items() if field not in self._default_attributes}

    def may_ignore(self, condition: Condition) -> bool:
        """On a `put`."""
        return False

    def keeps_conditions(self) -> bool:
        """Whether the service is known to honour them on completing an upload too."""
        return True

    def emulates_conditions(self) -> bool:
        """Whether the service is known to refuse some, which are then checked just before the write."""
        return False

    def may_refuse_missing(self) -> bool:
        """Whether one who may read, but not list, is refused a stat of what is not there."""
        return False

    def is_bucket(self, name: str) -> bool:
        return "/" not in name

    def is_pattern(self, name: str) -> bool:
        return has_magic(name) and not self.split_version(name)[1]

    def base_name(self, name: str) -> str:
        return self.split_version(name)[0].rpartition("/")[2]

    def name_of_version(self, name: str, version_id: str) -> str:
        if not self._is_version_aware:
            raise ValueError(f"To ask for a version of {self.url(name)!r}, pass version_aware=True")
        plain, named = self.split_version(name)
        versioned = plain + self.version_format.format(version_id)
        if named not in ("", version_id):
            raise ValueError(f"{self.url(name)!r} already names another version than {version_id!r}")
        if self.split_version(versioned)[1] != version_id:
            raise ValueError(f"{version_id!r} is not the id of a version")
        return versioned

    def split_version(self, name: str) -> tuple[str, str]:
        """The object's name, and the id of the version that is asked for, if any."""
        match = self.version_suffix.search(name) if self._is_version_aware else None
        return (name[: match.start()], match[1]) if match else (name, "")

    def check_removable(self, name: str) -> None:
        if self.split_version(name)[1]:
            raise os_error(errno.EROFS, self.url(name), "A named version can only be read or copied")

    def _require_key(self, name: str, code: int) -> None:
        """Without a key, the same request would list or create a bucket."""
        if not (_WITH_KEY.match(name) or split_name(name)[1]):
            cause = f"This names a bucket, not an object; use {self.url('bucket/key')}"
            raise os_error(code, self.url(name), cause)

    async def _download(
        self, name: str, start: int, end: int, version: str | None, attempt: Attempt
    ) -> Download:
        download = HttpDownload(attempt, self._client.retries("GET", name), self.url(name))
        return self._note_checksum(name, await download.open(start, end, version))

    def _note_checksum(self, name: str, download: Download) -> Download:
        """Remember the reply's checksum, unless the download is checked by it at once."""
        if download.end - download.position < download.entry.size or download.end > _SMALL_BYTES:
            self._stated.note(name, download.entry.version, download.checksum)
        return download

    @abstractmethod
    async def _request_range(self, name: str, start: int, end: int, version: str | None) -> Body:
        """One attempt at a download."""

    @abstractmethod
    async def _labels(self, name: str, version_id: str) -> Labels: ...

    @abstractmethod
    async def _sign(self, name: str, version_id: str, seconds: int) -> str: ...

    @abstractmethod
    async def _list_buckets(self, prefix: str, token: str | None) -> Page: ...

    @abstractmethod
    async def _list_objects(
        self, bucket: str, key: str, recursive: bool, token: str | None, limit: int | None
    ) -> Page: ...

    @abstractmethod
    async def _delete(self, bucket: str, files: Sequence[Entry]) -> None: ...

    @abstractmethod
    async def _make_bucket(self, bucket: str) -> None: ...

    @abstractmethod
    async def _remove_bucket(self, bucket: str) -> None: ...

    @abstractmethod
    async def _mark_directory(self, name: str) -> None: ...

    @abstractmethod
    async def _unmark_directories(self, bucket: str, directories: Sequence[Entry]) -> None: ...


def split_name(name: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = name.partition("/")
    if name and not _BUCKET.fullmatch(bucket):
        raise ValueError(f"{bucket!r} is not a bucket name; expected a URL such as scheme://my-bucket/key")
    return bucket, key


def _by_bucket(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(split_name(entry.name)[0], []).append(entry)
    return groups


def has_dot_segments(name: str) -> bool:
    return not {".", ".."}.isdisjoint(name.split("/"))


def refuse_dot_segments(name: str) -> None:
    """Proxies and some servers resolve these, so a request could reach another object or bucket."""
    if has_dot_segments(name):
        raise ValueError(
            f"{name!r} has a '.' or '..' segment, which object stores do not resolve and which could lead "
            "out of the bucket; name the object directly, or use warmfs.paths.clean"
        )


def parse_attributes(given: Mapping[str, Any], parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """Each parser yields a dict, and the later ones win."""
    return {name: value for part in parse_all(given, parsers).values() for name, value in part.items()}


def guessed_type(name: str, field: str) -> Attributes:
    kind = _type_of(".".join(name.rpartition("/")[2].lstrip(".").rsplit(".", 2)[1:]))
    return {field: kind} if kind else {}


@functools.lru_cache(maxsize=256)
def _type_of(suffixes: str) -> str | None:
    kind, encoding = mimetypes.guess_type(f"/a.{suffixes}")
    return None if encoding else kind
