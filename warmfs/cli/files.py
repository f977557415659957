"""`ls`, `du`, `stat`, `cat`, `mb`, `sign` and `prefetch`.

The client does the work. What is added here is the manner of the shell's commands of these names: their
rules for patterns and directories, and pipes and devices.
"""

import contextlib
import errno
import os
import stat
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import click

from warmfs.cli import output
from warmfs.cli.arguments import Location, Rules, by_client, locate
from warmfs.cli.output import (
    AlreadyReported,
    Failures,
    JsonArray,
    ProgressBar,
    counted,
    show,
    show_json,
    show_table,
    time_text,
)
from warmfs.client import Callback, Entry, Filters, Purpose, is_cloud, validator_of
from warmfs.errors import MISSING, os_error
from warmfs.options import MIB, parse_one, parse_seconds, size_text
from warmfs.runtime.loop import run
from warmfs.urls import is_root, prefix_of

STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")
_STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0")
_ROWS_AT_ONCE = 1000
_MOST_SIGNED_SECONDS = 7 * 86400
_FIRST_CHUNK_BYTES = 64 * 1024  # `| head` should not wait for more.


def ls(
    urls: Sequence[str], *, is_long: bool, is_human: bool, recursive: bool, summarize: bool, as_json: bool
) -> None:
    """A tree is printed as it is listed."""
    if summarize and as_json:
        raise click.UsageError("--summarize is for text; du has --json")
    total, waiting = Counter[str](), list[tuple[str, Entry]]()

    def take(location: Location, entries: list[Entry]) -> None:
        for entry in entries:
            url = location.url_of(entry.name)
            waiting.append((url.removesuffix("/") + "/" if entry.is_directory else url, entry))
            total.update(files=not entry.is_directory, size=_bytes(entry))
        if len(waiting) >= _ROWS_AT_ONCE:
            flush()

    def flush() -> None:
        if as_json:
            array.extend(_record(url, entry) for url, entry in waiting)
        elif is_long or is_human:
            rows = [(_size(entry, is_human), time_text(entry.mtime) or "-", url) for url, entry in waiting]
            show_table(rows, right=[0])
        else:
            show(url for url, _ in waiting)
        waiting.clear()

    array = JsonArray()
    with Failures() as failures:
        for location in locate(urls):
            with failures.catching():
                if recursive:
                    _list_files(location, lambda files: take(location, files), failures)  # noqa: B023
                else:
                    take(location, _list(location, recursive=False))
        flush()
        if as_json:
            array.close()
        if summarize:
            size = size_text(total["size"]) if is_human else total["size"]
            show(["", f"Total Objects: {total['files']}", f"   Total Size: {size}"])


def _list_files(
    location: Location,
    take: Callable[[list[Entry]], object],
    failures: Failures,
    filters: Filters | None = None,
    **how: Any,
) -> None:
    """Pass `take` all the files under a directory, a page at a time, or else what is named or matched."""
    is_found = False

    def take_page(entries: list[Entry]) -> None:
        nonlocal is_found
        is_found = is_found or bool(entries)
        take(sorted((entry for entry in entries if not entry.is_real_directory), key=_name))

    if not is_root(location.name):  # No one listing spans buckets.
        try:
            prefix = prefix_of(location.name)
            run(location.client.list_tree(prefix, take_page, failures.add, filters or Filters(), **how))
        except PermissionError:
            if is_found:
                raise
    if not is_found:
        take(_list(location, recursive=True))


def _name(entry: Entry) -> str:
    return entry.name


def _list(location: Location, *, recursive: bool) -> list[Entry]:
    """What a directory holds, or else what is named or matched. A recursive listing has only files."""
    client, name = location.client, location.name
    try:
        entries = (run(client.find(name)) or None) if recursive else run(client.children(name))
    except PermissionError:  # One may be allowed to read a file and not to list beside it.
        if not _is_readable_file(location):
            raise
        entries = None
    if entries is None:
        (selection,) = run(client.select([location.place], Purpose.NAMING, recursive=recursive))
        if selection.named and not selection.named.is_directory and location.place.has_slash:
            raise os_error(errno.ENOTDIR, location.url)
        entries = sorted(selection.entries, key=lambda entry: entry.name)
    return [entry for entry in entries if not (recursive and entry.is_real_directory)]


