"""Checkpoints beside PyTorch's own ways to save, over s3fs and s3torchconnector, and beside Orbax."""

import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import requests

from tools.bench import origin
from tools.bench.tables import row, table

MIB = 2**20
LEAST_SPEED, MOST_GROWTH, MOST_UPLOADED = 2, 512 * MIB, 0.05
MOST_REPEATS = 3
FAR_BEHIND = 1.25
COPIES = 4
BACKGROUND_SAVES = 3
ROWS = ["bucket", "folder", "stall", "memory", "fine_tuning"]  # Methods of `CheckpointBench`.
PACKAGES = ["orbax-checkpoint", "safetensors", "transformers"]

Run = dict[str, float]


class Entrant(NamedTuple):
    client: str  # A class of `checkpoint_clients`.
    library: str  # What `--skip` calls it.
    saving: str | None  # Without a label, it restores what the one before it saved.
    restoring: str | None = None
    is_in_place: bool = False


WARMFS = [
    Entrant("Warmfs", "warmfs", "warmfs `save()`", "warmfs `restore()`"),
    Entrant("Warmfs", "warmfs", None, "warmfs `restore(into=)`", is_in_place=True),
]
IN_A_BUCKET = [
    Entrant("TorchS3fs", "s3fs", "`torch.save`, s3fs", "`torch.load`, s3fs"),
    Entrant("TorchConnector", "s3torchconnector", "`torch.save`, connector", "`torch.load`, connector"),
    Entrant("DcpS3fs", "s3fs", "DCP, s3fs", "DCP, s3fs", is_in_place=True),
    Entrant("DcpConnector", "s3torchconnector", "DCP, connector", "DCP, connector", is_in_place=True),
    Entrant("WarmfsDcp", "warmfs", "DCP, warmfs", "DCP, warmfs", is_in_place=True),
    *WARMFS,
]
IN_A_FOLDER = [
    Entrant("Orbax", "orbax", "Orbax, OCDBT", "Orbax, OCDBT"),
    Entrant("OrbaxFiles", "orbax", "Orbax, a file for each array", "Orbax, a file for each array"),
    *WARMFS,
]
STALLING = [
    Entrant("TorchFile", "torch", "`torch.save`"),
    Entrant("SafetensorsFile", "safetensors", "safetensors' `save_file`"),
    Entrant("DcpAsync", "torch", "DCP's `async_save`"),
    Entrant("WarmfsBackground", "warmfs", "warmfs `save(wait=False)`"),
]
PEERS = {each.library for each in IN_A_BUCKET + IN_A_FOLDER + STALLING} - {"warmfs"}


def run(repeats: int, rows: Sequence[str] | None, skipped: Collection[str]) -> list[str]:
    """Prints the tables, and returns the targets that were missed."""
    if sys.platform != "linux":
        print("\nThe checkpoints section needs Linux, and was skipped.")
        return []
    if unknown := [name for name in rows or () if name not in ROWS]:
        sys.exit(f"No row {unknown[0]!r} here; choose from {', '.join(ROWS)}")
    rows = rows or ROWS
    print("\n" + ", ".join(f"{name} {version(name)}" for name in PACKAGES))
    path = _in_fresh_process("make")
    room = (COPIES if "memory" in rows else 2) * os.path.getsize(path) + 256 * MIB
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as folder, origin.running(room=room) as endpoint:
        bench = CheckpointBench(endpoint, Path(folder, "run"), min(repeats, MOST_REPEATS), skipped)
        return [miss for name in rows for miss in getattr(bench, name)()]


