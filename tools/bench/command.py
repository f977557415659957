"""The command beside s5cmd, whole process against whole process, on the cloud link over TLS."""

import filecmp
import os
import random
import shutil
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tools.bench import origin
from tools.bench.memory import touch_memory
from tools.bench.tables import row, table
from tools.servers import find

KIB, MIB, GIB = 2**10, 2**20, 2**30
FILES, PER_FOLDER, FACTOR = 10_000, 100, 10
LEAST_SPEED, MOST_GROWTH = 1.0, 1.25
ROWS = ["small", "large", "memory", "tuning"]  # The last two take minutes, and run only on request.
REMOTE = "s3://bench/tree"
_BEFORE_THE_ORIGINS_TIME = 1.7e9  # Or s5cmd, which goes by the clock, would always upload again.
# ru_maxrss would start at the size of this process.
_WITH_PEAK = """
import atexit, sys
from tools.bench.memory import peak_memory
from warmfs.cli.main import main
atexit.register(lambda: print(peak_memory(), file=sys.stderr))
main()
"""


class Tuning(NamedTuple):
    """s5cmd's workers, parts at once, and MiB in a part."""

    workers: int = 256
    concurrency: int = 5
    part: int = 50


# The first of each is used, and the row `tuning` times them all.
TUNINGS = {
    "small": [Tuning(64), Tuning(128), Tuning(256)],
    "large": [Tuning(256, 32, 16), Tuning(256, 64, 8), Tuning(256, 16, 32), Tuning()],
}
LABELS = {"small": f"{FILES:,} files of 16 KiB", "large": "1 GiB"}


class Cost(NamedTuple):
    seconds: float
    cpu: float
    errors: str


def run(repeats: int, rows: Sequence[str] | None = None, skipped: Sequence[str] = ()) -> list[str]:
    """Prints the tables, and returns the targets that were missed."""
    rows, misses = rows or ROWS[:2], []
    if unknown := set(rows) - set(ROWS):
        sys.exit(f"No row {min(unknown)!r} here; choose from {', '.join(ROWS)}")
    with (
        tempfile.TemporaryDirectory(prefix="warmfs-bench-") as folder,
        origin.running(room=GIB + 64 * MIB) as endpoint,
    ):
        bench = CommandBench(endpoint, Path(folder))
        bench.warm_up(has_peer="s5cmd" not in skipped)
        for kind in (each for each in TUNINGS if each in rows):
            misses += bench.compare(kind, repeats, has_peer="s5cmd" not in skipped)
        for kind in TUNINGS if "tuning" in rows else ():
            bench.tune(kind)
        if "memory" in rows:
            misses += bench.memory()
    return misses


