"""What a format must do to be read.

Its line in `FORMATS` names a class or function that makes a `Reader` from the format's name, the file, the Input
options and the context. The file is an `Origin`, or for a text format, an `EncodedText`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from batchcli.core.chunk import LazyChunk
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions
from batchcli.formats.text.rejects import Rejected

if TYPE_CHECKING:
    from batchcli.formats.text.stream_parser import StreamParser

MOST_COLUMNS = 200_000
DEEPEST_NESTING = 64


@record
class Note:
    message: str
    line: int | None = None

    @classmethod
    def guess(cls, what: str, option: str) -> "Note":
        return cls(f"{what}; {option} changes that")


class Reader(ABC):
    """`names` is known once it is opened. The rest is known after `scan`."""

    format: str

    def __init__(self, name: str) -> None:
        self.name = name
        self.names: list[str] | None = None  # None where only the scan can tell
        self.is_scanned = False  # as it was opened
        self.rows = 0
        self.columns: list[Column] = []
        self.metadata: dict[bytes, bytes] = {}
        # Unnamed, empty columns at the right edge, as trailing separators make.
        self.fillers: set[str] = set()
        # The delimiter, and the decimal mark that was guessed with it.
        self.guessed_decimal: tuple[str, str] | None = None
        self.notes: list[Note] = []
        self.rejected: list[Rejected] = []

    def dialect(self) -> dict[str, object] | None:
        """How delimited text was read, whether given or detected, by the names of the Input options."""
        return None

    @abstractmethod
    def scan(self, context: Context) -> None: ...

    @abstractmethod
    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """The rows in `span` of these columns, as their types, which may be wider than this part's own."""

    @abstractmethod
    def block_sizes(self) -> Iterator[tuple[int, int]]:
        """The rows and rough bytes of each block that can be read without those before it."""

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> "StreamParser":
        """For a format that `is_line_by_line`: what reads on, once this has scanned a stream's first rows."""
        raise NotImplementedError

    @property
    def shares_its_scan(self) -> bool:
        """Whether it is large, and its scan makes tasks for a cluster. Any other is one task."""
        return False


def check_width(name: str, width: int) -> None:
    if width > MOST_COLUMNS:
        raise InputError(f"{name}: {width:,} columns are more than the limit of {MOST_COLUMNS:,}")


def forced_types(names: Sequence[str], options: InputOptions) -> dict[str, str]:
    """What --types says of these columns. A column that is not among them may be in another file."""
    finder = ColumnFinder(names)
    return {
        finder.one(flag("--types"), wanted): type
        for wanted, type in options.column_types()
        if finder.has(wanted)
    }
