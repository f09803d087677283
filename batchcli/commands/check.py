"""`check`: looks for leaks between tables, or between the splits of a shard folder."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pyarrow as pa

from batchcli.commands.call import Call
from batchcli.commands.cat import StoredFolder
from batchcli.commands.flow import FileSource
from batchcli.commands.output import make_plain_files, write_output
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.json_cells import JsonCells, json_strings
from batchcli.core.messages import flag
from batchcli.core.notes import HeldNotes, Reporter
from batchcli.core.options import split_commas
from batchcli.core.passes import SelectedRows, each_chunk, row_ids_at
from batchcli.core.paths import StandIn, join_path
from batchcli.core.table import Table
from batchcli.core.tuning import Tuning
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.leaks import list_compared_columns, with_dense_columns
from batchcli.leaks.comparing import Comparison, Finding, NamedTable
from batchcli.plan.options import OrderOptions
from batchcli.read.inputs import list_inputs
from batchcli.read.scan import Files
from batchcli.runtime.options import RunOptions
from batchcli.runtime.resources import create_context
from batchcli.runtime.storage.scratch import Scratch, spilling
from batchcli.similarity.texts import TextStore

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 200
# The first columns of the file of -O.
_LISTED = ("leak", "table", "row", "match_table", "match_row", "similarity")


@dataclass(frozen=True)
class LeakExample:
    row: int
    match_row: int
    similarity: float | None
    values: str  # the row's compared values, as JSON that may be cut short


@dataclass(frozen=True)
class CheckResult:
    """What one way of comparing has found in one pair of tables."""

    kind: str  # rows, group, time, near or overlap
    table: str  # the later of the two, whose rows are counted
    match_table: str
    columns: list[str]
    what: str
    rows: int
    leaked_rows: int
    examples: list[LeakExample]


@dataclass(frozen=True)
class CheckReport:
    leak: bool
    tables: list[str]
    checks: list[CheckResult]


def check_tables(
    source: InputOptions, order: OrderOptions, output: OutputOptions, run: RunOptions, reporter: Reporter
) -> CheckReport:
    """Compare each pair of the tables that the inputs name, and write the offending rows if `output` names a file."""
    table_paths = _list_tables(source.inputs, run.tuning)
    input_files = [entry.file for path in table_paths for entry in list_inputs([path], Reporter())]
    results = []
    with Scratch(None) as scratch:
        offences_file = StandIn.of("offending rows", scratch.new_path())
        with create_context(run, reporter, input_files) as context:
            tables = _read_tables(table_paths, source, order, context)
            _check_excluded(source, tables)
            for earlier, later in combinations(tables, 2):
                for finding in _compare(Comparison(later, earlier, context, is_other_first=True), order):
                    results.append(_summarise(finding, later, earlier, context))
                    if output.output_file:
                        _append_offences(str(offences_file.content), finding, later, earlier, context)
            for named_table in tables:
                named_table.table.check_unchanged()
        report = CheckReport(
            any(result.leaked_rows for result in results), [table.name for table in tables], results
        )
        if output.output_file:
            _convert_offences(offences_file, report.leak, output, input_files, run, reporter)
    return report


def _list_tables(inputs: Sequence[str], tuning: Tuning) -> list[str]:
    """Return the path of each table: the inputs, or the splits of a shard folder that is named alone."""
    if len(inputs) > 1:
        return list(inputs)
    first, *others = list_inputs(inputs, Reporter())
    if others or not first.shard_folder:
        raise OptionError(
            "check compares two or more tables, or the splits of one shard folder",
            "name each part, as in data/train data/test",
        )
    folder = StoredFolder(first.path, first.shard_folder, tuning)
    filled = [split for split in folder.splits if any(shard.split == split for shard in folder.shards)]
    if len(filled) < 2:
        raise OptionError(f"{folder.path} has no two splits to compare; name another table after it")
    return [join_path(first.path, split) for split in filled]


def _read_tables(
    paths: Sequence[str], source: InputOptions, order: OrderOptions, context: Context
) -> list[NamedTable]:
    """Scan the tables. If all are LIBSVM, their rows stay sparse unless an option needs a feature's column."""
    table_files = [Files.find(replace(source, inputs=(path,)), context).locate(context) for path in paths]
    keys = split_commas([*source.exclude, *filter(None, (order.group, order.time))])
    if all(files.are_sparse(source, context) for files in table_files):
        source = replace(source, only_used=(*keys, *list_compared_columns(order)), compares_rows=True)
    else:
        source = with_dense_columns(source)
    return [
        _read_table(files, replace(source, inputs=(path,)), context)
        for path, files in zip(paths, table_files, strict=True)
    ]


def _read_table(files: Files, source: InputOptions, context: Context) -> NamedTable:
    """Scan one table. A column with no value, such as a test set's blank label, would hide every equal row."""
    named = NamedTable.read(files, source, context)
    blank = {column.name for column in named.table.columns if pa.types.is_null(column.type)}
    content = [name for name in named.content if name not in blank]
    return replace(named, content=content or named.content)


