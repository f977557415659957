"""The way to one server. requests and urllib3 see to certificates, proxies and tunnels."""

import http.client
import os
import ssl
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter

from warmfs.cancellation import wait_for
from warmfs.stores.http.connections import Connection
from warmfs.stores.http.network import Network
from warmfs.threads import try_to_start

CONNECT_SECONDS = 5.0

_DEFAULT_PORTS = {"http": 80, "https": 443}


class NotConnected(Exception):
    """Its cause says why."""


class Adapter(HTTPAdapter):
    """Loads the trusted certificates once, not for each of dozens of connections."""

    def __init__(self, verify: bool | str) -> None:
        super().__init__()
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

    def trust_for_proxy(self, pool: Any) -> None:
        """The handshake with a proxy does not use the server's context."""
        if pool.proxy and pool.proxy.scheme == "https" and isinstance(self._verify, str):
            self.cert_verify(pool, pool.proxy.url, self._verify, None)


class Route:
    """Makes connections to `origin`, which is a scheme and a host, and keeps those that are idle."""

    def __init__(self, adapter: Adapter, network: Network, most_idle: int, origin: str) -> None:
        request = requests.PreparedRequest()
        request.url, proxies = origin, network.proxies_for(origin)
        try:
            self._pool: Any = adapter.get_connection_with_tls_context(request, True, proxies)
            adapter.trust_for_proxy(self._pool)
        except OSError as error:  # Which those of requests are too.
            raise NotConnected from error
        self._seconds = network.connect_seconds or CONNECT_SECONDS
        self._idle: deque[Connection] = deque(maxlen=most_idle)
        server = urllib3.util.parse_url(origin)
        host = (server.host or "").rstrip(".")
        host += "" if server.port in (None, _DEFAULT_PORTS.get(server.scheme or "")) else f":{server.port}"
        self.headers = {"Host": host, "User-Agent": "warmfs", "Accept-Encoding": "identity"}
        self.prefix = ""  # Of each request's target.
        if self._pool.proxy and server.scheme == "http":
            self.headers |= self._pool.proxy_headers
            self.prefix = f"http://{host}"

    def take(self, is_needless: Callable[[], bool]) -> Connection:
        """Raises `NotConnected` if a new one has become needless before it is made."""
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return self._connect(is_needless)
            if not connection.is_dropped():
                return connection

    def put_back(self, connection: Connection) -> None:
        connection.rest()
        self._idle.append(connection)

    def drop_idle(self) -> None:
        """For when one proves dead. A gateway forgets all together, and retries would run out before them."""
        self._idle.clear()

    def _connect(self, is_needless: Callable[[], bool]) -> Connection:
        """On a thread that can be left behind, since nothing interrupts a name lookup or a handshake."""
        done = threading.Event()
        made: list[Connection] = []
        errors: list[BaseException] = []

        def connect() -> None:
            try:
                made.append(Connection(_socket_of(self._pool, self._seconds, tunnels=not self.prefix)))
            except BaseException as error:
                errors.append(error)
            done.set()

        if not try_to_start(threading.Thread(target=connect, name="warmfs-connect", daemon=True)):
            connect()
        wait_for(lambda seconds: done.wait(seconds) or is_needless())
        if made:
            return made.pop()
        if not errors:
            raise NotConnected
        if isinstance(errors[0], OSError | http.client.HTTPException | urllib3.exceptions.HTTPError):
            raise NotConnected from errors.pop()
        raise errors.pop()


def _socket_of(pool: Any, seconds: float, *, tunnels: bool) -> Any:
    """The only use of urllib3's private names. Its public way would send the request, at twice the CPU."""
    connection = pool._new_conn()
    connection.timeout = seconds
    try:
        if pool.proxy and tunnels:
            pool._prepare_proxy(connection)
        else:
            connection.connect()
        pool._validate_conn(connection)
    except BaseException:
        connection.close()
        raise
    return connection.sock
