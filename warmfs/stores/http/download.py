"""A range of one version over HTTP, resumed where it broke off."""

import errno
import re
from collections.abc import Callable
from typing import NamedTuple

from warmfs.buffers import allocate
from warmfs.cancellation import raise_if_cancelled
from warmfs.errors import object_changed, os_error
from warmfs.options import MIB
from warmfs.stores.base import Entry, clip
from warmfs.stores.http.retries import Retries, Transient
from warmfs.stores.http.transport import Reply, body_cut_short

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Body(NamedTuple):
    """A reply that carries an object's bytes from `start` on. A range past the end has no reply."""

    entry: Entry
    reply: Reply | None = None
    start: int = 0


def range_header(start: int, end: int) -> str:
    return f"bytes={start}" if start < 0 else f"bytes={start}-{end - 1}"


def locate_body(reply: Reply, url: str) -> tuple[int, int]:
    """The offset of a reply's first byte, and the object's size. A server may ignore `Range`."""
    if reply.status == 206 and (match := _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))):
        return int(match[1]), int(match[3])
    if reply.status == 206 and reply.headers.get("Content-Range", "").endswith("/0"):
        return 0, 0  # MinIO's answer to a suffix range of an empty object is `bytes 0--1/0`.
    if reply.status == 200 and reply.headers.get("Content-Length", "").isdecimal():
        return 0, int(reply.headers["Content-Length"])
    raise os_error(errno.EIO, url, f"The server's reply ({reply.status}) does not say which bytes it holds")


class HttpDownload:
    """`request(start, end, version)` makes one attempt; this class does the repeating."""

    def __init__(
        self,
        request: Callable[[int, int, str | None], Body],
        retries: Retries,
        url: str,
        start: int,
        end: int,
        version: str | None,
    ) -> None:
        self._request = request
        self._retries = retries
        self._url = url
        self._reply: Reply | None = None
        self._reply_position = 0
        self.entry = retries.run(lambda: self._open(start, end, version))
        self.position, self.end = clip(start, end, self.entry.size)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.position = offset
        end = offset + len(target)
        while self.position < end:
            self._retries.run(lambda: self._receive(target[self.position - offset :][:MIB]))
            self._retries.note_progress()

    def close(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply.close()

    def _open(self, start: int, end: int, version: str | None) -> Entry:
        body = self._request(start, end, version)
        self._reply, self._reply_position = body.reply, body.start
        # Some servers ignore If-Match.
        if version not in (None, body.entry.version):
            self.close()
            raise object_changed(self._url)
        return body.entry

    def _receive(self, target: memoryview) -> None:
        try:
            if self._reply is None:
                self._open(self.position, self.end, self.entry.version)
            if self._reply_position > self.position:
                raise Transient("the server sent another range than was asked for", attempts=3)
            if self._reply_position < self.position:
                self._skip()
            self.position += self._read_some(target)
        except BaseException:
            self.close()
            raise

    def _skip(self) -> None:
        scratch = allocate(min(self.position - self._reply_position, MIB))
        while self._reply_position < self.position:
            raise_if_cancelled()
            self._read_some(scratch[: self.position - self._reply_position])

    def _read_some(self, target: memoryview) -> int:
        count = self._reply.read_some(target) if self._reply else 0
        if not count:
            raise body_cut_short()
        self._reply_position += count
        return count
