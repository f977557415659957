"""The pass that follows a commit. It removes only files that a manifest lists or an attempt has named."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmfs.checkpoint import clearing
from warmfs.checkpoint.conditions import Conditions
from warmfs.checkpoint.format import names
from warmfs.checkpoint.policy import Metrics, Policy
from warmfs.checkpoint.run import UNREADABLE, Folder, Run, Step, Survey
from warmfs.errors import logger
from warmfs.filesystems.directories import delete
from warmfs.stores.base import Entry, PendingUpload, is_changed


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
    summary: Summary | None = None
    is_given_up: bool = False

    @property
    def is_whole(self) -> bool:
        return self.summary is not None and not self.folder.lacks(self.summary.shard_sizes)

    def leftovers(self, uploads: Sequence[PendingUpload] = ()) -> clearing.Leftovers:
        return clearing.Leftovers.find(
            self.folder, self.summary.attempts if self.summary else frozenset(), uploads
        )


class _Verdict(NamedTuple):
    is_kept: bool
    would_be_dropped: bool  # If it were committed now.
    is_idle: bool
    had_earlier_attempt: bool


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
        backend, policy = self._run.backend, self.policy
        seen, uploads = backend.workers.both(
            lambda: self._look(survey), lambda: clearing.pending_uploads(self._run)
        )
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
        kept = policy.kept(standing) | policy.kept(sound) | {saved}
        self._warn_of_unknown_metric(standing)
        # The store's clock wrote the times, and ours may be behind it.
        now = max(backend.options.clock.now_seconds(), seen[saved].folder.files[names.MANIFEST].mtime or 0)
        unlisted = {step: _Seen(Folder(None, {}, True)) for step in uploads if step not in survey.folders}

        def tidy(step: int) -> None:
            look = seen.get(step) or unlisted[step]
            left = look.leftovers(uploads.get(step, ()))
            is_wanted = step in kept or bool(policy.keep_best) or step in policy.kept({**sound, step: {}})
            verdict = _Verdict(
                step in kept, not is_wanted, left.are_idle(now), step == saved and found_leftovers
            )
            try:
                self._tidy(step, look.summary, left, verdict)
            except OSError as error:
                logger.warning("Retention will try step %d again after the next save: %s", step, error)

        backend.workers.map(tidy, [step for step in [*seen, *unlisted] if step <= saved])

    def _look(self, survey: Survey) -> dict[int, _Seen]:
        """A step whose manifest cannot be read is left out, and so left alone."""
        recent = set(survey.folders[: (self.policy.keep_last or 1) + 1])

        def look(step: int) -> _Seen | None:
            before = self._seen.get(step)
            is_settled = before and before.is_whole and not before.leftovers().files
            if is_settled and step not in recent and self.policy.keeps_for_good(step):
                return before  # Or each pass would cost more than the last.
            return self._look_into(step, survey, before.summary if before else None)

        looks = zip(survey.folders, self._run.backend.workers.map(look, survey.folders), strict=True)
        self._seen = {step: seen for step, seen in looks if seen}
        return self._seen

    def _look_into(self, step: int, survey: Survey, summary: Summary | None) -> _Seen | None:
        folder = self._run.look_into(step)
        if not (entry := folder.files.get(names.MANIFEST)):
            return _Seen(folder)
        if summary is None or summary.entry.version != entry.version:
            try:
                if not (found := self._run.read(step)):
                    return None
            except UNREADABLE as error:
                logger.warning("Retention leaves step %d alone: %s", step, error)
                return None
            summary = Summary.of(found)
        return _Seen(folder, summary, self._run.was_given_up(step, summary.attempts, survey))

    def _tidy(self, step: int, summary: Summary | None, left: clearing.Leftovers, verdict: _Verdict) -> None:
        run = self._run
        is_removed = summary is not None and not verdict.is_kept and remove_step(run, step, summary)
        version = summary.entry.version if summary and not is_removed else None
        is_hopeless = verdict.is_idle or (verdict.would_be_dropped and version is None)
        is_clear = clearing.clear(run, self._conditions, step, left, version, even_the_live=is_hopeless)
        is_deserted = version is None and (is_hopeless or is_removed)
        # Unfinished files are hidden, and may be anyone's, so it takes a sign that they are a dead saver's.
        if is_clear and left.folder.itself and (left.files or is_deserted or verdict.had_earlier_attempt):
            run.backend.store.sweep(left.folder.itself)
            if version is None:
                run.remove_if_empty(step)

    def _warn_of_unknown_metric(self, steps: Mapping[int, Metrics]) -> None:
        known, wanted = {name for metrics in steps.values() for name in metrics}, self.policy.best_metric
        if wanted and known and wanted not in known:
            logger.warning(
                "No step has the metric %r, so none is kept as best; they have %s", wanted, sorted(known)
            )