class CheckpointBench:
    """A method for each row, which prints its tables and yields the targets that it missed."""

    def __init__(self, endpoint: str, folder: Path, repeats: int, skipped: Collection[str]) -> None:
        self._endpoint = endpoint
        self._folder = folder
        self._repeats = repeats
        self._skipped = skipped

    def bucket(self) -> Iterator[str]:
        return self._speed(IN_A_BUCKET, "a bucket", "s3://bench/run")

    def folder(self) -> Iterator[str]:
        return self._speed(IN_A_FOLDER, "a local folder", str(self._folder))

    def stall(self) -> Iterator[str]:
        entrants, rounds = self._chosen(STALLING), []
        for _ in range(self._repeats):
            rounds.append({})
            for each in entrants:
                self._empty()
                arguments = {"client": each.client, "url": str(self._folder), "saves": BACKGROUND_SAVES}
                rounds[-1][each] = self._run("stall", **arguments)
        runs = {each: _medians([runs[each] for runs in rounds]) for each in entrants}
        table("Seconds that training waits, with a local folder", "First save", "Later saves")
        for each, run in runs.items():
            row(each.saving, f"{run['first']:.3f}", f"{run['later']:.3f}")
        for which in ("first", "later") if runs else ():
            if min(runs, key=lambda each: runs[each][which]).library != "warmfs":
                yield f"A peer's {which} save stalls training for less time than ours in the background"

    def memory(self) -> Iterator[str]:
        table(f"{COPIES} times the state", "MiB beyond the state", "Seconds")
        for (_, label), run in self._round(WARMFS, "s3://bench/run", COPIES).items():
            row(label, f"{run['growth'] / MIB:.0f}", f"{run['seconds']:.2f}")
            if run["growth"] > MOST_GROWTH:
                yield f"{label} needs more than {MOST_GROWTH // MIB} MiB beyond the state"

    def fine_tuning(self) -> Iterator[str]:
        """Counts of bytes, which one run settles."""
        self._empty()
        runs = self._run("fine_tune", first=1, last=3) + self._run("fine_tune", first=4, last=4)
        title = f"{runs[0]['trainable']:.2%} of the weights trained"
        table(title, "Uploaded", "Changed", "MiB uploaded", "Requests")
        for step, run in enumerate(runs, 1):
            label, share = f"Save {step}" + ", after a restart" * (step == 4), run["received"] / run["size"]
            changed = f"{run['changed'] / run['size']:.1%}" if step > 1 else ""
            row(label, f"{share:.1%}", changed, f"{run['received'] / MIB:.1f}", f"{run['requests']:.0f}")
            if step >= 3 and share > MOST_UPLOADED:
                yield f"Fine-tuning's save {step} uploads over {MOST_UPLOADED:.0%} of the state"

    def _speed(self, entrants: list[Entrant], place: str, url: str) -> Iterator[str]:
        rounds = [self._round(entrants := self._chosen(entrants), url)]
        contenders = [each for each in entrants if _is_contender(each, rounds[0])]
        rounds += (self._round(contenders, url) for _ in range(self._repeats - 1))
        medians = {key: _medians([runs[key] for runs in rounds if key in runs]) for key in rounds[0]}
        for work in ("Save to", "Restore from"):
            runs = {label: run for (kind, label), run in medians.items() if kind == work}
            best = _best_peer(medians, work)
            titles = "Speed by the best peer's", "Requests", "MiB moved", "CPU s", "Origin CPU s"
            table(f"{work} {place}", "Seconds", *titles, "MiB beyond the state")
            for label, run in runs.items():
                row(
                    label,
                    f"{run['seconds']:.2f}",
                    f"{best / run['seconds']:.2f}x" if best else "",
                    f"{run['requests']:.0f}",
                    f"{(run['sent'] + run['received']) / MIB:.0f}",
                    f"{run['cpu']:.2f}",
                    f"{run['origin_cpu']:.2f}",
                    f"{run['growth'] / MIB:.0f}",
                )
                if label.startswith("warmfs") and 0 < best < LEAST_SPEED * run["seconds"]:
                    yield f"With {place}, {label} is less than {LEAST_SPEED}x as fast as the best peer"

    def _round(self, entrants: list[Entrant], url: str, copies: int = 1) -> dict[tuple[str, str], Run]:
        """Each client saves to an empty place, and restores what it saved."""
        runs = {}
        for each in entrants:
            arguments = {"client": each.client, "url": url, "copies": copies}
            if each.saving:
                self._empty()
                runs["Save to", each.saving] = self._run("save", **arguments)
            runs["Restore from", each.restoring] = self._run(
                "restore", is_in_place=each.is_in_place, **arguments
            )
        return runs

    def _chosen(self, entrants: list[Entrant]) -> list[Entrant]:
        return [each for each in entrants if each.library not in self._skipped]

    def _empty(self) -> None:
        requests.delete(f"{self._endpoint}/").raise_for_status()
        shutil.rmtree(self._folder, ignore_errors=True)
        os.sync()  # Or the next client would wait for the disk on behalf of the last.

    def _run(self, workload: str, **arguments: object) -> Any:
        return _in_fresh_process("measure", workload, arguments, self._endpoint, os.environ["SSL_CERT_FILE"])


def _best_peer(runs: dict[tuple[str, str], Run], work: str) -> float:
    peers = (run for (kind, label), run in runs.items() if kind == work and "warmfs" not in label)
    return min((run["seconds"] for run in peers), default=0)


def _is_contender(entrant: Entrant, runs: dict[tuple[str, str], Run]) -> bool:
    """A peer that is far behind another at both saving and restoring runs only once."""
    keys = ("Save to", entrant.saving), ("Restore from", entrant.restoring)
    return entrant.library == "warmfs" or any(
        runs[key]["seconds"] <= FAR_BEHIND * _best_peer(runs, key[0]) for key in keys
    )


def _in_fresh_process(function: str, *arguments: object) -> Any:
    """It is forked from one that has only imported PyTorch, which takes longer than most runs."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tools.bench.checkpoint_workloads"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call, function, arguments).result()


def _call(function: str, arguments: tuple) -> Any:
    from tools.bench import checkpoint_workloads

    return getattr(checkpoint_workloads, function)(*arguments)


def _medians(runs: list[Run]) -> Run:
    return {field: statistics.median(run[field] for run in runs) for field in runs[0]}
