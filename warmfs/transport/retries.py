"""When to send a request again, and when to give up.

A failure that may pass is raised as `Transient`. `Retries` catches it, waits with exponential back-off and
jitter, and in the end raises the `OSError` that users see.

`Hedging` sends a late read a second time, and `StallTimer` ends a stalled transfer. Hedges are paid from an
allowance that grows with each read, so they add only a few percent to the load.
"""

import email.utils
import errno
import functools
import math
import os
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from warmfs.clock import Clock, SystemClock
from warmfs.errors import logger, printable
from warmfs.runtime.cancellation import CHECK_SECONDS, current_scope, raise_if_cancelled
from warmfs.runtime.parallel import sleep_on
from warmfs.runtime.stats import Stats
from warmfs.transport.interface import FailureKind

T = TypeVar("T")

PATIENCE_SECONDS = 120.0
_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 10.0
_LONG_WAIT_SECONDS, _SECONDS_BETWEEN_WARNINGS = 10.0, 30.0
_MIN_ATTEMPTS = 5  # Time can pass without any: the machine sleeps, or the request waits its turn.
# What may be a mistake of the user's is tried briefly. Once the settings have worked it is tried often
# enough to outlast bad luck, and still ends within seconds.
_ATTEMPTS_ONCE_WORKING = 12
_MAX_DOUBTFUL_DELAY_SECONDS = 0.4

# Not the global generator: retries must not disturb a seeded training run, nor march in step across forks.
_jitter = random.SystemRandom()

_ATTEMPTS_IF_MALFORMED = 4

_SECONDS_OF_DATES = range(-62_135_596_800, 253_402_300_800)  # The years 1 to 9999.

MAX_HEDGES = 2  # For one read, since a hedge can stall too.
HEDGE_POLL_SECONDS = 0.02  # Between checks of a read that is late.

_HEDGE_SHARE = 0.05  # Of reads, not counting the hedges that turn out to have overtaken a stall.
_MAX_ALLOWANCE = 8
_MIN_PATIENCE_SECONDS = 0.1
_FIRST_PATIENCE_SECONDS = 1.0  # With no latency to go by.
_MIN_LATENCIES = 8

SLOWEST_BYTES_PER_SECOND = 256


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
        is_throttled: bool = False,
    ) -> None:
        super().__init__(cause)
        self.kind = kind
        self.code = code
        self.retry_after = retry_after
        self.attempts = attempts
        self.is_throttled = is_throttled  # The service itself has said so, and has done nothing.


class Record:
    """Whether any request of one client has succeeded, which makes a mistake in its settings unlikely."""

    has_worked = False
    warned_at = -math.inf  # When a long wait was last logged.

    def note_success(self) -> None:
        self.has_worked = True
        if scope := current_scope():
            scope.call.has_given_up = False


class Retries:
    """The attempts at one operation."""

    def __init__(self, clock: Clock, stats: Stats, record: Record, action: str, url: str) -> None:
        self._record = record
        self._clock = clock
        self._stats = stats
        self._action = action
        self._url = url
        self._started = 0.0  # When the first failure came.
        self._slept = 0.0
        self._doubtful = 0  # The failures that came with a cap.
        self.failures = 0

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            raise_if_cancelled()
            try:
                result = await attempt()
            except Transient as failure:
                await self.back_off(failure)
            else:
                self._record.note_success()
                return result

    def note_progress(self) -> None:
        """Bytes arrived, so the trouble so far no longer counts."""
        self._slept, self._doubtful, self.failures = 0.0, 0, 0

    async def back_off(self, failure: Transient) -> None:
        if not self.failures:
            self._started = self._clock.now_seconds()
        self.failures += 1
        self._doubtful += failure.attempts is not None
        spent = max(self._clock.now_seconds() - self._started, self._slept)
        if self._is_hopeless(failure, spent):
            times = "once" if self.failures == 1 else f"{self.failures} times in {spent:.1f} s"
            message = f"{self._action} failed {times}; last: {failure}"
            raise failure.kind(failure.code, message, self._url) from None
        longest = _MAX_DOUBTFUL_DELAY_SECONDS if failure.attempts else _MAX_DELAY_SECONDS
        ceiling = min(_FIRST_DELAY_SECONDS * 2 ** (self.failures - 1), longest)
        asked = min(self._seconds_until(failure.retry_after), PATIENCE_SECONDS - self._slept)
        delay = max(_jitter.uniform(ceiling / 2, ceiling), asked)
        logger.debug("%s %r: %s; trying again in %.2f s", self._action, self._url, failure, delay)
        if spent + delay >= _LONG_WAIT_SECONDS or failure.kind is TimeoutError:
            self._warn(failure, spent)
        self._stats.counts.retries += 1
        self._slept += delay
        await sleep_on(self._clock, delay)

    def _warn(self, failure: Transient, spent: float) -> None:
        """Once for all of a client's requests, which an outage hits together."""
        if (now := self._clock.now_seconds()) - self._record.warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._record.warned_at = now
            message = (
                "Still waiting for the store: %s %r has been failing for %.0f s of at most %.0f; last: %s"
            )
            logger.warning(message, self._action, self._url, spent, PATIENCE_SECONDS, failure)

    def _is_hopeless(self, failure: Transient, spent: float) -> bool:
        if most := failure.attempts:
            may_be_luck = most > 2 and self._record.has_worked
            if self._doubtful >= (_ATTEMPTS_ONCE_WORKING if may_be_luck else most):
                return True
        # The sum of sleeps ends the loop even when the clock is frozen.
        is_over = (self._slept if self.failures < _MIN_ATTEMPTS else spent) >= PATIENCE_SECONDS
        if scope := current_scope():  # A call for many objects sits out an outage once, not for each.
            scope.call.has_given_up = is_over = is_over or scope.call.has_given_up
        return is_over

    def _seconds_until(self, retry_after: str | None) -> float:
        if retry_after and retry_after.isdecimal():
            return float(retry_after)
        date = parse_http_date(retry_after)
        return 0.0 if date is None else date - self._clock.now_seconds()


