"""HTTP/1.1 on loopback."""

import contextlib
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tools.gcs_fake.messages import ApiError, Request, Response


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int, answer: Callable[[Request], Response]) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = answer
        self._connections: set[socket.socket] = set()

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in self._connections.copy():  # Else their threads would go on answering.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # HTTPServer would also look its name up.

    def process_request(self, request: socket.socket, client_address: tuple[str, int]) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: socket.socket) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request: socket.socket, client_address: tuple[str, int]) -> None:
        if not isinstance(sys.exception(), OSError):  # Clients may hang up; anything else is a bug here.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 64 * 1024  # A small reply leaves in one packet; larger writes bypass the buffer.
    server: Server

    def serve(self) -> None:
        headers: dict[str, str] = {}
        for name, value in self.headers.items():
            name = name.lower()
            headers[name] = f"{headers[name]},{value}" if name in headers else value
        if headers.get("transfer-encoding") == "chunked":
            body = self._read_chunks()
        elif "content-length" in headers or self.command not in ("POST", "PUT"):
            body = self._read(int(headers.get("content-length", 0)))
        else:
            self._send(ApiError(411, "lengthRequired", "Length Required", {"Connection": "close"}).as_text())
            return
        self._send(self.server.answer(Request(self.command, self.path, headers, body)))

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = serve

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def log_message(self, *arguments: object) -> None:
        """Quiet."""

    def _read(self, length: int) -> bytes:
        data = self.rfile.read(length)
        if len(data) < length:
            raise ConnectionAbortedError("The body was cut short")
        return data

    def _read_chunks(self) -> bytes:
        chunks = []
        while line := self.rfile.readline():
            chunks.append(self._read(int(line.partition(b";")[0], 16)))
            self._read(2)
            if not chunks[-1]:
                return b"".join(chunks)
        raise ConnectionAbortedError("The body was cut short")

    def _send(self, response: Response) -> None:
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            self.send_header(name, value.encode().decode("latin-1"))
        if response.chunked:
            self.send_header("Transfer-Encoding", "chunked")
        elif response.status not in (204, 304):
            self.send_header("Content-Length", str(sum(map(len, response.pieces))))
        self.end_headers()
        if self.command == "HEAD":
            return
        for piece in filter(len, response.pieces):
            self.wfile.writelines([b"%x\r\n" % len(piece), piece, b"\r\n"] if response.chunked else [piece])
        if response.chunked:
            self.wfile.write(b"0\r\n\r\n")
