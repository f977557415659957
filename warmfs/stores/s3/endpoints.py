"""The services that speak S3's protocol: how they differ, as one table, and how each is addressed.

A service is known by its host name or by its `Server` header. One that is not listed starts with the
defaults, and `S3Dialect.learn` changes them as its replies show what it can do. `Endpoint` makes a request's
address from a name: in path or virtual-hosted style, at Amazon's hosts, or through an access point.
"""

import errno
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from warmfs.errors import os_error
from warmfs.stores.buckets import refuse_dot_segments, split_name
from warmfs.stores.rest.urls import with_query

# Amazon's partitions, by the start of a region's name. Each has bucket names of its own.
_DOMAINS = {
    "cn-": "amazonaws.com.cn",
    "eu-isoe-": "cloud.adc-e.uk",
    "eusc-": "amazonaws.eu",
    "us-gov-": "amazonaws.com",
    "us-iso-": "c2s.ic.gov",
    "us-isob-": "sc2s.sgov.gov",
    "us-isof-": "csp.hci.ic.gov",
    "": "amazonaws.com",
}
_DOMAIN = f"(?:{'|'.join(map(re.escape, _DOMAINS.values()))})"

REGION = r"(?:[a-z]{2}|eusc)(?:-[a-z]+)+-\d"
REGIONAL_URL = re.compile(rf"https://s3(?:[.-]({REGION})\.{_DOMAIN}|\.amazonaws\.com)")
# Anyone's server has a name under amazonaws.com, if it runs on EC2 or behind a load balancer there.
AMAZON_HOST = rf"(.+\.)?s3[\w-]*(\.dualstack)?(\.{REGION})?(\.vpce)?\.{_DOMAIN}"

EVERY_CONDITION = frozenset(
    (method, field) for method in ("PUT", "POST") for field in ("If-Match", "If-None-Match")
)

_HOST_SAFE_BUCKET = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_DOTTED_BUCKET = re.compile(r"(?![\d.]+$)([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)+[a-z0-9]([a-z0-9-]*[a-z0-9])?")
_PLAIN_KEY = re.compile(r"[\w-][\w.-]*(?:/[\w-][\w.-]*)*", re.ASCII)  # Needs no escaping and no check.
_IP_ADDRESS = re.compile(r"\[|[\d.]+(:|/|$)")
_WITHOUT_PATH_STYLE = ("s3-accelerate.", "s3-fips.")

_ACCESS_POINT = re.compile(rf"arn:aws[a-z-]*:s3:({REGION}):([0-9]{{12}}):accesspoint:([a-z0-9-]{{1,50}})")
_SLASH_IN_ARN = re.compile(r"\A(arn:aws[a-z-]*:s3:[a-z0-9-]*:[0-9]{12}:accesspoint)/")


@dataclass(frozen=True, kw_only=True)
class Service:
    hosts: str = "(?!)"  # A regular expression.
    server: str | None = None  # What its replies call it.
    region: str | None = None  # If it has only one.
    is_virtual: bool = False  # It wants the bucket in the host name.
    has_s3_errors: bool = False  # Every 404 is its own, whatever it looks like.
    redirects_downloads: bool = True  # If not, a redirect means that the bucket is in another region.

    quotes_etags: bool | None = None  # In the conditions of requests. With None, it is taken to.
    keeps_conditions: bool = False  # It is known to honour them on completing an upload too.
    refused_conditions: frozenset[tuple[str, str]] = frozenset()  # On writes, by method and header.
    create_only_header: str | None = None  # Its own form of `If-None-Match: *`.
    pins_deletes: bool = False  # Others ignore the condition, or refuse the whole request for it.

    checks_crc32c: bool | None = None  # Of a whole object. With None, its replies will tell.
    has_part_checksums: bool = True
    sums_copied_parts: bool = False  # MinIO refuses to copy a part into an upload that has a checksum.
    joins_part_checksums: bool = True  # Into the whole object's. Asked only of those with true checksums.
    has_true_checksums: bool = False  # Others' ETags may only look like MD5s, and they may ignore a CRC.
    opaque_etags: str = ""  # Matches a reply's `name: value` if that says that its ETag is no MD5.
    inflates_gzip: bool = False  # For readers, unless the object says `no-transform`.

    equal_parts: bool = False
    copies_parts: bool = True
    pins_copied_parts: bool = True
    drops_metadata: bool = False
    has_acls: bool = True  # On objects.
    has_tags: bool = True
    counts_tags: bool = False  # In the reply to a HEAD, for one who may read them.
    always_encrypts: bool = False
    lists_uploads_by_prefix: bool = False  # MinIO takes a prefix for a whole key.


