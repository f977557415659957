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

_HAS_DATA = "_warmfs_has_data"  # On a queue. False while it has been seen with nothing but tokens.
_TAKERS = "_warmfs_takers"  # On a queue.


def put(original: Callable[..., None], channel: Any, /, item: object) -> None:
    """A sentinel or a file tells its taker to close. A log's line or a semaphore's token does not."""
    state, is_file = vars(channel), _is_file(item)
    is_telling = is_file or _is_bare(item) or (type(item) in (bytes, str) and not item)
    if is_telling and (cause := causes.current_cause()) and not (_is_bare(item) and _is_semaphore(channel)):
        cause = cause._replace(files=_files_in(item)) if is_file else cause
        state.setdefault(_TAKERS, _Takers()).expect(cause, getattr(channel, "_qsize", channel.qsize)())
    else:
        _note_load(channel, item)
        if takers := state.get(_TAKERS):
            takers.release(_taker())  # What it gives back was lent to it, as by a pool of connections.
    original(channel, item)


def get(original: Callable[..., object], channel: Any, /) -> object:
    item, takers = original(channel), vars(channel).get(_TAKERS)
    if not (takers and takers.take(_taker())):
        _note_load(channel, item)
    if takers and takers.is_idle():
        del vars(channel)[_TAKERS]
    return item


def _is_file(item: object) -> bool:
    return issubclass(type(item), io.IOBase)


def _is_bare(item: object) -> bool:
    return item is None or type(item) is object


def _note_load(channel: object, item: object) -> None:
    state = vars(channel)
    state[_HAS_DATA] = state.get(_HAS_DATA) or not _is_bare(item)


def _is_semaphore(channel: object) -> bool:
    """If all of its use came before the first file was opened, a taker shows it by returning its token."""
    state = vars(channel)
    if state.get("unfinished_tasks", state.get("_unfinished_tasks")) == 0:  # Nobody can be holding a token.
        state.setdefault(_HAS_DATA, True)
    return not state[_HAS_DATA] if _HAS_DATA in state else _taker() in state.get(_TAKERS, ())


def _files_in(wrapper: object) -> frozenset[int]:
    found = [wrapper]
    for file in found:
        parts = (*gc.get_referents(file), *vars(file).values())
        found += [each for each in parts if _is_file(each) and id(each) not in map(id, found)]
    return frozenset(map(id, found))


def _taker() -> object:
    return tasks.current_worker() or tasks.current_job() or threading.current_thread()


class _Takers:
    """Those of one queue, under its lock. Each has an item's cause until it next uses the queue."""

    def __init__(self) -> None:
        self._count = 0
        self._causes: dict[int, causes.Cause] = {}  # By the count at which their items come.
        self._takers: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def expect(self, cause: causes.Cause, items_ahead: int) -> None:
        self._causes[self._count + items_ahead] = cause

    def take(self, taker: object) -> bool:
        """Whether the next item has a cause."""
        self.release(taker)
        cause = self._causes.pop(self._count, None)
        self._count += 1
        if cause and taker is not threading.main_thread():  # That is nobody's worker.
            causes.note(taker, cause._replace(moment=next(causes.moments)))
            self._takers[id(taker)] = taker
        return cause is not None

    def release(self, taker: object) -> None:
        if self._takers.pop(id(taker), None) is not None:
            causes.note(taker, None)

    def is_idle(self) -> bool:
        return not (self._causes or self._takers)

    def __contains__(self, taker: object) -> bool:
        return id(taker) in self._takers
