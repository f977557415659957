"""Resumable uploads."""

import dataclasses
import re
import secrets
import threading

from tools.gcs_fake import access, uploads
from tools.gcs_fake.content import Content, extend_crc
from tools.gcs_fake.messages import ApiError, Json, Request, Response, invalid, whole_number
from tools.gcs_fake.service import Service
from tools.gcs_fake.targets import Target

QUANTUM = 256 * 1024
_WEEK = 7 * 24 * 3600
_CONTENT_RANGE = re.compile(r"bytes (?:\*|([0-9]+)-([0-9]+))/(?:\*|([0-9]+))")


@dataclasses.dataclass
class Session:
    target: Target
    resource: Json
    expires: float
    total: int | None
    pieces: list[memoryview] = dataclasses.field(default_factory=list)
    size: int = 0
    crc: int = 0
    outcome: Response | None = None  # Once the session has ended, every request gets this.
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def append(self, data: memoryview) -> None:
        self.pieces.append(data)
        self.size += len(data)
        self.crc = extend_crc(self.crc, data)

    def end(self, outcome: Response) -> None:
        self.outcome, self.pieces = outcome, []


def start(service: Service, request: Request, bucket_name: str) -> Response:
    bucket = access.open_bucket(service, request, bucket_name, "storage.objects.create")
    resource = request.json()
    target = uploads.upload_target(request, bucket, resource, request.headers.get("x-upload-content-type"))
    total = whole_number(request.headers.get("x-upload-content-length"), "X-Upload-Content-Length")
    upload_id = secrets.token_urlsafe(24)
    with service.lock:
        target.check(service)
        service.sessions[upload_id] = Session(target, resource, service.now() + _WEEK, total)
    location = f"{request.origin}{request.target}&upload_id={upload_id}"
    return Response(200, {"Location": location, "X-GUploader-UploadID": upload_id})


def proceed(service: Service, request: Request) -> Response:
    """The session's URL is its own credential, so no token is asked for."""
    session = service.sessions.get(request.query["upload_id"])
    if session is None:
        raise ApiError(404, "notFound", "No such upload.")
    with session.lock:
        if service.now() >= session.expires:
            session.end(ApiError(410, "gone", "The upload has expired.").as_json())
        elif session.outcome is None and request.method == "DELETE":
            session.end(ApiError(499, "clientClosedRequest", "The upload was cancelled.").as_json())
        elif session.outcome is None:
            try:
                _receive(service, request, session)
            except ApiError as error:
                return error.as_text()
            if session.size == session.total:
                session.end(_finish(service, request, session))
        return session.outcome or Response(
            308, {"Range": f"bytes=0-{session.size - 1}"} if session.size else {}
        )


def _receive(service: Service, request: Request, session: Session) -> None:
    length = len(request.body)
    start, total = _placement(request)
    if total is None:
        total = session.total
    if session.total not in (None, total):
        raise invalid(f"The upload's size is given as {total} bytes, but was {session.total} before.")
    if total is not None and total < max(session.size, start + length):
        raise invalid(f"More bytes were sent than the upload's size of {total}.")
    if start > session.size:  # The service is reported to answer this mistake with 503.
        message = f"The upload offset is {start} byte(s), but only {session.size} byte(s) were uploaded."
        raise ApiError(503, "backendError", message)
    # Stricter than the service, which is reported to keep the aligned part of a long chunk.
    if start + length != total and (start % QUANTUM or length % QUANTUM):
        raise invalid(f"Every chunk but the last must be a multiple of {QUANTUM} bytes.")
    session.total = total
    kept = length
    if service.keep_of_chunk and length >= QUANTUM and (wanted := service.keep_of_chunk(length)) < length:
        kept = max(wanted, 0) // QUANTUM * QUANTUM
    if fresh := memoryview(request.body)[session.size - start : kept]:  # Resent bytes are ignored.
        session.append(fresh)


def _placement(request: Request) -> tuple[int, int | None]:
    """Where the body starts, and the whole upload's size if the request tells it."""
    header = request.headers.get("content-range")
    if header is None:
        return 0, len(request.body)
    match = _CONTENT_RANGE.fullmatch(header)
    if match is None:
        raise invalid("Failed to parse Content-Range header.")
    first, last, total = (None if text is None else int(text) for text in match.groups())
    if first is not None and last < first:
        raise invalid("Failed to parse Content-Range header.")
    if len(request.body) != (0 if first is None else last + 1 - first):
        raise invalid(f"The body's {len(request.body)} byte(s) do not fit the Content-Range header.")
    return first or 0, total


def _finish(service: Service, request: Request, session: Session) -> Response:
    content = Content(session.pieces, session.crc)
    try:
        return uploads.store(service, request, session.target, content, session.resource)
    except ApiError as error:
        return error.as_json()
