"""What passes between the gather stage and a sink.

Rows are first *encoded*, in the order of the source, into the form that the output carries. They are then *gathered*
into the order of the plan, and *assembled* into units: whole files, or the JSON lines of batches.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import ARRAY_BYTES, held_bytes
from batchcli.core.chunk import Chunk
from batchcli.core.notes import Changes
from batchcli.core.plan import Plan
from batchcli.core.record import record

Piece = TypeVar("Piece", covariant=True)


class Encoder(Protocol):
    """Turns rows into the form that an output carries."""

    @property
    def may_refuse(self) -> bool:
        """Whether some values make `encode` raise an error."""

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """Return the encoded rows, in as few arrays as possible, since gathering pays for each array."""


@record
class EncodedRows:
    """Some rows of one chunk, as an `Encoder` gave them. A fixed-size binary array among them holds no null."""

    rows: Ints  # their positions in the source, ascending
    arrays: list[pa.Array]

    @cached_property
    def size(self) -> int:
        """The memory that the arrays keep alive, in bytes."""
        return held_bytes(self.arrays) + ARRAY_BYTES * (len(self.arrays) - 1)


class Rows(NamedTuple):
    """Encoded rows in the order of a plan, with their numbers in the source."""

    arrays: list[pa.Array]
    row_ids: Ints


@record
class Block:
    """One task's share of a plan's rows: several whole units, or a part of one."""

    plan: Plan
    rows: range
    size: int
    take: Callable[[], list[pa.Array]]  # the rows, in plan order


@record
class Unit:
    """Describes what an assembler makes in one piece: a file, or the JSON line of one batch."""

    batches: int
    is_file: bool  # files, unlike lines, may be made in any order
    batch_bytes: int = 0  # what a batch takes besides its rows
    is_padded: bool = False
    # How many batches a part of a large unit must keep together. With 0, a part may end at any row.
    grain: int = 1
    segment_bytes: int = 0  # how much the assembler collects from the parts before it writes a segment
    bytes_per_segment: int = 0  # what the assembler keeps of each segment until the unit ends
    # For each row of the table, the size of the files that the assembler reads for it, and the most that it holds.
    file_bytes: Ints | None = None
    most_held: int | None = None

    def measure_progress(self, plan: Plan, span: range) -> int:
        """Return how much work some rows of a plan are: the bytes of their files if they carry any, else their
        count.
        """
        if self.file_bytes is None:
            return len(span)
        return int(self.file_bytes[plan.batches.rows[span.start : span.stop]].sum())


class Assembler(Protocol[Piece]):
    """Makes one form of output from gathered rows. It holds no thread or open file, so it can be sent to a cluster."""

    @property
    def encoder(self) -> Encoder: ...

    @property
    def unit(self) -> Unit: ...

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> Piece:
        """Return the output for a plan of whole units, given their encoded rows in order."""


@runtime_checkable
class PartAssembler(Assembler[Piece], Protocol):
    """An assembler that can also make a unit from parts, so that a large file need not be in memory whole."""

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> Any:
        """Make one part, on any worker. `span` says which of the plan's rows `rows` are."""

    def assemble_parts(self, unit: Plan, parts: Iterator[Any]) -> Iterator[Piece]:
        """Yield the output for a plan of one unit, given its parts in order."""
