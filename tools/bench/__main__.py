"""Runs each workload cold, in fresh processes that take turns, and prints medians as Markdown."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version

from tools.bench import checkpoints, eviction, origin, scale
from tools.bench.disk import DiskBench
from tools.bench.tables import row, table
from tools.isolation import isolate

MIB = 2**20
SPEED_TARGET = 4
UNTARGETED = {"half_read"}  # Shows what keeping a copy costs; the larger read passes the cache by.

SECTIONS = ["speed", "memory", "sharing", "disk", "disk_scale", "eviction", "scale", "checkpoints"]
WITH_OWN_DATA = {"scale", "checkpoints"}
SPEED = {
    "whole_read": "`cat_file`, 512 MiB",
    "half_read": "`cat_file`, 256 MiB, kept in the cache",
    "streamed_read": "`read(1 MiB)` through 512 MiB",
    "streamed_write": "`write(4 MiB)` through 512 MiB",
    "torch_load": "`torch.load`, 384 MiB",
}
OVER_HTTP = ("whole_read", "streamed_read")
# With the most growth allowed: 48 MiB beyond the cache, the parts in flight, or both.
MEMORY = {
    "long_read": ("`read(1 MiB)` through 4 GiB", 112 * MIB),
    "long_write": ("`write(4 MiB)` through 4 GiB", 112 * MIB),
    "long_copy": ("`warmfs.copy` of 4 GiB from HTTP to S3", 176 * MIB),
}
SWEEPS = {
    "cache_block_size": (["256KiB", "1MiB", "4MiB"], ["streamed_read", "torch_load", "random_reads"]),
    "max_concurrency": ([8, 16, 32, 64], ["whole_read", "streamed_read", "streamed_write"]),
}


class Bench:
    def __init__(self, endpoint: str, folder: str, repeats: int) -> None:
        self.endpoint = endpoint
        self.folder = folder
        self.repeats = repeats
        self.misses: list[str] = []
        self._disk = DiskBench(endpoint, folder, repeats, self.misses)

    def measure(self, workload: str, *clients: tuple[str, dict]) -> list[dict[str, float]]:
        rounds = [[self._run(workload, *client) for client in clients] for _ in range(self.repeats)]
        return [
            {field: statistics.median(run[field] for run in runs) for field in runs[0]}
            | {"most_growth": max(run["growth"] for run in runs)}
            for runs in zip(*rounds, strict=True)
        ]

    def speed(self) -> None:
        table(
            "Work",
            "Client",
            "Seconds",
            "Speed",
            "Requests",
            "MiB fetched",
            "CPU s",
            "Origin CPU s",
            "MiB grown",
        )
        rows = [(workload, label, "s3", "s3fs") for workload, label in SPEED.items()]
        rows += [(workload, f"{SPEED[workload]}, plain HTTP", "http", "fsspec") for workload in OVER_HTTP]
        for workload, label, protocol, rival in rows:
            peer, ours = self.measure(workload, (protocol, {}), (f"warm+{protocol}", {}))
            for title, client, run in [(label, rival, peer), ("", "warmfs", ours)]:
                row(
                    title,
                    client,
                    f"{run['seconds']:.2f}",
                    f"{peer['seconds'] / run['seconds']:.1f}x",
                    f"{run['requests']:.0f}",
                    f"{run['sent'] / MIB:.0f}",
                    f"{run['cpu']:.2f}",
                    f"{run['origin_cpu']:.2f}",
                    f"{run['growth'] / MIB:.0f}",
                )
            if workload not in UNTARGETED and peer["seconds"] < SPEED_TARGET * ours["seconds"]:
                self.misses.append(f"{label} is less than {SPEED_TARGET}x as fast as {rival}")

    def memory(self) -> None:
        table("Work, with `cache_bytes` at 64 MiB", "Seconds", "Most MiB grown")
        for workload, (label, limit) in MEMORY.items():
            (run,) = self.measure(workload, ("warm+s3", {"cache_bytes": "64MiB"}))
            row(label, f"{run['seconds']:.2f}", f"{run['most_growth'] / MIB:.0f}")
            if run["most_growth"] > limit:
                self.misses.append(f"{label} grew the process by more than {limit // MIB} MiB")

    def sharing(self) -> None:
        self._disk.sharing()

    def disk(self) -> None:
        self._disk.cold_and_warm()

    def disk_scale(self) -> None:
        self._disk.many_objects()

    def scale(self) -> None:
        self.misses += scale.run()

    def eviction(self) -> None:
        self.misses += eviction.run()

    def checkpoints(self) -> None:
        self.misses += checkpoints.run(self.repeats)

    def sweep(self) -> None:
        labels = SPEED | {"random_reads": "50 random reads of 4 KiB"}
        for option, (values, workloads) in SWEEPS.items():
            table(f"Seconds by `{option}`", *map(str, values))
            for workload in workloads:
                runs = self.measure(workload, *(("warm+s3", {option: value}) for value in values))
                row(labels[workload], *(f"{run['seconds']:.2f}" for run in runs))

    def _run(self, workload: str, protocol: str, options: dict) -> dict[str, float]:
        settings = json.dumps(options | {"endpoint_url": self.endpoint})
        command = [sys.executable, "-m", "tools.bench.workloads", workload, protocol, settings, self.folder]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*SECTIONS, "sweep"], help="default: all but sweep")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    isolate()
    peers = [] if arguments.only == "scale" else ["s3fs", "torch"]
    versions = ", ".join(f"{name} {version(name)}" for name in ("warmfs", "fsspec", *peers))
    print(f"{versions}; Python {platform.python_version()}; {os.cpu_count()} {platform.machine()} cores")
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as folder:
        if arguments.only not in WITH_OWN_DATA:
            subprocess.run([sys.executable, "-m", "tools.bench.workloads", folder], check=True)
            os.sync()  # Or writing the new files back to disk would compete with the first runs.
        with origin.running("tools.bench.origin", folder) as endpoint:
            bench = Bench(endpoint, folder, arguments.repeats)
            for section in [arguments.only] if arguments.only else SECTIONS:
                getattr(bench, section)()
    if bench.misses:
        sys.exit("\n".join(f"Target missed: {miss}" for miss in bench.misses))


if __name__ == "__main__":
    main()
