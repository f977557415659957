"""`cp`, `mv` and `sync`.

One directory is copied by a `Sync`, in flat memory. Files, patterns, several sources and moves are planned as
a list. What is added here is where `cp` would put things, pipes and devices, and what is printed.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import click

from warmfs.cli import output
from warmfs.cli.arguments import Location, Rules, by_client, locate, spelling
from warmfs.cli.files import (
    STANDARD_OUTPUT,
    concatenate,
    is_output_a_file,
    is_special,
    is_stream,
    open_source,
    progress,
    pump,
)
from warmfs.cli.output import Failures, ProgressBar, show
from warmfs.cli.removing import holds_home
from warmfs.client import (
    Destination,
    Entry,
    LocalDriver,
    Place,
    Progress,
    Purpose,
    Rule,
    Selection,
    Step,
    Sync,
    batched,
    overlaps,
)
from warmfs.errors import is_refusal, os_error
from warmfs.runtime.loop import run
from warmfs.urls import ancestors_of, is_root, prefix_of

_LINES_AT_ONCE = 1000


def cp(urls: Sequence[str], *, rules: Rules, recursive: bool, no_clobber: bool, dry_run: bool) -> None:
    """A pattern is expanded as a shell would, and each match then goes where `cp` would put it."""
    has_stream = any(map(is_stream, urls))
    sources, target = _locate("cp", urls, is_relay=not has_stream)
    if has_stream:
        _copy_stream(sources, target, no_clobber=no_clobber, dry_run=dry_run)
        return
    if recursive and len(sources) == 1 and (top := _target_of_tree(sources[0], target)) is not None:
        _copy_tree(sources[0], target, top, rules, no_clobber=no_clobber, dry_run=dry_run)
        return
    to = target.client
    with Failures() as failures:
        for group, steps in _plan(sources, target, rules, failures, recursive=recursive):
            if no_clobber:
                found = run(to.info_many([step.target for step in steps]))
                steps = [step for step, old in zip(steps, found, strict=True) if not isinstance(old, Entry)]
            if dry_run:
                _show_steps("Would copy", steps, spelling(group), target)
                continue
            copier = group[0].client.copier(to, overwrite=not no_clobber)
            with progress("Copying", *(step.source for step in steps)) as callback:
                run(copier.copy(steps, Progress(callback)))


def mv(urls: Sequence[str], *, rules: Rules, recursive: bool, dry_run: bool, quiet: bool) -> None:
    if any(map(is_stream, urls)):
        raise click.UsageError("A pipe or a device cannot be moved; use cp")
    sources, target = _locate("mv", urls, is_relay=True)
    with Failures() as failures:
        for group, steps in _plan(sources, target, rules, failures, recursive=recursive, moving=True):
            if not dry_run:
                with progress("Moving", *(step.source for step in steps)) as callback:
                    run(group[0].client.move(steps, target.client, callback=callback))
            if not quiet:
                _show_steps("(dryrun) " * dry_run + "move:", steps, spelling(group), target)


def sync(
    urls: Sequence[str], *, rules: Rules, delete: bool, size_only: bool, dry_run: bool, quiet: bool
) -> None:
    (source,), target = _locate("sync", urls, is_relay=True)
    _refuse_unsyncable(source, target, delete=delete)
    from_disk, to_disk = (isinstance(each.client.driver, LocalDriver) for each in (source, target))
    verb = "copy:" if from_disk == to_disk else "upload:" if from_disk else "download:"

    def show_copied(*steps: Step) -> None:
        if not quiet:
            _show_steps("(dryrun) " * dry_run + verb, steps, source.url_of, target)

    def show_deleted(entries: list[Entry]) -> None:
        if not quiet:
            show(f"{'(dryrun) ' * dry_run}delete: {target.url_of(entry.name)}" for entry in entries)

    copier = source.client.copier(target.client)
    rule, filters = Rule.SIZE if size_only else Rule.CONTENT, source.filters(rules, target=target)
    with (
        Failures() as failures,
        Sync(copier, source.name, target.name, rule, failures.add, filters, delete, dry_run) as job,
    ):
        run(job.plan())
        if dry_run:
            for steps in batched(job.steps(), _LINES_AT_ONCE):
                show_copied(*steps)
            for entries in batched(job.extra(), _LINES_AT_ONCE):
                show_deleted(entries)
            return
        with progress("Copying", size=job.size) as callback:
            run(job.apply(show_copied, show_deleted, callback))


def _refuse_unsyncable(source: Location, target: Location, *, delete: bool) -> None:
    for each in (source, target):
        if is_stream(each.typed):
            raise click.UsageError("sync takes two directories; use cp for a pipe or a device")
        if is_root(each.name):
            raise os_error(errno.EINVAL, each.url, "Refusing to sync the root; name what is in it")
    if "*" in source.name and not run(source.client.directory(source.name, fresh=True)):
        raise click.UsageError("sync takes a directory; choose files with --exclude '*' --include PATTERN")
    if delete and isinstance(target.client.driver, LocalDriver) and holds_home(os.path.realpath(target.name)):
        raise os_error(errno.EPERM, target.url, "Refusing to delete from your whole home directory")
    target.client.naming.check_removable(target.name)  # Refuses what can only be read.


def _locate(command: str, urls: Sequence[str], *, is_relay: bool) -> tuple[list[Location], Location]:
    if len(urls) < 2:
        raise click.UsageError(f"{command} needs a source and a target")
    sides = ["source"] * (len(urls) - 1) + ["target"]
    *sources, target = locate(urls, sides, caches_paths=False, is_relay=is_relay)
    return sources, target


def _show_steps(verb: str, steps: Iterable[Step], url_of: Callable[[str], str], target: Location) -> None:
    files = (step for step in steps if not step.source.is_real_directory)
    show(f"{verb} {url_of(entry.name)} to {target.url_of(name)}" for entry, name in files)


def _target_of_tree(source: Location, target: Location) -> str | None:
    """Where a directory goes. None for any other source, and for a case that only a whole plan can judge."""
    client, to = source.client, target.client
    to.naming.check_removable(target.name)
    if is_root(source.name) or is_root(target.name) or client.naming.is_pattern(source.name):
        return None
    top = target.name
    if not source.place.has_slash:
        try:
            if not run(client.info(source.name, fresh=True)).is_directory:
                return None
        except OSError:
            return None
        if target.place.has_slash or _is_known_directory(target):
            top = prefix_of(top) + client.naming.base_name(source.name)
    return None if overlaps(client.copier(to), source.name, top) else top


def _copy_tree(
    source: Location, target: Location, top: str, rules: Rules, *, no_clobber: bool, dry_run: bool
) -> None:
    def report(error: Exception) -> None:
        if isinstance(error, OSError) and str(error.filename).startswith(source.client.url(source.name)):
            error.filename = source.url + error.filename.removeprefix(source.client.url(source.name))
        failures.add(error)

    copier = source.client.copier(target.client, overwrite=not no_clobber)
    rule = Rule.MISSING if no_clobber else Rule.ALL
    job = Sync(copier, source.name, top, rule, report, source.filters(rules))
    with Failures() as failures, job:
        run(job.plan())
        if dry_run:
            for steps in batched(job.steps(), _LINES_AT_ONCE):
                _show_steps("Would copy", steps, source.url_of, target)
            return
        with progress("Copying", size=job.size) as callback:
            run(job.apply(callback=callback))


def _copy_stream(sources: list[Location], target: Location, *, no_clobber: bool, dry_run: bool) -> None:
    is_to_stream = is_stream(target.typed)
    if not is_to_stream and (len(sources) > 1 or target.place.has_slash or _is_known_directory(target)):
        raise click.UsageError("A pipe has no name of its own, so it needs a file's name as the target")
    if dry_run:
        show(f"Would copy {source.url} to {target.url}" for source in sources)
    elif target.typed in STANDARD_OUTPUT:
        concatenate(sources, output.write, has_bar=is_output_a_file())
    elif is_to_stream:
        with open(target.name, "wb") as device:
            concatenate(sources, device.write, has_bar=not device.isatty())
    else:
        with (
            contextlib.suppress(*[FileExistsError] * no_clobber),
            open_source(sources[0], sources[0].name) as file,
            target.client.open(target.name, "x" if no_clobber else "w") as written,
            ProgressBar("Copying", None, enabled=not file.isatty()) as bar,
        ):
            pump(file, written.write, bar)


def _is_known_directory(target: Location) -> bool:
    try:
        return run(target.client.directory(target.name, fresh=True)) is not None
    except PermissionError as error:  # One may be allowed to write and not to list.
        if not is_refusal(error):
            raise
        return False


def _plan(
    sources: list[Location],
    target: Location,
    rules: Rules,
    failures: Failures,
    *,
    recursive: bool,
    moving: bool = False,
) -> list[tuple[list[Location], list[Step]]]:
    """The sources of each store, and their steps."""
    plans = []
    for client, group in by_client(sources).items():
        steps = _plan_store(
            group, target, rules, recursive=recursive, is_alone=len(sources) == 1, moving=moving
        )
        if isinstance(client.driver, LocalDriver):
            is_renamed = moving and client is target.client
            steps = steps if is_renamed else list(_without_special_files(steps, spelling(group), failures))
        elif isinstance(target.client.driver, LocalDriver):
            _refuse_unsafe_names(steps, group, target)
        plans.append((group, steps))
    _refuse_collisions([step for _, steps in plans for step in steps], target)
    return plans


def _plan_store(
    sources: list[Location], target: Location, rules: Rules, *, recursive: bool, is_alone: bool, moving: bool
) -> list[Step]:
    """The steps for the sources of one store."""
    client, to = sources[0].client, target.client
    to.naming.check_removable(target.name)  # Refuses what can only be read.
    places: list[Place] = []
    purpose = Purpose.MOVING if moving else Purpose.READING
    selections = run(client.select([source.place for source in sources], purpose, fresh=True))
    for source, selection in zip(sources, selections, strict=True):
        if is_root(source.name):
            raise os_error(errno.EINVAL, source.url, "Refusing to copy the root; name what is in it")
        if moving and isinstance(client.driver, LocalDriver) and holds_home(source.name):
            raise os_error(errno.EPERM, source.url, "Refusing to move your home directory")
        if selection.named is None:
            is_alone = False
            places += _outermost_matches(source, selection, recursive)
        elif selection.named.is_directory and not recursive:
            raise os_error(errno.EISDIR, source.url, "Is a directory; use -r")
        elif source.place.has_slash and not selection.named.is_directory:
            raise os_error(errno.ENOTDIR, source.url)
        else:
            places.append(source.place)
    steps = run(
        client.plan(places[0] if is_alone else places, to, target.place, recursive=recursive, moving=moving)
    )
    if client.endpoint == to.endpoint:
        named, url_of = {place.name for place in places}, spelling(sources)
        is_same = client.naming.is_same_place
        for entry, name in (step for step in steps if step.source.name in named):
            if is_same(entry.name, name):
                raise os_error(errno.EINVAL, url_of(entry.name), "The source and the target are the same")
            if entry.is_directory and any(is_same(entry.name, each) for each in ancestors_of(name)):
                raise os_error(errno.EINVAL, url_of(entry.name), "Cannot copy a directory into itself")
    if not rules:
        return steps
    tests = [
        source.admitting(rules, selection) for source, selection in zip(sources, selections, strict=True)
    ]
    return [step for step in steps if all(admits(step.source) for admits in tests)]


def _outermost_matches(pattern: Location, selection: Selection, recursive: bool) -> list[Place]:
    entries, top = selection.entries, selection.top  # `top/**` matches the top too, and means what is in it.
    entries = [entry for entry in entries if not entry.is_directory or (recursive and entry.name != top)]
    if not entries and not recursive:
        raise os_error(errno.EISDIR, pattern.url, "Only directories match; use -r")
    whole = {entry.name for entry in entries if entry.is_directory}  # `**` matches what they hold too.
    return [
        Place(entry.name, has_slash=False, is_literal=True)
        for entry in entries
        if whole.isdisjoint(ancestors_of(entry.name))
    ]


def _refuse_unsafe_names(steps: list[Step], sources: list[Location], target: Location) -> None:
    """For names that a listing has given, and that go to a local disk."""
    destination, prefix = (
        Destination(target.client.copier(target.client).target.store, target.name),
        prefix_of(target.name),
    )
    typed = {source.name for source in sources}
    paths = {step.target[len(prefix) :]: step.source for step in steps if step.target.startswith(prefix)}
    destination.find_twins(lambda: (path for path, entry in paths.items() if not entry.is_directory))
    if destination.twins:
        url = target.url_of(prefix + min(destination.twins))
        raise os_error(
            errno.EINVAL, url, "Two sources would be written here, since this disk takes their names for one"
        )
    for path in sorted(path for path, entry in paths.items() if entry.name not in typed):
        if refusal := destination.refusal(path):
            raise refusal


def _refuse_collisions(steps: list[Step], target: Location) -> None:
    """Each plan has seen only the sources of its own store."""
    written: set[str] = set()
    for step in (step for step in steps if not step.source.is_directory):
        if step.target in written:
            raise os_error(errno.EINVAL, target.url_of(step.target), "Two sources would be written here")
        written.add(step.target)


def _without_special_files(
    steps: list[Step], url_of: Callable[[str], str], failures: Failures
) -> Iterator[Step]:
    """A named pipe would block for ever."""
    for step in steps:
        entry = step.source
        if entry.is_link and not os.path.exists(entry.name):
            failures.add(os_error(errno.EINVAL, url_of(entry.name), "Skipped, since it is a broken link"))
        elif (entry.is_link or not entry.size) and is_special(entry.name):
            failures.add(
                os_error(errno.EINVAL, url_of(entry.name), "Skipped, since it is not a regular file")
            )
        else:
            yield step
