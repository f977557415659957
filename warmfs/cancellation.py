"""Lets one thread ask the work that it gave to others to stop at their next convenient point."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")


class Cancelled(BaseException):
    """Unwinds cancelled work. Whoever cancelled has an error of their own, so users never see this one."""


class Scope:
    """Work that is cancelled together. A new scope without a parent shields its work."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self._parent = parent
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.cancelled)

    def cancel(self) -> None:
        self._cancelled = True

    def run(self, work: Callable[[], T]) -> T:
        # In a copy of the context there is nothing to undo, which an interrupt could skip.
        context = copy_context()
        context.run(_current.set, self)
        return context.run(work)


_current: ContextVar[Scope | None] = ContextVar("warmfs_scope", default=None)


def current_scope() -> Scope | None:
    return _current.get()


def raise_if_cancelled() -> None:
    scope = _current.get()
    if scope is not None and scope.cancelled:
        raise Cancelled
