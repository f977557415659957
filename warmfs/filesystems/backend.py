"""What the operations of one filesystem share."""

import weakref
from collections.abc import Hashable

from warmfs import forks
from warmfs.cache.pool import BlockPool
from warmfs.filesystems.parts import PartBuffers, PartSizes, PartUpload
from warmfs.filesystems.tree import Tree
from warmfs.filesystems.workers import Workers
from warmfs.options import Options
from warmfs.stats import Stats
from warmfs.stores.base import Draft, Entry, Store

_pools: weakref.WeakValueDictionary[Hashable, BlockPool] = weakref.WeakValueDictionary()
_pools_lock = forks.Lock()


def _shared_pool(options: Options) -> BlockPool:
    """Filesystems with equal cache options share one pool, so that the limit holds for the process."""
    settings = options.block_size, options.cache_bytes, options.cache_max_age
    with _pools_lock:
        key = *settings, id(options.clock)  # The pool keeps the clock alive.
        return _pools.get(key) or _pools.setdefault(key, BlockPool(*settings, options.clock))


class Backend:
    def __init__(self, store: Store, options: Options, stats: Stats) -> None:
        self.store = store
        self.options = options
        self.stats = stats
        self.part_sizes()  # Refuses a bad part_size now rather than in the middle of a write.
        self.pool = _shared_pool(options)
        self.workers = Workers(options.max_concurrency)
        self.part_buffers = PartBuffers(options.cache_bytes)
        self.tree = Tree(store, self.workers, options.metadata_ttl, options.clock)
        self.fresh_tree = self.tree_over(store)  # For whatever changes the store.

    def tree_over(self, store: Store) -> Tree:
        return Tree(store, self.workers, 0, self.options.clock)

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
