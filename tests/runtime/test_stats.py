import json
import os
import signal

import pytest

import warmfs
from tests.helpers import run_python, start_fork
from warmfs.options import size_text
from warmfs.runtime.stats import Statistics, Stats


def test_percentiles_are_of_the_last_thousand_requests():
    stats = Stats()
    for milliseconds in [5000] * 50 + list(range(1000, 0, -1)):
        stats.latencies.add(milliseconds / 1000)
    taken = stats.statistics()
    assert (taken.latency_p50, taken.latency_p90, taken.latency_p99) == (0.5, 0.9, 0.99)


def test_a_snapshot_stands_still_and_is_plain_data(make_fs, root):
    fs = make_fs()
    before = fs.stats()
    fs.pipe(f"{root}/a", b"abc")
    fs.cat(f"{root}/a")
    assert before == Statistics()
    found = json.loads(json.dumps(fs.stats().to_dict()))
    assert {name: value for name, value in found.items() if value} == {
        "requests": 2,
        "ram_misses": 1,
        **dict.fromkeys(["bytes_served", "bytes_fetched", "bytes_uploaded", "ram_bytes"], 3),
    }


def test_the_table_shows_every_figure():
    for name in Statistics().to_dict():
        shown = "777,000.0 ms" if name.startswith("latency") else "777"
        assert str(Statistics(**{name: 777})).count(shown) == 1


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (2**30, "1.0 GiB"), (2**60, "1024.0 PiB")],
)
def test_sizes(size, text):
    assert size_text(size) == text


def test_forked_workers_and_theirs_are_counted_even_if_killed(make_fs, root):
    (fs := make_fs()).pipe(f"{root}/a", b"abc")
    other = make_fs()

    def read():
        for _ in range(100):
            fs.cat(f"{root}/a")

    def rank():
        before = fs.stats().bytes_served
        for wait in [start_fork(read) for _ in range(2)]:
            wait()
        assert fs.stats().bytes_served == before + 600

    def die():
        read()
        os.kill(os.getpid(), signal.SIGKILL)

    for epoch in (1, 2):
        for wait in [start_fork(work) for work in (read, rank, rank)]:
            wait()
        with pytest.raises(AssertionError, match="the child failed"):
            start_fork(die)()
        assert fs.stats().bytes_served == epoch * 1800
    assert other.stats().requests == 0


def test_workers_that_have_ended_leave_room_for_more(make_fs, root):
    (fs := make_fs()).pipe(f"{root}/a", b"abc")
    start_fork(int)()
    rows = len(fs.client.stats._table.rows_of_descendants())
    for _ in range(5):
        start_fork(lambda: fs.cat(f"{root}/a"))()
    assert (len(fs.client.stats._table.rows_of_descendants()), fs.stats().bytes_served) == (rows, 15)


def test_a_filesystem_that_workers_make_is_counted_by_its_equal(make_fs, root):
    make_fs().pipe(f"{root}/a", b"abc")
    options = {"clock": warmfs.FakeClock(0)}

    def read():
        warmfs.filesystem("memory", **options).cat(f"{root}/a")

    def rank():
        read()
        make_fs(**options).cat(f"{root}/a")  # One of its own.
        start_fork(read)()
        assert warmfs.filesystem("memory", **options).stats().bytes_served == 6

    for work in (rank, read, rank):
        start_fork(work)()
    read()
    fs = warmfs.filesystem("memory", **options)
    assert fs.stats().bytes_served == 18
    start_fork(read)()
    assert (fs.stats().bytes_served, make_fs().stats().requests) == (21, 0)
    fs.clear_instance_cache()
    assert warmfs.filesystem("memory", **options).stats().requests == 0


def test_a_parent_that_has_only_imported_warmfs_sees_its_workers():
    script = """
        import os, warmfs
        if not os.fork():
            warmfs.filesystem("memory").pipe("/a", b"abc")
            os._exit(0)
        os.wait()
        print(warmfs.filesystem("memory").stats().bytes_uploaded)
    """
    assert run_python(script).stdout == "3\n"
