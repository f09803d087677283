"""Evens out one global order of batches, of which rank r takes every W-th."""

import heapq

import numpy as np

from batchcli.core.arrays import Ints, bounds_of, sort_by_code
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Batches
from batchcli.plan.keys import Categories
from batchcli.plan.notes import Notice, Say


def evened(
    batches: Batches,
    ranks: int,
    rule: str,
    groups: Categories | None = None,
    classes: Categories | None = None,
) -> Batches:
    """A batch is only ever cut, never merged, so every cap still holds. `groups` stay whole, and `classes` mixed."""
    missing = -len(batches) % ranks
    if not missing or rule == "keep":
        return batches
    if rule == "drop":
        return batches.between(0, len(batches) - len(batches) % ranks)
    # The tail grows by whole rounds until it has enough places to cut.
    units = _unit_bounds(batches, groups)
    spare_from = len(units) - 1 - np.searchsorted(units, batches.bounds) - np.arange(len(batches), -1, -1)
    roomy = np.flatnonzero(spare_from[::ranks] >= missing)
    start = int(roomy[-1]) * ranks if len(roomy) else 0
    lacking = missing - int(spare_from[start]) if not len(roomy) else 0
    if lacking and rule == "spread":
        raise OptionError(
            f"{counted(len(units) - 1, 'group' if groups else 'row')} in "
            f"{counted(len(batches), 'batch', 'batches')} can't be cut into "
            f"equally many batches for {ranks} ranks; {flag('--uneven pad')} repeats some, drop leaves some out, "
            "and keep lets the counts differ"
        )
    evened = batches.between(0, start) + _cut(
        batches.between(start, len(batches)), missing - lacking, groups, classes
    )
    if not lacking:
        return evened
    smallest_first = np.argsort(np.diff(units), kind="stable")
    return evened + Batches(batches.rows, units).take(np.resize(smallest_first, lacking))


def _unit_bounds(batches: Batches, groups: Categories | None) -> Ints:
    """Everywhere that a batch may begin or end."""
    if groups is None:
        return np.arange(len(batches.rows) + 1, dtype=np.int64)
    return np.flatnonzero(np.diff(groups.codes[batches.rows], prepend=-1, append=-1))


def _cut(batches: Batches, cuts: int, groups: Categories | None, classes: Categories | None) -> Batches:
    units = _unit_bounds(batches, groups)
    first_units = np.searchsorted(units, batches.bounds).tolist()
    room, pieces = np.diff(first_units).tolist(), [1] * len(batches)
    # Each cut goes to the batch whose pieces are largest, and between equals, to the later.
    largest = sorted((-float(size), -at) for at, size in enumerate(room))
    for _ in range(cuts):
        at = -largest[0][1]
        pieces[at] += 1
        heapq.heapreplace(largest, (-room[at] / pieces[at], -at))

    rows, sizes = batches.rows.copy(), []
    for at, count in enumerate(pieces):
        shares = (room[at] + count - 1 - np.arange(count)) // count
        sizes.append(np.diff(units[first_units[at] + bounds_of(shares)]))
        if classes and count > 1:
            own = rows[batches.bounds[at] : batches.bounds[at + 1]]
            own[:] = sort_by_code(classes.codes, own)[sort_by_code(np.arange(len(own)) % count)]
    return Batches(rows, bounds_of(np.concatenate(sizes)))


def dealt_rows(
    order: Ints, epoch: Ints, ranks: int, rule: str, size: int, drop_last: bool
) -> tuple[Batches, int]:
    """As DistributedSampler: rank r takes every W-th row, and padding comes from the start of the `epoch`.

    Also returns how many rows there are before --drop-last.
    """
    each = len(order) // ranks if rule == "drop" else -(-len(order) // ranks)
    by_rank = np.append(order, np.resize(epoch[:ranks], ranks))[: each * ranks].reshape(each, ranks).T
    full, short = divmod(each, size)
    rounds = by_rank[:, : full * size].reshape(ranks, full, size if full else 0).transpose(1, 0, 2)
    batches = Batches.of_size(rounds.ravel(), size)
    if short and not drop_last:
        batches += Batches.of_size(by_rank[:, full * size :].ravel(), short)
    return batches, each * ranks


def report_evening(rule: str, added: int, say: Say) -> None:
    if added:
        change = f"{'repeats' if added > 0 else 'leaves out'} {counted(abs(added), 'row')}"
        say(Notice.UNEVEN, f"{flag('--uneven', rule)} {change}, so that all ranks get equally many batches")
