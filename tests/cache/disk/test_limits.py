import itertools
import random
import time

import pytest

from tests.cache.disk.folders import blocks_in, files_in
from tests.helpers import KIB, MIB, random_bytes
from tools.disk_usage import usage
from warmfs.cache.disk import objects
from warmfs.cache.disk.tier import DiskTier

LIMIT = 8 * MIB
FILE = 64 * KIB


@pytest.fixture
def dataset(store, root):
    def make(label, share, size=FILE):
        names = [f"{root}/{label}-{index}" for index in range(int(LIMIT * share / size))]
        store.pipe(dict.fromkeys(names, random_bytes(size)))
        return [(name, 0, size) for name in names]

    return make


@pytest.fixture
def epoch(connect, monkeypatch):
    """The share of bytes that hit, for a new client that reads those ranges in turn."""
    # Eviction compares idle times, so a real pause of the test would change what it keeps.
    monkeypatch.setattr(time, "time_ns", itertools.count(time.time_ns(), 100_000).__next__)

    def run(samples):
        fs = connect(cache_dir_bytes=LIMIT, cache_bytes=0)
        for sample in samples:
            fs.cat_file(*sample)
        return 1 - fs.stats().bytes_fetched / fs.stats().bytes_served

    return run


def shuffled(samples, seed):
    return random.Random(seed).sample(samples, len(samples))


@pytest.mark.parametrize("was_full", [pytest.param(False, marks=pytest.mark.full), True])
@pytest.mark.parametrize(
    ("order", "least"), [(lambda samples, seed: samples, 0.40), (shuffled, 0.35)], ids=["ordered", "shuffled"]
)
def test_loops_hit_and_a_new_dataset_moves_in(dataset, epoch, order, least, was_full):
    if was_full:
        for samples in [dataset("old", 1.2)] * 2:
            epoch(samples)
    large, fitting = dataset("large", 2), dataset("fitting", 0.85)
    assert min([epoch(order(large, seed)) for seed in range(5)][2:]) >= least
    assert min([epoch(order(fitting, seed)) for seed in range(4)][1:]) >= 0.9


@pytest.mark.parametrize("order", [lambda samples, seed: samples, shuffled], ids=["ordered", "shuffled"])
def test_a_dataset_that_was_evicted_is_back_by_its_fourth_pass(dataset, epoch, order):
    first, second = dataset("first", 0.85), dataset("second", 1.5)
    for samples in (first, first, second, second):
        epoch(samples)
    assert [epoch(order(first, seed)) for seed in range(4)][3] >= 0.9


def test_a_loop_through_one_large_file_hits(dataset, epoch):
    ((name, _, size),) = dataset("tar", 2, size=2 * LIMIT)
    samples = [(name, start, start + 256 * KIB) for start in range(0, size, 256 * KIB)]
    assert min([epoch(samples) for _ in range(4)][2:]) >= 0.4


def test_what_is_read_often_outlasts_a_stream_of_new_bytes(dataset, epoch):
    hot, passing = dataset("hot", 0.25), dataset("passing", 2)
    epoch(hot)
    for start in range(0, len(passing), 32):
        epoch(passing[start : start + 32])
        assert epoch(hot) == 1


