"""The disk tier beside fsspec's three caches over s3fs."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

import requests

from tools.bench.data import MIB, SIZES
from tools.bench.disk_workloads import HIT_WAYS, OBJECT, READS
from tools.bench.memory import touch_memory
from tools.bench.tables import row, table

OBJECT_BYTES = SIZES[OBJECT]
PEERS = ("simplecache", "filecache", "blockcache")
COUNTS = (10_000, 100_000)
MOST_FETCHED, LEAST_WARM_SPEED, MOST_COLD_TIME = 1.1, 0.8, 2
MOST_GROWTH, MOST_GROWTH_OF_LONGEST = 1.25, 2  # With ten times the files. A single call is noisy.

Run = dict[str, float]


class DiskBench:
    def __init__(self, endpoint: str, folder: str, repeats: int, misses: list[str]) -> None:
        self._endpoint = endpoint
        self._folder = folder
        self._repeats = repeats
        self._misses = misses

    def sharing(self) -> None:
        table("8 processes, one cold object", "Client", "Fetched", "Seconds", "Wrong or failed")
        for workload in ("read()", "read(1 MiB)"):
            label = f"`{workload}`"

            def cold(client: str, workload: str = workload) -> Run:
                with _cache_folder() as cache:
                    return self._run(f"read:{workload}", client, cache, processes=8)

            for client, run in self._medians(cold, [*PEERS, "warmfs"], repeats=min(self._repeats, 3)).items():
                fetched = run["sent"] / OBJECT_BYTES
                failed = f"{run['all_failed']:.0f} of {8 * min(self._repeats, 3)}"
                row(
                    label if client == PEERS[0] else "",
                    client,
                    f"{fetched:.2f}x",
                    f"{run.get(workload, 0):.2f}",
                    failed,
                )
            if fetched > MOST_FETCHED:
                self._misses.append(f"8 processes fetched more than {MOST_FETCHED}x by {label}")

    def cold_and_warm(self) -> None:
        """Warm, warmfs waives freshness, as the peers do."""

        labels = {"local": "a local file", "warmfs-off": "warmfs, no `cache_dir`"}
        clients, stream = ["local", *PEERS, "warmfs"], "read(1 MiB)"

        def warm(client: str) -> Run:
            trusting = client.replace("warmfs", "warmfs-trusting")
            return self._run(f"read:{','.join(READS)}", trusting, caches[client])

        with contextlib.ExitStack() as cleanup:
            caches = {client: cleanup.enter_context(_cache_folder()) for client in clients}
            # Filling a folder takes seconds, so it is timed once.
            colds = {client: self._run(f"read:{stream}", client, caches[client]) for client in clients[1:]}
            os.sync()
            runs = self._medians(warm, clients, repeats=min(self._repeats, 3))
        colds["warmfs-off"] = self._run(f"read:{stream}", "warmfs-off", "")
        runs = {"local": runs["local"]} | {
            client: runs.get(client, {}) | {"cold": colds[client][stream]}
            for client in (*PEERS, "warmfs-off", "warmfs")
        }
        local, off, ours = runs["local"], runs["warmfs-off"], runs["warmfs"]
        table("One process", "Cold s", *(f"Warm `{way}`" for way in READS), "Warm CPU s", "Warm requests")
        for client, run in runs.items():
            cells = [""] * (len(READS) + 2)
            if run is not off:
                cells = [f"{run[way] * 1e3:.0f} ms, {local[way] / run[way]:.2f}x" for way in READS]
                cells += [f"{run['cpu']:.2f}", f"{run['requests']:.0f}"]
            row(labels.get(client, client), "" if run is local else f"{run['cold']:.2f}", *cells)
        for way in READS:
            if local[way] < LEAST_WARM_SPEED * ours[way]:
                self._misses.append(f"Warm, {way} has less than {LEAST_WARM_SPEED}x a local file's speed")
        if ours["cold"] > MOST_COLD_TIME * off["cold"]:
            self._misses.append(f"A cold stream takes more than {MOST_COLD_TIME}x as long as with no tier")

    def many_objects(self) -> None:
        self._hits()
        self._growth()

    def _hits(self) -> None:
        """Each is an object's first read in its process. The peers name their files alike, and share them."""
        with _cache_folder() as theirs, _cache_folder() as ours:
            self._run("fill:", "filecache", theirs)
            self._run("fill:", "warmfs", ours)
            os.sync()
            caches = {"simplecache": theirs, "filecache": theirs, "warmfs-trusting": ours}
            runs = self._medians(lambda client: self._run("hit:", client, caches[client]), list(caches))
        table("A hit of 4 kB, µs", *(f"`{way}`" for way in HIT_WAYS), "Requests")
        for client, run in runs.items():
            times = (f"{run[way] * 1e6:.0f}" for way in HIT_WAYS)
            row(client.removesuffix("-trusting"), *times, f"{run['requests']:.0f}")
        for way in HIT_WAYS:
            if runs["warmfs-trusting"][way] > min(run[way] for run in runs.values()):
                self._misses.append(f"A hit by {way} is slower than in one of fsspec's caches")

    def _growth(self) -> None:
        with contextlib.ExitStack() as cleanup:
            caches = {count: cleanup.enter_context(_cache_folder()) for count in COUNTS}
            for count, cache in caches.items():
                self._run(f"crowd:{count}", "warmfs", cache)
            os.sync()
            runs = self._medians(lambda count: self._run("evict:", "warmfs", caches[count]), list(caches))
        few, many = runs.values()
        table("A full folder", *(f"{count:,} files" for count in COUNTS), "Ratio")
        for field, label, scale in [
            ("start", "Opening and the first miss, ms", 1e3),
            ("mean", "A miss that evicts, ms", 1e3),
            ("longest", "The longest of those, ms", 1e3),
            ("memory", "Peak memory, MiB", 1 / MIB),
        ]:
            row(
                label,
                *(f"{run[field] * scale:.1f}" for run in (few, many)),
                f"{many[field] / few[field]:.2f}x",
            )
            most = MOST_GROWTH_OF_LONGEST if field == "longest" else MOST_GROWTH
            if many[field] > most * few[field]:
                self._misses.append(f"{label}: over {most}x as much with ten times the files")

    def _medians(self, run: Callable, keys: list, repeats: int = 0) -> dict:
        rounds = [[run(key) for key in keys] for _ in range(repeats or self._repeats)]
        return {
            key: {field: statistics.median(run[field] for run in runs) for field in runs[0]}
            | {"all_failed": sum(run["failed"] for run in runs)}
            for key, runs in zip(keys, zip(*rounds, strict=True), strict=True)
        }

    def _run(self, workload: str, client: str, cache: str, processes: int = 1) -> Run:
        """The slowest process's times. Peers that share a folder may fail, which is counted; we may not."""
        command = [
            sys.executable,
            "-m",
            "tools.bench.disk_workloads",
            workload,
            client,
            self._endpoint,
            self._folder,
            cache,
        ]
        may_fail = processes > 1 and client in PEERS
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL if may_fail else None,
        }
        with contextlib.ExitStack() as cleanup:
            running = [
                cleanup.enter_context(subprocess.Popen(command, bufsize=0, **pipes)) for _ in range(processes)
            ]
            for stage in ("ready", "done"):
                for process in running:
                    process.stdout.readline()
                if stage == "ready" and workload.startswith("read:"):
                    touch_memory((processes + 1 if "read()" in workload else 2) * OBJECT_BYTES)
                report = requests.get(f"{self._endpoint}/report").json()
                for process in running:
                    with contextlib.suppress(BrokenPipeError):
                        process.stdin.write(b"\n")
            results = [json.loads(process.stdout.read() or "{}") for process in running]
        failed = sum(not result.pop("is_right", False) for result in results)
        if failed and not may_fail:
            sys.exit(f"{workload} on {client} failed, or read the wrong bytes")
        fields = {field for result in results for field in result}
        slowest = {field: max(result.get(field, 0) for result in results) for field in fields}
        return slowest | {"failed": failed, "sent": report["sent"], "requests": report["requests"]}


@contextlib.contextmanager
def _cache_folder() -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="warmfs-bench-cache-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder)
