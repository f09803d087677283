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
    """An unknown keyword, or a value of the wrong type. It is also a TypeError, as Python's own functions raise."""


def refuse_unknown_keywords(function: Callable[..., Any], keywords: Iterable[str]) -> None:
    """Raise an error for the first keyword that is not in the signature which `list_keywords` gave a function."""
    parameters = inspect.signature(function).parameters
    known = [name for name, parameter in parameters.items() if parameter.default is not parameter.empty]
    for name in keywords:
        if name not in known:
            called = function.__qualname__.removesuffix(".__init__")
            suggestion = suggest_option(name, known)
            hint = f"; did you mean {suggestion}?" if suggestion else ""
            raise WrongTypeError(f"{called}() has no option {quoted(name)}{hint}")


def list_keywords(function: Function) -> Function:
    """Replace `**options: Unpack[Keywords]` in a function's signature by a parameter for each keyword.

    An editor reads the annotation, but `help` and notebooks read the signature.
    """
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    (keywords,) = get_args(options.annotation)
    for name, annotation in keywords.__annotations__.items():
        parameters.append(inspect.Parameter(name, options.KEYWORD_ONLY, default=None, annotation=annotation))
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def build_options(group: type[Group], keywords: Mapping[str, object], **ready: Any) -> Group:
    """Make a group of options from the keywords that belong to it. A keyword that is None gets its default.

    The values in `ready` are passed to the group as they are.
    """
    values = {
        name: _convert_value(field, option.takes, keywords[name])
        for name, (field, option) in group.declared().items()
        if keywords.get(name) is not None
    }
    return group(**values, **ready)


def _convert_value(field: Field[Any], takes: Takes, value: Any) -> object:
    """Return a keyword's value as the command line would have given it to this field."""
    name = field.name
    if field.type == tuple[str, ...]:
        return tuple(_spell_entries(name, takes, value))
    if name == "fit_from" and isinstance(value, Mapping):
        return StandIn.of("manifest", json.dumps(value, default=str).encode())
    value = unwrap_scalar(value)
    field_types = get_args(field.type) or (field.type,)
    if bool in field_types:
        if not isinstance(value, bool):
            raise wrong_type_error(name, "True or False", value)
        return value
    if int in field_types and isinstance(value, int) and not isinstance(value, bool):
        return value
    if str in field_types:
        if takes & (Takes.MAPPING | Takes.LIST) and is_collection(value):
            return ",".join(_spell_entries(name, takes, value))
        return _spell_value(name, takes, value)
    if int in field_types:
        raise wrong_type_error(name, "a whole number", value)
    return value


def _spell_entries(name: str, takes: Takes, value: Any) -> list[str]:
    """Return the text of each item of a collection, or of a single value. A dict's items become KEY=VALUE."""
    if isinstance(value, Mapping):
        if Takes.MAPPING not in takes:
            raise wrong_type_error(name, "text or a list", value)
        return [
            f"{key}={'null' if item is None else _spell_value(name, takes, item)}"
            for key, item in value.items()
        ]
    is_set = isinstance(value, set | frozenset)
    if is_set and Takes.SET not in takes:
        raise wrong_type_error(name, "a list, since its order matters", value)
    items = value if is_collection(value) else [value]
    entries = [_spell_value(name, takes, item) for item in items]
    return sorted(entries) if is_set else entries


def _spell_value(name: str, takes: Takes, value: Any) -> str:
    """Return one value as it would be typed on the command line, if the option takes such a value."""
    value = unwrap_scalar(value)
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
    takes_this_number = isinstance(value, int) if Takes.INTEGER in takes else Takes.NUMBER in takes
    if takes_this_number and isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(value)
    raise wrong_type_error(name, "text or a whole number" if Takes.INTEGER in takes else "text", value)


def unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to a Python value. Any other value is returned as it is."""
    if type(value).__name__ == "datetime64":
        # `item` would turn a time in nanoseconds into a bare number.
        return str(value)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return value.item()
    return value


def is_collection(value: object) -> bool:
    """Whether a value can be iterated, and is neither text nor a path."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)


def wrong_type_error(name: str, wanted: str, value: object) -> WrongTypeError:
    """Make the error that says "`name` must be `wanted`", and what was given instead."""
    shown = repr(value)[:60] if isinstance(value, str | numbers.Real) else type(value).__name__
    return WrongTypeError(f"{name} must be {wanted}, not {shown}")
