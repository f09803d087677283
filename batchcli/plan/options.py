"""The options that decide which rows go into which batch."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Self

from batchcli.core.messages import flag, flag_of
from batchcli.core.notes import Reporter
from batchcli.core.options import (
    CUTTING,
    EPOCHS,
    HOLDING_OUT,
    Option,
    Takes,
    option,
    parse_size,
    refuse,
    split_commas,
)
from batchcli.core.record import record
from batchcli.core.split_roles import training_split
from batchcli.plan import CUTTERS, HOLDOUTS, SPLIT_ORDERS, HoldoutRule
from batchcli.plan.leak_options import LeakOptions
from batchcli.plan.parsing import (
    DEFAULT_SPLIT_NAMES,
    SplitSize,
    parse_gap,
    parse_mix,
    parse_sample_size,
    parse_split_names,
    parse_splits,
    parse_times,
)
from batchcli.plan.series_options import SeriesOptions
from batchcli.plan.token_options import INPUT_IDS, TokenOptions

DEFAULT_BATCH_SIZE = 32
DEFAULT_BUFFER_SIZE = 10_000
RNGS = ("native", "torch", "python", "numpy", "sklearn")
# --sampler names a way to draw rows (the first four) or a way to cut them. Other options imply the other step.
SAMPLERS = ("sequential", "random", "weighted", "balanced", "stratified", "grouped", "bucketed", "packed")
# The way to cut batches (an entry of `CUTTERS`) that each key option implies, if its column has no other use.
_CUTTER_OF_KEY = {"stratify": "stratified", "group": "grouped", "length": "bucketed"}
_MOST_PARTITION_COLUMNS = 8


def _check_byte_cap(name: str, size: str | int) -> None:
    refuse(parse_size(name, size) == 0, f"{flag_of(name)} must be at least 1")


def _check_partition_count(name: str, lists: tuple[str, ...]) -> None:
    is_too_deep = len(split_commas(lists)) > _MOST_PARTITION_COLUMNS
    refuse(is_too_deep, f"{flag_of(name)} takes at most {_MOST_PARTITION_COLUMNS} columns")


@record
class OrderOptions(LeakOptions, SeriesOptions, TokenOptions):
    """Which rows go into which batch."""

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
        "Cut into N batches of equal size, within one row. With --partition-by, N for each value.",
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
        choices=SAMPLERS,
    )
    weights: str | None = option("COL", "Draw rows in proportion to this column.", takes=Takes.INTEGER)
    stratify: str | None = option(
        "COLS",
        "The class column, for holdouts and the stratified and balanced samplers. Those default to the label. "
        "With several, each combination is a class. A holdout shares out each label of a list.",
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
    num_samples: int | str | None = option(
        "N",
        "Rows to draw in an epoch, or a share such as 10%. Default: as many as there are; for balanced, until all "
        "are seen.",
        takes=Takes.NUMBER | Takes.SHARE,
        parse=parse_sample_size,
    )
    max_per_class: int | None = option(
        "N",
        "Keep at most N training rows of each class of --stratify or the label, drawn by the seed.",
        least=1,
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
        "For a row over --max-length, or a row or group too big for a batch: error (the default), drop, alone, "
        "or for tokens, truncate or split.",
        "error",
        choices=("error", "alone", "drop", "truncate", "split"),
        heading=CUTTING,
    )
    mix: str | None = option(
        "W1,W2,...",
        "Take rows from the inputs in these proportions: a weight for each INPUT.",
        takes=Takes.NUMBER | Takes.SHARE | Takes.LIST,
        parse=parse_mix,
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
        "Hold rows out: train=.8,test=.2. Each takes a share, a row count or rest. "
        "Without names, .8,.2 or 80/10/10 are train, (validation,) and test.",
        takes=Takes.NUMBER | Takes.SHARE | Takes.MAPPING | Takes.LIST,
        heading=HOLDING_OUT,
    )
    folds: int | None = option("K", "Cross-validate with K folds.", least=2, most=2**20, heading=HOLDING_OUT)
    fold: int | None = option(
        "I",
        "The fold that is validation, from 0. The rest is train. {fold} in -O writes them all.",
        heading=HOLDING_OUT,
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
        parse=parse_gap,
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

    # No flag sets this. It is true for samples that were formed from rows in the order of their drawing.
    is_drawn: bool = False

    def __post_init__(self) -> None:
        # The command line gives a count as text, but a manifest records it as a number.
        if isinstance(self.num_samples, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", self.num_samples):
            object.__setattr__(self, "num_samples", int(self.num_samples))

    def _parse(self, name: str, declaration: Option) -> None:
        if name == "splits":
            parse = parse_splits if self.split_at is None else parse_split_names
            declaration = replace(declaration, parse=parse)
        super()._parse(name, declaration)

    def resolve(self, reporter: Reporter) -> Self:
        """Return the options with the sampler named, the idle ones at their defaults, and a seed if one is used."""
        has_effect = {
            "replacement": self.draws_at_random,
            "budget": self.max_tokens is not None,
            "oversize": bool(self.max_tokens or self.max_bytes or self.max_length) or self.keeps_groups_whole,
            "split_order": bool(self.split_names),
            "uneven": self.world_size is not None,
            "buffer_size": self.stream and self.is_random,
            "rng": self.is_random or self.deals_rows,
        }
        idle = [name for name in has_effect if not has_effect[name]]
        is_shuffle = self.sampler_name == "random" and (self.mix is not None or not self.resamples)
        return replace(
            self.reset_idle(idle, "with these options", reporter),
            sampler=self.sampler_name,
            seed=self.resolve_seed(reporter),
            batch_size=self.row_cap,
            shuffle=self.shuffle or is_shuffle,
            max_bytes=self.byte_cap,
        )

    def resolve_seed(self, reporter: Reporter) -> int | None:
        """Return the seed that the run uses, if any. One that has to be drawn is announced."""
        if self.draws_seed:
            seed = int.from_bytes(os.urandom(4))
            reporter.note(f"using seed {seed}; pass {flag('--seed', seed)} to get this result again")
            return seed
        if self.is_hashed:
            # A drawn seed would move rows between the splits from run to run.
            return self.seed or 0
        return self.seed if self.is_random else None

    @property
    def draws_seed(self) -> bool:
        """Whether the run needs a seed and has to draw one."""
        return self.seed is None and self.is_random and not self.is_hashed

    @property
    def is_random(self) -> bool:
        """Whether the seed affects the order or the holdout."""
        has_random_holdout = bool(self.split_names) and self.holdout_rule.is_random
        return self.draws_at_random or has_random_holdout or self.max_per_class is not None

    # Key columns

    @property
    def keys(self) -> dict[str, str]:
        """The columns that drawing and cutting may go by, by the name of their option."""
        keys = {name: getattr(self, name) for name in ("weights", "stratify", "group") if self.is_given(name)}
        return keys if self.length_column is None else keys | {"length": self.length_column}

    @property
    def length_column(self) -> str | None:
        """The column of --length, or for options that work on tokens, its default."""
        if self.length is None and (self.tokenizer or self.counts_tokens):
            return INPUT_IDS
        return self.length

    @property
    def row_token_cap(self) -> int | None:
        """The most tokens that a row may have. A row that is cut to fit a batch has the batch's cap too."""
        is_cut = self.oversize == "split" or (
            self.oversize == "truncate" and (self.tokenizer or self.max_length)
        )
        return min(filter(None, (self.max_length, self.max_tokens if is_cut else None)), default=None)

    @property
    def key_columns(self) -> dict[str, str | tuple[str, ...]]:
        """Every option that names columns. A single name is a str, and comma-separated lists are in a tuple."""
        columns: dict[str, str | tuple[str, ...]] = {}
        for name, column in self.keys.items():
            columns[name] = (column,) if name in ("stratify", "group") else column
        for name in filter(self.is_given, ("time", "series", "dedupe_by", "partition_by")):
            columns[name] = getattr(self, name)
        if self.near_rule and (self.dedupe or self.split_names):
            # What follows a colon names a column of --not-in's table.
            columns["near"] = (
                self.near_rule.column.partition(":")[0] if self.not_in else self.near_rule.column
            )
        return columns

    @property
    def cutting_keys(self) -> list[str]:
        """Which of --stratify, --group and --length decide what rows share a batch, as option names.

        Each does so only if its column has no other use. With --splits, for example, --group shapes just the splits.
        """
        has_holdout = any(map(self.is_given, ("splits", "folds", "split_at")))
        has_other_use = {
            "stratify": has_holdout or self.sampler == "balanced" or self.max_per_class is not None,
            "group": has_holdout,
            "length": self.max_tokens is not None or self.counts_tokens,
        }
        return [name for name in _CUTTER_OF_KEY if self.is_given(name) and not has_other_use[name]]

    # Drawing and cutting. A drawer chooses an epoch's rows and their order, and a cutter divides them into batches.

    @property
    def sampler_name(self) -> str:
        """The value of --sampler that these options imply, which the manifest records."""
        if self.sampler:
            return self.sampler
        if self.weights is None and self.cutter_name != "in_order":
            return self.cutter_name
        return self._row_sampler

    @property
    def _row_sampler(self) -> str:
        """How rows are drawn: sequential, random, weighted or balanced. Under --mix, that holds within each input."""
        if self.sampler in ("sequential", "weighted", "balanced"):
            return self.sampler
        if self.weights is not None:
            return "weighted"
        takes_sample = self.replacement or (self.num_samples and not self.mix)
        return "random" if self.sampler == "random" or self.shuffle or takes_sample else "sequential"

    @property
    def drawer_name(self) -> str:
        """The entry of `DRAWERS` that chooses an epoch's rows."""
        if self.is_drawn:
            return "drawn"
        if self.mix:
            return "mixed_by_tokens" if self.mixes_by_tokens else "mixed"
        if self._row_sampler == "random" and self.resamples and self.cutter_name == "stratified":
            return "stratified"
        if self.keeps_groups_whole and not self.resamples:
            # The cutter shuffles whole groups, and each keeps its rows in the order of the source.
            return "sequential"
        return self._row_sampler

    @property
    def cutter_name(self) -> str:
        """The entry of `CUTTERS` that divides the drawn rows into batches."""
        if self.sampler is not None and self.sampler in CUTTERS:
            return self.sampler
        keys = self.cutting_keys
        return _CUTTER_OF_KEY[keys[0]] if keys else "in_order"

    @property
    def sample_count(self) -> int | None:
        """The value of --num-samples if it is a count. A share becomes one through `for_rows`."""
        return self.num_samples if isinstance(self.num_samples, int) else None

    def for_rows(self, rows: int) -> Self:
        """Return the options with a share in --num-samples turned into a count of so many rows, and at least 1."""
        if not isinstance(self.num_samples, str):
            return self
        share = parse_sample_size("num_samples", self.num_samples)
        return replace(self, num_samples=max(int(share * rows + Fraction(1, 2)), 1))

    @property
    def draws_at_random(self) -> bool:
        return self._row_sampler != "sequential"

    @property
    def with_replacement(self) -> bool:
        if self.replacement is None:
            return self._row_sampler in ("weighted", "balanced")
        return self.replacement

    @property
    def resamples(self) -> bool:
        """Whether an epoch may be anything but each row once."""
        favours_rows = self._row_sampler in ("weighted", "balanced")
        return bool(favours_rows or self.replacement or self.num_samples or self.mix)

    @property
    def uses_classes(self) -> bool:
        """Whether anything but a holdout goes by the classes of --stratify, or else of the label."""
        return (
            self.sampler == "balanced" or self.cutter_name == "stratified" or self.max_per_class is not None
        )

    @property
    def keeps_groups_whole(self) -> bool:
        """Whether the rows of each --group share a batch."""
        return self.cutter_name == "grouped"

    @property
    def has_one_row_order(self) -> bool:
        """Whether an epoch's rows come in the same order whatever the size of a batch is."""
        return self.cutter_name == "in_order" and self.sampler != "balanced"

    @property
    def is_plain_shuffle(self) -> bool:
        return self.drawer_name == "random" and self.cutter_name == "in_order" and not self.resamples

    @property
    def is_plain(self) -> bool:
        """Whether every row comes once in each epoch, with nothing to decide but the order."""
        selects = (
            self.split_names or self.dedupes or self.max_per_class or self.time is not None or self.is_drawn
        )
        regroups = self.cutter_name != "in_order" or self.has_other_cut or self.drop_last
        is_partial = self.start_batch or self.start_sample or self.max_batches or self.world_size
        return not (selects or self.resamples or regroups or is_partial)

    @property
    def mix_shares(self) -> Sequence[Fraction]:
        """Each input's share of an epoch. It is empty without --mix."""
        return () if self.mix is None else parse_mix("mix", self.mix)

    @property
    def has_other_cut(self) -> bool:
        """Whether anything but a number of rows ends a batch."""
        return bool(self.max_tokens or self.num_batches or self.max_bytes or self.partition_by)

    @property
    def row_cap(self) -> int | None:
        """The most rows in a batch. With another way to cut, there need be no such limit."""
        return self.batch_size or (None if self.has_other_cut else DEFAULT_BATCH_SIZE)

    @property
    def byte_cap(self) -> int | None:
        """The value of --max-bytes, kept low enough that sums of sizes fit 64 bits."""
        return None if self.max_bytes is None else min(parse_size("max_bytes", self.max_bytes), 2**60)

    # Ranks and epochs

    @property
    def deals_rows(self) -> bool:
        """Whether the ranks are dealt single rows, as by DistributedSampler, instead of whole batches."""
        return self.rng == "torch" and self.world_size is not None

    @property
    def uneven_rule(self) -> str:
        """The value of --uneven, or its default under these options."""
        if self.uneven:
            return self.uneven
        if self.deals_rows:
            return "pad"
        if self.drop_last:
            return "drop"
        return "keep" if self.stream else "spread"

    @property
    def epoch_range(self) -> range:
        first = self.start_epoch or 0
        return range(first, self.epochs or first + 1)

    # Selecting rows

    @property
    def dedupes(self) -> bool:
        return self.dedupe or bool(self.dedupe_by)

    @property
    def holdout_rule(self) -> HoldoutRule:
        if self.cuts_each_series:
            return HOLDOUTS["series"]
        return HOLDOUTS[self.split_order if self.time is None else "time"]

    @property
    def cuts_each_series(self) -> bool:
        """Whether --splits has row counts that are meant for each series."""
        return bool(self.series) and any(isinstance(split.size, int) for split in self.split_sizes)

    @property
    def is_hashed(self) -> bool:
        """Whether there is a holdout, and each row's hash decides its split."""
        return bool(self.split_names) and self.split_order == "hash"

    @property
    def split_sizes(self) -> Sequence[SplitSize]:
        """The sizes in --splits. It is empty if there are none, or if --split-at makes the cuts."""
        return () if self.splits is None or self.split_at is not None else parse_splits("splits", self.splits)

    @property
    def split_times(self) -> list[str]:
        """The times in --split-at, as they were typed."""
        return [] if self.split_at is None else parse_times(self.split_at)

    @property
    def split_names(self) -> list[str]:
        """The names of the splits, in order. It is empty without a holdout."""
        if self.split_at is not None and self.splits is not None:
            return list(parse_split_names("splits", self.splits))
        if self.split_at is not None:
            return list(DEFAULT_SPLIT_NAMES.get(len(self.split_times) + 1, ()))
        if self.splits is not None:
            return [split.name for split in self.split_sizes]
        return ["train", "validation"] if self.folds else []

    @property
    def gap_size(self) -> int | Fraction:
        """The value of --gap: a row count as an int, or a span as a Fraction of seconds."""
        return 0 if self.gap is None else parse_gap("gap", self.gap)

    @property
    def order_version(self) -> int:
        """The version of the definition of which rows a seed picks under these options."""
        return 2 if self.corrected_options() else 1

    def corrected_options(self) -> list[str]:
        """Return the options of this run that, for some tables, pick other rows in order version 2 than in 1."""
        names = self.split_names
        is_corrected = {
            "stratify": self.stratify is not None and names and "stratify" in self.holdout_rule.heeds,
            "dedupe": self.dedupe,
            "dedupe_by": self.dedupe_by,
            "split_order": self.is_hashed,
            "splits": names and training_split(names) not in ("train", names[0]),
        }
        return [name for name, applies in is_corrected.items() if applies]
