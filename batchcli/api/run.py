"""`run`."""

import inspect
import json
import os
from collections import deque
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
from batchcli.api.keywords import WrongTypeError, build, refuse_unknown, spelled_out
from batchcli.api.notes import Notes
from batchcli.commands.call import Call
from batchcli.commands.checks import GivenOptions
from batchcli.commands.rules import RUN_FUNCTION, check_run
from batchcli.commands.run import CommandRun
from batchcli.core.messages import reason
from batchcli.core.notes import Reporter
from batchcli.core.options import refuse
from batchcli.formats.input_options import InputOptions
from batchcli.plan.options import OrderOptions
from batchcli.runtime.options import RunOptions
from batchcli.runtime.storage.spool import Spool
from batchcli.write.run.batches import Batch
from batchcli.write.run.dependencies import Fingerprints, FunctionDependencies
from batchcli.write.run.options import CommandOptions, RunOutputOptions
from batchcli.write.run.work import AttemptFailed, Command, Work

# Of what a function holds, which may be itself.
_DEEPEST = 12


@spelled_out
def run(
    inputs: Any, command: Sequence[Location] | Callable[[Any], Any], **options: Unpack[RunKeywords]
) -> list[Any] | None:
    """Starts a command, or calls a function, for each batch. Each long flag of `batchcli run` is a keyword.

    With `output` or `output_file` it writes there. Otherwise it returns each batch's output as bytes, or with
    `attach`, the joined rows as dicts.

    A function gets the batch's rows as a list of dicts, and is called on several threads at once.

    >>> run({"text": ["a", "bc"]}, lambda rows: [len(it["text"]) for it in rows], attach=True)
    [{'text': 'a', 'result': 1}, {'text': 'bc', 'result': 2}]
    """
    refuse_unknown(run, options)
    given = Inputs([inputs])
    own, running = build(CommandOptions, options), build(RunOptions, options)
    output = build(RunOutputOptions, options)
    call = Call(build(InputOptions, options, inputs=given.paths), build(OrderOptions, options), output)
    is_returned = not (output.output or output.file)
    check_run(GivenOptions(call.source, call.order, output, running, own), RUN_FUNCTION)
    job, work = CommandRun(call, own, running, notes := Notes(running.quiet)), _work(command, own)
    with given.stored(running.temp_dir):
        if is_returned and not running.dry_run:
            outputs = job.each(work)
            return (
                [json.loads(it) for each in outputs for it in each.splitlines()]
                if own.attach
                else list(outputs)
            )
        deque(job.output(work), maxlen=0)
    if running.dry_run:
        held = job.sink.tally.from_journal
        notes.relay(f"dry run: would start {job.sink.started}; the journal holds {held:,}")
    return None


def _work(command: Any, options: CommandOptions) -> Work:
    if callable(command):
        refuse(options.timeout, "a function can't be ended from outside, so timeout is for a command")
        return _Function(command, options)
    if not (
        isinstance(command, list | tuple)
        and command
        and all(isinstance(it, str | os.PathLike) for it in command)
    ):
        raise WrongTypeError('command must be a function, or a list of words such as ["python", "embed.py"]')
    return Command(list(map(os.fsdecode, command)), options.seconds_allowed())


class _Function(Work):
    def __init__(self, function: Callable[[Any], Any], options: CommandOptions) -> None:
        self._function, self._options = function, options
        # What it returns is written in another way under `attach`.
        self.identity = repr((_described(function), options.attach)).encode()
        self._dependencies = FunctionDependencies(function)

    def fingerprint_dependencies(self, skipped: Collection[str]) -> Fingerprints:
        return self._dependencies(skipped)

    def attempt(self, batch: Batch, number: int, output: Spool, reporter: Reporter) -> None:
        given: Any = b"".join(batch.data.blocks())
        if self._options.batch_format == "jsonl":
            given = list(map(json.loads, given.splitlines()))
        elif self._options.batch_format == "batch":
            given = json.loads(given)
        try:
            pieces = self._written(self._function(given))
        except Exception as error:
            raise AttemptFailed(f"{type(error).__name__}: {reason(error)}".replace("\0", "")) from error
        output.extended(pieces)

    def _written(self, result: Any) -> list[bytes]:
        if isinstance(result, str | bytes | bytearray | memoryview):
            return [result.encode() if isinstance(result, str) else bytes(result)]
        if hasattr(result, "columns"):
            result = (
                pa.Table.from_pandas(result, preserve_index=False)
                if hasattr(result, "iloc")
                else pa.table(result)
            )
        result = result.to_pylist() if hasattr(result, "to_pylist") else result
        is_one = isinstance(result, Mapping) or not isinstance(result, Iterable)
        values = [] if result is None else [result] if is_one else result
        return [f"{_DUMP(it)}\n".encode() for it in values]


def _as_json(value: Any) -> Any:
    for method in filter(None, (getattr(value, it, None) for it in ("tolist", "isoformat"))):
        return method()
    raise TypeError(f"JSON can't hold the {type(value).__name__} that it returned")


_DUMP = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_json).encode


def _described(value: Any, depth: int = 0) -> object:
    """The same in every process: a function's name, code and fixed arguments, and the texts and functions it holds."""
    if depth > _DEEPEST:
        return None
    inner = partial(_described, depth=depth + 1)
    if isinstance(value, partial):
        return inner((value.func, value.args, value.keywords))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _described(value.co_consts, depth)
    if isinstance(value, Mapping):
        return inner(list(value.items()))
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, set | frozenset):
        return sorted(map(repr, map(inner, value)))
    if value is None or isinstance(value, str | bytes | Number | Enum | os.PathLike):
        return value
    parts = [getattr(value, it, None) for it in ("__code__", "__defaults__", "__kwdefaults__", "__self__")]
    parts.append(getattr(inspect.getattr_static(type(value), "__call__", None), "__code__", None))
    held = list(getattr(value, "__dict__", {}).values()) if not isinstance(value, type | ModuleType) else []
    with suppress(ValueError):
        held += (it.cell_contents for it in getattr(value, "__closure__", None) or ())
    # Numbers and containers are too often counters and caches.
    parts += (
        it for it in held if isinstance(it, str | Enum | os.PathLike | FunctionType | MethodType | partial)
    )
    return getattr(value, "__qualname__", type(value).__qualname__), inner(parts)
