"""Transactions that nest, and that threads sharing one filesystem can hold at the same time."""

import threading
from typing import Any, Protocol, Self

from fsspec.transaction import Transaction as BaseTransaction

from warmfs import forks
from warmfs.filesystems.writer import Writer


class Transactions:
    def __init__(self) -> None:
        self.active: dict[int, Transaction] = {}  # By the thread that started each.
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self.active = {}  # Only the parent will end them, so a child's writes must not join.

    def own(self) -> "Transaction | None":
        return self.active.get(threading.get_ident())

    def current(self, *, appending: bool = False) -> "Transaction | None":
        """A thread without one joins the oldest, so that a pool can do a transaction's writing.

        The main thread is in no pool. An append is a log's, and the next one could not build on it.
        """
        if (own := self.own()) or appending or threading.current_thread() is threading.main_thread():
            return own
        return next(iter(self.active.copy().values()), None)


class _Pending(Protocol):
    def commit(self) -> None: ...

    def discard(self) -> None: ...


class _OfAnotherThread:
    """A file that its thread may still be writing when the transaction ends."""

    def __init__(self, file: _Pending, writer: Writer) -> None:
        self.commit = writer.commit_once_closed
        self.discard = file.discard


class Transaction(BaseTransaction):  # type: ignore[misc]
    """An inner block that fails discards its own files; one that succeeds leaves them to the outer."""

    def __init__(self, fs: Any, transactions: Transactions) -> None:
        super().__init__(fs)
        self._transactions = transactions
        self._starts: list[int] = []  # How many files there were as each open block began.
        self._thread = 0
        self._lock = threading.Lock()  # Keeps a file from being added as the outcome is decided.
        self._has_committed: bool | None = None

    def add(self, file: _Pending) -> None:
        """Another thread's write can arrive after the end, and then shares the outcome."""
        with self._lock:
            if self._has_committed is None:
                self.files.append(file)
                return
        if self._has_committed:
            file.commit()
        else:
            file.discard()

    def add_open(self, file: _Pending, writer: Writer) -> None:
        """`file` is `writer` with its layers."""
        self.add(file if threading.get_ident() == self._thread else _OfAnotherThread(file, writer))

    def start(self) -> None:
        self._has_committed = None
        self._starts.append(len(self.files))
        self._thread = threading.get_ident()
        self._transactions.active[self._thread] = self

    def complete(self, commit: bool = True) -> None:
        start = self._starts.pop() if self._starts else 0
        is_outermost = not self._starts
        if is_outermost and self._transactions.active.pop(self._thread, None) is None:
            return  # Never started, or inherited by a forked child.
        if is_outermost:
            with self._lock:
                self._has_committed = commit
        try:
            while commit and is_outermost and self.files:
                self.files.popleft().commit()
        finally:
            while len(self.files) > start and (is_outermost or not commit):
                self.files.pop().discard()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.complete(commit=kind is None)
