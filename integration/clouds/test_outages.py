"""Trouble that lasts: outages, throttling, trickles, and hosts that were never right."""

import errno
import re
import socket
import socketserver
import ssl
import threading

import pytest

import warmfs
from integration.clouds.conftest import only, only_moto
from integration.clouds.test_faults import asked_range
from tests.helpers import WAIT, random_bytes
from tools import fault_proxy as faults
from tools.fault_proxy import FaultProxy, Response
from warmfs.transport import transport

DATA = random_bytes(100_000)

each_cloud = only("minio", "gcs", "azurite")


class OwnTime(threading.local):
    """A clock that each thread moves for itself alone, as if all had slept side by side."""

    seconds = 0.0

    def now_seconds(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


@each_cloud
def test_a_minutes_outage_in_the_middle_of_an_upload(proxy, connect, clock, direct, root, large):
    proxy.spoil(lambda request, forward: forward(request), times=2)
    proxy.spoil(faults.unanswered("reset"), when=lambda _: clock.now_seconds() < 60)
    connect(max_concurrency=1).pipe(f"{root}/a", large)
    assert (direct.cat(f"{root}/a"), clock.now_seconds() >= 60) == (large, True)


@each_cloud
@pytest.mark.parametrize(("seconds", "warnings"), [(2, [0]), (75, [2, 3])])
def test_a_long_outage_is_logged_now_and_then(proxy, connect, clock, direct, root, caplog, seconds, warnings):
    direct.pipe(f"{root}/a", DATA)
    (fs := connect()).info(f"{root}/a")
    proxy.spoil(faults.hang_up, when=lambda _: clock.now_seconds() < seconds)
    with caplog.at_level("DEBUG", "warmfs"):
        assert fs.cat(f"{root}/a") == DATA
    logged = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert len(logged) in warnings
    assert all(f"{root}/a" in each and "Still waiting" in each for each in logged)
    assert re.search(r"GET \S+a\S* bytes=0-\d*: 20[06] after \d+ ms", caplog.text)


@each_cloud
def test_a_call_for_many_objects_sits_out_a_long_outage_once(proxy, connect, direct, root):
    direct.pipe(content := {f"{root}/{index}": b"x" for index in range(30)})
    fs = connect(max_concurrency=2, clock=OwnTime())
    fs.info(f"{root}/0")
    proxy.spoil(faults.hang_up)
    with pytest.raises(ConnectionError, match=r"GET failed \d+ times in"):
        fs.cat_ranges(list(content), 0, 1, on_error="raise")
    assert len(proxy.requests) < 2 * 30

    proxy.requests.clear()
    assert all(isinstance(each, ConnectionError) for each in fs.cat_ranges(list(content), 0, 1))
    assert len(proxy.requests) < 2 * 30 + len(content)


@only_moto
@pytest.mark.parametrize("status", [429, 503])
def test_throttling_lowers_concurrency_until_it_ends(proxy, connect, bucket, status):
    fs = connect(max_concurrency=16, clock=OwnTime(), cache_bytes=0)
    names = [f"{bucket.name}/{index}" for index in range(200)]
    together, waiting, crowds = threading.Barrier(16), set(), []

    def serve(*_):
        return Response(200, b"x", {"etag": '"1"'})

    def refuse_slowly(request, forward):
        if request.path.endswith("-again"):  # Others are stragglers from the call before.
            waiting.add(id(request))
            crowds.append(len(waiting))
            threading.Event().wait(0.002)
            waiting.remove(id(request))
        return faults.error(status, "SlowDown")(request, forward)

    def all_at_once(*_):
        together.wait(WAIT)
        return serve()

    proxy.spoil(faults.error(status, "SlowDown"))
    with pytest.raises(OSError, match="SlowDown"):
        fs.cat_ranges(names, 0, 1, on_error="raise")
    proxy.reset()
    proxy.spoil(refuse_slowly)
    with pytest.raises(OSError, match="SlowDown"):
        fs.cat_ranges([f"{name}-again" for name in names], 0, 1, on_error="raise")
    # As the call fails, the server may still be at a request that the client has abandoned.
    assert len(crowds) >= 32
    assert max(crowds[: len(crowds) // 2]) <= 2
    proxy.wait_until_idle()

    proxy.reset()
    proxy.spoil(serve)
    fs.cat_ranges(names, 0, 1, on_error="raise")
    proxy.reset()
    proxy.spoil(all_at_once)
    assert fs.cat_ranges(names[:16], 0, 1, on_error="raise") == [b"x"] * 16
    assert proxy.most_in_flight == 16


@only("gcs")
def test_a_body_that_only_ever_trickles_ends_in_an_error(proxy, fs, direct, root, monkeypatch):
    direct.pipe(f"{root}/a", DATA)
    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.1)
    proxy.spoil(faults.cut_after(0, "trickle"), when=asked_range)
    with pytest.raises(TimeoutError, match=r"GET failed \d+ times"):
        fs.cat(f"{root}/a")


@pytest.mark.parametrize("url", ["s3://bucket/a", "gs://bucket/a", "az://container/a", "https://{}/a"])
@pytest.mark.parametrize("host", ["mistyped.invalid", "two..dots.invalid"])
def test_a_mistyped_host_fails_within_seconds(monkeypatch, clock, url, host):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    options = {
        "s3": {"endpoint_url": host},
        "gs": {"endpoint_url": host, "token": "anon"},
        "az": {"account_host": host, "account_name": "account", "anon": True},
    }.get(url[:2], {})
    with pytest.raises((OSError, ValueError), match=host) as caught:
        warmfs.open(url.format(host), clock=clock, **options)
    assert clock.now_seconds() < 2
    assert getattr(caught.value, "errno", None) != errno.ENOENT


def test_tls_goes_through_a_proxys_tunnel(certificates, monkeypatch):
    asked = []

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            asked.extend(iter(self.rfile.readline, b"\r\n"))
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            server.finish_request(tls.wrap_socket(self.connection, server_side=True), self.client_address)

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificates[1])
    server = FaultProxy(lambda _: Response(200, DATA, {"etag": '"1"', "connection": "close"}))
    with server, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as tunnel:
        tunnel.daemon_threads, tunnel.block_on_close = True, False
        threading.Thread(target=tunnel.handle_request, daemon=True).start()
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{tunnel.server_address[1]}")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates[0]))
        fs = warmfs.filesystem("https", skip_instance_cache=True)
        assert fs.cat("https://127.0.0.1:1/a%7Eb?sig=secret") == DATA
    assert asked[0].startswith(b"CONNECT 127.0.0.1:1 ")
    assert b"secret" not in b"".join(asked)
    assert server.requests[0].target == "/a%7Eb?sig=secret"