def _is_readable_file(location: Location) -> bool:
    try:
        return not run(location.client.stat(location.name)).is_directory
    except (*MISSING, PermissionError):
        return False


def _bytes(entry: Entry) -> int:
    return 0 if entry.is_directory else entry.known_size or 0


def _size(entry: Entry, is_human: bool) -> str:
    if entry.is_directory or entry.known_size is None:
        return "-"
    return size_text(entry.size) if is_human else str(entry.size)


def _record(url: str, entry: Entry) -> dict[str, object]:
    return {
        "url": url,
        "type": "directory" if entry.is_directory else "file",
        "size": None if entry.is_directory else entry.known_size,
        "modified": time_text(entry.mtime),
    }


def du(urls: Sequence[str], *, rules: Rules, is_human: bool, summarize: bool, as_json: bool) -> None:
    rows: list[tuple[str, int, int]] = []
    with Failures() as failures:
        for location in locate(urls):
            with failures.catching():
                rows += _usage(location, location.filters(rules), failures, has_parts=not summarize)
        if as_json:
            show_json([{"url": url, "size": size, "files": count} for url, size, count in rows])
        else:
            as_text = size_text if is_human else str
            show_table(
                [(as_text(size), counted(count, "file"), url) for url, size, count in rows], right=[0, 1]
            )


def _usage(
    location: Location, filters: Filters, failures: Failures, *, has_parts: bool
) -> list[tuple[str, int, int]]:
    """The URL, bytes and files of each directory in it, and then of the whole."""
    prefix, sizes, counts = prefix_of(location.name), Counter[str | None](), Counter[str | None]()

    def take(entries: list[Entry]) -> None:
        for entry in entries:
            is_inside = entry.name.startswith(prefix)
            path = entry.name[len(prefix) :] if is_inside else entry.name.rpartition("/")[2]
            if not entry.is_directory and filters.admit(path):
                part = path.partition("/")[0] if has_parts and "/" in path else None
                sizes[part] += _bytes(entry)
                counts[part] += 1

    def start_over() -> None:
        sizes.clear()
        counts.clear()

    at_once = location.client.options.concurrency
    _list_files(location, take, failures, filters, concurrency=at_once, on_restart=start_over)
    parts = sorted(part for part in counts if part is not None)
    rows = [(f"{location.url_of(prefix + part)}/", sizes[part], counts[part]) for part in parts]
    return [*rows, (location.url, sizes.total(), counts.total())]


def describe_files(urls: Sequence[str], *, is_human: bool, as_json: bool) -> None:
    records: list[dict[str, Any]] = []
    with Failures() as failures:
        for location in locate(urls):
            client = location.client
            with failures.catching():
                (selection,) = run(client.select([location.place], Purpose.NAMING, fresh=True))
                for entry in selection.entries:
                    metadata = {} if entry.is_directory else run(client.metadata(entry.name))
                    more = {"version": validator_of(entry.version) or None, "metadata": metadata}
                    records.append(record := _record(location.url_of(entry.name), entry) | more)
                    if not as_json:
                        lines = {**record, "size": _size(entry, is_human), "metadata": None}
                        rows = [
                            (name, str(value)) for name, value in lines.items() if value not in (None, "-")
                        ]
                        rows += [(f"metadata.{name}", value) for name, value in metadata.items()]
                        show([""] * (len(records) > 1))
                        show_table(rows)
        if as_json:
            show_json(records)


def make_buckets(urls: Sequence[str], *, quiet: bool) -> None:
    locations = locate(urls)
    for location in locations:
        client, name = location.client, location.name
        if not is_cloud(client.driver.protocol[0]) or is_root(name) or not client.naming.is_bucket(name):
            raise click.UsageError(f"{location.url} is no bucket's URL, such as s3://my-bucket")
    with Failures() as failures:
        for location in locations:
            with failures.catching():
                run(location.client.mkdir(location.name, exist_ok=False, bucket=True))
                show([] if quiet else [f"make_bucket: {location.name}"])


