"""What the filesystems of S3, GCS and Azure share."""

import datetime
import re
from typing import Any, ClassVar

from warmfs.filesystems.base import WarmFileSystem
from warmfs.filesystems.urls import split_scheme
from warmfs.stores.buckets import refuse_dot_segments

_CREDENTIALS = re.compile(r"[^/]*@|[^/:]+:[A-Za-z0-9/+=%]{20,}@")  # A secret may hold slashes.
_HOST_AND_PORT = re.compile(r"[^/]+:\d+(/|$)")


class BucketFileSystem(WarmFileSystem):
    _endpoint_option: ClassVar[str] = "endpoint_url"
    _version_in_url: ClassVar[re.Pattern[str]]

    @classmethod
    def _get_kwargs_from_urls(cls, path: Any) -> dict[str, Any]:
        return {"version_aware": True} if cls._version_in_url.search(split_scheme(path)[1]) else {}

    @classmethod
    def _to_name(cls, path: str, *, scheme: str) -> str:
        name = path.strip("/")
        if _CREDENTIALS.match(name):
            raise ValueError("This kind of URL holds no credentials; pass them as options instead")
        if scheme and name and path.startswith("/"):
            raise ValueError(
                f"Malformed URL '{scheme}://{path}': the bucket is missing; expected {scheme}://bucket/key"
            )
        if _HOST_AND_PORT.match(name):
            server = name.partition("/")[0]
            raise ValueError(f"{server!r} is a server, not a bucket; pass it as {cls._endpoint_option}=")
        refuse_dot_segments(name)
        return name


def to_datetime(seconds: float | None) -> datetime.datetime | None:
    return None if seconds is None else datetime.datetime.fromtimestamp(seconds, datetime.UTC)
