"""Partition values as the names of folders and files. Hive's escapes, and a few more that its readers undo too."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, quoted
from batchcli.core.plan import Partitions

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
LONGEST_NAME = 255
# Windows drops a point or a space at the end.
_UNSAFE = r"""[\0-\x1f\x7f"#%'*/:=?\\{\[\]^<>|]|[. ]\Z"""
# Hidden from readers, taken for an option, or a device on Windows.
_UNSAFE_START = r"^[._~-]|^(?=(?i:con|prn|aux|nul|com[0-9]|lpt[0-9])(?:\.|\Z))."
# DuckDB reads this word as a null.
_NULL_WORD = r"^(?=(?i:null)\Z)."


def folder_levels(partitions: Partitions) -> list[str]:
    """COL=VALUE/... for each partition."""
    keys = [_escaped(it, _UNSAFE_START) for it in partitions.columns]
    found = [list(map("=".join, zip(keys, it, strict=True))) for it in _names(partitions, _NULL_WORD)]
    for own, values in zip(found, partitions.values, strict=True):
        for level, column, value in zip(own, partitions.columns, values, strict=True):
            if len(level.encode()) > LONGEST_NAME:
                raise _refusal(column, value, f"makes a name longer than the limit of {LONGEST_NAME} bytes")
    return list(map("/".join, found))


def file_words(partitions: Partitions, pattern: str) -> list[str]:
    """What stands for each partition in this pattern of --output-file."""
    also = _UNSAFE_START + ("|," if partitions.columns[1:] else "")
    words = list(map(",".join, _names(partitions, also)))
    # After COL=, a null must be Hive's very word. At the start of a name, that would hide the file from readers.
    return [re.sub("^_", "%5F", it) for it in words] if "/{partition}" in f"/{pattern}" else words


def folded(name: str) -> str:
    """The same for names that some disk takes for one."""
    return unicodedata.normalize("NFD", name).casefold()


def _names(partitions: Partitions, also: str) -> list[list[str]]:
    by_column = [
        _distinct(column, list(dict.fromkeys(values)), also)
        for column, *values in zip(partitions.columns, *partitions.values, strict=True)
    ]
    return [[own[it] for own, it in zip(by_column, values, strict=True)] for values in partitions.values]


def _distinct(column: str, values: Sequence[str | None], also: str) -> dict[str | None, str]:
    """Beside `a`, `A` is escaped. Spark can't undo an escape beyond ASCII, so `É` beside `é` is refused."""
    for lost in (it for it in values if it in ("", HIVE_NULL)):
        raise _refusal(column, lost, "would be read back as a missing value")
    names = {it: HIVE_NULL if it is None else _escaped(it, also) for it in values}
    times = Counter(map(folded, names.values()))
    names |= {
        it: _escaped(it, f"{also}|[A-Z]") for it, name in names.items() if it and times[folded(name)] > 1
    }
    owners: dict[str, str | None] = {}
    for value, name in names.items():
        if (other := owners.setdefault(folded(name), value)) != value:
            raise _refusal(column, value, f"would share its name with {quoted(other)} on some disks")
    return names


def _escaped(value: str, also: str) -> str:
    return re.sub(f"{_UNSAFE}|{also}", lambda it: f"%{ord(it[0]):02X}", value)


def _refusal(column: str, value: str | None, why: str) -> OutputError:
    return OutputError(f"{flag('--partition-by')}: in column {quoted(column)}, {quoted(value)} {why}")
