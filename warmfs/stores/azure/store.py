import contextlib
import errno
import functools
import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

from warmfs.errors import object_changed, os_error
from warmfs.options import MIB, Options
from warmfs.stats import Stats
from warmfs.stores.azure import blobs
from warmfs.stores.azure.appending import AppendUpload
from warmfs.stores.azure.attributes import METADATA, kept_from
from warmfs.stores.azure.client import EMPTY, Client, Request, head
from warmfs.stores.azure.copying import copy_to_new
from warmfs.stores.azure.deleting import MOST_PER_BATCH, delete_blobs
from warmfs.stores.azure.identity import version_query
from warmfs.stores.azure.options import AzureOptions
from warmfs.stores.azure.writing import BlockUpload, put_blob
from warmfs.stores.base import Connection, Draft, Entry, Limits, Page, Upload, clip
from warmfs.stores.buckets import BucketStore, split_name
from warmfs.stores.checksums import from_base64
from warmfs.stores.http.download import Body, range_header, to_body
from warmfs.stores.http.headers import to_etag, to_version, with_prefix
from warmfs.stores.http.partial import correct_status
from warmfs.stores.http.refusals import Refused, as_os_errors
from warmfs.stores.pages import all_pages
from warmfs.stores.verifying import Verifier

_CONTAINER = {"restype": "container"}
_REWRITTEN = re.compile(r"\\|\.(/|\Z)")
_LONGEST_NAME = 1024
_MOST_SEGMENTS = 254


