"""The options that say which S3 to talk to, and as whom. The names are those of s3fs."""

import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from warmfs.options import Parser, parse_all, parse_flag, parse_text, refuse_unknown


def parse_endpoint(value: object) -> str:
    text = parse_text(value)
    if "@" in text or "?" in text or "#" in text:
        raise ValueError("an endpoint holds no user name, password or query; pass key= and secret= instead")
    parts = urlsplit(text if "://" in text else f"//{text}")
    try:
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    is_plain = re.fullmatch(r"[\w.:-]+", host or "", re.ASCII) and re.fullmatch(
        r"[\w./~-]*", parts.path, re.ASCII
    )
    if not host or not is_plain or parts.scheme not in ("", "http", "https") or host in ("http", "https"):
        raise ValueError(f"expected a URL such as https://s3.example.com:9000, not {text!r}")
    scheme = parts.scheme or ("http" if _is_loopback(host) else "https")
    address = f"[{host}]" if ":" in host else host
    if port not in (None, {"http": 80, "https": 443}[scheme]):
        address += f":{port}"
    return f"{scheme}://{address}{parts.path.rstrip('/')}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_region(value: object) -> str:
    region = parse_text(value)
    if not re.fullmatch(r"[\w-]+", region, re.ASCII):
        raise ValueError(f"expected a region such as eu-west-1, not {value!r}")
    # Amazon's are lower case; other stores' may not be.
    return region.lower() if re.fullmatch(r"[a-z]{2}(-[a-z]+)+-\d", region.lower()) else region


def parse_verify(value: object) -> bool | str:
    try:
        return parse_flag(value)
    except ValueError:
        path = os.path.expanduser(parse_text(os.fspath(value) if isinstance(value, os.PathLike) else value))
    if not os.path.exists(path):
        raise ValueError(f"there is no certificate file or folder at {path!r}")
    return path


_CLIENT_KWARGS: dict[str, tuple[str, Parser]] = {
    "aws_access_key_id": ("key", parse_text),
    "aws_secret_access_key": ("secret", parse_text),
    "aws_session_token": ("token", parse_text),
    "endpoint_url": ("endpoint_url", parse_endpoint),
    "region_name": ("region_name", parse_region),
    "verify": ("verify", parse_verify),
}


def _client_kwargs(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a dict, not {type(value).__name__}")
    refuse_unknown(value, _CLIENT_KWARGS, "key")
    parsed = parse_all(value, {name: parser for name, (_, parser) in _CLIENT_KWARGS.items()})
    return {_CLIENT_KWARGS[name][0]: setting for name, setting in parsed.items()}


S3_OPTION_PARSERS: dict[str, Parser] = {
    "key": parse_text,
    "secret": parse_text,
    "token": parse_text,
    "profile": parse_text,
    "anon": parse_flag,
    "endpoint_url": parse_endpoint,
    "region_name": parse_region,
    "requester_pays": parse_flag,
    "client_kwargs": _client_kwargs,
}


@dataclass(frozen=True, kw_only=True)
class S3Options:
    key: str | None = field(default=None, repr=False)
    secret: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    profile: str | None = None
    anon: bool = False
    endpoint_url: str | None = None
    region_name: str | None = None
    requester_pays: bool = False
    verify: bool | str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "S3Options":
        values = parse_all(given, S3_OPTION_PARSERS)
        for name, value in values.pop("client_kwargs", {}).items():
            if values.setdefault(name, value) != value:
                raise ValueError(f"{name} is given twice, once in client_kwargs, and differs; keep one")
        options = cls(**values)
        if bool(options.key) != bool(options.secret):
            raise ValueError("key and secret go together; give both or neither")
        if options.token and not options.key:
            raise ValueError("token needs key and secret as well")
        if options.anon and options.requester_pays:
            raise ValueError("requester_pays needs credentials to bill; drop anon=True")
        return options
