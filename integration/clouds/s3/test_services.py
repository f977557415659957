"""Other services' ways with conditions and copies. moto keeps the objects, and the proxy acts."""

import contextlib
import dataclasses
import threading
import time

import numpy as np
import pytest

from integration.clouds.conftest import PART, key_of, only_moto
from tests.checkpoint.states import assert_same
from tests.helpers import WAIT, in_threads, random_bytes
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from warmfs import ObjectChangedError
from warmfs.checkpoint import CheckpointManager
from warmfs.runtime.loop import run
from warmfs.stores.base import IfAbsent, IfVersion, WriteSpec

pytestmark = only_moto

CONDITIONS = {"if-match", "if-none-match"}
PINS = ("if-match", "x-amz-copy-source-if-match")


def is_conditional_write(request):
    return request.method in ("PUT", "POST") and bool(CONDITIONS & request.headers.keys())


def refusing_quotes(request, forward):
    pins = {name: text for name, text in request.headers.items() if name in PINS}
    if any('"' in text for text in pins.values()):
        return faults.error(412, "PreconditionFailed")(request, forward)
    quoted = {name: f'"{text}"' for name, text in pins.items()}
    return forward(dataclasses.replace(request, headers=request.headers | quoted))


def oss(request, forward):
    if is_conditional_write(request):
        reply = faults.error(400, "NotImplemented")(request, forward)
    elif request.headers.get("x-oss-forbid-overwrite") == "true":
        reply = forward(dataclasses.replace(request, headers=request.headers | {"if-none-match": "*"}))
        reply = faults.error(409, "FileAlreadyExists")(request, forward) if reply.status == 412 else reply
    else:
        reply = forward(request)
    return dataclasses.replace(reply, headers=reply.headers | {"server": "AliyunOSS"})


PLAYS = {
    "Ceph": lambda proxy: proxy.spoil(refusing_quotes, when=is_conditional_write),
    "no quotes anywhere": lambda proxy: proxy.spoil(refusing_quotes),
    "B2": lambda proxy: proxy.spoil(faults.error(501, "NotImplemented"), when=is_conditional_write),
    "OSS": lambda proxy: proxy.spoil(oss),
}
every_service = pytest.mark.parametrize("service", PLAYS)


def put(fs, path, condition, data=b"ours"):
    run(fs.client._session.store.put(WriteSpec(path, condition), memoryview(data)))


