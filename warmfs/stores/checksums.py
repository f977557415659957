"""The checksums that stores keep of whole objects, and how to work one out from pieces."""

import base64
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from warmfs.cancellation import raise_if_cancelled, wait_for
from warmfs.options import MIB

_LONGEST_STEP = 8 * MIB  # Ctrl-C cannot end one.
DIGEST_BYTES = {
    "crc32c": 4,
    "crc32": 4,
    "crc64nvme": 8,
    "sha1": 20,
    "sha256": 32,
    "md5": 16,
}  # Fastest first.


class Checksum(NamedTuple):
    algorithm: str
    digest: bytes
    part_size: int = 0  # If set, it is the checksum of the checksums of parts of this size.
    is_guess: bool = False  # It may only look like one.
    confirm: Callable[[], bool] | None = None  # Whether `part_size` is right; too slow but for a mismatch.

    @property
    def kind(self) -> str:
        return self.algorithm.upper() + (" of parts" if self.part_size else "")

    @property
    def is_crc(self) -> bool:
        return self.algorithm.startswith("crc")


def from_base64(algorithm: str, text: str | None) -> Checksum | None:
    """None unless `text` is such a checksum."""
    try:
        digest = base64.b64decode((text or "").strip(), validate=True)
    except ValueError:
        return None
    return Checksum(algorithm, digest) if len(digest) == DIGEST_BYTES[algorithm] else None


class Tally(Protocol):
    """Takes each byte of an object once, from any threads."""

    def add(self, offset: int, data: bytes | memoryview) -> None: ...

    def digest(self) -> bytes: ...


def tally_for(checksum: Checksum) -> Tally:
    return _CrcTally(checksum) if checksum.is_crc else _HashTally(checksum)


class _CrcTally:
    """Pieces may come in any order, since their CRCs can be joined."""

    def __init__(self, checksum: Checksum) -> None:
        from warmfs.stores import crcs  # A store that states a CRC has loaded it, and no other needs it.

        self._checksum = checksum
        self._crc = functools.partial(crcs.crc, checksum.algorithm)
        self._join = functools.partial(crcs.join_crcs, checksum.algorithm)
        self._part_size = checksum.part_size or 2**63
        self._runs: dict[int, tuple[int, int]] = {}  # The start and the CRC of each, by its end.

    def add(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            within = offset % self._part_size
            size = min(self._part_size - within, _LONGEST_STEP)
            piece, view = view[:size], view[size:]
            start, value = self._runs.pop(offset, (offset, 0)) if within else (offset, 0)
            offset += len(piece)
            self._runs[offset] = start, self._crc(piece, before=value)

    def digest(self) -> bytes:
        parts = []
        for _, ends in itertools.groupby(sorted(self._runs), lambda end: (end - 1) // self._part_size):
            joined = 0
            for end in ends:
                start, value = self._runs[end]
                joined = self._join(joined, value, end - start)
            parts.append(joined.to_bytes(len(self._checksum.digest)))
        if self._checksum.part_size:
            return self._crc(memoryview(b"".join(parts))).to_bytes(len(self._checksum.digest))
        return parts[0]


class _HashTally:
    """A piece waits for those before it."""

    def __init__(self, checksum: Checksum) -> None:
        self._hash = hashlib.new(checksum.algorithm, usedforsecurity=False)
        self._position = 0
        self._turns: dict[int, threading.Event] = {}

    def add(self, offset: int, data: bytes | memoryview) -> None:
        if offset != self._position:
            turn = self._turns.setdefault(offset, threading.Event())
            wait_for(lambda seconds: offset == self._position or turn.wait(seconds))
        for start in range(0, len(data), _LONGEST_STEP):
            raise_if_cancelled()
            self._hash.update(memoryview(data)[start : start + _LONGEST_STEP])
        self._position += len(data)
        if following := self._turns.pop(self._position, None):
            following.set()

    def digest(self) -> bytes:
        return self._hash.digest()
