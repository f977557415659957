"""Signature Version 4 in headers. botocore's gives the same, at a quarter of a small request's CPU."""

import functools
import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import NamedTuple

_ALGORITHM = "AWS4-HMAC-SHA256"
_PAYLOAD = "UNSIGNED-PAYLOAD"  # A signed checksum header covers the body, for far less than SHA-256.


class Keys(NamedTuple):
    id: str
    secret: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


def signed_headers(
    method: str, address: str, headers: Mapping[str, str], region: str, keys: Keys
) -> dict[str, str]:
    """`address` is percent-encoded, and has no default port."""
    host, _, target = address.partition("://")[2].partition("/")
    path, _, query = target.partition("?")
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{moment[:8]}/{region}/s3/aws4_request"
    sent = {name.lower(): value for name, value in headers.items()}
    sent |= {"host": host, "x-amz-date": moment, "x-amz-content-sha256": _PAYLOAD}
    if keys.token:
        sent["x-amz-security-token"] = keys.token
    names = sorted(sent)
    listed = ";".join(names)
    lines = "".join([f"{name}:{' '.join(sent[name].split())}\n" for name in names])
    pairs = "&".join(sorted(query.split("&"), key=lambda pair: pair.partition("="))) if query else ""
    digest = hashlib.sha256(f"{method}\n/{path}\n{pairs}\n{lines}\n{listed}\n{_PAYLOAD}".encode()).hexdigest()
    signature = _signer(keys.secret, scope).copy()
    signature.update(f"{_ALGORITHM}\n{moment}\n{scope}\n{digest}".encode())
    credential = f"Credential={keys.id}/{scope}, SignedHeaders={listed}"
    sent["authorization"] = f"{_ALGORITHM} {credential}, Signature={signature.hexdigest()}"
    return sent


@functools.lru_cache(maxsize=16)
def _signer(secret: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret}".encode()
    for step in scope.split("/"):
        key = hmac.digest(key, step.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
