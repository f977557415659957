"""The limit on requests in flight, which falls while the server is throttling."""

import threading
from collections import deque

from warmfs import forks
from warmfs.cancellation import CHECK_SECONDS, raise_if_cancelled

_FEWEST = 2  # So that one stalled request does not hold up all.
_ANSWERS_PER_STEP = 4  # A rare refusal then costs nothing, and a server at its limit refuses about a tenth.


class Slots:
    """A semaphore that serves in order of arrival, so that busy read-ahead cannot starve a waiting reader.

    A ticket is made before it is used and may be released at any stage, so that an interrupt loses no slot.
    """

    def __init__(self, count: int) -> None:
        self._most = count
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        """A reply that a child inherits gives its ticket back when it is collected."""
        self._lock = threading.RLock()  # Guards all that follows.
        self._limit = float(self._most)
        self._waiting: deque[threading.Lock] = deque()
        self._served: dict[threading.Lock, bool] = {}  # And whether it came in under the present limit.

    @staticmethod
    def ticket() -> "threading.Lock":
        ticket = threading.Lock()
        ticket.acquire()
        return ticket

    def acquire(self, ticket: "threading.Lock") -> None:
        with self._lock:
            self._waiting.append(ticket)
            self._admit()
        while ticket not in self._served:
            if not ticket.acquire(timeout=CHECK_SECONDS):
                raise_if_cancelled()
                with self._lock:
                    self._admit()  # In case an interrupt stopped another thread at that.

    def release(self, ticket: "threading.Lock") -> None:
        with self._lock:
            if self._served.pop(ticket, None) is None and ticket in self._waiting:
                self._waiting.remove(ticket)
            self._admit()

    def note_answer(self, ticket: "threading.Lock", *, is_throttled: bool) -> None:
        """Halve the limit once for all the requests that were in flight together, or raise it a little."""
        with self._lock:
            if not is_throttled:
                self._limit = min(self._limit + 1 / _ANSWERS_PER_STEP, self._most)
            elif self._served.get(ticket):
                self._limit = max(self._limit / 2, min(_FEWEST, self._most))
                self._served.update(dict.fromkeys(self._served, False))

    def is_lowered(self) -> bool:
        return self._limit < self._most

    def _admit(self) -> None:
        while self._waiting and len(self._served) < int(self._limit):
            ticket = self._waiting[0]
            self._served[ticket] = True
            del self._waiting[0]
            ticket.release()
