"""The disk tier, which every process that names its folder shares. docs/disk-format.md describes the files.

No process waits for a lock, since its holder might be stopped. Only this package needs POSIX.
"""
