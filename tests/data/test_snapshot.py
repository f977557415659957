import doctest
import hashlib
import os
import pickle
import random
import struct
import tracemalloc
import uuid
from unittest import mock

import pytest

import warmfs
from tests.helpers import in_threads, random_bytes, run_python, start_fork
from warmfs.client import Entry
from warmfs.data import Snapshot
from warmfs.data.table import TableBuilder
from warmfs.runtime.loop import run
from warmfs.stores.checksums import Checksum, Guess
from warmfs.stores.memory import MemoryStore


@pytest.fixture
def unplug(monkeypatch):
    def refuse(*arguments, **named):
        raise PermissionError

    def unplug():
        for method in ("stat", "read"):
            monkeypatch.setattr(MemoryStore, method, refuse)

    return unplug


def test_it_is_a_sorted_sequence_of_names(url, files):
    snapshot, names = Snapshot.take(url), list(files)
    assert (list(snapshot), snapshot[-1], snapshot[3:20:5]) == (names, names[-1], names[3:20:5])
    assert [snapshot.index(name) for name in names] == list(range(40))
    assert ("a/00.bin" in snapshot, "a" in snapshot, "z" in snapshot) == (True, False, False)
    assert (snapshot.url(0), snapshot.size("b/01.bin")) == (f"{url}/a/00.bin", 101)
    with pytest.raises(IndexError):
        snapshot.read(40)
    with pytest.raises(FileNotFoundError, match=r"relative, such as 'a/00\.bin'"):
        snapshot.read(snapshot.url(0))


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("a/0[02].bin", ["00.bin", "02.bin"]),
        ("*/0[01].bin", ["a/00.bin", "b/01.bin"]),
        ("**/39.*", ["b/39.bin"]),
        ("a/00.bin", ["00.bin"]),
        ("{a/00,b/01}.bin", ["a/00.bin", "b/01.bin"]),
        ("[b]/{01..01}.bin", ["b/01.bin"]),
        (["b/01.bin", "a/00.*", "a/00.bin"], ["a/00.bin", "b/01.bin"]),
    ],
)
def test_patterns_braces_and_lists(url, files, source, names):
    given = f"{url}/{source}" if isinstance(source, str) else [f"{url}/{each}" for each in source]
    assert list(Snapshot.take(given)) == names


@pytest.mark.parametrize("source", ["c", "*.bin", "a/{00..01}.bin", "a/*.jpg"])
def test_what_stands_for_no_file_is_an_error(url, files, source):
    with pytest.raises(FileNotFoundError):
        Snapshot.take(f"{url}/{source}")


def test_an_existing_name_means_itself_and_placeholders_are_no_files(fs, root, url):
    fs.pipe({f"{root}/x[1]{{a,b}}/{name}": b"" for name in ("empty", "d", "d/1", "d.txt")})
    assert list(Snapshot.take(f"{url}/x[1]{{a,b}}")) == ["d.txt", "d/1", "empty"]
    assert list(Snapshot.take(f"{url}/x[1]{{a,b}}/d")) == ["1"]


def test_local_folders_with_links_and_odd_names(tmp_path):
    for name in ("data/a\nb", "data/日本", "other/linked"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "data/link").symlink_to(tmp_path / "other")
    snapshot = Snapshot.take(tmp_path / "data")
    assert list(snapshot) == ["a\nb", "link/linked", "日本"]
    assert snapshot.open("日本", "r", encoding="utf-8").read() == "data/日本"
    (tmp_path / "other/back").symlink_to(tmp_path / "data")
    with pytest.raises(OSError, match="leads back"):
        Snapshot.take(tmp_path / "data")


@pytest.mark.parametrize("has_disk", [False, True])
def test_cached_reads_need_no_store(fs, root, url, files, cold, tmp_path, unplug, has_disk):
    fs.pipe(f"{root}/large", large := random_bytes(1_200_000))
    options = {"cache_dir": tmp_path} if has_disk else {}
    snapshot = Snapshot.take(url, **cold(**options))
    assert snapshot.read_many(range(41)) == [*files.values(), large]
    snapshot.save(tmp_path / "saved")
    unplug()
    if has_disk:
        snapshot = Snapshot.load(tmp_path / "saved", **cold(**options))
    first = files["a/00.bin"]
    assert snapshot.read_many([("large", -5, None), 0, (0, 9, 3), "large"]) == [large[-5:], first, b"", large]
    assert (snapshot.read(0, 1, -1), snapshot.open("large").read()) == (first[1:-1], large)


@pytest.mark.parametrize("is_guess", [False, True])
def test_a_checksum_is_kept_for_later_processes_unless_it_is_a_guess(fs, root, url, cold, tmp_path, is_guess):
    fs.pipe(f"{root}/large", large := random_bytes(1_200_000))
    sure = Checksum("md5", hashlib.md5(large).digest())
    stated = Checksum("md5", bytes(16), guess=Guess("ETags")) if is_guess else sure
    with mock.patch.object(MemoryStore, "checksum", create=True, return_value=stated) as ask:
        start_fork(lambda: Snapshot.take(url, **cold(cache_dir=tmp_path)).read(0, 0, 10))()
        assert Snapshot.take(url, **cold(cache_dir=tmp_path)).read(0) == large
    assert ask.call_count == is_guess


