"""Forks while other threads read, write and prune. Each child uses what it inherits, and exits normally."""

import collections
import functools
import http.client
import os
import sys
import threading
import time

import warmfs
from tools.processes.sites import KIB, Site, check, expect_progress, start, wait_for_child

_OBJECT_BYTES = 200 * KIB
_STEP_BYTES = 20_000


def run(site: Site, forks: int) -> dict[str, int]:
    _refuse_shared_connections()
    site.fill(16, _OBJECT_BYTES)
    load = _Load(site)
    sys.setswitchinterval(1e-4)  # So that the other threads stand anywhere, not just in system calls.
    load.start()
    for _ in range(forks):
        expect_progress()
        _fork_once(site, load, site.random.choice(load.filesystems))
    expect_progress()
    load.stop()
    stats = [fs.stats() for fs in load.filesystems]
    return {"children": forks, **load.rounds, "disk hits": sum(each.disk_hits for each in stats)}


def _fork_once(site: Site, load: "_Load", fs) -> None:
    name, data = site.pick()
    upload_name, upload = site.new_name(), site.several_parts()
    writer = fs.open(upload_name, "wb", autocommit=site.random.random() < 0.5)
    if not writer.autocommit:
        writer.write(upload)
        writer.close()
    load.is_on.set()
    reader = fs.open(name)
    head = reader.read(_STEP_BYTES) + reader.read(_STEP_BYTES)  # The second sets off the read-ahead.
    if writer.autocommit:
        writer.write(upload[: site.part_size + 50])
    time.sleep(site.random.random() / 50)  # Lands the fork anywhere in the others' work.
    child_name, child_data = site.new_name(), site.content(1000)
    if (child := os.fork()) == 0:
        check(head + reader.read() == data, "A child read wrong bytes from an inherited file")
        load.use_in_child(fs)
        fs.pipe(child_name, child_data)
        if site.random.random() < 0.5:
            writer.close()
        sys.exit()
    load.is_on.clear()
    wait_for_child(child, "A fork")
    with reader:
        check(head + reader.read() == data, "The parent read wrong bytes from a file that a child used")
    check(not fs.exists(upload_name), "A child committed its parent's upload")
    if writer.autocommit:
        writer.write(upload[writer.tell() :])
    writer.commit()
    check(fs.cat(upload_name) == upload, "A child spoilt its parent's upload")
    check(fs.cat(child_name) == child_data, "A child's write was lost")
    fs.rm([upload_name, child_name])


def _refuse_shared_connections() -> None:
    put_request = http.client.HTTPConnection.putrequest

    def checking(connection, *arguments, **options):
        owner = vars(connection).setdefault("owner", os.getpid())
        check(owner == os.getpid(), "A child used its parent's connection")
        return put_request(connection, *arguments, **options)

    http.client.HTTPConnection.putrequest = checking


class _Load:
    """The parent's other threads, on filesystems with and without a disk cache. All limits are tiny."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._clock = warmfs.FakeClock(time.time())
        options = {"clock": self._clock, "cache_bytes": 256 * KIB, "cache_max_age": 3, "max_concurrency": 4}
        on_disk = {"cache_dir_max_age": 20, "metadata_ttl": 2, **site.disk_options()}
        self.filesystems = [site.filesystem(**options), site.filesystem(**options, **on_disk)]
        self.rounds: collections.Counter[str] = collections.Counter()
        self._in_use: dict[str, tuple] = {}  # By job: the file that it is reading, and the right bytes.
        self.is_on = threading.Event()  # Between forks they finish their jobs and rest, to save time.
        self._is_over = False
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        jobs = {
            "streams": self._stream,
            "random reads": self._read_at_random,
            "cats": self._cat,
            "uploads": self._upload,
            "prunings": self._prune,
        }
        self._threads = [start(functools.partial(self._repeat, *job)) for job in jobs.items()]

    def stop(self) -> None:
        self._is_over = True
        self.is_on.set()
        for thread in self._threads:
            thread.join()

    def use_in_child(self, fs) -> None:
        for file, data in self._in_use.values():
            file.seek(0)
            check(file.read() == data, "A child read wrong bytes from another thread's file")
        self._cat(fs)
        self._stream(self._site.filesystem(skip_instance_cache=False))
        self._clock.sleep(1)

    def _repeat(self, name: str, job) -> None:
        while self.is_on.wait() and not (self._is_over and self.rounds[name]):
            job(self._site.random.choice(self.filesystems))
            self.rounds[name] += 1

    def _open(self, fs, job: str) -> tuple:
        name, data = self._site.pick()
        self._in_use[job] = opened = fs.open(name), data
        return opened

    def _stream(self, fs) -> None:
        file, data = self._open(fs, "stream")
        check(b"".join(iter(lambda: file.read(_STEP_BYTES), b"")) == data, "A stream gave wrong bytes")

    def _read_at_random(self, fs) -> None:
        file, data = self._open(fs, "random")
        for offset in self._site.random.sample(range(len(data)), 5):
            file.seek(offset)
            check(file.read(5000) == data[offset : offset + 5000], "A random read gave wrong bytes")

    def _cat(self, fs) -> None:
        wanted = dict(self._site.pick() for _ in range(2))
        check(fs.cat(list(wanted)) == wanted, "cat gave wrong bytes")

    def _upload(self, fs) -> None:
        name, data = self._site.new_name(), self._site.several_parts()
        with fs.open(name, "wb") as file:
            file.write(data)
        check(fs.cat(name) == data, "An upload holds wrong bytes")
        fs.rm(name)

    def _prune(self, fs) -> None:
        self._clock.sleep(0.5)
        time.sleep(0.02)
