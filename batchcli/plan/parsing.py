"""Parses the values of --splits, --split-at, --gap, --step, --num-samples and --mix.

A parser that may refuse takes the option's name and its text.
"""

import re
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, flag_of, quoted
from batchcli.core.options import check_range, refuse

# By the number of splits.
DEFAULT_SPLIT_NAMES = {2: ("train", "test"), 3: ("train", "validation", "test")}
_MOST_SAMPLES = 2**40
_SPLIT_NAME = re.compile(r"[^\W_](?:[\w.-]{0,62}\w)?")
# Windows keeps some names for devices, and batchcli keeps some for shards.
_RESERVED_NAME = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)(?:\..*)?|batch-\d.*", re.IGNORECASE)
_SHARE = re.compile(r"([0-9]{0,18}\.[0-9]{0,30}|[0-9]{1,18}/[0-9]{1,18})|([0-9]{1,3}\.?[0-9]{0,30})%")
# Shares may miss 1 by this much, because 0.333 three times is meant as thirds.
_SLACK = Fraction(1, 1000)
_SECONDS_IN = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
# The average lengths, which are close enough to tell one step from two.
_SECONDS_IN_PERIOD = {"mo": 2_629_746, "q": 7_889_238, "y": 31_556_952}


class SplitSize(NamedTuple):
    name: str
    size: int | Fraction  # a row count, or a share of the rows that the counts leave


class TimeStep(NamedTuple):
    size: Fraction
    is_seconds: bool  # if not, the size is in the unit of a column of plain numbers


@lru_cache
def parse_splits(name: str, text: str) -> tuple[SplitSize, ...]:
    """Parse text such as train=.8,test=rest, or sizes without names."""
    sizes: dict[str, int | Fraction | None] = {}
    for entry in text.split(",") if "=" in text else _name_sizes(text):
        split, equals, size = map(str.strip, entry.partition("="))
        refuse(
            not equals, f"{flag_of(name)} takes NAME=SHARE,..., such as train=.8,test=.2, not {quoted(entry)}"
        )
        _check_split_name(split, sizes)
        sizes[split] = None if size == "rest" else _parse_split_size(split, size)
    rest = _share_left(list(sizes.values()))
    return tuple(SplitSize(split, rest if size is None else size) for split, size in sizes.items())


def _name_sizes(text: str) -> list[str]:
    """Return the entries NAME=SIZE for two or three sizes such as .8,.2 or 80/10/10. Other text stays as it is."""
    sizes = [size.strip() for size in text.split("," if "," in text else "/")]
    if len(sizes) not in DEFAULT_SPLIT_NAMES or not all(
        size == "rest" or _parse_count_or_share(size) for size in sizes
    ):
        return text.split(",")
    if "," not in text:
        sizes = [f"{size}%" if size.isdecimal() else size for size in sizes]
    return [f"{split}={size}" for split, size in zip(DEFAULT_SPLIT_NAMES[len(sizes)], sizes, strict=True)]


def parse_sample_size(name: str, value: int | str) -> int | Fraction:
    """Parse a count of rows, or a share of them such as 10%."""
    if isinstance(value, int):
        check_range(flag_of(name), value, 1, _MOST_SAMPLES)
        return value
    share = _parse_count_or_share(value.strip())
    if not isinstance(share, Fraction) or not 0 < share < 10 or ("%" not in value and share >= 1):
        raise OptionError(
            f"{flag_of(name)} takes a whole number, or a share such as 10%, not {quoted(value)}"
        )
    return share


def _parse_split_size(split: str, text: str) -> int | Fraction:
    size = _parse_count_or_share(text)
    if not size:
        raise OptionError(
            f"{flag('--splits')}: {split} needs a share above 0 (.2, 20%, 1/5), a row count or rest, "
            f"not {quoted(text)}"
        )
    return size


