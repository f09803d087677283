"""The flags, in their four groups. Each group's decorator builds its options object from them."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from batchcli.cli.helptext import Option
from batchcli.formats.input_options import COLUMN_TYPES, INPUT_FORMATS, QUOTINGS, InputOptions
from batchcli.formats.output_options import COMPRESSIONS, FORMATS, NON_FINITE, ORIENTS, OutputOptions
from batchcli.plan.options import (
    BUDGETS,
    DEFAULT_BATCH_SIZE,
    DEFAULT_BUFFER_SIZE,
    OVERSIZE,
    RNGS,
    SAMPLERS,
    SPLIT_ORDERS,
    UNEVEN,
    OrderOptions,
)
from batchcli.runtime.options import RunOptions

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
    _number(
        "-b --batch-size", f"Rows in a batch. Default: {DEFAULT_BATCH_SIZE}, or no limit with --max-tokens."
    ),
    _flag("--shuffle", "Shuffle, anew in each epoch."),
    _number("--seed", "0 to 2^64-1. One seed gives one result. Default: drawn, and shown on stderr.", "S"),
    _flag("--drop-last", "Leave out the last batch if it is short."),
    _choice(
        "--sampler",
        f"{', '.join(SAMPLERS)}. Default: sequential, random with --shuffle, or the one whose key column is given.",
        SAMPLERS,
    ),
    _flag("--weights", "Draw rows in proportion to this column.", "COL"),
    _flag(
        "--stratify",
        "The class column, for holdouts and the stratified and balanced samplers. Those default to the label.",
        "COL",
    ),
    _flag("--group", "Keep rows that share this column's value in one split, or in one batch.", "COL"),
    _flag("--length", "A row's length: a number column, or the length of a text or list column.", "COL"),
    _flag(
        "--replacement/--no-replacement",
        "Whether a row may be drawn again. Default: for weighted and balanced, not for random.",
    ),
    _number(
        "--num-samples",
        "Rows to draw in an epoch. Default: as many as there are; for balanced, until all are seen.",
    ),
    _number("--max-tokens", "Cap each batch's total --length."),
    _choice(
        "--budget",
        "What --max-tokens counts: sum (the default), or padded: rows times the longest.",
        BUDGETS,
        "RULE",
    ),
    _choice(
        "--oversize",
        "For a row or group too big for a batch: error (the default), alone or drop.",
        OVERSIZE,
        "RULE",
    ),
    _flag(
        "--splits",
        "Hold rows out: train=.8,test=.2. Each takes a share, a row count or rest.",
        "NAME=SHARE,...",
    ),
    _number("--folds", "Cross-validate with K folds.", "K"),
    _number("--fold", "The fold that is validation, from 0. The rest is train.", "I"),
    _flag("--only", "Emit just this split.", "NAME"),
    _choice(
        "--split-order",
        "random (the default), or source: cut in file order, for time series.",
        SPLIT_ORDERS,
        "RULE",
    ),
    _number("--epochs", "Stop before epoch N. With -o, each epoch gets a folder. Default: one epoch."),
    _number("--start-epoch", "Resume at this epoch, from 0.", "E"),
    _number("--start-batch", "Resume at this batch of the first epoch, from 0.", "K"),
    _number("--max-batches", "Stop before batch N, in each split, epoch and rank."),
    _number("--world-size", "Deal the batches to W data-parallel ranks.", "W"),
    _number("--rank", "Emit just this rank, from 0.", "R"),
    _choice(
        "--uneven",
        "If batches don't divide among ranks: spread (cut the last ones smaller; the default), pad, drop or keep.",
        UNEVEN,
        "RULE",
    ),
    _choice("--rng", f"Whose shuffle to reproduce: {', '.join(RNGS)}. Default: native.", RNGS),
    _flag(
        "--stream",
        "One pass over endless input, to stdout: each batch leaves as soon as its rows have arrived.",
    ),
    _number(
        "--buffer-size",
        f"With --stream, --shuffle is approximate: it draws from a buffer of N rows. Default: {DEFAULT_BUFFER_SIZE}.",
    ),
)

output_flags = _group(
    "Output options",
    "output",
    OutputOptions,
    _path(
        "-o --output", "Write numbered shards to this folder or URL. Default: JSON lines on stdout.", "DIR"
    ),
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
    _flag(
        "--dtype",
        "Cast the numeric features: float32, int16, ... COL=TYPE casts one column, a label too.",
        "TYPE",
        multiple=True,
    ),
    _flag(
        "--encode-labels",
        "Replace labels by 0, 1, 2, ... in sorted order. The mapping goes to stderr and the manifest.",
    ),
    _flag(
        "--pad",
        "Fill lists up to the batch's longest, and add their lengths. COL=VALUE is for one column.",
        "VALUE",
        multiple=True,
    ),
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
    _flag(
        "--memory-limit",
        "Such as 512MB or 4GiB. Rows that don't fit go through spill files. Default: half of what the process may use.",
        "SIZE",
    ),
    _path(
        "--temp-dir", "Where spill files go. Default: TMPDIR, or with --cluster, beside the shards.", "DIR"
    ),
    _flag("--cluster", "Run on Dask: a scheduler's tcp://HOST:PORT, or local. Needs -o.", "ADDRESS"),
    _flag("--overwrite", "Replace the shards that an earlier run's manifest lists. Other files stay."),
    _flag("--resume", "Keep the shards that an interrupted run has finished, and write the rest."),
    _flag("--fsync", "Wait until the shards are on the disk, so that they survive a power loss."),
    _flag("--dry-run", "Check the input and say what would be written, but write nothing."),
    _flag("-q --quiet", "Show errors only."),
    _flag(
        "--progress/--no-progress", "Show a progress bar on stderr. Default: on a terminal, for long work."
    ),
)
