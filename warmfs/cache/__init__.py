"""Caches. They know a fetcher and a clock, and nothing of any cloud."""

from warmfs.cache.block_cache import BlockCache

__all__ = ["BlockCache"]
