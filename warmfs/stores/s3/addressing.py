"""From a name to the address of a request."""

import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from warmfs.stores.buckets import refuse_dot_segments, split_name
from warmfs.stores.http.headers import with_query

_HOST_SAFE_BUCKET = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")  # A dot would fail the certificate.
_IP_ADDRESS = re.compile(r"\[|[\d.]+(:|/|$)")
_REGIONAL_HOST = re.compile(r"https://s3(?:[.-]([a-z]{2}(?:-[a-z]+)+-\d))?\.amazonaws\.com(?:\.cn)?")


def encode_name(name: str) -> str:
    refuse_dot_segments(name)
    return quote(name, safe="/")


class Endpoint:
    def __init__(self, url: str | None, style: str = "auto", *, secure: bool = True) -> None:
        self._style = style
        self._scheme = "https" if secure else "http"
        regional = _REGIONAL_HOST.fullmatch(url or "")
        # Amazon's ordinary hosts are left to region discovery, since a bucket answers at only one of them.
        self.custom_url = None if regional else url
        host = urlsplit(self.custom_url or "").hostname or ""
        self.is_amazon = self.custom_url is None or host.endswith((".amazonaws.com", ".amazonaws.com.cn"))
        self.is_r2 = host.endswith(".r2.cloudflarestorage.com")
        self.implied_region = regional[1] if regional else "auto" if self.is_r2 else None

    def address(self, name: str, query: Mapping[str, str], region: str) -> str:
        bucket, key = split_name(name)
        scheme, _, host = (self.custom_url or "").partition("://")
        if not host:
            scheme, host = (
                self._scheme,
                f"s3.{region}.amazonaws.com{'.cn' if region.startswith('cn-') else ''}",
            )
        is_virtual = not self.custom_url if self._style == "auto" else self._style == "virtual"
        is_virtual = is_virtual and not _IP_ADDRESS.match(host)
        # Amazon reserves /soap, and some releases of requests trim a second leading slash.
        if is_virtual and _HOST_SAFE_BUCKET.fullmatch(bucket) and key != "soap" and not key.startswith("/"):
            return with_query(f"{scheme}://{bucket}.{host}/{encode_name(name).partition('/')[2]}", query)
        return with_query(f"{scheme}://{host}/{encode_name(name)}", query)
