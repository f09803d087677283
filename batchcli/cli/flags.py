"""Makes a command's flags from the declarations in an options class."""

from collections.abc import Callable, Sequence
from dataclasses import Field, fields, replace
from functools import wraps
from typing import Any

import click
from click.shell_completion import CompletionItem

from batchcli.core.options import Option, Options
from batchcli.formats.input_options import COLUMN_TYPES

Callback = Callable[..., None]
# The Run options of the commands that only read.
READING = ("num_workers", "memory_limit", "temp_dir", "quiet", "progress")
# The metavars of the options that name columns.
_NAMES_COLUMNS = ("COL", "COLS", "KEY", "COL=TYPE")


class _LenientChoice(click.Choice):  # type: ignore[type-arg]
    """Completes the choices, but lets any other word pass, so that it is reported with the call's other faults."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value.lower() if value.lower() in self.choices else value


class _LenientInteger(click.ParamType):  # type: ignore[type-arg]
    """Converts a whole number, but lets any other word pass, so that it is reported with the call's other faults."""

    name = "integer"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return int(value)
        except ValueError:
            return value


class GroupedFlag(click.Option):
    """It knows its heading, and completes column names."""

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


def flags(
    argument: str,
    kind: type[Options],
    names: Sequence[str] = (),
    as_dict: bool = False,
    hidden: Sequence[str] = (),
    long_only: Sequence[str] = (),
) -> Callable[[Callback], Callback]:
    """Adds the flags of `kind`, or those of `names`. The command gets them as one `argument`.

    Those that are `hidden` are there only to be refused with a reason.
    """
    declared = {name: it for name, it in kind.declared().items() if name in names or not names}
    # Fields with no flag are the command's arguments, or what the program that runs it has passed in.
    others = [it.name for it in fields(kind) if not it.metadata]

    def decorate(callback: Callback) -> Callback:
        @wraps(callback)
        def with_options(**values: Any) -> None:
            values |= {name: it for name, it in click.get_current_context().obj.items() if name in others}
            # A flag that is not given is None, and takes the default of its field.
            given = {name: it for name in (*declared, *others) if (it := values.pop(name, None)) is not None}
            if as_dict:
                kind(**given).check_values()
            callback(**values, **{argument: given if as_dict else kind(**given)})

        command: Callback = with_options
        for own, declaration in reversed(declared.values()):
            heading = "Options" if as_dict else declaration.heading or kind.heading
            declaration = replace(declaration, short=None) if own.name in long_only else declaration
            command = _flag(own, declaration, heading, own.name in hidden)(command)
        return command

    return decorate


def _flag(own: Field[Any], declared: Option, heading: str, is_hidden: bool) -> Callable[[Callback], Callback]:
    long = own.name.replace("_", "-")
    names = filter(
        None, [declared.short, f"--{long}/--no-{long}" if own.type == bool | None else f"--{long}"]
    )
    settings: dict[str, Any] = {"multiple": True} if own.type == tuple[str, ...] else {"default": None}
    if declared.metavar is None:
        settings["is_flag"] = True
    elif declared.choices:
        settings["type"] = _LenientChoice(declared.choices, case_sensitive=False)
    elif declared.is_path:
        settings["type"] = click.Path(readable=False)
    elif own.type in (int, int | None):
        settings["type"] = _LenientInteger()
    return click.option(
        *names,
        cls=GroupedFlag,
        group=heading,
        metavar=declared.metavar,
        help=declared.help,
        hidden=is_hidden,
        **settings,
    )
