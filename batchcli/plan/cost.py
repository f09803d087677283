"""The most memory that planning takes, so that a plan that can't fit is refused before it is made."""

from batchcli.plan.keys import Categories
from batchcli.plan.options import RESAMPLERS, OrderOptions
from batchcli.plan.sampling import longest_balanced

# Bytes for each row of the source, or each draw if those are more.
_SHUFFLE = 8
_BY_SAMPLER = {
    "sequential": 12,
    "random": 16,
    "weighted": 48,
    "balanced": 40,
    "stratified": 32,
    "grouped": 16,
    "bucketed": 48,
}
# Groups are numbered through a hash table.
_BY_OPTION = {"max_tokens": 56, "world_size": 24, "group": 80, "stratify": 32}
_HOLDOUT, _PARTIAL, _OTHER_LIBRARY, _REPEATS = 24, 16, 16, 24
_BATCH, _TIE = 40, 96
# The manifest, as objects and then as text.
_LISTED_BATCH, _LISTED_SHARD = 100, 2000


def plan_bytes(rows: int, options: OrderOptions, draws: int | None = None) -> int:
    """With the plan turned round for spilling, but without the key columns as they are read."""
    sampler, draws = options.sampler_name, max(rows, draws or options.num_samples or 0)
    resamples = sampler in RESAMPLERS and bool(
        sampler != "random" or options.replacement or options.num_samples
    )
    each = _SHUFFLE if sampler == "random" and not resamples else _BY_SAMPLER[sampler]
    each += sum(cost for name, cost in _BY_OPTION.items() if getattr(options, name) is not None)
    each += _HOLDOUT * bool(options.split_names) + _PARTIAL * (not options.is_plain)
    each += _OTHER_LIBRARY * (options.rng != "native") + _REPEATS * resamples
    # One epoch's plan is still there while the next is made.
    each += _SHUFFLE * (len(options.epoch_range) > 1)
    # Beyond 2^31, row numbers don't fit half a word. And the more rows, the more of their keys tie.
    each += _SHUFFLE * (draws >= 2**31) + min(_TIE * (draws << draws.bit_length()) >> 65, _TIE)
    return each * draws + _BATCH * (draws // (options.row_cap or 1) + 1)


def manifest_bytes(batches: int, shards: int) -> int:
    return _LISTED_BATCH * batches + _LISTED_SHARD * shards


def balanced_draws(classes: Categories, options: OrderOptions) -> int | None:
    """Each class is drawn as often as the largest. An absurd count is left for the sampler to refuse."""
    draws = classes.count * int(classes.sizes.max())
    is_default = options.num_samples is None and options.replacement is not False
    return draws if is_default and draws <= longest_balanced(len(classes.codes)) else None