AMAZON = Service(
    hosts=AMAZON_HOST,
    server="AmazonS3",
    redirects_downloads=False,
    quotes_etags=True,
    keeps_conditions=True,
    pins_deletes=True,
    checks_crc32c=True,
    sums_copied_parts=True,
    has_true_checksums=True,
    counts_tags=True,
    always_encrypts=True,
    lists_uploads_by_prefix=True,
)
UNKNOWN = Service()
SERVICES = {
    "Amazon S3": AMAZON,
    "Alibaba OSS": Service(
        hosts=r".+\.aliyuncs\.com",
        server="AliyunOSS",
        is_virtual=True,
        refused_conditions=EVERY_CONDITION,
        create_only_header="x-oss-forbid-overwrite",
        opaque_etags="x-oss-object-type: (?!Normal)",
    ),
    "Backblaze B2": Service(
        hosts=r".+\.backblazeb2\.com", refused_conditions=EVERY_CONDITION, has_acls=False, has_tags=False
    ),
    "Cloudflare R2": Service(
        hosts=r".+\.r2\.cloudflarestorage\.com",
        region="auto",
        has_s3_errors=True,
        quotes_etags=True,
        keeps_conditions=True,
        has_part_checksums=False,
        inflates_gzip=True,
        equal_parts=True,
        pins_copied_parts=False,
        has_acls=False,
        has_tags=False,
    ),
    "CoreWeave": Service(hosts=r"cwobject\.com|cwlota\.com", is_virtual=True),
    "DigitalOcean Spaces": Service(hosts=r".+\.digitaloceanspaces\.com", quotes_etags=False),
    "Huawei OBS": Service(
        hosts=r".+\.myhuaweicloud\.com", server="OBS", opaque_etags="x-(amz|obs)-server-side-encryption"
    ),
    "Hugging Face": Service(
        hosts=r"s3\.hf\.co", region="us-east-1", copies_parts=False, drops_metadata=True, has_tags=False
    ),
    "MinIO": Service(server="MinIO", has_true_checksums=True, has_acls=False),
}
BY_SERVER = {service.server: service for service in SERVICES.values() if service.server}
KNOWN_SERVERS = tuple(name for name, service in BY_SERVER.items() if service.has_true_checksums)


def is_moto(headers: Mapping[str, str]) -> bool:
    """Its replies bear the name of its web framework."""
    return headers.get("server", "").startswith("Werkzeug")


def by_host(host: str) -> Service:
    return next((each for each in SERVICES.values() if re.fullmatch(each.hosts, host)), UNKNOWN)


def partition_of(region: str) -> str:
    return next(filter(region.startswith, _DOMAINS))


def domain_of(region: str) -> str:
    return _DOMAINS[partition_of(region)]


class AccessPoint(NamedTuple):
    region: str
    account: str
    name: str


class Variants(NamedTuple):
    """Which of Amazon's hosts are wanted. An endpoint that is given outranks them."""

    fips: bool = False
    dualstack: bool = False
    accelerate: bool = False


_ORDINARY = Variants()


