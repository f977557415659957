"""Transactions: blocks whose writes are sent at once, and committed at the end or else discarded.

They nest. Each belongs to the `contextvars` context that started it, and to that context's copies.
"""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from warmfs.runtime import forks, signals
from warmfs.runtime.interpreter import RLock

# Of all filesystems, outermost first. A copy of a context may still hold some that have ended.
_started: ContextVar[tuple["Transaction", ...]] = ContextVar("warmfs_transactions", default=())
_probe: ContextVar[None] = ContextVar("warmfs_probe")


class Transactions:
    """Those of one client, in this process."""

    def __init__(self) -> None:
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self.key = object()  # Only the parent will end its transactions, so a child's writes must not join.

    def current(self) -> "Transaction | None":
        for transaction in reversed(_started.get()):
            if transaction.key is self.key and transaction.outcome is None:
                return None if transaction.is_interrupted() else transaction
        return None


class Pending(NamedTuple):
    """A write that waits for the end of its transaction."""

    commit: Callable[[], None]
    discard: Callable[[], None]


class Transaction:
    """One block. If it succeeds inside another, it leaves its files to that one."""

    def __init__(self, transactions: Transactions) -> None:
        self.key = transactions.key
        self.files: deque[Pending] = deque()
        self.outcome: bool | None = None
        self._writes: dict[str, list[Callable[[], bool]]] = {}  # By name. The outermost has them all.
        self._transactions = transactions
        self._outer = transactions.current()
        self._handlers = signals.handlers()
        self._running_handlers = signals.count_running(self._handlers)
        self._lock = RLock()  # Guards the token, and keeps files out as the outcome is decided.
        self._token = _probe.set(None)
        _started.set((*(each for each in _started.get() if each.outcome is None), self))

    def is_interrupted(self) -> bool:
        """A signal handler shares the context. What it saves must outlast the rollback at its exit."""
        return signals.count_running(self._handlers) > self._running_handlers

    def note_write(self, name: str, is_void: Callable[[], bool]) -> bool:
        """Returns whether an earlier write of that name waits for this transaction, or for one around it."""
        if self._outer:
            return self._outer.note_write(name, is_void)
        earlier = [each for each in self._writes.get(name, ()) if not each()]
        self._writes[name] = [*earlier, is_void]
        return bool(earlier)

    def add(self, file: Pending) -> None:
        """A write that began inside can arrive after the end, and then shares the outcome."""
        with self._lock:
            if self.outcome is None:
                self.files.append(file)
                return
        self._settle(file)

    def add_open(self, file: Any, commit_once_closed: Callable[[], None]) -> None:
        """A file of another thread or task may still be being written when the transaction ends."""
        self.add(file if self._is_in_own_context() else Pending(commit_once_closed, file.discard))

    def complete(self, commit: bool) -> None:
        if self.key is not self._transactions.key:  # A forked child has inherited it.
            return
        with self._lock:
            if self.outcome is not None:
                return
            self.outcome = commit
        try:
            while commit and self.files:
                self._settle(self.files.popleft())
        finally:
            while self.files:
                self.files.pop().discard()
            self._writes.clear()

    def _settle(self, file: Pending) -> None:
        if not self.outcome:
            file.discard()
        elif self._outer:
            self._outer.add(file)
        else:
            file.commit()

    def _is_in_own_context(self) -> bool:
        """A token is good only in the context that made it, and nothing else tells that one from a copy."""
        with self._lock:
            try:
                _probe.reset(self._token)
            except ValueError:
                return False
            self._token = _probe.set(None)
            return True
