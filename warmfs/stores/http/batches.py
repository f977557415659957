"""Many bodiless calls in one multipart/mixed request, as GCS and Azure take them."""

import email
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmfs.stores.http.retries import Transient

_REPLY = re.compile(rb"\s*HTTP/1\.[01] (\d{3})[^\n]*\n(.*)", re.DOTALL)


class Call(NamedTuple):
    method: str
    target: str  # Percent-encoded, so that no name can break a line.
    headers: Mapping[str, str] = {}


class Result(NamedTuple):
    status: int
    headers: Mapping[str, str]  # Names in lower case.
    body: bytes


def encode(calls: Sequence[Call]) -> tuple[str, memoryview]:
    """The content type and the body."""
    boundary = f"batch_{uuid.uuid4()}"
    lines = []
    for index, (method, target, headers) in enumerate(calls):
        lines += [f"--{boundary}", "Content-Type: application/http", "Content-Transfer-Encoding: binary"]
        lines += [f"Content-ID: {index}", "", f"{method} {target} HTTP/1.1"]
        lines += [*(f"{name}: {value}" for name, value in headers.items()), "", ""]
    body = "\r\n".join([*lines, f"--{boundary}--", ""])
    return f"multipart/mixed; boundary={boundary}", memoryview(body.encode())


def decode(content_type: str, body: bytes, count: int) -> list[Result]:
    """One result for each call, in the order of the calls."""
    message = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
    results = {}
    for position, part in enumerate(list(message.walk())[1:]):
        payload = part.get_payload(decode=True)
        if isinstance(payload, bytes) and (reply := _REPLY.fullmatch(payload)):
            inner = email.message_from_bytes(reply[2])
            # Google answers the id 3 with `response-3`.
            index = re.search(r"\d+", part.get("Content-ID", ""))
            content = inner.get_payload(decode=True)
            results[int(index[0]) if index else position] = Result(
                int(reply[1]),
                {name.lower(): value for name, value in inner.items()},
                content if isinstance(content, bytes) else b"",
            )
    if len(results) == 1 and count > 1 and (only := next(iter(results.values()))).status >= 400:
        return [only] * count  # Azure's way to refuse the batch as a whole.
    if results.keys() != set(range(count)):
        raise Transient(f"the reply to a batch of {count} holds {len(results)} results", attempts=4)
    return [results[index] for index in range(count)]
