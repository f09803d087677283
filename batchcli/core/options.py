"""How an option is declared: once, as a field that holds its default, its flag's help and its limits.

The command makes its flags from these, the library its keywords, and the manifest its record. Each group of options
lives beside the table that gives its choices. `--help` loads them all, so none may import NumPy.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from enum import Flag, auto
from fractions import Fraction
from importlib import import_module
from typing import Any, ClassVar, Self

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, flag_of, quoted
from batchcli.core.notes import Reporter
from batchcli.core.paths import display_path, is_url, is_web, resolve_file_url
from batchcli.core.record import record

_LARGEST_COUNT = 2**63 - 1
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)

# Headings in the help, for options that serve another task than the rest of their group.
COLUMNS, CUTTING, HOLDING_OUT, EPOCHS = "Columns", "Cutting into batches", "Holdouts", "Epochs and ranks"
FEATURES, COMMAND = "Features for a model", "The command"


class Takes(Flag):
    """What a keyword takes besides text."""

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
    metavar: str | None  # None for a switch
    help: str
    short: str | None = None
    choices: Sequence[str] = ()
    least: int = 0
    most: int = _LARGEST_COUNT
    takes: Takes = Takes.TEXT
    is_path: bool = False
    needs_all_rows: bool = False  # so that --stream refuses it
    heading: str | None = None  # in the help. By default, its group's
    is_recorded: bool = True  # in the manifest, unless it is a Run option


def option(metavar: str | None, help: str, default: object = None, **settings: Any) -> Any:
    """The field's type does the rest: a tuple repeats, and a `bool | None` has a --no- form too."""
    return field(default=default, metadata={"option": Option(metavar, help, **settings)})


@dataclass(frozen=True)
class Options:
    """A group of options. Values also come from manifests, where any may have been replaced by anything."""

    heading: ClassVar[str]

    @classmethod
    def declared(cls) -> dict[str, tuple[Field[Any], Option]]:
        return {it.name: (it, it.metadata["option"]) for it in fields(cls) if it.metadata}

    def __post_init__(self) -> None:
        for name, (own, declared) in self.declared().items():
            value = getattr(self, name)
            if value is own.default:
                continue
            if own.type in (int, int | None):
                check_range(flag_of(name), value, declared.least, declared.most)
            elif declared.choices:
                check_choice(flag_of(name), value, declared.choices)
            elif own.type in (str | None, tuple[str, ...]):
                texts = [value] if own.type == str | None else value
                is_text = isinstance(texts, tuple | list) and all(isinstance(it, str) for it in texts)
                refuse(not is_text, f"{flag_of(name)} takes text, not {quoted(value)}")

    def is_given(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(type(self), name))

    def without_idle(self, idle: Iterable[str], where: str, reporter: Reporter) -> Self:
        """With these options, which can have no effect, back at their defaults."""
        given = list(filter(self.is_given, idle))
        for name in given:
            negation = "no_" if getattr(self, name) is False else ""
            reporter.note(f"{flag_of(negation + name)} has no effect {where}")
        return replace(self, **{name: getattr(type(self), name) for name in given})

    def check_streamable(self) -> None:
        for name, (_, declared) in self.declared().items():
            refuse_in_a_stream(declared.needs_all_rows and bool(getattr(self, name)), flag_of(name))


def refuse(is_wrong: object, message: str) -> None:
    if is_wrong:
        raise OptionError(message)


def refuse_in_a_stream(is_given: bool, option: str) -> None:
    refuse(is_given, f"{option} needs the whole input, and {flag('--stream')} makes one pass as rows arrive")


def items(lists: tuple[str, ...]) -> list[str]:
    """The entries of a flag that is comma-separated or repeated."""
    return [item for entries in lists for item in entries.split(",")]


def check_choice(option: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(choices)}, not {quoted(value)}")


def check_range(option: str, value: int | None, least: int, most: int = _LARGEST_COUNT) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise OptionError(f"{option} must be a whole number, not {quoted(value)}")
    if value < least:
        raise OptionError(f"{option} must be at least {least}, not {value}")
    if value > most:
        raise OptionError(f"{option} must be at most {most}, not {value}")


def size_in_bytes(option: str, value: str | int | None) -> int | None:
    if value is None:
        return None
    if not (size := _SIZE.fullmatch(str(value).strip())):
        raise OptionError(f"{option} takes a size such as 512MB or 4GiB, not {quoted(value)}")
    power = "kmgt".index(size[2].lower()) + 1 if size[2] else 0
    return int(Fraction(size[1]) * (1024 if size[3] else 1000) ** power)


def settle_place(options: object, name: str) -> None:
    """For a folder or a file that is written to."""
    path, option = resolve_file_url(getattr(options, name)), flag_of(name)
    object.__setattr__(options, name, path)
    if path and is_web(path):
        raise OptionError(
            f"{option} can't be a web address; give a path, or a URL such as s3://bucket/folder"
        )
    # fsspec would take it for a pattern when it removes files.
    if path and is_url(path) and re.search(r"[*?[]", display_path(path)):
        raise OptionError(f"{option}: a URL to write to can't hold *, ? or [")


def loaded(package: str, reference: str) -> Any:
    """What a line of a table names as `module:name`. It is imported only now, so that it slows no other run."""
    module, name = reference.split(":")
    return getattr(import_module(f"{package}.{module}"), name)
