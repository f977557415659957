"""Adding up the bytes that readers are given, until `verification` can judge them.

There are two tallies. The version's joins what separate calls and files have read. A reader also has its own,
since it may have been given a damaged copy of bytes of which another reader was given a sound one.
Hits on a whole, checked copy in RAM enter neither. Later reads are compared with the CRCs of that copy.
A verdict also leaves a seal in the disk cache, which then checks each page by itself, with no tally at all.
"""

import copy
from collections.abc import Mapping, Sequence

from warmfs.cache.disk import MAX_SEALED_BYTES, SealMaker
from warmfs.cache.pool import Block, CachedFile
from warmfs.client.read.coverage import BlockSums, Coverage, feed, feed_from_cache
from warmfs.client.read.sealing import Sealer
from warmfs.client.read.verification import (
    ANYONE,
    Verification,
    can_verify,
    conflict,
    has_cache,
    is_small,
    review,
)
from warmfs.client.read.versions import ObjectVersion
from warmfs.errors import ObjectChangedError, logger
from warmfs.options import KIB, MIB
from warmfs.runtime.background import spawn
from warmfs.runtime.buffers import Target
from warmfs.runtime.cancellation import Scope
from warmfs.runtime.interpreter import shared_view
from warmfs.stores.checksums import Checksum, CrcTally, DamagedDownload, Tally

# Finding the checksum may take a request, which a look at a header or a few random reads must not cost.
_GLANCE_BYTES, _BROWSING_BYTES = 16 * KIB, 2 * MIB
_MAX_BACKLOG_READS = 1024
_MAX_BACKLOG_BYTES, _MAX_DEFERRED_BYTES = 8 * MIB, 256 * KIB
_MAX_OWN_SPANS, _MAX_SHARED_SPANS = 65_536, 2048  # Then the tally starts over.
_JUMPS_BY_BYTES = 1024  # After so many, a reader is taken to have seen all of each block that it touches.


