"""The time-out of a transfer, by which a trickle counts as silence."""

import time
from collections.abc import Callable
from typing import Any

from warmfs.cancellation import CHECK_SECONDS

SLOWEST_BYTES_PER_SECOND = 256


class Pace:
    """Ends a transfer that has moved too little in `silence` seconds of waiting.

    Its socket times out every `CHECK_SECONDS`, and `check` then raises if the transfer is no longer wanted.
    """

    def __init__(self, silence: float, check: Callable[[], None]) -> None:
        self._check = check
        self.slowest = SLOWEST_BYTES_PER_SECOND
        self.is_trickling = False  # It timed out, and never moved enough for that to be progress.
        self.silence = silence
        self.on_silence: Callable[[int], None] | None = None  # Is given `total` after each empty slice.
        self.total = self._moved = 0
        self._waited = self._unchecked = 0.0

    def move(self, transfer: Callable[[Any], int], data: Any) -> int:
        while True:
            if self._waited >= self.silence:
                self.is_trickling = self.total < SLOWEST_BYTES_PER_SECOND * self.silence
                amount = f"only {self._moved:,} bytes" if self._moved else "nothing"
                raise TimeoutError(f"{amount} moved in {self.silence:g} s")
            if self._unchecked >= CHECK_SECONDS:
                self._unchecked = 0.0
                self._check()
            start = time.monotonic()
            try:
                count = transfer(data)
            except TimeoutError as error:
                if error.errno:  # The system's own verdict, not the end of a slice.
                    raise
                count = None
                if self.on_silence:
                    self.on_silence(self.total)
            # A process that was suspended has not been kept waiting.
            waited = min(time.monotonic() - start, 2 * CHECK_SECONDS)
            self._waited += waited
            self._unchecked += waited
            if count is not None:
                self.total += count
                self._moved += count
                if self._moved >= self.slowest * self.silence:
                    self._moved, self._waited = 0, 0.0
                return count
