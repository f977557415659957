"""From a name to the address of a request."""

import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,254}")  # Ceph writes a tenant before a colon.
_HOST_SAFE_BUCKET = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")  # A dot would fail the certificate.
_REGIONAL_HOST = re.compile(r"https://s3(?:[.-]([a-z]{2}(?:-[a-z]+)+-\d))?\.amazonaws\.com(?:\.cn)?")


def split_name(name: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = name.partition("/")
    if name and not _BUCKET.fullmatch(bucket):
        raise ValueError(f"{bucket!r} is not a bucket name; expected a URL such as s3://my-bucket/key")
    return bucket, key


def has_dot_segments(name: str) -> bool:
    return not {".", ".."}.isdisjoint(name.split("/"))


def refuse_dot_segments(name: str) -> None:
    """Proxies and some servers resolve these, so a request could reach another object or bucket."""
    if has_dot_segments(name):
        raise ValueError(
            f"{'s3://' + name!r} has a '.' or '..' segment, which object stores do not resolve and which "
            "could lead out of the bucket; name the object directly, or use warmfs.paths.clean"
        )


def encode_name(name: str) -> str:
    refuse_dot_segments(name)
    return quote(name, safe="/")


class Endpoint:
    def __init__(self, url: str | None) -> None:
        regional = _REGIONAL_HOST.fullmatch(url or "")
        # Amazon's ordinary hosts are left to region discovery, since a bucket answers at only one of them.
        self.custom_url = None if regional else url
        host = urlsplit(self.custom_url or "").hostname or ""
        self.is_amazon = self.custom_url is None or host.endswith((".amazonaws.com", ".amazonaws.com.cn"))
        self.is_r2 = host.endswith(".r2.cloudflarestorage.com")
        self.implied_region = regional[1] if regional else "auto" if self.is_r2 else None

    def address(self, name: str, query: Mapping[str, str], region: str) -> str:
        bucket, key = split_name(name)
        if self.custom_url:
            address = f"{self.custom_url}/{encode_name(name)}"
        else:
            host = f"s3.{region}.amazonaws.com{'.cn' if region.startswith('cn-') else ''}"
            # Amazon reserves /soap, and some releases of requests trim a second leading slash.
            if _HOST_SAFE_BUCKET.fullmatch(bucket) and key != "soap" and not key.startswith("/"):
                address = f"https://{bucket}.{host}/{encode_name(name).partition('/')[2]}"
            else:
                address = f"https://{host}/{encode_name(name)}"
        pairs = "&".join(f"{field}={quote(value, safe='')}" for field, value in query.items())
        return f"{address}?{pairs}" if pairs else address
