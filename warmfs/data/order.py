"""The order of an epoch, and each rank's and worker's part of it.

An epoch is one permutation of all samples, whatever the number of ranks and workers. Ranks take its samples
in turn, and a rank's workers take its batches in turn, as a `DataLoader` asks them to. So what is consumed
after any step is a start of the permutation, and one number says where to resume.
"""

import hashlib
import math
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

UNEVEN = ("keep", "drop", "pad")

_ROUNDS = 4
_MIN_SIDE = 16  # A smaller square mixes poorly.


class Permutation:
    """A shuffle of `range(count)` that takes no time to make, and is the same in every Python.

    It is a Feistel network over the smallest square that holds the numbers. A result that falls outside them
    is passed through it again.
    """

    def __init__(self, count: int, *key: int) -> None:
        self._count = count
        self._side = side = max(math.isqrt(count) + 1, _MIN_SIDE)
        noise = hashlib.shake_128(repr(key).encode()).digest(4 * side * _ROUNDS)
        self._rounds = list(struct.iter_unpack(f"<{side}I", noise))

    def __call__(self, number: int) -> int:
        side = self._side
        while True:
            left, right = divmod(number, side)
            for table in self._rounds:
                left, right = right, (left + table[right]) % side
            if (number := left * side + right) < self._count:
                return number


class Order(NamedTuple):
    """What one rank is to read of an epoch. A position counts that rank's samples."""

    samples: int
    seed: int | None  # None leaves them in order.
    epoch: int
    start: int  # How many all ranks have consumed before.
    rank: int
    world_size: int
    uneven: str

    @property
    def length(self) -> int:
        each, spare = divmod(self.samples - self.start, self.world_size)
        if self.uneven == "drop":
            return each
        return each + (spare > 0 if self.uneven == "pad" else spare > self.rank)

    def numbers(self, positions: Iterable[int]) -> Iterator[int]:
        first, step, count = self.start + self.rank, self.world_size, self.samples
        places = ((first + position * step) % count for position in positions)
        return places if self.seed is None else map(Permutation(count, self.seed, self.epoch), places)

    def start_after(self, position: int) -> int:
        """Once every rank has come so far."""
        return min(self.start + position * self.world_size, self.samples)


def batches_in_turn(first: int, end: int, size: int, stride: int, skipped: int = 0) -> Iterator[int]:
    """The positions in batches of `size` that start at `first` and at every `stride` after it."""
    batches, inside = divmod(skipped, size)
    for start in range(first + batches * stride, end, stride):
        yield from range(start + inside, min(start + size, end))
        inside = 0


def batches_by_worker(batches: int, available: list[int]) -> tuple[list[int], int]:
    """How many each worker has given when a loader has taken `batches`, and whose turn it is.

    The loader asks its workers in turn, and passes over those that have run out.
    """
    taken, following = [0] * len(available), 0
    while batches and (active := [worker for worker, count in enumerate(available) if taken[worker] < count]):
        rounds = min(batches // len(active), *(available[worker] - taken[worker] for worker in active))
        served = active if rounds else active[:batches]
        for worker in served:
            taken[worker] += rounds or 1
        batches -= len(served) * (rounds or 1)
        following = (served[-1] + 1) % len(available)
    if batches:
        raise ValueError(f"The loader has given only {sum(taken):,} batches since it was last started")
    return taken, following
