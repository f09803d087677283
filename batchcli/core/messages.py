"""The wording of errors and notes.

A message names an option through `flag`, so that the command can show it as a flag and the library as a keyword.
"""

import re
from collections.abc import Iterable

_LONGEST_QUOTE = 60
# No path holds a NUL, and `quoted` escapes one, so users' text is never taken for an option.
_MARKED = re.compile("\0(-[^\0 ]+) ?([^\0]*)\0")
_SHORT = {"-b": "batch_size", "-o": "output", "-O": "output_file"}


def flag(typed: str, value: object = None) -> str:
    """An option in a message, as it is typed: `flag("--oversize drop")`, `flag("--seed", 7)`."""
    return f"\0{typed}\0" if value is None else f"\0{typed} {value}\0"


def flag_of(option: str, value: object = None) -> str:
    """`flag`, by the name of the option's field."""
    return flag("--" + option.replace("_", "-"), value)


def with_flags(message: str) -> str:
    return _MARKED.sub(lambda found: found[0][1:-1], message)


def with_keywords(message: str) -> str:
    return _MARKED.sub(lambda found: _keyword(*found.groups()), message)


def _keyword(typed: str, value: str) -> str:
    name = _SHORT.get(typed) or typed.removeprefix("--").replace("-", "_")
    if name.startswith("no_"):
        return f"{name.removeprefix('no_')}=False"
    if not value:
        return name
    is_literal = value.isdigit() or (value.isalpha() and value.isupper()) or value[0] in "'\""
    return f"{name}={value}" if is_literal else f'{name}="{value}"'


def quoted(value: object) -> str:
    """A user's name or value as part of a message: short, and with no live control characters."""
    text = str(value)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def listed(values: Iterable[object], most: int = 5) -> str:
    items = list(values)
    shown = ", ".join(map(quoted, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def reason(error: BaseException) -> str:
    """The cause given by the system or a library, on one line."""
    text = (
        error.strerror
        if isinstance(error, OSError) and error.strerror
        else getattr(error, "marked", str(error))
    )
    return text.strip().split("\n")[0].rstrip(".")[:200] or type(error).__name__


def in_bytes(size: int) -> str:
    """Rounded up, and written as --memory-limit takes it."""
    if size > 10**9:
        return f"{-(-size // 10**8) / 10:.1f}".removesuffix(".0") + "GB"
    return f"{-(-size // 10**6)}MB" if size > 10**6 else f"{-(-size // 10**3)}kB"


def missing_extra(purpose: str, package: str, extra: str) -> str:
    return f"{purpose} needs {package}: run pip install '.[{extra}]' in a clone of batchcli, or pip install {package}"
