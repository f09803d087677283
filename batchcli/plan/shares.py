"""Rounds shares to whole numbers of rows: for the splits, and for each class within each split."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from batchcli.core.arrays import Ints, sort_by_code
from batchcli.plan.rng import Purpose, Rng


def apportion(count: int, shares: Sequence[Fraction]) -> list[int]:
    """Divide `count` rows by the shares. The largest remainders get the odd rows, and in a tie the earlier share."""
    total = sum(shares)
    exact = [count * share / total for share in shares]
    sizes = list(map(math.floor, exact))
    by_remainder = sorted(range(len(sizes)), key=lambda split: sizes[split] - exact[split])
    for split in by_remainder[: count - sum(sizes)]:
        sizes[split] += 1
    return sizes


def class_counts(class_sizes: Ints, split_sizes: Ints, rng: Rng) -> Ints:
    """Return how many rows of each class (a row) go to each split (a column).

    Each count is the class's share of the split, rounded up or down, and the totals are exact.
    """
    counts, remainders = np.divmod(class_sizes[:, None] * split_sizes, int(split_sizes.sum()))
    class_order = rng.permutation(Purpose.HOLDOUT_CLASSES, len(class_sizes))
    if has_small_class(class_sizes, split_sizes):
        odd_rows = _draw_odd_rows(class_sizes, split_sizes, class_order, rng)
    else:
        unplaced = class_sizes - counts.sum(axis=1)
        odd_rows = _assign_odd_rows(remainders, unplaced, split_sizes, class_order)
    rounded: Ints = counts + odd_rows
    return rounded


def has_small_class(class_sizes: Ints, split_sizes: Ints) -> bool:
    """Whether some class's share of some split is less than one row."""
    smallest_split = int(split_sizes[split_sizes > 0].min())
    return int(class_sizes.min()) * smallest_split < int(split_sizes.sum())


def _assign_odd_rows(remainders: Ints, unplaced: Ints, split_sizes: Ints, tie_order: Ints) -> Ints:
    """Return 1 for each share that is rounded up, preferring the largest remainders.

    Giving each split's odd rows to the classes that have the most left to place always works out (Gale-Ryser).
    """
    odd_rows = np.zeros_like(remainders)
    vacancies = remainders.sum(axis=0) // int(split_sizes.sum())
    for split in np.argsort(-split_sizes, kind="stable"):
        ranking = np.lexsort((tie_order, -remainders[:, split], -unplaced))
        chosen = ranking[: vacancies[split]]
        odd_rows[chosen, split] = 1
        unplaced[chosen] -= 1
    return odd_rows


def _draw_odd_rows(class_sizes: Ints, split_sizes: Ints, class_order: Ints, rng: Rng) -> Ints:
    """Return 1 for each share that is rounded up, which happens with a chance equal to its fraction.

    Always rounding a small class's share down would keep that class out of the test split at every seed.
    Classes of one size are interchangeable, so the draw is made for each size, and then dealt to its classes.
    """
    total = int(split_sizes.sum())
    sizes, multiplicities = np.unique(class_sizes, return_counts=True)
    remainders = sizes[:, None] * split_sizes % total
    odd_rows_by_size = _round_at_random(multiplicities[:, None] * remainders, total, rng)
    classes_by_size = np.split(sort_by_code(class_sizes, class_order), np.cumsum(multiplicities)[:-1])
    odd_rows = np.zeros((len(class_sizes), len(split_sizes)), np.int64)
    for classes, counts in zip(classes_by_size, odd_rows_by_size, strict=True):
        # No split has more odd rows than there are classes, so dealing in turn gives no class two of one split.
        splits = np.repeat(np.arange(len(split_sizes)), counts)
        odd_rows[np.resize(classes, len(splits)), splits] = 1
    return odd_rows


def _round_at_random(numerators: Ints, denominator: int, rng: Rng) -> Ints:
    """Round a matrix of fractions without bias, keeping its row and column sums, which must be whole numbers.

    This is Cox's controlled rounding. The cells that are not whole link rows and columns into cycles. Adding and
    subtracting one amount in turn along a cycle keeps every sum, and the amount is chosen to make a cell whole.
    """
    values = numerators.copy()
    height = len(values)
    # The vertices are the rows and then the columns. Dicts serve as sets with a repeatable order.
    neighbours: list[dict[int, None]] = [{} for _ in range(sum(values.shape))]
    for row, column in np.argwhere(values % denominator).tolist():
        neighbours[row][height + column] = None
        neighbours[height + column][row] = None
    stream = rng.stream(Purpose.HOLDOUT_ROUNDING)
    for start in range(height):
        while neighbours[start]:
            edges = _find_cycle(neighbours, start)
            cells = [(min(edge), max(edge) - height) for edge in edges]
            _shift_along_cycle(values, cells, denominator, int(stream.random_raw()))
            for row, column in cells:
                if values[row, column] % denominator == 0:
                    del neighbours[row][height + column]
                    del neighbours[height + column][row]
    return values // denominator


def _find_cycle(neighbours: list[dict[int, None]], start: int) -> list[tuple[int, int]]:
    """Return the edges of a cycle, in a graph where no vertex has exactly one neighbour."""
    path = [start]
    position_of = {start: 0}
    while True:
        previous = path[-2] if len(path) > 1 else None
        vertex = next(neighbour for neighbour in neighbours[path[-1]] if neighbour != previous)
        path.append(vertex)
        if vertex in position_of:
            return list(pairwise(path[position_of[vertex] :]))
        position_of[vertex] = len(path) - 1


def _shift_along_cycle(values: Ints, cells: list[tuple[int, int]], denominator: int, word: int) -> None:
    """Raise every other cell and lower the rest, or the reverse, by as much as makes one of them whole."""
    signs = [(-1) ** position for position in range(len(cells))]
    signed = [sign * int(values[cell]) for sign, cell in zip(signs, cells, strict=True)]
    forward = min(-value % denominator for value in signed)
    backward = min(value % denominator for value in signed)
    # These chances make the expected change zero.
    amount = forward if word % (forward + backward) < backward else -backward
    for sign, cell in zip(signs, cells, strict=True):
        values[cell] += sign * amount
