"""gcsfs works against the fake GCS, so the fake is not merely what warmfs expects."""

import random

import gcsfs.core
import pytest

from tools.fault_proxy import FaultProxy
from tools.gcs_fake import FakeGcs

pytestmark = pytest.mark.peers

QUANTUM = 256 * 1024
DATA = random.Random(0).randbytes(5 * QUANTUM + 17)


@pytest.fixture
def fake():
    with FakeGcs() as fake:
        fake.create_bucket("data")
        yield fake


@pytest.fixture
def proxy(fake):
    with FaultProxy(fake.url) as proxy:
        yield proxy


@pytest.fixture
def fs(proxy):
    """The plain class, in case another module imported gcsfs before the settings above were made."""
    return gcsfs.core.GCSFileSystem(
        project="test-project",
        token="anon",
        endpoint_url=proxy.url,
        consistency="md5",
        skip_instance_cache=True,
    )


@pytest.mark.parametrize("name", ["plain", "dir/a b+c%41é"])
def test_pipe_and_cat(fs, fake, name):
    fs.pipe(f"data/{name}", DATA)
    assert fake.names("data") == [name]
    assert fs.cat(f"data/{name}") == DATA
    assert fs.info(f"data/{name}")["size"] == len(DATA)


@pytest.mark.parametrize(("start", "end"), [(0, 1), (1000, 300_000), (-10, None), (len(DATA) - 5, 10**9)])
def test_ranges(fs, start, end):
    fs.pipe("data/file", DATA)
    assert fs.cat_file("data/file", start, end) == DATA[start:end]


def test_missing_and_existing_files(fs):
    with pytest.raises(FileNotFoundError):
        fs.cat_file("data/file")
    fs.pipe_file("data/file", b"first", mode="create")
    with pytest.raises(FileExistsError):
        fs.pipe_file("data/file", b"second", mode="create")


@pytest.mark.parametrize("keep", [None, lambda length: QUANTUM], ids=["kept whole", "kept in part"])
def test_writing_in_chunks(fs, fake, proxy, keep):
    fake.keep_of_chunk = keep
    with fs.open("data/file", "wb", block_size=2 * QUANTUM) as file:
        for start in range(0, len(DATA), 100_000):
            file.write(DATA[start : start + 100_000])
        assert fake.open_sessions() == ["file"]
    assert sum("upload_id" in request.query for request in proxy.requests) >= 3
    assert fake.open_sessions() == []
    assert fs.cat("data/file") == DATA


def test_listing_in_pages(fs, fake):
    names = [f"data/{name}" for name in ("a", "b/1", "b/2", "b/c/3", "d/4", "e")]
    fs.pipe(dict.fromkeys(names, b"x"))
    fake.page_size = 2
    assert fs.ls("data") == ["data/a", "data/b", "data/d", "data/e"]
    assert fs.ls("data/b") == ["data/b/1", "data/b/2", "data/b/c"]
    assert fs.find("data") == names


def test_copy_in_several_calls(fs, fake, proxy):
    fs.pipe("data/file", DATA)
    fake.rewrite_bytes_per_call = 2 * QUANTUM
    fs.cp("data/file", "data/dir/copy")
    assert sum("rewriteToken" in request.query for request in proxy.requests) == 2
    assert fs.cat("data/dir/copy") == DATA


def test_move(fs, fake, proxy):
    fs.pipe("data/file", b"content")
    fs.mv("data/file", "data/dir/second")
    fs.mv_file("data/dir/second", "data/dir/third")
    assert any("/moveTo/" in request.path for request in proxy.requests)
    assert fake.names("data") == ["dir/third"]
    assert fs.cat("data/dir/third") == b"content"


def test_batch_delete(fs, fake, proxy, monkeypatch):
    fs.pipe({f"data/dir/{number} é": b"x" for number in range(105)} | {"data/kept": b"x"})
    monkeypatch.setattr(type(fs), "on_google", True)  # Elsewhere gcsfs deletes one by one.
    fs.rm("data/dir", recursive=True)
    assert sum(request.path == "/batch/storage/v1" for request in proxy.requests) == 2
    assert fake.names("data") == ["kept"]
