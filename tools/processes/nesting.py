"""Bulk calls inside bulk calls, from many threads at once, on pools too small for them."""

import functools
import threading
import uuid

import fsspec
import numpy as np
from fsspec.implementations.dirfs import DirFileSystem

import warmfs
from tools.processes.sites import KIB, Site, check, expect_progress, start

CONCURRENCIES = (1, 2, None)


def run(site: Site, threads: int) -> dict[str, int]:
    site.fill(3, 2 * site.part_size + 100)
    done: list[int] = []
    for concurrency in CONCURRENCIES:
        for has_disk in (False, True):
            expect_progress()
            options = {"max_concurrency": concurrency, "cache_bytes": 4 * site.part_size + 64 * KIB}
            jobs = _Jobs(site, options | (site.disk_options() if has_disk else {}))
            kinds = [jobs.call_from_callback, jobs.go_through_wrappers, jobs.stream, jobs.save_checkpoints]
            shift = len(done)  # With few threads, the kinds take turns.
            chosen = [kinds[(shift + index) % len(kinds)] for index in range(threads)]
            for thread in [start(functools.partial(lambda job: done.append(job()), job)) for job in chosen]:
                thread.join()
    return {"pools": 2 * len(CONCURRENCIES), "threads on each": threads, "calls": sum(done)}


class _Jobs:
    """Each returns the number of calls that it made. They all share one pool of workers."""

    def __init__(self, site: Site, options: dict) -> None:
        self._site = site
        self._options = options
        self._fs = site.filesystem(**options, skip_instance_cache=False)

    def call_from_callback(self) -> int:
        nested: list[int] = []

        def nest() -> None:
            self._cat_and_write(self._fs)
            nested.append(3)

        count = self._transfer(self._fs, lambda: _Nesting(nest))
        check(nested, "No callback was called")
        return count + sum(nested)

    def go_through_wrappers(self) -> int:
        """Behind another filesystem, ours is not recognised, so there are two pools and two caches."""
        hidden = DirFileSystem(self._site.root, self._fs, skip_instance_cache=True)
        hidden.path = ""  # Names pass through as they are.
        wrappers = [warmfs.filesystem("warm", fs=inner, **self._options) for inner in (self._fs, hidden)]
        return sum(self._transfer(fs, fsspec.Callback) for fs in wrappers)

    def stream(self) -> int:
        """Read-ahead queues work for blocks that the bulk calls want too, and is then given up."""
        for _ in range(4):
            for name, data in self._site.objects.items():
                with self._fs.open(name) as file:
                    found = b"".join(file.read(10 * KIB) for _ in range(5))
                check(found == data[: 50 * KIB], "A stream gave wrong bytes")
            check(self._fs.cat(list(self._site.objects)) == self._site.objects, "cat gave wrong bytes")
        return 4

    def save_checkpoints(self) -> int:
        url = self._fs.unstrip_protocol(self._site.new_name())
        # A `warm::` URL names the filesystem underneath by itself.
        options = {name: value for name, value in self._fs.storage_options.items() if name != "fs"}
        options["single_writer"] = self._site.store == "warm"  # Which has no conditional writes.
        manager = warmfs.checkpoint.CheckpointManager(url, keep_last=1, **options)
        state = {name: np.frombuffer(self._site.several_parts(), np.uint8) for name in "ab"}
        for step in (1, 2):
            manager.save(step, state, wait=False)
        manager.wait()
        restored = manager.restore()
        check(all(np.array_equal(restored[name], state[name]) for name in state), "A checkpoint differs")
        return 3

    def _transfer(self, fs, callback) -> int:
        site = self._site
        local, uploaded, copied = str(site.folder / uuid.uuid4().hex), site.new_name(), site.new_name()
        fs.get(f"{site.root}/data", local, recursive=True, callback=callback())
        fs.put(local, uploaded, recursive=True, callback=callback())
        fs.cp(uploaded, copied, recursive=True)
        found = fs.cat(fs.find(copied))
        check(list(found.values()) == list(site.objects.values()), "get, put and cp changed bytes")
        fs.rm([uploaded, copied], recursive=True)
        return 5

    def _cat_and_write(self, fs) -> None:
        check(fs.cat(list(self._site.objects)) == self._site.objects, "cat gave wrong bytes")
        written = {self._site.new_name(): self._site.several_parts() for _ in range(2)}
        fs.pipe(written)
        fs.rm(list(written))


class _Nesting(fsspec.Callback):
    """Works once in each thread that reports a file's bytes, while the other reporters wait."""

    def __init__(self, work) -> None:
        super().__init__()
        self._work = work
        self._threads: set[int] = set()

    def branched(self, *paths, **options) -> "_Nesting":
        return self

    def relative_update(self, inc: int = 1) -> None:
        if threading.get_ident() not in self._threads and len(self._threads) < 2:
            self._threads.add(threading.get_ident())
            self._work()
