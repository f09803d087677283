"""The text of --splits."""

import re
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
        if not _NAME.fullmatch(name) or _RESERVED.fullmatch(name):
            raise OptionError(
                f"{flag('--splits')}: {quoted(name)} is not safe as a folder name; use letters, digits, - and _"
            )
        if name.casefold() in map(str.casefold, sizes):
            raise OptionError(f"{flag('--splits')} names {quoted(name)} twice; some file systems ignore case")
        sizes[name] = _size(name, size)
    rest = [name for name, size in sizes.items() if size is None]
    total = sum(size for size in sizes.values() if isinstance(size, Fraction))
    if len(rest) > 1:
        raise OptionError(f"{flag('--splits')}: only one split can take the rest")
    if total >= 1 if rest else total and abs(total - 1) > _SLACK:
        wanted = "leave nothing for the rest" if rest else "must add up to 1; NAME=rest takes what is left"
        raise OptionError(f"{flag('--splits')}: the shares add up to {float(total):g}, and {wanted}")
    return [SplitSize(name, Fraction(1 - total) if size is None else size) for name, size in sizes.items()]


def _size(name: str, text: str) -> int | Fraction | None:
    if text == "rest":
        return None
    size: int | Fraction = 0
    if re.fullmatch("[0-9]{1,18}", text):
        size = int(text)
    elif (share := _SHARE.fullmatch(text)) and not re.fullmatch(r"\.|.*/0+", text):
        size = Fraction(share[1]) if share[1] else Fraction(share[2]) / 100
    if not size:
        raise OptionError(
            f"{flag('--splits')}: {name} needs a share above 0 (.2, 20%, 1/5), a row count or rest, not {quoted(text)}"
        )
    return size
