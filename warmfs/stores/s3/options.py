"""The options that say which S3 to talk to, as whom, and what to say of each new object.

The names are those of s3fs. What it passes on to PutObject is parsed straight into headers.
"""

import base64
import datetime
import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmfs.options import (
    Parser,
    hint,
    one_of,
    parse_all,
    parse_flag,
    parse_mapping,
    parse_nested,
    parse_text,
    refuse_unknown,
    unsupported,
)
from warmfs.stores.buckets import parse_attributes
from warmfs.stores.rest.formats import as_header, parse_header_value, parse_headers
from warmfs.stores.s3.endpoints import REGION
from warmfs.transport.network import parse_endpoint, parse_proxies, parse_timeout, parse_verify

ENCRYPTION = "x-amz-server-side-encryption"
_CUSTOMER_KEY = f"{ENCRYPTION}-customer-"


def _acl(value: object) -> dict[str, str]:
    return {} if value is False else {"x-amz-acl": parse_header_value(value)}


def _metadata(value: object) -> dict[str, str]:
    return parse_headers(value, "x-amz-meta-")


def _expires(value: object) -> dict[str, str]:
    if isinstance(value, datetime.datetime):
        import email.utils  # It is slow to import.

        moment = value.astimezone(datetime.UTC) if value.tzinfo else value.replace(tzinfo=datetime.UTC)
        value = email.utils.format_datetime(moment, usegmt=True)
    return {"expires": parse_header_value(value)}


def _customer_key(value: object) -> dict[str, str]:
    key = value.encode() if isinstance(value, str) else value
    if not isinstance(key, bytes) or len(key) != 32:
        raise ValueError("expected the 32 bytes of the key, not their base64")
    return {
        f"{_CUSTOMER_KEY}algorithm": "AES256",
        f"{_CUSTOMER_KEY}key": base64.b64encode(key).decode(),
        f"{_CUSTOMER_KEY}key-md5": base64.b64encode(
            hashlib.md5(key, usedforsecurity=False).digest()
        ).decode(),
    }


_PUT_OBJECT: dict[str, Parser] = {
    "ACL": _acl,
    "BucketKeyEnabled": lambda value: {f"{ENCRYPTION}-bucket-key-enabled": str(parse_flag(value)).lower()},
    "CacheControl": as_header("cache-control"),
    "ChecksumAlgorithm": hint,
    "ContentDisposition": as_header("content-disposition"),
    "ContentEncoding": as_header("content-encoding"),
    "ContentLanguage": as_header("content-language"),
    "ContentType": as_header("content-type"),
    "Expires": _expires,
    "GrantFullControl": as_header("x-amz-grant-full-control"),
    "GrantRead": as_header("x-amz-grant-read"),
    "GrantReadACP": as_header("x-amz-grant-read-acp"),
    "GrantWriteACP": as_header("x-amz-grant-write-acp"),
    "Metadata": _metadata,
    "SSEKMSEncryptionContext": as_header(f"{ENCRYPTION}-context"),
    "SSEKMSKeyId": as_header(f"{ENCRYPTION}-aws-kms-key-id"),
    "ServerSideEncryption": as_header(ENCRYPTION),
    "StorageClass": as_header("x-amz-storage-class"),
    "Tagging": as_header("x-amz-tagging"),
    "WebsiteRedirectLocation": as_header("x-amz-website-redirect-location"),
}
# Reads need these too, so they belong to the filesystem and not to one write.
_FILESYSTEM_WIDE: dict[str, Parser] = {
    "ExpectedBucketOwner": as_header("x-amz-expected-bucket-owner"),
    "RequestPayer": lambda value: {"x-amz-request-payer": one_of("requester")(value)},
    "SSECustomerAlgorithm": lambda value: {f"{_CUSTOMER_KEY}algorithm": one_of("AES256")(value)},
    "SSECustomerKey": _customer_key,
}


def _additional(parsers: Mapping[str, Parser]) -> Parser:
    def parse(value: object) -> dict[str, str]:
        refuse_unknown(parse_mapping(value), parsers, "key")
        return parse_attributes(parse_mapping(value), parsers)

    return parse


_PLAIN: dict[str, Parser] = {"content_type": as_header("content-type"), "metadata": _metadata, "acl": _acl}
_DEFAULT_PARSERS = {"s3_additional_kwargs": _additional(_PUT_OBJECT | _FILESYSTEM_WIDE)} | _PLAIN
WRITE_PARSERS = {"s3_additional_kwargs": _additional(_PUT_OBJECT)} | _PUT_OBJECT | _PLAIN


def parse_region(value: object) -> str:
    region = parse_text(value)
    if not re.fullmatch(r"[\w-]+", region, re.ASCII):
        raise ValueError(f"expected a region such as eu-west-1, not {value!r}")
    # Amazon's are lower case; other stores' may not be.
    return region.lower() if re.fullmatch(REGION, region.lower()) else region


def _is_unsigned(value: object) -> bool | None:
    if type(value).__name__ == "UNSIGNED":  # botocore's sentinel, known by name to spare the import.
        return True
    one_of("s3v4", "v4")(value)
    return None


def _endpoint_as_typed(value: object) -> str:
    """Its scheme may depend on `use_ssl`."""
    endpoint = parse_endpoint(value)
    return endpoint if "://" in str(value) else parse_text(value)


