"""Checkpoints of a GPU's tensors in a local folder, beside torch.save, DCP's async_save and safetensors.

Each row runs in a process of its own. `python -m tools.bench.gpu cpu 16` tries them on 16 MiB with no GPU.
"""

import importlib
import multiprocessing
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tools.bench.memory import peak_memory, ready_memory
from tools.bench.tables import row, table

MIB = 2**20
MOST_HOST_BYTES = 2048 * MIB
SAVES = 4
SMALL_TENSORS = 256  # They hold half of the state, and one huge tensor holds the rest.

SAVERS = {
    "torch_save": "`torch.save`",
    "safetensors_save": "safetensors `save_file`",
    "dcp_save": "DCP `async_save`",
    "dcp_pinned_save": "DCP `async_save`, with a pinned stager",
    "warmfs_blocking_save": "warmfs `save()`",
    "warmfs_save": "warmfs `save(wait=False)`",
}
LOADERS = {
    "torch_load": "`torch.load(map_location=)`",
    "safetensors_load": "safetensors `load_file(device=)`",
    "warmfs_load_safetensors": "warmfs `load_safetensors(device=)`",
    "warmfs_restore": "warmfs `restore(device=)`",
    "warmfs_restore_into": "warmfs `restore(into=)`",
}


def run(device: str = "cuda", mebibytes: int = 8192) -> list[str]:
    """Prints the tables, and returns the targets that were missed."""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return ["The gpu section needs a CUDA GPU"]
    misses, stalls = [], {}
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as folder:

        def measure(method: Callable, name: str) -> Any:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return pool.submit(method, Clients(folder, device, mebibytes * MIB), name).result()

        table(f"Saving {mebibytes} MiB", "First stall, s", "Later stalls, s", "Host MiB")
        for name, label in SAVERS.items():
            (first, *later), growth = measure(Clients.time_saves, name)
            stalls[name] = sorted(later)[len(later) // 2]
            row(label, f"{first:.3f}", f"{stalls[name]:.3f}", f"{growth / MIB:.0f}")
        if stalls["warmfs_save"] > min(stall for name, stall in stalls.items() if "warmfs" not in name):
            misses.append("A background save stalls the GPU for longer than the best peer")
        table("Loading", "Seconds", "Host MiB")
        for name, label in LOADERS.items():
            seconds, growth = measure(Clients.time_load, name)
            row(label, f"{seconds:.2f}", f"{growth / MIB:.0f}")
            if "warmfs" in name and growth > MOST_HOST_BYTES:
                misses.append(f"{label} needs more than {MOST_HOST_BYTES // MIB} MiB of host memory")
    return misses


class Clients:
    """A saver may return a function that waits for what it left running."""

    def __init__(self, folder: str, device: str, size: int) -> None:
        self.folder, self.device, self.size = folder, device, size

    def time_saves(self, name: str) -> tuple[list[float], int]:
        self._prepare()
        stalls, memory = [], peak_memory()
        for step in range(1, SAVES + 1):
            self._fill(step)
            wait, seconds = self._timed(getattr(self, name), step)
            stalls.append(seconds)
            self._fill(0)  # As training would.
            if wait:
                wait()
        return stalls, peak_memory() - memory

    def time_load(self, name: str) -> tuple[float, int]:
        self._prepare()
        if not name.endswith("into"):
            self.state.clear()
        memory = peak_memory()
        state, seconds = self._timed(getattr(self, name))
        growth = peak_memory() - memory
        if not all(each.device.type == self.device and each.eq(SAVES).all() for each in state.values()):
            sys.exit(f"{name} gave the wrong state")
        return seconds, growth

    def torch_save(self, step: int) -> None:
        self.torch.save(self.state, f"{self.folder}/state.pt")

    def safetensors_save(self, step: int) -> None:
        self.safetensors.save_file(self.state, f"{self.folder}/state.safetensors")

    def dcp_save(self, step: int, **named: Any) -> Callable:
        saving = self.dcp.async_save(self.state, checkpoint_id=f"{self.folder}/dcp", no_dist=True, **named)
        return getattr(saving, "upload_completion", saving).result

    def dcp_pinned_save(self, step: int) -> Callable:
        if step == 1:
            staging, is_gpu = self.dcp.staging, self.device == "cuda"
            options = staging.StagingOptions(
                use_pinned_memory=is_gpu,
                use_shared_memory=False,
                use_async_staging=False,  # Or the tensors could not be changed yet.
                use_non_blocking_copy=is_gpu,
            )
            self.stager = staging.DefaultStager(options)
        return self.dcp_save(step, async_stager=self.stager)

    def warmfs_blocking_save(self, step: int) -> None:
        self.manager.save(step, self.state)

    def warmfs_save(self, step: int) -> Callable:
        self.manager.save(step, self.state, wait=False, rewind=True)
        return self.manager.wait

    def torch_load(self) -> Any:
        return self.torch.load(f"{self.folder}/state.pt", map_location=self.device)

    def safetensors_load(self) -> Any:
        return self.safetensors.load_file(f"{self.folder}/state.safetensors", device=self.device)

    def warmfs_load_safetensors(self) -> Any:
        name = f"{self.folder}/state.safetensors"
        return self.checkpoint.load_safetensors(name, framework="torch", device=self.device)

    def warmfs_restore(self) -> Any:
        return self.manager.restore(device=self.device)

    def warmfs_restore_into(self) -> Any:
        return self.manager.restore(into=self.state)

    def _prepare(self) -> None:
        warnings.simplefilter("ignore")
        names = "torch", "torch.distributed.checkpoint", "safetensors.torch", "warmfs.checkpoint"
        self.torch, self.dcp, self.safetensors, self.checkpoint = map(importlib.import_module, names)
        self.manager = self.checkpoint.CheckpointManager(f"{self.folder}/run", keep_last=1)
        counts = [self.size // 8] + [self.size // 8 // SMALL_TENSORS] * SMALL_TENSORS
        self.state = {str(at): self.torch.zeros(count, device=self.device) for at, count in enumerate(counts)}
        ready_memory(self.size)

    def _fill(self, value: int) -> None:
        for tensor in self.state.values():
            tensor.fill_(value)

    def _timed(self, work: Callable, *arguments: Any) -> tuple[Any, float]:
        synchronize = self.torch.get_device_module(self.device).synchronize
        synchronize()
        started = time.perf_counter()
        result = work(*arguments)
        synchronize()
        return result, time.perf_counter() - started


if __name__ == "__main__":
    print(*run(sys.argv[1], int(sys.argv[2])), sep="\n")
