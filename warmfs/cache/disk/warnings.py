"""One warning for a folder in trouble, however many of its files that touches."""

from warmfs import forks
from warmfs.clock import Clock
from warmfs.errors import logger

_QUIET_SECONDS = 3600


class Warnings:
    def __init__(self, cache_dir: str, clock: Clock) -> None:
        self._cache_dir = cache_dir
        self._clock = clock
        self._lock = forks.Lock()  # Guards the time.
        self._warned_at: float | None = None

    def report(self, error: OSError) -> None:
        with self._lock:
            now = self._clock.now_seconds()
            is_repeat = self._warned_at is not None and abs(now - self._warned_at) < _QUIET_SECONDS
            if not is_repeat:
                self._warned_at = now
        log = logger.debug if is_repeat else logger.warning
        log(
            "The disk cache in %r is in trouble, so some bytes come from the store: %s",
            self._cache_dir,
            str(error),
        )
