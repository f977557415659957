"""Replies that the service gives rarely, and names at its limits."""

import errno
import json
import logging
import threading
import time
import traceback
from urllib.parse import quote

import pytest
from google.oauth2.credentials import Credentials

from integration.buckets import GcsBucket, new_name
from integration.clouds.conftest import key_of, only
from tests.helpers import WAIT
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from warmfs.errors import CredentialsError
from warmfs.runtime import background, cancellation
from warmfs.runtime.loop import run
from warmfs.stores.base import Entry, IfAbsent, WriteSpec

TOKEN = "ya29.hush-hush-hush-hush"


def document(fields, status=200):
    return lambda *_: Response(status, json.dumps(fields).encode())


def refusal(status, reason, message="Injected"):
    return document({"error": {"code": status, "message": message, "errors": [{"reason": reason}]}}, status)


def is_rewrite(request):
    return "rewriteTo" in request.path


def shown(caught, caplog):
    return "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    "fault",
    [
        refusal(403, "rateLimitExceeded"),
        refusal(403, "userRateLimitExceeded"),
        refusal(409, "conflict", 'The metadata for object "a" was edited during the operation.'),
    ],
)
def test_passing_trouble_under_a_lasting_status_is_retried(proxy, fs, root, fault):
    proxy.spoil(fault, method="POST", times=2)
    fs.pipe(f"{root}/a", b"data")
    assert (fs.cat(f"{root}/a"), fs.stats().retries) == (b"data", 2)


def test_a_success_that_describes_no_object_is_no_write(proxy, fs, root):
    proxy.spoil(document({}), method="POST")
    with pytest.raises(OSError, match="no generation"):
        fs.pipe(f"{root}/a", b"data")


def test_a_policy_that_refuses_a_marker_is_not_taken_for_a_marker(proxy, fs, root):
    proxy.spoil(refusal(412, "orgPolicyConstraintFailed"), method="POST")
    with pytest.raises(PermissionError, match="orgPolicy"):
        fs.mkdir(f"{root}/d")


def test_a_rewrite_that_gets_no_further_ends(proxy, fs, root):
    fs.pipe(f"{root}/a", b"data")
    stuck = document({"done": False, "totalBytesRewritten": "1", "rewriteToken": "same"})
    proxy.spoil(stuck, when=is_rewrite, times=100)
    with pytest.raises(OSError, match="no further"):
        fs.mv(f"{root}/a", f"{root}/b")
    assert fs.ls(root) == [f"{root}/a"]


