"""A network that fails, and servers that misbehave."""

import dataclasses
import random
import threading

import pytest

import warmfs
from integration.clouds.conftest import PART, only_minio, only_moto
from tests.helpers import MIB, WAIT, random_bytes
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from warmfs.stores.http import transport

DATA = random_bytes(2 * PART + 1000)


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


def test_a_cut_download_resumes_where_it_stopped(proxy, path, download):
    proxy.spoil(
        faults.cut_after(70_000), when=lambda r: r.headers.get("range", "").startswith("bytes=0-"), times=1
    )
    assert download(path) == DATA
    (resumed,) = [r for r in proxy.requests if r.headers.get("range", "").startswith("bytes=70000-")]
    assert "if-match" in resumed.headers


def test_a_download_that_is_always_cut_still_ends(proxy, fs, path):
    proxy.spoil(faults.cut_after(30_000), method="GET")
    assert fs.cat_file(path, 0, MIB) == DATA[:MIB]


@only_moto
@pytest.mark.parametrize("cache_bytes", [0, "64MiB"])
def test_a_server_that_ignores_range(proxy, connect, path, cache_bytes):
    proxy.spoil(faults.without_headers("range"))
    fs = connect(cache_bytes=cache_bytes)
    with fs.open(path) as file:
        for start in (100, 3 * MIB):
            file.seek(start)
            assert file.read(50) == DATA[start : start + 50]
    assert (fs.tail(path, 4), fs.cat(path)) == (DATA[-4:], DATA)


@only_moto
def test_a_server_that_ignores_if_match_cannot_mix_versions(proxy, fs, direct, path):
    proxy.spoil(faults.without_headers("if-match"))
    with fs.open(path) as file:
        direct.pipe(path, DATA[::-1])
        with pytest.raises(warmfs.ObjectChangedError):
            file.read()


def test_a_stalled_request_times_out_and_is_repeated(proxy, fs, path, monkeypatch):
    fs.info(path)
    released = threading.Event()

    def stall(request, forward):
        monkeypatch.undo()
        released.wait(WAIT)

    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.2)
    proxy.spoil(stall, times=1)
    assert fs.head(path, 4) == DATA[:4]
    released.set()
    assert fs.stats().retries >= 1


def test_everything_works_when_a_fifth_of_requests_fail(proxy, fs, root):
    generator = random.Random(0)
    kinds = [
        faults.error(503, "SlowDown"),
        faults.error(500, "InternalError"),
        faults.error(429, ""),
        faults.hang_up,
    ]
    proxy.spoil(lambda *given: generator.choice(kinds)(*given), when=lambda _: generator.random() < 0.2)
    content = {f"{root}/d/{index}": bytes([index]) for index in range(20)} | {f"{root}/d/large": DATA}
    fs.pipe(content)
    fs.mv(f"{root}/d", f"{root}/e", recursive=True)
    assert fs.cat(root, recursive=True) == {
        name.replace("/d/", "/e/"): data for name, data in content.items()
    }
    assert fs.stats().retries > 0


def test_an_outage_of_a_minute_is_ridden_out(proxy, fs, clock, path):
    proxy.spoil(faults.hang_up, when=lambda _: clock.now_seconds() < 60)
    assert fs.size(path) == len(DATA)
    assert 60 <= clock.now_seconds() <= 70
    assert 8 <= len(proxy.requests) <= 22


def test_a_longer_outage_ends_in_one_error_that_says_what_was_tried(proxy, fs, path):
    proxy.spoil(faults.error(503, "SlowDown"))
    with pytest.raises(
        OSError, match=rf"GET failed \d+ times in 1[23]\d.\d s; last: HTTP 503 SlowDown.*s3://{path}"
    ):
        fs.cat(path)


@pytest.mark.parametrize("value", ["60", "Thu, 01 Jan 1970 00:01:00 GMT"])
def test_retry_after_is_obeyed(proxy, fs, clock, path, value):
    proxy.spoil(faults.error(503, "SlowDown", retry_after=value), times=1)
    fs.info(path)
    assert clock.now_seconds() == pytest.approx(60)


def test_retries_leave_the_global_random_state_alone(proxy, fs, path):
    proxy.spoil(faults.hang_up, times=2)
    state = random.getstate()
    fs.info(path)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("status", "code", "error"), [(403, "AccessDenied", PermissionError), (503, "", OSError)]
)
def test_a_failure_is_never_read_as_missing(proxy, fs, root, path, status, code, error):
    proxy.spoil(faults.error(status, code))
    mapping = fs.get_mapper(root)
    looks = [fs.exists, fs.isfile, fs.isdir, fs.find, fs.glob, lambda p: list(fs.walk(p))]
    for look in [*looks, lambda _: mapping["a"], lambda _: "a" in mapping]:
        with pytest.raises(error) as caught:
            look(path)
        assert not isinstance(caught.value, FileNotFoundError)


def is_copy(request):
    return "x-amz-copy-source" in request.headers


def test_an_error_inside_a_200_is_retried(proxy, fs, root):
    proxy.spoil(faults.error(200, "InternalError"), method="POST", query="uploadId", times=1)
    proxy.spoil(faults.error(200, "SlowDown"), when=is_copy, times=1)
    proxy.spoil(lambda *_: Response(200, b"   "), when=is_copy, times=1)
    fs.pipe(f"{root}/a", DATA)
    fs.cp(f"{root}/a", f"{root}/b")
    assert (fs.cat(f"{root}/b"), fs.stats().retries) == (DATA, 3)


