"""Threads that a C++ library started, and that may still be reading ahead when the program ends.

Python does not wait for them. One that wants the GIL while the interpreter shuts down aborts the process or
hangs it, after the user's work has succeeded.
"""

import atexit
import io
import math
import sys
import threading
import time
import weakref
from types import FrameType

from warmfs.runtime.interpreter import frames_of_other_threads

# Between two calls such a thread runs no Python, so only a pause shows that its work has ended.
_QUIET_SECONDS = 0.1
_POLL_SECONDS = 0.002
_MAX_WAIT_SECONDS = 5

_has_opened = False  # Whether such a thread has opened a file.
_has_anyone_opened = False
_readers: set[weakref.ref[io.IOBase]] = set()  # Any that is open may have been handed to one.


def note_opening() -> None:
    global _has_anyone_opened, _has_opened
    _has_anyone_opened = True
    _has_opened = _has_opened or _is_native(threading.current_thread())


def track(reader: io.IOBase) -> None:
    _readers.add(weakref.ref(reader, _readers.discard))  # A `WeakSet` would run Python for it, twice.


def _is_native(thread: threading.Thread) -> bool:
    return isinstance(thread, threading._DummyThread)


def _is_any_in_warmfs() -> bool:
    known = {thread.ident for thread in threading.enumerate() if not _is_native(thread)}
    others = frames_of_other_threads().items()
    return any(ident not in known and _is_in_warmfs(frame) for ident, frame in others)


def _is_in_warmfs(frame: FrameType | None) -> bool:
    while frame and not str(frame.f_globals.get("__name__")).startswith("warmfs."):
        frame = frame.f_back
    return frame is not None


def _work_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


def _stays_quiet(most_work: float) -> bool:
    worked, end = _work_of_other_threads(), time.monotonic() + _QUIET_SECONDS
    while time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
        if _is_any_in_warmfs() or _work_of_other_threads() - worked > most_work:
            return False
    return True


def _is_any_reader_open() -> bool:
    return any(not reader.closed for ref in _readers.copy() if (reader := ref()))


def _may_be_at_work() -> bool:
    # pyarrow's threads take the GIL to free what was read, even after a scan has closed its files.
    return _is_any_reader_open() or (_has_anyone_opened and "pyarrow" in sys.modules)


@atexit.register
def _wait_until_quiet() -> None:
    # Until such a thread has shown itself, whatever work goes on is not worth waiting for.
    has_shown = _may_be_at_work() and not _has_opened and not _stays_quiet(most_work=math.inf)
    if has_shown or _has_opened:
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while not _stays_quiet(most_work=_POLL_SECONDS) and time.monotonic() < deadline:
            pass
