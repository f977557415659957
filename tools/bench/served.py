"""The files that the origin serves, and what S3 would say of each."""

import base64
import functools
import hashlib
import mmap
from pathlib import Path

import anycrc

PART_BYTES = 8 * 2**20  # The AWS command line uploads anything larger in parts.
_CRC64 = anycrc.Model("CRC64-NVME")


class ServedFile:
    """Its checksums are worked out before any run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        self._crc = 0
        with open(path, "rb") as file:
            while part := file.read(PART_BYTES):
                self._crc = _CRC64.calc(part, self._crc)
        self._md5 = hashlib.md5(path.read_bytes()).hexdigest() if self.size <= PART_BYTES else None

    @functools.cached_property
    def memory(self) -> memoryview:
        """For TLS, which cannot use sendfile."""
        with open(self.path, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def etag(self, repeats: int, rotation: int) -> str:
        """The MD5 of a small file. Any other looks uploaded in parts, and so is no checksum of the bytes."""
        if self._md5 and repeats == 1 and not rotation:
            return f'"{self._md5}"'
        return f'"{self._crc:032x}-{-(-self.size * repeats // PART_BYTES)}"'

    def checksum_headers(self, repeats: int) -> dict[str, str]:
        crc = self._crc
        for _ in range(repeats - 1):
            crc = _CRC64.combine(crc, self._crc, self.size)
        encoded = base64.b64encode(crc.to_bytes(8)).decode()
        return {"x-amz-checksum-crc64nvme": encoded, "x-amz-checksum-type": "FULL_OBJECT"}
