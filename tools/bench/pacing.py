"""The simulated links: when a reply starts, and how fast its bytes may move."""

import math
import random
import threading
import time
from typing import NamedTuple


class Shape(NamedTuple):
    first_byte_seconds: float
    each_bytes_per_second: float = math.inf  # For each connection.
    total_bytes_per_second: float = math.inf
    chunk: int = 512 * 1024  # The most that moves between two waits.
    stalling_share: float = 0
    stall_seconds: float = 0


CLOUD = Shape(0.030, each_bytes_per_second=80e6)
SHAPES = {
    "cloud": CLOUD,
    "stalling": CLOUD._replace(stalling_share=0.05, stall_seconds=2),
    # Small chunks, so that connections share the link evenly, as packets would.
    "slow": Shape(0.100, total_bytes_per_second=10e6, chunk=32 * 1024),
    "none": Shape(0),
}


class Pacer:
    """One link, shared by a server's connections."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self._stalls = random.Random(0)
        self._lock = threading.Lock()
        self._free_at = 0.0

    def seed(self, seed: int) -> None:
        """After equal seeds, the same requests stall, counted in their order of arrival."""
        self._stalls.seed(seed)

    def wait_for_first_byte(self) -> None:
        is_stalling = self._stalls.random() < self.shape.stalling_share
        if seconds := self.shape.first_byte_seconds + is_stalling * self.shape.stall_seconds:
            time.sleep(seconds)

    def take_turn(self, count: int) -> float:
        """When the link will have carried `count` bytes, after all that asked before."""
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + count / self.shape.total_bytes_per_second
            return self._free_at


class Transfer:
    """One body on its way over a link."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._due = time.monotonic()
        self.chunk = pacer.shape.chunk

    def carry(self, count: int) -> None:
        """Waits until the link could have carried `count` more bytes."""
        self._due += count / self._pacer.shape.each_bytes_per_second
        if (early := max(self._due, self._pacer.take_turn(count)) - time.monotonic()) > 0:
            time.sleep(early)
