"""The store for Azure, where a bucket is called a container and an object a blob."""

import contextlib
import errno
import functools
import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote, urlsplit

from warmfs.errors import needing_extra, object_changed, os_error
from warmfs.options import KIB, MIB, Options
from warmfs.runtime import hashing
from warmfs.runtime.stats import Stats
from warmfs.stores.azure.checksums import StoredChecksums, stored_crc
from warmfs.stores.azure.copy import copy_to_new
from warmfs.stores.azure.credentials import version_query
from warmfs.stores.azure.dialect import (
    AzureClient,
    AzureDialect,
    blob_headers,
    blob_page,
    container_page,
    head,
    head_entry,
    refuse_unfinished_copy,
    to_entry,
)
from warmfs.stores.azure.options import METADATA, SCOPE, WRITE_PARSERS, AzureOptions
from warmfs.stores.azure.upload import (
    HOLD,
    AppendUpload,
    BlobUpload,
    MemoryBudget,
    Reused,
    metadata_of,
    put_blob,
    reusable_blocks,
    settings_of,
    tier_and_tags_of,
)
from warmfs.stores.base import Entry, Limits, Page, Upload, WriteSpec, clip, first_entries
from warmfs.stores.buckets import BucketStore, split_name
from warmfs.stores.labels import CONTENT_HEADERS, LabelRules, Labels, content_headers_in
from warmfs.stores.rest.batches import Call, Errors, delete_all, send_batch
from warmfs.stores.rest.client import EMPTY, Request, RestClient
from warmfs.stores.rest.download import Body, range_header, to_body
from warmfs.stores.rest.errors import ErrorReply, HttpError, as_os_errors, ignoring
from warmfs.stores.rest.formats import to_etag, to_version, with_prefix

_MAX_PER_BATCH = 256

_CONTAINER = {"restype": "container"}
_LISTING = ("EnumerationResults",)
_REWRITTEN = re.compile(r"\\|\.(/|\Z)")
_MAX_NAME_LENGTH = 1024
_MAX_SEGMENTS = 254


