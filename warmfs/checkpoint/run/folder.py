"""The folder that holds a run's steps, and what the store has there now.

Other processes save and remove steps at any time, so the methods that find a step look again whenever a race
could make them miss one. A `Run` remembers which folders it has seen, but only to choose its listings, so
that a long run costs no more requests than a short one.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, groupby, islice
from typing import NamedTuple, TypeVar

from warmfs.checkpoint import manifest
from warmfs.checkpoint.errors import UNREADABLE, DamagedCheckpointError, Malformed, parsing
from warmfs.checkpoint.manifest import SHARD_NAME, Manifest
from warmfs.checkpoint.run import names
from warmfs.checkpoint.run.names import LAST_STEP, MANIFEST, TEMP_TAG, attempt_of, attempts_of, folder_name
from warmfs.client import (
    Client,
    Condition,
    Entry,
    WriteSpec,
    check_condition,
    is_changed,
    retry_read,
)
from warmfs.errors import MISSING, ObjectChangedError, logger, object_changed, os_error
from warmfs.runtime import loop
from warmfs.urls import prefix_of

T = TypeVar("T")

Notices = Mapping[int, Sequence[str]]  # Their names, by step.

_FEW = 8  # So many folders are looked at one by one.
_PAGE = 900  # So many folders fit into one page of any store's listing, with some other files.
_RECENT = 20
_FIRST_UNPADDED = 10**7  # From here on, the order of names is not that of steps.
_STEPS_PER_PAGE = 32  # A listing that gets through fewer is slower than a request for each.
_MAX_TOGETHER = 2000
_MAX_TRIES = 5


class Step(NamedTuple):
    number: int
    folder: str
    entry: Entry  # The manifest's.
    data: bytes
    manifest: Manifest

    @property
    def attempts(self) -> frozenset[str]:
        return attempts_of(self.manifest.attempt, self.manifest.shards)

    @property
    def shard_sizes(self) -> dict[str, int]:
        return {shard.name: shard.size for shard in self.manifest.shards}


class RootListing(NamedTuple):
    folders: list[int]  # Newest first. Not all are committed.
    notices: Callable[[], Notices]  # If the listing has skipped them, the first call makes a request.
    floor: int = 0  # The listing has skipped the folders below this.
    older: Sequence[int] = ()  # Those of them that earlier listings have shown.
    links: frozenset[int] = frozenset()  # Folders that are some other run's.
    may_be_a_step: bool = False  # The root may itself be one step's folder, copied or named directly.
    has_shards: bool = False


class StepListing(NamedTuple):
    directory: Entry | None
    files: dict[str, Entry]  # By base name.
    is_empty: bool

    def has_all(self, sizes: Mapping[str, int]) -> bool:
        return all(name in self.files and self.files[name].size == size for name, size in sizes.items())

    @property
    def is_foreign(self) -> bool:
        """Whether it holds something, and nothing of ours."""
        return not self.is_empty and not any(name == MANIFEST or attempt_of(name) for name in self.files)


class Run:
    def __init__(self, client: Client, root: str, *, single_writer: bool = False) -> None:
        self.client = client
        self.root = root
        self.url = client.url(root)
        self.single_writer = single_writer
        self._known: list[int] = []  # The folders as last listed, newest first.
        self._can_skip = False  # The store can start a listing at any name, and has shown them in order.

    def folder(self, step: int) -> str:
        return prefix_of(self.root) + folder_name(step)

    def name(self, step: int, base_name: str = MANIFEST) -> str:
        return f"{self.folder(step)}/{base_name}"

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return self._find_stable(self.list_root, lambda root: sorted(self._committed(root.folders, root)))

    def latest_step(self) -> int | None:
        def find(root: RootListing) -> list[int]:
            return list(islice(self.committed(self.newest_first(root), root), 1))

        return max(self._find_stable(self.list_recent, find), default=None)

    def step_after(self, last: int) -> int | None:
        if (step := self._next_of_backlog(last)) is not None:
            return step
        root = self.list_recent(since=last)
        later = (step for step in reversed(root.folders) if step > last)
        found = self.committed(later, root) if root.folders else self.steps()
        return next((step for step in found if step > last), None)

    def with_step(self, number: int | None, use: Callable[[Step], T], *, fallback: bool = False) -> T:
        """Use that step or the latest, and start over if it is removed or replaced meanwhile."""
        for _ in range(_MAX_TRIES - 1):
            with contextlib.suppress(ObjectChangedError):
                return self._with_step_once(number, use, fallback)
        return self._with_step_once(number, use, fallback)

    def newest_first(self, root: RootListing) -> Iterator[int]:
        """All the folders. Those that the listing has skipped are listed if the caller comes to them."""
        yield from root.folders
        if root.floor:
            yield from (step for step in self.list_root().folders if step < root.floor)

    def committed(self, steps: Iterable[int], root: RootListing) -> Iterator[int]:
        """The first few are looked at one by one, since most callers want just one."""
        steps = iter(steps)
        yield from (step for step in islice(steps, _FEW) if self.is_committed(step, root))
        while some := list(islice(steps, _PAGE)):
            yield from self._committed(some, root)

    def is_committed(self, step: int, root: RootListing) -> bool:
        if step not in root.notices():
            return self.stat(step) is not None
        try:
            found = self.read(step)
        except UNREADABLE:
            return True
        return found is not None and not self._is_void(found, root.notices())

    def is_current(self, step: Step) -> bool:
        """Whether the step has been neither removed nor replaced since it was read."""
        notices = self.list_notices()
        try:
            now = self.read_root(self.list_root()) if step.folder == self.root else self.read(step.number)
        except UNREADABLE:
            return True
        return bool(now and now.manifest.attempt == step.manifest.attempt and not self._is_void(now, notices))

    def was_cleared(self, step: int, attempts: Iterable[str], notices: Notices) -> bool:
        """Whether a notice names one of these attempts, so that their shards are gone or may go."""

        def read(name: str) -> bytes:
            with parsing(self.client.url(name), "The notice"), contextlib.suppress(*MISSING):
                return read_document(self.client, name, manifest.MAX_BYTES)[1]
            return b""

        named = b"\n".join(self.client.workers.map(read, notices.get(step, []))).split()
        return not set(named).isdisjoint(attempt.encode() for attempt in attempts)

    def list_root(self) -> RootListing:
        entries = loop.run(self.client.list_prefix(prefix := prefix_of(self.root)))
        files = [entry.name[len(prefix) :] for entry in entries if not entry.is_directory]
        folders, notices = self._folders_in(entries), self._notices_in(entries)
        listed = [entry.name + "/" for entry in folders.values()]
        self._can_skip = self.client.can_list_after and len(listed) > _FEW and listed == sorted(listed)
        self._known = known = sorted(folders, reverse=True)
        return RootListing(
            known,
            lambda: notices,
            links=frozenset(step for step, entry in folders.items() if entry.is_link),
            may_be_a_step=not folders and (MANIFEST in files or not self.client.limits.has_listings),
            has_shards=any(map(SHARD_NAME.fullmatch, files)),
        )

    def list_recent(self, since: int = LAST_STEP) -> RootListing:
        """Of a run that is known to be long, only the newest folders and those from `since` on."""
        known = self._known
        if not self._can_skip or len(known) <= _PAGE or since <= 0:
            return self.list_root()
        floor = min(known[_RECENT], since, _FIRST_UNPADDED)
        if not (folders := self._list_folders("step-", floor)):
            return self.list_root()
        older = [step for step in known if step < floor]
        self._known = folders + older
        return RootListing(folders, functools.cache(self.list_notices), floor, older)

    def list_notices(self) -> Notices:
        return self._notices_in(loop.run(self.client.list_prefix(prefix_of(self.root) + names.NOTICE_START)))

    def list_step(self, step: int) -> StepListing:
        folder = self.folder(step)
        return _step_listing(folder, loop.run(self.client.list_prefix(folder + "/")))

    def list_together(self, steps: Sequence[int]) -> dict[int, StepListing]:
        """The listings of those steps that lie close enough to share requests. Links are left out."""
        if len(steps) <= _FEW:
            return {}
        known = [folder_name(step) + "/" for step in self._known]
        groups = list(_close_groups(sorted(folder_name(step) + "/" for step in steps), known))
        found = self.client.workers.map(self._list_group, groups)
        return {step: listing for listings in found for step, listing in listings.items()}

    def stat(self, step: int) -> Entry | None:
        """The entry of the step's manifest, if there is one."""
        try:
            entry = loop.run(self.client.stat(self.name(step)))
        except MISSING:
            return None
        return None if entry.is_directory else entry

    def read(self, step: int) -> Step | None:
        """None if there is no manifest."""
        return self._read(self.folder(step), step, may_be_foreign=False)

    def read_root(self, root: RootListing) -> Step | None:
        """The step whose folder the root is, if it is one."""
        return self._read(self.root, None, may_be_foreign=not root.has_shards) if root.may_be_a_step else None

    def put(self, name: str, data: bytes, condition: Condition) -> None:
        """A single writer checks the condition itself, since its store may refuse one outright."""
        if self.single_writer and condition:
            current = None
            with contextlib.suppress(FileNotFoundError):
                current = loop.run(self.client.stat(name))
            check_condition(condition, current, self.client.url(name))
            condition = None
        spec = WriteSpec(name, condition, tag=TEMP_TAG, is_commit=True)
        loop.run(self.client.put_direct(spec, memoryview(data)))

    def put_notice(self, step: int, attempts: Iterable[str]) -> None:
        self.put(prefix_of(self.root) + names.notice_name(step), "\n".join(attempts).encode(), None)

    def delete(self, step: int, base_names: Iterable[str]) -> None:
        loop.run(self.client.delete([Entry(self.name(step, each)) for each in base_names]))

    def remove_step(self, step: int, entry: Entry, shards: Iterable[str]) -> bool:
        """False if it has been replaced. Not every store honours a delete's condition, so look first."""
        if current := self.stat(step):
            if is_changed(entry.version, current):
                return False
            loop.run(self.client.delete([entry]))
        self.delete(step, shards)
        return True

    def remove_if_empty(self, step: int) -> StepListing:
        """For stores whose folders outlast their files. Returns the folder as it was."""
        listing = self.list_step(step)
        if listing.directory and listing.is_empty:
            loop.run(self.client.delete([listing.directory]))
        return listing

    def _find_stable(
        self, list_root: Callable[[], RootListing], find: Callable[[RootListing], list[int]]
    ) -> list[int]:
        """An answer that leaves out the newest folder counts only when it has come twice.

        Retention may remove a step just after its successor was passed over as unfinished. A job would then
        resume from an old step, or from nothing.
        """
        before, root = None, list_root()
        while (found := find(root)) != before and root.folders and root.folders[0] not in found:
            before, root = found, list_root()
        if not found and (step := self.read_root(root)):
            return [step.number]
        if not self.client.limits.has_listings:
            cause = "HTTP has no listings; name a step, or give its folder's URL"
            raise os_error(errno.ENOTSUP, self.url, cause)
        return found

    def _committed(self, steps: list[int], root: RootListing) -> Iterator[int]:
        notices, listings = root.notices(), self.list_together(steps)

        def is_committed(step: int) -> bool:
            if step in listings and step not in notices:
                return MANIFEST in listings[step].files
            return self.is_committed(step, root)

        return compress(steps, self.client.workers.map(is_committed, steps))

    def _next_of_backlog(self, last: int) -> int | None:
        """Far behind the newest step, this lists only as far as the next folder that is known."""
        later = [step for step in self._known if step > last]
        if len(later) <= _RECENT or later[-1] >= _FIRST_UNPADDED:
            return None
        start = _common_start([folder_name(last + 1), folder_name(later[-1])])
        root = RootListing(self._list_folders(start, last + 1), functools.cache(self.list_notices))
        return next(self.committed(reversed(root.folders), root), None)

    def _with_step_once(self, number: int | None, use: Callable[[Step], T], fallback: bool) -> T:
        first_damage = None
        if number is None:
            if step := self.read_root(root := self.list_recent()):
                return use(step)
        else:
            root = RootListing([], functools.cache(self.list_notices), floor=number)
        for index, each in enumerate(chain([] if number is None else [number], self.newest_first(root))):
            try:
                if (step := self.read(each)) and not self._is_void(step, root.notices()):
                    may_be_outdated = number is None and not first_damage and index > 0
                    if may_be_outdated and (self.latest_step() or 0) > each:
                        break
                    return use(step)
                if each == number:
                    if (step := self.read_root(self.list_root())) and step.number == number:
                        return use(step)
                    break
            except DamagedCheckpointError as error:
                if not fallback:
                    raise
                logger.warning("Falling back past a damaged step: %s", error)
                first_damage = first_damage or error
        # A job that hears "not found" starts from nothing, so neither damage nor a race may say that.
        if number is None and not first_damage and self.latest_step() is not None:
            raise object_changed(self.url, "Each step was removed before it could be read")
        which = "" if number is None else f" of step {number}"
        raise first_damage or os_error(errno.ENOENT, self.url, f"There is no checkpoint{which}")

    def _is_void(self, step: Step, notices: Notices) -> bool:
        """Whether the manifest is that of a saver which woke after its shards had been cleared."""
        was_cleared = self.was_cleared(step.number, step.attempts, notices)
        return was_cleared and not self.list_step(step.number).has_all(step.shard_sizes)

    def _list_folders(self, start: str, floor: int) -> list[int]:
        """Those whose names start so, from `floor` on, newest first."""
        after = self.folder(floor) if self._can_skip else ""
        entries = loop.run(self.client.list_from(prefix_of(self.root) + start, after)) or []
        return sorted((step for step in self._folders_in(entries) if step >= floor), reverse=True)

    def _list_group(self, wanted: list[str]) -> dict[int, StepListing]:
        """Nothing if the folders hold so many files that it is quicker to list them side by side."""
        prefix, pages = prefix_of(self.root), len(wanted) // _STEPS_PER_PAGE + 1
        start, after = prefix + _common_start(wanted), prefix + wanted[0][:-1] if self._can_skip else ""
        try:
            entries = loop.run(self.client.list_from(start, after, recursive=True, most_pages=pages))
        except PermissionError:  # One folder of another user's says nothing about the rest.
            entries = None
        if entries is None:
            return {}
        inside: dict[str, list[Entry]] = {name[:-1]: [] for name in wanted}
        for entry in entries:
            inside.get(entry.name[len(prefix) :].partition("/")[0], []).append(entry)
        listings = {int(name[5:]): _step_listing(prefix + name, some) for name, some in inside.items()}
        return {
            step: each for step, each in listings.items() if not (each.directory and each.directory.is_link)
        }

    def _folders_in(self, entries: Sequence[Entry]) -> dict[int, Entry]:
        start = len(prefix_of(self.root))
        found = ((names.step_of_folder(each.name[start:]), each) for each in entries if each.is_directory)
        return {step: entry for step, entry in found if step is not None}

    def _notices_in(self, entries: Sequence[Entry]) -> Notices:
        start, notices = len(prefix_of(self.root)), dict[int, list[str]]()
        for entry in entries:
            if not entry.is_directory and (step := names.step_of_notice(entry.name[start:])) is not None:
                notices.setdefault(step, []).append(entry.name)
        return notices

    def _read(self, folder: str, number: int | None, *, may_be_foreign: bool) -> Step | None:
        """With `may_be_foreign`, another program's manifest.json counts as none, and not as damage."""
        name = prefix_of(folder) + MANIFEST

        def read() -> Step | None:
            subject = "The manifest" if number is None else f"The manifest of step {number}"
            with parsing(self.client.url(name), subject):
                try:
                    entry, data = read_document(self.client, name, manifest.MAX_BYTES)
                except (*MISSING, IsADirectoryError):
                    return None
                except Malformed:
                    if may_be_foreign:
                        return None
                    raise
                if may_be_foreign and not manifest.looks_like_manifest(data):
                    return None
                parsed = manifest.parse_manifest(data)
            return Step(parsed.step if number is None else number, folder, entry, data, parsed)

        with contextlib.suppress(DamagedCheckpointError):  # The fault may be the network's.
            return read()
        return read()


