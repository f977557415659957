"""A save from start to end, in the parts that a distributed one needs apart."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmfs.checkpoint.attempt import Attempt, Order
from warmfs.checkpoint.conditions import Conditions
from warmfs.checkpoint.format import names
from warmfs.checkpoint.format.manifest import Shard
from warmfs.checkpoint.hashing import with_checksums
from warmfs.checkpoint.policy import Policy
from warmfs.checkpoint.retention import Retention, Summary, remove_step
from warmfs.checkpoint.run import UNREADABLE, Run
from warmfs.checkpoint.state.encoding import Held
from warmfs.errors import logger
from warmfs.filesystems.copying import copy_version
from warmfs.filesystems.directories import delete
from warmfs.stores.base import Draft


class Saver:
    def __init__(self, run: Run, policy: Policy, *, single_writer: bool) -> None:
        self.run = run
        self._conditions = Conditions(run.backend, single_writer=single_writer)
        self._retention = Retention(run, self._conditions, policy)

    def new_attempt(self, order: Order) -> Attempt:
        return Attempt(self.run, self._conditions, order)

    def save(self, order: Order, held: Sequence[Held], trees: Mapping[str, Any], *, may_change: bool) -> None:
        attempt = self.new_attempt(order)
        with attempt.cleaning_up():
            shards = self.write(attempt, held, functools.partial(self.begin, attempt), may_change=may_change)
            self.commit(attempt, shards, trees)

    def begin(self, attempt: Attempt) -> None:
        attempt.begin()
        attempt.require_conditions()

    def write(
        self, attempt: Attempt, held: Sequence[Held], begin: Callable[[], None], *, may_change: bool
    ) -> list[Shard]:
        """Hashing needs the cores and `begin` the network, so they run together."""
        workers = self.run.backend.workers
        _, hashed = workers.both(begin, lambda: with_checksums(workers, held))
        return attempt.write(hashed, may_change=may_change)

    def commit(self, attempt: Attempt, shards: Sequence[Shard], trees: Mapping[str, Any]) -> None:
        survey, step = attempt.commit(shards, trees), attempt.order.step
        if attempt.later_steps:
            self._retention.forget()
            for later in attempt.later_steps:  # Oldest first: until the last has gone, the run is as it was.
                self._drop(later)
            survey = self.run.survey()
        try:
            if attempt.replaced:
                self.run.delete(step, attempt.replaced.shard_sizes)
            if self._retention.policy.is_on:
                self._retention.apply(step, survey, found_leftovers=attempt.found_leftovers)
        except OSError as error:  # The step is safe, and that is no reason to stop a training run.
            logger.warning("Step %d is saved, but older files could not be removed: %s", step, error)

    def _drop(self, step: int) -> None:
        """Without retention nothing is ever deleted, so the manifest is only set aside."""
        run = self.run
        with contextlib.suppress(*UNREADABLE):
            if self._retention.policy.is_on and (found := run.read(step)):
                remove_step(run, step, Summary.of(found))
                run.remove_if_empty(step)
                return
        if entry := run.stat(step):
            aside = run.name(step, names.new_rewound())
            copy_version(run.backend, entry, Draft(aside))
            run.backend.forget(aside)
            delete(run.backend, [entry])
