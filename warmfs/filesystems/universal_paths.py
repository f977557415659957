"""universal-pathlib's classes for warmfs's schemes. Only its entry points import this module.

Left alone, it takes the protocol of `warm+s3://` for `warm` when it joins, and a bucket for a directory.
"""

import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import Any, Self

import fsspec
from upath import UPath
from upath._flavour import WrappedFileSystemFlavour
from upath.implementations.cloud import CloudPath

from warmfs.errors import os_error
from warmfs.filesystems import AzureFileSystem, GcsFileSystem, LocalFileSystem, MemoryFileSystem, S3FileSystem
from warmfs.paths import parse_url
from warmfs.urls import plain_scheme, prefix_of

_Arguments = tuple[tuple[Any, ...], str, dict[str, Any]]


class WarmPath(UPath):  # type: ignore[misc]
    __slots__ = ()

    @classmethod
    def _transform_init_args(
        cls, args: tuple[Any, ...], protocol: str, options: dict[str, Any]
    ) -> _Arguments:
        """The protocol travels apart from the paths, where it cannot be misread."""
        filesystem = fsspec.get_filesystem_class(protocol) if protocol else None
        paths = []
        for path in args:
            if isinstance(path, WarmPath) and path.is_absolute() and path.protocol == protocol:
                options, path = {**path.storage_options, **options}, path.path
            elif filesystem and isinstance(path, str) and parse_url(path).scheme == protocol:
                options = {**filesystem._get_kwargs_from_urls(path), **options}
                path = filesystem._strip_protocol(path)
            paths.append(path)
        transformed: _Arguments = super()._transform_init_args(tuple(paths), protocol, options)
        return transformed

    def walk(
        self,
        top_down: bool = True,
        on_error: Callable[[OSError], object] | None = None,
        follow_symlinks: bool = False,
    ) -> Iterator[tuple[Self, list[str], list[str]]]:
        """The inherited one asks of every name whether it is a directory. Only it can follow links."""
        client, report = self.fs.client, on_error or (lambda error: None)
        if client.limits.has_folders:
            yield from super().walk(top_down, on_error, follow_symlinks)
            return
        top = client.name_of(self.path)
        for name, directories, files in client.walk(top, topdown=top_down, on_error=report):
            if files == [""]:
                report(os_error(errno.ENOTDIR, client.url(name)))
            else:
                yield self if name == top else self / name[len(prefix_of(top)) :], directories, files

    def unlink(self, missing_ok: bool = False) -> None:
        """The inherited one looks first, which takes the right to read."""
        with contextlib.suppress(*([FileNotFoundError] if missing_ok else [])):
            self.fs.rm_file(self.path)


class WarmCloudPath(WarmPath, CloudPath):  # type: ignore[misc]
    __slots__ = ()


def _parse_as_the_plain_schemes() -> None:
    """The rules of parsing are looked up by protocol, and a subclass has no say in them."""
    rules = WrappedFileSystemFlavour.protocol_config
    for filesystem in (S3FileSystem, GcsFileSystem, AzureFileSystem, LocalFileSystem, MemoryFileSystem):
        for protocol in (each for each in filesystem.protocol if each.startswith("warm")):
            fsspec.get_filesystem_class(protocol)  # Only a class that fsspec has loaded is consulted.
            for protocols in (rules["netloc_is_anchor"], rules["supports_empty_parts"]):
                if plain_scheme(protocol) in protocols:
                    protocols.add(protocol)
    WrappedFileSystemFlavour.from_protocol.cache_clear()  # A chained URL may have asked before.


_parse_as_the_plain_schemes()