def test_a_final_error_inside_a_200_is_raised(proxy, fs, root, path):
    proxy.spoil(faults.error(200, "AccessDenied"), method="POST", query="uploadId")
    proxy.spoil(faults.error(200, "AccessDenied"), when=is_copy)
    for call in (lambda: fs.pipe(f"{root}/b", DATA), lambda: fs.mv(path, f"{root}/b")):
        with pytest.raises(PermissionError, match=f"{root}/b"):
            call()
    assert fs.ls(root) == [path]


@pytest.mark.parametrize("code", ["AccessDenied", "InternalError"])
def test_a_batch_delete_that_refuses_one_key(proxy, fs, root, code):
    fs.pipe({f"{root}/{name}": b"" for name in "abc"})
    key = f"{root.partition('/')[2]}/b"
    body = f"<DeleteResult><Error><Key>{key}</Key><Code>{code}</Code></Error></DeleteResult>".encode()
    proxy.spoil(lambda *_: Response(200, body), query="delete", times=1)
    if code == "AccessDenied":
        with pytest.raises(PermissionError, match=f"s3://{root}/b"):
            fs.rm(f"{root}/*")
    else:
        fs.rm(f"{root}/*")
        assert proxy.requests[-1].body.count(b"<Key>") == 1
        assert not fs.exists(f"{root}/b")


@pytest.mark.parametrize("mode", ["wb", "xb", "ab"])
@pytest.mark.parametrize("size", [1, PART + 1])
def test_a_write_whose_reply_is_lost_succeeds_once(proxy, fs, root, mode, size):
    old = b"old" if mode == "ab" else b""
    if old:
        fs.pipe(f"{root}/a", old)
    proxy.spoil(faults.lose_reply, method="POST", query="uploadId", times=1)
    proxy.spoil(faults.lose_reply, method="PUT", times=1)
    with fs.open(f"{root}/a", mode) as file:
        file.write(DATA[:size])
    assert fs.cat(f"{root}/a") == old + DATA[:size]


def test_a_rival_that_wins_during_a_retry_is_not_mistaken_for_us(proxy, fs, direct, root):
    proxy.spoil(lambda *_: direct.pipe_file(f"{root}/a", b"same", mode="create"), method="PUT", times=1)
    with pytest.raises(FileExistsError):
        fs.pipe_file(f"{root}/a", b"same", mode="create")


def test_a_conditional_conflict_is_a_race_and_not_existence(proxy, fs, root):
    proxy.spoil(faults.error(409, "ConditionalRequestConflict"), method="PUT", times=1)
    fs.pipe_file(f"{root}/a", b"data", mode="create")
    proxy.spoil(faults.error(409, "ConditionalRequestConflict"), method="POST", query="uploadId")
    with pytest.raises(warmfs.ObjectChangedError):
        fs.pipe_file(f"{root}/b", DATA, mode="create")
    assert fs.cat(f"{root}/*") == {f"{root}/a": b"data"}


@only_minio
@pytest.mark.parametrize("size", [100, len(DATA)])
def test_the_server_catches_a_damaged_upload(proxy, fs, root, size):
    proxy.spoil(faults.flip_a_byte, method="PUT", times=1)
    fs.pipe(f"{root}/a", DATA[:size])
    assert (fs.cat(f"{root}/a"), fs.stats().retries) == (DATA[:size], 1)


def test_a_refused_part_aborts_the_upload(proxy, fs, path):
    proxy.spoil(
        faults.error(403, "AccessDenied"), when=lambda request: request.query.get("partNumber") == "2"
    )
    with pytest.raises(PermissionError), fs.open(path, "wb") as file:
        file.write(DATA[::-1])
    assert fs.cat(path) == DATA


def page(token):
    more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
    return Response(200, f"<ListBucketResult>{more}</ListBucketResult>".encode())


@only_moto
def test_empty_pages_do_not_end_a_listing(proxy, fs, direct, root):
    names = sorted(f"{root}/{index}" for index in range(1001))
    direct.pipe(dict.fromkeys(names, b""))

    def two_empty_pages_first(request, forward):
        token = request.query.get("continuation-token")
        if token in (None, "first"):
            return page("second" if token else "first")
        return forward(
            dataclasses.replace(request, target=request.target.replace("continuation-token=second", ""))
        )

    proxy.spoil(two_empty_pages_first, query="list-type")
    assert fs.isdir(root)
    assert fs.ls(root) == names
    proxy.reset()
    fs.rm(names)
    assert sorted(proxy.methods()) == ["DELETE", "GET", "GET", "POST"]


@only_moto
@pytest.mark.parametrize(
    ("response", "message"),
    [
        (page("same"), "repeats a page"),
        (page(""), "no token"),
        (Response(200, b"<html>Sign in</html>"), "is the endpoint an S3 API"),
    ],
)
def test_a_listing_that_makes_no_sense_is_an_error(proxy, fs, root, response, message):
    proxy.spoil(lambda *_: response)
    with pytest.raises(OSError, match=message):
        fs.ls(root)
