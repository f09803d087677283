"""The Order options. They compose freely, except where a rule here says why a combination has no meaning."""

from dataclasses import dataclass

from batchcli.core.errors import OptionError
from batchcli.core.options import check_choice, check_range, check_text, flag_of
from batchcli.plan.holdouts.splits import parse_splits

DEFAULT_BATCH_SIZE = 32
DEFAULT_BUFFER_SIZE = 10_000
SAMPLERS = ("sequential", "random", "weighted", "balanced", "stratified", "grouped", "bucketed")
RESAMPLERS = ("random", "weighted", "balanced")
BUDGETS = ("sum", "padded")
OVERSIZE = ("error", "alone", "drop")
SPLIT_ORDERS = ("random", "source")
UNEVEN = ("spread", "pad", "drop", "keep")
RNGS = ("native", "torch", "python", "numpy", "sklearn")

# The samplers that use each key column. It selects the first.
_SAMPLERS_OF_KEY = {
    "weights": ("weighted",),
    "stratify": ("stratified", "balanced"),
    "group": ("grouped",),
    "length": ("bucketed",),
}


@dataclass(frozen=True)
class OrderOptions:
    """Which rows go into which batch."""

    batch_size: int | None = None
    shuffle: bool = False
    seed: int | None = None
    drop_last: bool = False
    sampler: str | None = None
    weights: str | None = None
    stratify: str | None = None
    group: str | None = None
    length: str | None = None
    replacement: bool | None = None
    num_samples: int | None = None
    max_tokens: int | None = None
    budget: str = "sum"
    oversize: str = "error"
    splits: str | None = None
    folds: int | None = None
    fold: int | None = None
    only: str | None = None
    split_order: str = "random"
    epochs: int | None = None
    start_epoch: int | None = None
    start_batch: int | None = None
    max_batches: int | None = None
    world_size: int | None = None
    rank: int | None = None
    uneven: str | None = None
    rng: str = "native"
    stream: bool = False
    buffer_size: int | None = None

    def __post_init__(self) -> None:
        self._check_values()
        self._check_stream()
        self._check_sampler()
        self._check_holdout()
        self._check_rng()
        if self.seed is None and self.is_random:
            for name in ("rank", "only", "fold", "start_epoch", "start_batch"):
                _refuse(
                    getattr(self, name) is not None,
                    f"{flag_of(name)} needs --seed: separate runs must agree on what is random",
                )

    @property
    def keys(self) -> dict[str, str]:
        """The key columns that are given, by their option's name."""
        return {name: getattr(self, name) for name in _SAMPLERS_OF_KEY if getattr(self, name) is not None}

    @property
    def sampler_name(self) -> str:
        if self.sampler:
            return self.sampler
        if spare := self._spare_keys():
            return _SAMPLERS_OF_KEY[spare[0]][0]
        return "random" if self.shuffle or self.replacement or self.num_samples else "sequential"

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

    @property
    def is_random(self) -> bool:
        return (
            self.shuffle
            or self.sampler_name in RESAMPLERS
            or (bool(self.split_names) and self.split_order == "random")
        )

    @property
    def is_plain(self) -> bool:
        """Whether every row comes once in each epoch, with nothing to decide but the order."""
        extras = (self.replacement, self.num_samples, self.max_tokens, self.drop_last, self.split_names)
        parts = (self.start_batch, self.max_batches, self.world_size)
        return self.sampler_name in ("sequential", "random") and not any((*extras, *parts))

    def _spare_keys(self) -> list[str]:
        """Those that neither the holdout nor --max-tokens uses."""
        has_holdout = self.splits is not None or self.folds is not None
        used = {"stratify": has_holdout, "group": has_holdout, "length": self.max_tokens is not None}
        return [name for name in self.keys if not used.get(name)]

    def _check_values(self) -> None:
        check_text(self)
        for name in ("batch_size", "epochs", "max_batches", "buffer_size"):
            check_range(flag_of(name), getattr(self, name), 1)
        check_range("--seed", self.seed, 0, 2**32 - 1 if self.rng == "sklearn" else 2**64 - 1)
        check_range("--num-samples", self.num_samples, 1, 2**40)
        check_range("--max-tokens", self.max_tokens, 1, 2**40)
        check_range("--folds", self.folds, 2, 2**20)
        check_range("--world-size", self.world_size, 1, 2**20)
        check_range("--start-batch", self.start_batch, 0)
        check_range("--start-epoch", self.start_epoch, 0, 2**63 - 2)
        _refuse(
            not self.epoch_range,
            f"--start-epoch must be below --epochs {self.epochs}, which counts from epoch 0",
        )
        _refuse(self.rank is not None and self.world_size is None, "--rank needs --world-size")
        check_range("--rank", self.rank, 0, (self.world_size or 1) - 1)
        choices = {"sampler": SAMPLERS, "budget": BUDGETS, "oversize": OVERSIZE, "split_order": SPLIT_ORDERS}
        for name, allowed in (choices | {"uneven": UNEVEN, "rng": RNGS}).items():
            check_choice(flag_of(name), getattr(self, name), allowed)

    def _check_stream(self) -> None:
        if not self.stream:
            return
        needs_all_rows = {
            **{flag_of(it): getattr(self, it) for it in ("splits", "folds", "weights", "stratify", "group")},
            **{flag_of(it): getattr(self, it) for it in ("replacement", "num_samples", "start_epoch")},
            "--epochs": (self.epochs or 1) > 1,
            f"--sampler {self.sampler_name}": self.sampler_name not in ("sequential", "random"),
            f"--rng {self.rng}": self.rng != "native",
            f"--uneven {self.uneven}": self.uneven in ("spread", "pad"),
        }
        for flag, is_given in needs_all_rows.items():
            _refuse(
                bool(is_given), f"{flag} needs the whole input, and --stream makes one pass as rows arrive"
            )

    def _check_sampler(self) -> None:
        sampler = self.sampler_name
        _refuse(
            self.shuffle and sampler == "sequential",
            "--shuffle conflicts with --sampler sequential; leave one out",
        )
        for key in self._spare_keys():
            _refuse(
                sampler not in _SAMPLERS_OF_KEY[key],
                f"--{key} is for the {' or '.join(_SAMPLERS_OF_KEY[key])} sampler, "
                f"and can't be combined with the {sampler} one",
            )
        for key in ("weights", "group", "length"):
            _refuse(
                sampler in _SAMPLERS_OF_KEY[key] and key not in self.keys,
                f"--sampler {sampler} needs --{key} COL",
            )
        _refuse(
            bool(self.replacement or self.num_samples) and sampler not in RESAMPLERS,
            f"--replacement and --num-samples are for random, weighted and balanced: {sampler} gives each row once",
        )
        if self.max_tokens is not None:
            _refuse(self.length is None, "--max-tokens needs --length COL, to count each row's tokens")
            _refuse(
                sampler in ("balanced", "stratified"),
                f"--max-tokens varies the batch size, so it can't keep a {sampler} class mix",
            )
            _refuse(
                self.drop_last,
                "--drop-last has no meaning with --max-tokens, where no size is the full one; for ranks, "
                "use --uneven drop",
            )

    def _check_holdout(self) -> None:
        _refuse(
            self.splits is not None and self.folds is not None,
            "--splits and --folds are two kinds of holdout; use one",
        )
        _refuse(
            (self.folds is None) != (self.fold is None),
            "--folds K and --fold I go together: fold I is the validation split",
        )
        check_range("--fold", self.fold, 0, (self.folds or 1) - 1)
        names = self.split_names
        _refuse(self.only is not None and not names, "--only needs --splits or --folds")
        check_choice("--only", self.only, names)
        _refuse(
            bool(names)
            and self.split_order == "source"
            and "stratify" in self.keys
            and self.sampler_name not in _SAMPLERS_OF_KEY["stratify"],
            "--split-order source cuts in file order, so it can't also --stratify",
        )

    def _check_rng(self) -> None:
        sampler = self.sampler_name
        resamples = sampler == "weighted" or bool(self.replacement or self.num_samples)
        if self.rng != "native":
            has_it = sampler in ("sequential", "random", "weighted") and (
                self.rng == "torch" or not resamples
            )
            _refuse(not has_it, f"--rng {self.rng} has no order for this sampling to reproduce; leave it out")
        if self.rng == "torch" and self.world_size:
            rule = "--rng torch with --world-size follows DistributedSampler, which"
            _refuse(resamples, f"{rule} neither weights nor resamples")
            _refuse(
                self.max_tokens is not None,
                f"{rule} deals rows, so --max-tokens would give ranks unequal batch counts",
            )
            _refuse(self.uneven in ("spread", "keep"), f"{rule} knows only --uneven pad and drop")


def _refuse(is_wrong: bool, message: str) -> None:
    if is_wrong:
        raise OptionError(message)
