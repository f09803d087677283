"""The columns that every output format is given, and what a format must do."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import field
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk, Column
from batchcli.core.record import record

Payload: TypeAlias = Sequence[bytes | memoryview]
# One more pass over some columns of the input, with a summary of each chunk.
Summarise: TypeAlias = Callable[[Sequence[Column], Callable[[list[pa.Array]], Any]], Iterable[Any]]


@record
class Layout:
    columns: Sequence[Column]  # in the order of a chunk's columns, and of a shard's
    features: Sequence[int]  # positions in `columns`
    labels: Sequence[int]
    metadata: dict[bytes, bytes] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)  # for each padded column, the one with its lengths
    null_padded: Sequence[int] = ()

    def names(self, positions: Sequence[int] | None = None) -> list[str]:
        return [
            self.columns[at].name for at in (range(len(self.columns)) if positions is None else positions)
        ]


class Encoder(Protocol):
    def render(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """The rows in the form in which they are carried. `numbers` are their source row numbers."""


class ShardFormat(Encoder, Protocol):
    @property
    def extension(self) -> str: ...

    def encode(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        """One shard's bytes, from carried rows."""
