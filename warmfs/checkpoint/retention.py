"""Which steps are kept, and the pass after each commit that removes the others and what dead savers left.

Only files that a manifest lists, or whose names hold an attempt, are ever removed. A saver may be paused for
any time, so age says only when to try, and an attempt is made unable to succeed before its files go. One that
would create the manifest is named in a notice, which its saver looks for after committing. One that would
replace the manifest finds another version there.
"""

import contextlib
import errno
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from warmfs.checkpoint.errors import UNREADABLE, DamagedCheckpointError
from warmfs.checkpoint.run import (
    MANIFEST,
    TEMP_TAG,
    RootListing,
    Run,
    StepListing,
    attempt_of,
    step_of_shard,
    would_replace,
)
from warmfs.client import Entry, IfVersion, PendingUpload, is_changed
from warmfs.errors import logger, object_changed, os_error
from warmfs.options import one_of, parse_all, parse_count, parse_text
from warmfs.runtime import loop
from warmfs.urls import prefix_of

Metrics = Mapping[str, float]

_PATIENCE_SECONDS = 3600  # With an attempt that could still give a step worth keeping.
_PARSERS = {
    **dict.fromkeys(["keep_last", "keep_every", "keep_best"], parse_count),
    "best_metric": parse_text,
    "best_mode": one_of("min", "max"),
}


class RetentionPolicy(NamedTuple):
    keep_last: int = 0
    keep_every: int = 0
    keep_best: int = 0
    best_metric: str = ""
    best_mode: str = ""

    @classmethod
    def parse(cls, **given: Any) -> "RetentionPolicy":
        policy = cls(**parse_all(given, _PARSERS))
        if bool(policy.keep_best) != bool(policy.best_metric):
            raise ValueError("keep_best and best_metric go together, as in keep_best=1, best_metric='loss'")
        if policy.keep_best and not policy.best_mode:  # A wrong guess would delete the best for good.
            raise ValueError("keep_best needs best_mode: 'min', as for a loss, or 'max', as for an accuracy")
        return policy

    def for_best(self, metric: str | None, mode: str | None) -> "RetentionPolicy":
        """The policy that keeps only the best step. Our own mode says nothing about another metric."""
        asked = RetentionPolicy(
            keep_best=1, **parse_all({"best_metric": metric, "best_mode": mode}, _PARSERS)
        )
        if not (metric := asked.best_metric or self.best_metric):
            raise ValueError("best_step needs a metric, as in best_step('loss', 'min')")
        if not (mode := asked.best_mode or (self.best_mode if metric == self.best_metric else "")):
            raise ValueError("best_step needs a mode: 'min', as for a loss, or 'max', as for an accuracy")
        return asked._replace(best_metric=metric, best_mode=mode)

    @property
    def is_on(self) -> bool:
        return bool(self.keep_last or self.keep_every or self.keep_best)

    def keeps_forever(self, step: int) -> bool:
        return bool(self.keep_every) and step % self.keep_every == 0

    def ranked(self, steps: Mapping[int, Metrics]) -> list[int]:
        """The steps that have the metric, best first. Of equally good ones, the newer is the better."""
        sign = 1 if self.best_mode == "min" else -1
        scores = {step: sign * metrics.get(self.best_metric, math.nan) for step, metrics in steps.items()}
        return sorted((n for n in steps if not math.isnan(scores[n])), key=lambda n: (scores[n], -n))

    def kept(self, steps: Mapping[int, Metrics]) -> set[int]:
        """All steps are kept while none has the metric, since any may be the best."""
        best = self.ranked(steps)[: self.keep_best]
        if self.keep_best and not best:
            return set(steps)
        newest = sorted(steps, reverse=True)[: self.keep_last or 1]
        return {*newest, *best, *filter(self.keeps_forever, steps)}


