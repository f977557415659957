"""Two GPUs that are really host memory, behind PyTorch's own calls.

A copy runs at the last moment that CUDA allows: when the host waits for it, or for something that follows it.
So a missing wait, or a buffer that is reused too early, gives wrong bytes.
"""

import contextlib
import threading
import types
import weakref

import numpy as np
import torch

COUNT = 2
plain_copy, _to, _empty, _device = torch.Tensor.copy_, torch.Tensor.to, torch.empty, torch.Tensor.device


def index_of(tensor):
    return getattr(tensor.untyped_storage(), "fake_gpu", None)


class Stream:
    lock = threading.RLock()

    def __init__(self, device):
        self.index, self.work, self.done = torch.device(device).index, [], 0

    def run(self, end):
        with self.lock, torch.inference_mode():
            while self.done < end:
                job, self.work[self.done] = self.work[self.done], None
                self.done += 1
                job()

    def synchronize(self):
        self.run(len(self.work))

    def wait_stream(self, other):
        end = len(other.work)
        self.work.append(lambda: other.run(end))


class Event:
    def __init__(self, blocking):
        pass

    def record(self, stream):
        self.stream, self.end = stream, len(stream.work)

    def synchronize(self):
        self.stream.run(self.end)


class _Current(threading.local):
    def __init__(self, streams):
        self.index, self.streams = 0, list(streams)


class FakeCuda:
    def __init__(self, patch):
        self.free = 2**40  # What each GPU says it has left.
        self.may_pin = True
        self.buffers, self.idle = [], []  # Of the caching host allocator.
        self.registered, self.registering_threads = {}, []
        self.copies = []  # Each is its direction, its bytes, and whether the host's side was pinned.
        self._current = _Current([Stream(f"cuda:{index}") for index in range(COUNT)])
        runtime = types.SimpleNamespace(
            cudaHostRegister=self._register, cudaHostUnregister=self.registered.pop
        )
        for name, value in {
            "Stream": Stream,
            "Event": Event,
            "is_available": lambda: True,
            "device_count": lambda: COUNT,
            "current_device": lambda: self._current.index,
            "current_stream": lambda device: self._current.streams[torch.device(device).index],
            "device": self._on_device,
            "stream": self._on_stream,
            "synchronize": None,
            "cudart": lambda: runtime,
            "mem_get_info": lambda device: (self.free, 2**40),
        }.items():
            patch.setattr(torch.cuda, name, value)
        for name, value in {
            "is_cuda": property(lambda tensor: index_of(tensor) is not None),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
            "device": property(_device_of),
            "to": _stay,
            "copy_": lambda *tensors, **named: self._copy(*tensors, **named),
        }.items():
            patch.setattr(torch.Tensor, name, value)
        patch.setattr(torch, "empty", self._empty)

    def moved(self, direction):
        return sum(size for way, size, _ in self.copies if way == direction)

    @contextlib.contextmanager
    def _on_device(self, device):
        before, self._current.index = self._current.index, torch.device(device).index
        try:
            yield
        finally:
            self._current.index = before

    @contextlib.contextmanager
    def _on_stream(self, stream):
        assert stream.index == self._current.index, "Leaving this block would make a context on another GPU"
        streams = self._current.streams
        before, streams[stream.index] = streams[stream.index], stream
        try:
            yield
        finally:
            streams[stream.index] = before

    def _register(self, address, size, flags):
        self.registering_threads.append(threading.current_thread())
        if not self.may_pin:
            return 2  # cudaErrorMemoryAllocation
        self.registered[address] = size
        return 0

    def _empty(self, *shape, device=None, pin_memory=False, **named):
        if pin_memory:
            return self._pinned(*shape)
        if device is None or (device := torch.device(device)).type != "cuda":
            return _empty(*shape, device=device, **named)
        tensor = _empty(*shape, **named)
        tensor.untyped_storage().fake_gpu = self._current.index if device.index is None else device.index
        # The allocator hands out memory that earlier kernels of the same stream may still write.
        self._current.streams[index_of(tensor)].work.append(lambda: tensor.untyped_storage().fill_(0xAB))
        return tensor

    def _pinned(self, size):
        if not self.may_pin:
            raise RuntimeError("CUDA error: out of memory")
        with Stream.lock:
            if not self.idle:
                self.buffers.append(np.empty(1 << (size - 1).bit_length(), np.uint8))
                self.idle.append(self.buffers[-1])
            buffer = self.idle.pop()
        weakref.finalize(lent := buffer[:size], self.idle.append, buffer)
        return torch.from_numpy(lent)

    def _copy(self, target, source, non_blocking=False):
        if not (target.is_cuda or source.is_cuda):
            return plain_copy(target, source)
        stream = self._current.streams[index_of(target if target.is_cuda else source)]
        if target.is_cuda != source.is_cuda:
            host = source if target.is_cuda else target
            places = [*self.registered.items(), *((each.ctypes.data, each.size) for each in self.buffers)]
            is_pinned = any(start <= host.data_ptr() < start + size for start, size in places)
            self.copies.append(("up" if target.is_cuda else "down", host.nbytes, is_pinned))
        pair = self._unowned(target), self._unowned(source)
        stream.work.append(lambda: plain_copy(*pair))
        if not non_blocking:
            stream.synchronize()
        return target

    def _unowned(self, tensor):
        """A copy that is under way does not keep its pinned buffer from being lent again."""
        for buffer in self.buffers:
            if 0 <= (offset := tensor.data_ptr() - buffer.ctypes.data) < buffer.size:
                flat = torch.frombuffer(buffer, dtype=tensor.dtype, offset=offset)
                return flat.as_strided(tensor.shape, tensor.stride())
        return tensor


def _device_of(tensor):
    return _device.__get__(tensor) if index_of(tensor) is None else torch.device("cuda", index_of(tensor))


def _stay(tensor, *arguments, **named):
    """An optimizer moves its state to where it should already be."""
    if tensor.is_cuda:
        assert (arguments, named) == ((), {"dtype": tensor.dtype, "device": tensor.device})
    return tensor if tensor.is_cuda else _to(tensor, *arguments, **named)
