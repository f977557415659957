"""Checking downloads against the checksums that stores keep of whole objects.

A store states a `Checksum`. A `Tally` works out the same kind from the pieces of a download, as they arrive,
and the `Verifier` compares the two.
"""

import binascii
import bisect
import errno
import hashlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol

import cachetools

from warmfs.errors import logger
from warmfs.runtime import forks
from warmfs.runtime.hashing import crc, crc_of, extend_hash, join_crcs, md5_of
from warmfs.runtime.loop import Event

# The fastest comes first.
DIGEST_BYTES = {"crc32c": 4, "crc32": 4, "crc64nvme": 8, "sha1": 20, "sha256": 32, "md5": 16}
_MAX_REMEMBERED = 4096
_MAX_UNDECIDED = 3  # Then a guess is given up, since each has cost a second download.

Span = tuple[int, int]


class Guess(NamedTuple):
    """A kind of value that may only look like a checksum, as an ETag can look like an MD5."""

    name: str
    # Whether the store's other objects bear it out, or None if they cannot tell. It is slow.
    is_right: Callable[[], Awaitable[bool | None]] | None = None
    is_expected: bool = False  # It holds unless they show otherwise.


class Checksum(NamedTuple):
    algorithm: str
    digest: bytes
    part_size: int = 0  # If set, it is the checksum of the checksums of parts of this size.
    guess: Guess | None = None
    # Asks whether `part_size` is right. This is slow, so it is called only after a mismatch.
    confirm: Callable[[], Awaitable[bool]] | None = None
    # For a digest that may be stale, gets the true one if it can. It too is called only after a mismatch.
    recompute: Callable[[], Awaitable[bytes | None]] | None = None
    advice: str = "Check any proxy; if the store is wrong"

    @property
    def kind(self) -> str:
        return self.algorithm.upper() + (" of parts" if self.part_size else "")

    @property
    def is_crc(self) -> bool:
        return self.algorithm.startswith("crc")


class Piece(NamedTuple):
    """What an upload remembers of some of its bytes. It may not know the CRC of those that were copied."""

    size: int
    crc: int | None


class DamagedDownload(OSError):
    """The bytes that arrived are not those that the store has a checksum of."""


class Verifier:
    """Compares checksums for one store, and learns which kinds of its guessed ones are real."""

    def __init__(self, *, is_on: bool) -> None:
        self.is_on = is_on
        self._are_guesses_right: dict[str, bool] = {}  # By name, once known.
        self._undecided: set[tuple[str, str]] = set()  # The guesses' names, with URLs that contradict them.

    def has_proof(self, guess: str) -> bool:
        return self._are_guesses_right.get(guess, False)

    def usable(self, checksum: Checksum | None) -> Checksum | None:
        if not self.is_on or checksum is None:
            return None
        if checksum.guess and checksum.guess.name in self._are_guesses_right:
            return checksum._replace(guess=None) if self._are_guesses_right[checksum.guess.name] else None
        return checksum

    async def judge(
        self, url: str, checksum: Checksum, found: bytes, download_again: Callable[[], Awaitable[bytes]]
    ) -> bool:
        """Raises unless the bytes may be sound. Returns whether they are known to be."""
        if found != checksum.digest and checksum.recompute:
            checksum = checksum._replace(digest=await checksum.recompute() or checksum.digest)
        if found == checksum.digest:
            if checksum.guess:
                self._learn(checksum.guess, is_right=True)
            return True
        if (usable := self.usable(checksum)) is None or (checksum.confirm and not await checksum.confirm()):
            return False
        # If the same bytes come twice, they are what the store holds.
        guess = usable.guess
        if guess and await download_again() == found and not await self._holds(guess, url):
            return False
        cause = (
            f"The bytes that arrived have the {checksum.kind} {found.hex()}, and the store says "
            f"{checksum.digest.hex()}. {checksum.advice}, pass verify_downloads=False"
        )
        raise DamagedDownload(errno.EIO, cause, url)

    async def _holds(self, guess: Guess, url: str) -> bool:
        """After a mismatch: whether the object is to blame, and not the guess."""
        is_right = await guess.is_right() if guess.is_right else None
        if is_right:
            self._learn(guess, is_right=True)
        if self.has_proof(guess.name) or (is_right is None and guess.is_expected):
            return True
        self._undecided.add((guess.name, url))
        if is_right is None and len(self._undecided) < _MAX_UNDECIDED:
            logger.warning(
                "%r is not checked, since nothing shows that %s are checksums here", url, guess.name
            )
        elif guess.name not in self._are_guesses_right:
            logger.warning("%r shows that %s are no checksums here, so none will be checked", url, guess.name)
            self._learn(guess, is_right=False)
        return False

    def _learn(self, guess: Guess, *, is_right: bool) -> None:
        self._are_guesses_right[guess.name] = is_right
        self._undecided = {each for each in self._undecided.copy() if each[0] != guess.name}