parse_style = one_of("auto", "path", "virtual")
parse_validation = one_of("when_supported", "when_required")
_S3_CONFIG: dict[str, Parser] = {
    "addressing_style": parse_style,
    "payload_signing_enabled": unsupported("a signed checksum covers each body instead"),
    "us_east_1_regional_endpoint": hint,
    "use_accelerate_endpoint": parse_flag,
    "use_arn_region": hint,
    "use_dualstack_endpoint": parse_flag,
}
_CONFIG_KWARGS: dict[str, Parser] = {
    "connect_timeout": parse_timeout,
    "ignore_configured_endpoint_urls": parse_flag,
    "proxies": parse_proxies,
    "read_timeout": parse_timeout,
    "region_name": parse_region,
    "request_checksum_calculation": hint,
    "response_checksum_validation": parse_validation,
    "s3": functools.partial(parse_nested, parsers=_S3_CONFIG),
    "signature_version": _is_unsigned,
    "use_dualstack_endpoint": parse_flag,
    "use_fips_endpoint": parse_flag,
    **dict.fromkeys(["connector_args", "max_pool_connections", "parameter_validation", "retries"], hint),
    **dict.fromkeys(["tcp_keepalive", "user_agent", "user_agent_appid", "user_agent_extra"], hint),
}
_CLIENT_KWARGS: dict[str, Parser] = {
    "aws_access_key_id": parse_text,
    "aws_secret_access_key": parse_text,
    "aws_session_token": parse_text,
    "endpoint_url": _endpoint_as_typed,
    "region_name": parse_region,
    "use_ssl": parse_flag,
    "verify": parse_verify,
}
_CONNECTION_PARSERS: dict[str, Parser] = {
    "key": parse_text,
    "secret": parse_text,
    "token": parse_text,
    "username": parse_text,
    "password": parse_text,
    "profile": parse_text,
    "anon": parse_flag,
    "endpoint_url": _endpoint_as_typed,
    "use_ssl": parse_flag,
    "region_name": parse_region,
    "requester_pays": parse_flag,
    "version_aware": parse_flag,
    "fixed_upload_size": parse_flag,
    "client_kwargs": functools.partial(parse_nested, parsers=_CLIENT_KWARGS),
    "config_kwargs": functools.partial(parse_nested, parsers=_CONFIG_KWARGS),
    "session": unsupported("pass profile=, or key= and secret="),
    "cache_regions": hint,
    "local_expiry_check": hint,
}
S3_OPTION_PARSERS = _CONNECTION_PARSERS | _DEFAULT_PARSERS

_OTHER_NAMES = {
    "aws_access_key_id": "key",
    "aws_secret_access_key": "secret",
    "aws_session_token": "token",
    "password": "secret",
    "signature_version": "anon",
    "username": "key",
}


@dataclass(frozen=True, kw_only=True)
class S3Options:
    key: str | None = field(default=None, repr=False)
    secret: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    profile: str | None = None
    anon: bool = False
    endpoint_url: str | None = None
    ignore_configured_endpoint_urls: bool | None = None
    use_ssl: bool = True
    addressing_style: str | None = None
    use_accelerate_endpoint: bool | None = None
    use_dualstack_endpoint: bool | None = None
    use_fips_endpoint: bool | None = None
    response_checksum_validation: str | None = None
    region_name: str | None = None
    requester_pays: bool = False
    version_aware: bool = False
    fixed_upload_size: bool = False
    verify: bool | str | None = None
    proxies: Mapping[str, str] | None = field(default=None, repr=False)
    connect_timeout: float | None = None
    read_timeout: float | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # The attributes of every write.

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "S3Options":
        top = parse_all(given, _CONNECTION_PARSERS)
        client, config = top.pop("client_kwargs", {}), top.pop("config_kwargs", {})
        s3_config = config.pop("s3", {})
        if "signature_version" in config:
            top.pop("anon", None)
        values: dict[str, Any] = {}
        for spelling, value in [*top.items(), *client.items(), *config.items(), *s3_config.items()]:
            name = _OTHER_NAMES.get(spelling, spelling)
            if values.setdefault(name, value) != value:
                raise ValueError(f"{name} is given twice, with different values; keep one")
        if "endpoint_url" in values:
            values["endpoint_url"] = parse_endpoint(
                values["endpoint_url"], secure=values.get("use_ssl", True)
            )
        options = cls(**values, headers=parse_attributes(given, _DEFAULT_PARSERS))
        if bool(options.key) != bool(options.secret):
            raise ValueError("key and secret go together; give both or neither")
        if options.token and not options.key:
            raise ValueError("token needs key and secret as well")
        if options.anon and options.requester_pays:
            raise ValueError("requester_pays needs credentials to bill; drop anon=True")
        return options

    @property
    def common_headers(self) -> dict[str, str]:
        """Those that every request carries."""
        names = ("x-amz-request-payer", "x-amz-expected-bucket-owner")
        return self.payer | {name: value for name, value in self.headers.items() if name in names}

    @property
    def payer(self) -> dict[str, str]:
        return {"x-amz-request-payer": "requester"} if self.requester_pays else {}

    @property
    def customer_key(self) -> dict[str, str]:
        """The headers that whatever touches an object's bytes must repeat."""
        return {name: value for name, value in self.headers.items() if name.startswith(_CUSTOMER_KEY)}
