"""The most memory that planning takes, so that a plan that can't fit is refused before it is made."""

from batchcli.core import prices
from batchcli.core.budget import Budget
from batchcli.plan import CUTTERS, DRAWERS
from batchcli.plan.options import OrderOptions

# All figures are bytes for each row of the source, or for each draw if those are more.
_ROW_NUMBER = 8
_BY_OPTION = {
    "max_tokens": 56,
    "max_bytes": 80,
    "partition_by": 64,
    "world_size": 24,
    "group": 80,  # groups are numbered through a hash table
    "dedupe": 56,
    "dedupe_by": 56,
    "time": 48,
    "series": 24,
    "window": 40,
    "mix": 56,
    "stratify_bins": 32,
    "start_sample": 16,
}
_HOLDOUT = 24
_HASHES = 24
_NOT_PLAIN = 16
_OTHER_LIBRARY = 16
_CLASSES = 24  # for each row, however often it is drawn
_REPEAT = 24  # for each draw that may repeat a row
_BATCH = 40  # for each batch
_TIE = 96  # for each row whose sort key ties with another in its high bits
# What is known only once the keys are read: the key columns for each row, and the pages that they are read in.
_KEY_COLUMNS = 64
_PAGES = 64 << 20


def plan_bytes(rows: int, options: OrderOptions, draws: int | None = None) -> int:
    """Return the peak memory of a plan, with its inverse for spilling, but without the key columns as they are read.

    `draws` is the length of an epoch, if the keys have shown it to be more than the options say.
    """
    draws = max(rows, draws or options.for_rows(rows).sample_count or 0)
    total = draws * _bytes_per_draw(options, draws) + _BATCH * _most_batches(options, draws)
    if options.stratify is not None or options.uses_classes:
        total += _CLASSES * rows
    if options.resamples:
        draws_every_row = options.sampler == "balanced" and not options.num_samples
        total += _REPEAT * (draws - rows if draws_every_row else draws)
    return total


def _bytes_per_draw(options: OrderOptions, draws: int) -> int:
    """Estimate the memory that planning needs for each of the `draws` rows of an epoch."""
    total = CUTTERS[options.cutter_name].row_bytes
    if options.is_plain_shuffle:
        total += _ROW_NUMBER
    elif options.resamples or options.cutter_name == "in_order":
        # This is skipped for rows that come once each and are regrouped: the price of regrouping covers their order.
        total += DRAWERS[options.drawer_name].row_bytes
    total += sum(cost for name, cost in _BY_OPTION.items() if options.is_given(name))
    extras = [
        (_HOLDOUT, bool(options.split_names)),
        (_HASHES, options.is_hashed),
        (_NOT_PLAIN, not options.is_plain),
        (_OTHER_LIBRARY, options.rng != "native"),
        # One epoch's plan is still there while the next is made.
        (_ROW_NUMBER, len(options.epoch_range) > 1),
        # From here on, row numbers do not fit 32 bits.
        (_ROW_NUMBER, draws >= 2**31),
    ]
    total += sum(cost for cost, applies in extras if applies)
    # The more rows there are, the larger the share of their sort keys that tie.
    return total + min(_TIE * (draws << draws.bit_length()) >> 65, _TIE)


def _most_batches(options: OrderOptions, draws: int) -> int:
    """Return a bound on an epoch's batches. Each partition's last batch is priced with the partition's name."""
    if options.num_batches:
        # The figure for --partition-by has room for N batches of each value.
        return min(options.num_batches, draws)
    if options.row_cap:
        return draws // options.row_cap + 1
    return draws if options.max_tokens or options.max_bytes else 1


def reserve_plan(rows: int, options: OrderOptions, budget: Budget, draws: int | None = None) -> None:
    """Reserve a plan's memory. A refusal names a limit that also has room for what is known only later."""
    size = plan_bytes(rows, options, draws)
    later = _PAGES
    if options.keys or options.uses_classes or options.time:
        later += _KEY_COLUMNS * rows
    if options.sampler == "balanced" and not draws:
        later += size
    budget.reserve(prices.plan(rows, size, later))
