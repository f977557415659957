"""One timed run on a cache folder: python -m tools.bench.disk_workloads WORKLOAD CLIENT ENDPOINT FOLDER CACHE

It prints a line when it is ready and starts at the next that it is sent, so that several can start together.
"""

import json
import random
import shutil
import sys
import time
from pathlib import Path

import fsspec
import s3fs  # noqa: F401

import warmfs.stores.s3.store  # noqa: F401
from tools.bench.data import MIB
from tools.bench.sites import crc

HITS = 1000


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


def read_object(workload: str, client: str, endpoint: str, folder: Path, cache: str) -> dict:
    """A stream drops what it reads, so its bytes are verified in a second pass, which is not timed."""
    fs = None if client == "local" else connect(client, endpoint, cache)
    if fs:
        getattr(fs, "fs", fs).info("bench/tiny")  # Loads credentials, and connects.

    def open_object():
        return fs.open("bench/object", "rb") if fs else open(folder / "object", "rb")

    pause()
    started, cpu = time.perf_counter(), time.process_time()
    with open_object() as file:
        if workload == "whole":
            data = file.read()
        else:
            while file.read(MIB):
                pass
    result = {"seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}
    pause()
    with open(folder / "object", "rb") as stored:
        expected = checksum_of(stored, MIB)
    if workload == "whole":
        return result | {"is_right": crc(data) == expected}
    with open_object() as file:
        return result | {"is_right": checksum_of(file, MIB) == expected}


def fill(count: int, client: str, endpoint: str, folder: Path, cache: str) -> dict:
    """filecache asks about one object at a time, which over the link would take an hour."""

    class Nearby(fsspec.AbstractFileSystem):
        def info(self, path: str, **options: object) -> dict:
            return {"name": path, "type": "file"}

        def get(self, paths: list[str], targets: list[str], **options: object) -> None:
            for target in targets:
                shutil.copyfile(folder / "small", target)

    pause()
    names = [f"bench/small-{index}" for index in range(count)]
    if client == "warmfs":
        connect(client, endpoint, cache).prefetch(names)
    else:
        fsspec.filesystem(client, fs=Nearby(), cache_storage=cache).cat(names)
    pause()
    return {"is_right": True}  # The hits check the bytes.


def hit_small_objects(count: int, client: str, endpoint: str, folder: Path, cache: str) -> dict:
    names = [f"bench/small-{index}" for index in random.Random(0).sample(range(count), HITS + 1)]
    pause()
    started = time.perf_counter()
    fs = connect(client, endpoint, cache)
    found = [read(fs, names[0])]
    ready = time.perf_counter()
    found += [read(fs, name) for name in names[1:]]
    result = {"start": ready - started, "hit": (time.perf_counter() - ready) / HITS}
    pause()
    return result | {"is_right": set(found) == {(folder / "small").read_bytes()}}


def read(fs: fsspec.AbstractFileSystem, name: str) -> bytes:
    with fs.open(name, "rb") as file:
        return file.read()


def pause() -> None:
    """Around the timed part, for the benchmark to read the origin's counts."""
    print(flush=True)
    sys.stdin.readline()


def main(workload: str, client: str, endpoint: str, folder: str, cache: str) -> None:
    kind, _, count = workload.partition(":")
    if kind == "fill":
        result = fill(int(count), client, endpoint, Path(folder), cache)
    elif kind == "hit":
        result = hit_small_objects(int(count), client, endpoint, Path(folder), cache)
    else:
        result = read_object(workload, client, endpoint, Path(folder), cache)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
