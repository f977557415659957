"""Bringing many small files to the disk.

A thread for each `fsync` would take the GIL from the caller several times a file, which costs more than the
disk does. So the files that a loop's tasks finish together go to the engine in one call. A loop makes
one such call at a time, since each takes a dozen descriptors.
"""

import os
from dataclasses import dataclass, field

from warmfs import engine
from warmfs.runtime.loop import Event, Loop, current_task, sleep
from warmfs.runtime.parallel import blocking

_GATHERING_SECONDS = 0.001


@dataclass
class _Batch:
    paths: list[str] = field(default_factory=list)
    errors: list[int] | None = None  # It stays None if its first task is cancelled.
    is_gathering: bool = True
    done: Event = field(default_factory=Event)


_latest: dict[Loop, _Batch] = {}


async def sync_file(path: str) -> None:
    """Returns once the file's bytes are on the disk."""
    number = await _in_a_batch(path) if engine.IS_USED and not current_task().may_block else None
    if number is None:
        await blocking(_alone, path)
    elif number:
        raise OSError(number, os.strerror(number))


async def _in_a_batch(path: str) -> int | None:
    """The number of the error, 0, or None if the batch was given up."""
    loop = current_task().loop
    if (last := _latest.get(loop)) and last.is_gathering:
        place = len(last.paths)
        last.paths.append(path)
        await last.done.wait()
        return last.errors[place] if last.errors else None
    batch = _Batch([path])
    try:
        _latest[loop] = batch
        await (last.done.wait() if last else sleep(_GATHERING_SECONDS))
        batch.is_gathering = False
        batch.errors = errors = await blocking(engine.native.sync_files, batch.paths)
        return errors[0]
    finally:
        if _latest.get(loop) is batch:
            del _latest[loop]
        batch.done.set()


def _alone(path: str) -> None:
    with open(path, "r+b", buffering=0) as file:
        os.fsync(file.fileno())
