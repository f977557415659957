"""Text and compression over our files. Unlike the stock wrappers, these pass on how a `with` block ended."""

import contextlib
import io
import sys
from collections.abc import Callable
from typing import IO, Any, NamedTuple, NoReturn, Self, cast

from warmfs.client.read.file import HeldReader, Reader, StreamReader
from warmfs.client.write.file import ZEROS, Writer, refuse_zipfile
from warmfs.runtime import native_threads
from warmfs.runtime.propagation import frames

Readable = Reader | StreamReader | HeldReader

_LAYERING = ("fsspec.core", "fsspec.spec")

# In a reference cycle the collector finalizes objects in any order, and could close a file before its codec
# had written the trailer. What is held here is never garbage.
_open_codecs: set[Any] = set()


def add_layers(file: Readable | Writer, compression: str | None, text: dict[str, Any] | None) -> Any:
    """`text` holds the arguments of `io.TextIOWrapper`, or is None for a binary file."""
    if isinstance(file, HeldReader) or not isinstance(file, Writer):  # The second test is slow to fail.
        native_threads.track(file)
        readable = _DecompressingReader(file, compression) if compression else file
        return readable if text is None else _TextReader(readable, text)
    try:
        _stand_in_for_codecs()
        writable = _CompressingWriter(file, compression) if compression else file
        return writable if text is None else _TextWriter(writable, file, text)
    except BaseException:
        file.discard("it could not be opened as asked")
        raise


def _codec(compression: str, file: object, mode: str) -> Any:
    from fsspec.compression import compr  # The command starts without fsspec.

    return compr[compression](file, mode=mode)


def _stand_in_for_codecs() -> None:
    """`fsspec.open` opens a plain file, and then looks up a codec to put around it."""
    codecs = getattr(sys.modules.get("fsspec.compression"), "compr", {})
    for name, codec in list(codecs.items()):
        if name and not isinstance(codec, _StandIn):
            codecs[name] = _StandIn(name, codec)


class _StandIn(NamedTuple):
    """A stock codec would refuse a seek without the file's hearing of it. Other callers get that codec."""

    name: str
    codec: Callable[..., Any]

    def __call__(self, *given: Any, **named: Any) -> Any:
        if given and type(given[0]) is Writer and frames.module_of(sys._getframe(1)) in _LAYERING:
            return add_layers(given[0], self.name, None)
        return self.codec(*given, **named)


class _DecompressingReader(io.BufferedIOBase):
    mode = "rb"

    def __init__(self, file: Readable, compression: str) -> None:
        self._file = file
        self._compression = compression
        self._codec = _codec(compression, file, "r")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return bool(self._codec.seekable())

    def read(self, size: int | None = -1, /) -> bytes:
        return cast(bytes, self._codec.read(-1 if size is None else size))

    def read1(self, size: int | None = -1, /) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size is None or size < 0 else size)

    def readline(self, size: int | None = -1, /) -> bytes:
        return cast(bytes, self._codec.readline(-1 if size is None else size))

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return cast(int, self._codec.seek(offset, whence))

    def tell(self) -> int:
        return cast(int, self._codec.tell())

    def close(self) -> None:
        with contextlib.closing(self._file):  # The collector may have closed it first.
            super().close()
            if hasattr(self, "_codec"):  # Not if the file turned out to be of another format.
                self._codec.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_compressed, (self._file, self._compression, self.tell())


def _reopen_compressed(file: Readable, compression: str, position: int) -> _DecompressingReader:
    file.seek(0)
    reader = _DecompressingReader(file, compression)
    if position:
        reader.seek(position)
    return reader


class _TextReader(io.TextIOWrapper):
    mode = "r"

    def __init__(self, file: Readable | _DecompressingReader, text: dict[str, Any]) -> None:
        super().__init__(cast(IO[bytes], file), **text)
        self._text = text | {"encoding": self.encoding}

    def __next__(self) -> str:  # type: ignore[override]
        # The inherited one disables tell(), which pickling needs.
        if line := self.readline():
            return line
        raise StopIteration

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:  # Python 3.12's own outranks __reduce__.
        return _reopen_text, (self.buffer, self._text, self.tell())


