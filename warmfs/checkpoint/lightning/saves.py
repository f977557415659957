"""Checkpoints that go by a path rather than by a step, as Lightning's do.

Each path is the folder of a run that keeps one step. Saves and removals run in the background, in the order
in which they were asked for, so nothing is removed before the checkpoint that replaces it is whole.
"""

import contextlib
import errno
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from warmfs.api import Location, driver_of, locate
from warmfs.checkpoint.background import SaveThread
from warmfs.checkpoint.manager import CheckpointManager
from warmfs.checkpoint.run.folder import Run
from warmfs.checkpoint.run.names import MANIFEST
from warmfs.checkpoint.run.retention import Retention, RetentionPolicy
from warmfs.checkpoint.save import Attempt, Saver, SaveRequest
from warmfs.checkpoint.staging import Staging
from warmfs.checkpoint.state.encoder import Encoder
from warmfs.client import Entry, Place
from warmfs.errors import MISSING, logger, os_error
from warmfs.runtime import forks, loop
from warmfs.runtime.parallel import Latch
from warmfs.urls import prefix_of, to_url

_MAX_SNAPSHOTS = 3  # For the saves of one step: the best, the periodic and the last.
_SUFFIX = ".ckpt"
_MANIFEST = re.compile(r"(.+)/step-([0-9]{8,})/manifest\.json")

_instances: "weakref.WeakSet[NamedCheckpoints]" = weakref.WeakSet()


