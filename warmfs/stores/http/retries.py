"""When to try again, and when to give up."""

import email.utils
import errno
import random
from collections.abc import Callable
from typing import TypeVar

from warmfs.cancellation import raise_if_cancelled
from warmfs.clock import Clock
from warmfs.errors import logger
from warmfs.stats import Stats

T = TypeVar("T")

PATIENCE_SECONDS = 120.0
_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 10.0
_CANCELLATION_CHECK_SECONDS = 0.25

# Not the global generator: retries must not disturb a seeded training run, nor march in step across forks.
_jitter = random.SystemRandom()


class Transient(Exception):
    """An attempt failed in a way that a later one may not. `attempts` caps the tries for a doubtful case."""

    def __init__(
        self,
        cause: str,
        *,
        kind: type[OSError] = OSError,
        code: int = errno.EIO,
        retry_after: str | None = None,
        attempts: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.kind = kind
        self.code = code
        self.retry_after = retry_after
        self.attempts = attempts


class Retries:
    """The attempts at one operation."""

    def __init__(self, clock: Clock, stats: Stats, action: str, url: str) -> None:
        self._clock = clock
        self._stats = stats
        self._action = action
        self._url = url
        self._started = 0.0  # When the first failure came.
        self._slept = 0.0
        self._doubtful = 0  # The failures that came with a cap.
        self.failures = 0

    def run(self, attempt: Callable[[], T]) -> T:
        while True:
            raise_if_cancelled()
            try:
                return attempt()
            except Transient as failure:
                self.back_off(failure)

    def note_progress(self) -> None:
        """Bytes arrived, so the trouble so far no longer counts."""
        self._slept, self._doubtful, self.failures = 0.0, 0, 0

    def back_off(self, failure: Transient) -> None:
        if not self.failures:
            self._started = self._clock.now_seconds()
        self.failures += 1
        self._doubtful += failure.attempts is not None
        # The sum of sleeps ends the loop even when the clock is frozen.
        spent = max(self._clock.now_seconds() - self._started, self._slept)
        if spent >= PATIENCE_SECONDS or (failure.attempts and self._doubtful >= failure.attempts):
            message = f"{self._action} failed {self.failures} times in {spent:.1f} s; last: {failure}"
            raise failure.kind(failure.code, message, self._url) from None
        ceiling = min(_FIRST_DELAY_SECONDS * 2 ** (self.failures - 1), _LONGEST_DELAY_SECONDS)
        asked = min(self._seconds_until(failure.retry_after), PATIENCE_SECONDS - spent)
        delay = max(_jitter.uniform(ceiling / 2, ceiling), asked)
        logger.debug("%s %r: %s; trying again in %.2f s", self._action, self._url, failure, delay)
        self._stats.retries += 1
        self._slept += delay
        while delay > 0:
            raise_if_cancelled()
            self._clock.sleep(min(delay, _CANCELLATION_CHECK_SECONDS))
            delay -= _CANCELLATION_CHECK_SECONDS

    def _seconds_until(self, retry_after: str | None) -> float:
        if retry_after and retry_after.isdecimal():
            return float(retry_after)
        date = email.utils.parsedate_tz(retry_after or "")
        return email.utils.mktime_tz(date) - self._clock.now_seconds() if date else 0.0
