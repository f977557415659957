"""Checking a whole download against the store's checksum."""

import errno

import cachetools

from warmfs import forks
from warmfs.errors import logger
from warmfs.stores.checksums import Checksum, tally_for

_MOST_REMEMBERED = 4096


class DamagedDownload(OSError):
    """The bytes that arrived are not those that the store has a checksum of."""


class Verifier:
    """What one store's replies have said of checksums."""

    def __init__(self, *, is_on: bool) -> None:
        self.is_on = is_on
        self._lock = forks.Lock()  # Guards the maps.
        self._are_guesses_right: dict[str, bool] = {}  # By kind, once known.
        self._stated: cachetools.FIFOCache[tuple[str, str], Checksum | None] = cachetools.FIFOCache(
            _MOST_REMEMBERED
        )
        self._mismatches: cachetools.FIFOCache[tuple[bytes, bytes], None] = cachetools.FIFOCache(
            _MOST_REMEMBERED
        )

    def note(self, url: str, version: str, checksum: Checksum | None) -> None:
        with self._lock:
            self._stated[url, version] = checksum

    def recall(self, url: str, version: str) -> Checksum | None:
        """Raises `KeyError` unless a reply has told lately."""
        with self._lock:
            return self._stated[url, version]

    def start(self, url: str, checksum: Checksum | None) -> "Check | None":
        if not self.is_on or checksum is None:
            return None
        if checksum.is_guess and checksum.kind in self._are_guesses_right:
            if not self._are_guesses_right[checksum.kind]:
                return None
            checksum = checksum._replace(is_guess=False)
        return Check(self, url, checksum)

    def settle_guess(self, url: str, guess: Checksum, found: bytes) -> bool:
        """Whether to accept the bytes. If the same ones come twice, the store is wrong and not they."""
        with self._lock:
            if found == guess.digest:
                self._are_guesses_right.setdefault(guess.kind, True)
                return True
            if guess.kind not in self._are_guesses_right and (guess.digest, found) in self._mismatches:
                logger.warning("The store's %s of %r is wrong, so none will be checked", guess.kind, url)
                self._are_guesses_right[guess.kind] = False
            self._mismatches[guess.digest, found] = None
            return not self._are_guesses_right.get(guess.kind, True)


class Check:
    """Takes each byte of an object once, from any threads. With no CRC, a piece waits for those before it."""

    def __init__(self, verifier: Verifier, url: str, checksum: Checksum) -> None:
        self._verifier = verifier
        self._url = url
        self.checksum = checksum
        self._tally = tally_for(checksum)
        self.add = self._tally.add

    def finish(self) -> None:
        stated, found = self.checksum.digest, self._tally.digest()
        if found != stated and self.checksum.confirm and not self.checksum.confirm():
            return
        if self.checksum.is_guess and self._verifier.settle_guess(self._url, self.checksum, found):
            return
        if found == stated:
            return
        cause = (
            f"The bytes that arrived have the {self.checksum.kind} {found.hex()}, and the store "
            f"says {stated.hex()}. Check any proxy; if the store is wrong, pass verify_downloads=False"
        )
        raise DamagedDownload(errno.EIO, cause, self._url)
