"""Many inputs as one table, matched by column name."""

from collections.abc import Iterator, Sequence
from itertools import compress

import pyarrow as pa

from batchcli.core.chunk import LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.formats.reader import Note, Reader
from batchcli.read.widen import widened, with_text


class Union(Reader):
    def __init__(self, readers: Sequence[Reader]) -> None:
        super().__init__(readers[0].name if len(readers) == 1 else f"{readers[0].name} and the other inputs")
        self.readers = readers
        self.names = readers[0].names

    def scan(self, context: Context) -> None:
        self._scan_all(context)
        first = self.readers[0]
        # For each column, what the text files say of it and what the others do, each with a file to name.
        merged: dict[str, dict[bool, tuple[Column, str]]] = {}
        _check_decimal_marks(self.readers)
        real = {
            column.name
            for reader in self.readers
            for column in reader.columns
            if column.name not in reader.fillers
        }
        columns_of = {reader: [it for it in reader.columns if it.name in real] for reader in self.readers}
        for reader in self.readers:
            _check_names(first.name, columns_of[first], reader.name, columns_of[reader])
            self.rejected += (it.after(self.rows) for it in reader.rejected)
            self.rows += reader.rows
            for column in columns_of[reader]:
                views, is_text = merged.setdefault(column.name, {}), column.stats is not None
                if is_text in views:
                    column = widened(views[is_text][0], column) or _conflict(
                        views[is_text], (column, reader.name)
                    )
                views[is_text] = column, views[is_text][1] if is_text in views else reader.name
        for views in merged.values():
            if len(views) == 2:
                self.columns.append(
                    with_text(views[False][0], views[True][0]) or _conflict(views[False], views[True])
                )
            else:
                self.columns += (column for column, _ in views.values())
        self.format = first.format if all(it.format == first.format for it in self.readers) else "csv"
        self.metadata = {
            key: value
            for key, value in first.metadata.items()
            if all(key in it.metadata for it in self.readers)
        }
        types = {column.name: column.type for column in self.columns}
        for reader in self.readers:
            for column in columns_of[reader]:
                if not column.stats and column.type not in (types[column.name], pa.null()):
                    reader.notes.append(
                        Note(
                            f"reading column {quoted(column.name)} as {types[column.name]}, "
                            f"not {column.type}, to match the other inputs"
                        )
                    )

    def _scan_all(self, context: Context) -> None:
        is_sent = [bool(context.cluster) and not it.shares_its_scan for it in self.readers]
        sent = context.spread(_scanned, compress(self.readers, is_sent))
        self.readers = [
            next(sent) if elsewhere else _scanned(reader, context)
            for reader, elsewhere in zip(self.readers, is_sent, strict=True)
        ]

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return (it for reader in self.readers for it in reader.block_sizes())

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        start = 0
        for reader in self.readers:
            if own := range(max(span.start - start, 0), min(span.stop - start, reader.rows)):
                yield from reader.chunks(columns, own, context)
            start += reader.rows


def _scanned(reader: Reader, context: Context) -> Reader:
    if not reader.is_scanned:
        reader.scan(context)
    return reader


def _check_decimal_marks(readers: Sequence[Reader]) -> None:
    """Among files that are written alike, a point may be a thousands separator if the others have commas."""
    with_floats = {
        it.guessed_decimal: it
        for it in readers
        if it.guessed_decimal and any(c.type == pa.float64() for c in it.columns)
    }
    for (delimiter, mark), reader in with_floats.items():
        if mark == "," and (other := with_floats.get((delimiter, "."))):
            raise InputError(
                f"{other.name} has decimal points, but {reader.name} has decimal commas; pass {flag('--decimal')}"
            )


def _check_names(first: str, first_columns: Sequence[Column], name: str, columns: Sequence[Column]) -> None:
    wanted, found = (dict.fromkeys(column.name for column in it) for it in (first_columns, columns))
    differences = [
        f"{verb} {listed(names)}"
        for verb, names in (
            ("lacks", [it for it in wanted if it not in found]),
            ("adds", [it for it in found if it not in wanted]),
        )
        if names
    ]
    if differences:
        hint = (
            f"; {flag('--header')} or {flag('--no-header')} reads them alike"
            if ("column_0" in wanted) != ("column_0" in found)
            else ""
        )
        raise InputError(
            f"{name}: its columns differ from those of {first}: it {' and '.join(differences)}{hint}"
        )


def _conflict(earlier: tuple[Column, str], later: tuple[Column, str]) -> Column:
    (first, first_file), (second, second_file) = earlier, later
    raise InputError(
        f"{second_file}: column {quoted(second.name)} is {second.type}, but {first.type} in {first_file}, "
        f"and no type holds both; {flag('--types')} reads them as one"
    )
