"""Uploads to where bytes can only be appended, behind the interface of parallel parts."""

import contextlib
import threading
from collections.abc import Iterator

from warmfs.buffers import allocate
from warmfs.cancellation import raise_if_cancelled
from warmfs.options import MIB
from warmfs.stores.base import Entry, Store, Upload

_RELAY_BYTES = 8 * MIB
_CANCELLATION_CHECK_SECONDS = 0.1


class SequentialUpload(Upload):
    """Each part waits for the one before, which was queued first and so has a thread already."""

    def __init__(self, store: Store) -> None:
        self._source_store = store
        self._turn = threading.Condition()  # Guards the number.
        self._next_number = 1

    def put_part(self, number: int, offset: int, *pieces: memoryview) -> None:
        with self._in_turn(number):
            self._append(pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces)))

    def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        with self._in_turn(number):
            buffer, end = allocate(min(size, _RELAY_BYTES)), offset + size
            for start in range(offset, end, _RELAY_BYTES):
                piece = buffer[: end - start]
                # An open download holds a request slot, which appending may need.
                download = self._source_store.read(source.name, start, start + len(piece), source.version)
                with contextlib.closing(download):
                    download.read_into(start, piece)
                self._append(piece)

    def _append(self, data: memoryview) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def _in_turn(self, number: int) -> Iterator[None]:
        with self._turn:
            # A part that fails keeps the turn, and cancels the rest.
            while not self._turn.wait_for(lambda: self._next_number == number, _CANCELLATION_CHECK_SECONDS):
                raise_if_cancelled()
        yield
        with self._turn:
            self._next_number += 1
            self._turn.notify_all()
