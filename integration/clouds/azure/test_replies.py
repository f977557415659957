"""Lost, stalled and indiscreet replies, and names at the service's limits."""

import errno
import logging
import threading
import time
import traceback
from urllib.parse import quote, unquote
from xml.sax.saxutils import escape

import pytest
from azure.core.credentials import AccessToken

from integration.buckets import new_name
from integration.clouds.azure.test_access import sas_for
from integration.clouds.azure.test_blobs import is_copy, with_headers
from integration.clouds.conftest import key_of
from tests.helpers import WAIT
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from tools.isolation import ACCOUNT
from warmfs.runtime import background
from warmfs.runtime.loop import run
from warmfs.stores.base import IfAbsent, WriteSpec


def is_poll(request):
    return request.method == "HEAD" and request.path.endswith("/b")


def shown(caught, caplog):
    return "".join(traceback.format_exception(caught.value)) + caplog.text


def test_an_earlier_copy_of_the_same_name_is_not_taken_for_one_whose_reply_was_lost(proxy, fs, root):
    fs.pipe(f"{root}/a", b"old")
    fs.cp(f"{root}/a", f"{root}/b")
    fs.pipe(f"{root}/a", b"new")

    def just_now(request, forward):
        reply = forward(request)
        reply.headers["last-modified"] = "Fri, 01 Jan 2100 00:00:00 GMT"
        return reply

    proxy.spoil(faults.hang_up, when=is_copy, times=1)
    proxy.spoil(just_now, when=is_poll)
    fs.mv(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/*") == {f"{root}/b": b"new"}


def test_a_create_only_copy_knows_itself_whatever_the_clocks_say(proxy, fs, root, monkeypatch):
    fs.pipe(f"{root}/a", b"data", metadata={"run": "1"})
    proxy.spoil(faults.lose_reply, when=is_copy, times=1)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 60)
    store = fs.client._session.store
    assert run(store.copy(run(store.stat(f"{root}/a")), WriteSpec(f"{root}/b", IfAbsent())))
    assert (fs.cat(f"{root}/b"), fs.metadata(f"{root}/b")) == (b"data", {"run": "1"})


def test_a_create_only_copy_does_not_take_a_rivals_for_its_own(proxy, fs, direct, root):
    fs.pipe(f"{root}/a", b"data")
    proxy.spoil(lambda *_: direct.cp(f"{root}/a", f"{root}/b"), when=is_copy, times=1)
    store = fs.client._session.store
    with pytest.raises(FileExistsError):
        run(store.copy(run(store.stat(f"{root}/a")), WriteSpec(f"{root}/b", IfAbsent())))


def test_ctrl_c_does_not_wait_for_a_pending_copy_to_be_cleared(proxy, fs, clock, root, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    fs.pipe(f"{root}/a", b"data")
    returned = threading.Event()
    proxy.spoil(with_headers(copy_status="pending"), when=lambda r: is_copy(r) or is_poll(r))
    proxy.spoil(lambda request, forward: returned.wait(WAIT) and forward(request), query="copyid")
    monkeypatch.setattr(clock, "sleep", interrupt)
    monkeypatch.setattr(background, "_CLEAN_UP_SECONDS", 0)
    store = fs.client._session.store
    with pytest.raises(KeyboardInterrupt):
        run(store.copy(run(store.stat(f"{root}/a")), WriteSpec(f"{root}/b")))
    assert "DELETE" not in proxy.methods()
    returned.set()
    background.wait_for_clean_ups()
    assert fs.ls(root) == [f"{root}/a"]


def test_a_source_that_the_service_may_not_copy_is_relayed(proxy, fs, root):
    fs.pipe(f"{root}/a", b"data")
    proxy.spoil(faults.error(403, "CannotVerifyCopySource"), when=is_copy)
    fs.mv(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/*") == {f"{root}/b": b"data"}


def test_a_pending_copy_whose_reply_was_lost_is_waited_for(proxy, fs, clock, root):
    fs.pipe(f"{root}/a", b"data")
    proxy.spoil(faults.lose_reply, when=is_copy, times=1)
    proxy.spoil(with_headers(copy_status="pending"), when=lambda r: is_poll(r) and clock.now_seconds() < 2)
    proxy.spoil(
        faults.error(409, "PendingCopyOperation"), when=lambda r: is_copy(r) and clock.now_seconds() < 2
    )
    fs.mv(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/*") == {f"{root}/b": b"data"}


def test_a_rivals_blob_is_not_taken_for_the_end_of_a_pending_copy(proxy, fs, bucket, root):
    fs.pipe(f"{root}/a", b"data")
    proxy.spoil(with_headers(copy_status="pending"), when=is_copy, times=1)
    proxy.spoil(
        lambda *_: bucket.put(key_of(f"{root}/b"), b"rival"),
        when=lambda request: is_poll(request) and any(map(is_copy, proxy.requests)),
        times=1,
    )
    fs.mv(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/*") == {f"{root}/b": b"data"}


@pytest.mark.parametrize("is_moving", [True, False])
def test_a_pending_copy_is_given_up_only_if_it_stands_still(proxy, fs, clock, root, is_moving):
    def poll(request, forward):
        clock.sleep(1500)
        done = int(clock.now_seconds()) * is_moving
        return with_headers(copy_status="pending", copy_progress=f"{done}/99999")(request, forward)

    fs.pipe(f"{root}/a", b"data")
    proxy.spoil(with_headers(copy_status="pending"), when=is_copy)
    proxy.spoil(poll, when=is_poll, times=8)
    if is_moving:
        fs.mv(f"{root}/a", f"{root}/b")
    else:
        with pytest.raises(TimeoutError, match="no further"):
            fs.mv(f"{root}/a", f"{root}/b")
    assert fs.ls(root) == [f"{root}/{'b' if is_moving else 'a'}"]


@pytest.mark.parametrize("names", ["a", "abc"])
def test_a_move_succeeds_though_the_reply_to_its_conditional_delete_is_lost(proxy, fs, root, names):
    fs.pipe({f"{root}/d/{name}": b"data" for name in names})
    proxy.spoil(faults.lose_reply, when=lambda request: request.method in ("DELETE", "POST"), times=1)
    fs.mv(f"{root}/d", f"{root}/e", recursive=True)
    assert fs.find(root) == [f"{root}/e/{name}" for name in names]


def test_a_container_is_made_and_removed_though_the_replies_are_lost(proxy, fs):
    name = new_name()
    for method in ("PUT", "DELETE"):
        proxy.spoil(faults.lose_reply, method=method, times=1)
    fs.mkdir(name)
    assert fs.isdir(name)
    fs.rmdir(name)
    assert not fs.exists(name)


def test_a_container_whose_listing_goes_in_circles_stays(proxy, fs, bucket):
    proxy.spoil(lambda *_: Response(200, bucket.empty_page("same")), method="GET", times=20)
    with pytest.raises(OSError, match="page token"):
        run(fs.client._session.store._remove_bucket(new_name()))


def test_appending_nothing_to_an_append_blob_sends_no_empty_block(proxy, fs, bucket, root):
    blob = bucket.client.get_blob_client(key_of(f"{root}/log"))
    blob.create_append_blob()
    blob.append_block(b"data")
    fs.open(f"{root}/log", "ab").close()
    assert (fs.cat(f"{root}/log"), "PUT" in proxy.methods()) == (b"data", False)


def test_a_source_whose_address_is_too_long_for_a_header_is_relayed(proxy, fs, root):
    fs.pipe(path := f"{root}/{'日' * 300}", b"data")
    proxy.spoil(faults.error(400, "InvalidHeaderValue"), when=is_copy)
    fs.mv(path, f"{root}/b")
    assert fs.cat(f"{root}/*") == {f"{root}/b": b"data"}


@pytest.mark.parametrize("key", ["é" * 1025, "/".join("a" * 255)])
def test_a_name_past_the_limits_is_refused_at_once(proxy, fs, bucket, key):
    run(fs.client._session.store.check_writable(f"{bucket.name}/{key[2:] if '/' in key else key[1:]}"))
    with pytest.raises(OSError, match="254 segments") as caught:
        fs.open(f"{bucket.name}/{key}", "wb")
    assert (caught.value.errno, "PUT" in proxy.methods()) == (errno.ENAMETOOLONG, False)


@pytest.mark.parametrize("status", [200, 403, 503, "failed copy"])
def test_an_echoed_signature_is_not_shown(proxy, connect, direct, bucket, root, caplog, status):
    sas = sas_for(bucket)
    signature = unquote(sas.partition("sig=")[2].partition("&")[0])
    text = f"Echo ?sig={quote(signature)}&a %26sig%3D{quote(quote(signature))}"
    error = f"<Error><Code>Refused</Code><Message>{escape(text)} {signature}</Message></Error>"
    direct.pipe(f"{root}/a", b"data")
    caplog.set_level(logging.DEBUG, "warmfs")
    failed = with_headers(copy_status="failed", copy_status_description=text)
    proxy.spoil(
        failed if status == "failed copy" else lambda *_: Response(status, error.encode()), when=is_copy
    )
    fs = connect(connection_string=f"BlobEndpoint={proxy.url}/{ACCOUNT}", sas_token=sas)
    with pytest.raises(OSError, match="Echo") as caught:
        fs.cp(f"{root}/a", f"{root}/b")
    assert max(signature.replace("/", "+").strip("=").split("+"), key=len) not in shown(caught, caplog)


@pytest.fixture
def sign_in(proxy, connect, monkeypatch):
    """As a service principal whose credential, like the real one, holds on to the token that it got."""

    def sign_in(grant):
        class Credential:
            def __init__(self, *principal):
                self.token = None

            def get_token(self, scope):
                self.token = self.token or AccessToken(grant(), time.time() + 3600)
                return self.token

        monkeypatch.setattr("azure.identity.ClientSecretCredential", Credential)
        monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
        principal = {"tenant_id": "tenant", "client_id": "client", "client_secret": "hush-hush"}
        return connect(connection_string=None, account_host=f"{proxy.url}/{ACCOUNT}", **principal)

    return sign_in


def test_a_rejected_token_is_not_taken_again_from_the_librarys_cache(proxy, sign_in):
    proxy.spoil(lambda request, _: Response(401 if "revoked" in request.headers["authorization"] else 201))
    sign_in(iter(["revoked", "fresh"]).__next__).pipe("container/a", b"")
    assert [request.headers["authorization"] for request in proxy.requests] == [
        "Bearer revoked",
        "Bearer fresh",
    ]


def test_what_the_token_service_echoes_is_not_shown(bucket, sign_in, caplog):
    def refuse():
        raise ValueError("Echo " + "-".join(["hush"] * 2))

    with pytest.raises(PermissionError, match="Echo") as caught:
        sign_in(refuse).cat("container/a")
    assert "hush-hush" not in shown(caught, caplog)


def test_a_sign_in_page_does_not_pass_for_a_write(proxy, fs, root):
    proxy.spoil(lambda *_: Response(200, b"<html>Sign in</html>"), method="PUT")
    with pytest.raises(OSError, match="is a web page"):
        fs.pipe_file(f"{root}/a", b"data")
