"""A cheaper `dataclass`. Defining dataclasses is a large part of a short run, and these take a quarter of the time."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

Class = TypeVar("Class")


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(cls: type[Class]) -> type[Class]:
    """Make a dataclass that compares by identity, and that only mypy treats as frozen. Use `dataclass` for values."""
    # Without a docstring, `dataclass` would make one from the signature.
    cls.__doc__ = cls.__doc__ or cls.__name__
    return dataclass(cls, eq=False, repr=False, match_args=False)