@every_service
def test_appends_new_files_and_copies_work(proxy, fs, root, service):
    PLAYS[service](proxy)
    for mode in ("xb", "ab", "ab"):
        with fs.open(f"{root}/a", mode) as file:
            file.write(mode.encode())
    with pytest.raises(FileExistsError):
        fs.pipe_file(f"{root}/a", b"", mode="create")
    fs.mv(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/b") == b"xbabab"


@every_service
def test_a_checkpoint_is_saved_and_overwritten(proxy, bucket, root, clock, service):
    PLAYS[service](proxy)
    manager = CheckpointManager(f"s3://{root}", **bucket.options(proxy.url), clock=clock)
    manager.save(1, [np.zeros(3)])
    with pytest.raises(FileExistsError):
        manager.save(1, [np.ones(3)])
    manager.save(1, [np.ones(3)], overwrite=True)
    assert_same(manager.restore(), [np.ones(3)])


@every_service
def test_a_rivals_write_stays_before_and_after_the_quirk_is_known(proxy, fs, direct, root, service):
    PLAYS[service](proxy)
    path = f"{root}/a"
    for _ in range(2):
        direct.pipe(path, b"old")
        old = run(fs.client._session.store.stat(path)).version
        direct.pipe(path, b"theirs")
        with pytest.raises(ObjectChangedError):
            put(fs, path, IfVersion(old))
        with pytest.raises(FileExistsError):
            put(fs, path, IfAbsent())
        assert direct.cat(path) == b"theirs"
        put(fs, path, IfVersion(run(fs.client._session.store.stat(path)).version))
        assert direct.cat(path) == b"ours"


def test_a_quirk_is_learned_once(proxy, fs, direct, root):
    PLAYS["Ceph"](proxy)
    direct.pipe(path := f"{root}/a", b"old")
    for data in (b"first", b"second"):
        version, before = run(fs.client._session.store.stat(path)).version, len(proxy.requests)
        put(fs, path, IfVersion(version), data)
    assert proxy.methods()[before:] == ["PUT"]


def test_a_version_that_comes_back_does_not_cost_a_sound_server_its_quotes(proxy, fs, direct, root):
    direct.pipe(path := f"{root}/a", b"old")
    proxy.spoil(faults.error(412, "PreconditionFailed"), method="PUT", times=1)
    put(fs, path, IfVersion(run(fs.client._session.store.stat(path)).version))
    assert [r.headers["if-match"][0] for r in proxy.requests if r.method == "PUT"] == ['"', '"']


def test_a_501_for_another_reason_costs_no_condition(proxy, fs, root):
    proxy.spoil(faults.error(501, "NotImplemented"), when=lambda request: "x-amz-acl" in request.headers)
    with pytest.raises(OSError, match="NotImplemented"):
        fs.pipe_file(f"{root}/a", b"", mode="create", acl="private")
    fs.pipe_file(f"{root}/a", b"", mode="create")
    assert proxy.requests[-1].headers["if-none-match"] == "*"


def test_oss_itself_refuses_a_rival_who_comes_after_the_look(proxy, fs, direct, root):
    def overtaken(request, forward):
        direct.pipe(f"{root}/a", b"theirs")
        return oss(request, forward)

    proxy.spoil(overtaken, when=lambda request: "x-oss-forbid-overwrite" in request.headers)
    proxy.spoil(oss)
    with pytest.raises(FileExistsError):
        put(fs, f"{root}/a", IfAbsent())
    assert direct.cat(f"{root}/a") == b"theirs"


def test_without_conditions_one_thread_wins_though_its_reply_is_lost(proxy, fs, root):
    PLAYS["B2"](proxy)
    proxy.spoil(faults.lose_reply, method="PUT", times=1)
    together = threading.Barrier(4)

    def create(number):
        together.wait()
        try:
            put(fs, f"{root}/a", IfAbsent(), b"%d" % number)
        except FileExistsError:
            return None
        return b"%d" % number

    assert list(filter(None, in_threads(4, create))) == [fs.cat(f"{root}/a")]


def test_a_completion_that_ignores_its_condition_replaces_nothing(proxy, fs, direct, root):
    proxy.spoil(faults.without_headers(*CONDITIONS), method="POST")
    upload = run(fs.client._session.store.start_upload(WriteSpec(f"{root}/a", IfAbsent())))
    run(upload.put_part(1, 0, memoryview(b"ours")))
    direct.pipe(f"{root}/a", b"theirs")
    with pytest.raises(FileExistsError):
        run(upload.complete())
    run(upload.abort())
    assert direct.cat(f"{root}/a") == b"theirs"


def test_a_server_that_ignores_conditions_is_not_made_to_replace_an_object(proxy, fs, direct, root, tmp_path):
    proxy.spoil(faults.without_headers(*CONDITIONS))
    (local := tmp_path / "a").write_bytes(b"ours")
    file = fs.open(path := f"{root}/a", "xb")
    direct.pipe(path, b"theirs")
    for call in (
        file.close,
        lambda: fs.pipe_file(path, b"ours", mode="create"),
        lambda: fs.put_file(str(local), path, mode="create"),
    ):
        with pytest.raises(FileExistsError):
            call()
    assert direct.cat(path) == b"theirs"


def copy_in_parts(fs, source, target):
    store = fs.client._session.store
    upload = run(store.start_upload(WriteSpec(target), like=(entry := run(store.stat(source)))))
    run(upload.copy_part(1, 0, entry, entry.size))
    run(upload.complete())


def test_a_small_source_is_copied_without_a_range(proxy, fs, root):
    proxy.spoil(faults.error(400, "InvalidRequest"), when=lambda r: "x-amz-copy-source-range" in r.headers)
    fs.pipe(f"{root}/a", b"data")
    copy_in_parts(fs, f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/b") == b"data"


def test_parts_that_a_server_cannot_copy_pass_through_this_process(proxy, fs, root):
    proxy.spoil(faults.error(501, "NotImplemented"), when=lambda r: "x-amz-copy-source" in r.headers)
    fs.pipe(f"{root}/a", data := random_bytes(PART + 9))
    with fs.open(f"{root}/a", "ab") as file:
        file.write(b"!")
    assert fs.cat(f"{root}/a") == data + b"!"


def test_copies_in_parts_and_appends_keep_the_tags_unless_others_are_given(connect, fs, bucket, root):
    def tags(name):
        found = bucket.client.get_object_tagging(Bucket=bucket.name, Key=key_of(f"{root}/{name}"))
        return {tag["Key"]: tag["Value"] for tag in found["TagSet"]}

    fs.pipe_file(f"{root}/a", b"data", Tagging="a%20b=c%2Bd%3D%C3%A9&e=f")
    copy_in_parts(fs, f"{root}/a", f"{root}/b")
    with fs.open(f"{root}/b", "ab") as file:
        file.write(b"!")
    copy_in_parts(connect(s3_additional_kwargs={"Tagging": "g=h"}), f"{root}/a", f"{root}/c")
    assert (tags("b"), tags("c")) == ({"a b": "c+d=é", "e": "f"}, {"g": "h"})


@pytest.mark.parametrize("asked", [{}, {"ServerSideEncryption": "AES256", "StorageClass": "ONEZONE_IA"}])
def test_an_append_keeps_the_key_and_class_unless_others_are_given(fs, bucket, root, asked):
    first = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "secret", "StorageClass": "STANDARD_IA"}
    fs.pipe_file(f"{root}/a", b"data", **first)
    with fs.open(f"{root}/a", "ab", **asked) as file:
        file.write(b"!")
    found = bucket.client.head_object(Bucket=bucket.name, Key=key_of(f"{root}/a"))
    assert {name: found[name] for name in first if name in found} == (asked or first)


@pytest.mark.parametrize("status", [403, 501])
def test_tags_that_cannot_be_read_stop_no_copy(proxy, fs, root, status):
    proxy.spoil(lambda *_: Response(status), query="tagging")
    fs.pipe_file(f"{root}/a", b"data", Tagging="a=b")
    copy_in_parts(fs, f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/b") == b"data"


def test_read_timeout_does_not_cut_a_slow_copy(proxy, connect, direct, root):
    def slowly(request, forward):
        time.sleep(0.5)
        return forward(request)

    direct.pipe(f"{root}/a", b"data")
    store = connect(config_kwargs={"read_timeout": 0.1}).client._session.store
    proxy.spoil(slowly)
    run(store.copy(run(direct.client._session.store.stat(f"{root}/a")), WriteSpec(f"{root}/b")))
    assert (proxy.methods(), direct.cat(f"{root}/b")) == (["PUT"], b"data")


def test_when_required_no_checksum_is_asked_for_or_believed(proxy, connect, direct, root):
    def with_a_wrong_one(request, forward):
        reply = forward(request)
        wrong = {"x-amz-checksum-crc32c": "AAAAAA==", "server": "AmazonS3"}
        return dataclasses.replace(reply, headers=reply.headers | wrong)

    files = {f"{root}/small": b"data", f"{root}/large": random_bytes(2 * PART)}
    direct.pipe(files)
    proxy.spoil(with_a_wrong_one)
    fs = connect(config_kwargs={"response_checksum_validation": "when_required"})
    assert fs.cat(list(files)) == files
    assert not any("x-amz-checksum-mode" in request.headers for request in proxy.requests)


@pytest.mark.parametrize("damaged", [None, 0, 1])
@pytest.mark.parametrize("is_in_order", [True, False])
def test_parts_that_pass_through_are_checked(
    proxy, connect, bucket, direct, root, monkeypatch, damaged, is_in_order
):
    def is_download_of(part):
        return lambda r: r.method == "GET" and r.headers.get("range", "").startswith(f"bytes={part * PART}-")

    def sent(request, forward):
        second_is_sent.set()
        return forward(request)

    def refused(request, forward):
        assert is_in_order or request.query["partNumber"] != "1" or second_is_sent.wait(WAIT)
        return faults.error(501, "NotImplemented")(request, forward)

    monkeypatch.setattr("warmfs.client.write.append._COPIED_BYTES", PART)
    second_is_sent = threading.Event()
    bucket.put(key_of(path := f"{root}/a"), data := random_bytes(2 * PART))  # Its ETag is its MD5.
    fs = connect(max_concurrency=1 if is_in_order else 4)
    proxy.spoil(refused, when=lambda request: "x-amz-copy-source" in request.headers)
    proxy.spoil(sent, when=lambda request: request.query.get("partNumber") == "2")
    if damaged is not None:
        proxy.spoil(faults.flip_a_byte_of_the_reply, when=is_download_of(damaged), times=1)
    outcome = contextlib.nullcontext() if damaged is None else pytest.raises(OSError, match="any proxy")
    with outcome, fs.open(path, "ab") as file:
        file.write(b"!")
    assert direct.cat(path) == data + b"!" * (damaged is None)


@pytest.mark.parametrize("status", [409, 422])
def test_a_marker_that_is_refused_as_a_conflict_stops_no_write(proxy, fs, root, status):
    proxy.spoil(faults.error(status, "InvalidKey"), method="PUT", when=lambda r: r.path.endswith("/"))
    fs.makedirs(f"{root}/sub", exist_ok=True)
    fs.pipe(f"{root}/sub/a", b"data")
    assert fs.cat(f"{root}/sub", recursive=True) == {f"{root}/sub/a": b"data"}


def test_a_server_that_ignores_conditions_is_still_checked_before_each_append(proxy, fs, direct, root):
    def ignore(request, forward):
        request.headers.pop("if-match", None)
        reply = forward(request)
        reply.headers["server"] = "other"
        return reply

    proxy.spoil(ignore)
    fs.pipe(path := f"{root}/a", b"old")
    for _ in range(2):
        with fs.open(path, "ab") as file:
            file.write(b"!")
    assert direct.cat(path) == b"old!!"
    file = fs.open(path, "ab")
    file.write(b"!")
    direct.pipe(path, b"rival")
    with pytest.raises(ObjectChangedError):
        file.close()
    assert direct.cat(path) == b"rival"


def test_an_append_keeps_the_metadata_and_tags_that_were_changed_since_the_write(fs, bucket, root):
    fs.pipe(path := f"{root}/a", b"old", ContentType="text/old")
    place = {"Bucket": bucket.name, "Key": key_of(path)}
    bucket.client.put_object(**place, Body=b"old", ContentType="text/new", Metadata={"a": "b"}, Tagging="c=d")
    with fs.open(path, "ab") as file:
        file.write(b"!")
    head, tags = bucket.client.head_object(**place), bucket.client.get_object_tagging(**place)["TagSet"]
    assert (head["ContentType"], fs.metadata(path)) == ("text/new", {"a": "b"})
    assert (tags, fs.stats().bytes_fetched) == ([{"Key": "c", "Value": "d"}], 0)


def tag(bucket, path, **tags):
    listed = [{"Key": key, "Value": value} for key, value in tags.items()]
    bucket.client.put_object_tagging(Bucket=bucket.name, Key=key_of(path), Tagging={"TagSet": listed})


def tags_after_an_append(fs, bucket, path):
    with fs.open(path, "ab") as file:
        file.write(b"!")
    found = bucket.client.get_object_tagging(Bucket=bucket.name, Key=key_of(path))
    return {tag["Key"]: tag["Value"] for tag in found["TagSet"]}


def replying(server, without=""):
    def fault(request, forward):
        reply = forward(request)
        reply.headers.pop(without, None)
        reply.headers["server"] = server
        return reply

    return fault


@pytest.mark.parametrize("server", ["other", "AmazonS3"])
def test_an_append_keeps_tags_that_the_server_does_not_count(proxy, fs, bucket, root, server):
    proxy.spoil(replying(server, without="x-amz-tagging-count"))
    fs.pipe(path := f"{root}/a", b"old")
    assert tags_after_an_append(fs, bucket, path) == {}
    tag(bucket, path, a="b")
    assert tags_after_an_append(fs, bucket, path) == {"a": "b"}


@pytest.mark.usefixtures("without_acls")
def test_a_bucket_that_has_counted_tags_is_asked_only_for_those(proxy, fs, bucket, root):
    proxy.spoil(replying("other"))
    fs.pipe({f"{root}/tagged": b"old", f"{root}/plain": b"old"})
    tag(bucket, f"{root}/tagged", a="b")
    assert tags_after_an_append(fs, bucket, f"{root}/tagged") == {"a": "b"}
    before = len(proxy.requests)
    assert tags_after_an_append(fs, bucket, f"{root}/plain") == {}
    assert proxy.methods()[before:] == ["HEAD", "PUT"]


def test_an_append_adds_the_filesystems_tags_to_the_objects(connect, bucket, root):
    (fs := connect(s3_additional_kwargs={"Tagging": "a=ours&b=ours"})).pipe(path := f"{root}/a", b"old")
    tag(bucket, path, b="theirs", c="")
    assert tags_after_an_append(fs, bucket, path) == {"a": "ours", "b": "ours", "c": ""}


@pytest.mark.parametrize("is_head_refused", [False, True])
def test_an_append_keeps_the_redirect_and_the_encryption(proxy, fs, bucket, root, is_head_refused):
    given = {"WebsiteRedirectLocation": "/b", "ServerSideEncryption": "AES256", "ContentLanguage": "de"}
    fs.pipe_file(path := f"{root}/a", b"old", **given)
    if is_head_refused:
        proxy.spoil(faults.error(403, ""), method="HEAD", times=1)
    tags_after_an_append(fs, bucket, path)
    found = bucket.client.head_object(Bucket=bucket.name, Key=key_of(path))
    assert {name: found.get(name) for name in given} == given
