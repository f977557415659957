"""Which files of a list the store has let these credentials read, kept in records of the disk cache.

One record has a bit for each file. A long list also has a log of the latest numbers, so that a batch reads
and writes only about as much as is new. The bits are rewritten when the log has grown to their size.
Whatever any record says stays true, so one that is lost or stale only costs requests.
"""

import contextlib
import math
import os
import struct
import uuid
from collections.abc import Callable

from warmfs.cache.disk import Claimant, DiskTier, digest_of
from warmfs.client.session import Session
from warmfs.runtime import forks

_PAGE_BYTES = 4096
_NUMBER = struct.Struct("<Q")
_HEAD = struct.Struct("<8sQ")  # The log's id and the count of its full pages. The newest numbers follow.


class Grants:
    def __init__(self, session: Session, key: bytes, count: int) -> None:
        self._tier = session.disk
        self._bits = bytearray(-(-count // 8))
        self._lock = forks.Lock()  # Guards changes to the bits and to the unsaved numbers.
        self._unsaved = bytearray()
        self._seen = b"", 0  # Of the log: its id, and how many of its pages have been read.
        # Credentials that cannot be compared are the same only in this process and its forks.
        identity = self._tier and (session.store.credentials_identity() or uuid.uuid4().hex)
        self._key = "grants", session.store.endpoint, key, digest_of(identity)

    def __contains__(self, number: int) -> bool:
        return bool(self._bits[number >> 3] >> (number & 7) & 1)

    def add(self, number: int) -> None:
        with self._lock:
            if self._tier and number not in self:
                self._unsaved += _NUMBER.pack(number)
            self._bits[number >> 3] |= 1 << (number & 7)

    async def load(self) -> None:
        """Learn what other processes have been allowed."""
        await self._with_records(self._merge)

    async def save(self) -> None:
        if self._unsaved:
            await self._with_records(self._merge_and_save)

    async def _with_records(self, work: Callable[[DiskTier], object]) -> None:
        """Readers take the claim too, since a record is missing for a moment while it is replaced."""
        if not self._tier:
            return
        name = digest_of(self._key).hex()
        with contextlib.closing(Claimant(self._tier.claims)) as claimant:
            while not (claimant.take(name) or self._tier.claims.is_this_threads(name)):
                await self._tier.claims.wait(name, math.inf)
            work(self._tier)

    def _merge(self, tier: DiskTier) -> bytes | None:
        """Returns the numbers that make no full page yet, or None if there is no log."""
        head = tier.load_record((*self._key, "log"), renew=True) if self._has_log else None
        log, pages = _HEAD.unpack_from(head) if head else (b"", 0)
        is_familiar = head and log == self._seen[0]
        if not is_familiar and (saved := tier.load_record(self._key, renew=True)):
            with self._lock:
                both = int.from_bytes(saved) | int.from_bytes(self._bits)
                self._bits[:] = both.to_bytes(len(self._bits))
        if not head:
            return None
        for page in range(self._seen[1] if is_familiar else 0, pages):
            self._set(tier.load_record((*self._key, page), renew=True) or b"")
        self._set(newest := head[_HEAD.size :])
        self._seen = log, pages
        return newest

    def _merge_and_save(self, tier: DiskTier) -> None:
        newest = self._merge(tier)
        with self._lock:
            numbers, self._unsaved = (newest or b"") + self._unsaved, bytearray()
        log, pages = self._seen
        if newest is None or pages * _PAGE_BYTES + len(numbers) > len(self._bits):
            tier.save_record(self._key, bytes(self._bits))
            log, pages, numbers = os.urandom(8), 0, b""
        while len(numbers) >= _PAGE_BYTES:
            tier.save_record((*self._key, pages), numbers[:_PAGE_BYTES])
            pages, numbers = pages + 1, numbers[_PAGE_BYTES:]
        if self._has_log:
            tier.save_record((*self._key, "log"), _HEAD.pack(log, pages) + numbers)
            self._seen = log, pages

    @property
    def _has_log(self) -> bool:
        return len(self._bits) > _PAGE_BYTES

    def _set(self, numbers: bytes) -> None:
        with self._lock:
            for (number,) in _NUMBER.iter_unpack(numbers):
                self._bits[number >> 3] |= 1 << (number & 7)
