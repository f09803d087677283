"""Turns Python keywords into the option groups that the flags would have given."""

import datetime
import inspect
import json
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field
from typing import Any, TypeVar, get_args

from batchcli.core.errors import OptionError
from batchcli.core.messages import quoted
from batchcli.core.options import Options, Takes
from batchcli.core.paths import StandIn
from batchcli.core.spelling import suggest_option

Group = TypeVar("Group", bound=Options)
Function = TypeVar("Function", bound=Callable[..., Any])


class WrongTypeError(OptionError, TypeError):
    """Python's own functions raise TypeError here, so callers may catch either."""


def refuse_unknown(function: Callable[..., Any], keywords: Iterable[str]) -> None:
    """Raise an error for the first keyword that a `spelled_out` function does not take."""
    parameters = inspect.signature(function).parameters
    known = [name for name, parameter in parameters.items() if parameter.default is not parameter.empty]
    for name in keywords:
        if name not in known:
            called = function.__qualname__.removesuffix(".__init__")
            suggestion = suggest_option(name, known)
            hint = f"; did you mean {suggestion}?" if suggestion else ""
            raise WrongTypeError(f"{called}() has no option {quoted(name)}{hint}")


def spelled_out(function: Function) -> Function:
    """For `**options: Unpack[...]`. An editor reads the annotation, but `help` and a notebook read this."""
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    (keywords,) = get_args(options.annotation)
    named += (
        inspect.Parameter(name, options.KEYWORD_ONLY, default=None, annotation=type)
        for name, type in keywords.__annotations__.items()
    )
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return function


def build(group: type[Group], keywords: Mapping[str, object], **settled: Any) -> Group:
    """The group's options among `keywords`. None stands for the default."""
    given = ((name, it) for name, it in group.declared().items() if keywords.get(name) is not None)
    return group(**{name: _converted(own, it.takes, keywords[name]) for name, (own, it) in given}, **settled)


def _converted(field: Field[Any], takes: Takes, value: Any) -> object:
    name, kinds = field.name, get_args(field.type) or (field.type,)
    if field.type == tuple[str, ...]:
        return tuple(_entries(name, takes, value))
    if name == "fit_from" and isinstance(value, Mapping):
        return StandIn.of("manifest", json.dumps(value, default=str).encode())
    value = plain(value)
    if bool in kinds:
        if not isinstance(value, bool):
            raise wrong(name, "True or False", value)
        return value
    if int in kinds and isinstance(value, int) and not isinstance(value, bool):
        return value
    if str not in kinds and int in kinds:
        raise wrong(name, "a whole number", value)
    if str not in kinds:
        return value
    if takes & (Takes.MAPPING | Takes.LIST) and is_collection(value):
        return ",".join(_entries(name, takes, value))
    return _text(name, takes, value)


def _entries(name: str, takes: Takes, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        if Takes.MAPPING not in takes:
            raise wrong(name, "text or a list", value)
        return [f"{key}={'null' if it is None else _text(name, takes, it)}" for key, it in value.items()]
    if isinstance(value, set | frozenset) and Takes.SET not in takes:
        raise wrong(name, "a list, since its order matters", value)
    entries = [_text(name, takes, it) for it in (value if is_collection(value) else [value])]
    return sorted(entries) if isinstance(value, set | frozenset) else entries


def _text(name: str, takes: Takes, value: Any) -> str:
    value = plain(value)
    if isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if Takes.TYPE in takes and not is_collection(value):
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
    raise wrong(name, "text or a whole number" if Takes.INTEGER in takes else "text", value)


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's own."""
    if type(value).__name__ == "datetime64":
        # In nanoseconds, it would become a bare number.
        return str(value)
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)


def wrong(name: str, wanted: str, value: object) -> WrongTypeError:
    shown = repr(value)[:60] if isinstance(value, str | numbers.Real) else type(value).__name__
    return WrongTypeError(f"{name} must be {wanted}, not {shown}")
