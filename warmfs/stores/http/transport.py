"""One HTTP exchange: pooled connections, time-outs, and bodies that are never copied or decoded.

Requests go through the adapter of `requests`, not a `Session`, which would cost twice the CPU, collapse
dot segments, follow redirects, and let `.netrc` replace a signature.
"""

import errno
import http.client
import io
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self
from urllib.parse import urlsplit

import requests
import urllib3

from warmfs import forks
from warmfs.cancellation import CHECK_SECONDS, raise_if_cancelled
from warmfs.options import KIB, MIB, Options
from warmfs.stats import Stats
from warmfs.stores.http.connections import Adapter, Exchange, Response, exchange
from warmfs.stores.http.network import Network
from warmfs.stores.http.pace import Pace
from warmfs.stores.http.retries import Record, Retries, Transient
from warmfs.stores.http.slots import Slots

CONNECT_SECONDS = 5.0
SILENCE_SECONDS = 30.0
SLOW_OPERATION_SECONDS = 600.0  # Copying and completing may stay silent for minutes.
MAX_REPLY_BYTES = 32 * MIB
_SEND_BYTES = 512 * KIB
_THROTTLING = (429, 503)
_SMALL_BODY_BYTES = 16 * KIB  # Fits the socket buffer, so sending it never waits.

_NETWORK_ERRORS = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError)

Payload = memoryview | Sequence[memoryview]

# Finalizing an inherited pool could wait on a lock whose holder did not survive the fork.
_inherited_adapters: list[Adapter] = []


class Reply:
    """Holds a connection and a request slot until it is closed."""

    def __init__(self, response: requests.Response, release: Callable[[], None]) -> None:
        self._release = release
        self._is_closed = False
        self.status = response.status_code
        self.headers = response.headers
        self._raw = response.raw
        self._body = _socket_reader(response)
        self.pace = self._body.incoming.pace
        self._loaded: io.BytesIO | None = None

    @property
    def is_cut_short(self) -> bool:
        """Once the body has ended: whether its stated length was not reached."""
        return bool(self._body.length)

    @property
    def is_used_up(self) -> bool:
        """Whether all of a body of stated length has been read."""
        return self._body.length == 0 and self._loaded is None

    def give_up_slot(self) -> None:
        """For a reply that stays open while its holder does other things, which may need a slot."""
        self._release()

    def load(self) -> None:
        """Take in the body now, which leaves the server free to answer something else."""
        self._loaded = io.BytesIO(self.read_all())

    def read_some(self, target: memoryview) -> int:
        """Receive straight into `target`. 0 means that the body has ended, whole or not."""
        if self._loaded:
            return self._loaded.readinto(target)
        try:
            count = self._body.readinto(target)
        except _NETWORK_ERRORS as error:
            raise self._broken(error) from None
        if not count and (failure := self._body.incoming.failure):
            raise self._broken(failure)
        return count

    def read_all(self) -> bytes:
        """A small body, such as a listing or an error. Closes the reply."""
        with self:
            try:
                body = self._body.read(MAX_REPLY_BYTES + 1)
            except _NETWORK_ERRORS as error:
                raise self._broken(error) from None
            if failure := self._body.incoming.failure:
                raise self._broken(failure)
            if len(body) > MAX_REPLY_BYTES:
                raise Transient(f"the reply is larger than {MAX_REPLY_BYTES // MIB} MiB", attempts=1)
            if self.is_cut_short:
                self._raw.close()
                raise body_cut_short()
            return body

    def close(self) -> None:
        try:
            if self._is_closed:
                return
            self._is_closed = True
            if self._body.length == 0:
                self._body.close()
            elif self._body.length or not self._body.isclosed():
                self._raw.close()  # Unread bytes would be taken for the next reply.
            self._raw.release_conn()
        finally:
            self._release()

    def _broken(self, error: BaseException) -> Transient:
        self._raw.close()
        return _transient(self._body.incoming.failure or error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()  # An interrupt between two statements must not cost a slot for good.


def _socket_reader(response: requests.Response) -> Response:
    """The reply under urllib3's, whose own `readinto` copies and so halves the speed."""
    reader = response.raw._fp
    assert isinstance(reader, Response)
    return reader


class Transport:
    def __init__(self, network: Network, options: Options, stats: Stats) -> None:
        self._network = network
        self._verify = network.trusted()
        self._max_concurrency = options.max_concurrency
        self._clock = options.clock
        self._stats = stats
        self._proxies: dict[str, dict[str, str]] = {}  # By host, since reading the environment is slow.
        self._answering: set[str] = set()  # The hosts that have ever replied.
        self._record = Record()
        self._connect()
        forks.reset_in_children(self)

    def retries(self, action: str, url: str) -> Retries:
        return Retries(self._clock, self._stats, self._record, action, url)

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Payload | None = None,
        *,
        silence: float | None = None,
    ) -> Reply:
        """One attempt. `url` is sent exactly as given. Raises `Transient` if no reply comes."""
        request = requests.PreparedRequest()
        parts = urlsplit(url)
        request.method, request.url = method, f"{parts.scheme}://{parts.netloc}/"
        target = url[len(request.url) - 1 :].removeprefix("/")
        request.headers = requests.structures.CaseInsensitiveDict(headers)
        request.headers.setdefault("User-Agent", "warmfs")
        views = [body] if isinstance(body, memoryview) else body or []
        if body is not None:
            request.headers["Content-Length"] = str(sum(map(len, views)))
            request.body = _pieces(views)  # type: ignore[assignment]
        host, network = parts.netloc, self._network
        if host not in self._proxies:
            self._proxies[host] = network.proxies_for(url)
        usual = network.silence_seconds or SILENCE_SECONDS
        connecting = network.connect_seconds or CONNECT_SECONDS
        reply_silence = network.silence_seconds or silence or usual
        exchange.set(Exchange(target, connecting, Pace(usual, raise_if_cancelled), reply_silence))
        slots, ticket = self._slots, Slots.ticket()
        try:
            slots.acquire(ticket)
            raise_if_cancelled()
            self._stats.requests += 1
            proxies = self._proxies[host]
            response = self._adapter.send(request, stream=True, timeout=CHECK_SECONDS, proxies=proxies)
            self._answering.add(host)
            slots.note_answer(ticket, is_throttled=response.status_code in _THROTTLING)
            return Reply(response, lambda: slots.release(ticket))
        except BaseException as error:
            slots.release(ticket)
            if isinstance(error, _NETWORK_ERRORS):
                raise _transient(error, host, host in self._answering) from None
            raise

    def after_fork(self) -> None:
        _inherited_adapters.append(self._adapter)
        self._connect()

    def _connect(self) -> None:
        self._adapter = Adapter(self._max_concurrency, self._verify)
        self._slots = Slots(self._max_concurrency)


