"""The command as a process: signals, standard streams and the exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from warmfs.cli.commands import root
from warmfs.cli.failures import EXPECTED, Reported, describe, showing_warnings
from warmfs.cli.output import ReaderGone, complain

_READER_GONE = 141  # What a shell reports for SIGPIPE.
_SIGNALLED = 128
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


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    try:
        with showing_warnings(), root.make_context("warmfs", list(arguments)) as context:
            root.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except ReaderGone:
        return _READER_GONE
    except Reported:
        return 1
    except Exception as error:
        if isinstance(error, _BARE_GROUP):
            click.echo(str(error), err=True)
        elif sys.flags.dev_mode and not isinstance(error, (*EXPECTED, click.ClickException)):
            raise
        elif isinstance(error, BrokenPipeError) and error.filename is None:  # From click's own printing.
            return _READER_GONE
        else:
            complain(describe(error))
        return 2 if isinstance(error, click.UsageError) else 1
    return 0


def _terminate(number: int, frame: object) -> None:
    raise _Terminated(number)


def _drop_unwritable_output() -> None:
    """Python would try once more at exit, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
