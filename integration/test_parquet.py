"""What pyarrow fetches of a Parquet file, and what becomes of the files that it opens from C++."""

import contextlib
import functools
import io
import uuid

import numpy as np
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest

import warmfs
from tools import fault_proxy
from warmfs.client.read.columns import ColumnReader
from warmfs.client.read.readahead import Prefetcher

TABLE = pyarrow.table({"a": [1, 2, 3]})
TWO = ["c3", "c14"]
TAIL = 64 * 1024
READERS = {
    "read_table": lambda fs, path, columns: pyarrow.parquet.read_table(path, columns=columns, filesystem=fs),
    "ParquetFile": lambda fs, path, columns: pyarrow.parquet.ParquetFile(path, filesystem=fs).read(columns),
    "unbuffered": lambda fs, path, columns: pyarrow.parquet.ParquetFile(
        path, filesystem=fs, pre_buffer=False
    ).read(columns),
    "dataset": lambda fs, path, columns: pyarrow.dataset.dataset(path, filesystem=fs).to_table(columns),
}
read_table = READERS["read_table"]


@functools.cache
def table_file(groups=8, rows=5000, width=20):
    """The first column rises, and the others are random."""
    generator, file = np.random.default_rng(0), io.BytesIO()
    columns = {f"c{index}": generator.random(groups * rows) for index in range(1, width)}
    table = pyarrow.table({"c0": np.arange(groups * rows), **columns})
    pyarrow.parquet.write_table(table, file, row_group_size=rows, use_dictionary=False, compression="none")
    return table, file.getvalue()


def needed(data, columns, groups=None):
    """The bytes of those chunks, and of the footer or the tail that pyarrow reads in its place."""
    metadata = pyarrow.parquet.read_metadata(io.BytesIO(data))
    groups = map(metadata.row_group, groups or range(metadata.num_row_groups))
    chunks = [group.column(int(name[1:])) for group in groups for name in columns]
    return sum(chunk.total_compressed_size for chunk in chunks) + max(metadata.serialized_size, TAIL)


def cold(kind="memory", **options):
    return warmfs.filesystem(kind, skip_instance_cache=True, clock=warmfs.FakeClock(0), **options)


@pytest.fixture
def folder():
    yield (name := f"/{uuid.uuid4().hex}")
    cold().rm(name, recursive=True)


@pytest.fixture
def stored(folder):
    def store(data, name="a.parquet"):
        cold().pipe(f"{folder}/{name}", data)
        return f"{folder}/{name}"

    return store


@pytest.mark.parametrize("name", ["a.parquet", "A.PARQUET", "000000_0", "part-0.c000"])
@pytest.mark.parametrize("reader", READERS)
def test_two_columns_cost_their_bytes_and_then_nothing(stored, reader, name):
    (table, data), fs = table_file(), cold()
    path = stored(data, name)
    for _ in range(2):
        assert READERS[reader](fs, path, TWO) == table.select(TWO)
        assert fs.stats().bytes_fetched == needed(data, TWO)


@pytest.mark.parametrize(
    ("shape", "chosen"),
    [
        ((8, 5000, 20), [19]),
        ((8, 5000, 20), [0, 1, 2, 9]),
        ((8, 5000, 20), range(20)),
        ((1, 100_000, 6), [1, 4]),
        ((40, 600, 10), [2, 7]),
        ((4, 600, 300), [5, 250]),
    ],
    ids=["one", "neighbours", "all", "one row group", "small chunks", "a large footer"],
)
def test_other_shapes_cost_their_bytes(stored, shape, chosen):
    (table, data), fs, columns = table_file(*shape), cold(), [f"c{index}" for index in chosen]
    assert read_table(fs, stored(data), columns) == table.select(columns)
    assert fs.stats().bytes_fetched <= 1.02 * needed(data, columns)


@pytest.fixture
def in_order():
    """Of pyarrow's threads, any may be the first to read."""
    count = pyarrow.io_thread_count()
    pyarrow.set_io_thread_count(1)
    yield
    pyarrow.set_io_thread_count(count)


CHOICES = [
    [0, 1, 3, 4, 20],
    list(range(12)),
    *(pytest.param(groups, marks=pytest.mark.full) for groups in ([0], [5], [0, 1], [5, 6, 7], [0, 3, 6])),
]
LONG = 24, 5000, 16


def filters_for(groups):
    return [[("c0", ">=", group * 5000), ("c0", "<", group * 5000 + 5000)] for group in groups]


@pytest.mark.parametrize("groups", CHOICES, ids=str)
def test_row_groups_that_a_filter_skips_are_not_fetched(stored, groups):
    (_, data), fs = table_file(*LONG), cold()
    found = pyarrow.parquet.read_table(stored(data), columns=TWO, filters=filters_for(groups), filesystem=fs)
    assert len(found) == 5000 * len(groups)
    assert fs.stats().bytes_fetched <= needed(data, ["c0", *TWO], groups) + 4


