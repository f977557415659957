"""One save at a time on a thread of its own, whose failure is kept for the user."""

import threading
from collections.abc import Callable

from warmfs import forks
from warmfs.errors import logger
from warmfs.filesystems.outgoing import describe


class Background:
    def __init__(self) -> None:
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        """The save goes on in the parent alone."""
        self._ended = threading.Event()
        self._ended.set()
        self._failure: BaseException | None = None

    def start(self, subject: str, save: Callable[[], None]) -> None:
        ended = threading.Event()

        def run() -> None:
            try:
                save()
            except BaseException as error:
                logger.error("%s failed: %s", subject, describe(error))  # The process may be exiting.
                error.add_note(f"{subject} failed so.")
                self._failure = error
            finally:
                ended.set()

        # Python waits for it at exit, in a child of multiprocessing too, where `atexit` does not run.
        thread = threading.Thread(target=run, name="warmfs-checkpoint", daemon=False)
        self._ended = ended
        try:
            thread.start()
        except RuntimeError:  # An interpreter that is exiting starts no threads.
            run()
        except BaseException:
            if thread.ident is None:
                ended.set()
            raise
        if not threading.main_thread().is_alive():  # Nor will it wait for one any more.
            self.join()

    def join(self) -> None:
        self._ended.wait()

    def wait(self) -> None:
        """Raises a failure once."""
        self.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure
