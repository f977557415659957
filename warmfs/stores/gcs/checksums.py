"""CRC32C as GCS writes it, and that of a joined object from those of its pieces."""

import base64

import fastcrc

from warmfs.stores.checksums import join_crcs


def crc32c(data: memoryview, before: int = 0) -> int:
    return fastcrc.crc32.iscsi(data, before) if data else before


def encode(checksum: int) -> str:
    return base64.b64encode(checksum.to_bytes(4)).decode()


def decode(text: str) -> int:
    return int.from_bytes(base64.b64decode(text))


def joined(first: int, second: int, second_size: int) -> int:
    return join_crcs("crc32c", first, second, second_size)
