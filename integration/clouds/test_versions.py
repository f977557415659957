"""`version_aware`, on buckets that keep versions."""

import pickle

import fsspec
import pytest

import warmfs
from integration.buckets import GcsBucket, S3Bucket
from integration.conftest import on_server
from tests.helpers import random_bytes

OLD, NEW = random_bytes(50_000), random_bytes(50_000, seed=1)


@pytest.fixture(params=[on_server("minio"), "shared_fake"])
def versioned(request):
    server = request.getfixturevalue(request.param)
    if request.param == "shared_fake":
        return GcsBucket(server.url, server, versioned=True), "generation", "#"
    bucket = S3Bucket(server.endpoint)
    bucket.client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})
    return bucket, "VersionId", "?versionId="


def test_an_old_version_is_read_and_copied_but_never_changed(versioned, tmp_path):
    bucket, key, mark = versioned
    fs = warmfs.filesystem(bucket.protocol, version_aware=True, cache_block_size=1000, **bucket.options())
    fs.pipe(path := f"{bucket.name}/a", OLD)
    version, opened = fs.info(path)[key], fs.open(path)
    fs.pipe(path, NEW)
    named = f"{path}{mark}{version}"
    assert pickle.loads(pickle.dumps(opened)).read() == opened.read() == OLD
    assert (
        fs.cat(named)
        == fs.cat_file(path, version_id=version)
        == fs.open(path, version_id=version).read()
        == OLD
    )
    assert (fs.cat(path), fs.info(path, version_id=version)[key], fs.exists(named)) == (NEW, version, True)
    with fsspec.open(f"warm+{bucket.protocol}://{named}", **bucket.options()) as file:
        assert file.read() == OLD
    fs.get(named, f"{tmp_path}/")
    assert (tmp_path / "a").read_bytes() == OLD
    for change in (lambda: fs.pipe(named, b""), lambda: fs.rm(named), lambda: fs.mv(named, path + "2")):
        with pytest.raises(OSError, match="can only be read or copied"):
            change()
    fs.cp(named, path)
    assert fs.cat(f"{bucket.name}/*") == {path: OLD}


def test_without_the_option_such_a_name_is_plain(versioned):
    bucket, _, mark = versioned
    fs = warmfs.filesystem(bucket.protocol, **bucket.options())
    fs.pipe(path := f"{bucket.name}/a{mark}1", b"data")
    assert (fs.ls(bucket.name), fs.cat(path)) == ([path], b"data")
    with pytest.raises(ValueError, match="version_aware=True"):
        fs.open(path, version_id="1")
