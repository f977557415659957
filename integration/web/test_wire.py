"""What servers, proxies and gateways do below the level of a well-formed reply."""

import contextlib
import socket
import ssl
import threading

import pytest

import warmfs
from integration.transport.peers import (
    CHUNKED,
    OK,
    WAIT,
    Server,
    always,
    endlessly,
    hear,
    hear_out,
    reset_at_close,
    saying,
    tunnel_to,
)
from tests.helpers import MIB, random_bytes
from warmfs import engine
from warmfs.transport import interface

ABC = b'HTTP/1.1 206 \r\nETag: "1"\r\nContent-Range: bytes 0-2/3\r\nContent-Length: 3\r\n\r\nabc'

with_and_without_tls = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
each_way_to_read = pytest.mark.parametrize("how", ["cat", "open", "get"])


@pytest.fixture(params=["native", "requests"])
def transport(request):
    if request.param == "native" and not engine.IS_USED:
        pytest.skip("the engine is missing or turned off")
    return request.param


@pytest.fixture
def connect(connect, transport):
    return lambda **options: connect(transport=transport, **options)


@pytest.fixture
def serve(certificates, monkeypatch):
    """`serve(talk)` is the URL of a server that calls `talk(socket)` for each connection."""
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates[0]))
    servers = []

    def serve(talk, tls=False):
        servers.append(server := Server(talk, certificates[1] if tls else None))
        return f"{server.scheme}://127.0.0.1:{server.port}"

    yield serve
    for server in servers:
        server.stop()


@with_and_without_tls
@pytest.mark.parametrize("hangs_up", [True, False])
def test_a_refusal_is_heard_in_mid_upload(serve, transport, clock, certificates, tls, hangs_up):
    body, over = b"<Error><Code>AccessDenied</Code></Error>", threading.Event()

    def refuse(sock):
        saying(b"HTTP/1.1 403 \r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))(sock)
        hangs_up or over.wait()

    options = {"endpoint_url": serve(refuse, tls), "client_kwargs": {"verify": str(certificates[0])}}
    fs = warmfs.filesystem(
        "s3", transport=transport, clock=clock, part_size=64 * MIB, skip_instance_cache=True, **options
    )
    try:
        for _ in range(2):
            with pytest.raises(PermissionError, match="AccessDenied"):
                fs.pipe("bucket/a", bytes(7 * MIB))
    finally:
        over.set()
    assert fs.stats().retries == 0


@with_and_without_tls
def test_a_reset_is_not_the_end_of_a_body_without_a_length(serve, fs, tls):
    data = random_bytes(16 * MIB)
    sizes = [len(data), len(data) - 1]

    def talk(sock):
        # More than the sockets hold, so the client is well into the body by the time that this has gone.
        saying(OK + b"\r\n" + data[: sizes.pop()])(sock)
        if sizes:
            reset_at_close(sock)

    assert fs.cat(serve(talk, tls) + "/a") == data


@pytest.mark.parametrize(
    "reply",
    [
        CHUNKED + b"00000003\r\nabc\r\n000",
        CHUNKED + b"3\r\nabc\r\n-5\r\nabcde\r\n0\r\n\r\n",
        CHUNKED + b"3\r\nabc--2\r\nde\r\n0\r\n\r\n",
        CHUNKED + b"5\r\nabc",
        CHUNKED.replace(b"chunked", b"gzip, chunked") + b"3\r\nabc\r\n0\r\n\r\n",
    ],
    ids=["cut in a size", "negative", "overlong", "cut in a chunk", "compressed"],
)
def test_bad_chunks_are_no_file(serve, fs, reply):
    with pytest.raises(ConnectionError, match=r"(?i)chunk|coding|hung up|cut short"):
        fs.cat(serve(saying(reply)) + "/a")


@pytest.mark.parametrize(("status", "connections"), [(b"404", 1), (b"412", 2)])
def test_a_connection_is_not_used_again_after_a_failed_condition(serve, fs, status, connections):
    """MinIO closes it without saying so, and a write that met that close would have an unknown outcome."""
    sockets, replies = [], iter([b"HTTP/1.1 %s \r\nContent-Length: 0\r\n\r\n" % status])

    def talk(sock):
        sockets.append(sock)
        while hear(sock):
            sock.sendall(next(replies, ABC))

    url = serve(talk) + "/a"
    with contextlib.suppress(FileNotFoundError):
        fs.cat_file(url)
    assert (fs.cat_file(url), len(sockets)) == (b"abc", connections)


def test_a_connection_outlives_extensions_and_trailers(serve, fs):
    sockets = []

    def talk(sock):
        sockets.append(sock)
        while True:
            saying(CHUNKED + b"3;a=b\r\nabc\r\n0A \r\n0123456789\r\n0\r\nDigest: x\r\n\r\n")(sock)

    url = serve(talk) + "/a"
    assert [fs.cat(url), fs.cat(url), len(sockets)] == [b"abc0123456789"] * 2 + [1]


@pytest.mark.parametrize(("longest_rest", "retries"), [(3600, 1), (-1, 0)])
def test_connections_that_a_gateway_has_forgotten(serve, fs, transport, monkeypatch, longest_rest, retries):
    if transport == "native" and longest_rest < 0:
        pytest.skip("the engine's longest rest cannot be changed from here")
    together = threading.Barrier(4)

    def talk(sock):
        if b"/last" not in hear(sock):
            together.wait()
        sock.sendall(ABC)
        hear(sock)
        reset_at_close(sock)

    url = serve(talk)
    fs.cat([f"{url}/{number}" for number in range(4)])
    monkeypatch.setattr(interface, "MAX_IDLE_SECONDS", longest_rest)
    assert (fs.cat(url + "/last"), fs.stats().retries) == (b"abc", retries)


@with_and_without_tls
def test_the_named_certificates_vouch_for_a_proxy_too(serve, connect, tls):
    origin = serve(saying(ABC), tls)

    talk = tunnel_to(int(origin.rpartition(":")[2]), []) if tls else saying(ABC)
    assert connect(proxy=serve(talk, tls=True)).cat(origin + "/a") == b"abc"


@pytest.mark.parametrize("trouble", ["cannot connect", "is hung up on"])
def test_a_hedge_in_trouble_leaves_the_first_request_to_win(serve, connect, clock, certificates, trouble):
    hedged, sockets = threading.Event(), []

    def talk(sock):
        sockets.append(sock)
        if len(sockets) == 1:
            with context.wrap_socket(sock, True) as secured:
                hear(secured)
                clock.sleep(60)
                hedged.wait(WAIT)
                secured.sendall(ABC)
            return
        if trouble == "cannot connect":  # Its handshake is never answered.
            hedged.set()
            hear_out(sock)
            return
        with context.wrap_socket(sock, True) as secured:
            hear(secured)
            secured.shutdown(socket.SHUT_WR)
            hear_out(secured)  # The client has then seen the hang-up.
        hedged.set()

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates[1])
    url, fs = serve(talk).replace("http:", "https:"), connect(hedge_reads=True)
    assert fs.cat(url + "/a") == b"abc"
    assert (fs.stats().hedges, fs.stats().retries) == (1, 0)


