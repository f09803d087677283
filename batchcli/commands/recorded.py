"""The run that a manifest records: its options, whether they fit its shards, and what to say when a repeat differs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import groupby, pairwise
from typing import Any, TypeVar

import pyarrow as pa

from batchcli.commands.call import Call
from batchcli.commands.rules import check_recorded
from batchcli.core.arrow_types import is_list
from batchcli.core.errors import InputError, IntegrityError, OptionError
from batchcli.core.messages import flag, flag_of, quoted, reason
from batchcli.core.options import refuse
from batchcli.core.plan import ORDER_VERSION
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.encodings import UnknownEncodingError
from batchcli.plan.options import OrderOptions
from batchcli.runtime.storage import files
from batchcli.samples import joins_rows
from batchcli.shards.manifest import InputRecord, Manifest, ShardRecord

Group = TypeVar("Group", InputOptions, OrderOptions, OutputOptions)
# This is far above any real count, and low enough that sums and products of counts fit 64 bits.
_LARGEST_COUNT = 2**42
# The keys among the options that mark the output of `run`: a table of results, and the commands' own bytes.
_COMMAND_MARKS = ("attach", "run")
_WRITE_AGAIN = f"to get the corrected result, run split again with {flag('--overwrite')}"


def recorded_call(name: str, manifest: Manifest) -> Call:
    """Return the options that a manifest records, after checking that its columns and shards agree with them."""
    try:
        call = _rebuild_call(manifest.options, _as_output_folder(name) if manifest.files is None else None)
        # An older release may have accepted a combination that is now refused, and its folder must still open.
        if not manifest.is_from_older_release:
            check_recorded(call.source, call.order, call.output)
        _check_columns(manifest, call.order, call.output)
        _check_shards(manifest, call.order)
    except (OptionError, TypeError, ValueError) as error:
        raise IntegrityError(
            f"{name}: the manifest is damaged: {reason(error)}; write the folder again"
        ) from error
    return call


@contextmanager
def repeating(name: str, manifest: Manifest, encoding: str | None) -> Iterator[Call]:
    """Yield the recorded call, so that it can be run again. An error of that run becomes a failed check.

    `encoding` stands in for the one that an older release guessed.
    """
    call = recorded_call(name, manifest)
    refuse(
        call.has_results, f"{name} has the results of a command, which {flag('--source')} can't make again"
    )
    if encoding is not None:
        refuse(
            not manifest.lacks_encoding,
            f"{name} records how its inputs are encoded, so leave out {flag('--encoding')}",
        )
        call = replace(call, source=replace(call.source, encoding=encoding).check_values())
    if manifest.is_from_older_release:
        call = replace(call, output=replace(call.output, names_classes=False))
    if call.unknown or manifest.order_version > ORDER_VERSION:
        raise IntegrityError(f"{name}: a newer batchcli wrote it; upgrade to check it against its source")
    try:
        check_recorded(call.source, call.order, call.output)
        yield call
    except (InputError, OptionError) as error:
        raise _explain_refusal(name, manifest, error) from error


def _explain_refusal(name: str, manifest: Manifest, error: InputError | OptionError) -> IntegrityError:
    """Return the error for a recorded run that fails when it is repeated."""
    if not (manifest.is_from_older_release and all(map(_has_recorded_size, manifest.inputs))):
        way_out = f"{flag('--source')} needs the unchanged inputs, at the paths that split was given"
        return IntegrityError(error.marked, way_out)
    opening = f"{name} matches its manifest, but an older batchcli wrote it"
    if isinstance(error, UnknownEncodingError):
        return IntegrityError(f"{opening}, and did not record the encoding that it guessed: {error.marked}")
    return IntegrityError(
        f"{opening}, from a run that has since been corrected and is now refused: {error.marked}",
        _WRITE_AGAIN,
    )


def _has_recorded_size(source: InputRecord) -> bool:
    try:
        return files.size_of(source.path) == source.bytes
    except OSError:
        return False


def explain_mismatch(name: str, manifest: Manifest, call: Call, difference: str) -> IntegrityError:
    """Return the error for a stored output that differs from what its unchanged inputs give now."""
    if not manifest.is_from_older_release:
        return IntegrityError(difference)
    opening = f"{name} matches its manifest, but an older batchcli wrote it"
    if manifest.lacks_encoding and call.source.encoding:
        return IntegrityError(
            f"{opening}, which guessed another encoding than {call.source.encoding} "
            f"or gave values that have since been corrected ({difference})",
            _WRITE_AGAIN,
        )
    order = call.order
    if manifest.order_version < order.order_version:
        corrected = f"the rows that {' and '.join(map(flag_of, order.corrected_options()))} can pick"
    elif order.max_bytes is not None:
        corrected = f"the cuts that {flag('--max-bytes')} makes"
    else:
        corrected = "some of the values that it gave"
    return IntegrityError(
        f"{opening}, and {corrected} have since been corrected, as CHANGELOG.md describes ({difference})",
        _WRITE_AGAIN,
    )


def _rebuild_call(options: dict[str, Any], folder: str | None) -> Call:
    """Return the call that a manifest's options stand for. It would write no file of --rejects or --manifest."""
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    values |= {"output": folder, "manifest": None, "rejects": os.devnull if values.get("rejects") else None}
    source = _take_group(InputOptions, values)
    order = _take_group(OrderOptions, values)
    output = _take_group(OutputOptions, values)
    inputs = source.inputs
    _require(bool(inputs) and all(isinstance(path, str) for path in inputs), "its inputs are not paths")
    marks = [values.pop(mark, False) for mark in _COMMAND_MARKS]
    return Call(source, order, output, has_results=any(marks), unknown=list(values))


