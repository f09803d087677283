"""Gives the ranks equally many batches. There is one global order of batches, and rank r takes every W-th."""

import heapq

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, sort_by_code
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Batches
from batchcli.plan.keys import Categories


def even_out(
    batches: Batches,
    ranks: int,
    rule: str,
    groups: Categories | None = None,
    classes: Categories | None = None,
) -> Batches:
    """Make the number of batches a multiple of `ranks`, by a rule of --uneven.

    A batch is only ever divided, never merged, so every limit still holds. `groups` stay whole, and `classes` mixed.
    """
    missing_batches = -len(batches) % ranks
    if not missing_batches or rule == "keep":
        return batches
    if rule == "drop":
        return batches.between(0, len(batches) - len(batches) % ranks)
    unit_bounds = _find_unit_bounds(batches, groups)
    # A unit is what can't be divided: a group, or else a row. A round is one batch for each rank.
    # For each batch, the number of places where it or a later batch could be divided.
    units_from = len(unit_bounds) - 1 - np.searchsorted(unit_bounds, batches.bounds)
    cut_places_from = units_from - np.arange(len(batches), -1, -1)
    # The tail that is divided is the fewest whole rounds that have enough such places.
    roomy_rounds = np.flatnonzero(cut_places_from[::ranks] >= missing_batches)
    start = int(roomy_rounds[-1]) * ranks if len(roomy_rounds) else 0
    cut_count = min(missing_batches, int(cut_places_from[start]))
    if cut_count < missing_batches and rule == "spread":
        raise OptionError(
            f"{counted(len(unit_bounds) - 1, 'group' if groups else 'row')} in "
            f"{counted(len(batches), 'batch', 'batches')} can't be cut into equally many batches for {ranks} ranks",
            f"{flag('--uneven pad')} repeats some, drop leaves some out, and keep lets the counts differ",
        )
    evened = batches.between(0, start) + _divide(
        batches.between(start, len(batches)), cut_count, groups, classes
    )
    if cut_count == missing_batches:
        return evened
    # Dividing gave too few batches, so the smallest units are repeated, each as a batch of its own.
    smallest_first = np.argsort(np.diff(unit_bounds), kind="stable")
    return evened + Batches(batches.rows, unit_bounds).take(
        np.resize(smallest_first, missing_batches - cut_count)
    )


def _find_unit_bounds(batches: Batches, groups: Categories | None) -> Ints:
    """Return every row offset at which a batch may begin or end."""
    if groups is None:
        return np.arange(len(batches.rows) + 1, dtype=np.int64)
    is_bound = np.diff(groups.codes[batches.rows], prepend=-1, append=-1) != 0
    # A group that has outgrown a batch goes on in the next.
    is_bound[batches.bounds] = True
    return np.flatnonzero(is_bound)


def _divide(batches: Batches, cuts: int, groups: Categories | None, classes: Categories | None) -> Batches:
    """Make `cuts` more batches, by dividing the largest ones into equal pieces."""
    unit_bounds = _find_unit_bounds(batches, groups)
    first_units = np.searchsorted(unit_bounds, batches.bounds).tolist()
    unit_counts = np.diff(first_units).tolist()
    rows = batches.rows.copy()
    sizes = []
    for batch, pieces in enumerate(_allot_cuts(unit_counts, cuts)):
        units_in_piece = (unit_counts[batch] + pieces - 1 - np.arange(pieces)) // pieces
        sizes.append(np.diff(unit_bounds[first_units[batch] + bounds_of(units_in_piece)]))
        if classes and pieces > 1:
            # The batch's rows are dealt to its pieces, class by class.
            batch_rows = rows[batches.bounds[batch] : batches.bounds[batch + 1]]
            by_class = sort_by_code(classes.codes, batch_rows)
            batch_rows[:] = by_class[sort_by_code(np.arange(len(batch_rows)) % pieces)]
    return Batches(rows, bounds_of(np.concatenate(sizes)))


def _allot_cuts(sizes: list[int], cuts: int) -> list[int]:
    """Return how many pieces each batch becomes. Each cut goes to the largest pieces, and in a tie to the later."""
    pieces = [1] * len(sizes)
    largest = sorted((-float(size), -batch) for batch, size in enumerate(sizes))
    for _ in range(cuts):
        batch = -largest[0][1]
        pieces[batch] += 1
        heapq.heapreplace(largest, (-sizes[batch] / pieces[batch], -batch))
    return pieces


def pad_or_trim_rows(rows: Ints, epoch: Ints, ranks: int, rule: str) -> Ints:
    """Make the number of rows a multiple of `ranks`. As in DistributedSampler, padding is the start of the `epoch`."""
    each = len(rows) // ranks if rule == "drop" else -(-len(rows) // ranks)
    return np.append(rows, np.resize(epoch[:ranks], ranks))[: each * ranks]


def deal_rows(rows: Ints, ranks: int, size: int, drop_last: bool) -> Batches:
    """Return the batches of DistributedSampler, in which rank r takes every W-th row, with the ranks taking turns."""
    by_rank = rows.reshape(-1, ranks).T
    full_batches, short_size = divmod(len(rows) // ranks, size)
    full = by_rank[:, : full_batches * size].reshape(ranks, full_batches, size if full_batches else 0)
    batches = Batches.of_size(full.transpose(1, 0, 2).ravel(), size)
    if short_size and not drop_last:
        batches += Batches.of_size(by_rank[:, full_batches * size :].ravel(), short_size)
    return batches
