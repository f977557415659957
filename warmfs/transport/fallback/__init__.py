"""The transport of an install without the engine: requests, on threads.

A thread waits only on bytes of its own. It copies to and from the caller's under a lock, which is therefore
all that `close` has to wait for.
"""

import errno
import http.client
import re
import ssl
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import requests
import urllib3

from warmfs.runtime import forks, hashing
from warmfs.runtime.buffers import Target, scatter
from warmfs.runtime.interpreter import RLock, shared_view
from warmfs.runtime.parallel import Workers
from warmfs.transport.fallback.adapter import CUT_SHORT, Adapter, Failed, MeteredSocket, Response
from warmfs.transport.interface import SMALL_BODY_BYTES, Failure, FailureKind, RouteSettings, Waker

UNWATCHED_SILENCE_SECONDS = 60.0  # For work on the caller's own thread, which then cannot time it.
_SEND_BYTES = 128 * 1024
_RECEIVE_BYTES = 512 * 1024  # Still in the processor's cache when it is copied.
_TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_VALUE = re.compile(r"[\t -~\x80-\xff]*")
_UNFIT = "A URL or a header holds a line break or another character that HTTP cannot carry"

_workers = Workers(sys.maxsize)  # The caller limits its requests.
_submitting = forks.Lock()  # Or a thread that is being started for another would look like a lack of them.


class Route:
    def __init__(self, settings: RouteSettings) -> None:
        self._adapter = Adapter(settings)

    def set_addresses(self, addresses: Sequence[str]) -> None:
        """Ignored: urllib3 looks names up itself."""

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: Sequence[memoryview]
    ) -> "Exchange":
        are_fit = all(_TOKEN.fullmatch(name) and _VALUE.fullmatch(value) for name, value in headers.items())
        if not (are_fit and _TOKEN.fullmatch(method) and re.fullmatch("[!-~]+", target)):
            raise ValueError(_UNFIT)
        request = requests.PreparedRequest()
        request.method, request.url = method, self._adapter.url
        request.headers = requests.structures.CaseInsensitiveDict(headers)
        return Exchange(self._adapter, request, target, body)

    def drop_idle(self) -> None:
        self._adapter.drop_idle()


