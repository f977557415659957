"""A name for the filesystem underneath, which another process gives only to one with the same files."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from warmfs.stores.identities import as_text, this_process


def name_of(fs: AbstractFileSystem) -> str:
    return hashlib.sha256(as_text(_described(fs)).encode()).hexdigest()


def has_known_credentials(fs: AbstractFileSystem) -> bool:
    """fsspec's own take them as options. Others, such as s3fs, also search variables and files."""
    return all(
        any(cls.__module__.startswith("fsspec.implementations.") for cls in type(layer).__mro__)
        for layer in _layers(fs)
    )


def _layers(fs: Any) -> Iterator[AbstractFileSystem]:
    while isinstance(fs, AbstractFileSystem):
        yield fs
        fs = vars(fs).get("fs")


def _described(value: Any) -> object:
    if isinstance(value, AbstractFileSystem):
        return [_layer(layer) for layer in _layers(value)]
    if isinstance(value, Mapping):
        return {repr(name): _described(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)  # If it is a relative path, the working directory is part of its meaning.
        return [text, os.path.abspath(text)] if os.path.exists(text) else text
    if isinstance(value, int | float | None):
        return value
    raise TypeError


def _layer(fs: AbstractFileSystem) -> object:
    kind = f"{type(fs).__module__}.{type(fs).__qualname__}"
    if type(fs) is DirFileSystem:
        return kind, fs.path
    if isinstance(fs, MemoryFileSystem):
        if fs.store is MemoryFileSystem.store:
            return kind, this_process()
    # An archive, for one, is read when its filesystem is made, and the next may find another.
    elif fs.cachable or isinstance(fs, FTPFileSystem):
        try:
            return kind, _described(fs.storage_args), _described(fs.storage_options)
        except TypeError:
            pass
    # A mark on the instance, since addresses are reused. A child makes the filesystem again.
    return vars(fs).setdefault("_warmfs_mark", uuid.uuid4().hex), this_process()