def _reopen_text(file: Readable | _DecompressingReader, text: dict[str, Any], position: int) -> _TextReader:
    reader = _TextReader(file, text)
    reader.seek(position)
    return reader


class _Outlet:
    """A codec's view of the file. A gzip codec that cannot write out its buffer complains when collected."""

    def __init__(self, file: Writer) -> None:
        self._file = file
        self.is_dropping = False

    def write(self, data: Any, /) -> int:
        return memoryview(data).nbytes if self.is_dropping else self._file.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _CompressingWriter(io.BufferedIOBase):
    mode = "wb"
    name = ""  # As `GzipFile` has when there is no local path.

    def __init__(self, file: Writer, compression: str) -> None:
        if compression == "zip" and file.size:  # Readers would find only the last archive.
            raise ValueError(f"Cannot append to {file.full_name!r} with zip compression; use gzip or xz")
        self._file = file
        self._start = file.tell()
        self._size = 0  # Before compression. Not every codec can tell it.
        self._outlet = _Outlet(file)
        self._codec = _codec(compression, self._outlet, "w")
        _open_codecs.add(self._codec)

    @property
    def closed(self) -> bool:
        return self._file.closed

    def writable(self) -> bool:
        return self._file.writable()

    def write(self, data: Any, /) -> int:
        self._file.writable()
        self._codec.write(data)
        self._size += (count := memoryview(data).nbytes)
        return count

    def tell(self) -> int:
        return self._start + self._size

    def seekable(self) -> bool:
        """A text wrapper asks whether it is at the start, for a byte-order mark, only if this is true."""
        return not self._size

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        gap = offset - self.tell() if whence == io.SEEK_SET and (offset or self._size) else offset
        if gap < 0:
            self._refuse("seek back")
        if not gap:
            refuse_zipfile()
        while gap:  # As `GzipFile` does.
            gap -= self.write(ZEROS[:gap])
        return self.tell()

    def truncate(self, size: int | None = None, /) -> int:
        if size not in (None, self.tell()):
            self._refuse("be truncated")
        return self.tell()

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        if self._file.outlives_wrapper():
            return
        _open_codecs.discard(self._codec)
        if self._file.closed:
            self._outlet.is_dropping = True
            with contextlib.suppress(ValueError, OSError):  # It may also flush, or seek.
                self._codec.close()
            return
        self._outlet.is_dropping = self._file.has_failed
        with self._file:
            self._codec.close()

    def commit(self) -> None:
        self.close()
        self._file.commit()

    def discard(self) -> None:
        self._file.discard()
        self.close()

    def __enter__(self) -> Self:
        self._file.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._file.leave_with_block(kind, error)
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_codec"):
            self._file.as_collected(self._finish_unclosed)

    def _refuse(self, action: str) -> NoReturn:
        self._file.give_up(f"a compressed file cannot {action}")  # The caller may swallow the error.
        raise io.UnsupportedOperation(f"A compressed file cannot {action} while it is being written")

    def _dealloc_warn(self, wrapper: object) -> None:
        self._file._dealloc_warn(wrapper)

    def _finish_unclosed(self, reason: str | None) -> None:
        if reason and not self.closed:
            self._file.discard(reason)
        self.close()


class _TextWriter(io.TextIOWrapper):
    def __init__(self, buffer: Writer | _CompressingWriter, file: Writer, text: dict[str, Any]) -> None:
        # Holding no text of its own, it needs no finalizer, and the order of the others cannot matter.
        super().__init__(cast(IO[bytes], buffer), write_through=True, **text)
        self._file = file

    @property
    def mode(self) -> str:
        return self._file.mode[0]

    def commit(self) -> None:
        self.close()
        self._file.commit()

    def discard(self) -> None:
        self._file.discard()

    def __enter__(self) -> Self:
        self._file.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._file.leave_with_block(kind, error)
        self.buffer.close()

    def __del__(self) -> None:
        pass