def sign(urls: Sequence[str], *, expires_in: str) -> None:
    try:
        seconds = parse_one("--expires-in", parse_seconds, expires_in)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not 1 <= seconds <= _MOST_SIGNED_SECONDS:
        raise click.UsageError("--expires-in must be from 1 second to 7 days")
    for location in locate(urls):
        if (signed := run(location.client.sign(location.name, int(seconds)))) is None:
            raise os_error(errno.ENOTSUP, location.url, "This store has no signed URLs")
        show([signed])


def cat(urls: Sequence[str]) -> None:
    concatenate(locate(urls, caches_paths=False), output.write, has_bar=is_output_a_file())


def concatenate(sources: Sequence[Location], write: Callable[[bytes], object], *, has_bar: bool) -> None:
    """A file that cannot be opened is passed over. An error in the middle of one ends it all."""
    with Failures() as failures:
        for source in sources:
            names = []
            with failures.catching():
                names = _expand(source)
            for name in names:
                try:
                    opened = open_source(source, name)
                except OSError as error:
                    failures.add(error)
                    continue
                with (
                    opened as file,
                    ProgressBar("Reading", getattr(file, "size", None), enabled=has_bar) as bar,
                ):
                    pump(file, write, bar)


def _expand(source: Location) -> list[str]:
    if is_stream(source.typed):
        return [source.name]
    if names := run(source.client.expand([source.place], to_read=True)):
        return names
    raise os_error(errno.EISDIR, source.url)


def open_source(source: Location, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if source.typed in _STANDARD_INPUT:
        return contextlib.nullcontext(sys.stdin.buffer)
    return open(name, "rb") if is_stream(source.typed) else source.client.open(name)


def pump(file: IO[bytes], write: Callable[[bytes], object], bar: ProgressBar) -> None:
    size = _FIRST_CHUNK_BYTES
    while chunk := file.read(size):
        write(chunk)
        bar.advance(len(chunk))
        size = MIB


def is_stream(typed: str) -> bool:
    """Taken for a file, a pipe would seem empty, and a device would be replaced."""
    return typed in (*_STANDARD_INPUT, *STANDARD_OUTPUT) or is_special(os.path.expanduser(typed))


def is_special(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def is_output_a_file() -> bool:
    """A bar would be drawn across whatever `less` or the terminal shows."""
    try:
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except OSError:
        return False


def prefetch(urls: Sequence[str]) -> None:
    groups = by_client(locate(urls))
    if any(client.disk_limits is None for client in groups):
        raise click.UsageError(
            "prefetch needs a disk cache: set WARMFS_CACHE_DIR or -o cache_dir=FOLDER, with a limit above 0"
        )
    left_out = []
    for client, locations in groups.items():
        places, selections = [location.place for location in locations], []
        # Only the bar needs this second listing. The client refuses a root below.
        if output.shows_progress():
            listed = [place for place in places if not is_root(place.name)]
            selections = run(client.select(listed, Purpose.PREFETCHING, recursive=True))
        with progress("Prefetching", *(entry for each in selections for entry in each.entries)) as callback:
            left_out += run(client.prefetch(places, recursive=True, callback=callback))
    if left_out:
        raise AlreadyReported  # The client has logged a warning.


@contextlib.contextmanager
def progress(label: str, *entries: Entry, size: int = 0) -> Iterator[Callback | None]:
    """A bar over the bytes of these files, or over `size` bytes, as a callback for the client."""
    sizes = {entry.name: max(entry.size, 0) for entry in entries}
    with ProgressBar(label, size or sum(sizes.values()) or None) as bar:
        yield _Progress(bar, sizes) if output.shows_progress() else None


class _Progress(Callback):
    def __init__(self, bar: ProgressBar, sizes: dict[str, int]) -> None:
        self._bar, self._sizes = bar, sizes

    def branched(self, source: str, target: str) -> Callback:
        return _FileProgress(self._bar, self._sizes.get(source, 0))


class _FileProgress(Callback):
    def __init__(self, bar: ProgressBar, size: int) -> None:
        self._bar, self._size, self._count = bar, size, 0

    def set_size(self, size: int | None) -> None:
        self._size = size or 0

    def relative_update(self, amount: int) -> None:
        self._count += amount
        self._bar.advance(amount)

    def close(self) -> None:
        """What a store copies by itself is not counted on the way."""
        if (left := self._size - self._count) > 0 and sys.exception() is None:
            self.relative_update(left)
