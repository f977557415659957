"""An origin that keeps its uploads, behind the same link: python -m tools.bench.bucket BYTES

Every bucket name means its one bucket. Room comes back only at DELETE /, which empties it. A copy takes no
longer than any other request, whatever its size.
"""

import base64
import os
import sys
import threading
import uuid
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tools.bench.arena import Arena, Blob
from tools.bench.link import Link, Server
from tools.bench.origin import span, xml
from tools.bench.pacing import Transfer

MIN_PART_BYTES = 5 * 2**20
_MODIFIED = xml("LastModified", "2026-01-01T00:00:00.000Z")


class Refusal(Exception):
    """A status, and S3's code for it."""


class Bucket(Server):
    def __init__(self, size: int) -> None:
        super().__init__(Connection)
        self.arena = Arena(size)
        self.objects: dict[str, Blob] = {}
        self.uploads: dict[str, tuple[dict[str, str], dict[int, Blob]]] = {}
        self.committing = threading.Lock()


class Connection(Link):
    server: Bucket

    def answer(self, method: str, path: str, query: dict[str, list[str]]) -> None:
        self.key = _key(path)
        self.query = {name: values[0] for name, values in query.items()}
        body, checksum = self.receive_body()
        self.server.pacer.wait_for_first_byte()
        try:
            claimed = self.headers.get("x-amz-checksum-crc32c")
            if method == "PUT" and claimed and base64.b64decode(claimed) != checksum.to_bytes(4):
                raise Refusal(400, "BadDigest")
            self.route(method, path, body)
        except Refusal as refusal:
            status, code = refusal.args
            self.reply(status, "" if method == "HEAD" else xml("Error", xml("Code", code)))

    def route(self, method: str, path: str, body: Blob) -> None:
        if method == "DELETE":
            self.delete(everything=path == "/")
        elif method == "POST" and "uploads" in self.query:
            self.start_upload()
        elif method == "POST" and "uploadId" in self.query:
            self.complete_upload(self.document(body))
        elif method == "POST" and "delete" in self.query:
            self.delete_batch(self.document(body))
        elif "list-type" in self.query:
            self.send_listing()
        elif method == "PUT" and self.key:
            self.put(body)
        elif method in ("GET", "HEAD") and self.key and "uploadId" not in self.query:
            self.send_object(method)
        elif method in ("PUT", "HEAD"):  # The bucket itself.
            self.reply(200, "")
        else:
            raise Refusal(501, "NotImplemented")

    def receive_body(self) -> tuple[Blob, int]:
        offset = self.server.arena.take(self.body_size)
        room = self.server.arena.memory[offset:]
        checksum = self.receive_checksummed(lambda start, count: room[start : start + count])
        return Blob([(offset, self.body_size)]), checksum

    def document(self, body: Blob) -> ElementTree.Element:
        ((offset, size),) = body.extents
        return ElementTree.fromstring(bytes(self.server.arena.memory[offset : offset + size]))

    def put(self, body: Blob) -> None:
        is_copy, is_part = "x-amz-copy-source" in self.headers, "uploadId" in self.query
        blob = self.copy() if is_copy else Blob(body.extents, self.metadata())
        if is_part:
            self.upload()[1][int(self.query["partNumber"])] = blob
        else:
            self.commit(blob)
        if is_copy:
            root = "CopyPartResult" if is_part else "CopyObjectResult"
            self.reply(200, xml(root, xml("ETag", blob.etag) + _MODIFIED))
        else:
            self.reply(200, "", {"ETag": blob.etag} | self.headers_like("x-amz-checksum-crc"))

    def copy(self) -> Blob:
        source = self.find(_key(self.headers["x-amz-copy-source"]), "x-amz-copy-source-if-match")
        start, end = span(self.headers.get("x-amz-copy-source-range", "0-"), source.size)
        is_replaced = self.headers.get("x-amz-metadata-directive") == "REPLACE"
        return Blob(list(source.between(start, end)), self.metadata() if is_replaced else source.headers)

    def start_upload(self) -> None:
        name = uuid.uuid4().hex
        self.server.uploads[name] = self.metadata(), {}
        confirmed = self.headers_like("x-amz-checksum-algorithm")
        self.reply(200, xml("InitiateMultipartUploadResult", xml("UploadId", name)), confirmed)

    def complete_upload(self, listed: ElementTree.Element) -> None:
        metadata, uploaded = self.upload()
        parts = []
        for entry in listed.iterfind("{*}Part"):
            part = uploaded.get(int(entry.findtext("{*}PartNumber")))
            if part is None or not _matches(part, entry.findtext("{*}ETag")):
                raise Refusal(400, "InvalidPart")
            parts.append(part)
        if any(part.size < MIN_PART_BYTES for part in parts[:-1]):
            raise Refusal(400, "EntityTooSmall")
        blob = Blob([extent for part in parts for extent in part.extents], metadata)
        self.commit(blob)
        del self.server.uploads[self.query["uploadId"]]
        self.reply(200, xml("CompleteMultipartUploadResult", xml("ETag", blob.etag)))

    def commit(self, blob: Blob) -> None:
        with self.server.committing:
            if "if-match" in self.headers:
                self.find(self.key, "if-match")
            if self.headers.get("if-none-match") == "*" and self.key in self.server.objects:
                raise Refusal(412, "PreconditionFailed")
            self.server.objects[self.key] = blob

    def delete(self, everything: bool) -> None:
        if everything:
            self.server.objects.clear()
            self.server.uploads.clear()
            self.server.arena.clear()
        elif "uploadId" in self.query:
            self.server.uploads.pop(self.query["uploadId"], None)
        else:
            self.server.objects.pop(self.key, None)
        self.reply(204, "")

    def delete_batch(self, listed: ElementTree.Element) -> None:
        keys = [key.text for key in listed.iterfind("{*}Object/{*}Key")]
        for key in keys:
            self.server.objects.pop(key, None)
        told = [] if listed.findtext("{*}Quiet") == "true" else keys
        self.reply(200, xml("DeleteResult", "".join(xml("Deleted", xml("Key", escape(key))) for key in told)))

    def send_listing(self) -> None:
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        entries = {}
        for key, blob in self.server.objects.copy().items():
            if not key.startswith(prefix):
                continue
            if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
                folder = key[: cut + len(delimiter)]
                entries[folder] = xml("CommonPrefixes", xml("Prefix", escape(folder)))
            else:
                fields = xml("Key", escape(key)) + xml("Size", str(blob.size)) + xml("ETag", blob.etag)
                entries[key] = xml("Contents", fields + _MODIFIED)
        after = self.query.get("continuation-token") or self.query.get("start-after", "")
        names = sorted(name for name in entries if name > after)
        page = names[: min(int(self.query.get("max-keys", 1000)), 1000)]
        is_truncated = 0 < len(page) < len(names)
        fields = xml("KeyCount", str(len(page))) + xml("IsTruncated", str(is_truncated).lower())
        if is_truncated:
            fields += xml("NextContinuationToken", escape(page[-1]))
        self.reply(200, xml("ListBucketResult", fields + "".join(entries[name] for name in page)))

    def send_object(self, method: str) -> None:
        blob = self.find(self.key, "if-match")
        start, end = span(self.headers.get("range", "0-"), blob.size)
        headers = blob.headers | {"ETag": blob.etag, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if is_ranged := "range" in self.headers:
            if start >= end:
                raise Refusal(416, "InvalidRange")
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{blob.size}"
        self.reply(206 if is_ranged else 200, "", headers | {"Content-Length": str(end - start)})
        if method == "HEAD":
            return
        transfer = Transfer(self.server.pacer)
        for offset, left in blob.between(start, end):
            while left:
                count = min(transfer.chunk, left)
                transfer.carry(count)
                sent = os.sendfile(self.connection.fileno(), self.server.arena.file, offset, count)
                self.server.report.sent.append(sent)
                offset, left = offset + sent, left - sent

    def find(self, key: str, condition: str) -> Blob:
        if (blob := self.server.objects.get(key)) is None:
            raise Refusal(404, "NoSuchKey")
        if not _matches(blob, self.headers.get(condition, blob.etag)):
            raise Refusal(412, "PreconditionFailed")
        return blob

    def upload(self) -> tuple[dict[str, str], dict[int, Blob]]:
        if (upload := self.server.uploads.get(self.query["uploadId"])) is None:
            raise Refusal(404, "NoSuchUpload")
        return upload

    def metadata(self) -> dict[str, str]:
        return self.headers_like("x-amz-meta-")

    def headers_like(self, prefix: str) -> dict[str, str]:
        return {name: value for name, value in self.headers.items() if name.startswith(prefix)}


def _key(path: str) -> str:
    return unquote(path).removeprefix("/").partition("/")[2]


def _matches(blob: Blob, etag: str) -> bool:
    return etag.strip('"') == blob.etag.strip('"')


if __name__ == "__main__":
    Bucket(int(sys.argv[1])).run()
