"""CRCs, from two libraries that come with the extras of the stores that keep them.

fastcrc is several times as fast and lets other threads run, but lacks CRC64NVME and cannot join two CRCs.
"""

import functools
from collections.abc import Callable
from typing import Any

import anycrc
import fastcrc

_MODELS = {"crc32c": "CRC32-ISCSI", "crc32": "CRC32-ISO-HDLC", "crc64nvme": "CRC64-NVME"}
_FASTER = {"crc32c": fastcrc.crc32.iscsi, "crc32": fastcrc.crc32.iso_hdlc}


def crc(algorithm: str, *pieces: memoryview, before: int = 0) -> int:
    extend: Callable[[memoryview, int], int] = _FASTER.get(algorithm) or _model(algorithm).calc
    for piece in filter(None, pieces):
        before = extend(piece, before)
    return before


def join_crcs(algorithm: str, first: int, second: int, second_size: int) -> int:
    return int(_model(algorithm).combine(first, second, second_size))


@functools.cache
def _model(algorithm: str) -> Any:
    return anycrc.Model(_MODELS[algorithm])