class Summary(NamedTuple):
    """What retention remembers of a manifest."""

    entry: Entry
    metrics: Metrics
    attempts: frozenset[str]
    shard_sizes: dict[str, int]
    supersedes: frozenset[str]


class _Folder(NamedTuple):
    """What one step's folder holds."""

    listing: StepListing
    summary: Summary | None = None
    was_cleared: bool = False  # A notice names one of the committed attempts.
    is_remembered: bool = False  # From an earlier pass, which left nothing to do.
    uploads: Sequence[PendingUpload] = ()

    @property
    def is_whole(self) -> bool:
        return self.summary is not None and self.listing.has_all(self.summary.shard_sizes)

    @property
    def exists(self) -> bool:
        return self.is_whole or (self.summary is not None and not self.was_cleared)

    @property
    def is_sound(self) -> bool:
        return self.is_whole and not self.was_cleared

    @property
    def stray_files(self) -> dict[str, list[str]]:
        """The files of attempts that have not committed, by attempt."""
        committed = self.summary.attempts if self.summary else frozenset()
        files: dict[str, list[str]] = {}
        for name in self.listing.files:
            if (attempt := attempt_of(name)) and attempt not in committed:
                files.setdefault(attempt, []).append(name)
        return files

    def last_write(self, default: float) -> float:
        """A folder of hidden files alone may show no time."""
        entries = [*self.listing.files.values(), self.listing.directory]
        times = [entry.mtime for entry in entries if entry] + [upload.mtime for upload in self.uploads]
        return max((each for each in times if each is not None), default=default)


