"""Commands whose help starts with examples and groups the flags by task, and whose errors name the way out."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from batchcli.cli.console import say
from batchcli.core.errors import InputError
from batchcli.core.options import COLUMNS, COMMAND, CUTTING, EPOCHS, FEATURES, HOLDING_OUT
from batchcli.write.stdout import printing

_ORDER = (
    "Options",
    COMMAND,
    "Reading",
    COLUMNS,
    CUTTING,
    "Shuffling and sampling",
    HOLDING_OUT,
    EPOCHS,
    FEATURES,
    "Output",
)


@contextmanager
def _showing_help(ctx: click.Context) -> Iterator[None]:
    """The help and the version are printed while the arguments are parsed."""
    try:
        with printing():
            yield
    except BrokenPipeError:
        ctx.exit()


class Command(click.Command):
    def __init__(self, *arguments: Any, brief: str | None = None, **settings: Any) -> None:
        """`brief` is what -h shows, if not all of the help."""
        super().__init__(*arguments, **settings)
        self._brief = brief

    def get_help_option(self, ctx: click.Context) -> click.Option | None:
        option = super().get_help_option(ctx)
        if option and self._brief:
            option.callback, option.help = (
                self._show_help,
                "Show this help. -h shows just the commonest options.",
            )
        return option

    def _show_help(self, ctx: click.Context, _: click.Parameter, is_asked: bool) -> None:
        if is_asked and not ctx.resilient_parsing:
            click.echo(ctx.get_help() + "\n" if "--help" in ctx.meta["arguments"] else self._brief, nl=False)
            ctx.exit()

    def _options(self, ctx: click.Context) -> list[click.Option]:
        return [it for it in self.get_params(ctx) if isinstance(it, click.Option)]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        try:
            with _showing_help(ctx):
                return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            from batchcli.cli.mistakes import nearest_flag

            hints = (f" Did you mean {it!r}?" for it in nearest_flag(error.option_name, self._options(ctx)))
            raise click.UsageError(f"No such option {error.option_name!r}.{''.join(hints)}", ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        from batchcli.cli.mistakes import repeated_flags, stray_word

        arguments, inputs = ctx.meta["arguments"], ctx.params.get("inputs", ())
        values, _, given = self.make_parser(ctx).parse_args(list(arguments))
        for warning in repeated_flags(given, values):
            say(warning)
        try:
            return super().invoke(ctx)
        except InputError as error:
            if way_out := stray_word(error, arguments, inputs, self._options(ctx)):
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
        groups: dict[str, list[tuple[str, str]]] = {it: [] for it in _ORDER}
        heading = "Options"
        for option in self._options(ctx):
            heading = getattr(option, "group", heading)
            groups.setdefault(heading, []).extend(filter(None, [option.get_help_record(ctx)]))
        for heading, records in groups.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records, col_max=26)


class Group(click.Group):
    format_help = Command.format_help

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _showing_help(ctx):
            return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (
            args[0] not in self.commands
            and not ctx.resilient_parsing
            and (os.path.exists(args[0]) or "." in args[0])
        ):
            ctx.fail(f"name a command before the input, as in: batchcli split {shlex.quote(args[0])}")
        return super().resolve_command(ctx, args)
