"""The columns that every output is given."""

from collections.abc import Sequence
from dataclasses import field
from typing import Protocol

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.column import Column
from batchcli.core.record import record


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


class Collation(Protocol):
    """A transform of whole batches. Their rows are encoded only after it, and so after they are gathered."""

    @property
    def layout(self) -> Layout: ...

    def apply(self, values: list[pa.Array], bounds: Ints) -> list[pa.Array]:
        """From the table's columns to the layout's. `bounds` are the batches'."""
