"""Keeping local copies from eviction while they are in use, by any process, and no longer than it lives.

A process pins its first few copies by a shared lock on each, which takes a descriptor. For more, and for a
folder, it locks one directory in `held`, a *holder*, and gives each file a hard link there, named after its
inode. A *view* of a folder lies in the holder too, and is a tree of further links under the real names.

A forked child shares its parent's locks, so what was pinned at the fork stays until both have let go.
"""

import contextlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from warmfs.cache.disk.folder import HELD, Folder, OpenFile, exists, try_lock, unlink_if_there
from warmfs.runtime import forks

# Counts so many bytes against the limit, until the stack closes.
SetAside = Callable[[int, contextlib.ExitStack], None]

_MAX_LOCKED_COPIES = 16
_MAX_HOLDERS = 16  # Then calls share one, at the price that a fork keeps all their pins until the last ends.
_PIN_BYTES = 64  # Of a directory.
_HOLDER = re.compile(r"[0-9a-f]{32}")
_PIN = re.compile(r"[0-9]+")

_forks = 0


def _note_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_fork)


class Pins:
    """What one process holds in one cache folder."""

    def __init__(self, folder: Folder, set_aside: SetAside) -> None:
        self.folder = folder
        self.set_aside = set_aside
        self.lock = forks.Lock()  # Guards what follows, and the holders' counts.
        self.locked: set[Hold] = set()
        self.holders: list[_Holder] = []

    def linked(self) -> dict[int, int]:
        """The cost of each file, by inode, that any process has pinned in a holder."""
        folder = self.folder
        directories = (f"{HELD}/{name}" for name in live_holders(folder))
        files = (file for each in directories for file in folder.files(each, folder.names(each, _PIN)))
        return {file.status.st_ino: folder.cost(file.status.st_size) for file in files}


class Hold:
    """What one call of `local_path` keeps, until it is closed. Threads may add to it at once."""

    def __init__(self, pins: Pins) -> None:
        self.resources = contextlib.ExitStack()
        self._pins = pins
        self._holder: _Holder | None = None
        self._inodes: list[int] = []
        self._view = ""

    def keep(self, paths: Sequence[str], locks: contextlib.ExitStack) -> None:
        """Go on pinning these files, whose shared locks are in `locks`."""
        pins = self._pins
        with pins.lock:
            if self._view or len(pins.locked) >= _MAX_LOCKED_COPIES:
                # A folder that cannot be written to can still lend its files.
                with contextlib.suppress(*(() if self._view else [OSError])):
                    holder = self._join()
                    for path in paths:
                        self._inodes.append(holder.link(path))
                    return
            pins.locked.add(self)
            self.resources.push(locks.pop_all())

    def make_view(self, top: str, directories: Collection[str], files: Collection[str]) -> str:
        """The path of a new directory called `top`, with these in it, and room for links to these files."""
        pins = self._pins
        with pins.lock:
            holder = self._join()
            holder.make_room(2 * len(files))
        pins.set_aside(view_bytes(pins.folder, directories, files), self.resources)
        self._view = f"{holder.path}/{os.urandom(4).hex()}.view"
        for directory in ["", top, *(f"{top}/{each}" for each in sorted(directories))]:
            os.mkdir(f"{self._view}/{directory}", 0o700)
        return f"{self._view}/{top}"

    def close(self) -> None:
        pins, holder, self._holder = self._pins, self._holder, None
        with self.resources:
            if holder and self._view and not holder.is_inherited:
                shutil.rmtree(self._view, ignore_errors=True)
            with pins.lock:
                pins.locked.discard(self)
                if holder and holder.leave(self._inodes):
                    pins.holders.remove(holder)

    def _join(self) -> "_Holder":
        if not self._holder:
            holders = self._pins.holders
            if len(holders) < _MAX_HOLDERS or holders[-1].is_inherited or not exists(holders[-1].path):
                holders.append(_Holder(self._pins.folder, self._pins.set_aside))
            self._holder = holders[-1]
            self._holder.users += 1
        return self._holder


