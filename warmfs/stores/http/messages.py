"""The heads of HTTP/1.1 messages. The standard library's would take a third of a small request's CPU."""

import http.client
import re
from collections.abc import Mapping

from requests.structures import CaseInsensitiveDict

from warmfs.options import KIB
from warmfs.stores.http.connections import Incoming

_MOST_HEAD_BYTES = 256 * KIB
_REQUEST_HEAD = re.compile(r"[A-Z]+ [!-~]+ HTTP/1\.1(?:\r\n[!-9;-~]+: [^\0\r\n]*)*\r\n\r\n")
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) +([1-9][0-9]{2})\s")
_LENGTH = re.compile(r"([0-9]{1,19})(?:\s*,\s*\1)*")


def request_head(method: str, target: str, headers: Mapping[str, str], defaults: Mapping[str, str]) -> bytes:
    given = {name.lower() for name in headers}
    lines = [f"{name}: {value}\r\n" for name, value in defaults.items() if name.lower() not in given]
    lines += [f"{name}: {value}\r\n" for name, value in headers.items()]
    head = f"{method} {target} HTTP/1.1\r\n{''.join(lines)}\r\n"
    if not _REQUEST_HEAD.fullmatch(head) or head.count("\n") != len(lines) + 2:
        raise ValueError("A URL or a header holds a line break or another character that HTTP cannot carry")
    return head.encode("latin-1")


class Response(http.client.HTTPResponse):
    """Its head has been read. The body is left to http.client."""

    def __init__(self, incoming: Incoming, method: str) -> None:
        super().__init__(incoming, method=method)  # type: ignore[arg-type]
        self.incoming = incoming
        self.status = 100
        while self.status < 200:
            self._room = _MOST_HEAD_BYTES
            if not (match := _STATUS_LINE.match(self._next_line())):
                raise http.client.BadStatusLine("")
            self.status, self.fields = int(match[2]), self._read_fields()
        incoming.is_in_body = True
        incoming.pace.total = 0  # Headers come again with each attempt, so they are no progress.
        self._frame(is_empty=method == "HEAD" or self.status in (204, 304))
        options = self.fields.get("Connection", "").lower()
        is_kept = "close" not in options if match and match[1] == "1" else "keep-alive" in options
        self.will_close = not is_kept or (self.length is None and not self.chunked)

    def _frame(self, *, is_empty: bool) -> None:
        self.chunked = not is_empty and self.fields.get("Transfer-Encoding", "").lower().endswith("chunked")
        self.chunk_left, self.length = None, 0 if is_empty else None
        if not (is_empty or self.chunked) and (stated := self.fields.get("Content-Length")):
            if not (length := _LENGTH.fullmatch(stated)):
                raise http.client.HTTPException("the reply's Content-Length is not one number")
            self.length, self.fields["Content-Length"] = int(length[1]), length[1]

    def _read_fields(self) -> CaseInsensitiveDict[str]:
        fields: CaseInsensitiveDict[str] = CaseInsensitiveDict()
        seen, name = set(), ""
        while (line := self._next_line()) not in ("\r\n", "\n"):
            if name and line[0] in " \t":  # An old way to go on with the line before.
                fields[name] += " " + line.strip(" \t\r\n")
                continue
            name, _, value = line.partition(":")
            value, lowered = value.strip(" \t\r\n"), name.lower()
            fields[name] = f"{fields[name]}, {value}" if lowered in seen else value
            seen.add(lowered)
        return fields

    def _next_line(self) -> str:
        line = self.fp.readline(self._room)
        self._room -= len(line)
        if not self._room:
            raise http.client.HTTPException(
                f"the reply's headers are larger than {_MOST_HEAD_BYTES // KIB} KiB"
            )
        if not line.endswith(b"\n"):
            if line and self._room + len(line) == _MOST_HEAD_BYTES and not b"HTTP/".startswith(line[:5]):
                raise http.client.BadStatusLine("")
            raise http.client.RemoteDisconnected("the server hung up before it had answered")
        return line.decode("latin-1")
