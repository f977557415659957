"""Where a trial runs: a new directory on one store, with objects whose bytes it knows."""

import os
import random
import signal
import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from pathlib import Path

import fsspec

import warmfs

KIB, MIB = 2**10, 2**20
PATIENCE_SECONDS = 60


class Site:
    def __init__(self, store: str, port: int, folder: Path, seed: int) -> None:
        self.folder = folder
        self.random = random.Random(seed)
        self.part_size = 5 * MIB if store == "s3" else 64 * KIB
        self._store = store
        self._options = {"part_size": self.part_size, "cache_block_size": 16 * KIB}
        if store == "warm":
            self.root = f"{folder}/store"
            self._options["fs"] = fsspec.filesystem("file")
        else:
            self.root = f"warmfs-{uuid.uuid4().hex[:12]}"
            self._options["endpoint_url"] = f"http://127.0.0.1:{port}"
        if store == "gs":
            self._options |= {"token": "anon", "project": "project"}
        self.noise = self.random.randbytes(2 * self.part_size + MIB)
        self.objects: dict[str, bytes] = {}
        self.filesystem().mkdir(self.root)

    def filesystem(self, **options):
        return warmfs.filesystem(self._store, **{"skip_instance_cache": True} | self._options | options)

    def disk_options(self) -> dict:
        return {"cache_dir": self.folder / "cache", "cache_dir_bytes": 2 * MIB}

    def content(self, size: int) -> bytes:
        start = self.random.randrange(len(self.noise) - size)
        return self.noise[start : start + size]

    def several_parts(self) -> bytes:
        return self.content(2 * self.part_size + 100)

    def fill(self, count: int, size: int) -> None:
        self.objects = {f"{self.root}/data/{index}": self.content(size + index) for index in range(count)}
        self.filesystem().pipe(self.objects)

    def pick(self) -> tuple[str, bytes]:
        return self.random.choice(list(self.objects.items()))

    def new_name(self) -> str:
        return f"{self.root}/{uuid.uuid4().hex}"


def check(is_right: object, fault: str) -> None:
    if not is_right:
        raise AssertionError(fault)


def expect_progress() -> None:
    """The process ends as hung, unless this is called again in time."""
    signal.alarm(PATIENCE_SECONDS)


def start(work: Callable[[], object]) -> threading.Thread:
    """On a thread whose failure ends the process."""

    def run() -> None:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
