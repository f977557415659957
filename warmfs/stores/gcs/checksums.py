"""CRC32C as GCS writes it."""

import base64


def encode(checksum: int) -> str:
    return base64.b64encode(checksum.to_bytes(4)).decode()


def decode(text: str) -> int:
    return int.from_bytes(base64.b64decode(text))