def _step_listing(folder: str, entries: Sequence[Entry]) -> StepListing:
    """The entries are the folder's own, and any under it."""
    directory = next((entry for entry in entries if entry.name == folder and entry.is_directory), None)
    children = [(entry.name[len(folder) + 1 :], entry) for entry in entries if entry.name != folder]
    files = {name: entry for name, entry in children if not entry.is_directory and "/" not in name}
    return StepListing(directory, files, is_empty=not children)


def _close_groups(wanted: list[str], known: list[str]) -> Iterator[list[str]]:
    """Cuts sorted names into groups, each of which is at least a tenth of what has its common start."""
    if len(wanted) > _FEW:
        start = _common_start(wanted)
        known = [name for name in known if name.startswith(start)]
        if len(known) <= 10 * len(wanted) and len(wanted) <= _MAX_TOGETHER:
            yield wanted
        else:
            for _, some in groupby(wanted, lambda name: name[len(start)]):
                yield from _close_groups(list(some), known)


def _common_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def read_document(client: Client, name: str, max_bytes: int) -> tuple[Entry, bytes]:
    """A small file and its version, in one request and from no cache."""

    async def read() -> tuple[Entry, bytes]:
        with await client.open_direct(name) as reader:
            if reader.entry.size <= max_bytes:
                data = await reader.read(0, max_bytes + 1)  # A stream's size may be unknown.
                if len(data) <= max_bytes:
                    return reader.entry, data
        raise Malformed(f"it is larger than the limit of {max_bytes:,} bytes")

    return loop.run(retry_read(read))
