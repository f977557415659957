"""Snapshots of datasets, and PyTorch datasets over them.

snapshot    `Snapshot`: a fixed list of files with their versions, and reading through it
listing     from folders, patterns and braces to that list
table       the list, packed into one buffer
saved       the file in which it is saved
"""

from warmfs.data.snapshot import Snapshot

__all__ = ["Snapshot"]
