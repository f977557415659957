"""Signatures made with the account's key: Shared Key for a request, and a SAS for reading one blob."""

import base64
import datetime
import hmac
from collections.abc import Mapping

VERSION = "2021-12-02"

_STANDARD_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type", "date"),
    *("if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)


def shared_key(
    account: str, key: str, method: str, path: str, query: Mapping[str, str], headers: Mapping[str, str]
) -> str:
    """The value of the Authorization header. `path` is as it is sent, and `query` is not yet encoded."""
    lower = {name.lower(): value for name, value in headers.items()}
    if lower.get("content-length") == "0":
        del lower["content-length"]
    own = sorted((name for name in lower if name.startswith("x-ms-")), key=_collation)
    lines = [method, *(lower.get(name, "") for name in _STANDARD_HEADERS)]
    lines += [*(f"{name}:{lower[name]}" for name in own), f"/{account}{path}"]
    lines += [f"{name}:{value}" for name, value in sorted(query.items())]
    return f"SharedKey {account}:{_sign(key, lines)}"


def read_signature(account: str, key: str, name: str, version_id: str, seconds: float) -> dict[str, str]:
    """The fields of a service SAS."""
    moment = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
    expiry, kind = f"{moment:%Y-%m-%dT%H:%M:%SZ}", "bv" if version_id else "b"
    no_policy_address_or_protocol, no_scope_or_overrides = [""] * 3, [""] * 6
    lines = [
        "r",
        "",
        expiry,
        f"/blob/{account}/{name}",
        *no_policy_address_or_protocol,
        VERSION,
        kind,
        version_id,
    ]
    return {
        "sv": VERSION,
        "sr": kind,
        "sp": "r",
        "se": expiry,
        "sig": _sign(key, lines + no_scope_or_overrides),
    }


def _collation(name: str) -> str:
    """The service sorts as .NET does: hyphens do not count, and an underscore precedes the digits."""
    return name.replace("-", "").replace("_", " ")


def _sign(key: str, lines: list[str]) -> str:
    return base64.b64encode(hmac.digest(base64.b64decode(key), "\n".join(lines).encode(), "sha256")).decode()
