"""The commands `split` and `verify` as functions, and `batches`, which yields what `split` would print."""

import json
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import Any, Unpack

import orjson
import pyarrow as pa

from batchcli.api.inputs import Inputs
from batchcli.api.keyword_types import CheckKeywords, Location, SplitKeywords
from batchcli.api.keywords import WrongTypeError, build_options, list_keywords, refuse_unknown_keywords
from batchcli.api.notes import Notes
from batchcli.commands.call import Call
from batchcli.commands.checks import GivenOptions, Rule
from batchcli.commands.flow import FileSource
from batchcli.commands.output import open_output, write_output
from batchcli.commands.rules import BATCHES_FUNCTION, SPLIT_FUNCTION, check_leak_search, check_split
from batchcli.core.arrow_types import inner_types, is_json
from batchcli.core.table import Layout
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.shards.manifest import Manifest


@list_keywords
def split(*inputs: Any, **options: Unpack[SplitKeywords]) -> dict[str, Any]:
    """Write shards to the folder `output`, or plain files to `output_file`, and return their manifest.

    An input is a path, a DataFrame, an Arrow table, a Hugging Face dataset, or a list of those. Each long flag
    is a keyword. If {fold} in `output_file` makes it write every fold, the result is {"folds": their manifests}.

    >>> split({"x": [1, 2, 3]}, batch_size=2, shuffle=True, seed=0, output="out")["batches"]
    2
    """
    given = Inputs(inputs)
    call, run = _check_call(split, given, options, SPLIT_FUNCTION)
    notes = Notes(run.quiet)
    with given.store_tables(run.temp_dir):
        manifests = []
        for own_call in call.for_each_fold(notes):
            files = FileSource(call.source, notes, call.output.output, run.dry_run)
            manifest = write_output(own_call, files, run, notes, wants_manifest=True).manifest
            assert manifest
            manifests.append(as_stored(manifest))
    return {"folds": manifests} if len(manifests) > 1 else manifests[0]


@list_keywords
def batches(*inputs: Any, **options: Unpack[SplitKeywords]) -> Generator[dict[str, Any], None, None]:
    """Yield, as dicts, the JSON lines of `batchcli split`. Each long flag is a keyword.

    The options are checked at once, and the input is read when the first batch is asked for.

    >>> [batch["features"] for batch in batches({"x": [1, 2, 3]}, batch_size=2)]
    [[[1], [2]], [[3]]]
    """
    given = Inputs(inputs)
    return _yield_batches(given, *_check_call(batches, given, options, BATCHES_FUNCTION))


@list_keywords
def check(*tables: Any, **options: Unpack[CheckKeywords]) -> dict[str, Any]:
    """Look for leaks between each pair of tables, or of a shard folder's splits, and return what `--json` prints.

    >>> check({"user": ["a", "b"], "x": [1, 2]}, {"user": ["b"], "x": [3]}, group="user")["leak"]
    True
    """
    from batchcli.commands.check import check_tables

    refuse_unknown_keywords(check, options)
    given = Inputs(tables)
    source = build_options(InputOptions, options, inputs=given.paths)
    order = build_options(OrderOptions, options)
    output = build_options(OutputOptions, options)
    run = build_options(RunOptions, options)
    check_leak_search(GivenOptions(source, order, output, run))
    with given.store_tables(run.temp_dir):
        return asdict(check_tables(source, order, output, run, Notes(run.quiet)))


