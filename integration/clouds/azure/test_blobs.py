"""Markers, blocks and copies, some of them in forms that only the real service has."""

import base64
import dataclasses

import fsspec
import pytest
from azure.storage.blob import ContentSettings

import warmfs
from integration.clouds.conftest import key_of
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from tools.isolation import ACCOUNT
from warmfs.runtime.loop import run


def is_copy(request):
    return "x-ms-copy-source" in request.headers


def with_headers(**headers):
    def fault(request, forward):
        reply = forward(request)
        named = {"x-ms-" + name.replace("_", "-"): value for name, value in headers.items()}
        return dataclasses.replace(reply, headers=reply.headers | named)

    return fault


def test_every_spelling_of_a_url(bucket, direct, root):
    direct.pipe(f"{root}/a", b"data")
    container, key = f"{root}/a".split("/", 1)
    for url in [
        f"az://{root}/a",
        f"abfs://{root}/a",
        f"abfss://{container}@{ACCOUNT}.dfs.core.windows.net/{key}",
        f"az://{container}@{ACCOUNT.upper()}.blob.core.windows.net/{key}",
        f"abfs://{ACCOUNT}.blob.core.windows.net/{root}/a",
    ]:
        with fsspec.open(f"warm+{url}", **bucket.options()) as file:
            assert file.read() == warmfs.open(url, **bucket.options()).read() == direct.cat(url) == b"data"
    with pytest.raises(ValueError, match="account 'other'"):
        direct.rm(f"abfs://{container}@other.dfs.core.windows.net/{key}")


def test_every_kind_of_marker_is_one_directory_and_is_removed(fs, bucket, root):
    top = key_of(root)
    fs.mkdir(f"{root}/ours")
    assert bucket.get(f"{top}/ours").metadata == {"hdi_isfolder": "true"}
    for name, metadata in [
        ("hadoop", {"Hdi_isfolder": "True"}),
        ("old", {"is_directory": "true"}),
        ("slash/", {}),
    ]:
        bucket.put(f"{top}/{name}", b"", metadata=metadata)
    names = [f"{root}/{name}" for name in ("hadoop", "old", "ours", "slash")]
    assert all(fs.isdir(name) and fs.ls(name) == [] for name in names)
    fs.pipe({f"{name}/a": b"" for name in names})
    assert [(info["name"], info["type"]) for info in fs.ls(root, detail=True)] == [
        (n, "directory") for n in names
    ]
    fs.rm(names[0], recursive=True, maxdepth=1)
    fs.rm(names[1:], recursive=True)
    assert bucket.keys(top) == []


def test_a_marker_never_replaces_a_file_and_a_file_is_never_deleted_as_one(fs, bucket, root, tmp_path):
    (tmp_path / "d/a").mkdir(parents=True)
    fs.pipe(f"{root}/d/a", b"data")
    with pytest.raises(FileExistsError):
        fs.put(f"{tmp_path}/d/", f"{root}/d", recursive=True)
    bucket.put(key_of(f"{root}/d/a/"), b"")
    fs.rmdir(f"{root}/d/a")
    assert (fs.cat(f"{root}/d/a"), fs.isdir(f"{root}/d/a")) == (b"data", False)


def test_a_hierarchical_accounts_listing(proxy, fs, root):
    def item(tag, name, properties=""):
        return f"<{tag}>{name}<Properties><Etag>0x1</Etag>{properties}</Properties></{tag}>"

    top = key_of(root)
    items = [
        item("BlobPrefix", f"<Name>{top}/d/</Name>", "<ResourceType>directory</ResourceType>"),
        item("Blob", f"<Name>{top}/e</Name>", "<ResourceType>directory</ResourceType>"),
        item(
            "Blob", f'<Name Encoded="true">{top}/f%EF%BF%BF%2B</Name>', "<Content-Length>3</Content-Length>"
        ),
    ]
    body = f"\ufeff<EnumerationResults><Blobs>{''.join(items)}</Blobs><NextMarker/></EnumerationResults>"
    proxy.spoil(lambda *_: Response(200, body.encode()), query="prefix")
    found = [(info["name"].removeprefix(root), info["type"]) for info in fs.ls(root, detail=True)]
    assert found == [("/d", "directory"), ("/e", "directory"), ("/f\uffff+", "file")]


