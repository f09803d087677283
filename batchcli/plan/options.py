"""The Order options. They compose freely, except where a rule here says why a combination has no meaning."""

import os
from dataclasses import dataclass, replace
from typing import Self

from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.options import (
    CUTTING,
    EPOCHS,
    HOLDING_OUT,
    Options,
    Takes,
    items,
    option,
    refuse_in_a_stream,
    size_in_bytes,
)
from batchcli.plan.holdouts import HOLDOUTS
from batchcli.plan.holdouts.splits import parse_splits
from batchcli.plan.rules import check_order
from batchcli.plan.samplers import SAMPLERS, SamplerKind, samplers_with

DEFAULT_BATCH_SIZE = 32
DEFAULT_BUFFER_SIZE = 10_000
RNGS = ("native", "torch", "python", "numpy", "sklearn")


@dataclass(frozen=True)
class OrderOptions(Options):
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
        "Cut into N batches of equal size, within one row.",
        least=1,
        most=2**40,
        needs_all_rows=True,
        heading=CUTTING,
    )
    max_bytes: str | int | None = option(
        "SIZE",
        "Cap each batch's size as it is written, before compression: 200MB.",
        takes=Takes.INTEGER,
        heading=CUTTING,
    )
    partition_by: tuple[str, ...] = option(
        "COLS",
        "Keep each value's rows in batches of their own. With -o, in COL=VALUE folders.",
        (),
        takes=Takes.INTEGER,
        needs_all_rows=True,
        heading=CUTTING,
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
    weights: str | None = option(
        "COL", "Draw rows in proportion to this column.", takes=Takes.INTEGER, needs_all_rows=True
    )
    stratify: str | None = option(
        "COL",
        "The class column, for holdouts and the stratified and balanced samplers. Those default to the label.",
        takes=Takes.INTEGER,
        needs_all_rows=True,
        heading=HOLDING_OUT,
    )
    group: str | None = option(
        "COL",
        "Keep rows that share this column's value in one split, or in one batch.",
        takes=Takes.INTEGER,
        needs_all_rows=True,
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
        needs_all_rows=True,
    )
    num_samples: int | None = option(
        "N",
        "Rows to draw in an epoch. Default: as many as there are; for balanced, until all are seen.",
        least=1,
        most=2**40,
        needs_all_rows=True,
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
        "For a row or group too big for a batch: error (the default), alone or drop.",
        "error",
        choices=("error", "alone", "drop"),
        heading=CUTTING,
    )
    splits: str | None = option(
        "NAME=SHARE,...",
        "Hold rows out: train=.8,test=.2. Each takes a share, a row count or rest.",
        takes=Takes.NUMBER | Takes.SHARE | Takes.MAPPING,
        needs_all_rows=True,
        heading=HOLDING_OUT,
    )
    folds: int | None = option(
        "K", "Cross-validate with K folds.", least=2, most=2**20, needs_all_rows=True, heading=HOLDING_OUT
    )
    fold: int | None = option(
        "I", "The fold that is validation, from 0. The rest is train.", heading=HOLDING_OUT
    )
    only: str | None = option("NAME", "Emit just this split.", heading=HOLDING_OUT)
    split_order: str = option(
        "RULE",
        "random (the default), or source: cut in file order, for time series.",
        "random",
        choices=list(HOLDOUTS),
        heading=HOLDING_OUT,
    )
    epochs: int | None = option(
        "N",
        "Go through the rows N times: epochs 0 to N-1. With -o, each gets a folder. Default: 1.",
        least=1,
        heading=EPOCHS,
    )
    start_epoch: int | None = option(
        "E", "Resume at this epoch, from 0.", most=2**63 - 2, needs_all_rows=True, heading=EPOCHS
    )
    start_batch: int | None = option("K", "Resume at this batch of the first epoch, from 0.", heading=EPOCHS)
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
        is_recorded=False,
    )
    buffer_size: int | None = option(
        "N",
        f"With --stream, --shuffle is approximate: it draws from a buffer of N rows. Default: {DEFAULT_BUFFER_SIZE}.",
        is_recorded=False,
        least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_order(self)

    def settled(self, reporter: Reporter) -> Self:
        """With nothing left open, the idle options at their defaults, and a seed just if one is used."""
        has_effect = {
            "replacement": self.sampler_kind.resamples,
            "budget": self.max_tokens is not None,
            "oversize": bool(self.max_tokens or self.max_bytes) or self.sampler_kind.key == "group",
            "split_order": bool(self.split_names),
            "uneven": self.world_size is not None,
            "buffer_size": self.stream and self.is_random,
            "rng": self.is_random or self.deals_rows,
        }
        options = self.without_idle(
            (it for it in has_effect if not has_effect[it]), "with these options", reporter
        )
        seed = self.seed if self.is_random else None
        if self.is_random and seed is None:
            seed = int.from_bytes(os.urandom(4))
            reporter.note(f"using seed {seed}; pass {flag('--seed', seed)} to get this result again")
        shuffle = self.shuffle or self.is_plain_shuffle
        return replace(
            options,
            sampler=self.sampler_name,
            seed=seed,
            batch_size=self.row_cap,
            shuffle=shuffle,
            max_bytes=self.byte_cap,
        )

    @property
    def keys(self) -> dict[str, str]:
        """The key columns that are given, by their option's name."""
        names = (it.key for it in SAMPLERS.values() if it.key)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def key_columns(self) -> dict[str, str]:
        """With those of --partition-by, which each have a number after that name."""
        return self.keys | {f"partition_by {nth}": it for nth, it in enumerate(items(self.partition_by))}

    @property
    def byte_cap(self) -> int | None:
        size = size_in_bytes(flag("--max-bytes"), self.max_bytes)
        return size and min(size, 2**60)

    @property
    def has_other_cut(self) -> bool:
        """Than by a number of rows."""
        return bool(self.max_tokens or self.num_batches or self.max_bytes or self.partition_by)

    @property
    def sampler_name(self) -> str:
        if self.sampler:
            return self.sampler
        if spare := self.spare_keys():
            return samplers_with(spare[0])[0]
        return "random" if self.shuffle or self.replacement or self.num_samples else "sequential"

    @property
    def sampler_kind(self) -> SamplerKind:
        return SAMPLERS[self.sampler_name]

    @property
    def with_replacement(self) -> bool:
        return self.sampler_kind.replaces if self.replacement is None else self.replacement

    @property
    def resamples(self) -> bool:
        """Whether an epoch may be anything but each row once."""
        return bool(self.sampler_kind.replaces or self.replacement or self.num_samples)

    @property
    def deals_rows(self) -> bool:
        """To the ranks, as DistributedSampler does. Otherwise they are dealt whole batches."""
        return self.rng == "torch" and self.world_size is not None

    @property
    def uneven_rule(self) -> str:
        if self.uneven or self.deals_rows:
            return self.uneven or "pad"
        return "drop" if self.drop_last else "keep" if self.stream else "spread"

    @property
    def is_random(self) -> bool:
        has_random_holdout = bool(self.split_names) and HOLDOUTS[self.split_order].is_random
        return self.shuffle or self.sampler_kind.resamples or has_random_holdout

    @property
    def is_plain_shuffle(self) -> bool:
        return self.sampler_name == "random" and not self.resamples

    @property
    def is_plain(self) -> bool:
        """Whether every row comes once in each epoch, with nothing to decide but the order."""
        extras = (self.sampler_kind.key, self.resamples, self.has_other_cut, self.drop_last, self.split_names)
        return not any((*extras, self.start_batch, self.max_batches, self.world_size))

    @property
    def row_cap(self) -> int | None:
        """The most rows in a batch. With another way to cut, there need be no such limit."""
        return self.batch_size or (None if self.has_other_cut else DEFAULT_BATCH_SIZE)

    @property
    def split_names(self) -> list[str]:
        if self.splits is not None:
            return [it.name for it in parse_splits(self.splits)]
        return ["train", "validation"] if self.folds else []

    @property
    def epoch_range(self) -> range:
        first = self.start_epoch or 0
        return range(first, self.epochs or first + 1)

    def spare_keys(self) -> list[str]:
        """Those that neither the holdout nor --max-tokens uses."""
        has_holdout = self.splits is not None or self.folds is not None
        used = {"stratify": has_holdout, "group": has_holdout, "length": self.max_tokens is not None}
        return [name for name in self.keys if not used.get(name)]

    def check_streamable(self) -> None:
        super().check_streamable()
        refuse_in_a_stream((self.epochs or 1) > 1, flag("--epochs"))
        refuse_in_a_stream(bool(self.sampler_kind.key), flag("--sampler", self.sampler_name))
        refuse_in_a_stream(self.rng != "native", flag("--rng", self.rng))
        refuse_in_a_stream(self.uneven in ("spread", "pad"), flag("--uneven", self.uneven))
