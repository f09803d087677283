"""What a format must do to be written as shards, and read back from them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.context import Context
from batchcli.core.encoded import Rows
from batchcli.core.errors import InputError
from batchcli.core.notes import Changes
from batchcli.core.tuning import Tuning
from batchcli.runtime.storage.compression import DAMAGE
from batchcli.runtime.storage.files import Payload

# What the libraries raise on bytes that are not what they should be.
UNREADABLE = (*DAMAGE, ValueError, KeyError, InputError, pa.ArrowException)

# Some consecutive rows of shards, decoded only so far that they can be sliced, joined and reordered.
StoredRows: TypeAlias = list[pa.Array]
_WHOLE_SHARD = 1 << 40


class FileWriter(ABC):
    """Makes one file of parts. Each call returns its next bytes, which never show where one part ended."""

    @abstractmethod
    def add(self, part: Any) -> Payload: ...

    @abstractmethod
    def flush(self) -> Payload:
        """Lets go of the rows that it has collected, as more may be long in coming."""

    @abstractmethod
    def close(self) -> Payload: ...


class ShardEncoder(ABC):
    """It is made from the table, the settled Output options and the context."""

    extension: str
    may_refuse = False
    is_one_array = False  # then a shard is one part, and all its batches are padded to one width
    segment_bytes = 0  # how much its writer collects before it writes
    bytes_per_segment = 0  # what the writer then keeps of each, for the file's footer
    # For the manifest.
    as_typed: Sequence[str] = ()
    widths: Mapping[str, int] = MappingProxyType({})

    @abstractmethod
    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]: ...

    @abstractmethod
    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        """Return the most that each encoded row can add to a file, for --max-bytes."""

    @abstractmethod
    def most_overhead(self, cap: int) -> int:
        """Return the most that a file of up to `cap` bytes can take besides its rows."""

    def part(self, rows: list[pa.Array], row_ids: Ints) -> Any:
        """What its writer takes for these encoded rows. Any worker may make it."""
        return Rows(rows, row_ids)

    @abstractmethod
    def writer(self, context: Context | None = None) -> FileWriter:
        """It may use the threads of `context`, so a task that runs on one of them gives none."""


class Described(Protocol):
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
    def lengths(self) -> dict[str, str]: ...

    @property
    def as_typed(self) -> list[str]: ...

    @property
    def widths(self) -> dict[str, int]: ...


class ShardDecoder(ABC):
    """Reads the shards of one folder back, in the types of its manifest."""

    has_row_ids = False  # whether each row's number in the source follows the columns of the schema

    def __init__(self, manifest: Described, name: str, tuning: Tuning) -> None:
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

    def cells_for_json(self, stored: StoredRows, copies_json: bool) -> Chunk:
        """Return all columns so that they give the JSON that `split` would have printed for the same rows.

        `copies_json` says whether JSON text in the shards may be printed as it stands.
        """
        arrays = self.values(stored, range(len(self.schema)))
        return Chunk(len(stored[0]), list(map(Cells, arrays, self.schema.types)))


def check_rows(found: object, listed: object) -> None:
    """Raise ValueError unless the shards have the row counts that their manifest lists."""
    if found != listed:
        raise ValueError("they have other rows than it lists")
