"""`split`, `batches` and `verify`."""

import json
import os
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from decimal import Decimal
from typing import Any, Unpack

import orjson
import pyarrow as pa

from batchcli.api.inputs import Inputs
from batchcli.api.keyword_types import Location, SplitKeywords
from batchcli.api.keywords import WrongTypeError, build, refuse_unknown, spelled_out
from batchcli.api.notes import Notes
from batchcli.commands.call import Call
from batchcli.commands.checks import GivenOptions, Rule
from batchcli.commands.plain import PlainRun
from batchcli.commands.rules import BATCHES_FUNCTION, SPLIT_FUNCTION, check_split
from batchcli.commands.split import split_to_shards
from batchcli.commands.verify import verify_folder
from batchcli.core.arrow_types import inner_types, is_json
from batchcli.core.table import Layout
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.shards.manifest import Manifest


@spelled_out
def split(*inputs: Any, **options: Unpack[SplitKeywords]) -> dict[str, Any]:
    """Writes shards to the folder `output`, or plain files to `output_file`, and returns their manifest.

    An input is a path, a DataFrame, an Arrow table, a Hugging Face dataset, or a list of those. Each long flag
    is a keyword.

    >>> split({"x": [1, 2, 3]}, batch_size=2, shuffle=True, seed=0, output="out")["batches"]
    2
    """
    given = Inputs(inputs)
    call, run = _call(split, given, options, SPLIT_FUNCTION)
    with given.stored(run.temp_dir):
        if call.output.output:
            return as_stored(split_to_shards(call, run, Notes(run.quiet)).manifest)
        plain = PlainRun(call, run, Notes(run.quiet), wants_manifest=True)
        deque(plain.output(), maxlen=0)
    return as_stored(plain.manifest)


@spelled_out
def batches(*inputs: Any, **options: Unpack[SplitKeywords]) -> Generator[dict[str, Any], None, None]:
    """Yields, as dicts, the JSON lines of `batchcli split`. Each long flag is a keyword.

    The options are checked at once, and the input is read when the first batch is asked for.

    >>> [it["features"] for it in batches({"x": [1, 2, 3]}, batch_size=2)]
    [[[1], [2]], [[3]]]
    """
    given = Inputs(inputs)
    return _batches(given, *_call(batches, given, options, BATCHES_FUNCTION))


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
    """Returns a shard folder's manifest if the folder matches it, and raises IntegrityError if not.

    With `source`, the inputs are read again and every row is checked. `encoding` is for a folder of batchcli 0.1,
    which does not record the encoding that was guessed for its inputs.

    >>> manifest = split("sample_data/data.csv", output="out")
    >>> verify("out", source=True) == manifest
    True
    """
    if not isinstance(folder, str | os.PathLike):
        raise WrongTypeError(f"folder must be a path, not a {type(folder).__name__}")
    if not isinstance(source, bool):
        raise WrongTypeError(f"source must be True or False, not {source!r}: the manifest names the inputs")
    if not isinstance(encoding, str | None):
        raise WrongTypeError(f"encoding must be a name such as 'cp1252', not {encoding!r}")
    options = {"num_workers": num_workers, "memory_limit": memory_limit, "temp_dir": temp_dir, "quiet": quiet}
    run = build(RunOptions, options).check_values()
    return as_stored(verify_folder(os.fspath(folder), source, encoding, run, Notes(run.quiet)))


def _call(
    function: Callable[..., Any], inputs: Inputs, options: Mapping[str, object], own_rules: Sequence[Rule]
) -> tuple[Call, RunOptions]:
    refuse_unknown(function, options)
    source, run = build(InputOptions, options, inputs=inputs.paths), build(RunOptions, options)
    call = Call(source, build(OrderOptions, options), build(OutputOptions, options))
    check_split(GivenOptions(call.source, call.order, call.output, run), own_rules)
    return call, run


def _batches(inputs: Inputs, call: Call, run: RunOptions) -> Generator[dict[str, Any], None, None]:
    plain = PlainRun(call, run, Notes(run.quiet))
    with inputs.stored(run.temp_dir), closing(plain.output()) as blocks:
        for lines in blocks:
            yield from map(_LineParser(plain.sink.job.table.layout).parse, bytes(lines).splitlines())


def as_stored(manifest: Manifest) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(manifest.encode())
    return stored


class _LineParser:
    """Parses JSON lines without losing a digit."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        types = [column.type for column in layout.columns]
        self._decimals = {at for at, type in enumerate(types) if _holds(type, pa.types.is_decimal)}
        # orjson is faster, but rounds the integers beyond 64 bits that a JSON column may hold.
        needs_json = self._decimals or any(_holds(it, is_json) for it in types)
        self._loads: Callable[[bytes], Any] = json.loads if needs_json else orjson.loads

    def parse(self, line: bytes) -> dict[str, Any]:
        batch: dict[str, Any] = self._loads(line)
        if self._decimals:
            self._restore_decimals(batch, json.loads(line, parse_float=Decimal))
        return batch

    def _restore_decimals(self, batch: dict[str, Any], exact: dict[str, Any]) -> None:
        for key, positions in (("features", self._layout.features), ("labels", self._layout.labels)):
            for nth, at in enumerate(positions):
                if at not in self._decimals:
                    continue
                name = self._layout.columns[at].name
                if key == "labels" and len(positions) == 1:
                    batch[key] = exact[key]
                elif isinstance(batch[key], dict):
                    batch[key][name] = exact[key][name]
                else:
                    for row, exact_row in zip(batch[key], exact[key], strict=True):
                        place = name if isinstance(row, dict) else nth
                        row[place] = exact_row[place]


def _holds(type: pa.DataType, wanted: Callable[[pa.DataType], bool]) -> bool:
    return wanted(type) or any(_holds(it, wanted) for it in inner_types(type))