def _pieces(views: Sequence[memoryview]) -> Iterator[memoryview]:
    for view in views:
        for start in range(0, len(view), _SEND_BYTES):
            # A server may act, late, on a body that is all but whole.
            if len(view) - start > _SMALL_BODY_BYTES:
                raise_if_cancelled()
            yield view[start : start + _SEND_BYTES]


def body_cut_short() -> Transient:
    return Transient("the reply was cut short", kind=ConnectionError, code=errno.ECONNRESET)


def _transient(error: BaseException, host: str = "", has_answered: bool = True) -> Transient:
    """Only the innermost cause is quoted: the outer ones repeat the URL, which may be signed."""
    chain = [error]
    while inner := _wrapped_by(chain[-1]):
        chain.append(inner)
    root = chain[-1]
    # These quote what was sent or received.
    is_raw = type(root) in (http.client.BadStatusLine, http.client.InvalidURL, http.client.UnknownProtocol)
    cause = type(root).__name__ + ("" if is_raw else f": {root}") + (f" from {host}" if host else "")
    if isinstance(root, ssl.SSLCertVerificationError | FileNotFoundError):
        advice = "name the right certificates in REQUESTS_CA_BUNDLE or, for S3, AWS_CA_BUNDLE"
        return Transient(f"{cause}; {advice}", kind=ConnectionError, code=errno.ECONNABORTED, attempts=1)
    timed_out = isinstance(root, TimeoutError)
    kind, code = (TimeoutError, errno.ETIMEDOUT) if timed_out else (ConnectionError, errno.ECONNABORTED)
    never_connected = (urllib3.exceptions.ConnectTimeoutError, ssl.SSLError, urllib3.exceptions.ProxyError)
    if any(isinstance(link, urllib3.exceptions.LocationValueError) for link in chain):
        return Transient(f"{host!r} cannot be the name of a host", code=errno.EINVAL, attempts=1)
    speaks_no_http = type(root) is http.client.BadStatusLine
    if not has_answered and (speaks_no_http or any(isinstance(link, never_connected) for link in chain)):
        # More likely a mistyped endpoint than an outage.
        advice = "check the endpoint's scheme, host and port"
        return Transient(f"{cause}; {advice}", kind=kind, code=code, attempts=2 if timed_out else 4)
    return Transient(cause, kind=kind, code=code)


def _wrapped_by(error: BaseException) -> BaseException | None:
    """requests and urllib3 keep what they wrap in one of three places."""
    candidates = (error.__cause__, getattr(error, "reason", None), *error.args)
    return next((inner for inner in candidates if isinstance(inner, BaseException)), None)
