import errno
import os
from pathlib import Path

import numpy as np
import pytest

from tests.cache.disk.folders import blocks_in, files_in
from tests.helpers import MIB, in_threads, random_bytes, start_fork
from tools.disk_usage import usage

DATA = random_bytes(3 * MIB + 1000)


@pytest.fixture
def path(store, root):
    store.pipe(f"{root}/model.v2.safetensors", DATA)
    return f"{root}/model.v2.safetensors"


@pytest.mark.parametrize("before", ["nothing", "part", "all"])
@pytest.mark.parametrize("limit", ["3.5MiB", "1GiB"])
def test_each_byte_is_fetched_once_and_stored_once(connect, path, cache_dir, ranges, before, limit):
    if before != "nothing":
        connect(cache_dir_bytes=limit).cat_file(path, 0, 10 if before == "part" else None)
    for _ in range(2):
        with connect(cache_dir_bytes=limit).local_path(f"memory://{path}") as local:
            assert Path(local).read_bytes() == DATA
            assert local.endswith(".v2.safetensors")
    fs = connect(cache_dir_bytes=limit)
    assert fs.cat_file(path) == DATA
    assert fs.cat_file(path, 70_001, 70_009) == DATA[70_001:70_009]
    assert sum(end - start for _, start, end in ranges) == len(DATA)
    assert len(DATA) < fs.stats().disk_bytes < usage(cache_dir) < 3.3 * MIB


def test_an_empty_object_is_an_empty_file(connect, store, root):
    store.pipe(f"{root}/empty", b"")
    for _ in range(2):
        with connect().local_path(f"{root}/empty") as local:
            assert Path(local).read_bytes() == b""


def test_it_is_counted_and_stays_while_in_use(connect, path, cache_dir, clock, flood):
    with connect(cache_dir_bytes="4MiB", clock=clock).local_path(path) as local:
        with connect().local_path(path) as again:
            assert again == local
        flood()
        clock.sleep(8 * 86400)
        assert Path(local).read_bytes() == DATA
        assert usage(cache_dir) <= 4 * MIB
    flood()
    assert not os.path.exists(local)


def test_it_expires_once_it_is_let_go(connect, path, cache_dir, clock):
    fs = connect(clock=clock)
    with fs.local_path(path) as local:
        clock.sleep(8 * 86400)
    clock.sleep(1)
    assert not os.path.exists(local)
    assert fs.stats().disk_bytes == 0


def test_a_forked_child_that_leaves_the_block_does_not_let_go_for_its_parent(connect, path, flood):
    holding = connect().local_path(path)
    local = holding.__enter__()
    start_fork(lambda: holding.__exit__(None, None, None))()
    flood()
    assert Path(local).read_bytes() == DATA
    holding.__exit__(None, None, None)


def test_a_memory_map_outlives_the_block_and_eviction(connect, store, root, flood):
    array = np.arange(300_000)
    with store.open(f"{root}/a.npy", "wb") as file:
        np.save(file, array)
    with connect().local_path(f"{root}/a.npy") as local:
        mapped = np.load(local, mmap_mode="r")
    flood()
    assert not os.path.exists(local)
    assert np.array_equal(mapped, array)


def test_a_new_version_gets_a_new_path_and_the_old_one_stays(connect, store, path):
    fs = connect()
    with fs.local_path(path) as old:
        store.pipe(path, DATA[::-1])
        with fs.local_path(path) as new:
            assert (Path(old).read_bytes(), Path(new).read_bytes()) == (DATA, DATA[::-1])


def test_many_at_once_make_one_file_of_one_download(connect, path, cache_dir, ranges):
    def use(_):
        with connect().local_path(path) as local:
            return local, Path(local).read_bytes() == DATA

    assert len(results := set(in_threads(8, use))) == 1
    assert results.pop()[1]
    assert sum(end - start for _, start, end in ranges) == len(DATA)
    assert blocks_in(cache_dir) == []


def test_what_cannot_fit_is_refused_with_the_cause(connect, store, root, path, cache_dir):
    fs = connect(cache_dir_bytes="2MiB")
    with pytest.raises(OSError, match=r"cache_dir_bytes.*model") as caught, fs.local_path(path):
        pass
    assert (caught.value.errno, fs.stats().bytes_fetched) == (errno.ENOSPC, 0)
    store.pipe(f"{root}/other", DATA)
    fs = connect(cache_dir_bytes="4MiB")
    with fs.local_path(path), pytest.raises(OSError, match=r"in use.*other"), fs.local_path(f"{root}/other"):
        pass
    assert files_in(cache_dir, "*.draft*") == files_in(cache_dir, "*.claim") == []
    with fs.local_path(f"{root}/other") as local:
        assert Path(local).read_bytes() == DATA


def test_it_must_exist_and_not_be_the_whole_store(connect, root):
    with pytest.raises(FileNotFoundError), connect().local_path(f"{root}/missing"):
        pass
    with pytest.raises(ValueError, match="whole store"), connect().local_path("/"):
        pass


def test_it_needs_a_cache_dir(store, path):
    with pytest.raises(ValueError, match="cache_dir"), store.local_path(path):
        pass
