"""The store for S3. Stats, ranged reads, listings and deletes are here, and writes are in `upload`.

Below the store is what reads its replies: listings, and the version that a CDN has served.
"""

import contextlib
import dataclasses
import errno
import functools
import re
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from warmfs.errors import ObjectChangedError, os_error
from warmfs.options import KIB, MIB, Options
from warmfs.runtime import hashing
from warmfs.runtime.parallel import blocking, both
from warmfs.runtime.stats import Stats
from warmfs.stores.base import (
    Condition,
    Download,
    Entry,
    IfVersion,
    Limits,
    Page,
    PendingUpload,
    SupportsListingAfter,
    Upload,
    WriteSpec,
    implied_directory,
)
from warmfs.stores.buckets import BucketStore, has_dot_segments, split_name
from warmfs.stores.checksums import Checksum
from warmfs.stores.labels import CONTENT_HEADERS, LabelRules, Labels, content_headers_in
from warmfs.stores.rest.batches import Errors, delete_all
from warmfs.stores.rest.client import EMPTY, Request, RestClient
from warmfs.stores.rest.download import Body, BufferedDownload, range_header, to_body
from warmfs.stores.rest.errors import HttpError, as_os_errors, ignoring
from warmfs.stores.rest.formats import (
    build_xml,
    content_md5,
    fits_xml,
    key_decoder,
    to_etag,
    to_version,
    whole_seconds,
    with_prefix,
)
from warmfs.stores.rest.upload import XmlMultipart, list_uploads
from warmfs.stores.s3.access import acl_of, has_acls, kept_acl
from warmfs.stores.s3.checksums import (
    ASKING_FOR_CHECKSUMS,
    MIN_PART_BYTES,
    UNANSWERABLE,
    S3Checksums,
    guess_name,
)
from warmfs.stores.s3.dialect import (
    DEFAULT_REGION,
    NAMESPACE,
    S3Client,
    S3Dialect,
    S3ErrorReply,
    object_headers,
    version_query,
)
from warmfs.stores.s3.endpoints import partition_of
from warmfs.stores.s3.options import WRITE_PARSERS, S3Options
from warmfs.stores.s3.upload import MultipartUpload, copy_object, descriptive, put_marker, put_object
from warmfs.transport.retries import Transient, parse_http_date
from warmfs.transport.transport import Reply, sent_target

_MAX_MD5_BYTES = 8 * MIB  # For more, asking whether there is a CRC takes less time than an MD5 would.


