"""The client's transactions, as fsspec's."""

from collections import deque
from typing import Any, Self

from fsspec.transaction import Transaction as BaseTransaction

from warmfs.client import Transaction, Transactions
from warmfs.filesystems.conventions import raise_past_lightning


class TransactionBlock(BaseTransaction):  # type: ignore[misc]
    """What `fs.transaction` gives. It ends what it has started, in any context, or else the current one."""

    def __init__(self, fs: Any, transactions: Transactions) -> None:
        self.fs = fs
        self._transactions = transactions
        self._own: list[Transaction] = []

    @property
    def files(self) -> deque[Any]:
        transaction = self._innermost()
        return transaction.files if transaction else deque()

    def start(self) -> None:
        self._own = [each for each in self._own if each.outcome is None]
        self._own.append(Transaction(self._transactions))

    def complete(self, commit: bool = True) -> None:
        if transaction := self._innermost():
            transaction.complete(commit)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.complete(commit=kind is None)
        except PermissionError as refusal:
            raise_past_lightning(refusal)
            raise
        raise_past_lightning(error)

    def _innermost(self) -> Transaction | None:
        current, own = self._transactions.current(), [each for each in self._own if each.outcome is None]
        if not self._own or current in own:
            return current
        return own[-1] if own else None