def _take_group(kind: type[Group], values: dict[str, Any]) -> Group:
    """Remove one group's options from `values`, and return that group."""
    given = {field.name: values.pop(field.name) for field in fields(kind) if field.name in values}
    return kind(**given).check_values()


def _as_output_folder(folder: str) -> str:
    """Return a value for --output that stands for this folder. Some places can be read but not written."""
    return "shards" if OutputOptions(output=folder).find_bad_values() else folder


def _check_columns(manifest: Manifest, order: OrderOptions, output: OutputOptions) -> None:
    """Raise ValueError unless a manifest's schema has the index and length columns that its other entries name."""
    types = {field.name: field.type for field in manifest.schema}
    _require(0 < len(types) == len(manifest.schema), "its schema is empty, or has a name twice")
    _require(_are_counts(manifest.widths.values()), "one of its 'widths' is out of range")
    integer_columns = dict.fromkeys(manifest.lengths.values(), pa.int64())
    if output.index_column and output.index_column in types:
        integer_columns[output.index_column] = (
            pa.list_(pa.int64()) if joins_rows(order, output) else pa.int64()
        )
    for name, type in integer_columns.items():
        _require(types.get(name) == type, f"its schema has no column of integers {quoted(name)}")
    for name in manifest.lengths:
        _require(name in types and is_list(types[name]), f"its schema has no column of lists {quoted(name)}")


def _check_shards(manifest: Manifest, order: OrderOptions) -> None:
    """Raise ValueError unless a manifest's shards fit its options, are in order, and leave no batch out."""
    _require(_are_counts([manifest.source_rows, manifest.rejected_rows]), "a row count is out of range")
    splits: Sequence[str | None] = [*order.split_names] if order.split_names else [None]
    epochs = order.epoch_range
    for shard in manifest.shards:
        if not (shard.split in splits and shard.epoch in epochs and _has_possible_numbers(shard, order)):
            raise ValueError(f"the split, epoch, rank or counts of {shard.path} do not fit its options")
    by_epoch_and_split = groupby(manifest.shards, lambda shard: (shard.epoch, shard.split))
    sequences = [list(shards) for _, shards in by_epoch_and_split]
    sort_keys = [(shards[0].epoch, splits.index(shards[0].split)) for shards in sequences]
    _require(all(earlier < later for earlier, later in pairwise(sort_keys)), "its shards are out of order")
    for shards in sequences:
        _require(_is_complete_epoch(shards), f"batches are missing or out of order around {shards[0].path}")


def _has_possible_numbers(shard: ShardRecord, order: OrderOptions) -> bool:
    """Whether a run with these options could give a shard this rank and these counts."""
    tokens = shard.batch_tokens
    has_rank = shard.rank in range(order.world_size) if order.world_size else shard.rank is None
    has_tokens = len(tokens or ()) == shard.batches if order.max_tokens else tokens is None
    counts = [shard.first_batch, shard.rows, shard.bytes, *(tokens or ())]
    return has_rank and has_tokens and shard.batches > 0 and _are_counts(counts)


def _is_complete_epoch(shards: Sequence[ShardRecord]) -> bool:
    """Whether one epoch of a split has no gaps, with its ranks in order and the longer ones first."""
    stops: dict[int | None, int] = {}
    for shard in shards:
        if shard.first_batch != stops.get(shard.rank, shards[0].first_batch):
            return False
        stops[shard.rank] = shard.stop_batch
    if len(stops) == 1:
        return True
    ends = list(stops.values())
    has_every_rank = list(stops) == list(range(len(stops)))
    return has_every_rank and ends == sorted(ends, reverse=True) and ends[0] - ends[-1] <= 1


def _are_counts(values: Iterable[int]) -> bool:
    return all(0 <= value < _LARGEST_COUNT for value in values)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
