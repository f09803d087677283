"""`split`, `batches` and `verify`."""

import json
import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

from batchcli.api.keywords import WrongTypeError, build, names_of, paths, refuse_unknown
from batchcli.api.lines import LineParser
from batchcli.api.notes import Notes
from batchcli.commands.call import Call
from batchcli.commands.split import check_split, split_to_lines, split_to_shards
from batchcli.commands.verify import verify_folder
from batchcli.core.errors import OptionError
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.shards.manifest import Manifest
from batchcli.write.lines import LinesSink

Location = str | os.PathLike[str]


def split(*inputs: Location | Iterable[Location], **options: Any) -> dict[str, Any]:
    """Writes shards to the folder `output`, as `batchcli split -o` does, and returns their manifest.

    Each long flag is a keyword: `split("data.csv", batch_size=10, shuffle=True, output="out")`.
    """
    if options.get("output") is None:
        raise OptionError("split() needs output=FOLDER; batches() yields the batches instead")
    call, run = _call("split", inputs, options)
    return _as_stored(split_to_shards(call, run, Notes(run.quiet)).manifest)


def batches(*inputs: Location | Iterable[Location], **options: Any) -> Generator[dict[str, Any], None, None]:
    """Yields, as dicts, the JSON lines of `batchcli split`. Each long flag is a keyword.

    The options are checked at once, and the input is read when the first batch is asked for.
    """
    if options.get("output") is not None:
        raise OptionError("batches() writes nothing, so it takes no output; split() writes shards")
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
    run = build(
        RunOptions,
        {"num_workers": num_workers, "memory_limit": memory_limit, "temp_dir": temp_dir, "quiet": quiet},
    )
    return _as_stored(verify_folder(os.fspath(folder), source, run, Notes(run.quiet)))


def _call(function: str, inputs: Iterable[object], options: Mapping[str, object]) -> tuple[Call, RunOptions]:
    refuse_unknown(function, options, names_of(InputOptions, OrderOptions, OutputOptions, RunOptions))
    source, run = build(InputOptions, options, inputs=paths(inputs)), build(RunOptions, options)
    call = Call(source, build(OrderOptions, options), build(OutputOptions, options))
    check_split(call, run)
    return call, run


def _batches(call: Call, run: RunOptions) -> Generator[dict[str, Any], None, None]:
    with closing(split_to_lines(call, run, sink := LinesSink(), Notes(run.quiet))) as blocks:
        for lines in blocks:
            yield from map(LineParser(sink.layout).parse, bytes(lines).splitlines())


def _as_stored(manifest: Manifest) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(manifest.encode())
    return stored
