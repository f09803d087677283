"""The scanned input: its columns in their roles, and its rows in chunks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.manifest import InputRecord
from batchcli.options import InputOptions
from batchcli.read.chunk import Chunk, Column
from batchcli.read.columnar import ColumnarFile
from batchcli.read.delimited import DelimitedFile
from batchcli.read.dialect import Dialect
from batchcli.read.origin import Origin, locate
from batchcli.read.selection import Selection, select
from batchcli.report import Reporter


@dataclass(frozen=True)
class Table:
    part: DelimitedFile | ColumnarFile
    options: InputOptions  # as settled: they name each column exactly
    selection: Selection
    columns: Sequence[Column]  # the selected ones, in the order of `selection.columns`

    @property
    def rows(self) -> int:
        return self.part.rows

    @property
    def format(self) -> str:
        return self.part.format

    @property
    def metadata(self) -> dict[bytes, bytes]:
        """The input's metadata may describe its columns, so it is kept only with all of them."""
        return self.part.metadata if len(self.columns) == len(self.part.columns) else {}

    def chunks(self, columns: Sequence[Column]) -> Iterator[Chunk]:
        return self.part.chunks(columns, last_pass=False)

    def placed_chunks(self) -> Iterator[tuple[int, Chunk]]:
        """The selected columns, each chunk with its first row's position. No other pass may follow this one."""
        start = 0
        for chunk in self.part.chunks(self.columns, last_pass=True):
            yield start, chunk
            start += chunk.rows

    def fingerprints(self, workers: Workers) -> list[InputRecord]:
        origin = self.part.origin
        return [InputRecord(origin.path, origin.size, origin.fingerprint(workers))]

    def check_unchanged(self) -> None:
        self.part.origin.check_unchanged()


def scan(options: InputOptions, workers: Workers, reporter: Reporter, cleanup: ExitStack) -> Table:
    part = _open(locate(options.inputs[0], cleanup))
    # A mistyped name should not cost a whole scan.
    select(part.names, options)
    part.scan(workers, reporter)
    by_name = {column.name: column for column in part.columns}
    selection = select(list(by_name), options)
    columns = [by_name[name] for name in selection.columns]
    for column in columns:
        if column.note:
            reporter.note(column.note)
    settled = replace(
        options,
        label=selection.labels,
        features=selection.features if options.features else (),
        exclude=selection.excluded,
    )
    return Table(part, settled, selection, columns)


def _open(origin: Origin) -> DelimitedFile | ColumnarFile:
    if not origin.size:
        raise InputError(f"{origin.name}: the input is empty")
    head = origin.head(1 << 16)
    if head.startswith(b"PAR1\x15") or origin.path.lower().endswith(".parquet"):
        from batchcli.read.parquet import ParquetFile

        return ParquetFile(origin)
    header = head.splitlines()[0]
    return DelimitedFile(origin, Dialect("\t" if header.count(b"\t") > header.count(b",") else ","))
