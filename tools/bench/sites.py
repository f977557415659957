"""Where a run's objects are, and what that place can tell of the run."""

import base64
from typing import Literal, NamedTuple

import fastcrc
import requests

crc = fastcrc.crc32.iscsi


class Site(NamedTuple):
    kind: Literal["origin", "gcs", "relay", "bucket"]  # A relay is the link in front of a real server.
    endpoint: str
    root: str = "bench"  # The bucket, and any prefix.
    region: str = "us-east-1"

    def report(self, seed: int = 0) -> dict:
        """The counts since the last call. `seed` decides which of the next requests stall."""
        return {} if self.kind == "bucket" else requests.get(f"{self.endpoint}/report?seed={seed}").json()

    def holds(self, name: str, data: bytes, report: dict) -> bool:
        """Whether an upload arrived, found out without the client that made it."""
        if self.kind == "origin":
            return was_uploaded(report, data, len(data))
        if self.kind == "gcs":
            url = f"{self.endpoint}/storage/v1/b/{self.root}/o/{name}"
            stored = requests.get(url, {"fields": "size,crc32c"}).json()
            requests.delete(url)  # So that the next run cannot pass on this one's object.
            checksum = base64.b64encode(crc(data).to_bytes(4)).decode()
            return stored == {"size": str(len(data)), "crc32c": checksum}
        fs = self.s3fs()
        stored = fs.cat_file(f"{self.root}/{name}")
        fs.rm_file(f"{self.root}/{name}")
        return stored == data

    def s3fs(self, **options: object):
        import s3fs

        return s3fs.S3FileSystem(
            endpoint_url=self.endpoint, client_kwargs={"region_name": self.region}, **options
        )


def was_uploaded(report: dict, period: bytes, size: int) -> bool:
    """Whether the parts in the origin's report were `size` bytes of `period`, repeated."""
    offset = 0
    for _, (length, checksum) in report["parts"]:
        expected, end = 0, offset + length
        while offset < end:
            piece = memoryview(period)[offset % len(period) :][: end - offset]
            expected, offset = crc(piece, expected), offset + len(piece)
        if expected != checksum:
            return False
    return offset == size
