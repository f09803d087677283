"""What a format must do to be written as shards, and read back from them."""

import io
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.context import Context
from batchcli.core.encoded import Rows
from batchcli.core.errors import InputError
from batchcli.core.notes import Changes
from batchcli.core.tuning import Tuning
from batchcli.runtime.storage.compression import DAMAGE, compress
from batchcli.runtime.storage.files import Payload, Pieces

if TYPE_CHECKING:
    from batchcli.runtime.storage.tree import TreeChecksum

# What the libraries raise on bytes that are not what they should be.
UNREADABLE = (*DAMAGE, ValueError, KeyError, InputError, pa.ArrowException)

# Some consecutive rows of shards, decoded only so far that they can be sliced, joined and reordered.
StoredRows: TypeAlias = list[pa.Array]
_WHOLE_SHARD = 1 << 40


class FileWriter(ABC):
    """Makes one file from parts. Each method returns the file's next bytes, which never show where a part ended."""

    @abstractmethod
    def add(self, part: Any) -> Pieces:
        """Take a part that `ShardEncoder.part` made."""

    @abstractmethod
    def flush(self) -> Payload:
        """Write the rows that have been collected, since more may be long in coming."""

    @abstractmethod
    def close(self) -> Payload:
        """Write the end of the file."""

    def make_companion(self) -> Payload:
        """Return the bytes of the closed file's companion, in a format that has a `companion_suffix`."""
        return []


class AppendingWriter(FileWriter):
    """Writes a header, and then parts that are bytes already."""

    def __init__(self, header: bytes) -> None:
        self._unwritten_header = header

    def add(self, part: Payload) -> Payload:
        pieces = [self._unwritten_header, *part]
        self._unwritten_header = b""
        return pieces

    def flush(self) -> Payload:
        return []

    def close(self) -> Payload:
        return self.add([])


