"""The flow's first stages, into the storage of a `TableDataset`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from batchcli.api.commands import as_stored
from batchcli.api.data.storage import Storage, stored
from batchcli.api.inputs import Inputs
from batchcli.api.keywords import build, is_collection, plain, wrong
from batchcli.api.notes import Notes
from batchcli.commands.call import Call
from batchcli.commands.flow import prepare, read_input
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.errors import IntegrityError, OptionError
from batchcli.core.fitted import EarlierFit
from batchcli.core.layout import Collation
from batchcli.core.options import refuse
from batchcli.core.plan import Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.core.urls import is_url
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.gather.encode import encode
from batchcli.plan.options import OrderOptions
from batchcli.read.rejects import check_rejects_replaceable
from batchcli.read.scan import Files
from batchcli.runtime.lending import lend
from batchcli.runtime.options import RunOptions
from batchcli.transform.dtype import round_long_floats
from batchcli.transform.labels import class_names
from batchcli.write.manifest import describe
from batchcli.write.sink import Job


@record
class ReadTable:
    storage: Storage
    roles: list[list[str]]  # the features, and the labels if there are any
    padding: Collation | None
    splits: dict[str | None, Ints | None]  # each one's rows. None is all
    manifest: dict[str, Any]
    temp_dir: str | None
    quiet: bool


class _Values:
    may_refuse = False

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return chunk.values()


def read_table(source: Any, label_classes: Any, options: Mapping[str, Any]) -> ReadTable:
    given, run = Inputs([source]), build(RunOptions, options)
    reading, notes = build(InputOptions, options, inputs=given.paths), Notes(run.quiet)
    order, output = build(OrderOptions, options), build(OutputOptions, options)
    refuse(
        label_classes is not None and output.fit_from,
        "fit_from has its own label codes, so leave out label_classes",
    )
    check_rejects_replaceable(reading, may_be_rerun=True, offers_overwrite=False)
    refuse(
        reading.is_given("unmatched")
        and reading.on is None
        and not output.fit_from
        and label_classes is None,
        "unmatched needs on, fit_from or label_classes",
    )
    folder = None if is_url(run.temp_dir or "") else run.temp_dir
    with given.stored(run.temp_dir), lend(run, notes, (files := Files.of(reading, notes)).paths) as context:
        call, scan = read_input(Call(reading, order, output), files, context)
        if label_classes is not None:
            call = replace(
                call, output=replace(output, earlier_fit=_given_classes(scan.table, label_classes))
            )
        table, selection = prepare(scan.table, call, context)
        table = round_long_floats(table)
        changes = Changes()
        schema = pa.schema((it.name, working_type(it.type)) for it in table.columns)
        context.budget.begin_last_pass()
        pieces = (
            pa.record_batch(list(map(recast, it.arrays, schema.types)), schema)
            for it in encode(table, _Values()).rows(range(table.rows), None, changes, context)
        )
        storage = stored(schema, pieces, context.budget.room - context.budget.kept_bytes, folder)
        changes.report(context)
        table.check_unchanged()
    duplicate_rows = table.rows - selection.keys.rows
    schedule = Schedule(
        iter(()), range(1), duplicate_rows=duplicate_rows, order_version=call.order.order_version
    )
    job = Job(table, schedule, call.output, call.recorded(), scan.origins, len(scan.rejected), scan.format)
    return ReadTable(
        storage,
        [list(it) for it in ([table.features, table.labels] if table.labels else [table.features])],
        table.collation,
        {name: selection.positions(name) for name in selection.splits},
        as_stored(replace(describe(job), files=[])),
        folder,
        run.quiet,
    )


def _given_classes(table: Table, given: Any) -> EarlierFit:
    """Check the argument `label_classes`: one list of classes, or a dict of them by label."""
    refuse(not table.labels, "label_classes needs a label")
    if not isinstance(given, Mapping):
        refuse(table.labels[1:], "with several labels, label_classes is a dict by label")
        given = {table.labels[0]: given}
    for classes in (it for it in given.values() if not is_collection(it) or isinstance(it, set | frozenset)):
        raise wrong("label_classes", "a list of the classes in the order of their codes", classes)
    finder = ColumnFinder(table.labels)
    by_label = {finder.one("label_classes", str(name)): list(map(plain, it)) for name, it in given.items()}
    try:
        for classes in by_label.values():
            class_names(classes, "label_classes")
    except IntegrityError:
        raise OptionError("label_classes must be distinct numbers, booleans or texts") from None
    return EarlierFit("label_classes", by_label)