@pytest.mark.parametrize("groups", CHOICES, ids=str)
@pytest.mark.parametrize("how", [{}, {"use_threads": False}], ids=["threads", "no threads"])
def test_chosen_row_groups_cost_no_others(stored, groups, how):
    (_, data), fs = table_file(*LONG), cold()
    file = pyarrow.parquet.ParquetFile(stored(data), filesystem=fs, pre_buffer=not how)
    assert len(file.read_row_groups(groups, TWO, **how)) == 5000 * len(groups)
    assert fs.stats().bytes_fetched == needed(data, TWO, groups)


@pytest.mark.parametrize("groups", CHOICES, ids=str)
def test_row_groups_that_are_read_one_by_one_cost_a_tenth_more_at_most(stored, groups):
    (_, data), fs = table_file(*LONG), cold()
    file = pyarrow.parquet.ParquetFile(stored(data), filesystem=fs)
    assert all(len(file.read_row_group(group, TWO)) == 5000 for group in groups)
    assert fs.stats().bytes_fetched <= 1.1 * needed(data, TWO, groups)


@pytest.mark.usefixtures("in_order")
@pytest.mark.parametrize("groups", CHOICES, ids=str)
def test_the_filter_of_a_dataset_costs_a_tenth_more_at_most(stored, groups):
    (_, data), fs = table_file(*LONG), cold()
    passing = pyarrow.parquet.filters_to_expression(filters_for(groups))
    found = pyarrow.dataset.dataset(stored(data), filesystem=fs).to_table(TWO, filter=passing)
    assert len(found) == 5000 * len(groups)
    assert fs.stats().bytes_fetched <= 1.1 * needed(data, ["c0", *TWO], groups)


def test_a_schema_chooses_columns_too(stored):
    (table, data), fs = table_file(), cold()
    found = pyarrow.parquet.read_table(stored(data), schema=table.select(TWO).schema, filesystem=fs)
    assert (found, fs.stats().bytes_fetched) == (table.select(TWO), needed(data, TWO))


def test_a_column_that_is_renamed_costs_none_of_its_namesake(stored):
    (table, data), fs = table_file(), cold()
    assert read_table(fs, stored(data), {"c1": pyarrow.dataset.field("c3")})["c1"] == table["c3"]
    assert fs.stats().bytes_fetched == needed(data, ["c3"])


@pytest.mark.parametrize("reader", ["read_table", "ParquetFile"])
def test_a_dot_in_a_name_is_no_nesting(stored, reader):
    table, fs, file = table_file()[0].select(range(1, 6)), cold(), io.BytesIO()
    pyarrow.parquet.write_table(table.rename_columns(["a.b", "a", "a.c", "a.d", "a.e"]), file)
    assert READERS[reader](fs, stored(file.getvalue()), ["a"])["a"] == table["c2"]
    assert fs.stats().bytes_fetched == needed(file.getvalue(), ["c1"])


def test_a_filter_may_choose_other_row_groups_in_each_partition(stored, folder):
    (_, data), fs = table_file(), cold()
    for key in range(2):
        stored(data, f"y={key}/a.parquet")
    filters = [[("y", "=", 0)], [("y", "=", 1), ("c0", "<", 5000)]]
    assert len(pyarrow.parquet.read_table(folder, columns=TWO, filters=filters, filesystem=fs)) == 9 * 5000
    assert fs.stats().bytes_fetched <= 1.01 * (needed(data, ["c0", *TWO]) + needed(data, ["c0", *TWO], [0]))


def test_each_call_on_one_file_costs_its_own_chunks(stored):
    (_, data), fs = table_file(), cold()
    file, calls = (
        pyarrow.parquet.ParquetFile(stored(data), filesystem=fs),
        [(["c3"], range(8)), (["c9"], [1])],
    )
    for columns, groups in calls:
        file.read_row_groups(groups, columns)
    assert fs.stats().bytes_fetched == sum(needed(data, *call) for call in calls) - TAIL


@pytest.mark.parametrize("reader", ["read_table", "ParquetFile", "unbuffered"])
def test_all_chunks_of_a_call_are_asked_for_with_its_first(stored, monkeypatch, reader):
    (table, data), columns, events = table_file(), ["c0", *TWO], []
    request = Prefetcher.request_pieces

    async def read(self, *arguments, original=ColumnReader.read):
        view = await original(self, *arguments)
        events.append("read")
        return view

    monkeypatch.setattr(ColumnReader, "read", read)
    monkeypatch.setattr(
        Prefetcher, "request_pieces", lambda *given: events.append("ahead") or request(*given)
    )
    assert READERS[reader](cold(), stored(data), columns) == table.select(columns)
    assert events == ["read", *["ahead"] * 23, *["read"] * 24]  # The footer is read first.


