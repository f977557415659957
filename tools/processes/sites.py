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
from tools.isolation import connection_string

KIB, MIB = 2**10, 2**20
PATIENCE_SECONDS = 60


class Site:
    def __init__(self, store: str, server: str, folder: Path, seed: int) -> None:
        self.is_web = store == "http"  # The GCS fake serves its objects as a web server does.
        self.store = "gs" if self.is_web else store
        self.server = server
        self.folder = folder
        self.random = random.Random(seed)
        self.part_size = 5 * MIB if store == "s3" else 64 * KIB
        self.root = f"{folder}/store" if store == "warm" else f"warmfs-{uuid.uuid4().hex[:12]}"
        self.noise = self.random.randbytes(2 * self.part_size + MIB)
        self.objects: dict[str, bytes] = {}
        self.filesystem().mkdir(self.root)

    def filesystem(self, server: str | None = None, **options):
        """`server` stands in for the store's own, as a proxy does."""
        usual = {"part_size": self.part_size, "cache_block_size": 16 * KIB, "skip_instance_cache": True}
        return warmfs.filesystem(self.store, **usual | self._access(server or self.server) | options)

    def _access(self, server: str) -> dict:
        return {
            "s3": {"endpoint_url": server},
            "gs": {"endpoint_url": server, "token": "anon", "project": "project"},
            "az": {"connection_string": connection_string(server)},
            "warm": {"fs": fsspec.filesystem("file")},
        }[self.store]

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


def wait_for_child(child: int, case: str) -> None:
    timer = threading.Timer(PATIENCE_SECONDS / 2, os.kill, (child, signal.SIGALRM))
    timer.start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    timer.cancel()
    check(status == 0, f"{case}: the child {'hung' if status == -signal.SIGALRM else f'ended with {status}'}")
