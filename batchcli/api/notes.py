"""Logs notes for a Python caller, with keywords in place of the flags that they mention."""

import logging

from batchcli.core.messages import with_keywords
from batchcli.core.notes import Reporter, is_warning

LOGGER = logging.getLogger("batchcli")


class Notes(Reporter):
    """Logs notes at `level` unless `quiet` is set, and always logs warnings."""

    def __init__(self, quiet: bool = False, level: int = logging.WARNING) -> None:
        self._quiet = quiet
        self._level = level

    def note(self, message: str) -> None:
        if is_warning(message):
            LOGGER.warning("%s", with_keywords(message))
        elif not self._quiet:
            LOGGER.log(self._level, "%s", with_keywords(message))

    def relay(self, line: str) -> None:
        """Log a line that a command of `run` wrote to its stderr."""
        LOGGER.warning("%s", line)

    def say(self, kind: object, message: str) -> None:
        """Log a note of the planner, whatever its kind."""
        self.note(message)


class NotesOnce(Notes):
    """Logs each distinct note once, since every batch would repeat it."""

    def __init__(self, quiet: bool) -> None:
        super().__init__(quiet)
        self._said: set[str] = set()

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            super().note(message)
