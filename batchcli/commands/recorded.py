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
from batchcli.formats.text.validation import UnknownEncodingError
from batchcli.plan.options import OrderOptions
from batchcli.runtime.storage import files
from batchcli.samples import joins_rows
from batchcli.shards.manifest import InputRecord, Manifest, ShardRecord

Group = TypeVar("Group", InputOptions, OrderOptions, OutputOptions)
# Far above any real count, and low enough that sums and products of counts fit 64 bits.
_LARGEST_COUNT = 2**42
_WRITE_AGAIN = f"to get the corrected result, run split again with {flag('--overwrite')}"


def recorded_call(folder: str, manifest: Manifest) -> Call:
    """The options of `split`, once the manifest's columns and shards have been found to agree with them."""
    try:
        call = _call(folder, manifest.options, manifest.files is None)
        # An older release may have accepted a combination that is now refused, and its folder must still open.
        if not manifest.is_from_older_release:
            check_recorded(call.source, call.order)
        _check_columns(manifest, call.output)
        _check_shards(manifest, call.order)
    except (OptionError, TypeError, ValueError) as error:
        raise IntegrityError(
            f"{folder}: the manifest is damaged: {reason(error)}; write the folder again"
        ) from error
    return call


@contextmanager
def remaking(name: str, manifest: Manifest, encoding: str | None) -> Iterator[Call]:
    """Yield the recorded call, so that it can be run again. An error of that run becomes a failed check.

    `encoding` stands in for the one that an older release guessed.
    """
    call = recorded_call(name, manifest)
    if encoding is not None:
        refuse(
            not manifest.lacks_encoding,
            f"{name} records how its inputs are encoded, so leave out {flag('--encoding')}",
        )
        call = replace(call, source=replace(call.source, encoding=encoding).check_values())
    refuse(
        call.has_results, f"{name} has the results of a command, which {flag('--source')} can't make again"
    )
    if call.unknown or manifest.order_version > ORDER_VERSION:
        raise IntegrityError(f"{name}: a newer batchcli wrote it; upgrade to check it against its source")
    try:
        check_recorded(call.source, call.order)
        yield call
    except (InputError, OptionError) as error:
        if manifest.is_from_older_release and all(map(_has_recorded_size, manifest.inputs)):
            if isinstance(error, UnknownEncodingError):
                raise IntegrityError(
                    f"{name} matches its manifest, but an older batchcli wrote it, and did not record the "
                    f"encoding that it guessed: {error.marked}"
                ) from error
            raise IntegrityError(
                f"{name} matches its manifest, but an older batchcli wrote it, from a run that has since "
                f"been corrected and is now refused: {error.marked}",
                _WRITE_AGAIN,
            ) from error
        way_out = f"{flag('--source')} needs the unchanged inputs, at the paths that split was given"
        raise IntegrityError(error.marked, way_out) from error


def _has_recorded_size(source: InputRecord) -> bool:
    try:
        return files.size_of(source.path) == source.bytes
    except OSError:
        return False


def check_same_inputs(name: str, manifest: Manifest, inputs: Iterable[InputRecord]) -> None:
    if changed := sorted(source.path for source in set(inputs) ^ set(manifest.inputs)):
        raise IntegrityError(f"{changed[0]}: the input has changed since {name} was written")


def mismatch(name: str, manifest: Manifest, call: Call, difference: str) -> IntegrityError:
    """Return the error for a stored output that differs from what its unchanged inputs give now."""
    if not manifest.is_from_older_release:
        return IntegrityError(difference)
    order = call.order
    if manifest.lacks_encoding and call.source.encoding:
        return IntegrityError(
            f"{name} matches its manifest, but an older batchcli wrote it, which guessed another encoding than "
            f"{call.source.encoding} or gave values that have since been corrected ({difference})",
            _WRITE_AGAIN,
        )
    if manifest.order_version < order.order_version:
        corrected = f"the rows that {' and '.join(map(flag_of, order.corrected_options()))} can pick"
    else:
        corrected = "some of the values that it gave"
    return IntegrityError(
        f"{name} matches its manifest, but an older batchcli wrote it, and {corrected} have since been "
        f"corrected, as CHANGELOG.md describes ({difference})",
        _WRITE_AGAIN,
    )


