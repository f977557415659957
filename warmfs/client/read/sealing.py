"""Checking a version that has become whole on disk, although no one reader may have been given all of it.

Whoever stores a block then looks for a gap, so of two that store the last ones at once, the later sees none.
Each process also looks at its first read, in case another has ended before its check did. The verdict leaves
a seal or removes the blocks, and so is reached once.
"""

import contextlib
import copy
import os
import threading
import time

from warmfs.cache.disk import BLOCK_BYTES, MAX_SEALED_BYTES, Claimant, DiskObject, SealMaker
from warmfs.client.read.coverage import Coverage, DiskCoverage
from warmfs.client.read.verification import Verification, can_verify, is_small
from warmfs.client.read.versions import ObjectVersion
from warmfs.errors import logger
from warmfs.options import MIB
from warmfs.runtime.background import spawn
from warmfs.runtime.buffers import allocate
from warmfs.runtime.cancellation import Scope, raise_if_cancelled
from warmfs.runtime.parallel import blocking
from warmfs.runtime.signals import handler_depth
from warmfs.stores.checksums import DamagedDownload

# A read waits for the check of so many bytes, which is as quick as a request, or of a few times its own.
_AWAITED_BYTES, _AWAITED_READS = 32 * MIB, 4


class Sealer:
    """One reader's part in this. What it finds out is shared with the others in the process."""

    def __init__(self, version: ObjectVersion, disk: DiskObject) -> None:
        self._version, self._disk = version, disk
        self._verification = Verification.of(version)
        self.found: DiskCoverage = self._verification.on_disk(disk)
        self._known_damage = self.found.damage

    @classmethod
    def of(cls, version: ObjectVersion) -> "Sealer | None":
        disk = version.disk
        if not disk or disk.seal or is_small(version) or not can_verify(version):
            return None
        return cls(version, disk) if version.size <= min(MAX_SEALED_BYTES, disk.tier.limit) else None

    async def check(self, size: int, *, may_read_on: bool) -> None:
        """Call before so many bytes are handed over. It raises if a check has failed since the last call."""
        found = self.found
        if self._version.size > max(_AWAITED_BYTES, _AWAITED_READS * size):
            self.start(may_read_on=may_read_on)
        else:
            while self._is_due(may_read_on):
                await found.looking.lead(lambda: self._look(is_awaited=True))
        if (damage := found.damage) and damage is not self._known_damage:
            self._known_damage = damage
            raise copy.copy(damage)

    def start(self, *, may_read_on: bool) -> None:
        """Check in the background. At exit, that would hold up the process."""
        found = self.found
        if self._is_due(may_read_on) and found.process != os.getpid() and threading.main_thread().is_alive():
            found.process = os.getpid()
            spawn(self._look_in_background(), Scope())

    def _is_due(self, may_read_on: bool) -> bool:
        """It looks only at the page that was last found missing."""
        found, version = self.found, self._version
        if (writes := found.writes) == found.looked_after or version.has_bypassed_disk or handler_depth():
            return False
        if may_read_on and version.has_downloaded and found.fetched == version.size:
            return False  # A file that has brought every byte will likely seal them from its own tally.
        if self._disk.has(found.gap_end - 1, found.gap_end):
            return True
        found.looked_after = writes
        return False

    async def _look_in_background(self) -> None:
        try:
            await self.found.looking.lead(lambda: self._look(is_awaited=False))
        finally:
            self.found.process = 0
        self.start(may_read_on=True)  # The last block may have come meanwhile.

    async def _look(self, *, is_awaited: bool) -> None:
        """A reader that waits needs the verdict itself, even if another process is working it out."""
        found, disk, writes = self.found, self._disk, self.found.writes
        try:
            if await self._is_whole_and_unsealed():
                with contextlib.closing(Claimant(disk.tier.claims)) as claimant:
                    if (claimant.take(disk.identity.hex()) or is_awaited) and not disk.load_seal():
                        await self._judge()
        except DamagedDownload as damage:
            found.damage = copy.copy(damage)
            logger.warning("Earlier reads of %r may have been given damaged bytes", damage.filename)
        except OSError as error:  # The reader has its bytes, and another process will try again.
            logger.debug("Checking the disk cache failed: %s", error)
        found.looked_after = writes

    async def _is_whole_and_unsealed(self) -> bool:
        found, disk, verification = self.found, self._disk, self._verification
        if disk.load_seal() or (verification.recall(self._version) and not verification.checksum):
            return False
        if not (end := await blocking(disk.end_of_last_gap, found.gap_end)) and found.gap_end < disk.size:
            end = await blocking(disk.end_of_last_gap, disk.size)  # Some may have been evicted since.
        found.gap_end = end or disk.size
        return not end

    async def _judge(self) -> None:
        version, disk, verification = self._version, self._disk, self._verification
        may_be_offline = version.session.options.metadata_ttl or version.is_pinned
        if may_be_offline and not (version.has_downloaded or verification.is_known):
            return
        checksum = await verification.ask(version, may_be_offline=False)
        if not (checksum and (checksum.guess or checksum.confirm or checksum.recompute)):
            verification.note_sound(version, in_ram=False)  # So whoever takes over needs no request.
        if not checksum:
            return
        tally, buffer = (seen := Coverage()).start_tally(checksum), allocate(min(disk.size, BLOCK_BYTES))
        tally.witness = SealMaker(disk.identity, disk.size)
        for start in range(0, disk.size, len(buffer)):
            raise_if_cancelled()
            if await blocking(disk.read, start, piece := buffer[: disk.size - start]) != len(piece):
                return
            await tally.add(start, piece)
            disk.tier.lock_file.progress_at = time.monotonic()  # Or its claim would lapse.
        await verification.conclude(version, seen, ends_tally=False)
