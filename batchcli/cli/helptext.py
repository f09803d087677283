"""Commands whose help starts with examples and groups the flags by task, and whose errors name the way out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from batchcli.cli.console import say
from batchcli.cli.mistakes import (
    describe_unknown_command,
    describe_unknown_flag,
    explain_stray_word,
    warn_of_repeats,
)
from batchcli.core.errors import InputError
from batchcli.core.options import (
    COLUMNS,
    COMMAND,
    CUTTING,
    EPOCHS,
    FEATURES,
    HOLDING_OUT,
    LEAKS,
    TIME_SERIES,
    TOKENS,
    load_reference,
)
from batchcli.write.stdout import printing

_SUBCOMMANDS = ("split", "run", "check", "verify", "cat", "inspect", "completion")
# The order of the headings in the help. Any other heading follows these.
_HEADINGS = (
    "Options",
    COMMAND,
    "Reading",
    COLUMNS,
    CUTTING,
    "Shuffling and sampling",
    HOLDING_OUT,
    LEAKS,
    TIME_SERIES,
    EPOCHS,
    FEATURES,
    TOKENS,
    "Output",
)


def _list_options(ctx: click.Context) -> list[click.Option]:
    return [parameter for parameter in ctx.command.get_params(ctx) if isinstance(parameter, click.Option)]


@contextmanager
def _parsing(ctx: click.Context) -> Iterator[None]:
    """Handle the errors of parsing, during which the help and the version are printed too."""
    try:
        with printing():
            yield
    except BrokenPipeError:
        ctx.exit()
    except click.NoSuchOption as error:
        raise click.UsageError(describe_unknown_flag(error.option_name, _list_options(ctx)), ctx) from None


class Command(click.Command):
    """A subcommand. Its `epilog` holds its examples, one to a line."""

    def __init__(self, *arguments: Any, brief: str | None = None, **settings: Any) -> None:
        """`brief` is what -h shows, if not all of the help."""
        super().__init__(*arguments, **settings)
        self._brief = brief

    def get_help_option(self, ctx: click.Context) -> click.Option | None:
        option = super().get_help_option(ctx)
        if option and self._brief:
            option.callback = self._show_help
            option.help = "Show this help. -h shows just the commonest options."
        return option

    def _show_help(self, ctx: click.Context, _: click.Parameter, is_asked: bool) -> None:
        if is_asked and not ctx.resilient_parsing:
            wants_all = "--help" in ctx.meta["arguments"]
            click.echo(ctx.get_help() + "\n" if wants_all else self._brief, nl=False)
            ctx.exit()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        with _parsing(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        arguments = ctx.meta["arguments"]
        values, _, given = self.make_parser(ctx).parse_args(list(arguments))
        for warning in warn_of_repeats(given, values):
            say(warning)
        try:
            return super().invoke(ctx)
        except InputError as error:
            if way_out := explain_stray_word(
                error, arguments, ctx.params.get("inputs", ()), _list_options(ctx)
            ):
                raise InputError(error.problem, way_out) from error
            raise

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section("Examples"):
            for example in (self.epilog or "").strip().splitlines():
                formatter.write(f"  {example}\n")
        self.format_options(ctx, formatter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in _HEADINGS}
        heading = "Options"
        for option in _list_options(ctx):
            # A flag with no heading of its own, such as --help, joins the flag before it.
            heading = getattr(option, "heading", heading)
            if record := option.get_help_record(ctx):
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records, col_max=26)


class CommandGroup(click.Group):
    """The program itself, which hands over to a subcommand. Only the subcommand that runs is imported."""

    format_help = Command.format_help

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_reference("batchcli.cli", f"{cmd_name}:{cmd_name}") if cmd_name in _SUBCOMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _parsing(ctx):
            return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _SUBCOMMANDS and not ctx.resilient_parsing:
            ctx.fail(describe_unknown_command(args[0], _SUBCOMMANDS))
        return super().resolve_command(ctx, args)
