"""What the services' writes share: commits whose reply may be lost, and XML multipart uploads.

A conditional write that has landed, but whose reply was lost, fails its own condition when it is repeated.
So it puts a random write id in the object's metadata, and `commit` looks for that before it blames a rival.
If it cannot tell, its error says so.
"""

import errno
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from warmfs.errors import MAY_HAVE_LANDED, object_changed, os_error
from warmfs.stores.base import IfVersion, PendingUpload, WriteSpec, condition_failed
from warmfs.stores.rest.client import EMPTY, Answer, Request, RestClient
from warmfs.stores.rest.errors import ErrorReply, HttpError, as_os_errors, ignoring
from warmfs.stores.rest.formats import XmlFields, build_xml, key_decoder, to_version, whole_seconds
from warmfs.transport.retries import Retries, Transient
from warmfs.transport.transport import SLOW_OPERATION_SECONDS

_AFTER_A_LANDING = (errno.EEXIST, errno.ENOENT, errno.ESTALE)  # What a repeat of a write that landed gets.
_MAX_PAGES = 10  # Of 1,000 uploads each. A later call finds the rest, once these have been aborted.


async def commit(
    spec: WriteSpec,
    retries: Retries,
    attempt: Callable[[], Awaitable[object]],
    has_landed: Callable[[], Awaitable[bool | None]],
    *,
    source: str | None = None,
) -> None:
    """Repeat `attempt`, which makes the object. `has_landed` tells whether the object there is ours, or None.

    `source` names an object of which one version is being copied.
    """
    may_have_arrived, was_only_throttled = False, True

    async def watched() -> object:
        nonlocal may_have_arrived, was_only_throttled
        try:
            return await attempt()
        except Transient as failure:
            may_have_arrived |= failure.attempts is None  # The others are mistakes, such as a wrong host.
            was_only_throttled &= failure.is_throttled
            raise

    try:
        answer = await retries.run(watched)
    except HttpError as error:
        reply = error.reply
        if outcome := retries.failures > 0 and await _outcome(spec, has_landed):
            return
        refusal, is_unknown = _refusal(spec, reply, source), outcome is None and not was_only_throttled
        if is_unknown and refusal.errno in _AFTER_A_LANDING:
            cause = f"An attempt failed, and the next got {reply}"
            refusal = os_error(errno.EIO, reply.prefix + spec.name, cause)
        raise (_in_doubt(refusal) if is_unknown else refusal) from None
    except OSError as error:
        if may_have_arrived:
            raise _in_doubt(error) from None
        raise
    etag = isinstance(answer, Answer) and (answer.headers.get("etag") or answer.document.findtext("ETag"))
    if spec.on_written and etag:
        spec.on_written(to_version(etag))


async def _outcome(spec: WriteSpec, has_landed: Callable[[], Awaitable[bool | None]]) -> bool | None:
    try:
        return await has_landed()
    except HttpError as error:
        is_gone = error.reply.status == 404
    except OSError as error:
        is_gone = error.errno == errno.ENOENT
    # What was appended to may have been moved, with the new bytes in it.
    return False if is_gone and spec.base is None else None


def _refusal(spec: WriteSpec, reply: ErrorReply, source: str | None) -> OSError:
    if source and reply.is_missing_object:
        return object_changed(reply.prefix + source)
    is_gone = isinstance(spec.condition, IfVersion) and reply.is_missing_object
    if spec.condition and (reply.is_lost_race or is_gone):
        return condition_failed(spec.condition, reply.prefix + spec.name)
    return reply.to_error(spec.name)


def _in_doubt(error: OSError) -> OSError:
    cause = f"{error.strerror}. {MAY_HAVE_LANDED}, so look at the object before you write again"
    return type(error)(error.errno, cause, error.filename)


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
