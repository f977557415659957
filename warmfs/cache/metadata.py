"""Stats and listings, trusted for `metadata_ttl`.

Each filesystem has a cache of its own, so two sets of credentials never share one.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from warmfs.clock import Clock
from warmfs.runtime import forks
from warmfs.runtime.interpreter import RLock

V = TypeVar("V")

_MAX_ENTRIES = 100_000
_KEYS_PER_VOID = 8


class Ticket(NamedTuple):
    """Taken before a request: the answer is as old as the question, and void if a write came between."""

    asked_at: float
    generation: int


class MetadataCache(Generic[V]):
    """Maps a name or prefix to a tuple of entries. No lock is held while a caller asks the store."""

    def __init__(self, ttl: float, clock: Clock) -> None:
        self._ttl = ttl
        self._clock = clock
        self._lock = RLock()  # Guards what follows.
        self._generation = 0
        # With the time and generation of each, least recently used first. A TLRUCache costs far more.
        self._answers: OrderedDict[str, tuple[float, tuple[V, ...], int]] = OrderedDict()
        self._count = 0  # Of their entries.
        self._voided: dict[str, int] = {}  # By directory's prefix: answers of earlier generations are void.
        self._oldest_valid = 0  # A generation.
        forks.reset_in_children(self)

    def get(self, key: str) -> tuple[V, ...] | None:
        if key not in self._answers:  # A miss needs no lock.
            return None
        with self._lock:
            if (found := self._answers.get(key)) is None:
                return None
            if found[2] < self._oldest_valid or (self._voided and self._is_void(key, found[2])):
                self._drop(key)
                return None
            self._answers.move_to_end(key)
        # A clock that was set back must not lengthen the trust.
        is_trusted = self._ttl == math.inf or 0 <= self._clock.now_seconds() - found[0] < self._ttl
        return found[1] if is_trusted else None

    def ticket(self) -> Ticket:
        return Ticket(self._clock.now_seconds(), self._generation)

    def put(self, ticket: Ticket, answers: Iterable[tuple[str, tuple[V, ...]]]) -> None:
        """Remember answers, except the empty ones: "missing" is never cached."""
        if not self._ttl:
            return
        with self._lock:
            if ticket.generation == self._generation:
                for key, entries in answers:
                    if 0 < len(entries) <= _MAX_ENTRIES:
                        self._drop(key)
                        self._count += len(entries)
                        self._answers[key] = ticket.asked_at, entries, ticket.generation
                        self._trim(ticket.asked_at - self._ttl)

    def forget(self, keys: Iterable[str]) -> None:
        if not self._ttl:
            return
        is_in_handler = self._lock._is_owned()  # type: ignore[attr-defined]
        with self._lock:
            self._generation += 1
            if is_in_handler:  # The call that the signal has interrupted is in the middle of the answers.
                self._oldest_valid = self._generation
                return
            for key in keys:
                self._drop(key)

    def forget_under(self, prefix: str) -> None:
        """`prefix` is empty or ends in a slash. All the keys are searched only once in many calls."""
        with self._lock:
            self._generation += 1
            self._voided[prefix] = self._generation
            if len(self._voided) * _KEYS_PER_VOID > len(self._answers):
                for key in [key for key, found in self._answers.items() if self._is_void(key, found[2])]:
                    self._drop(key)
                self._voided.clear()

    def after_fork(self) -> None:
        if forks.was_held(self._lock):
            self._answers, self._count = OrderedDict(), 0
        self._lock = RLock()

    def _is_void(self, key: str, generation: int) -> bool:
        end = 0
        while self._voided.get(key[:end], 0) <= generation:
            if not (end := key.find("/", end) + 1):
                return False
        return True

    def _drop(self, key: str) -> None:
        if found := self._answers.pop(key, None):
            self._count -= len(found[1])

    def _trim(self, expired_at: float) -> None:
        while self._answers:
            key = next(iter(self._answers))
            if self._count <= _MAX_ENTRIES and self._answers[key][0] > expired_at:
                return
            self._drop(key)
