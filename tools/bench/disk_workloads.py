"""One timed run on a cache folder: python -m tools.bench.disk_workloads WORKLOAD CLIENT ENDPOINT FOLDER CACHE

It prints a line when it is ready and starts at the next that it is sent, so that several can start together.
"""

import itertools
import json
import logging
import os
import random
import shutil
import statistics
import sys
import time
import uuid
from pathlib import Path

import fsspec

import warmfs.stores.s3.store  # noqa: F401
from tools.bench.data import MIB
from tools.bench.memory import peak_memory
from tools.bench.sites import crc
from warmfs.cache.disk import DiskTier, Limits
from warmfs.clock import SYSTEM_CLOCK

OBJECT = "object"
READS = {"read(64 KiB)": 64 * 1024, "read(1 MiB)": MIB, "read()": -1}
HIT_WAYS = ("cat_file", "open().read()")
HITS, EVICTIONS = 1000, 1000
WARM_PASSES = 5  # One is over in 50 ms, and so is noisy.


def connect(client: str, endpoint: str, cache: str) -> fsspec.AbstractFileSystem:
    if client.startswith("warmfs"):
        options = {
            "warmfs": {"cache_dir": cache},
            "warmfs-trusting": {"cache_dir": cache, "metadata_ttl": "inf"},
        }
        return fsspec.filesystem("warm+s3", endpoint_url=endpoint, **options.get(client, {}))
    target = {"endpoint_url": endpoint}
    return fsspec.filesystem(client, target_protocol="s3", target_options=target, cache_storage=cache)


def checksum_of(file, step: int) -> int:
    checksum = 0
    while data := file.read(step):
        checksum = crc(data, checksum)
    return checksum


def read_object(ways: str, client: str, endpoint: str, folder: Path, cache: str) -> dict:
    """A stream drops what it reads, so its bytes are verified in a last pass, which is not timed."""
    fs = None if client == "local" else connect(client, endpoint, cache)
    if fs:
        getattr(fs, "fs", fs).info(f"bench/{OBJECT}")  # Loads credentials, and connects.

    def open_object():
        return fs.open(f"bench/{OBJECT}", "rb") if fs else open(folder / OBJECT, "rb")

    pause()
    result, data, cpu = {}, None, time.process_time()
    for way in ways.split(","):
        size, times = READS[way], []
        for _ in range(WARM_PASSES if size > 0 and "," in ways else 1):
            started = time.perf_counter()
            with open_object() as file:
                if size < 0:
                    data = file.read()
                while file.read(size):
                    pass
            times.append(time.perf_counter() - started)
        result[way] = statistics.median(times)
    result["cpu"] = time.process_time() - cpu
    pause()
    with open(folder / OBJECT, "rb") as stored:
        expected = checksum_of(stored, MIB)
    if ways == "read()":
        return result | {"is_right": crc(data) == expected}
    with open_object() as file:
        return result | {"is_right": checksum_of(file, MIB) == expected == (crc(data) if data else expected)}


def fill(_: str, client: str, endpoint: str, folder: Path, cache: str) -> dict:
    """filecache asks about one object at a time, which over the link would take minutes."""

    class Nearby(fsspec.AbstractFileSystem):
        def info(self, path: str, **options: object) -> dict:
            return {"name": path, "type": "file"}

        def get(self, paths: list[str], targets: list[str], **options: object) -> None:
            for target in targets:
                shutil.copyfile(folder / "small", target)

    pause()
    names = small_names()
    if client == "warmfs":
        connect(client, endpoint, cache).prefetch(names)
    else:
        fsspec.filesystem(client, fs=Nearby(), cache_storage=cache).cat(names)
    pause()
    return {"is_right": True}  # The hits check the bytes.


def small_names() -> list[str]:
    return [f"bench/small-{index}" for index in range(len(HIT_WAYS) * HITS + 1)]


def hit_small_objects(_: str, client: str, endpoint: str, folder: Path, cache: str) -> dict:
    first, *names = small_names()
    random.Random(0).shuffle(names)
    fs = connect(client, endpoint, cache)
    found, result = [read(fs, first)], {}
    pause()
    for index, (way, hit) in enumerate(
        zip(HIT_WAYS, (fs.cat_file, lambda name: read(fs, name)), strict=True)
    ):
        started = time.perf_counter()
        found += map(hit, names[index * HITS :][:HITS])
        result[way] = (time.perf_counter() - started) / HITS
    pause()
    return result | {"is_right": set(found) == {(folder / "small").read_bytes()}}


def crowd(count: str, client: str, endpoint: str, folder: Path, cache: str) -> dict:
    """Fills a folder to its limit. Nobody reads these files, so one byte each will do."""
    pause()
    tier, generator, now = DiskTier(cache, Limits(), SYSTEM_CLOCK), random.Random(0), time.time()
    for shard in "0123456789abcdef":
        tier.folder.make_directory(shard)
    for _ in range(int(count)):
        descriptor = os.open(
            tier.folder.path(f"{generator.randbytes(16).hex()}.block"), os.O_CREAT | os.O_WRONLY
        )
        os.ftruncate(descriptor, 1)
        os.utime(descriptor, (now - 3600 * generator.random(), now))
        os.close(descriptor)
    logging.getLogger("warmfs").setLevel(logging.ERROR)  # It would warn of the missing ledger.
    tier.save_record("the first write", b"makes a ledger")
    tier.prune()
    DiskTier(cache, Limits(tier.size()), SYSTEM_CLOCK).prune()
    pause()
    return {"is_right": True}


def evict(_: str, client: str, endpoint: str, folder: Path, cache: str) -> dict:
    """From a store in memory, so that the time is the cache's."""
    files = {f"/{uuid.uuid4().hex}": bytes(4000) for _ in range(EVICTIONS + 1)}
    fsspec.filesystem("warm+memory").pipe(files)
    pause()
    times = [time.perf_counter()]
    fs = fsspec.filesystem("warm+memory", cache_dir=cache, cache_bytes=0)
    for name in files:
        fs.cat_file(name)
        times.append(time.perf_counter())
    start, *calls = (after - before for before, after in itertools.pairwise(times))
    result = {"start": start, "mean": sum(calls) / len(calls), "longest": max(calls), "memory": peak_memory()}
    pause()
    return result | {"is_right": fs.stats().disk_evictions > EVICTIONS / 2}


def read(fs: fsspec.AbstractFileSystem, name: str) -> bytes:
    with fs.open(name, "rb") as file:
        return file.read()


def pause() -> None:
    """Around the timed part, for the benchmark to read the origin's counts."""
    print(flush=True)
    sys.stdin.readline()


def main(workload: str, client: str, endpoint: str, folder: str, cache: str) -> None:
    kind, _, detail = workload.partition(":")
    work = {"read": read_object, "fill": fill, "hit": hit_small_objects, "crowd": crowd, "evict": evict}[kind]
    print(json.dumps(work(detail, client, endpoint, Path(folder), cache)))


if __name__ == "__main__":
    main(*sys.argv[1:])
