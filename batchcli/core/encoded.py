"""What passes from encode to gather, and on to assemble."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol, TypeVar

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.core.sizes import held_bytes

Piece = TypeVar("Piece", covariant=True)


class Encoder(Protocol):
    @property
    def may_refuse(self) -> bool:
        """Whether it can fail on a value."""

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """The rows in the form that the output carries: in few arrays, since gathering pays for each."""


@record
class EncodedRows:
    """Some rows of a chunk, as an `Encoder` gives them. A fixed-size binary column holds no nulls."""

    rows: Ints  # their positions in the source, ascending
    arrays: list[pa.Array]

    @cached_property
    def size(self) -> int:
        return held_bytes(self.arrays)


@record
class Block:
    """Whole batches, and their encoded rows."""

    plan: Plan
    size: int
    take: Callable[[], list[pa.Array]]  # the rows, in plan order


@record
class Unit:
    """What must be assembled in one piece: a shard, or the line of one batch."""

    batches: int
    is_file: bool  # then units may be made in any order
    batch_bytes: int = 0  # what a batch takes besides its rows
    is_padded: bool = False


class Assembler(Protocol[Piece]):
    """Makes one form of output. It holds no thread or open file, so a cluster's workers can run it."""

    @property
    def encoder(self) -> Encoder: ...

    @property
    def unit(self) -> Unit: ...

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> Piece:
        """The output for a plan of whole units."""
