"""What each step's folder holds, at a cost that does not grow with the run."""

from typing import NamedTuple

from warmfs.checkpoint.format import names
from warmfs.checkpoint.policy import Metrics, Policy
from warmfs.checkpoint.run import Folder, Run, Step, Survey
from warmfs.errors import logger
from warmfs.stores.base import Entry


class Summary(NamedTuple):
    """What retention needs of a manifest."""

    entry: Entry
    metrics: Metrics
    attempts: frozenset[str]
    shard_sizes: dict[str, int]
    supersedes: frozenset[str]

    @classmethod
    def of(cls, step: Step) -> "Summary":
        manifest = step.manifest
        return cls(step.entry, manifest.metrics, step.attempts, step.shard_sizes, manifest.supersedes)


class Seen(NamedTuple):
    folder: Folder
    summary: Summary | None = None
    is_given_up: bool = False
    is_remembered: bool = False  # From an earlier pass, which left nothing to do.

    @property
    def is_whole(self) -> bool:
        return self.summary is not None and not self.folder.lacks(self.summary.shard_sizes)

    @property
    def stray_files(self) -> dict[str, list[str]]:
        """Those of attempts that have not committed, by attempt."""
        committed = self.summary.attempts if self.summary else frozenset()
        files: dict[str, list[str]] = {}
        for name in self.folder.files:
            if (attempt := names.attempt_of(name)) and attempt not in committed:
                files.setdefault(attempt, []).append(name)
        return files


class Inventory:
    def __init__(self, run: Run, policy: Policy) -> None:
        self._run = run
        self._policy = policy
        self._seen: dict[int, Seen] = {}
        self._saved_before = 0
        self._handed_over: set[int] = set()

    def hand_over(self, step: int) -> None:
        """Its folder holds only others' files from now on."""
        self._handed_over.add(step)

    def take(self, saved: int, survey: Survey) -> dict[int, Seen]:
        """A link, or a step whose manifest cannot be read, is left out."""
        # After a rewind, the run comes to these numbers again.
        self._handed_over = {step for step in self._handed_over if step < saved}
        passed_over = survey.links | self._handed_over
        steps = [step for step in survey.folders if step not in passed_over]
        recent = set(steps[: (self._policy.keep_last or 1) + 1])

        def look(step: int) -> Seen | None:
            before = self._seen.get(step)
            # A step can gain attempts for as long as it is the latest.
            is_old = (
                step < min(saved, self._saved_before)
                and step not in recent
                and self._policy.keeps_for_good(step)
            )
            if is_old and before and before.is_whole and not before.stray_files:
                return before._replace(is_remembered=True)
            try:
                return self._look_into(step, survey, before.summary if before else None)
            except OSError as error:
                logger.warning("Retention leaves step %d alone: %s", step, error)
                return None

        looks = zip(steps, self._run.backend.workers.map(look, steps), strict=True)
        self._seen, self._saved_before = {step: seen for step, seen in looks if seen}, saved
        return self._seen

    def _look_into(self, step: int, survey: Survey, summary: Summary | None) -> Seen | None:
        folder = self._run.look_into(step)
        if not (entry := folder.files.get(names.MANIFEST)):
            return Seen(folder)
        if entry.is_link:
            return None
        if summary is None or summary.entry.version != entry.version:
            if not (found := self._run.read(step)):
                return None
            summary = Summary.of(found)
        return Seen(folder, summary, self._run.was_given_up(step, summary.attempts, survey))
