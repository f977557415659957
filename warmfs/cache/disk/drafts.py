"""A file on its way into the cache. It is counted from its first byte, and appears whole or not at all."""

import contextlib
import os
import time

from warmfs.cache.disk.folder import TRIAL, Folder, open_file, write_all
from warmfs.cache.disk.seats import Seat
from warmfs.cache.disk.space import Space


class Draft:
    def __init__(self, folder: Folder, seat: Seat, space: Space, suffix: str) -> None:
        self.path = ""
        self.size = 0
        self.descriptor = -1
        self._folder = folder
        self._seat = seat
        self._space = space
        self._suffix = suffix
        self._reserved = 0
        self._is_on_trial = False
        self._process = os.getpid()

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *exception: object) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
        if self.path and self._process == os.getpid():
            with contextlib.suppress(OSError):
                if self._reserved:
                    self._space.remove(self.path, reserved=self._reserved)
                else:
                    os.unlink(self.path)

    def append(self, *parts: bytes | memoryview, newcomer: str | None = None) -> None:
        """No call may bring more than the first. With `newcomer`, its name to be, it may go on trial."""
        size = self.size + sum(map(len, parts))
        more = self._folder.cost(size) - self._reserved
        if not self.path:  # Before its bytes enter the ledger, so that a count knows of them.
            try:
                self._create(more)
            except FileNotFoundError as error:
                self._seat.recover(error)
                self._create(more)
        if more:
            self._is_on_trial = self._space.reserve(more, newcomer)
            self._reserved += more
        write_all(self.descriptor, *parts)
        self.size = size

    def publish(self, name: str, fetched_at: float) -> str:
        """In place of any file of that name. Not synced: what a power cut spoils fails its checksum."""
        directory = TRIAL if self._is_on_trial else name[0]
        path = self._folder.path(name, directory)
        os.utime(self.descriptor, ns=(time.time_ns(), int(fetched_at * 1e9)))
        for other in (name[0], TRIAL):
            if os.access(older := self._folder.path(name, other), os.F_OK, follow_symlinks=False):
                self._space.remove(older)
        # A rename could replace another process's copy, whose bytes would then stay in the ledger.
        with contextlib.suppress(FileExistsError):
            try:
                os.link(self.path, path)
            except FileNotFoundError:
                self._folder.make_directory(directory)
                os.link(self.path, path)
            self._reserved = 0
        return path

    def _create(self, step: int) -> None:
        self.path = self._seat.draft_path(step, self._suffix)
        self.descriptor = open_file(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