def test_a_header_that_cannot_be_sent_takes_no_secret_into_the_error(serve, connect):
    with pytest.raises(ValueError, match=r"(?i)header") as caught:
        connect(headers={"Authorization": "hush", "X-Key": "hush\u20ac"}).cat(serve(hear) + "/a")
    assert "hush" not in repr((caught.value, caught.value.__context__))


def read_by(how, fs, url, folder):
    if how == "cat":
        fs.cat(url)
    elif how == "get":
        fs.get(url, str(folder / "a"))
    else:
        with fs.open(url) as file:
            file.read()


@each_way_to_read
def test_endless_interim_replies_are_an_error(serve, fs, tmp_path, how):
    url = serve(endlessly(b"", b"HTTP/1.1 100 Continue\r\n\r\n")) + "/a"
    with pytest.raises(OSError, match=r"head|interim"):
        read_by(how, fs, url, tmp_path)


def test_interim_replies_are_counted_since_they_may_trickle(serve, fs):
    url = serve(always(b"HTTP/1.1 100 Continue\r\n\r\n" * 200 + ABC)) + "/a"
    with pytest.raises(OSError, match="too many interim replies"):
        fs.cat(url)


@each_way_to_read
@pytest.mark.parametrize("total", [10**20, 10**12])
def test_an_absurd_total_is_an_error(serve, transport, clock, tmp_path, how, total):
    heard, fs = [], warmfs.filesystem("http", transport=transport, clock=clock, skip_instance_cache=True)
    url = serve(always(ABC.replace(b"/3", b"/%d" % total), heard)) + "/a"
    with pytest.raises(OSError, match=r"absurd size|fit in memory|another range"):
        read_by(how, fs, url, tmp_path)
    assert len(heard) < 1000
    assert not list(tmp_path.iterdir())