def test_prefetching_and_local_paths(fs, root, url, files, cold, tmp_path, unplug):
    fs.pipe(f"{root}/large", large := random_bytes(1_200_000))
    snapshot = Snapshot.take(url, **cold(cache_dir=tmp_path), keep_at=tmp_path / "kept")
    fs.pipe(f"{root}/{snapshot[0]}", b"changed")
    for bring in (lambda: snapshot.prefetch([0]), snapshot.local_path(0).__enter__):
        with pytest.raises(warmfs.ObjectChangedError, match="take a new snapshot"):
            bring()
    assert snapshot.prefetch(snapshot[1:]) == []
    unplug()
    snapshot = Snapshot.load(tmp_path / "kept", **cold(cache_dir=tmp_path))
    for name, data in [("large", large), ("b/01.bin", files["b/01.bin"])] * 2:
        with snapshot.local_path(name) as path, open(path, "rb") as file:
            assert file.read() == snapshot.read(name) == data
    assert snapshot.prefetch(snapshot[1:]) == []


def test_prefetch_names_what_has_no_room(url, files, cold):
    snapshot = Snapshot.take(url, **cold(cache_bytes=0))
    assert snapshot.prefetch() == list(files)


def test_prefetching_holds_no_object_for_each_file(url, fs, root, cold):
    fs.pipe(f"{root}/a", b"")
    builder = TableBuilder(f"{root}/")
    builder.add(Entry(f"{root}/{number}", 2**30, "1") for number in range(5000))
    table, client = builder.finish(), Snapshot.take(url, **cold(cache_bytes=0))._client
    pinned = client.pin(table.entry, len(table), b"key")
    tracemalloc.start()
    try:
        assert len(run(pinned.prefetch(range(5000), None))) == 5000
        assert tracemalloc.get_traced_memory()[1] < 5000 * 100
    finally:
        tracemalloc.stop()


def test_workers_download_a_small_file_once(url, files, cold, tmp_path):
    snapshot = Snapshot.take(url, **cold(cache_dir=tmp_path))
    for wait in [start_fork(lambda: snapshot.read_many(files)) for _ in range(3)]:
        wait()
    found = snapshot.stats()
    assert (found.bytes_fetched, found.disk_misses) == (sum(map(len, files.values())), len(files))
    assert snapshot.read_many(files) == list(files.values())


def test_names_start_below_a_folder_with_a_question_mark(fs, root, url):
    fs.pipe(f"{root}/why?/a", b"a")
    assert list(Snapshot.take(f"{url}/why?")) == ["a"]


def test_a_snapshot_is_kept_in_another_kind_of_store_without_its_options(url, files, tmp_path):
    (tmp_path / "a").write_text("a")
    with mock.patch.object(warmfs.api, "locate", wraps=warmfs.api.locate) as locate:
        snapshot = Snapshot.take(tmp_path, keep_at=f"{url}/kept", max_concurrency=3)
    locate.assert_called_with(f"{url}/kept", None)
    assert (snapshot.read(0), snapshot.stats().bytes_served) == (b"a", 1)


def test_what_workers_have_read_is_known_to_all(url, files, cold, tmp_path, unplug):
    snapshot = Snapshot.take(url, **cold(cache_dir=tmp_path))
    for wait in [start_fork(lambda n=n: [snapshot.read(each) for each in range(n, 40, 4)]) for n in range(4)]:
        wait()
    unplug()
    assert snapshot.read_many(snapshot) == list(files.values())


def test_what_a_filesystem_has_prefetched_needs_no_store(root, url, files, cold, tmp_path, unplug):
    warmfs.filesystem("memory", **cold(cache_dir=tmp_path)).prefetch(root)
    snapshot = Snapshot.take(url, **cold(cache_dir=tmp_path))
    unplug()
    assert snapshot.read_many(snapshot) == list(files.values())


@pytest.mark.parametrize("identity", ["another", None])
def test_other_credentials_reach_no_cached_byte(url, files, cold, tmp_path, unplug, monkeypatch, identity):
    options = cold(cache_dir=tmp_path)
    snapshot = Snapshot.take(url, **options)
    snapshot.read_many(snapshot)
    snapshot.save(tmp_path / "saved")
    monkeypatch.setattr(MemoryStore, "credentials_identity", lambda store: identity)
    other = Snapshot.load(tmp_path / "saved", **options, max_concurrency=7)  # It shares both caches.
    assert other.read(1) == files[other[1]]
    unplug()
    assert other.read(1) == files[other[1]]
    for read in (other.read, other.open):
        with pytest.raises(PermissionError):
            read(0)


