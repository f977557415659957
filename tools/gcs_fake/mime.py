"""Splits multipart bodies without copying them. Bare line feeds pass, as Google's own client sends them."""

import dataclasses
import email.message
import re

from tools.gcs_fake.messages import Request, invalid

_END_OF_HEADERS = re.compile(rb"(?:\A|\n)\r?\n")


@dataclasses.dataclass
class Part:
    headers: dict[str, str]  # Names in lower case.
    body: memoryview


def split(request: Request, media_type: str) -> list[Part]:
    content_type = email.message.Message()
    content_type["Content-Type"] = request.headers.get("content-type", "")
    boundary = content_type.get_boundary()
    if content_type.get_content_type() != media_type or not boundary:
        raise invalid(f"The Content-Type must be {media_type}, with a boundary.")
    body, marker = request.body, b"--" + boundary.encode("latin-1")
    opening = re.search(rb"(?:\A|\n)" + re.escape(marker) + rb"(\r?\n)", body)
    if opening is None:
        raise invalid("The body lacks its opening boundary.")
    # The first line sets the style, so that a part may end in a carriage return of its own.
    newline, start, parts = opening[1], opening.end(), []
    while (stop := body.find(newline + marker, start)) >= 0:
        parts.append(parse_part(memoryview(body)[start:stop]))
        start = stop + len(newline + marker)
        if body.startswith(b"--", start):
            return parts
        if not body.startswith(newline, start):
            break
        start += len(newline)
    raise invalid("The body lacks its closing boundary.")


def parse_part(data: memoryview) -> Part:
    end = _END_OF_HEADERS.search(data)
    head, body = (data[: end.start()], data[end.end() :]) if end else (data, data[:0])
    headers = {}
    for line in bytes(head).splitlines():
        name, colon, value = line.decode("latin-1").partition(":")
        if not colon:
            raise invalid("A part has a malformed header.")
        headers[name.lower()] = value.strip()
    return Part(headers, body)
