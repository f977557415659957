"""The entry point of the `warmfs` command, and then its commands with their flags.

`main` deals with signals and the standard streams, and `run` turns errors into an exit status. Each command
imports its module only when it runs, so that `--help` answers at once.
"""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from warmfs.cli.flags import FilteringCommand, quiet, storage_options
from warmfs.cli.output import EXPECTED, AlreadyReported, OutputClosed, describe, show_error, showing_warnings

_OUTPUT_CLOSED = 141  # What a shell reports for SIGPIPE.
_SIGNALLED = 128
_OBJECTS_PER_COLLECTION = 50_000  # At Python's 700, imports and listings would set off hundreds.
_BARE_GROUP = getattr(click.exceptions, "NoArgsIsHelpError", ())  # Before 8.2, click shows the help itself.


class _Terminated(KeyboardInterrupt):
    """The library cleans up after it as after Ctrl-C."""


def main() -> NoReturn:
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:  # As after `2>&-`. A socket would otherwise take its number.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for number in (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP")):
        if number and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores one.
            signal.signal(number, _terminate)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        sys.exit(run(sys.argv[1:]))
    except _Terminated as stop:
        sys.exit(_SIGNALLED + stop.args[0])
    except KeyboardInterrupt:
        # Python cleans up and then dies of SIGINT, which a shell shows as 130, and which ends its loop too.
        sys.excepthook = lambda *exception: None
        raise
    finally:
        _drop_unwritable_output()
        gc.freeze()  # Or exiting would go through all that has been imported.


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    try:
        with showing_warnings(), root.make_context("warmfs", list(arguments)) as context:
            root.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except OutputClosed:
        return _OUTPUT_CLOSED
    except AlreadyReported:
        return 1
    except Exception as error:
        if isinstance(error, _BARE_GROUP):
            click.echo(str(error), err=True)
        elif sys.flags.dev_mode and not isinstance(error, (*EXPECTED, click.ClickException)):
            raise
        elif isinstance(error, BrokenPipeError) and error.filename is None:  # From click's own printing.
            return _OUTPUT_CLOSED
        else:
            show_error(describe(error))
        return 2 if isinstance(error, click.UsageError) else 1
    return 0


def _terminate(number: int, frame: object) -> None:
    raise _Terminated(number)


def _drop_unwritable_output() -> None:
    """Python would try once more at exit, and print an error."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_recursive = click.option("-r", "-R", "--recursive", is_flag=True, help="Include all that directories hold.")
_dry_run = click.option(
    "--dryrun", "--dry-run", "dry_run", is_flag=True, help="Print what would be done, and change nothing."
)
_human = click.option("-h", "--human-readable", "is_human", is_flag=True, help="Show sizes in KiB, MiB, ...")
_transferred = click.argument("urls", metavar="SOURCE... TARGET", nargs=-1, required=True)
_urls = click.argument("urls", metavar="URL...", nargs=-1, required=True)
_url = click.argument("url")
_folder = click.argument("folder", required=False)
_step = click.option("--step", type=click.IntRange(min=0), metavar="N", help="This step, not the latest.")
_COUNT = click.IntRange(min=1)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(None, "--version", package_name="warmfs", message="warmfs %(version)s")
@storage_options
def root() -> None:
    """Files, caches and checkpoints on S3, GCS, Azure and HTTP.

    A URL is s3://, gs://, az://, https:// or a local path, and may be a quoted pattern. Credentials come
    from the vendors' usual variables and files, as do endpoints, and the caches' settings from WARMFS_*
    variables. -o sets any of them.

    \b
      warmfs ls -lh s3://my-bucket/data
      warmfs cp -r s3://my-bucket/data gs://other-bucket/
      warmfs sync ./run s3://my-bucket/run --delete --dry-run
      warmfs doctor s3://my-bucket -o profile=dev
    """


@root.command()
@_urls
@click.option("-l", "--long", "is_long", is_flag=True, help="Show sizes and times too.")
@_human
@click.option("--summarize", is_flag=True, help="End with the number of files and their size.")
@_recursive
@_json
@storage_options
def ls(**flags: Any) -> None:
    """List files and directories."""
    from warmfs.cli import files

    files.ls(**flags)


@root.command(cls=FilteringCommand)
@_urls
@click.option("-s", "--summarize", is_flag=True, help="Only the total, without each directory's share.")
@_human
@_json
@storage_options
def du(**flags: Any) -> None:
    """Count files and add up their sizes."""
    from warmfs.cli import files

    files.du(**flags)


@root.command()
@_urls
@_human
@_json
@storage_options
def stat(**flags: Any) -> None:
    """Show a file's size, time, version and metadata."""
    from warmfs.cli import files

    files.describe_files(**flags)


@root.command()
@_urls
@storage_options
def cat(**flags: Any) -> None:
    """Write files to standard output."""
    from warmfs.cli import files

    files.cat(**flags)


@root.command(cls=FilteringCommand)
@_transferred
@_recursive
@click.option("-n", "--no-clobber", is_flag=True, help="Skip the files that the target has already.")
@_dry_run
@quiet(is_passed=False)
@storage_options
def cp(**flags: Any) -> None:
    """Copy between any two stores.

    Sources go inside TARGET if it is a directory or ends in a slash. A source that ends in a slash stands
    for its contents, and - for standard input or output. Each file appears whole or not at all.

    An option for one side only starts with source. or target., as in -o source.anon=true.
    """
    from warmfs.cli import copying

    copying.cp(**flags)


@root.command(cls=FilteringCommand)
@_transferred
@_recursive
@_dry_run
@quiet(is_passed=True)
@storage_options
def mv(**flags: Any) -> None:
    """Move between any two stores.

    Sources go where cp would put them. They are deleted once all have been copied, unless they have changed.
    """
    from warmfs.cli import copying

    copying.mv(**flags)


