"""The memory of open writers, and of what is kept for appends."""

import dataclasses
import random

import pytest

import warmfs
from tests.helpers import KIB, MIB, random_bytes
from warmfs.client.write import multipart, upload
from warmfs.client.write.append import copied_parts
from warmfs.runtime.buffers import allocate
from warmfs.stores import memory
from warmfs.stores.base import Limits


@pytest.fixture
def allocated(monkeypatch):
    sizes = []
    for module in (upload, multipart):
        monkeypatch.setattr(
            module, "allocate", lambda size, **how: sizes.append(size) or allocate(size, **how)
        )
    return sizes


def append(fs, path, data):
    """Returns the requests that it took."""
    before = fs.stats().requests
    with fs.open(path, "ab") as file:
        file.write(data)
    return fs.stats().requests - before


def test_many_open_writers_of_a_few_bytes_reserve_next_to_nothing(make_fs, root, allocated):
    fs = make_fs()
    files = [fs.open(f"{root}/{number}", "wa"[number % 2] + "b") for number in range(200)]
    for file in files * 3:
        file.write(b"0123456789")
    assert sum(allocated) < 200 * 100
    for file in files:
        file.close()
    assert set(fs.cat(f"{root}/*").values()) == {b"0123456789" * 3}


@pytest.mark.parametrize(("step", "most"), [(10 * KIB, 2 * MIB), (4 * MIB, 0)])
def test_a_large_file_outgrows_its_short_buffers_early(make_fs, root, allocated, step, most):
    fs, data = make_fs(), random_bytes(9 * MIB)
    with fs.open(f"{root}/a", "wb") as file:
        for start in range(0, len(data), step):
            file.write(memoryview(data)[start : start + step])
    assert fs.cat(f"{root}/a") == data
    assert sum(size for size in allocated if size < 8 * MIB) <= most


@pytest.mark.parametrize("limits", [{}, {"min_part_size": 600 * KIB}, {"equal_parts": True}], ids=str)
def test_appends_of_any_size_download_nothing_and_add_up(make_fs, root, monkeypatch, limits):
    monkeypatch.setattr(memory.MemoryStore, "limits", dataclasses.replace(Limits(), **limits))
    fs, rng, expected = make_fs(part_size=2 * MIB), random.Random(0), bytearray()
    for _ in range(12):
        with fs.open(f"{root}/a", "ab") as file:
            for size in rng.choices([0, 1, 70, 20 * KIB, 300 * KIB, 700 * KIB], k=4):
                file.write(data := rng.randbytes(size))
                expected += data
            file.write(b"taken back")
            file.truncate(len(expected))
    assert (len(expected) > 4 * MIB, fs.stats().bytes_fetched) == (True, 0)
    assert fs.cat(f"{root}/a") == expected


def test_the_callers_buffer_may_change_before_the_append(make_fs, root):
    fs, data = make_fs(), bytearray(b"old")
    fs.pipe(f"{root}/a", data)
    data[:] = b"bad"
    assert (append(fs, f"{root}/a", b"!"), fs.cat(f"{root}/a")) == (2, b"old!")


def test_what_is_kept_counts_against_the_cache_and_a_log_outlasts_reads_and_writes(make_fs, root):
    fs = make_fs(cache_bytes=MIB, cache_block_size=64 * KIB)
    pool = fs.client._session.pool
    fs.pipe(f"{root}/log", bytes(200 * KIB))
    append(fs, f"{root}/log", b"a")
    for number in range(20):
        fs.pipe(f"{root}/{number}", bytes(100 * KIB))
        assert pool.size + pool.written.cost <= MIB
        fs.cat(f"{root}/{number}")
        assert 0 < pool.size <= MIB - pool.written.cost
    assert append(fs, f"{root}/log", b"b") == 2
    fs.rm(f"{root}/*")
    assert pool.written.cost == 0


def test_what_is_kept_expires_with_the_cache(make_fs, root):
    fs = make_fs(clock=(clock := warmfs.FakeClock(0)), cache_max_age=5)
    fs.pipe(f"{root}/a", b"old")
    assert fs.client._session.pool.written.cost
    clock.set_now_seconds(7)
    assert not fs.client._session.pool.written.cost


@pytest.mark.parametrize("size", [5 * MIB, 128 * MIB + 1, 2**30, 5 * 2**40])
def test_copied_parts_are_few_and_within_the_limits(size):
    limits = Limits(min_part_size=5 * MIB)
    sizes = copied_parts(limits, size, 8 * MIB)
    assert sum(sizes) == size
    assert limits.min_part_size <= min(sizes) <= max(sizes) <= limits.max_part_size
    assert len(sizes) <= min(size // (128 * MIB), limits.max_parts // 2) + 1


@pytest.mark.parametrize(("count", "is_kept"), [(16, True), (17, False)])
def test_the_files_of_a_large_batch_are_not_kept(make_fs, root, count, is_kept):
    (fs := make_fs()).pipe({f"{root}/{index}": b"old" for index in range(count)})
    assert (append(fs, f"{root}/0", b"new") == 2, fs.cat(f"{root}/0")) == (is_kept, b"oldnew")
