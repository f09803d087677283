"""The Run options of the commands that only read."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from batchcli.cli.flags import Callback
from batchcli.cli.helptext import Option
from batchcli.runtime.options import RunOptions


def reading_flags(callback: Callback) -> Callback:
    """Passes them on as `run`."""

    def flag(*names: str, **settings: Any) -> Callable[[Callback], Callback]:
        return click.option(*names, cls=Option, group="Run options", **settings)

    @flag("-j", "--num-workers", metavar="N", type=int, help="Threads to use. Default: the cores available.")
    @flag("--memory-limit", metavar="SIZE", help="Such as 512MB. Default: half of what the process may use.")
    @flag("--temp-dir", metavar="DIR", help="Where any temporary files go. Default: TMPDIR.")
    @flag("-q", "--quiet", is_flag=True, help="Hide the notes on stderr.")
    @flag(
        "--progress/--no-progress",
        default=None,
        help="Show a progress bar on stderr. Default: on a terminal, for long work.",
    )
    @wraps(callback)
    def with_options(**values: Any) -> None:
        run = RunOptions(**{it.name: values.pop(it.name) for it in fields(RunOptions) if it.name in values})
        callback(**values, run=run)

    return with_options