class Exchange:
    """One request and its reply, as `interface.Exchange` describes them. The lock guards all its state."""

    status = landed = crc = 0
    is_reused = has_ended = _is_closed = _has_received = _is_small = False
    failure: Failure | None = None
    patience: float | None = None
    reply: Response  # The connection sets it.
    _socket: MeteredSocket | None = None
    _response: Any = None  # urllib3's.
    _fields: Sequence[tuple[str, str]] = ()
    _offset = 0  # In the view of the body that is being sent.
    _held = b""  # Read, and not yet landed.
    _is_finished = False  # No more will be read.
    _pending_failure: Failure | None = None  # It becomes `failure` once `_held` has landed.
    _receiving: tuple[int, int, Sequence[Target], str | None] | None = None  # The unfinished `receive`.
    _waiter: tuple[Waker, int, int] | None = None
    _is_busy = True  # A thread has the connection.

    def __init__(self, adapter: Adapter, request: Any, target: str, body: Sequence[memoryview]) -> None:
        self._lock = RLock()
        self._target = target
        self._body = [shared_view(view).cast("B") for view in reversed(body) if view.nbytes]
        self.unsent = sum(map(len, self._body))
        forks.reset_in_children(self)
        self._start(adapter, request)

    @property
    def moved(self) -> int:
        return self._socket.moved if self._socket else 0

    def headers(self) -> dict[str, str]:
        joined: dict[str, str] = {}
        for spelling, raw in self._fields:
            name, value = spelling.lower(), re.sub(r"[\r\n]+[ \t]*", " ", raw).strip(" \t")
            joined[name] = f"{joined[name]}, {value}" if name in joined else value
        return joined

    def spellings(self) -> list[str]:
        return [name for name, _ in self._fields]

    def poll(self, waker: Waker, token: int, landed: int) -> bool:
        with self._lock:
            self._waiter = None if self._is_over(landed) else (waker, token, landed)
            return self._waiter is None

    def take(self) -> bytes | None:
        with self._lock:
            if not (self._is_small and self._is_finished) or self._pending_failure or self._has_received:
                return None
            self.has_ended, self._is_small, body, self._held = True, False, self._held, b""
            return body

    def receive(
        self, start: int, end: int, targets: Sequence[Target], algorithm: str | None, crc: int
    ) -> None:
        with self._lock:
            self.landed, self.crc, self._has_received = 0, crc, True
            self._receiving = None if self._is_closed else (start, end, list(targets), algorithm)
            self._advance()
            if self._is_busy or not self._receiving:
                return
            self._is_busy = True
        self._start()

    def close(self) -> None:
        if sys.is_finalizing():  # A thread that holds the lock will never run again.
            self._lock = RLock()
        with self._lock:
            self._is_closed, self._receiving, self._body = True, None, []
            if self._socket and not self._is_finished:
                self._socket.cut()
            if not self._is_busy:
                self._finish(CUT_SHORT)
            self._advance()

    def __del__(self) -> None:
        if self._response is not None:
            self.close()

    def after_fork(self) -> None:
        self._lock, self._waiter = RLock(), None
        if not self._is_finished:
            forks.never_finalize(self)  # Another thread may have been inside its reader.
            self.failure = self._pending_failure = Failure(
                "broken", "the connection belongs to the parent process"
            )
            self._is_finished, self._is_busy, self._receiving, self._held = True, True, None, b""

    def attach(self, metered: MeteredSocket, is_reused: bool) -> tuple[str, Iterator[bytes] | None]:
        """The connection calls it, for the target and the body."""
        with self._lock:
            self._socket, self.is_reused = metered, is_reused  # Even if closed: it holds the descriptor open.
            if self._is_closed:
                raise Failed(*CUT_SHORT)
        return self._target, iter(self._next_piece, b"") if self.unsent else None

    def _next_piece(self) -> bytes:
        with self._lock:
            if not (views := self._body):
                return b""
            # No slice is kept: without the GIL, one that this thread has made would outlive `close`.
            piece = bytes(views[-1][self._offset : self._offset + _SEND_BYTES])
            self._offset += len(piece)
            if self._offset == len(views[-1]):
                views.pop()
                self._offset = 0
            self.unsent -= len(piece)
            return piece

    def _start(self, *asking: Any) -> None:
        """Where no thread is to be had, as at exit, the caller does the work."""
        caller = threading.get_ident()
        try:
            if sys.is_finalizing():
                return self._work(caller, *asking)
            with _submitting:
                return _workers.submit(lambda: self._work(caller, *asking)).run_if_queued()
        except BaseException:  # Ctrl-C, which may leave the caller nothing to close.
            self.close()
            raise

    def _work(self, caller: int, *asking: Any) -> None:
        self.patience = UNWATCHED_SILENCE_SECONDS if threading.get_ident() == caller else None
        try:
            if asking:
                self._ask(*asking)
            data = None
            while size := self._note(data):
                data = self.reply.read1(size)
        except Exception as error:
            with self._lock:
                self._is_busy = False
                self._finish(_failure_of(error, is_connected=self._socket is not None))
                self._advance()

    def _ask(self, adapter: Adapter, request: Any) -> None:
        request.body, seconds = self, adapter.settings.connect_seconds
        try:
            self._response = adapter.send(
                request, stream=True, timeout=(seconds, None), proxies=adapter.proxies
            )
        finally:
            request.body, self._body = None, []
        self._is_small = self.reply.length is not None and self.reply.length <= SMALL_BODY_BYTES
        self._fields, self.status = list(self.reply.headers.raw_items()), self.reply.status

    def _note(self, data: bytes | None) -> int:
        """Takes what has been read, and says how much to read next. With 0 the thread is done."""
        with self._lock:
            self._held += data or b""
            if self._is_closed or (data == b"" and self.reply.length):
                self._finish(CUT_SHORT)
            elif data == b"" or self.reply.length == 0:
                self._finish(None)
            self._advance()
            size = SMALL_BODY_BYTES if self._is_small else 0
            if self._receiving:
                size = min(self._receiving[1] - self._receiving[0] - self.landed, _RECEIVE_BYTES)
            self._is_busy = bool(size) and not self._is_finished
            return size if self._is_busy else 0

    def _finish(self, failure: Failure | None) -> None:
        """Gives up the connection before the end is announced, so that the next request finds it."""
        if self._is_finished:
            return
        self._is_finished, self._pending_failure = True, failure
        response, self._response = self._response, None
        if self._socket:
            self._socket.hold.close()
        if response is not None:
            # MinIO closes after a 412 without saying so, and a write that met that close would be in doubt.
            if not failure and self._socket and self._socket.has_sent_all and self.status != 412:
                self.reply.close()
                response.connection.rested_at = time.monotonic()
                response.release_conn()
            response.close()
            response.release_conn()

    def _advance(self) -> None:
        """Lands what is held, and wakes whoever has waited for that."""
        if self._receiving:
            start, end, _, algorithm = self._receiving
            piece = memoryview(self._held)[: end - start - self.landed]
            try:
                scatter(start + self.landed, piece, self._receiving[2])
                crc = hashing.crc(algorithm, piece, before=self.crc) if algorithm and piece else self.crc
                self.landed, self.crc, self._held = self.landed + len(piece), crc, self._held[len(piece) :]
            except OSError as error:
                if not error.errno:  # A signal handler's.
                    raise
                self.failure = _described("file", error)
                self.close()
            if start + self.landed == end or self._is_finished:
                self._receiving = None
        if self._is_finished and not (self._held or self._is_closed):
            self.failure, self.has_ended = self._pending_failure, not self._pending_failure
        if (waiter := self._waiter) and self._is_over(waiter[2]):
            self._waiter = None
            waiter[0].wake(waiter[1])

    def _is_over(self, landed: int) -> bool:
        if self._has_received:
            return not self._receiving or self.landed >= landed
        return self._is_closed or self._is_finished or (self.status > 0 and not self._is_small)


