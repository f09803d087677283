"""How the library tells its caller what it is doing. It never prints."""

from collections.abc import Iterable

_LONGEST_QUOTE = 60


class Reporter:
    """Receives notes and progress, and ignores them. The command shows them on stderr."""

    def note(self, message: str) -> None:
        """Something was guessed, dropped, repeated or changed."""

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        """A stage of `total` units starts, and the previous one is over."""

    def advance(self, amount: int) -> None:
        """`amount` more units of the current stage are done."""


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
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().split("\n")[0].rstrip(".")[:200] or type(error).__name__


def in_bytes(size: int) -> str:
    """Rounded up, and written as --memory-limit takes it."""
    if size > 10**9:
        return f"{-(-size // 10**8) / 10:.1f}".removesuffix(".0") + "GB"
    return f"{-(-size // 10**6)}MB" if size > 10**6 else f"{-(-size // 10**3)}kB"


def missing_extra(purpose: str, package: str, extra: str) -> str:
    return f"{purpose} needs {package}: run pip install '.[{extra}]' in a clone of batchcli, or pip install {package}"
