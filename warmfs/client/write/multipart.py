"""Sending one object as parallel parts, in bounded memory.

The caller hands parts to a `MultipartUploader` in order. The first one starts the store's upload, and
background tasks send them while the caller fills the next. `PartBuffers` bounds the memory of the parts in
flight: a caller that is ahead of the network waits in `send_buffer`.
"""

import errno
import math
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from warmfs.errors import logger, os_error
from warmfs.options import MIB
from warmfs.runtime import forks
from warmfs.runtime.background import clean_up, is_stuck, spawn, wake_background
from warmfs.runtime.buffers import allocate
from warmfs.runtime.cancellation import Cancelled, Scope, current_scope, raise_if_cancelled
from warmfs.runtime.hashing import crc_of
from warmfs.runtime.interpreter import RLock
from warmfs.runtime.loop import Event, Task
from warmfs.stores.base import Entry, Limits, SupportsChecksums, Upload, WriteSpec
from warmfs.stores.uploads import start_upload

if TYPE_CHECKING:
    from warmfs.client.session import Session

_Fill = Callable[[int, memoryview], Awaitable[object]]

_DOUBLINGS = 10


class _Part(NamedTuple):
    size: int
    pieces: Sequence[memoryview] = ()
    fill: _Fill | None = None  # Brings the bytes into the one piece.
    source: Entry | None = None  # The object that the store copies it from, if it has no pieces.
    buffer: memoryview | None = None  # What goes back to `PartBuffers` once it is sent.
    number: int = 1
    offset: int = 0


class MultipartUploader:
    """For one task, which must end it with `complete` or `abort`. As a context, an error aborts it.

    `total` is the object's size, if that is known. The object takes the metadata of `like`.
    """

    def __init__(
        self,
        session: "Session",
        spec: WriteSpec,
        total: int | None = None,
        like: Entry | None = None,
        part_size: int | None = None,
    ) -> None:
        self.url = session.store.url(spec.name)
        self.count = 0  # Of the parts that have been handed over.
        self.offset = 0  # Of the next part.
        self._session = session
        self._buffers = session.part_buffers
        self.spec = spec  # It may be replaced until the first part is handed over.
        self._like = like
        self._sizes = PartSizes(session.store.limits, part_size or session.options.part_size, total)
        self._kept_bytes = 0
        self._scope = Scope(current_scope())
        self._queue: deque[_Part] = deque()
        self._senders: list[Task[None]] = []
        self._lock = RLock()  # Guards the queue, the count of senders at work, and the event.
        self._at_work = 0
        self._part_ended = Event()
        self._errors: list[BaseException] = []
        # An abort needs the reply to the start, even after Ctrl-C has stopped everything else.
        self._start_scope = Scope()
        self._start_is_decided = threading.Lock()  # Is taken once, by the start or else by an abort.
        self._started = Event()
        self._upload: Upload | None = None

    @property
    def next_size(self) -> int:
        return self._sizes.size(self.count + 1)

    def next_buffer(self) -> memoryview:
        return self._buffers.take(self.next_size, first=not self.count)

    def send(self, *pieces: memoryview, is_kept: bool = False) -> None:
        """Send a part from the caller's memory, which must not change before `drain`.

        If the caller will keep that memory for longer, it counts against this upload's buffers.
        """
        self._add(part := _Part(sum(map(len, pieces)), pieces))
        if is_kept:
            self._kept_bytes = part.size

    async def send_buffer(self, buffer: memoryview, *pieces: memoryview, fill: _Fill | None = None) -> None:
        """Hand over a buffer from `next_buffer`. The pieces lie in it, or are bytes that cannot change.

        With `fill`, the one piece is still empty, and `fill(offset, piece)` is called when its turn comes.
        """
        part = _Part(sum(map(len, pieces)), pieces, fill)
        while True:
            part_ended, is_idle = self._part_ended, not self._at_work
            if self._buffers.reserve(len(buffer), self, self._kept_bytes):
                self._add(part._replace(buffer=buffer))
                return
            if is_idle:  # Other writers hold all the memory, and waiting for them could deadlock.
                self._add(part)
                await self._wait_for_senders()
                self.raise_if_failed()
                return
            await part_ended.wait(self._is_idle)

    def send_copy(self, source: Entry, size: int) -> None:
        self._add(_Part(size, source=source))

    def resend_first(self, data: memoryview) -> None:
        """An upload that takes its bytes only in order fails with ESPIPE."""
        self.raise_if_failed()
        self._enqueue(_Part(len(data), [data]))

    def raise_if_failed(self) -> None:
        if self._errors:
            raise self._errors[0]
        raise_if_cancelled()

    async def drain(self) -> None:
        """Wait until every part has been sent."""
        await self._wait_for_senders()
        self._buffers.drop_free()
        self.raise_if_failed()
        if self._scope.cancelled:
            raise os_error(errno.ECANCELED, self.url)

    async def complete(self) -> None:
        await self.drain()
        assert self._upload is not None, "an upload has at least one part"
        await self._upload.complete()

    async def abort(self) -> None:
        self._scope.cancel()
        if self._start_is_decided.acquire(blocking=False):
            self._started.set()
        if self.count:
            wake_background()
            await clean_up(self._abort())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        try:
            if kind:
                await self.abort()
        finally:
            self._session.forget(self.spec.name)

    def _add(self, part: _Part) -> None:
        self.raise_if_failed()
        self._sizes.check(self.count + 1, self.url)
        self.count, self.offset = self.count + 1, self.offset + part.size
        self._enqueue(part._replace(number=self.count, offset=self.offset - part.size))

    def _enqueue(self, part: _Part) -> None:
        with self._lock:
            self._queue.append(part)
            if self._at_work >= self._session.options.concurrency:
                return
            self._at_work += 1
        if not self._senders:
            spawn(self._start(), self._start_scope)
        self._senders = [sender for sender in self._senders if not sender.done.is_set]
        self._senders.append(spawn(self._send_queued(), self._scope))

    async def _start(self) -> None:
        if self._start_is_decided.acquire(blocking=False):
            try:
                self._upload = await start_upload(self._session.store, self.spec, self._like)
            except BaseException as error:
                self._fail(error)
            self._started.set()

    async def _send_queued(self) -> None:
        while part := self._take_part():
            try:
                await self._send(part)
            except BaseException as error:
                self._fail(error)
            if part.buffer is not None:
                self._buffers.release(part.buffer, self)
            del part
            ended, self._part_ended = self._part_ended, Event()
            ended.set()

    def _take_part(self) -> _Part | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._at_work -= 1
            return None

    async def _send(self, part: _Part) -> None:
        crc32c = None
        is_waiting = not (self._started.is_set or self._like or part.fill)
        if is_waiting and isinstance(self._session.store, SupportsChecksums):
            crc32c = await crc_of("crc32c", *part.pieces)  # Use the time that the start takes.
        await self._started.wait()
        raise_if_cancelled()
        if (upload := self._upload) is None:
            return
        if part.source:
            await upload.copy_part(part.number, part.offset, part.source, part.size)
            return
        if part.fill:
            await part.fill(part.offset, *part.pieces)
        await upload.put_part(part.number, part.offset, *part.pieces, crc32c=crc32c)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, OSError) and error.errno == errno.ESPIPE:
            error.filename = self.url
        if not isinstance(error, Cancelled):
            self._errors.append(error)
            self._scope.cancel()
            wake_background()

    async def _wait_for_senders(self) -> None:
        for sender in self._senders:
            await sender.done.wait(self._check_senders)

    def _check_senders(self) -> None:
        raise_if_cancelled()
        self._is_idle()

    def _is_idle(self) -> bool:
        if any(map(is_stuck, self._senders)):
            cause = "Its parts wait for the call that a signal interrupted; let the handler only set a flag"
            raise os_error(errno.EDEADLK, self.url, cause)
        return not self._at_work

    async def _abort(self) -> None:
        self._start_scope.cancel()  # Which stops further tries, but not the wait for a reply.
        try:
            await self._wait_for_senders()  # A part in flight could outlive the abort, and be billed.
            await self._started.wait()
            self._queue.clear()
            self._buffers.release_all(self)
            upload, self._upload = self._upload, None
            if upload:
                await upload.abort()
        except OSError as error:
            if stuck := next(filter(is_stuck, self._senders), None):  # It goes on once the handler returns.
                stuck.loop.start(self._abort(), Scope())
            else:
                logger.warning("An unfinished upload could not be removed: %s", error)


