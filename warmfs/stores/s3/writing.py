"""Uploads that the server checks, and commits whose outcome is known even when the reply is lost."""

import base64
import contextlib
import hashlib
import uuid
from collections.abc import Mapping

import fastcrc

from warmfs.errors import object_changed
from warmfs.stores.base import Condition, Entry, IfAbsent, IfVersion, condition_failed
from warmfs.stores.s3 import documents
from warmfs.stores.s3.addressing import encode_name
from warmfs.stores.s3.client import SLOW_OPERATION_SECONDS, Client, Refused, Request, as_os_errors

_WRITE_ID = "x-amz-meta-warmfs-write-id"
_CRC32C = "x-amz-checksum-crc32c"
_KEPT_HEADERS = (
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
    "x-amz-meta-",
)


def checksum_header(data: memoryview, *, crc32c: bool) -> dict[str, str]:
    """CRC32C is ten times as fast, but only MD5 is sure to be checked by a store that we know nothing of."""
    if crc32c:
        return {_CRC32C: base64.b64encode(fastcrc.crc32.iscsi(data).to_bytes(4)).decode()}
    return {"Content-MD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}


def put_object(client: Client, name: str, data: memoryview, condition: Condition) -> None:
    headers = checksum_header(data, crc32c=client.endpoint.is_amazon) | _condition_header(condition)
    if condition:
        headers[_WRITE_ID] = uuid.uuid4().hex
    _commit(client, Request("PUT", name, headers=headers, body=data), condition, headers.get(_WRITE_ID))


def copy_request(source: Entry, target: str, query: Mapping[str, str], headers: Mapping[str, str]) -> Request:
    pinned = {
        "x-amz-copy-source": "/" + encode_name(source.name),
        "x-amz-copy-source-if-match": documents.to_etag(source.version),
    }
    expects = ("CopyObjectResult", "CopyPartResult")
    return Request(
        "PUT", target, query, {**pinned, **headers}, memoryview(b""), expects, SLOW_OPERATION_SECONDS
    )


class MultipartUpload:
    def __init__(self, client: Client, name: str, like: Entry | None) -> None:
        self._client = client
        self._name = name
        self._write_id = uuid.uuid4().hex
        self._parts: dict[int, documents.Fields] = {}
        headers = (_kept_headers(client, like) if like else {}) | {_WRITE_ID: self._write_id}
        # Not every store gives a checksum for a copied part, and Complete would have to list one.
        offer = {} if like or client.endpoint.is_r2 else {"x-amz-checksum-algorithm": "CRC32C"}
        with as_os_errors(name):
            try:
                self._create(headers | offer)
            except Refused as refused:
                if not offer or refused.refusal.status not in (400, 501):
                    raise
                self._create(headers)

    def put_part(self, number: int, offset: int, data: memoryview) -> None:
        checksum = checksum_header(data, crc32c=self._checks_crc32c)
        with as_os_errors(self._name):
            answer = self._client.call(Request("PUT", self._name, self._part_query(number), checksum, data))
        listed = [("ChecksumCRC32C", checksum[_CRC32C])] if self._checks_crc32c else []
        self._parts[number] = [("PartNumber", str(number)), ("ETag", answer.headers.get("ETag", "")), *listed]

    def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        span = {"x-amz-copy-source-range": f"bytes={offset}-{offset + size - 1}"}
        with as_os_errors(self._name, pinned=source.name):
            answer = self._client.call(copy_request(source, self._name, self._part_query(number), span))
        self._parts[number] = [("PartNumber", str(number)), ("ETag", answer.document.findtext("ETag", ""))]

    def complete(self, condition: Condition) -> None:
        parts = [("Part", self._parts[number]) for number in sorted(self._parts)]
        request = Request(
            "POST",
            self._name,
            {"uploadId": self._id},
            {"Content-Type": "application/xml"} | _condition_header(condition),
            documents.build("CompleteMultipartUpload", parts),
            ("CompleteMultipartUploadResult", "CompleteMultipartUploadResponse"),
            SLOW_OPERATION_SECONDS,
        )
        _commit(self._client, request, condition, self._write_id)

    def abort(self) -> None:
        with as_os_errors(self._name):
            try:
                self._client.call(Request("DELETE", self._name, {"uploadId": self._id}))
            except Refused as refused:
                if refused.refusal.status != 404:
                    raise

    def _create(self, headers: Mapping[str, str]) -> None:
        expects = ("InitiateMultipartUploadResult",)
        answer = self._client.call(
            Request("POST", self._name, {"uploads": ""}, headers, memoryview(b""), expects)
        )
        self._id = answer.document.findtext("UploadId", "")
        # A store that does not confirm the algorithm may ignore it.
        self._checks_crc32c = answer.headers.get("x-amz-checksum-algorithm", "").upper() == "CRC32C"

    def _part_query(self, number: int) -> dict[str, str]:
        return {"partNumber": str(number), "uploadId": self._id}


def _condition_header(condition: Condition) -> dict[str, str]:
    if isinstance(condition, IfVersion):
        return {"If-Match": documents.to_etag(condition.version)}
    return {"If-None-Match": "*"} if isinstance(condition, IfAbsent) else {}


def _kept_headers(client: Client, source: Entry) -> dict[str, str]:
    with as_os_errors(source.name, pinned=source.name):
        headers = client.call(Request("HEAD", source.name)).headers
    if documents.to_version(headers.get("ETag")) != source.version:
        raise object_changed(f"s3://{source.name}")
    return {name.lower(): value for name, value in headers.items() if name.lower().startswith(_KEPT_HEADERS)}


def _commit(client: Client, request: Request, condition: Condition, write_id: str | None) -> None:
    """If an earlier attempt landed unheard, the next is refused as if a rival had won. The id tells which."""
    retries = client.retries(request.method, request.name)
    try:
        client.call(request, retries)
    except Refused as refused:
        refusal = refused.refusal
        if write_id and retries.failures:
            with contextlib.suppress(Refused):
                if client.call(Request("HEAD", request.name)).headers.get(_WRITE_ID) == write_id:
                    return
        if condition and (refusal.status == 412 or refusal.code in ("PreconditionFailed", "NoSuchKey")):
            raise condition_failed(condition, f"s3://{request.name}") from None
        raise refusal.to_error(request.name) from None
