"""The order of one manager's saves, and saving in the background.

Saves run one at a time. A background save works on a staged copy of the arrays, on a thread of its own. Its
failure is kept until a call can raise it; if none does, the process ends with status 1. A signal handler
cannot wait for the call that it has interrupted, so its save runs beside the others.
"""

import atexit
import contextlib
import ctypes
import errno
import math
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmfs.checkpoint.arrays import TensorData
from warmfs.checkpoint.processes import JointSave
from warmfs.checkpoint.run.folder import Run
from warmfs.checkpoint.save import Attempt, Saver, SaveRequest
from warmfs.checkpoint.staging import Staging
from warmfs.checkpoint.state.encoder import Encoder
from warmfs.errors import describe, logger
from warmfs.runtime import forks, loop, signals
from warmfs.runtime.parallel import Latch

_STALL_SECONDS = 1.0  # Real seconds, since the machine is about to be taken away.
_MAX_STALL_CHECKS = 10
_LOST_TO_A_RIVAL = (errno.EEXIST, errno.ENOENT, errno.ECANCELED)
_AFTER_ALL_OTHERS = -sys.maxsize - 1  # A priority among the finalizers of multiprocessing.

_unraised: dict[Latch, str] = {}  # The saves whose failure no call has raised, in words.
_watched_child: int | None = None


class _Save:
    """One call of `save`."""

    tensors: Sequence[TensorData]
    trees: Mapping[str, Any]

    def __init__(self, request: SaveRequest) -> None:
        self.concurrent_steps: set[int] = set()
        self.request = request._replace(concurrent_steps=self.concurrent_steps)
        self.caller: int | None = threading.get_ident()  # None once it is in the background.
        self.attempt: Attempt | None = None
        self.joint: JointSave | None = None  # If other processes take part.
        self.is_overtaken = False  # A handler has stored this step.

    def encode(self, state: Any, run: Run) -> None:
        encoder = Encoder()
        self.trees, self.tensors = encoder.encode_state(state), encoder.tensors
        if joint := JointSave.of(run, self.request.step, self.tensors):
            self.joint, self.tensors = joint, joint.own(self.tensors)

    def copy(self) -> "_Save":
        other = _Save(self.request)
        other.tensors, other.trees = self.tensors, self.trees
        return other


