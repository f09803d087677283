"""Reads a `TableDataset`'s table. This sink of the flow takes each row once, and leaves batching to a loader."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from batchcli.api.commands import as_stored
from batchcli.api.data.storage import Columns, Storage, stored
from batchcli.api.inputs import Inputs
from batchcli.api.keywords import build_options, is_collection, unwrap_scalar, wrong_type_error
from batchcli.api.notes import Notes
from batchcli.commands.call import Call
from batchcli.commands.checks import GivenOptions
from batchcli.commands.flow import FileSource, flow
from batchcli.commands.rules import check_table
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.context import Context
from batchcli.core.errors import IntegrityError, OptionError
from batchcli.core.fitted import EarlierFit
from batchcli.core.notes import Changes
from batchcli.core.paths import is_url
from batchcli.core.plan import Schedule
from batchcli.core.record import record
from batchcli.core.table import Collation
from batchcli.formats.carried import find_references, read_contents, read_temporary_files
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.read.rejects import check_rejects_replaceable
from batchcli.runtime.options import RunOptions
from batchcli.runtime.resources import create_context
from batchcli.samples.windows import Reach, WindowRows
from batchcli.transform.casts import round_long_floats
from batchcli.transform.labels import class_names
from batchcli.write.manifest import describe
from batchcli.write.sink import Job, Sink


@record
class ReadTable:
    storage: Storage
    roles: list[list[str]]  # the features, and the labels if there are any
    padding: Collation | None
    splits: dict[str | None, Ints | None]  # the rows of each split, or None for all rows in order
    manifest: dict[str, Any]
    temp_dir: str | None
    quiet: bool
    # With a window, the splits have the row at which each sample starts, and this says where each column lies
    # from there.
    reaches: Mapping[str, Reach] | None = None
    file_columns: Sequence[str] = ()  # of references, whose files are read when their rows are asked for

    @property
    def is_made_by_batch(self) -> bool:
        """Whether the columns can be turned into arrays only a batch at a time."""
        return bool(self.padding or self.file_columns)

    def read_files(self, columns: Columns) -> Columns:
        """Return some rows' columns with the bytes of their files in place of the references."""
        return columns | {name: read_contents(columns[name]) for name in self.file_columns if name in columns}


def read_table(source: Any, label_classes: Any, options: Mapping[str, Any]) -> ReadTable:
    inputs = Inputs([source])
    run = build_options(RunOptions, options)
    reading = build_options(InputOptions, options, inputs=inputs.paths)
    output = replace(build_options(OutputOptions, options), is_dataset=True)
    order = build_options(OrderOptions, options)
    check_table(GivenOptions(reading, order, output, run, is_dataset=True, label_classes=label_classes))
    if label_classes is not None:
        output = replace(output, earlier_fit=_check_classes(label_classes))
    check_rejects_replaceable(reading, may_be_rerun=True, offers_overwrite=False)
    call = Call(reading, order, output)
    notes = Notes(run.quiet)
    files = FileSource(reading, notes)
    sink = _DatasetSink(run)
    with inputs.store_tables(run.temp_dir), create_context(run, notes, files.paths) as context:
        deque(flow(call, files, sink, context), maxlen=0)
    return sink.result


class _DatasetSink(Sink[None, None]):
    result: ReadTable

    def __init__(self, run: RunOptions) -> None:
        super().__init__()
        self._temp_dir = None if is_url(run.temp_dir or "") else run.temp_dir
        self._quiet = run.quiet

    def open(self, job: Job, context: Context) -> None:
        """Store the table. No batch is left to gather, so there is no assembler."""
        table = job.table
        rows_by_split = _rows_by_split(job.schedule)
        reaches = None
        if isinstance(windows := table.source, WindowRows):
            # Windows overlap, so the plain rows are stored once, and each window is known by its start.
            rows_by_split = {split: windows.starts[rows] for split, rows in rows_by_split.items()}
            reaches = windows.reaches
            table = windows.without_windows(table)
        table = round_long_floats(table)
        schema = pa.schema((column.name, working_type(column.type)) for column in table.columns)
        changes = Changes()
        context.budget.begin_last_pass()
        file_columns = [column.name for column in find_references(table.columns)]
        record_batches = table.summarise(
            table.columns, partial(_to_record_batch, schema, file_columns), context, changes
        )
        storage = stored(
            schema, record_batches, context.budget.room - context.budget.kept_bytes, self._temp_dir
        )
        changes.report(context)
        table.check_unchanged()
        manifest = replace(describe(job if reaches else replace(job, table=table)), files=[])
        roles = [list(table.features), list(table.labels)] if table.labels else [list(table.features)]
        self.result = ReadTable(
            storage,
            roles,
            table.collation,
            rows_by_split,
            as_stored(manifest),
            self._temp_dir,
            self._quiet,
            reaches,
            file_columns,
        )

    def write(self, outputs: Iterator[None]) -> Iterator[None]:
        return outputs


def _rows_by_split(schedule: Schedule) -> dict[str | None, Ints | None]:
    """A dataset's options name no sampler, so the one epoch has each split's rows once, in their order."""
    if schedule.plain_batches is not None:
        return {None: None}
    return {plan.split: plan.batches.rows.astype("int64", copy=False) for plan in next(schedule.plans)}


def _to_record_batch(schema: pa.Schema, file_columns: list[str], arrays: list[pa.Array]) -> pa.RecordBatch:
    for position in map(schema.get_field_index, file_columns):
        arrays[position] = read_temporary_files(arrays[position])
    return pa.record_batch(list(map(recast, arrays, schema.types)), schema)


def _check_classes(given: Any) -> EarlierFit:
    """Check the argument `label_classes`: the only label's list of classes, or a dict of such lists by label."""
    by_label = (
        {str(name): classes for name, classes in given.items()} if isinstance(given, Mapping) else {"": given}
    )
    for classes in by_label.values():
        if not is_collection(classes) or isinstance(classes, set | frozenset):
            raise wrong_type_error(
                "label_classes", "a list of the classes in the order of their codes", classes
            )
    by_label = {name: list(map(unwrap_scalar, classes)) for name, classes in by_label.items()}
    try:
        for classes in by_label.values():
            class_names(classes, "label_classes")
    except IntegrityError:
        raise OptionError("label_classes must be distinct numbers, booleans or texts") from None
    return EarlierFit("label_classes", by_label)
