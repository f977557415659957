"""Snapshots of datasets, and PyTorch datasets over them. Only the last three modules import PyTorch.

snapshot    `Snapshot`: a fixed list of files with their versions, and reading through it
listing     from folders, patterns and braces to that list
table       the list, packed into one buffer
saved       the file in which a snapshot or an index is saved
tar         samples in tar shards, and `TarIndex`
samples     numbered samples, and fetching them ahead
order       the order of an epoch, and each rank's and worker's part of it
epochs      the epoch, the rank and saved states, as workers see them
datasets    `MapDataset`, `Sampler` and `IterableDataset`
tar_stream  `TarStream`
"""

import importlib
from typing import TYPE_CHECKING

from warmfs.data.samples import Sample
from warmfs.data.snapshot import Snapshot
from warmfs.data.tar import TarIndex
from warmfs.runtime import forks

__all__ = ["IterableDataset", "MapDataset", "Sample", "Sampler", "Snapshot", "TarIndex", "TarStream"]

if TYPE_CHECKING:
    from warmfs.data.datasets import IterableDataset, MapDataset, Sampler
    from warmfs.data.tar_stream import TarStream
else:

    def __getattr__(name: str) -> object:
        """On first use, since a snapshot must not need PyTorch."""
        if name not in __all__:
            raise AttributeError(f"module 'warmfs.data' has no attribute {name!r}")
        with forks.postponed:
            module = importlib.import_module(
                f"warmfs.data.{'tar_stream' if name == 'TarStream' else 'datasets'}"
            )
        return globals().setdefault(name, getattr(module, name))
