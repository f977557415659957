"""`-o name=value`, wherever it stands on the command line, and the `WARMFS_*` variables beneath it."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import click

from warmfs.options import OPTION_PARSERS, Options, is_unset, refuse_unknown, unquote

_KEY = "warmfs.options"
_ASSIGNMENT = re.compile(r"\s*([A-Za-z][\w-]{0,39}(?:\.[\w-]+)*)\s*=(.*)", re.DOTALL | re.ASCII)


def collect(context: click.Context, assignments: Sequence[str]) -> None:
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


def given() -> dict[str, Any]:
    return dict(click.get_current_context().meta.get(_KEY, {}))


def respelt(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Flags have taught people to type hyphens, and variables capitals."""
    spellings = {name.lower(): name for name in sorted(known)}
    return {
        name if name in known else spellings.get(name.lower().replace("-", "_"), name): value
        for name, value in options.items()
    }


def without_a_store(**flags: str | None) -> tuple[Options, dict[str, str]]:
    """The settings of a command that has no URL, and their origins. Its own `flags` win."""
    options = respelt(given(), OPTION_PARSERS)
    for name, value in flags.items():
        if value is not None:
            if is_unset(value):  # Probably a variable that was never set. The default is not what was meant.
                raise click.UsageError(f"The value for {name} is empty")
            options[name] = value
    try:
        refuse_unknown(options, OPTION_PARSERS)
        return Options.parse(options), origins(options)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def origins(options: Mapping[str, Any]) -> dict[str, str]:
    """Where each setting comes from, if it is not the default."""
    variables = {name.lower(): name for name, value in os.environ.items() if not is_unset(value)}
    found = {name: variables[key] for name in OPTION_PARSERS if (key := f"warmfs_{name}") in variables}
    return found | {name: "-o" for name, value in options.items() if not is_unset(value)}
