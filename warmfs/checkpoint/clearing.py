"""Removing what attempts have left. Age says only when to try: a saver may be paused for any time.

So each attempt is first made unable to succeed. One that would create the manifest is named in a notice,
which its saver looks for after committing. One that would replace the manifest finds another version.
"""

from collections.abc import Mapping, Sequence

from warmfs.checkpoint.conditions import Conditions
from warmfs.checkpoint.format import names
from warmfs.checkpoint.run import Folder, Run
from warmfs.filesystems.names import prefix_of
from warmfs.stores.base import IfVersion


def leftovers(folder: Folder, committed: frozenset[str]) -> dict[str, list[str]]:
    """The names of files, by attempt."""
    found: dict[str, list[str]] = {}
    for name in folder.files:
        if (attempt := names.attempt_of(name)) and attempt not in committed:
            found.setdefault(attempt, []).append(name)
    return found


def clear(run: Run, conditions: Conditions, step: int, files: Mapping[str, Sequence[str]]) -> None:
    """`files` are by attempt. The order of these requests is what makes it safe."""
    if creators := [attempt for attempt in files if names.would_replace(attempt, None)]:
        conditions.put(prefix_of(run.root) + names.new_notice(step), "\n".join(creators).encode(), None)
    abandoned = set(files)
    if current := run.read(step):
        abandoned -= current.attempts
        if any(names.would_replace(attempt, current.entry.version) for attempt in abandoned):
            # S3's versions are hashes, so the bytes must differ.
            conditions.put(current.entry.name, current.data + b"\n", IfVersion(current.entry.version))
    run.delete(step, [name for attempt in abandoned for name in files[attempt]])
