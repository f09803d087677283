"""The Order options. They compose freely, except where a rule here says why a combination has no meaning."""

import os
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.options import Option, parse_size
from batchcli.core.split_roles import training_split
from batchcli.plan.holdouts import HOLDOUTS, HoldoutRule
from batchcli.plan.holdouts.splits import NAMES_BY_CUTS, parse_names, parse_splits, parse_weights
from batchcli.plan.option_fields import DEFAULT_BATCH_SIZE, OrderFields
from batchcli.plan.samplers import SAMPLERS, SamplerKind, samplers_with


@dataclass(frozen=True)
class OrderOptions(OrderFields):
    """Which rows go into which batch."""

    def _parse(self, name: str, declaration: Option) -> None:
        super()._parse(name, declaration)
        # Beside --split-at, --splits needs only names.
        if name == "splits":
            parse_splits(self.splits) if self.split_at is None else parse_names(self.splits)  # type: ignore[arg-type]

    def resolve(self, reporter: Reporter) -> Self:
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
        options = self.reset_idle(
            (it for it in has_effect if not has_effect[it]), "with these options", reporter
        )
        seed = self.seed if self.is_random else None
        if self.is_hashed:
            seed = self.seed or 0
        if self.is_random and seed is None:
            seed = int.from_bytes(os.urandom(4))
            reporter.note(f"using seed {seed}; pass {flag('--seed', seed)} to get this result again")
        shuffle = self.shuffle or self.is_plain_shuffle or bool(self.mix and self.sampler_name == "random")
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
    def key_columns(self) -> dict[str, str | tuple[str, ...]]:
        """Every option that names columns: one as text, and comma-separated lists in a tuple."""
        lists = {name: (it,) for name, it in self.keys.items() if name in ("stratify", "group")}
        others = {name: getattr(self, name) for name in ("time", "dedupe_by", "partition_by")}
        return {**self.keys, **lists, **{name: it for name, it in others.items() if self.is_given(name)}}

    @property
    def byte_cap(self) -> int | None:
        return None if self.max_bytes is None else min(parse_size("max_bytes", self.max_bytes), 2**60)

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
        draws = self.replacement or (self.num_samples and not self.mix)
        return "random" if self.shuffle or draws else "sequential"

    @property
    def sampler_kind(self) -> SamplerKind:
        return SAMPLERS[self.sampler_name]

    @property
    def with_replacement(self) -> bool:
        return self.sampler_kind.replaces if self.replacement is None else self.replacement

    @property
    def resamples(self) -> bool:
        """Whether an epoch may be anything but each row once."""
        return bool(self.sampler_kind.replaces or self.replacement or self.num_samples or self.mix)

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
    def holdout_rule(self) -> HoldoutRule:
        return HOLDOUTS[self.split_order if self.time is None else "time"]

    @property
    def is_hashed(self) -> bool:
        """Then the seed is 0 unless it is given, since a drawn one would move rows from run to run."""
        return bool(self.split_names) and self.split_order == "hash"

    @property
    def draws_seed(self) -> bool:
        return self.seed is None and self.is_random and not self.is_hashed

    @property
    def has_row_count_split(self) -> bool:
        if self.splits is None or self.split_at is not None:
            return False
        return any(isinstance(split.size, int) for split in parse_splits(self.splits))

    @property
    def mix_shares(self) -> list[Fraction]:
        return [] if self.mix is None else parse_weights(self.mix)

    @property
    def dedupes(self) -> bool:
        return self.dedupe or bool(self.dedupe_by)

    @property
    def is_random(self) -> bool:
        has_random_holdout = bool(self.split_names) and self.holdout_rule.is_random
        return self.shuffle or self.sampler_kind.resamples or has_random_holdout

    @property
    def is_plain_shuffle(self) -> bool:
        return self.sampler_name == "random" and not self.resamples

    @property
    def is_plain(self) -> bool:
        """Whether every row comes once in each epoch, with nothing to decide but the order."""
        extras = (self.sampler_kind.key, self.resamples, self.has_other_cut, self.drop_last, self.split_names)
        parts = (self.start_batch, self.start_sample, self.max_batches, self.world_size)
        return not any((*extras, *parts, self.dedupes, self.time is not None))

    @property
    def row_cap(self) -> int | None:
        """The most rows in a batch. With another way to cut, there need be no such limit."""
        return self.batch_size or (None if self.has_other_cut else DEFAULT_BATCH_SIZE)

    @property
    def split_names(self) -> list[str]:
        if self.split_at is not None:
            cuts = self.split_at.count(",") + 1
            return list(NAMES_BY_CUTS.get(cuts, ()) if self.splits is None else parse_names(self.splits))
        if self.splits is not None:
            return [it.name for it in parse_splits(self.splits)]
        return ["train", "validation"] if self.folds else []

    @property
    def epoch_range(self) -> range:
        first = self.start_epoch or 0
        return range(first, self.epochs or first + 1)

    @property
    def order_version(self) -> int:
        """The version of the definition of which rows a seed picks under these options."""
        return 2 if self.corrected_options() else 1

    def corrected_options(self) -> list[str]:
        """Return the options of this run that pick other rows in order version 2 than in version 1, for some tables."""
        names = self.split_names
        is_corrected = {
            "stratify": self.stratify is not None and names and "stratify" in self.holdout_rule.heeds,
            "dedupe": self.dedupe,
            "dedupe_by": self.dedupe_by,
            "split_order": self.is_hashed,
            "splits": names and training_split(names) not in ("train", names[0]),
        }
        return [name for name, applies in is_corrected.items() if applies]

    def spare_keys(self) -> list[str]:
        """Those that neither the holdout nor --max-tokens uses."""
        has_holdout = any(map(self.is_given, ("splits", "folds", "split_at")))
        used = {"stratify": has_holdout, "group": has_holdout, "length": self.max_tokens is not None}
        return [name for name in self.keys if not used.get(name)]
