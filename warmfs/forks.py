"""A forked child inherits the locks, threads' work and sockets of its parent, but none of the threads."""

import os
import threading
import weakref
from typing import Protocol


class _Resettable(Protocol):
    def after_fork(self) -> None: ...


# Keyed by id to keep the order of creation, so that a part is reset before what was built on it.
_registered: weakref.WeakValueDictionary[int, _Resettable] = weakref.WeakValueDictionary()


def reset_in_children(owner: _Resettable) -> None:
    """Have `owner.after_fork()` run in every forked child, for as long as `owner` lives."""
    _registered[id(owner)] = owner


def was_held(lock: "threading.RLock") -> bool:
    """In a child: whether another thread was inside `lock`, so that what it guards may be half-changed."""
    return not lock.acquire(blocking=False)


class Lock:
    """A re-entrant lock that a child finds open. For state that is usable between any two statements."""

    def __init__(self) -> None:
        self.after_fork()
        reset_in_children(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _reset_all() -> None:
    for owner in list(_registered.values()):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
