"""The wording of errors and notes.

A message names an option through `flag`, so that the command can show it as a flag and the library as a keyword.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence

_LONGEST_QUOTE = 60
# No path holds a NUL, and `quoted` escapes one, so users' text is never taken for an option.
_MARKED = re.compile("\0(-[^\0 ]+) ?([^\0]*)\0")
# A value that a shell would take apart, such as a column name with a space, unless it is in quotes already.
_NEEDS_QUOTES = re.compile(r"""(?!['"]).*[ ()$&;|`]""")
_SHORT = {"-b": "batch_size", "-o": "output", "-O": "output_file"}


def flag(typed: str, value: object = None) -> str:
    """Mark an option for a message, spelled as it is typed: `flag("--oversize drop")`, `flag("--seed", 7)`."""
    if value is None:
        return f"\0{typed}\0"
    word = str(value)
    return f"\0{typed} {shlex.quote(word) if _NEEDS_QUOTES.match(word) else word}\0"


def flag_of(option: str, value: object = None) -> str:
    """Mark an option for a message, given the name of its field: `flag_of("batch_size")`."""
    return flag("--" + option.replace("_", "-"), value)


def with_flags(message: str) -> str:
    """Return the message with each marked option shown as a command-line flag."""
    return _MARKED.sub(lambda found: found[0][1:-1], message)


def with_keywords(message: str) -> str:
    """Return the message with each marked option shown as a Python keyword."""
    return _MARKED.sub(lambda found: _as_keyword(*found.groups()), message)


def options_in(message: str) -> list[str]:
    """Return the field names of the options that a message mentions."""
    return [_field_name(typed) for typed, _ in _MARKED.findall(message)]


def _field_name(typed: str) -> str:
    return _SHORT.get(typed) or typed.removeprefix("--").replace("-", "_")


def _as_keyword(typed: str, value: str) -> str:
    """Respell a flag and its value, so that `--oversize drop` becomes `oversize="drop"`."""
    name = _field_name(typed)
    if name.startswith("no_"):
        return f"{name.removeprefix('no_')}=False"
    if not value:
        return name
    is_literal = value.isdigit() or (value.isalpha() and value.isupper()) or value[0] in "'\""
    return f"{name}={value}" if is_literal else f'{name}="{value}"'


def quoted(value: object) -> str:
    """Return a user's name or value for a message: in quotes, shortened, and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def listed(values: Iterable[object], most: int = 5) -> str:
    """Return the first `most` values, quoted and separated by commas, and a count of the rest."""
    items = list(values)
    shown = ", ".join(map(quoted, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def listed_lazily(codes: Sequence[int], name_of: Callable[[int], object], most: int = 5) -> str:
    """Do what `listed` does for the names of some codes, but look up only the names that are shown."""
    return listed([*map(name_of, codes[:most]), *codes[most:]], most)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, as in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def reason(error: BaseException) -> str:
    """Return the cause that the system or a library gave for an error, as one short line."""
    if isinstance(error, OSError) and error.strerror:
        message = error.strerror
    else:
        message = getattr(error, "marked", str(error))
    first_line = message.strip().split("\n")[0]
    return first_line.rstrip(".")[:200] or type(error).__name__


def format_bytes(size: int) -> str:
    """Write a size as --memory-limit takes it, rounded up: 512MB, 1.5GB."""
    if size > 10**9:
        tenths = -(-size // 10**8)
        return f"{tenths / 10:.1f}".removesuffix(".0") + "GB"
    if size > 10**6:
        return f"{-(-size // 10**6)}MB"
    return f"{-(-size // 10**3)}kB"


def missing_extra(purpose: str, package: str, extra: str) -> str:
    """Return the message for a feature whose optional package is not installed."""
    return f"{purpose} needs {package}: run pip install '.[{extra}]' in a clone of batchcli, or pip install {package}"
