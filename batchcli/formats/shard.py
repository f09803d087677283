"""What a format must do to be written as shards, and read back from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.context import Context
from batchcli.core.encoded import Rows
from batchcli.core.errors import InputError
from batchcli.core.notes import Changes
from batchcli.core.plan import Batches
from batchcli.core.record import record
from batchcli.core.tuning import Tuning
from batchcli.runtime.storage.compression import DAMAGE
from batchcli.runtime.storage.files import Payload

# What the libraries raise on bytes that are not what they should be.
UNREADABLE = (*DAMAGE, ValueError, KeyError, InputError, pa.ArrowException)

# Shards' bytes, each with the row count that it should have.
Shards = Iterable[tuple[bytes, int]]
# From `ShardDecoder.stored` of whole batches to a chunk that gives the JSON lines which `split` would have.
Replayer = Callable[[list[pa.Array], Batches], Chunk]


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


@record
class ShardContents:
    """A shard's rows as they are stored, for counting and comparing them."""

    heading: object  # whatever names and types the columns
    rows: pa.Array


class ShardDecoder(ABC):
    has_row_ids = False  # then they follow the schema's columns

    def __init__(self, manifest: Described, name: str, tuning: Tuning) -> None:
        self.manifest, self.name, self.tuning, self.schema = (
            manifest,
            name,
            tuning,
            pa.schema(manifest.schema),
        )

    @abstractmethod
    def contents(self, data: bytes) -> ShardContents: ...

    @abstractmethod
    def pieces(self, shards: Shards) -> list[list[pa.Array]]:
        """Their rows in order, in pieces that each have an array for each column."""

    def stored(self, shards: Shards) -> list[pa.Array]:
        """Their rows, decoded only so far that they can be sliced and reordered."""
        types = [*map(working_type, self.schema.types), pa.int64()]
        columns = zip(zip(*self.pieces(shards), strict=True), types, strict=False)
        return [text.combine([recast(it, type) for it in arrays]) for arrays, type in columns]

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        """Some columns of what `stored` gave, in their working types."""
        return [stored[at] for at in positions]

    def replayer(self, copies_json: bool, index: int | None) -> Replayer:
        """`copies_json` says whether JSON in the shards may stand as it is. `index` is the column of row ids."""
        return self.typed_chunk

    def typed_chunk(self, stored: list[pa.Array], batches: Batches) -> Chunk:
        arrays = self.values(stored, range(len(self.schema)))
        return Chunk(len(batches.rows), list(map(Cells, arrays, self.schema.types)))


def check_rows(found: object, listed: object) -> None:
    if found != listed:
        raise ValueError("they have other rows than it lists")
