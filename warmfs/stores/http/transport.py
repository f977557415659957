"""One HTTP exchange: pooled connections, time-outs, and bodies that are never copied or decoded.

Requests go through the adapter of `requests`, not a `Session`, which would cost twice the CPU, collapse
dot segments, follow redirects, and let `.netrc` replace a signature.
"""

import errno
import http.client
import io
import os
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from warmfs import forks
from warmfs.cancellation import raise_if_cancelled
from warmfs.options import KIB, MIB, Options
from warmfs.stats import Stats
from warmfs.stores.http.network import Network
from warmfs.stores.http.retries import Retries, Transient
from warmfs.stores.http.slots import Slots

CONNECT_SECONDS = 5.0
SILENCE_SECONDS = 30.0
SLOW_OPERATION_SECONDS = 600.0  # Copying and completing may stay silent for minutes.
MAX_REPLY_BYTES = 32 * MIB
_SEND_BYTES = 512 * KIB  # A socket's time-out covers a whole send, so a slow link needs small ones.
_SMALL_BODY_BYTES = 16 * KIB  # Fits the socket buffer, so sending it never waits.

_NETWORK_ERRORS = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError)

Payload = memoryview | Sequence[memoryview]

# Finalizing an inherited pool could wait on a lock whose holder did not survive the fork.
_inherited_adapters: list[HTTPAdapter] = []


class Reply:
    """Holds a connection and a request slot until it is closed."""

    def __init__(self, response: requests.Response, release: Callable[[], None]) -> None:
        self._release = release
        self._is_closed = False
        self.status = response.status_code
        self.headers = response.headers
        self._raw = response.raw
        self._body = _socket_reader(response)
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
        """Receive straight into `target`. Short or 0 means that the body has ended, whole or not."""
        try:
            return (self._loaded or self._body).readinto(target)
        except _NETWORK_ERRORS as error:
            self._raw.close()
            raise _transient(error) from None

    def read_all(self) -> bytes:
        """A small body, such as a listing or an error. Closes the reply."""
        with self:
            try:
                body = self._body.read(MAX_REPLY_BYTES + 1)
            except _NETWORK_ERRORS as error:
                self._raw.close()
                raise _transient(error) from None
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()  # An interrupt between two statements must not cost a slot for good.


def _socket_reader(response: requests.Response) -> http.client.HTTPResponse:
    """The reply under urllib3's, whose own `readinto` copies and so halves the speed."""
    reader = response.raw._fp
    assert isinstance(reader, http.client.HTTPResponse)
    return reader


class _Adapter(HTTPAdapter):
    """Loads the trusted certificates once, not for each of dozens of connections."""

    def __init__(self, connections: int, verify: bool | str) -> None:
        super().__init__(pool_connections=64, pool_maxsize=connections)
        self._verify = verify
        self._context: ssl.SSLContext | None = None

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, bool(self._verify), cert)
        if host["scheme"] == "https" and self._verify:
            if self._context is None:
                trusted = requests.utils.DEFAULT_CA_BUNDLE_PATH if self._verify is True else self._verify
                context = urllib3.util.create_urllib3_context()
                context.load_verify_locations(**{"capath" if os.path.isdir(trusted) else "cafile": trusted})
                self._context = context
            pool["ssl_context"] = self._context
        return host, pool

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        pass


class Transport:
    def __init__(self, network: Network, options: Options, stats: Stats) -> None:
        self._network = network
        self._verify = network.trusted()
        self._max_concurrency = options.max_concurrency
        self._clock = options.clock
        self._stats = stats
        self._proxies: dict[str, dict[str, str]] = {}  # By host, since reading the environment is slow.
        self._answering: set[str] = set()  # The hosts that have ever replied.
        self._connect()
        forks.reset_in_children(self)

    def retries(self, action: str, url: str) -> Retries:
        return Retries(self._clock, self._stats, action, url)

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
        request.method, request.url = method, url
        request.headers = requests.structures.CaseInsensitiveDict(headers)
        request.headers.setdefault("User-Agent", "warmfs")
        views = [body] if isinstance(body, memoryview) else body or []
        size = sum(map(len, views))
        if body is not None:
            request.headers["Content-Length"] = str(size)
            request.body = _pieces(views)  # type: ignore[assignment]
        host, network = urlsplit(url).netloc, self._network
        if host not in self._proxies:
            self._proxies[host] = network.proxies_for(url)
        usual = network.silence_seconds or SILENCE_SECONDS
        # urllib3 sends the body under the time-out for connecting.
        connecting = usual if size > _SMALL_BODY_BYTES else network.connect_seconds or CONNECT_SECONDS
        timeout = connecting, max(silence or 0, usual)
        slots, ticket = self._slots, Slots.ticket()
        try:
            slots.acquire(ticket)
            raise_if_cancelled()
            self._stats.requests += 1
            response = self._adapter.send(request, stream=True, timeout=timeout, proxies=self._proxies[host])
            self._answering.add(host)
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
        self._adapter = _Adapter(self._max_concurrency, self._verify)
        self._slots = Slots(self._max_concurrency)


def _pieces(views: Sequence[memoryview]) -> Iterator[memoryview]:
    for view in views:
        for start in range(0, len(view), _SEND_BYTES):
            if (
                len(view) - start > _SMALL_BODY_BYTES
            ):  # A server may act, late, on a body that is all but whole.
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
    cause = f"{type(root).__name__}: {root}" + (f" from {host}" if host else "")
    if isinstance(root, ssl.SSLCertVerificationError | FileNotFoundError):
        advice = "name the right certificates in REQUESTS_CA_BUNDLE or, for S3, AWS_CA_BUNDLE"
        return Transient(f"{cause}; {advice}", kind=ConnectionError, code=errno.ECONNABORTED, attempts=1)
    timed_out = isinstance(root, TimeoutError)
    kind, code = (TimeoutError, errno.ETIMEDOUT) if timed_out else (ConnectionError, errno.ECONNABORTED)
    never_connected = (urllib3.exceptions.ConnectTimeoutError, ssl.SSLError, urllib3.exceptions.ProxyError)
    if not has_answered and any(isinstance(link, never_connected) for link in chain):
        # More likely a mistyped endpoint than an outage.
        advice = "check the endpoint's scheme, host and port"
        return Transient(f"{cause}; {advice}", kind=kind, code=code, attempts=2 if timed_out else 4)
    return Transient(cause, kind=kind, code=code)


def _wrapped_by(error: BaseException) -> BaseException | None:
    """requests and urllib3 keep what they wrap in one of three places."""
    candidates = (error.__cause__, getattr(error, "reason", None), *error.args)
    return next((inner for inner in candidates if isinstance(inner, BaseException)), None)
