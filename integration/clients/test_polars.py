"""polars has a cloud client of its own, and reads a Python file whole. Through pyarrow it does neither."""

import io

import pytest

pytestmark = pytest.mark.full


def scan(folder):
    import polars
    import pyarrow.dataset

    dataset = pyarrow.dataset.dataset(f"{folder.path}/a.parquet", filesystem=folder.fs)
    return polars.scan_pyarrow_dataset(dataset)


def read(folder):
    import polars

    return polars.read_parquet(f"{folder.url}/a.parquet", columns=["h"], use_pyarrow=True)


@pytest.mark.parametrize("load", [read, lambda folder: scan(folder).select("h").collect()])
def test_one_column_costs_its_bytes_and_then_nothing(warm_folder, wide, load):
    warm_folder.put("a.parquet", stored := wide.to_parquet(row_group_size=32_000, use_dictionary=False))
    for most in (1.1 * len(stored) / wide.shape[1], 0):
        with warm_folder.served() as traffic:
            assert load(warm_folder).to_pandas().equals(wide[["h"]])
        assert traffic.bytes_fetched <= most


def test_a_filter_skips_row_groups(warm_folder, wide):
    import polars

    wide = wide.assign(id=range(len(wide)))
    warm_folder.put("a.parquet", stored := wide.to_parquet(row_group_size=32_000, use_dictionary=False))
    with warm_folder.served() as traffic:
        found = scan(warm_folder).filter(polars.col("id") >= 100_000).select("h").collect()
    assert found["h"].to_list() == wide["h"][100_000:].to_list()
    assert traffic.bytes_fetched < len(stored) / 25


def test_the_recipe(recipe, warm_folder, frame):
    import pandas
    import polars

    for year, part in frame.groupby("year"):
        warm_folder.put(f"sales/year={year}/0.parquet", part.drop(columns="year").to_parquet(index=False))
    names = recipe("polars", df=polars.from_pandas(frame))
    assert pandas.read_parquet(io.BytesIO(warm_folder.get("sales.parquet"))).equals(frame)
    assert names["prices"].to_pandas().equals(frame[["price"]])
    assert names["recent"]["price"].to_list() == frame[frame["year"] >= 2025]["price"].to_list()
