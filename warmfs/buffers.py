"""Memory for bytes in transit."""

import contextlib
import mmap
from typing import Any

_SMALLEST_MAPPING = 128 * 1024


def allocate(size: int, *, huge_pages: bool = False) -> memoryview:
    """A writable buffer. A large one costs nothing until it is touched, and the system gets it back whole."""
    if size < _SMALLEST_MAPPING:
        return memoryview(bytearray(size))
    # The default mapping is shared, which would let a forked child write into its parent's buffers.
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def as_bytes(data: Any) -> memoryview:
    """Any contiguous buffer, such as an array, as a flat view of its bytes."""
    view = memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(bytearray())
