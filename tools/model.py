"""Random operations by several clients, checked against a dict.

    python -m tools.model --operations 100000

The clients share the memory store. Their caches are a few blocks large, so that every path is crowded.
"""

import argparse
import collections
import contextlib
import dataclasses
import logging
import math
import os
import pickle
import random
import shutil
import signal
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import warmfs
from tools.disk_usage import usage
from warmfs.stores.memory import MemoryStore

BLOCK, TTL = 4096, 60
CACHE_BYTES, DISK_BYTES = 4 * BLOCK, 2 * 2**20
STEPS = 50

_NAMES = st.sampled_from(["a", "b", "in/c"])
_CLIENTS = st.sampled_from(["ram", "disk", "bare", "trusting"])
_SIZES = st.sampled_from([0, 1, 100, BLOCK - 1, BLOCK, 2 * BLOCK + 1, 3 * BLOCK, 9 * BLOCK + 5, 150 * BLOCK])
_EDGES = st.none() | st.integers(-3 * BLOCK, 10 * BLOCK)
_PICKS = st.integers(0, 7)


@dataclasses.dataclass(eq=False)
class Version:
    data: bytes | None  # None while there is no such file.
    ended: float = math.inf  # When it was replaced.
    replaced_by: str = ""  # Which client did that.


@dataclasses.dataclass
class OpenReader:
    file: object
    name: str
    candidates: list[Version]  # Those that it may have opened, and that fit all it has read.
    position: int = 0


@dataclasses.dataclass
class OpenWriter:
    file: object
    client: str
    name: str
    mode: str
    base: Version
    data: bytes = b""


class Interrupted(Exception):
    pass


