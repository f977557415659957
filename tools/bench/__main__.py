"""Runs each workload cold, in fresh processes that take turns, and prints medians as Markdown."""

import argparse
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.metadata import distributions
from pathlib import Path

import warmfs
from tools.bench import (
    checkpoints,
    command,
    comparison,
    costs,
    datasets,
    eviction,
    gpu,
    models,
    rows,
    scale,
    sweep,
)
from tools.bench.clients import CLIENTS
from tools.bench.disk import DiskBench
from tools.bench.runs import CEILING, Runner
from tools.bench.stages import Stages
from tools.isolation import NOWHERE, isolate

SECTIONS = ["peers", "slow_link", "costs", "minio", "memory"]
SECTIONS += [
    "sharing",
    "disk",
    "disk_scale",
    "eviction",
    "datasets",
    "scale",
    "checkpoints",
    "models",
    "command",
]
ON_REQUEST = ["gpu", "sweep", "settings", "model_settings"]
PACKAGES = ["warmfs", "fsspec", "s3fs", "gcsfs", "obstore", "s3torchconnector", "pyarrow", "torch"]
ROWS = rows.PEERS | rows.OTHERS


class Bench:
    """A method for each section, which prints its tables and gives the targets that it missed."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self._arguments = arguments
        self._runner = Runner(folder, arguments.repeats)
        self._stages = Stages(folder, arguments.url)

    def peers(self) -> Iterable[str]:
        chosen = self._choose(rows.OWN_BUCKET) if self._arguments.url else self._choose(ROWS, rows.PEERS)
        return self._compare(chosen, self._arguments.chart)

    def minio(self) -> Iterable[str]:
        return self._compare(self._choose(rows.MINIO))

    def settings(self) -> None:
        comparison.try_settings(self._runner, self._stages, self._choose(ROWS, rows.PEERS))

    def slow_link(self) -> Iterable[str]:
        return costs.slow_link(self._runner._replace(repeats=min(self._runner.repeats, 3)), self._stages)

    def costs(self) -> Iterable[str]:
        yield from costs.requests(self._runner, self._stages)
        yield from costs.round_trips(self._runner, self._stages)

    def memory(self) -> Iterable[str]:
        yield from costs.memory(self._runner, self._stages)
        yield from costs.workers_memory(self._stages)

    def sweep(self) -> None:
        sweep.show(self._runner, self._stages)

    def sharing(self) -> Iterable[str]:
        return self._on_disk(DiskBench.sharing)

    def disk(self) -> Iterable[str]:
        return self._on_disk(DiskBench.cold_and_warm)

    def disk_scale(self) -> Iterable[str]:
        return self._on_disk(DiskBench.many_objects)

    def datasets(self) -> Iterable[str]:
        return datasets.run(self._runner.repeats)

    def scale(self) -> Iterable[str]:
        return scale.run()

    def eviction(self) -> Iterable[str]:
        return eviction.run()

    def checkpoints(self) -> Iterable[str]:
        return checkpoints.run(self._runner.repeats, self._arguments.rows, self._arguments.skip)

    def command(self) -> Iterable[str]:
        return command.run(self._runner.repeats, self._arguments.rows, self._arguments.skip)

    def gpu(self) -> Iterable[str]:
        return gpu.run()

    def models(self) -> Iterable[str]:
        return models.run(self._runner.repeats, self._arguments.rows, self._arguments.skip)

    def model_settings(self) -> Iterable[str]:
        return models.run(self._runner.repeats, self._arguments.rows, self._arguments.skip, all_settings=True)

    def _choose(self, offered: dict[str, rows.Row], usual: Iterable[str] = ()) -> list[rows.Row]:
        names = self._arguments.rows or usual or offered
        if unknown := [name for name in names if name not in offered]:
            sys.exit(f"No row {unknown[0]!r} here; choose from {', '.join(offered)}")
        return [offered[name].without(self._arguments.skip) for name in names]

    def _compare(self, chosen: list[rows.Row], chart_path: Path | None = None) -> list[str]:
        outcomes = comparison.compare(self._runner, self._stages, chosen)
        if chart_path and outcomes:
            from tools.bench import chart  # Matplotlib is slow to import.

            chart.draw(outcomes, chart_path)
        return [miss for outcome in outcomes for miss in outcome.misses()]

    def _on_disk(self, section: Callable[[DiskBench], None]) -> list[str]:
        misses: list[str] = []
        with self._stages.serving("cloud", "object", "small") as site:
            section(DiskBench(site.endpoint, str(self._runner.folder), self._runner.repeats, misses))
        return misses


def parse_arguments() -> argparse.Namespace:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS + ON_REQUEST, help="default: all but the last four")
    offered = f"for peers, minio and settings: {','.join(ROWS)}; for models: {','.join(models.ROWS)}"
    offered += f"; for command: {','.join(command.ROWS)}; for checkpoints: "
    parser.add_argument("--rows", type=names, help=offered + ",".join(checkpoints.ROWS))
    parser.add_argument("--skip", type=names, default=[], help="whom to leave out, such as s3fs,ceiling")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="an SVG file for peers to draw")
    parser.add_argument("--url", help="s3://bucket/prefix: run peers there, with your credentials")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if unknown := set(arguments.skip) - {
        *CLIENTS,
        CEILING,
        *checkpoints.PEERS,
        models.STREAMER,
        models.PLAIN,
        "s5cmd",
    }:
        parser.error(f"--skip knows no {', '.join(sorted(unknown))}")
    if arguments.url is not None:
        if not re.fullmatch(r"s3://[^/]+(/.*)?", arguments.url):
            parser.error("the URL must be s3://bucket or s3://bucket/prefix")
        if arguments.only not in (None, "peers"):
            parser.error("only peers can run against a URL")
    if arguments.url or arguments.rows:
        arguments.only = arguments.only or "peers"
    return arguments


def describe_transport() -> str:
    stats = warmfs.filesystem("s3", endpoint_url=NOWHERE, anon=True).stats().to_dict()
    return f"Transport: {stats['transport']}; " if "transport" in stats else ""


def main() -> None:
    arguments = parse_arguments()
    if not arguments.url:
        isolate()
    installed = {package.name: package.version for package in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    machine = f"Python {platform.python_version()}; {os.cpu_count()} {platform.machine()} cores"
    print(f"{describe_transport()}{versions}; {machine}", flush=True)
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as folder:
        bench = Bench(arguments, Path(folder))
        sections = [arguments.only] if arguments.only else SECTIONS
        misses = [miss for section in sections for miss in getattr(bench, section)() or ()]
    if misses:
        sys.exit("\n".join(f"Target missed: {miss}" for miss in misses))


if __name__ == "__main__":
    main()
