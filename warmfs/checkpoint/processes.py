"""Saving and restoring on all the processes of a JAX job, when its arrays span them.

Each process writes its own shards, and the first one commits them all with one manifest. The processes talk
through the key-value store of JAX's coordination service. That involves no device, so a background thread may
do it while training runs its own collectives.
"""

import contextlib
import errno
import functools
import itertools
import json
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from warmfs.checkpoint.arrays import TensorData, adapter_for, library_of, library_of_device
from warmfs.checkpoint.errors import brief, damaged
from warmfs.checkpoint.manifest import Dtype, Shard, Tensor, checksum
from warmfs.checkpoint.ranks import jax_service
from warmfs.checkpoint.run.folder import Run, Step
from warmfs.checkpoint.save import Attempt
from warmfs.checkpoint.state.template import Template
from warmfs.checkpoint.state.tree import MAX_DEPTH, is_bulk
from warmfs.errors import describe, object_changed, os_error
from warmfs.runtime.cancellation import raise_if_cancelled
from warmfs.runtime.parallel import try_to_start

T = TypeVar("T")

ARRIVAL_SECONDS = 600.0  # How much later than this process another may make the same call.
SILENCE_SECONDS = 60.0  # After which one that has made it counts as dead. A slow upload is no silence.
_BEATS_PER_SILENCE = 12
_POLL_SECONDS = 0.5
_HEAD_START_SECONDS = 2.0  # For the first process, when any could save alone.
_MAX_ROUNDS = 5

_counts = defaultdict[str, Iterator[int]](itertools.count)  # Of this process's meetings, by topic.


class JointSave:
    """One process's part in saving a state that has arrays on several."""

    def __init__(self, run: Run, step: int, tensors: Sequence[TensorData], members: list[int]) -> None:
        self._run, self._step = run, step
        self._expected = {each.tensor for each in tensors}
        self._is_replicated = all(each.body.holders in ((), members) for each in tensors)
        kind = "replicated" if self._is_replicated else "sharded"
        self._meeting = _Meeting(run.url, f"{kind} save of step {step}", members)

    @classmethod
    def of(cls, run: Run, step: int, tensors: Sequence[TensorData]) -> Self | None:
        """None if this process saves by itself."""
        members = sorted({holder for each in tensors for holder in each.body.holders})
        if all(each.body.holders in ((), members) for each in tensors) and not (members and jax_service()):
            return None
        return cls(run, step, tensors, members)

    def own(self, tensors: Sequence[TensorData]) -> Sequence[TensorData]:
        """Those that this process may have to write."""
        return tensors if self._is_replicated else _share_of(self._meeting.me, self._meeting.first, tensors)

    def save(
        self, attempt: Attempt, own: Sequence[TensorData], trees: Mapping[str, Any], *, may_change: bool
    ) -> None:
        """As `Attempt.save`. It returns on every process only once the step is committed."""
        with self._meeting as meeting:
            if self._is_replicated:
                self._save_once(lambda: attempt.save(own, trees, may_change=may_change))
            elif meeting.me == meeting.first:
                meeting.send("admission", lambda: _cleaning_up(attempt, attempt.begin))
                write = functools.partial(attempt.write, own, lambda: None, may_change=may_change)
                meeting.send("outcome", lambda: _cleaning_up(attempt, self._commit, attempt, write, trees))
            else:
                meeting.receive(meeting.first, "admission")
                write = functools.partial(attempt.write, own, attempt.admit, may_change=may_change)
                meeting.send("report", lambda: _cleaning_up(attempt, write))
                meeting.receive(meeting.first, "outcome")  # The shards are now the first one's to remove.

    def _commit(self, attempt: Attempt, write: Callable[[], list[Shard]], trees: Mapping[str, Any]) -> None:
        reports, errors = self._meeting.collect(write)
        attempt.adopt(shards := [_shard_from(*record) for report in reports for record in report])
        if errors:
            raise errors[0]
        written = Counter(tensor._replace(checksums=()) for shard in shards for tensor in shard.tensors)
        if odd := [each for each in (*self._expected, *written) if written[each] != (each in self._expected)]:
            raise ValueError(f"The processes' states differ in {brief(odd[0].name)}, so nothing was kept")
        attempt.commit(shards, trees)

    def _save_once(self, save: Callable[[], None]) -> None:
        """Each process has the whole state, so any of them may call `save`, and one does the work."""
        meeting = self._meeting
        if (saver := meeting.elect()) == meeting.me:
            meeting.send("outcome", save)
            return
        meeting.receive(saver, "outcome")
        if (latest := self._run.latest_step()) is None or latest < self._step:
            save()  # The folder is on a disk of each machine's own.


