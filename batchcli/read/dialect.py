"""How a delimited text file is written."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    delimiter: str = ","
    quoting: bool = True  # false where a quote is a character like any other
