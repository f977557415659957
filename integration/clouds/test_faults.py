"""A network that fails, and servers that misbehave, before every cloud."""

import contextlib
import dataclasses
import random
import re

import pytest

import warmfs
from integration.clouds.conftest import key_of, only
from tests.helpers import MIB, random_bytes
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from warmfs.runtime.loop import run

DATA = random_bytes(3 * MIB + 1000)

each_cloud = only("minio", "gcs", "azurite")


def asked_range(request):
    return request.headers.get("range") or request.headers.get("x-ms-range", "")


def is_write(request):
    return request.method in ("PUT", "POST")


def carries_data(request):
    return is_write(request) and len(request.body) > 2000


def is_commit(request):
    return (
        is_write(request)
        and "batch" not in request.target
        and not {"blockid", "uploadType", "uploads", "partNumber"} & request.query.keys()
    )


def makes(path):
    """GCS has a small object's name in the body of its upload."""
    name = f'{key_of(path)}"'.encode()
    return lambda request: is_commit(request) or (is_write(request) and name in request.body)


def is_listing(request):
    return "prefix" in request.query


@pytest.fixture
def path(direct, root):
    direct.pipe(f"{root}/a", DATA)
    return f"{root}/a"


@pytest.fixture(params=["read", "cat", "get"])
def download(request, fs, tmp_path):
    def download(path):
        if request.param == "get":
            fs.get_file(path, tmp_path / "got")
            return (tmp_path / "got").read_bytes()
        return fs.cat(path) if request.param == "cat" else fs.open(path).read()

    return download


@each_cloud
def test_a_cut_download_resumes_where_it_stopped_and_is_pinned(proxy, path, download):
    proxy.spoil(faults.cut_after(70_000), when=lambda r: asked_range(r).startswith("bytes=0-"), times=1)
    assert download(path) == DATA
    (resumed,) = [r for r in proxy.requests if asked_range(r).startswith("bytes=70000-")]
    assert "if-match" in resumed.headers or "generation" in resumed.query


@each_cloud
def test_a_download_that_is_always_cut_still_ends(proxy, fs, path):
    proxy.spoil(faults.cut_after(100_000), when=asked_range)
    assert fs.cat_file(path, 0, MIB) == DATA[:MIB]


@each_cloud
@pytest.mark.parametrize("cache_bytes", [0, "64MiB"])
def test_a_server_that_ignores_range(proxy, connect, path, cache_bytes):
    def whole(request, forward):
        headers = {name: value for name, value in forward(request).headers.items() if name != "content-range"}
        return Response(200, DATA, headers)

    proxy.spoil(whole, when=asked_range)
    fs = connect(cache_bytes=cache_bytes)
    with fs.open(path) as file:
        for start in (100, 2 * MIB):
            file.seek(start)
            assert file.read(50) == DATA[start : start + 50]
    assert (fs.tail(path, 4), fs.cat(path)) == (DATA[-4:], DATA)


@each_cloud
def test_a_server_that_ignores_the_pin_cannot_mix_versions(proxy, fs, connect, direct, path):
    with fs.open(path) as file:
        direct.pipe(path, DATA[::-1])
        connect(cache_bytes=0).cat_file(path, MIB, len(DATA))
        unpinned = proxy.requests[-1]
        proxy.spoil(lambda _, forward: forward(unpinned))
        file.seek(MIB)
        with pytest.raises(warmfs.ObjectChangedError):
            file.read()


def test_everything_works_when_a_fifth_of_requests_fail(proxy, fs, bucket, root, large):
    generator = random.Random(0)
    kinds = [bucket.error(503), bucket.error(500), bucket.error(429), faults.hang_up]
    proxy.spoil(lambda *given: generator.choice(kinds)(*given), when=lambda _: generator.random() < 0.2)
    content = {f"{root}/d/{index}": bytes([index]) for index in range(20)} | {f"{root}/d/large": large}
    fs.pipe(content)
    fs.mv(f"{root}/d", f"{root}/e", recursive=True)
    assert fs.cat(root, recursive=True) == {
        name.replace("/d/", "/e/"): data for name, data in content.items()
    }
    assert fs.stats().retries > 0


@each_cloud
@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (503, OSError)])
def test_a_failure_is_never_read_as_missing(proxy, fs, bucket, root, path, status, error):
    proxy.spoil(bucket.error(status))
    mapping = fs.get_mapper(root)
    looks = [fs.exists, fs.isfile, fs.isdir, fs.find, fs.glob, lambda p: list(fs.walk(p))]
    for look in [*looks, lambda _: mapping["a"], lambda _: "a" in mapping]:
        with pytest.raises(error) as caught:
            look(path)
        assert not isinstance(caught.value, FileNotFoundError)


@each_cloud
def test_a_gateways_not_found_page_is_not_a_missing_object(proxy, fs, path):
    proxy.spoil(lambda *_: Response(404, b"<!DOCTYPE html><html>No route</html>"))
    for look in (fs.exists, fs.cat, fs.ls):
        with pytest.raises(OSError, match="check the endpoint") as caught:
            look(path)
        assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("mode", ["wb", "xb", "ab"])
