"""The Order options. They compose freely, except where a rule here says why a combination has no meaning."""

import os
from dataclasses import dataclass, replace
from typing import Self

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, flag_of
from batchcli.core.notes import Reporter
from batchcli.core.options import (
    Options,
    Takes,
    check_choice,
    check_range,
    option,
    refuse,
    refuse_in_a_stream,
)
from batchcli.plan.holdouts import HOLDOUTS
from batchcli.plan.holdouts.splits import parse_splits
from batchcli.plan.samplers import SAMPLERS, SamplerKind

DEFAULT_BATCH_SIZE = 32
DEFAULT_BUFFER_SIZE = 10_000
RNGS = ("native", "torch", "python", "numpy", "sklearn")


@dataclass(frozen=True)
class OrderOptions(Options):
    """Which rows go into which batch."""

    heading = "Order options"

    batch_size: int | None = option(
        "N",
        f"Rows in a batch. Default: {DEFAULT_BATCH_SIZE}, or no limit with --max-tokens.",
        short="-b",
        least=1,
    )
    shuffle: bool = option(None, "Shuffle, anew in each epoch.", False)
    seed: int | None = option(
        "S", "0 to 2^64-1. One seed gives one result. Default: drawn, and shown on stderr.", most=2**64 - 1
    )
    drop_last: bool = option(None, "Leave out the last batch if it is short.", False)
    sampler: str | None = option(
        "NAME",
        f"{', '.join(SAMPLERS)}. Default: sequential, random with --shuffle, or the one whose key column is given.",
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
    )
    group: str | None = option(
        "COL",
        "Keep rows that share this column's value in one split, or in one batch.",
        takes=Takes.INTEGER,
        needs_all_rows=True,
    )
    length: str | None = option(
        "COL", "A row's length: a number column, or the length of a text or list column.", takes=Takes.INTEGER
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
    max_tokens: int | None = option("N", "Cap each batch's total --length.", least=1, most=2**40)
    budget: str = option(
        "RULE",
        "What --max-tokens counts: sum (the default), or padded: rows times the longest.",
        "sum",
        choices=("sum", "padded"),
    )
    oversize: str = option(
        "RULE",
        "For a row or group too big for a batch: error (the default), alone or drop.",
        "error",
        choices=("error", "alone", "drop"),
    )
    splits: str | None = option(
        "NAME=SHARE,...",
        "Hold rows out: train=.8,test=.2. Each takes a share, a row count or rest.",
        takes=Takes.NUMBER | Takes.SHARE | Takes.MAPPING,
        needs_all_rows=True,
    )
    folds: int | None = option("K", "Cross-validate with K folds.", least=2, most=2**20, needs_all_rows=True)
    fold: int | None = option("I", "The fold that is validation, from 0. The rest is train.")
    only: str | None = option("NAME", "Emit just this split.")
    split_order: str = option(
        "RULE",
        "random (the default), or source: cut in file order, for time series.",
        "random",
        choices=list(HOLDOUTS),
    )
    epochs: int | None = option(
        "N", "Stop before epoch N. With -o, each epoch gets a folder. Default: one epoch.", least=1
    )
    start_epoch: int | None = option(
        "E", "Resume at this epoch, from 0.", most=2**63 - 2, needs_all_rows=True
    )
    start_batch: int | None = option("K", "Resume at this batch of the first epoch, from 0.")
    max_batches: int | None = option("N", "Stop before batch N, in each split, epoch and rank.", least=1)
    world_size: int | None = option("W", "Deal the batches to W data-parallel ranks.", least=1, most=2**20)
    rank: int | None = option("R", "Emit just this rank, from 0.")
    uneven: str | None = option(
        "RULE",
        "If batches don't divide among ranks: spread (cut the last ones smaller; the default), pad, drop or keep.",
        choices=("spread", "pad", "drop", "keep"),
    )
    rng: str = option(
        "NAME", f"Whose shuffle to reproduce: {', '.join(RNGS)}. Default: native.", "native", choices=RNGS
    )
    stream: bool = option(
        None,
        "One pass over endless input, to stdout: each batch leaves as soon as its rows have arrived.",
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
        self._check_ranges()
        if self.stream:
            self.check_streamable()
        self._check_sampler()
        self._check_holdout()
        self._check_rng()
        if self.seed is None and self.is_random:
            for name in ("rank", "only", "fold", "start_epoch", "start_batch"):
                refuse(
                    getattr(self, name) is not None,
                    f"{flag_of(name)} needs {flag('--seed')}: separate runs must agree on what is random",
                )

    def settled(self, reporter: Reporter) -> Self:
        """With nothing left open, the idle options at their defaults, and a seed just if one is used."""
        has_effect = {
            "replacement": self.sampler_kind.resamples,
            "budget": self.max_tokens is not None,
            "oversize": self.max_tokens is not None or self.sampler_kind.key == "group",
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
            options, sampler=self.sampler_name, seed=seed, batch_size=self.row_cap, shuffle=shuffle
        )

    @property
    def keys(self) -> dict[str, str]:
        """The key columns that are given, by their option's name."""
        names = (it.key for it in SAMPLERS.values() if it.key)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def sampler_name(self) -> str:
        if self.sampler:
            return self.sampler
        if spare := self._spare_keys():
            return _samplers_with(spare[0])[0]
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
        extras = (self.sampler_kind.key, self.resamples, self.max_tokens, self.drop_last, self.split_names)
        return not any((*extras, self.start_batch, self.max_batches, self.world_size))

    @property
    def row_cap(self) -> int | None:
        """The most rows in a batch. With --max-tokens there need be no such limit."""
        return self.batch_size or (None if self.max_tokens else DEFAULT_BATCH_SIZE)

    @property
    def split_names(self) -> list[str]:
        if self.splits is not None:
            return [it.name for it in parse_splits(self.splits)]
        return ["train", "validation"] if self.folds else []

    @property
    def epoch_range(self) -> range:
        first = self.start_epoch or 0
        return range(first, self.epochs or first + 1)

    def _spare_keys(self) -> list[str]:
        """Those that neither the holdout nor --max-tokens uses."""
        has_holdout = self.splits is not None or self.folds is not None
        used = {"stratify": has_holdout, "group": has_holdout, "length": self.max_tokens is not None}
        return [name for name in self.keys if not used.get(name)]

    def _check_holdout(self) -> None:
        refuse(
            self.splits is not None and self.folds is not None,
            f"{flag('--splits')} and {flag('--folds')} are two kinds of holdout; use one",
        )
        refuse(
            (self.folds is None) != (self.fold is None),
            f"{flag('--folds K')} and {flag('--fold I')} go together: fold I is the validation split",
        )
        check_range(flag("--fold"), self.fold, 0, (self.folds or 1) - 1)
        names = self.split_names
        refuse(
            self.only is not None and not names,
            f"{flag('--only')} needs {flag('--splits')} or {flag('--folds')}",
        )
        check_choice(flag("--only"), self.only, names)
        refuse(
            bool(names)
            and not HOLDOUTS[self.split_order].stratifies
            and "stratify" in self.keys
            and self.sampler_kind.key != "stratify",
            f"{flag('--split-order', self.split_order)} cuts in file order, so it can't also {flag('--stratify')}",
        )

    def _check_ranges(self) -> None:
        if self.rng == "sklearn":
            check_range(flag("--seed"), self.seed, 0, 2**32 - 1)
        refuse(
            not self.epoch_range,
            f"{flag('--start-epoch')} must be below {flag('--epochs', self.epochs)}, which counts from epoch 0",
        )
        refuse(
            self.rank is not None and self.world_size is None,
            f"{flag('--rank')} needs {flag('--world-size')}",
        )
        check_range(flag("--rank"), self.rank, 0, (self.world_size or 1) - 1)

    def check_streamable(self) -> None:
        super().check_streamable()
        refuse_in_a_stream((self.epochs or 1) > 1, flag("--epochs"))
        refuse_in_a_stream(bool(self.sampler_kind.key), flag("--sampler", self.sampler_name))
        refuse_in_a_stream(self.rng != "native", flag("--rng", self.rng))
        refuse_in_a_stream(self.uneven in ("spread", "pad"), flag("--uneven", self.uneven))

    def _check_sampler(self) -> None:
        name, kind, max_tokens = self.sampler_name, self.sampler_kind, flag("--max-tokens")
        refuse(
            self.shuffle and name == "sequential",
            f"{flag('--shuffle')} conflicts with {flag('--sampler sequential')}; leave one out",
        )
        for key in self._spare_keys():
            users = " or ".join(_samplers_with(key))
            refuse(
                kind.key != key,
                f"{flag_of(key)} is for the {users} sampler, and can't be combined with the {name} one",
            )
        # The classes default to the label.
        if kind.key and kind.key != "stratify":
            refuse(kind.key not in self.keys, f"{flag('--sampler', name)} needs {flag_of(kind.key, 'COL')}")
        if (self.replacement or self.num_samples) and not kind.resamples:
            *others, last = (name for name, it in SAMPLERS.items() if it.resamples)
            raise OptionError(
                f"{flag('--replacement')} and {flag('--num-samples')} are for {', '.join(others)} and {last}: "
                f"{name} gives each row once"
            )
        if self.max_tokens is not None:
            refuse(
                self.length is None, f"{max_tokens} needs {flag('--length COL')}, to count each row's tokens"
            )
            refuse(
                kind.key == "stratify",
                f"{max_tokens} varies the batch size, so it can't keep a {name} class mix",
            )
            refuse(
                self.drop_last,
                f"{flag('--drop-last')} has no meaning with {max_tokens}, where no size is the full one; "
                f"for ranks, use {flag('--uneven drop')}",
            )

    def _check_rng(self) -> None:
        if self.rng != "native":
            refuse(
                not self.sampler_kind.has_foreign_order or (self.resamples and self.rng != "torch"),
                f"{flag('--rng', self.rng)} has no order for this sampling to reproduce; leave it out",
            )
        if self.deals_rows:
            rule = f"{flag('--rng torch')} with {flag('--world-size')} follows DistributedSampler, which"
            refuse(self.resamples, f"{rule} neither weights nor resamples")
            refuse(
                self.max_tokens,
                f"{rule} deals rows, so {flag('--max-tokens')} would give ranks unequal batch counts",
            )
            refuse(self.uneven in ("spread", "keep"), f"{rule} knows only {flag('--uneven pad')} and drop")


def _samplers_with(key: str) -> list[str]:
    """Given alone, the key selects the first: one that takes each row once, if there is one."""
    return sorted(
        (name for name, it in SAMPLERS.items() if it.key == key), key=lambda it: SAMPLERS[it].resamples
    )
