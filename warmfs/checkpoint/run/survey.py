"""What the folders of many steps hold, for retention and for finding the best step.

Folders are always listed afresh, many to a request. A manifest is read once, and remembered for as long as
the listings show its version. Where a step only has to be counted, its listing may do instead.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from warmfs.checkpoint.errors import UNREADABLE
from warmfs.checkpoint.run.folder import Notices, Run, StepListing
from warmfs.checkpoint.run.names import MANIFEST, attempt_of
from warmfs.client import Entry

Metrics = Mapping[str, float]
_Layout = tuple[int, ...]  # The sizes of a step's shards.


class Summary(NamedTuple):
    """What is remembered of a manifest."""

    entry: Entry
    metrics: Metrics
    attempts: frozenset[str]
    shard_sizes: dict[str, int]
    supersedes: frozenset[str]


class Folder(NamedTuple):
    """What one step's folder holds."""

    listing: StepListing
    summary: Summary | None = None
    is_whole: bool = False  # It has a manifest, and all the shards that this lists.
    was_cleared: bool = False  # A notice names one of the committed attempts.
    is_unread: bool = False  # The summary was made of the listing, and so has no metrics.

    @property
    def exists(self) -> bool:
        return self.is_whole or (self.summary is not None and not self.was_cleared)

    @property
    def is_sound(self) -> bool:
        return self.is_whole and not self.was_cleared

    @property
    def metrics(self) -> Metrics:
        return self.summary.metrics if self.summary else {}

    @property
    def stray_files(self) -> dict[str, list[str]]:
        """The files of attempts that have not committed, by attempt."""
        committed = self.summary.attempts if self.summary else frozenset()
        files: dict[str, list[str]] = {}
        for name in self.listing.files:
            if (attempt := attempt_of(name)) and attempt not in committed:
                files.setdefault(attempt, []).append(name)
        return files


class Survey:
    """Any thread may use it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._summaries: dict[int, Summary] = {}

    def look(
        self, steps: Iterable[int], notices: Notices, only_counted: Collection[int] = ()
    ) -> dict[int, Folder | OSError]:
        """One of the `only_counted` is whole, unread, if its shards have the sizes of a known step's."""
        wanted = sorted(steps, reverse=True)
        listings, layouts = self._run.list_together(wanted), set[_Layout]()

        def look(step: int) -> Folder | OSError:
            try:
                listing = listings.get(step) or self._run.list_step(step)
                may_pass = layouts and step not in notices and step not in self._summaries
                return (may_pass and _unread(listing, layouts)) or self._describe(step, listing, notices)
            except OSError as error:
                return error

        first, rest = [n for n in wanted if n not in only_counted], [n for n in wanted if n in only_counted]
        found = dict(zip(first, self._run.client.workers.map(look, first), strict=True))
        if rest:
            layouts.update(_layout(each.shard_sizes) for each in list(self._summaries.values()))
            found.update(zip(rest, self._run.client.workers.map(look, rest), strict=True))
        return found

    def metrics(self) -> dict[int, Metrics]:
        """Those of all the sound steps."""
        run, root = self._run, self._run.list_root()
        if step := run.read_root(root):
            return {step.number: step.manifest.metrics}
        while True:
            sound = {}
            for number, found in self.look(root.folders, root.notices()).items():
                if isinstance(found, Folder) and found.is_sound:
                    sound[number] = found.metrics
                elif isinstance(found, OSError) and not isinstance(found, UNREADABLE):
                    raise found
            # A step may have been removed just now, for a better one that has not been seen.
            if len(sound) == len(root.folders) or (later := run.list_root()).folders == root.folders:
                return sound
            root = later

    def forget(self, step: int) -> None:
        self._summaries.pop(step, None)

    def _describe(self, step: int, listing: StepListing, notices: Notices) -> Folder:
        entry, summary = listing.files.get(MANIFEST), self._summaries.get(step)
        if entry and (summary is None or summary.entry.version != entry.version):
            if not (found := self._run.read(step)):
                return Folder(listing)
            metrics, supersedes = found.manifest.metrics, found.manifest.supersedes
            summary = Summary(found.entry, metrics, found.attempts, found.shard_sizes, supersedes)
            self._summaries[step] = summary
        if not (entry and summary):
            self.forget(step)
            return Folder(listing)
        was_cleared = self._run.was_cleared(step, summary.attempts, notices)
        return Folder(listing, summary, listing.has_all(summary.shard_sizes), was_cleared)


def _layout(shard_sizes: Mapping[str, int]) -> _Layout:
    return tuple(sorted(shard_sizes.values()))


def _unread(listing: StepListing, layouts: Collection[_Layout]) -> Folder | None:
    """A lost shard, a short one and a dead saver's file each give a layout that no manifest has."""
    sizes = {name: entry.size for name, entry in listing.files.items() if attempt_of(name)}
    if not ((entry := listing.files.get(MANIFEST)) and entry.size and _layout(sizes) in layouts):
        return None
    attempts = frozenset(filter(None, map(attempt_of, sizes)))
    return Folder(listing, Summary(entry, {}, attempts, sizes, frozenset()), is_whole=True, is_unread=True)
