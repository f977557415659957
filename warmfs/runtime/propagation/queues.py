"""Passes a clean-up's cause through a queue, to the worker that takes its sentinel or its file.

`put` and `get` go around a queue's `_put` and `_get`, so they run under its lock.
"""

import gc
import io
import threading
import weakref
from collections.abc import Callable
from typing import Any

from warmfs.runtime.propagation import causes, feeders, tasks
from warmfs.runtime.propagation.feeders import Feeder

# On a queue:
_HAS_DATA = "_warmfs_has_data"
_HAS_BARE = "_warmfs_has_bare"  # It has been seen with `None` or an `object()`: a token, or a sentinel.
_IS_POOL = "_warmfs_is_pool"  # Such an item came first, so each stands for a free place and ends no stream.
_TAKERS = "_warmfs_takers"

_LAST_ENDS = "_warmfs_last_ends"  # On a worker: the moments at which it last took a sentinel, by its type.

# Takers that share the fate of a feeder, by id. To take any other item is to move on.
_following: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


def put(original: Callable[..., None], channel: Any, /, item: object) -> None:
    """A sentinel or a file tells its taker to close. A log's line or a semaphore's token does not."""
    state, is_file = vars(channel), _is_file(item)
    is_telling = is_file or _is_sentinel(item)
    if is_telling and (cause := causes.current_cause()) and not (_is_bare(item) and _is_semaphore(channel)):
        takers = state.setdefault(_TAKERS, _Takers())
        items_ahead = getattr(channel, "_qsize", channel.qsize)()
        if is_file:
            takers.expect(cause._replace(files=_files_in(item)), items_ahead, None)
        else:
            takers.expect(cause, items_ahead, takers.feeder_of(cause, is_first_end=_HAS_BARE not in state))
    else:
        _note_item(state, item)
        if takers := state.get(_TAKERS):
            takers.release(tasks.current_worker())  # It gives back a loan, such as a connection.
    original(channel, item)


def get(original: Callable[..., object], channel: Any, /) -> object:
    item, state = original(channel), vars(channel)
    _note_item(state, item)
    if _following and (taker := _following.pop(id(tasks.current_worker()), None)) is not None:
        causes.forget_feeder(taker)
    if takers := state.get(_TAKERS):
        takers.take(tasks.current_worker(), item)
        if takers.is_idle():
            del state[_TAKERS]
    if _is_sentinel(item) and _IS_POOL not in state and causes.is_any_file_open():
        ends = getattr(worker := tasks.current_worker(), _LAST_ENDS, {})
        object.__setattr__(worker, _LAST_ENDS, ends | {type(item): next(causes.moments)})
    return item


def _note_item(state: dict[str, Any], item: object) -> None:
    if not _is_bare(item):
        state[_HAS_DATA] = True
    elif _HAS_DATA in state:
        state[_HAS_BARE] = True
    else:
        state[_HAS_BARE] = state[_IS_POOL] = True


def _last_end(worker: object, sentinel: object) -> int:
    """Where streams end with anything else, a `b""` or a `""` was only an empty piece."""
    ends: dict[type, int] = getattr(worker, _LAST_ENDS, {})
    return max(ends.get(kind, -1) for kind in (type(None), object, type(sentinel)))


def _is_file(item: object) -> bool:
    return issubclass(type(item), io.IOBase)


def _is_bare(item: object) -> bool:
    return item is None or type(item) is object


def _is_sentinel(item: object) -> bool:
    return _is_bare(item) or (type(item) in (bytes, str) and not item)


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


class _Takers:
    """Those of one queue, under its lock. Each has an item's cause until it next uses the queue."""

    def __init__(self) -> None:
        self._count = 0
        self._causes: dict[int, tuple[causes.Cause, Feeder | None]] = {}  # By the count at which items come.
        self._takers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._first_mark: str | None = None

    def feeder_of(self, cause: causes.Cause, *, is_first_end: bool) -> Feeder | None:
        """Only if it is the queue's one feeder, since a program may do without one of several."""
        if is_first_end and self._first_mark is None:
            self._first_mark = cause.mark
        is_own = cause.mark == self._first_mark and not cause.death
        return feeders.watch(tasks.current_worker(), cause) if is_own else None

    def expect(self, cause: causes.Cause, items_ahead: int, feeder: Feeder | None) -> None:
        self._causes[self._count + items_ahead] = cause, feeder

    def take(self, taker: Any, item: object) -> None:
        self.release(taker)
        cause, feeder = self._causes.pop(self._count, (None, None))
        self._count += 1
        if cause and cause.death and cause.death.worker() is taker:
            return  # A feeder that it started after that death has ended well.
        if cause and taker is not threading.main_thread():  # That is nobody's worker.
            has_come = cause.death.has_come if cause.death else None
            if feeder and causes.is_any_file_open():
                waiting = tasks.stack_of(taker) if tasks.is_task(taker) else []
                has_come = feeder.death_for(causes.own_stack() + waiting)
            if has_come:
                death = causes.Death(has_come, weakref.ref(taker), _last_end(taker, item))
                cause, _following[id(taker)] = cause._replace(death=death), taker
            causes.note(taker, cause._replace(moment=next(causes.moments)))
            self._takers[id(taker)] = taker

    def release(self, taker: object) -> None:
        if self._takers.pop(id(taker), None) is not None:
            causes.note(taker, None)

    def is_idle(self) -> bool:
        return not (self._causes or self._takers)