def test_a_folder_costs_the_bytes_of_its_columns_whatever_was_read_before(stored, folder):
    table, data = table_file(2)
    for index in range(6):
        stored(data, f"{index}.parquet")
    fs, seen = cold(), []
    for columns in (TWO, ["c5"], ["c7", "c9"]):
        assert read_table(fs, folder, columns) == pyarrow.concat_tables([table.select(columns)] * 6)
        assert fs.stats().bytes_fetched == 6 * needed(data, seen := seen + columns)


def test_a_disk_cache_fetches_the_pages_of_the_chunks_and_keeps_them(stored, tmp_path):
    table, data = table_file(2, 100_000, 6)
    path, columns = stored(data), ["c1", "c4"]
    for most in (1.1 * needed(data, columns), 0):
        assert read_table(fs := cold(cache_dir=tmp_path), path, columns) == table.select(columns)
        assert fs.stats().bytes_fetched <= most


def test_a_table_that_was_replaced_is_read_anew(stored):
    fs = cold()
    for table, data in (table_file(), table_file(2)):
        assert read_table(fs, stored(data), TWO) == table.select(TWO)


@pytest.fixture
def proxied(moto, request):
    """A table of two row groups on S3, and a cold filesystem that reaches it through a proxy."""
    path = f"{moto.name}/{uuid.uuid4().hex}{getattr(request, 'param', '.parquet')}"
    (writer := cold("s3", endpoint_url=moto.endpoint)).pipe(path, table_file(2)[1])
    with fault_proxy.FaultProxy(moto.endpoint) as proxy:
        yield proxy, cold("s3", endpoint_url=proxy.url), path
    writer.rm(path)


def test_pyarrow_is_told_of_a_file_that_is_missing_or_is_a_folder(tmp_path):
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    arrow = PyFileSystem(FSSpecHandler(fs := warmfs.filesystem("file")))
    (tmp_path / "a.parquet").mkdir()
    (tmp_path / "file").touch()
    for name in ("", "a.parquet", "a.parquet/", "missing.parquet", "missing", "file/below"):
        path = f"{tmp_path}/{name}"
        assert not fs.isfile(path)
        for opener in (arrow.open_input_file, arrow.open_input_stream):
            with pytest.raises(FileNotFoundError, match=tmp_path.name):
                opener(path)
    with pytest.raises(IsADirectoryError):
        fs.open(tmp_path)


def test_a_stream_with_no_extension_is_opened_by_its_start(stored):
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    data, fs = table_file()[1], cold()
    with PyFileSystem(FSSpecHandler(fs)).open_input_stream(stored(data, "000000_0")) as stream:
        before = fs.stats().requests
        assert stream.read(100) == data[:100]
    assert fs.stats().requests == before == 1


@pytest.mark.parametrize("proxied", [".parquet", ""], indirect=True)
def test_each_call_of_pyarrows_is_one_request_and_so_is_each_chunk(proxied):
    proxy, fs, path = proxied
    read_table(fs, path, TWO)
    # `info`, an open that brings the footer, and an open.
    assert [each.method for each in proxy.requests] == ["HEAD", "GET", "HEAD", *["GET"] * 4]
    read_table(fs, path, TWO)
    assert [each.method for each in proxy.requests[7:]] == ["HEAD"] * 3


@pytest.mark.parametrize("reader", READERS)
def test_damage_is_found_once_all_columns_are_read_and_is_not_kept(proxied, reader):
    (proxy, fs, path), (table, _) = proxied, table_file(2)
    pyarrow.parquet.read_metadata(path, filesystem=fs)
    proxy.spoil(fault_proxy.flip_a_byte_of_the_reply, method="GET", times=1)
    assert read_table(fs, path, ["c3"]) != table.select(["c3"])
    with pytest.raises(OSError, match="bytes that arrived"):
        READERS[reader](fs, path, None)
    assert read_table(fs, path, ["c3"]) == table.select(["c3"])


def fail_to_start(fs, path):
    pyarrow.parquet.write_table(TABLE, path, filesystem=fs, compression="mistyped")


def fail_half_way(fs, path):
    with pyarrow.parquet.ParquetWriter(path, TABLE.schema, filesystem=fs) as writer:
        writer.write_table(TABLE.slice(0, 1))
        raise pyarrow.ArrowException


@pytest.mark.parametrize("fail", [fail_to_start, fail_half_way])
def test_a_failed_write_keeps_the_old_table(moto, fail, caplog):
    fs, path = warmfs.filesystem("s3", endpoint_url=moto.endpoint), f"{moto.name}/{uuid.uuid4().hex}"
    pyarrow.parquet.write_table(TABLE, path, filesystem=fs)
    with contextlib.suppress(pyarrow.ArrowException):
        fail(fs, path)
    assert "Nothing was written" in caplog.text
    assert pyarrow.parquet.read_table(path, filesystem=fs) == TABLE
    fs.rm(path)
