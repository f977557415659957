"""How to reach a server.

`Network` holds the user's settings: certificates, proxies and time-outs. `Server` applies them to one host,
looks up its addresses, and chooses the engine or the fallback. The parsers of those settings come last.
"""

import contextlib
import errno
import functools
import ipaddress
import math
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

import certifi

from warmfs import engine
from warmfs.errors import shortened
from warmfs.options import parse_flag, parse_mapping, parse_seconds, parse_text, parse_variable
from warmfs.runtime import forks
from warmfs.runtime.background import spawn
from warmfs.runtime.cancellation import Scope
from warmfs.runtime.loop import Task
from warmfs.runtime.parallel import blocking
from warmfs.transport.interface import Proxy, Route, RouteSettings
from warmfs.transport.retries import Transient, to_error

if TYPE_CHECKING:
    from urllib3.util import Url

CERTIFICATE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")

_USUAL_CERTIFICATES = certifi.where()
_PROXY_SCHEMES = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
_MAX_TIMEOUT_SECONDS = 86400  # A socket cannot be given `inf`.

CONNECT_SECONDS = 5.0

DEFAULT_PORTS = {"http": 80, "https": 443}
_SOCKS_PORT = 1080
_PLAIN_HOST, _PLAIN_PATH = re.compile(r"[\w.:-]+", re.ASCII), re.compile(r"[\w./~-]*", re.ASCII)
_PLAIN_ORIGIN = re.compile(r"(https?)://([a-z0-9.-]+)(?::([1-9][0-9]{0,4}))?")
_PROXY_VARIABLE = re.compile(r"(?!no_proxy\Z).*_proxy", re.IGNORECASE)
_ADDRESS_SECONDS = 10  # S3 gives a few of its many addresses at a time, and each for some seconds.


@dataclass(frozen=True, kw_only=True)
class Network:
    verify: bool | str = True
    proxies: Mapping[str, str] | None = field(default=None, repr=False)
    connect_seconds: float | None = None
    silence_seconds: float | None = None

    def trusted(self) -> bool | str:
        if self.verify is True:
            return parse_variable(_path, *CERTIFICATE_VARIABLES) or True
        return self.verify

    def has_proxies(self) -> bool:
        if self.proxies is not None:
            return bool(self.proxies)
        if sys.platform == "linux" and not any(map(_PROXY_VARIABLE.fullmatch, list(os.environ))):
            return False  # Linux has only the variables, and urllib.request is slow to import.
        from urllib.request import getproxies

        return bool(getproxies().keys() - {"no"})  # That is `NO_PROXY`.

    def proxy_for(self, origin: str) -> "Url | None":
        url = self.has_proxies() and load_fallback().choose_proxy(origin, self.proxies)
        return _parse_proxy(url) if url else None


class Server:
    """The way to one `origin`, which is a scheme and a host."""

    def __init__(self, network: Network, verify: bool | str, is_native: bool, most_idle: int, origin: str):
        try:
            scheme, spelt, port = _split_origin(origin)
            host = spelt.strip("[]")
            host.encode("idna")
        except ValueError:
            cause = f"{origin.partition('://')[2]!r} cannot be the name of a host"
            raise Transient(cause, code=errno.EINVAL, attempts=1) from None
        port = port or DEFAULT_PORTS[scheme]
        proxy = _to_proxy(url) if (url := network.proxy_for(origin)) else None
        self.name = spelt.rstrip(".") + ("" if port == DEFAULT_PORTS[scheme] else f":{port}")
        self.label = self.name + (f" through the proxy {proxy.host}:{proxy.port}" if proxy else "")
        self.headers = {"host": self.name, "user-agent": "warmfs", "accept-encoding": "identity"}
        self.has_answered = False
        trusted = _USUAL_CERTIFICATES if verify is True else verify or None
        seconds = network.connect_seconds or CONNECT_SECONDS
        settings = RouteSettings(scheme, host, port, proxy, trusted, seconds, most_idle)
        is_native = is_native and (proxy is None or proxy.scheme in DEFAULT_PORTS)  # SOCKS is PySocks's.
        self.route: Route = (engine.native if is_native else load_fallback()).Route(settings)
        self.resolve_at = -math.inf if is_native else math.inf  # requests looks names up itself.
        self._peer = proxy.host if proxy else host
        self._has_addresses = False
        self._lookup: Task[str] | None = None
        with contextlib.suppress(ValueError):
            self.route.set_addresses([str(ipaddress.ip_address(self._peer))])
            self.resolve_at = math.inf

    async def resolve(self) -> None:
        """Only the first lookup is waited for. It runs in the background, since nothing interrupts one."""
        lookup = self._lookup
        if lookup is None or lookup.done.is_set:
            lookup = self._lookup = spawn(blocking(self._look_up), Scope())
        if not self._has_addresses:
            await lookup.done.wait()
            if problem := lookup.result():
                raise to_error(("connect", problem, 0), self.label, self.has_answered)

    def _look_up(self) -> str:
        """Returns what went wrong, if anything did. Old addresses are then better than none."""
        try:
            found = socket.getaddrinfo(self._peer, None, type=socket.SOCK_STREAM)
            self.route.set_addresses(list(dict.fromkeys(str(each[4][0]) for each in found)))
            self._has_addresses = True
        except (OSError, ValueError) as error:
            return f"{type(error).__name__}: {error}"
        finally:
            if self._has_addresses:
                self.resolve_at = time.monotonic() + _ADDRESS_SECONDS
        return ""


