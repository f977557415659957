"""Measuring memory, and readying it for a timed run."""

import mmap
import resource
import sys
from pathlib import Path


def touch_memory(size: int) -> None:
    """A virtual machine gives free memory back to its host, and using that again costs several times as much.

    Without this, a run's time would depend on how much the one before it had just freed. Small and huge pages
    come from different places, and clients use both.
    """
    for advice in (mmap.MADV_NORMAL, getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)):
        with mmap.mmap(-1, size, access=mmap.ACCESS_COPY) as memory:
            memory.madvise(advice)
            memory[:: mmap.PAGESIZE] = bytes(-(-size // mmap.PAGESIZE))


def ready_memory(size: int) -> None:
    """Touches memory, and has the peak count from now. Only Linux can forget a peak."""
    if sys.platform == "linux":
        touch_memory(size)
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """On Linux, ru_maxrss would start at the size of the parent process and hide growth below that."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