class AzureStore(BucketStore):
    version_suffix = re.compile(r"\?versionid=([^?&/]+)\Z")
    version_format = "?versionid={}"
    label_rules = LabelRules(
        {name: f"x-ms-blob-{name}" for name in CONTENT_HEADERS}, WRITE_PARSERS["metadata"], 8 * KIB
    )
    limits = Limits(
        max_part_size=4000 * MIB,
        max_parts=50_000,
        max_whole_copy=50_000 * 4000 * MIB,
        max_copied_part=128 * MIB,
        max_delete_batch=_MAX_PER_BATCH,
    )
    _client: AzureClient
    _dialect: AzureDialect

    def __init__(self, azure_options: AzureOptions, options: Options, stats: Stats) -> None:
        client = RestClient(AzureDialect(azure_options, options.clock), options, stats)
        super().__init__(client, azure_options.headers, version_aware=azure_options.version_aware)
        with needing_extra("Azure", "azure"):
            hashing.load()
        self._checksums = StoredChecksums(client)
        self._budget = MemoryBudget()
        self.endpoint = f"az {azure_options.endpoint}"

    async def describe(self, name: str) -> tuple[Entry, Mapping[str, str]]:
        self._require_key(name, errno.ENOENT)
        with as_os_errors(name):
            headers = await blob_headers(self._client, *self.split_version(name))
        return self._with_version_id(head_entry(name, headers), headers), headers

    async def check_writable(self, name: str) -> None:
        await super().check_writable(name)
        if _REWRITTEN.search(name):
            cause = (
                "Azure may drop a dot that ends a segment and read a backslash as a slash; use another name"
            )
            raise os_error(errno.EINVAL, self.url(name), cause)
        if len(key := split_name(name)[1]) > _MAX_NAME_LENGTH or key.count("/") >= _MAX_SEGMENTS:
            cause = "Azure allows 1,024 characters and 254 segments in a name"
            raise os_error(errno.ENAMETOOLONG, self.url(name), cause)

    async def put(self, spec: WriteSpec, data: memoryview) -> None:
        await self.check_writable(spec.name)
        kept = {} if spec.base is None else await self._kept(spec.name, spec.base, is_append=True)
        await put_blob(self._client, spec, kept, data)

    async def start_upload(self, spec: WriteSpec, like: Entry | None = None) -> Upload:
        await self.check_writable(spec.name)
        if like is None:
            return BlobUpload(self, self._client, self._budget, spec, {})
        name, version_id = self.split_version(like.name)
        with as_os_errors(like.name, pinned=like.name):
            headers = spec.base or await blob_headers(self._client, name, version_id)
            if to_version(headers.get("etag")) != like.version:
                raise object_changed(self.url(like.name))
            refuse_unfinished_copy(like.name, headers)
            if like.name == spec.name and headers.get("x-ms-blob-type") == "AppendBlob":
                return AppendUpload(self, self._client, spec, like)
            blocks = await reusable_blocks(self._client, like) if spec.base else []
        kept = await self._kept(like.name, headers, is_append=like.name == spec.name)
        reused = Reused(blocks, stored_crc(headers, like.size)) if blocks else None
        return BlobUpload(self, self._client, self._budget, spec, kept, reused)

    async def copy(self, source: Entry, spec: WriteSpec) -> bool:
        await self.check_writable(spec.name)
        # An empty source may be an unfinished copy itself, which the way through blocks notices.
        return source.size > 0 and await copy_to_new(self, self._client, source, spec)

    def split_version(self, name: str) -> tuple[str, str]:
        plain, version_id = super().split_version(name)
        return plain, unquote(version_id)  # An id is a time, whose colons URLs often escape.

    async def _kept(self, name: str, headers: Mapping[str, str], *, is_append: bool) -> dict[str, str]:
        """What a copy or an append takes over from the blob that those headers describe."""
        with as_os_errors(name, pinned=name):
            kept = await tier_and_tags_of(
                self._client, *self.split_version(name), headers, is_append=is_append
            )
        scope = {SCOPE: headers[SCOPE]} if is_append and SCOPE in headers else {}
        hold = {HOLD: "true"} if is_append and headers.get(HOLD) == "true" else {}
        return kept | settings_of(headers) | metadata_of(headers) | scope | hold

    async def _labels(self, name: str, version_id: str) -> Labels:
        head = await blob_headers(self._client, name, version_id)
        metadata = with_prefix(METADATA, metadata_of(head))
        return Labels(to_version(head.get("etag")), content_headers_in(head), metadata)

    async def _sign(self, name: str, version_id: str, seconds: int) -> str:
        return self._dialect.credentials.presign(name, version_id, seconds)

    async def _list_buckets(self, prefix: str, token: str | None) -> Page:
        request = Request("GET", "", _listing_query(prefix, token), expects=_LISTING)
        with as_os_errors(""):
            return container_page((await self._client.call(request)).document)

    async def _list_objects(
        self, bucket: str, key: str, recursive: bool, token: str | None, limit: int | None
    ) -> Page:
        query = _CONTAINER | _listing_query(key, token) | {"include": "metadata"}
        query |= {} if recursive else {"delimiter": "/"}
        query |= {"maxresults": str(limit)} if limit else {}
        name = f"{bucket}/{key}".removesuffix("/")
        with as_os_errors(name):
            listing = (await self._client.call(Request("GET", bucket, query, expects=_LISTING))).document
        page = blob_page(listing, bucket)
        # A directory's marker has no slash, so it lies outside the directory's listing.
        if key.endswith("/") and not page.next_token and (recursive or not page.entries):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if (itself := await self.stat(name)).is_directory:
                    page.entries.append(itself)
        return page

    async def _delete(self, bucket: str, files: Sequence[Entry]) -> None:
        """A directory that is no longer empty, or no longer a directory, stays."""
        directories = {file.name for file in files if file.is_directory}

        async def attempt(some: list[Entry]) -> Errors:
            requests = [
                Request("DELETE", file.name, {}, {"If-Match": to_etag(file.version)} if file.version else {})
                for file in some
            ]
            batch = Request("POST", bucket, _CONTAINER | {"comp": "batch"}, is_optional=True)
            errors = await send_batch(self._client, batch, requests, self._to_call, _may_pass_alone)
            return {
                name: error
                for name, error in errors.items()
                if not (name in directories and _spares_directory(error))
                and not (error.is_failed_condition and await self._is_gone(name))
            }

        await delete_all(self._client, files, attempt)

    async def _to_call(self, request: Request) -> Call:
        """Each call of a batch is authorized by itself."""
        address, headers = await self._dialect.credentials.authorize(
            "DELETE", request.name, {}, request.headers
        )
        target = urlsplit(address)._replace(scheme="", netloc="").geturl()
        return Call(request.method, target, headers | {"Content-Length": "0"})

    async def _is_gone(self, name: str) -> bool:
        """A missing blob may fail a condition too, as it does after a delete whose reply was lost."""
        try:
            await blob_headers(self._client, name)
        except HttpError as error:
            return error.reply.is_missing_object
        return False

    async def _make_bucket(self, bucket: str) -> None:
        request = Request("PUT", bucket, _CONTAINER, body=EMPTY)
        await self._client.call_for_effect(request, lambda error: error.code == "ContainerAlreadyExists")

    async def _remove_bucket(self, bucket: str) -> None:
        # Unlike a bucket, a container is deleted with whatever has arrived in it.
        url, request = self.url(bucket), Request("DELETE", bucket, _CONTAINER)
        if await first_entries(lambda token: self._list_objects(bucket, "", True, token, 1), url):
            raise os_error(errno.ENOTEMPTY, url)
        await self._client.call_for_effect(request, lambda error: error.code == "ContainerNotFound")

    async def _mark_directory(self, name: str) -> None:
        """The marker has the name that a file would, so it must never replace one."""
        await self.check_writable(name)
        headers = {"x-ms-blob-type": "BlockBlob", f"{METADATA}hdi_isfolder": "true", "If-None-Match": "*"}
        with as_os_errors(name), ignoring(409, 412):
            await self._client.call(Request("PUT", name, {}, headers, EMPTY))
            return
        with contextlib.suppress(PermissionError):  # The credentials may allow only writing.
            if not (await self.stat(name)).is_directory:
                raise os_error(errno.EEXIST, self.url(name))

    async def _unmark_directories(self, bucket: str, directories: Sequence[Entry]) -> None:
        if marked := [directory for directory in directories if directory.version]:
            await self._delete(bucket, marked)
        # Other tools mark a directory as on S3.
        await self._delete(bucket, [each._replace(name=each.name + "/", version="") for each in directories])

    async def _request_range(self, name: str, start: int, end: int, version: str | None) -> Body:
        plain, version_id = self.split_version(name)

        def entry_of(headers: Mapping[str, str], size: int) -> Entry:
            refuse_unfinished_copy(name, headers)
            return self._with_version_id(to_entry(name, size, headers), headers)

        async def describe() -> Entry:
            headers = (await self._client.call_once(head(plain, version_id))).headers
            return entry_of(headers, head_entry(name, headers).size)

        with as_os_errors(name, pinned=name if version else None):
            if start < 0:  # Azure has no suffix ranges.
                entry = await describe()
                if not entry.size:
                    return Body(entry)
                return await self._request_range(
                    name, *clip(start, end, entry.size), version or entry.version
                )
            headers = {"x-ms-range": range_header(start, end)}
            headers |= {"If-Match": to_etag(version)} if version else {}
            request = Request("GET", plain, version_query(version_id), headers)
            reply = await self._client.open_once(request, also=(416,))
            if reply.status == 416:  # The range is past the end, and this reply names no version.
                await reply.read_all()
                return Body(await describe())
        body = to_body(reply, self.url(name), functools.partial(entry_of, reply.headers))
        return body._replace(checksum=self._checksums.of(reply, plain, version_id, body.entry))

    def _with_version_id(self, entry: Entry, headers: Mapping[str, str]) -> Entry:
        if not self._is_version_aware:
            return entry
        return entry._replace(version_id=headers.get("x-ms-version-id", ""))


def _listing_query(prefix: str, token: str | None) -> dict[str, str]:
    return {"comp": "list"} | ({"prefix": prefix} if prefix else {}) | ({"marker": token} if token else {})


def _may_pass_alone(error: ErrorReply) -> bool:
    return error.status == 400 and error.code != "InvalidUri"


def _spares_directory(refusal: ErrorReply) -> bool:
    """A hierarchical namespace has no markers that end in a slash, and refuses such a name."""
    return refusal.status in (409, 412) or refusal.code == "InvalidUri"
