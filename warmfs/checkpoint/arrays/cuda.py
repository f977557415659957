"""Copies between host memory and a CUDA GPU, on a stream of our own and through pinned memory.

Our stream waits for the caller's current stream, as the caller's next kernel would, and never for the whole
device. In the other direction it is the host that waits, before any call returns to the user. So the user may
then touch the tensors on any stream, and no tensor needs `record_stream`.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from warmfs.errors import logger
from warmfs.options import MIB
from warmfs.runtime.buffers import allocate
from warmfs.runtime.interpreter import shared_view
from warmfs.runtime.parallel import try_to_start

BUFFER_BYTES = 4 * MIB  # A power of two, since PyTorch rounds each pinned buffer up to one.
_PORTABLE = 1  # cudaHostRegisterPortable, which pins for every GPU.


class Gpu:
    """Any thread may use it."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)

    def follow_caller(self) -> None:
        """Have later copies wait for the work that is now on this thread's current stream."""
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def start_copy(self, target: Any, source: Any) -> None:
        with self._selected(), torch.inference_mode():
            # PyTorch would apply these two bits on the host, before the bytes have arrived.
            target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)

    def wait(self) -> None:
        """Wait for the copies that have been started."""
        done = torch.cuda.Event(blocking=True)  # The default would spin a core for each thread.
        with self._selected():
            done.record(self._stream)
            done.synchronize()

    def borrow(self, size: int) -> memoryview:
        """A small pinned buffer. It goes back to PyTorch's cache with its last view, and is used again."""
        room = max(size, BUFFER_BYTES)
        try:
            with self._selected():
                tensor = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # Pageable memory is only slower.
            return allocate(size, huge_pages=True)
        return shared_view(tensor.numpy())[:size]

    def pin(self, size: int) -> "PinnedMemory":
        return PinnedMemory(self, size)

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self.device)[0])

    @contextlib.contextmanager
    def _selected(self) -> Iterator[None]:
        """A new thread starts on GPU 0, and going back to a stream of that would make a context there."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield


gpu_of = functools.cache(Gpu)


class PinnedMemory:
    """A large buffer, which is pinned, if it can be, for as long as this object lives.

    PyTorch's own allocator might take twice the size, and would keep it for good. The mapping is shared, as
    otherwise Linux would copy every pinned page for each forked worker of a data loader.
    """

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.view = shared_view(mmap.mmap(-1, size))
        # A failure stays as the thread's last CUDA error, which the thread's next kernel would raise.
        thread = threading.Thread(target=self._pin, args=[gpu.device], name="warmfs-pin")
        if try_to_start(thread):
            thread.join()

    def _pin(self, device: Any) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))
        with torch.cuda.device(device):
            code = int(torch.cuda.cudart().cudaHostRegister(address, len(self.view), _PORTABLE))
        if code:
            message = "%d MiB could not be pinned (CUDA error %d), so saves pause training for longer"
            logger.warning(message, len(self.view) // MIB, code)
        else:
            weakref.finalize(self, _unpin, device, address, os.getpid(), self.view).atexit = False


def _unpin(device: Any, address: int, owner: int, memory: memoryview) -> None:
    """`memory` keeps the pages mapped until now. A forked child must not call CUDA."""
    if os.getpid() == owner:
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)
