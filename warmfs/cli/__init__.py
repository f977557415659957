"""The `warmfs` command. `process`, `commands`, `failures` and `output` load neither fsspec nor requests."""