def verify(
    folder: Location,
    source: bool = False,
    *,
    encoding: str | None = None,
    num_workers: int | None = None,
    memory_limit: str | int | None = None,
    temp_dir: Location | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Return a shard folder's manifest if the folder matches it, and raise IntegrityError if not.

    With `source`, the inputs are read again and every row is checked. `encoding` is for a folder of batchcli 0.1,
    which does not record the encoding that was guessed for its inputs.

    >>> manifest = split("sample_data/data.csv", output="out")
    >>> verify("out", source=True) == manifest
    True
    """
    from batchcli.commands.verify import verify_output

    if not isinstance(folder, str | os.PathLike):
        raise WrongTypeError(f"folder must be a path, not a {type(folder).__name__}")
    if not isinstance(source, bool):
        raise WrongTypeError(f"source must be True or False, not {source!r}: the manifest names the inputs")
    if not isinstance(encoding, str | None):
        raise WrongTypeError(f"encoding must be a name such as 'cp1252', not {encoding!r}")
    options = {"num_workers": num_workers, "memory_limit": memory_limit, "temp_dir": temp_dir, "quiet": quiet}
    run = build_options(RunOptions, options).check_values()
    return as_stored(verify_output(os.fspath(folder), source, encoding, run, Notes(run.quiet)))


def _check_call(
    function: Callable[..., Any], inputs: Inputs, options: Mapping[str, object], own_rules: Sequence[Rule]
) -> tuple[Call, RunOptions]:
    """Turn a function's keywords into groups of options, and refuse any that are unknown or in conflict."""
    refuse_unknown_keywords(function, options)
    source = build_options(InputOptions, options, inputs=inputs.paths)
    run = build_options(RunOptions, options)
    call = Call(source, build_options(OrderOptions, options), build_options(OutputOptions, options))
    check_split(GivenOptions(call.source, call.order, call.output, run), own_rules)
    return call, run


def _yield_batches(inputs: Inputs, call: Call, run: RunOptions) -> Generator[dict[str, Any], None, None]:
    notes = Notes(run.quiet)
    files = FileSource(call.source, notes, dry_run=run.dry_run)
    with inputs.store_tables(run.temp_dir), open_output(call, files, run, notes) as output:
        for lines in output.stdout:
            # The types of a stream's columns may change from one piece to the next.
            parser = _LineParser(output.sink.job.table.layout)
            yield from map(parser.parse, bytes(lines).splitlines())


def as_stored(manifest: Manifest) -> dict[str, Any]:
    """Return a manifest as `json.load` would read it from its file."""
    stored: dict[str, Any] = json.loads(manifest.encode())
    return stored


class _LineParser:
    """Parses the JSON line of a batch without losing a digit."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        types = [column.type for column in layout.columns]
        self._decimal_columns = {
            position for position, type in enumerate(types) if _contains_type(type, pa.types.is_decimal)
        }
        # orjson is faster, but rounds the integers beyond 64 bits that a JSON column may hold.
        needs_json = self._decimal_columns or any(_contains_type(type, is_json) for type in types)
        self._loads: Callable[[bytes], Any] = json.loads if needs_json else orjson.loads

    def parse(self, line: bytes) -> dict[str, Any]:
        batch: dict[str, Any] = self._loads(line)
        if self._decimal_columns:
            exact = json.loads(line, parse_float=Decimal)
            for key, positions in (("features", self._layout.features), ("labels", self._layout.labels)):
                self._restore_decimals(batch, exact, key, positions)
        return batch

    def _restore_decimals(
        self, batch: dict[str, Any], exact: dict[str, Any], key: str, positions: Sequence[int]
    ) -> None:
        """Copy the decimal columns of one member from `exact`, in which every fraction was parsed as a Decimal."""
        for index, position in enumerate(positions):
            if position not in self._decimal_columns:
                continue
            name = self._layout.columns[position].name
            if key == "labels" and len(positions) == 1:
                batch[key] = exact[key]
            elif isinstance(batch[key], dict):
                batch[key][name] = exact[key][name]
            else:
                for row, exact_row in zip(batch[key], exact[key], strict=True):
                    place = name if isinstance(row, dict) else index
                    row[place] = exact_row[place]


def _contains_type(type: pa.DataType, is_wanted: Callable[[pa.DataType], bool]) -> bool:
    """Whether a type, or any type that is nested in it, is of the wanted kind."""
    return is_wanted(type) or any(_contains_type(inner, is_wanted) for inner in inner_types(type))
