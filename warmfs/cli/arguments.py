"""What is typed on the command line: `-o name=value` options, and URLs.

Options may stand anywhere, and outrank the `WARMFS_*` variables. `locate` gives each URL the options that its
store knows and finds its client. A `Location` also spells names as URLs again, for the output.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import click

from warmfs.client import DRIVERS, Client, Driver, Entry, Filters, Place, Selection, WebDriver, WrappedDriver
from warmfs.options import OPTION_PARSERS, Options, is_unset, refuse_unknown, unquote, without_hints
from warmfs.urls import ancestors_of, is_plain_path, is_root, parent_of, prefix_of, split_scheme

Rules = Sequence[
    tuple[bool, str]
]  # `--include` and `--exclude` in order: whether it includes, and its pattern.

_KEY = "warmfs.options"
_ASSIGNMENT = re.compile(r"\s*([A-Za-z][\w-]{0,39}(?:\.[\w-]+)*)\s*=(.*)", re.DOTALL | re.ASCII)


class Location(NamedTuple):
    """A URL as it was typed, and where it leads."""

    typed: str
    client: Client
    place: Place

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def url(self) -> str:
        return self.url_of(self.name)

    def url_of(self, name: str) -> str:
        """Spelt as the user began it: a relative path stays one, and an Azure URL keeps its account."""
        full_url = self.client.url(name)
        if isinstance(self.client.driver, WrappedDriver):  # What was typed may hold a password.
            return f"warm::{full_url}"
        if isinstance(self.client.driver, WebDriver) or is_root(self.name):
            return full_url
        typed_start, own_start = _starts(self.typed.rstrip("/"), self.name)
        return typed_start + name[len(own_start) :] if name.startswith(own_start) else full_url

    def filters(self, rules: Rules, top: str | None = None, target: "Location | None" = None) -> Filters:
        """Patterns start below `top`, or this. People also begin one with `./`, or a side's whole name."""
        starts = self._whole_names(self.name if top is None else top)
        starts += target._whole_names(target.name) if target else []

        def relative(pattern: str) -> str:
            pattern = pattern.removeprefix(next(filter(pattern.startswith, starts), ""))
            return pattern.removeprefix("./").removeprefix("/") + "*" * pattern.endswith("/")

        return Filters([(includes, relative(pattern)) for includes, pattern in rules])

    def _whole_names(self, top: str) -> list[str]:
        return [prefix_of(self.client.url(top)), *[prefix_of(self.url_of(top))] * ("://" in self.typed)]

    def admitting(self, rules: Rules, selection: Selection) -> Callable[[Entry], bool]:
        """A test for the selection's entries, which others pass. A named file goes by its last name."""
        named = selection.named
        top = selection.top if named is None else named.name if named.is_directory else parent_of(named.name)
        filters, prefix = self.filters(rules, top), prefix_of(top)
        own = {entry.name for entry in selection.entries}

        def admits(entry: Entry) -> bool:
            if own.isdisjoint([entry.name, *ancestors_of(entry.name)]):
                return True
            return filters.admit(entry.name[len(prefix) :] + "/" * entry.is_real_directory)

        return admits


@functools.lru_cache(maxsize=16)
def _starts(typed: str, own: str) -> tuple[str, str]:
    """What each has before the end that they share."""
    alike = len(os.path.commonprefix([typed[::-1], own[::-1]]))  # noqa: RUF071
    return typed[: len(typed) - alike], own[: len(own) - alike]


def spelling(sources: list[Location]) -> Callable[[str], str]:
    """A function that spells a name as the source that holds it was typed."""
    by_name = {source.name: source for source in sources}

    def url_of(name: str) -> str:
        holders = (by_name[each] for each in (name, *ancestors_of(name)) if each in by_name)
        return next(holders, sources[0]).url_of(name)

    return url_of


def locate(
    urls: Sequence[str], sides: Sequence[str] = (), *, caches_paths: bool = True, is_relay: bool = False
) -> list[Location]:
    """Each store gets the options that it knows. With `sides`, one for each URL, those can be set apart.

    A relay reads each byte once, into the parts of the last URL, so a RAM cache would only take memory.
    """
    with _as_usage_error():
        drivers = list(map(_driver_of, urls))
        known = [_option_names(url, driver) for url, driver in zip(urls, drivers, strict=True)]
        all_known = {name for names in known for name in names}
        common = _respell(_given(), {*all_known, *sides})
        by_side = {side: common.pop(side, {}) for side in dict.fromkeys(sides)}
        refuse_unknown(common, all_known)
        _refuse_ambiguous(common, set(drivers), has_sides=bool(sides))
        locations, clients = [], dict[str, Client]()
        for number, (url, names) in enumerate(zip(urls, known, strict=True)):
            options = {name: value for name, value in common.items() if name in names}
            if sides:
                if not isinstance(own := by_side[sides[number]], Mapping):
                    raise ValueError(f"Expected -o {sides[number]}.NAME=VALUE")
                options |= _respell(own, names)
            if is_plain_path(url) and not caches_paths:  # Local files would only crowd the disk cache.
                options["cache_dir"] = False
            if is_relay and drivers[number] is not drivers[-1]:  # Equal options let a store copy by itself.
                options.setdefault("cache_bytes", 0)
            # The shell has expanded `~` already, so one that names something here means that.
            is_literal = url.startswith("~") and os.path.lexists(url.partition("/")[0])
            path = f"./{url}" if is_literal else url
            client = _client_of(path, options, clients)
            locations.append(Location(url, client, client.place_of(path)))
        return locations


