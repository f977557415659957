"""Local files as a store: slow mounts, and the local side of `get` and `put`."""