def _check_excluded(source: InputOptions, tables: Sequence[NamedTable]) -> None:
    """Refuse a name in --exclude that no table has. With a mistyped id, equal rows would pass for different."""
    for name in tables[0].finder.parts(source.exclude) if tables else ():
        if not any(named.finder.has(name) for named in tables):
            tables[0].find_column(flag("--exclude"), name)


def _compare(comparison: Comparison, order: OrderOptions) -> Iterator[Finding]:
    """Yield each finding for one pair. Whole rows are compared unless COL:OTHER shows that the tables are unlike."""
    groups = split_commas([order.group]) if order.group else []
    near = order.near_rule
    overlap = order.overlap_rule
    entries = [*groups, order.time, near and near.column, overlap and overlap.column]
    if order.match or not any(comparison.names_apart(entry) for entry in entries if entry):
        yield comparison.find_equal_rows(order.match)
    yield from map(comparison.find_shared_values, groups)
    if order.time is not None:
        yield comparison.find_early_times(order.time)
    if near:
        yield comparison.find_similar(near)
    if overlap:
        yield comparison.find_passages(overlap)


def _summarise(finding: Finding, later: NamedTable, earlier: NamedTable, context: Context) -> CheckResult:
    """Return the report's entry for a finding: how many rows of the later table leak, with a few examples."""
    leaked_rows = np.flatnonzero(finding.matches >= 0)
    examples = []
    for row in leaked_rows[:_EXAMPLES].tolist():
        (values,) = _write_members(later.table, finding.columns, np.array([row]), "", context)
        values_text = values[0].as_py()
        similarity = None if finding.similarities is None else round(float(finding.similarities[row]), 4)
        examples.append(
            LeakExample(
                row=int(row_ids_at(later.table.row_ids, np.array([row]))[0]),
                match_row=int(row_ids_at(earlier.table.row_ids, finding.matches[[row]])[0]),
                similarity=similarity,
                values=values_text
                if len(values_text) <= _EXAMPLE_CHARACTERS
                else f"{values_text[:_EXAMPLE_CHARACTERS]}...",
            )
        )
    columns = [column.name for column in finding.columns]
    return CheckResult(
        finding.kind,
        later.name,
        earlier.name,
        columns,
        finding.what,
        later.table.rows,
        len(leaked_rows),
        examples,
    )


def _write_members(
    table: Table, columns: Sequence[Column], rows: Ints, prefix: str, context: Context
) -> Iterator[pa.Array]:
    """Yield, a chunk at a time, these ascending rows as the members of JSON objects, with a prefix on each key."""
    keys = json_strings([prefix + column.name for column in columns])
    encode = JsonCells("string").encode

    def write_chunk(start: int, chunk: Chunk) -> pa.Array:
        members = [
            text.concat(f"{key}:", encode(cells)) for key, cells in zip(keys, chunk.cells(), strict=True)
        ]
        return text.concat(*members, separator=",")

    return each_chunk(SelectedRows(table.source, rows), columns, write_chunk, context)


def _append_offences(
    path: str, finding: Finding, later: NamedTable, earlier: NamedTable, context: Context
) -> None:
    """Add a JSON line to the file for each offending row, with the row that it matches."""
    offending_rows = np.flatnonzero(finding.matches >= 0)
    matched_rows, match_of_offence = np.unique(finding.matches[offending_rows], return_inverse=True)
    row_ids = row_ids_at(later.table.row_ids, offending_rows)
    match_ids = row_ids_at(earlier.table.row_ids, finding.matches[offending_rows])
    with TextStore(context) as match_texts, spilling(path), open(path, "ab") as file:
        for members in _write_members(earlier.table, earlier.table.columns, matched_rows, "match.", context):
            match_texts.add(members)
        match_texts.seal()
        offence = 0
        for members in _write_members(later.table, later.table.columns, offending_rows, "row.", context):
            for row_members in members.to_pylist():
                similarity = (
                    None if finding.similarities is None else finding.similarities[offending_rows[offence]]
                )
                facts = (
                    finding.kind,
                    later.name,
                    int(row_ids[offence]),
                    earlier.name,
                    int(match_ids[offence]),
                    similarity,
                )
                unclosed_object = json.dumps(dict(zip(_LISTED, facts, strict=True))).removesuffix("}")
                match_members = match_texts.fetch(match_of_offence[offence : offence + 1])[0].as_py()
                file.write(f"{unclosed_object},{row_members},{match_members}}}\n".encode())
                offence += 1


def _convert_offences(
    offences: StandIn,
    has_rows: bool,
    output: OutputOptions,
    inputs: Sequence[str],
    run: RunOptions,
    reporter: Reporter,
) -> None:
    """Write the JSON lines of the offending rows to the file of -O, in its format. It may replace no input."""
    assert output.output_file
    if not has_rows:
        with spilling(str(offences.content)), open(offences.content, "w") as file:
            file.write(",".join(_LISTED) + "\n")
    source = InputOptions((offences,), input_format="jsonl" if has_rows else "csv")
    call = Call(source, OrderOptions(), output)
    silent = HeldNotes(reporter)
    destination = make_plain_files(output.output_file, call, run, inputs)
    write_output(call, FileSource(source, silent), run, silent, destination=destination)
