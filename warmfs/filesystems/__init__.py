"""The fsspec face: joins a store to the cache."""
