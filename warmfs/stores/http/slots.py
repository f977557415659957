"""The limit on requests in flight."""

import threading
from collections import deque


class Slots:
    """A semaphore that serves in order of arrival, so that busy read-ahead cannot starve a waiting reader."""

    def __init__(self, count: int) -> None:
        self._lock = threading.RLock()  # Guards both fields.
        self._free = count
        self._waiting: deque[threading.Lock] = deque()

    def acquire(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = threading.Lock()
            turn.acquire()
            self._waiting.append(turn)
        try:
            turn.acquire()
        except BaseException:
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
                else:
                    self.release()
            raise

    def release(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._free += 1
