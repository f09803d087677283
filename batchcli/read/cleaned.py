"""--na-values and --trim for the formats whose values are typed. A delimited file cleans its cells as it is parsed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core.arrow_types import is_text, working_type
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.column import RECORD, Column
from batchcli.core.forced_types import Cleanup
from batchcli.core.options import split_commas
from batchcli.core.value_text import unwrap_values
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Reader
from batchcli.read.wrapper import Wrapper

_COMPARED = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_temporal)


def clean_values(file: Reader, options: InputOptions) -> Reader:
    return _Cleaned(file, Cleanup(bool(options.trim), split_commas(options.na_values)))


class _Cleaned(Wrapper):
    """A file in which the values of --na-values are null, and text is trimmed if --trim says so."""

    def __init__(self, file: Reader, cleanup: Cleanup) -> None:
        super().__init__(file)
        self._cleanup = cleanup
        self._sentinels_by_type: dict[pa.DataType, list[pa.Scalar]] = {}
        self.columns = [
            self._loosen(column) if self._applies_to(column) else column for column in file.columns
        ]

    def _applies_to(self, column: Column) -> bool:
        type = working_type(column.type)
        if column.name == RECORD.name or column.stats:
            return False
        return is_text(type) or bool(self._sentinels(type))

    def _loosen(self, column: Column) -> Column:
        """Let the column hold nulls, and values that its dictionary lacks."""
        categories = column.categories
        if categories is not None:
            categories = pc.unique(self._clean(categories).drop_null())
        return replace(column, field=column.field.with_nullable(True), categories=categories)

    def _sentinels(self, type: pa.DataType) -> list[pa.Scalar]:
        """Return those of --na-values that are numbers or times of this type."""
        if type not in self._sentinels_by_type:
            found = []
            for sentinel in self._cleanup.sentinels if any(fits(type) for fits in _COMPARED) else ():
                with suppress(pa.ArrowException):
                    found.append(pa.scalar(sentinel).cast(type))
            self._sentinels_by_type[type] = found
        return self._sentinels_by_type[type]

    def _clean(self, values: pa.Array) -> pa.Array:
        if is_text(values.type):
            return self._cleanup.apply(values)
        for sentinel in self._sentinels(values.type):
            is_sentinel = pc.equal(_comparable(values), _comparable(pa.repeat(sentinel, 1))[0])
            values = pc.if_else(is_sentinel, None, values)
        return values

    def stored(self, columns: Sequence[Column]) -> list[Column]:
        return list(columns)

    def completed(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        cells = list(chunk.columns)
        for position, column in enumerate(columns):
            if self._applies_to(column):
                (values,) = replace(chunk, columns=[cells[position]]).values()
                cells[position] = Cells(self._clean(values), column.type)
        return replace(chunk, columns=cells)


def _comparable(values: pa.Array) -> pa.Array:
    """Arrow can't compare the narrowest floats and decimals."""
    return values.cast(pa.float32()) if values.type == pa.float16() else unwrap_values(values)