@pytest.mark.parametrize("size", [1, None])
def test_a_write_succeeds_once_though_the_reply_to_each_of_its_requests_is_lost(
    proxy, fs, root, large, mode, size
):
    old, seen = b"old" if mode == "ab" else b"", set()
    if old:
        fs.pipe(f"{root}/a", old)

    def is_new(request):
        # An upload whose id is never heard cannot be aborted.
        if (
            not is_write(request)
            or "uploads" in request.query
            or (request.query.get("uploadType") == "resumable" and request.method == "POST")
        ):
            return False
        identity = request.target, request.headers.get("content-range"), hash(request.body)
        return identity not in seen and not seen.add(identity)

    proxy.spoil(faults.lose_reply, when=is_new)
    with fs.open(f"{root}/a", mode) as file:
        file.write(large[:size])
    assert fs.cat(f"{root}/a") == old + large[:size]
    assert fs.stats().retries >= 1


@each_cloud
def test_a_copy_that_must_not_replace_survives_a_lost_reply(proxy, fs, bucket, root, path):
    last = lambda r: is_write(r) and not {"uploads", "partNumber"} & r.query.keys()  # noqa: E731
    proxy.spoil(faults.lose_reply, when=last, times=1)
    run(fs.client.copy_file(path, fs.client, fs.client.place_of(f"{root}/b"), overwrite=False))
    assert (fs.cat(f"{root}/b"), fs.stats().retries) == (DATA, 1)


@each_cloud
def test_a_rival_that_wins_during_a_retry_is_not_mistaken_for_us(proxy, fs, direct, root):
    proxy.spoil(lambda *_: direct.pipe_file(f"{root}/a", b"same", mode="create"), when=is_write, times=1)
    with pytest.raises(FileExistsError):
        fs.pipe_file(f"{root}/a", b"same", mode="create")


@each_cloud
@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize(
    ("start", "rivals"),
    [("nothing", 20), ("a put", 14), ("many parts", 1), ("appends", 1), ("appends", 14), ("appends", 15)],
)
def test_an_append_knows_its_fate_though_others_follow_before_its_retry(
    proxy, fs, direct, root, large, start, lands, rivals
):
    def append(client, data, name="a"):
        with client.open(f"{root}/{name}", "ab") as file:
            file.write(data)

    def lose(request, forward):
        if lands:
            forward(request)
        for _ in range(rivals):
            append(direct, b"!")

    old = {"nothing": b"", "many parts": large}.get(start, b"12345")
    if start == "appends":
        for byte in old:
            append(direct, bytes([byte]))
    elif old:
        direct.pipe(f"{root}/a", old)
    for _ in range(2):  # The first append to a server probes it.
        append(fs, b"!", "other")
    proxy.spoil(lose, when=makes(f"{root}/a"), times=1)
    if (start, rivals) == ("appends", 15):
        expectation = pytest.raises(OSError, match="unknown whether the write landed")
    elif not lands:
        expectation = pytest.raises((warmfs.ObjectChangedError, FileExistsError))
    else:
        expectation = contextlib.nullcontext()
    with expectation:
        append(fs, b"ours")
    assert direct.cat(f"{root}/a") == old + b"ours" * lands + b"!" * rivals


@each_cloud
@pytest.mark.parametrize("start", ["create", "overwrite"])
@pytest.mark.parametrize("successor", [None, "wb", "ab"])
def test_an_append_rotated_away_before_its_retry_is_in_doubt(proxy, fs, direct, root, start, successor):
    direct.pipe_file(path := f"{root}/a", b"old", mode=start)
    for _ in range(2):  # The first append to a server probes it.
        with fs.open(f"{root}/other", "ab") as file:
            file.write(b"!")
    (file := fs.open(path, "ab")).write(b"ours")

    def lose(request, forward):
        forward(request)
        direct.mv(path, f"{root}/rotated")
        if successor:
            with direct.open(path, successor) as rival:
                rival.write(b"new")

    proxy.spoil(lose, when=makes(path), times=1)
    with pytest.raises(OSError, match="unknown whether the write landed") as raised:
        file.close()
    assert not isinstance(raised.value, warmfs.ObjectChangedError)
    assert direct.cat(f"{root}/rotated") == b"oldours"


@each_cloud
def test_a_refused_retry_of_an_append_is_in_no_doubt_while_the_object_is_the_same(proxy, fs, direct, root):
    direct.pipe_file(path := f"{root}/a", b"old")
    for _ in range(2):  # The first append to a server probes it.
        with fs.open(f"{root}/other", "ab") as file:
            file.write(b"!")
    (file := fs.open(path, "ab")).write(b"ours")
    replies = iter([Response(500)])
    proxy.spoil(lambda *_: next(replies, Response(403)), when=makes(path))
    with pytest.raises(PermissionError) as raised:
        file.close()
    assert "unknown" not in str(raised.value)


