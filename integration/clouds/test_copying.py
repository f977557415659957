"""`warmfs.copy` from one cloud to another."""

import gzip
import uuid

import fsspec
import pytest

import warmfs
from integration.clouds.conftest import key_of, only
from tests.helpers import KIB
from tools import fault_proxy as faults
from warmfs.client import Step
from warmfs.runtime.loop import run


@pytest.fixture
def there(gcs):
    directory = uuid.uuid4().hex
    yield f"gs://{gcs.name}/{directory}"
    assert gcs.pending_uploads(directory) == []


@only("minio", "azurite", "gcs_resumable")
def test_a_tree_goes_there_and_back(bucket, direct, gcs, root, there, large):
    content = {"a b#1": b"small", "empty": b"", "sub/large": large}
    direct.pipe({f"{root}/d/{name}": data for name, data in content.items()})
    direct.mkdir(f"{root}/d/bare")
    ours, theirs = (each.options() | {"part_size": each.part_size} for each in (bucket, gcs))
    here, callback = f"{bucket.protocol}://{root}", fsspec.Callback()
    warmfs.copy(f"{here}/d", there, recursive=True, source_options=ours, target_options=theirs)
    warmfs.copy(
        there, f"{here}/back", recursive=True, source_options=theirs, target_options=ours, callback=callback
    )
    assert {name: bucket.get(key_of(f"{root}/back/{name}")).data for name in content} == content
    assert (direct.isdir(f"{root}/back/bare"), callback.value) == (True, callback.size)
    with pytest.raises(IsADirectoryError, match="recursive=True"):
        warmfs.copy(there, f"{here}/back", source_options=theirs, target_options=ours)
    with pytest.raises(FileExistsError):
        warmfs.copy(
            f"{there}/sub/*", f"{here}/back/sub/", overwrite=False, source_options=theirs, target_options=ours
        )


@only("minio", "azurite", "gcs")
@pytest.mark.parametrize("is_large", [False, True])
def test_content_headers_and_metadata_go_there_and_back(bucket, direct, gcs, root, there, large, is_large):
    data = gzip.compress(large if is_large else b"{}", 0)
    bucket.put(key_of(f"{root}/a"), data, "application/json", {"owner": "me"}, "gzip")
    ours, theirs = (each.options() | {"part_size": each.part_size} for each in (bucket, gcs))
    here = f"{bucket.protocol}://{root}"
    warmfs.copy(f"{here}/a", there, source_options=ours, target_options=theirs)
    blob = gcs.bucket.get_blob(there.rpartition("/")[2])
    assert (blob.content_encoding, blob.content_type) == ("gzip", "application/json")
    assert blob.metadata["owner"] == "me"
    warmfs.copy(there, f"{here}/back", source_options=theirs, target_options=ours)
    first, back = (run(direct.client._session.store.labels(f"{root}/{name}")) for name in ("a", "back"))
    assert (back.headers, back.metadata) == (first.headers, {"owner": "me"})
    assert direct.cat(f"{root}/back") == data


@only("minio", "azurite")
def test_metadata_that_the_target_cannot_take_is_named(bucket, direct, gcs, root, there, caplog):
    lost = ["city", "long"] if bucket.protocol == "s3" else ["a-b", "city"]
    metadata = {"a-b": "1", "city": "Zürich", "long": "x" * 3000, "plain": "2"}
    gcs.put(there.rpartition("/")[2], b"data", "application/octet-stream", metadata)
    target = f"{bucket.protocol}://{root}/a.json"
    warmfs.copy(there, target, source_options=gcs.options(), target_options=bucket.options())
    stored = bucket.get(key_of(f"{root}/a.json"))
    assert stored.metadata == {name: text for name, text in metadata.items() if name not in lost}
    assert stored.content_type == "application/json"
    assert ", ".join(map(repr, lost)) in caplog.text


@only("minio", "azurite", "gcs")
def test_the_targets_own_options_win(bucket, gcs, root, there):
    gcs.put(there.rpartition("/")[2], b"{}", "text/plain")
    options = bucket.options() | {"content_type": "application/json"}
    warmfs.copy(there, f"{bucket.protocol}://{root}/a", source_options=gcs.options(), target_options=options)
    assert bucket.get(key_of(f"{root}/a")).content_type == "application/json"


@only("minio")
def test_a_copy_goes_on_without_metadata_that_is_refused(proxy, bucket, gcs, root, there, caplog):
    gcs.put(there.rpartition("/")[2], b"data", "text/csv", {"source_id": "1"})
    proxy.spoil(
        faults.error(403, "SignatureDoesNotMatch"), when=lambda sent: "x-amz-meta-source_id" in sent.headers
    )
    warmfs.copy(
        there, f"s3://{root}/a", source_options=gcs.options(), target_options=bucket.options(proxy.url)
    )
    assert bucket.get(key_of(f"{root}/a")) == (b"data", "text/csv", {})
    assert "has refused the source's metadata" in caplog.text


@only("minio")
def test_any_other_refusal_costs_no_metadata(proxy, bucket, gcs, root, there):
    gcs.put(there.rpartition("/")[2], b"data", "text/csv", {"source_id": "1"})
    proxy.spoil(faults.error(403, "AccessDenied"), method="PUT", times=1)
    with pytest.raises(PermissionError):
        warmfs.copy(
            there, f"s3://{root}/a", source_options=gcs.options(), target_options=bucket.options(proxy.url)
        )


@only("moto")
def test_a_move_between_two_ways_to_one_object_loses_nothing(bucket, direct, fs, root):
    direct.pipe(path := f"{root}/a", b"data")
    with pytest.raises(OSError, match="may be this object"):
        run(fs.client.move([Step(run(fs.client.stat(path)), path)], direct.client))
    assert direct.cat(path) == b"data"


@only("gcs")
def test_a_source_that_changes_is_copied_afresh_and_one_that_fails_leaves_the_target(
    proxy, bucket, direct, root, there
):
    def is_later(request):
        return not request.headers.get("range", "bytes=0-").startswith("bytes=0-")

    def copy():
        source = bucket.options(proxy.url) | {"clock": warmfs.FakeClock(0), "cache_block_size": KIB}
        warmfs.copy(
            f"gs://{root}/a",
            there,
            source_options=source,
            target_options=bucket.options() | {"part_size": KIB},
        )

    direct.pipe(f"{root}/a", b"A" * 5 * KIB)
    proxy.spoil(lambda *_: direct.pipe(f"{root}/a", b"B" * 6 * KIB), when=is_later, times=1)
    copy()
    assert direct.cat(there) == b"B" * 6 * KIB
    direct.pipe(f"{root}/a", b"C" * 5 * KIB)
    proxy.spoil(bucket.error(403), when=is_later)
    with pytest.raises(PermissionError, match=root):
        copy()
    assert direct.cat(there) == b"B" * 6 * KIB
