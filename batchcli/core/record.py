"""Plain data classes that cost a quarter as much to define, since defining them is a large part of a short run."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

Class = TypeVar("Class")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(cls: type[Class]) -> type[Class]:
    """A dataclass that only mypy holds frozen, and that compares by identity. Use `dataclass` for values."""
    # Without a docstring, `dataclass` would make one from the signature.
    cls.__doc__ = cls.__doc__ or cls.__name__
    return dataclass(cls, eq=False, repr=False, match_args=False)
