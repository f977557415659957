"""Open files for asyncio. They keep the promises of the blocking ones, on which they are built."""

import asyncio
import io
from typing import Any, Self

from warmfs.client.read.file import HeldReader, Reader
from warmfs.client.read.streams import Stream
from warmfs.client.write.file import Writer
from warmfs.client.write.transactions import Transaction
from warmfs.client.write.upload import ObjectUpload
from warmfs.errors import describe
from warmfs.runtime.aio import in_asyncio
from warmfs.runtime.buffers import as_bytes
from warmfs.runtime.loop import Work
from warmfs.stores.base import Entry


class _AsyncFile:
    closed = False

    def __init__(self) -> None:
        self._turn = asyncio.Lock()  # One call at a time moves the position.

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")

    async def __aenter__(self) -> Self:
        return self


class AsyncReader(_AsyncFile):
    """It yields bytes of the version that it opened, and reads ahead as a plain file does."""

    def __init__(self, source: Reader | HeldReader | Stream, entry: Entry) -> None:
        super().__init__()
        self.path = entry.name
        self.size = entry.known_size
        self._source = source
        self._position = 0

    def tell(self) -> int:
        return self._position

    loc = property(tell)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._check_open()
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}.get(whence)
        if origin is None or origin + offset < 0:
            raise ValueError("Cannot seek before the start of a file, or from an end that is unknown")
        self._position = origin + offset
        return self._position

    async def read(self, length: int | None = -1) -> bytes:
        async with self._turn:
            self._check_open()
            start, source = self._position, self._source
            span = slice(start, None if length is None or length < 0 else start + length)
            data = await in_asyncio(source.read_span(span))
            self._position = start + len(data)
            return data

    async def close(self) -> None:
        async with self._turn:
            self.closed = True
            self._source.close()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncWriter(_AsyncFile):
    """The object appears when `close` has been awaited. An exception discards it as it does a plain file."""

    def __init__(self, fs: Any, upload: ObjectUpload, mode: str, transaction: Transaction | None) -> None:
        super().__init__()
        self.path = upload.name
        self._upload = upload
        self._transaction = transaction
        self._writer = _WriterOfTask(fs, upload, mode, autocommit=transaction is None)

    def tell(self) -> int:
        return self._upload.size

    loc = property(tell)

    async def write(self, data: Any) -> int:
        view = as_bytes(data)
        async with self._turn:
            self._check_open()
            self._writer.task = asyncio.current_task()
            if not self._upload.try_write(view):
                await in_asyncio(self._upload.write(view))
        return len(view)

    async def flush(self) -> None:
        """Does nothing: an object cannot appear in part."""

    def close(self) -> Work[None]:
        """It decides when called, since `asyncio.shield` would run the rest in another task."""
        reason = None if self.closed else self._writer.reason_to_discard()
        return self.discard(reason) if reason else self._close()

    async def discard(self, reason: str = "it was discarded") -> None:
        if not self.closed:
            self._end()
            await in_asyncio(self._upload.discard(reason))

    async def __aenter__(self) -> Self:
        self._writer.__enter__()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await (self.discard(f"its `with` block ended with {describe(error)}") if error else self.close())

    async def _close(self) -> None:
        async with self._turn:
            if not self.closed:
                self._end()
                await in_asyncio(self._upload.finish(self._transaction))

    def _end(self) -> None:
        self.closed = True
        self._writer.hand_over()


class _WriterOfTask(Writer):
    """Ends an asynchronous file that is never closed. The task that wrote last stands for its thread."""

    task: "asyncio.Task[Any] | None" = None

    def reason_if_unclosed(self) -> str | None:
        # Only one that has failed keeps a stack. `exception()` would silence its report.
        if self.task and self.task.done() and (self.task.cancelled() or self.task.get_stack(limit=1)):
            return "its task ended with an exception"
        return super().reason_if_unclosed()