class ChecksumCache:
    """The checksums that one store's replies have carried lately, which saves a request for each."""

    def __init__(self) -> None:
        self._lock = forks.Lock()  # Guards the map.
        self._stated = cachetools.FIFOCache[tuple[str, str], Checksum | None](_MAX_REMEMBERED)

    def note(self, name: str, version: str, checksum: Checksum | None) -> None:
        with self._lock:
            if checksum or (name, version) not in self._stated:
                self._stated[name, version] = checksum

    def recall(self, name: str, version: str) -> Checksum | None:
        """Raises `KeyError` unless a reply has told."""
        with self._lock:
            return self._stated[name, version]


def from_base64(algorithm: str, text: str | None) -> Checksum | None:
    """None unless `text` is such a checksum."""
    try:
        digest = binascii.a2b_base64((text or "").strip(), strict_mode=True)
    except ValueError:
        return None
    return Checksum(algorithm, digest) if len(digest) == DIGEST_BYTES[algorithm] else None


def join_pieces(algorithm: str, pieces: Iterable[Piece]) -> Piece:
    size, value, is_known = 0, 0, True
    for piece in pieces:
        size, is_known = size + piece.size, is_known and piece.crc is not None
        value = join_crcs(algorithm, value, piece.crc or 0, piece.size)
    return Piece(size, value if is_known else None)


async def digest_of(checksum: Checksum, whole: bytes | memoryview) -> bytes:
    """The digest of a whole object, of the same kind as `checksum`."""
    if checksum.algorithm == "md5":
        return await md5_of(memoryview(whole))
    tally = tally_for(checksum)
    await tally.add(0, memoryview(whole))
    return tally.digest()


class Tally(Protocol):
    """A checksum in progress, fed from any thread. If bytes come twice, only the first time counts."""

    checksum: Checksum  # The one that the store has stated.
    offered: "CrcTally | None"  # For a hash, a CRC of all that it was given, in order or not.
    witness: Callable[[int, memoryview], None] | None  # It is shown what `add` is given.

    def lacking(self, start: int, end: int) -> list[Span]:
        """The parts of that range that have not been added yet."""

    async def add(self, offset: int, data: memoryview, *, may_wait: bool = False) -> None:
        """A hash takes only the bytes that come next. With `may_wait`, these wait for their turn."""

    def catch_up_with(self, other: Any, offset: int) -> None:
        """Take over what another tally of this checksum has worked out around there, if that is simple."""

    def digest(self) -> bytes: ...

    def as_crc(self) -> Checksum:
        """Once it is complete: a checksum of the same bytes that is quick, and takes them in any order."""


def tally_for(checksum: Checksum) -> Tally:
    return CrcTally(checksum) if checksum.is_crc else _HashTally(checksum)


