"""A part of the input: one file, one shard folder, or several of them made into one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

from batchcli.core.chunk import Column, LazyChunk
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import Reporter
from batchcli.core.record import record
from batchcli.formats.text.rejects import Rejected

MOST_COLUMNS = 200_000
DEEPEST_NESTING = 64


@record
class Note:
    message: str
    line: int | None = None

    @classmethod
    def guess(cls, what: str, flag: str) -> "Note":
        return cls(f"{what}; {flag} changes that")


class Rows(Protocol):
    rows: int

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]: ...

    def block_sizes(self) -> Iterator[tuple[int, int]]: ...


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

    def dialect(self) -> dict[str, object] | None:
        """How delimited text was read, whether given or detected, by the names of the Input options."""
        return None

    @abstractmethod
    def scan(self, context: Context, reporter: Reporter) -> None: ...

    @abstractmethod
    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """The rows in `span` of these columns, as their types, which may be wider than this part's own."""

    @abstractmethod
    def block_sizes(self) -> Iterator[tuple[int, int]]:
        """The rows and rough bytes of each stretch that can be read without those before it."""

    @property
    def shares_its_scan(self) -> bool:
        """Whether it is large, and its scan makes tasks for a cluster. Any other is one task."""
        return False


def check_width(name: str, width: int) -> None:
    if width > MOST_COLUMNS:
        raise InputError(f"{name}: {width:,} columns are more than the limit of {MOST_COLUMNS:,}")
