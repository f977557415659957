"""Just enough of S3, behind a simulated link, and cheap enough not to be what is measured.

It serves the files of a folder by sendfile; `NAME.x8` is a file eight times over, `NAME-7` one of many
copies, and `NAME~7` a copy rotated by 7 bytes. The bucket `near` is read without the link. Uploads are
checksummed and dropped. Run as a program, it prints its port. GET /report returns and resets its counts.
"""

import base64
import contextlib
import json
import os
import socketserver
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import fastcrc

FIRST_BYTE_SECONDS = 0.030
BYTES_PER_SECOND = 80e6  # For each connection.
CHUNK = 512 * 1024


class Report:
    def __init__(self) -> None:
        self.cpu_at_start = time.process_time()
        self.requests: list[str] = []
        self.sent: list[int] = []
        self.received: list[int] = []
        self.parts: dict[int, tuple[int, int]] = {}  # By number: size and CRC32C.


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, connection: type["Link"]) -> None:
        super().__init__(("127.0.0.1", 0), connection)
        self.report = Report()

    def run(self) -> None:
        with self:
            print(self.server_address[1], flush=True)
            self.serve_forever()


class Link(socketserver.StreamRequestHandler):
    """HTTP at the link's pace, counted."""

    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        try:
            while line := self.rfile.readline():
                method, target, _ = line.decode().split()
                self.headers = {}
                while header := self.rfile.readline().decode().strip():
                    name, _, value = header.partition(":")
                    self.headers[name.lower()] = value.strip()
                url = urlsplit(target)
                if url.path == "/report":
                    self.send_report()
                    continue
                self.server.report.requests.append(method)
                if self.headers.get("expect") == "100-continue":
                    self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                self.answer(method, url.path, parse_qs(url.query, keep_blank_values=True))
        except ConnectionError:
            pass

    def answer(self, method: str, path: str, query: dict[str, list[str]]) -> None:
        raise NotImplementedError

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


class Origin(Server):
    def __init__(self, folder: Path) -> None:
        super().__init__(Connection)
        self.files = {path.name: os.open(path, os.O_RDONLY) for path in folder.iterdir()}


class Connection(Link):
    server: Origin

    def answer(self, method: str, path: str, query: dict[str, list[str]]) -> None:
        size, checksum = self.receive_body()
        self.is_far = not path.startswith("/near/")
        if self.is_far:
            time.sleep(FIRST_BYTE_SECONDS)
        if method == "PUT":
            self.accept_part(int(query.get("partNumber", ["1"])[0]), size, checksum)
        elif "uploads" in query:
            algorithm = self.headers.get("x-amz-checksum-algorithm")
            confirmed = {"x-amz-checksum-algorithm": algorithm} if algorithm else {}
            self.reply(200, xml("InitiateMultipartUploadResult", "<UploadId>1</UploadId>"), confirmed)
        elif method == "POST":
            self.reply(200, xml("CompleteMultipartUploadResult", '<ETag>"1"</ETag>'))
        elif "list-type" in query:
            self.reply(200, xml("ListBucketResult", "<KeyCount>0</KeyCount><IsTruncated>false</IsTruncated>"))
        else:
            self.send_object(method, path.rpartition("/")[2])

    def receive_body(self) -> tuple[int, int]:
        size = int(self.headers.get("content-length", 0))
        scratch = memoryview(bytearray(min(size, CHUNK)))
        started, received, checksum = time.monotonic(), 0, 0
        while received < size:
            count = self.rfile.readinto(scratch[: size - received])
            if not count:
                raise ConnectionError
            checksum = fastcrc.crc32.iscsi(scratch[:count], checksum)
            received += count
            pace(started, received)
        return size, checksum

    def accept_part(self, number: int, size: int, checksum: int) -> None:
        claimed = self.headers.get("x-amz-checksum-crc32c")
        if claimed and base64.b64decode(claimed) != checksum.to_bytes(4):
            self.reply(400, xml("Error", "<Code>BadDigest</Code>"))
            return
        self.server.report.parts[number] = size, checksum
        self.reply(200, "", {"ETag": f'"{checksum:x}"'})

    def send_object(self, method: str, key: str) -> None:
        key, _, rotation = key.partition("~")
        name, _, repeats = key.partition("-")[0].partition(".x")
        if name not in self.server.files:
            self.reply(404, "" if method == "HEAD" else xml("Error", "<Code>NoSuchKey</Code>"))
            return
        file = self.server.files[name]
        period = os.fstat(file).st_size
        size = period * int(repeats or 1)
        start, end, headers = 0, size, {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if "range" in self.headers:
            start, end = span(self.headers["range"], size)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.reply(
            206 if "range" in self.headers else 200, "", headers | {"Content-Length": str(end - start)}
        )
        started, position = time.monotonic(), start
        while method == "GET" and position < end:
            offset = (position + int(rotation or 0)) % period
            count = min(CHUNK, end - position, period - offset)
            if self.is_far:
                pace(started, position + count - start)
            sent = os.sendfile(self.connection.fileno(), file, offset, count)
            self.server.report.sent.append(sent)
            position += sent


def span(header: str, size: int) -> tuple[int, int]:
    first, _, last = header.removeprefix("bytes=").partition("-")
    start = int(first) if first else max(size - int(last), 0)
    return start, min(int(last) + 1, size) if first and last else size


def pace(started: float, count: int) -> None:
    """Wait until the link could have carried `count` bytes."""
    if (early := started + count / BYTES_PER_SECOND - time.monotonic()) > 0:
        time.sleep(early)


def xml(root: str, content: str) -> str:
    return f"<{root}>{content}</{root}>"


@contextlib.contextmanager
def running(module: str, argument: str) -> Iterator[str]:
    """Runs a server in a process of its own, and gives its endpoint."""
    with subprocess.Popen([sys.executable, "-m", module, argument], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


if __name__ == "__main__":
    Origin(Path(sys.argv[1])).run()
