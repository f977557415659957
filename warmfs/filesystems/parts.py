"""Sending one object as parallel parts, in bounded memory."""

import errno
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import Self

from warmfs import forks
from warmfs.buffers import allocate
from warmfs.cancellation import Cancelled, Scope, clean_up, current_scope, raise_if_cancelled
from warmfs.errors import logger, os_error
from warmfs.filesystems.upload_start import UploadStart
from warmfs.filesystems.workers import Task, Workers
from warmfs.options import MIB
from warmfs.stores.base import Draft, Entry, Limits, Store, Upload

_DOUBLINGS = 10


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
    """The memory of a filesystem's parts in flight. Reusing it saves the cost of touching new pages."""

    def __init__(self, cache_bytes: float) -> None:
        # Whoever lowers cache_bytes is short of memory.
        self._limit = min(max(cache_bytes / 2, 64 * MIB), 256 * MIB)
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Guards both fields.
        self._in_flight = 0
        self._spares: list[memoryview] = []

    def take(self, size: int, *, first: bool) -> memoryview:
        with self._lock:
            while self._spares and not first:
                if len(spare := self._spares.pop()) == size:
                    return spare
        # Most files are small, and a huge page would cost each of them 2 MiB.
        return allocate(size, huge_pages=not first)

    def reserve(self, size: int) -> bool:
        with self._lock:
            if self._in_flight + size > max(self._limit, 2 * size):
                return False
            self._in_flight += size
            return True

    def release(self, buffer: memoryview) -> None:
        with self._lock:
            self._in_flight -= len(buffer)
            self._spares.append(buffer)

    def drop_spares(self) -> None:
        with self._lock:
            self._spares.clear()


class PartUpload:
    """For one thread, which must end it with `complete` or `abort`. As a context, an error aborts it."""

    def __init__(
        self,
        store: Store,
        workers: Workers,
        buffers: PartBuffers,
        draft: Draft,
        sizes: PartSizes,
        like: Entry | None,
    ) -> None:
        self._store = store
        self._workers = workers
        self._buffers = buffers
        self._name = draft.name
        self._sizes = sizes
        self._scope = Scope(current_scope())
        self._tasks: deque[Task] = deque()
        self._errors: list[BaseException] = []
        self._start = UploadStart(lambda: store.start_upload(draft, like))
        self.count = 0
        self.offset = 0

    @property
    def next_size(self) -> int:
        return self._sizes.size(self.count + 1)

    def next_buffer(self) -> memoryview:
        return self._buffers.take(self.next_size, first=not self.count)

    def send_view(self, *pieces: memoryview) -> None:
        """The caller leaves them unchanged until the upload has ended."""
        size = sum(map(len, pieces))
        self._queue(self._next_part(size, lambda upload, *place: upload.put_part(*place, *pieces)))

    def send_copy(self, source: Entry, size: int) -> None:
        self._queue(self._next_part(size, lambda upload, *place: upload.copy_part(*place, source, size)))

    def send_buffer(self, buffer: memoryview, size: int, fill: Callable[[int, memoryview], None]) -> None:
        """Hand over a buffer from `next_buffer`. `fill(offset, view)` fills it on the sending thread."""

        def put(upload: Upload, number: int, offset: int) -> None:
            fill(offset, buffer[:size])
            upload.put_part(number, offset, buffer[:size])

        self._send_holding(buffer, self._next_part(size, put))

    def send_filled(self, buffer: memoryview, *pieces: memoryview) -> None:
        """Hand over a buffer from `next_buffer`. The pieces lie in it, or are bytes that cannot change."""
        size = sum(map(len, pieces))
        self._send_holding(buffer, self._next_part(size, lambda upload, *at: upload.put_part(*at, *pieces)))

    def _send_holding(self, buffer: memoryview, send: Callable[[], None]) -> None:
        while not self._buffers.reserve(len(buffer)):
            if not self._tasks:  # Other writers hold all the memory, and waiting for them could deadlock.
                send()
                self.raise_if_failed()
                return
            self._wait_for_oldest()

        def send_and_release() -> None:
            try:
                send()
            finally:
                self._buffers.release(buffer)

        self._queue(send_and_release)

    def raise_if_failed(self) -> None:
        if self._errors:
            raise self._errors[0]
        raise_if_cancelled()

    def drain(self) -> None:
        while self._tasks:
            self._wait_for_oldest()
        self._buffers.drop_spares()
        self.raise_if_failed()
        if self._scope.cancelled:
            raise os_error(errno.ECANCELED, self._store.url(self._name))

    def complete(self) -> None:
        self.drain()
        self._scope.run(self._start.result).complete()

    def abort(self) -> None:
        self._scope.cancel()
        clean_up(self._abort)

    def _abort(self) -> None:
        # A part in flight could outlive the abort, and be billed.
        while self._tasks:
            self._tasks[0].run()  # If it has not started, it now only gives its buffer back.
            self._tasks.popleft().withdraw()
        self._buffers.drop_spares()
        upload = self._start.withdraw()
        try:
            if upload:
                upload.abort()
        except OSError as error:
            logger.warning("An unfinished upload could not be removed: %s", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind:
            self.abort()

    def _next_part(self, size: int, work: Callable[[Upload, int, int], None]) -> Callable[[], None]:
        self.raise_if_failed()
        number, offset = self.count + 1, self.offset
        self._sizes.check(number, self._store.url(self._name))
        self.count, self.offset = number, offset + size

        def send() -> None:
            try:
                self._scope.run(lambda: work(self._start.result(), number, offset))
            except Cancelled:
                pass
            except BaseException as error:
                self._errors.append(error)
                self._scope.cancel()

        return send

    def _queue(self, send: Callable[[], None]) -> None:
        while self._tasks and self._tasks[0].done:
            self._tasks.popleft()
        self._workers.submit(send, self._tasks)

    def _wait_for_oldest(self) -> None:
        self._tasks[0].wait()
        self._tasks.popleft()
