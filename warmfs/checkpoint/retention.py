"""The pass that follows a commit. It removes only files that a manifest lists or an attempt has named."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from warmfs.checkpoint import clearing
from warmfs.checkpoint.conditions import Conditions
from warmfs.checkpoint.format import names
from warmfs.checkpoint.policy import Metrics, Policy
from warmfs.checkpoint.run import UNREADABLE, Folder, Run, Step, Survey
from warmfs.errors import logger
from warmfs.filesystems.directories import delete
from warmfs.stores.base import Entry, is_changed

_PATIENCE_SECONDS = 3600  # With an attempt that could still give a step worth keeping.


class Summary(NamedTuple):
    """What retention needs of a manifest."""

    entry: Entry
    metrics: Metrics
    attempts: frozenset[str]
    shard_sizes: dict[str, int]

    @classmethod
    def of(cls, step: Step) -> "Summary":
        return cls(step.entry, step.manifest.metrics, step.attempts, step.shard_sizes)


class _Seen(NamedTuple):
    folder: Folder
    summary: Summary | None
    is_given_up: bool = False

    @property
    def is_whole(self) -> bool:
        return self.summary is not None and not self.folder.lacks(self.summary.shard_sizes)

    @property
    def leftovers(self) -> dict[str, list[str]]:
        return clearing.leftovers(self.folder, self.summary.attempts if self.summary else frozenset())


def remove_step(run: Run, step: int, summary: Summary) -> bool:
    """False if it has been replaced. Not every store honours a delete's condition, so this looks first."""
    if (entry := run.stat(step)) and is_changed(summary.entry.version, entry):
        return False
    delete(run.backend, [summary.entry])
    run.delete(step, summary.shard_sizes)
    return True


class Retention:
    def __init__(self, run: Run, conditions: Conditions, policy: Policy) -> None:
        self.policy = policy
        self._run = run
        self._conditions = conditions
        self._seen: dict[int, _Seen] = {}

    def forget(self) -> None:
        self._seen = {}

    def apply(self, saved: int, survey: Survey, *, found_leftovers: bool) -> None:
        """A step whose manifest cannot be read is left alone, and counts for nothing."""
        each = self._run.backend.workers.map
        recent = set(survey.folders[: (self.policy.keep_last or 1) + 1])
        looks = each(lambda step: self._look(step, survey, is_recent=step in recent), survey.folders)
        self._seen = seen = {step: look for step, look in zip(survey.folders, looks, strict=True) if look}
        standing = {
            step: look.summary.metrics
            for step, look in seen.items()
            if look.summary and (look.is_whole or not look.is_given_up)
        }
        # A step that cannot be relied on must not push out one that can.
        sound = {
            step: standing[step] for step in standing if seen[step].is_whole and not seen[step].is_given_up
        }
        if saved not in sound:
            return
        kept = self.policy.kept(standing) | self.policy.kept(sound) | {saved}
        self._warn_of_unknown_metric(standing)
        # The store's clock wrote the times, and ours may be behind it.
        now = max(
            self._run.backend.options.clock.now_seconds(), seen[saved].folder.files[names.MANIFEST].mtime or 0
        )

        def tidy(step: int) -> None:
            with _logging_failure(step):
                is_pointless = not self.policy.keep_best and step not in self.policy.kept({**sound, step: {}})
                was_crowded = step == saved and found_leftovers
                self._tidy(step, seen[step], now, step in kept, is_pointless, was_crowded)

        each(tidy, [step for step in seen if step <= saved])

    def _look(self, step: int, survey: Survey, *, is_recent: bool) -> _Seen | None:
        before = self._seen.get(step)
        if (
            before
            and not is_recent
            and self.policy.keeps_for_good(step)
            and before.is_whole
            and not before.leftovers
        ):
            return before  # Or each pass would cost more than the last.
        folder = self._run.look_into(step)
        if not (entry := folder.files.get(names.MANIFEST)):
            return _Seen(folder, None)
        summary = before.summary if before else None
        if summary is None or summary.entry.version != entry.version:
            try:
                if not (found := self._run.read(step)):
                    return None
            except UNREADABLE as error:
                logger.warning("Retention leaves step %d alone: %s", step, error)
                return None
            summary = Summary.of(found)
        return _Seen(folder, summary, self._run.was_given_up(step, summary.attempts, survey))

    def _tidy(
        self, step: int, seen: _Seen, now: float, is_kept: bool, is_pointless: bool, was_crowded: bool
    ) -> None:
        run, files, summary = self._run, seen.leftovers, seen.summary
        is_removed = summary is not None and not is_kept and remove_step(run, step, summary)
        version = summary.entry.version if summary and not is_removed else None
        entries = [*seen.folder.files.values(), *filter(None, [seen.folder.itself])]
        is_idle = now - max((entry.mtime or 0 for entry in entries), default=0) > _PATIENCE_SECONDS
        is_hopeless = is_idle or (is_pointless and version is None)
        doomed = {
            name: files[name] for name in files if is_hopeless or not names.would_replace(name, version)
        }
        if doomed:
            clearing.clear(run, self._conditions, step, doomed)
        is_deserted = version is None and (is_hopeless or is_removed)
        if len(doomed) == len(files) and (doomed or is_deserted or was_crowded) and seen.folder.itself:
            run.backend.store.sweep(seen.folder.itself)
            if version is None:
                run.remove_if_empty(step)

    def _warn_of_unknown_metric(self, steps: Mapping[int, Metrics]) -> None:
        known, wanted = {name for metrics in steps.values() for name in metrics}, self.policy.best_metric
        if wanted and known and wanted not in known:
            logger.warning(
                "No step has the metric %r, so none is kept as best; they have %s", wanted, sorted(known)
            )


@contextlib.contextmanager
def _logging_failure(step: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.warning("Retention will try step %d again after the next save: %s", step, error)
