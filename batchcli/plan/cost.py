"""The most memory that planning takes, so that a plan that can't fit is refused before it is made."""

from batchcli.options.order import RESAMPLERS, OrderOptions
from batchcli.plan.keys import Categories
from batchcli.plan.sampling import longest_balanced

# Bytes for each row of the source, or each draw if those are more.
_SHUFFLE = 8
_OTHER_SAMPLERS = {
    "random": 40,
    "weighted": 72,
    "balanced": 88,
    "stratified": 72,
    "grouped": 88,
    "bucketed": 64,
}
_BY_OPTION = {"max_tokens": 88, "world_size": 40, "group": 120, "stratify": 32}
_HOLDOUT, _PARTIAL, _OTHER_LIBRARY, _REPEATS = 48, 24, 16, 48
_BATCH = 40
# The manifest, as objects and then as text.
_LISTED_BATCH, _LISTED_SHARD = 100, 2000


def plan_bytes(rows: int, options: OrderOptions, draws: int | None = None) -> int:
    """With the plan turned round for spilling, but without the key columns as they are read."""
    sampler, draws = options.sampler_name, max(rows, draws or options.num_samples or 0)
    resamples = sampler in RESAMPLERS and bool(
        sampler != "random" or options.replacement or options.num_samples
    )
    each = _SHUFFLE if sampler in ("sequential", "random") and not resamples else _OTHER_SAMPLERS[sampler]
    each += sum(cost for name, cost in _BY_OPTION.items() if getattr(options, name) is not None)
    each += _HOLDOUT * bool(options.split_names) + _PARTIAL * (not options.is_plain)
    each += _OTHER_LIBRARY * (options.rng != "native") + _REPEATS * resamples
    # One epoch's plan is still there while the next is made.
    each += _SHUFFLE * (len(options.epoch_range) > 1)
    return each * draws + _BATCH * (draws // (options.row_cap or 1) + 1)


def manifest_bytes(batches: int, shards: int) -> int:
    return _LISTED_BATCH * batches + _LISTED_SHARD * shards


def balanced_draws(classes: Categories, options: OrderOptions) -> int | None:
    """Each class is drawn as often as the largest. An absurd count is left for the sampler to refuse."""
    draws = classes.count * int(classes.sizes.max())
    is_default = options.num_samples is None and options.replacement is not False
    return draws if is_default and draws <= longest_balanced(len(classes.codes)) else None
