"""How a delimited text file is written."""

from batchcli.core.record import record


@record
class Dialect:
    delimiter: str = ","  # a space stands for any run of spaces and tabs
    quoting: bool = True  # false where a quote is a character like any other
    padded: bool = False  # spaces around cells do not count
    aligned: bool = False  # two or more spaces stand for the tab, so a cell may hold single ones
    uses_kernel: bool = True  # where there is one

    @property
    def separators(self) -> bytes:
        return b" \t" if self.delimiter == " " else self.delimiter.encode()


# For text in which only line ends matter.
LINES = Dialect(quoting=False)
ALIGNED = Dialect("\t", quoting=False, aligned=True)
