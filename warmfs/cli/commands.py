"""The commands and their flags. Each imports its work when it runs, so that `--help` answers at once."""

from typing import Any

import click


def _collect(context: click.Context, parameter: object, assignments: tuple[str, ...]) -> None:
    if assignments:
        from warmfs.cli import settings

        settings.collect(context, assignments)


_storage_options = click.option(
    "-o",
    "--option",
    metavar="NAME=VALUE",
    multiple=True,
    expose_value=False,
    callback=_collect,
    help="A storage option, such as endpoint_url=localhost:9000, profile=dev or anon=true. Repeatable.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_recursive = click.option("-r", "-R", "--recursive", is_flag=True, help="Include all that directories hold.")
_dry_run = click.option("--dry-run", is_flag=True, help="Print what would be done, and change nothing.")
_urls = click.argument("urls", metavar="URL...", nargs=-1, required=True)
_url = click.argument("url")
_folder = click.argument("folder", required=False)
_step = click.option("--step", type=click.IntRange(min=0), metavar="N", help="This step, not the latest.")
_COUNT = click.IntRange(min=1)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(None, "--version", package_name="warmfs", message="warmfs %(version)s")
@_storage_options
def root() -> None:
    """Files, caches and checkpoints on S3, GCS, Azure and HTTP.

    A URL is s3://, gs://, az://, https:// or a local path, and may be a quoted pattern. Credentials come
    from the vendors' usual variables and files, as do endpoints, and the caches' settings from WARMFS_*
    variables. -o sets any of them.

    \b
      warmfs ls -lh s3://my-bucket/data
      warmfs cp -r s3://my-bucket/data gs://other-bucket/
      warmfs doctor s3://my-bucket -o profile=dev
    """


@root.command()
@_urls
@click.option("-l", "--long", "is_long", is_flag=True, help="Show sizes and times too.")
@click.option("-h", "--human-readable", "is_human", is_flag=True, help="With -l, show sizes in KiB, MiB, ...")
@_recursive
@_json
@_storage_options
def ls(**arguments: Any) -> None:
    """List files and directories."""
    from warmfs.cli import listing

    listing.ls(**arguments)


@root.command()
@_urls
@_storage_options
def cat(**arguments: Any) -> None:
    """Write files to standard output."""
    from warmfs.cli import streaming

    streaming.cat(**arguments)


@root.command()
@click.argument("urls", metavar="SOURCE... TARGET", nargs=-1, required=True)
@_recursive
@click.option("-n", "--no-clobber", is_flag=True, help="Skip the files that the target has already.")
@_dry_run
@_storage_options
def cp(**arguments: Any) -> None:
    """Copy between any two stores.

    Sources go inside TARGET if it is a directory or ends in a slash. A source that ends in a slash stands
    for its contents, and - for standard input or output. Each file appears whole or not at all.

    An option for one side only starts with source. or target., as in -o source.anon=true.
    """
    from warmfs.cli import copying

    copying.cp(**arguments)


@root.command()
@_urls
@_recursive
@click.option("-f", "--force", is_flag=True, help="Pass over what does not exist.")
@_dry_run
@_storage_options
def rm(**arguments: Any) -> None:
    """Delete files and directories.

    Nothing is deleted unless every URL may be. A bucket never is; to empty one, name 's3://bucket/*'.
    """
    from warmfs.cli import removing

    removing.rm(**arguments)


@root.command()
@_urls
@_storage_options
def prefetch(**arguments: Any) -> None:
    """Download files and directories into the disk cache.

    That is WARMFS_CACHE_DIR or -o cache_dir=FOLDER. It fails unless everything fits.
    """
    from warmfs.cli import prefetching

    prefetching.prefetch(**arguments)


@root.command()
@_url
@click.option("--write", is_flag=True, help="Also test writing, on a temporary object under URL.")
@_json
@_storage_options
def doctor(**arguments: Any) -> None:
    """Show credentials and settings, and time the store."""
    from warmfs.cli import diagnosis

    diagnosis.doctor(**arguments)


@root.group()
def cache() -> None:
    """Inspect, shrink or empty the disk cache.

    FOLDER defaults to WARMFS_CACHE_DIR. Other processes may be using it meanwhile.
    """


@cache.command("info")
@_folder
@_json
@_storage_options
def cache_info(**arguments: Any) -> None:
    """Show what the cache holds."""
    from warmfs.cli import caches

    caches.info(**arguments)


@cache.command("prune")
@_folder
@click.option("--max-bytes", metavar="SIZE", help="Such as 50GiB. Default: WARMFS_CACHE_DIR_BYTES.")
@click.option("--max-age", metavar="TIME", help="Such as 12h or 2d. Default: WARMFS_CACHE_DIR_MAX_AGE.")
@_dry_run
@_storage_options
def cache_prune(**arguments: Any) -> None:
    """Delete what is too old, then the least recently used."""
    from warmfs.cli import caches

    caches.prune(**arguments)


@cache.command("clear")
@_folder
@_dry_run
@_storage_options
def cache_clear(**arguments: Any) -> None:
    """Delete all that is cached and not in use."""
    from warmfs.cli import caches

    caches.clear(**arguments)


@root.group()
def checkpoint() -> None:
    """List, inspect, verify or prune the checkpoints of a run."""


@checkpoint.command("list")
@_url
@_json
@_storage_options
def checkpoint_list(**arguments: Any) -> None:
    """List the steps, oldest first."""
    from warmfs.cli import checkpoints

    checkpoints.list_steps(**arguments)


@checkpoint.command("show")
@_url
@_step
@_json
@_storage_options
def checkpoint_show(**arguments: Any) -> None:
    """Show a step's tensors, with shapes and sizes."""
    from warmfs.cli import checkpoints

    checkpoints.show_step(**arguments)


@checkpoint.command("verify")
@_url
@_step
@click.option("--all", "every_step", is_flag=True, help="Every step.")
@_storage_options
def checkpoint_verify(**arguments: Any) -> None:
    """Check every byte of a step against its checksums."""
    from warmfs.cli import checkpoints

    checkpoints.verify(**arguments)


@checkpoint.command("prune")
@_url
@click.option("--keep-last", type=_COUNT, metavar="N", help="Keep the newest N steps.")
@click.option("--keep-every", type=_COUNT, metavar="N", help="Keep each multiple of N.")
@click.option("--keep-best", type=_COUNT, metavar="N", help="Keep the best N by --best-metric.")
@click.option("--best-metric", metavar="NAME", help="Such as loss.")
@click.option(
    "--best-mode",
    type=click.Choice(["min", "max"], case_sensitive=False),
    help="Which end of the metric is best. --keep-best needs it.",
)
@_dry_run
@_storage_options
def checkpoint_prune(**arguments: Any) -> None:
    """Delete the steps that no --keep flag keeps.

    At least one is required. The latest step always stays, and so do files that are no checkpoint's.
    """
    from warmfs.cli import checkpoints

    checkpoints.prune(**arguments)
