"""Samplers: which rows an epoch has, and in which batches.

A sampler is a module of this package with a subclass of `Sampling`, and a line in `SAMPLERS`.
"""

from typing import Any

from batchcli.core.options import load_reference
from batchcli.core.record import record


@record
class SamplerKind:
    sampling: str  # module:name
    row_bytes: int  # the most that planning takes for each row, or each draw
    key: str | None = None  # the option that names its column
    resamples: bool = False  # whether it heeds --replacement and --num-samples
    replaces: bool = False  # unless told otherwise
    has_foreign_order: bool = False  # for --rng
    mixes: bool = False  # whether it can take its rows from --mix
    orders_rows: bool = False  # whether its order is the same however it is cut into batches

    def load(self) -> Any:
        return load_reference(__name__, self.sampling)


SAMPLERS = {
    "sequential": SamplerKind("base:Sampling", 12, has_foreign_order=True, mixes=True, orders_rows=True),
    "random": SamplerKind(
        "random:RandomSampling", 16, resamples=True, has_foreign_order=True, mixes=True, orders_rows=True
    ),
    "weighted": SamplerKind(
        "weighted:WeightedSampling", 48, "weights", True, True, has_foreign_order=True, orders_rows=True
    ),
    "balanced": SamplerKind("balanced:BalancedSampling", 0, "stratify", resamples=True, replaces=True),
    "stratified": SamplerKind("stratified:StratifiedSampling", 32, "stratify"),
    "grouped": SamplerKind("grouped:GroupedSampling", 16, "group"),
    "bucketed": SamplerKind("bucketed:BucketedSampling", 48, "length", mixes=True),
    "packed": SamplerKind("packed:PackedSampling", 64, "length", mixes=True),
}


def samplers_with(key: str) -> list[str]:
    """Given alone, the key selects the first: one that takes each row once, if there is one."""
    return sorted(
        (name for name, it in SAMPLERS.items() if it.key == key), key=lambda it: SAMPLERS[it].resamples
    )
