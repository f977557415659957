"""HTTP behind a simulated link, counted. GET /report returns and resets a server's counts."""

import contextlib
import json
import socketserver
import ssl
import time
from collections.abc import Callable, Iterator
from urllib.parse import parse_qs, urlsplit

import fastcrc

from tools.bench.pacing import SHAPES, Pacer, Transfer


class Report:
    def __init__(self) -> None:
        self.cpu_at_start = time.process_time()
        self.requests: list[str] = []
        self.sent: list[int] = []
        self.received: list[int] = []
        self.parts: dict[int, tuple[int, int]] = {}  # Of the last finished upload: size and CRC32C by number.


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, connection: type["Link"], shape: str = "cloud", certificate: str = "") -> None:
        super().__init__(("127.0.0.1", 0), connection)
        self.report = Report()
        self.pacer = Pacer(SHAPES[shape])
        self.tls = None
        if certificate:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(certificate)

    def run(self) -> None:
        with self:
            print(f"{'https' if self.tls else 'http'}://127.0.0.1:{self.server_address[1]}", flush=True)
            self.serve_forever()


class Link(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: Server

    def setup(self) -> None:
        if self.server.tls:  # The first read shakes hands, in this connection's thread.
            self.request = self.server.tls.wrap_socket(
                self.request, server_side=True, do_handshake_on_connect=False
            )
        super().setup()

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # Clients hang up when they please.
            while line := self.rfile.readline():
                method, self.target, _ = line.decode().split()
                self.headers = {}
                self.read_headers()
                url = urlsplit(self.target)
                query = parse_qs(url.query, keep_blank_values=True)
                if url.path == "/report":
                    self.server.pacer.seed(int(query.get("seed", ["0"])[0]))
                    self.send_report()
                    continue
                self.server.report.requests.append(method)
                if self.headers.get("expect", "").lower() == "100-continue":
                    self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                self.answer(method, url.path, query)

    def answer(self, method: str, path: str, query: dict[str, list[str]]) -> None:
        raise NotImplementedError

    def read_headers(self) -> None:
        while header := self.rfile.readline().decode().strip():
            name, _, value = header.partition(":")
            self.headers[name.lower()] = value.strip()

    @property
    def body_size(self) -> int:
        return int(self.headers.get("x-amz-decoded-content-length") or self.headers.get("content-length", 0))

    def receive(self, room: Callable[[int, int], memoryview]) -> Iterator[memoryview]:
        """Fills and yields `room(offset, count)` for each piece of the body. Trailers join the headers."""
        transfer, received = Transfer(self.server.pacer), 0
        for length in self._run_lengths():
            end = received + length
            while received < end:
                piece = room(received, min(transfer.chunk, end - received))
                if self.rfile.readinto(piece) < len(piece):
                    raise ConnectionError
                yield piece
                received += len(piece)
                transfer.carry(len(piece))
        self.server.report.received.append(received)

    def receive_checksummed(self, room: Callable[[int, int], memoryview]) -> int:
        checksum = 0
        for piece in self.receive(room):
            checksum = fastcrc.crc32.iscsi(piece, checksum)
        return checksum

    def _run_lengths(self) -> Iterator[int]:
        if "aws-chunked" not in self.headers.get("content-encoding", ""):
            yield self.body_size
            return
        while length := int(self.rfile.readline().partition(b";")[0] or b"0", 16):
            yield length
            self.rfile.readline()
        self.read_headers()

    def send_report(self) -> None:
        report, self.server.report = self.server.report, Report()
        counts = {
            "requests": len(report.requests),
            "sent": sum(report.sent),
            "received": sum(report.received),
            "parts": sorted(report.parts.items()),
        }
        self.reply(200, json.dumps(counts | {"cpu": time.process_time() - report.cpu_at_start}))

    def reply(self, status: int, body: str, headers: dict[str, str] | None = None) -> None:
        fields = {"Content-Length": str(len(body.encode()))} | (headers or {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.wfile.write(f"HTTP/1.1 {status} -\r\n{lines}\r\n{body}".encode())