class Checker:
    """Checks one call's reads. A mismatch drops the version from the caches, and fails all further reads.

    A call that `reads_all` of the object uses only a tally of its own, and any other only the version's.
    """

    _identity = ANYONE
    _copy: CachedFile | None = None  # The checked one that it last found.

    def __init__(self, version: ObjectVersion, *, reads_all: bool, may_be_offline: bool = True) -> None:
        review(version)
        self._is_over = not can_verify(version) or (is_small(version) and (reads_all or has_cache(version)))
        self.is_active = False
        self._may_be_offline = may_be_offline
        self._version = version
        self._reads_all = reads_all
        self._own = Coverage() if reads_all else None
        self._verification: Verification | None = None
        self._offered: dict[int, tuple[int, Sequence[Target]]] = {}  # Requests that have landed, by start.
        self._damage: OSError | None = None
        self._is_sealed = bool(version.disk) and not self._is_over and self.verification.give_seal(version)
        self._sealer = None if self._is_sealed or self._is_over or reads_all else Sealer.of(version)

    @property
    def verification(self) -> Verification:
        self._verification = self._verification or Verification.of(self._version)
        return self._verification

    def is_due(self, size: int) -> bool:
        """Reads need checks unless RAM has all of the version, checked, and that is all this reader saw."""
        if self._is_sealed:
            file = self._version.pool.file(self._version.key)
            if not (self._version.has_bypassed_disk or (file and file.is_unchecked)):
                return False
            self._is_sealed = False
        if not (self._is_over or (self._reads_all and self.is_active)):
            file, own = _whole_in_ram(self._version), self._own
            has_others = self._version.has_bypassed_ram or bool(
                own and own.count and not own.is_what_ram_holds(self._version)
            )
            self.is_active = not file or file.is_unchecked or has_others or bool(self._damage)
            if file and not self.is_active and size != self._version.size:  # The rest may be evicted.
                if self._reads_all:  # A tally costs a copy little, and checks each part on its way.
                    self.is_active = True
                elif file is not self._copy:
                    self._rely_on(file, self._identity)
        return self.is_active

    def is_worth_asking(self, size: int) -> bool:
        """Whether to ask for the checksum beside a read of so many bytes, rather than after it."""
        if (verification := self.verification).is_known:
            return self._own is not None and self._own.tally is None
        if self._own:
            return size > _MAX_BACKLOG_BYTES
        return not self._may_defer(verification.seen.count + size)

    async def ask(self) -> Checksum | None:
        checksum = await self.verification.ask(self._version, may_be_offline=self._may_be_offline)
        if checksum is None:
            self.verification.seen = Coverage()
            self.verification.note_sound(self._version, in_ram=True)
            self.stop()
        elif own := self._own:
            tally, disk = own.start_tally(checksum), self._version.disk
            if disk and not (tally.witness or disk.seal) and disk.size <= MAX_SEALED_BYTES:
                tally.witness = SealMaker(disk.identity, disk.size)
        return checksum

    def algorithm_for(self, start: int, end: int) -> str | None:
        """The CRC that a download should take of these bytes on their way, if one would do."""
        tally = self._own and self._own.tally
        return tally.algorithm if isinstance(tally, CrcTally) and tally.can_take(start, end) else None

    async def offer(self, start: int, end: int, targets: Sequence[Target], crc: int | None) -> None:
        """Bytes that have landed, while others are on their way. `check` makes up for any not taken."""
        if isinstance(tally := self._own and self._own.tally, CrcTally):
            if crc is not None:
                tally.add_crc(start, end, crc)
            await feed(tally, targets, start, end)
        elif tally:
            self._offered[start] = end, targets
            while (gaps := tally.lacking(0, self._version.size)) and gaps[0][0] in self._offered:
                end, targets = self._offered.pop(start := gaps[0][0])
                await feed(tally, targets, start, end)

    async def check(self, targets: Sequence[Target], *, may_wait: bool = False) -> None:
        """Call before the bytes in `targets` are handed over. `may_wait` is for the bytes before them."""
        if self._damage:  # A caller that tries the last read again still holds the earlier ones.
            raise copy.copy(self._damage)
        self._offered.clear()
        verification = self.verification
        if verification.has_failed and not self._reads_all and (checksum := await self.ask()):
            await verification.retry(self._version, checksum)
        version, size = self._version, self._version.size
        fresh = [target for target in targets if target.start < target.end]
        if self._sealer:
            await self._sealer.check(sum(end - start for start, end, _ in fresh), may_read_on=bool(self._own))
        if self._reads_all:  # With no targets it is a prefetch, whose bytes are all in the caches.
            is_whole = not targets
        else:
            is_whole = bool((file := _whole_in_ram(version)) and file.is_unchecked)
            is_sound = verification.sums and await self._matches(verification.sums, fresh)
            if is_sound and not (is_whole or (self._own and self._own.count)):
                version.has_bypassed_ram = False
                return
        all_seen, has_handed_over = self._all_seen(verification), verification.seen.count > 0
        for seen in all_seen:
            seen.note(version, fresh)
        version.has_bypassed_ram = False
        may_wait = may_wait and all_seen[0].edges[:1] == [0]
        is_whole = is_whole or _any_covers(all_seen, size)
        is_deferred = not (is_whole or may_wait or verification.is_known) and await self._defer(fresh)
        # Another thread may have taken the backlog just before these bytes were in it.
        if is_deferred and not (verification.is_known or _any_covers(all_seen, size)):
            return
        if not (checksum := await self.ask()):
            return
        await self._tally(all_seen, checksum, fresh, may_wait=may_wait)
        if is_whole:
            await self._complete(all_seen, has_handed_over=has_handed_over)
        elif _any_covers(all_seen, size):  # A later read has found these bytes lacking.
            await self._complete(all_seen, has_handed_over=not self._reads_all)

    def stop(self) -> None:
        self._is_over, self.is_active, self._own = True, False, None

    def _all_seen(self, verification: Verification) -> list[Coverage]:
        if self._own and len(self._own.edges) > 2 * _MAX_OWN_SPANS:
            self._own = Coverage()
        if len(verification.seen.edges) > 2 * _MAX_SHARED_SPANS:
            verification.seen = Coverage()
        return [seen for seen in (self._own, None if self._reads_all else verification.seen) if seen]

    def _rely_on(self, file: CachedFile, reader: object) -> None:
        self._copy = file
        if file.part_reader not in (ANYONE, reader) and file.checked:
            self.verification.keep_sums(self._version, file, reader)

    async def _matches(self, sums: BlockSums, targets: list[Target]) -> bool | None:
        if (verdict := await sums.match(self._version, targets)) is False:
            self.verification.fail(self._version)
            if self._own and not self._own.count:  # Its tally may have been offered these bytes.
                self._own = Coverage()
            raise conflict(self._version)
        return verdict

    def _may_defer(self, count: int) -> bool:
        """Whether so many bytes may wait for the checksum. Those that leave the caches are fetched again."""
        size, pool, disk = self._version.size, self._version.pool, self._version.disk
        share = max(size // 8, _GLANCE_BYTES)
        if size > max(pool.sure_bytes, disk.tier.limit if disk else 0) / 2:
            return count <= min(share, _MAX_DEFERRED_BYTES)
        return count <= share or not (disk.tier.space if disk else pool).evictions

    async def _defer(self, targets: list[Target]) -> bool:
        """Keep the bytes for later, so that no early read waits for the checksum."""
        if not (own := self._own):
            if may_defer := self._may_defer((shared := self.verification.seen).count):
                await shared.defer(self._version, targets)
            return may_defer
        views = [place for _, _, place in targets if isinstance(place, memoryview)]
        is_full = own.count > _MAX_BACKLOG_BYTES or len(own.backlog) >= _MAX_BACKLOG_READS
        if is_full or len(views) < len(targets):
            return False
        own.backlog += [t._replace(place=shared_view(bytes(v))) for t, v in zip(targets, views, strict=True)]
        return True

    async def _tally(
        self, all_seen: list[Coverage], checksum: Checksum, targets: list[Target], *, may_wait: bool = False
    ) -> None:
        """The second tally takes over the work of the first where it can."""
        ahead: Tally | None = None
        for seen in all_seen:
            is_new = seen.tally is None
            tally, targets = seen.start_tally(checksum), [*seen.backlog, *targets]
            if ahead and targets and ahead.checksum == tally.checksum:
                tally.catch_up_with(ahead, targets[-1].start)
            if is_new:
                await seen.catch_up(self._version, is_last_chance=False)
            await feed(tally, targets, 0, self._version.size, may_wait=may_wait)
            ahead, seen.backlog = tally, []

    async def _complete(self, all_seen: list[Coverage], *, has_handed_over: bool) -> None:
        """Give the tally what it still lacks, and get the verdict."""
        version, size = self._version, self._version.size
        seen = next((each for each in all_seen if each.covers(size)), all_seen[-1])
        if seen.tally is None:
            return
        await seen.catch_up(version, is_last_chance=True)
        shared, own = self.verification.seen, None if self._reads_all else self._own
        # A prefetch answers for what it has put on disk, whatever copy RAM may hold.
        if not await feed_from_cache(seen.tally, version, uses_ram=not (self._reads_all and version.disk)):
            if not seen.was_offered_all(version):
                return
            try:
                await self.verification.finish_tally(version, seen.tally)
            except ObjectChangedError:  # Nothing is left to compare with.
                self.stop()
                return
        try:
            await self.verification.conclude(version, seen)
            if self._reads_all:
                self.stop()
            elif seen is self._own:
                self._own = Coverage()
            if shared.count and not shared.covers(size) and shared is not self.verification.seen:
                await self._expect_the_rest(self._identity if own and own.count >= shared.count else ANYONE)
        except DamagedDownload as damage:
            self._damage = copy.copy(damage)
            if has_handed_over and not self._reads_all:  # Reading this part again would hide it.
                self._damage = OSError(damage.errno, damage.strerror, damage.filename)
            elif has_handed_over:
                logger.warning("Earlier reads of %r may have been given damaged bytes", damage.filename)
            raise copy.copy(self._damage) from None

    async def _expect_the_rest(self, reader: object) -> None:
        """The verdict has come from RAM before all was handed over, and has ended the version's tally."""
        version, checksum = self._version, self.verification.checksum
        if (file := _whole_in_ram(version)) and file.is_unchecked and checksum:  # It was on other bytes.
            (seen := Coverage()).note(version, [])
            if await feed_from_cache(seen.start_tally(checksum), version, uses_ram=True):
                await self.verification.conclude(version, seen)
        if file:
            self._rely_on(file, reader)


class FileChecker(Checker):
    """Checks an open file, which may read anything in any order and more than once. It uses both tallies."""

    def __init__(self, version: ObjectVersion) -> None:
        super().__init__(version, reads_all=False)
        self._own = Coverage()
        self._position = self._jumps = 0
        self._blocks: dict[int, Block] = {}  # By index: those that have been tallied whole.
        self._has_asked = self._is_asking = False  # In the background.
        self._identity = object()

    def is_due(self, size: int) -> bool:
        if (version := self._version).is_doubted and version.session.proofs.covers(version.entry):
            Verification.of(version).refute(version)
            self._is_over, self._own = is_small(version) and has_cache(version), Coverage()
        return super().is_due(size)

    def checked_blocks(self) -> Mapping[int, Block]:
        """The blocks whose bytes can be handed over with no further check."""
        if self.is_active:
            return self._blocks
        return (self._copy and self._copy.checked) or self._version.pool.ready_blocks(self._version.key)

    def note_read_through(self) -> None:
        if self._copy and self._verification:
            self._verification.release_sums(self._copy, self._identity)

    def close(self) -> None:
        if self._sealer and not self._is_over:
            self._sealer.start(may_read_on=False)
        self.stop()

    def failures(self) -> int:
        """How often the version has failed its check, for any reader."""
        return self._verification.failures if self._verification else 0

    async def ask(self) -> Checksum | None:
        try:
            return await super().ask()
        except ObjectChangedError:  # It reads on in what is cached of its version.
            self.stop()
            return None

    async def check(self, targets: Sequence[Target], *, may_wait: bool = False) -> None:
        ((start, end, _),) = targets
        has_jumped, self._position = start != self._position, end
        self._jumps += has_jumped
        if self._jumps > _JUMPS_BY_BYTES:
            targets = [*targets, *self._whole_blocks(start, end)]
        own = self._own
        await super().check(targets)
        if has_jumped and self._jumps.bit_count() == 1:
            Verification.of(self._version)  # It has grown.
        if self._own is not own:
            self._jumps, self._blocks = 0, {}

    def _whole_blocks(self, start: int, end: int) -> list[Target]:
        version, size = self._version, self._version.block_size
        ready, targets = version.pool.ready_blocks(version.key), []
        if len(self._blocks) > 2 * len(ready):
            self._blocks.clear()
        for index in range(start // size, -(-end // size)):
            if (block := ready.get(index)) and self._blocks.get(index) is not block:
                span = index * size, min(index * size + size, version.size)
                if data := version.peek(*span):
                    targets.append(Target(*span, memoryview(data)))
                    self._blocks[index] = block
        return targets

    async def _defer(self, targets: list[Target]) -> bool:
        if not (own := self._own) or not await super()._defer(targets):
            return False
        shared = self.verification.seen
        is_reading_on = own.count > (_BROWSING_BYTES if self._jumps else _GLANCE_BYTES)
        if not self._has_asked and (is_reading_on or not self._may_defer(shared.count)):
            self._has_asked = self._is_asking = True
            shared.backlog += own.backlog
            spawn(self._ask_quietly(shared), Scope())
        elif self._is_asking:
            shared.backlog += own.backlog[-len(targets) :]
        else:
            await shared.defer(self._version, targets)
        return True

    async def _ask_quietly(self, shared: Coverage) -> None:
        """It outlives the file, whose bytes the version's tally may still be waiting for."""
        try:
            if checksum := await self.ask():
                await self._tally([shared], checksum, [])
        except OSError:  # Whoever needs the answer meets it again.
            await shared.defer(self._version, shared.backlog)
        self._is_asking, shared.backlog = False, []


def _any_covers(all_seen: list[Coverage], size: int) -> bool:
    return [0, size] in [seen.edges for seen in all_seen]


def _whole_in_ram(version: ObjectVersion) -> CachedFile | None:
    file = version.pool.file(version.key)
    return file if file and len(file.ready) * version.block_size >= version.size else None
