"""What the formats share whose files are a row of batches, each of which must be decoded whole."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import pyarrow as pa

from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, InputError
from batchcli.core.messages import reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.typed.reader import Placed, TypedReader, place_batches
from batchcli.runtime.storage.origin import Origin

# The one being read, and the one whose rows are still at work.
_BATCHES_AT_ONCE = 2


class BatchedReader(TypedReader):
    title: str  # of the format
    batch_word: str  # what the format calls its batches

    def __init__(self, format: str, origin: Origin, options: InputOptions, context: Context) -> None:
        self.format, self.origin = format, origin
        self._sizes: list[tuple[int, int]] = []
        with opened(origin, self.title) as source:
            schema, self.batch_count = self.outline(source)
            super().__init__(origin.name, schema, 0, options)
        # pandas' index may be a column, but only once the rows are counted.
        self.names = None

    @abstractmethod
    def outline(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        """The schema and the number of batches. With 0 for that, the file is always read from its start."""

    @abstractmethod
    def decode(self, source: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]: ...

    def scan(self, context: Context) -> None:
        def hold(size: int) -> None:
            what, other_way = f"its {self.batch_word}", f"save it in smaller {self.batch_word}, or as Parquet"
            context.budget.hold_once("batch", _BATCHES_AT_ONCE * size, f"{self.name}: {what}", other_way)

        if self.batch_count:
            hold(self.origin.size // self.batch_count)
        for batch in self._read(0):
            self._sizes.append((len(batch), batch.get_total_buffer_size()))
            hold(self._sizes[-1][1])
        self.declare(self.schema, sum(rows for rows, _ in self._sizes))
        super().scan(context)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return iter(self._sizes if self.batch_count else [(self.rows, sum(size for _, size in self._sizes))])

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        starts = [0, *accumulate(rows for rows, _ in self._sizes)]
        first = sum(it < span.start for it in starts[1:]) if self.batch_count else 0
        return place_batches((it.select(positions) for it in self._read(first)), starts[first])

    def _read(self, first: int) -> Iterator[pa.RecordBatch]:
        with opened(self.origin, self.title) as source:
            for batch in self.decode(source, first):
                # A bad offset would crash one of Arrow's kernels.
                batch.validate(full=True)
                yield batch


@contextmanager
def opened(origin: Origin, title: str) -> Iterator[pa.NativeFile]:
    try:
        with origin.open_for_arrow() as source:
            yield source
    except BatchcliError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"{origin.name}: the {title} file is cut short or damaged ({reason(error)})"
        ) from error
