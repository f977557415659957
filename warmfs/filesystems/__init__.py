"""fsspec's face of warmfs. It translates fsspec's calls into those of a `Client`, and decides nothing.

base             `WarmFileSystem`, with all of fsspec's methods
translation      its base class, which turns options, paths and arguments into the client's
backends         its subclass for each kind of store
conventions      how fsspec and the libraries above it pass arguments and expect results
instances        one filesystem for each set of options
transactions     what `fs.transaction` gives
asynchronous     the same filesystem as an `AsyncFileSystem`
universal_paths  classes for universal-pathlib
"""

from warmfs.filesystems.backends import (
    AzureFileSystem,
    GcsFileSystem,
    LocalFileSystem,
    MemoryFileSystem,
    S3FileSystem,
    WebFileSystem,
    WrappedFileSystem,
)
from warmfs.filesystems.base import WarmFileSystem

__all__ = [
    "AzureFileSystem",
    "GcsFileSystem",
    "LocalFileSystem",
    "MemoryFileSystem",
    "S3FileSystem",
    "WarmFileSystem",
    "WebFileSystem",
    "WrappedFileSystem",
]