class CommandBench:
    def __init__(self, endpoint: str, folder: Path) -> None:
        self._endpoint = endpoint
        self._folder = folder

    def warm_up(self, *, has_peer: bool) -> None:
        """An installed package is compiled, and a checkout is not until it has run."""
        for tuning in [None, *[Tuning()] * has_peer]:
            list(self._round("sync", self._small_files(1, 1), tuning))

    def compare(self, kind: str, repeats: int, *, has_peer: bool) -> Iterator[str]:
        source, costs = self._data(kind), defaultdict(lambda: defaultdict(list))
        for _ in range(repeats):
            for tuning in [None, *TUNINGS[kind][:1] * has_peer]:
                for verb in ("cp", "sync"):
                    for job, cost in self._round(verb, source, tuning):
                        costs[job][tuning].append(cost)
        table(LABELS[kind], "warmfs", *["s5cmd", "Speed"] * has_peer)
        for job, by_client in costs.items():
            medians = [
                [statistics.median(cost[n] for cost in each) for n in (0, 1)] for each in by_client.values()
            ]
            speed = medians[-1][0] / medians[0][0]
            row(
                job,
                *(f"{seconds:.2f} s ({cpu:.2f} s CPU)" for seconds, cpu in medians),
                *[f"{speed:.2f}x"] * has_peer,
            )
            # With one file and nothing to do, only Python's start is timed.
            if speed < LEAST_SPEED and not (kind == "large" and "nothing" in job):
                yield f"{job}, {LABELS[kind]}: {speed:.2f}x s5cmd"

    def tune(self, kind: str) -> None:
        table(f"s5cmd, {LABELS[kind]}", "Up", "Down", "On the disk")
        for tuning in TUNINGS[kind]:
            row(
                str(tuning),
                *(f"{cost.seconds:.2f} s" for _, cost in self._round("cp", self._data(kind), tuning)),
            )

    def memory(self) -> Iterator[str]:
        peaks = defaultdict(list)
        for count in (FILES, FACTOR * FILES):
            source, copy = self._small_files(count, 1), self._start_afresh()
            remote = REMOTE.replace("bench", "near")  # Without the link.
            for job, words in {
                "`cp -r` up": ["cp", "-r", f"{source}/", remote],
                "`sync` down": ["sync", remote, copy],
                "`sync` with nothing to do": ["sync", remote, copy],
                "`ls -r`": ["ls", "-r", remote],
                "`du`": ["du", remote],
                "`rm -r`": ["rm", "-r", remote],
            }.items():
                cost = self._time(
                    [sys.executable, "-c", _WITH_PEAK, "--endpoint-url", self._endpoint, *words]
                )
                peaks[job].append(int(cost.errors))
        table("Peak memory", f"{FILES:,} files", f"{FACTOR * FILES:,} files")
        for job, (small, large) in peaks.items():
            row(job, f"{small / MIB:.0f} MiB", f"{large / MIB:.0f} MiB")
            if large > MOST_GROWTH * small:
                yield f"{job}: {large / small:.2f} times the memory at {FACTOR} times the files"

    def _round(self, verb: str, source: Path, tuning: Tuning | None) -> Iterator[tuple[str, Cost]]:
        """Up, and down again. A tuning chooses s5cmd."""
        copy = self._start_afresh()
        for way, ends in {"up": (source, REMOTE), "down": (REMOTE, copy)}.items():
            command = self._command(verb, *ends, tuning)
            touch_memory(GIB + 512 * MIB if source.name == "large" else 384 * MIB)
            yield (job := f"`{'cp -r' if verb == 'cp' else verb}` {way}"), (cost := self._time(command))
            if way == "down":  # warmfs has waited for that already, and s5cmd has not.
                start = time.perf_counter()
                os.sync()
                seconds = cost.seconds + time.perf_counter() - start
                yield f"{job}, until it is on the disk", cost._replace(seconds=seconds)
            if verb == "sync":
                yield f"`sync` {way}, with nothing to do", self._time(command)
        names = [str(path.relative_to(source)) for path in source.rglob("*.bin")]
        if filecmp.cmpfiles(source, copy, names, shallow=False)[0] != names:
            sys.exit(f"{'s5cmd' if tuning else 'warmfs'} {verb} has made a wrong copy")
        if source.name == "large":
            shutil.rmtree(copy)

    def _command(self, verb: str, source: object, target: object, tuning: Tuning | None) -> list[object]:
        """Neither prints a line for each file."""
        if tuning is None:
            flags = ["--endpoint-url", self._endpoint, "--quiet", *["-r"] * (verb == "cp")]
            return [sys.executable, "-m", "warmfs", verb, *flags, f"{source}/", f"{target}/"]
        start = [
            find("s5cmd"),
            "--endpoint-url",
            self._endpoint,
            "--log",
            "error",
            "--numworkers",
            tuning.workers,
        ]
        return [*start, verb, "-c", tuning.concurrency, "-p", tuning.part, f"{source}/*", f"{target}/"]

    def _time(self, command: Sequence[object]) -> Cost:
        """The keys are `isolate`'s dummies, and the origin has set the certificates."""
        settings = {"AWS_REGION": "us-east-1", "XDG_CACHE_HOME": str(self._folder / "notes")}
        settings["PYTHONDONTWRITEBYTECODE"] = ""
        os.sync()  # Or warmfs, which waits for the disk, would wait for what others have written.
        before, start = os.times(), time.perf_counter()
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        seconds, after = time.perf_counter() - start, os.times()
        if done.returncode:
            sys.exit(done.stderr)
        return Cost(seconds, sum(after[2:4]) - sum(before[2:4]), done.stderr)

    def _start_afresh(self) -> Path:
        """Returns a new folder. Old small files stay, since many deletes can slow ext4 down."""
        shutil.rmtree(self._folder / "notes", ignore_errors=True)
        urllib.request.urlopen(
            urllib.request.Request(f"{self._endpoint}/", method="DELETE"),
            context=ssl.create_default_context(),
        ).close()
        return Path(tempfile.mkdtemp(dir=self._folder))

    def _data(self, kind: str) -> Path:
        if kind == "small":
            return self._small_files(FILES, 16 * KIB)
        if not (path := self._folder / "large/object.bin").exists():
            _write(path, [random.Random(0).randbytes(MIB + 1)] * 1023 + [bytes(MIB - 1023)])
        return path.parent

    def _small_files(self, count: int, size: int) -> Path:
        if not (top := self._folder / f"{count}-of-{size}").exists():
            dice = random.Random(0)
            for number in range(count):
                _write(top / f"{number // PER_FOLDER:04}/{number:06}.bin", [dice.randbytes(size)])
        return top


def _write(path: Path, pieces: list[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(pieces)
    os.utime(path, (_BEFORE_THE_ORIGINS_TIME,) * 2)
