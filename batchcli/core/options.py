"""How an option is declared: once, as a dataclass field that holds its default, its help and its limits.

The command makes its flags from these declarations, the library its keywords, and the manifest its record. Making a
group of options checks nothing: `commands/rules.py` checks a whole call at once. `--help` loads every group, so none
may import NumPy.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import Field, field, fields, replace
from enum import Flag, auto
from fractions import Fraction
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, ClassVar, Self

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag_of, quoted
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path, is_url, is_web, resolve_file_url
from batchcli.core.record import record

_LARGEST_COUNT = 2**63 - 1
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)

# Headings in the help, for options that serve another task than the rest of their group.
COLUMNS = "Columns"
CUTTING = "Cutting into batches"
HOLDING_OUT = "Holdouts"
EPOCHS = "Epochs and ranks"
FEATURES = "Features for a model"
TIME_SERIES = "Time series"
TOKENS = "Tokens for a language model"
LEAKS = "Leaks"
COMMAND = "The command"


class SeveralOptionsError(OptionError):
    """A call has more than one fault. The message has a line for each."""

    faults: Sequence[str] = ()


class Takes(Flag):
    """The kinds of Python value that a keyword accepts besides text."""

    TEXT = 0
    INTEGER = auto()  # mostly a column's position
    NUMBER = auto()
    SHARE = auto()  # a number that is written without an exponent
    BOOLEAN = auto()
    TYPE = auto()  # float, numpy.float32 and the like
    MAPPING = auto()
    LIST = auto()  # for an option that is one comma-separated text
    TIME = auto()  # a date, a datetime or a timedelta
    SET = auto()  # where order does not matter


@record
class Option:
    """What is declared about one option, besides its name, type and default."""

    metavar: str | None  # None for a switch
    help: str
    short: str | None = None
    choices: Sequence[str] = ()
    least: int = 0
    most: int = _LARGEST_COUNT
    # Takes the option's name and value, and raises OptionError if the value is malformed. A parser whose result is
    # needed again is wrapped in `lru_cache`, so that each value is parsed once.
    parse: Callable[[str, Any], object] | None = None
    takes: Takes = Takes.TEXT
    is_path: bool = False
    heading: str | None = None  # in the help; by default, the heading of its group
    is_recorded: bool = True  # in the manifest, which never records a Run option


def option(metavar: str | None, help: str, default: object = None, **settings: Any) -> Any:
    """Declare an option. A field of type `tuple` may be repeated, and a `bool | None` also gets a --no- flag."""
    return field(default=default, metadata={"option": Option(metavar, help, **settings)})


@record
class Options:
    """A group of options, with their values as they were typed."""

    heading: ClassVar[str]

    # Written once here, since `dataclass` takes a millisecond of each start to compile them for each group.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._list_values() == other._list_values()

    def __hash__(self) -> int:
        return hash(self._list_values())

    def _list_values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self) if field.compare)

    @classmethod
    @cache
    def declared(cls) -> dict[str, tuple[Field[Any], Option]]:
        """Return each option's field and declaration, by the option's name."""
        return {
            option_field.name: (option_field, option_field.metadata["option"])
            for option_field in fields(cls)
            if option_field.metadata
        }

    def is_given(self, name: str) -> bool:
        """Whether an option differs from its default."""
        return bool(getattr(self, name) != getattr(type(self), name))

    def reset(self, names: Iterable[str]) -> Self:
        """Return a copy with these options back at their defaults."""
        return replace(self, **{name: getattr(type(self), name) for name in names})

    def reset_idle(self, idle: Iterable[str], where: str, reporter: Reporter) -> Self:
        """Return a copy with the `idle` options back at their defaults, and note that they have no effect."""
        given_names = [name for name in idle if self.is_given(name)]
        for name in given_names:
            negation = "no_" if getattr(self, name) is False else ""
            reporter.note(f"{flag_of(negation + name)} has no effect {where}")
        return self.reset(given_names)

    def find_bad_values(self) -> dict[str, str]:
        """Return a message for each option whose value has the wrong type, is out of range or is malformed."""
        faults = {}
        for name, (option_field, declaration) in self.declared().items():
            value = getattr(self, name)
            if value is option_field.default or value == option_field.default == ():
                continue
            try:
                _check_type_and_range(option_field, declaration, value)
                self._parse(name, declaration)
            except OptionError as error:
                faults[name] = error.marked
        return faults

    def _parse(self, name: str, declaration: Option) -> None:
        if declaration.parse:
            declaration.parse(name, getattr(self, name))

    def check_values(self) -> Self:
        """Return this group, or raise OptionError if any value is bad. Combinations are not checked."""
        raise_faults(list(self.find_bad_values().values()))
        return self

    def _convert_file_urls(self, *names: str) -> None:
        """Replace a file:// URL in each of these options by its path. Only `__post_init__` may call this."""
        for name in names:
            place = getattr(self, name)
            if isinstance(place, str):
                object.__setattr__(self, name, resolve_file_url(place))


