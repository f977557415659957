"""Dask distributed. The workers never call `register()`: tasks bring their filesystem along."""

import io

import numpy
import pytest

import warmfs

pytestmark = pytest.mark.full


def listening_addresses():
    import psutil

    return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def cluster():
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # Its health checks are served even without a dashboard.
            scheduler_kwargs={"dashboard": False},
            worker_dashboard_address=None,
        ) as cluster,
        Client(cluster) as client,
    ):
        for addresses in [listening_addresses(), *client.run(listening_addresses).values()]:
            assert addresses == {"127.0.0.1"}
        yield client


@pytest.fixture
def client(cluster, proxy):
    def point_at(endpoint):
        import os

        os.environ["AWS_ENDPOINT_URL"] = endpoint

    cluster.run(point_at, proxy.url)
    return cluster


def worker_stats(client, **options):
    return client.run(lambda: warmfs.filesystem("s3", **options).stats().to_dict())


def test_two_workers_download_each_byte_once_between_them(client, folder, frame, tmp_path):
    import dask.dataframe

    for year, part in frame.groupby("year"):
        folder.put(f"{year}.csv", part.to_csv(index=False).encode())
    options = {"cache_dir": str(tmp_path / "cache")}
    with folder.served(**options) as traffic:
        sales = dask.dataframe.read_csv(f"{folder.url}/*.csv", storage_options=options)
        for worker in (workers := list(client.nthreads())):
            # The name differs, or the second would be handed the result of the first.
            total = sales.assign(**{worker: sales["price"]})[worker].sum()
            assert client.compute(total, workers=[worker]).result() == frame["price"].sum()
    first, second = map(worker_stats(client, **options).get, workers)
    assert traffic.requests["GET"] == 3
    assert first["bytes_fetched"] > 0
    assert (second["bytes_fetched"], second["disk_hits"]) == (0, 3)
    assert second["requests"] > 0


def test_partitioned_parquet(client, folder, frame):
    import dask.dataframe
    import pandas

    with folder.served():
        sales = dask.dataframe.from_pandas(frame, npartitions=2)
        sales.to_parquet(f"{folder.url}/sales", partition_on=["year"], write_index=False, overwrite=True)
    assert sum(each["bytes_uploaded"] for each in worker_stats(client).values()) > 0
    assert sum(len(pandas.read_parquet(io.BytesIO(folder.get(key)))) for key in folder.names()) == 300
    with folder.served():
        recent = dask.dataframe.read_parquet(f"{folder.url}/sales", filters=[("year", "==", 2025)])
        assert sorted(recent["id"].compute()) == list(range(2, 300, 3))


def test_a_zarr_array(client, folder):
    import dask.array

    values = numpy.random.default_rng(0).random((20, 20))
    with folder.served():
        dask.array.from_array(values, chunks=10).to_zarr(f"{folder.url}/a")
    with folder.served():
        assert numpy.array_equal(dask.array.from_zarr(f"{folder.url}/a").compute(), values)
    assert sum(each["bytes_fetched"] for each in worker_stats(client).values()) > 0


def test_the_recipe(client, recipe, warm_folder, frame, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for year, part in frame.groupby("year"):
        warm_folder.put(f"sales/{year}.parquet", part.to_parquet(index=False))
    names = recipe("Dask", {"cache_dir": "~/.cache/warmfs"})
    assert names["totals"].to_dict() == frame.groupby("year")["price"].sum().to_dict()
