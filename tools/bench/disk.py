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

from tools.bench.memory import touch_memory
from tools.bench.tables import row, table

MIB = 2**20
OBJECT_BYTES = 512 * MIB
PEERS = ("simplecache", "filecache", "blockcache")
WORK = {"whole": "`read()`", "stream": "`read(1 MiB)`"}
COUNTS = (10_000, 100_000)
MOST_FETCHED, LEAST_WARM_SPEED, MOST_COLD_TIME, MOST_GROWTH = 1.1, 0.5, 2, 1.25

Run = dict[str, float]


class DiskBench:
    def __init__(self, endpoint: str, folder: str, repeats: int, misses: list[str]) -> None:
        self._endpoint = endpoint
        self._folder = folder
        self._repeats = repeats
        self._misses = misses

    def sharing(self) -> None:
        table("8 processes, one cold object", "Client", "Fetched", "Seconds", "Wrong or failed")
        for workload, label in WORK.items():

            def cold(client: str, workload: str = workload) -> Run:
                with _cache_folder() as cache:
                    return self._run(workload, client, cache, processes=8)

            for client, run in self._medians(cold, [*PEERS, "warmfs"], repeats=min(self._repeats, 3)).items():
                fetched = run["sent"] / OBJECT_BYTES
                failed = f"{run['all_failed']:.0f} of {8 * min(self._repeats, 3)}"
                row(
                    label if client == PEERS[0] else "",
                    client,
                    f"{fetched:.2f}x",
                    f"{run['seconds']:.2f}",
                    failed,
                )
            if fetched > MOST_FETCHED:
                self._misses.append(f"8 processes fetched more than {MOST_FETCHED}x by {label}")

    def cold_and_warm(self) -> None:
        table("One process", "Client", "Cold s", "Warm s", "Warm speed", "Warm requests", "Warm MiB fetched")
        labels = {
            "local": "a local file",
            **{peer: peer for peer in PEERS},
            "warmfs-off": "warmfs, no `cache_dir`",
            "warmfs": "warmfs",
        }
        for workload, label in WORK.items():

            def twice(client: str, workload: str = workload) -> Run:
                with _cache_folder() as cache:
                    cold = self._run(workload, client, cache)
                    os.sync()
                    return self._run(workload, client, cache) | {"cold": cold["seconds"]}

            runs = self._medians(twice, list(labels))
            local, off, ours = runs["local"], runs["warmfs-off"], runs["warmfs"]
            for client, run in runs.items():
                warm = [
                    f"{run['seconds']:.3f}",
                    f"{local['seconds'] / run['seconds']:.2f}x",
                    f"{run['requests']:.0f}",
                    f"{run['sent'] / MIB:.0f}",
                ]
                cold = "" if run is local else f"{run['cold']:.2f}"
                row(label if run is local else "", labels[client], cold, *([""] * 4 if run is off else warm))
            # A local stream that drops its bytes is a bare memory copy: shown, but not a target.
            if workload == "whole" and local["seconds"] < LEAST_WARM_SPEED * ours["seconds"]:
                self._misses.append(f"Warm, {label} has less than {LEAST_WARM_SPEED}x a local file's speed")
            if ours["cold"] > MOST_COLD_TIME * off["cold"]:
                self._misses.append(
                    f"Cold, {label} takes more than {MOST_COLD_TIME}x as long as with no tier"
                )

    def many_objects(self) -> None:
        """The peers share a folder: they name their files alike, and simplecache reads no index."""
        clients = {peer: peer for peer in PEERS} | {"warmfs-trusting": "warmfs"}
        with contextlib.ExitStack() as cleanup:
            caches = {}
            for count in COUNTS:
                theirs, ours = (cleanup.enter_context(_cache_folder()) for _ in range(2))
                self._run(f"fill:{count}", "filecache", theirs)
                self._run(f"fill:{count}", "warmfs", ours)
                caches |= {(client, count): theirs if client in PEERS else ours for client in clients}
            os.sync()
            runs = self._medians(lambda key: self._run(f"hit:{key[1]}", key[0], caches[key]), list(caches))
        titles = [f"{kind}, {count:,}" for kind in ("Start-up ms", "Hit µs") for count in COUNTS]
        table("Cached objects", *titles, "Requests")
        for client, label in clients.items():
            few, many = (runs[client, count] for count in COUNTS)
            starts, hits = (
                [f"{run[field] * scale:.0f}" for run in (few, many)]
                for field, scale in [("start", 1e3), ("hit", 1e6)]
            )
            row(label, *starts, *hits, f"{many['requests']:.0f}")
        if any(many[field] > MOST_GROWTH * few[field] for field in ("start", "hit")):
            self._misses.append(
                f"Start-up or a hit costs over {MOST_GROWTH}x as much with ten times the objects"
            )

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
                if stage == "ready":
                    touch_memory((processes + 2) * OBJECT_BYTES)
                report = requests.get(f"{self._endpoint}/report").json()
                for process in running:
                    with contextlib.suppress(BrokenPipeError):
                        process.stdin.write(b"\n")
            results = [json.loads(process.stdout.read() or "{}") for process in running]
        failed = sum(not result.pop("is_right", False) for result in results)
        if failed and not may_fail:
            sys.exit(f"{workload} on {client} failed, or read the wrong bytes")
        fields = {field for result in results for field in result} | {"seconds"}
        slowest = {field: max(result.get(field, 0) for result in results) for field in fields}
        return slowest | {"failed": failed, "sent": report["sent"], "requests": report["requests"]}


@contextlib.contextmanager
def _cache_folder() -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="warmfs-bench-cache-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder)
