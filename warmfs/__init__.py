"""A fast fsspec filesystem for object storage, with a bounded block cache."""

from warmfs import cache, gfile, paths
from warmfs.api import copy, filesystem, open, register
from warmfs.clock import FakeClock
from warmfs.errors import ObjectChangedError

__all__ = [
    "FakeClock",
    "ObjectChangedError",
    "cache",
    "copy",
    "filesystem",
    "gfile",
    "open",
    "paths",
    "register",
]