def restore_jointly(
    run: Run, number: int | None, places: Any, restore: Callable[[int | None], tuple[Step, T]]
) -> tuple[Step, T]:
    """If the shardings in `places` span processes, all of those get the same step, or all raise.

    They can find different ones, since a step may arrive meanwhile, and since each sees only the damage in
    its own bytes. They then try again from the oldest.
    """
    if not (jax_service() and len(members := sorted(set(_processes_in(places, Template())))) > 1):
        return restore(number)
    results: list[tuple[Step, T]] = []

    def report() -> tuple[int, str]:
        results.append(restore(number))
        return results[0][0].number, results[0][0].manifest.attempt

    def compare() -> list[Any]:
        reports, errors = meeting.collect(report)
        if errors:
            raise errors[0]
        return sorted(set(map(tuple, reports)))

    for _ in range(_MAX_ROUNDS):
        results.clear()
        with _Meeting(run.url, "restore", members) as meeting:
            if meeting.me == meeting.first:
                found = meeting.send("outcome", compare)
            else:
                meeting.send("report", report)
                found = meeting.receive(meeting.first, "outcome")
        if len(found) == 1:
            return results[0]
        number = found[0][0]
    raise object_changed(run.url, "The processes kept finding different saves; do they share this folder?")


class _Meeting:
    """The messages of one call that all `members` make. Calls on a topic are matched by their order.

    As a context, it keeps showing the others that this process is alive.
    """

    def __init__(self, url: str, topic: str, members: list[int]) -> None:
        self.me, self.first = sys.modules["jax"].process_index(), members[0]
        self._url, self._topic, self._members, self._service = url, topic, members, jax_service()
        if self._service is None:
            raise RuntimeError(f"A {topic} on several processes needs jax.distributed.initialize()")
        if self.me not in members:
            raise ValueError(f"Process {self.me} has no part in arrays that are on processes {members}")
        name = checksum(f"{topic} {url}".encode(errors="backslashreplace"))
        self._folder = f"warmfs/{name}/{next(_counts[name])}"
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        self._started = time.monotonic()
        self._heart = threading.Thread(target=self._beat, name="warmfs-heartbeat", daemon=True)
        try_to_start(self._heart)
        return self

    def __exit__(self, *exception: object) -> None:
        self._has_ended.set()
        if self._heart.is_alive():  # It must not be inside JAX when that shuts down.
            self._heart.join()

    def send(self, name: str, work: Callable[[], T]) -> T:
        """Do the work, and tell the others its result or its error."""
        key = f"{self._folder}/{self.me}/{name}"
        try:
            value = work()
        except BaseException as error:
            with contextlib.suppress(OSError):
                self._ask("key_value_set", key, json.dumps({"error": _error_record(error)}))
            raise
        self._ask("key_value_set", key, json.dumps({"value": value}))
        return value

    def receive(self, sender: int, name: str) -> Any:
        """What that process sent. Its error is raised here."""
        beat, deadline = None, self._started + ARRIVAL_SECONDS
        while (text := self._get(f"{sender}/{name}", _POLL_SECONDS)) is None:
            raise_if_cancelled()
            latest = self._ask("key_value_try_get", f"{self._folder}/{sender}/beat", unless="NOT_FOUND")
            if latest not in (None, beat):
                beat, deadline = latest, time.monotonic() + SILENCE_SECONDS
            elif time.monotonic() > deadline:
                cause = f"Process {sender} stopped answering during the {self._topic}"
                if not beat:
                    cause = f"Process {sender} never began the {self._topic}; all must make the same call"
                raise os_error(errno.ETIMEDOUT, self._url, cause)
        if "error" in (message := json.loads(text)):
            raise _error_from(self._url, sender, *message["error"])
        return message["value"]

    def collect(self, work: Callable[[], Any]) -> tuple[list[Any], list[Exception]]:
        """On the first process: its own result with the others' reports, and all the errors."""
        values, errors = [], []
        for member in self._members:
            try:
                values.append(work() if member == self.me else self.receive(member, "report"))
            except Exception as error:
                errors.append(error)
            with contextlib.suppress(OSError):  # A report may be large, and nobody else reads it.
                self._ask("key_value_delete", f"{self._folder}/{member}/report")
        return values, errors

    def elect(self) -> int:
        """One of the processes that make this call; the first one, unless it is late."""
        if self.me == self.first or self._get("elected", _HEAD_START_SECONDS) is None:
            self._ask("key_value_set", f"{self._folder}/elected", str(self.me), unless="ALREADY_EXISTS")
        return int(self._ask("key_value_try_get", f"{self._folder}/elected"))

    def _beat(self) -> None:
        key = f"{self._folder}/{self.me}/beat"
        with contextlib.suppress(OSError):
            for count in itertools.count():
                self._ask("key_value_set", key, str(count), True)  # It may overwrite.
                if self._has_ended.wait(SILENCE_SECONDS / _BEATS_PER_SILENCE):
                    break
            self._ask("key_value_delete", key)

    def _get(self, name: str, seconds: float) -> Any:
        key, milliseconds = f"{self._folder}/{name}", int(seconds * 1000)
        return self._ask("blocking_key_value_get", key, milliseconds, unless="DEADLINE_EXCEEDED")

    def _ask(self, method: str, *arguments: Any, unless: str | None = None) -> Any:
        """None if the service answers with the status `unless`."""
        try:
            return getattr(self._service, method)(*arguments)
        except RuntimeError as error:
            if unless and str(error).startswith(unless):
                return None
            cause = f"JAX's coordination service failed during the {self._topic}: {brief(str(error))}"
            raise os_error(errno.ECONNABORTED, self._url, cause) from error


