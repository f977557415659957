"""Neither a call's work nor memory grows with the folder. Here "few files" are 32, so 1,600 are a crowd."""

import os
import random
import threading
import tracemalloc

import pytest

from tests.cache.disk.folders import blocks_in, files_in
from tests.helpers import KIB, in_threads
from tools.disk_usage import usage
from warmfs.cache.disk import Maintenance, eviction, folder, maintenance, space

FEW, CROWD, COST = 32, 1600, 4 * KIB + 96
LIMIT = CROWD * COST + 512 * KIB


@pytest.fixture(autouse=True)
def few_files(monkeypatch):
    for module in (folder, eviction, space):
        monkeypatch.setattr(module, "FEW_FILES", FEW)


@pytest.fixture
def crowd(connect, cache_dir, clock):
    """Fills the folder with counted files. Returns their paths, the least recently used first."""

    def fill(count=CROWD):
        tier, generator = connect(cache_dir_bytes=LIMIT).client._session.disk, random.Random(0)
        paths = [tier.folder.path(f"{generator.randbytes(16).hex()}.block") for _ in range(count)]
        for shard in folder.SHARDS:
            tier.folder.make_directory(shard)
        for used_at, path in enumerate(paths):
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY))
            os.truncate(path, 4 * KIB)
            os.utime(path, (used_at, 0))
        tier._ledger.balance()
        tier._ledger.count()
        return paths

    return fill


@pytest.fixture
def names(store, root):
    store.pipe(files := {f"{root}/{index}": bytes(3000) for index in range(120)})
    return list(files)


@pytest.fixture
def looks(monkeypatch):
    """The names of cached files that this thread has listed."""
    listed, cached_names, thread = [], folder.Folder._cached_names, threading.current_thread()

    def counting(self, directory):
        for name in cached_names(self, directory):
            if threading.current_thread() is thread:
                listed.append(name)
            yield name

    monkeypatch.setattr(folder.Folder, "_cached_names", counting)
    return listed


@pytest.mark.parametrize("event", ["none", "lost ledger", "lowered limit", "deleted by hand"])
def test_no_call_looks_through_the_folder(crowd, connect, names, looks, cache_dir, clock, event):
    paths, limit = crowd(), LIMIT // 2 if event == "lowered limit" else LIMIT
    gone = {"lost ledger": files_in(cache_dir, "ledger"), "deleted by hand": paths[::2]}
    for path in gone.get(event, ()):
        os.unlink(path)
    before = usage(cache_dir)
    looks.clear()
    fs = connect(cache_dir_bytes=limit, cache_bytes=0, clock=clock)
    assert looks == []
    for name in names:
        fs.cat_file(name)
        assert len(looks) < 6 * FEW
        looks.clear()
    assert usage(cache_dir) <= max(limit, before + 64 * KIB)
    fs.cat(names[-20:])
    assert fs.stats().disk_hits == 20
    clock.sleep(2)
    assert usage(cache_dir) <= limit
    held = len(blocks_in(cache_dir)) * COST
    assert held <= fs.stats().disk_bytes <= held + len(names) * COST


@pytest.mark.parametrize("order", ["as it is", "newest first"])
def test_the_least_recently_used_go(crowd, connect, store, root, monkeypatch, order):
    paths, cached_names = crowd(), folder.Folder._cached_names
    age = {os.path.basename(path): -index for index, path in enumerate(paths)}
    if order == "newest first":  # As tmpfs lists them.
        by_age = lambda *given: iter(sorted(cached_names(*given), key=lambda name: age.get(name, -CROWD)))  # noqa: E731
        monkeypatch.setattr(folder.Folder, "_cached_names", by_age)
    store.pipe(f"{root}/large", bytes(900 * KIB))
    fs = connect(cache_bytes=0, cache_block_size="64KiB")
    fs.cat_file(f"{root}/large")
    evicted = [index for index, path in enumerate(paths) if not os.path.exists(path)]
    assert len(evicted) > 100
    assert sum(index < CROWD / 4 for index in evicted) > 0.9 * len(evicted)


def test_memory_does_not_grow_with_the_folder(crowd, connect, cache_dir, clock, monkeypatch):
    monkeypatch.setattr(maintenance, "_MAX_PERIODS", FEW)
    paths, tier = crowd(), connect().client._session.disk
    tracemalloc.start()
    try:
        tier._ledger.count()
        tier.space.reserve(100 * COST)
        cache = Maintenance(str(cache_dir), clock)
        surplus = cache.surplus(cache.summary(), CROWD // 2 * COST, 100)
        cache.summary(cache.remove(surplus(), lambda count: None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < CROWD * 150  # A file's path and status take 800 bytes.
    kept = [index for index, path in enumerate(paths) if os.path.exists(path)]
    assert len(kept) == CROWD // 2
    assert kept[0] > CROWD // 3


def test_pruners_that_trim_together_delete_the_excess_once(crowd, connect, cache_dir):
    crowd()
    tiers = [connect(cache_dir_bytes=LIMIT // 2).client._session.disk for _ in range(3)]
    in_threads(3, lambda index: tiers[index].prune())
    assert 0.8 * LIMIT / 2 < usage(cache_dir) <= LIMIT / 2


def test_a_loop_that_does_not_fit_still_hits(connect, store, root):
    store.pipe(files := {f"{root}/{index}": bytes(16_000) for index in range(240)})
    for _ in range(3):
        fs = connect(cache_dir_bytes=120 * 16 * KIB + 150 * KIB, cache_bytes=0)
        for name in files:
            fs.cat_file(name)
    assert fs.stats().disk_hits > 0.38 * len(files)
