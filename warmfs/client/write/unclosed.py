"""Writers that are never closed. Like local files, they are written when collected or at exit.

This module finds a safe moment for that, and tells writers that a thread has died. `unwinding` says which of
them are discarded.
"""

import _thread
import atexit
import contextlib
import functools
import gc
import gzip
import importlib
import io
import logging
import os
import sys
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from warmfs.errors import logger
from warmfs.runtime import background
from warmfs.runtime.propagation import endings, frames

# These only pass a call along, and hold no lock of the cache's or a store's.
_FILE_MODULES = (
    "warmfs.client.layers",
    "warmfs.client.write.file",
    "warmfs.client.write.unclosed",
    "warmfs.client.write.unwinding",
    "warmfs.runtime.propagation.",
)

_open_writers: weakref.WeakSet[Any] = weakref.WeakSet()
# Finalizers that other threads are running; exit waits for them.
_handed_off: set[Callable[[], None]] = set()
_in_garbage: list[Any] = []  # Writers that wait for the end of the collection that has found them.
_disconnects: list[Callable[[], None]] = []  # Finalizers of other filesystems, which wait for the writers.


def track(writer: Any) -> None:
    _open_writers.add(writer)


def untrack(writer: Any) -> None:
    _open_writers.discard(writer)


def watch_this_thread() -> "weakref.ref[threading.Thread]":
    endings.on_death_of_this_thread(_as_thread_dies)
    return weakref.ref(threading.current_thread())


def watch_this_child(package: str, program: endings.Run) -> None:
    """A child of `multiprocessing`, or of a copy of that package, may skip `atexit`."""

    def after_threads() -> None:
        threading._shutdown()  # type: ignore[attr-defined]  # They may be writing, and it comes next anyway.
        _finish_at_exit()

    util = importlib.import_module(".util", package)
    util.Finalize(None, program.has_ended, exitpriority=sys.maxsize)
    util.Finalize(None, after_threads, exitpriority=-sys.maxsize)
    if util.is_exiting() and threading.current_thread() is not threading.main_thread():
        # Its finalizers have run, and it only waits for its threads.
        threading.Thread(target=_finish_after_other_threads, daemon=False).start()


def callers() -> Iterator[FrameType]:
    """The stack outside the file's own code. In a finalizer, it starts where the file was dropped."""
    stack = frames.outwards(sys._getframe(1))
    return (frame for frame in stack if not frames.module_of(frame).startswith(_FILE_MODULES))


def dropping_frame() -> FrameType | None:
    """In a finalizer: the code that has dropped the file, or a wrapper that lets go of it as it closes."""
    return next((frame for frame in callers() if frame.f_code.co_name not in ("close", "__del__")), None)


def wait_for_collection(writer: Any) -> bool:
    """In a finalizer: if the writer is in a reference cycle, finish it after its wrappers have flushed.

    The collector clears the weak references to a cycle, and then runs its finalizers in any order.
    """
    if writer in _open_writers:
        return False
    _in_garbage.append(writer)
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)
    return True


def buffered_inside(wrapper: Any) -> list[io.BufferedWriter]:
    inner = getattr(wrapper, "buffer" if isinstance(wrapper, io.TextIOWrapper) else "raw", None)
    return [inner, *buffered_inside(inner)] if isinstance(inner, io.BufferedWriter) else []


def forward_close(wrapper: io.BufferedWriter) -> None:
    """It has closed while its file stays open, so it takes itself for open, and would fail to flush."""
    reference = weakref.ref(wrapper)

    def close() -> None:
        if (alive := reference()) and not alive._finalizing:  # type: ignore[attr-defined]
            alive.raw.close()

    vars(wrapper)["close"] = close


def gzip_compressor(caller: FrameType | None) -> Any:
    """If the caller is a new `GzipFile`. In a reference cycle, newer Pythons' fails to write its end."""
    if caller and caller.f_code.co_qualname == "GzipFile._write_gzip_header":
        compressor = caller.f_locals["self"].compress
        return compressor if type(compressor).__module__ == "zlib" else None
    return None


def has_finished(compressor: Any) -> bool:
    try:
        compressor.copy()
    except ValueError:
        return True
    return False


def finalize(finish: Callable[[], None]) -> None:
    """Run a collected writer's `finish`, which may be called twice and blocks until it is done."""
    if not _is_interrupting_warmfs():
        _run(finish)
        return
    _handed_off.add(finish)
    with contextlib.suppress(RuntimeError):  # An interpreter that is exiting starts no threads.
        _thread.start_new_thread(_run, (finish,))  # threading.Thread would take locks too.


