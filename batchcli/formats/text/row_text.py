"""Encodes each row as text."""

from collections.abc import Sequence
from typing import Any, Protocol

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Cells, Chunk, convert
from batchcli.core.record import record


class CellStyle(Protocol):
    @property
    def may_refuse(self) -> bool: ...

    def leaves_alone(self, delimiter: str) -> bool:
        """Whether it writes the plain cells of a file with this delimiter as they stand."""

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        """Counts what `encode` will change, or refuses it."""

    def encode(self, cells: Cells) -> pa.Array:
        """Each cell's text, with no nulls."""


@record
class Joined:
    """One encoded column: some columns' cells with separators between them, each after its key if any."""

    positions: Sequence[int]
    keys: Sequence[str] | None = None


@record
class RowText:
    names: Sequence[str]
    outputs: Sequence[Joined]
    style: CellStyle
    separator: str

    @property
    def may_refuse(self) -> bool:
        return self.style.may_refuse

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        cells = self._encode(dict(enumerate(chunk.cells())), row_ids, changes)
        return [self._join([[cells[at]] for at in it.positions], it.keys, chunk.rows) for it in self.outputs]

    def _encode(self, cells: dict[int, Cells], row_ids: Ints, changes: Changes) -> dict[int, pa.Array]:
        for at, column in cells.items():
            self.style.audit(self.names[at], column, row_ids, changes)
        return dict(zip(cells, convert(list(cells.values()), self.style.encode), strict=True))

    def _join(
        self, parts: Sequence[Sequence[pa.Array | str]], keys: Sequence[str] | None, rows: int
    ) -> pa.Array:
        if not parts:
            return pa.repeat(text.literal(""), rows).cast(text.VIEW)
        if not keys and all(len(it) == 1 for it in parts):
            arrays: list[Any] = [it[0] for it in parts]
            return (text.concat(*arrays, separator=self.separator) if arrays[1:] else arrays[0]).cast(
                text.VIEW
            )
        # Neighbouring punctuation is joined first, since the kernel pays for each part of each row.
        merged: list[pa.Array | str] = []
        for nth, own in enumerate(parts):
            for part in (self.separator * bool(nth) + (keys[nth] if keys else ""), *own):
                if isinstance(part, str) and merged and isinstance(merged[-1], str):
                    merged[-1] += part
                elif not isinstance(part, str) or part:
                    merged.append(part)
        return text.concat(*merged).cast(text.VIEW)
