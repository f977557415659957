"""From what the user names (folders, patterns, ranges in braces, files) to a table of files."""

import errno
import os
import re
from collections.abc import Sequence

from fsspec.utils import glob_translate

from warmfs.client import Client, Entry, Place, is_private
from warmfs.data.table import Table, TableBuilder
from warmfs.errors import MISSING, is_refusal, os_error
from warmfs.urls import directory_of, is_root, prefix_of

_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?[]")
_MAX_EXPANDED = 1_000_000


async def list_files(client: Client, places: Sequence[Place]) -> Table:
    """As elsewhere, a name that exists means itself. Whatever stands for no file is an error."""
    for place in places:
        if reason := client.driver.why_unlistable(place.name):
            raise os_error(errno.ENOTSUP, client.url(place.name), reason)
    found = await _look_up(client, places)
    expanded = [
        place._replace(name=name)
        for place, entry in found.items()
        if isinstance(entry, OSError) and _BRACES.search(place.name)
        for name in _expand_braces(place.name)
    ]
    found = {p: e for p, e in found.items() if isinstance(e, Entry) or not _BRACES.search(p.name)}
    found |= await _look_up(client, expanded)
    files: list[Entry] = []
    patterns: list[tuple[str, str]] = []  # A plain prefix, and the pattern for what follows it.
    for place, entry in found.items():
        if isinstance(entry, Entry) and not entry.is_directory:
            files.append(entry)
        else:
            patterns.append(await _pattern_of(client, place, entry))
    starts = [*(file.name for file in files), *(prefix for prefix, _ in patterns)]
    if not client.limits.has_listings:  # They are URLs, and a slash in a query starts no folder.
        starts = [start.partition("?")[0] for start in starts]
    shared = os.path.commonprefix(starts)  # noqa: RUF071
    builder = TableBuilder(shared[: shared.rfind("/") + 1])
    builder.add(_pinned(client, file) for file in files)
    await client.each(lambda each: _add_matches(client, builder, *each), patterns)
    return builder.finish()


async def _look_up(client: Client, places: Sequence[Place]) -> dict[Place, Entry | OSError]:
    found = dict(zip(places, await client.info_many([place.name for place in places]), strict=True))
    for place, entry in found.items():
        if isinstance(entry, Entry) and not entry.is_directory and client.limits.has_listings:
            may_be_directory = place.has_slash or (not entry.size and len(places) == 1)
            if may_be_directory and (directory := await client.directory(place.name, fresh=True)):
                found[place] = directory
    return found


async def _pattern_of(client: Client, place: Place, found: Entry | OSError) -> tuple[str, str]:
    name = place.name
    if isinstance(found, Entry):
        prefix, pattern = prefix_of(name), "**"
    elif client.naming.is_pattern(name) and (isinstance(found, MISSING) or is_refusal(found)):
        top = directory_of(name.partition("*")[0])  # In `run[1]/*`, it is plain if it exists.
        is_plain = client.naming.is_pattern(top) and await client.directory(top, fresh=True)
        prefix = prefix_of(top if is_plain else directory_of(_WILDCARD.split(name)[0]))
        pattern = name[len(prefix) :] + "/**" * place.has_slash
    else:
        raise found
    if is_root(prefix):
        raise ValueError("A snapshot needs a bucket or a folder, with no wildcard in its name")
    return prefix, pattern


async def _add_matches(client: Client, builder: TableBuilder, prefix: str, pattern: str) -> None:
    matches, count = re.compile(glob_translate(pattern)).match, 0

    def take(files: list[Entry]) -> None:
        nonlocal count
        if pattern != "**":
            files = [file for file in files if matches(file.name[len(prefix) :])]
        builder.add(_pinned(client, file) for file in files)
        count += len(files)

    await client.scan(prefix + _WILDCARD.split(pattern)[0], take, recursive="/" in pattern or "**" in pattern)
    if not count:
        cause = "No file is in this folder or matches this pattern"
        raise os_error(errno.ENOENT, client.url(prefix + pattern.removesuffix("**")), cause)


def _pinned(client: Client, file: Entry) -> Entry:
    if not file.version or is_private(file.version):
        cause = "The store gives this file no version, such as a strong ETag, so a snapshot cannot pin it"
        raise os_error(errno.ENOTSUP, client.url(file.name), cause)
    return file


def _expand_braces(name: str) -> list[str]:
    """As a shell does with `{08..11}` and `{a,b}`."""
    names, position = [""], 0
    for match in _BRACES.finditer(name):
        first, last, choices = match.groups()
        values = (
            choices.split(",")
            if choices
            else range(min(int(first), int(last)), max(int(first), int(last)) + 1)
        )
        if len(names) * len(values) > _MAX_EXPANDED:
            raise ValueError(f"These braces stand for over {_MAX_EXPANDED:,} names; use a pattern with *")
        is_padded = not choices and any(len(end) > 1 and end[0] == "0" for end in (first, last))
        width = max(len(first), len(last)) if is_padded else 0
        text = name[position : match.start()]
        names, position = (
            [start + text + str(value).zfill(width) for start in names for value in values],
            match.end(),
        )
    return [start + name[position:] for start in names]
