"""A socket on which no wait outlasts a cancellation."""

import copy
import errno
import io
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from typing import Any

from urllib3.util import wait_for_read, wait_for_write

from warmfs.cancellation import CHECK_SECONDS
from warmfs.stores.http.pace import Pace

_RECORD_BYTES = 16 * 1024  # The most that TLS hands over at once.
_SURELY_OPEN_SECONDS = 0.01  # After a reply. A server that hangs up sooner would win the race anyway.
_LONGEST_REST_SECONDS = 60  # Gateways forget an idle connection after minutes, and tell nobody.
_REFUSAL = re.compile(rb"^HTTP/1\.[01] +[3-5]", re.MULTILINE)
_HUNG_UP = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

Move = Callable[[memoryview], int]


class Connection:
    """Tries before it waits. A call to the system lets another thread in, which costs more than the call."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._early = b""  # Of a reply, taken while waiting for it.
        self._idle_since = 0.0
        self._failure: OSError | None = None  # The system reports a reset once, and then an ordinary end.
        self.has_rested = False
        self.is_out_of_step = False  # A request was not sent to its end.
        # TLS inside a proxy's TLS is no real socket, and cannot take up a send that did not go through.
        self._is_nested = not isinstance(sock, socket.socket)
        self._receive: Move = sock.recv_into
        self._send: Move = sock.send
        if isinstance(sock, ssl.SSLSocket):
            self._receive = _Records(sock).receive
        self._has_records = isinstance(sock, ssl.SSLSocket)
        sock.settimeout(CHECK_SECONDS if self._is_nested else 0)

    @property
    def has_replied(self) -> bool:
        """As against hung up, once it is answered."""
        return bool(self._early)

    def rest(self) -> None:
        self._idle_since, self.has_rested = time.monotonic(), True

    def is_dropped(self) -> bool:
        """While it rests. Whatever the server has sent unasked is a goodbye."""
        rested = time.monotonic() - self._idle_since
        if self._early or self._failure or rested > _LONGEST_REST_SECONDS:
            return True
        return rested > _SURELY_OPEN_SECONDS and wait_for_read(self._socket, 0)

    def send(self, pieces: Iterable[memoryview], pace: Pace) -> None:
        """A server that refuses a body may hang up on it or stop reading it, and its reply says why."""
        try:
            for piece in pieces:
                if self._is_nested:
                    self._socket.settimeout(pace.silence)
                    self._socket.sendall(piece)
                    self._socket.settimeout(CHECK_SECONDS)
                else:
                    while piece:
                        piece = piece[pace.move(self._send_some, piece) :]
        except _HUNG_UP:
            self.is_out_of_step = True

    def is_answered_within(self, seconds: float) -> bool:
        """Or hung up on. Being readable does not tell, since TLS sends messages of its own."""
        return bool(self._early or self._failure) or self._listen(seconds)

    def receive_into(self, buffer: memoryview) -> int:
        """Raises `TimeoutError` if nothing comes for a moment."""
        if self._early:
            early, self._early = self._early[: len(buffer)], self._early[len(buffer) :]
            buffer[: len(early)] = early
            return len(early)
        if self._failure:
            raise copy.copy(self._failure)  # A traceback on the one that is kept would make a cycle.
        return self._patiently(self._receive, buffer, wait_for_read)

    def close(self) -> None:
        self._socket.close()

    __del__ = close

    def _listen(self, seconds: float) -> bool:
        if not wait_for_read(self._socket, seconds):
            return False
        buffer = memoryview(bytearray(_RECORD_BYTES))
        try:
            self._early += buffer[: self._receive(buffer)]
        except OSError as error:
            if isinstance(error, (*_NOT_READY, TimeoutError)) and error.errno != errno.ETIMEDOUT:
                return False
            self._failure = copy.copy(error)
        return True

    def _send_some(self, data: memoryview) -> int:
        try:
            return self._patiently(self._send, data, wait_for_write)
        except TimeoutError:
            if len(self._early) < _RECORD_BYTES and self._listen(0) and _REFUSAL.search(self._early):
                raise BrokenPipeError from None
            raise

    def _patiently(self, move: Move, data: memoryview, wait: Any) -> int:
        try:
            count = move(data)
        except _NOT_READY:
            if not wait(self._socket, CHECK_SECONDS):
                raise TimeoutError from None
            try:
                count = move(data)
            except _NOT_READY:
                raise TimeoutError from None
        return self._move_more_records(move, data, count) if self._has_records else count

    def _move_more_records(self, move: Move, data: memoryview, count: int) -> int:
        """As many as go without waiting. An error after some progress is left for the next call."""
        try:
            while 0 < count < len(data) and (more := move(data[count:])):
                count += more
        except _NOT_READY:
            pass
        except OSError as error:
            if move is self._receive:
                self._failure = copy.copy(error)
        return count


class _Records:
    """Many servers close without TLS's goodbye. Some releases of Python report a reset as that too."""

    def __init__(self, sock: ssl.SSLSocket) -> None:
        self._socket = sock
        self._has_ended = False  # OpenSSL tells only once how it did.
        sock.suppress_ragged_eofs = False  # type: ignore[attr-defined]

    def receive(self, buffer: memoryview) -> int:
        try:
            return 0 if self._has_ended else self._socket.recv_into(buffer)
        except ssl.SSLEOFError as error:
            if not getattr(error, "reason", None):  # From release 3 on, OpenSSL names a close.
                try:
                    self._socket.getpeername()
                except OSError:
                    raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer") from None
            self._has_ended = True
            return 0


class Incoming(io.RawIOBase):
    """A reply's bytes. A body that fails seems to end, since a buffer drops what came before an error."""

    def __init__(self, connection: Connection, pace: Pace) -> None:
        self.pace = pace
        self.is_in_body = False
        self.failure: OSError | None = None
        self._receive = connection.receive_into

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.failure else self.pace.move(self._receive, buffer)
        except OSError as error:
            if not self.is_in_body:
                raise
            self.failure = error.with_traceback(None)
            return 0
