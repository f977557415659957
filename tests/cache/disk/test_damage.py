import collections
import errno
import os
import shutil

import pytest

from tests.cache.disk.folders import blocks_in, files_in, flip
from tests.helpers import KIB, MIB, random_bytes
from tools.disk_usage import usage

DATA = random_bytes(2 * MIB + 1000)


def replaced_by(make):
    def damage(path):
        path.unlink()
        make(path)

    return damage


DAMAGES = {
    "first byte": lambda path: flip(path, 0),
    "middle byte": lambda path: flip(path, path.stat().st_size // 2),
    "a checksum": lambda path: flip(path, -44),
    "identity": lambda path: flip(path, -30),
    "last byte": lambda path: flip(path, -1),
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "grown": lambda path: os.truncate(path, path.stat().st_size + 1),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "noise": lambda path: path.write_bytes(random_bytes(path.stat().st_size, seed=9)),
    "a pipe": replaced_by(os.mkfifo),
    "a link": replaced_by(lambda path: path.symlink_to("/dev/zero")),
    "a folder": replaced_by(os.mkdir),
    "a full folder": replaced_by(lambda path: (path / "inner").mkdir(parents=True)),
}


@pytest.fixture
def path(store, root):
    store.pipe(f"{root}/data", DATA)
    return f"{root}/data"


def spoil(damage, paths):
    for path in paths:
        if path.stat().st_size:
            path.chmod(0o600)
            DAMAGES[damage](path)


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_every_file_costs_a_refetch_and_one_warning(connect, path, cache_dir, damage, warnings):
    connect().prefetch(path)
    spoil(damage, files_in(cache_dir))
    fs = connect(metadata_ttl="inf")
    assert fs.cat_file(path) == DATA
    assert fs.stats().bytes_fetched == len(DATA)
    assert len(warnings()) == 1
    assert str(cache_dir) in warnings()[0]
    fs = connect()
    assert fs.cat_file(path) == DATA
    assert (fs.stats().bytes_fetched, len(warnings())) == (0, 1)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", ["*.whole*", "*.sums"])
def test_a_damaged_whole_file_is_never_handed_out(connect, path, cache_dir, damage, kind, warnings):
    for read in ("local_path", "cat_file"):
        with connect().local_path(path):
            pass
        spoil(damage, files_in(cache_dir, kind))
        fs, count = connect(), len(warnings())
        if read == "cat_file":
            assert fs.cat_file(path) == DATA
        else:
            with fs.local_path(path) as local, open(local, "rb") as file:
                assert file.read() == DATA
        assert len(warnings()) - count <= 1
    assert warnings()


def use_by_prefetch(fs, path):
    assert fs.prefetch(path) == []


def use_by_local_path(fs, path):
    with fs.local_path(os.path.dirname(path)) as folder, open(f"{folder}/data", "rb") as file:
        assert file.read() == DATA


@pytest.mark.parametrize("use", [use_by_prefetch, use_by_local_path])
@pytest.mark.parametrize("damage", ["a full folder", "a link", "a pipe"])
def test_something_else_in_the_place_of_every_file_is_healed(connect, path, cache_dir, use, damage):
    use(fs := connect(cache_dir_bytes="1GiB"), path)
    (ours,), disk = cache_dir.iterdir(), fs.client._session.name_on_disk(path)
    for name in ("history", *(f"work/{each[:32]}.claim" for each in (disk.sums_name, disk.block_name(0)))):
        (ours / name).touch()
    for each in (files := files_in(cache_dir)):
        DAMAGES[damage](each)
    for fetched in (len(DATA), 0):
        use(fs := connect(cache_dir_bytes="1GiB"), path)
        assert fs.stats().bytes_fetched == fetched
    assert (ours / "ledger").is_file() == (ours / "limits").is_file() != (ours / "history").exists()
    assert len(list(cache_dir.rglob("inner"))) == len(files) * (damage == "a full folder")


@pytest.mark.parametrize("use", [use_by_prefetch, use_by_local_path])
@pytest.mark.parametrize("is_running", [False, True])
def test_a_file_in_the_place_of_every_directory_is_healed(connect, path, cache_dir, use, is_running):
    use(fs := connect(cache_bytes=0), path)
    (ours,) = cache_dir.iterdir()
    for name in (*"0123456789abcdef", "trial", "work", "seats", "held"):
        shutil.rmtree(ours / name, ignore_errors=True)
        (ours / name).touch()
    use(fs if is_running else connect(), path)
    use(fs := connect(), path)
    assert fs.stats().bytes_fetched == 0


def test_only_the_damaged_block_is_fetched_again(connect, path, cache_dir, ranges):
    connect().cat_file(path)
    flip(max(blocks_in(cache_dir), key=lambda block: block.stat().st_size), 70 * KIB)
    fs = connect()
    assert fs.cat_file(path) == DATA
    assert fs.stats().bytes_fetched == MIB


def test_blocks_that_changed_places_are_not_believed(connect, store, root, cache_dir, warnings):
    files = {f"{root}/{name}": name.encode() * 100 for name in "ab"}
    store.pipe(files)
    connect().cat(list(files))
    one, other = blocks_in(cache_dir)
    contents = one.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0])
    one.write_bytes(contents[1])
    assert connect().cat(list(files)) == files
    assert len(warnings()) == 1