@root.command(cls=FilteringCommand)
@click.argument("source")
@click.argument("target")
@click.option("--delete", is_flag=True, help="Also delete what the source lacks, unless it is excluded.")
@click.option("--size-only", is_flag=True, help="Take files of the same size for equal.")
@_dry_run
@quiet(is_passed=True)
@storage_options
def sync(source: str, target: str, **flags: Any) -> None:
    """Copy what differs from one directory into another.

    After an interruption, run it again. Nothing is deleted unless everything was listed and copied.
    """
    from warmfs.cli import copying

    copying.sync([source, target], **flags)


@root.command(cls=FilteringCommand)
@_urls
@_recursive
@click.option("-f", "--force", is_flag=True, help="Pass over what does not exist.")
@_dry_run
@quiet(is_passed=False)
@storage_options
def rm(**flags: Any) -> None:
    """Delete files and directories.

    Nothing is deleted unless every URL may be. A bucket never is; to empty one, name 's3://bucket/*'.
    """
    from warmfs.cli import removing

    removing.rm(**flags)


@root.command()
@_urls
@quiet(is_passed=True)
@storage_options
def mb(**flags: Any) -> None:
    """Make buckets or containers."""
    from warmfs.cli import files

    files.make_buckets(**flags)


@root.command()
@_urls
@click.option("--expires-in", metavar="TIME", default="3600", help="Seconds, or such as 12h. Default: 3600.")
@storage_options
def sign(**flags: Any) -> None:
    """Print a URL that lets anyone read a file for a while."""
    from warmfs.cli import files

    files.sign(**flags)


root.add_command(
    click.Command("presign", params=sign.params, callback=sign.callback, help="Another name for sign.")
)


@root.command()
@_urls
@storage_options
def prefetch(**flags: Any) -> None:
    """Download files and directories into the disk cache.

    That is WARMFS_CACHE_DIR or -o cache_dir=FOLDER. It fails unless everything fits.
    """
    from warmfs.cli import files

    files.prefetch(**flags)


@root.command("doctor")
@_url
@click.option("--write", is_flag=True, help="Also test writing, on a temporary object under URL.")
@_json
@storage_options
def run_doctor(**flags: Any) -> None:
    """Show credentials and settings, and time the store."""
    from warmfs.cli import doctor

    doctor.diagnose(**flags)


@root.group("cache")
def cache_group() -> None:
    """Inspect, shrink or empty the disk cache.

    FOLDER defaults to WARMFS_CACHE_DIR. Other processes may be using it meanwhile.
    """


@cache_group.command("info")
@_folder
@_json
@storage_options
def cache_info(**flags: Any) -> None:
    """Show what the cache holds."""
    from warmfs.cli import cache

    cache.info(**flags)


@cache_group.command("prune")
@_folder
@click.option("--max-bytes", metavar="SIZE", help="Such as 50GiB. Default: WARMFS_CACHE_DIR_BYTES.")
@click.option("--max-age", metavar="TIME", help="Such as 12h or 2d. Default: WARMFS_CACHE_DIR_MAX_AGE.")
@_dry_run
@storage_options
def cache_prune(**flags: Any) -> None:
    """Delete what is too old, then the least recently used."""
    from warmfs.cli import cache

    cache.prune(**flags)


@cache_group.command("clear")
@_folder
@_dry_run
@storage_options
def cache_clear(**flags: Any) -> None:
    """Delete all that is cached and not in use."""
    from warmfs.cli import cache

    cache.clear(**flags)


@root.group()
def checkpoint() -> None:
    """List, inspect, verify, export or prune the checkpoints of a run."""


@checkpoint.command("list")
@_url
@_json
@storage_options
def checkpoint_list(**flags: Any) -> None:
    """List the steps, oldest first."""
    from warmfs.cli import checkpoints

    checkpoints.list_steps(**flags)


@checkpoint.command("show")
@_url
@_step
@_json
@storage_options
def checkpoint_show(**flags: Any) -> None:
    """Show a step's tensors, with shapes and sizes."""
    from warmfs.cli import checkpoints

    checkpoints.show_step(**flags)


@checkpoint.command("verify")
@_url
@_step
@click.option("--all", "every_step", is_flag=True, help="Every step.")
@storage_options
def checkpoint_verify(**flags: Any) -> None:
    """Check every byte of a step against its checksums."""
    from warmfs.cli import checkpoints

    checkpoints.verify(**flags)


@checkpoint.command("export")
@_url
@click.argument("target")
@_step
@click.option("--only", metavar="KEY", help="The part of the state that is the model, such as model.")
@click.option("--dtype", metavar="TYPE", help="Cast to float16, bfloat16, float32 or float64.")
@click.option("--config", metavar="PATH_OR_URL", help="The model's config.json, if the step has none.")
@click.option("--max-shard-size", metavar="SIZE", help="Such as 2GB. Default: 5GB.")
@storage_options
def checkpoint_export(**flags: Any) -> None:
    """Write a step as a safetensors model.

    TARGET is a folder that from_pretrained can open, or one file if it ends in .safetensors. An option for
    one side only starts with source., target. or config., as in -o target.profile=release.
    """
    from warmfs.cli import checkpoints

    checkpoints.export(**flags)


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
@storage_options
def checkpoint_prune(**flags: Any) -> None:
    """Delete the steps that no --keep flag keeps.

    At least one is required. The latest step always stays, and so do files that are no checkpoint's.
    """
    from warmfs.cli import checkpoints

    checkpoints.prune(**flags)
