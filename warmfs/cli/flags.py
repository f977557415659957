"""The flags that several commands share, most of them as the AWS command line spells them."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from warmfs.cli import output

F = TypeVar("F", bound=Callable[..., Any])


def _all(*flags: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate


def _collect(context: click.Context, parameter: object, assignments: tuple[str, ...]) -> None:
    if assignments:
        from warmfs.cli import arguments

        arguments.collect_options(context, assignments)


def _alias(flag: str, option: str, *, metavar: str = "", value: str = "") -> Callable[[F], F]:
    """A flag that stands for `-o`. One that has a `value` takes none."""

    def collect(context: click.Context, parameter: object, given: str | bool | None) -> None:
        if given == "":  # Probably a variable that was never set. Amazon itself is not what was meant.
            raise click.UsageError(f"The value for {flag} is empty")
        _collect(context, parameter, (f"{option}={value or given}",) if given else ())

    kind: dict[str, Any] = {"is_flag": True} if value else {"metavar": metavar}
    return click.option(
        flag, expose_value=False, callback=collect, help=f"As -o {option}={value or metavar}.", **kind
    )


def _be_verbose(context: click.Context, parameter: object, is_given: bool) -> None:
    if is_given:
        output.show_requests()


def _hide_progress(context: click.Context, parameter: object, is_given: bool) -> bool:
    context.meta[output.NO_PROGRESS] = is_given or context.meta.get(output.NO_PROGRESS)
    return is_given


storage_options = _all(
    click.option(
        "-o",
        "--option",
        metavar="NAME=VALUE",
        multiple=True,
        expose_value=False,
        callback=_collect,
        help="A storage option, such as endpoint_url=localhost:9000, profile=dev or anon=true. Repeatable.",
    ),
    _alias("--endpoint-url", "endpoint_url", metavar="URL"),
    _alias("--profile", "profile", metavar="NAME"),
    _alias("--region", "region_name", metavar="NAME"),
    _alias("--no-sign-request", "anon", value="true"),
    click.option(
        "-v",
        "--verbose",
        is_flag=True,
        expose_value=False,
        callback=_be_verbose,
        help="Show requests and retries.",
    ),
)


def quiet(*, is_passed: bool) -> Callable[[F], F]:
    """A command that prints no line for each file has only its bar to hide."""
    names = "-q", "--only-show-errors", "--quiet", "quiet"
    return _all(
        click.option(
            *names, is_flag=True, expose_value=is_passed, callback=_hide_progress, help="Print only errors."
        ),
        click.option(
            "--no-progress",
            is_flag=True,
            expose_value=False,
            callback=_hide_progress,
            help="Draw no progress bar.",
        ),
    )


class FilteringCommand(click.Command):
    """It has `--exclude` and `--include`, and gets them as `rules`, in the order in which they were typed."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        shared: dict[str, Any] = {"metavar": "PATTERN", "multiple": True}
        self.params[:0] = [
            click.Option(["--exclude"], help="Leave out the paths that match. Repeatable.", **shared),
            click.Option(["--include"], help="Take back some that an earlier --exclude left out.", **shared),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        order = [each.name for each in self.make_parser(ctx).parse_args(list(args))[2]]
        rest = super().parse_args(ctx, args)
        patterns = {name: list(ctx.params.pop(name)) for name in ("include", "exclude")}
        if "" in patterns["include"] + patterns["exclude"]:  # Probably a variable that was never set.
            raise click.UsageError("A pattern is empty", ctx)
        if patterns["include"] and not patterns["exclude"]:
            advice = "--include only takes back what was excluded; put --exclude '*' before it"
            if self.name in ("rm", "mv"):
                raise click.UsageError(advice, ctx)
            output.show_error(advice)
        ctx.params["rules"] = [
            (name == "include", patterns[name].pop(0)) for name in order if name in patterns
        ]
        return rest
