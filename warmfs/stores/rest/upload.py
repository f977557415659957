"""What the services' writes share: commits whose reply may be lost, and XML multipart uploads.

A conditional write that has landed, but whose reply was lost, fails its own condition when it is repeated.
So it puts a random write id in the object's metadata, and `commit` looks for that before it blames a rival.
"""

import contextlib
import errno
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from warmfs.errors import object_changed, os_error
from warmfs.stores.base import IfVersion, PendingUpload, WriteSpec, condition_failed
from warmfs.stores.rest.client import EMPTY, Answer, Request, RestClient
from warmfs.stores.rest.errors import HttpError, as_os_errors, ignoring
from warmfs.stores.rest.formats import XmlFields, build_xml, key_decoder, to_version, whole_seconds
from warmfs.transport.retries import Retries
from warmfs.transport.transport import SLOW_OPERATION_SECONDS

_MAX_PAGES = 10  # Of 1,000 uploads each. A later call finds the rest, once these have been aborted.


async def commit(
    spec: WriteSpec,
    retries: Retries,
    attempt: Callable[[], Awaitable[object]],
    has_landed: Callable[[], Awaitable[bool]],
    *,
    source: str | None = None,
) -> None:
    """Repeat `attempt`, which makes the object. `has_landed` tells whether the object there is ours.

    `source` names an object of which one version is being copied.
    """
    try:
        answer = await retries.run(attempt)
        etag = isinstance(answer, Answer) and (answer.headers.get("etag") or answer.document.findtext("ETag"))
        if spec.on_written and etag:
            spec.on_written(to_version(etag))
    except HttpError as error:
        reply = error.reply
        with contextlib.suppress(HttpError):
            if retries.failures and await has_landed():
                return
        if source and reply.is_missing_object:
            raise object_changed(reply.prefix + source) from None
        is_gone = isinstance(spec.condition, IfVersion) and reply.is_missing_object
        if spec.condition and (reply.is_lost_race or is_gone):
            raise condition_failed(spec.condition, reply.prefix + spec.name) from None
        raise reply.to_error(spec.name) from None


class XmlMultipart:
    """The requests of one multipart upload, as S3 defines them and GCS's XML API takes them too."""

    def __init__(self, client: RestClient[Any], name: str, upload_id: str = "") -> None:
        self._client = client
        self._name = name
        self.id = upload_id
        self._parts: dict[int, XmlFields] = {}

    async def create(self, headers: Mapping[str, str], *, is_optional: bool = False) -> Mapping[str, str]:
        """Gives the reply's headers."""
        expects = ("InitiateMultipartUploadResult",)
        request = Request(
            "POST", self._name, {"uploads": ""}, headers, EMPTY, expects, is_optional=is_optional
        )

        async def attempt() -> Mapping[str, str]:
            answer = await self._client.call_once(request)
            self.id = answer.document.findtext("UploadId", "")
            if not self.id:  # Without one, a part may replace the object, and an abort delete it.
                raise self._client.dialect.malformed("gives the upload no id")
            return answer.headers

        return await self._client.retries("POST", self._name).run(attempt)

    def part_query(self, number: int) -> dict[str, str]:
        return {"partNumber": str(number), "uploadId": self.id}

    def add_part(self, number: int, etag: str, *checksums: tuple[str, str]) -> None:
        """Note a part that the server has taken."""
        self._parts[number] = [("PartNumber", str(number)), ("ETag", etag), *checksums]

    def completion(self, headers: Mapping[str, str], namespace: str = "") -> Request:
        parts = [("Part", self._parts[number]) for number in sorted(self._parts)]
        return Request(
            "POST",
            self._name,
            {"uploadId": self.id},
            {"Content-Type": "application/xml", **headers},
            build_xml("CompleteMultipartUpload", parts, namespace),
            ("CompleteMultipartUploadResult", "CompleteMultipartUploadResponse"),
            SLOW_OPERATION_SECONDS,
        )

    async def abort(self) -> None:
        with as_os_errors(self._name), ignoring(404):
            await self._client.call(Request("DELETE", self._name, {"uploadId": self.id}))


async def list_uploads(
    client: RestClient[Any], prefix: str, query: Mapping[str, str], *, is_optional: bool = False
) -> list[PendingUpload]:
    """The multipart uploads under `prefix` that anyone has begun and that have not ended."""
    bucket, query = prefix.partition("/")[0], {"uploads": "", **query}
    request = Request("GET", bucket, query, expects=("ListMultipartUploadsResult",), is_optional=is_optional)
    seen, uploads = {("", "")}, []
    for _ in range(_MAX_PAGES):
        with as_os_errors(bucket):
            page = (await client.call(request)).document
        decode = key_decoder(page)
        for upload in page.iter("Upload"):
            name, upload_id = f"{bucket}/{decode(upload.findtext('Key', ''))}", upload.findtext("UploadId")
            if upload_id and name.startswith(prefix):  # Without an id, an abort may delete the object.
                uploads.append(PendingUpload(name, upload_id, whole_seconds(upload.findtext("Initiated"))))
        if page.findtext("IsTruncated") != "true":
            break
        markers = decode(page.findtext("NextKeyMarker", "")), page.findtext("NextUploadIdMarker", "")
        if markers in seen:
            raise os_error(errno.EIO, client.dialect.prefix + prefix, "The listing of uploads repeats a page")
        seen.add(markers)
        query["key-marker"], query["upload-id-marker"] = markers
    return list(dict.fromkeys(uploads))
