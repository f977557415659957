"""A range of one version over HTTP, resumed where it broke off."""

import errno
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from warmfs.buffers import allocate
from warmfs.cancellation import raise_if_cancelled
from warmfs.errors import object_changed, os_error
from warmfs.options import KIB, MIB
from warmfs.stores.base import ENDLESS, UNKNOWN_SIZE, Entry, clip, is_changed, is_private
from warmfs.stores.checksums import Checksum
from warmfs.stores.http.failures import body_cut_short
from warmfs.stores.http.hedging import Stalled
from warmfs.stores.http.retries import Retries, Transient
from warmfs.stores.http.transport import Reply
from warmfs.stores.verifying import DamagedDownload, Verifier

_SLOWEST_BYTES_PER_SECOND = 8 * KIB  # Going on over another connection loses nothing.
_ATTEMPTS_IF_DAMAGED = 8
_CONTENT_RANGE = re.compile(r"bytes (-?\d+)-(\d+)/(\d+|\*)")


class Body(NamedTuple):
    """A reply that carries an object's bytes from `start` on. A range past the end has no reply."""

    entry: Entry
    reply: Reply | None = None
    start: int = 0
    checksum: Checksum | None = None  # Of the whole object.


def range_header(start: int, end: int) -> str:
    if start < 0:
        return f"bytes={start}"
    return f"bytes={start}-{end - 1 if end < ENDLESS else ''}"


def to_body(
    reply: Reply, url: str, describe: Callable[[int], Entry], checksum: Checksum | None = None
) -> Body:
    """`describe(size)` makes the entry. A server may have ignored `Range`, or not know the size."""
    try:
        start, size = _locate(reply, url)
        entry = describe(size)
        if entry.size == UNKNOWN_SIZE and not entry.is_streamed:
            raise os_error(errno.EIO, url, "The server's reply does not say how large the object is")
        return Body(entry, reply, start, checksum)
    except BaseException:
        reply.close()
        raise


def _locate(reply: Reply, url: str) -> tuple[int, int]:
    content_range, length = reply.headers.get("Content-Range", ""), reply.headers.get("Content-Length", "")
    if reply.status != 206:
        is_known = length.isdecimal() and "Transfer-Encoding" not in reply.headers
        return 0, int(length) if is_known else UNKNOWN_SIZE
    if match := _CONTENT_RANGE.fullmatch(content_range):
        # Some servers count back past the start for a suffix that is longer than the object.
        return max(int(match[1]), 0), UNKNOWN_SIZE if match[3] == "*" else int(match[3])
    if content_range.endswith("/0"):
        return 0, 0  # MinIO's answer to a suffix range of an empty object is `bytes 0--1/0`.
    raise os_error(errno.EIO, url, "The server's partial reply does not say which bytes it holds")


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
        verifier: Verifier | None = None,
    ) -> None:
        self._verifier = verifier
        self.checksum: Checksum | None = None
        self._request = request
        self._retries = retries
        self._url = url
        self._reply: Reply | None = None
        self._reply_position = 0
        self.entry = entry = retries.run(lambda: self._open(start, end, version))
        if entry.is_streamed:
            self.position = self._reply_position
            self.end = ENDLESS if entry.size == UNKNOWN_SIZE else entry.size
        else:
            self.position, self.end = clip(start, end, entry.size)
        # With no version to vouch for it, a second reply must repeat all that the first has delivered.
        self._is_doubtful = entry.is_streamed and is_private(entry.version)
        self._first = self._checked_end = self.position
        self._checksum = self._reply_checksum = 0

    def read_into(self, offset: int, target: memoryview) -> None:
        """All of an object in one call is checked here, so that it never reaches a cache damaged."""
        is_whole = not offset and 0 < self.entry.size <= min(len(target), self.end)
        for attempts_left in reversed(range(_ATTEMPTS_IF_DAMAGED)):
            self._fill(offset, target)
            if not (
                is_whole and self._verifier and (check := self._verifier.start(self._url, self.checksum))
            ):
                return
            self.close()  # Hashing needs no request slot.
            try:
                check.add(0, target[: self.entry.size])
                check.finish()
                return
            except DamagedDownload as damage:
                if not attempts_left:
                    raise OSError(*damage.args, self._url) from None  # Of a kind that nobody tries again.
                self._retries.back_off(Transient(str(damage.strerror)))

    def close(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply.close()

    def _fill(self, offset: int, target: memoryview) -> None:
        self.position = offset
        end = offset + len(target)
        while self.position < min(end, self.end):
            try:
                self._retries.run(lambda: self._receive(target[self.position - offset :][:MIB]))
            except Stalled:
                continue
            if not (self._reply and self._reply.pace.is_trickling):
                self._retries.note_progress()

    def _open(self, start: int, end: int, version: str | None) -> Entry:
        body = self._request(start, end, version)
        self._reply, self._reply_position, self._reply_checksum = body.reply, body.start, 0
        if is_changed(version, body.entry):  # Some servers ignore conditions.
            self.close()
            raise object_changed(self._url)
        self.checksum = self.checksum or body.checksum
        if body.reply and body.entry.is_streamed:
            body.reply.give_up_slot()  # It stays open for as long as its file does.
        elif body.reply and body.reply.status == 206:
            body.reply.pace.slowest = _SLOWEST_BYTES_PER_SECOND
            body.reply.watch_for_stalls()
        return body.entry

    def _receive(self, target: memoryview) -> None:
        try:
            if self._reply is None:
                self._open(self._first if self._is_doubtful else self.position, self.end, self.entry.version)
            if self._reply_position > self.position:
                raise Transient("the server sent another range than was asked for", attempts=3)
            self._skip_to(self._checked_end)
            if self._reply_checksum != self._checksum:
                raise object_changed(self._url)
            self._skip_to(self.position)
            if self.position < self.end:
                self.position += self._read_some(target)
            if (
                self._reply
                and self._reply.status == 206
                and self._reply.is_used_up
                and self.position < self.end
            ):
                self.close()  # The server caps its ranges, so the rest takes another request.
                self._first, self._checked_end, self._checksum = self.position, self.position, 0
        except BaseException:
            self.close()
            raise

    def _skip_to(self, offset: int) -> None:
        if self._reply_position < offset:
            scratch = allocate(min(offset - self._reply_position, MIB))
            while self._reply_position < min(offset, self.end):
                raise_if_cancelled()
                self._read_some(scratch[: offset - self._reply_position])

    def _read_some(self, target: memoryview) -> int:
        count = self._reply.read_some(target) if self._reply else 0
        if not count:
            if self.entry.size != UNKNOWN_SIZE or (self._reply and self._reply.is_cut_short):
                raise body_cut_short()
            if self._reply_position < self._checked_end:
                raise object_changed(self._url)
            self.position = self.end = self._reply_position
        self._reply_position += count
        if self._is_doubtful:
            self._reply_checksum = zlib.crc32(target[:count], self._reply_checksum)
            if self._reply_position > self._checked_end:
                self._checked_end, self._checksum = self._reply_position, self._reply_checksum
        return count