class Model(RuleBasedStateMachine):
    counts: collections.Counter = collections.Counter()  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self.root, self.folder = f"/{uuid.uuid4().hex}", Path(tempfile.mkdtemp(prefix="warmfs-model-"))
        self.now, self.noise = 0.0, random.Random(0)
        self.history: dict[str, list[Version]] = collections.defaultdict(lambda: [Version(None)])
        self.readers: list[OpenReader] = []
        self.writers: list[OpenWriter] = []
        small = {"cache_bytes": CACHE_BYTES, "cache_block_size": BLOCK, "part_size": 3 * BLOCK}
        on_disk = {"cache_dir": self.folder, "cache_dir_bytes": DISK_BYTES}
        settings = {
            "ram": small,
            "disk": small | on_disk,
            "bare": small | {"cache_bytes": 0},
            "trusting": small | on_disk | {"metadata_ttl": TTL},
        }
        self.clocks = {name: warmfs.FakeClock(0) for name in settings}  # One each gives a cache each.
        self.clients = {
            name: warmfs.filesystem("memory", skip_instance_cache=True, clock=self.clocks[name], **options)
            for name, options in settings.items()
        }

    def teardown(self) -> None:
        for writer in self.writers:
            writer.file.discard()
        for reader in self.readers:
            reader.file.close()
        with contextlib.suppress(FileNotFoundError):
            self.clients["bare"].rm(self.root, recursive=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def current(self, name: str) -> Version:
        return self.history[name][-1]

    def record(self, client: str, name: str, data: bytes | None) -> None:
        self.current(name).ended, self.current(name).replaced_by = self.now, client
        self.history[name].append(Version(data))

    def visible(self, client: str, name: str) -> list[Version]:
        """What the client may see. Trust covers only others' recent changes, and never "missing"."""
        *past, current = self.history[name]
        found = [current]
        for version in reversed(past if client == "trusting" else []):
            if version.replaced_by == client or version.ended < self.now - TTL:
                break
            found += [version] * (version.data is not None)
        return found

    @contextlib.contextmanager
    def raising(self, kind: type[OSError], is_due: bool):
        try:
            yield
        except kind:
            assert is_due, f"{kind.__name__} without a cause"
        else:
            assert not is_due, f"no {kind.__name__}"

    @rule(client=_CLIENTS, name=_NAMES, size=_SIZES)
    def pipe(self, client, name, size):
        self.clients[client].pipe(self.path(name), data := self.noise.randbytes(size))
        self.record(client, name, data)

    @rule(client=_CLIENTS, name=_NAMES)
    def rewrite_at_the_same_size(self, client, name):
        self.pipe(client, name, len(self.current(name).data or b""))

    @rule(client=_CLIENTS, name=_NAMES)
    def remove(self, client, name):
        with self.raising(FileNotFoundError, self.current(name).data is None):
            self.clients[client].rm_file(self.path(name))
            self.record(client, name, None)

    @rule(client=_CLIENTS, source=_NAMES, goal=_NAMES, is_move=st.booleans())
    def copy(self, client, source, goal, is_move):
        fs, data = self.clients[client], self.current(source).data
        with self.raising(FileNotFoundError, data is None):
            (fs.mv if is_move else fs.copy)(self.path(source), self.path(goal))
            if source != goal:
                self.record(client, goal, data)
                if is_move:
                    self.record(client, source, None)

    @rule(client=_CLIENTS, name=_NAMES, start=_EDGES, end=_EDGES)
    def cat(self, client, name, start, end):
        allowed = [each.data and each.data[start:end] for each in self.visible(client, name)]
        try:
            found = self.clients[client].cat_file(self.path(name), start, end)
        except FileNotFoundError:
            found = None
        assert found in allowed, "stale or wrong bytes"

    @rule(client=_CLIENTS, name=_NAMES)
    def info(self, client, name):
        allowed = [None if each.data is None else len(each.data) for each in self.visible(client, name)]
        try:
            found = self.clients[client].size(self.path(name))
        except FileNotFoundError:
            found = None
        assert found in allowed, "a stale size"

    @rule(client=_CLIENTS)
    def find(self, client):
        found = {
            name: each["size"] for name, each in self.clients[client].find(self.root, detail=True).items()
        }
        there = {
            self.path(name): len(data)
            for name in self.history
            if (data := self.current(name).data) is not None
        }
        assert found == there or client == "trusting", "a stale listing"

    @rule(client=_CLIENTS, name=_NAMES)
    def prefetch(self, client, name):
        if self.current(name).data is not None and client != "bare":
            self.clients[client].prefetch(self.path(name))

    @rule(client=st.sampled_from(["disk", "trusting"]), name=_NAMES)
    def local_path(self, client, name):
        try:
            with self.clients[client].local_path(self.path(name)) as path:
                found = Path(path).read_bytes()
        except FileNotFoundError:
            found = None
        assert found in [each.data for each in self.visible(client, name)], "stale or wrong bytes"

    @precondition(lambda self: len(self.readers) < 4)
    @rule(client=_CLIENTS, name=_NAMES)
    def open_reader(self, client, name):
        visible = self.visible(client, name)
        try:
            file = self.clients[client].open(self.path(name))
        except FileNotFoundError:
            assert self.current(name).data is None
            return
        candidates = [each for each in visible if each.data is not None and len(each.data) == file.size]
        assert candidates, "a stale file"
        self.readers.append(OpenReader(file, name, candidates))

    @precondition(lambda self: self.readers)
    @rule(pick=_PICKS, offset=st.none() | st.integers(0, 10 * BLOCK), size=_SIZES)
    def read(self, pick, offset, size):
        reader = self.readers[pick % len(self.readers)]
        if offset is not None:
            reader.position = reader.file.seek(offset)
        try:
            found = reader.file.read(size)
        except warmfs.ObjectChangedError:
            assert reader.candidates != [self.current(reader.name)], "a change that did not happen"
            self.counts["changed-object errors"] += 1
            reader.position = reader.file.tell()
            return
        wanted = slice(reader.position, reader.position + size)
        reader.candidates = [each for each in reader.candidates if each.data[wanted] == found]
        assert reader.candidates, "bytes of two versions"
        reader.position += len(found)

    @rule(client=_CLIENTS, rival=_CLIENTS, name=_NAMES, before=_SIZES, after=_SIZES)
    def read_across_a_rewrite(self, client, rival, name, before, after):
        """Chance alone seldom lines these up."""
        self.pipe(rival, name, 150 * BLOCK)
        self.open_reader(client, name)
        self.read(-1, None, before)
        self.rewrite_at_the_same_size(rival, name)
        self.read(-1, None, after)
        self.hand_on_reader(-1, "closed")

    @precondition(lambda self: self.readers)
    @rule(pick=_PICKS, fate=st.sampled_from(["closed", "pickled", "forked"]))
    def hand_on_reader(self, pick, fate):
        reader = self.readers[pick % len(self.readers)]
        if fate == "forked":
            assert _in_a_child(lambda: self.read(pick, None, 9 * BLOCK)), "a forked reader failed"
            return
        file = reader.file
        if fate == "pickled":
            reader.file = pickle.loads(pickle.dumps(file))
        else:
            self.readers.remove(reader)
        file.close()

    @precondition(lambda self: len(self.writers) < 3)
    @rule(client=_CLIENTS, name=_NAMES, mode=st.sampled_from("wxa"))
    def open_writer(self, client, name, mode):
        with self.raising(FileExistsError, mode == "x" and self.current(name).data is not None):
            file = self.clients[client].open(self.path(name), f"{mode}b")
            self.writers.append(OpenWriter(file, client, name, mode, self.current(name)))

    @precondition(lambda self: self.writers)
    @rule(pick=_PICKS, size=_SIZES)
    def write(self, pick, size):
        writer, buffer = self.writers[pick % len(self.writers)], bytearray(self.noise.randbytes(size))
        writer.data += buffer
        try:
            writer.file.write(buffer)
        except warmfs.ObjectChangedError:
            assert writer.mode == "a"
            assert writer.base is not self.current(writer.name)
            self.writers.remove(writer)
            writer.file.discard()
        buffer[:] = bytes(size)

    @precondition(lambda self: self.writers)
    @rule(pick=_PICKS)
    def close_writer(self, pick):
        writer = self.writers.pop(pick % len(self.writers))
        base, current = writer.base.data if writer.mode == "a" else None, self.current(writer.name)
        if base is not None and not writer.data:
            writer.file.close()
            return
        if base is not None:
            expectation = self.raising(warmfs.ObjectChangedError, current is not writer.base)
        else:
            expectation = self.raising(FileExistsError, writer.mode != "w" and current.data is not None)
        with expectation:
            writer.file.close()
            self.record(writer.client, writer.name, (base or b"") + writer.data)

    @precondition(lambda self: self.writers)
    @rule(pick=_PICKS)
    def raise_in_writer(self, pick):
        with contextlib.suppress(Interrupted), self.writers.pop(pick % len(self.writers)).file:
            raise Interrupted

    @rule(
        client=st.sampled_from(["ram", "disk", "bare"]),
        name=_NAMES,
        call=st.sampled_from(["exists", "cat", "open"]),
    )
    def be_refused(self, client, name, call):
        """Neither as "missing" nor with cached bytes."""
        refusing = dict.fromkeys(["stat", "read", "list_page"], mock.Mock(side_effect=PermissionError))
        fs = self.clients[client]
        with mock.patch.multiple(fs._backend.store, **refusing), self.raising(PermissionError, True):
            getattr(fs, call)(self.path(name))

    @rule(seconds=st.sampled_from([1, TTL, 3601, 8 * 86400]))
    def pass_time(self, seconds):
        self.now += seconds
        for clock in self.clocks.values():
            clock.set_now_seconds(self.now)

    @invariant()
    def the_store_holds_whole_writes_only(self):
        self.counts["operations"] += 1
        store = self.clients["bare"]._backend.store
        listed = MemoryStore.list_page(store, f"{self.root}/", recursive=True, token=None).entries
        stored = {entry.name: store._get(entry.name).data for entry in listed if not entry.is_directory}
        expected = {self.path(name): self.current(name).data for name in self.history}
        assert stored == {name: data for name, data in expected.items() if data is not None}, "a wrong write"

    @invariant()
    def the_caches_are_bounded(self):
        for name, fs in self.clients.items():
            assert fs.stats().ram_bytes <= CACHE_BYTES * (name != "bare"), "too much in RAM"
        assert usage(self.folder) <= 1.1 * DISK_BYTES, "too much on disk"


def _in_a_child(work) -> bool:
    if not (child := os.fork()):
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            work()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def run(examples: int, seed: int, *, shrink: bool = True) -> None:
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=STEPS,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
    )
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: Model()), settings=settings)


def find_a_failure(examples: int, seed: int) -> None:
    """Raises the first, unshrunk. Read-ahead runs on threads, so it need not fail the same way twice."""
    try:
        run(examples, seed, shrink=False)
    except hypothesis.errors.FlakyFailure as failures:
        raise failures.exceptions[0] from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("warmfs").setLevel(logging.ERROR)  # Each discarded write is a warning.
    seed = arguments.seed
    while Model.counts["operations"] < arguments.operations:
        run(50, seed)
        seed += 1
    print(", ".join(f"{count:,} {what}" for what, count in Model.counts.items()))


if __name__ == "__main__":
    main()
