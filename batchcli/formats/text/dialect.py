"""How a delimited text file is written."""

from dataclasses import replace

from batchcli.core.record import record

# A delimiter of several bytes is overwritten in place by the first of these, and then by the second.
STAND_IN, FILLER = b"\x1f\x1e"


@record
class Dialect:
    delimiter: str = ","  # a space stands for any run of spaces and tabs
    quoting: bool = True  # false where a quote is a character like any other
    padded: bool = False  # spaces around cells do not count
    aligned: bool = False  # two or more spaces stand for the tab, so a cell may hold single ones
    backslashes: bool = False  # within quotes, one escapes a quote, a line break or another
    comment: str | None = None  # what the lines start with that are no records
    lone_returns: bool = True  # whether a CR alone ends a line
    uses_kernel: bool = True  # where there is one

    @property
    def separators(self) -> bytes:
        if self.is_long:
            return bytes([STAND_IN, FILLER])
        return b" \t" if self.delimiter == " " else self.delimiter.encode()

    @property
    def is_long(self) -> bool:
        return len(self.delimiter.encode()) > 1

    @property
    def is_standard(self) -> bool:
        """Whether any CSV parser would cut its records."""
        return not (self.is_long or self.backslashes or self.comment)

    @property
    def standard(self) -> "Dialect":
        """That of its records once they are tidied."""
        if self.is_standard:
            return self
        delimiter = chr(STAND_IN) if self.is_long else self.delimiter
        return replace(self, delimiter=delimiter, backslashes=False, comment=None)

    @property
    def may_not_quote(self) -> bool:
        """Its delimiter is so rare in text that many writers never quote."""
        return self.delimiter == "\t" or self.is_long


# For text in which only line ends matter.
LINES = Dialect(quoting=False)
ALIGNED = Dialect("\t", quoting=False, aligned=True)
