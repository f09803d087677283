"""The rules that name the files of a run: the pattern of --output-file, and the levels of a shard folder.

A partition's value is spelled with Hive's escapes, and a few more that its readers undo too.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from string import Formatter

from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted
from batchcli.core.plan import Partitions, Plan, Schedule

ALL_BATCHES = 2**62
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
LONGEST_NAME = 255
# Windows drops a point or a space at the end.
_UNSAFE = r"""[\0-\x1f\x7f"#%'*/:=?\\{\[\]^<>|]|[. ]\Z"""
# Hidden from readers, taken for an option, or a device on Windows.
_UNSAFE_START = r"^[._~-]|^(?=(?i:con|prn|aux|nul|com[0-9]|lpt[0-9])(?:\.|\Z))."
# DuckDB reads this word as a null.
_NULL_WORD = r"^(?=(?i:null)\Z)."


class Naming(ABC):
    """Says which batches share a file, and gives that file its path. A file is known by the plan of its batches."""

    fields: Collection[str]  # those of split, epoch, rank, partition and batch that tell two files apart
    batches_per_file: int

    @abstractmethod
    def path_of(self, file: Plan) -> str: ...

    def fields_of(self, file: Plan) -> dict[str, str]:
        """Return the values that a pattern's fields have for this file, other than {partition}."""
        return {}

    def identify(self, batches: Plan) -> Hashable:
        """Return what is the same for all batches that belong in one file."""
        values = {
            "split": batches.split,
            "epoch": batches.epoch,
            "rank": batches.rank,
            "partition": batches.partition,
            "batch": batches.first // self.batches_per_file,
        }
        return tuple(value for field, value in values.items() if field in self.fields)


class PatternNaming(Naming):
    """Fills in the fields of --output-file."""

    def __init__(self, pattern: str, schedule: Schedule) -> None:
        # The pattern's stretches of plain text, each with the field that follows it.
        self._parts = [(literal, field) for literal, field, *_ in Formatter().parse(pattern)]
        self.fields = {field for _, field in self._parts if field}
        self.batches_per_file = 1 if "batch" in self.fields else ALL_BATCHES
        self._epochs = schedule.epochs.stop
        self._ranks = schedule.ranks or 1
        # How each partition is spelled, by the position among the parts of each {partition}.
        self._partition_words: dict[int, Sequence[str]] = {}
        text_before = ""
        for position, (literal, field) in enumerate(self._parts):
            text_before += literal
            if field == "partition" and schedule.partitions:
                self._partition_words[position] = _spell_as_words(schedule.partitions, text_before)
            text_before += field or ""

    def fields_of(self, file: Plan) -> dict[str, str]:
        values = {
            "split": str(file.split),
            "epoch": _pad_number(file.epoch, self._epochs, 1),
            "rank": _pad_number(file.rank or 0, self._ranks, 1),
            "batch": _pad_number(file.first, file.total_batches, 6),
        }
        return {field: value for field, value in values.items() if field in self.fields}

    def path_of(self, file: Plan) -> str:
        values = self.fields_of(file)
        path = ""
        for position, (literal, field) in enumerate(self._parts):
            path += literal
            if field == "partition":
                path += self._partition_words[position][file.partition or 0]
            elif field:
                path += values[field]
        return path


class FolderNaming(Naming):
    """Names a shard [SPLIT/][epoch-000/][rank-000/][COL=VALUE/]batch-000000.EXTENSION."""

    fields = ("split", "epoch", "rank", "partition", "batch")

    def __init__(self, extension: str, batches_per_shard: int, schedule: Schedule) -> None:
        self.batches_per_file = batches_per_shard
        self._extension = extension
        self._epochs = schedule.epochs.stop if schedule.names_epochs else None
        self._ranks = schedule.ranks or 1
        self._partition_levels = _spell_as_levels(schedule.partitions) if schedule.partitions else []

    def path_of(self, file: Plan) -> str:
        levels = [] if file.split is None else [file.split]
        if self._epochs:
            levels.append(f"epoch-{_pad_number(file.epoch, self._epochs, 3)}")
        if file.rank is not None:
            levels.append(f"rank-{_pad_number(file.rank, self._ranks, 3)}")
        if file.partition is not None:
            levels.append(self._partition_levels[file.partition])
        name = f"batch-{_pad_number(file.first, file.total_batches, 6)}{self._extension}"
        return "/".join([*levels, name])


def _pad_number(number: int, count: int, least_digits: int) -> str:
    """Add zeros until all numbers below `count` have one length, so that they sort as text in their order."""
    return str(number).zfill(max(least_digits, len(str(max(count - 1, 0)))))


def _spell_as_levels(partitions: Partitions) -> list[str]:
    """Return the path COL=VALUE/... of each partition."""
    keys = [_escape(column, _UNSAFE_START) for column in partitions.columns]
    paths = []
    for names, values in zip(_name_values(partitions, _NULL_WORD), partitions.values, strict=True):
        levels = [f"{key}={name}" for key, name in zip(keys, names, strict=True)]
        for level, column, value in zip(levels, partitions.columns, values, strict=True):
            if len(level.encode()) > LONGEST_NAME:
                raise _unnameable(
                    column, value, f"makes a name longer than the limit of {LONGEST_NAME} bytes"
                )
        paths.append("/".join(levels))
    return paths


def _spell_as_words(partitions: Partitions, text_before: str) -> list[str]:
    """Return what stands for each partition in a pattern of --output-file, where `text_before` precedes the field."""
    # A leading sign such as a minus is escaped, except after COL=, where readers must still see a number.
    pattern_to_escape = _NULL_WORD if text_before.endswith("=") else _UNSAFE_START
    if len(partitions.columns) > 1:
        pattern_to_escape += "|,"
    words = [",".join(names) for names in _name_values(partitions, pattern_to_escape)]
    if text_before and not text_before.endswith("/"):
        return words
    # At the start of a name, Hive's word for a null would hide the file from readers.
    return [re.sub("^_", "%5F", word) for word in words]


def fold_name(name: str) -> str:
    """Return the form that is the same for names which some disk takes for one."""
    return unicodedata.normalize("NFD", name).casefold()


def _name_values(partitions: Partitions, unsafe: str) -> list[list[str]]:
    """Return the name of each value of each partition. `unsafe` matches more characters to escape."""
    by_column = [
        _name_distinctly(column, list(dict.fromkeys(values)), unsafe)
        for column, *values in zip(partitions.columns, *partitions.values, strict=True)
    ]
    return [
        [names[value] for names, value in zip(by_column, values, strict=True)] for values in partitions.values
    ]


def _name_distinctly(column: str, values: Sequence[str | None], unsafe: str) -> dict[str | None, str]:
    """Name one column's values, so that no two names are one on a disk that ignores case or normalization."""
    for value in ("", HIVE_NULL):
        if value in values:
            raise _unnameable(column, value, "would be read back from a name as a missing value")
    names = {value: HIVE_NULL if value is None else _escape(value, unsafe) for value in values}
    for lookalikes in _find_lookalikes(names):
        names |= {value: _escape(value, f"{unsafe}|[A-Z]") for value in lookalikes if value}
    # Spark garbles an escape beyond ASCII, so the plainest value of a group keeps its name, and the others escape
    # only what folding changes. If that is not enough, they escape everything.
    for is_last_resort in (False, True):
        for lookalikes in _find_lookalikes(names):
            for value in sorted(filter(None, lookalikes), key=_rank_by_plainness)[1:]:
                letters_to_escape = {letter for letter in value if not letter.isascii()}
                if not is_last_resort:
                    letters_to_escape = {
                        letter for letter in letters_to_escape if fold_name(letter) != letter
                    }
                names[value] = _escape(value, f"{unsafe}|[A-Z{''.join(letters_to_escape)}]")
    return names


def _find_lookalikes(names: dict[str | None, str]) -> list[list[str | None]]:
    """Return the groups of values whose names are one on some disk."""
    groups = defaultdict[str, list[str | None]](list)
    for value, name in names.items():
        groups[fold_name(name)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _rank_by_plainness(value: str) -> tuple[bool, int, int, str]:
    return not value.isascii(), sum(map(str.isupper, value)), len(value), value


def _escape(value: str, unsafe: str) -> str:
    def percent_encode(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode())

    return re.sub(f"{_UNSAFE}|{unsafe}", percent_encode, value)


def _unnameable(column: str, value: str | None, why: str) -> OutputError:
    numbered_files = flag("-O", "'{batch}.parquet'")
    return OutputError(
        f"{flag('--partition-by')}: in column {quoted(column)}, {quoted(value)} {why}",
        f"{numbered_files} numbers the partitions instead, and keeps the column in the files",
    )
