"""What passes from encode to gather, and on to assemble."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.core.sizes import ARRAY_BYTES, held_bytes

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
        return held_bytes(self.arrays) + ARRAY_BYTES * (len(self.arrays) - 1)


class Rows(NamedTuple):
    """Encoded rows in plan order."""

    arrays: list[pa.Array]
    row_ids: Ints


@record
class Block:
    """Some of a plan's rows: whole units, or a part of one."""

    plan: Plan
    rows: range
    size: int
    take: Callable[[], list[pa.Array]]  # the rows, in plan order


@record
class Unit:
    """What is assembled as one: a shard, or the line of one batch."""

    batches: int
    is_file: bool  # then units may be made in any order
    batch_bytes: int = 0  # what a batch takes besides its rows
    is_padded: bool = False
    # A large unit comes in parts, which keep so many batches together. With 0, they may end at any row.
    grain: int = 1
    segment_bytes: int = 0  # how much of it the assembler collects from the parts before it writes
    bytes_per_segment: int = 0  # what it keeps of each until the unit ends


class Assembler(Protocol[Piece]):
    """Makes one form of output. It holds no thread or open file, so a cluster's workers can run it."""

    @property
    def encoder(self) -> Encoder: ...

    @property
    def unit(self) -> Unit: ...

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> Piece:
        """The output for a plan of whole units."""


@runtime_checkable
class PartAssembler(Assembler[Piece], Protocol):
    """For a unit whose grain is finer than itself."""

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> Any:
        """A worker's share: `span` says which of the plan's rows these are."""

    def assemble_parts(self, unit: Plan, parts: Iterator[Any]) -> Iterator[Piece]:
        """The output for a plan of one unit."""
