"""`rm`. It is stricter than `Client.remove`, since a shell turns a variable that is not set into nothing."""

import contextlib
import errno
import os
from collections.abc import Sequence

from warmfs.cli.arguments import Location, Rules, by_client, locate, spelling
from warmfs.cli.output import ProgressBar, show
from warmfs.client import Client, Entry, Inventory, Purpose, WrappedDriver, batched, delete_in_order, is_cloud
from warmfs.errors import os_error
from warmfs.runtime.loop import run
from warmfs.urls import is_plain_path, is_root, prefix_of

_AT_ONCE = 1000


def rm(urls: Sequence[str], *, rules: Rules, recursive: bool, force: bool, dry_run: bool) -> None:
    groups = by_client(locate(urls))
    with contextlib.ExitStack() as closing:
        plans = {client: closing.enter_context(Inventory()) for client in groups}
        for client, plan in plans.items():
            _plan_removal(plan, groups[client], rules, recursive=recursive, force=force)
        if dry_run:
            for client, plan in plans.items():
                url_of = spelling(groups[client])
                for entries in batched((entry for entry in plan if not entry.is_implied), _AT_ONCE):
                    show(f"Would delete {url_of(e.name)}{'/' * e.is_real_directory}" for e in entries)
            return
        with ProgressBar("Deleting", sum(map(len, plans.values())), in_bytes=False) as bar:
            for client, plan in plans.items():
                try:
                    run(_delete(client, plan, bar))
                finally:
                    for location in groups[client]:
                        client.invalidate(location.name)


def _plan_removal(
    plan: Inventory, locations: list[Location], rules: Rules, *, recursive: bool, force: bool
) -> None:
    """Add what is to go, of one store."""
    client = locations[0].client
    for location in locations:
        _refuse_slip(location, location.name)
    if recursive:
        locations = [each for each in locations if not _add_tree(plan, each, rules)]
    # The shell has expanded a plain path already, and what is left of it is a name.
    places = [each.place._replace(is_literal=is_plain_path(each.typed)) for each in locations]
    selections = run(
        client.select(places, Purpose.DELETING, recursive=recursive, missing_ok=force, fresh=True)
    )
    for location, selection in zip(locations, selections, strict=True):
        _, named, entries, top = selection
        if named is None:  # `top/**` matches the top too, and means what is in it.
            entries = [e for e in entries if not e.is_real_directory or (recursive and e.name != top)]
            for entry in (each for each in entries if each.is_real_directory):
                _refuse_slip(location, entry.name)
            if not entries and not recursive and not force:
                raise os_error(errno.EISDIR, location.url, "Only directories match; use -r")
        elif named.is_link and location.place.has_slash:  # The slash asks for where it leads.
            raise os_error(errno.ENOTDIR, location.url)
        elif named.is_real_directory and not recursive:
            raise os_error(errno.EISDIR, location.url, "Is a directory; use -r")
        for entry in filter(location.admitting(rules, selection), entries) if rules else entries:
            client.naming.check_removable(entry.name)
            plan.add(entry)


def _add_tree(plan: Inventory, location: Location, rules: Rules) -> bool:
    """Add all of a directory, which may be of any size. False if the URL names anything else."""
    client, prefix, filters = location.client, prefix_of(location.name), location.filters(rules)

    def take(entries: list[Entry]) -> None:
        for entry in entries:
            if not rules or filters.admit(entry.name[len(prefix) :] + "/" * entry.is_real_directory):
                client.naming.check_removable(entry.name)
                plan.add(entry)

    def fail(error: OSError) -> None:
        raise error

    if client.naming.is_pattern(location.name):
        return False
    try:
        (selection,) = run(client.select([location.place], Purpose.DELETING, fresh=True))
    except OSError:
        return False
    if not (selection.named and selection.named.is_real_directory):
        return False
    take([selection.named])
    run(client.list_tree(prefix, take, fail, filters, concurrency=client.options.concurrency))
    return True


def _refuse_slip(location: Location, name: str) -> None:
    driver = location.client.driver  # A bucket or a home is no less one behind `warm::`.
    schemes = driver.inner_schemes if isinstance(driver, WrappedDriver) else driver.protocol
    is_bucket = "/" not in name.strip("/") and any(map(is_cloud, schemes))
    if is_root(name):
        cause = "Refusing to remove the root"
    elif is_bucket and not location.client.naming.is_pattern(name):
        cause = f"Refusing to remove a bucket; to empty it, name '{location.url_of(name)}/*'"
    elif location.typed.rstrip("/").rpartition("/")[2] in (".", ".."):
        cause = "Refusing to remove '.' or '..'"
    elif "file" in schemes and holds_home(name):
        cause = "Refusing to remove your home directory"
    else:
        return
    raise os_error(errno.EPERM, location.url_of(name), cause)


def holds_home(path: str) -> bool:
    home = os.path.realpath(os.path.expanduser("~"))
    return not os.path.islink(path) and f"{home}/".startswith(f"{os.path.realpath(path)}/")


async def _delete(client: Client, plan: Inventory, bar: ProgressBar) -> None:
    async def delete(entries: list[Entry]) -> None:
        await client.delete(entries)
        bar.advance(len(entries))

    for directories in batched((entry for entry in plan if entry.is_real_directory), _AT_ONCE):
        await client.delete_temp_files(directories)
    await delete_in_order(plan, delete)
