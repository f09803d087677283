"""The columns that every output is given."""

from collections.abc import Collection, Sequence
from dataclasses import field
from typing import Protocol

import numpy as np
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

    def without(self, names: Collection[str]) -> "Layout":
        """Other metadata may describe the columns, so it goes."""
        kept = {
            at: nth for nth, at in enumerate(at for at, it in enumerate(self.columns) if it.name not in names)
        }
        features, labels, null_padded = (
            [kept[at] for at in it if at in kept] for it in (self.features, self.labels, self.null_padded)
        )
        lengths = {kept[at]: kept[own] for at, own in self.lengths.items()}
        return Layout([self.columns[at] for at in kept], features, labels, {}, lengths, null_padded)


class Collation(Protocol):
    """A transform of whole batches. Their rows are encoded only after it, and so after they are gathered."""

    @property
    def layout(self) -> Layout: ...

    @property
    def joins_rows(self) -> bool:
        """Whether each batch becomes one row."""

    def apply(self, values: list[pa.Array], bounds: Ints) -> list[pa.Array]:
        """From the table's columns to the layout's. `bounds` are the batches'."""


def collated_bounds(collation: Collation | None, bounds: Ints) -> Ints:
    """Those of the batches in the output."""
    return np.arange(len(bounds)) if collation and collation.joins_rows else bounds
