"""Argument checks. An error is one of ours, and also of the type that torch raises in its place."""

import operator
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchcli.core.errors import InputError, OptionError


class MisuseError(OptionError, AssertionError):
    """A wrong argument for which torch raises AssertionError."""


class SampleError(InputError, RuntimeError):
    """Samples or weights that can't be used, for which torch raises RuntimeError."""


def check_size(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise OptionError(f"{name} must be a positive int, not {value!r}")


def check_switch(name: str, value: object, error: type[OptionError] = OptionError) -> None:
    if not isinstance(value, bool):
        raise error(f"{name} must be True or False, not {value!r}")


def whole_number(name: str, value: Any, least: int = 0, most: int = 2**63 - 2) -> int:
    """Return the value as an int, or raise an error that names it. NumPy's integers count too."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        names_most = most < 2**62 or (number is not None and number > 0)
        span = f"from {least} to {most}" if names_most else f"{least} or more"
        raise OptionError(f"{name} must be a whole number, {span}, not {value!r}")
    return number


def check_values(values: object) -> None:
    """Refuse a name or a table where a column's values belong, since its letters or names would pass for rows."""
    # A text of few letters, many times each, is one class for each row.
    if isinstance(values, os.PathLike) or (
        isinstance(values, str | bytes) and 2 * len(set(values)) > len(values)
    ):
        raise InputError(
            f"a sampler takes a column's values, not the name {values!r}",
            f"pass dataset.column({values!r}) of a TableDataset, or frame[{values!r}]",
        )
    if hasattr(values, "columns") or isinstance(values, Mapping):
        raise InputError("a sampler's keys are one column, not a table")


def as_list(values: Any) -> list[Any]:
    """Return the Python values of an Arrow array, a NumPy array, a tensor, a Series or any iterable."""
    if hasattr(values, "to_pylist"):
        return list(values.to_pylist())
    return list(values.tolist() if hasattr(values, "tolist") else values)


def check_exact(values: Any, array: Any, way_out: str) -> None:
    """Refuse an array of floats in which an integer among the `values` that it was made of has been rounded."""
    if array.dtype.kind != "f" or not (abs(array) >= 2 ** (np.finfo(array.dtype).nmant + 1)).any():
        return
    for value, held in zip(np.array(as_list(values), object).flat, array.flat, strict=False):
        if isinstance(value, int | np.integer) and int(value) != held.item():
            raise SampleError(f"{value} would be rounded in an array of {array.dtype}; {way_out}")
