"""--oversize: what becomes of a row, or a group, that exceeds a cap by itself."""

from collections.abc import Callable

import numpy as np

from batchcli.core.arrays import Mask
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag
from batchcli.core.plan import Batches
from batchcli.plan.caps import Caps
from batchcli.plan.notes import Notice, Say


class Oversize:
    def __init__(self, rule: str, noun: str = "row") -> None:
        self._rule, self._noun = rule, noun
        self._units = self._rows = self._tokens = 0
        self.example = ""  # the first

    def fitting(
        self, units: Batches, caps: Caps, name_of: Callable[[int], str], are_all: bool
    ) -> Mask | None:
        """Which of the rows in `units` stay, if not all. `name_of` names a unit by its first row."""
        over = units.take(np.flatnonzero(caps.exceeded_by(units)))
        if not len(over):
            return None
        name, rows = name_of(int(over.rows[0])), int(over.sizes[0])
        if caps.rows and rows > caps.rows:
            example = f"{name} has {counted(rows, 'row')}, more than {flag('--batch-size', caps.rows)}"
        elif caps.bytes and (size := int(caps.bytes.most_in(over, caps.tokens)[0])) > caps.bytes.most:
            example = f"{name} alone takes {counted(size, 'byte')}, more than {flag('--max-bytes', caps.bytes.most)}"
        else:
            tokens = counted(int(caps.tokens_in(over)[0]), "token")
            example = f"{name} has {tokens}, more than {flag('--max-tokens', caps.tokens)}"
        if self._rule == "error":
            raise InputError(
                f"{example} ({counted(len(over), self._noun)} in all)" if are_all else example,
                f"{flag('--oversize alone')} gives each its own batch, and drop leaves them out"
                + (
                    f"; with {flag('--concat')}, truncate cuts them"
                    if caps.tokens and self._noun == "row"
                    else ""
                ),
            )
        self.example = self.example or example
        self._units, self._rows = self._units + len(over), self._rows + len(over.rows)
        if self._rule == "truncate" and caps.tokens:
            self._tokens += int((caps.tokens_in(over) - caps.tokens).sum())
        if self._rule != "drop":
            return None
        fits = np.ones(len(units.rows), np.bool_)
        fits[over.rows] = False
        return fits

    def report(self, say: Say) -> None:
        if self._rule == "drop":
            outcome = f"leaves out {counted(self._rows, 'row')}"
        elif self._rule == "truncate":
            outcome = f"loses {counted(self._tokens, 'token')} from the end of {counted(self._rows, 'row')}"
        else:
            outcome = f"lets {counted(self._units, self._noun)} exceed the cap, each in a batch of its own"
        if self._units:
            say(Notice.OVERSIZE, f"{flag('--oversize', self._rule)} {outcome}: {self.example}")
