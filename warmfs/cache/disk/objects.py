"""One object's bytes on disk: in blocks, or in one local copy for libraries that need a path.

Blocks are named after the object and not its version, which only their trailers tell. So a process can see
whether anything is cached, and claim a block, before it has asked the store; and a new version takes the
place of the old.

A local copy is the object unchanged, with its trailer in a second file. It is only ever deleted, never
changed, so a memory map of it stays true after its eviction.
"""

import contextlib
import functools
import os
from collections.abc import Hashable, Iterable

from warmfs import engine
from warmfs.cache.disk.folder import (
    BLOCK_BYTES,
    PAGE_BYTES,
    Damaged,
    OpenFile,
    Trailer,
    digest_of,
    digest_of_bytes,
    extension_of,
    fits_seal,
    footer,
    open_file,
    page_sums,
)
from warmfs.cache.disk.pins import Hold, lock_shared
from warmfs.cache.disk.tier import BlockWriter, DiskTier, TempFile
from warmfs.runtime.buffers import allocate
from warmfs.runtime.cancellation import raise_if_cancelled

# Each file has a fixed cost, so four blocks that arrive together make one larger block.
LARGE_BLOCK_BYTES = 4 * BLOCK_BYTES
DOUBTED = " doubted"  # It is added to the version.

_BLOCK_SIZES = (BLOCK_BYTES, LARGE_BLOCK_BYTES, PAGE_BYTES)  # Every process reads them all.
_MIN_BLOCKS = 32
_MIN_LARGE_BLOCKS = 128

_Request = tuple[list[tuple[str, str | None]], bytes, int, int, tuple[int, float, int]]


