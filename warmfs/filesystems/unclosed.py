"""Writers that are never closed. Like local files, they are written when collected or at exit."""

import _thread
import atexit
import contextlib
import gc
import io
import sys
import weakref
import zipfile
from collections.abc import Callable
from typing import Any

from warmfs.filesystems.unwinding import is_interrupting_warmfs

_open_writers: weakref.WeakSet[Any] = weakref.WeakSet()
# Finalizers that other threads are running; exit waits for them.
_handed_off: set[Callable[[], None]] = set()


def track(writer: Any) -> None:
    _open_writers.add(writer)


def untrack(writer: Any) -> None:
    _open_writers.discard(writer)


def finalize(finish: Callable[[], None]) -> None:
    """Run a collected writer's `finish`, which may be called twice and blocks until it is done."""
    if not is_interrupting_warmfs():
        _run(finish)
        return
    _handed_off.add(finish)
    with contextlib.suppress(RuntimeError):  # An interpreter that is exiting starts no threads.
        _thread.start_new_thread(_run, (finish,))  # threading.Thread would take locks too.


def _run(finish: Callable[[], None]) -> None:
    try:
        with contextlib.suppress(Exception):  # Already logged, and there is nobody to raise it to.
            finish()
    finally:
        _handed_off.discard(finish)


def _close_wrappers(file: object, seen: set[int]) -> None:
    """Text and compression layers hold bytes of their own, so they go first, from the outside in."""
    seen.add(id(file))
    holders = gc.get_referrers(file)
    holders += gc.get_referrers(*(holder for holder in holders if isinstance(holder, dict)))
    for holder in holders:
        if isinstance(holder, io.IOBase | zipfile.ZipFile) and id(holder) not in seen:
            _close_wrappers(holder, seen)
            holder.close()


@atexit.register
def _finish_at_exit() -> None:
    """Later, when the interpreter collects the writers, no thread runs and no request can be made."""
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for finish in list(_handed_off):
        _run(finish)
    for writer in list(_open_writers):
        if crashed:
            writer.discard("the program ended with an exception before closing it")
        elif writer.is_unfinished():
            try:
                _close_wrappers(writer, set())
            except Exception as error:
                writer.discard(f"a wrapper around it could not be closed: {error}")
        _run(writer.finish_unclosed)