def _processes_in(tree: Any, template: Template, depth: int = 0) -> Iterator[int]:
    sharding = adapter_for("jax").device_of(tree) if library_of(tree) == "jax" else tree
    if library_of_device(sharding) == "jax" and hasattr(sharding, "device_set"):
        yield from (device.process_index for device in sharding.device_set)
    elif depth <= MAX_DEPTH and not is_bulk(tree):
        for child in (template.children(tree) or {}).values():
            yield from _processes_in(child, template, depth + 1)


def _share_of(me: int, first: int, tensors: Sequence[TensorData]) -> list[TensorData]:
    """Every process works out the same shares. A replica goes to the holder that has least to write."""
    loads, mine = Counter[int](), set()
    for tensor, body in sorted(tensors, key=lambda each: (len(each.body.holders), each.tensor.name)):
        writer = min(body.holders or [first], key=loads.__getitem__)
        loads[writer] += body.size if body.holders else 0  # Other values may differ between the processes.
        if writer == me:
            mine.add(tensor.name)
    return [each for each in tensors if each.tensor.name in mine]


def _cleaning_up(attempt: Attempt, work: Callable[..., T], *arguments: Any) -> T:
    with attempt.cleaning_up():
        return work(*arguments)


def _shard_from(name: str, header_size: int, header_checksum: str, records: Any, version: str) -> Shard:
    """JSON has made lists of its tuples."""
    tensors = (Tensor(key, Dtype(*dtype), tuple(shape), tuple(sums)) for key, dtype, shape, sums in records)
    return Shard(name, header_size, header_checksum, tuple(tensors), version)


def _error_record(error: BaseException) -> tuple[int | None, bool, str]:
    if isinstance(error, OSError):
        return error.errno or errno.EIO, False, error.strerror or describe(error)
    return None, isinstance(error, ValueError), describe(error)


def _error_from(url: str, sender: int, code: int | None, is_value_error: bool, text: str) -> Exception:
    """A program that handles the error then does so on every process."""
    cause = f"Process {sender} failed: {text}"
    if code is None:
        return ValueError(cause) if is_value_error else RuntimeError(cause)
    return damaged(url, cause) if code == errno.EBADMSG else os_error(code, url, cause)
