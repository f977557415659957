"""Asking again for a read that is far slower than the recent ones."""

import contextlib
from collections.abc import Callable

from warmfs.cancellation import CHECK_SECONDS, raise_if_cancelled
from warmfs.clock import Clock
from warmfs.stats import Stats
from warmfs.stores.http.connections import Connection
from warmfs.stores.http.failures import NETWORK_ERRORS

_SHARE = 0.05  # Of reads, not counting the hedges that turn out to have overtaken a stall.
_MOST_SAVED = 8
_MOST_AT_ONCE = 2  # For one read, since a hedge can stall too.
_LEAST_PATIENCE_SECONDS = 0.1
_FIRST_PATIENCE_SECONDS = 1.0  # Until there are enough latencies to go by.
_FEWEST_LATENCIES = 8
_GLANCE_SECONDS = 0.02
_TURN_SECONDS = 0.002  # At each of several connections.


class Stalled(TimeoutError):
    """A body has gone quiet, and its rest is better asked for again."""


class Hedging:
    """The counts are hints, so they take no lock."""

    def __init__(self, clock: Clock, stats: Stats, is_throttled: Callable[[], bool]) -> None:
        self.now = clock.now_seconds
        self._stats = stats
        self._is_throttled = is_throttled
        self._allowance = 1.0

    def race(self, send: Callable[..., Connection], silence: float) -> Connection:
        """The connection that is answered first. `send` may be told when to give up connecting."""
        self._allowance = min(self._allowance + _SHARE, _MOST_SAVED)
        sent_at, racers, waited, seconds = self.now(), [send()], 0.0, CHECK_SECONDS
        while waited < silence:
            for racer in racers:
                if racer.is_answered_within(seconds):
                    if len(racers) > 1 and not racer.has_replied:  # The others may yet succeed.
                        racers.remove(racer)
                        break
                    if racer is not racers[0] and self.now() - sent_at < self.patience():
                        self._allowance += len(racers) - 1
                    return racer
                waited += seconds
            raise_if_cancelled()
            if len(racers) <= _MOST_AT_ONCE and self.allows(self.now() - sent_at):
                sent_at = self.now()
                with contextlib.suppress(*NETWORK_ERRORS):
                    racers.append(send(lambda: any(each.is_answered_within(0) for each in racers)))
            seconds = _TURN_SECONDS if len(racers) > 1 else _GLANCE_SECONDS
        raise TimeoutError(f"nothing moved in {silence:g} s")

    def allows(self, waited: float) -> bool:
        """If so, the hedge is counted."""
        if waited < _LEAST_PATIENCE_SECONDS or self._allowance < 1 or self._is_throttled():
            return False
        if waited < self.patience():
            return False
        self._allowance -= 1
        self._stats.hedges += 1
        return True

    def patience(self) -> float:
        latencies = self._stats.latencies
        if len(latencies) < _FEWEST_LATENCIES:
            return _FIRST_PATIENCE_SECONDS
        usual, slow = latencies.percentiles(50, 80)
        return max(3 * usual, 1.5 * slow, _LEAST_PATIENCE_SECONDS)


class BodyWatch:
    """Is told whenever a body brings nothing for a while. One that has come in bursts may go on so."""

    def __init__(self, hedging: Hedging) -> None:
        self._hedging = hedging
        self._position = -1
        self._since = self._pause = self._longest_pause = 0.0

    def __call__(self, position: int) -> None:
        now = self._hedging.now()
        if position != self._position:
            self._longest_pause = max(self._longest_pause, self._pause)
            self._position, self._since = position, now - CHECK_SECONDS
        self._pause = now - self._since
        if self._pause > 4 * self._longest_pause and self._hedging.allows(self._pause / 3):
            raise Stalled
