import contextlib
import email.utils
import errno
import functools
from collections.abc import Mapping, Sequence

from warmfs.errors import os_error
from warmfs.options import MIB, Options
from warmfs.stats import Stats
from warmfs.stores.base import Condition, Download, Entry, Limits, Page, Store, Upload
from warmfs.stores.http.download import Body, HttpDownload, locate_body, range_header
from warmfs.stores.s3 import documents
from warmfs.stores.s3.addressing import split_name
from warmfs.stores.s3.client import DEFAULT_REGION, Client, Refused, Request, as_os_errors
from warmfs.stores.s3.deleting import delete_objects
from warmfs.stores.s3.options import S3Options
from warmfs.stores.s3.writing import MultipartUpload, copy_request, put_object

_LONGEST_SIGNATURE_SECONDS = 7 * 86400


class S3Store(Store):
    """Names are `bucket/key`. The empty name is the directory of all buckets."""

    def __init__(self, s3_options: S3Options, options: Options, stats: Stats) -> None:
        self._client = Client(s3_options, options, stats)
        endpoint = self._client.endpoint
        self.endpoint = endpoint.custom_url or "s3"
        if endpoint.is_r2:
            self.limits = Limits(min_part_size=5 * MIB, first_part_size=32 * MIB, equal_parts=True)
        else:
            self.limits = Limits(min_part_size=5 * MIB)

    def url(self, name: str) -> str:
        return f"s3://{name}"

    def stat(self, name: str) -> Entry:
        self._require_key(name, errno.ENOENT)
        with as_os_errors(name):
            try:
                headers = self._client.call(Request("HEAD", name)).headers
            except Refused as refused:
                if refused.refusal.status == 404:
                    raise
                # A refused HEAD has no body to say why. A GET says, or cures it by renewing credentials.
                with contextlib.closing(self.read(name, 0, 1)) as download:
                    return download.entry
        return self._head_entry(name, headers)

    def read(self, name: str, start: int, end: int, version: str | None = None) -> Download:
        self._require_key(name, errno.ENOENT)
        request = functools.partial(self._request_range, name)
        return HttpDownload(request, self._client.retries("GET", name), self.url(name), start, end, version)

    def list_page(self, prefix: str, *, recursive: bool, token: str | None, limit: int | None = None) -> Page:
        query = {"continuation-token": token} if token else {}
        if "/" not in prefix:
            with as_os_errors(""):
                answer = self._client.call(Request("GET", "", query, expects=("ListAllMyBucketsResult",)))
            return documents.bucket_page(answer.document, prefix)
        bucket, key = split_name(prefix)
        query |= {"list-type": "2", "encoding-type": "url", "prefix": key}
        query |= {} if recursive else {"delimiter": "/"}
        query |= {"max-keys": str(limit)} if limit else {}
        request = Request("GET", bucket, query, expects=("ListBucketResult",))
        with as_os_errors(prefix.removesuffix("/")):
            page = self._client.retries("Listing", prefix).run(
                lambda: documents.object_page(self._client.call_once(request).document, bucket)
            )
        if not key and not token:
            page.entries.append(Entry(bucket, is_directory=True))
        return page

    def put(self, name: str, data: memoryview, condition: Condition) -> None:
        self._require_key(name, errno.EISDIR)
        put_object(self._client, name, data, condition)

    def start_upload(self, name: str, like: Entry | None = None) -> Upload:
        self._require_key(name, errno.EISDIR)
        return MultipartUpload(self._client, name, like)

    def copy(self, source: Entry, target: str) -> None:
        self._require_key(target, errno.EISDIR)
        with as_os_errors(target, pinned=source.name):
            self._client.call(copy_request(source, target, {}, {}))

    def delete(self, files: Sequence[Entry]) -> None:
        delete_objects(self._client, files)

    def make_directory(self, name: str) -> None:
        if not self.is_bucket(name):
            put_object(self._client, name + "/", memoryview(b""), None)
            return
        region = self._client.region(name)
        body = memoryview(b"")
        if region not in (DEFAULT_REGION, "auto"):
            body = documents.build("CreateBucketConfiguration", [("LocationConstraint", region)])
        with as_os_errors(name):
            self._client.call(Request("PUT", name, body=body))

    def remove_directories(self, names: Sequence[str]) -> None:
        self.delete([Entry(name + "/") for name in names if not self.is_bucket(name)])
        for bucket in filter(self.is_bucket, names):
            with as_os_errors(bucket):
                self._client.call(Request("DELETE", bucket))

    def is_bucket(self, name: str) -> bool:
        return "/" not in name

    def sign(self, name: str, seconds: int) -> str:
        if not 1 <= seconds <= _LONGEST_SIGNATURE_SECONDS:
            raise ValueError(f"expiration must be from 1 second to 7 days, not {seconds} seconds")
        self._require_key(name, errno.EISDIR)
        if self._client.endpoint.custom_url is None:
            with contextlib.suppress(Refused):  # Asked only to discover the region.
                self._client.call(Request("HEAD", split_name(name)[0]))
        return self._client.presign(name, seconds)

    def _require_key(self, name: str, code: int) -> None:
        """Without a key, the same request would list or create a bucket."""
        if not split_name(name)[1]:
            raise os_error(code, self.url(name), "This names a bucket, not an object; use s3://bucket/key")

    def _request_range(self, name: str, start: int, end: int, version: str | None) -> Body:
        headers = {"Range": range_header(start, end)}
        if version:
            headers["If-Match"] = documents.to_etag(version)
        with as_os_errors(name, pinned=name if version else None):
            try:
                reply = self._client.open_once(Request("GET", name, headers=headers))
            except Refused as refused:
                if refused.refusal.status != 416:
                    raise
                # The range is past the end, and this reply names no version.
                answer = self._client.call_once(Request("HEAD", name))
                return Body(self._head_entry(name, answer.headers))
        try:
            offset, size = locate_body(reply, self.url(name))
            return Body(self._entry(name, size, reply.headers), reply, offset)
        except BaseException:
            reply.close()
            raise

    def _head_entry(self, name: str, headers: Mapping[str, str]) -> Entry:
        return self._entry(name, int(headers.get("Content-Length", "0")), headers)

    def _entry(self, name: str, size: int, headers: Mapping[str, str]) -> Entry:
        version = documents.to_version(headers.get("ETag"))
        if not version:
            raise os_error(errno.EIO, self.url(name), "The reply has no ETag; is the endpoint an S3 API?")
        modified = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
        return Entry(name, size, version, float(email.utils.mktime_tz(modified)) if modified else None)
