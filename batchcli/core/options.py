"""The checks that all option groups share."""

import re
from collections.abc import Collection
from dataclasses import fields

from batchcli.core.errors import OptionError
from batchcli.core.messages import quoted
from batchcli.core.urls import as_place, is_url, is_web, shown

_LARGEST_COUNT = 2**63 - 1


def check_range(flag: str, value: int | None, least: int, most: int = _LARGEST_COUNT) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise OptionError(f"{flag} must be a whole number, not {quoted(value)}")
    if value < least:
        raise OptionError(f"{flag} must be at least {least}, not {value}")
    if value > most:
        raise OptionError(f"{flag} must be at most {most}, not {value}")


def check_text(options: object) -> None:
    """Options also come from manifests, where a name may have been replaced by anything."""
    for field in fields(options):  # type: ignore[arg-type]
        value = getattr(options, field.name)
        texts = (
            value
            if field.type == tuple[str, ...]
            else [value]
            if field.type == str | None and value is not None
            else ()
        )
        if not isinstance(texts, tuple | list) or not all(isinstance(it, str) for it in texts):
            raise OptionError(f"{flag_of(field.name)} takes text, not {quoted(value)}")


def check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise OptionError(f"{flag} must be one of {', '.join(choices)}, not {quoted(value)}")


def items(lists: tuple[str, ...]) -> list[str]:
    """The entries of a flag that is comma-separated or repeated."""
    return [item for entries in lists for item in entries.split(",")]


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def settle_folder(options: object, name: str) -> None:
    """For a folder that is written to."""
    path, flag = as_place(getattr(options, name)), flag_of(name)
    object.__setattr__(options, name, path)
    if path and is_web(path):
        raise OptionError(
            f"{flag} can't be a web address; give a folder, or a URL such as s3://bucket/folder"
        )
    # fsspec would take it for a pattern when it removes files.
    if path and is_url(path) and re.search(r"[*?[]", shown(path)):
        raise OptionError(f"{flag}: a URL to write to can't hold *, ? or [")
