"""Saving when the machine is about to be taken away.

SIGTERM only sets a flag, since the state may be half updated. At each step's end the ranks ask each other
whether any has it set. If so they save, wait for each other, and exit.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from warmfs.checkpoint.ranks import current_ranks
from warmfs.checkpoint.state.encoder import Encoder
from warmfs.errors import describe, logger
from warmfs.runtime import forks

if TYPE_CHECKING:
    from warmfs.checkpoint.manager import CheckpointManager

EXIT_STATUS = 128 + signal.SIGTERM  # What a shell reports for a process that the signal has killed.

_LOADERS = ("torch.utils.data.", "torchdata.")


class Sigterm:
    """Holds SIGTERM back from its creation until `close`."""

    def __init__(self) -> None:
        if not is_main_thread():
            raise RuntimeError("Only the main thread can handle SIGTERM, so arrange preemption there")
        self._earlier = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self._is_open = True
        self._is_pending = False  # This process has had the signal, and has not passed it on.
        self._is_agreed = False
        self._shields = False  # In a child: whether the parent had this open.
        forks.reset_in_children(self)
        multiprocessing.util.register_after_fork(self, Sigterm._shield_if_loader)
        self.listen()

    def listen(self) -> None:
        """Take the signal over, again if another library has since done so."""
        signal.signal(signal.SIGTERM, self._handle)

    def has_come(self) -> bool:
        """Whether any rank has had the signal. All ranks must ask together."""
        self._is_agreed = self._is_agreed or current_ranks().any(self._is_pending)
        return self._is_agreed

    def exit_after(self, save: Callable[[], object]) -> NoReturn:
        """No rank leaves before all have saved, since a launcher then kills the others."""
        try:
            save()
        except BaseException as error:
            with contextlib.suppress(RuntimeError):  # The failure may be that a rank has died.
                current_ranks().gather(describe(error))
            raise
        finally:
            was_pending, self._is_pending = self._is_pending, False
        for rank, failure in enumerate(current_ranks().gather(None)):
            if failure is not None:
                raise RuntimeError(f"The save on preemption failed on rank {rank}: {failure}")
        logger.warning("The run is saved after SIGTERM, and exits with status %d", EXIT_STATUS)
        if was_pending and callable(self._earlier):
            self._earlier(signal.SIGTERM, sys._getframe())
        raise SystemExit(EXIT_STATUS)

    def close(self) -> None:
        """A signal that no step's end has answered is passed on, so first finish any background save."""
        was_pending = self._is_pending and not self._is_agreed
        self._is_open = self._is_pending = False
        if is_main_thread() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._earlier)
        if was_pending:
            signal.raise_signal(signal.SIGTERM)

    def after_fork(self) -> None:
        self._is_pending = False
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._earlier)
        self._shields, self._is_open = self._is_open, False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._is_open:  # A library that had replaced this handler has put it back, or calls it.
            if callable(self._earlier):
                self._earlier(number, frame)
            elif self._earlier == signal.SIG_DFL:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif not self._is_pending:
            self._is_pending = True
            _outlive_workers()

    def _shield_if_loader(self) -> None:
        """In a child of multiprocessing. Only its target shows, this early, that it is a loader's worker."""
        target = getattr(multiprocessing.current_process(), "_target", None)
        is_loader = str(getattr(target, "__module__", "")).startswith(_LOADERS)
        if self._shields and is_loader and hasattr(signal, "sigwaitinfo"):
            # PyTorch is about to install a handler that dies, but it leaves the mask alone.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_only_parent, name="warmfs-sigterm", daemon=True).start()


class Preemption:
    """What `CheckpointManager.save_on_preemption` returns. It is a context manager."""

    def __init__(self, manager: "CheckpointManager", url: str, *, uses_dcp: bool) -> None:
        self._manager, self._url, self._uses_dcp = manager, url, uses_dcp
        self._is_checked = False
        self._sigterm = Sigterm()

    def end_step(self, step: int, state: Any, *, pending: Any = None, **details: Any) -> None:
        """Return at once, unless a rank has had SIGTERM. Then save, and raise `SystemExit(143)`.

        Every rank must call this after each step. It costs the ranks one exchange between their hosts, and
        waits for no device. A background save is finished first, and a step that it has stored is not saved
        again. If the save fails, every rank raises an error instead of exiting.

        Args:
            step: The step that has just ended.
            state: What to save, or a function that returns it, which every rank calls.
            pending: The future of the latest `dcp.async_save`, if there is one, to wait for first.
            **details: The `metrics`, `metadata`, `overwrite` or `rewind` of `CheckpointManager.save`.
        """
        if unknown := details.keys() - {"metrics", "metadata", "overwrite", "rewind"}:
            raise TypeError(f"end_step() got an unexpected keyword argument {min(unknown)!r}")
        if not hasattr(step, "__index__"):
            raise TypeError(f"A step is an integer, not {type(step).__name__}")
        if not (self._is_checked or self._uses_dcp or _is_function(state)):
            Encoder().encode(state)  # Refuse it now, and not when that is too late to mend.
            self._is_checked = True
        if self._sigterm.has_come():
            ranks = current_ranks()
            is_saved = self._finish_earlier(pending) == int(step)
            votes = ranks.gather([self._url, is_saved])
            if not (details.get("overwrite") or details.get("rewind")) and [self._url, True] in votes:
                self._sigterm.exit_after(lambda: None)
            is_first = [url for url, _ in votes].index(self._url) == ranks.rank
            self._sigterm.exit_after(lambda: self._save(step, state, details, is_first=is_first))

    def close(self) -> None:
        """Wait for the background save, and give SIGTERM back to the earlier handler.

        A signal that came after the last `end_step` is delivered now.
        """
        try:
            self._manager.wait()
        finally:
            self._sigterm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _finish_earlier(self, pending: Any) -> int | None:
        """Returns the latest step. No earlier failure may stop the save that makes up for it."""
        if pending is not None:
            upload = getattr(pending, "upload_completion", pending)
            if failure := upload.exception():
                logger.error("The save before the one on preemption failed: %s", describe(failure))
        with contextlib.suppress(Exception):  # It has been logged.
            self._manager.wait()
        with contextlib.suppress(OSError):
            return self._manager.latest_step()
        return None

    def _save(self, step: int, state: Any, details: dict[str, Any], *, is_first: bool) -> None:
        if _is_function(state):
            state = state()
        if self._uses_dcp:
            from torch.distributed import checkpoint as dcp

            writer = self._manager.dcp_writer(step, **details)
            dcp.save(state, storage_writer=writer, process_group=current_ranks().group)
        elif is_first or _spans_processes(state):
            self._manager.save(step, state, **details)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_function(state: Any) -> bool:
    return isinstance(state, FunctionType | MethodType | functools.partial)  # A model is callable too.


def _spans_processes(state: Any) -> bool:
    (encoder := Encoder()).encode(state)
    return any(each.body.holders for each in encoder.tensors)


def _obey_only_parent() -> None:
    """A loader stops a stuck worker with SIGTERM. Anyone else's is meant for the whole job."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def _outlive_workers() -> None:
    """For workers that have no shield. PyTorch reports a dead one by raising wherever the main thread is."""
    report = signal.getsignal(signal.SIGCHLD)

    def report_quietly(number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(RuntimeError):
            report(number, frame)  # type: ignore[misc, operator]

    if callable(report):
        signal.signal(signal.SIGCHLD, report_quietly)
