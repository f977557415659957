"""CRC32C as GCS writes it, and that of a joined object from those of its pieces."""

import base64
import functools

import fastcrc

_POLYNOMIAL = 0x82F63B78  # Reflected, so the highest bit stands for x^0.
_ONE = 1 << 31


def crc32c(data: memoryview, before: int = 0) -> int:
    return fastcrc.crc32.iscsi(data, before) if data else before


def encode(checksum: int) -> str:
    return base64.b64encode(checksum.to_bytes(4)).decode()


def decode(text: str) -> int:
    return int.from_bytes(base64.b64decode(text))


def joined(first: int, second: int, second_size: int) -> int:
    """Appending n bits multiplies the first remainder by x^n."""
    return _multiply(first, _power_of_x(8 * second_size)) ^ second


@functools.lru_cache(maxsize=256)
def _power_of_x(exponent: int) -> int:
    if exponent < 2:
        return _ONE >> exponent
    root = _power_of_x(exponent // 2)
    return _multiply(_multiply(root, root), _ONE >> exponent % 2)


def _multiply(left: int, right: int) -> int:
    product = 0
    for degree in range(32):
        if left & _ONE >> degree:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product