def _built_in_driver(url: str) -> type[Driver] | None:
    """Only the other URLs need `api`, whose import of fsspec would add a third to the command's start."""
    return None if url.startswith("warm::") else DRIVERS.get(split_scheme(url)[0] or "file")


def _driver_of(url: str) -> type[Driver]:
    if driver := _built_in_driver(url):
        return driver
    from warmfs import api

    return api.driver_of(url)


def _client_of(url: str, options: Mapping[str, Any], clients: dict[str, Client]) -> Client:
    """Equal options give the same one of `clients`."""
    if (driver := _built_in_driver(url)) is None or _is_fsspec_configured():
        from warmfs import api

        return api.locate(url, options).client
    options = without_hints({**driver.options_in(url), **options})
    if (key := repr((driver, sorted(options.items())))) not in clients:
        clients[key] = Client(driver(options))
    return clients[key]


def _is_fsspec_configured() -> bool:
    """Its variables and files can hold options for our schemes."""
    has_files = os.path.isdir(os.path.expanduser("~/.config/fsspec"))
    return has_files or any(name.startswith("FSSPEC") for name in os.environ)


def by_client(locations: Sequence[Location]) -> dict[Client, list[Location]]:
    groups: dict[Client, list[Location]] = {}
    for location in locations:
        groups.setdefault(location.client, []).append(location)
    return groups


def collect_options(context: click.Context, assignments: Sequence[str]) -> None:
    """Dots nest, and so does JSON. A value may be a secret, so no error repeats one."""
    options = context.meta.setdefault(_KEY, {})
    for assignment in assignments:
        if not (match := _ASSIGNMENT.fullmatch(unquote(assignment))):
            raise click.UsageError("-o takes NAME=VALUE, such as -o anon=true")
        *outer, name = match[1].split(".")
        level = options
        for key in outer:
            if not isinstance(level := level.setdefault(key, {}), dict):
                raise click.UsageError(f"-o gives {key} both a value and keys of its own")
        try:
            level[name] = json.loads(text) if (text := unquote(match[2])).startswith("{") else match[2]
        except ValueError:
            raise click.UsageError(f"The value of -o {match[1]} starts with {{, but is not JSON") from None


def cache_options(**flags: str | None) -> Options:
    """The options of a command that has no URL. Its own `flags` outrank `-o`."""
    options = _respell(_given(), OPTION_PARSERS)
    for name, value in flags.items():
        if value is not None:
            if is_unset(value):  # Probably a variable that was never set. The default is not what was meant.
                raise click.UsageError(f"The value for {name} is empty")
            options[name] = value
    with _as_usage_error():
        refuse_unknown(options, OPTION_PARSERS)
        return Options.parse(options)


def option_origins() -> dict[str, str]:
    """Where each setting comes from, if it is not the default."""
    options = _respell(_given(), OPTION_PARSERS)
    variables = {name.lower(): name for name, value in os.environ.items() if not is_unset(value)}
    found = {name: variables[key] for name in OPTION_PARSERS if (key := f"warmfs_{name}") in variables}
    return found | {name: "-o" for name, value in options.items() if not is_unset(value)}


def _given() -> dict[str, Any]:
    return dict(click.get_current_context().meta.get(_KEY, {}))


def _respell(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Flags have taught people to type hyphens, and variables capitals."""
    spellings = {name.lower(): name for name in sorted(known)}
    return {
        name if name in known else spellings.get(name.lower().replace("-", "_"), name): value
        for name, value in options.items()
    }


def _option_names(url: str, driver: type[Driver]) -> set[str]:
    """In a chain, the options of the filesystem underneath go by its protocol, as in sftp.username."""
    if driver is WrappedDriver:
        return {*OPTION_PARSERS, *(link.partition("://")[0] for link in url.split("::")[1:])}
    return {*OPTION_PARSERS, *driver.option_parsers}


def _refuse_ambiguous(options: Mapping[str, Any], drivers: set[type[Driver]], *, has_sides: bool) -> None:
    """One cloud's token or endpoint must never go to another."""
    for name in options:
        if sum(name in driver.option_parsers for driver in drivers) > 1:
            advice = f"write source.{name} or target.{name}" if has_sides else "run one command for each"
            raise ValueError(f"More than one of these stores has the option {name}; {advice}")


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:  # Other packages' filesystems refuse an option with the second.
        raise click.UsageError(str(error)) from None
