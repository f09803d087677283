"""A part of the input: one file, one shard folder, or several of them made into one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from batchcli import text
from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.read.arrow_types import working_type
from batchcli.read.chunk import Chunk, Column
from batchcli.read.rejects import Rejected
from batchcli.report import Reporter

MOST_COLUMNS = 200_000
DEEPEST_NESTING = 64


@dataclass(frozen=True)
class Note:
    message: str
    line: int | None = None

    @classmethod
    def guess(cls, what: str, flag: str) -> "Note":
        return cls(f"{what}; {flag} changes that")


class Rows(Protocol):
    def chunks(self, columns: Sequence[Column], last_pass: bool) -> Iterator[Chunk]: ...


class Part(ABC):
    """`names` is known once it is opened. The rest is known after `scan`."""

    format: str

    def __init__(self, name: str) -> None:
        self.name = name
        self.names: list[str] | None = None  # None where only the scan can tell
        self.rows = 0
        self.columns: list[Column] = []
        self.metadata: dict[bytes, bytes] = {}
        self.fillers: set[str] = (
            set()
        )  # unnamed, empty columns at the right edge, as trailing separators make
        # The delimiter, and the decimal mark that was guessed with it.
        self.guessed_decimal: tuple[str, str] | None = None
        self.notes: list[Note] = []
        self.rejected: list[Rejected] = []

    @abstractmethod
    def scan(self, workers: Workers, reporter: Reporter) -> None: ...

    @abstractmethod
    def chunks(self, columns: Sequence[Column], last_pass: bool) -> Iterator[Chunk]:
        """The rows of these columns, as their types, which may be wider than this part's own.

        The last pass may let go of what the scan kept.
        """


def check_width(name: str, width: int) -> None:
    if width > MOST_COLUMNS:
        raise InputError(f"{name}: {width:,} columns are more than the limit of {MOST_COLUMNS:,}")


def read_values(part: Rows, columns: Sequence[Column], workers: Workers) -> list[pa.Array]:
    """Whole columns, in their working types."""
    chunks = list(workers.map(Chunk.values, part.chunks(columns, last_pass=False)))
    empty = [pa.nulls(0, working_type(column.type)) for column in columns]
    return [text.combined(pieces) for pieces in zip(*chunks or [empty], strict=True)]