class NamedCheckpoints:
    """For one thread. A pickled copy has no work under way.

    The options are for the kind of store that `home` is in. Without a home, they are for all but local paths.
    """

    def __init__(self, options: Mapping[str, Any], single_writer: bool, home: str | None = None) -> None:
        self.options, self._single_writer, self._home = dict(options), single_writer, home
        self._background = SaveThread()
        self.after_fork()
        forks.reset_in_children(self)
        _instances.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedCheckpoints, (self.options, self._single_writer, self._home)

    def after_fork(self) -> None:
        self._last_task: Latch | None = None
        self._stagings = defaultdict[int, Staging](Staging)
        self._users: dict[int, Latch] = {}  # The task that reads each staged copy.
        self._last_save = (-1, 0)  # Its step, and its staged copy.
        self._has_failed = False  # Whether the latest save to end has. Only the tasks use it.

    def locate(self, path: Any) -> Location:
        return locate(path, self._options_for(path))

    def save(self, path: Any, step: int, state: Any, metadata: Mapping[str, str]) -> None:
        """Replace what is at the path. An earlier failure is raised once this save has started."""
        client, place, _ = location = self.locate(path)
        encoder = Encoder()
        trees = encoder.encode_state(state)
        # A step's second save takes a staged copy of its own, so as not to wait for the upload of the first.
        index = (self._last_save[1] + 1) % _MAX_SNAPSHOTS if step == self._last_save[0] else 0
        self._last_save = step, index
        _wait_for(self._users.get(index))
        tensors = self._stagings[index].take(client.workers, encoder.tensors)
        with contextlib.suppress(OSError):  # Whoever chooses a free name must see that this one is taken.
            loop.run(client.mkdir(place.name, exist_ok=True))

        def store() -> None:
            self._has_failed = True
            aside = _move_file_aside(location)
            run = Run(client, place.name, single_writer=self._single_writer)
            saver = Saver(run, Retention(run, RetentionPolicy(keep_last=1)), True)
            Attempt(saver, SaveRequest(step, {}, True, True, metadata)).save(tensors, trees, may_change=False)
            self._has_failed = False
            if aside:
                loop.run(client.remove([aside]))

        self._users[index] = self._start(f"The background save to {client.url(place.name)!r}", store)
        self._background.raise_failure(but_latest=True)

    def remove(self, path: Any) -> None:
        """It stays if the save before this call fails."""
        client, place, _ = self.locate(path)

        def remove() -> None:
            try:
                if not self._has_failed:
                    self._remove_now(path)
            except OSError as error:  # No reason to stop a training run.
                logger.warning("An old checkpoint could not be removed: %s", error)

        self._start(f"The removal of {client.url(place.name)!r}", remove)

    def restore(self, path: Any, **how: Any) -> Any:
        manager = self.manager(path)
        if manager.latest_step() is None:
            client, place, _ = self.locate(path)
            raise os_error(errno.ENOENT, client.url(place.name), "There is no checkpoint")
        return manager.restore(**how)

    def manager(self, path: Any) -> CheckpointManager:
        return CheckpointManager(path, **self._options_for(path))

    def is_file(self, path: Any) -> bool:
        client, place, _ = self.locate(path)
        return loop.run(client.is_file(place.name))

    def survey(self, folder: str) -> tuple[dict[str, int], list[str]]:
        """The paths of the checkpoints in a folder with their steps, and of ordinary ones, oldest first."""
        entries = self._entries(folder)
        steps = {
            f"{folder}/{match[1]}": int(match[2]) for match in map(_MANIFEST.fullmatch, entries) if match
        }
        files = [name for name, each in entries.items() if name.endswith(_SUFFIX) and not each.is_directory]
        return steps, [
            f"{folder}/{name}" for name in sorted(files, key=lambda name: entries[name].mtime or 0)
        ]

    def remove_unfinished(self, folder: str) -> None:
        """The folders of first saves that never committed, which would keep their names taken."""
        entries = self._entries(folder)
        for name in [name for name, each in entries.items() if name.endswith(_SUFFIX) and each.is_directory]:
            inside = [each.removeprefix(f"{name}/") for each in entries if each.startswith(f"{name}/")]
            if all(each.startswith(("step-", ".warmfs-")) and not each.endswith(MANIFEST) for each in inside):
                self._remove_now(f"{folder}/{name}")

    def close(self) -> None:
        """Wait, free the staged copies, and raise any failure."""
        self._background.join()
        self.after_fork()
        self._background.raise_failure()

    def _options_for(self, path: Any) -> dict[str, Any]:
        driver = driver_of(to_url(path)[0])
        applies = driver is driver_of(self._home) if self._home else driver is not driver_of("")
        return self.options if applies else {}

    def _start(self, subject: str, work: Callable[[], None]) -> Latch:
        before = self._last_task

        def task() -> None:
            _wait_for(before)
            work()

        self._last_task = self._background.start(subject, task)
        return self._last_task

    def _entries(self, folder: str) -> dict[str, Entry]:
        """All under the folder, by relative name."""
        client, place, _ = self.locate(folder)
        prefix = prefix_of(place.name)
        with contextlib.suppress(*MISSING):
            found = loop.run(client.find(place.name))
            return {each.name.removeprefix(prefix): each for each in found if each.name.startswith(prefix)}
        return {}

    def _remove_now(self, path: Any) -> None:
        client, place, _ = self.locate(path)
        if not self.is_file(path):
            for step in (manager := self.manager(path)).steps():  # So it is never there in part.
                manager.delete(step, missing_ok=True)
        with contextlib.suppress(*MISSING):
            loop.run(client.remove([Place(place.name, False, is_literal=True)], recursive=True))


def wait_for_all() -> None:
    """Let a reader see all that this process has saved. Failures are left to the savers."""
    for each in list(_instances):
        _wait_for(each._last_task)


def _wait_for(latch: Latch | None) -> None:
    while latch and not latch.is_open:
        latch.wait_briefly()


def _move_file_aside(location: Location) -> Place | None:
    """An ordinary checkpoint is in the way of the folder, but must outlast a save that fails."""
    client, name = location.client, location.name
    if not loop.run(client.is_file(name)):
        return None
    folder, slash, base_name = name.rpartition("/")
    aside = Place(f"{folder}{slash}replaced-{base_name}", False, is_literal=True)
    loop.run(client.rename(Place(name, False, is_literal=True), client, aside))
    return aside