class Retention:
    """It remembers what it has seen, so that the cost of a pass does not grow with the run."""

    def __init__(self, run: Run, policy: RetentionPolicy) -> None:
        self.policy = policy
        self._run = run
        self._folders: dict[int, _Folder] = {}
        self._last_saved = 0
        self._foreign: set[int] = set()  # Folders in which only other people's files are left.
        self._first_seen: dict[int, float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Retention, (self._run, self.policy)

    def apply(self, saved: int, attempt: str, root: RootListing) -> None:
        """The pass after `attempt` has committed step `saved`. It leaves later steps alone."""
        client, policy = self._run.client, self.policy
        folders, uploads = client.workers.both(lambda: self._scan(saved, root), self._pending_uploads)
        summaries = {step: each.summary for step, each in folders.items() if each.summary}
        sound = {step: each.metrics for step, each in summaries.items() if folders[step].is_sound}
        if saved not in sound or self._was_rewound(saved, attempt, summaries):
            return
        existing = {step: each.metrics for step, each in summaries.items() if folders[step].exists}
        # A step that cannot be relied on must not push out one that can.
        kept = policy.kept(existing) | policy.kept(sound) | {saved}
        if policy.keep_best and not policy.ranked(existing):
            message = "No step has the metric %r as a number, so retention deletes nothing; they have %s"
            logger.warning(message, policy.best_metric, sorted(set[str]().union(*existing.values())))

        # The store's clock wrote the times, and ours may be behind it.
        now = max(client.options.clock.now_seconds(), summaries[saved].entry.mtime or 0)
        unlisted = _Folder(StepListing(None, {}, is_empty=True))
        due = {step: unlisted for step in uploads if step not in root.folders}
        due |= {step: each for step, each in folders.items() if step in uploads or not each.is_remembered}
        first_seen = self._first_seen = {step: self._first_seen.get(step, now) for step in due}

        def tidy(step: int) -> None:
            folder, summary = due[step]._replace(uploads=uploads.get(step, ())), due[step].summary
            would_be_kept = step in kept or policy.keep_best or step in policy.kept({**sound, step: {}})
            is_idle = now - folder.last_write(first_seen[step]) > _PATIENCE_SECONDS
            try:
                is_removed = False
                if summary and step not in kept:
                    is_removed = self._run.remove_step(step, summary.entry, summary.shard_sizes)
                version = summary.entry.version if summary and not is_removed else None
                is_hopeless = is_idle or (version is None and not would_be_kept)
                is_clear = self._clear_attempts(step, folder, version, even_live=is_hopeless)
                # A hidden file does not say which attempt it is of, so none that matters may be under way.
                if is_clear and (is_hopeless or is_removed or step == saved):
                    self._clear_folder(step, folder, has_manifest=version is not None)
            except OSError as error:
                logger.warning("Retention will try step %d again after the next save: %s", step, error)

        client.workers.map(tidy, [step for step in due if step <= saved])

    def surplus(self) -> dict[int, Summary]:
        """The committed steps that the policy does not keep, oldest first, for pruning without a save."""
        root, policy = self._run.list_root(), self.policy
        folders = self._scan(max(root.folders, default=0), root)
        summaries = {step: each.summary for step, each in sorted(folders.items()) if each.summary}
        if not (sound := {step: each for step, each in summaries.items() if folders[step].is_sound}):
            return {}
        known = {name for each in sound.values() for name in each.metrics}
        if policy.best_metric and policy.best_metric not in known:  # A typing error would cost the best step.
            raise ValueError(f"No step has the metric {policy.best_metric!r}; they have {sorted(known)}")
        # Neither an unsound step, nor one that a rewind is about to drop, may push out others.
        dropped = {attempt for each in summaries.values() for attempt in each.supersedes}
        lasting = {step: each for step, each in sound.items() if dropped.isdisjoint(each.attempts)}
        kept: set[int] = set()
        for steps in (summaries, sound, lasting):
            kept |= policy.kept({step: each.metrics for step, each in steps.items()})
        return {step: each for step, each in summaries.items() if step not in kept}

    def remove(self, step: int) -> bool:
        """Remove a step whatever the policy says. False if there is no such step."""
        run = self._run
        root, listing = run.client.workers.both(run.list_root, lambda: run.list_step(step))
        if not (entry := listing.files.get(MANIFEST)):
            return False
        if entry.is_link or step in root.links:
            cause = f"Step {step} is a link, so this would change another run; remove the link instead"
            raise os_error(errno.EINVAL, run.client.url(run.folder(step)), cause)
        try:
            if not (found := run.read(step)):
                return False
            is_removed = run.remove_step(step, found.entry, found.shard_sizes)
        except DamagedCheckpointError:  # Nothing says which shards are its own.
            if is_removed := run.remove_step(step, entry, []):
                self._clear_attempts(step, _Folder(listing), None, even_live=True)
        if not is_removed:
            raise object_changed(run.url, f"Step {step} was saved anew meanwhile, and so was not deleted")
        run.remove_if_empty(step)
        return True

    def best_step(self, policy: RetentionPolicy) -> int | None:
        run = self._run

        def metrics_of(step: int) -> Metrics:
            with contextlib.suppress(*UNREADABLE, FileNotFoundError):
                return run.with_step(step, lambda found: found.manifest.metrics)
            return {}

        steps = run.steps()
        found = dict(zip(steps, run.client.workers.map(metrics_of, steps), strict=True))
        return next(iter(policy.ranked(found)), None)

    def _scan(self, saved: int, root: RootListing) -> dict[int, _Folder]:
        """A link, or a step whose manifest cannot be read, is left out."""
        # After a rewind, the run comes to the later numbers again.
        self._foreign = {step for step in self._foreign if step < saved}
        steps = [step for step in root.folders if step not in root.links and step not in self._foreign]
        recent = set(steps[: (self.policy.keep_last or 1) + 1])

        def look(step: int) -> _Folder | None:
            before = self._folders.get(step)
            # A step can gain attempts for as long as it is the latest.
            is_final = step < min(saved, self._last_saved) and step not in recent
            is_final &= self.policy.keeps_forever(step)
            if is_final and before and before.is_whole and not before.stray_files:
                return before._replace(is_remembered=True)
            try:
                return self._read_folder(step, root, before.summary if before else None)
            except OSError as error:
                logger.warning("Retention leaves step %d alone: %s", step, error)
                return None

        found = zip(steps, self._run.client.workers.map(look, steps), strict=True)
        self._folders, self._last_saved = {step: folder for step, folder in found if folder}, saved
        return self._folders

    def _read_folder(self, step: int, root: RootListing, summary: Summary | None) -> _Folder | None:
        listing = self._run.list_step(step)
        if not (entry := listing.files.get(MANIFEST)):
            return _Folder(listing)
        if entry.is_link:
            return None
        if summary is None or summary.entry.version != entry.version:
            if not (found := self._run.read(step)):
                return None
            metrics, supersedes = found.manifest.metrics, found.manifest.supersedes
            summary = Summary(found.entry, metrics, found.attempts, found.shard_sizes, supersedes)
        return _Folder(listing, summary, self._run.was_cleared(step, summary.attempts, root))

    def _pending_uploads(self) -> dict[int, list[PendingUpload]]:
        """The unfinished uploads of shards, by step. They are billed, and show in no listing."""
        prefix, found = prefix_of(self._run.root), dict[int, list[PendingUpload]]()
        try:
            for upload in loop.run(self._run.client.pending_uploads(prefix)):
                if (step := step_of_shard(upload.name.removeprefix(prefix))) is not None:
                    found.setdefault(step, []).append(upload)
        except OSError as error:  # It takes a permission of its own, which many do not give.
            logger.info("Unfinished uploads are left to the bucket's lifecycle rule: %s", error)
        return found

    def _was_rewound(self, saved: int, attempt: str, summaries: Mapping[int, Summary]) -> bool:
        """If so, the steps below may be the new ones. A rewind commits first, and drops this step after."""
        entry = self._run.stat(saved)  # Only now, when all the others have been seen.
        is_gone = is_changed(summaries[saved].entry.version, entry)
        return is_gone or any(attempt in each.supersedes for each in summaries.values())

    def _clear_attempts(self, step: int, folder: _Folder, version: str | None, *, even_live: bool) -> bool:
        """Remove attempts that cannot commit while the manifest has `version`, or all. True if all go."""

        def is_doomed(attempt: str | None) -> bool:
            return even_live or not would_replace(attempt or "", version)

        stray = folder.stray_files
        if doomed := {attempt: names for attempt, names in stray.items() if is_doomed(attempt)}:
            self._delete_attempts(step, doomed)
        # A saver whose upload is aborted never comes to its commit.
        uploads = [each for each in folder.uploads if is_doomed(attempt_of(each.name.rpartition("/")[2]))]
        loop.run(self._run.client.abort_uploads(uploads))
        return len(doomed) == len(stray)

    def _delete_attempts(self, step: int, files: Mapping[str, Sequence[str]]) -> None:
        """As "Clearing an attempt" in docs/checkpoint-format.md has it. The order is what makes it safe."""
        run, abandoned = self._run, set(files)
        if creators := [attempt for attempt in files if would_replace(attempt, None)]:
            run.put_notice(step, creators)
        if current := run.read(step):
            abandoned -= current.attempts
            if any(would_replace(attempt, current.entry.version) for attempt in abandoned):
                # S3's versions are hashes, so the bytes must differ.
                run.put(current.entry.name, current.data + b"\n", IfVersion(current.entry.version))
        run.delete(step, [name for attempt in abandoned for name in files[attempt]])

    def _clear_folder(self, step: int, folder: _Folder, *, has_manifest: bool) -> None:
        if folder.listing.directory:
            loop.run(self._run.client.delete_temp_files([folder.listing.directory], TEMP_TAG))
        if not has_manifest:
            left = self._run.remove_if_empty(step)
            if not left.is_empty and not any(name == MANIFEST or attempt_of(name) for name in left.files):
                self._foreign.add(step)