class _Holder:
    def __init__(self, folder: Folder, set_aside: SetAside) -> None:
        self.users = 0
        self._set_aside = set_aside
        self._forks = _forks
        self._links = Counter[int]()
        self._room = folder.unit // _PIN_BYTES  # For so many links.
        with contextlib.ExitStack() as resources:
            set_aside(2 * folder.unit, resources)
            folder.make_directory(HELD)
            while True:  # Until it is locked, another process may take it for a dead one's.
                os.mkdir(path := folder.path(os.urandom(16).hex(), HELD), 0o700)
                if lock_shared(path, resources) is not None:
                    break
            self.path, self._resources = path, resources.pop_all()

    @property
    def is_inherited(self) -> bool:
        """Whether another process may share its lock, and use anything in it."""
        return self._forks != _forks

    def make_room(self, count: int) -> None:
        if (lacking := len(self._links) + count - self._room) > 0:
            more = max(lacking, self._room)
            self._set_aside(more * _PIN_BYTES, self._resources)
            self._room += more

    def link(self, path: str) -> int:
        inode = os.lstat(path).st_ino
        if inode not in self._links:
            self.make_room(1)
            with contextlib.suppress(FileExistsError):  # A fork has kept it.
                os.link(path, f"{self.path}/{inode}")
        self._links[inode] += 1
        return inode

    def leave(self, inodes: Sequence[int]) -> bool:
        """Undo these calls of `link`. Returns whether that was its last user."""
        self.users -= 1
        if not self.users:
            self._resources.close()
            _is_alive(self.path)
            return True
        for inode in inodes:
            self._links[inode] -= 1
            if not self._links[inode]:
                del self._links[inode]
                if not self.is_inherited:
                    unlink_if_there(f"{self.path}/{inode}")
        return False


def view_bytes(folder: Folder, directories: Collection[str], files: Collection[str]) -> int:
    """The most that its directories take. Their blocks may be only half full."""
    names = (path.rpartition("/")[2] for paths in (directories, files) for path in paths)
    return (len(directories) + 2) * folder.unit + sum(2 * len(os.fsencode(name)) + 32 for name in names)


def lock_shared(path: str, locks: contextlib.ExitStack) -> int | None:
    """Take a shared lock, for which eviction passes over the file. None if eviction was quicker."""
    with contextlib.suppress(FileNotFoundError):
        descriptor = locks.enter_context(OpenFile(path))
        if try_lock(descriptor, shared=True) and os.path.samestat(os.fstat(descriptor), os.lstat(path)):
            return descriptor
    return None


def is_in_use(folder: Folder, path: str, locks: contextlib.ExitStack) -> bool:
    """Whether a process has pinned this file. If none has, none can while `locks` is open."""
    if path.endswith((".block", ".facts")):
        return False
    descriptor = locks.enter_context(OpenFile(path))
    return not try_lock(descriptor, shared=False) or is_linked(folder, os.fstat(descriptor))


def is_linked(folder: Folder, status: os.stat_result) -> bool:
    """Whether a live holder has the file. A link that a user has made elsewhere does not count."""
    paths = (folder.path(name, HELD) for name in (folder.names(HELD, _HOLDER) if status.st_nlink > 1 else ()))
    return any(exists(f"{path}/{status.st_ino}") and _is_alive(path) for path in paths)


def live_holders(folder: Folder) -> list[str]:
    """Their names. The dead ones are deleted on the way."""
    return [name for name in folder.names(HELD, _HOLDER) if _is_alive(folder.path(name, HELD))]


def _is_alive(path: str) -> bool:
    """Whether a process has that holder locked. If none has, it is deleted."""
    with contextlib.suppress(FileNotFoundError), OpenFile(path) as descriptor:
        if not try_lock(descriptor, shared=False):
            return True
        shutil.rmtree(path, ignore_errors=True)
    return False