class PartSizes:
    """Parts double at each tenth of the store's limit on their count, unless they must all be equal."""

    def __init__(self, limits: Limits, fixed: int | None, total: int | None) -> None:
        if fixed and not limits.min_part_size <= fixed <= limits.max_part_size:
            raise ValueError(
                f"Bad value for part_size: this store takes parts of {limits.min_part_size / MIB:g} MiB "
                f"to {limits.max_part_size / MIB:g} MiB, not {fixed:,} bytes"
            )
        self._limits = limits
        self._total = total or 0
        self._first = fixed or max(limits.first_part_size, math.ceil(self._total / limits.max_parts))
        self._grows = not fixed and not limits.equal_parts

    def size(self, number: int) -> int:
        doublings = (number - 1) * _DOUBLINGS // self._limits.max_parts if self._grows else 0
        return min(self._first << doublings, self._limits.max_part_size)

    def check(self, number: int, url: str) -> None:
        most = self._limits.max_parts
        if number > most or self._total > most * self.size(1):
            cause = f"The object needs more than the store's {most:,} parts; raise part_size"
            raise os_error(errno.EFBIG, url, cause)


class PartBuffers:
    """The memory of a client's parts in flight. Reusing it saves the cost of touching new pages."""

    def __init__(self, cache_bytes: float) -> None:
        # Whoever lowers cache_bytes is short of memory.
        self._limit = min(max(cache_bytes / 2, 64 * MIB), 256 * MIB)
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._lock = RLock()  # Guards both fields.
        self._in_flight: dict[object, int] = {}  # By upload.
        self._free: list[memoryview] = []

    def take(self, size: int, *, first: bool) -> memoryview:
        with self._lock:
            while self._free and not first:
                if len(buffer := self._free.pop()) == size:
                    return buffer
        # Most files are small, and a huge page would cost each of them 2 MiB.
        return allocate(size, huge_pages=not first)

    def reserve(self, size: int, upload: object, kept: int) -> bool:
        """What an upload keeps counts against its own parts only, so that idle files hold up no others."""
        with self._lock:
            if sum(self._in_flight.values()) + size > max(self._limit - kept, 2 * size):
                return False
            self._in_flight[upload] = self._in_flight.get(upload, 0) + size
            return True

    def release(self, buffer: memoryview, upload: object) -> None:
        with self._lock:
            if (left := self._in_flight.pop(upload, 0) - len(buffer)) > 0:
                self._in_flight[upload] = left
            self._free.append(buffer)

    def release_all(self, upload: object) -> None:
        with self._lock:
            self._in_flight.pop(upload, None)
            self._free.clear()

    def drop_free(self) -> None:
        with self._lock:
            self._free.clear()
