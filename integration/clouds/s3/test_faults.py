"""Faults in the forms that S3 gives them, and the retry loop that every store shares."""

import dataclasses
import random
import threading

import pytest

import warmfs
from integration.clouds.conftest import PART, only_moto
from tests.helpers import WAIT, random_bytes
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from warmfs.transport import transport

DATA = random_bytes(2 * PART + 1000)


@pytest.fixture
def path(direct, root):
    direct.pipe(f"{root}/a", DATA)
    return f"{root}/a"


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


def test_a_conditional_conflict_is_a_race_and_not_existence(proxy, fs, root):
    proxy.spoil(faults.error(409, "ConditionalRequestConflict"), method="PUT", times=1)
    fs.pipe_file(f"{root}/a", b"data", mode="create")
    proxy.spoil(faults.error(409, "ConditionalRequestConflict"), method="POST", query="uploadId")
    with pytest.raises(warmfs.ObjectChangedError):
        fs.pipe_file(f"{root}/b", DATA, mode="create")
    assert fs.cat(f"{root}/*") == {f"{root}/a": b"data"}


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


@pytest.mark.full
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
