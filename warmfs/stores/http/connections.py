"""Pooled connections on which no wait outlasts a cancellation."""

import functools
import http.client
import io
import os
import queue
import socket
import ssl
import threading
import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

import requests
import urllib3
from requests.adapters import HTTPAdapter

from warmfs import forks
from warmfs.cancellation import CHECK_SECONDS, raise_if_abandoned, raise_if_cancelled, wait_for
from warmfs.stores.http.pace import Pace
from warmfs.threads import try_to_start


class Exchange(NamedTuple):
    """What a connection must know of the request that its thread is making."""

    target: str  # What follows the host's slash. It may be signed, and urllib3 would log and recode it.
    connect_seconds: float
    sending: Pace
    reply_silence: float


exchange: ContextVar[Exchange] = ContextVar("warmfs_exchange")


class Incoming(io.RawIOBase):
    """A reply's bytes. A body that fails seems to end, since a buffer drops what came before an error."""

    def __init__(self, sock: socket.socket, keeper: io.IOBase, pace: Pace) -> None:
        self.pace = pace
        self.is_in_body = False
        self.failure: OSError | None = None
        self._receive = sock.recv_into
        self._keeper = keeper  # Holds the socket open for a reply that outlives its connection.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = 0 if self.failure else self.pace.move(self._receive, buffer)
        except OSError as error:
            if not self.is_in_body:
                raise
            self.failure, count = error.with_traceback(None), 0
        if not count and not self.is_in_body:  # http.client would take half of the headers for all.
            raise http.client.RemoteDisconnected("the server hung up before it had answered")
        return count

    def close(self) -> None:
        self._keeper.close()
        super().close()


class Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, method: str | None = None) -> None:
        super().__init__(sock, method=method)
        check = raise_if_cancelled if method in ("GET", "HEAD") else raise_if_abandoned
        self.incoming = Incoming(sock, self.fp.detach(), Pace(exchange.get().reply_silence, check))
        self.fp = io.BufferedReader(self.incoming)

    def begin(self) -> None:
        super().begin()
        self.incoming.is_in_body = True
        self.incoming.pace.total = 0  # Headers come again with each attempt, so they are no progress.


class _Connection(urllib3.connection.HTTPConnection):
    def connect(self) -> None:
        """On a thread that can be left behind, since nothing interrupts a name lookup or a handshake."""
        self.timeout = exchange.get().connect_seconds
        self.response_class = http.client.HTTPResponse  # A proxy's tunnel is dug under that time-out.
        done, unwanted = threading.Event(), threading.Event()
        errors: list[BaseException] = []

        def connect() -> None:
            try:
                super(_Connection, self).connect()
            except BaseException as error:
                errors.append(error)
            done.set()
            if unwanted.is_set():
                self.close()

        try:
            if not try_to_start(threading.Thread(target=connect, name="warmfs-connect", daemon=True)):
                connect()
            wait_for(done.wait)
        except BaseException:
            unwanted.set()
            raise
        if errors:
            raise errors.pop()
        self.response_class, self.timeout = Response, CHECK_SECONDS
        self.sock.settimeout(CHECK_SECONDS)

    def putrequest(self, method: str, url: str, *others: Any, **named: Any) -> None:
        super().putrequest(method, url + exchange.get().target, *others, **named)

    def send(self, data: Any) -> None:
        if self.sock is None:
            self.connect()
        if self.response_class is not Response:
            super().send(data)
        elif isinstance(self.sock, socket.socket):
            view, pace = memoryview(data), exchange.get().sending
            while view:
                view = view[pace.move(self.sock.send, view) :]
        else:  # TLS inside a proxy's TLS cannot take up a send that has timed out.
            self.sock.settimeout(exchange.get().reply_silence)
            super().send(data)


@functools.cache
def _cancellable(kind: type) -> type:
    return kind if issubclass(kind, _Connection) else type(kind.__name__, (_Connection, kind), {})


class Adapter(HTTPAdapter):
    """Loads the trusted certificates once, not for each of dozens of connections."""

    def __init__(self, connections: int, verify: bool | str) -> None:
        super().__init__(pool_connections=64, pool_maxsize=connections)
        self._verify = verify
        self._context: ssl.SSLContext | None = None
        self._queues: weakref.WeakSet[queue.Queue[Any]] = weakref.WeakSet()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        """urllib3 empties every pool at exit, and would wait for ever for a lock that a lost thread held."""
        for connections in list(self._queues):
            if connections.mutex.locked():
                connections.mutex.release()

    def get_connection_with_tls_context(self, *arguments: Any, **named: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **named)
        if not issubclass(pool.ConnectionCls, _Connection):
            self._queues.add(pool.pool)
            pool.ConnectionCls = _cancellable(pool.ConnectionCls)
        return pool

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, bool(self._verify), cert)
        if host["scheme"] == "https" and self._verify:
            if self._context is None:
                trusted = requests.utils.DEFAULT_CA_BUNDLE_PATH if self._verify is True else self._verify
                context = urllib3.util.create_urllib3_context()
                context.load_verify_locations(**{"capath" if os.path.isdir(trusted) else "cafile": trusted})
                self._context = context
            pool["ssl_context"] = self._context
        return host, pool

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        pass