def choose_proxy(origin: str, proxies: Mapping[str, str] | None) -> str | None:
    """By the rules of requests, for the engine too. Without `proxies`, the environment names them."""
    named = requests.utils.get_environ_proxies(origin) if proxies is None else dict(proxies)
    return requests.utils.select_proxy(origin, named)


def _failure_of(error: BaseException, is_connected: bool) -> Failure:
    """In our words or the system's, since those of the libraries may quote a reply or a proxy's password."""
    if isinstance(error, requests.exceptions.InvalidSchema):
        return Failure("connect", "a SOCKS proxy needs PySocks: pip install pysocks")
    while isinstance(error, requests.RequestException | urllib3.exceptions.HTTPError):
        causes = (error.__cause__, *error.args, error.__context__)
        if not (cause := next((each for each in causes if isinstance(each, BaseException)), None)):
            break
        error = getattr(cause, "socket_err", None) or cause  # PySocks wraps too.
    if isinstance(error, Failed) and (is_connected or error.args[0] == "certificate"):
        return Failure(*error.args)
    if is_connected:
        if isinstance(error, http.client.BadStatusLine | http.client.UnknownProtocol):
            return Failure("not http", "the reply is not HTTP")
        if isinstance(error, http.client.IncompleteRead):
            return Failure("broken", "the reply's chunks are cut short or malformed")
        return _described("broken" if isinstance(error, OSError) else "malformed", error)
    if isinstance(error, ssl.SSLCertVerificationError | urllib3.util.ssl_match_hostname.CertificateError):
        return Failure("certificate", f"the certificate is not trusted: {error}")
    if isinstance(error, TimeoutError):
        return Failure("connect timeout", "no connection was made in time", errno.ETIMEDOUT)
    if refusal := re.match("Tunnel connection failed: ([0-9]{3})", str(error)):
        return Failure("connect", f"the proxy refused a tunnel with status {refusal[1]}")
    if isinstance(error, http.client.HTTPException):
        return Failure("connect", "the proxy made no tunnel")
    return _described("tls" if isinstance(error, ssl.SSLError) else "connect", error)


def _described(kind: FailureKind, error: BaseException) -> Failure:
    if not isinstance(error, OSError) or not error.strerror:
        where = "the reply" if kind == "malformed" else "the connection"
        return Failure(kind, f"{type(error).__name__} in {where}")
    return Failure(kind, error.strerror, 0 if isinstance(error, ssl.SSLError) else max(error.errno or 0, 0))
