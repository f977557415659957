import io

import pytest

pytestmark = pytest.mark.full

FAILS_LATE = "SELECT CASE WHEN i = 300000 THEN error('boom') ELSE i END FROM range(400000) t(i)"


@pytest.fixture(autouse=True)
def no_extensions(monkeypatch):
    """It would download its own S3 client when it misses one."""
    import duckdb

    connect, config = (
        duckdb.connect,
        {"autoinstall_known_extensions": False, "autoload_known_extensions": False},
    )
    monkeypatch.setattr(duckdb, "connect", lambda: connect(config=config))


@pytest.fixture
def database(folder, frame):
    import duckdb
    import fsspec

    with duckdb.connect() as connection:
        connection.register_filesystem(fsspec.url_to_fs(folder.url)[0])
        connection.register("sales", frame)
        yield connection


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.csv.gz"])
def test_a_query_sees_each_copy(database, folder, frame, name):
    for rows in (300, 7):
        with folder.served():
            database.sql(f"COPY (FROM sales LIMIT {rows}) TO '{folder.url}/{name}'")
        assert folder.names() == [name]
        with folder.served() as traffic:
            found = database.sql(f"SELECT sum(price) FROM '{folder.url}/{name}'").fetchall()
        assert found == [(frame["price"][:rows].sum(),)]
        assert traffic.requests["GET"] == 1


def test_two_columns_cost_their_bytes_and_then_nothing(database, folder, wide):
    folder.put("a.parquet", stored := wide.to_parquet(row_group_size=32_000, use_dictionary=False))
    for most in (1.1 * len(stored) / 8, 0):
        with folder.served() as traffic:
            found = database.sql(f"SELECT sum(c), sum(k) FROM '{folder.url}/a.parquet'").fetchall()[0]
        assert found == pytest.approx((wide["c"].sum(), wide["k"].sum()))
        assert traffic.bytes_fetched <= most


def test_partitions_are_written_and_found_by_pattern(database, folder, frame):
    import pandas

    how = "FORMAT parquet, PARTITION_BY year, OVERWRITE_OR_IGNORE"
    for _ in range(2):
        with folder.served():
            database.sql(f"COPY sales TO '{folder.url}/sales' ({how})")
    assert len(pandas.read_parquet(io.BytesIO(folder.get("sales/year=2024/data_0.parquet")))) == 100
    for pattern in ("*/*.parquet", "**/*.parquet"):
        source = f"read_parquet('{folder.url}/sales/{pattern}', hive_partitioning = true)"
        with folder.served():
            found = database.sql(f"SELECT year, sum(price) FROM {source} GROUP BY year").fetchall()
        assert dict(found) == frame.groupby("year")["price"].sum().to_dict()


def test_overwrite_replaces_a_directory(database, folder):
    folder.put("sales/year=1999/data_0.parquet", b"old")
    with folder.served():
        database.sql(f"COPY sales TO '{folder.url}/sales' (FORMAT parquet, PARTITION_BY year, OVERWRITE)")
    files = [name for name in folder.names() if name.endswith(".parquet")]
    assert files == [f"sales/year={year}/data_0.parquet" for year in (2023, 2024, 2025)]


def test_sizes_and_times(database, folder):
    folder.put("a.txt", b"hello")
    with folder.served():
        found = database.sql(f"SELECT content, size, epoch(last_modified) FROM read_text('{folder.url}/*')")
        assert found.fetchall() == [("hello", 5, folder.fs.info(f"{folder.url}/a.txt")["mtime"])]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("how", ["", "(USE_TMP_FILE false)"])
def test_a_failed_copy_keeps_the_old_file(database, folder, name, how):
    import duckdb

    folder.put(name, b"old")
    with folder.served(), pytest.raises(duckdb.Error, match="boom"):
        database.sql(f"COPY ({FAILS_LATE}) TO '{folder.url}/{name}' {how}")
    assert (folder.names(), folder.get(name)) == ([name], b"old")


def test_the_recipe(recipe, warm_folder, frame):
    for year, part in frame.groupby("year"):
        warm_folder.put(f"sales/year={year}/0.parquet", part.drop(columns="year").to_parquet())
    names = recipe("DuckDB", {"metadata_ttl": 60})
    names["connection"].close()
    assert dict(names["totals"]) == frame.groupby("year")["price"].sum().to_dict()
    assert "dear.parquet" in warm_folder.names()
    asked = [each for each in warm_folder.proxy.requests if each.path.endswith("/0.parquet")]
    assert len(asked) <= 2 * 3  # Where each query would make eight requests for each file.
