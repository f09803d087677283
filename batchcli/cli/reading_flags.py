"""The Run options of the commands that only read."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from batchcli.cli.flags import Callback
from batchcli.cli.helptext import Option
from batchcli.options.run import RunOptions


def reading_flags(callback: Callback) -> Callback:
    """Passes them on as `run`."""

    def flag(*names: str, **settings: Any) -> Callable[[Callback], Callback]:
        return click.option(*names, cls=Option, group="Run options", **settings)

    @flag("-j", "--num-workers", metavar="N", type=int, help="Threads to use. Default: the cores available.")
    @flag("-q", "--quiet", is_flag=True, help="Hide the notes on stderr.")
    @flag(
        "--progress/--no-progress",
        default=None,
        help="Show a progress bar on stderr. Default: on a terminal, for long work.",
    )
    @wraps(callback)
    def with_options(num_workers: int | None, quiet: bool, progress: bool | None, **values: Any) -> None:
        callback(**values, run=RunOptions(num_workers=num_workers, quiet=quiet, progress=progress))

    return with_options
