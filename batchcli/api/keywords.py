"""Turns Python keywords into the option groups that the flags would have given."""

import difflib
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import Field, fields
from typing import Any, TypeVar, get_args

from batchcli.core.errors import OptionError
from batchcli.core.messages import quoted

Group = TypeVar("Group")

# Besides text, these take whole numbers: mostly a column's or a sheet's position.
_TAKE_INTEGERS = {
    "label",
    "features",
    "exclude",
    "on",
    "weights",
    "stratify",
    "group",
    "length",
    "sheet",
    "names",
}
_TAKE_NUMBERS = {"pad", "na_values", "splits"}
_TAKE_MAPPINGS = {"types", "dtype", "pad", "splits"}


class WrongTypeError(OptionError, TypeError):
    """Python's own functions raise TypeError here, so callers may catch either."""


def refuse_unknown(function: str, keywords: Iterable[str], known: Iterable[str]) -> None:
    names = [it for it in known if it != "inputs"]
    for name in keywords:
        if name not in names:
            hints = [f"; did you mean {it}?" for it in difflib.get_close_matches(name, names, 1)]
            raise WrongTypeError(f"{function}() has no option {quoted(name)}{''.join(hints)}")


def names_of(*groups: Any) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


def build(group: type[Group], keywords: Mapping[str, object]) -> Group:
    """The group's options among `keywords`. None stands for the default."""
    given = [it for it in fields(group) if keywords.get(it.name) is not None]  # type: ignore[arg-type]
    return group(**{it.name: _converted(it, keywords[it.name]) for it in given})


def paths(inputs: Iterable[object]) -> list[object]:
    """Each input may itself be a list of paths, as a glob gives."""
    return [path for it in inputs for path in (it if _is_collection(it) and not _is_table(it) else [it])]  # type: ignore[attr-defined]


def _converted(field: Field[Any], value: Any) -> object:
    name, kinds = field.name, get_args(field.type) or (field.type,)
    if field.type == tuple[str, ...]:
        return tuple(_entries(name, value))
    value = _plain(value)
    if bool in kinds:
        if not isinstance(value, bool):
            raise _wrong(name, "True or False", value)
        return value
    if int in kinds and isinstance(value, int) and not isinstance(value, bool):
        return value
    if str not in kinds:
        if int in kinds:
            raise _wrong(name, "a whole number", value)
        return value
    if name in _TAKE_MAPPINGS and _is_collection(value):
        return ",".join(_entries(name, value))
    return _text(name, value)


def _entries(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        if name not in _TAKE_MAPPINGS:
            raise _wrong(name, "text or a list", value)
        return [f"{key}={'null' if it is None else _text(name, it)}" for key, it in value.items()]
    if isinstance(value, set | frozenset) and name not in ("exclude", "na_values"):
        raise _wrong(name, "a list, since its order matters", value)
    entries = [_text(name, it) for it in (value if _is_collection(value) else [value])]
    return sorted(entries) if isinstance(value, set | frozenset) else entries


def _text(name: str, value: Any) -> str:
    value = _plain(value)
    if isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if name in ("types", "dtype") and not _is_collection(value):
        # float, numpy.float32, numpy.dtype("float32") and torch.float32 all name a type.
        return str(getattr(value, "__name__", value)).removeprefix("torch.")
    if name == "splits" and isinstance(value, float):
        return f"{value:.15f}".rstrip("0")
    if name == "pad" and isinstance(value, bool):
        return str(value).lower()
    is_allowed = isinstance(value, int) if name in _TAKE_INTEGERS else name in _TAKE_NUMBERS
    if is_allowed and isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(value)
    if name == "inputs":
        raise _wrong("an input", "a path (TableDataset takes a DataFrame, and TensorDataset arrays)", value)
    takes_integers = name in _TAKE_INTEGERS or name == "memory_limit"
    raise _wrong(name, "text or a whole number" if takes_integers else "text", value)


def _plain(value: Any) -> Any:
    """A NumPy scalar as Python's own."""
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)


def _is_table(value: object) -> bool:
    """Iterating over these would give column names or lines, to be mistaken for paths."""
    return isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "read")


def _wrong(name: str, wanted: str, value: object) -> WrongTypeError:
    shown = repr(value)[:60] if isinstance(value, str | numbers.Real) else type(value).__name__
    return WrongTypeError(f"{name} must be {wanted}, not {shown}")
