"""Which steps are kept, and the pass after each commit that removes the others and what dead savers left.

Only files that a manifest lists, or whose names hold an attempt, are ever removed. A saver may be paused for
any time, so age says only when to try, and an attempt is made unable to succeed before its files go. One that
would create the manifest is named in a notice, which its saver looks for after committing. One that would
replace the manifest finds another version there.

A pass costs what it has to do, however long the run is. Memory of earlier passes says which folders to look
at, but a step goes only for what this pass has seen of it, and of all the steps that push it out.
"""

import errno
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

from warmfs.checkpoint.errors import DamagedCheckpointError
from warmfs.checkpoint.logs import log_removal
from warmfs.checkpoint.run.folder import Notices, RootListing, Run, StepListing
from warmfs.checkpoint.run.names import (
    LAST_STEP,
    MANIFEST,
    TEMP_TAG,
    attempt_of,
    step_of_shard,
    would_replace,
)
from warmfs.checkpoint.run.survey import Folder, Metrics, Summary, Survey
from warmfs.client import IfVersion, PendingUpload, is_changed
from warmfs.errors import logger, object_changed, os_error
from warmfs.options import one_of, parse_all, parse_count, parse_text
from warmfs.runtime import loop
from warmfs.urls import prefix_of

_PATIENCE_SECONDS = 3600  # With an attempt that could still give a step worth keeping.
_FIRST_SWEEP = 100  # A new process searches so many folders for what dead savers left, and the rest later.
_ALWAYS_READ = 10  # The newest steps. Older ones that `keep_last` keeps need only be counted.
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

    def displacing(self, steps: Mapping[int, Metrics]) -> set[int]:
        """The newest and the best, which are what pushes other steps out."""
        return {*sorted(steps, reverse=True)[: self.keep_last or 1], *self.ranked(steps)[: self.keep_best]}

    def kept(self, steps: Mapping[int, Metrics]) -> set[int]:
        """All steps are kept while none has the metric, since any may be the best."""
        if self.keep_best and not self.ranked(steps):
            return set(steps)
        return self.displacing(steps) | set(filter(self.keeps_forever, steps))


