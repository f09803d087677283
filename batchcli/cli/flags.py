"""The flags, in their four groups. Each group's decorator builds its options object from them."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from batchcli.cli.helptext import Option
from batchcli.options import (
    COLUMN_TYPES,
    COMPRESSIONS,
    FORMATS,
    INPUT_FORMATS,
    NON_FINITE,
    ORIENTS,
    QUOTINGS,
    SAMPLERS,
    InputOptions,
    OrderOptions,
    OutputOptions,
    RunOptions,
)

Callback = Callable[..., None]
Flag = tuple[list[str], dict[str, Any]]


def _flag(names: str, help: str, metavar: str | None = None, **settings: Any) -> Flag:
    """A flag without a metavar is a switch."""
    return names.split(), {
        "help": help,
        **({"metavar": metavar} if metavar else {"is_flag": True}),
        **settings,
    }


def _number(names: str, help: str, metavar: str = "N") -> Flag:
    return _flag(names, help, metavar, type=int)


def _path(names: str, help: str, metavar: str) -> Flag:
    return _flag(names, help, metavar, type=click.Path(readable=False))


def _columns(names: str, help: str) -> Flag:
    return _flag(names, help, "COLS", multiple=True)


def _choice(names: str, help: str, choices: tuple[str, ...], metavar: str = "NAME") -> Flag:
    return _flag(names, help, metavar, type=click.Choice(choices, case_sensitive=False))


def _group(heading: str, argument: str, kind: type, *flags: Flag) -> Callable[[Callback], Callback]:
    def decorate(callback: Callback) -> Callback:
        @wraps(callback)
        def with_options(**values: Any) -> None:
            given = {field.name: values.pop(field.name) for field in fields(kind)}
            # A flag that is not given is None, and takes the default of its options class.
            callback(
                **values, **{argument: kind(**{name: it for name, it in given.items() if it is not None})}
            )

        for names, settings in reversed(flags):
            if not settings.get("multiple"):
                settings = {"default": None, **settings}
            with_options = click.option(*names, cls=Option, group=heading, **settings)(with_options)
        return with_options

    return decorate


input_flags = _group(
    "Input options",
    "source",
    InputOptions,
    _columns("-l --label", "Label columns. None is ever guessed."),
    _columns("--features", "Feature columns, in this order. Default: every column but the labels."),
    _columns("--exclude", "Columns to leave out."),
    _path(
        "--labels-file",
        "Take labels from a second table: all its columns, unless --label names some.",
        "FILE",
    ),
    _flag("--on", "Match labels to rows by this column. Default: by position.", "KEY"),
    _choice("--input-format", f"{', '.join(INPUT_FORMATS)}. Default: detected.", INPUT_FORMATS),
    _flag(
        "-d --delimiter", "One character, tab, or space for any run of whitespace. Default: detected.", "CHAR"
    ),
    _flag("--encoding", "Such as utf-8, gb18030 or cp1252. Default: detected.", "NAME"),
    _flag("--header/--no-header", "Whether the first row names the columns. Default: detected."),
    _flag("--names", "Names for the columns, in order.", "NAMES", multiple=True),
    _number("--skip-rows", "Lines to skip above the table. Default: titles and comments are detected."),
    _choice(
        "--quoting",
        "standard, or none where a quote is just a character. Default: standard; detected in TSV.",
        QUOTINGS,
        "RULE",
    ),
    _flag("--decimal", "The decimal mark: . or ,. Default: detected.", "MARK"),
    _flag(
        "--sheet",
        "A workbook's sheet, or arrays of an npz file. Default: the first sheet; all arrays.",
        "NAME",
    ),
    _flag("--types", f"Read columns as {', '.join(COLUMN_TYPES)}.", "COL=TYPE", multiple=True),
    _flag("--na-values", "More cells to read as null, in any column: -999,unknown.", "CELLS", multiple=True),
    _flag("--trim/--no-trim", "Strip the spaces around text. Default: only if the whole file is padded."),
    _path("--rejects", "Set malformed records aside in this file, as JSON lines, and go on.", "FILE"),
)

order_flags = _group(
    "Order options",
    "order",
    OrderOptions,
    _number("-b --batch-size", f"Rows in a batch. Default: {OrderOptions.batch_size}."),
    _flag("--shuffle", "Shuffle all rows, anew in each epoch."),
    _number("--seed", "0 to 2^64-1. One seed gives one result. Default: drawn, and shown on stderr.", "S"),
    _flag("--drop-last", "Leave out the last batch if it is short."),
    _choice("--sampler", "sequential (the default), or random, which is what --shuffle means.", SAMPLERS),
    _number("--epochs", "Passes over the data. With -o, each gets a folder of its own. Default: 1."),
)

output_flags = _group(
    "Output options",
    "output",
    OutputOptions,
    _path("-o --output", "Write numbered shards to this folder. Default: JSON lines on stdout.", "DIR"),
    _choice("-f --format", f"Of the shards: {', '.join(FORMATS)}. Default: the input's, else csv.", FORMATS),
    _choice(
        "--compression",
        "Of the shards. csv, tsv, jsonl: gzip, zstd, bz2, xz. parquet: snappy (its default), gzip, zstd, lz4, "
        "brotli. arrow: zstd, lz4. npz: deflate. All: none.",
        COMPRESSIONS,
    ),
    _number("--batches-per-shard", f"Batches in one file. Default: {OutputOptions.batches_per_shard}.", "K"),
    _choice(
        "--orient",
        "Features in a JSON line: values (a list a row, the default), records (an object a row) or columns "
        "(a list a column).",
        ORIENTS,
        "SHAPE",
    ),
    _flag("--index-column", "Add the source row number to shards, as their first column.", "NAME"),
    _choice(
        "--non-finite",
        "NaN and infinities in JSON: null (the default, counted on stderr), string or error.",
        NON_FINITE,
        "RULE",
    ),
    _flag("--escape-formulas", "In csv and tsv shards, put ' before text that a spreadsheet would run."),
)

run_flags = _group(
    "Run options (they never change a byte of the output)",
    "run",
    RunOptions,
    _number("-j --num-workers", "Threads to use. Default: the cores available."),
    _flag("--overwrite", "Replace the shards that an earlier run's manifest lists. Other files stay."),
    _flag("--dry-run", "Check the input and say what would be written, but write nothing."),
    _flag("-q --quiet", "Show errors only."),
    _flag(
        "--progress/--no-progress", "Show a progress bar on stderr. Default: on a terminal, for long work."
    ),
)
