"""What an append costs, and that the cheap ways keep every promise."""

import fsspec
import pytest

import warmfs
from integration.clouds.conftest import key_of, only
from tests.helpers import MIB, random_bytes
from tools import fault_proxy as faults

pytestmark = [only("moto", "minio", "gcs", "azurite"), pytest.mark.usefixtures("without_acls")]


@pytest.fixture
def fs(connect, root):
    """With the default parts. Its first append has found out whether the server honours conditions."""
    fs = connect(part_size=None)
    fs.pipe(f"{root}/first", b"a")
    append(fs, f"{root}/first", b"b")
    return fs


def append(fs, path, data):
    with fs.open(path, "ab") as file:
        file.write(data)


def downloads(proxy):
    return [r for r in proxy.requests if r.method == "GET" and {"range", "x-ms-range"} & r.headers.keys()]


@pytest.mark.parametrize("how", ["pipe", "wb", "xb", "ab", "a", "put", "empty"])
def test_an_append_to_what_was_just_written_takes_a_stat_and_a_put(proxy, fs, direct, root, tmp_path, how):
    path, old = f"{root}/a", b"" if how == "empty" else b"old" * (MIB if how == "pipe" else 100)
    if how in ("pipe", "empty"):
        fs.pipe(path, old)
    elif how == "put":
        (tmp_path / "a").write_bytes(old)
        fs.put(str(tmp_path / "a"), path)
    else:
        with fs.open(path, how) as file:
            file.write(old.decode() if how == "a" else old)
    proxy.reset()
    for _ in range(3):
        append(fs, path, b"!")
    assert (len(proxy.requests), downloads(proxy)) == (6, [])
    assert direct.cat(path) == old + b"!!!"


def test_fsspec_open_adds_no_request_even_if_the_folder_has_gone(proxy, bucket, clock, direct, root):
    def append_by_url():
        with fsspec.open(f"warm+{bucket.protocol}://{root}/d/a", "ab", **options) as file:
            file.write(b"!")

    fs = warmfs.filesystem(bucket.protocol, **(options := bucket.options(proxy.url) | {"clock": clock}))
    append_by_url()
    append_by_url()
    proxy.reset()
    append_by_url()
    assert (len(proxy.requests), direct.cat(f"{root}/d/a")) == (2, b"!!!")
    direct.rm(f"{root}/d", recursive=True)
    append_by_url()
    assert direct.cat(f"{root}/d", recursive=True) == {f"{root}/d/a": b"!"}
    direct.rm(f"{root}/d", recursive=True)
    fs.makedirs(f"{root}/d", exist_ok=True)  # No write need follow this one.
    assert direct.isdir(f"{root}/d")


def test_a_rivals_write_is_appended_to_or_wins(proxy, fs, direct, root):
    fs.pipe(path := f"{root}/a", b"ours")
    direct.pipe(path, b"them")
    append(fs, path, b"!")
    assert direct.cat(path) == b"them!"
    fs.pipe(path, b"ours")
    file = fs.open(path, "ab")
    file.write(b"!")
    direct.pipe(path, b"them")
    with pytest.raises(warmfs.ObjectChangedError):
        file.close()
    assert direct.cat(path) == b"them"


def test_the_put_is_checked_and_lands_once(proxy, fs, direct, root):
    fs.pipe(path := f"{root}/a", b"old")
    proxy.spoil(faults.lose_reply, when=lambda request: b"old1" in request.body, times=1)
    append(fs, path, b"1")
    append(fs, path, b"2")
    assert direct.cat(path) == b"old12"


def test_without_a_cache_nothing_is_kept(proxy, connect, bucket, direct, root):
    fs = connect(part_size=None, cache_bytes=0)
    fs.pipe(path := f"{root}/a", b"old")
    append(fs, path, b"1")
    proxy.reset()
    append(fs, path, b"2")
    assert len(proxy.requests) <= {"s3": 3, "gs": 4, "az": 6}[bucket.protocol]  # Azurite copies no block.
    assert (direct.cat(path), fs.client._session.pool.written.cost) == (b"old12", 0)


def test_a_large_file_is_neither_downloaded_nor_sent_again(proxy, fs, bucket, direct, root):
    fs.pipe(path := f"{root}/a", old := random_bytes(17 * MIB))
    append(fs, path, b"1")
    proxy.reset()
    append(fs, path, b"2")
    # A server that is not Amazon's is also asked for the version before the end.
    assert len(proxy.requests) == {"s3": 5 + 1, "gs": 4, "az": 4}[bucket.protocol]
    assert (downloads(proxy), sum(len(request.body) for request in proxy.requests) < 2000) == ([], True)
    assert direct.cat(path) == old + b"12"


def test_labels_that_were_set_since_the_write_are_kept(fs, bucket, root):
    fs.pipe(path := f"{root}/a", b"old")
    label(bucket, key_of(path))
    append(fs, path, b"!")
    assert labels(bucket, key_of(path)) == {"a": "b"}


@pytest.mark.parametrize("size", [1, 9 * MIB])
def test_labels_that_are_set_while_the_file_is_open_are_kept(fs, bucket, clock, root, size):
    fs.pipe(path := f"{root}/a", bytes(size))
    with fs.open(path, "ab") as file:
        file.write(b"!")
        label(bucket, key_of(path))
        clock.sleep(2)
    assert (labels(bucket, key_of(path)), fs.size(path)) == ({"a": "b"}, size + 1)


def label(bucket, key):
    """In a way that leaves the version as it is."""
    if bucket.protocol == "s3":
        tags = {"TagSet": [{"Key": "a", "Value": "b"}]}
        bucket.client.put_object_tagging(Bucket=bucket.name, Key=key, Tagging=tags)
    elif bucket.protocol == "az":
        bucket.client.get_blob_client(key).set_blob_tags({"a": "b"})
    else:
        (blob := bucket.bucket.blob(key)).metadata = {"a": "b"}
        blob.patch()


def labels(bucket, key):
    if bucket.protocol == "s3":
        tags = bucket.client.get_object_tagging(Bucket=bucket.name, Key=key)["TagSet"]
        return {tag["Key"]: tag["Value"] for tag in tags}
    if bucket.protocol == "az":
        return bucket.client.get_blob_client(key).get_blob_tags()
    return {name: text for name, text in bucket.get(key).metadata.items() if not name.startswith("warmfs")}
