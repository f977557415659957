"""Each job at a usual size and at ten times it, once each. Neither time nor memory may outgrow the job."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.bench import origin
from tools.bench.catalogue import PER_FOLDER
from tools.bench.programs import running_module
from tools.bench.scale_workloads import PERIOD
from tools.bench.tables import row, table
from warmfs.options import Options

KIB, MIB = 2**10, 2**20
FACTOR = 10
MOST_RATIO = 1.5 * FACTOR  # Single runs are noisy, and a quadratic cost would give 100.
OBJECTS, OPEN_FILES, STREAMS, MIB_PER_STREAM, STREAMED_MIB = 20_000, 100, 32, 6, 1024
STEP = 256 * KIB  # Less than a block, so that a block evicted too soon is fetched again.
DEFAULT_CACHE = 512 * MIB
MOST_IN_PARTS = (256 + 16) * MIB  # Those in flight, and the one being filled.
SPARE, PER_OPEN_FILE = 24 * MIB, 8 * KIB  # Memory beyond the cache: threads and sockets, and each file's.
MOST_FETCHED, LEAST_SPEED = 1.05, 4
LAYOUTS = {"flat": "one folder", "nested": f"folders of {PER_FOLDER}", "marked": "folders with markers"}

Run = dict[str, float]


def run() -> list[str]:
    """Prints the tables, and returns the targets that were missed."""
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as folder:
        Path(folder, "period").write_bytes(PERIOD)
        with origin.running(folder) as endpoint:
            bench = ScaleBench(endpoint)
            bench.objects()
            bench.open_files()
            bench.interleaved()
            bench.streamed()
    return bench.misses


class ScaleBench:
    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self.misses: list[str] = []

    def objects(self) -> None:
        _table(f"{OBJECTS:,} / {FACTOR * OBJECTS:,} objects, no link")
        for layout, title in LAYOUTS.items():
            patterns = {"flat": ["*.bin"], "nested": ["*/*.bin"], "marked": ["**/*.bin"]}[layout]
            jobs = [
                ("ls", {}),
                ("find", {}),
                ("walk", {}),
                *(("glob", {"pattern": each}) for each in patterns),
                ("rm", {}),
            ]
            runs = []
            for count in _sizes(OBJECTS):
                with running_module("tools.bench.catalogue", f"{layout}:{count}") as endpoint:
                    runs.append(
                        [_run(endpoint, job, layout=layout, count=count, **more) for job, more in jobs]
                    )
            for (job, more), small, large in zip(jobs, *runs, strict=True):
                self._compare(f"`{' '.join([job, *more.values()])}`, {title}", small, large)

    def open_files(self) -> None:
        cache, mebibytes = 16 * MIB, 4
        _table(f"{OPEN_FILES} / {FACTOR * OPEN_FILES:,} open files of {mebibytes} MiB, no link")
        label = f"`read({STEP // KIB} KiB)` in turn, cache of {cache // MIB} MiB"
        runs = [
            self._read(cache, files=files, mebibytes=mebibytes, step=STEP, bucket="near")
            for files in _sizes(OPEN_FILES)
        ]
        self._compare(label, *runs)
        for files, run in zip(_sizes(OPEN_FILES), runs, strict=True):
            self._limit_memory(label, run, cache + SPARE + files * PER_OPEN_FILE)
            self._limit_fetched(label, run, files * (mebibytes + 1))  # Opening fetches a block.

    def interleaved(self) -> None:
        sizes = _sizes(MIB_PER_STREAM)
        _table(f"{STREAMS} streams of {sizes[0]} / {sizes[1]} MiB, `read({STEP // KIB} KiB)`", "Speed")
        for threads, title in [(1, "One thread"), (STREAMS, f"{STREAMS} threads")]:
            # The speed without read-ahead: each stream waits for one block after another.
            plain = self._read(0, files=STREAMS, mebibytes=sizes[0], step=MIB, threads=threads)
            for cache in (DEFAULT_CACHE, 64 * MIB):
                label = f"{title}, cache of {cache // MIB} MiB"
                runs = [
                    self._read(cache, files=STREAMS, mebibytes=size, step=STEP, threads=threads)
                    for size in sizes
                ]
                speed = FACTOR * plain["seconds"] / runs[1]["seconds"]
                self._compare(label, *runs, f"{speed:.1f}x")
                for size, run in zip(sizes, runs, strict=True):
                    self._limit_memory(label, run, cache + SPARE + threads * 2 * STEP)
                    self._limit_fetched(label, run, STREAMS * size)
                    # One opens a stream, and one brings the few bytes past its last whole block.
                    if run["requests"] > MOST_FETCHED * STREAMS * (size * MIB / Options().block_size + 2):
                        self.misses.append(f"{label}: more than one request a block")
                # So many threads keep the link busy without read-ahead.
                if threads == 1 and speed < LEAST_SPEED:
                    self.misses.append(f"{label}: less than {LEAST_SPEED}x as fast as with no read-ahead")

    def streamed(self) -> None:
        sizes = _sizes(STREAMED_MIB)
        _table(f"{sizes[0] / 1024:g} / {sizes[1] / 1024:g} GiB")
        reads = [self._read(DEFAULT_CACHE, files=1, mebibytes=size, step=MIB) for size in sizes]
        self._compare("`read(1 MiB)`", *reads)
        for size, run in zip(sizes, reads, strict=True):
            self._limit_memory("`read(1 MiB)`", run, DEFAULT_CACHE + SPARE)
            self._limit_fetched("`read(1 MiB)`", run, size)
        writes = [_run(self._endpoint, "write", mebibytes=size) for size in sizes]
        self._compare("`write(4 MiB)`", *writes)
        for run in writes:
            self._limit_memory("`write(4 MiB)`", run, MOST_IN_PARTS + SPARE)

    def _read(self, cache: int, **arguments: object) -> Run:
        return _run(self._endpoint, "read", {"cache_bytes": cache}, **arguments)

    def _compare(self, label: str, small: Run, large: Run, *more: str) -> None:
        cells = []
        # Below these floors a figure is mostly noise.
        for field, name, unit, floor in [
            ("seconds", "time", 1, 0.05),
            ("cpu", "CPU time", 1, 0.05),
            ("growth", "memory", MIB, 2),
        ]:
            usual, tenfold = small[field] / unit, large[field] / unit
            ratio, digits = tenfold / max(usual, floor), 2 if unit == 1 else 0
            cells.append(f"{usual:.{digits}f} / {tenfold:.{digits}f} ({ratio:.1f}x)")
            if ratio > MOST_RATIO:
                self.misses.append(f"{label}: {FACTOR} times the job takes {ratio:.0f} times the {name}")
        for field, unit, digits in [("requests", 1, 0), ("sent", MIB, 0), ("origin_cpu", 1, 2)]:
            cells.append(" / ".join(f"{run[field] / unit:,.{digits}f}" for run in (small, large)))
        row(label, *cells, *more)

    def _limit_memory(self, label: str, run: Run, most: int) -> None:
        if run["growth"] > most:
            self.misses.append(f"{label}: the process grew by more than {most // MIB} MiB")

    def _limit_fetched(self, label: str, run: Run, mebibytes: int) -> None:
        if run["sent"] > MOST_FETCHED * mebibytes * MIB:
            self.misses.append(f"{label}: {run['sent'] / MIB:.0f} MiB fetched where {mebibytes} would do")


def _sizes(usual: int) -> tuple[int, int]:
    return usual, FACTOR * usual


def _table(title: str, *more: str) -> None:
    table(title, "Seconds", "CPU s", "MiB grown", "Requests", "MiB fetched", "Origin CPU s", *more)


def _run(endpoint: str, workload: str, options: dict | None = None, **arguments: object) -> Run:
    command = [sys.executable, "-m", "tools.bench.scale_workloads", workload, json.dumps(arguments)]
    command.append(json.dumps({"endpoint_url": endpoint} | (options or {})))
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
