"""The Order options, as they are declared."""

from dataclasses import dataclass

from batchcli.core.messages import flag_of
from batchcli.core.options import (
    CUTTING,
    EPOCHS,
    HOLDING_OUT,
    Options,
    Takes,
    option,
    parse_size,
    refuse,
    split_commas,
)
from batchcli.plan.holdouts import SPLIT_ORDERS
from batchcli.plan.holdouts.splits import parse_gap, parse_weights
from batchcli.plan.samplers import SAMPLERS

DEFAULT_BATCH_SIZE = 32
DEFAULT_BUFFER_SIZE = 10_000
RNGS = ("native", "torch", "python", "numpy", "sklearn")
_MOST_PARTITION_COLUMNS = 8


def _check_byte_cap(name: str, size: str | int) -> None:
    refuse(parse_size(name, size) == 0, f"{flag_of(name)} must be at least 1")


def _check_partition_count(name: str, lists: tuple[str, ...]) -> None:
    is_too_deep = len(split_commas(lists)) > _MOST_PARTITION_COLUMNS
    refuse(is_too_deep, f"{flag_of(name)} takes at most {_MOST_PARTITION_COLUMNS} columns")


@dataclass(frozen=True)
class OrderFields(Options):
    heading = "Shuffling and sampling"

    batch_size: int | None = option(
        "N",
        f"Rows in a batch. Default: {DEFAULT_BATCH_SIZE}, or no limit with another way to cut.",
        short="-b",
        least=1,
        heading=CUTTING,
    )
    num_batches: int | None = option(
        "N",
        "Cut into N batches of equal size, within one row.",
        least=1,
        most=2**40,
        heading=CUTTING,
    )
    max_bytes: str | int | None = option(
        "SIZE",
        "Cap the size of each batch's file or line, not counting on compression: 200MB.",
        takes=Takes.INTEGER,
        heading=CUTTING,
        parse=_check_byte_cap,
    )
    partition_by: tuple[str, ...] = option(
        "COLS",
        "Keep each value's rows in batches of their own. With -o, in COL=VALUE folders.",
        (),
        takes=Takes.INTEGER,
        heading=CUTTING,
        parse=_check_partition_count,
    )
    shuffle: bool = option(None, "Shuffle, anew in each epoch.", False)
    seed: int | None = option(
        "S", "0 to 2^64-1. One seed gives one result. Default: drawn, and shown on stderr.", most=2**64 - 1
    )
    drop_last: bool = option(None, "Leave out the last batch if it is short.", False, heading=CUTTING)
    sampler: str | None = option(
        "NAME",
        f"{', '.join(SAMPLERS)}. Default: sequential, random with --shuffle, "
        "or the one that --weights, --stratify, --group or --length implies.",
        choices=list(SAMPLERS),
    )
    weights: str | None = option("COL", "Draw rows in proportion to this column.", takes=Takes.INTEGER)
    stratify: str | None = option(
        "COLS",
        "The class column, for holdouts and the stratified and balanced samplers. Those default to the label. "
        "With several, each combination is a class.",
        takes=Takes.INTEGER | Takes.LIST,
        heading=HOLDING_OUT,
    )
    stratify_bins: int | None = option(
        "N",
        "Stratify by N quantiles of a number.",
        least=2,
        most=2**20,
        heading=HOLDING_OUT,
    )
    group: str | None = option(
        "COLS",
        "Keep rows that share a value in any of these columns in one split, or in one batch.",
        takes=Takes.INTEGER | Takes.LIST,
        heading=HOLDING_OUT,
    )
    length: str | None = option(
        "COL",
        "A row's length: a number column, or the length of a text or list column.",
        takes=Takes.INTEGER,
        heading=CUTTING,
    )
    replacement: bool | None = option(
        None,
        "Whether a row may be drawn again. Default: for weighted and balanced, not for random.",
    )
    num_samples: int | None = option(
        "N",
        "Rows to draw in an epoch. Default: as many as there are; for balanced, until all are seen.",
        least=1,
        most=2**40,
    )
    max_tokens: int | None = option(
        "N", "Cap each batch's total --length.", least=1, most=2**40, heading=CUTTING
    )
    budget: str = option(
        "RULE",
        "What --max-tokens counts: sum (the default), or padded: rows times the longest.",
        "sum",
        choices=("sum", "padded"),
        heading=CUTTING,
    )
    oversize: str = option(
        "RULE",
        "For a row or group too big for a batch: error (the default), alone, drop, or with --concat, truncate.",
        "error",
        choices=("error", "alone", "drop", "truncate"),
        heading=CUTTING,
    )
    mix: str | None = option(
        "W1,W2,...",
        "Take rows from the inputs in these proportions: a weight for each INPUT.",
        takes=Takes.NUMBER | Takes.SHARE | Takes.LIST,
        parse=lambda name, text: parse_weights(text),
    )
    dedupe: bool = option(None, "Keep only the first of equal rows.", False, heading=HOLDING_OUT)
    dedupe_by: tuple[str, ...] = option(
        "COLS",
        "Keep only the first of the rows that are equal in these columns.",
        (),
        takes=Takes.INTEGER,
        heading=HOLDING_OUT,
    )
    splits: str | None = option(
        "NAME=SHARE,...",
        "Hold rows out: train=.8,test=.2. Each takes a share, a row count or rest.",
        takes=Takes.NUMBER | Takes.SHARE | Takes.MAPPING,
        heading=HOLDING_OUT,
    )
    folds: int | None = option("K", "Cross-validate with K folds.", least=2, most=2**20, heading=HOLDING_OUT)
    fold: int | None = option(
        "I", "The fold that is validation, from 0. The rest is train.", heading=HOLDING_OUT
    )
    only: str | None = option("NAME", "Emit just this split.", heading=HOLDING_OUT)
    split_order: str = option(
        "RULE",
        "random (the default); hash, by which no row changes its split as the table grows; or source: in file order.",
        "random",
        choices=SPLIT_ORDERS,
        heading=HOLDING_OUT,
    )
    time: str | None = option(
        "COL",
        "Put the rows in the order of this column, and hold out the latest.",
        takes=Takes.INTEGER,
        heading=HOLDING_OUT,
    )
    split_at: str | None = option(
        "T1,T2",
        "With --time, start a new split at each of these times.",
        takes=Takes.NUMBER | Takes.TIME | Takes.LIST,
        heading=HOLDING_OUT,
    )
    gap: str | None = option(
        "N|SPAN",
        "With --time, leave out N rows before each cut, or a span such as 7d.",
        takes=Takes.INTEGER | Takes.TIME,
        heading=HOLDING_OUT,
        parse=lambda name, text: parse_gap(text),
    )
    epochs: int | None = option(
        "N",
        "Go through the rows N times: epochs 0 to N-1. With -o, each gets a folder. Default: 1.",
        least=1,
        heading=EPOCHS,
    )
    start_epoch: int | None = option("E", "Resume at this epoch, from 0.", most=2**63 - 2, heading=EPOCHS)
    start_batch: int | None = option("K", "Resume at this batch of the first epoch, from 0.", heading=EPOCHS)
    start_sample: int | None = option(
        "N",
        "Resume after N rows of the first epoch, counted over all ranks. Unlike with --start-batch, "
        "--world-size may have changed.",
        heading=EPOCHS,
    )
    max_batches: int | None = option(
        "N", "Keep only batches 0 to N-1 of each split, epoch and rank.", least=1, heading=CUTTING
    )
    world_size: int | None = option(
        "W", "Deal the batches to W data-parallel ranks.", least=1, most=2**20, heading=EPOCHS
    )
    rank: int | None = option("R", "Emit just this rank, from 0.", heading=EPOCHS)
    uneven: str | None = option(
        "RULE",
        "If batches don't divide among ranks: spread (cut the last ones smaller; the default), pad, drop or keep.",
        choices=("spread", "pad", "drop", "keep"),
        heading=EPOCHS,
    )
    rng: str = option(
        "NAME", f"Whose shuffle to reproduce: {', '.join(RNGS)}. Default: native.", "native", choices=RNGS
    )
    stream: bool = option(
        None,
        "One pass over endless input: each batch leaves as soon as its rows have arrived.",
        False,
    )
    buffer_size: int | None = option(
        "N",
        f"With --stream, --shuffle is approximate: it draws from a buffer of N rows. Default: {DEFAULT_BUFFER_SIZE}.",
        least=1,
    )
