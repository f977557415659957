"""The disk tier, which all the processes that name its folder share. Other packages import only from here.

    tier      `DiskTier` reads and writes checksummed files by name; `Maintenance` serves `warmfs cache`
    objects   which files hold the bytes of an object
    eviction  makes room for new files, and prunes old ones
    quota     how much the folder may hold, and how much it holds
    locks     which processes are alive, and which of them fetches a file
    folder    where the files lie, and the trailer that ends each; docs/disk-format.md has the format

No process ever waits for a lock, since its holder might be stopped. Only this package needs POSIX.
"""

from warmfs.cache.disk.folder import digest_of
from warmfs.cache.disk.locks import Claimant
from warmfs.cache.disk.objects import LARGE_BLOCK_BYTES, DiskName, DiskObject, block_size_for, read_one_block
from warmfs.cache.disk.quota import Limits
from warmfs.cache.disk.tier import BlockWriter, DiskTier, Maintenance

__all__ = [
    "LARGE_BLOCK_BYTES",
    "BlockWriter",
    "Claimant",
    "DiskName",
    "DiskObject",
    "DiskTier",
    "Limits",
    "Maintenance",
    "block_size_for",
    "digest_of",
    "read_one_block",
]