class Retention:
    def __init__(self, run: Run, policy: RetentionPolicy) -> None:
        self.policy = policy
        self._run = run
        self._survey = Survey(run)
        self._in_pass = threading.Lock()  # Guards the fields below.
        self._folders: dict[int, Folder | None] = {}  # As last seen. None if it is to be left alone.
        self._settled: set[int] = set()  # Folders that are known, or taken, to need no tidying.
        self._foreign: set[int] = set()  # Folders in which only other people's files are left.
        self._gone: set[int] = set()  # Folders that only the memory of an earlier listing still has.
        self._first_seen: dict[int, float] = {}
        self._last_saved = LAST_STEP
        self._swept_at: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Retention, (self._run, self.policy)

    def apply(self, saved: int, attempt: str, notices: Notices) -> None:
        """The pass after `attempt` has committed step `saved`. It leaves later steps alone."""
        if not self._in_pass.acquire(blocking=False):  # To wait could deadlock a signal handler.
            Retention(self._run, self.policy).apply(saved, attempt, notices)
            return
        try:
            self._apply(saved, attempt, notices)
        finally:
            self._in_pass.release()

    def surplus(self) -> dict[int, Summary]:
        """The committed steps that the policy does not keep, oldest first, for pruning without a save."""
        root, policy = self._run.list_root(), self.policy
        folders = self._look(set(root.folders) - root.links, root.notices())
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
        run, started = self._run, time.monotonic()
        root, listing = run.client.workers.both(run.list_recent, lambda: run.list_step(step))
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
                self._clear_attempts(step, Folder(listing), [], None, even_live=True)
        if not is_removed:
            raise object_changed(run.url, f"Step {step} was saved anew meanwhile, and so was not deleted")
        run.remove_if_empty(step)
        size = sum(each.size for name, each in listing.files.items() if attempt_of(name))
        log_removal("Deleted", run, [step], size, started)
        return True

    def best_step(self, policy: RetentionPolicy) -> int | None:
        return next(iter(policy.ranked(self._survey.metrics())), None)

    def _apply(self, saved: int, attempt: str, notices: Notices) -> None:
        client, policy, started = self._run.client, self.policy, time.monotonic()
        scanned, uploads = client.workers.both(lambda: self._scan(saved, notices), self._pending_uploads)
        steps, folders = scanned
        folders |= self._look(uploads.keys() - folders.keys(), notices)
        summaries = {step: each.summary for step, each in folders.items() if each.summary}
        sound = {step: each.metrics for step, each in folders.items() if each.is_sound}
        if saved not in sound or self._was_rewound(saved, attempt, summaries):
            return
        existing = {step: each.metrics for step, each in folders.items() if each.exists}
        # A step that cannot be relied on must not push out one that can.
        kept = policy.kept(existing) | policy.kept(sound) | {saved}
        kept.update(step for step, each in folders.items() if each.is_unread)
        presumed = self._presumed(steps, lambda folder: folder.is_sound)
        if policy.keep_best and steps <= self._folders.keys() and not policy.ranked(presumed):
            message = "No step has the metric %r as a number, so retention deletes nothing; they have %s"
            logger.warning(message, policy.best_metric, sorted(set[str]().union(*presumed.values())))

        # The store's clock wrote the times, and ours may be behind it.
        now = max(client.options.clock.now_seconds(), summaries[saved].entry.mtime or 0)
        # A step can gain attempts for as long as it is the latest.
        done = {step for step in kept - uploads.keys() if step < saved and _is_tidy(folders[step])}
        self._settled = (self._settled - folders.keys()) | done
        due = [step for step in folders if step <= saved and step not in done]
        first_seen = self._first_seen = {step: self._first_seen.get(step, now) for step in due}
        removed: set[int] = set()

        def tidy(step: int) -> None:
            folder, summary, pending = folders[step], folders[step].summary, uploads.get(step, [])
            is_idle = now - _last_write(folder.listing, pending, first_seen[step]) > _PATIENCE_SECONDS
            try:
                surplus = None if step in kept else summary
                if surplus and self._run.remove_step(step, surplus.entry, surplus.shard_sizes):
                    removed.add(step)
                version = summary.entry.version if summary and step not in removed else None
                is_hopeless = is_idle or (version is None and not self._would_keep(step, presumed))
                is_clear = self._clear_attempts(step, folder, pending, version, even_live=is_hopeless)
                # A hidden file does not say which attempt it is of, so none that matters may be under way.
                if is_clear and (is_hopeless or step in removed or step == saved):
                    self._clear_folder(step, folder, has_manifest=version is not None)
            except OSError as error:
                logger.warning("Retention will try step %d again after the next save: %s", step, error)

        client.workers.map(tidy, due)
        if removed:
            size = sum(sum(summaries[step].shard_sizes.values()) for step in removed)
            log_removal("Retention removed", self._run, removed, size, started)

    def _scan(self, saved: int, notices: Notices) -> tuple[set[int], dict[int, Folder]]:
        """All the run's folders, and a fresh look at those that matter now."""
        run, now, is_first = self._run, self._run.client.options.clock.now_seconds(), self._swept_at is None
        is_thorough = self._swept_at is not None and now - self._swept_at > _PATIENCE_SECONDS
        root = run.list_root() if is_thorough else run.list_recent(since=min(saved, self._last_saved))
        steps = self._steps_in(root, saved)
        if is_first:
            self._settled = {step for step in steps if step < saved}
        looked_at = steps - self._settled
        folders = self._look(looked_at, notices)
        wanted: set[int] = set()
        if is_first or is_thorough:
            swept = sorted(self._settled, reverse=True)[: None if is_thorough else _FIRST_SWEEP]
            own = folders[saved].summary if saved in folders else None
            wanted = self._suspects(swept, len(own.attempts) if own else 1, notices)
            self._settled -= wanted
            self._swept_at = now
        while wanted := (wanted | self._deciding(steps)) - looked_at:
            folders |= self._look(wanted, notices, self._only_counted(steps))
            looked_at |= wanted
        self._last_saved = saved
        return steps, folders

    def _steps_in(self, root: RootListing, saved: int) -> set[int]:
        """The folders that may hold something of ours. What is remembered of any other is dropped."""
        # After a rewind, the run comes to the later numbers again.
        self._foreign = {step for step in self._foreign if step < saved}
        self._gone.intersection_update(root.older)
        steps = {*root.folders, *root.older} - root.links - self._foreign - self._gone
        self._settled = {step for step in self._settled & steps if step < saved}
        for step in self._folders.keys() - steps:
            del self._folders[step]
            self._survey.forget(step)
        return steps

    def _suspects(self, steps: list[int], ranks: int, notices: Notices) -> set[int]:
        """Those in which, by the names of the files alone, a dead saver may have left something."""
        listings = self._run.list_together(steps)

        def is_suspect(step: int) -> bool:
            try:
                files = (listings.get(step) or self._run.list_step(step)).files
            except OSError:
                return True
            attempts = set(filter(None, map(attempt_of, files)))
            is_plain = len(attempts) <= ranks and all(would_replace(each, None) for each in attempts)
            return step in notices or MANIFEST not in files or not is_plain

        return set(compress(steps, self._run.client.workers.map(is_suspect, steps)))

    def _deciding(self, steps: set[int]) -> set[int]:
        """The steps that seem due to go and those that would push them out, or none if all seem to stay."""
        policy, existing = self.policy, self._presumed(steps, lambda folder: folder.exists)
        sound = self._presumed(steps, lambda folder: folder.is_sound)
        older = sorted(existing, reverse=True)[policy.keep_last or 1 :]
        if not (exposed := {step for step in older if not policy.keeps_forever(step)}):
            return set()
        if policy.keep_best and (unread := steps - self._folders.keys()):
            return unread
        surplus = exposed - policy.kept(existing) - policy.kept(sound)
        return surplus and surplus | policy.displacing(existing) | policy.displacing(sound)

    def _only_counted(self, steps: set[int]) -> set[int]:
        newest_first = sorted(self._presumed(steps, lambda folder: folder.is_sound), reverse=True)
        return set() if self.policy.keep_best else set(newest_first[_ALWAYS_READ : self.policy.keep_last])

    def _presumed(self, steps: set[int], counts: Callable[[Folder], bool]) -> dict[int, Metrics]:
        """The metrics of the steps that counted when they were last seen, or have never been."""
        seen = {step: each.metrics for step, each in self._folders.items() if each and counts(each)}
        return {step: {} for step in steps - self._folders.keys()} | seen

    def _would_keep(self, step: int, sound: Mapping[int, Metrics]) -> bool:
        return bool(self.policy.keep_best) or step in self.policy.kept({**sound, step: {}})

    def _look(
        self, steps: Collection[int], notices: Notices, only_counted: Collection[int] = ()
    ) -> dict[int, Folder]:
        """A step whose manifest is a link, or cannot be read, is left out."""
        folders = {}
        for step, found in self._survey.look(steps, notices, only_counted).items():
            if isinstance(found, OSError):
                logger.warning("Retention leaves step %d alone: %s", step, found)
            elif not (entry := found.listing.files.get(MANIFEST)) or (found.summary and not entry.is_link):
                folders[step] = found
                if found.listing.is_empty and not found.listing.directory:
                    self._gone.add(step)
            self._folders[step] = folders.get(step)
        self._settled -= set(steps) - folders.keys()
        return folders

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

    def _clear_attempts(
        self, step: int, folder: Folder, uploads: list[PendingUpload], version: str | None, *, even_live: bool
    ) -> bool:
        """Remove attempts that cannot commit while the manifest has `version`, or all. True if all go."""

        def is_doomed(attempt: str | None) -> bool:
            return even_live or not would_replace(attempt or "", version)

        stray = folder.stray_files
        if doomed := {attempt: names for attempt, names in stray.items() if is_doomed(attempt)}:
            self._delete_attempts(step, doomed)
        # A saver whose upload is aborted never comes to its commit.
        uploads = [each for each in uploads if is_doomed(attempt_of(each.name.rpartition("/")[2]))]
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

    def _clear_folder(self, step: int, folder: Folder, *, has_manifest: bool) -> None:
        if folder.listing.directory:
            loop.run(self._run.client.delete_temp_files([folder.listing.directory], TEMP_TAG))
        if not has_manifest:
            left = folder.listing if folder.listing.is_foreign else self._run.remove_if_empty(step)
            if left.is_empty or left.is_foreign:
                (self._gone if left.is_empty else self._foreign).add(step)


def _is_tidy(folder: Folder) -> bool:
    return folder.is_whole and not folder.stray_files


def _last_write(listing: StepListing, uploads: Iterable[PendingUpload], default: float) -> float:
    """A folder of hidden files alone may show no time."""
    entries = [*listing.files.values(), listing.directory]
    times = [entry.mtime for entry in entries if entry] + [upload.mtime for upload in uploads]
    return max((each for each in times if each is not None), default=default)
