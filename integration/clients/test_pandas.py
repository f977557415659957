import gzip
import io

import pytest

from tools import fault_proxy as faults

pytestmark = pytest.mark.full


@pytest.mark.parametrize(("name", "decode"), [("a.csv", bytes), ("a.csv.gz", gzip.decompress)])
def test_csv(folder, frame, name, decode):
    import pandas

    with folder.served():
        frame.to_csv(f"{folder.url}/{name}", index=False)
    assert decode(folder.get(name)).decode() == frame.to_csv(index=False)
    for requests in ({"GET": 1}, {"HEAD": 1}):
        with folder.served() as traffic:
            assert pandas.read_csv(f"{folder.url}/{name}").equals(frame)
        assert traffic.requests == requests


def test_a_csv_is_appended_to_and_read_in_chunks(folder, frame):
    import pandas

    with folder.served():
        frame[:100].to_csv(f"{folder.url}/a.csv", index=False)
        frame[100:].to_csv(f"{folder.url}/a.csv", index=False, header=False, mode="a")
    with folder.served(), pandas.read_csv(f"{folder.url}/a.csv", chunksize=70) as chunks:
        assert pandas.concat(chunks).equals(frame)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_csv_that_fails_half_way_keeps_the_old_file(folder, name):
    import pandas

    folder.put(name, b"old")
    unwritable = pandas.DataFrame({"word": ["plain"] * 10 + ["é"]})
    with folder.served(), pytest.raises(UnicodeEncodeError):
        unwritable.to_csv(f"{folder.url}/{name}", encoding="ascii", chunksize=2)
    assert folder.get(name) == b"old"


def test_a_refusal_is_not_a_missing_file(folder):
    import pandas

    with folder.served(), pytest.raises(FileNotFoundError):
        pandas.read_csv(f"{folder.url}/a.csv")
    folder.proxy.spoil(faults.error(403, "AccessDenied"))
    with folder.served(), pytest.raises(PermissionError):
        pandas.read_csv(f"{folder.url}/a.csv")


# pandas hands Parquet at a plain URL to pyarrow's own S3 client.
def test_parquet_fetches_little_more_than_the_columns_asked_for(warm_folder, wide):
    import pandas

    folder = warm_folder
    with folder.served():
        wide.to_parquet(f"{folder.url}/a.parquet", compression=None, use_dictionary=False)
    stored = folder.get("a.parquet")
    assert pandas.read_parquet(io.BytesIO(stored)).equals(wide)
    with folder.served() as cold:
        assert pandas.read_parquet(f"{folder.url}/a.parquet", columns=["h"]).equals(wide[["h"]])
    assert cold.bytes_fetched < 1.1 * len(stored) / 16
    with folder.served() as warm:
        assert pandas.read_parquet(f"{folder.url}/a.parquet", columns=["h"]).equals(wide[["h"]])
    assert set(warm.requests) == {"HEAD"}


def test_partitioned_parquet(warm_folder, frame):
    import pandas

    with warm_folder.served():
        frame.to_parquet(f"{warm_folder.url}/sales", partition_cols=["year"], index=False)
    assert [key.split("/")[1] for key in warm_folder.names()] == ["year=2023", "year=2024", "year=2025"]
    with warm_folder.served():
        found = pandas.read_parquet(f"{warm_folder.url}/sales", filters=[("year", "=", 2024)])
    assert list(found["id"]) == list(range(1, 300, 3))


def test_the_recipe(recipe, frame):
    names = recipe("pandas", df=frame)
    assert names["sales"].equals(frame)
    assert names["prices"].equals(frame[["price"]])
