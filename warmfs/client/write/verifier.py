"""The check of old bytes that pass through this process on their way into a new object."""

import errno

from warmfs.client.read.coverage import Coverage
from warmfs.client.read.ranges import read_ranges
from warmfs.client.read.verification import Verification, can_verify
from warmfs.client.read.versions import REQUEST_BYTES, ObjectVersion
from warmfs.client.session import Session
from warmfs.client.write import append
from warmfs.runtime.buffers import allocate
from warmfs.runtime.hashing import crc_of
from warmfs.stores.base import Entry
from warmfs.stores.checksums import DamagedDownload


class CopyVerifier:
    """Checks the parts of a copy or an append that the store could not copy, and so downloaded and sent.

    The upload gives them a checksum of their own, after which nothing would show damage.
    """

    def __init__(self, session: Session, source: Entry) -> None:
        self._version = ObjectVersion(session, source)
        self._coverage = Coverage()
        self._early: dict[int, tuple[int, int]] = {}  # The end and CRC of what came before a hash's turn.

    async def add(self, offset: int, data: memoryview) -> None:
        """It waits for no earlier part, which may in turn be waiting for this one's memory."""
        version, end = self._version, offset + len(data)
        if not can_verify(version):
            return
        if checksum := await Verification.of(version).ask(version, may_be_offline=False):
            tally = self._coverage.start_tally(checksum)
            await tally.add(offset, data)
            if tally.lacking(offset, end):
                self._early[offset] = end, await crc_of("crc32c", data)

    async def check(self) -> None:
        """Call before the upload is completed. It downloads what the checksum still lacks."""
        version, tally = self._version, self._coverage.tally
        if not tally:
            return
        while gaps := tally.lacking(0, version.entry.size):
            start, end = gaps[0]
            end = min(end, start + REQUEST_BYTES, *(other for other in self._early if other > start))
            end, sent = self._early.pop(start, (end, None))
            await read_ranges(version, [(start, end)], [data := allocate(end - start)], append.UNVERIFIED)
            if sent not in (None, await crc_of("crc32c", data)):
                raise DamagedDownload(errno.EIO, append.DOWNLOADS_DIFFER, version.url)
            await tally.add(start, data)
        await Verification.of(version).conclude(version, self._coverage)
