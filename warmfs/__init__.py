"""A fast fsspec filesystem for object storage, with a bounded block cache."""

import importlib
from types import ModuleType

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


def __getattr__(name: str) -> ModuleType:
    """`checkpoint` needs NumPy, which is slow to import and only in an extra."""
    if name == "checkpoint":
        return importlib.import_module("warmfs.checkpoint")
    raise AttributeError(f"module 'warmfs' has no attribute {name!r}")
