"""One timed run in a fresh process: python -m tools.bench.workloads WORKLOAD PROTOCOL OPTIONS FOLDER

Imports and making the client are not timed. Each workload returns a check, to run after the clock stops.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import fastcrc
import fsspec
import requests

from tools.bench.memory import peak_memory

MIB = 2**20
OBJECT_BYTES = 512 * MIB

Check = Callable[[], bool]
crc = fastcrc.crc32.iscsi


def make_data(folder: Path) -> None:
    import torch

    generator = random.Random(0)
    for name, size in [("object", OBJECT_BYTES), ("half", OBJECT_BYTES // 2)]:
        with open(folder / name, "wb") as file:
            file.writelines(generator.randbytes(MIB) for _ in range(size // MIB))
    (folder / "tiny").write_bytes(b"tiny")
    (folder / "small").write_bytes(generator.randbytes(4000))
    # 384 MiB in the shapes of a transformer: an embedding, then layers of matrices and small vectors.
    torch.manual_seed(0)
    shapes = [(24576, 1024)] + [(3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096), (1024,), (4096,)] * 6
    torch.save({f"tensor{index}": torch.rand(shape) for index, shape in enumerate(shapes)}, folder / "model")


def was_uploaded(report: dict, period: bytes, size: int) -> bool:
    """Whether the parts in the origin's report were `size` bytes of `period`, repeated."""
    offset = 0
    for _, (length, checksum) in report["parts"]:
        expected, end = 0, offset + length
        while offset < end:
            piece = memoryview(period)[offset % len(period) :][: end - offset]
            expected, offset = crc(piece, expected), offset + len(piece)
        if expected != checksum:
            return False
    return offset == size


class Workloads:
    def __init__(self, fs: fsspec.AbstractFileSystem, folder: Path, endpoint: str) -> None:
        self.fs = fs
        self.endpoint = endpoint
        self.root = f"{endpoint}/bench" if "http" in fs.protocol else "bench"
        self.folder = folder
        self.chunk = random.Random(1).randbytes(4 * MIB)
        self.report: dict = {}

    def whole_read(self, name: str = "object") -> Check:
        data = self.fs.cat_file(f"{self.root}/{name}")
        return lambda: data == self.stored(name)

    def half_read(self) -> Check:
        return self.whole_read("half")

    def streamed_read(self, repeats: int = 1) -> Check:
        checksum = 0
        with self.fs.open(f"{self.root}/object.x{repeats}", "rb") as file:
            while data := file.read(MIB):
                checksum = crc(data, checksum)

        def check() -> bool:
            expected, stored = 0, self.stored()
            for _ in range(repeats):
                expected = crc(stored, expected)
            return checksum == expected

        return check

    def long_read(self) -> Check:
        return self.streamed_read(repeats=8)

    def streamed_write(self, size: int = OBJECT_BYTES) -> Check:
        with self.fs.open("bench/written", "wb") as file:
            for _ in range(size // len(self.chunk)):
                file.write(self.chunk)
        return lambda: was_uploaded(self.report, self.chunk, size)

    def long_write(self) -> Check:
        return self.streamed_write(8 * OBJECT_BYTES)

    def long_copy(self) -> Check:
        import warmfs

        options = self.fs.storage_options
        source, cache = f"{self.endpoint}/bench/object.x8", {"cache_bytes": options["cache_bytes"]}
        warmfs.copy(source, "s3://bench/written", source_options=cache, target_options=options)
        return lambda: was_uploaded(self.report, self.stored(), 8 * OBJECT_BYTES)

    def torch_load(self) -> Check:
        torch = sys.modules["torch"]
        with self.fs.open("bench/model", "rb") as file:
            state = torch.load(file)

        def check() -> bool:
            expected = torch.load(self.folder / "model")
            return state.keys() == expected.keys() and all(
                state[key].equal(expected[key]) for key in expected
            )

        return check

    def random_reads(self) -> Check:
        offsets = random.Random(2).sample(range(OBJECT_BYTES - 4096), 50)
        found = []
        with self.fs.open("bench/object", "rb") as file:
            for offset in offsets:
                file.seek(offset)
                found.append(file.read(4096))

        def check() -> bool:
            stored = self.stored()
            return found == [stored[offset : offset + 4096] for offset in offsets]

        return check

    def stored(self, name: str = "object") -> bytes:
        return (self.folder / name).read_bytes()


def main(workload: str, protocol: str, options_json: str, folder: str) -> None:
    options = json.loads(options_json)
    if workload == "torch_load":
        import torch  # noqa: F401
    endpoint = options.pop("endpoint_url") if "http" in protocol else options["endpoint_url"]
    workloads = Workloads(fsspec.filesystem(protocol, **options), Path(folder), endpoint)
    workloads.fs.cat_file(f"{workloads.root}/tiny")
    requests.get(f"{endpoint}/report")
    memory, cpu, started = peak_memory(), time.process_time(), time.perf_counter()
    check = getattr(workloads, workload)()
    result = {
        "seconds": time.perf_counter() - started,
        "cpu": time.process_time() - cpu,
        "growth": peak_memory() - memory,
    }
    report = workloads.report = requests.get(f"{endpoint}/report").json()
    if not check():
        sys.exit(f"{workload} on {protocol} moved the wrong bytes")
    print(
        json.dumps(
            result | {"requests": report["requests"], "sent": report["sent"], "origin_cpu": report["cpu"]}
        )
    )


if __name__ == "__main__":
    make_data(Path(sys.argv[1])) if len(sys.argv) == 2 else main(*sys.argv[1:])