@each_cloud
def test_a_throttled_append_knows_that_it_has_lost_to_any_number(proxy, fs, direct, root):
    direct.pipe_file(path := f"{root}/a", b"old", mode="create")
    (file := fs.open(path, "ab")).write(b"ours")

    def throttle(request, forward):
        for _ in range(20):
            with direct.open(path, "ab") as rival:
                rival.write(b"!")
        return Response(429)

    proxy.spoil(throttle, when=is_commit, times=1)
    with pytest.raises(warmfs.ObjectChangedError):
        file.close()
    assert direct.cat(path) == b"old" + b"!" * 20


@pytest.mark.parametrize("size", [5000, None])
def test_the_server_catches_a_damaged_upload(proxy, fs, bucket, root, path, large, size):
    proxy.spoil(faults.flip_a_byte, when=carries_data, times=1)
    if size is None and bucket.protocol == "gs" and bucket.part_size < 5 * MIB:
        with pytest.raises(OSError, match=f"CRC32C.*{path}"):  # A session has one checksum, at its end.
            fs.pipe(path, large)
        assert fs.cat(path) == DATA
    else:
        fs.pipe(path, large[:size])
        assert (fs.cat(path), fs.stats().retries) == (large[:size], 1)


def test_a_refused_part_keeps_the_old_object_and_leaves_nothing(proxy, fs, bucket, path, large):
    proxy.spoil(lambda request, forward: forward(request), when=carries_data, times=1)
    proxy.spoil(bucket.error(403), when=carries_data)
    with pytest.raises(PermissionError, match=f"{path}'"), fs.open(path, "wb") as file:
        file.write(large)
    assert fs.cat(path) == DATA


@only("gcs", "azurite")
@pytest.mark.parametrize("status", [403, 503])
def test_an_error_inside_a_200_is_retried_or_raised(proxy, fs, bucket, root, path, large, status):
    for call, content in [(fs.pipe, large), (lambda target, _: fs.cp(path, target), DATA)]:
        proxy.spoil(bucket.error(status, 200), when=is_commit, times=1)
        if status == 403:
            with pytest.raises(OSError, match=f"Injected.*{root}/b"):
                call(f"{root}/b", content)
            assert fs.ls(root) == [path]
        else:
            call(f"{root}/b", content)
            assert fs.cat(f"{root}/b") == content


@only("gcs", "azurite")
@pytest.mark.parametrize("status", [403, 503])
def test_a_batch_delete_that_refuses_one_key(proxy, fs, root, status):
    def refuse_the_second(request, forward):
        reply = forward(request)
        results = re.split(rb"(?<=HTTP/1.1 )20\d", reply.body)
        return dataclasses.replace(
            reply, body=b"202".join([results[0], results[1] + b"%d" % status + results[2], results[3]])
        )

    fs.pipe({f"{root}/{name}": b"" for name in "abc"})
    proxy.spoil(refuse_the_second, method="POST", times=1)
    if status == 403:
        with pytest.raises(PermissionError, match=f"{root}/b"):
            fs.rm(f"{root}/*")
    else:
        fs.rm(f"{root}/*")
        last = proxy.requests[-1]
        assert (last.method, last.path[-2:], fs.find(root)) == ("DELETE", "/b", [])


@only("gcs", "azurite")
def test_empty_pages_do_not_end_a_listing(proxy, fs, bucket, direct, root):
    names = sorted(f"{root}/{index}" for index in range(1001))
    direct.pipe(dict.fromkeys(names, b""))
    first = []

    def two_empty_pages_first(request, forward):
        token = request.query.get(bucket.page_token)
        first[:] = [request] if token is None else first
        if token in (None, "first"):
            return Response(200, bucket.empty_page("second" if token else "first"))
        return forward(first[0] if token == "second" else request)

    proxy.spoil(two_empty_pages_first, when=is_listing)
    assert fs.isdir(root)
    assert fs.ls(root) == names
    proxy.reset()
    fs.rm(names)
    assert (
        proxy.methods().count("POST") + proxy.methods().count("DELETE")
        == {"gs": 11, "az": 4}[bucket.protocol]
    )
    assert fs.find(root) == []


@only("gcs", "azurite")
def test_a_listing_that_makes_no_sense_is_an_error(proxy, fs, bucket, root):
    for body, message in [
        (bucket.empty_page("same"), "repeats a page"),
        (b"<html>Hi</html>", "is the endpoint a"),
    ]:
        proxy.reset()
        proxy.spoil(lambda *_, body=body: Response(200, body))
        with pytest.raises(OSError, match=message):
            fs.ls(root)


@each_cloud
def test_a_write_that_is_never_answered_is_not_said_to_have_left_nothing(proxy, fs, direct, root, caplog):
    proxy.spoil(faults.lose_reply, when=is_write)
    with pytest.raises(ConnectionError, match="unknown whether the write landed"):
        fs.pipe_file(f"{root}/a", b"ours")
    assert direct.cat(f"{root}/a") == b"ours"
    assert "Nothing was written" not in caplog.text