def test_pages_that_changed_places_with_their_checksums_are_not_believed(connect, path, cache_dir):
    connect().cat_file(path)
    one, other = (block for block in blocks_in(cache_dir) if block.stat().st_size > MIB)
    one.write_bytes(other.read_bytes()[:-40] + one.read_bytes()[-40:])
    assert connect().cat_file(path) == DATA


@pytest.mark.parametrize("damage", [*DAMAGES, "deleted"])
def test_the_limit_holds_after_damage_to_the_ledger(connect, store, root, cache_dir, damage, warnings):
    files = {f"{root}/{index}": random_bytes(256 * KIB, index) for index in range(24)}
    store.pipe(files)
    fs = connect(cache_dir_bytes="3MiB")
    for index, (name, data) in enumerate(files.items()):
        if index == 14:
            for each in files_in(cache_dir, "ledger") + files_in(cache_dir, "history"):
                DAMAGES.get(damage, os.unlink)(each)
        assert fs.cat_file(name) == data
        assert usage(cache_dir) <= 3 * MIB
    assert fs.stats().disk_bytes > 2.5 * MIB
    assert len(warnings()) == 1


@pytest.mark.parametrize("part", ["", "*", "*/work", "*/seats"])
def test_a_deleted_folder_comes_back(connect, path, cache_dir, part, warnings):
    fs = connect(cache_bytes=0)
    fs.cat_file(path, 0, 10)
    shutil.rmtree(next(cache_dir.glob(part)) if part else cache_dir)
    assert fs.cat_file(path) == DATA
    assert len(warnings()) == 1
    fs = connect()
    assert fs.cat_file(path) == DATA
    assert fs.stats().bytes_fetched == 0
    assert cache_dir.stat().st_mode & 0o777 == 0o700


def test_files_deleted_by_hand_give_their_room_back(connect, store, root, cache_dir):
    store.pipe({f"{root}/a": DATA, f"{root}/b": DATA})
    connect(cache_dir_bytes="3MiB").cat_file(f"{root}/a")
    for block in blocks_in(cache_dir):
        block.unlink()
    for expected in (len(DATA), 0):
        fs = connect(cache_dir_bytes="3MiB")
        assert fs.cat_file(f"{root}/b") == DATA
        assert fs.stats().bytes_fetched == expected


@pytest.mark.parametrize(
    "call", ["write", "pwrite", "link", "mkdir", "utime", "statvfs", "listdir", "preadv"]
)
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_a_failing_disk_fails_no_read(connect, path, cache_dir, monkeypatch, call, code, warnings):
    def fail(*arguments, **named):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        fs = connect(cache_bytes=0)
        assert [fs.cat_file(path), fs.cat_file(path)] == [DATA, DATA]
    assert len(warnings()) == 1
    assert files_in(cache_dir, "*.draft") == files_in(cache_dir, "*.claim") == []
    fs.cat_file(path)
    assert len(blocks_in(cache_dir)) == 3


def test_on_a_nearly_full_disk_new_blocks_replace_old(connect, store, root, cache_dir, monkeypatch, warnings):
    Disk = collections.namedtuple("Disk", "f_frsize f_blocks f_bavail")
    size = 4 * MIB
    monkeypatch.setattr(os, "statvfs", lambda path: Disk(1, size, size - usage(cache_dir)))
    files = {f"{root}/{index}": random_bytes(256 * KIB, index) for index in range(30)}
    store.pipe(files)
    fs = connect(cache_dir_bytes="16MiB")
    for name, data in files.items():
        assert fs.cat_file(name) == data
        assert usage(cache_dir) < size
    assert len(warnings()) == 1
    fs = connect()
    fs.cat(list(files)[-8:])
    assert fs.stats().bytes_fetched == 0
