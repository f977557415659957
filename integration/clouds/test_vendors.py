"""What each vendor's own client makes of our objects, and we of its."""

import gzip
import uuid

import fsspec
import pytest
import requests

import warmfs
from integration.clouds.conftest import key_of, only
from integration.conformance.test_directories import ODD_NAMES
from tests.helpers import MIB

everywhere = only("moto", "minio", "gcs", "gcs_folders", "gcs_resumable", "gcs_emulator", "azurite")


def own_metadata(stored):
    return {name: value for name, value in stored.metadata.items() if not name.startswith("warmfs")}


@everywhere
def test_the_vendors_client_reads_what_we_write_and_the_reverse(direct, bucket, root, large):
    fs = warmfs.filesystem(bucket.protocol, **bucket.options(), part_size=bucket.part_size)
    content = {f"{root}/{name}": name.encode() for name in ODD_NAMES} | {f"{root}/d #%/large": large}
    fs.pipe(content)
    assert {name: bucket.get(key_of(name)).data for name in content} == content
    for name, data in content.items():
        bucket.put(key_of(name), data[::-1])
    assert fs.cat(root, recursive=True) == {name: data[::-1] for name, data in content.items()}


def test_stored_gzip_is_not_inflated(fs, bucket, root):
    stored = gzip.compress(bytes(range(256)) * 100)
    bucket.put(key_of(f"{root}/a"), stored, encoding="gzip")
    assert (fs.cat_file(f"{root}/a", -5), fs.cat(f"{root}/a"), fs.size(f"{root}/a")) == (
        stored[-5:],
        stored,
        len(stored),
    )


@pytest.mark.parametrize("size", [1, None])
def test_content_type_and_metadata_are_written_and_survive_copies_and_appends(
    fs, bucket, root, large, tmp_path, size
):
    described = {"content_type": "text/csv", "metadata": {"run_2": "a <b> & 'c'", "run1": "x"}}
    (tmp_path / "local").write_bytes(data := large[:size])
    with fs.open(f"{root}/opened", "wb", **described) as file:
        file.write(data)
    fs.pipe(f"{root}/piped", data, **described)
    fs.put(tmp_path / "local", f"{root}/put", **described)
    fs.pipe(f"{root}/replaced", b"old")
    for name in ("copied", "replaced", "appended"):
        fs.cp(f"{root}/put", f"{root}/{name}")
    with fs.open(f"{root}/appended", "ab") as file:
        file.write(b"!")
    for name in fs.ls(root):
        stored = bucket.get(key_of(name))
        assert (stored.content_type, own_metadata(stored)) == tuple(described.values()), name
        assert fs.metadata(name) == described["metadata"]
        assert stored.data == data + b"!" * name.endswith("appended")


def test_a_description_comes_from_the_call_then_the_filesystem_then_the_name(bucket, root):
    url, options = f"warm+{bucket.protocol}://{root}", bucket.options()
    warmfs.open(f"{url}/1.json", "w", **options).close()
    with fsspec.open(f"{url}/2.json", "w", content_type="a/b", metadata={"k": "v"}, **options):
        pass
    warmfs.filesystem(bucket.protocol, content_type="a/b", **options).pipe(
        f"{url}/3.json", b"", content_type="c/d"
    )
    warmfs.open(f"{url}/4.json", "w", content_type="e/f", **options).close()
    found = [bucket.get(key_of(f"{root}/{number}.json")) for number in range(1, 5)]
    assert [(each.content_type, each.metadata) for each in found] == [
        ("application/json", {}),
        ("a/b", {"k": "v"}),
        ("c/d", {}),
        ("e/f", {}),
    ]


@pytest.mark.parametrize(
    "arguments",
    [{"content_type": "a\r\nx-evil: 1"}, {"metadata": {"a": 1}}, {"metadata": "a"}, {"contenttype": "a"}],
)
def test_a_bad_description_is_refused_by_name_before_anything_is_sent(proxy, fs, root, arguments):
    for call in (
        lambda: fs.open(f"{root}/a", "wb", **arguments),
        lambda: fs.pipe(f"{root}/a", b"", **arguments),
    ):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            call()
    assert proxy.requests == []


@pytest.mark.parametrize(
    "metadata", [{"a": "1\r\nx-evil: 2"}, {"a: 1\r\nx-evil": "2"}], ids=["value", "name"]
)
def test_a_line_break_in_metadata_starts_no_header(proxy, fs, bucket, root, metadata):
    if bucket.protocol == "gs":  # There it travels as JSON.
        fs.pipe(f"{root}/a", b"", metadata=metadata)
        assert fs.metadata(f"{root}/a") == metadata
    else:
        with pytest.raises(ValueError, match="metadata"):
            fs.pipe(f"{root}/a", b"", metadata=metadata)
        assert proxy.requests == []


def test_one_connection_is_enough_for_everything(bucket, connect, root, large, tmp_path):
    fs = connect(max_concurrency=1)
    for mode in ("wb", "ab"):
        with fs.open(f"{root}/a", mode) as file:
            file.write(large)
    fs.get(f"{root}/a", tmp_path / "a")
    assert fs.cat(f"{root}/a") == (tmp_path / "a").read_bytes() == large * 2


def test_a_cold_read_is_one_request_and_so_is_a_warm_one(proxy, fs, root):
    fs.pipe(f"{root}/a", b"data")
    assert fs.open(f"{root}/a").read() == fs.open(f"{root}/a").read() == b"data"
    assert len(proxy.requests) == 3
    assert len({request.client_port for request in proxy.requests}) == 1


@only("minio", "azurite")
def test_a_signed_url_is_read_by_anyone_and_by_our_http_store(fs, root, large):
    fs.pipe(f"{root}/a b#1", large)
    url = fs.url(f"{root}/a b#1", expires=60)
    with warmfs.open(url, cache_block_size="16KiB") as file:
        assert file.read() == requests.get(url).content == large
    with pytest.raises(PermissionError) as caught:
        warmfs.open(url.replace("%231", "%232"))
    assert str(caught.value).endswith("a%20b%232?...'")


@only("moto", "minio", "gcs", "azurite")
def test_only_mkdir_of_a_bucket_creates_it(fs, bucket, tmp_path):
    name = f"warmfs-{uuid.uuid4().hex}"
    (tmp_path / "a").write_bytes(bytes(MIB))
    for call in [
        *(lambda mode=mode: fs.open(f"{name}/a", mode) for mode in ("rb", "wb", "ab", "xb")),
        lambda: fs.info(f"{name}/a"),
        lambda: fs.ls(name),
        lambda: fs.pipe(f"{name}/a", b""),
        lambda: fs.makedirs(name, exist_ok=True),
        lambda: fs.mkdir(f"{name}/a"),
        lambda: fs.put(tmp_path, name, recursive=True),
    ]:
        with pytest.raises(FileNotFoundError, match=f"'{name}' does not exist.*fs.mkdir"):
            call()
    assert not fs.exists(name)
    fs.mkdir(name)
    fs.touch(f"{name}/a")
    assert name in fs.ls("")
    assert fs.glob(f"{name[:-1]}?/*") == [f"{name}/a"]
    with pytest.raises(PermissionError, match="root"):
        fs.rm(f"{bucket.protocol}://", recursive=True)
    with pytest.raises(OSError, match="not empty"):
        fs.rmdir(name)
    fs.rm(name, recursive=True)
    assert name not in fs.ls("")
