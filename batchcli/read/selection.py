"""Finds the columns that the options name, and gives each its role."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from batchcli.core.chunk import Column
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import listed, quoted
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions


@record
class Selection:
    features: tuple[str, ...]
    labels: tuple[str, ...]
    columns: tuple[str, ...]  # both, in the order of a shard's columns
    excluded: tuple[str, ...]


class ColumnFinder:
    def __init__(self, names: Sequence[str], noun: str = "column") -> None:
        self._names, self._noun = names, noun
        self._exact = set(names)
        self._loose: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            self._loose[_loosely(name)].append(name)

    def all(self, flag: str, lists: Sequence[str]) -> list[str]:
        """The columns in comma-separated lists. A name that itself holds a comma is taken whole."""
        wanted = [part for it in lists for part in ([it] if _loosely(it) in self._loose else it.split(","))]
        return list(dict.fromkeys(self.one(flag, name) for name in wanted))

    def has(self, wanted: str) -> bool:
        try:
            self.one("", wanted)
        except OptionError:
            return False
        return True

    def one(self, flag: str, wanted: str) -> str:
        """By exact name, else ignoring case and surrounding spaces, else by position."""
        if wanted in self._exact:
            return wanted
        if alike := self._loose.get(_loosely(wanted)):
            if len(alike) > 1:
                raise OptionError(
                    f"{flag}: {quoted(wanted)} could be any of {listed(alike)}; give the exact name"
                )
            return alike[0]
        count = len(self._names)
        if re.fullmatch(r"\s*-?[0-9]{1,18}\s*", wanted):
            if -count <= int(wanted) < count:
                return self._names[int(wanted)]
            raise OptionError(
                f"{flag}: there is no {self._noun} {int(wanted)}; positions run from 0 to {count - 1}"
            )
        nearest = [
            name
            for it in difflib.get_close_matches(_loosely(wanted), self._loose)
            for name in self._loose[it]
        ]
        hint = (
            f"did you mean {listed(nearest)}?"
            if nearest
            else f"the {self._noun}s are {listed(self._names, 10)}"
        )
        raise OptionError(f"{flag}: there is no {self._noun} {quoted(wanted)}; {hint}")


def find_column(columns: Sequence[Column], flag: str, wanted: str) -> Column:
    by_name = {column.name: column for column in columns}
    return by_name[ColumnFinder(list(by_name)).one(flag, wanted)]


def _loosely(name: str) -> str:
    return name.strip().casefold()


def forced_types(names: Sequence[str], options: InputOptions) -> dict[str, str]:
    """What --types says of these columns. A column that is not among them may be in another file."""
    finder = ColumnFinder(names)
    return {
        finder.one("--types", wanted): type for wanted, type in options.column_types() if finder.has(wanted)
    }


def select(
    names: Sequence[str], options: InputOptions, joined: Sequence[str] = (), hidden: Collection[str] = ()
) -> Selection:
    """`joined` are the labels that a labels file gave. `hidden` columns are features only if --features says so."""
    if not names:
        raise InputError("the input has no columns")
    finder = ColumnFinder(names)
    features = finder.all("--features", options.features)
    excluded = finder.all("--exclude", options.exclude)
    labels = [it for it in joined if it not in excluded] if joined else finder.all("--label", options.label)
    role_of: dict[str, str] = {}
    for flag, columns in (("--label", labels), ("--features", features), ("--exclude", excluded)):
        for name in columns:
            if role_of.setdefault(name, flag) != flag:
                raise OptionError(
                    f"column {quoted(name)} is in both {role_of[name]} and {flag}; keep it in one"
                )
    if features:
        return Selection(tuple(features), tuple(labels), (*features, *labels), tuple(excluded))
    role_of = dict.fromkeys(hidden, "key") | role_of
    kept = tuple(name for name in names if role_of.get(name, "--label") == "--label")
    if not kept:
        raise OptionError(
            "--exclude leaves no columns"
            if excluded
            else "no column is left but the keys; name some with --features"
        )
    return Selection(
        tuple(name for name in kept if name not in role_of), tuple(labels), kept, tuple(excluded)
    )
