"""Surviving a fork. A child inherits the locks, unfinished work and sockets of its parent, but no threads.

An object that holds any of them registers with `reset_in_children`, and makes them anew in `after_fork`.
"""

import ctypes
import gc
import operator
import os
import sys
import weakref
from types import CodeType
from typing import Any, Protocol

from warmfs.runtime.interpreter import RLock


class _Resettable(Protocol):
    def after_fork(self) -> None: ...


# Keyed by id to keep the order of creation, so that a part is reset before what was built on it.
_registered: weakref.WeakValueDictionary[int, _Resettable] = weakref.WeakValueDictionary()

# A fork waits until no other thread holds this. For imports, whose locks a child could never take.
postponed = RLock()
_was_collecting = False
# In a child: the id and code of the frame that forked. Holding the frame would keep its variables.
site: tuple[int, CodeType] | None = None


def reset_in_children(owner: _Resettable) -> None:
    """Have `owner.after_fork()` run in every forked child, for as long as `owner` lives."""
    _registered[id(owner)] = owner


def was_held(lock: "RLock") -> bool:
    """In a child: whether another thread was inside `lock`, so that what it guards may be half-changed."""
    return not lock.acquire(blocking=False)


def never_finalize(inherited: object) -> None:
    """In a child: keep alive for good what would act on the parent's behalf if it were finalized."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class Lock:
    """A re-entrant lock that a child finds open. What it guards must be usable at any moment."""

    # These lead straight to the lock's own methods. In one of ours, Ctrl-C could leave the lock held.
    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))

    def __init__(self) -> None:
        self.after_fork()
        reset_in_children(self)

    def after_fork(self) -> None:
        self._lock = RLock()


def _pause() -> None:
    """The collector stays off until a child has its new locks, since finalizers take them."""
    global _was_collecting
    postponed.acquire()
    _was_collecting = gc.isenabled()
    gc.disable()


def _resume() -> None:
    if _was_collecting:
        gc.enable()
    postponed.release()


def _reset_all() -> None:
    global site
    try:
        caller = sys._getframe().f_back
        site = (id(caller), caller.f_code) if caller else None
        failures = []
        for owner in list(_registered.values()):
            try:
                owner.after_fork()
            except Exception as error:  # The rest would otherwise go on using the parent's sockets.
                failures.append(error)
        if failures:  # Python prints only the message of an error that it ignores.
            raise ExceptionGroup(f"warmfs could not reset everything after a fork: {failures}", failures)
    finally:
        _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_reset_all)