def _share_left(sizes: list[int | Fraction | None]) -> Fraction:
    """Return the share of a split whose size is None, for rest. Refuse shares that do not add up."""
    total = sum(size for size in sizes if isinstance(size, Fraction))
    problem = f"{flag('--splits')}: the shares add up to {float(total):g}"
    refuse(sizes.count(None) > 1, f"{flag('--splits')}: only one split can take the rest")
    if None in sizes:
        refuse(total >= 1, f"{problem}, and leave nothing for the rest")
    elif total:
        refuse(abs(total - 1) > _SLACK, f"{problem}, and must add up to 1; NAME=rest takes what is left")
    return Fraction(1 - total)


@lru_cache
def parse_split_names(name: str, text: str) -> tuple[str, ...]:
    """Parse --splits beside --split-at, where only the names count."""
    names: list[str] = []
    for entry in text.split(","):
        split = entry.partition("=")[0].strip()
        _check_split_name(split, names)
        names.append(split)
    return tuple(names)


def _check_split_name(split: str, earlier: Iterable[str]) -> None:
    refuse(
        not _SPLIT_NAME.fullmatch(split) or _RESERVED_NAME.fullmatch(split),
        f"{flag('--splits')}: {quoted(split)} is not safe as a folder name; use letters, digits, - and _",
    )
    refuse(
        split.casefold() in map(str.casefold, earlier),
        f"{flag('--splits')} names {quoted(split)} twice; some file systems ignore case",
    )


def _parse_count_or_share(text: str) -> int | Fraction | None:
    """Parse 100 as a count, and .2, 20% or 1/5 as a share. Return None for anything else."""
    if re.fullmatch("[0-9]{1,18}", text):
        return int(text)
    match = _SHARE.fullmatch(text)
    if not match or re.fullmatch(r"\.|.*/0+", text):
        return None
    fraction, percentage = match.groups()
    return Fraction(fraction) if fraction else Fraction(percentage) / 100


def parse_times(text: str) -> list[str]:
    """Split the times of --split-at at each comma, except for the one in a date such as Jan 9, 2015."""
    return [time.strip() for time in re.split(r"(?<![A-Za-z]{3} \d)(?<![A-Za-z]{3} \d\d),", text)]


@lru_cache
def parse_gap(name: str, text: str) -> int | Fraction:
    """Return a row count as an int, or a span such as 7d as a Fraction of seconds."""
    if match := re.fullmatch(rf"([0-9.]+) ?({'|'.join(_SECONDS_IN)})?", text.strip().lower()):
        amount = _parse_count_or_share(match[1])
        unit = match[2]
        if unit and amount is not None:
            return Fraction(amount * _SECONDS_IN[unit])
        if isinstance(amount, int):
            return amount
    raise OptionError(
        f"{flag_of(name)} takes a row count, or a span in {', '.join(_SECONDS_IN)}, such as 7d, not {quoted(text)}"
    )


@lru_cache
def parse_step(name: str, text: str) -> TimeStep:
    """Parse a span such as 1h, or a plain number."""
    seconds_in = _SECONDS_IN | _SECONDS_IN_PERIOD
    match = re.fullmatch(rf"([0-9.]+) ?({'|'.join(seconds_in)})?", text.strip().lower())
    amount = _parse_count_or_share(match[1]) if match else None
    if not (match and amount):
        raise OptionError(
            f"{flag_of(name)} takes a span in {', '.join(seconds_in)}, such as 1h, or a number if the times are "
            f"numbers, not {quoted(text)}"
        )
    return TimeStep(Fraction(amount * seconds_in.get(match[2], 1)), bool(match[2]))


@lru_cache
def parse_mix(name: str, text: str) -> tuple[Fraction, ...]:
    """Parse weights such as 3,1 into shares that add up to 1."""
    weights = []
    for entry in text.split(","):
        weight = _parse_count_or_share(entry.strip())
        if weight is None:
            raise OptionError(
                f"{flag_of(name)} takes a weight for each input, such as 3,1 or .7,.3, not {quoted(entry)}"
            )
        weights.append(Fraction(weight))
    total = sum(weights)
    refuse(total == 0, f"{flag_of(name)} needs a weight above 0")
    return tuple(weight / total for weight in weights)
