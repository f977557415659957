import re
from collections.abc import Mapping
from typing import Any

from warmfs.filesystems.base import WarmFileSystem
from warmfs.options import Options
from warmfs.stats import Stats
from warmfs.stores.base import Store
from warmfs.stores.s3.addressing import refuse_dot_segments
from warmfs.stores.s3.options import S3_OPTION_PARSERS, S3Options

_CREDENTIALS = re.compile(r"[^/]*@|[^/:]+:[A-Za-z0-9/+=%]{20,}@")  # A secret may hold slashes.
_HOST_AND_PORT = re.compile(r"[^/]+:\d+(/|$)")


class S3FileSystem(WarmFileSystem):
    protocol = ("warm+s3", "warm+s3a", "s3", "s3a")
    _store_options = S3_OPTION_PARSERS

    def _make_store(self, given: Mapping[str, Any], options: Options, stats: Stats) -> Store:
        try:
            from warmfs.stores.s3.store import S3Store
        except ModuleNotFoundError as error:
            package = (error.name or "").partition(".")[0]
            raise ImportError(
                f"S3 needs {package}, which is not installed. Install warmfs[s3], the extra that brings it."
            ) from error
        return S3Store(S3Options.parse(given), options, stats)

    @classmethod
    def _to_name(cls, path: str, *, had_scheme: bool) -> str:
        name = path.strip("/")
        if had_scheme and name and path.startswith("/"):
            raise ValueError(
                f"Malformed URL {'s3://' + path!r}: the bucket is missing; expected s3://bucket/key"
            )
        if _CREDENTIALS.match(name):
            raise ValueError("An S3 URL holds no credentials; pass key= and secret= instead")
        if _HOST_AND_PORT.match(name):
            raise ValueError(
                f"{name.partition('/')[0]!r} is a server, not a bucket; pass it as endpoint_url="
            )
        refuse_dot_segments(name)
        return name
