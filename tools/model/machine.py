"""The operations, and what each may give. The caches hold a few blocks, so that every path is crowded."""

import collections
import contextlib
import dataclasses
import errno
import itertools
import math
import multiprocessing
import pickle
import random
import shutil
import tempfile
import threading
import uuid
from pathlib import Path
from unittest import mock

import warmfs
from tools.disk_usage import usage
from tools.model.sites import Site
from tools.model.stepping import rule
from warmfs.errors import MAY_HAVE_LANDED
from warmfs.runtime.loop import run

BLOCK, TTL = 4096, 60
CACHE_BYTES, DISK_BYTES = 4 * BLOCK, 2**20

_NAMES = ["a", "b", "in/c"]
_CLIENTS = ["ram", "disk", "bare", "trusting"]
_LARGE = 33 * BLOCK  # Three blocks of the disk.
_SIZES = [0, 1, 100, BLOCK - 1, BLOCK, 2 * BLOCK + 1, 3 * BLOCK, 9 * BLOCK + 5] * 2 + [_LARGE]
_OFFSETS = [None] * 40 + [0, 1, BLOCK - 1, BLOCK] * 5 + [*range(0, 10 * BLOCK, 1021)]
_EDGES = [*_OFFSETS, *range(-1, -3 * BLOCK, -1021)]
_EITHER = [False, True]
_PICKS = range(12)
_PLACEHOLDER = "in"  # An object of the folder's name.
_FORKING = multiprocessing.get_context("fork")
_PATIENCE_SECONDS = 300


@dataclasses.dataclass(eq=False)
class Version:
    data: bytes | None  # None while there is no such file.
    ended: float = math.inf  # When it was replaced.
    replaced_by: str = ""  # Which client did that.
    # By client: the flips that it has been given, and those of them that it has since been told of.
    damage: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    known_damage: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(set))


@dataclasses.dataclass
class OpenReader:
    file: object
    client: str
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


@dataclasses.dataclass
class Closer:
    file: object

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.file.close()


class Clock(warmfs.FakeClock):
    def sleep(self, seconds: float) -> None:
        """Only the model moves it."""


