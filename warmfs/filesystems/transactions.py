"""Transactions that nest, and that threads sharing one filesystem can hold at the same time."""

import threading
from typing import Any, Self

from fsspec.transaction import Transaction as BaseTransaction

from warmfs import forks


class Transactions:
    def __init__(self) -> None:
        self.active: dict[int, Transaction] = {}  # By the thread that started each.
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self.active = {}  # Only the parent will end them, so a child's writes must not join.

    def own(self) -> "Transaction | None":
        return self.active.get(threading.get_ident())

    def current(self) -> "Transaction | None":
        """A thread without one joins the oldest, so that a pool can do a transaction's writing."""
        return self.own() or next(iter(self.active.copy().values()), None)


class Transaction(BaseTransaction):  # type: ignore[misc]
    """An inner block that fails discards its own files; one that succeeds leaves them to the outer."""

    def __init__(self, fs: Any, transactions: Transactions) -> None:
        super().__init__(fs)
        self._transactions = transactions
        self._starts: list[int] = []  # How many files there were as each open block began.
        self._thread = 0

    def start(self) -> None:
        self._starts.append(len(self.files))
        self._thread = threading.get_ident()
        self._transactions.active[self._thread] = self

    def complete(self, commit: bool = True) -> None:
        start = self._starts.pop() if self._starts else 0
        is_outermost = not self._starts
        if is_outermost and self._transactions.active.pop(self._thread, None) is None:
            return  # Never started, or inherited by a forked child.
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
