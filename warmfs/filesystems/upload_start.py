"""Starting an upload, whose reply an abort needs even after Ctrl-C has stopped the wait for it."""

import threading
from collections.abc import Callable

from warmfs.cancellation import Scope, raise_if_cancelled
from warmfs.filesystems.latch import Latch
from warmfs.stores.base import Upload
from warmfs.threads import try_to_start


class UploadStart:
    """Runs `start` at most once, on a thread of its own."""

    def __init__(self, start: Callable[[], Upload]) -> None:
        self._start = start
        self._scope = Scope()
        self._asked = threading.Lock()  # Both are taken once, and never released.
        self._decided = threading.Lock()
        self._ended = Latch()
        self._upload: Upload | None = None
        self._error: BaseException | None = None

    def result(self) -> Upload:
        raise_if_cancelled()
        if self._asked.acquire(blocking=False):
            thread = threading.Thread(target=self._run, name="warmfs-upload", daemon=True)
            if not try_to_start(thread):
                self._run()
        while self._upload is None:
            if self._error:
                raise self._error
            self._ended.wait_briefly()
            raise_if_cancelled()
        return self._upload

    def withdraw(self) -> Upload | None:
        """Stops further tries, and hands over the upload if one was started."""
        if self._decided.acquire(blocking=False):
            self._ended.open()
        self._scope.cancel()
        self._ended.wait()
        upload, self._upload = self._upload, None
        return upload

    def _run(self) -> None:
        if self._decided.acquire(blocking=False):
            try:
                self._upload = self._scope.run(self._start)
            except BaseException as error:
                self._error = error
            finally:
                self._ended.open()
