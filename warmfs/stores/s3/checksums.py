"""Which checksum S3 has of an object."""

import re
from collections.abc import Callable, Mapping

from warmfs.stores.checksums import DIGEST_BYTES, Checksum, from_base64

ASKING_FOR_CHECKSUMS = {"x-amz-checksum-mode": "ENABLED"}

_MD5 = re.compile(r'"?([0-9a-fA-F]{32})"?')
# Elsewhere an ETag may only look like an MD5, and moto passes a CRC32 off as a CRC32C.
_KNOWN_SERVERS = ("AmazonS3", "MinIO")


def from_etag(headers: Mapping[str, str]) -> Checksum | None:
    """It is the MD5 of an object that came in one request, unless a key of the customer's encrypts it."""
    match = _MD5.fullmatch(headers.get("ETag", ""))
    is_plain = headers.get("x-amz-server-side-encryption", "AES256") == "AES256"
    if not match or not is_plain or "x-amz-server-side-encryption-customer-algorithm" in headers:
        return None
    return Checksum("md5", bytes.fromhex(match[1]), is_guess=_is_doubtful(headers))


def stated(headers: Mapping[str, str], size: int, size_of_part: Callable[[int], int]) -> Checksum | None:
    """From a reply about the whole object, since one about a part has that part's."""
    if not any(name.lower().startswith("x-amz-checksum-") for name in headers):
        return None
    for algorithm in DIGEST_BYTES:
        text, _, parts = headers.get(f"x-amz-checksum-{algorithm}", "").partition("-")
        if not (checksum := from_base64(algorithm, text)):
            continue
        checksum = checksum._replace(is_guess=_is_doubtful(headers))
        # Without a word on its kind, that of an object from parts may be either.
        is_of_parts = "-" in headers.get("ETag", "") and headers.get("x-amz-checksum-type") != "FULL_OBJECT"
        if not parts and not is_of_parts:
            return checksum
        if parts.isdecimal() and checksum.is_crc:
            return _of_equal_parts(checksum, size, int(parts), size_of_part)
    return None


def _is_doubtful(headers: Mapping[str, str]) -> bool:
    return headers.get("Server") not in _KNOWN_SERVERS


def _of_equal_parts(
    checksum: Checksum, size: int, count: int, size_of_part: Callable[[int], int]
) -> Checksum | None:
    """Takes all parts but the last to be as large as the first, unless they cannot be."""
    first = size_of_part(1) if count > 1 else size
    if not 0 < size - first * (count - 1) <= first:
        return None
    return checksum._replace(
        part_size=first, confirm=lambda: all(size_of_part(number) == first for number in range(2, count))
    )