class S3Store(BucketStore, SupportsListingAfter):
    version_suffix = re.compile(r"\?versionId=([^?&]+)\Z")
    version_format = "?versionId={}"
    label_rules = LabelRules({name: name for name in CONTENT_HEADERS}, WRITE_PARSERS["metadata"], 2 * KIB)
    _client: S3Client
    _dialect: S3Dialect

    def __init__(self, s3_options: S3Options, options: Options, stats: Stats) -> None:
        dialect = S3Dialect(s3_options)
        client = RestClient(dialect, options, stats)
        super().__init__(client, s3_options.headers, version_aware=s3_options.version_aware)
        hashing.load()
        self._cdn = CdnVersions(self._client)
        # Users turn them off for a server that fails when it is asked for one, or gives wrong ones.
        self._has_checksums = dialect.options.response_checksum_validation != "when_required"
        self._asks_for_checksums = options.verify_downloads and self._has_checksums
        self.endpoint = dialect.endpoint.custom_url or f"s3 {partition_of(dialect.regions[''])}".strip()
        self.limits = Limits(min_part_size=MIN_PART_BYTES)
        if not dialect.service.copies_parts:
            self.limits = dataclasses.replace(self.limits, max_whole_copy=self.limits.max_part_size)
        if dialect.service.equal_parts or s3_options.fixed_upload_size:
            self.limits = dataclasses.replace(self.limits, first_part_size=32 * MIB, equal_parts=True)

    @property
    def _checksums(self) -> S3Checksums:
        """Keeping it would make a cycle, and the connections would outlive their filesystem."""
        return S3Checksums(self, self._client)

    async def describe(self, name: str) -> tuple[Entry, Mapping[str, str] | None]:
        self._require_key(name, errno.ENOENT)
        try:
            headers = (await self._client.call(self._dialect.head(*self.split_version(name)))).headers
            if (length := headers.get("content-length", "")).isdecimal():
                return self._entry(name, int(length), headers), headers
        except HttpError as error:
            if error.reply.status == 404:
                raise error.reply.to_error(name) from None
        # A GET says what a HEAD has not: the size, or why it was refused. It also renews credentials.
        with contextlib.closing(await self.read(name, 0, 1)) as download:
            return download.entry, None

    async def describe_for_append(self, name: str, expected: str) -> tuple[Entry, Mapping[str, str] | None]:
        """A list names no version. Asked for beside the HEAD, it counts only if the version has stayed."""
        client, acl = self._client, None
        if expected and has_acls(client, name):
            described, acl = await both(lambda: self.describe(name), lambda: acl_of(client, name))
        else:
            described = await self.describe(name)
        entry, head = described
        if head is None:
            return entry, None
        if acl is None or entry.version != expected:
            acl = await acl_of(client, name, head.get("server", ""))
        return entry, {**head, **acl}

    def kept_access(self, spec: WriteSpec) -> object:
        return kept_acl(spec)

    async def read(self, name: str, start: int, end: int, version: str | None = None) -> Download:
        """Most reads of a dataset get a small object whole at the first attempt, so that has a fast path."""
        if start or version or self._is_version_aware:
            return await super().read(name, start, end, version)
        self._require_key(name, errno.ENOENT)
        request = Request("GET", name, {}, self._range_headers(0, end, None))
        try:
            request.early = reply = await self._client.send(request)
        except Transient as failure:
            request.early = failure
        else:
            headers = reply.headers
            size = headers.get("content-length", "")
            is_whole = size.isdecimal() and headers.get("content-range") == f"bytes 0-{int(size) - 1}/{size}"
            is_plain = reply.status == 206 and "etag" in headers and "transfer-encoding" not in headers
            if is_whole and is_plain and int(size) <= end and (data := reply.take()):
                self._client.transport.record.note_success()
                self._dialect.note_success(request, reply)
                entry = self._entry(name, len(data), headers)
                checksum = self._checksums.given(entry, headers, is_stated=self._has_checksums)
                return self._note_checksum(name, BufferedDownload(entry, data, checksum))
        attempt = functools.partial(self._request_range, name, early=[request])
        return await self._download(name, start, end, version, attempt)

    async def checksum(self, name: str, entry: Entry) -> Checksum | None:
        """A reply with a part of an object has none of the whole but the ETag."""
        with contextlib.suppress(KeyError):
            known = self._stated.recall(name, entry.version)
            if known and (known.is_crc or entry.size <= _MAX_MD5_BYTES):
                return known
        if self._has_checksums:
            with as_os_errors(name, pinned=name), ignoring(*UNANSWERABLE):
                return await self._checksums.fetch(name, entry)
        return await super().checksum(name, entry)

    def guess_about(self, entry: Entry) -> str:
        return "" if self._dialect.endpoint.is_amazon else guess_name(entry)

    async def list_after(
        self, prefix: str, after: str, *, recursive: bool, token: str | None, directories: bool = False
    ) -> Page:
        return await self._list_objects(*split_name(prefix), recursive, token, None, split_name(after)[1])

    async def put(self, spec: WriteSpec, data: memoryview) -> None:
        await self.check_writable(spec.name)
        is_untried = self._dialect.honours_if_match is None and self.may_ignore(spec.condition)
        probes = is_untried and spec.base is not None
        await put_object(self, self._client, spec, data, probes=probes)

    async def start_upload(self, spec: WriteSpec, like: Entry | None = None) -> Upload:
        await self.check_writable(spec.name)
        upload = MultipartUpload(self, self._client, spec)
        await upload.start(like)
        return upload

    async def copy(self, source: Entry, spec: WriteSpec) -> bool:
        await self.check_writable(spec.name)
        if spec.condition:  # Most stores ignore one on a copy, and honour it on an upload.
            return False
        await copy_object(self, self._client, source, spec.name)
        return True

    async def pending_uploads(self, prefix: str) -> list[PendingUpload]:
        key = split_name(prefix)[1]
        query = {"prefix": key} if self._dialect.service.lists_uploads_by_prefix else {}
        return await list_uploads(self._client, prefix, {"encoding-type": "url", **query})

    async def abort_upload(self, upload: PendingUpload) -> None:
        await XmlMultipart(self._client, upload.name, upload.id).abort()

    def may_ignore(self, condition: Condition) -> bool:
        dialect = self._dialect
        if dialect.honours_if_match and isinstance(condition, IfVersion):
            return False
        return not (self.keeps_conditions() or dialect.is_known_server or self.emulates_conditions())

    def keeps_conditions(self) -> bool:
        return self._dialect.service.keeps_conditions

    def may_refuse_missing(self) -> bool:
        return True

    def emulates_conditions(self) -> bool:
        return bool(self._dialect.service.refused_conditions)

    async def _labels(self, name: str, version_id: str) -> Labels:
        head = await object_headers(self._client, name, version_id)
        found = descriptive(head)
        return Labels(
            to_version(head.get("etag")), content_headers_in(found), with_prefix("x-amz-meta-", found)
        )

    async def _sign(self, name: str, version_id: str, seconds: int) -> str:
        dialect, bucket = self._dialect, split_name(name)[0]
        if dialect.endpoint.custom_url is None:
            with contextlib.suppress(HttpError):  # Asked only to discover the region.
                await self._client.call(Request("HEAD", bucket))
        region = dialect.regions[bucket]
        address = dialect.endpoint.address(name, version_query(version_id) | dialect.options.payer, region)
        return await self._client.retries("Signing", name).run(
            lambda: blocking(dialect.credentials.presign, address, region, seconds, self.url(name))
        )

    async def _list_buckets(self, prefix: str, token: str | None) -> Page:
        query = {"continuation-token": token} if token else {}
        with as_os_errors(""):
            answer = await self._client.call(Request("GET", "", query, expects=("ListAllMyBucketsResult",)))
        entries = [
            Entry(name, mtime=whole_seconds(bucket.findtext("CreationDate")), is_directory=True)
            for bucket in answer.document.iterfind("Buckets/Bucket")
            if (name := bucket.findtext("Name", "")).startswith(prefix)
        ]
        return Page(entries, answer.document.findtext("ContinuationToken") or None)

    async def _list_objects(
        self, bucket: str, key: str, recursive: bool, token: str | None, limit: int | None, after: str = ""
    ) -> Page:
        query = {"continuation-token": token} if token else {"start-after": after} if after else {}
        query |= {"list-type": "2", "encoding-type": "url", "prefix": key}
        query |= {} if recursive else {"delimiter": "/"}
        query |= {"max-keys": str(limit)} if limit else {}
        request, prefix = Request("GET", bucket, query, expects=("ListBucketResult",)), f"{bucket}/{key}"

        async def attempt() -> Page:
            return _object_page((await self._client.call_once(request)).document, bucket)

        with as_os_errors(prefix.removesuffix("/")):
            return await self._client.retries("Listing", prefix).run(attempt)

    async def _delete(self, bucket: str, files: Sequence[Entry]) -> None:
        batch = []
        for file in files:
            key = split_name(file.name)[1]
            # Some servers trim the text of an element, and would delete another object.
            suits_a_batch = fits_xml(key) and key == key.strip()
            if suits_a_batch and (len(files) > 1 or has_dot_segments(file.name)):
                batch.append(file)
                continue
            with as_os_errors(file.name), ignoring(when=lambda error: error.is_missing_object):
                await self._client.call(Request("DELETE", file.name, headers=self._pin(file, "If-Match")))
        if batch:
            await delete_all(self._client, batch, functools.partial(self._delete_batch, bucket))

    async def _delete_batch(self, bucket: str, files: Sequence[Entry]) -> Errors:
        objects = [
            ("Object", [("Key", split_name(file.name)[1]), *self._pin(file, "ETag").items()])
            for file in files
        ]
        body = build_xml("Delete", [*objects, ("Quiet", "true")], NAMESPACE)
        headers = {"Content-MD5": await content_md5(body), "Content-Type": "application/xml"}
        request = Request("POST", bucket, {"delete": ""}, headers, body, ("DeleteResult",))
        errors: Errors = {
            f"{bucket}/{error.findtext('Key', '')}": S3ErrorReply.read(200, error)
            for error in (await self._client.call_once(request)).document.iter("Error")
        }
        for name in errors.keys() - {file.name for file in files}:
            if errors[name].is_transient:  # The server spells the key another way, so all are sent again.
                raise Transient(f"{errors[name]} for {name!r}")
        return errors

    def _pin(self, file: Entry, field: str) -> dict[str, str]:
        """The condition of a delete."""
        return {field: to_etag(file.version)} if file.version and self._dialect.service.pins_deletes else {}

    async def _make_bucket(self, bucket: str) -> None:
        region, body = self._dialect.regions[bucket], EMPTY
        if region not in (DEFAULT_REGION, "auto"):
            body = build_xml("CreateBucketConfiguration", [("LocationConstraint", region)], NAMESPACE)
        request = Request("PUT", bucket, body=body)
        await self._client.call_for_effect(request, lambda error: error.code == "BucketAlreadyOwnedByYou")

    async def _remove_bucket(self, bucket: str) -> None:
        await self._client.call_for_effect(
            Request("DELETE", bucket), lambda error: error.code == "NoSuchBucket"
        )

    async def _mark_directory(self, name: str) -> None:
        await put_marker(self._client, name)

    async def _unmark_directories(self, bucket: str, directories: Sequence[Entry]) -> None:
        await self._delete(bucket, [Entry(directory.name + "/") for directory in directories])

    def _range_headers(self, start: int, end: int, version: str | None) -> dict[str, str]:
        headers = {"range": range_header(start, end), **self._dialect.customer_key}
        if version:
            headers["if-match"] = self._dialect.etag(version)
        if start <= 0 and self._asks_for_checksums:  # A tail, too, may turn out to be the whole.
            headers |= ASKING_FOR_CHECKSUMS
        return headers

    async def _request_range(
        self, name: str, start: int, end: int, version: str | None, early: list[Request] | None = None
    ) -> Body:
        """`early` holds the first attempt, if that has been sent."""
        plain, version_id = self.split_version(name)
        request = Request("GET", plain, version_query(version_id), self._range_headers(start, end, version))
        with as_os_errors(name, pinned=name if version else None):
            try:
                reply = await self._client.open_once(early.pop() if early else request)
            except HttpError as error:
                if error.reply.status != 416:
                    raise
                return Body(await self._stat_past_end(name, start))
            headers: Mapping[str, str] = reply.headers
            if reply.elsewhere:
                headers, is_sure = await self._cdn.describe(reply, plain, version_id, version)
                if not is_sure:
                    return await self._request_as_described(name, start, end, headers)
        body = to_body(reply, self.url(name), lambda size: self._entry(name, size, headers))
        is_whole = reply.headers.get("content-length") == str(body.entry.size)
        checksum = self._checksums.given(body.entry, headers, is_stated=is_whole and self._has_checksums)
        return Body(body.entry, reply, body.start, checksum)

    async def _request_as_described(self, name: str, start: int, end: int, head: Mapping[str, str]) -> Body:
        try:
            return await self._request_range(name, start, end, self._entry(name, 0, head).version)
        except ObjectChangedError:
            raise Transient("the object changed while it was being opened") from None

    async def _stat_past_end(self, name: str, start: int) -> Entry:
        """One attempt, after a 416, which names no version."""
        try:
            headers = (await self._client.call_once(self._dialect.head(*self.split_version(name)))).headers
        except HttpError as error:
            if error.reply.status not in (400, 403):
                raise
            # If a token has expired since, the HEAD cannot say so, but the next GET will.
            raise Transient(f"{error.reply} to a HEAD, though a GET was allowed", attempts=3) from None
        if (length := headers.get("content-length", "")).isdecimal():
            return self._entry(name, int(length), headers)
        return await self.stat(name) if start else self._entry(name, 0, headers)

    def _entry(self, name: str, size: int, headers: Mapping[str, str]) -> Entry:
        version = to_version(headers.get("etag"))
        if not version:
            raise os_error(errno.EIO, self.url(name), "The reply has no ETag; is the endpoint an S3 API?")
        version_id = headers.get("x-amz-version-id", "") if self._is_version_aware else ""
        mtime = parse_http_date(headers.get("last-modified"))
        return Entry(name, size, version, mtime, version_id=version_id)


