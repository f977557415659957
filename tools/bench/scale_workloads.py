"""One run in a fresh process: python -m tools.bench.scale_workloads WORKLOAD ARGUMENTS OPTIONS

Each workload returns a check of the origin's report, to run after the clock stops.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import requests

import warmfs
from tools.bench.catalogue import keys_of
from tools.bench.data import MIB
from tools.bench.memory import peak_memory
from tools.bench.sites import was_uploaded

# Objects repeat it. Its length is odd, so that bytes from a wrong block or part differ from the right ones.
PERIOD = random.Random(0).randbytes(MIB + 1)
WRITE_BYTES = 4 * MIB
_REPEATED = PERIOD * 5
_ROOT = "near/data"

Check = Callable[[dict], bool]


class Stream:
    """An open file whose every byte is compared as it is read, so that none need be kept."""

    def __init__(self, fs, bucket: str, mebibytes: int, number: int, step: int) -> None:
        self._file = fs.open(f"{bucket}/period.x{mebibytes}~{number}")
        self._offset, self._end, self._step = number, number + mebibytes * len(PERIOD), step

    def read_on(self) -> bool:
        data = self._file.read(self._step)
        if not _REPEATED.startswith(data, self._offset % len(PERIOD)) or (
            not data and self._offset != self._end
        ):
            sys.exit(f"{self._file} gave the wrong bytes")
        self._offset += len(data)
        return bool(data)


def read(fs, files: int, mebibytes: int, step: int, threads: int = 1, bucket: str = "far") -> Check:
    """Each thread opens its share of the files, and then reads from each in turn."""

    def take_turns(first: int) -> None:
        streams = [Stream(fs, bucket, mebibytes, number, step) for number in range(first, files, threads)]
        while sum(stream.read_on() for stream in streams):
            pass

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(take_turns, range(threads)))
    return lambda report: report["sent"] >= files * mebibytes * len(PERIOD)


def write(fs, mebibytes: int) -> Check:
    with fs.open("far/written", "wb") as file:
        for offset in range(0, mebibytes * MIB, WRITE_BYTES):
            file.write(memoryview(_REPEATED)[offset % len(PERIOD) :][:WRITE_BYTES])
    return lambda report: was_uploaded(report, "written", PERIOD, mebibytes * MIB)


def ls(fs, layout: str, count: int) -> Check:
    found = fs.ls(_ROOT)
    return lambda _: found == sorted({"/".join(name.split("/")[:3]) for name in _files(layout, count)})


def find(fs, layout: str, count: int) -> Check:
    found = fs.find(_ROOT)
    return lambda _: found == _files(layout, count)


def walk(fs, layout: str, count: int) -> Check:
    found = [f"{folder}/{name}" for folder, _, names in fs.walk(_ROOT) for name in names]
    return lambda _: found == _files(layout, count)


def glob(fs, layout: str, count: int, pattern: str) -> Check:
    found = fs.glob(f"{_ROOT}/{pattern}")
    return lambda _: found == [name for name in _files(layout, count) if name.endswith(".bin")]


def rm(fs, layout: str, count: int) -> Check:
    fs.rm(_ROOT, recursive=True)
    return lambda _: not fs.exists(_ROOT)


def _files(layout: str, count: int) -> list[str]:
    return [f"near/{key}" for key in keys_of(layout, count) if not key.endswith("/")]


def main(workload: str, arguments: str, options_json: str) -> None:
    options = json.loads(options_json)
    fs, report_url = warmfs.filesystem("s3", **options), f"{options['endpoint_url']}/report"
    fs.exists("near/absent")  # Loads credentials, and connects.
    requests.get(report_url)
    memory, cpu, started = peak_memory(), time.process_time(), time.perf_counter()
    check = globals()[workload](fs, **json.loads(arguments))
    result = {
        "seconds": time.perf_counter() - started,
        "cpu": time.process_time() - cpu,
        "growth": peak_memory() - memory,
    }
    report = requests.get(report_url).json()
    if not check(report):
        sys.exit(f"{workload} gave the wrong result")
    print(
        json.dumps(
            result | {"requests": report["requests"], "sent": report["sent"], "origin_cpu": report["cpu"]}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
