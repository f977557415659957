"""Caches. They know a fetcher and a clock, and nothing of any cloud.

pool         blocks in RAM under one byte limit, and who is to fetch each
eviction     which of those blocks to give up
written      the ends of the latest writes, for appends
metadata     stats and listings, trusted for `metadata_ttl`
block_cache  `BlockCache`, the pool as a public class over any fetcher
disk         blocks and metadata in a folder that processes share
"""

from warmfs.cache.block_cache import BlockCache

__all__ = ["BlockCache"]
