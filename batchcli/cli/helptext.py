"""Options that know their group and complete column names, and help whose examples are never re-wrapped."""

from typing import Any

import click
from click.shell_completion import CompletionItem

from batchcli.formats.input_options import COLUMN_TYPES

# The metavars of the options that name columns.
_NAMES_COLUMNS = ("COL", "COLS", "KEY", "COL=TYPE")


class Option(click.Option):
    def __init__(self, *arguments: Any, group: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.group = group

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if self.metavar not in _NAMES_COLUMNS:
            return super().shell_complete(ctx, incomplete)
        from batchcli.cli.column_names import column_names

        # While an option lacks its value, click leaves the arguments unassigned.
        path = next(iter(ctx.params.get("inputs") or ctx.args), "")
        if self.name == "label":
            path = ctx.params.get("labels_file") or path
        done = incomplete[: incomplete.rfind(",") + 1] if self.multiple else ""
        words = [it for it in column_names(path, ctx.params) if it not in done.split(",")]
        if self.metavar == "COL=TYPE":
            column, equals, _ = incomplete[len(done) :].rpartition("=")
            words = [f"{column}={it}" for it in COLUMN_TYPES] if equals else [f"{it}=" for it in words]
        return [CompletionItem(done + it) for it in words if (done + it).startswith(incomplete)]


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        heading = "Options"
        for parameter in self.get_params(ctx):
            heading = getattr(parameter, "group", heading)
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups.setdefault(heading, []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=26)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for example in (self.epilog or "").strip().splitlines():
                formatter.write(f"  {example}\n")


class Group(click.Group):
    format_epilog = Command.format_epilog