class DiskName:
    """Any version of an object."""

    _largest = LARGE_BLOCK_BYTES  # Of the block sizes that it can have been stored in.

    def __init__(self, tier: DiskTier, block_size: int, key: Hashable) -> None:
        self.tier = tier
        self.block_size = block_size
        self._block_sizes = _with_first(block_size)  # The likeliest first.
        self._digest = digest_of(key)
        self.sums_name = f"{self._digest.hex()}.sums"  # The local copy's trailer; claimed while that is made.
        self.is_assembling = False
        self._preloaded = range(0)

    @property
    def stream_name(self) -> str:
        """The name that whoever streams the object claims."""
        return self.block_name(-1)

    def is_being_assembled(self) -> bool:
        """Whether another is making a local copy. Blocks go as they enter it, and it appears only at last."""
        return not self.is_assembling and self.tier.claims.is_claimed(self.sums_name)

    def block_name(self, offset: int, size: int = 0) -> str:
        size = size or self.block_size
        return _block_name(self._digest, size, offset // size)

    def may_have(self, offset: int) -> bool:
        if self.tier.is_present(self.block_name(offset, self._block_sizes[0])):
            return True
        others = [self.block_name(offset, size) for size in self._block_sizes[1:] if size <= self._largest]
        return self.tier.is_present(*others, self.sums_name)

    def may_have_all(self, size: int) -> bool:
        """Each block is looked for twice, since it may move into a local copy between any two looks."""
        offsets = range(0, size, self.block_size)
        return all(self.may_have(at) or self.is_being_assembled() or self.may_have(at) for at in offsets)

    def preload(self, offset: int) -> bool:
        """Like `may_have`, and the system starts to load the block."""
        if offset in self._preloaded:
            return True
        for size in _with_first(len(self._preloaded) or self.block_size):
            if self.tier.preload(self.block_name(offset, size)):
                self._preloaded = range(offset - offset % size, offset - offset % size + size)
                return True
        return self.tier.is_present(self.sums_name)


class DiskObject(DiskName):
    """One version of an object. `size` is negative if only the last, short block can tell it."""

    seal = b""  # Once it is given one, it reads no other bytes.

    def __init__(
        self, tier: DiskTier, block_size: int, key: Hashable, version: str, size: int, base_name: str
    ) -> None:
        super().__init__(tier, block_size, key)
        self.size = size
        if 0 <= size < LARGE_BLOCK_BYTES:
            self._largest = BLOCK_BYTES
        self.identity = digest_of(key, version, size)
        self._key, self._version = key, version
        self._base_name = base_name
        self._is_in_copy = False  # A guess, from the last read.

    @property
    def _copy_name(self) -> str:
        return f"{self.identity.hex()}.whole{extension_of(self._base_name)}"

    @property
    def is_in_pieces(self) -> bool:
        """Whether the last read was of a block that holds only a part of the object."""
        return self._block_sizes[0] < self.size

    def set_doubted(self, is_doubted: bool) -> None:
        """From now on it reads and writes under the identity of doubted bytes, or under the usual one."""
        self.identity = digest_of(self._key, self._version + DOUBTED * is_doubted, self.size)

    def find_doubted(self) -> bool:
        """Take that identity if the object is there under it."""
        other = DiskObject(
            self.tier, self.block_size, self._key, self._version + DOUBTED, self.size, self._base_name
        )
        if is_found := other.has(0, self.size or 1):
            self.identity = other.identity
        return is_found

    def read(self, start: int, view: memoryview, *, renew: bool = False) -> int | None:
        """The count of bytes, short only at the object's end; None unless all are there and sound."""
        done = 0
        while done < len(view):
            count = self._read_some(start + done, view[done:], renew=renew)
            if count is None:
                return None
            if not count:
                break
            done += count
        return done

    def read_pages(self, start: int, end: int) -> bytes | None:
        """Quicker than `read`, since no buffer is cleared first; but only for whole pages of one block."""
        size = self._block_sizes[0]
        is_whole = not start % PAGE_BYTES and (end == self.size or not end % PAGE_BYTES)
        if self._is_in_copy or not is_whole or end > start - start % size + size:
            return None
        return self.tier.read_pages(self.block_name(start, size), self.identity, start, end, self.seal)

    def request(self, start: int, end: int) -> _Request:
        """The arguments with which the engine reads these pages, which lie in one MiB."""
        path, sizes = self.tier.folder.path, (LARGE_BLOCK_BYTES, BLOCK_BYTES)
        files: list[tuple[str, str | None]] = [(path(self.block_name(start, size)), None) for size in sizes]
        if self._is_in_copy:
            files.insert(0, (path(self.sums_name), path(self._copy_name)))
        return files, self.identity, start, end - start, self.tier.terms()

    def accept(self, start: int, hit: tuple[bytes, bytes] | None) -> bytes | None:
        """The bytes in the engine's answer."""
        return hit[0] if hit and fits_seal(self.seal, start, hit[1]) else None

    def breaks_seal(self, start: int, pages: memoryview) -> bool:
        return bool(self.seal) and not fits_seal(self.seal, start, page_sums(self.identity, start, pages))

    def load_seal(self) -> bytes:
        return self.tier.load_record(("seal", self.identity.hex()), renew=False) or b""

    def save_seal(self, seal: bytes | None) -> None:
        self.tier.save_record(("seal", self.identity.hex()), seal)

    def has(self, start: int, end: int) -> bool:
        """Whether the trailers say that these bytes are there. Their checksums are not checked."""
        while start < end:
            for size in self._block_sizes:
                if trailer := self.tier.read(self.block_name(start, size), self.identity, lambda each: each):
                    start = trailer.start + size if trailer.length == size else end
                    break
            else:
                return self.has_local_copy()
        return True

    def end_of_last_gap(self, end: int) -> int:
        """The end of the last bytes before `end` that `has` would not find, or 0 if there are none."""
        while end:
            raise_if_cancelled()
            for size in self._block_sizes:
                if self.tier.read(self.block_name(end - 1, size), self.identity, bool):
                    end = (end - 1) // size * size
                    break
            else:
                return 0 if self.has_local_copy() else end
        return 0

    def has_block(self, start: int) -> bool:
        """Quicker than `has`, since it looks only for what this process would have written there."""
        sizes = [self.block_size, *([] if start % LARGE_BLOCK_BYTES else [LARGE_BLOCK_BYTES])]
        return any(self.tier.read(self.block_name(start, size), self.identity, bool) for size in sizes)

    def store(self, start: int, block: memoryview, *, is_wanted: bool = False) -> bool:
        return self.tier.store(self.block_name(start), self.identity, start, block, is_wanted=is_wanted)

    def writer(self, start: int, coming: int, *, is_wanted: bool) -> BlockWriter:
        """A writer of the block at `start`, given that so many bytes are coming from there."""
        size, coming = self.block_size, min(coming, self.size - start)
        is_roomy = self.tier.limit >= _MIN_LARGE_BLOCKS * LARGE_BLOCK_BYTES
        can_be_large = size == BLOCK_BYTES and not start % LARGE_BLOCK_BYTES and coming >= LARGE_BLOCK_BYTES
        # A large block holds its room while it downloads, which the window for probation could not spare.
        history = self.tier.space.budget.history
        if is_roomy and can_be_large and (is_wanted or not history.recall(self.identity, start)):
            size = LARGE_BLOCK_BYTES
        span = range(start, start + min(size, coming))
        return BlockWriter(self.tier, self.block_name(start, size), self.identity, span, is_wanted=is_wanted)

    def remove(self) -> None:
        self.save_seal(None)
        self._remove_blocks(0, self.size)
        if self.has_local_copy():
            self.tier.remove(self.sums_name)
            self.tier.remove(self._copy_name)

    def has_local_copy(self) -> bool:
        has_trailer = self.tier.read(self.sums_name, self.identity, bool)
        return bool(has_trailer) and self.tier.is_present(self._copy_name)

    def renew_local_copy(self) -> list[int]:
        """Count the copy and its trailer as used, and return the inodes of those that are there."""
        inodes = []
        for name in (self._copy_name, self.sums_name):
            with contextlib.suppress(OSError), OpenFile(self.tier.folder.path(name)) as descriptor:
                inodes.append((status := os.fstat(descriptor)).st_ino)
                self.tier.touch(descriptor, status, renew=False)
        return inodes

    def pin_local_copy(self, hold: Hold) -> str | None:
        """The path of the local copy, if it is there and sound. It stays for as long as `hold` is open."""
        path = self.tier.folder.path(self._copy_name)

        def check(trailer: Trailer) -> str | None:
            descriptor = lock_shared(path, locks)
            if descriptor is None or lock_shared(trailer.path, locks) is None:
                return None
            if (status := os.fstat(descriptor)).st_size != trailer.length:
                raise Damaged(path)
            scratch = allocate(min(trailer.length, BLOCK_BYTES))
            for start in range(0, trailer.length, BLOCK_BYTES):
                raise_if_cancelled()
                trailer.read_into(descriptor, start, scratch)
            with contextlib.suppress(OSError):
                self.tier.touch(descriptor, status, renew=True)
                if status.st_mode & 0o222:  # A user has made it writable.
                    os.fchmod(descriptor, 0o400)
            return trailer.path

        with contextlib.ExitStack() as locks:
            if sums_path := self.tier.read(self.sums_name, self.identity, check, renew=True):
                hold.keep([path, sums_path], locks)
        return path if sums_path else None

    def assemble_local_copy(self, chunks: Iterable[memoryview], hold: Hold) -> str:
        """Make and pin it. It takes over the blocks' room. All chunks but the last are whole blocks."""
        tier = self.tier
        tier.space.remove(tier.folder.path(self._copy_name), even_in_use=False)
        with contextlib.ExitStack() as drafts:
            copy, trailer = (drafts.enter_context(contextlib.closing(TempFile(tier))) for _ in range(2))
            sums = bytearray()
            for chunk in chunks:
                self._remove_blocks(copy.size, copy.size + len(chunk))
                sums += page_sums(self.identity, copy.size, chunk)
                copy.append(chunk)
            copy.make_read_only()
            trailer.append(bytes(sums), footer(self.sums_name, self.identity, 0, copy.size))
            for file in (copy, trailer):
                lock_shared(file.path, drafts)
            now, locks = tier.clock.now_seconds(), drafts.enter_context(contextlib.ExitStack())
            paths = [copy.publish(self._copy_name, now), trailer.publish(self.sums_name, now)]
            # They are another's, if that came first.
            hold.keep([path for path in paths if lock_shared(path, locks) is not None], locks)
        return paths[0]

    def _remove_blocks(self, start: int, end: int) -> None:
        for size in _BLOCK_SIZES:
            for offset in range(start - start % size, end, size):
                self.tier.remove(self.block_name(offset, size))

    def _read_some(self, start: int, view: memoryview, *, renew: bool) -> int | None:
        if self._is_in_copy and (count := self._read_copy(start, view, renew=renew)) is not None:
            return count

        def read(trailer: Trailer) -> int:
            return trailer._replace(seal=self.seal).read_into(trailer.descriptor, start, view)

        for size in self._block_sizes:
            count = self.tier.read(self.block_name(start, size), self.identity, read, renew=renew)
            if count is not None:
                if size != self._block_sizes[0]:
                    self._block_sizes = _with_first(size)
                return count
        return self._read_copy(start, view, renew=renew)

    def _read_copy(self, start: int, view: memoryview, *, renew: bool) -> int | None:
        def read(trailer: Trailer) -> int | None:
            path = self.tier.folder.path(self._copy_name)
            try:
                descriptor = open_file(path)
            except FileNotFoundError:
                return None
            try:
                count = trailer._replace(seal=self.seal).read_into(descriptor, start, view)
                with contextlib.suppress(OSError):
                    self.tier.touch(descriptor, os.fstat(descriptor), renew=renew)
                return count
            except Damaged:
                self.tier.space.remove(path, even_in_use=False)
                raise
            finally:
                os.close(descriptor)

        count = self.tier.read(self.sums_name, self.identity, read, renew=renew)
        self._is_in_copy = count is not None
        return count


def read_one_block(tier: DiskTier, block_size: int, key: Hashable, version: str, size: int) -> bytes | None:
    """`read_pages` of all of a small object. Making a `DiskObject` would take a quarter as long again."""
    name, identity = _block_name(digest_of(key), block_size, 0), digest_of(key, version, size)
    if size <= PAGE_BYTES and engine.IS_USED:
        return tier.read_short(name, identity)
    return tier.read_pages(name, identity, 0, size)


def block_size_for(limit: float, asked: int | None) -> int:
    """What a miss fetches at least."""
    is_small = limit < _MIN_BLOCKS * BLOCK_BYTES or (asked or BLOCK_BYTES) < BLOCK_BYTES // 4
    return PAGE_BYTES if is_small else BLOCK_BYTES


@functools.lru_cache(maxsize=1024)  # A miss asks for each name several times.
def _block_name(digest: bytes, size: int, index: int) -> str:
    return digest_of_bytes(b"%b%d-%d" % (digest, size, index)).hex() + ".block"


@functools.cache
def _with_first(block_size: int) -> tuple[int, ...]:
    return tuple(sorted(_BLOCK_SIZES, key=lambda size: size != block_size))