class SaveQueue:
    """Any thread may call it, and so may a signal handler."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._background = SaveThread()
        self._staging = Staging()
        self._lock = forks.Lock()  # Guards the staged copy, and keeps saves from threads in order.
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        self._running: set[_Save] = set()

    def save(self, request: SaveRequest, state: Any, *, wait: bool) -> None:
        """An earlier failure is raised last, so that it costs no further step."""
        save, is_left_running = _Save(request), False
        is_reentered = any(each.caller == threading.get_ident() for each in list(self._running))
        if signals.handler_depth() or is_reentered:
            loop.run_isolated(signals.handler_depth() or 1, lambda: self._save_from_handler(save, state))
        else:
            is_left_running = self._save_in_turn(save, state, wait=wait)
        outcome = "is being saved" if is_left_running else "was saved"
        note = f"Step {request.step} {outcome} all the same."
        self._background.raise_failure(note, but_latest=is_left_running)

    def join(self) -> None:
        """Wait for the background save. If it has stalled, a signal handler does that save itself."""
        if not signals.handler_depth():
            self._background.join()
        elif not self._join_unless_stalled():
            for stalled in [each for each in list(self._running) if each.caller is None]:
                if not stalled.is_overtaken:
                    self._overtake(stalled.copy(), may_change=False)

    def wait(self) -> None:
        self.join()
        self._background.raise_failure()

    def close(self) -> None:
        if signals.handler_depth():  # The interrupted call may be filling the staged copy.
            self.wait()
            return
        with self._lock:
            try:
                self.wait()
            finally:
                self._staging.free()

    def _save_in_turn(self, save: _Save, state: Any, *, wait: bool) -> bool:
        """Returns whether it goes on in the background."""
        try:
            self._running.add(save)
            save.encode(state, self._saver.run)
            with self._lock:
                self._background.join()
                if wait:
                    self._store(save, may_change=True)
                    return False
                save.tensors = self._staging.take(self._saver.run.client.workers, save.tensors)
                subject = f"The background save of step {save.request.step} to {self._saver.run.url!r}"
                self._background.start(subject, lambda: self._store(save, may_change=False))
                save.caller = None
                return True
        finally:
            if save.caller is not None:
                self._running.discard(save)

    def _store(self, save: _Save, *, may_change: bool) -> None:
        try:
            save.attempt = Attempt(self._saver, save.request)
            if save.joint:
                save.joint.save(save.attempt, save.tensors, save.trees, may_change=may_change)
            else:
                save.attempt.save(save.tensors, save.trees, may_change=may_change)
        except (OSError, RuntimeError):
            if not save.is_overtaken:
                raise
        finally:
            self._running.discard(save)

    def _save_from_handler(self, save: _Save, state: Any) -> None:
        save.encode(state, self._saver.run)
        self._join_unless_stalled()
        self._overtake(save, may_change=True)

    def _overtake(self, save: _Save, *, may_change: bool) -> None:
        """Save beside those that are under way, as a second process might, but so that neither fails."""
        others, step = list(self._running), save.request.step
        rivals = [each for each in others if each.request.step == step]
        for other in others:
            other.concurrent_steps.add(step)
            save.concurrent_steps.add(other.request.step)
            if other.request.rewind and other.request.step <= step:  # It may not have dropped its steps yet.
                save.request = save.request._replace(rewind=True)
        was_overtaken = [rival.is_overtaken for rival in rivals]
        try:
            for rival in rivals:  # Now, since it may lose at any moment.
                rival.is_overtaken = True
            try:
                self._store(save, may_change=may_change)
            except OSError as error:
                # If no rival was admitted, a step that exists is not ours to replace.
                was_admitted = any(rival.attempt and rival.attempt.name for rival in rivals)
                if error.errno not in _LOST_TO_A_RIVAL or not was_admitted or save.joint:
                    raise
                save.request = save.request._replace(overwrite=True)
                self._store(save, may_change=may_change)
        except BaseException:
            for rival, before in zip(rivals, was_overtaken, strict=True):
                rival.is_overtaken = before
            raise

    def _join_unless_stalled(self) -> bool:
        """False if the background save has stalled. It may need what the interrupted call holds."""
        if any(each.joint and each.caller is None for each in list(self._running)):
            return self._background.join()  # It is quiet while it waits for the others, and cannot be redone.
        stats = self._saver.run.client.stats
        for _ in range(_MAX_STALL_CHECKS):  # Other threads' requests count too.
            requests = stats.counts.requests
            if self._background.join(_STALL_SECONDS):
                return True
            if stats.counts.requests == requests:
                break
        return False


class SaveThread:
    """Runs saves, and keeps the failures. A save must not end before the one that was started before it."""

    def __init__(self) -> None:
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        """The save goes on in the parent alone."""
        self._done: Latch | None = None
        self._failures: dict[Latch, BaseException] = {}  # By their save's latch.

    def start(self, subject: str, save: Callable[[], None]) -> Latch:
        """The latch opens once the save has ended, and its failure can be raised."""
        before, done, claim = self._done, Latch(), threading.Lock()
        _watch_child()

        def run() -> None:
            try:
                save()
            except BaseException as error:
                logger.error("%s failed: %s", subject, describe(error))  # The process may be exiting.
                error.add_note(f"{subject} failed so.")
                _unraised[done] = subject
                self._failures[done] = error
            finally:
                done.open()

        def run_unless_withdrawn() -> None:
            if claim.acquire(blocking=False):
                run()

        # Python waits for it at exit, in a child of multiprocessing too, where `atexit` does not run.
        thread = threading.Thread(target=run_unless_withdrawn, name="warmfs-checkpoint", daemon=False)
        try:
            self._done = done
            thread.start()
        except BaseException as error:  # It may be a signal handler's, and the thread under way.
            if not claim.acquire(blocking=False):
                raise
            if not (isinstance(error, RuntimeError) and "new thread" in str(error)):
                self._done = before
                raise
            run()  # An interpreter that is exiting starts no threads.
        if not threading.main_thread().is_alive():  # Nor will it wait for one any more.
            self.join()
        return done

    def join(self, seconds: float = math.inf) -> bool:
        """Returns whether the save has ended."""
        deadline = time.monotonic() + seconds
        while (done := self._done) and not done.is_open:  # A signal handler may have started another.
            if time.monotonic() >= deadline:
                return False
            done.wait_briefly()
        return True

    def raise_failure(self, *notes: str, but_latest: bool = False) -> None:
        """Raise the oldest failure, once. Any others are told in its notes."""
        failures = []
        for done in list(self._failures):
            if not (but_latest and done is self._done) and (failure := self._failures.pop(done, None)):
                if threading.current_thread().is_alive():  # An exit handler cannot set the status.
                    _unraised.pop(done, None)
                failures.append(failure)
        if failures:
            for note in (*(f"A later one failed too: {describe(each)}" for each in failures[1:]), *notes):
                failures[0].add_note(note)
            raise failures[0]


def _watch_child() -> None:
    """A forked child of multiprocessing leaves by `os._exit`, past all exit handlers."""
    global _watched_child
    is_forked = multiprocessing.get_start_method(allow_none=True) != "spawn"
    if multiprocessing.parent_process() and is_forked and _watched_child != os.getpid():
        _watched_child = os.getpid()
        multiprocessing.util.Finalize(None, _end_child, exitpriority=_AFTER_ALL_OTHERS)


def _end_child() -> None:
    threading._shutdown()  # type: ignore[attr-defined]  # It waits for the save, and would come next anyway.
    if _report_unraised():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)


def _report_unraised() -> bool:
    for subject in list(_unraised.values()):
        logger.error("%s failed, and no call has raised that in time; the exit status is 1", subject)
    return bool(_unraised)


class _ExitCheck:
    """`atexit` lets go of its arguments once every handler has run, and any of those may save or wait."""

    def __del__(self) -> None:
        if _report_unraised():
            # Python cannot change the status now. A C exit handler can, once Python has finished.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


os.register_at_fork(after_in_child=_unraised.clear)
atexit.register(lambda check: None, _ExitCheck())
