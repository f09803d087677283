"""Classes, groups and lengths from a caller's values, by the rules of the command's key columns."""

from collections.abc import Sized
from typing import Any

import numpy as np

from batchcli.api.data.checks import as_list, check_values
from batchcli.api.notes import LOGGER
from batchcli.core.arrays import Ints
from batchcli.core.errors import InputError
from batchcli.core.messages import counted
from batchcli.plan.keys import Categories


def categories_of(values: Any, noun: str, missing_apart: bool) -> Categories:
    """Numbered in order of first appearance. Missing values are one category, or with `missing_apart`, one each."""
    items = _listed(values)
    if items and (isinstance(items[0], list) or hasattr(items[0], "tolist")):
        # A tensor hashes by its identity, and a list not at all.
        items = list(map(_hashable, items))
    rows = np.arange(len(items))
    first_row = dict(zip(reversed(items), range(len(items) - 1, -1, -1), strict=True))
    firsts = np.fromiter(map(first_row.__getitem__, items), np.int64, len(items))
    missing = np.isin(firsts, [row for name, row in first_row.items() if _is_missing(name)])
    if missing.any():
        firsts[missing] = rows[missing] if missing_apart else missing.argmax()
        fate = f"a {noun} each" if missing_apart else f"one more {noun}"
        LOGGER.warning("%s with no %s count as %s", counted(int(missing.sum()), "row"), noun, fate)
    is_first = firsts == rows
    names = [items[row] for row in np.flatnonzero(is_first).tolist()]
    return Categories((np.cumsum(is_first) - 1)[firsts], len(names), names.__getitem__)


def lengths_of(values: Any) -> Ints:
    """Whole numbers as they are. Texts and lists are measured, and a missing one has length 0."""
    items = _listed(values)
    first = next((it for it in items if not _is_missing(it)), None)
    if isinstance(first, Sized) and getattr(first, "ndim", None) != 0:
        items = [0 if _is_missing(it) else len(it) for it in items]
    numbers = np.array([np.nan if _is_missing(it) else it for it in items], np.float64)
    if len(wrong := np.flatnonzero(~((numbers >= 0) & (numbers < 2**31) & (numbers == np.floor(numbers))))):
        raise InputError(
            f"length {wrong[0]} is {items[wrong[0]]!r}, but must be a whole number from 0 to 2^31-1"
        )
    return numbers.astype(np.int64)


def _listed(values: Any) -> list[Any]:
    check_values(values)
    return as_list(values)


def _hashable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list):
        return value
    return _hashable(value[0]) if len(value) == 1 else tuple(map(_hashable, value))


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")