@functools.cache
def load_fallback() -> ModuleType:
    """It imports requests, which is slow to load, and which the engine needs only to choose a proxy."""
    with forks.postponed:
        from warmfs.transport import fallback
    return fallback


def parse_endpoint(value: object, *, secure: bool = True) -> str:
    """Without a scheme it is HTTP on loopback, and elsewhere as `secure` says."""
    text = parse_text(value)
    if "@" in text or "?" in text or "#" in text:
        raise ValueError("an endpoint holds no user name, password or query; pass credentials as options")
    parts = urlsplit(text if "://" in text else f"//{text}")
    try:
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    is_plain = _PLAIN_HOST.fullmatch(host or "") and _PLAIN_PATH.fullmatch(parts.path)
    if not host or not is_plain or parts.scheme not in ("", "http", "https") or host in ("http", "https"):
        raise ValueError(f"expected a URL such as https://storage.example.com:9000, not {shortened(text)!r}")
    scheme = parts.scheme or ("https" if secure and not is_loopback(host) else "http")
    address = f"[{host}]" if ":" in host else host
    if port not in (None, DEFAULT_PORTS[scheme]):
        address += f":{port}"
    return f"{scheme}://{address}{parts.path.rstrip('/')}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_verify(value: object) -> bool | str:
    try:
        return parse_flag(value)
    except ValueError:
        path = _path(value)
    if not os.path.exists(path):
        raise ValueError(f"there is no certificate file or folder at {path!r}")
    return path


def parse_proxies(value: object) -> dict[str, str]:
    return {scheme: parse_text(proxy) for scheme, proxy in parse_mapping(value).items()}


def parse_timeout(value: object) -> float:
    """Seconds, or aiohttp's `ClientTimeout`, of which only the wait for a reply carries over."""
    if hasattr(value, "sock_read"):
        value = value.sock_read or getattr(value, "total", None) or math.inf
    seconds = parse_seconds(value)
    if not seconds:
        raise ValueError("expected a time above zero")
    return min(seconds, _MAX_TIMEOUT_SECONDS)


def _split_origin(origin: str) -> tuple[str, str, int | None]:
    if (plain := _PLAIN_ORIGIN.fullmatch(origin)) and (port := int(plain[3] or 0)) < 2**16:
        return plain[1], plain[2], port
    parts = _load_url_parser()(origin)
    return parts.scheme or "", parts.host or "", parts.port


@functools.cache
def _load_url_parser() -> "Callable[[str], Url]":
    """urllib3 is slow to import, and the engine needs it only for a proxy or an unusual host."""
    with forks.postponed:
        from urllib3.util import parse_url
    return parse_url


def _to_proxy(parts: "Url") -> Proxy:
    scheme, (user, _, password) = parts.scheme or "", (parts.auth or "").partition(":")
    port = parts.port or DEFAULT_PORTS.get(scheme, _SOCKS_PORT)
    login = (unquote(user), unquote(password)) if user else None
    return Proxy(scheme, (parts.host or "").strip("[]"), port, login)


def _parse_proxy(url: str) -> "Url":
    with contextlib.suppress(ValueError):  # urllib3's own complaint would quote the password.
        parts = _load_url_parser()(url if "://" in url else f"http://{url}")
        is_login_whole = "@" not in f"{parts.path}{parts.query}{parts.fragment}"
        if parts.host and parts.scheme in _PROXY_SCHEMES and is_login_whole:
            return parts
    raise ValueError(
        "Bad value for the proxy, in the options or a variable such as HTTPS_PROXY: expected "
        "http://host:port or http://user:password@host:port, with the password percent-encoded"
    )


def _path(value: object) -> str:
    return os.path.expanduser(parse_text(os.fspath(value) if isinstance(value, os.PathLike) else value))
