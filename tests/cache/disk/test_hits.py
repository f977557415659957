"""A small object's first read in a process, while `metadata_ttl` spares the lookup."""

import asyncio
import gzip
import hashlib
import io
import pickle

import pytest

from tests.cache.disk.folders import flip
from tests.helpers import KIB, random_bytes


def by_cat(fs, path):
    return fs.cat_file(path)


def by_open(fs, path):
    with fs.open(path) as file:
        return file.read()


@pytest.fixture(params=[by_cat, by_open])
def read(request):
    return request.param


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


@pytest.mark.parametrize("metadata_ttl", [0, "inf"])
def test_the_file_of_a_hit_behaves_as_any_other(connect, prefetched, metadata_ttl):
    path, fs = prefetched(b"01\n3456789"), connect(metadata_ttl=metadata_ttl)
    with fs.open(path) as file:
        assert (file.readline(), file.seek(-2, 2), file.seek(-1, 1), file.read(99)) == (b"01\n", 8, 7, b"789")
        assert (file.seek(8), hashlib.file_digest(file, "sha1").digest()) == (8, hashlib.sha1(b"89").digest())
        assert (file.seek(20), file.read(), file.size, file.info()) == (20, b"", 10, fs.info(path))
        assert (file.writable(), file.mode, file.full_name) == (False, "rb", fs.unstrip_protocol(path))
        for start in [(-1, 0), (-11, 2)]:
            with pytest.raises(OSError, match="before the start"):
                file.seek(*start)
        for change in [lambda: file.write(b"a"), lambda: file.writelines([b"a"]), file.truncate]:
            with pytest.raises(io.UnsupportedOperation):
                change()
    with pytest.raises(ValueError, match="closed file"):
        file.read()


def test_a_hit_can_be_decoded_and_awaited(connect, prefetched):
    async def read():
        async with await fs.open_async(path) as file:
            return await file.read(3) + await file.read()

    path = prefetched(packed := gzip.compress("é\nb".encode()))
    fs = connect(metadata_ttl="inf", asynchronous=True)
    with fs.open(path, "rt", compression="gzip", encoding="utf-8") as file:
        assert list(pickle.loads(pickle.dumps(file))) == list(file) == ["é\n", "b"]
    assert (asyncio.run(read()), fs.stats().requests) == (packed, 0)