def to_error(failure: tuple[FailureKind, str, int], host: str = "", has_answered: bool = True) -> Exception:
    """The error for an exchange that has failed. `has_answered` is whether the host has ever replied."""
    what, message, number = failure
    if what == "file":
        return OSError(number or errno.EIO, os.strerror(number) if number else message)
    cause = printable(message) + (f" (from {host})" if host else "")
    kind: type[OSError] = ConnectionError
    code, attempts = errno.ECONNABORTED, None
    if what == "connect timeout":
        kind, code = TimeoutError, errno.ETIMEDOUT
    if what == "certificate":
        cause += "; name the right certificates in REQUESTS_CA_BUNDLE or, for S3, AWS_CA_BUNDLE"
        attempts = 1
    elif what == "malformed":
        code, attempts = errno.EIO, _ATTEMPTS_IF_MALFORMED
    elif what != "broken" and not has_answered:  # More likely a mistyped endpoint than an outage.
        cause += "; check the endpoint's scheme, host and port, and any proxy"
        attempts = 2 if kind is TimeoutError else 4
    return Transient(cause, kind=kind, code=code, attempts=attempts)


def body_cut_short() -> Transient:
    return Transient("the reply was cut short", kind=ConnectionError, code=errno.ECONNRESET)


@functools.lru_cache(maxsize=256)  # Objects that are read together were often written together.
def parse_http_date(date: str | None) -> float | None:
    """Seconds since the epoch; or None for what is no date, or one that `datetime` cannot hold."""
    try:
        parsed = email.utils.parsedate_tz(date or "")
        seconds = parsed and email.utils.mktime_tz(parsed)
    except (IndexError, OverflowError, ValueError):
        return None
    return float(seconds) if seconds is not None and seconds in _SECONDS_OF_DATES else None


class Hedging:
    """Decides when a read is late enough for a hedge. Its counts are hints, so they take no lock."""

    def __init__(self, clock: Clock, stats: Stats, is_throttled: Callable[[], bool]) -> None:
        self.now = time.monotonic if isinstance(clock, SystemClock) else clock.now_seconds
        self._stats = stats
        self._is_throttled = is_throttled
        self._allowance = 1.0

    def note_read(self) -> None:
        if self._allowance < _MAX_ALLOWANCE:
            self._allowance += _HEDGE_SHARE

    def note_win(self, hedges: int, waited: float) -> None:
        """A hedge has won, that long after it was sent. If that was quick, it was worth it."""
        if waited < self.patience():
            self._allowance += hedges

    def allows(self, waited: float) -> bool:
        """Whether to hedge a read that has waited so long. If so, the hedge is counted."""
        is_affordable = self._allowance >= 1 and not self._is_throttled()
        if waited < _MIN_PATIENCE_SECONDS or not is_affordable or waited < self.patience():
            return False
        self._allowance -= 1
        self._stats.counts.hedges += 1
        return True

    def patience(self) -> float:
        latencies = self._stats.latencies
        if not latencies:
            return _FIRST_PATIENCE_SECONDS
        usual, slow, slowest = latencies.percentiles(50, 80, 100)
        if len(latencies) < _MIN_LATENCIES:
            return min(max(4 * slowest, _MIN_PATIENCE_SECONDS), _FIRST_PATIENCE_SECONDS)
        return max(3 * usual, 1.5 * slow, _MIN_PATIENCE_SECONDS)


class Stalled(Exception):
    """A body has gone quiet, and its rest is better asked for again."""


class BodyWatch:
    """Raises `Stalled` for a body that has gone quiet. One that has come in bursts may go on so."""

    def __init__(self, hedging: Hedging) -> None:
        self._hedging = hedging
        self._position = -1
        self._since = self._pause = self._longest_pause = 0.0

    def __call__(self, position: int) -> None:
        now = self._hedging.now()
        if position != self._position:
            self._longest_pause = max(self._longest_pause, self._pause)
            self._position, self._since = position, now
        self._pause = now - self._since
        is_unusual = self._pause > max(4 * self._longest_pause, CHECK_SECONDS)
        if is_unusual and self._hedging.allows(self._pause / 3):
            raise Stalled


class StallTimer:
    """Ends a transfer that has moved too little in `silence` seconds of waiting."""

    def __init__(self, silence: float, moved: int = 0, slowest: int = SLOWEST_BYTES_PER_SECOND) -> None:
        self.silence = silence
        self._slowest = slowest
        self._mark = moved
        self._waited = 0.0
        self._checked_at = time.monotonic()

    def resume(self) -> None:
        """The time since the last check was not spent waiting."""
        self._checked_at = time.monotonic()

    def check(self, moved: int, host: str = "") -> None:
        """Call at least every `CHECK_SECONDS`, with the bytes that have moved in all."""
        now, count = time.monotonic(), moved - self._mark
        # A process that was suspended has not been kept waiting.
        self._waited += min(now - self._checked_at, 2 * CHECK_SECONDS)
        self._checked_at = now
        if count >= self._slowest * self.silence:
            self._mark, self._waited = moved, 0.0
        elif self._waited >= self.silence:
            amount = f"only {count:,} bytes" if count else "nothing"
            cause = f"TimeoutError: {amount} moved in {self.silence:g} s" + (f" from {host}" if host else "")
            raise Transient(cause, kind=TimeoutError, code=errno.ETIMEDOUT)