def test_an_expired_rewrite_starts_over(proxy, fs, root):
    fs.pipe(f"{root}/a", b"data")
    begun = document({"done": False, "totalBytesRewritten": "1", "rewriteToken": "old"})
    proxy.spoil(begun, when=is_rewrite, times=1)
    proxy.spoil(refusal(410, "gone"), query="rewriteToken")
    fs.cp(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/b") == b"data"


def test_an_expired_rewrite_is_not_a_missing_file(proxy, fs, root):
    fs.pipe(f"{root}/a", b"data")
    proxy.spoil(refusal(410, "gone"), when=is_rewrite)
    with pytest.raises(OSError, match="410") as caught:
        fs.cp(f"{root}/a", f"{root}/b")
    assert caught.value.errno == errno.EIO


def test_a_batch_reply_with_one_missing_object_does_not_speak_for_the_rest(proxy, fs, root):
    body = b"--x\r\nContent-ID: response-0\r\n\r\nHTTP/1.1 404 Not Found\r\n\r\n\r\n--x--"
    fs.pipe({f"{root}/{name}": b"" for name in "abc"})
    partial = Response(200, body, {"content-type": "multipart/mixed; boundary=x"})
    proxy.spoil(lambda *_: partial, method="POST", times=1)
    fs.rm(f"{root}/*")
    assert fs.find(root) == []


def test_a_search_for_temporary_objects_that_goes_in_circles_ends(proxy, fs, root):
    def circle(request, forward):
        return Response(200, GcsBucket.empty_page("b" if request.query.get("pageToken") == "a" else "a"))

    proxy.spoil(circle, query="prefix", times=20)
    with pytest.raises(OSError, match="page token"):
        run(fs.client._session.store.delete_temp_files(Entry(root, has_temp_files=True)))


def test_a_bucket_is_made_and_removed_though_the_replies_are_lost(proxy, fs):
    name = new_name()
    for method in ("POST", "DELETE"):
        proxy.spoil(faults.lose_reply, method=method, times=1)
    fs.mkdir(name)
    assert fs.isdir(name)
    fs.rmdir(name)
    assert not fs.exists(name)


def test_anothers_bucket_is_not_taken_for_one_whose_reply_was_lost(proxy, fs):
    proxy.spoil(faults.hang_up, method="POST", times=1)
    proxy.spoil(refusal(409, "conflict", "The requested bucket name is not available."), method="POST")
    with pytest.raises(FileExistsError):
        fs.mkdir(new_name())


@only("gcs_resumable")
def test_a_session_that_ends_before_its_last_chunk_is_no_write(proxy, fs, root, large):
    proxy.spoil(document({"generation": "1"}), method="PUT")
    with pytest.raises(OSError, match="ended the upload early"):
        fs.pipe(f"{root}/a", large)


@only("gcs_resumable")
def test_a_session_that_refused_its_checksum_is_not_asked_again(proxy, fs, root, large):
    mismatch = refusal(412, "", "crc32c validation failed")
    proxy.spoil(mismatch, method="PUT", when=lambda request: "x-goog-hash" in request.headers)
    proxy.spoil(document({"generation": "1"}), when=lambda r: r.headers.get("content-range") == "bytes */*")
    with pytest.raises(OSError, match="crc32c validation failed"):
        fs.pipe(f"{root}/a", large)


def test_ctrl_c_does_not_wait_for_a_temporary_object_to_go(proxy, fs, bucket, root, monkeypatch):
    upload, returned = (
        run(fs.client._session.store.start_upload(WriteSpec(f"{root}/a", IfAbsent()))),
        threading.Event(),
    )
    run(upload.put_part(1, 0, memoryview(b"part")))
    run(upload._upload.complete())
    proxy.spoil(lambda request, forward: returned.wait(WAIT) and forward(request), method="DELETE")
    monkeypatch.setattr(background, "_CLEAN_UP_SECONDS", 0)
    scope = cancellation.Scope()
    scope.call.interrupted_at = time.monotonic()
    scope.run(lambda: run(upload._clean_up()))
    assert len(bucket.pending_uploads(key_of(root))) == 1
    returned.set()
    background.wait_for_clean_ups()
    assert bucket.pending_uploads(key_of(root)) == []


def test_the_longest_name_is_written_in_parts_and_a_longer_one_is_refused_at_once(proxy, fs, root, large):
    path = f"{root}/{'é' * ((1024 - len(key_of(root)) - 3) // 2)}d/a"
    assert len(key_of(path).encode()) == 1024
    fs.pipe_file(path, large, mode="create")
    assert fs.cat(path) == large
    proxy.reset()
    with pytest.raises(OSError, match="1,024 bytes") as caught:
        fs.open(path + "a", "wb")
    assert (caught.value.errno, "POST" in proxy.methods()) == (errno.ENAMETOOLONG, False)


def test_where_settings_are_withheld_a_cold_object_rules_out_temporary_ones(proxy, connect, shared_fake):
    bucket = GcsBucket(shared_fake.url, shared_fake, storage_class="ARCHIVE")
    bucket.put("sample", b"")
    proxy.spoil(bucket.error(403), when=lambda request: request.path.endswith(bucket.name))
    connect().pipe_file(f"{bucket.name}/a", bytes(bucket.part_size + 1), mode="create")
    assert [r.query.get("uploadType") for r in proxy.requests if r.method == "POST"] == ["resumable"]


@only("gcs_resumable")
@pytest.mark.parametrize("status", [400, 503])
@pytest.mark.parametrize("is_json", [True, False])
def test_an_echoed_session_is_not_shown(proxy, fs, root, large, caplog, status, is_json):
    def echo(request, forward):
        text = f"Echo {request.query['upload_id']} in {request.target[-50:]} {quote(request.target)[-50:]}"
        return refusal(status, "", text)() if is_json else Response(status, text.encode())

    caplog.set_level(logging.DEBUG, "warmfs")
    proxy.spoil(echo, method="PUT")
    with pytest.raises(OSError, match="Echo") as caught:
        fs.pipe(f"{root}/a", large)
    assert proxy.requests[-1].query["upload_id"] not in shown(caught, caplog)


@pytest.mark.parametrize("status", [200, 401, 403])
def test_an_echoed_token_is_not_shown(proxy, connect, root, caplog, status):
    error = {"code": 403, "message": f"Echo {TOKEN} in Bearer {TOKEN}"}
    caplog.set_level(logging.DEBUG, "warmfs")
    proxy.spoil(document({"error": error}, status))
    with pytest.raises(PermissionError, match="Echo") as caught:
        connect(token=TOKEN).pipe(f"{root}/a", b"")
    assert "hush" not in shown(caught, caplog)


def test_what_the_token_service_echoes_is_not_shown(proxy, connect, root, caplog):
    user = {"client_id": "id", "client_secret": "hush", "refresh_token": "hush", "token_uri": proxy.url}
    proxy.spoil(lambda request, _: Response(400, b"Echo " + request.body))
    with pytest.raises(PermissionError, match="Echo") as caught:
        connect(token=user).cat(f"{root}/a")
    assert "hush" not in shown(caught, caplog)


@pytest.mark.parametrize("body", [b"[]", b"welcome", b'{"access_token": 5}'])
def test_a_token_service_that_grants_nonsense(proxy, connect, root, body):
    user = {"client_id": "id", "client_secret": "hush", "refresh_token": "hush", "token_uri": proxy.url}
    proxy.spoil(lambda *_: Response(200, body))
    with pytest.raises(CredentialsError):
        connect(token=user).cat(f"{root}/a")


def test_a_token_loses_its_line_end_and_one_of_two_lines_is_refused_unshown(proxy, connect, root, caplog):
    proxy.spoil(faults.without_headers("authorization"))
    connect(token=Credentials(TOKEN + "\n")).pipe(f"{root}/a", b"")
    assert proxy.requests[0].headers["authorization"] == f"Bearer {TOKEN}"
    with pytest.raises(CredentialsError) as caught:
        connect(token=Credentials(f"Warning\n{TOKEN}")).cat(f"{root}/a")
    assert "hush" not in shown(caught, caplog)


def test_a_listing_of_uploads_that_repeats_a_page_is_refused(proxy, fs, root):
    more = "<IsTruncated>true</IsTruncated><NextKeyMarker>a</NextKeyMarker>"
    page = f"<ListMultipartUploadsResult>{more}</ListMultipartUploadsResult>".encode()
    proxy.spoil(lambda *_: Response(200, page), query="uploads")
    with pytest.raises(OSError, match="repeats a page"):
        run(fs.client._session.store.pending_uploads(f"{root}/"))
    assert [r.query.get("key-marker") for r in proxy.requests if "uploads" in r.query] == [None, "a"]
