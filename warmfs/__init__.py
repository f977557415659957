"""A fast fsspec filesystem for object storage, with a bounded block cache."""

# fsspec needs this, and it cannot be imported once Python is exiting, when a last save may be the first use.
import concurrent.futures.thread  # noqa: F401
import importlib.util
from typing import TYPE_CHECKING

from warmfs import paths
from warmfs.clock import FakeClock
from warmfs.errors import ObjectChangedError
from warmfs.runtime import forks, shared_rows  # noqa: F401  # They must precede any filesystem.
from warmfs.runtime.propagation import handovers as _handovers

_handovers.watch()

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

if TYPE_CHECKING:
    from warmfs import cache, gfile
    from warmfs import checkpoint as checkpoint
    from warmfs import data as data
    from warmfs import metrics as metrics
    from warmfs.api import copy, filesystem, open, register
else:

    def __getattr__(name: str) -> object:
        """On first use: `warmfs --help` cannot wait for fsspec, and NumPy is in an extra."""
        is_function = name in ("copy", "filesystem", "open", "register")
        module_name = f"warmfs.{'api' if is_function else name}"
        if name.startswith("_") or not name.isidentifier() or not importlib.util.find_spec(module_name):
            raise AttributeError(f"module 'warmfs' has no attribute {name!r}")
        with forks.postponed:
            module = importlib.import_module(module_name)
        return globals().setdefault(name, getattr(module, name) if is_function else module)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
