"""A loopback proxy that records requests and spoils the ones that it is told to.

    with FaultProxy(endpoint) as proxy:
        proxy.spoil(cut_after(70_000), method="GET", times=1)

A fault is a function `(request, forward) -> Response | None`. `forward(request)` asks the real server;
returning None hangs up without a word. Given a function for an endpoint, the proxy is a mock server.
"""

import contextlib
import dataclasses
import http.client
import math
import socket
import ssl
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]  # Names in lower case.
    body: bytes
    client_port: int

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.target).path)

    @property
    def query(self) -> dict[str, str]:
        return {name: values[0] for name, values in parse_qs(urlsplit(self.target).query, True).items()}


@dataclasses.dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict[str, str] = dataclasses.field(default_factory=dict)  # Names in lower case.
    cut_after: int | None = None
    is_chunked: bool = False  # Sent without a length.


Forward = Callable[[Request], Response]
Fault = Callable[[Request, Forward], Response | None]


def error(status: int, code: str, **headers: str) -> Fault:
    body = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode()
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request, forward: Response(status, body, named)


def cut_after(count: int) -> Fault:
    return lambda request, forward: dataclasses.replace(forward(request), cut_after=count)


def hang_up(request: Request, forward: Forward) -> None:
    """The request never arrives."""


def lose_reply(request: Request, forward: Forward) -> None:
    forward(request)


def flip_a_byte(request: Request, forward: Forward) -> Response:
    body = bytearray(request.body)
    body[len(body) // 2] ^= 1
    return forward(dataclasses.replace(request, body=bytes(body)))


def without_headers(*names: str) -> Fault:
    """For servers that do not check signatures."""

    def fault(request: Request, forward: Forward) -> Response:
        headers = {name: value for name, value in request.headers.items() if name not in names}
        return forward(dataclasses.replace(request, headers=headers))

    return fault


@dataclasses.dataclass
class _Rule:
    fault: Fault
    matches: Callable[[Request], bool]
    remaining: float


class FaultProxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream: str | Forward, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self._upstream = upstream
        self._lock = threading.Lock()  # Guards the rules and the counts.
        self._rules: list[_Rule] = []
        self._in_flight = 0
        self.most_in_flight = 0
        self.requests: list[Request] = []

    def __enter__(self) -> "FaultProxy":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()

    def spoil(
        self,
        fault: Fault,
        *,
        method: str | None = None,
        query: str | None = None,
        when: Callable[[Request], bool] = lambda request: True,
        times: float = math.inf,
    ) -> None:
        """Apply `fault` to the next `times` requests that have that method and query field."""

        def matches(request: Request) -> bool:
            return method in (None, request.method) and query in (None, *request.query) and when(request)

        with self._lock:
            self._rules.append(_Rule(fault, matches, times))

    def reset(self) -> None:
        with self._lock:
            self._rules, self.requests, self.most_in_flight = [], [], 0

    def methods(self) -> list[str]:
        return [request.method for request in self.requests]

    def answer(self, request: Request) -> Response | None:
        with self._lock:
            self.requests.append(request)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
            rule = next((rule for rule in self._rules if rule.remaining and rule.matches(request)), None)
            if rule:
                rule.remaining -= 1
        try:
            return rule.fault(request, self._forward) if rule else self._forward(request)
        finally:
            with self._lock:
                self._in_flight -= 1

    def handle_error(self, request: object, client_address: object) -> None:
        """Clients hang up on unwanted bodies; a fault that raises shows as a hang-up."""

    def _forward(self, request: Request) -> Response:
        if callable(self._upstream):
            return self._upstream(request)
        server = urlsplit(self._upstream).netloc
        with contextlib.closing(http.client.HTTPConnection(server, timeout=60)) as connection:
            connection.request(request.method, request.target, request.body or None, request.headers)
            reply = connection.getresponse()
            return Response(reply.status, reply.read(), {name.lower(): v for name, v in reply.getheaders()})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FaultProxy

    def relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(length), self.client_address[1])
        response = self.server.answer(request) if len(request.body) == length else None
        if response:
            self._send(response)
        if response is None or response.cut_after is not None:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    def _send(self, response: Response) -> None:
        headers = {n: v for n, v in response.headers.items() if n not in ("connection", "transfer-encoding")}
        body = response.body
        if response.is_chunked:
            headers["transfer-encoding"] = "chunked"
            chunks = [*(body[start : start + 1000] for start in range(0, len(body), 1000)), b""]
            body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
        elif self.command != "HEAD":
            headers["content-length"] = str(len(body))
        self.send_response_only(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: response.cut_after])
