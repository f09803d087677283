"""The text of --splits, and of the other options that size what is chosen."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted

_NAME = re.compile(r"[^\W_](?:[\w.-]{0,62}\w)?")
# Windows keeps some names for devices, and we keep some for shards.
_RESERVED = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)(?:\..*)?|batch-\d.*", re.IGNORECASE)
_SHARE = re.compile(r"([0-9]{0,18}\.[0-9]{0,30}|[0-9]{1,18}/[0-9]{1,18})|([0-9]{1,3}\.?[0-9]{0,30})%")
# 0.333 three times is meant as thirds.
_SLACK = Fraction(1, 1000)
NAMES_BY_CUTS = {1: ["train", "test"], 2: ["train", "validation", "test"]}
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True)
class SplitSize:
    name: str
    size: int | Fraction  # a row count, or a share of the rows that the counts leave


def parse_splits(text: str) -> list[SplitSize]:
    sizes: dict[str, int | Fraction | None] = {}
    for entry in text.split(","):
        name, equals, size = (it.strip() for it in entry.partition("="))
        if not equals:
            raise OptionError(
                f"{flag('--splits')} takes NAME=SHARE,..., such as train=.8,test=.2, not {quoted(entry)}"
            )
        _check_name(name, sizes)
        sizes[name] = _size(name, size)
    rest = [name for name, size in sizes.items() if size is None]
    total = sum(size for size in sizes.values() if isinstance(size, Fraction))
    if len(rest) > 1:
        raise OptionError(f"{flag('--splits')}: only one split can take the rest")
    if total >= 1 if rest else total and abs(total - 1) > _SLACK:
        wanted = "leave nothing for the rest" if rest else "must add up to 1; NAME=rest takes what is left"
        raise OptionError(f"{flag('--splits')}: the shares add up to {float(total):g}, and {wanted}")
    return [SplitSize(name, Fraction(1 - total) if size is None else size) for name, size in sizes.items()]


def parse_names(splits: str) -> list[str]:
    names = list[str]()
    for entry in splits.split(","):
        _check_name(name := entry.partition("=")[0].strip(), names)
        names.append(name)
    return names


def _check_name(name: str, earlier: Iterable[str]) -> None:
    if not _NAME.fullmatch(name) or _RESERVED.fullmatch(name):
        raise OptionError(
            f"{flag('--splits')}: {quoted(name)} is not safe as a folder name; use letters, digits, - and _"
        )
    if name.casefold() in map(str.casefold, earlier):
        raise OptionError(f"{flag('--splits')} names {quoted(name)} twice; some file systems ignore case")


def _size(name: str, text: str) -> int | Fraction | None:
    if text == "rest":
        return None
    if not (size := _count_or_share(text)):
        raise OptionError(
            f"{flag('--splits')}: {name} needs a share above 0 (.2, 20%, 1/5), a row count or rest, not {quoted(text)}"
        )
    return size


def _count_or_share(text: str) -> int | Fraction | None:
    if re.fullmatch("[0-9]{1,18}", text):
        return int(text)
    if (share := _SHARE.fullmatch(text)) and not re.fullmatch(r"\.|.*/0+", text):
        return Fraction(share[1]) if share[1] else Fraction(share[2]) / 100
    return None


def parse_gap(text: str) -> int | Fraction:
    """A row count, or a span in seconds."""
    found = re.fullmatch(rf"([0-9.]+) ?({'|'.join(_SECONDS)})?", text.strip().lower())
    size = _count_or_share(found[1]) if found else None
    if not found or size is None or not (found[2] or isinstance(size, int)):
        raise OptionError(
            f"{flag('--gap')} takes a row count, or a span in {', '.join(_SECONDS)}, such as 7d, not {quoted(text)}"
        )
    return Fraction(size * _SECONDS[found[2]]) if found[2] else size


def parse_weights(text: str) -> list[Fraction]:
    """Those of --mix, as shares."""
    weights = []
    for entry in text.split(","):
        if (weight := _count_or_share(entry.strip())) is None:
            raise OptionError(
                f"{flag('--mix')} takes a weight for each input, such as 3,1 or .7,.3, not {quoted(entry)}"
            )
        weights.append(Fraction(weight))
    if not (total := sum(weights)):
        raise OptionError(f"{flag('--mix')} needs a weight above 0")
    return [it / total for it in weights]
