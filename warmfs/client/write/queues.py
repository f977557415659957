"""Passes a clean-up's cause through a queue, to the worker that takes its sentinel or its file.

`put` and `get` go around a queue's `_put` and `_get`, so they run under its lock.
"""

import gc
import io
import threading
import weakref
from collections.abc import Callable
from typing import Any

from warmfs.client.write import causes, tasks

# On a queue:
_HAS_DATA = "_warmfs_has_data"
_HAS_BARE = "_warmfs_has_bare"  # It has been seen with `None` or an `object()`: a token, or a sentinel.
_TAKERS = "_warmfs_takers"

_FAILURES = Exception, KeyboardInterrupt, SystemExit  # To cancel a feeder is a usual way to end its stream.


def put(original: Callable[..., None], channel: Any, /, item: object) -> None:
    """A sentinel or a file tells its taker to close. A log's line or a semaphore's token does not."""
    state, is_file = vars(channel), _is_file(item)
    is_telling = is_file or _is_bare(item) or (type(item) in (bytes, str) and not item)
    if is_telling and (cause := causes.current_cause()) and not (_is_bare(item) and _is_semaphore(channel)):
        takers = state.setdefault(_TAKERS, _Takers())
        if is_file:
            cause = cause._replace(files=_files_in(item))
        elif isinstance(error := cause.own_error(), _FAILURES):
            cause = cause._replace(failure=takers.follow(error, is_first_end=_HAS_BARE not in state))
        takers.expect(cause, getattr(channel, "_qsize", channel.qsize)())
    else:
        state[_HAS_BARE if _is_bare(item) else _HAS_DATA] = True
        if takers := state.get(_TAKERS):
            takers.release(_worker())  # What it gives back was lent to it, as by a pool of connections.
    original(channel, item)


def get(original: Callable[..., object], channel: Any, /) -> object:
    item, state = original(channel), vars(channel)
    state[_HAS_BARE if _is_bare(item) else _HAS_DATA] = True
    if takers := state.get(_TAKERS):
        takers.take(_worker())
        if takers.is_idle():
            del state[_TAKERS]
    return item


def _is_file(item: object) -> bool:
    return issubclass(type(item), io.IOBase)


def _is_bare(item: object) -> bool:
    return item is None or type(item) is object


def _is_semaphore(channel: object) -> bool:
    state = vars(channel)
    was_never_used = state.get("unfinished_tasks", state.get("_unfinished_tasks")) == 0
    if was_never_used and _HAS_BARE not in state:  # Nobody can be holding a token, so it is an empty stream.
        state[_HAS_DATA] = True
    return _HAS_BARE in state and _HAS_DATA not in state


def _files_in(wrapper: object) -> frozenset[int]:
    found = [wrapper]
    for file in found:
        parts = (*gc.get_referents(file), *vars(file).values())
        found += [each for each in parts if _is_file(each) and id(each) not in map(id, found)]
    return frozenset(map(id, found))


def _worker() -> object:
    return tasks.current_worker() or tasks.current_job() or threading.current_thread()


class _Takers:
    """Those of one queue, under its lock. Each has an item's cause until it next uses the queue."""

    def __init__(self) -> None:
        self._count = 0
        self._causes: dict[int, causes.Cause] = {}  # By the count at which their items come.
        self._takers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._failure: causes.Failure | None = None

    def follow(self, error: BaseException, *, is_first_end: bool) -> "weakref.ref[causes.Failure] | None":
        """A feeder seldom waits for its worker. But a program may do without one of several feeders."""
        if is_first_end and not self._failure:
            self._failure = causes.Failure(error, _worker())
        return weakref.ref(self._failure) if self._failure and self._failure.error is error else None

    def expect(self, cause: causes.Cause, items_ahead: int) -> None:
        self._causes[self._count + items_ahead] = cause

    def take(self, taker: object) -> None:
        self.release(taker)
        cause = self._causes.pop(self._count, None)
        self._count += 1
        if cause and taker is not threading.main_thread():  # That is nobody's worker.
            starter = tasks.current_worker() or threading.current_thread()
            if self._failure and self._failure.is_overseen_by(starter):
                cause = cause._replace(failure=None)
            causes.note(taker, cause._replace(moment=next(causes.moments)))
            self._takers[id(taker)] = taker

    def release(self, taker: object) -> None:
        if self._takers.pop(id(taker), None) is not None:
            causes.note(taker, None)

    def is_idle(self) -> bool:
        return not (self._causes or self._takers)