class CrcTally:
    """Pieces may come in any order, since their CRCs can be joined."""

    offered: "CrcTally | None" = None
    witness: Callable[[int, memoryview], None] | None = None

    def __init__(self, checksum: Checksum) -> None:
        self.algorithm = checksum.algorithm
        self.checksum = checksum
        self._part_size = checksum.part_size or 2**63
        self._lock = forks.Lock()  # Guards the runs.
        self.runs: list[tuple[int, int, int]] = []  # Start, end and CRC, in order. None spans two parts.

    def lacking(self, start: int, end: int) -> list[Span]:
        with self._lock:
            first = max(bisect.bisect_left(self.runs, (start,)) - 1, 0)
            near = self.runs[first : bisect.bisect_left(self.runs, (end,))]
        gaps = []
        for low, high, _ in [*near, (end, end, 0)]:
            if start < low:
                gaps.append((start, low))
            start = max(start, high)
        return gaps

    def can_take(self, start: int, end: int) -> bool:
        """Whether one CRC of just that range would do."""
        is_in_one_part = start // self._part_size == (end - 1) // self._part_size
        return is_in_one_part and self.lacking(start, end) == [(start, end)]

    def add_crc(self, start: int, end: int, value: int) -> None:
        with self._lock:
            if not self.can_take(start, end):
                return
            runs = self.runs
            first = stop = bisect.bisect_left(runs, (start,))
            if first and runs[first - 1][1] == start and start % self._part_size:
                first -= 1
                value, start = join_crcs(self.algorithm, runs[first][2], value, end - start), runs[first][0]
            if stop < len(runs) and runs[stop][0] == end and end % self._part_size:
                _, following, rest = runs[stop]
                value = join_crcs(self.algorithm, value, rest, following - end)
                end, stop = following, stop + 1
            runs[first:stop] = [(start, end, value)]

    async def add(self, offset: int, data: memoryview, *, may_wait: bool = False) -> None:
        if self.witness:
            self.witness(offset, data)
        while gaps := self.lacking(offset, offset + len(data)):
            start, end = gaps[0]
            end = min(end, start - start % self._part_size + self._part_size)
            self.add_crc(start, end, await crc_of(self.algorithm, data[start - offset : end - offset]))

    def catch_up_with(self, other: "CrcTally", offset: int) -> None:
        with other._lock:
            after = bisect.bisect_left(other.runs, (offset + 1,))
            found = other.runs[max(after - 1, 0) : after]
        for start, end, value in found:
            with self._lock:
                first, stop = (bisect.bisect_left(self.runs, (edge,)) for edge in (start, end))
                if all(not at or self.runs[at - 1][1] <= edge for at, edge in ((first, start), (stop, end))):
                    del self.runs[first:stop]
                    self.add_crc(start, end, value)

    def as_crc(self) -> Checksum:
        return Checksum(self.algorithm, self.digest(), self.checksum.part_size)

    def digest(self) -> bytes:
        size = len(self.checksum.digest)
        parts = b"".join(value.to_bytes(size) for _, _, value in self.runs)
        return crc(self.algorithm, memoryview(parts)).to_bytes(size) if self.checksum.part_size else parts


class _HashTally:
    """A hash takes its bytes in order. A CRC is kept beside it, so that later checks can be quick."""

    witness: Callable[[int, memoryview], None] | None = None

    def __init__(self, checksum: Checksum) -> None:
        self.checksum = checksum
        self._offered = CrcTally(Checksum("crc32c", bytes(DIGEST_BYTES["crc32c"])))
        self.offered: CrcTally | None = self._offered
        self._lock = forks.Lock()  # Guards what follows.
        self._hash = hashlib.new(checksum.algorithm, usedforsecurity=False)
        self._position = self._crc = 0
        self._moved = Event()

    def lacking(self, start: int, end: int) -> list[Span]:
        return [(max(start, self._position), end)] if end > self._position else []

    async def add(self, offset: int, data: memoryview, *, may_wait: bool = False) -> None:
        if self.witness:
            self.witness(offset, data)
        while True:
            with self._lock:
                position, state, value, moved = self._position, self._hash.copy(), self._crc, self._moved
            if position >= offset + len(data) or (position < offset and not may_wait):
                await self._offered.add(offset, data)
                return
            if position < offset:
                await moved.wait()
                continue
            rest = data[position - offset :]
            await extend_hash(state, [rest])  # On a copy, which Ctrl-C cannot spoil.
            own = await crc_of("crc32c", rest)
            self._advance(offset + len(data), state, join_crcs("crc32c", value, own, len(rest)))
            self._offered.add_crc(position, offset + len(data), own)

    def catch_up_with(self, other: "_HashTally", offset: int) -> None:
        with other._lock:
            reached = other._position, other._hash, other._crc
        self._advance(*reached)
        for place in {0, offset}:
            self._offered.catch_up_with(other._offered, place)

    def digest(self) -> bytes:
        return self._hash.digest()

    def as_crc(self) -> Checksum:
        return Checksum("crc32c", self._crc.to_bytes(DIGEST_BYTES["crc32c"]))

    def _advance(self, position: int, state: Any, value: int) -> None:
        with self._lock:
            moved = self._moved
            if position > self._position:
                self._position, self._hash, self._crc, self._moved = position, state, value, Event()
                moved.set()
