"""A fast fsspec filesystem for object storage, with a bounded block cache."""

from warmfs import cache, paths
from warmfs.api import filesystem, open, register
from warmfs.clock import FakeClock
from warmfs.errors import ObjectChangedError

__all__ = ["FakeClock", "ObjectChangedError", "cache", "filesystem", "open", "paths", "register"]
