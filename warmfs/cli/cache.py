"""`cache info`, `cache prune` and `cache clear`. They work on the disk cache's folder, with no store."""

import errno
import math
import os

import click

from warmfs.cli.arguments import cache_options, option_origins
from warmfs.cli.output import ProgressBar, counted, finite, show, show_json, show_table, time_text
from warmfs.client import DiskLimits, DiskMaintenance
from warmfs.errors import os_error
from warmfs.options import Options, size_text, unquote


def info(folder: str | None, *, as_json: bool) -> None:
    options = cache_options(cache_dir=folder)
    cache = _open(options, is_typed=folder is not None)
    held = cache.summary()
    size, oldest, newest = held.size, time_text(held.oldest), time_text(held.newest)
    remembered = cache.limits()
    limit = DiskLimits(options.cache_dir_bytes).over(remembered).max_bytes
    if as_json:
        record = {"folder": options.cache_dir, "size": size, "limit": finite(limit), "files": held.files}
        show_json(record | {"oldest": oldest, "newest": newest})
        return
    default = "the default" if remembered.size is None else "the folder's own"
    origin = option_origins().get("cache_dir_bytes", default)
    limit_text = "none" if math.isinf(limit) else size_text(limit)
    show_table(
        [
            ("folder", options.cache_dir),
            ("size", size_text(size)),
            ("limit", f"{limit_text} ({origin})"),
            ("files", f"{held.files:,}"),
            ("oldest", oldest or "-"),
            ("newest", newest or "-"),
        ]
    )


def prune(folder: str | None, *, max_bytes: str | None, max_age: str | None, dry_run: bool) -> None:
    options = cache_options(cache_dir=folder, cache_dir_bytes=max_bytes, cache_dir_max_age=max_age)
    # Whoever types 7 hardly means seconds, which would empty the cache.
    if max_age and options.cache_dir_max_age and not unquote(max_age)[-1].isalpha():
        raise click.UsageError(f"--max-age needs a unit, as in {unquote(max_age)}d or {unquote(max_age)}h")
    cache = _open(options, is_typed=folder is not None)
    named = DiskLimits(options.cache_dir_bytes, options.cache_dir_max_age)
    if named == DiskLimits():
        raise click.UsageError("Say what may stay, with --max-bytes or --max-age")
    limits = named.over(DiskLimits(math.inf, math.inf))
    _shrink(cache, limits.max_bytes, limits.max_age, dry_run)


def clear(folder: str | None, *, dry_run: bool) -> None:
    options = cache_options(cache_dir=folder)
    _shrink(_open(options, is_typed=folder is not None), 0, math.inf, dry_run)


def _open(options: Options, *, is_typed: bool) -> DiskMaintenance:
    """A folder that the environment names may not have been used yet. One that was typed is a mistake."""
    if not options.cache_dir:
        raise click.UsageError("No disk cache is set: name its folder, or set WARMFS_CACHE_DIR")
    if os.path.lexists(options.cache_dir) and not os.path.isdir(options.cache_dir):
        raise os_error(errno.ENOTDIR, options.cache_dir)
    if is_typed and not os.path.isdir(options.cache_dir):
        raise os_error(errno.ENOENT, options.cache_dir)
    return DiskMaintenance(options.cache_dir, options.clock)


def _shrink(cache: DiskMaintenance, max_bytes: float, max_age: float, dry_run: bool) -> None:
    held = cache.summary()
    surplus = cache.surplus(held, max_bytes, max_age)
    gone = cache.summary(surplus())
    left = held.size - gone.size
    if not dry_run:
        with ProgressBar("Deleting", gone.files, in_bytes=False) as bar:
            gone = cache.summary(cache.remove(surplus(), bar.advance))
    deleted = f"{counted(gone.files, 'file')}, {size_text(gone.size)}"
    rest = f"{size_text(left)} {'is in use and stays' if left > max_bytes else 'stays'}"
    show([f"{'Would delete' if dry_run else 'Deleted'} {deleted}; {rest}"])
