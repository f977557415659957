"""The project's GCS fake behind the link: python -m tools.bench.gcs_origin FOLDER [LINK]

The fake decides every answer. Only its HTTP layer is replaced, by one that paces and counts.
"""

import mmap
import sys
from pathlib import Path

from tools.bench.link import Link, Server
from tools.bench.pacing import Transfer
from tools.gcs_fake import routes
from tools.gcs_fake.messages import Request
from tools.gcs_fake.service import Service
from tools.gcs_fake.storage import Bucket

BUCKET = "bench"
_HUGE_PAGE, _MARGIN = 2 * 2**20, 16 * 1024
# The fake would take an upload's MD5 while the client waits; the service does so as the bytes arrive.
_ALL_BUT_MD5 = "fields=kind,id,bucket,name,size,generation,metageneration,etag,crc32c,contentType,updated"


class Pages(mmap.mmap):
    """A large body in huge pages, whose first touch costs far less, with what the fake asks of bytes."""

    def find(self, boundary: bytes, start: int) -> int:
        """Only near the ends, since a search through the data would cost more than receiving it."""
        found = super().find(boundary, start, _MARGIN)
        return found if found >= 0 else super().find(boundary, max(start, len(self) - _MARGIN))

    def startswith(self, prefix: bytes, start: int) -> bool:
        return self[start : start + len(prefix)] == prefix


class GcsOrigin(Server):
    def __init__(self, folder: str, shape: str = "cloud") -> None:
        super().__init__(Connection, shape)
        self.service = Service()
        self.service.add_bucket(Bucket(BUCKET, self.service.now()))
        for name in ("object", "tiny"):  # The reply holds the MD5, so no download waits for it.
            target = f"/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={name}"
            routes.answer(self.service, Request("POST", target, {}, Path(folder, name).read_bytes()))


class Connection(Link):
    server: GcsOrigin

    def answer(self, method: str, path: str, query: dict[str, list[str]]) -> None:
        target = self.target
        if path.startswith("/upload/") and "fields" not in query:
            target += f"&{_ALL_BUT_MD5}"
        request = Request(method, target, self.headers, self.receive_body())
        self.server.pacer.wait_for_first_byte()
        response = routes.answer(self.server.service, request)
        length = {"Content-Length": str(sum(map(len, response.pieces)))}
        self.reply(response.status, "", response.headers | length)
        transfer = Transfer(self.server.pacer)
        for piece in response.pieces if method != "HEAD" else ():
            for offset in range(0, len(piece), transfer.chunk):
                chunk = piece[offset : offset + transfer.chunk]
                transfer.carry(len(chunk))
                self.connection.sendall(chunk)
                self.server.report.sent.append(len(chunk))

    def receive_body(self) -> bytes | Pages:
        if self.body_size < _HUGE_PAGE:
            return b"".join(self.receive(lambda _, count: memoryview(bytearray(count))))
        body = Pages(-1, self.body_size, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            body.madvise(mmap.MADV_HUGEPAGE)
        for _ in self.receive(lambda offset, count: memoryview(body)[offset : offset + count]):
            pass
        return body


if __name__ == "__main__":
    GcsOrigin(*sys.argv[1:]).run()
