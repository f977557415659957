"""One timed run in a fresh process: python -m tools.bench.workloads JOB

Each workload readies what it needs, does its work under `self.timed()`, and then says whether the bytes were
right. Imports, making the client and its first small request are not timed.
"""

import contextlib
import filecmp
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tools.bench.clients import CLIENTS
from tools.bench.data import COLUMNS, MIB, PIECES
from tools.bench.sites import Site, was_uploaded
from tools.bench.timing import Clock
from warmfs.runtime import hashing

READ_BYTES, COLD_READS = 4096, 50
CHOSEN_COLUMNS = [COLUMNS[3], COLUMNS[14]]  # Apart, so that no two chunks can share a request for free.
LONG_REPEATS = 8
WRITTEN = "written_"  # Precedes the name of whatever is uploaded.
_LINGER_SECONDS = 2.5  # Over two round trips of the distant link.


class Workloads:
    def __init__(self, client: Any, site: Site, folder: Path, clock: Clock) -> None:
        self.client = client
        self.site = site
        self.folder = folder
        self.clock = clock
        self.timed = clock.timed

    def cat(self, name: str) -> bool:
        with self.timed(self.size(name)):
            data = self.client.cat(name)
        with open(self.folder / name, "rb") as stored:
            view = memoryview(data)
            pieces = (view[offset : offset + MIB].tobytes() for offset in range(0, len(view), MIB))
            return all(piece == stored.read(MIB) for piece in pieces) and not stored.read(1)

    def get_file(self, name: str) -> bool:
        """No client syncs the file."""
        with local_target() as path:
            with self.timed(self.size(name)):
                self.client.get_file(name, str(path))
            return filecmp.cmp(path, self.folder / name, shallow=False)

    def cat_many(self, _: str) -> bool:
        return self.fetches_pieces(self.client.cat_many)

    def await_many(self, _: str) -> bool:
        return self.fetches_pieces(self.client.await_many)

    def fetches_pieces(self, fetch: Callable[[list[str]], list]) -> bool:
        with self.timed(sum(map(self.size, PIECES))):
            found = fetch(PIECES)
        return list(map(bytes, found)) == list(map(self.stored, PIECES))

    def pipe_many(self, _: str) -> bool:
        objects = {WRITTEN + name: self.stored(name) for name in PIECES}
        with self.timed(sum(map(len, objects.values()))):
            self.client.pipe_many(objects)
        return self.site.holds(objects, self.clock.report)

    def first_read(self, name: str) -> bool:
        """The file stays open a while, so that any reading ahead that this sets off is counted."""
        with contextlib.ExitStack() as cleanup, self.timed(MIB, _LINGER_SECONDS):
            found = cleanup.enter_context(self.client.open(name)).read(MIB)
        with open(self.folder / name, "rb") as stored:
            return found == stored.read(MIB)

    def read(self, name: str, repeats: int = 1) -> bool:
        """Keeping the pieces would swamp time and memory, so the loop uses each: it takes its CRC32C."""
        key = name if repeats == 1 else f"{name}.x{repeats}"
        with self.timed(self.size(name) * repeats), self.client.open(key) as file:
            found = _checksum(file)
        expected = 0
        for _ in range(repeats):
            with open(self.folder / name, "rb") as stored:
                expected = _checksum(stored, expected)
        return found == expected

    def long_read(self, name: str) -> bool:
        return self.read(name, LONG_REPEATS)

    def write(self, name: str) -> bool:
        chunks = self.chunks(name)
        with self.timed(self.size(name)), self.client.create(WRITTEN + name) as file:
            for chunk in chunks:
                file.write(chunk)
        chunks.clear()
        return self.site.holds({WRITTEN + name: self.stored(name)}, self.clock.report)

    def long_write(self, name: str) -> bool:
        chunks, size = self.chunks(name), self.size(name) * LONG_REPEATS
        with self.timed(size), self.client.create(WRITTEN + name) as file:
            for chunk in chunks * LONG_REPEATS:
                file.write(chunk)
        return was_uploaded(self.clock.report, WRITTEN + name, self.stored(name), size)

    def long_copy(self, name: str) -> bool:
        import warmfs

        options, size = self.client.fs.storage_options, self.size(name) * LONG_REPEATS
        source = f"{self.site.endpoint}/{self.site.root}/{name}.x{LONG_REPEATS}"
        target = f"s3://{self.site.root}/{WRITTEN}{name}"
        cache = {"cache_bytes": options["cache_bytes"]}
        with self.timed(size):
            warmfs.copy(source, target, source_options=cache, target_options=options)
        return was_uploaded(self.clock.report, WRITTEN + name, self.stored(name), size)

    def torch_load(self, name: str) -> bool:
        import torch

        expected = torch.load(self.folder / name, mmap=True)  # First, for the imports that loading makes.
        with self.timed(self.size(name)), self.client.open(name) as file:
            state = torch.load(file)
        return state.keys() == expected.keys() and all(state[key].equal(expected[key]) for key in expected)

    def parquet_scan(self, name: str) -> bool:
        """pyarrow's fastest way: one open, and every column chunk asked for at once."""
        import pyarrow.dataset

        scan = pyarrow.dataset.ParquetFragmentScanOptions(cache_options=pyarrow.CacheOptions(lazy=False))
        parquet = pyarrow.dataset.ParquetFileFormat(default_fragment_scan_options=scan)
        return self.reads_columns(
            name,
            lambda path, columns, filesystem: parquet.make_fragment(path, filesystem).to_table(
                columns=columns
            ),
        )

    def parquet_table(self, name: str) -> bool:
        import pyarrow.parquet

        return self.reads_columns(name, pyarrow.parquet.read_table)

    def parquet_file(self, name: str) -> bool:
        import pyarrow.parquet

        def read(path: str, columns: list[str], filesystem: Any) -> Any:
            return pyarrow.parquet.ParquetFile(path, filesystem=filesystem, pre_buffer=True).read(columns)

        return self.reads_columns(name, read)

    def parquet_frame(self, name: str) -> bool:
        import pandas

        expected = pandas.read_parquet(self.folder / name, columns=CHOSEN_COLUMNS)  # Likewise first.
        filesystem = self.client.arrow_filesystem()
        with self.timed(int(expected.memory_usage().sum())):
            frame = pandas.read_parquet(self.client.path(name), columns=CHOSEN_COLUMNS, filesystem=filesystem)
        return frame.equals(expected)

    def reads_columns(self, name: str, read: Callable[..., Any]) -> bool:
        import pyarrow.parquet

        expected = pyarrow.parquet.read_table(self.folder / name, columns=CHOSEN_COLUMNS)  # Likewise first.
        filesystem = self.client.arrow_filesystem()
        with self.timed(expected.nbytes):
            table = read(self.client.path(name), columns=CHOSEN_COLUMNS, filesystem=filesystem)
        return table.equals(expected)

    def warm_reads(self, name: str) -> bool:
        """Any use of the bytes would rival the read itself, so the same reads are repeated to check them."""
        offsets = self.offsets(name, 100_000)
        with self.client.open(name) as file:
            _checksum(file)
        with self.client.open(name) as file:
            with self.timed(len(offsets) * READ_BYTES):
                for offset in offsets:
                    file.seek(offset)
                    file.read(READ_BYTES)
            return self.are_stored_at(name, offsets, _read_at(file, offsets))

    def cold_reads(self, name: str) -> bool:
        """Aligned, so that none spans two blocks."""
        offsets = [offset - offset % READ_BYTES for offset in self.offsets(name, COLD_READS)]
        with self.client.open(name) as file, self.timed(COLD_READS * READ_BYTES):
            found = list(_read_at(file, offsets))
        return self.are_stored_at(name, offsets, found)

    def offsets(self, name: str, count: int) -> list[int]:
        return random.Random(2).sample(range(self.size(name) - READ_BYTES), count)

    def are_stored_at(self, name: str, offsets: list[int], found: Iterable[bytes]) -> bool:
        with open(self.folder / name, "rb") as stored:
            return all(ours == theirs for ours, theirs in zip(found, _read_at(stored, offsets), strict=True))

    def chunks(self, name: str) -> list[bytes]:
        with open(self.folder / name, "rb") as file:
            return list(iter(lambda: file.read(4 * MIB), b""))

    def size(self, name: str) -> int:
        return (self.folder / name).stat().st_size

    def stored(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()


@contextlib.contextmanager
def local_target() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as folder:
        yield Path(folder, "target")


def _checksum(file: BinaryIO, checksum: int = 0) -> int:
    """The engine's CRC keeps the GIL. Beside a busy thread, taking that back would cost 5 ms a read."""
    while len(data := file.read(MIB)):
        checksum = hashing.crc("crc32c", memoryview(data), before=checksum)
    return checksum


def _read_at(file: BinaryIO, offsets: list[int]) -> Iterator[bytes]:
    for offset in offsets:
        file.seek(offset)
        yield file.read(READ_BYTES)


def main(
    workload: str, data: str, is_busy: bool, client: str, settings: dict, site: list, folder: str, seed: int
) -> None:
    place = Site(*site)
    with contextlib.closing(CLIENTS[client](place, **settings)) as entrant:
        clock = Clock(place, seed, is_busy, entrant.counts)
        entrant.cat("tiny")
        if not getattr(Workloads(entrant, place, Path(folder), clock), workload)(data):
            sys.exit(f"{workload} on {client} moved the wrong bytes")
    print(json.dumps(clock.result), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
