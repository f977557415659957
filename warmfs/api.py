"""The ways in that need no `warm+` in the URL."""

from typing import Any

import fsspec

from warmfs.filesystems.base import WarmFileSystem
from warmfs.filesystems.local import LocalFileSystem
from warmfs.filesystems.memory import MemoryFileSystem
from warmfs.filesystems.s3 import S3FileSystem
from warmfs.filesystems.urls import split_scheme
from warmfs.options import unquote

_BY_SCHEME: dict[str, type[WarmFileSystem]] = {
    scheme: cls for cls in (S3FileSystem, LocalFileSystem, MemoryFileSystem) for scheme in cls.protocol
}
_TAKEN_OVER = ("s3", "s3a")


def filesystem(protocol: str, **options: Any) -> WarmFileSystem:
    """The filesystem for "s3", "file" or "memory". Equal options give the same object."""
    scheme = unquote(protocol).lower().removesuffix("://")
    if scheme not in _BY_SCHEME:
        known = ", ".join(sorted(name for name in _BY_SCHEME if not name.startswith("warm+")))
        raise ValueError(f"Unknown protocol {protocol!r}; warmfs has {known}")
    return _BY_SCHEME[scheme](**options)


def open(
    url: Any,
    mode: str = "rb",
    *,
    compression: str | None = None,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    **options: Any,
) -> Any:
    """Open a URL or a local path, as the built-in `open` does. `options` are those of `filesystem`."""
    fs = filesystem(split_scheme(url)[0] or "file", **options)
    return fs.open(url, mode, compression=compression, encoding=encoding, errors=errors, newline=newline)


def register() -> None:
    """Serve plain `s3://` and `s3a://` URLs to everything in this process that uses fsspec."""
    for scheme in _TAKEN_OVER:
        fsspec.register_implementation(scheme, _BY_SCHEME[scheme], clobber=True)
