"""The store for GCS. An object's version is its generation.

Three things make a directory: a marker whose name ends in a slash, a folder in a bucket with a hierarchical
namespace, and the hidden object of an unfinished upload.
"""

import errno
import re
from collections.abc import Sequence

from warmfs.errors import os_error
from warmfs.options import GIB, KIB, Options
from warmfs.runtime import hashing
from warmfs.runtime.parallel import blocking
from warmfs.runtime.stats import Stats
from warmfs.stores.base import (
    Entry,
    IfAbsent,
    Limits,
    Page,
    PendingUpload,
    SupportsListingAfter,
    Upload,
    WriteSpec,
    all_entries,
    clip,
    implied_directory,
    is_temp_name,
)
from warmfs.stores.buckets import BucketStore, split_name
from warmfs.stores.checksums import Checksum, from_base64
from warmfs.stores.gcs.dialect import (
    BUCKETS,
    Buckets,
    GcsClient,
    GcsDialect,
    Resource,
    bucket_path,
    json_request,
    object_path,
)
from warmfs.stores.gcs.objects import (
    CONTENT_FIELDS,
    MAX_NAME_BYTES,
    MAX_PER_BATCH,
    condition_query,
    delete_objects,
    describe,
    describe_request,
    hashes_in,
    kept_acl,
    put_object,
    rewrite,
    to_entry,
    upload_request,
    user_metadata,
)
from warmfs.stores.gcs.options import WRITE_PARSERS, GcsOptions
from warmfs.stores.gcs.upload import Uploads
from warmfs.stores.labels import LabelRules, Labels
from warmfs.stores.rest.client import EMPTY, Request, RestClient
from warmfs.stores.rest.download import Body, range_header, to_body
from warmfs.stores.rest.errors import HttpError, as_os_errors, ignoring
from warmfs.stores.rest.formats import whole_seconds
from warmfs.stores.rest.upload import XmlMultipart, list_uploads
from warmfs.transport.retries import Transient, parse_http_date
from warmfs.transport.transport import Reply

_MAX_OBJECT_BYTES = 5 * 1024 * GIB

_GENERATION = "x-goog-generation"


_OBJECTS, _FOLDERS = "o", "folders"  # A recursive listing of a hierarchical bucket goes through both.
_FIELDS = "items(name,size,generation,updated),prefixes,nextPageToken"


