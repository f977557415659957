"""URLs as they are sent, and as they are shown."""

from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from warmfs.stores.web.options import basic_auth

_KEPT_AS_TYPED = "%/:?@!$&'()*+,;=[]~"  # A signature covers the escapes as they are.
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    url: str  # Without the user and the fragment.
    login: dict[str, str]  # The header that a user and password in the URL stand for.

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
        except (KeyError, ValueError):
            host = None
        if not host or not url.isprintable() or " " in host:
            raise ValueError(f"Malformed URL {redacted(url)!r}: expected http(s)://host/path, on one line")
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        sent = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{quote(target, safe=_KEPT_AS_TYPED)}"
        login = basic_auth(unquote(parts.username), unquote(parts.password or "")) if parts.username else {}
        return cls(parts.scheme, host, port, sent, login)

    def trusts(self, other: "Address") -> bool:
        """Whether credentials for here may go there: to the same origin, or from HTTP to its HTTPS."""
        is_upgrade = (self.scheme, self.port, other.scheme, other.port) == ("http", 80, "https", 443)
        return self[:3] == other[:3] or (self.host == other.host and is_upgrade)


def redacted(url: str) -> str:
    """A password or a query may be a secret."""
    scheme, _, rest = url.partition("://")
    place, mark, _ = rest.partition("?")
    host, slash, path = place.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}{'?...' if mark else ''}"
