"""Just enough of S3, and cheap, so as not to be measured: python -m tools.bench.origin FOLDER [LINK [PEM]]

It serves the files of a folder by sendfile; `NAME.x8` is a file eight times over, `NAME-7` one of many
copies, and `NAME~7` a copy rotated by 7 bytes, which has no checksum. The bucket `near` is read without the
link. Uploads are checksummed and dropped.
"""

import base64
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tools.bench.link import Link, Server
from tools.bench.pacing import SHAPES, Pacer, Transfer
from tools.bench.served import ServedFile

_NO_LINK = Pacer(SHAPES["none"])


class Origin(Server):
    def __init__(self, folder: str, shape: str = "cloud", certificate: str = "") -> None:
        super().__init__(Connection, shape, certificate)
        self.files = {path.name: ServedFile(path) for path in Path(folder).iterdir()}
        self.pending: dict[int, tuple[int, int]] = {}  # The parts of the upload under way.


class Connection(Link):
    server: Origin

    def answer(self, method: str, path: str, query: dict[str, list[str]]) -> None:
        scratch = memoryview(bytearray(min(self.body_size, self.server.pacer.shape.chunk)))
        checksum = self.receive_checksummed(lambda _, count: scratch[:count])
        pacer = _NO_LINK if path.startswith("/near/") else self.server.pacer
        pacer.wait_for_first_byte()
        if method == "PUT":
            self.accept(int(query.get("partNumber", ["0"])[0]), checksum)
        elif "uploads" in query:
            self.server.pending = {}
            algorithm = self.headers.get("x-amz-checksum-algorithm")
            confirmed = {"x-amz-checksum-algorithm": algorithm} if algorithm else {}
            self.reply(200, xml("InitiateMultipartUploadResult", "<UploadId>1</UploadId>"), confirmed)
        elif method == "POST":
            self.server.report.parts = self.server.pending
            self.reply(200, xml("CompleteMultipartUploadResult", '<ETag>"1"</ETag>'))
        elif "list-type" in query:
            self.reply(200, xml("ListBucketResult", "<KeyCount>0</KeyCount><IsTruncated>false</IsTruncated>"))
        else:
            self.send_object(method, path.rpartition("/")[2], pacer)

    def reply(self, status: int, body: str, headers: dict[str, str] | None = None) -> None:
        super().reply(status, body, {"Server": "AmazonS3"} | (headers or {}))

    def accept(self, part_number: int, checksum: int) -> None:
        """With no number, it is a whole object."""
        claimed = self.headers.get("x-amz-checksum-crc32c")
        if claimed and base64.b64decode(claimed) != checksum.to_bytes(4):
            self.reply(400, xml("Error", "<Code>BadDigest</Code>"))
            return
        if part_number:
            self.server.pending[part_number] = self.body_size, checksum
        else:
            self.server.report.parts = {1: (self.body_size, checksum)}
        self.reply(200, "", {"ETag": f'"{checksum:x}"'})

    def send_object(self, method: str, key: str, pacer: Pacer) -> None:
        key, _, rotated_by = key.partition("~")
        name, _, times = key.partition("-")[0].partition(".x")
        if (file := self.server.files.get(name)) is None:
            self.reply(404, "" if method == "HEAD" else xml("Error", "<Code>NoSuchKey</Code>"))
            return
        repeats, rotation = int(times or 1), int(rotated_by or 0)
        size = file.size * repeats
        start, end = span(self.headers.get("range", "0-"), size)
        headers = {"ETag": file.etag(repeats, rotation), "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if is_ranged := "range" in self.headers:
            if start >= end:
                self.reply(
                    416, xml("Error", "<Code>InvalidRange</Code>"), {"Content-Range": f"bytes */{size}"}
                )
                return
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        if "x-amz-checksum-mode" in self.headers and end - start == size and not rotation:
            headers |= file.checksum_headers(repeats)
        self.reply(206 if is_ranged else 200, "", headers | {"Content-Length": str(end - start)})
        if method == "GET":
            self.send_bytes(file, start + rotation, end + rotation, Transfer(pacer))

    def send_bytes(self, file: ServedFile, position: int, end: int, transfer: Transfer) -> None:
        with open(file.path, "rb", buffering=0) as source:
            while position < end:
                offset = position % file.size
                count = min(transfer.chunk, end - position, file.size - offset)
                transfer.carry(count)
                if self.server.tls:
                    self.connection.sendall(file.memory[offset : offset + count])
                else:
                    count = os.sendfile(self.connection.fileno(), source.fileno(), offset, count)
                self.server.report.sent.append(count)
                position += count


def span(header: str, size: int) -> tuple[int, int]:
    first, _, last = header.removeprefix("bytes=").partition("-")
    start = int(first) if first else max(size - int(last), 0)
    return start, min(int(last) + 1, size) if first and last else size


def xml(root: str, content: str) -> str:
    return f"<{root}>{content}</{root}>"


@contextlib.contextmanager
def running(module: str, *arguments: str) -> Iterator[str]:
    """Runs a server in a process of its own, and gives its endpoint."""
    with subprocess.Popen([sys.executable, "-m", module, *arguments], stdout=subprocess.PIPE) as process:
        try:
            if not (endpoint := process.stdout.readline().decode().strip()):
                raise RuntimeError(f"{module} did not start")
            yield endpoint
        finally:
            process.kill()


if __name__ == "__main__":
    Origin(*sys.argv[1:]).run()
