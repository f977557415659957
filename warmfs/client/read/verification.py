"""Comparing the bytes that readers are given with the store's checksum of the whole object.

A small object is checked by the reply that brings it. Larger ones are read in any order and from any tier, so
a `Checker` adds each read to a tally, and asks for a verdict once all bytes are covered. A version has one
`Verification` in a process, which holds its checksum and the verdict.
"""

import errno
import json
import weakref

from warmfs.cache.disk import DiskObject, SealMaker
from warmfs.cache.pool import CachedFile, FileKey
from warmfs.client.read.coverage import BlockSums, Coverage, DiskCoverage, feed_from_store
from warmfs.client.read.doubt import DOUBTED_RECORD, find_mark, is_on_record, record_key
from warmfs.client.read.versions import ObjectVersion
from warmfs.errors import ObjectChangedError
from warmfs.options import KIB
from warmfs.runtime import forks
from warmfs.runtime.hashing import crc
from warmfs.runtime.parallel import SingleFlight
from warmfs.stores.base import SupportsChecksums
from warmfs.stores.checksums import Checksum, DamagedDownload, Tally, digest_of, tally_for

_RECORD_BYTES = 3 * KIB  # What a `Verification` takes in memory, with a tally.
ANYONE = object()  # As a copy's `part_reader`: a call, or several open files.

_in_use: "weakref.WeakValueDictionary[FileKey, Verification]" = weakref.WeakValueDictionary()
_sharing_lock = forks.Lock()  # Guards `_in_use`, sessions' `recent_verifications`, and who keeps sums.


def can_verify(version: ObjectVersion) -> bool:
    return version.session.verifier.is_on and isinstance(version.session.store, SupportsChecksums)


def is_small(version: ObjectVersion) -> bool:
    """Such an object is one block in every tier, and is checked by the reply that brings it."""
    return version.size <= min(version.block_size, (version.disk or version).block_size)


def has_cache(version: ObjectVersion) -> bool:
    """Then even a part of a small object is fetched with all the rest."""
    return bool(version.disk or version.session.has_ram_cache)


async def verify_whole(version: ObjectVersion, stated: Checksum | None, data: bytes | memoryview) -> None:
    """For an object that has come in one piece, before any cache has it."""
    is_sound = False
    if checksum := version.session.proofs.usable(version.entry, stated):
        if checksum.is_crc and not checksum.part_size:  # Of so few bytes, it is not worth a coroutine.
            found = crc(checksum.algorithm, memoryview(data)).to_bytes(len(checksum.digest))
        else:
            found = await digest_of(checksum, data)
        try:
            is_sound = (found == checksum.digest and not checksum.guess) or await _judge(
                version, checksum, found
            )
        except DamagedDownload:
            Verification.of(version).has_failed = True
            raise
    if stated:
        version.is_doubted = not is_sound and _is_guess(version, stated)


def review(version: ObjectVersion) -> bool:
    """Call before using the caches. It drops a doubted version once there is proof, and says if it has."""
    proofs = version.session.proofs
    if not proofs.guess_about(version.entry):
        return False
    known = _in_use.get(version.key)
    version.is_doubted = find_mark(version) or version.is_doubted or bool(known and known.is_doubted)
    if is_refuted := version.is_doubted and proofs.covers(version.entry):
        Verification.of(version).refute(version)
    return is_refuted


