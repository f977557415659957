"""Many JSON calls in one request."""

import http
import re
import secrets
from collections.abc import Callable

from tools.gcs_fake import mime
from tools.gcs_fake.messages import Request, Response, invalid

_MOST_CALLS = 100
_MOST_BYTES = 10 * 2**20
_REQUEST_LINE = re.compile(rb"([A-Z]+) (?:https?://[^/\s]+)?(/\S*)(?: HTTP/1\.1)?(?:\r?\n|\Z)")


def run(request: Request, answer: Callable[[Request], Response]) -> Response:
    if len(request.body) >= _MOST_BYTES:
        raise invalid("A batch must be smaller than 10 MiB.")
    parts = mime.split(request, "multipart/mixed")
    if len(parts) > _MOST_CALLS:
        raise invalid(f"A batch holds at most {_MOST_CALLS} calls.")
    calls = [_call(request, part) for part in parts]  # A malformed one stops them all.
    boundary = f"batch_{secrets.token_hex(12)}"
    pieces = []
    for part, call in zip(parts, calls, strict=True):
        if call.path.startswith("/storage/v1/") and "alt=media" not in call.target:
            response = answer(call)
        else:
            response = invalid("A batch cannot upload or download.").as_json()
        pieces += [f"--{boundary}\r\n".encode(), _reply(part, response), b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    return Response(200, {"Content-Type": f"multipart/mixed; boundary={boundary}"}, pieces)


def _call(outer: Request, part: mime.Part) -> Request:
    line = _REQUEST_LINE.match(part.body)
    if line is None or not part.headers.get("content-type", "").startswith("application/http"):
        raise invalid("Each part must be an HTTP request, of the type application/http.")
    inner = mime.parse_part(part.body[line.end() :])
    inherited = {name: value for name, value in outer.headers.items() if not name.startswith("content-")}
    method, target = (text.decode("latin-1") for text in line.groups())
    return Request(method, target, inherited | inner.headers, bytes(inner.body).strip())


def _reply(part: mime.Part, response: Response) -> bytes:
    body = b"".join(response.pieces)
    lines = ["Content-Type: application/http"]
    if content_id := part.headers.get("content-id"):
        lines.append(f"Content-ID: <response-{content_id.strip('<>')}>")
    lines += ["", f"HTTP/1.1 {response.status} {http.HTTPStatus(response.status).phrase}"]
    lines += [f"{name}: {value}" for name, value in response.headers.items()]
    lines += [f"Content-Length: {len(body)}", "", ""]
    return "\r\n".join(lines).encode("latin-1") + body
