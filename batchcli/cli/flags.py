"""Makes a command's flags from the declarations in an options class."""

from collections.abc import Callable, Sequence
from dataclasses import Field, fields, replace
from functools import wraps
from typing import Any

import click
from click.shell_completion import CompletionItem

from batchcli.core.options import Option, Options
from batchcli.formats.input_options import COLUMN_TYPES

Callback = Callable[..., Any]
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


class DeclaredFlag(click.Option):
    """A flag that is made from an option's declaration. It knows its heading in the help, and completes columns."""

    def __init__(self, *arguments: Any, heading: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.heading = heading

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if self.metavar not in _NAMES_COLUMNS:
            return super().shell_complete(ctx, incomplete)
        from batchcli.cli.column_names import guess_column_names

        # While an option lacks its value, click leaves the arguments unassigned.
        path = next(iter(ctx.params.get("inputs") or ctx.args), "")
        if self.name == "label":
            path = ctx.params.get("labels_file") or path
        earlier_entries = incomplete[: incomplete.rfind(",") + 1] if self.multiple else ""
        words = [
            name for name in guess_column_names(path, ctx.params) if name not in earlier_entries.split(",")
        ]
        if self.metavar == "COL=TYPE":
            column, equals, _ = incomplete.removeprefix(earlier_entries).rpartition("=")
            words = (
                [f"{column}={type}" for type in COLUMN_TYPES] if equals else [f"{name}=" for name in words]
            )
        candidates = (earlier_entries + word for word in words)
        return [CompletionItem(candidate) for candidate in candidates if candidate.startswith(incomplete)]


def flags(
    argument: str,
    kind: type[Options],
    names: Sequence[str] = (),
    as_dict: bool = False,
    hidden: Sequence[str] = (),
    long_only: Sequence[str] = (),
) -> Callable[[Callback], Callback]:
    """Return a decorator that adds a flag for each option of `kind`, or for each of `names`.

    The command gets their values as one `argument`: an instance of `kind`, or with `as_dict`, a checked dict of those
    that were given. A `hidden` flag is there only to be refused with a reason, and a `long_only` one loses its letter.
    """
    declared = {name: entry for name, entry in kind.declared().items() if name in names or not names}
    # A field with no flag is an argument of the command, or comes from the program that runs the command.
    flagless = [field.name for field in fields(kind) if not field.metadata]

    def decorate(callback: Callback) -> Callback:
        @wraps(callback)
        def call_with_group(**values: Any) -> Any:
            passed_in = click.get_current_context().obj
            values |= {name: passed_in[name] for name in flagless if name in passed_in}
            own_values = {name: values.pop(name, None) for name in (*declared, *flagless)}
            # A flag that is not given is None, and takes the default of its field.
            given = {name: value for name, value in own_values.items() if value is not None}
            group = kind(**given)
            if as_dict:
                group.check_values()
            return callback(**values, **{argument: given if as_dict else group})

        command: Callback = call_with_group
        for field, declaration in reversed(declared.values()):
            heading = "Options" if as_dict else declaration.heading or kind.heading
            if field.name in long_only:
                declaration = replace(declaration, short=None)
            command = _make_flag(field, declaration, heading, field.name in hidden)(command)
        return command

    return decorate


def join_repeats(ctx: click.Context, param: click.Parameter, values: Sequence[str]) -> str | None:
    """Return the values of a repeated flag as one comma-separated list, or None if the flag was not given."""
    return ",".join(dict.fromkeys(values)) if values else None


def _make_flag(
    field: Field[Any], declaration: Option, heading: str, is_hidden: bool
) -> Callable[[Callback], Callback]:
    """Return click's decorator for one option."""
    long = field.name.replace("_", "-")
    spellings = [f"--{long}/--no-{long}" if field.type == bool | None else f"--{long}"]
    if declaration.short:
        spellings.insert(0, declaration.short)
    settings: dict[str, Any] = {"multiple": True} if field.type == tuple[str, ...] else {"default": None}
    if declaration.metavar == "COLS" and field.type == str | None:
        settings = {"multiple": True, "callback": join_repeats}
    elif declaration.metavar is None:
        settings["is_flag"] = True
    elif declaration.choices:
        settings["type"] = _LenientChoice(declaration.choices, case_sensitive=False)
    elif declaration.is_path:
        settings["type"] = click.Path(readable=False)
    elif field.type in (int, int | None):
        settings["type"] = _LenientInteger()
    return click.option(
        *spellings,
        cls=DeclaredFlag,
        heading=heading,
        metavar=declaration.metavar,
        help=declaration.help,
        hidden=is_hidden,
        **settings,
    )