def test_a_hierarchical_accounts_directories_go_deepest_first_and_a_full_one_stays(proxy, fs, root):
    for name in ("a", "a/b", "a/b/c"):
        fs.mkdir(f"{root}/{name}")
    proxy.spoil(
        faults.error(409, "DirectoryIsNotEmpty"), method="DELETE", when=lambda r: r.path.endswith("/a")
    )
    proxy.spoil(faults.error(400, "InvalidUri"), method="DELETE", when=lambda r: r.path.endswith("/"))
    fs.rm(f"{root}/a", recursive=True)
    deleted = [
        r.path.partition(root)[2] for r in proxy.requests if r.method == "DELETE" and r.path[-1] != "/"
    ]
    assert (deleted, fs.find(root, withdirs=True)) == (["/a/b/c", "/a/b", "/a"], [root, f"{root}/a"])


def test_block_ids_are_random_and_fit_in_with_another_tools_leftovers(proxy, fs, bucket, root, large):
    fs.pipe(f"{root}/a", large)
    bucket.client.get_blob_client(key_of(f"{root}/a")).stage_block("left-behind", b"x")
    fs.pipe(f"{root}/a", large[::-1])
    assert fs.cat(f"{root}/a") == large[::-1]
    ids = [
        base64.b64decode(request.query["blockid"]) for request in proxy.requests if "blockid" in request.query
    ]
    assert (len(set(ids)), len(ids[0]), len(ids[-1])) == (len(ids), 32, len("left-behind"))