def _object_page(listing: Element, bucket: str) -> Page:
    decode = key_decoder(listing)
    entries = []
    for item in listing.iterfind("Contents"):
        name = f"{bucket}/{decode(item.findtext('Key', ''))}"
        try:
            entries.append(_listed(name, item))
        except ValueError:
            raise Transient(f"the listing gives no proper size or time for {name!r}", attempts=4) from None
    for prefix in listing.iterfind("CommonPrefixes/Prefix"):
        entries.append(implied_directory(f"{bucket}/{decode(prefix.text or '')}".removesuffix("/")))
    token = listing.findtext("NextContinuationToken")
    if listing.findtext("IsTruncated", "true" if token else "false").lower() == "false":
        return Page(entries)
    if token:
        return Page(entries, token)
    raise Transient("the listing is incomplete and has no token to continue from", attempts=1)


def _listed(name: str, item: Element) -> Entry:
    mtime = whole_seconds(item.findtext("LastModified"))
    if name.endswith("/"):
        return Entry(name[:-1], mtime=mtime, is_directory=True)
    return Entry(name, int(item.findtext("Size", "")), to_version(item.findtext("ETag")), mtime)


class CdnVersions:
    """Tells which version a redirected download holds. A CDN may have ETags of its own, or none."""

    def __init__(self, client: S3Client) -> None:
        self._client = client
        self._shares_etags = False  # The CDN has been seen to give the store's.

    async def describe(
        self, reply: Reply, name: str, version_id: str, version: str | None
    ) -> tuple[Mapping[str, str], bool]:
        """Headers for the object, and whether they are sure to be those of the reply's bytes.

        If they are not, the reply is closed. It is closed after an error too.
        """
        served = to_version(reply.headers.get("etag"))
        # An address that names the ETag cannot lead to a stale copy.
        is_fresh = version is None and self._shares_etags and served in sent_target.get()
        if served and (served == version or is_fresh):
            return reply.headers, True
        reply.give_up_slot()  # The HEAD needs one.
        try:
            headers = (await self._client.call_once(self._client.dialect.head(name, version_id))).headers
            current = to_version(headers.get("etag"))
            if version not in (None, current):
                raise HttpError(S3ErrorReply(412))
            # ETags of one form come from one source, and differ only if the bytes do.
            is_other = served != current and len(served) == len(current)
            _, _, total = reply.headers.get("content-range", "").partition("/")
            size = total or reply.headers.get("content-length")
            if is_other or headers.get("content-length", size) != size:
                raise Transient("the store redirects to another version than it holds", attempts=4)
        except HttpError as error:
            if served and error.reply.status not in (404, 412):  # Then the CDN's is the only ETag.
                return reply.headers, True
            reply.close()
            raise
        except BaseException:
            reply.close()
            raise
        if served == current:
            self._shares_etags = True
            return reply.headers, True
        if version is None:  # The object may have been replaced since the redirect.
            reply.close()
        return headers, version is not None
