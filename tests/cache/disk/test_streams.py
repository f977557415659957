"""Reading in order from disk, and the seal that spares it the store's checksum."""

import os
import random
import sys

import pytest

from tests.cache.disk.folders import blocks_in, flip
from tests.helpers import KIB, MIB, random_bytes, start_fork
from warmfs.cache.disk import SealMaker
from warmfs.cache.disk.folder import page_sums

DATA = random_bytes(9 * MIB + 1000)


@pytest.fixture
def path(store, root, connect):
    store.pipe(f"{root}/data", DATA)
    connect().cat_file(f"{root}/data")
    return f"{root}/data"


def rest_of(file, size):
    return b"".join(iter(lambda: file.read(size), b""))


@pytest.mark.parametrize("size", [64 * KIB, 200_000, MIB, 3 * MIB])
def test_a_stream_gives_the_bytes_and_fills_no_ram(connect, path, size):
    fs = connect()
    with fs.open(path) as file:
        assert rest_of(file, size) == DATA
        file.seek(0)
        assert (file.readinto(buffer := bytearray(2 * MIB + 1)), buffer) == (len(buffer), DATA[: len(buffer)])
    stats = fs.stats()
    assert (stats.bytes_served, stats.bytes_fetched, stats.ram_bytes) == (len(DATA) + len(buffer), 0, 0)


def test_a_stream_finds_damage_and_goes_on_after_a_fork(connect, path, cache_dir, warnings):
    with connect().open(path) as file:
        head = file.read(2 * MIB)

        def finish():
            assert head + rest_of(file, MIB) == DATA

        start_fork(finish)()
        for block in blocks_in(cache_dir):
            flip(block, block.stat().st_size - 700)
        finish()
    assert len(warnings()) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux is told of the next blocks")
@pytest.mark.parametrize("is_in_memory", [True, False])
def test_the_system_is_asked_to_load_only_what_it_lacks(connect, path, monkeypatch, is_in_memory):
    def read_without_waiting(descriptor, buffers, offset, flags):
        if not is_in_memory:
            raise BlockingIOError
        return 1

    session, asked = connect().client._session, []
    monkeypatch.setattr(os, "preadv", read_without_waiting, raising=False)
    monkeypatch.setattr(os, "RWF_NOWAIT", 8, raising=False)  # Python has these only if its libc had.
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: asked.append(arguments))
    disk = session.name_on_disk(path)
    assert [disk.preload(start * MIB) for start in (0, 9, 10)] == [True, True, False]
    assert len(asked) == (0 if is_in_memory else 2)


def test_a_block_that_is_whole_but_breaks_the_seal_is_not_served(connect, path):
    session = connect().client._session
    disk = session.on_disk(session.store.inner.stat(path))
    disk.seal = page_sums(disk.identity, 0, memoryview(DATA))
    assert disk.store(9 * MIB, memoryview(bytes(1000)))
    assert disk.read_pages(9 * MIB, len(DATA)) is disk.read(9 * MIB, memoryview(bytearray(1000))) is None
    assert disk.read(MIB, memoryview(bytearray(MIB))) == MIB


def test_a_seal_is_of_all_the_pages_as_they_were_shown():
    data, generator = memoryview(DATA[:300_001]), random.Random(0)
    for _ in range(20):
        maker, edges = SealMaker(bytes(range(16)), len(data)), sorted(generator.sample(range(len(data)), 9))
        for start, end in zip([0, *edges], [*edges, len(data)], strict=True):
            assert maker.finish() is None
            maker(start, data[start:end])
        assert maker.finish() == page_sums(bytes(range(16)), 0, data)
    maker(0, memoryview(bytes(64 * KIB)))
    assert maker.finish() is None