class Model:
    counts: collections.Counter = collections.Counter()  # noqa: RUF012

    def __init__(self, site: Site, seed: int) -> None:
        self.site, self.root = site, f"{site.root}/{uuid.uuid4().hex}"
        self.folder = Path(tempfile.mkdtemp(prefix="warmfs-model-"))
        self.bytes_written_to_disk = 0
        self.now, self.noise = 0.0, random.Random(seed)
        self.history: dict[str, list[Version]] = collections.defaultdict(lambda: [Version(None)])
        self.readers: list[OpenReader] = []
        self.writers: list[OpenWriter] = []
        small = {"cache_bytes": CACHE_BYTES, "cache_block_size": BLOCK, "part_size": 8 * BLOCK}
        on_disk = {"cache_dir": self.folder, "cache_dir_bytes": DISK_BYTES}
        settings = {
            "ram": small,
            "disk": small | on_disk,
            "bare": small | {"cache_bytes": 0},
            "trusting": small | on_disk | {"metadata_ttl": TTL},
        }
        self.clocks = {name: Clock(0) for name in settings}  # One each gives a cache each.
        self.clients = {
            name: site.connect(clock=self.clocks[name], **each) for name, each in settings.items()
        }

    def close(self) -> None:
        for writer in self.writers:
            writer.file.discard()
        for reader in self.readers:
            reader.file.close()
        self.pending_uploads = self.site.pending_uploads()
        self.site.clear(self.root)
        shutil.rmtree(self.folder, ignore_errors=True)

    def check_closed(self) -> None:
        assert not self.pending_uploads, "an upload was left pending"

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
        except OSError as error:  # After a lost reply, rivals may have left no trace of the write's id.
            if not (is_due and self.site.has_faults and MAY_HAVE_LANDED in str(error)):
                raise
            self.counts["unknown outcomes"] += 1
        else:
            assert not is_due, f"no {kind.__name__}"

    @contextlib.contextmanager
    def tolerating_damage(self, client: str, name: str, versions: list[Version]):
        """A read may fail if a body has been damaged. The client then knows, and its caches must be clean."""
        try:
            yield
        except OSError as error:
            if error.errno != errno.EIO or "The bytes that arrived" not in str(error):
                raise
            assert self.site.flips[self.path(name)], "damage that did not happen"
            self.counts["damage errors"] += 1
            if len(versions) == 1:
                versions[0].known_damage[client] |= versions[0].damage[client]

    def fitting(self, client: str, name: str, versions: list[Version], span: slice, found: bytes | None):
        """Those that `found` is that span of. No checksum covers a part, so it may hold flipped bits."""
        exact = [each for each in versions if (each.data and each.data[span]) == found]
        if exact or found is None:
            return exact
        flips, fitting = self.site.flips[self.path(name)].copy(), []
        for each in versions:
            start, end, _ = span.indices(len(each.data or b""))
            if each.data and end - start == len(found) < len(each.data):
                given = {(at, n) for at, n in flips.items() if start <= at < end}
                given = {(at, n) for at, n in given if found[at - start] != each.data[at]}
                mended = bytearray(found)
                for at, _ in given:
                    mended[at - start] ^= 1
                if mended == each.data[span]:
                    assert not given & each.known_damage[client], "bytes that were known to be damaged"
                    each.damage[client] |= given
                    fitting.append(each)
        return fitting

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

    @rule(client=_CLIENTS, source=_NAMES, goal=_NAMES, is_move=_EITHER)
    def copy(self, client, source, goal, is_move):
        fs, data = self.clients[client], self.current(source).data
        with self.raising(FileNotFoundError, data is None):
            (fs.mv if is_move else fs.copy)(self.path(source), self.path(goal))
            if source != goal:
                self.record(client, goal, data)
                if is_move:
                    self.record(client, source, None)

    @rule(weight=3, client=_CLIENTS, name=_NAMES, start=_EDGES, end=_EDGES)
    def cat(self, client, name, start, end):
        with self.tolerating_damage(client, name, visible := self.visible(client, name)):
            try:
                found = self.clients[client].cat_file(self.path(name), start, end)
            except FileNotFoundError:
                found = None
            assert self.fitting(client, name, visible, slice(start, end), found), "stale or wrong bytes"

    @rule(
        weight=2,
        client=_CLIENTS,
        name=_NAMES,
        size=_SIZES,
        pieces=range(2, 6),
        way=["calls", "one file", "files"],
        is_warm=_EITHER,
    )
    def read_all_in_pieces(self, client, name, size, pieces, way, is_warm):
        """In any order, and whatever is evicted between them, they add up to the object or one raises."""
        self.pipe(client, name, size)
        if is_warm:
            self.cat(client, name, None, None)
        fs, path, version = self.clients[client], self.path(name), self.current(name)
        edges = [0, *sorted(self.noise.randint(0, size) for _ in range(pieces - 1)), size]
        spans, found = list(itertools.pairwise(edges)), {}
        self.noise.shuffle(spans)
        with self.tolerating_damage(client, name, [version]), contextlib.ExitStack() as cleanup:
            file = None
            for start, end in spans:
                if self.noise.random() < 0.3:
                    fs.client._session.pool.drop_all()
                    self.site.owes_a_flip = self.noise.random() < 0.5
                if way == "files" or (way == "one file" and not file):
                    cleanup.close()
                    file = cleanup.enter_context(fs.open(path))
                if file:
                    file.seek(start)
                piece = found[start, end] = file.read(end - start) if file else fs.cat_file(path, start, end)
                assert self.fitting(client, name, [version], slice(start, end), piece), "stale or wrong bytes"
            assert b"".join(found[span] for span in sorted(found)) == version.data, "damage went unnoticed"

    @rule(client=_CLIENTS, is_there=_EITHER)
    def place_a_placeholder(self, client, is_there):
        if is_there:
            self.pipe(client, _PLACEHOLDER, 0)
        elif self.current(_PLACEHOLDER).data is not None:
            self.remove(client, _PLACEHOLDER)

    @rule(lambda self: self.current("in/c").data is not None, client=_CLIENTS, is_move=_EITHER)
    def copy_the_folder(self, client, is_move):
        fs = self.clients[client]
        (fs.mv if is_move else fs.copy)(self.path("in/"), self.path("out/"), recursive=True)
        self.record(client, "out/c", self.current("in/c").data)
        if is_move:
            self.record(client, "in/c", None)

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
            with self.tolerating_damage(client, name, self.visible(client, name)):
                self.clients[client].prefetch(self.path(name))

    @rule(client=["disk", "trusting"], name=_NAMES)
    def local_path(self, client, name):
        with self.tolerating_damage(client, name, visible := self.visible(client, name)):
            try:
                with self.clients[client].local_path(self.path(name)) as path:
                    found = Path(path).read_bytes()
            except FileNotFoundError:
                found = None
            assert found in [each.data for each in visible], "stale or wrong bytes"

    @rule(lambda self: len(self.readers) < 4, client=_CLIENTS, name=_NAMES)
    def open_reader(self, client, name):
        with self.tolerating_damage(client, name, visible := self.visible(client, name)):
            try:
                file = self.clients[client].open(self.path(name))
            except FileNotFoundError:
                assert self.current(name).data is None
                return
            candidates = [each for each in visible if each.data is not None and len(each.data) == file.size]
            assert candidates, "a stale file"
            self.readers.append(OpenReader(file, client, name, candidates))

    @rule(lambda self: self.readers, weight=3, pick=_PICKS, offset=_OFFSETS, size=_SIZES)
    def read(self, pick, offset, size):
        reader = self.readers[pick % len(self.readers)]
        if offset is not None:
            reader.position = reader.file.seek(offset)
        wanted = slice(reader.position, reader.position + size)
        try:
            with self.tolerating_damage(reader.client, reader.name, reader.candidates):
                found = reader.file.read(size)
                reader.candidates = self.fitting(reader.client, reader.name, reader.candidates, wanted, found)
                assert reader.candidates, "bytes of two versions"
                reader.position += len(found)
        except warmfs.ObjectChangedError:
            assert reader.candidates != [self.current(reader.name)], "a change that did not happen"
            self.counts["changed-object errors"] += 1
        assert reader.position == reader.file.tell(), "a wrong position"

    @rule(weight=0.2, client=_CLIENTS, rival=_CLIENTS, name=_NAMES, before=_SIZES, after=_SIZES)
    def read_across_a_rewrite(self, client, rival, name, before, after):
        """Chance alone seldom lines these up."""
        self.pipe(rival, name, _LARGE)
        self.open_reader(client, name)
        self.read(-1, None, before)
        self.rewrite_at_the_same_size(rival, name)
        self.read(-1, None, after)
        self.hand_on_reader(-1, "closed")

    @rule(lambda self: self.readers, pick=_PICKS, fate=["closed", "closed", "pickled"] * 3 + ["forked"])
    def hand_on_reader(self, pick, fate):
        reader = self.readers[pick % len(self.readers)]
        if fate == "forked":
            with mock.patch.object(self.site, "flips_bits", False):  # The child would not hear of them.
                _finish(child := _FORKING.Process(target=self.read, args=(pick, None, 9 * BLOCK)))
            assert child.exitcode == 0, "a forked reader failed"
            return
        file = reader.file
        if fate == "pickled":
            reader.file = pickle.loads(pickle.dumps(file))
        else:
            self.readers.remove(reader)
        file.close()

    @rule(lambda self: len(self.writers) < 3, client=_CLIENTS, name=_NAMES, mode="wxa")
    def open_writer(self, client, name, mode):
        with self.raising(FileExistsError, mode == "x" and self.current(name).data is not None):
            file = self.clients[client].open(self.path(name), f"{mode}b")
            self.writers.append(OpenWriter(file, client, name, mode, self.current(name)))

    @rule(lambda self: self.writers, weight=2, pick=_PICKS, size=_SIZES)
    def write(self, pick, size):
        writer, buffer = self.writers[pick % len(self.writers)], bytearray(self.noise.randbytes(size))
        writer.data += buffer
        try:
            with self.tolerating_damage(writer.client, writer.name, []):
                writer.file.write(buffer)
        except warmfs.ObjectChangedError:
            assert writer.base is not self.current(writer.name)
        if writer.file.has_failed:
            assert writer.mode == "a"
            self.writers.remove(writer)
            writer.file.discard()
        buffer[:] = bytes(size)

    @rule(lambda self: self.writers, pick=_PICKS)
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

    @rule(lambda self: self.writers, pick=_PICKS, way=["with", "finally", "exit stack", "own exit"])
    def raise_in_writer(self, pick, way):
        file = self.writers.pop(pick % len(self.writers)).file
        self.counts["dying writers"] += 1
        with contextlib.suppress(Interrupted), contextlib.ExitStack() as stack:
            if way == "exit stack":
                stack.callback(file.close)
            try:
                with {"with": file, "own exit": Closer(file)}.get(way, contextlib.nullcontext()):
                    raise Interrupted
            finally:
                if way == "finally":
                    file.close()

    @rule(client=_CLIENTS, name=_NAMES, size=_SIZES, is_child=[True] + [False] * 9, dies=_EITHER)
    def leave_a_writer_unclosed(self, client, name, size, is_child, dies):
        """In a thread or a child, which ends well or of an exception."""
        data = self.noise.randbytes(size + 1)

        def work():
            file = self.clients[client].open(self.path(name), "wb")
            file.write(data)
            if dies:
                raise SystemExit(1)

        is_child &= self.site.is_shared_with_children
        with mock.patch.object(threading, "excepthook"):
            _finish((_FORKING.Process if is_child else threading.Thread)(target=work))
        self.counts["dying writers"] += dies
        if not dies:
            self.record("" if is_child else client, name, data)

    @rule(
        client=["ram", "disk", "bare"],
        name=_NAMES,
        call=["exists", "cat", "open"],
    )
    def be_refused(self, client, name, call):
        """Neither as "missing" nor with cached bytes."""
        refusing = dict.fromkeys(["stat", "read", "list_page"], mock.Mock(side_effect=PermissionError))
        fs = self.clients[client]
        with mock.patch.multiple(fs.client._session.store, **refusing), self.raising(PermissionError, True):
            getattr(fs, call)(self.path(name))

    @rule(seconds=[1, TTL, 3601, 8 * 86400])
    def pass_time(self, seconds):
        for writer in self.writers:  # A part that is being retried would rightly give up after such a leap.
            with contextlib.suppress(OSError):  # The writer's next call raises it again.
                run(writer.file._upload._parts.drain())
        self.now += seconds
        for clock in self.clocks.values():
            clock.set_now_seconds(self.now)

    def check(self) -> None:
        self.counts["operations"] += 1
        stored = self.site.contents(f"{self.root}/")
        expected = {self.path(name): self.current(name).data for name in self.history}
        assert stored == {name: data for name, data in expected.items() if data is not None}, "a wrong write"
        for name, fs in self.clients.items():  # `stats()` would work out much else.
            assert fs.client._session.pool.size <= CACHE_BYTES * (name != "bare"), "too much in RAM"
        written = sum(
            self.clients[name].client._session.stats.counts.bytes_fetched for name in ("disk", "trusting")
        )
        if written > self.bytes_written_to_disk:
            self.bytes_written_to_disk = written
            assert usage(self.folder) <= DISK_BYTES, "too much on disk"


def _finish(worker: threading.Thread | _FORKING.Process) -> None:
    """It waits a second at a time, so that a pause of the whole run counts as one."""
    worker.start()
    for _ in range(_PATIENCE_SECONDS):
        worker.join(1)
        if not worker.is_alive():
            return
    if isinstance(worker, _FORKING.Process):
        worker.kill()
    raise AssertionError("a thread or child hung")
