"""How the library tells its caller what it is doing. It never prints."""

_WARNING = "warning: "


def is_warning(message: str) -> bool:
    """Whether a note is a warning, which --quiet does not hide."""
    return message.startswith(_WARNING)


class Reporter:
    """Receives notes and progress, and ignores them. The command shows them on stderr."""

    def note(self, message: str) -> None:
        """Something was guessed, dropped, repeated or changed."""

    def warn(self, message: str) -> None:
        """Report something that the user must see, even under --quiet."""
        self.note(_WARNING + message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        """A stage of `total` units starts, and the previous one is over."""

    def advance(self, amount: int) -> None:
        """`amount` more units of the current stage are done."""

    def detail(self, text: str) -> None:
        """What else there is to say of the current stage's progress."""

    def relay(self, line: str) -> None:
        """A command of the user's wrote it to stderr."""


class HeldNotes(Reporter):
    """Passes on only the progress."""

    def __init__(self, reporter: Reporter) -> None:
        self.messages: list[str] = []
        self._reporter = reporter

    def note(self, message: str) -> None:
        self.messages.append(message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self._reporter.begin(stage, total, unit)

    def advance(self, amount: int) -> None:
        self._reporter.advance(amount)


class WithoutProgress(Reporter):
    """Passes on only the notes."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def note(self, message: str) -> None:
        self._reporter.note(message)
