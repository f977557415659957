"""The limit on requests in flight."""

import threading


class Slots:
    """A semaphore that serves in order of arrival, so that busy read-ahead cannot starve a waiting reader.

    A ticket is made before it is used and may be released at any stage, so that an interrupt loses no slot.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.RLock()  # Guards the line.
        self._line: list[threading.Lock] = []  # The first `count` are being served, and the rest wait.

    @staticmethod
    def ticket() -> "threading.Lock":
        ticket = threading.Lock()
        ticket.acquire()
        return ticket

    def acquire(self, ticket: "threading.Lock") -> None:
        with self._lock:
            self._line.append(ticket)
            if len(self._line) <= self._count:
                return
        ticket.acquire()

    def release(self, ticket: "threading.Lock") -> None:
        with self._lock:
            if ticket not in self._line:
                return
            place = self._line.index(ticket)
            del self._line[place]
            if place < self._count and self._line[self._count - 1 : self._count]:
                self._line[self._count - 1].release()
