"""A small object's first read in a process, while `metadata_ttl` spares the lookup."""

import pickle

import pytest

from tests.cache.disk.folders import flip
from tests.helpers import KIB, random_bytes


def by_cat(fs, path):
    return fs.cat_file(path)


def by_open(fs, path):
    with fs.open(path) as file:
        return file.read()


pytestmark = pytest.mark.parametrize("read", [by_cat, by_open])


@pytest.fixture
def prefetched(store, root, connect):
    def prefetch(data):
        store.pipe(path := f"{root}/folder/small", data)
        connect().prefetch(path)
        return path

    return prefetch


@pytest.mark.parametrize("size", [1, 64 * KIB, 64 * KIB + 1, 256 * KIB + 1])
def test_a_hit_makes_no_request_and_counts_once(connect, prefetched, read, size):
    path, fs = prefetched(data := random_bytes(size)), connect(metadata_ttl="inf")
    assert read(fs, path) == data
    stats = fs.stats()
    assert (stats.requests, stats.disk_hits, stats.bytes_served) == (0, 1, size)


@pytest.mark.parametrize("kind", ["block", "facts"])
def test_damage_is_reported_and_mended(connect, prefetched, read, cache_dir, warnings, kind):
    path, fs = prefetched(b"sound bytes"), connect(metadata_ttl="inf")
    for file in cache_dir.rglob(f"*.{kind}"):
        flip(file, 3)
    assert read(fs, path) == b"sound bytes"
    assert "damaged" in warnings()[0]


@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_another_process_can_void_the_saved_stat(connect, prefetched, read, store, levels_up):
    path, fs = prefetched(b"old"), connect(metadata_ttl="inf")
    assert read(fs, path) == b"old"
    store.pipe(path, b"new")
    connect(metadata_ttl="inf").invalidate_cache(path.rsplit("/", levels_up)[0])
    assert read(fs, path) == b"new"


def test_parts_and_pickles_of_a_hit_have_its_bytes(connect, prefetched, read):
    path, fs = prefetched(b"0123456789"), connect(metadata_ttl="inf")
    assert read(fs, path)[2:5] == fs.cat_file(path, 2, 5) == b"234"
    with fs.open(path) as file:
        assert file.read(4) == b"0123"
        assert pickle.loads(pickle.dumps(file)).read() == file._fetch_range(4, 20) == b"456789"
    assert fs.stats().requests == 0