class CompressingWriter(FileWriter):
    """Compresses a header, and then parts that are bytes already.

    Each segment is compressed by itself, so that threads can share the work. Every codec allows such a series.
    """

    def __init__(self, header: bytes, codec: str, segment_bytes: int, context: Context | None) -> None:
        self._codec = codec
        self._segment_bytes = segment_bytes
        self._segment = bytearray(header)
        self._has_segments = False
        self._executor = context.executor if context else None
        self._most_in_flight = (
            min(context.threads, context.budget.work // (2 * segment_bytes)) if context else 0
        )
        self._in_flight: deque[Future[bytes]] = deque()

    def add(self, part: Payload) -> Payload:
        finished: list[bytes] = []
        for data in part:
            piece = memoryview(data)
            while len(self._segment) + len(piece) > self._segment_bytes:
                room = max(self._segment_bytes - len(self._segment), 0)
                self._segment += piece[:room]
                finished += self._end_segment(self._most_in_flight)
                piece = piece[room:]
            self._segment += piece
        return finished

    def flush(self) -> Payload:
        return self._end_segment(0) if self._segment else []

    def close(self) -> Payload:
        # Even an empty file needs one segment to be valid.
        return self.flush() if self._has_segments else self._end_segment(0)

    def _end_segment(self, most_in_flight: int) -> list[bytes]:
        """Start to compress the present segment. Wait for, and return, all but the last `most_in_flight` segments."""
        segment = self._segment
        self._segment = bytearray()
        self._has_segments = True
        if not self._executor:
            return [compress(segment, self._codec)]
        self._in_flight.append(self._executor.submit(compress, segment, self._codec))
        return [self._in_flight.popleft().result() for _ in range(len(self._in_flight) - most_in_flight)]


class ShardEncoder(ABC):
    """Writes a table's rows in one format. A subclass is made from the table, the Output options and the context.

    Rows go through `encode`, are then shuffled into their order, go through `part`, and are added to a `writer`.
    """

    extension: str
    may_refuse = False  # whether `encode` may raise an error for some value
    is_one_array = False  # whether a file is one part, and all its batches are padded to one width
    segment_bytes = 0  # how many bytes the writer collects before it writes
    bytes_per_segment = 0  # what the writer then keeps of each segment, for the file's footer
    # If `part` leaves larger files to the writer, whose pieces must then be consumed one at a time.
    largest_held_file: int | None = None
    # For the manifest: the columns whose cells keep the input's spelling, and the fixed width of each list column.
    as_typed: Sequence[str] = ()
    widths: Mapping[str, int] = MappingProxyType({})

    @abstractmethod
    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """Return arrays that have a value for each row, in the form in which rows are cheapest to shuffle."""

    def part(self, rows: list[pa.Array], row_ids: Ints) -> Any:
        """Return what the writer takes for these encoded rows. Any worker may call this."""
        return Rows(rows, row_ids)

    @abstractmethod
    def writer(self, context: Context | None = None) -> FileWriter:
        """Return a writer for one file. It may use the threads of `context`, so a task on one of them gives none."""

    @abstractmethod
    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        """Return the most that each encoded row can add to a file, for --max-bytes."""

    @abstractmethod
    def most_overhead(self, cap: int) -> int:
        """Return the most that a file of up to `cap` bytes can take besides its rows."""


class FolderEncoder(ShardEncoder):
    """Writes a folder of files wherever another format would write one file."""

    def writer(self, context: Context | None = None) -> FileWriter:
        raise TypeError("a folder is not one series of bytes")

    @abstractmethod
    def write_folder(
        self, path: str, place: str | None, parts: Iterable[Any], has_checksum: bool, context: Context | None
    ) -> "TreeChecksum":
        """Fill the empty folder `place`, which will get the name `path`. With no place, only take the checksum."""


class ShardDescription(Protocol):
    """What a manifest says of its shards."""

    @property
    def options(self) -> dict[str, Any]: ...

    @property
    def schema(self) -> list[pa.Field]: ...

    @property
    def features(self) -> list[str]: ...

    @property
    def labels(self) -> list[str]: ...

    @property
    def lengths(self) -> dict[str, str]:
        """For each padded column, the column that holds its lengths."""

    @property
    def as_typed(self) -> list[str]: ...

    @property
    def widths(self) -> dict[str, int]: ...

    def window_of(self, name: str) -> int: ...


class ShardDecoder(ABC):
    """Reads the shards of one folder back, in the types of its manifest."""

    has_row_ids = False  # whether each row's number in the source follows the columns of the schema

    def __init__(self, manifest: ShardDescription, name: str, tuning: Tuning) -> None:
        self.manifest = manifest
        self.name = name
        self.tuning = tuning
        self.schema = pa.schema(manifest.schema)

    @abstractmethod
    def read_heading(self, file: io.BufferedIOBase) -> object:
        """Return whatever names and types a shard's columns, so that two shards can be compared."""

    @abstractmethod
    def read_pieces(self, file: io.BufferedIOBase, piece_bytes: int) -> Iterator[StoredRows]:
        """Yield a shard's rows in pieces of about this size, without ever holding all of it."""

    def read_small_shards(self, shards: Sequence[bytes], row_counts: Sequence[int]) -> list[StoredRows]:
        """Return the rows of several shards that are in memory, after checking how many each has."""
        pieces = []
        for data, rows in zip(shards, row_counts, strict=True):
            of_shard = list(self.read_pieces(io.BytesIO(data), _WHOLE_SHARD))
            check_rows(sum(len(piece[0]) for piece in of_shard), rows)
            pieces += of_shard
        return pieces

    def values(self, stored: StoredRows, positions: Sequence[int]) -> list[pa.Array]:
        """Return the values of the columns at these positions of the schema."""
        return [stored[position] for position in positions]

    def cells(self, stored: StoredRows, positions: Sequence[int]) -> list[Cells]:
        """Return the same columns as `values`, with any spelling that the shards keep."""
        return [Cells(values, values.type) for values in self.values(stored, positions)]

    def cells_for_json(self, stored: StoredRows, copies_json: bool) -> Chunk:
        """Return all columns so that they give the JSON that `split` would have printed for the same rows.

        `copies_json` says whether JSON text in the shards may be printed as it stands.
        """
        arrays = self.values(stored, range(len(self.schema)))
        return Chunk(len(stored[0]), list(map(Cells, arrays, self.schema.types)))


def check_rows(found: object, listed: object) -> None:
    """Raise ValueError unless the shards have the row counts that their manifest lists."""
    if found != listed:
        raise ValueError("their row counts differ from those in the manifest")
