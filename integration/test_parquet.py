"""pyarrow opens and closes files for its caller, from C++."""

import contextlib
import uuid

import pyarrow
import pyarrow.parquet
import pytest

import warmfs

TABLE = pyarrow.table({"a": [1, 2, 3]})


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