class Endpoint:
    """A server, or Amazon's hosts if no URL is given, and how buckets are addressed there."""

    def __init__(
        self, url: str | None, style: str = "auto", *, secure: bool = True, variants: Variants = _ORDINARY
    ) -> None:
        self._scheme = "https" if secure else "http"
        self._variants = _ORDINARY if url else variants
        if self._variants.fips and self._variants.accelerate:
            raise ValueError("use_fips_endpoint and use_accelerate_endpoint do not go together; drop one")
        regional = REGIONAL_URL.fullmatch(url or "")
        # Amazon's ordinary hosts are left to region discovery, since a bucket answers at only one of them.
        self.custom_url = None if regional else url
        host = urlsplit(self.custom_url or "").hostname or ""
        self.service = by_host(host) if host else AMAZON
        self.is_amazon = self.service is AMAZON
        is_virtual = not host or (self.is_amazon and host.startswith(_WITHOUT_PATH_STYLE))
        self._is_virtual = is_virtual or self.service.is_virtual if style == "auto" else style == "virtual"
        self._starts: dict[tuple[str, str], str] = {}  # Of the addresses in a bucket and region.
        self.implied_region = regional[1] if regional else self.service.region
        self._partition = partition_of(regional[1] or "") if regional else None

    def leads_to(self, region: str) -> bool:
        """One of Amazon's hosts stands for all those of its partition, and for no others."""
        return self._partition in (None, partition_of(region))

    def address(self, name: str, query: Mapping[str, str], region: str) -> str:
        bucket, _, key = name.partition("/")
        if not query and _PLAIN_KEY.fullmatch(key) and key != "soap":
            if (start := self._starts.get((bucket, region))) is None:
                start = self._starts[bucket, region] = self._address(f"{bucket}/-", {}, region)[:-1]
            return start + key
        return self._address(name, query, region)

    def _address(self, name: str, query: Mapping[str, str], region: str) -> str:
        bucket, key = split_name(name)
        if self.is_amazon and bucket.endswith("--x-s3"):  # These hosts would call it missing.
            raise os_error(errno.ENOTSUP, f"s3://{name}", "S3 Express directory buckets are not supported")
        point, path = access_point(bucket), encode_name(name)
        scheme, _, host = (self.custom_url or "").partition("://")
        if not host:
            scheme, host = self._scheme, self._amazon_host("s3-accesspoint" if point else "s3", region)
        if _IP_ADDRESS.match(host):
            label = None
        elif point:
            label = f"{point.name}-{point.account}"
        elif self._variants.accelerate and (key or query) and self._suits_a_host(bucket, key, "https"):
            label, host = bucket, self._amazon_host("s3-accelerate", region)  # It makes no buckets.
        else:
            label = bucket if self._is_virtual and self._suits_a_host(bucket, key, scheme) else None
        place = f"{label}.{host}/{path.partition('/')[2]}" if label else f"{host}/{path}"
        return with_query(f"{scheme}://{place}", query)

    def _suits_a_host(self, bucket: str, key: str, scheme: str) -> bool:
        # Amazon reserves /soap, and a proxy may trim a second leading slash. Others may have no other way.
        if self.is_amazon and (key == "soap" or key.startswith("/")):
            return False
        is_dotted = scheme == "http" and _DOTTED_BUCKET.fullmatch(bucket)  # It would fail a certificate.
        return bool(is_dotted or _HOST_SAFE_BUCKET.fullmatch(bucket))

    def _amazon_host(self, kind: str, region: str) -> str:
        fips, dualstack, _ = self._variants
        if fips and partition_of(region) == "cn-":
            raise ValueError(f"The region {region} has no FIPS endpoint; drop use_fips_endpoint")
        place = "" if kind == "s3-accelerate" else f".{region}"
        return f"{kind}{'-fips' * fips}{'.dualstack' * dualstack}{place}.{domain_of(region)}"


class Regions(dict[str, str]):
    """By bucket. Discovery overwrites what is first assumed."""

    def __init__(self, default: str) -> None:
        self._default = default

    def __missing__(self, bucket: str) -> str:
        point = access_point(bucket)
        return self.setdefault(bucket, point.region if point else self._default)


def encode_name(name: str) -> str:
    refuse_dot_segments(name)
    return quote(name, safe="/")


def copy_source(name: str) -> str:
    bucket, key = split_name(name)
    if access_point(bucket):
        return encode_name(f"{'/'.join(bucket.rsplit(':', 1))}/object/{key}")
    return "/" + encode_name(name)


def with_arn_as_bucket(path: str) -> str:
    """An ARN may have a colon for its slash, which makes it one segment of a path."""
    return _SLASH_IN_ARN.sub(r"\1:", path)


def access_point(bucket: str) -> AccessPoint | None:
    if not bucket.startswith("arn:aws"):
        return None
    if match := _ACCESS_POINT.fullmatch(bucket):
        return AccessPoint(*match.groups())
    cause = (
        "Only the ARN of an access point in one region can stand for a bucket, "
        "as in arn:aws:s3:us-west-2:123456789012:accesspoint/name"
    )
    raise os_error(errno.ENOTSUP, f"s3://{bucket}", cause)
