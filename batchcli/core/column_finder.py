"""Finds the columns that users name."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from batchcli.core.column import Column
from batchcli.core.errors import OptionError
from batchcli.core.messages import listed, quoted
from batchcli.core.spelling import find_close_matches

# The columns that each option names: one name as a str, or a sequence of comma-separated lists.
KeyNames = Mapping[str, str | Sequence[str]]

_MOST_LISTED = 10


class ColumnFinder:
    """Finds a column by its exact name, else ignoring case and surrounding spaces, else by its position."""

    def __init__(self, names: Sequence[str], noun: str = "column", unnumbered: Collection[str] = ()) -> None:
        """Names that are `unnumbered` can't be found by position, and do not shift the positions of the others."""
        self._numbered = [name for name in names if name not in unnumbered] if unnumbered else names
        self._noun = noun
        self._exact = dict.fromkeys(names)
        self._by_loose_name: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_loose_name[_loosen(name)].append(name)

    def all(self, option: str, lists: Sequence[str]) -> list[str]:
        """Return the exact names of the columns in comma-separated lists, each once. An error names `option`."""
        return list(dict.fromkeys(self.one(option, name) for name in self.parts(lists)))

    def parts(self, wanted: str | Sequence[str]) -> list[str]:
        """Split comma-separated lists into names as they were typed. A name that holds a comma is taken whole."""
        if isinstance(wanted, str):
            return [wanted]
        names = []
        for entry in wanted:
            names += [entry] if _loosen(entry) in self._by_loose_name else entry.split(",")
        return names

    def has(self, wanted: str) -> bool:
        """Whether `wanted` identifies exactly one column."""
        return len(self._match(wanted)) == 1

    def one(self, option: str, wanted: str) -> str:
        """Return the exact name of the column that `wanted` identifies. An error names `option`."""
        matches = self._match(wanted)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise OptionError(
                f"{option}: {quoted(wanted)} could be any of {listed(matches)}; give the exact name"
            )
        noun = self._noun
        if _is_position(wanted):
            last = len(self._numbered) - 1
            raise OptionError(f"{option}: there is no {noun} {int(wanted)}; positions run from 0 to {last}")
        if close := find_close_matches(wanted, self._exact):
            hint = f"did you mean {' or '.join(map(quoted, close[:3]))}?"
        else:
            hint = f"the {noun}s are {listed(self._numbered, _MOST_LISTED)}"
        raise OptionError(f"{option}: there is no {noun} {quoted(wanted)}; {hint}")

    def _match(self, wanted: str) -> list[str]:
        """Return the columns that `wanted` could mean, by the first of the three ways that finds any."""
        if wanted in self._exact:
            return [wanted]
        if alike := self._by_loose_name.get(_loosen(wanted)):
            return alike
        count = len(self._numbered)
        return [self._numbered[int(wanted)]] if _is_position(wanted) and -count <= int(wanted) < count else []


def find_column(columns: Sequence[Column], option: str, wanted: str) -> Column:
    """Return the column that `wanted` identifies. An error names `option`."""
    by_name = {column.name: column for column in columns}
    return by_name[ColumnFinder(list(by_name)).one(option, wanted)]


def _loosen(name: str) -> str:
    return name.strip().casefold()


def _is_position(wanted: str) -> bool:
    return bool(re.fullmatch(r"\s*-?[0-9]{1,18}\s*", wanted))