class GcsStore(BucketStore, SupportsListingAfter):
    version_suffix = re.compile(r"(?:#|\?generation=)([0-9]+)\Z")
    version_format = "#{}"
    label_rules = LabelRules(CONTENT_FIELDS, WRITE_PARSERS["metadata"], 8 * KIB)
    limits = Limits(
        max_whole_copy=_MAX_OBJECT_BYTES, max_copied_part=_MAX_OBJECT_BYTES, max_delete_batch=MAX_PER_BATCH
    )
    _client: GcsClient
    _dialect: GcsDialect

    def __init__(self, gcs_options: GcsOptions, options: Options, stats: Stats) -> None:
        client = RestClient(GcsDialect(gcs_options, options.clock), options, stats)
        super().__init__(client, gcs_options.attributes, version_aware=gcs_options.version_aware)
        hashing.load()
        self._buckets = Buckets(self._client)
        self._part_size = options.part_size
        self.endpoint = f"gs {gcs_options.endpoint_url}"

    async def describe(self, name: str, *, with_acl: bool = False) -> tuple[Entry, Resource]:
        self._require_key(name, errno.ENOENT)
        with as_os_errors(name):
            resource = await describe(self._client, *self.split_version(name), with_acl=with_acl)
        return self._with_version_id(to_entry(name, resource)), resource

    async def describe_for_append(self, name: str, expected: str) -> tuple[Entry, Resource]:
        return await self.describe(name, with_acl=True)

    def kept_access(self, spec: WriteSpec) -> object:
        return {(each["entity"], each["role"]) for each in kept_acl(spec, spec.base or {})} or None

    async def list_after(
        self, prefix: str, after: str, *, recursive: bool, token: str | None, directories: bool = False
    ) -> Page:
        page = await self._list_objects(*split_name(prefix), recursive, token, None, split_name(after)[1])
        return Page(page.entries) if page.next_token == _FOLDERS and not directories else page

    async def check_writable(self, name: str) -> None:
        await super().check_writable(name)
        if "\r" in name or "\n" in name:
            raise os_error(errno.EINVAL, self.url(name), "GCS allows no line break in a name")
        if len(split_name(name)[1].encode()) > MAX_NAME_BYTES:
            raise os_error(errno.ENAMETOOLONG, self.url(name), "GCS allows 1,024 bytes of UTF-8 in a name")

    async def put(self, spec: WriteSpec, data: memoryview) -> None:
        await self.check_writable(spec.name)
        await put_object(self._client, spec, data)

    async def start_upload(self, spec: WriteSpec, like: Entry | None = None) -> Upload:
        await self.check_writable(spec.name)
        return await Uploads(self, self._client, self._buckets, self._part_size).start(spec, like)

    async def copy(self, source: Entry, spec: WriteSpec) -> bool:
        await self.check_writable(spec.name)
        await rewrite(self._client, source, self.split_version(source.name)[0], spec)
        return True

    async def delete_temp_files(self, directory: Entry, tag: str = "") -> None:
        if not directory.has_temp_files:
            return
        bucket, key = split_name(directory.name + "/")
        query = {"prefix": key + ".warmfs-", "delimiter": "/"}

        async def fetch(token: str | None) -> Page:
            listing = await self._list(bucket, _OBJECTS, query | ({"pageToken": token} if token else {}))
            items = [item for item in listing.get("items", ()) if is_temp_name(item["name"], tag)]
            return Page([to_entry(f"{bucket}/{i['name']}", i) for i in items], listing.get("nextPageToken"))

        with as_os_errors(directory.name):
            parts = await all_entries(fetch, self.url(directory.name))
        for start in range(0, len(parts), MAX_PER_BATCH):
            await delete_objects(self._client, parts[start : start + MAX_PER_BATCH], for_good=True)

    async def pending_uploads(self, prefix: str) -> list[PendingUpload]:
        return await list_uploads(self._client, prefix, {"prefix": split_name(prefix)[1]}, is_optional=True)

    async def abort_upload(self, upload: PendingUpload) -> None:
        await XmlMultipart(self._client, upload.name, upload.id).abort()

    async def _labels(self, name: str, version_id: str) -> Labels:
        found = await describe(self._client, name, version_id)
        headers = {header: found[field] for header, field in CONTENT_FIELDS.items() if field in found}
        return Labels(str(found.get("generation", "")), headers, user_metadata(found))

    async def _sign(self, name: str, version_id: str, seconds: int) -> str:
        async def attempt() -> str:
            query = await self._dialect.billing(name) | ({"generation": version_id} if version_id else {})
            return await blocking(self._dialect.credentials.presign, name, query, seconds)

        return await self._client.retries("Signing", name).run(attempt)

    async def _list_buckets(self, prefix: str, token: str | None) -> Page:
        query = {"project": await self._project("", "Listing buckets")}
        query |= {"pageToken": token} if token else {}
        with as_os_errors(""):
            listing = (await self._client.call(json_request("GET", "", BUCKETS, query))).resource
        entries = [
            Entry(bucket["name"], mtime=whole_seconds(bucket.get("timeCreated")), is_directory=True)
            for bucket in listing.get("items", ())
            if bucket["name"].startswith(prefix)
        ]
        return Page(entries, listing.get("nextPageToken"))

    async def _list_objects(
        self, bucket: str, key: str, recursive: bool, token: str | None, limit: int | None, after: str = ""
    ) -> Page:
        collection, _, token = (token or _OBJECTS).partition(":")
        query = {"prefix": key} | ({"pageToken": token} if token else {})
        with as_os_errors(f"{bucket}/{key}".removesuffix("/")):
            try:
                if collection == _FOLDERS:
                    return await self._folder_page(bucket, key, query)
                query |= {"maxResults": str(limit)} if limit else {}
                query |= {"startOffset": after} if after else {}
                return await self._object_page(bucket, key, query, recursive)
            except HttpError as error:
                if error.reply.status != 404:
                    raise
                self._buckets.forget(bucket)
                raise error.reply.missing_bucket(f"{bucket}/{key}".removesuffix("/")) from None

    async def _object_page(self, bucket: str, key: str, query: dict[str, str], recursive: bool) -> Page:
        has_folders = await self._buckets.is_hierarchical(f"{bucket}/{key}")
        if not recursive:
            query |= {"delimiter": "/"} | ({"includeFoldersAsPrefixes": "true"} if has_folders else {})
        listing = await self._list(bucket, _OBJECTS, query | {"fields": _FIELDS})
        listed = (_listed(f"{bucket}/{item['name']}", item) for item in listing.get("items", ()))
        entries = list(map(self._with_version_id, listed))
        for prefix in listing.get("prefixes", ()):
            entries.append(implied_directory(f"{bucket}/{prefix[:-1]}")._replace(is_implied=not has_folders))
        if token := listing.get("nextPageToken"):
            return Page(entries, f"{_OBJECTS}:{token}")
        is_of_folder = has_folders and key.endswith("/") and not recursive
        if is_of_folder and all(entry.has_temp_files for entry in entries):
            entries += await self._folder(f"{bucket}/{key}")
        return Page(entries, _FOLDERS if has_folders and recursive else None)

    async def _folder_page(self, bucket: str, key: str, query: dict[str, str]) -> Page:
        # This listing takes only the name of a folder for a prefix.
        listing = await self._list(bucket, _FOLDERS, query | {"prefix": key[: key.rfind("/") + 1]})
        names = [item["name"] for item in listing.get("items", ()) if item["name"].startswith(key)]
        entries = [Entry(f"{bucket}/{name[:-1]}", is_directory=True) for name in names]
        if key.endswith("/") and key not in names and "pageToken" not in query:
            entries += await self._folder(f"{bucket}/{key}")
        token = listing.get("nextPageToken")
        return Page(entries, f"{_FOLDERS}:{token}" if token else None)

    async def _folder(self, prefix: str) -> list[Entry]:
        with ignoring(404):
            request = json_request("GET", prefix, object_path(prefix, _FOLDERS))
            folder = (await self._client.call(request)).resource
            return [Entry(prefix[:-1], mtime=whole_seconds(folder.get("updateTime")), is_directory=True)]
        return []

    async def _list(self, bucket: str, collection: str, query: dict[str, str]) -> Resource:
        name, path = f"{bucket}/{query['prefix']}", f"{bucket_path(bucket)}/{collection}"
        return (await self._client.call(json_request("GET", name, path, query))).resource

    async def _delete(self, bucket: str, files: Sequence[Entry]) -> None:
        await delete_objects(self._client, files)

    async def _make_bucket(self, bucket: str) -> None:
        options = self._dialect.options
        location = {"location": options.default_location} if options.default_location else {}
        is_arbitrary = options.is_emulated and not options.project  # An emulator takes any project.
        query = {"project": "emulated" if is_arbitrary else await self._project(bucket, "Creating a bucket")}
        self._buckets.forget(bucket)
        request = json_request("POST", bucket, BUCKETS, query, {"name": bucket} | location)
        # A name that another project has taken is refused with 409 too.
        await self._client.call_for_effect(request, lambda error: "already own" in error.message)

    async def _remove_bucket(self, bucket: str) -> None:
        self._buckets.forget(bucket)
        request = json_request("DELETE", bucket, bucket_path(bucket))
        await self._client.call_for_effect(request, lambda error: error.status == 404)

    async def _project(self, name: str, purpose: str) -> str:
        return await self._client.retries("Signing in", name).run(
            lambda: self._dialect.project(name, purpose)
        )

    async def _mark_directory(self, name: str) -> None:
        await self.check_writable(name + "/")
        bucket, key = split_name(name)
        if not await self._buckets.is_hierarchical(bucket):
            # Replacing a marker would need the right to delete, and is limited to once a second.
            marker = {"name": key + "/", "contentType": "application/octet-stream"}
            request = upload_request(name, marker, condition_query(IfAbsent()), EMPTY)
            with as_os_errors(name), ignoring(when=lambda error: error.is_failed_condition):
                await self._client.call(request)
            return
        path = f"{bucket_path(bucket)}/{_FOLDERS}"
        with as_os_errors(name), ignoring(409):
            await self._client.call(
                json_request("POST", name, path, {"recursive": "true"}, {"name": key + "/"})
            )

    async def _unmark_directories(self, bucket: str, directories: Sequence[Entry]) -> None:
        await delete_objects(self._client, [Entry(directory.name + "/") for directory in directories])
        for name, *_ in directories if await self._buckets.is_hierarchical(bucket) else ():
            with as_os_errors(name), ignoring(404, 409):
                await self._client.call(json_request("DELETE", name, object_path(name + "/", _FOLDERS)))

    async def _request_range(self, name: str, start: int, end: int, version: str | None) -> Body:
        client, url, (plain, generation) = self._client, self.url(name), self.split_version(name)
        generation = version or generation

        async def get(start: int, end: int) -> Reply:
            query = {"alt": "media"} | ({"generation": generation} if generation else {})
            # Unless gzip is welcome, the server inflates an object that is stored so, and ignores the range.
            headers = {"Range": range_header(start, end), "Accept-Encoding": "gzip"}
            request = Request("GET", name, query, headers, path=f"/download{object_path(plain)}")
            return await client.open_once(request, also=(416,))

        async def stat() -> Entry:
            answer = await client.call_once(describe_request(plain, generation))
            return self._with_version_id(to_entry(name, answer.resource))

        with as_os_errors(name, pinned=name if version else None):
            reply = await get(start, end)
            if reply.status == 416:  # The range is past the end, and this reply names no version.
                await reply.read_all()
                return Body(await stat())
            if _GENERATION in reply.headers:
                return to_body(reply, url, lambda size: self._entry(name, size, reply), _checksum(reply))
            # Some emulators leave it out. A stat before the bytes and one after them do as well.
            reply.close()
            before = await stat()
            start, end = clip(start, end, before.size)
            if start >= end:
                return Body(before)
            reply = await get(start, end)
            await reply.load()
            if (await stat()).version != before.version:
                raise Transient("the object changed while it was being read")
            return to_body(reply, url, lambda _: before)

    def _entry(self, name: str, size: int, reply: Reply) -> Entry:
        headers = reply.headers
        stored = headers.get("x-goog-stored-content-encoding")
        if stored and (stored == "gzip") != (headers.get("content-encoding") == "gzip"):
            raise os_error(errno.EIO, self.url(name), "The object was recoded on its way; check any proxy")
        mtime = parse_http_date(headers.get("last-modified"))
        return self._with_version_id(Entry(name, size, headers[_GENERATION], mtime))

    def _with_version_id(self, entry: Entry) -> Entry:
        is_wanted = self._is_version_aware and not entry.is_directory
        return entry._replace(version_id=entry.version) if is_wanted else entry


def _listed(name: str, item: Resource) -> Entry:
    if name.endswith("/"):
        return Entry(name[:-1], mtime=whole_seconds(item.get("updated")), is_directory=True)
    if is_temp_name(name):
        return implied_directory(name.rpartition("/")[0])._replace(has_temp_files=True)
    return to_entry(name, item)


def _checksum(reply: Reply) -> Checksum | None:
    """That of all the stored bytes, whatever the range."""
    stated = hashes_in(reply.headers)
    return from_base64("crc32c", stated.get("crc32c")) or from_base64("md5", stated.get("md5"))
