"""A socket on which no wait outlasts a cancellation."""

import io
import socket
from collections.abc import Iterable
from typing import Any

import urllib3

from warmfs.cancellation import CHECK_SECONDS
from warmfs.stores.http.pace import Pace

_FIRST_BYTES = 16 * 1024  # A whole record of TLS.


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._early = b""  # Of a reply, taken while waiting for it.
        self._wait_at_most(CHECK_SECONDS)

    def is_dropped(self) -> bool:
        """While idle. Whatever the server has sent unasked is a goodbye."""
        return urllib3.util.wait_for_read(self._socket, timeout=0)

    def send(self, pieces: Iterable[memoryview], pace: Pace) -> None:
        for piece in pieces:
            if isinstance(self._socket, socket.socket):
                while piece:
                    piece = piece[pace.move(self._socket.send, piece) :]
            else:  # TLS inside a proxy's TLS cannot take up a send that has timed out.
                self._wait_at_most(pace.silence)
                self._socket.sendall(piece)
                self._wait_at_most(CHECK_SECONDS)

    def is_answered_within(self, seconds: float) -> bool:
        """Or hung up on. Being readable would not tell, since TLS sends messages of its own."""
        self._wait_at_most(seconds)
        try:
            self._early = self._early or self._socket.recv(_FIRST_BYTES)
        except OSError as error:
            return not isinstance(error, TimeoutError) or bool(error.errno)
        finally:
            self._wait_at_most(CHECK_SECONDS)
        return True

    def receive_into(self, buffer: memoryview) -> int:
        if not self._early:
            return self._socket.recv_into(buffer)
        early, self._early = self._early[: len(buffer)], self._early[len(buffer) :]
        buffer[: len(early)] = early
        return len(early)

    def close(self) -> None:
        self._socket.close()

    __del__ = close

    def _wait_at_most(self, seconds: float) -> None:
        if self._socket.gettimeout() != seconds:
            self._socket.settimeout(seconds)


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
        return io.BufferedReader(self, _FIRST_BYTES)
