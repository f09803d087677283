"""The most memory that planning takes, so that a plan that can't fit is refused before it is made."""

from batchcli.core.budget import Budget
from batchcli.core.messages import counted
from batchcli.plan.options import OrderOptions

# Bytes for each row of the source, or each draw if those are more.
_SHUFFLE = 8
# Groups are numbered through a hash table.
_BY_OPTION = {"max_tokens": 56, "max_bytes": 80, "partition_by": 64, "world_size": 24, "group": 80}
_BY_OPTION |= {"dedupe": 56, "dedupe_by": 56, "time": 48, "mix": 56, "stratify_bins": 32, "start_sample": 16}
_CLASSES = 24  # for each row, however often it is drawn
_HOLDOUT, _PARTIAL, _OTHER_LIBRARY, _REPEATS = 24, 16, 16, 24
_BATCH, _TIE, _HASHES = 40, 96, 24
_KEY_BYTES, _PAGE_BYTES = 64, 64 << 20


def plan_bytes(rows: int, options: OrderOptions, draws: int | None = None) -> int:
    """With the plan turned round for spilling, but without the key columns as they are read.

    `draws` is how many the sampler takes to see every row, once the keys have told.
    """
    sees_all = options.sampler_kind.key == "stratify" and not options.num_samples
    draws = max(rows, draws or options.num_samples or 0)
    repeats = options.resamples * (draws - rows * sees_all)
    each = _SHUFFLE if options.is_plain_shuffle else options.sampler_kind.row_bytes
    each += sum(cost for name, cost in _BY_OPTION.items() if options.is_given(name))
    each += _HOLDOUT * bool(options.split_names) + _PARTIAL * (not options.is_plain)
    each += _HASHES * options.is_hashed
    each += _OTHER_LIBRARY * (options.rng != "native")
    # One epoch's plan is still there while the next is made.
    each += _SHUFFLE * (len(options.epoch_range) > 1)
    # Beyond 2^31, row numbers don't fit half a word. And the more rows, the more of their keys tie.
    each += _SHUFFLE * (draws >= 2**31) + min(_TIE * (draws << draws.bit_length()) >> 65, _TIE)
    classes = _CLASSES * rows * (options.stratify is not None or options.sampler_kind.key == "stratify")
    return each * draws + classes + _REPEATS * repeats + _BATCH * _most_batches(options, draws)


def _most_batches(options: OrderOptions, draws: int) -> int:
    """But for the last one of each partition, which is held with the partition's name."""
    if options.num_batches:
        return min(options.num_batches, draws)
    if options.row_cap:
        return draws // options.row_cap + 1
    return draws if options.max_tokens or options.max_bytes or not options.partition_by else 1


def hold_plan(rows: int, options: OrderOptions, budget: Budget, draws: int | None = None) -> None:
    size, kind = plan_bytes(rows, options, draws), options.sampler_kind
    # A refusal names a limit that also has room for what is known only later: keys, pages and further draws.
    later = _PAGE_BYTES + (_KEY_BYTES * rows if options.keys or kind.key or options.time else 0)
    if kind.key == "stratify" and kind.resamples and not draws:
        later += size
    budget.hold_once("plan", size, f"the plan for {counted(rows, 'row')}", later=later)