class Verification:
    """A version's checksum and the verdict on it, shared by all calls and open files of a process."""

    def __init__(self) -> None:
        self.is_known = False
        self.checksum: Checksum | None = None
        self.seen = Coverage()  # Since the last verdict.
        self.sums: BlockSums | None = None
        self.seal = b""
        self.failures = 0
        self.has_failed = False  # Its last verdict was a mismatch.
        self.is_doubted = False
        self._is_saved = self._was_prefetched = False
        self._asking, self._retrying = SingleFlight(), SingleFlight()
        self._on_disk: dict[str, DiskCoverage] = {}  # By folder.

    @classmethod
    def of(cls, version: ObjectVersion) -> "Verification":
        with _sharing_lock:
            found = _in_use.get(version.key) or _in_use.setdefault(version.key, cls())
            version.session.recent_verifications[version.key] = found
        return found

    @property
    def footprint(self) -> int:
        sums = len(self.seal) + (self.sums.footprint if self.sums else 0)
        return _RECORD_BYTES + self.seen.footprint + sums

    def on_disk(self, disk: DiskObject) -> DiskCoverage:
        root = disk.tier.folder.root
        return self._on_disk.get(root) or self._on_disk.setdefault(root, DiskCoverage(disk.size))

    def keep_sums(self, version: ObjectVersion, file: CachedFile, reader: object) -> None:
        """Call before a part of a checked copy is handed over, since the rest may come from elsewhere."""
        with _sharing_lock:
            is_first = file.part_reader is None
            file.part_reader = reader if is_first and not self.sums else ANYONE
            if is_first and not (self.sums and self.sums.is_complete):
                self.sums = BlockSums(version, file.checked)
                file.on_drop = self.sums.take
        Verification.of(version)  # It has grown.

    def release_sums(self, file: CachedFile, reader: object) -> None:
        """That reader has had the rest too. So streaming through a file costs no second CRC of it."""
        with _sharing_lock:
            sums = self.sums
            if file.part_reader is reader and sums and file.on_drop == sums.take and not sums.taken:
                file.part_reader = file.on_drop = self.sums = None

    def recall(self, version: ObjectVersion) -> bool:
        """Whether the checksum is known with no request."""
        if not self.is_known and version.disk:
            self._load(version)
        return self.is_known

    async def ask(self, version: ObjectVersion, *, may_be_offline: bool) -> Checksum | None:
        """It may take a request, so no download of this task's may be open."""
        self.recall(version)
        if self.is_doubted:
            review(version)
        if not self.is_known and may_be_offline and not version.has_downloaded:
            # What was prefetched has been checked, and must read offline even if no checksum is saved.
            self._was_prefetched = self._was_prefetched or _is_prefetched(version)
            if self._was_prefetched:
                return None
        while not self.is_known:
            await self._asking.lead(lambda: self._ask(version))
        usable = version.session.proofs.usable(version.entry, self.checksum)
        self.is_doubted |= not usable and _is_guess(version, self.checksum)
        version.is_doubted |= self.is_doubted
        return usable

    async def conclude(self, version: ObjectVersion, seen: Coverage, *, ends_tally: bool = True) -> None:
        """Judge a complete tally."""
        assert seen.tally is not None
        try:
            is_sound = await _judge(version, seen.tally.checksum, seen.tally.digest())
            offered, sound = seen.tally.offered, seen.tally.as_crc()
            if is_sound and offered and seen.was_offered_all(version) and offered.digest() != sound.digest:
                # The hash has taken a later copy than was handed over.
                await _judge(version, sound, offered.digest())
            if seen.has_conflict:
                raise conflict(version)
        except DamagedDownload:
            self.fail(version, ends_tally=ends_tally)
            raise
        self.checksum, self.has_failed = sound if is_sound else None, False
        is_doubted = not is_sound and _is_guess(version, seen.tally.checksum)
        self._is_saved &= is_doubted == self.is_doubted
        self.is_doubted = version.is_doubted = is_doubted
        in_ram = seen.is_what_ram_holds(version)
        if in_ram or seen is self.seen or self.seen.covers(version.size):
            self.seen = Coverage()
        self.note_sound(version, in_ram=in_ram)
        disk, maker = None if version.has_bypassed_disk else version.disk, seen.tally.witness
        if is_sound and disk and isinstance(maker, SealMaker) and (seal := maker.finish()):
            disk.save_seal(seal)
            if found := self._on_disk.get(disk.tier.folder.root):
                found.looked_after = found.writes

    def give_seal(self, version: ObjectVersion) -> bool:
        """Whether there is a seal, to which that version's reads through the disk are now held."""
        if not version.disk or self.has_failed or self.seen.count:  # A tally that has begun must end.
            return False
        if not self.seal and (seal := version.disk.load_seal()):
            self.seal = seal
            Verification.of(version)  # It has grown.
        version.disk.seal = self.seal
        if self.seal and (file := version.pool.file(version.key)) and file.is_unchecked:
            blocks, size = file.ready.copy(), version.block_size
            copies = ((index * size, block.data) for index, block in blocks.items())
            if not all(data and not version.disk.breaks_seal(start, data) for start, data in copies):
                version.pool.drop_version(version.key)
            elif not file.pending and file.ready == blocks:
                file.is_unchecked = False
        return bool(self.seal)

    def fail(self, version: ObjectVersion, *, ends_tally: bool = True) -> None:
        """Nothing tells which blocks are damaged, so they all go.

        If no reader may hear of it, the tally must go on, and show whether they were given the damage.
        """
        if ends_tally:
            self.seen = Coverage()
        self.seal, self.failures, self.has_failed = b"", self.failures + 1, True
        version.session.forget_everywhere(version.key)
        if version.disk:
            version.disk.remove()

    def refute(self, version: ObjectVersion) -> None:
        """The mark on record stays until a verdict replaces it, since others may still be storing blocks."""
        self.fail(version)
        self.is_known = self._is_saved = self.is_doubted = version.is_doubted = False
        if version.disk:
            version.disk.set_doubted(False)

    async def finish_tally(self, version: ObjectVersion, tally: Tally) -> None:
        """Download again what came out of turn, and has left the caches."""
        while tally.lacking(0, version.size):
            await self._retrying.lead(lambda: feed_from_store(tally, version))

    async def retry(self, version: ObjectVersion, checksum: Checksum) -> None:
        """Before a part of a failed version is handed over. Only all of it shows that the damage is gone."""

        async def download() -> None:
            seen = Coverage()
            await feed_from_store(seen.start_tally(checksum), version)
            await self.conclude(version, seen, ends_tally=False)  # No reader was given these bytes.

        while self.has_failed:
            await self._retrying.lead(download)

    def note_sound(self, version: ObjectVersion, *, in_ram: bool) -> None:
        """Later processes check what is on disk against the saved checksum, and need no request for it."""
        checksum = version.session.proofs.usable(version.entry, self.checksum)
        if in_ram and (file := version.pool.file(version.key)):
            if checksum:
                file.checked.update(file.ready.copy())
            file.is_doubted, file.is_unchecked = version.is_doubted, False
        is_saved = is_on_record(version) if self.is_doubted else self._is_saved
        if version.disk and self.is_known and not is_saved:
            fields = checksum and [checksum.algorithm, checksum.digest.hex(), checksum.part_size]
            record, self._is_saved = DOUBTED_RECORD if self.is_doubted else json.dumps(fields).encode(), True
            version.disk.tier.save_record(record_key(version), record)

    def _load(self, version: ObjectVersion) -> None:
        assert version.disk is not None
        record = version.disk.tier.load_record(record_key(version), renew=True)
        if record == DOUBTED_RECORD or (version.is_doubted and not record):
            self.is_known = self.is_doubted = not version.session.proofs.covers(version.entry)
        elif record:
            fields = json.loads(record)
            self.checksum = fields and Checksum(fields[0], bytes.fromhex(fields[1]), fields[2])
            self.is_known = self._is_saved = True

    async def _ask(self, version: ObjectVersion) -> None:
        session, entry = version.session, version.entry
        try:
            if isinstance(session.store, SupportsChecksums):
                self.checksum = await session.store.checksum(session.pinned_name(entry), entry)
        except ObjectChangedError:
            session.tree.forget(entry.name)
            raise
        self.is_known = True


def _is_prefetched(version: ObjectVersion) -> bool:
    saved, disk = version.session.offline, version.disk
    return bool(saved and disk and saved.stat(version.entry.name) and disk.has(0, version.size))


def _is_guess(version: ObjectVersion, checksum: Checksum | None) -> bool:
    return bool(checksum and checksum.guess and version.session.proofs.guess_about(version.entry))


def conflict(version: ObjectVersion) -> DamagedDownload:
    cause = "The bytes that arrived differ from another download of the same version. Check any proxy"
    return DamagedDownload(errno.EIO, cause, version.url)


async def _judge(version: ObjectVersion, checksum: Checksum, found: bytes) -> bool:
    async def download_again() -> bytes:
        # It is cut otherwise, so that whatever damages each reply alike cannot give the same bytes twice.
        await feed_from_store(tally := tally_for(checksum), version, end=1)
        await feed_from_store(tally, version)
        return tally.digest()

    try:
        return await version.session.verifier.judge(version.url, checksum, found, download_again)
    finally:
        if checksum.guess:
            version.session.proofs.share(version.entry)
