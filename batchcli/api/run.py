"""The command `run` as a function, which can call a Python function in place of a program."""

import inspect
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Unpack

import pyarrow as pa

from batchcli.api.inputs import Inputs
from batchcli.api.keyword_types import Location, RunKeywords
from batchcli.api.keywords import WrongTypeError, build_options, list_keywords, refuse_unknown_keywords
from batchcli.api.notes import Notes
from batchcli.commands.call import Call
from batchcli.commands.checks import GivenOptions
from batchcli.commands.rules import RUN_FUNCTION, check_run
from batchcli.commands.run import CommandRun
from batchcli.core.messages import reason
from batchcli.core.notes import Reporter
from batchcli.core.options import refuse
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.spool import Spool
from batchcli.write.run.batches import CommandBatch
from batchcli.write.run.dependencies import Fingerprints, FunctionDependencies
from batchcli.write.run.options import CommandOptions, RunOutputOptions
from batchcli.write.run.work import AttemptFailed, CommandWork, Work

# How deep to look into what a function holds, which may include the function itself.
_DEEPEST = 12


@list_keywords
def run(
    inputs: Any, command: Sequence[Location] | Callable[[Any], Any], **options: Unpack[RunKeywords]
) -> list[Any] | None:
    """Start a command, or call a function, for each batch. Each long flag of `batchcli run` is a keyword.

    With `output` or `output_file` it writes there. Otherwise it returns each batch's output as bytes, or with
    `attach`, the joined rows as dicts.

    A function gets the batch's rows as a list of dicts, and is called on several threads at once.

    >>> run({"text": ["a", "bc"]}, lambda rows: [len(row["text"]) for row in rows], attach=True)
    [{'text': 'a', 'result': 1}, {'text': 'bc', 'result': 2}]
    """
    refuse_unknown_keywords(run, options)
    input_tables = Inputs([inputs])
    command_options = build_options(CommandOptions, options)
    run_options = build_options(RunOptions, options)
    output_options = build_options(RunOutputOptions, options)
    call = Call(
        build_options(InputOptions, options, inputs=input_tables.paths),
        build_options(OrderOptions, options),
        output_options,
    )
    check_run(
        GivenOptions(call.source, call.order, output_options, run_options, command_options), RUN_FUNCTION
    )
    notes = Notes(run_options.quiet)
    command_run = CommandRun(call, command_options, run_options, notes)
    work = _make_work(command, command_options)
    with (
        input_tables.store_tables(run_options.temp_dir),
        command_run.open(work, piece_for_each_batch=True) as pieces,
    ):
        outputs = list(map(bytes, pieces))
    if run_options.dry_run:
        journaled_batches = command_run.sink.counts.from_journal
        notes.relay(
            f"dry run: would start {command_run.sink.describe_started()}; the journal holds {journaled_batches:,}"
        )
    if run_options.dry_run or output_options.output or output_options.file:
        return None
    if command_options.attach:
        return [json.loads(line) for lines in outputs for line in lines.splitlines()]
    return outputs


def _make_work(command: Any, options: CommandOptions) -> Work:
    if callable(command):
        refuse(options.timeout, "a function can't be ended from outside, so timeout is for a command")
        return _FunctionWork(command, options)
    is_word_list = isinstance(command, list | tuple) and len(command) > 0
    if not (is_word_list and all(isinstance(word, str | os.PathLike) for word in command)):
        raise WrongTypeError('command must be a function, or a list of words such as ["python", "embed.py"]')
    return CommandWork(list(map(os.fsdecode, command)), options.seconds_allowed())


class _FunctionWork(Work):
    """Calls a Python function for each attempt."""

    def __init__(self, function: Callable[[Any], Any], options: CommandOptions) -> None:
        self._function = function
        self._batch_format = options.batch_format
        # Stored journals go by these bytes, so their form must not change.
        self.identity = repr((_describe_stably(function), options.attach)).encode()
        self._dependencies = FunctionDependencies(function)

    def fingerprint_dependencies(self, skipped: Collection[str]) -> Fingerprints:
        return self._dependencies(skipped)

    def attempt(self, batch: CommandBatch, number: int, output: Spool, reporter: Reporter) -> None:
        argument = self._parse_batch(b"".join(batch.data.blocks()))
        try:
            pieces = _encode_result(self._function(argument))
        except Exception as error:
            raise AttemptFailed(f"{type(error).__name__}: {reason(error)}".replace("\0", "")) from error
        output.extended(pieces)

    def _parse_batch(self, data: bytes) -> Any:
        if self._batch_format == "batch":
            return json.loads(data)
        if FORMATS[self._batch_format].has_json_records:
            return list(map(json.loads, data.splitlines()))
        return data


def _encode_result(result: Any) -> list[bytes]:
    """Return a function's result as its output: text and bytes as they are, and else a line of JSON for each item."""
    if result is None:
        return []
    if isinstance(result, str):
        return [result.encode()]
    if isinstance(result, bytes | bytearray | memoryview):
        return [bytes(result)]
    if hasattr(result, "columns"):
        is_pandas = hasattr(result, "iloc")
        result = pa.Table.from_pandas(result, preserve_index=False) if is_pandas else pa.table(result)
    if hasattr(result, "to_pylist"):
        result = result.to_pylist()
    is_one_item = isinstance(result, Mapping) or not isinstance(result, Iterable)
    items = [result] if is_one_item else result
    return [f"{_dump_json(item)}\n".encode() for item in items]


def _convert_for_json(value: Any) -> Any:
    """Return an array, a NumPy number or a date as something that JSON can hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"JSON can't hold the {type(value).__name__} that it returned")


_dump_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_convert_for_json).encode


def _describe_stably(value: Any, depth: int = 0) -> object:
    """Return a form of a function, or of a value that it holds, whose repr is the same in every process."""
    if depth > _DEEPEST:
        return None
    describe = partial(_describe_stably, depth=depth + 1)
    if isinstance(value, partial):
        return describe((value.func, value.args, value.keywords))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _describe_stably(value.co_consts, depth)
    if isinstance(value, Mapping):
        return describe(list(value.items()))
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item)) for item in value)
    if value is None or isinstance(value, str | bytes | Number | Enum | os.PathLike):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__), describe(_list_identifying_parts(value))


def _list_identifying_parts(function: Any) -> list[Any]:
    """Return the code and the fixed arguments of a callable, and the texts and functions that it holds."""
    parts = [
        getattr(function, name, None) for name in ("__code__", "__defaults__", "__kwdefaults__", "__self__")
    ]
    call_method = inspect.getattr_static(type(function), "__call__", None)
    parts.append(getattr(call_method, "__code__", None))
    held = [] if isinstance(function, type | ModuleType) else list(getattr(function, "__dict__", {}).values())
    # A cell is empty until its variable is assigned.
    with suppress(ValueError):
        held += (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    # Numbers and containers are left out, since they are too often counters and caches.
    identifying = (str, Enum, os.PathLike, FunctionType, MethodType, partial)
    return parts + [value for value in held if isinstance(value, identifying)]
