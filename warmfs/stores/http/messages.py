"""HTTP/1.1 messages. http.client would take a third of a small request's CPU, and is lax about chunks."""

import http.client
import io
import re
from collections.abc import Mapping

from requests.structures import CaseInsensitiveDict

from warmfs.options import KIB
from warmfs.stores.http.connections import Incoming

_MOST_HEAD_BYTES = 256 * KIB
_BUFFER_BYTES = 16 * KIB
_REQUEST_HEAD = re.compile(r"[A-Z]+ [!-~]+ HTTP/1\.1(?:\r\n[!-9;-~]+: [\x01-\t\x0b\x0c\x0e-\xff]*)*\r\n\r\n")
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) +([1-9][0-9]{2})\s")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]+)[ \t]*(?:;.*)?\r?\n")
_LINE_ENDS = (b"\r\n", b"\n")
_LENGTH = re.compile(r"([0-9]{1,19})(?:\s*,\s*\1)*")


def request_head(method: str, target: str, headers: Mapping[str, str], defaults: Mapping[str, str]) -> bytes:
    given = {name.lower() for name in headers}
    lines = [f"{name}: {value}\r\n" for name, value in defaults.items() if name.lower() not in given]
    lines += [f"{name}: {value}\r\n" for name, value in headers.items()]
    head = f"{method} {target} HTTP/1.1\r\n{''.join(lines)}\r\n"
    if not _REQUEST_HEAD.fullmatch(head) or head.count("\n") != len(lines) + 2:
        raise ValueError("A URL or a header holds a line break or another character that HTTP cannot carry")
    return head.encode("latin-1")


class Response:
    """Its head has been read. `length` is what is left of a body that has a stated one."""

    def __init__(self, incoming: Incoming, method: str) -> None:
        self._file = io.BufferedReader(incoming, _BUFFER_BYTES)
        self.incoming = incoming
        self.length: int | None = None
        self._chunk_left: int | None = None  # Before the first.
        self._has_chunks_ended = self._has_trailer_ended = False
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
        self.will_close = not is_kept or (self.length is None and not self._is_chunked)

    @property
    def is_read(self) -> bool:
        """To the end of the message, so that the next bytes are those of another."""
        return self.length == 0 or self._has_trailer_ended

    def readinto(self, target: memoryview) -> int:
        if self._is_chunked:
            return self._read_from_chunk(target)
        count = self._file.readinto(target[: self.length])
        if self.length:
            self.length -= count
        return count

    def read(self, most: int) -> bytes:
        if self._is_chunked:
            body, scratch = io.BytesIO(), memoryview(bytearray(_BUFFER_BYTES))
            while count := self.readinto(scratch[: most - body.tell()]):
                body.write(scratch[:count])
            return body.getvalue()
        data = self._file.read(most if self.length is None else min(most, self.length))
        if self.length:
            self.length -= len(data)
        return data

    def _read_from_chunk(self, target: memoryview) -> int:
        if target and not (self._chunk_left or self._has_chunks_ended):
            self._start_chunk()
        if not (target and self._chunk_left):
            return 0
        if not (count := self._file.readinto(target[: self._chunk_left])):
            raise _bad_chunks()
        self._chunk_left -= count
        return count

    def _start_chunk(self) -> None:
        if self._chunk_left == 0 and self._file.readline(2) not in _LINE_ENDS:
            raise _bad_chunks()
        if not (size := _CHUNK_SIZE.fullmatch(self._file.readline(_BUFFER_BYTES))):
            raise _bad_chunks()
        self._chunk_left = int(size[1], 16)
        if not self._chunk_left:
            self._has_chunks_ended, room = True, _MOST_HEAD_BYTES
            # The body is whole even if its trailer is not.
            while (line := self._file.readline(room)) and line not in _LINE_ENDS:
                room -= len(line)
            self._has_trailer_ended = bool(line)

    def _frame(self, *, is_empty: bool) -> None:
        stated_codings = "" if is_empty else self.fields.get("Transfer-Encoding", "")
        codings = set(stated_codings.lower().replace(",", " ").split())
        if codings - {"chunked", "identity"}:  # Its bytes would pass for the object's.
            raise http.client.HTTPException("the reply has a Transfer-Encoding that was not asked for")
        self._is_chunked = "chunked" in codings
        self.length = 0 if is_empty else None
        if not (is_empty or self._is_chunked) and (stated := self.fields.get("Content-Length")):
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
        line = self._file.readline(self._room)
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


def _bad_chunks() -> Exception:
    return http.client.HTTPException("the reply's chunks are cut short or malformed")