class AzureStore(BucketStore):
    scheme = "az"
    version_suffix = re.compile(r"\?versionid=([^?&/]+)\Z")
    version_format = "?versionid={}"
    limits = Limits(
        max_part_size=4000 * MIB,
        max_parts=50_000,
        max_whole_copy=50_000 * 4000 * MIB,
        max_copied_part=128 * MIB,
        max_delete_batch=MOST_PER_BATCH,
        has_checksums=True,
    )

    def __init__(self, azure_options: AzureOptions, options: Options, stats: Stats) -> None:
        self._client = Client(azure_options, options, stats)
        self._retries = self._client.retries
        self._verifier = Verifier(is_on=options.verify_downloads)
        self._is_version_aware = azure_options.version_aware
        self.endpoint = f"az {azure_options.endpoint}"

    def stat(self, name: str) -> Entry:
        self._require_key(name, errno.ENOENT)
        with as_os_errors(name):
            headers = self._client.call(head(*self.split_version(name)))
        return self._identified(blobs.head_entry(name, headers), headers)

    def check_writable(self, name: str) -> None:
        super().check_writable(name)
        if _REWRITTEN.search(name):
            cause = (
                "Azure may drop a dot that ends a segment and read a backslash as a slash; use another name"
            )
            raise os_error(errno.EINVAL, self.url(name), cause)
        if len(key := split_name(name)[1]) > _LONGEST_NAME or key.count("/") >= _MOST_SEGMENTS:
            cause = "Azure allows 1,024 characters and 254 segments in a name"
            raise os_error(errno.ENAMETOOLONG, self.url(name), cause)

    def split_version(self, name: str) -> tuple[str, str]:
        plain, version_id = super().split_version(name)
        return plain, unquote(version_id)  # An id is a time, whose colons URLs often escape.

    def connection(self, name: str) -> Connection:
        return self._client.connection()

    def _describe_credentials(self) -> str | None:
        return self._client.identity.describe()

    def _metadata(self, name: str, version_id: str) -> Mapping[str, str]:
        return with_prefix(METADATA, self._client.call(head(name, version_id)))

    def _sign(self, name: str, version_id: str, seconds: int) -> str:
        return self._client.identity.presign(name, version_id, seconds)

    def _list_buckets(self, prefix: str, token: str | None) -> Page:
        request = Request("GET", "", _listing_query(prefix, token))
        with as_os_errors(""):
            return blobs.container_page(self._client.fetch_document(request, "EnumerationResults"))

    def _list_objects(
        self, bucket: str, key: str, recursive: bool, token: str | None, limit: int | None
    ) -> Page:
        query = _CONTAINER | _listing_query(key, token) | {"include": "metadata"}
        query |= {} if recursive else {"delimiter": "/"}
        query |= {"maxresults": str(limit)} if limit else {}
        name = f"{bucket}/{key}".removesuffix("/")
        with as_os_errors(name):
            listing = self._client.fetch_document(Request("GET", bucket, query), "EnumerationResults")
        page = blobs.blob_page(listing, bucket)
        # A directory's marker has no slash, so it lies outside the directory's listing.
        if key.endswith("/") and not page.next_token and (recursive or not page.entries):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if (itself := self.stat(name)).is_directory:
                    page.entries.append(itself)
        return page

    def _put(self, draft: Draft, data: memoryview) -> None:
        put_blob(self._client, draft, data)

    def _start_upload(self, draft: Draft, like: Entry | None) -> Upload:
        if like is None:
            return BlockUpload(self, self._client, draft, {})
        with as_os_errors(like.name, pinned=like.name):
            headers = self._client.call(head(*self.split_version(like.name)))
        if to_version(headers.get("ETag")) != like.version:
            raise object_changed(self.url(like.name))
        blobs.refuse_unfinished_copy(like.name, headers)
        if like.name == draft.name and headers.get("x-ms-blob-type") == "AppendBlob":
            return AppendUpload(self, self._client, draft, like)
        return BlockUpload(self, self._client, draft, kept_from(headers))

    def _copy(self, source: Entry, draft: Draft) -> bool:
        # An empty source may be an unfinished copy itself, which the way through blocks notices.
        return source.size > 0 and copy_to_new(self, self._client, source, draft)

    def _delete(self, bucket: str, files: Sequence[Entry]) -> None:
        delete_blobs(self._client, bucket, files)

    def _make_bucket(self, bucket: str) -> None:
        request = Request("PUT", bucket, _CONTAINER, body=EMPTY)
        with as_os_errors(bucket):
            self._client.call_for_effect(request, "ContainerAlreadyExists")

    def _remove_bucket(self, bucket: str) -> None:
        # Unlike a bucket, a container is deleted with whatever has arrived in it.
        pages = all_pages(lambda token: self._list_objects(bucket, "", True, token, 1), self.url(bucket))
        if any(page.entries for page in pages):
            raise os_error(errno.ENOTEMPTY, self.url(bucket))
        with as_os_errors(bucket):
            self._client.call_for_effect(Request("DELETE", bucket, _CONTAINER), "ContainerNotFound")

    def _mark_directory(self, name: str) -> None:
        """The marker has the name that a file would, so it must never replace one."""
        self.check_writable(name)
        headers = {"x-ms-blob-type": "BlockBlob", f"{METADATA}hdi_isfolder": "true", "If-None-Match": "*"}
        with as_os_errors(name):
            try:
                self._client.call(Request("PUT", name, {}, headers, EMPTY))
            except Refused as refused:
                if refused.refusal.status not in (409, 412):
                    raise
                if not self.stat(name).is_directory:
                    raise os_error(errno.EEXIST, self.url(name)) from None

    def _unmark_directories(self, bucket: str, directories: Sequence[Entry]) -> None:
        if marked := [directory for directory in directories if directory.version]:
            self._delete(bucket, marked)
        # Other tools mark a directory as on S3.
        self._delete(bucket, [each._replace(name=each.name + "/", version="") for each in directories])

    def _request_range(self, name: str, start: int, end: int, version: str | None) -> Body:
        plain, version_id = self.split_version(name)

        def entry_of(headers: Mapping[str, str], size: int) -> Entry:
            blobs.refuse_unfinished_copy(name, headers)
            return self._identified(blobs.to_entry(name, size, headers), headers)

        def describe() -> Entry:
            headers = self._client.call_once(head(plain, version_id))
            return entry_of(headers, blobs.head_entry(name, headers).size)

        with as_os_errors(name, pinned=name if version else None):
            if start < 0:  # Azure has no suffix ranges.
                entry = describe()
                span = clip(start, end, entry.size)
                return (
                    self._request_range(name, *span, version or entry.version) if entry.size else Body(entry)
                )
            headers = {"x-ms-range": range_header(start, end)} | (
                {"If-Match": to_etag(version)} if version else {}
            )
            reply = self._client.open_once(
                Request("GET", plain, version_query(version_id), headers), also=(416,)
            )
            if reply.status == 416:  # The range is past the end, and this reply names no version.
                reply.read_all()
                return Body(describe())
        # The MD5 of a blob that can be changed in place is not kept up to date.
        is_fixed = reply.headers.get("x-ms-blob-type") == "BlockBlob"
        md5 = reply.headers.get("x-ms-blob-content-md5" if reply.status == 206 else "Content-MD5")
        correct_status(reply)
        checksum = from_base64("md5", md5) if is_fixed else None
        return to_body(reply, self.url(name), functools.partial(entry_of, reply.headers), checksum)

    def _identified(self, entry: Entry, headers: Mapping[str, str]) -> Entry:
        return (
            entry._replace(version_id=headers.get("x-ms-version-id", "")) if self._is_version_aware else entry
        )


def _listing_query(prefix: str, token: str | None) -> dict[str, str]:
    return {"comp": "list"} | ({"prefix": prefix} if prefix else {}) | ({"marker": token} if token else {})
