"""Forked workers that each read 600 MB once: python -m tools.bench.forked_workloads WORKLOAD ENDPOINT

It prints the seconds, and the sum of the workers' peak growth.
"""

import functools
import json
import multiprocessing
import sys
import time

import warmfs
from tools.bench.data import MIB, SIZES
from tools.bench.memory import peak_memory

WORKERS, OBJECTS = 8, 9  # Of 64 MiB, for each worker.
WORKLOADS = {
    "stream": "`read(1 MiB)` through one object",
    "shards": f"`read(100 KB)` through {OBJECTS} objects",
    "cat": "`cat_file` of 4 MiB ranges",
}


def stream(fs, worker: int) -> int:
    return _read(fs, f"bench/short.x{OBJECTS}-{worker}", MIB)


def shards(fs, worker: int) -> int:
    return sum(_read(fs, f"bench/short-{worker}-{number}", 100_000) for number in range(OBJECTS))


def cat(fs, worker: int) -> int:
    names, step = [f"bench/short-{worker}-{number}" for number in range(OBJECTS)], 4 * MIB
    return sum(
        len(fs.cat_file(name, at, at + step)) for name in names for at in range(0, SIZES["short"], step)
    )


def _read(fs, name: str, step: int) -> int:
    with fs.open(name) as file:
        return sum(map(len, iter(lambda: file.read(step), b"")))


def _growth(workload: str, fs, worker: int) -> int:
    before = peak_memory()
    if globals()[workload](fs, worker) != OBJECTS * SIZES["short"]:
        raise RuntimeError(f"{workload} read too few bytes")
    return peak_memory() - before


def main(workload: str, endpoint: str) -> None:
    fs = warmfs.filesystem("s3", endpoint_url=endpoint)
    fs.cat("bench/tiny")
    started = time.perf_counter()
    with multiprocessing.get_context("fork").Pool(WORKERS, maxtasksperchild=1) as pool:
        growth = sum(pool.map(functools.partial(_growth, workload, fs), range(WORKERS), chunksize=1))
    print(json.dumps([time.perf_counter() - started, growth]))


if __name__ == "__main__":
    main(*sys.argv[1:])
