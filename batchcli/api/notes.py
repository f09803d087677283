"""Notes as a Python caller gets them: logged, and naming keywords instead of flags."""

import logging

from batchcli.core.messages import with_keywords
from batchcli.core.notes import Reporter

LOGGER = logging.getLogger("batchcli")


class Notes(Reporter):
    """Where logging is not configured, Python shows a warning on stderr."""

    def __init__(self, quiet: bool = False, level: int = logging.WARNING) -> None:
        self._quiet, self._level = quiet, level

    def note(self, message: str) -> None:
        if not self._quiet:
            LOGGER.log(self._level, "%s", with_keywords(message))

    def relay(self, line: str) -> None:
        LOGGER.warning("%s", line)

    def say(self, kind: object, message: str) -> None:
        self.note(message)


class NotesOnce(Notes):
    """For what each batch would say again."""

    def __init__(self, quiet: bool) -> None:
        super().__init__(quiet)
        self._said: set[str] = set()

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            super().note(message)