def test_a_copy_over_a_blob_goes_through_blocks_so_that_it_appears_whole(proxy, fs, root, large):
    fs.pipe({f"{root}/a": large, f"{root}/b": b"old"})
    proxy.spoil(
        faults.error(403, "AuthorizationPermissionMismatch"),
        when=lambda r: r.query.get("comp") == "blocklist",
        times=1,
    )
    with pytest.raises(PermissionError):
        fs.cp(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/b") == b"old"
    fs.cp(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/b") == large


@pytest.mark.parametrize(
    "refusal",
    [
        *(faults.error(status, "CannotVerifyCopySource") for status in (403, 500)),
        faults.error(501, "APINotImplemented"),
    ],
)
def test_a_source_that_the_service_will_not_fetch_is_relayed(proxy, fs, root, large, refusal):
    fs.pipe(f"{root}/a", large)
    proxy.spoil(refusal, when=lambda request: is_copy(request) and "blockid" in request.query)
    with fs.open(f"{root}/a", "ab") as file:
        file.write(b"!")
    assert fs.cat(f"{root}/a") == large + b"!"


def test_a_pending_copy_is_waited_for_before_the_source_is_deleted(proxy, fs, clock, root):
    fs.pipe(f"{root}/a", b"data")
    pending = with_headers(copy_status="pending")
    proxy.spoil(pending, when=lambda r: r.path.endswith("/b") and clock.now_seconds() < 600)
    fs.mv(f"{root}/a", f"{root}/b")
    assert 600 <= clock.now_seconds() <= 605
    assert proxy.methods()[-1] == "DELETE"
    assert fs.cat(f"{root}/*") == {f"{root}/b": b"data"}


@pytest.mark.parametrize("ending", ["failed", "interrupted"])
def test_a_copy_that_does_not_finish_leaves_no_target_and_keeps_its_source(
    proxy, fs, clock, root, monkeypatch, ending
):
    def interrupt(seconds):
        raise KeyboardInterrupt

    fs.pipe(f"{root}/a", b"data")
    proxy.spoil(with_headers(copy_status="pending"), when=is_copy)
    failed = with_headers(copy_status="failed", copy_status_description="500 InternalError")
    proxy.spoil(failed, method="HEAD", when=lambda request: request.path.endswith("/b"))
    if ending == "interrupted":
        monkeypatch.setattr(clock, "sleep", interrupt)
    with pytest.raises(OSError if ending == "failed" else KeyboardInterrupt):
        fs.mv(f"{root}/a", f"{root}/b")
    assert any(request.headers.get("x-ms-copy-action") == "abort" for request in proxy.requests)
    assert fs.ls(root) == [f"{root}/a"]


def test_the_target_of_anothers_pending_copy_is_not_read_as_empty(proxy, fs, root):
    fs.touch(f"{root}/a")
    proxy.spoil(with_headers(copy_status="pending"))
    for call in (fs.cat, fs.open, fs.tail, lambda path: fs.cp(path, path + "2")):
        with pytest.raises(OSError, match="a copy that is pending"):
            call(f"{root}/a")


def test_a_lease_or_a_snapshot_is_not_taken_for_a_rival(fs, bucket, root):
    fs.pipe(f"{root}/a", b"data")
    blob = bucket.client.get_blob_client(key_of(f"{root}/a"))
    with (
        blob.acquire_lease(),
        pytest.raises(OSError, match="LeaseIdMissing") as caught,
        fs.open(f"{root}/a", "ab") as file,
    ):
        file.write(b"!")
    assert not isinstance(caught.value, warmfs.ObjectChangedError)
    blob.create_snapshot()
    with pytest.raises(OSError, match="snapshots first"):
        fs.rm(f"{root}/a")
    blob.delete_blob(delete_snapshots="include")


def test_a_refused_batch_falls_back_to_single_deletes(proxy, fs, root):
    fs.pipe({f"{root}/{name}": b"" for name in "abc"})
    proxy.spoil(faults.error(400, "FeatureNotSupportedForAccount"), method="POST")
    fs.rm(f"{root}/*")
    assert (proxy.methods().count("DELETE"), fs.find(root)) == (3, [])


def test_the_arguments_of_adlfs(bucket, root, large):
    fs = warmfs.filesystem("az", part_size=bucket.part_size, **bucket.options())
    settings = ContentSettings("text/csv", cache_control="no-cache")
    with fs.open(
        f"{root}/a", "wb", content_settings=settings, metadata={"Run_Id": "1"}, tags={"a b": "c"}
    ) as file:
        file.write(large)
    blob = bucket.client.get_blob_client(key_of(f"{root}/a"))
    found = blob.get_blob_properties()
    assert found.metadata.pop("warmfs_crc64").startswith(f"{len(large)}:")
    assert (found.content_settings.cache_control, found.metadata, blob.get_blob_tags()) == (
        "no-cache",
        {"Run_Id": "1"},
        {"a b": "c"},
    )
    assert fs.info(f"{root}/a")["last_modified"] == found.last_modified
    with pytest.raises(FileExistsError):
        fs.pipe_file(f"{root}/a", b"", overwrite=False)
    with pytest.raises(ValueError, match="underscores in a name, not 'run-id'"):
        fs.pipe(f"{root}/a", b"", metadata={"run-id": "1"})


def test_a_version_is_asked_for_by_its_id(proxy, connect, root):
    """Azurite keeps no versions, so only the requests are checked."""
    fs, version = connect(version_aware=True, cache_block_size=2), "2030-01-02T03:04:05.0000000Z"
    fs.pipe(f"{root}/a", b"data")
    proxy.spoil(with_headers(version_id=version))
    assert fs.info(f"{root}/a")["version_id"] == version
    assert (
        fs.open(f"{root}/a").read() == fs.cat(f"{root}/a?versionid={version.replace(':', '%3A')}") == b"data"
    )
    assert [request.query.get("versionid") for request in proxy.requests[2:]] == [None, version, version]


@pytest.mark.parametrize("name", ["a.", "a./b", "a\\b"])
def test_a_name_that_azure_may_store_as_another_is_refused(fs, root, name):
    fs.pipe(f"{root}/a", b"data")
    for call in (fs.touch, fs.mkdir, lambda path: fs.mv(f"{root}/a", path)):
        with pytest.raises(OSError, match="use another name"):
            call(f"{root}/{name}")
    assert fs.find(root) == [f"{root}/a"]


def test_an_append_blob_from_adlfs_is_appended_to_once_and_whole(proxy, fs, bucket, root, large):
    def append(data, meanwhile=None):
        with fs.open(f"{root}/log", "ab") as file:
            file.write(data)
            run(file._upload.stage())
            if meanwhile:
                proxy.spoil(lambda *_: blob.append_block(meanwhile) and None, method="PUT", times=1)

    blob = bucket.client.get_blob_client(key_of(f"{root}/log"))
    blob.create_append_blob()
    append(b"first")
    proxy.spoil(faults.lose_reply, method="PUT", times=1)
    append(large)
    with pytest.raises(warmfs.ObjectChangedError):
        append(b"loser", meanwhile=b"rival")
    with pytest.raises(OSError, match="4 MiB at a time"):
        append(bytes(4 * 2**20 + 1))
    assert fs.cat(f"{root}/log") == b"first" + large + b"rival"


def test_the_case_of_another_tools_metadata_is_read_and_kept(direct, bucket, root):
    bucket.put(f"{key_of(root)}/a", b"data", metadata={"RunId": "1"})
    with direct.open(f"{root}/a", "ab") as file:
        file.write(b"more")
    assert direct.metadata(f"{root}/a") == {"RunId": "1"}


def test_tags_and_a_chosen_tier_survive_copies_moves_and_appends(fs, connect, bucket, root):
    def found(name):
        blob = bucket.client.get_blob_client(key_of(f"{root}/{name}"))
        return blob.get_blob_tags(), blob.get_blob_properties().blob_tier

    tags = {"a b": "c+d=e", "empty": ""}
    fs.pipe(f"{root}/a", b"data", tags=tags, standard_blob_tier="Cool")
    fs.pipe(f"{root}/replaced", b"old")
    for name in ("copied", "replaced", "appended"):
        fs.cp(f"{root}/a", f"{root}/{name}")
    with fs.open(f"{root}/appended", "ab") as file:
        file.write(b"!")
    fs.mv(f"{root}/a", f"{root}/moved")
    assert [found(name) for name in ("copied", "replaced", "appended", "moved")] == [(tags, "Cool")] * 4
    connect(standard_blob_tier="Hot", tags={"own": "1"}).cp(f"{root}/moved", f"{root}/own")
    assert found("own") == ({"own": "1"}, "Hot")
    with connect(tags={"own": "1"}).open(f"{root}/moved", "ab") as file:
        file.write(b"!")
    assert found("moved") == (tags | {"own": "1"}, "Cool")


def test_tags_that_may_not_be_read_stop_no_copy(proxy, fs, bucket, root, caplog):
    fs.pipe(f"{root}/a", b"data", tags={"a": "b"})
    proxy.spoil(bucket.error(403), when=lambda request: request.query.get("comp") == "tags")
    fs.cp(f"{root}/a", f"{root}/b")
    assert (fs.cat(f"{root}/b"), caplog.text.count("tags of")) == (b"data", 1)


def test_an_append_keeps_to_the_blobs_encryption_scope(proxy, fs, root, large):
    fs.pipe(f"{root}/a", b"data")
    proxy.reset()
    proxy.spoil(with_headers(encryption_scope="ours"), method="HEAD")
    with fs.open(f"{root}/a", "ab") as file:
        file.write(large)
    assert {r.headers.get("x-ms-encryption-scope") for r in proxy.requests if r.method == "PUT"} == {"ours"}
