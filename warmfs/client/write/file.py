"""A file open for writing, which passes its bytes to an `ObjectUpload` and decides how that ends.

`close` commits the object, unless `unwinding` finds that an exception has cut the writing short. A file that
is never closed is finished in the same way by `unclosed`, when it is collected or at exit.
"""

import errno
import functools
import io
import operator
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, Self

from warmfs.client.write import unclosed
from warmfs.client.write.unwinding import Finish, Watch
from warmfs.client.write.upload import ObjectUpload
from warmfs.errors import describe, os_error
from warmfs.runtime.buffers import as_bytes
from warmfs.runtime.interpreter import RLock
from warmfs.runtime.loop import run
from warmfs.runtime.propagation import frames

_INTERRUPTS = (KeyboardInterrupt, SystemExit)  # What signal handlers raise.
ZEROS = bytes(64 * 1024)


class Writer(io.BufferedIOBase):
    """Without `autocommit`, closing sends everything, and `commit` or `discard` decides."""

    _ended = True  # If Ctrl-C cuts its making short, there is nothing to finish.
    _compressor: Any = None  # Of a `GzipFile` that began the content.
    _has_lost_wrapper = False
    _inner_wrappers: Sequence[io.BufferedWriter] = ()  # Between the lost one and this file.

    def __init__(self, fs: Any, upload: ObjectUpload, mode: str, *, autocommit: bool) -> None:
        self.fs = fs
        self.path = upload.name
        self.mode = mode
        self.autocommit = autocommit
        self._upload = upload
        self._owner = os.getpid()
        self._watch = Watch(self)
        self._lock = RLock()  # Guards the upload, the position and `_ended`.
        self._is_busy_here = self._lock._is_owned  # type: ignore[attr-defined]
        self._position: int | None = None  # None at the end.
        self._closed = False
        self._ended = False
        unclosed.track(self)

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def has_failed(self) -> bool:
        return self._upload.has_failed

    @property
    def size(self) -> int:
        return self._upload.size

    @property
    def remote_filesystem(self) -> object:
        return self._upload.remote_filesystem

    @property
    def full_name(self) -> str:
        return str(self.fs.unstrip_protocol(self.path)) if self.fs else self._upload.url

    def writable(self) -> bool:
        self._check_open()
        return True

    def tell(self) -> int:
        self._check_open()
        return self._upload.size if self._position is None else self._position

    def seekable(self) -> bool:
        """A text wrapper, too, needs this, to put a byte-order mark at the start and nowhere else."""
        self._check_open()
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        """It goes anywhere. A write over bytes that are out of reach fails, and discards the file."""
        with self._lock:
            here, size = self.tell(), self._upload.size
            origin = {io.SEEK_SET: 0, io.SEEK_CUR: here, io.SEEK_END: size}.get(whence)
            if origin is None or (position := origin + operator.index(offset)) < 0:
                raise os_error(errno.EINVAL, self._upload.url, "There is no such position")
            if position == here:
                refuse_zipfile()
            self._position = None if position == size else position
            return position

    def truncate(self, size: int | None = None, /) -> int:
        self._check_owner()
        with self._lock:
            here = self.tell()
            size = here if size is None else operator.index(size)
            if size < 0:
                raise os_error(errno.EINVAL, self._upload.url, "There is no such size")
            self._extend_to(size)
            run(self._upload.shrink(size))
            self._position = None if here == size else here
            return size

    def write(self, data: Any, /) -> int:
        try:
            if isinstance(data, str):
                raise TypeError("This file takes bytes, not str; open it in mode 'w' to write text")
            view = as_bytes(data)
            if os.getpid() != self._owner:
                self._check_owner()
            if self._is_busy_here():
                raise self._reentered()
            with self._lock:
                if self._closed:
                    self._check_open()
                self._watch.note_write()
                if self._position is not None:
                    self._write_at(self._position, view)
                elif not self._upload.try_write(view):
                    if not self._upload.size:
                        self._compressor = unclosed.gzip_compressor(sys._getframe().f_back)
                    run(self._upload.write(view))
        except _INTERRUPTS as error:  # A wrapper whose last flush fails closes the file all the same.
            self.give_up(describe(error))
            raise
        return len(view)

    def flush(self) -> None:
        """Does nothing: an object cannot appear in part."""
        self._check_open()

    def close(self) -> None:
        if self.outlives_wrapper():
            return
        if (was_open := not self._closed) and self._is_busy_here():
            raise self._reentered()
        try:
            if was_open and (reason := self.reason_to_discard()):
                self.discard(reason)
            self._close()
        except _INTERRUPTS as error:  # Or the collector would commit what the user has stopped.
            if was_open:
                self.discard(describe(error))
            raise

    def outlives_wrapper(self) -> bool:
        """Whether this `close` comes from the finalizer of one of `io`'s wrappers, and is to be ignored.

        Python hides exceptions from finalizers, so the file's holder or its own finalizer must decide.
        """
        is_lost, self._has_lost_wrapper = self._has_lost_wrapper, False
        if is_lost:
            inner, self._inner_wrappers = self._inner_wrappers, ()
            for wrapper in inner:
                unclosed.forward_close(wrapper)
        return is_lost and not self._closed

    def reason_to_discard(self) -> str | None:
        """If the caller were to close the file now."""
        return self._watch.reason_at_close()

    def commit(self) -> None:
        if self._is_inherited:
            return
        if not self._closed and (reason := self._watch.reason_if_cut_short() or self.reason_to_discard()):
            self.discard(reason)
        self._commit()

    def commit_once_closed(self) -> None:
        with self._lock:
            self.autocommit = True
            if self._closed:
                self.commit()

    def discard(self, reason: str = "it was discarded") -> None:
        if self._is_inherited:
            self._closed = True
            return
        with self._lock:
            self._end()
            run(self._upload.discard(reason))

    def leave_with_block(self, kind: object, error: BaseException | None) -> None:
        """Discard after an error. A file that was closed inside the block stays written, or staged."""
        if kind is not None and not self._closed:
            self.discard(f"its `with` block ended with {describe(error) if error else 'an exception'}")

    def give_up(self, reason: str) -> None:
        """The file stays open, so that a later `close` tells of the loss."""
        if not self._is_inherited:
            with self._lock:
                if not self._closed:
                    run(self._upload.discard(reason))

    def outlive(self, thread: threading.Thread, error: BaseException) -> None:
        """A file that the dying thread has only been lent is left for its opener to close."""
        if self._watch.note_death(thread, error) and self._watch.opener() is thread:
            self.give_up(f"its thread ended with {describe(error)}")

    def hand_over(self) -> None:
        """The caller commits or discards the upload."""
        self._end()

    def is_unfinished(self) -> bool:
        return not self._closed and not self._is_inherited

    def reason_if_unclosed(self) -> str | None:
        return self._watch.reason_if_unclosed()

    def reason_at_exit(self) -> str | None:
        return self._watch.reason_at_exit() or self.reason_if_unclosed()

    def finish_unclosed(self, reason: str | None = None) -> None:
        if not self.autocommit:
            self.discard("it was never committed")
        elif reason := reason or self.reason_if_unclosed():
            self.discard(reason)
        elif not self._is_inherited:
            # A library that opens the file and then fails must not empty the old one.
            self._upload.replace_nothing_if_empty()
            self._commit()

    def as_collected(self, finish: Finish) -> None:
        """`finish` may run on another thread, so it is given the reason to discard that shows on this one."""

        def finalize(reason: str | None) -> None:
            unclosed.finalize(functools.partial(finish, reason))

        if (reason := self.reason_if_unclosed()) or not self._watch.defer(finalize):
            finalize(reason)

    def __enter__(self) -> Self:
        self._watch.is_in_with_block = True
        self._check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.leave_with_block(kind, error)
        self.close()

    def __del__(self) -> None:
        if not self._ended and not unclosed.wait_for_collection(self):
            self.finish_collected()

    def finish_collected(self) -> None:
        if not self._ended:
            if self._compressor and not unclosed.has_finished(self._compressor):
                self.as_collected(lambda _: self.discard("its `GzipFile` was collected before it could end"))
                return
            self._closed = True
            self.as_collected(self.finish_unclosed)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"Cannot pickle {self!r}: only files open for reading can be")

    def __repr__(self) -> str:
        return f"<warmfs writer of {self.full_name!r}>"

    @property
    def _is_inherited(self) -> bool:
        return os.getpid() != self._owner

    def _dealloc_warn(self, wrapper: object) -> None:
        """A wrapper that is being collected calls this, and then flushes and closes the file."""
        self._has_lost_wrapper = True
        self._inner_wrappers = unclosed.buffered_inside(wrapper)

    def _close(self) -> None:
        if self._is_inherited:
            self._closed = True
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                if self.autocommit:
                    self.commit()
                else:
                    run(self._upload.stage())

    def _commit(self) -> None:
        with self._lock:
            if not self._ended:
                try:
                    self._end()
                    run(self._upload.commit())
                except BaseException as error:
                    run(self._upload.discard(describe(error)))
                    raise

    def _write_at(self, position: int, view: memoryview) -> None:
        if view:
            position = self._upload.size if self.mode == "ab" else position  # As in a local file.
            self._extend_to(position)
            run(self._upload.write_at(position, view))
            end = position + len(view)
            self._position = None if end == self._upload.size else end

    def _extend_to(self, size: int) -> None:
        while size > self._upload.size:
            run(self._upload.write(memoryview(ZEROS)[: size - self._upload.size]))

    def _end(self) -> None:
        self._closed = self._ended = True
        self._watch.forget()
        unclosed.untrack(self)

    def _reentered(self) -> RuntimeError:
        """As with a local buffered file. Going on would mix two writes, or commit half of one."""
        return RuntimeError(f"Reentrant call inside {self!r}; a signal handler should open a file of its own")

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("I/O operation on closed file")

    def _check_owner(self) -> None:
        if self._is_inherited:
            raise os_error(errno.EBADF, self._upload.url, "Only the process that opened a file may write it")


def refuse_zipfile() -> None:
    """If its first seek works, it goes back to each member's head, however long ago that was sent."""
    if any(frame.f_code.co_qualname == "ZipFile.__init__" for frame in frames.outwards(sys._getframe(1))):
        raise io.UnsupportedOperation("An archive has to be written as a stream")
