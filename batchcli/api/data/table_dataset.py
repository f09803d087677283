"""`TableDataset`."""

import copy
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.api.data.datasets import Columnar, inherits
from batchcli.api.data.outputs import FRAME_OUTPUTS
from batchcli.api.data.table_arrays import (
    Columns,
    Warn,
    as_sample,
    column_array,
    framed,
    holds_numbers,
    matrix,
    objects,
)
from batchcli.api.keywords import build, names_of, paths, refuse_unknown
from batchcli.api.notes import Notes
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import working_type
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk
from batchcli.core.errors import BatchcliError, InputError, OutputError
from batchcli.core.messages import reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.gather.encode import encode
from batchcli.read.scan import Files, read
from batchcli.runtime.lending import lend
from batchcli.runtime.options import RunOptions
from batchcli.transform import TRANSFORMS, fit

# The other transforms are for batches and shards.
_TRANSFORMS = [
    it for names in TRANSFORMS.values() for it in names if it not in ("index_column", "pad", "concat")
]
_OTHER_OPTIONS = (*_TRANSFORMS, "num_workers", "memory_limit", "temp_dir", "quiet")


class _Values:
    may_refuse = False

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return chunk.values()


class TableDataset(Columnar):
    """A table in memory, whose samples are `(features, labels)`, or just the features if there is no label.

    `source` is what the command reads, a list of such paths, a DataFrame or an Arrow table. The keywords are the
    command's Input options, and `fill`, `scale`, `categories`, `fit_from`, `dtype`, `encode_labels`, `num_workers`,
    `memory_limit`, `temp_dir` and `quiet`.
    The features are one array, or a dict by column if no array could hold them unchanged.
    """

    def __init__(self, source: Any, label: Any = None, features: Any = None, **options: Any) -> None:
        refuse_unknown("TableDataset", options, [*names_of(InputOptions), *_OTHER_OPTIONS])
        with _as_paths(source) as inputs:
            reading = build(InputOptions, options | {"label": label, "features": features}, inputs=inputs)
            collating, run = build(OutputOptions, options), build(RunOptions, options)
            notes = Notes(run.quiet)
            files = Files.of(reading, notes)
            with lend(run, notes, files.paths) as context:
                table = fit(read(files, reading, {}, context).table, collating, context)
                changes = Changes()
                chunks = [
                    it.arrays
                    for it in encode(table, _Values()).rows(range(table.rows), None, changes, context)
                ]
                changes.report(context)
                table.check_unchanged()
        pieces = zip(*chunks or [[pa.nulls(0, working_type(it.type)) for it in table.columns]], strict=True)
        whole = dict(zip(table.layout.names(), map(text.combined, pieces), strict=True))
        self._rows = table.rows
        roles = [table.features, table.labels] if table.labels else [table.features]
        self._parts = [{name: whole[name] for name in names} for names in roles]
        converted = [_arrays(it, self._rows, bool(at), notes.note) for at, it in enumerate(self._parts)]
        self._arrays = [arrays for arrays, _ in converted]
        self._frames: dict[str, list[Any]] = {}
        self._is_flat = not any(map(_has_nested_objects, self._parts, self._arrays))
        self.columns: list[str] = converted[0][1]
        self.label_classes: dict[str, list[Any]] = table.label_classes

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        """A copy of one row, or of those in a slice or a list."""
        return as_sample([_at(it, index) for it in self._arrays])

    def _columns(self, output: str | None = None) -> Any:
        if not inherits(self, TableDataset, "__getitem__", "__getitems__"):
            return None
        if output is None or output not in FRAME_OUTPUTS:
            return as_sample(self._arrays) if self._is_flat else None
        if output not in self._frames:
            self._frames[output] = [
                framed(it, self._rows, bool(at), output) for at, it in enumerate(self._parts)
            ]
        return as_sample(self._frames[output])


def _has_nested_objects(columns: Columns, arrays: Any) -> bool:
    by_name = arrays if isinstance(arrays, dict) else dict.fromkeys(columns, arrays)
    return any(by_name[name].dtype == object and pa.types.is_nested(it.type) for name, it in columns.items())


def _at(arrays: Any, index: Any) -> Any:
    if isinstance(arrays, dict):
        return {name: _at(it, index) for name, it in arrays.items()}
    value = arrays[index]
    if arrays.dtype == object:
        return copy.deepcopy(value)
    return value.copy() if isinstance(value, np.ndarray) else value


def _arrays(columns: Columns, rows: int, is_labels: bool, warn: Warn) -> tuple[Any, list[str]]:
    try:
        return matrix(columns, rows, is_labels, warn)
    except OutputError as error:
        (name, values), *others = columns.items()
        # A lone label needs no name, and nor does a lone column of sequences.
        if not others and (is_labels or holds_numbers(values.type)):
            return objects(values), [name]
        warn(
            f"{error}, so the {'labels' if is_labels else 'features'} are a dict by column and not one array; "
            f"{'encode_labels or dtype' if is_labels else 'features, exclude or dtype'} can change that"
        )
    return {name: column_array(name, values, warn) for name, values in columns.items()}, list(columns)


@contextmanager
def _as_paths(source: Any) -> Iterator[tuple[str, ...]]:
    """A table in memory goes through a file, so that it is read by the very rules that files are."""
    if not (hasattr(source, "columns") or isinstance(source, dict)):
        yield paths([source])
        return
    try:
        if hasattr(source, "iloc"):
            table = pa.Table.from_pandas(source.rename(columns=str), preserve_index=False)
        else:
            table = pa.table(source)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        detail = "; ".join(map(str, error.args)) or reason(error)
        raise InputError(f"the {type(source).__name__} is not a table of typed columns: {detail}") from error
    with tempfile.TemporaryDirectory(prefix="batchcli-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "table.arrow")
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
        try:
            yield (path,)
        except BatchcliError as error:
            raise type(error)(error.marked.replace(path, f"the {type(source).__name__}")) from error.__cause__
