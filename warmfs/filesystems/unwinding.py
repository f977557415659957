"""What the call stack says about a `close()`, which is told nothing about why it is called."""

import dis
import sys
from types import FrameType

from fsspec.core import OpenFile

_LEAVING_WITH_ON_ERROR = dis.opmap["WITH_EXCEPT_START"]
# Libraries that wrap a file, and close or finish it for the user when a `with` block ends.
_WRAPPERS = {
    *("_compression", "bz2", "codecs", "compression", "contextlib", "gzip", "lzma", "tarfile", "zipfile"),
    *("backports", "fastparquet", "fsspec", "h5netcdf", "h5py", "isal", "lz4", "numpy", "pandas", "pyarrow"),
    *("scipy", "torch", "warmfs", "webdataset", "xarray", "zstandard"),
}
# These only pass a call along, and hold no lock of the cache's or a store's.
_FILE_MODULES = {f"warmfs.filesystems.{name}" for name in ("layers", "unclosed", "unwinding", "writer")}


def is_leaving_with_block(handled_at_open: BaseException | None) -> bool:
    """Whether this call comes from a `with` block that an exception is leaving, and not from the user's code.

    `fsspec.open` and `io.TextIOWrapper` call a bare `close()` from `__exit__`, just as a user's `except`
    block may. `handled_at_open` is the exception that was being handled when the file was opened:
    a file written during that one is an emergency save.
    """
    exception = sys.exception()
    if exception is None or exception is handled_at_open:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code is OpenFile.__exit__.__code__:
            return any(argument is not None for argument in frame.f_locals.get("args", ()))
        if frame.f_code.co_code[frame.f_lasti] == _LEAVING_WITH_ON_ERROR:
            return True
        if _module_of(frame).partition(".")[0] not in _WRAPPERS:
            return False
        frame = frame.f_back
    return False


def is_interrupting_warmfs() -> bool:
    """In a finalizer: whether the collector stopped this thread inside our code, which may hold any lock."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _module_of(frame) in _FILE_MODULES:
        frame = frame.f_back
    if frame and _module_of(frame) == "threading":  # A thread that is starting, for which our code may wait.
        return True
    while frame:
        if _module_of(frame).startswith("warmfs.") and _module_of(frame) not in _FILE_MODULES:
            return True
        frame = frame.f_back
    return False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
