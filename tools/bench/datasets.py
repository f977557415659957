"""Epochs over many small files: cold beside s3torchconnector's datasets, and warm beside the local disk."""

import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tools.bench import origin
from tools.bench.sites import Site, crc
from tools.bench.tables import row, table

FILES, FILE_BYTES, BATCH = 20_000, 100 * 1024, 64
ALL, FEW = "sample", "sample000"  # Reading one at a time, all would take five minutes.
LEAST_COLD, LEAST_WARM = 3, 0.8
THREADS = {"threads": 128, "batch": 256, "gigabits": 100}
STYLES = ("map", "iterable")
SAMPLES = {False: "Workers return a checksum", True: "Workers return the bytes"}

Run = dict[str, float]


def run(repeats: int) -> list[str]:
    """Prints the tables, and returns the targets that were missed."""
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as scratch:
        (folder := Path(scratch, "files")).mkdir()
        write_files(folder, FILES)
        with origin.running(folder) as endpoint:
            bench = DatasetBench(Site("origin", endpoint), folder, repeats)
            return [*bench.cold(), *bench.warm()]


def write_files(folder: Path, count: int) -> None:
    noise, sums = random.Random(0).randbytes(FILE_BYTES + count), dict.fromkeys([ALL, FEW], 0)
    for number in range(count):
        name, data = f"{ALL}{number * 5:06}", noise[number : number + FILE_BYTES]
        (folder / name).write_bytes(data)
        for prefix in filter(name.startswith, sums):
            sums[prefix] += crc(data)
    for prefix, total in sums.items():
        (folder / f"sum-{prefix}").write_text(str(total))
    os.sync()


class DatasetBench:
    def __init__(self, site: Site, folder: Path, repeats: int) -> None:
        self._site = site
        self._folder = folder
        self._repeats = repeats
        self._cache, self._kept = folder.with_name("cache"), folder.with_name("snapshot")
        # Importing PyTorch for each run would take longer than many of the runs.
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["tools.bench.dataset_workloads"])

    def cold(self) -> Iterator[str]:
        """Its datasets fetch one file at a time whatever their settings, so threads of ours help it too."""
        theirs = {style: {"client": "connector", "style": style} for style in STYLES}
        plain = {f"s3torchconnector, {style}": job | {"prefix": FEW} for style, job in theirs.items()}
        helped = {f"s3torchconnector, {style}, with threads": job | THREADS for style, job in theirs.items()}
        ours = {f"warmfs, {style}": {"client": "ours", "style": style} for style in STYLES}
        ours["warmfs, map, filling a disk cache"] = ours["warmfs, map"] | {"cache": str(self._cache)}
        runs = self._medians(plain | helped | ours, min(self._repeats, 2))  # A round takes a minute.
        bests = [max(runs[label]["speed"] for label in peers) for peers in (plain, helped)]
        titles = "Samples a second", "CPU µs a sample", "Times its best", "Times its best with threads"
        table(f"A cold epoch of {FILES:,} files of {FILE_BYTES // 1024} KiB, 2 workers", *titles)
        for label, run in runs.items():
            row(label, *_costs(run), *(f"{run['speed'] / best:.2f}x" for best in bests))
            if label in ours and run["speed"] < LEAST_COLD * bests[0]:
                yield f"Cold, {label} has less than {LEAST_COLD}x the speed of s3torchconnector"

    def warm(self) -> Iterator[str]:
        """Each epoch is a new process, which has only the disk cache and the saved snapshot."""
        cached = {"client": "ours", "cache": str(self._cache), "kept": str(self._kept)}
        self.once(cached | {"style": "map"})  # It lists the files, and saves the snapshot.
        os.sync()
        table("A warm epoch", "Client", "Samples a second", "CPU µs a sample", "Times local", "Requests")
        for is_delivered, title in SAMPLES.items():
            jobs = {"local files": {"client": "local"}} | {
                f"warmfs, {s}": cached | {"style": s} for s in STYLES
            }
            jobs = {label: job | {"is_delivered": is_delivered} for label, job in jobs.items()}
            runs = self._medians(jobs, min(self._repeats, 3))
            for label, run in runs.items():
                ratio = run["speed"] / runs["local files"]["speed"]
                row(
                    title * (label == "local files"),
                    label,
                    *_costs(run),
                    f"{ratio:.2f}x",
                    f"{run['requests']:.0f}",
                )
                if ratio < LEAST_WARM or run["requests"]:
                    yield f"{title}: warm, {label} has under {LEAST_WARM}x the local speed, or asks the store"

    def once(self, job: dict) -> Run:
        """Without a saved snapshot it is cold."""
        usual = {"site": self._site, "folder": str(self._folder), "prefix": ALL, "batch": BATCH}
        usual |= {"threads": 0, "gigabits": 10}
        job = usual | {"is_delivered": False, "cache": None, "kept": None, "touched": 2**28} | job
        if job["cache"] and not job["kept"]:
            shutil.rmtree(job["cache"], ignore_errors=True)
            job["touched"] += FILES * FILE_BYTES
        with ProcessPoolExecutor(1, self._processes) as process:
            return process.submit(_measure, job).result()

    def _medians(self, jobs: dict[str, dict], repeats: int) -> dict[str, Run]:
        rounds = [[self.once(job) for job in jobs.values()] for _ in range(repeats)]
        return {
            label: {field: statistics.median(run[field] for run in runs) for field in runs[0]}
            for label, runs in zip(jobs, zip(*rounds, strict=True), strict=True)
        }


def _measure(job: dict) -> Run:
    from tools.bench.dataset_workloads import measure

    return measure(job)


def _costs(run: Run) -> tuple[str, str]:
    return f"{run['speed']:,.0f}", f"{run['cpu'] * 1e6:,.0f}"
