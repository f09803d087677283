"""Turns Python keywords into the option groups that the flags would have given."""

import datetime
import difflib
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field
from typing import Any, TypeVar, get_args

from batchcli.core.errors import OptionError
from batchcli.core.messages import quoted
from batchcli.core.options import Options, Takes

Group = TypeVar("Group", bound=Options)


class WrongTypeError(OptionError, TypeError):
    """Python's own functions raise TypeError here, so callers may catch either."""


def refuse_unknown(function: str, keywords: Iterable[str], known: Sequence[str]) -> None:
    for name in keywords:
        if name not in known:
            hints = [f"; did you mean {it}?" for it in difflib.get_close_matches(name, known, 1)]
            raise WrongTypeError(f"{function}() has no option {quoted(name)}{''.join(hints)}")


def names_of(*groups: type[Options]) -> list[str]:
    return [name for group in groups for name in group.declared()]


def build(group: type[Group], keywords: Mapping[str, object], **settled: Any) -> Group:
    """The group's options among `keywords`. None stands for the default."""
    given = ((name, it) for name, it in group.declared().items() if keywords.get(name) is not None)
    return group(**{name: _converted(own, it.takes, keywords[name]) for name, (own, it) in given}, **settled)


def paths(inputs: Iterable[Any]) -> tuple[str, ...]:
    """Each input may itself be a list of paths, as a glob gives."""
    lists = (it if _is_collection(it) and not _is_table(it) else [it] for it in inputs)
    found = [_plain(path) for it in lists for path in it]
    for wrong in (it for it in found if not isinstance(it, str | os.PathLike)):
        raise _wrong("an input", "a path (TableDataset takes a DataFrame, and TensorDataset arrays)", wrong)
    return tuple(map(os.fsdecode, found))


def _converted(field: Field[Any], takes: Takes, value: Any) -> object:
    name, kinds = field.name, get_args(field.type) or (field.type,)
    if field.type == tuple[str, ...]:
        return tuple(_entries(name, takes, value))
    value = _plain(value)
    if bool in kinds:
        if not isinstance(value, bool):
            raise _wrong(name, "True or False", value)
        return value
    if int in kinds and isinstance(value, int) and not isinstance(value, bool):
        return value
    if str not in kinds and int in kinds:
        raise _wrong(name, "a whole number", value)
    if str not in kinds:
        return value
    if takes & (Takes.MAPPING | Takes.LIST) and _is_collection(value):
        return ",".join(_entries(name, takes, value))
    return _text(name, takes, value)


def _entries(name: str, takes: Takes, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        if Takes.MAPPING not in takes:
            raise _wrong(name, "text or a list", value)
        return [f"{key}={'null' if it is None else _text(name, takes, it)}" for key, it in value.items()]
    if isinstance(value, set | frozenset) and Takes.SET not in takes:
        raise _wrong(name, "a list, since its order matters", value)
    entries = [_text(name, takes, it) for it in (value if _is_collection(value) else [value])]
    return sorted(entries) if isinstance(value, set | frozenset) else entries


def _text(name: str, takes: Takes, value: Any) -> str:
    value = _plain(value)
    if isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if Takes.TYPE in takes and not _is_collection(value):
        # float, numpy.float32, numpy.dtype("float32") and torch.float32 all name a type.
        return str(getattr(value, "__name__", value)).removeprefix("torch.")
    if Takes.TIME in takes and isinstance(value, datetime.date):
        return value.isoformat()
    if Takes.TIME in takes and isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    if Takes.SHARE in takes and isinstance(value, float):
        return f"{value:.15f}".rstrip("0")
    if Takes.BOOLEAN in takes and isinstance(value, bool):
        return str(value).lower()
    is_allowed = isinstance(value, int) if Takes.INTEGER in takes else Takes.NUMBER in takes
    if is_allowed and isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(value)
    raise _wrong(name, "text or a whole number" if Takes.INTEGER in takes else "text", value)


def _plain(value: Any) -> Any:
    """A NumPy scalar as Python's own."""
    if type(value).__name__ == "datetime64":
        # In nanoseconds, it would become a bare number.
        return str(value)
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)


def _is_table(value: object) -> bool:
    """Iterating over these would give column names or lines, to be mistaken for paths."""
    return isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "read")


def _wrong(name: str, wanted: str, value: object) -> WrongTypeError:
    shown = repr(value)[:60] if isinstance(value, str | numbers.Real) else type(value).__name__
    return WrongTypeError(f"{name} must be {wanted}, not {shown}")
