"""--index-column, --encode-labels and --dtype: what happens to a chunk's values before they are rendered."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import list_parts, recast, with_items, working_type
from batchcli.core.chunk import Cells, Chunk, Column, Unparsed
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.layout import Layout
from batchcli.core.messages import Reporter, listed, quoted
from batchcli.core.record import record
from batchcli.core.table import each_chunk
from batchcli.core.values.dtypes import cast, cast_type, is_vector
from batchcli.core.values.json_cells import JsonCells
from batchcli.core.values.scalars import as_categories, unwrapped
from batchcli.formats.output_options import OutputOptions
from batchcli.read.scan import Table, row_ids_at
from batchcli.read.selection import ColumnFinder

_CLASSES_SHOWN = 20
_CLASS_BYTES = 400

Summary = TypeVar("Summary")
Step = Callable[[pa.Array, Ints], pa.Array]


@record
class Steps:
    columns: list[Column]  # the layout's
    by_position: dict[int, list[Step]]
    has_index: bool

    def apply(self, chunk: Chunk, row_ids: Ints) -> Chunk:
        """A chunk of the table's columns, as one of the layout's."""
        columns = [Cells(pa.array(row_ids), pa.int64())] if self.has_index else []
        changed: list[Cells | Unparsed] = [*columns, *chunk.columns]
        originals = replace(chunk, columns=[changed[at] for at in self.by_position]).values()
        for at, values in zip(self.by_position, originals, strict=True):
            changed[at] = Cells(self.collated(at, values, row_ids), self.columns[at].type)
        return replace(chunk, columns=changed)

    def collated(self, at: int, values: pa.Array, row_ids: Ints) -> pa.Array:
        for step in self.by_position.get(at, ()):
            values = step(values, row_ids)
        return recast(values, working_type(self.columns[at].type))


class Collation:
    def __init__(self, table: Table, options: OutputOptions, context: Context, reporter: Reporter) -> None:
        self._table, self._context = table, context
        self._has_index = options.index_column is not None
        if options.index_column in table.selection.columns:
            raise OptionError(
                f"--index-column: there is already a column {quoted(options.index_column)}; choose another name"
            )
        self._columns = [Column(pa.field(options.index_column, pa.int64()))] if self._has_index else []
        self._columns += table.columns
        self._position_of = {column.name: at for at, column in enumerate(self._columns)}
        features, labels = (
            [self._position_of[name] for name in it]
            for it in (table.selection.features, table.selection.labels)
        )

        self._steps: dict[int, list[Step]] = {}
        self.steps = Steps(self._columns, self._steps, self._has_index)
        self.classes: dict[str, list[Any]] = {}  # a label's code is its position here
        if options.encode_labels and not labels:
            raise OptionError("--encode-labels needs --label or --labels-file")
        for at in labels if options.encode_labels else ():
            self._encode(at, reporter)
        self._cast(features, options, reporter)
        self.layout = Layout(self._columns, features, labels, {} if self._steps else table.metadata)

    def _add(self, at: int, type: pa.DataType, step: Step) -> None:
        self._columns[at] = Column(pa.field(self._columns[at].name, type))
        self._steps.setdefault(at, []).append(step)

    def _encode(self, at: int, reporter: Reporter) -> None:
        """Codes follow the sorted values of the whole input, so every split, rank and run has the same."""
        column = self._columns[at]
        item = _labels_in(pa.nulls(0, working_type(column.type)))
        if pa.types.is_nested(item.type):
            raise OptionError(
                f"--encode-labels: column {quoted(column.name)} holds {column.type}, not classes"
            )
        classes, found = item, list[pa.Array]()
        for own in self.summarise([column], lambda values: pc.unique(_labels_in(values[0]))):
            found.append(own)
            if sum(map(len, found)) > len(classes):
                classes, found = pc.unique(pa.concat_arrays([classes, *found])), []
                size = _CLASS_BYTES * len(classes) + 8 * classes.nbytes
                self._context.budget.hold_once(column.name, size, f"the classes of {quoted(column.name)}")
        classes = pc.unique(pa.concat_arrays([classes, *found])).drop_null().sort()
        written = JsonCells("string").nullable(classes).to_pylist()
        self.classes[column.name] = list(map(json.loads, written))
        shown = ", ".join(f"{code}={value[:60]}" for code, value in enumerate(written[:_CLASSES_SHOWN]))
        more = (
            f" and {len(written) - _CLASSES_SHOWN:,} more, in sorted order"
            if len(written) > _CLASSES_SHOWN
            else ""
        )
        reporter.note(f"--encode-labels codes {quoted(column.name)} as {shown}{more}")

        def encode(values: pa.Array, row_ids: Ints) -> pa.Array:
            codes = pc.index_in(_labels_in(values), classes).cast(pa.int64())
            return with_items(unwrapped(values), codes) if is_vector(values.type) else codes

        size = getattr(getattr(column.type, "storage_type", column.type), "list_size", -1)
        self._add(at, pa.list_(pa.int64(), size) if is_vector(column.type) else pa.int64(), encode)

    def _cast(self, features: list[int], options: OutputOptions, reporter: Reporter) -> None:
        names = list(self._position_of)
        general, named = options.dtypes()
        wanted = dict.fromkeys(features, general) if general else {}
        chosen = {names.index(ColumnFinder(names).one("--dtype", column)): dtype for column, dtype in named}
        passed_over = []
        for at, dtype in (wanted | chosen).items():
            target = pa.type_for_alias(dtype)
            type = cast_type(self._columns[at].type, target)
            if type is not None:
                self._add(at, type, partial(_cast_step, target, names[at]))
            elif at in chosen:
                raise OptionError(
                    f"--dtype: column {quoted(names[at])} is {self._columns[at].type}, not numbers; "
                    "--types reads text as numbers"
                )
            else:
                passed_over.append(names[at])
        if passed_over:
            reporter.note(f"--dtype leaves {listed(passed_over)} unchanged: it casts only numbers")

    def summarise(
        self, columns: Sequence[Column], summary: Callable[[list[pa.Array]], Summary]
    ) -> Iterator[Summary]:
        """One more pass over some columns, as they are after the steps so far, with a summary of each chunk."""
        positions, steps, all_numbers = (
            [self._position_of[it.name] for it in columns],
            self.steps,
            self._table.row_ids,
        )

        def task(start: int, chunk: Chunk) -> Summary:
            row_ids = row_ids_at(all_numbers, np.arange(start, start + chunk.rows))
            return summary(
                [steps.collated(at, it, row_ids) for at, it in zip(positions, chunk.values(), strict=True)]
            )

        originals = [self._table.columns[at - self._has_index] for at in positions]
        return each_chunk(self._table.source, originals, task, self._context)


def _cast_step(target: pa.DataType, name: str, values: pa.Array, row_ids: Ints) -> pa.Array:
    return cast(values, target, name, row_ids)


def _labels_in(values: pa.Array) -> pa.Array:
    """A row's label, or each of its list of labels."""
    values = unwrapped(values)
    return as_categories(unwrapped(list_parts(values)[1]) if is_vector(values.type) else values)
