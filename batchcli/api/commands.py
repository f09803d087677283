"""`split`, `batches` and `verify`."""

import json
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa

from batchcli.api.keywords import WrongTypeError, build, names_of, paths, refuse_unknown
from batchcli.api.notes import Notes
from batchcli.commands.call import Call
from batchcli.commands.pairs import check_split
from batchcli.commands.plain import PlainRun
from batchcli.commands.split import split_to_shards
from batchcli.commands.verify import verify_folder
from batchcli.core.arrow_types import inner_types, is_json
from batchcli.core.errors import OptionError
from batchcli.core.layout import Layout
from batchcli.core.options import refuse
from batchcli.formats.file_names import STDOUT
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.shards.manifest import Manifest

Location = str | os.PathLike[str]


def split(*inputs: Location | Iterable[Location], **options: Any) -> dict[str, Any]:
    """Writes shards to the folder `output`, or plain files to `output_file`, and returns their manifest.

    Each long flag is a keyword: `split("data.csv", batch_size=10, shuffle=True, output="out")`.
    """
    if options.get("output") is None and options.get("output_file") in (None, STDOUT):
        raise OptionError(
            "split() needs output=FOLDER or output_file=PATH; batches() yields the batches instead"
        )
    call, run = _call("split", inputs, options)
    if call.output.output:
        return _as_stored(split_to_shards(call, run, Notes(run.quiet)).manifest)
    refuse(call.order.stream, "split() returns a manifest, which a stream does not have; use batches()")
    plain = PlainRun(call, run, Notes(run.quiet), wants_manifest=True)
    deque(plain.output(), maxlen=0)
    return _as_stored(plain.manifest)


def batches(*inputs: Location | Iterable[Location], **options: Any) -> Generator[dict[str, Any], None, None]:
    """Yields, as dicts, the JSON lines of `batchcli split`. Each long flag is a keyword.

    The options are checked at once, and the input is read when the first batch is asked for.
    """
    if options.get("output") is not None:
        raise OptionError("batches() writes nothing, so it takes no output; split() writes shards")
    refuse(
        not build(OutputOptions, options).writes_lines,
        "batches() yields dicts, so it takes no output_file, format or verbatim; split() writes files",
    )
    return _batches(*_call("batches", inputs, options))


def verify(
    folder: Location,
    source: bool = False,
    *,
    num_workers: int | None = None,
    memory_limit: str | int | None = None,
    temp_dir: Location | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Returns a shard folder's manifest if the folder matches it, and raises IntegrityError if not.

    With `source`, the inputs are read again and every row is checked.
    """
    if not isinstance(folder, str | os.PathLike):
        raise WrongTypeError(f"folder must be a path, not a {type(folder).__name__}")
    if not isinstance(source, bool):
        raise WrongTypeError(f"source must be True or False, not {source!r}: the manifest names the inputs")
    options = {"num_workers": num_workers, "memory_limit": memory_limit, "temp_dir": temp_dir, "quiet": quiet}
    run = build(RunOptions, options)
    return _as_stored(verify_folder(os.fspath(folder), source, run, Notes(run.quiet)))


def _call(function: str, inputs: Iterable[object], options: Mapping[str, object]) -> tuple[Call, RunOptions]:
    refuse_unknown(function, options, names_of(InputOptions, OrderOptions, OutputOptions, RunOptions))
    source, run = build(InputOptions, options, inputs=paths(inputs)), build(RunOptions, options)
    call = Call(source, build(OrderOptions, options), build(OutputOptions, options))
    check_split(call, run)
    return call, run


def _batches(call: Call, run: RunOptions) -> Generator[dict[str, Any], None, None]:
    plain = PlainRun(call, run, Notes(run.quiet))
    with closing(plain.output()) as blocks:
        for lines in blocks:
            yield from map(_LineParser(plain.sink.job.table.layout).parse, bytes(lines).splitlines())


def _as_stored(manifest: Manifest) -> dict[str, Any]:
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
