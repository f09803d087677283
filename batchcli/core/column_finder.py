"""Finds the columns that users name."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from batchcli.core.column import Column
from batchcli.core.errors import OptionError
from batchcli.core.messages import listed, quoted

# By their option: one column's name, or comma-separated lists.
KeyNames = Mapping[str, str | Sequence[str]]


class ColumnFinder:
    def __init__(self, names: Sequence[str], noun: str = "column", unnumbered: Collection[str] = ()) -> None:
        """Those of the names that are `unnumbered` can't be found by position, and do not shift the others."""
        self._names = [name for name in names if name not in unnumbered] if unnumbered else names
        self._noun = noun
        self._exact = set(names)
        self._loose: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            self._loose[_loosely(name)].append(name)

    def all(self, option: str, lists: Sequence[str]) -> list[str]:
        """The columns in comma-separated lists. A name that itself holds a comma is taken whole."""
        return list(dict.fromkeys(self.one(option, name) for name in self.parts(lists)))

    def parts(self, wanted: str | Sequence[str]) -> list[str]:
        """The names as they were typed: of one column, or in such lists."""
        if isinstance(wanted, str):
            return [wanted]
        return [part for it in wanted for part in ([it] if _loosely(it) in self._loose else it.split(","))]

    def has(self, wanted: str) -> bool:
        try:
            self.one("", wanted)
        except OptionError:
            return False
        return True

    def one(self, option: str, wanted: str) -> str:
        """By exact name, else ignoring case and surrounding spaces, else by position."""
        if wanted in self._exact:
            return wanted
        if alike := self._loose.get(_loosely(wanted)):
            if len(alike) > 1:
                raise OptionError(
                    f"{option}: {quoted(wanted)} could be any of {listed(alike)}; give the exact name"
                )
            return alike[0]
        count = len(self._names)
        if re.fullmatch(r"\s*-?[0-9]{1,18}\s*", wanted):
            if -count <= int(wanted) < count:
                return self._names[int(wanted)]
            raise OptionError(
                f"{option}: there is no {self._noun} {int(wanted)}; positions run from 0 to {count - 1}"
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
        raise OptionError(f"{option}: there is no {self._noun} {quoted(wanted)}; {hint}")


def find_column(columns: Sequence[Column], option: str, wanted: str) -> Column:
    by_name = {column.name: column for column in columns}
    return by_name[ColumnFinder(list(by_name)).one(option, wanted)]


def _loosely(name: str) -> str:
    return name.strip().casefold()
