"""Sending an object's bytes."""

import email.utils
import gzip
import re
import zlib

from tools.gcs_fake import objects
from tools.gcs_fake.messages import ApiError, Request, Response, invalid
from tools.gcs_fake.properties import HEADER_OF_PROPERTY
from tools.gcs_fake.resources import etag
from tools.gcs_fake.service import Service
from tools.gcs_fake.storage import StoredObject


def download(service: Service, request: Request, bucket_name: str, name: str) -> Response:
    try:
        if request.query.get("alt") != "media":
            raise invalid("A download needs alt=media.")
        return media_response(objects.read(service, request, bucket_name, name), request)
    except ApiError as error:
        return error.as_text()


def media_response(stored: StoredObject, request: Request) -> Response:
    content, headers = stored.content, _headers(stored)
    if _is_transcoded(stored, request):
        del headers["Content-Encoding"]
        headers["X-GUploader-Response-Body-Transformations"] = "gunzipped"
        try:
            return Response(200, headers, [gzip.decompress(b"".join(content.pieces))], chunked=True)
        except (OSError, EOFError, zlib.error):
            raise invalid("The object is marked as gzip, but is not.") from None  # The status is a guess.
    span = _span(request.headers.get("range", ""), content.size)
    if span is None:
        return Response(200, headers, content.pieces)
    start, stop = span
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{content.size}"
    return Response(206, headers, content.between(start, stop))


def _headers(stored: StoredObject) -> dict[str, str]:
    content, properties = stored.content, stored.properties
    return {
        "Content-Type": "application/octet-stream",
        **{header: properties[name] for name, header in HEADER_OF_PROPERTY.items() if name in properties},
        "ETag": etag(stored),
        "Last-Modified": email.utils.formatdate(stored.created, usegmt=True),
        "x-goog-generation": str(stored.generation),
        "x-goog-metageneration": str(stored.metageneration),
        "x-goog-hash": f"crc32c={content.crc32c}" + ("" if content.components else f",md5={content.md5()}"),
        "x-goog-storage-class": stored.storage_class,
        "x-goog-stored-content-length": str(content.size),
        "x-goog-stored-content-encoding": properties.get("contentEncoding", "identity"),
    }


def _is_transcoded(stored: StoredObject, request: Request) -> bool:
    return (
        stored.properties.get("contentEncoding") == "gzip"
        and "no-transform" not in stored.properties.get("cacheControl", "")
        and "gzip" not in request.headers.get("accept-encoding", "")
    )


def _span(header: str, size: int) -> tuple[int, int] | None:
    """None means the whole object: as HTTP allows, a malformed range is ignored."""
    if match := re.fullmatch(r"bytes=-([0-9]+)", header):
        if size == 0:
            return None
        start, stop = max(size - int(match[1]), 0), size
    elif match := re.fullmatch(r"bytes=([0-9]+)-([0-9]*)", header):
        start, stop = int(match[1]), int(match[2]) + 1 if match[2] else size
        if match[2] and stop <= start:
            return None
    else:
        return None
    if start >= size:
        message = "The requested range cannot be satisfied."
        raise ApiError(416, "requestedRangeNotSatisfiable", message, {"Content-Range": f"bytes */{size}"})
    return start, min(stop, size)
