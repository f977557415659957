"""Memory for bytes in transit, and the targets that a download's bytes go to."""

import contextlib
import ctypes
import functools
import io
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from warmfs import engine
from warmfs.runtime.interpreter import IS_FREE_THREADED, shared_view

_MIN_MAPPING_BYTES = 128 * 1024
_HUGE_PAGE = 2 * 1024 * 1024
ANY_BYTES = ctypes.c_ubyte * (sys.maxsize // 8)  # Making a type for each size would be slow.

# A function that is told how far the bytes have landed, and says at which offset to tell it next.
OnLanded = Callable[[int], int]


def allocate(size: int, *, huge_pages: bool = False) -> memoryview:
    """A writable buffer. A large one costs nothing until it is touched, and the system gets it back whole."""
    if size < _MIN_MAPPING_BYTES:
        return shared_view(bytearray(size))
    if engine.IS_USED:
        return shared_view(engine.native.Memory(size, huge_pages))
    # The default mapping is shared, which would let a forked child write into its parent's buffers.
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return shared_view(mapping)


def allocate_together(sizes: Sequence[int]) -> list[memoryview]:
    """Buffers that are all about to be filled. The system puts them side by side, on shared huge pages."""
    return [allocate(size, huge_pages=sum(sizes) >= _HUGE_PAGE) for size in sizes]


def advise_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages under untouched memory, so that filling it takes far fewer page faults."""
    start, end = address + -address % _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if start < end and hasattr(mmap, "MADV_HUGEPAGE"):
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)


def ready_for_filling(view: memoryview) -> None:
    """Do so for a caller's buffer, which is most often new."""
    if len(view) >= 2 * _HUGE_PAGE:
        advise_huge_pages(ctypes.addressof(ctypes.c_char.from_buffer(view)), len(view))


def as_bytes(data: Any) -> memoryview:
    """Any contiguous buffer, such as an array, as a flat view of its bytes."""
    view = shared_view(data)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


class BytesBuilder:
    """A `bytes` that is filled in place: `BytesIO` adopts and returns its buffer without copying."""

    def __init__(self, size: int) -> None:
        self._stream = _Stream(bytes(size))
        self.view = self._stream.getbuffer()

    def finish(self) -> bytes:
        self.view.release()
        return self._stream.getvalue()


class _PointerBuilder:
    """For the Pythons on which `BytesIO` does not serve.

    Without the GIL, a `shared_view` cannot be released early, so it would copy while a worker still held one.
    And 3.12.0 and 3.12.1 crash on collecting a view of it, as a failed read's traceback holds (gh-111049).
    """

    def __init__(self, size: int) -> None:
        self._data = bytes(size)
        memory = ANY_BYTES.from_address(ctypes.cast(self._data, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]
        vars(memory)["owner"] = self._data
        self.view = shared_view(memory).cast("B")[:size]

    def finish(self) -> bytes:
        return self._data


if IS_FREE_THREADED or (3, 12) <= sys.version_info < (3, 12, 2):
    BytesBuilder = _PointerBuilder  # type: ignore[misc, assignment]


class _Stream(io.BytesIO):
    def close(self) -> None:
        """The collector calls it, and it would fail while an error's traceback holds a view."""


class Target(NamedTuple):
    """The bytes from `start` to `end` fill a buffer of that length, or go to those offsets of a file."""

    start: int
    end: int
    place: memoryview | int


def scatter(start: int, data: memoryview, targets: Iterable[Target]) -> None:
    """Give each target its share of `data`, which lies at `start`."""
    end = start + len(data)
    for first, last, place in targets:
        low, high = max(first, start), min(last, end)
        if isinstance(place, int):
            while low < high:
                low += os.pwrite(place, data[low - start : high - start], low)
        elif low < high:
            place[low - first : high - first] = data[low - start : high - start]


def split_direct(start: int, end: int, targets: Iterable[Target]) -> tuple[memoryview | None, list[Target]]:
    """The memory of a target that takes all these bytes, if there is one, and the others that take some."""
    direct, others = None, []
    for target in targets:
        first, last, place = target
        if direct is None and first <= start and end <= last and not isinstance(place, int):
            direct = place[start - first : end - first]
        elif first < end and start < last:
            others.append(target)
    return direct, others


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.PyDLL(None)  # Which keeps the GIL.
