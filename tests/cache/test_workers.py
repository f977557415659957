"""By default, a worker keeps only an allowance of what it has read once."""

import pytest

from tests.helpers import KIB, MIB, random_bytes, start_fork
from warmfs.cache.pool import BlockPool, FileKey
from warmfs.client import session
from warmfs.clock import SYSTEM_CLOCK

SIZE = 3 * MIB


@pytest.fixture
def fs(make_fs, root, monkeypatch):
    monkeypatch.setattr(session, "_WORKER_BYTES", MIB)
    fs = make_fs(cache_block_size=32 * KIB)
    fs.pipe(
        {f"{root}/large": random_bytes(SIZE)} | {f"{root}/small/{n}": bytes(24 * KIB) for n in range(128)}
    )
    return fs


def stream(fs, root):
    with fs.open(f"{root}/large") as file:
        assert b"".join(iter(lambda: file.read(20_000), b"")) == random_bytes(SIZE)


def cat(fs, root):
    assert fs.cat(f"{root}/large") == random_bytes(SIZE)


def cat_small(fs, root):
    assert len(fs.cat(f"{root}/small/*")) == 128


def fetched_by(read, fs, root):
    before = fs.stats().bytes_fetched
    read(fs, root)
    return fs.stats().bytes_fetched - before


@pytest.mark.parametrize("read", [stream, cat, cat_small])
def test_a_worker_keeps_only_what_it_reads_again(fs, root, read):
    def work():
        assert fetched_by(read, fs, root) == SIZE
        assert fs.stats().ram_bytes <= MIB
        assert fetched_by(read, fs, root) < SIZE
        assert fetched_by(read, fs, root) == 0

    start_fork(work)()
    assert [fetched_by(read, fs, root) for _ in range(2)] == [SIZE, 0]


def test_a_cache_that_is_made_in_the_worker_or_is_given_a_size(fs, make_fs, root):
    def work():
        usual, sized = (make_fs(cache_block_size=32 * KIB, cache_bytes=size) for size in (None, "512MiB"))
        for each in (usual, sized):
            stream(each, root)
        assert usual.stats().ram_bytes <= MIB < SIZE == sized.stats().ram_bytes

    start_fork(work)()


def test_what_was_inherited_or_prefetched_stays(fs, root):
    def inherit():
        cat_small(fs, root)
        assert fs.stats().ram_bytes <= SIZE + MIB
        assert fetched_by(cat, fs, root) == 0

    def prefetch():
        assert fs.prefetch(root) == []
        assert fetched_by(cat, fs, root) + fetched_by(cat_small, fs, root) == 0

    start_fork(prefetch)()
    cat(fs, root)
    start_fork(inherit)()


def test_a_full_inheritance_gives_way_only_to_the_allowance():
    pool = BlockPool(4096, 10 * 4096, 60, SYSTEM_CLOCK, 2 * 4096)

    def fill(name):
        for index in range(10):
            pool.publish(pool.claim(FileKey(name), index, 4096, []), memoryview(bytearray(4096)))

    def work():
        fill("own")
        assert [len(pool.ready_blocks(FileKey(name))) for name in ("inherited", "own")] == [8, 2]

    fill("inherited")
    start_fork(work)()
    pool.close()