def _after_collection(phase: str, details: object) -> None:
    gc.callbacks.remove(_after_collection)
    while _in_garbage:
        _in_garbage.pop().finish_collected()


def _run(finish: Callable[[], None]) -> None:
    try:
        with contextlib.suppress(Exception):  # Already logged, and there is nobody to raise it to.
            finish()
    finally:
        _handed_off.discard(finish)


def _is_interrupting_warmfs() -> bool:
    """In a finalizer: whether the collector stopped this thread inside our code, which may hold any lock."""
    calls = [(frames.module_of(frame), frame.f_code.co_name) for frame in callers()]
    # Our code may be waiting for a thread that is starting. One whose work has returned is past that.
    is_starting = any(module == "threading" and name != "run" for module, name in calls[:1])
    is_starting &= ("threading", "_shutdown") not in calls
    return is_starting or any(module.startswith("warmfs.") for module, _ in calls)


def _as_thread_dies(error: BaseException | None) -> None:
    for writer in _tracked():
        writer.outlive(threading.current_thread(), error)


def _tracked() -> list[Any]:
    """Other threads may be opening files, so the set is copied in one step."""
    return [writer for ref in _open_writers.data.copy() if (writer := ref()) is not None]  # type: ignore[attr-defined]


def _close_wrappers(file: object, seen: set[int]) -> None:
    """Text and compression layers hold bytes of their own, so they go first, from the outside in."""
    seen.add(id(file))
    if isinstance(file, gzip.GzipFile):  # From Python 3.12 on its own buffer points back to it.
        seen.add(id(getattr(getattr(file, "_buffer", None), "raw", None)))
    holders = gc.get_referrers(file)
    for holder in holders + gc.get_referrers(*(holder for holder in holders if isinstance(holder, dict))):
        if isinstance(holder, io.IOBase | zipfile.ZipFile) and id(holder) not in seen:
            _close_wrappers(holder, seen)
            holder.close()


def _finish_at_exit(*, is_last: bool = True) -> None:
    """Later, when the interpreter collects the writers, no thread runs and no request can be made.

    Unless this `is_last`, exit handlers that may write are still to come. Only what cannot wait for them is
    done: a discard, which is to be logged, and a write over a connection that one of them may close.
    """
    for finish in list(_handed_off):
        _run(finish)
    for writer in _tracked():
        if writer.is_unfinished() and (reason := writer.reason_at_exit()):
            writer.discard(reason)
        elif writer.is_unfinished():
            if not is_last and writer.remote_filesystem is None:
                continue
            try:
                _close_wrappers(writer, set())
            except Exception as error:
                writer.discard(f"a wrapper around it could not be closed: {error}")
        _run(writer.finish_unclosed)
    background.wait_for_clean_ups()


def _finish_after_other_threads() -> None:
    own = threading.current_thread(), threading.main_thread()
    while others := [each for each in threading.enumerate() if not each.daemon and each not in own]:
        with contextlib.suppress(RuntimeError):  # It has not quite started.
            others[0].join()
    _finish_at_exit()


class _ExitHandler:
    """`atexit` lets go of it once every handler has run, and any of those may write, as logging's does."""

    _has_run = False  # A forked child drops the handlers without running them.

    def __call__(self) -> None:
        self._has_run = True
        endings.release_program()
        if any(writer.is_unfinished() and writer.remote_filesystem is not None for writer in _tracked()):
            _flush_logs()
        _finish_at_exit(is_last=False)
        while _disconnects:
            _run(_disconnects.pop())

    def __del__(self) -> None:
        if self._has_run:
            if _tracked() and logging.lastResort and logger.hasHandlers():  # Those may be closed by now.
                logger.addHandler(logging.lastResort)
            _finish_at_exit()


def _flush_logs() -> None:
    """As logging's own exit handler would, too late for a file that cannot wait for it."""
    for reference in logging._handlerList[::-1]:  # type: ignore[attr-defined]
        if (handler := reference()) and getattr(handler, "flushOnClose", True):
            _run(handler.flush)


def _keep_connections() -> None:
    """s3fs and its like close their sessions in a `weakref.finalize`, which may run before our handler."""
    needed = {id(writer.remote_filesystem) for writer in _tracked() if writer.is_unfinished()}
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if finalizer.atexit and (call := finalizer.peek()) and id(call[0]) in needed and finalizer.detach():
            _disconnects.append(functools.partial(call[1], *call[2], **call[3]))


atexit.register(_ExitHandler())
with contextlib.suppress(RuntimeError):  # The program is already exiting.
    threading._register_atexit(_keep_connections)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_handed_off.clear)  # They are the parent's to finish.
