"""An object's bytes and their checksums. The bytes stay in the buffers in which they arrived."""

import base64
import hashlib
import threading
from collections.abc import Iterable, Sequence

from fastcrc import crc32

from tools.gcs_fake.messages import Json, invalid

_CASTAGNOLI = 0x82F63B78  # Reflected, as are the polynomials below: the top bit is x^0.
_ONE = 1 << 31


class Content:
    def __init__(self, pieces: Iterable[memoryview], crc: int, components: int | None = None) -> None:
        self.pieces = list(pieces)
        self.size = sum(map(len, self.pieces))
        self.components = components  # Only composites have a count, and they have no MD5.
        self.crc32c = base64.b64encode(crc.to_bytes(4, "big")).decode()
        self._crc = crc
        self._md5: str | None = None
        self._md5_lock = threading.Lock()

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Content":
        return cls([memoryview(data)], extend_crc(0, data))

    @classmethod
    def composed(cls, sources: Sequence["Content"]) -> "Content":
        """Reads none of the bytes, so it can run under the lock."""
        crc = 0
        for source in sources:
            crc = _append_zeros(crc, source.size) ^ source._crc
        pieces = (piece for source in sources for piece in source.pieces)
        return cls(pieces, crc, min(sum(source.components or 1 for source in sources), 2**31 - 1))

    def md5(self) -> str:
        with self._md5_lock:
            if self._md5 is None:
                digest = hashlib.md5(usedforsecurity=False)
                for piece in self.pieces:
                    digest.update(piece)
                self._md5 = base64.b64encode(digest.digest()).decode()
            return self._md5

    def between(self, start: int, stop: int) -> list[memoryview]:
        found, offset = [], 0
        for piece in self.pieces:
            if offset < stop and start < offset + len(piece):
                found.append(piece[max(start - offset, 0) : stop - offset])
            offset += len(piece)
        return found

    def verify(self, resource: Json, hash_header: str = "") -> None:
        """Against the checksums in an object resource and in `x-goog-hash`."""
        claims = [("crc32c", resource.get("crc32c")), ("md5", resource.get("md5Hash"))]
        claims += [item.strip().partition("=")[::2] for item in hash_header.split(",") if item]
        for kind, claimed in claims:
            if claimed is None:
                continue
            if kind != "crc32c" and (kind != "md5" or self.components):
                raise invalid(f"This object has no hash of the kind '{kind}'.")
            actual = self.crc32c if kind == "crc32c" else self.md5()
            if claimed != actual:
                label = kind.upper()
                raise invalid(f'Provided {label} "{claimed}" doesn\'t match calculated {label} "{actual}".')


def extend_crc(crc: int, data: bytes | memoryview) -> int:
    return crc32.iscsi(data, crc)


def _append_zeros(crc: int, count: int) -> int:
    """Multiply by x^(8 * count), by repeated squaring."""
    power = _ONE >> 8
    while count and crc:
        if count & 1:
            crc = _multiply(crc, power)
        power = _multiply(power, power)
        count >>= 1
    return crc


def _multiply(left: int, right: int) -> int:
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = left << 1 & 0xFFFFFFFF
        right = right >> 1 ^ (_CASTAGNOLI if right & 1 else 0)
    return product
