"""A folder that release 0.1.0 filled from S3, by `prefetch` and `local_path`. It must always open, whole."""

import os
import zipfile
from pathlib import Path

import pytest

import warmfs
from tests.cache.disk.folders import files_in
from tests.helpers import MIB
from tools.disk_usage import usage
from warmfs.transport.transport import Transport

SIZES = {"empty": 0, "small.json": 100, "sub/large.bin": 5 * MIB + 7, "sub/mapped.safetensors": 200_000}


def content(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


@pytest.fixture
def fs(cache_dir, monkeypatch):
    """It sends nothing: the endpoint and the key are only part of what the folder's names stand for."""
    monkeypatch.setattr(Transport, "send", lambda *given, **named: pytest.fail("It asked the store"))
    with zipfile.ZipFile(Path(__file__).with_name("format-1.zip")) as archive:
        archive.extractall(cache_dir / f"warmfs-v1-{os.geteuid()}")
    login = {"endpoint_url": "http://127.0.0.1:29613", "key": "released", "secret": "released"}
    return warmfs.filesystem("s3", cache_dir=cache_dir, metadata_ttl="inf", cache_bytes=0, **login)


def test_all_of_it_is_read_with_no_request(fs, warnings):
    files = {f"bucket/set/{name}": content(size) for name, size in SIZES.items()}
    assert fs.find("bucket/set") == list(files)
    for name, data in (files | {"bucket/paged": content(150_000)}).items():
        with fs.open(name) as file:
            assert fs.cat_file(name) == b"".join(iter(lambda: file.read(65_536), b"")) == data
    assert warnings() == []


def test_it_serves_local_paths_and_is_evicted_from(fs, cache_dir, make_fs, root, warnings):
    (copy,) = files_in(cache_dir, "*.whole*")
    with fs.local_path("bucket/set") as folder:
        assert {name: Path(folder, name).read_bytes() for name in SIZES} == {
            name: content(size) for name, size in SIZES.items()
        }
        assert copy.samefile(f"{folder}/sub/mapped.safetensors")
    assert warnings() == []
    other = make_fs(cache_dir=cache_dir, cache_dir_bytes="6MiB", clock=None)
    other.pipe(f"{root}/new", bytes(5 * MIB))
    other.cat_file(f"{root}/new")
    assert 5 * MIB < other.stats().disk_bytes < usage(cache_dir) <= 6 * MIB