@pytest.mark.parametrize("cache_bytes", [0, "1MiB"])
def test_a_change_gives_the_pinned_version_or_an_error(fs, root, url, files, cold, cache_bytes):
    snapshot = Snapshot.take(url, **cold(cache_bytes=cache_bytes))
    before = snapshot.read_many([0, 1])
    fs.pipe({f"{root}/{snapshot[n]}": bytes(snapshot.size(n)) for n in (0, 2)})
    fs.rm([f"{root}/{snapshot[n]}" for n in (1, 3)])
    if cache_bytes:
        assert snapshot.read_many([0, 1]) == before
    for number in range(2 * bool(cache_bytes), 4):
        with pytest.raises(warmfs.ObjectChangedError, match="take a new snapshot"):
            snapshot.read(number)
        with pytest.raises(warmfs.ObjectChangedError):
            snapshot.open(number).read()


def test_an_older_stat_is_not_taken_for_a_change(fs, root, url, files, cold):
    options = cold(metadata_ttl="inf")
    warmfs.filesystem("memory", **options).cat(name := f"{root}/a/00.bin")
    fs.pipe(name, b"new")
    assert Snapshot.take(url, **options).read(0) == b"new"


def test_saving_pickling_and_ranks(fs, root, url, files):
    snapshot = Snapshot.take(f"{url}/*/*")
    assert pickle.loads(pickle.dumps(snapshot)).read(5) == snapshot.read(5)

    def take(rank):
        fs.pipe(f"{root}/a/late-{rank}", b"x")
        return Snapshot.take(f"{url}/*/*", keep_at=f"{url}/kept")

    (agreed,) = set(in_threads(4, take))
    assert snapshot != agreed == Snapshot.load(f"{url}/kept")
    with pytest.raises(ValueError, match="snapshot of something else"):
        Snapshot.take(f"{url}/a", keep_at=f"{url}/kept")


def sealed(header, body, version=1):
    data = struct.pack("<8sIIQ", b"WARMSNAP", version, len(header), len(body)) + header + body
    return data + hashlib.sha256(data).digest()


def test_the_documented_format_opens(tmp_path):
    records = [struct.pack("<qHBB", 5, 2, 1, 0) + b"\xab\xcda/1", struct.pack("<qHBB", 7, 1, 0, 2) + b"v2"]
    header = b'{"url": "memory://d/", "prefix": "/d/", "count": 2, "source": ""}'
    (tmp_path / "saved").write_bytes(sealed(header, struct.pack("<III", 0, 17, 31) + b"".join(records)))
    snapshot = Snapshot.load(tmp_path / "saved")
    found = [(snapshot.url(n), snapshot.size(n), snapshot.version(n)) for n in range(2)]
    assert found == [("memory://d/a/1", 5, "abcd"), ("memory://d/a/2", 7, "v")]


def test_a_damaged_file_is_refused(fs, root, url, files):
    Snapshot.take(f"{url}/a/0[02]*").save(f"{url}/saved")
    sound = fs.cat(f"{root}/saved")
    flipped = [sound[:at] + bytes([sound[at] ^ 2]) + sound[at + 1 :] for at in range(0, len(sound), 4)]
    header = b'{"url": "memory://", "prefix": "/", "count": %d, "source": ""}'
    made_up = [sealed(b"[" * 60_000, b""), sealed(b"{}", b""), sound[:16] + struct.pack("<Q", 2**40)]
    made_up += (sealed(header % count, bytes(20)) for count in (-1, 0, 1, 10**30))
    for data in [b"", sound[:-1], sound + b"x", *flipped, *made_up]:
        fs.pipe(f"{root}/saved", data)
        with pytest.raises(ValueError, match=r"is damaged|is not a saved snapshot"):
            Snapshot.load(f"{url}/saved")
    fs.pipe(f"{root}/saved", sealed(b"{}", b"", version=2))
    with pytest.raises(ValueError, match="upgrade warmfs"):
        Snapshot.load(f"{url}/saved")


@pytest.mark.parametrize(
    "name_of",
    [
        lambda n, _: f"train/n0{1440764 + n // 1300}/n0{1440764 + n // 1300}_{n}.JPEG",
        lambda n, generator: (
            f"source=web/part={n // 500:05}/{uuid.UUID(int=generator.getrandbits(128))}.flac"
        ),
    ],
)
def test_a_file_takes_under_100_bytes(name_of):
    generator, builder = random.Random(0), TableBuilder("b/")
    entries = [
        Entry(f"b/{name_of(n, generator)}", 2**33 + n, generator.randbytes(16).hex()) for n in range(3000)
    ]
    for start in (2000, 0, 1000, 500):
        builder.add(entries[start : start + 1000])
    table = builder.finish()
    assert list(map(table.entry, range(len(table)))) == sorted(entries)
    assert len(table.data) < 80 * 3000


def test_the_example_in_its_docstring_works(fs):
    assert doctest.testmod(warmfs.data.snapshot) == (0, 4)
    fs.rm("/pets", recursive=True)


def test_it_needs_neither_numpy_nor_pytorch():
    script = """
        import sys, warmfs.data
        print(len(warmfs.data.Snapshot.take(sys.argv[1])) > 0, {"numpy", "torch"} & set(sys.modules))
    """
    assert run_python(script, os.path.dirname(__file__)).stdout == "True set()\n"
