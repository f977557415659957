"""What is sent to S3."""

import dataclasses
import functools
import threading

import pytest
import requests

import warmfs
from integration.clouds.conftest import PART, key_of, only_minio, only_moto
from tests.helpers import WAIT, random_bytes
from tools import fault_proxy as faults
from warmfs.runtime.loop import run
from warmfs.stores.base import WriteSpec

DATA = random_bytes(2 * PART + 1000)


def test_the_freshness_check_is_the_first_get_cold_and_a_head_warm(proxy, fs, root):
    fs.pipe(f"{root}/a", b"data")
    assert fs.open(f"{root}/a").read() == fs.open(f"{root}/a").read() == b"data"
    assert proxy.methods() == ["PUT", "GET", "HEAD"]


def test_connections_are_reused_after_every_kind_of_reply(proxy, fs, root):
    fs.pipe(f"{root}/a", b"data")
    assert (fs.cat(f"{root}/a"), fs.exists(f"{root}/b"), fs.ls(root)) == (b"data", False, [f"{root}/a"])
    fs.rm(f"{root}/a")
    assert len({request.client_port for request in proxy.requests}) == 1


def test_glob_lists_only_what_could_match(proxy, fs, root):
    fs.pipe(
        {f"{root}/{name}": b"" for name in ["run-1/train-0", "run-1/test-0", "run-1/deep/x", "other/train-0"]}
    )
    proxy.reset()
    assert fs.glob(f"{root}/run-*/train-?") == [f"{root}/run-1/train-0"]
    asked = [(request.query["prefix"], request.query["delimiter"]) for request in proxy.requests]
    assert asked == [(key_of(f"{root}/run-"), "/"), (key_of(f"{root}/run-1/train-"), "/")]


def test_bulk_calls_are_parallel_up_to_max_concurrency(proxy, connect, root, tmp_path):
    fs, names = connect(max_concurrency=4), [f"{root}/{index}" for index in range(12)]
    together = threading.Barrier(4, timeout=WAIT)
    calls = [
        ("PUT", lambda: fs.pipe(dict.fromkeys(names, b"data"))),
        ("GET", lambda: fs.cat(names)),
        ("PUT", lambda: fs.cp(names, [name + "-copy" for name in names])),
        ("GET", lambda: fs.get(f"{root}/*-copy", tmp_path)),
        ("PUT", lambda: fs.put(f"{tmp_path}/*", f"{root}/put/")),
    ]
    for method, call in calls:
        proxy.reset()
        meet = lambda request, forward: (together.wait(), forward(request))[1]  # noqa: E731
        proxy.spoil(meet, method=method, when=lambda request: "list-type" not in request.query, times=4)
        call()
        assert (proxy.most_in_flight, together.broken) == (4, False)


def test_a_tree_is_copied_by_the_server_and_deleted_in_one_batch(proxy, fs, root):
    fs.pipe({f"{root}/d/{index}": b"data" for index in range(30)})
    proxy.reset()
    fs.mv(f"{root}/d", f"{root}/e", recursive=True)
    changes = [request for request in proxy.requests if request.method not in ("GET", "HEAD")]
    assert [("x-amz-copy-source-if-match" in r.headers, "delete" in r.query) for r in changes] == [
        *[(True, False)] * 30,
        (False, True),
    ]
    assert proxy.methods().count("HEAD") == 2


def test_large_copies_and_appends_keep_the_metadata(fs, bucket, root):
    store = fs.client._session.store
    store.limits = dataclasses.replace(store.limits, max_whole_copy=4 * PART)
    data, described = DATA * 2, {"ContentType": "text/csv", "Metadata": {"owner": "me"}}
    bucket.client.put_object(Bucket=bucket.name, Key=key_of(f"{root}/a"), Body=data, **described)
    fs.cp(f"{root}/a", f"{root}/b")
    with fs.open(f"{root}/b", "ab") as file:
        file.write(b"!")
    copied = bucket.client.get_object(Bucket=bucket.name, Key=key_of(f"{root}/b"))
    assert (copied["ContentType"], copied["Metadata"]["owner"]) == ("text/csv", "me")
    assert copied["Body"].read() == data + b"!"


def checksums_sent(proxy):
    names = ("content-md5", "x-amz-checksum-crc32c")
    return {name for r in proxy.requests if r.method == "PUT" for name in names if name in r.headers}


@only_minio
def test_parts_carry_crc32c_where_the_server_confirms_it(proxy, fs, root):
    fs.pipe(f"{root}/a", DATA)
    assert checksums_sent(proxy) == {"x-amz-checksum-crc32c"}


@only_moto
@pytest.mark.parametrize(
    "fault", [faults.without_headers("x-amz-checksum-algorithm"), faults.error(501, "NotImplemented")]
)
def test_parts_carry_md5_where_it_does_not(proxy, fs, root, fault):
    proxy.spoil(fault, when=lambda request: "x-amz-checksum-algorithm" in request.headers)
    fs.pipe(f"{root}/a", DATA)
    assert checksums_sent(proxy) == {"content-md5"}
    assert fs.cat(f"{root}/a") == DATA


@only_moto
def test_keys_that_only_some_servers_take(fs, bucket, root):
    names = sorted(f"{root}/{name}" for name in ["a", "a/b", "a//b"])
    fs.pipe({name: name.encode() for name in names})
    assert fs.cat(fs.find(root)) == {name: name.encode() for name in names}
    assert (fs.isfile(f"{root}/a"), fs.isdir(f"{root}/a")) == (True, True)
    assert [files for _, _, files in fs.walk(f"{root}/a")] == [["b"], ["b"]]
    fs.rm(f"{root}/a", recursive=True)
    assert bucket.keys(key_of(root)) == []


@only_minio
def test_control_characters_in_keys_stay_text(fs, bucket, root):
    content = {f"{root}/d/{name}": name.encode() for name in ["line\nfeed", "carriage\rreturn", "bell\x07"]}
    fs.pipe(content)
    fs.mv(f"{root}/d", f"{root}/e", recursive=True)
    assert fs.cat(root, recursive=True) == {
        name.replace("/d/", "/e/"): data for name, data in content.items()
    }


@only_moto
def test_a_listed_name_cannot_lead_a_copy_out_of_its_folder(fs, bucket, root, tmp_path):
    bucket.client.put_object(Bucket=bucket.name, Key=key_of(f"{root}/d/../../escaped"), Body=b"x")
    for copy in (fs.get, functools.partial(warmfs.copy, source_options=bucket.options())):
        with pytest.raises(ValueError, match="out of the target folder"):
            copy(f"s3://{root}/d", tmp_path / "a/b", recursive=True)
    assert list(tmp_path.iterdir()) == []


def test_a_signed_url_needs_no_credentials(fs, root):
    fs.pipe(f"{root}/a b#1", b"data")
    assert requests.get(fs.sign(f"{root}/a b#1", expiration=60)).content == b"data"
    with pytest.raises(ValueError, match="7 days"):
        fs.sign(f"{root}/a", expiration=10**6)


@only_minio
def test_another_clients_utf8_metadata_is_read_and_kept(fs, root):
    store = fs.client._session.store
    run(store.put(WriteSpec(f"{root}/a", attributes={"x-amz-meta-city": "Kraków 東京"}), memoryview(b"data")))
    upload = run(store.start_upload(WriteSpec(f"{root}/b"), like=run(store.stat(f"{root}/a"))))
    run(upload.put_part(1, 0, memoryview(b"data")))
    run(upload.complete())
    assert fs.metadata(f"{root}/b") == {"city": "Kraków 東京"}
