"""Reading ahead through a Parquet file by its footer."""

import io
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.client.read.test_strides import BLOCK
from tests.helpers import KIB
from warmfs.client.read.parquet import read_layout, read_thrift

GROUPS = 24


@pytest.fixture(scope="module")
def parquet():
    """Row groups of uneven size, dictionary pages, and a nested column."""
    generator, file, writer = np.random.default_rng(0), io.BytesIO(), None
    for rows in generator.integers(10_000, 30_000, GROUPS):
        fields = {f"c{index}": generator.random(rows) for index in range(6)}
        fields["few"] = generator.integers(0, 5, rows).astype(str)
        fields["nested"] = pyarrow.StructArray.from_arrays([fields["c0"], fields["c1"] > 0.5], ["x", "y"])
        table = pyarrow.table(fields)
        writer = writer or pyarrow.parquet.ParquetWriter(file, table.schema, use_dictionary=["few"])
        writer.write_table(table)
    writer.close()
    return file.getvalue()


def chunks_of(data):
    """As pyarrow finds them, by row group and column."""
    metadata, found = pyarrow.parquet.read_metadata(io.BytesIO(data)), {}
    for group in range(metadata.num_row_groups):
        for column in range(metadata.num_columns):
            chunk = metadata.row_group(group).column(column)
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            found[group, column] = start, start + chunk.total_compressed_size
    return found


def layout_of(data):
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return read_layout(data[start:], start)


@pytest.fixture
def opened(make_fs, root):
    def opened(data):
        make_fs().pipe(f"{root}/a", data)
        fs = make_fs(cache_block_size=BLOCK)
        fs.tail(f"{root}/a", 64 * KIB)  # As pyarrow does, through another file object.
        return fs.open(f"{root}/a")

    return opened


def is_asked_for(file, start, end):
    """In blocks or in pieces, which may be on their way."""
    pool, key = file._source.pool, file._source.key
    pieces = pool.file(key.pieces)
    for index in sorted([*pieces.pending.copy(), *pieces.ready.copy()] if pieces else []):
        if (low := index >> 40) <= start:
            start = max(start, low + index % 2**40)
    return start >= end or all(pool.find(key, at) for at in range(start // BLOCK, (end - 1) // BLOCK + 1))


def count_waits(file, data, ranges):
    waits = 0
    for start, end in ranges:
        waits += not is_asked_for(file, start, end)
        file.seek(start)
        assert file.read(end - start) == data[start:end]
    return waits


def test_the_chunks_are_where_pyarrow_says(parquet):
    chunks = layout_of(parquet).chunks
    assert {(each.group, each.column): (each.start, each.end) for each in chunks} == chunks_of(parquet)


def test_the_columns_that_could_be_filtered_on_are_those_whose_groups_differ():
    rising, mixed, file = np.arange(-500, 500), np.arange(1000) % 7 - 3, io.BytesIO()
    columns = [rising, mixed, rising / 3, mixed / 3, [f"{n:04}" for n in range(1000)], mixed.astype(str)]
    pyarrow.parquet.write_table(pyarrow.table(columns, [*"abcdef"]), file, row_group_size=100)
    assert layout_of(file.getvalue()).clustered == {0, 2, 4}


@pytest.mark.parametrize("seed", range(3))
def test_two_columns_in_a_mixed_order_are_predicted_and_no_others(opened, parquet, seed):
    ranges = [span for (_, column), span in chunks_of(parquet).items() if column in (1, 4)]
    ranges[:12] = random.Random(seed).sample(ranges[:12], 12)
    with opened(parquet) as file:
        assert count_waits(file, parquet, ranges) <= 6
    assert file.fs.stats().bytes_fetched <= sum(end - start for start, end in ranges) + 2 * BLOCK


def test_columns_that_two_files_were_scanned_for_are_expected_of_the_next(make_fs, root, parquet):
    fs, waits = make_fs(), []
    ranges = [span for (_, column), span in chunks_of(parquet).items() if column in (0, 2, 4)]
    for name in "abc":
        fs.pipe(f"{root}/{name}.parquet", parquet)
        with fs.open(f"{root}/{name}.parquet") as file:
            waits.append(count_waits(file, parquet, ranges))
    assert waits == [4, 4, 1]


def test_a_file_that_is_opened_for_its_chunks_alone_waits_once_for_each_column(make_fs, root, parquet):
    (fs := make_fs()).pipe(path := f"{root}/a.parquet", parquet)
    pyarrow.parquet.read_metadata(path, filesystem=fs)
    ranges = [span for (_, column), span in chunks_of(parquet).items() if column in (1, 4)]
    with fs.open(path) as file:
        assert count_waits(file, parquet, ranges) == 2


def test_a_chunk_that_is_read_in_small_steps_is_fetched_ahead_to_its_end(opened, parquet):
    start, end = chunks_of(parquet)[3, 2]
    with opened(parquet) as file:
        steps = [(at, min(at + 4 * KIB, end)) for at in range(start, end, 4 * KIB)]
        assert count_waits(file, parquet, steps) == 1
    assert file.fs.stats().bytes_fetched <= end - start + 2 * BLOCK


def test_a_chunk_that_was_lent_stays_as_it_is_when_the_cache_turns_over(make_fs, root, parquet):
    (fs := make_fs(cache_block_size=BLOCK, cache_bytes=16 * BLOCK)).pipe(f"{root}/a.parquet", parquet)
    with fs.open(f"{root}/a.parquet") as file:
        lent = [(file.seek(start), file.read_buffer(1000)) for start, _ in chunks_of(parquet).values()]
        file.seek(0)
        assert b"".join(iter(lambda: file.read(BLOCK), b"")) == parquet
    assert all(view == parquet[start : start + 1000] for start, view in lent)
    assert fs.stats().ram_bytes <= 16 * BLOCK


def test_a_reader_from_the_start_is_left_to_the_blocks(opened, parquet):
    with opened(parquet) as file:
        assert b"".join(iter(lambda: file.read(10_000), b"")) == parquet
        assert not file._source.pool.file(file._source.key.pieces)


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 512 * KIB}, {"cache_bytes": 0}, {"cache_dir": True}])
def test_any_read_gives_the_right_bytes(make_fs, root, parquet, options, tmp_path):
    make_fs().pipe(f"{root}/a.parquet", parquet)
    fs, generator = make_fs(**{k: tmp_path if v is True else v for k, v in options.items()}), random.Random(0)
    edges = [*(edge for span in chunks_of(parquet).values() for edge in span), len(parquet) - 8]
    with fs.open(f"{root}/a.parquet") as file:
        for _ in range(40):
            start = file.seek(max(generator.choice(edges) + generator.choice([0, 0, -1, 5000]), 0))
            buffer = bytearray(generator.choice([1, 8, 5000, 150_000, 700_000]))
            found = file.read(len(buffer)) if generator.random() < 0.5 else buffer[: file.readinto(buffer)]
            assert found == parquet[start : start + len(buffer)]