def _check_type_and_range(own: Field[Any], declaration: Option, value: Any) -> None:
    """Check a value against its field. A value that comes from a manifest may be of any type."""
    name = flag_of(own.name)
    refuse(value is None, f"{name} needs a value")
    if own.type in (int, int | None):
        check_range(name, value, declaration.least, declaration.most)
        return
    if declaration.choices:
        check_choice(name, value, declaration.choices)
        return
    if own.type == tuple[str, ...]:
        has_right_type = isinstance(value, tuple) and all(isinstance(entry, str) for entry in value)
    else:
        has_right_type = isinstance(value, own.type)  # type: ignore[arg-type]
    refuse(not has_right_type, f"{name} can't be {quoted(value)}")


def raise_faults(faults: Sequence[str]) -> None:
    """Raise one error that lists all the faults of a call, if there are any."""
    if len(faults) == 1:
        raise OptionError(faults[0])
    if faults:
        error = SeveralOptionsError("\n".join(faults))
        error.faults = faults
        raise error


def refuse(is_wrong: object, message: str) -> None:
    """Raise OptionError if `is_wrong` is true. A rule about a call's options belongs in `commands/rules.py`."""
    if is_wrong:
        raise OptionError(message)


def check_choice(option: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(choices)}, not {quoted(value)}")


def check_range(option: str, value: int | None, least: int, most: int = _LARGEST_COUNT) -> None:
    """Raise OptionError unless the value is None, or a whole number from `least` to `most`."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise OptionError(f"{option} must be a whole number, not {quoted(value)}")
    if value < least:
        raise OptionError(f"{option} must be at least {least}, not {value}")
    if value > most:
        raise OptionError(f"{option} must be at most {most}, not {value}")


def check_column_name(name: str, column: str) -> None:
    """Refuse a name that a new column can't have."""
    refuse(
        not (column.strip() and column.isprintable()), f"{flag_of(name)} needs a name, not {quoted(column)}"
    )


def check_writable_place(name: str, path: str) -> None:
    """Refuse a URL that files can't be written to."""
    refuse(
        is_web(path),
        f"{flag_of(name)} can't be a web address; give a path, or a URL such as s3://bucket/folder",
    )
    # fsspec would take such a URL for a pattern when it removes files.
    has_wildcard = is_url(path) and re.search(r"[*?[]", display_path(path))
    refuse(has_wildcard, f"{flag_of(name)}: a URL to write to can't hold *, ? or [")


def split_commas(lists: Iterable[str]) -> list[str]:
    """Return the entries of a flag that is comma-separated, repeated, or both."""
    return [entry for entries in lists for entry in entries.split(",")]


@lru_cache
def parse_size(name: str, value: str | int) -> int:
    """Return the bytes in a size such as 512MB or 4GiB."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise OptionError(f"{flag_of(name)} takes a size such as 512MB or 4GiB, not {quoted(value)}")
    number, prefix, binary_mark = match.groups()
    base = 1024 if binary_mark else 1000
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * base**power)


def load_reference(package: str, reference: str) -> Any:
    """Import what a table names as `module:name` within `package`. Runs that do not use it never import it."""
    module, name = reference.split(":")
    return getattr(import_module(f"{package}.{module}"), name)
