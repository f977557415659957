"""What the operations of one filesystem share."""

import weakref
from collections.abc import Hashable

from warmfs import forks
from warmfs.cache.disk.objects import DiskName, DiskObject, block_size_for
from warmfs.cache.disk.tier import DiskTier
from warmfs.cache.pool import BlockPool
from warmfs.filesystems.parts import PartBuffers, PartSizes, PartUpload
from warmfs.filesystems.saved_facts import SavedFacts
from warmfs.filesystems.tree import SavingTree, Tree
from warmfs.filesystems.workers import Workers
from warmfs.options import Options
from warmfs.stats import Stats
from warmfs.stores.base import Draft, Entry, Store, is_private

_pools: weakref.WeakValueDictionary[Hashable, BlockPool] = weakref.WeakValueDictionary()
_tiers: weakref.WeakValueDictionary[Hashable, DiskTier] = weakref.WeakValueDictionary()
_sharing_lock = forks.Lock()


def _shared_pool(options: Options) -> BlockPool:
    """Filesystems with equal cache options share one pool, so that the limit holds for the process."""
    settings = options.block_size, options.cache_bytes, options.cache_max_age
    with _sharing_lock:
        key = *settings, id(options.clock)  # The pool keeps the clock alive.
        return _pools.get(key) or _pools.setdefault(key, BlockPool(*settings, options.clock))


def _shared_tier(options: Options) -> DiskTier | None:
    if not options.cache_dir or not options.cache_dir_bytes:
        return None
    settings = options.cache_dir, options.cache_dir_bytes, options.cache_dir_max_age
    with _sharing_lock:
        key = *settings, id(options.clock)
        return _tiers.get(key) or _tiers.setdefault(key, DiskTier(*settings, options.clock))


class Backend:
    def __init__(self, store: Store, options: Options, stats: Stats) -> None:
        self.store = store
        self.options = options
        self.stats = stats
        self.part_sizes()  # Refuses a bad part_size now rather than in the middle of a write.
        self.pool = _shared_pool(options)
        self.workers = Workers(options.max_concurrency)
        self.part_buffers = PartBuffers(options.cache_bytes)
        self.disk = _shared_tier(options)
        self.disk_block_size = block_size_for(options.cache_dir_bytes, options.cache_block_size)
        self.saved = SavedFacts(self.disk, store, options.metadata_ttl) if self.disk else None
        self.tree = Tree(store, self.workers, options.metadata_ttl, options.clock, self.saved)
        self.fresh_tree = self.tree_over(store)  # For whatever changes the store.

    def tree_over(self, store: Store) -> Tree:
        return Tree(store, self.workers, 0, self.options.clock)

    def saving_tree(self) -> Tree:
        """One that saves on disk what it learns, and so cannot go by what only this process knows."""
        if self.saved is None:
            return self.tree
        return SavingTree(
            self.store, self.workers, self.options.metadata_ttl, self.options.clock, self.saved.renewing()
        )

    def name_on_disk(self, name: str) -> DiskName | None:
        return DiskName(self.disk, self.disk_block_size, self.cache_name(name)) if self.disk else None

    def on_disk(self, entry: Entry) -> DiskObject | None:
        if self.disk is None or is_private(entry.version):
            return None
        key, base_name = self.cache_name(entry.name), self.store.base_name(entry.name)
        return DiskObject(self.disk, self.disk_block_size, key, entry.version, entry.size, base_name)

    def cache_name(self, name: str) -> Hashable:
        return self.store.endpoint, name

    def pinned_name(self, entry: Entry) -> str:
        """A name under which `entry` can be read for as long as the store allows."""
        return self.store.name_of_version(entry.name, entry.version_id) if entry.version_id else entry.name

    def part_sizes(self, total: int | None = None) -> PartSizes:
        return PartSizes(self.store.limits, self.options.part_size, total)

    def part_upload(self, draft: Draft, sizes: PartSizes, like: Entry | None = None) -> PartUpload:
        return PartUpload(self.store, self.workers, self.part_buffers, draft, sizes, like)

    def forget(self, name: str) -> None:
        """Call after changing `name`, and after failing to, since a failed request may have landed."""
        self.tree.forget(name)
        self.pool.drop(self.cache_name(name))
