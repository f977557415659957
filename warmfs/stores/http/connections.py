"""A socket on which no wait outlasts a cancellation."""

import contextlib
import io
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from urllib3.util import wait_for_read, wait_for_write

from warmfs.cancellation import CHECK_SECONDS
from warmfs.stores.http.pace import Pace

_RECORD_BYTES = 16 * 1024  # The most that TLS hands over at once.
_SURELY_OPEN_SECONDS = 0.01  # After a reply. A server that hangs up sooner would win the race anyway.
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

Move = Callable[[memoryview], int]


class Connection:
    """Tries before it waits. A call to the system lets another thread in, which costs more than the call."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._early = b""  # Of a reply, taken while waiting for it.
        self._idle_since = 0.0
        # TLS inside a proxy's TLS is no real socket, and cannot take up a send that did not go through.
        self._is_nested = not isinstance(sock, socket.socket)
        self._receive: Move = sock.recv_into
        self._send: Move = sock.send
        if isinstance(sock, ssl.SSLSocket):
            self._receive, self._send = partial(_by_records, sock.recv_into), partial(_by_records, sock.send)
        sock.settimeout(CHECK_SECONDS if self._is_nested else 0)

    def rest(self) -> None:
        self._idle_since = time.monotonic()

    def is_dropped(self) -> bool:
        """While it rests. Whatever the server has sent unasked is a goodbye."""
        return time.monotonic() - self._idle_since > _SURELY_OPEN_SECONDS and wait_for_read(self._socket, 0)

    def send(self, pieces: Iterable[memoryview], pace: Pace) -> None:
        for piece in pieces:
            if self._is_nested:
                self._socket.settimeout(pace.silence)
                self._socket.sendall(piece)
                self._socket.settimeout(CHECK_SECONDS)
            else:
                while piece:
                    piece = piece[pace.move(self._send_some, piece) :]

    def is_answered_within(self, seconds: float) -> bool:
        """Or hung up on. Being readable does not tell, since TLS sends messages of its own."""
        if not wait_for_read(self._socket, seconds):
            return False
        try:
            self._early = self._socket.recv(_RECORD_BYTES)
        except OSError as error:
            return not isinstance(error, (*_NOT_READY, TimeoutError))
        return True

    def receive_into(self, buffer: memoryview) -> int:
        """Raises `TimeoutError` if nothing comes for a moment."""
        if self._early:
            early, self._early = self._early[: len(buffer)], self._early[len(buffer) :]
            buffer[: len(early)] = early
            return len(early)
        return self._patiently(self._receive, buffer, wait_for_read)

    def close(self) -> None:
        self._socket.close()

    __del__ = close

    def _send_some(self, data: memoryview) -> int:
        return self._patiently(self._send, data, wait_for_write)

    def _patiently(self, move: Move, data: memoryview, wait: Any) -> int:
        try:
            return move(data)
        except _NOT_READY:
            pass
        if wait(self._socket, CHECK_SECONDS):
            with contextlib.suppress(*_NOT_READY):
                return move(data)
        raise TimeoutError


def _by_records(move: Move, data: memoryview) -> int:
    """As many as go without waiting. An error after some progress is left for the next call to meet."""
    count = move(data)
    with contextlib.suppress(OSError):
        while 0 < count < len(data) and (more := move(data[count:])):
            count += more
    return count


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

    def makefile(self, mode: str) -> "io.BufferedReader[Incoming]":
        """What http.client asks of a socket."""
        return io.BufferedReader(self, _RECORD_BYTES)
