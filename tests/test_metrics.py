import gc

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import warmfs
from tests.helpers import run_python, start_fork
from warmfs import metrics
from warmfs.runtime import shared_rows, stats


@pytest.fixture
def collect(monkeypatch):
    """Gives the data points by their instrument and the values of their attributes, for this test alone."""
    monkeypatch.setattr(stats, "last_totals_go_to", [])
    monkeypatch.setattr(metrics, "_exporters", {})
    gc.collect()
    monkeypatch.setattr(stats, "_shared", type(stats._shared)())
    monkeypatch.setattr(shared_rows.board, "_table", None)
    monkeypatch.setattr(shared_rows.board, "_earlier", {})
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    metrics.enable(provider)
    metrics.enable(provider)

    def collect():
        data = reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return {
            (each.name.removeprefix("warmfs."), *point.attributes.values()): getattr(point, "value", point)
            for each in found
            for point in each.data.data_points
        }

    return collect


def test_the_counts_of_all_filesystems_and_workers_are_exported_once(root, collect, make_fs):
    (fs := make_fs()).pipe(f"{root}/a", b"abc")
    for _ in range(4):
        fs.cat(f"{root}/a")
    assert collect()["cache.hit_ratio", "memory", "ram"] == 0.75

    def work():
        fs.cat(f"{root}/a")
        assert ("bytes", "memory", "served") not in collect()

    start_fork(work)()
    make_fs().pipe(f"{root}/b", b"defg")
    requests, fs = fs.stats().requests, None
    gc.collect()
    for found in (collect(), collect()):
        assert [found["bytes", "memory", way] for way in ("served", "fetched", "uploaded")] == [15, 3, 7]
        assert found["requests", "memory"] == requests + 1
        assert found["cache.lookups", "memory", "ram", "hit"] == 4


def test_the_parent_alone_exports_the_filesystems_that_workers_make(root, collect, make_fs):
    def work():
        for number in range(40):
            make_fs().pipe(f"{root}/{number}", b"a")
        assert ("bytes", "memory", "uploaded") not in collect()

    for epoch in (1, 2):
        start_fork(work)()
        assert [collect()["bytes", "memory", "uploaded"] for _ in range(2)] == [40 * epoch] * 2


def test_the_workers_of_a_worker_are_exported_too(root, collect):
    def work():
        (fs := warmfs.filesystem("memory", skip_instance_cache=True)).pipe(f"{root}/a", b"a")
        start_fork(lambda: fs.pipe(f"{root}/b", b"bb"))()

    start_fork(work)()
    assert collect()["bytes", "memory", "uploaded"] == 3


def test_latencies_fall_into_their_buckets_and_a_flood_is_sampled(collect, monkeypatch):
    counted = stats.Stats("s3")
    for seconds in (0, 0.03, 0.03, 1000):
        counted.note_reply(seconds, is_read=True)
    start_fork(lambda: counted.note_reply(3, is_read=False))()
    collect()
    reads, writes = (collect()["request.duration", "s3", kind] for kind in ("read", "write"))
    filled = [
        (bound, count)
        for bound, count in zip(reads.explicit_bounds, reads.bucket_counts, strict=False)
        if count
    ]
    assert (filled, reads.bucket_counts[-1]) == ([(2**-10, 1), (2**-5, 2)], 1)
    assert (writes.count, writes.sum) == (1, pytest.approx(3, rel=0.1))

    monkeypatch.setattr(metrics, "_MAX_SAMPLES", 100)
    for seconds in [0.03] * 1000 + [3]:
        counted.note_reply(seconds, is_read=False)
    assert collect()["request.duration", "s3", "write"].count == 1 + 100 + 1


def test_opentelemetry_is_not_imported_until_it_is_asked_for():
    script = "import sys, warmfs; warmfs.filesystem('memory').ls(''); print('opentelemetry' in sys.modules)"
    assert run_python(script).stdout == "False\n"