@pytest.mark.parametrize("size", [1, 5000, 300 * KIB])
def test_the_limit_counts_everything(connect, store, root, cache_dir, size):
    files = {f"{root}/{index}": random_bytes(size, index) for index in range(3 * MIB // max(size, 8 * KIB))}
    store.pipe(files)
    fs = connect(cache_dir_bytes="1MiB")
    assert fs.cat(list(files)) == files
    assert 0.6 * MIB < fs.stats().disk_bytes <= MIB
    assert usage(cache_dir) <= MIB
    assert fs.stats().disk_evictions > 0


@pytest.mark.parametrize("limit", [1, "20KiB"])
def test_a_limit_with_room_for_nothing_still_reads(connect, store, root, cache_dir, limit, warnings):
    store.pipe(f"{root}/a", data := random_bytes(MIB))
    assert connect(cache_dir_bytes=limit).cat_file(f"{root}/a") == data
    assert blocks_in(cache_dir) == []
    assert ["give a unit" in each for each in warnings()] == [True] * (limit == 1)


def test_no_limit_evicts_nothing(connect, dataset):
    fs = connect(cache_dir_bytes="inf", cache_dir_max_age="inf")
    fs.prefetch([name for name, _, _ in dataset("a", 0.1)])
    assert fs.stats().disk_evictions == 0 < fs.stats().disk_bytes


def test_the_pruner_trims_to_a_lowered_limit(connect, dataset, epoch, cache_dir, clock):
    epoch(dataset("a", 0.5))
    fs = connect(cache_dir_bytes="1MiB", clock=clock)
    clock.sleep(1)
    assert 0.8 * MIB < fs.stats().disk_bytes < usage(cache_dir) <= MIB


def test_the_pruner_expires_each_file_at_its_age_with_nobody_reading(connect, store, root, cache_dir, clock):
    store.pipe({f"{root}/a": b"a", f"{root}/b": b"b"})
    fs = connect(cache_dir_max_age=100, cache_bytes=0, clock=clock)
    counts = []
    for now, name in [(0, "a"), (50, "b"), (100, "a"), (101, ""), (150, ""), (151, "")]:
        clock.set_now_seconds(now)
        if name:
            fs.cat_file(f"{root}/{name}")
        counts.append(len(blocks_in(cache_dir)))
    assert counts == [1, 2, 2, 1, 1, 0]
    assert fs.stats().disk_bytes == 0


def test_a_later_run_expires_what_an_earlier_one_left(connect, store, root, cache_dir, clock):
    store.pipe(f"{root}/a", b"a")
    connect().prefetch(f"{root}/a")
    fs = connect(clock=clock)
    clock.sleep(7 * 86400)
    assert len(blocks_in(cache_dir)) == 1
    clock.sleep(1)
    assert blocks_in(cache_dir) == files_in(cache_dir, "*.facts") == []
    assert fs.stats().disk_bytes == 0


def test_an_expired_block_is_not_served_before_the_pruner_comes(connect, store, root, clock, monkeypatch):
    store.pipe(f"{root}/a", b"a")
    monkeypatch.setattr(DiskTier, "prune", lambda tier: None)
    fs = connect(clock=clock, cache_bytes=0)
    for days, fetched in [(0, 1), (6, 1), (8, 2)]:
        clock.set_now_seconds(days * 86400)
        fs.cat_file(f"{root}/a")
        assert fs.stats().bytes_fetched == fetched


def test_a_new_version_of_an_evicted_object_is_admitted_at_once(dataset, epoch):
    epoch(dataset("latest", 0.5))
    epoch(dataset("other", 1.2))
    latest = dataset("latest", 0.5)
    assert [epoch(latest), epoch(latest)] == [0, 1]


def test_blocks_that_come_back_are_never_large(connect, store, root, cache_dir, monkeypatch):
    """A large one holds its room while it downloads, and many at once would push a loop's blocks out."""
    monkeypatch.setattr(objects, "_MIN_LARGE_BLOCKS", 1)
    names = [f"{root}/{index}" for index in range(8)]
    store.pipe(dict.fromkeys(names, bytes(8 * MIB)))
    for _ in range(3):
        fs = connect(cache_dir_bytes="32MiB", cache_bytes=0)
        for name in names:
            fs.cat_file(name)
    assert fs.stats().bytes_fetched <= 0.6 * fs.stats().bytes_served
    sizes = {(block.parent.name == "trial", block.stat().st_size // MIB) for block in blocks_in(cache_dir)}
    assert {(False, 4), (True, 1)} <= sizes
    assert (True, 4) not in sizes