def _call(folder: str, options: dict[str, Any], is_folder: bool) -> Call:
    values = {name: tuple(it) if isinstance(it, list) else it for name, it in options.items()}
    values |= {
        "output": _as_output(folder) if is_folder else None,
        "manifest": None,
        "rejects": os.devnull if values.get("rejects") else None,
    }

    def build(kind: type[Group]) -> Group:
        given: dict[str, Any] = {
            field.name: values.pop(field.name) for field in fields(kind) if field.name in values
        }
        return kind(**given).check_values()

    has_results = bool(values.pop("attach", False))
    call = Call(build(InputOptions), build(OrderOptions), build(OutputOptions), has_results, list(values))
    inputs = call.source.inputs
    _require(bool(inputs) and all(isinstance(path, str) for path in inputs), "its inputs are not paths")
    return call


def _as_output(folder: str) -> str:
    """Return a value for --output that stands for this folder. Some places can be read but not written."""
    return "shards" if OutputOptions(output=folder).find_bad_values() else folder


def _check_columns(manifest: Manifest, output: OutputOptions) -> None:
    types = {field.name: field.type for field in manifest.schema}
    _require(0 < len(types) == len(manifest.schema), "its schema is empty, or has a name twice")
    _require(_are_counts(manifest.widths.values()), "one of its 'widths' is out of range")
    integers = dict.fromkeys(manifest.lengths.values(), pa.int64())
    if output.index_column and output.index_column in types:
        integers[output.index_column] = pa.list_(pa.int64()) if joins_rows(output) else pa.int64()
    for name, type in integers.items():
        _require(types.get(name) == type, f"its schema has no column of integers {quoted(name)}")
    for name in manifest.lengths:
        _require(name in types and is_list(types[name]), f"its schema has no column of lists {quoted(name)}")


def _check_shards(manifest: Manifest, order: OrderOptions) -> None:
    _require(_are_counts([manifest.source_rows, manifest.rejected_rows]), "a row count is out of range")
    splits: Sequence[str | None] = [*order.split_names] if order.split_names else [None]
    epochs, ranks = order.epoch_range, range(order.world_size or 0)
    for shard in manifest.shards:
        tokens, count = shard.batch_tokens, shard.batches
        if not (
            shard.split in splits
            and shard.epoch in epochs
            and (shard.rank in ranks if shard.rank is not None else not order.world_size)
            and count
            and _are_counts([shard.first_batch, shard.rows, shard.bytes, *(tokens or ())])
            and (len(tokens or ()) == count if order.max_tokens else tokens is None)
        ):
            raise ValueError(f"the split, epoch, rank or counts of {shard.path} do not fit its options")
    sequences = [list(sequence) for _, sequence in groupby(manifest.shards, lambda it: (it.epoch, it.split))]
    places = [(sequence[0].epoch, splits.index(sequence[0].split)) for sequence in sequences]
    _require(all(a < b for a, b in pairwise(places)), "its shards are out of order")
    for sequence in sequences:
        _require(_take_turns(sequence), f"batches are missing or out of order around {sequence[0].path}")


def _take_turns(shards: Sequence[ShardRecord]) -> bool:
    """Whether one epoch of a split has no gaps, with its ranks in order and the longer ones first."""
    stops: dict[int | None, int] = {}
    for shard in shards:
        if shard.first_batch != stops.get(shard.rank, shards[0].first_batch):
            return False
        stops[shard.rank] = shard.stop_batch
    ends = list(stops.values())
    is_dealt = list(stops) == list(range(len(stops))) and ends == sorted(ends, reverse=True)
    return len(stops) == 1 or (is_dealt and ends[0] - ends[-1] <= 1)


def _are_counts(values: Iterable[int]) -> bool:
    return all(0 <= it < _LARGEST_COUNT for it in values)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