def test_one_row_group_is_no_scan(opened, parquet):
    with opened(parquet) as file:
        before = file.fs.stats().requests
        count_waits(file, parquet, [chunks_of(parquet)[5, column] for column in (0, 2, 4)])
        assert file.fs.stats().requests - before == 3


@pytest.mark.parametrize("groups", [range(0, GROUPS, 2), range(1, GROUPS, 5), [3, 20], [0, 9, 10, 17]])
def test_row_groups_that_are_skipped_are_not_fetched(opened, parquet, groups):
    chunks = chunks_of(parquet)
    with opened(parquet) as file:
        count_waits(file, parquet, [chunks[group, 2] for group in groups])
        assert not any(
            is_asked_for(file, *chunks[group, 2]) for group in range(GROUPS) if group not in groups
        )


def test_a_scan_that_begins_after_a_leap_is_foreseen_from_there(opened, parquet):
    chunks = chunks_of(parquet)
    with opened(parquet) as file:
        assert count_waits(file, parquet, [chunks[group, 2] for group in (0, *range(18, GROUPS))]) == 3
        assert not any(is_asked_for(file, *chunks[group, 2]) for group in range(1, 18))


def test_a_scan_whose_first_groups_come_out_of_order_is_foreseen(opened, parquet):
    chunks = chunks_of(parquet)
    with opened(parquet) as file:
        assert count_waits(file, parquet, [chunks[group, 2] for group in (0, 4, 1, 2, 6, 3, 7, 5)]) == 3


def test_neighbouring_columns_share_a_request(opened, parquet):
    chunks = chunks_of(parquet)
    with opened(parquet) as file:
        before = file.fs.stats().requests
        count_waits(file, parquet, [(chunks[group, 1][0], chunks[group, 3][1]) for group in range(GROUPS)])
        assert file.fs.stats().requests - before == GROUPS


def test_a_damaged_footer_changes_no_read(opened, parquet):
    generator, length = random.Random(0), int.from_bytes(parquet[-8:-4], "little")
    ranges = [chunks_of(parquet)[group, 1] for group in range(3)]
    for _ in range(12):
        data = bytearray(parquet)
        for _ in range(generator.choice([1, 3, 50])):
            data[-generator.randrange(5, length + 8)] = generator.randrange(256)
        with opened(bytes(data)) as file:
            count_waits(file, data, ranges)


@pytest.mark.parametrize(
    "footer",
    [b"\x1c" * 5000, b"\x19" + b"\x19" * 5000, b"\x19\xf1\xff\xff\xff\xff\x0f", b"\x16" + b"\xff" * 99],
)
def test_endless_nesting_lists_and_integers_are_refused(footer):
    with pytest.raises(ValueError, match=r"footer holds|longer than|too long"):
        read_thrift(footer, 4)
