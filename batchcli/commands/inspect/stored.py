"""The facts about the output of an earlier run: a shard folder, or the files that a manifest lists.

Nearly all come from the manifest. The files are read only for their labels and row numbers.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from string import Formatter
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.commands.call import Call
from batchcli.commands.cat import BatchChoice, StoredFolder, find_id_column, first_row_ids
from batchcli.commands.inspect.facts import (
    ColumnFacts,
    EpochFacts,
    FolderFacts,
    LabelFacts,
    RankFacts,
    SizeFacts,
    SplitFacts,
    TokenFacts,
)
from batchcli.commands.inspect.labels import Piece, Sample, count_classes
from batchcli.commands.recorded import recorded_call
from batchcli.core.arrays import Floats, Ints
from batchcli.core.arrow_types import is_list, list_parts, recast, working_type
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.messages import flag, flag_of, with_flags
from batchcli.core.notes import Reporter
from batchcli.core.options import Options
from batchcli.core.passes import each_chunk
from batchcli.core.plan import ORDER_VERSION
from batchcli.formats import FORMATS
from batchcli.formats.file_names import STDOUT
from batchcli.plan.options import OrderOptions
from batchcli.read.replay import ROW_IDS, BatchList, ReplayedRows, ShardSequence, batch_sizes
from batchcli.read.shard_reader import ShardReader
from batchcli.samples import joins_rows
from batchcli.shards.manifest import FileRecord, Manifest, ShardRecord

# What the text of each field in --output-file must match. That of {split} depends on the run.
_FIELD_PATTERNS = {"epoch": "[0-9]+", "rank": "[0-9]+", "batch": "[0-9]+", "partition": "[^/]*"}


@dataclass(frozen=True)
class FirstEpoch:
    """The batches that the plot of a shard folder shows, in the order of `cat`."""

    sizes: Ints
    split_starts: dict[str, int]


@dataclass(frozen=True)
class _Part:
    """A shard or a plain file. Its split, epoch or rank is None if it has none, or if it holds several."""

    rows: int
    batches: int
    bytes: int
    split: str | None
    epoch: int | None
    rank: int | None


class _RowIdCounter:
    """Counts how many source rows each epoch has, and how many of them differ. Epochs must come one after another."""

    def __init__(self, manifest: Manifest) -> None:
        self._id_count = manifest.source_rows + manifest.rejected_rows
        self._is_seen = np.zeros(0, np.bool_)  # for each source row, whether the present epoch has had it
        self.totals = Counter[int]()
        self.distinct = Counter[int]()

    def restart(self) -> None:
        self.totals.clear()
        self.distinct.clear()

    def add(self, epoch: int, column: pa.Array) -> None:
        """Count a column of row numbers, or of lists of them."""
        row_ids = (list_parts(column)[1] if is_list(column.type) else column).to_numpy()
        if epoch not in self.totals:
            self._is_seen = np.zeros(self._id_count, np.bool_)
        unseen = np.sort(row_ids[~self._is_seen[row_ids]])
        self._is_seen[unseen] = True
        self.totals[epoch] += len(row_ids)
        self.distinct[epoch] += len(unseen) - int(np.count_nonzero(unseen[1:] == unseen[:-1]))


# Shard folders


def inspect_folder(
    folder: StoredFolder, labels: Sequence[str], context: Context
) -> tuple[FolderFacts, Sample, FirstEpoch]:
    """Describe a shard folder. `labels` names the columns whose class mix is wanted, if not its own labels."""
    manifest = folder.manifest
    _note_newer_release(folder.root, manifest, folder.call, context)
    label_fields = _find_labels(manifest, labels)
    sequences = folder.choose(BatchChoice())
    first_epoch = [sequence for sequence in sequences if sequence.epoch == sequences[0].epoch]
    plotted_rows = sum(sequence.rows for sequence in first_epoch)
    counter = _RowIdCounter(manifest)
    read_pieces = partial(_read_shards, folder, sequences, label_fields, counter, context)
    with folder.reader.decoding():
        class_mixes, sample = count_classes(
            context.tuning, label_fields, read_pieces, plotted_rows, folder.splits, manifest.label_classes
        )
    shard_totals = [
        _Part(shard.rows, shard.batches, shard.bytes, shard.split, shard.epoch, shard.rank)
        for shard in folder.shards
    ]
    facts = replace(
        _describe_output(folder.path, manifest, folder.call, shard_totals, folder.splits, counter),
        has_indices=folder.id_column is not None,
        batch_sizes=_count_sizes(batch_sizes(folder.shards).tolist()),
        labels=class_mixes,
        tokens=_describe_tokens(folder.shards, folder.call.order.max_tokens),
    )
    return facts, sample, _list_batches(first_epoch)


def _read_shards(
    folder: StoredFolder,
    sequences: Sequence[ShardSequence],
    labels: Sequence[pa.Field],
    counter: _RowIdCounter,
    context: Context,
) -> Iterator[Piece]:
    """Yield the labels of all rows in the order of `cat`, and count their row numbers. The first epoch is plotted."""
    id_column = folder.id_column
    columns = [Column(field) for field in labels]
    if id_column:
        columns.append(id_column)
    if not columns:
        return
    counter.restart()
    context.begin("reading", sum(sequence.rows for sequence in sequences), "rows")
    batches_before = 0
    for sequence in sequences:
        batches = sequence.batches_in_turn()
        split_number = folder.splits.index(sequence.split) if sequence.split else 0
        source = ReplayedRows(folder.reader, [sequence])
        for start, arrays in each_chunk(
            source, columns, lambda start, chunk: (start, chunk.values()), context
        ):
            rows = np.arange(start, start + len(arrays[0]))
            plot_positions = None
            if sequence.epoch == sequences[0].epoch:
                plot_positions = batches_before + _place_in_batches(rows, batches)
            row_ids = None
            if id_column:
                counter.add(sequence.epoch, arrays[-1])
                row_ids = first_row_ids(arrays[-1])
            yield Piece(arrays[: len(labels)], plot_positions, split_number, row_ids)
            context.advance(len(rows))
        batches_before += len(batches.sizes)


def _place_in_batches(rows: Ints, batches: BatchList) -> Floats:
    """Return each row's place on an axis where batch N reaches from N to N + 1."""
    batch = batches.batch_of(rows)
    places: Floats = batch + (rows - batches.bounds[batch] + 0.5) / batches.sizes[batch]
    return places


def _list_batches(sequences: Sequence[ShardSequence]) -> FirstEpoch:
    sizes = [np.zeros(0, np.int64)]
    split_starts = {}
    for sequence in sequences:
        if sequence.split:
            split_starts[sequence.split] = sum(map(len, sizes))
        sizes.append(sequence.batches_in_turn().sizes)
    return FirstEpoch(np.concatenate(sizes), split_starts)


def _describe_tokens(shards: Sequence[ShardRecord], max_tokens: int | None) -> TokenFacts | None:
    counts = [count for shard in shards for count in shard.batch_tokens or ()]
    if not (max_tokens and counts):
        return None
    used = sum(min(count, max_tokens) for count in counts)
    return TokenFacts(sum(counts), max_tokens, used / (max_tokens * len(counts)))


# Plain files


def inspect_files(
    path: str, manifest: Manifest, labels: Sequence[str], context: Context
) -> tuple[FolderFacts, Sample]:
    """Describe the files that the manifest at `path` lists. `labels` is as for `inspect_folder`."""
    call = recorded_call(path, manifest)
    _note_newer_release(path, manifest, call, context)
    call = replace(call, output=replace(call.output, manifest=path))
    files = manifest.files or []
    file_totals = _read_file_names(files, call)
    splits = call.order.split_names if call.order.only is None else [call.order.only]
    if any(totals.split is None for totals in file_totals):
        splits = []

    label_fields = _find_labels(manifest, labels)
    counter = _RowIdCounter(manifest)
    class_mixes: list[LabelFacts] = []
    sample = Sample(np.zeros(0), None)
    if why_unreadable := _explain_unreadable(manifest, call):
        if label_fields:
            context.note(f"{path}: no class mix is shown, because {why_unreadable}")
    else:
        file_rows = _FileRows(path, manifest, call, file_totals, splits, context)
        with file_rows.reader.decoding():
            read_pieces = partial(file_rows.read_pieces, label_fields, counter)
            class_mixes, sample = count_classes(
                context.tuning, label_fields, read_pieces, manifest.rows, splits, manifest.label_classes
            )

    facts = _describe_output(path, manifest, call, file_totals, splits, counter)
    if all(totals.batches <= 1 for totals in file_totals):
        # The manifest has only each file's totals, which give the batch sizes if no file has several batches.
        facts = replace(
            facts, batch_sizes=_count_sizes(totals.rows for totals in file_totals if totals.batches)
        )
    return replace(facts, has_indices=sample.row_ids is not None, labels=class_mixes), sample


def _read_file_names(files: Sequence[FileRecord], call: Call) -> list[_Part]:
    """Tell each file's split, epoch and rank from its name, or else from the options, where they allow only one."""
    order = call.order
    splits = order.split_names if order.only is None else [order.only]
    pattern = _compile_file_name(call.output.file or "", splits)
    only_split = splits[0] if len(splits) == 1 else None
    only_epoch = order.epoch_range[0] if len(order.epoch_range) == 1 else None
    parts = []
    for file in files:
        match = pattern.search(file.path.replace(os.sep, "/"))
        fields = match.groupdict() if match else {}
        epoch = int(fields["epoch"]) if "epoch" in fields else only_epoch
        rank = int(fields["rank"]) if "rank" in fields and order.world_size else order.rank
        parts.append(_Part(file.rows, file.batches, file.bytes, fields.get("split", only_split), epoch, rank))
    return parts


def _compile_file_name(name: str, splits: Sequence[str]) -> re.Pattern[str]:
    """Turn the name of --output-file into a regular expression for the end of a path, with a group for each field."""
    patterns = _FIELD_PATTERNS | {"split": "|".join(map(re.escape, splits))}
    stretches = [(literal, field) for literal, field, *_ in Formatter().parse(name.replace(os.sep, "/"))]
    expression = "(?:^|/)"
    for position, (literal, field) in enumerate(stretches):
        if position == 0:
            # The manifest has each path from its own folder, so the leading folders may differ.
            literal = literal.rpartition("/")[2]
        expression += re.escape(literal)
        if field:
            is_repeat = f"(?P<{field}>" in expression
            expression += f"(?:{patterns[field]})" if is_repeat else f"(?P<{field}>{patterns[field]})"
    return re.compile(expression + "$")


def _explain_unreadable(manifest: Manifest, call: Call) -> str | None:
    """Say why the rows of a manifest's files can't be read back, or return None if they can."""
    if any(file.path == STDOUT for file in manifest.files or ()):
        return "that run wrote to stdout"
    if manifest.options.get("run"):
        return "the files hold the output of a command"
    if call.output.is_token_file:
        return "a token file holds only ids"
    if call.output.is_only_copied:
        return "the files hold copied lines; inspect the files themselves"
    if manifest.is_from_older_release:
        return "an older batchcli wrote the manifest; inspect the files themselves"
    return None


class _FileRows:
    """Reads the labels and the row numbers of plain files: by epoch, then by split, by rank and by name."""

    def __init__(
        self,
        path: str,
        manifest: Manifest,
        call: Call,
        parts: Sequence[_Part],
        splits: Sequence[str],
        context: Context,
    ) -> None:
        self.reader = ShardReader(os.path.dirname(path) or os.curdir, context.tuning, manifest)
        self._id_column = find_id_column(self.reader, call)
        self._context = context
        # The files by their epoch and the position of their split.
        self._groups = defaultdict[tuple[int, int], list[ShardRecord]](list)
        for file, part in sorted(
            zip(manifest.files or (), parts, strict=True), key=lambda pair: pair[1].rank or 0
        ):
            if file.rows:
                split = splits.index(part.split) if part.split in splits else 0
                self._groups[part.epoch or 0, split].append(file.as_shard())

    def read_pieces(self, labels: Sequence[pa.Field], counter: _RowIdCounter) -> Iterator[Piece]:
        """Yield the labels of all rows, and count their row numbers. A row's place in the plot is its position."""
        fields = [*labels, self._id_column.field] if self._id_column else labels
        if not fields:
            return
        counter.restart()
        self._context.begin("reading", self.reader.manifest.rows, "rows")
        start = 0
        for (epoch, split), files in sorted(self._groups.items()):
            for arrays in self._read_columns(files, fields):
                count = len(arrays[0])
                row_ids = None
                if self._id_column:
                    counter.add(epoch, arrays[-1])
                    row_ids = first_row_ids(arrays[-1])
                yield Piece(arrays[: len(labels)], start + np.arange(count, dtype=np.float64), split, row_ids)
                start += count
                self._context.advance(count)

    def _read_columns(
        self, files: Sequence[ShardRecord], fields: Sequence[pa.Field]
    ) -> Iterator[list[pa.Array]]:
        names = [*self.reader.schema.names, ROW_IDS.name]
        positions = [names.index(field.name) for field in fields]
        for stored in self.reader.read_pieces(files, self._context.chunk_size(len(names)), self._context):
            arrays = self.reader.values(stored, positions)
            yield [
                recast(array, working_type(field.type)) for array, field in zip(arrays, fields, strict=True)
            ]


# What both kinds of output have in common


def _note_newer_release(name: str, manifest: Manifest, call: Call, reporter: Reporter) -> None:
    if call.unknown or manifest.order_version > ORDER_VERSION:
        lacking = ", ".join(map(flag_of, call.unknown[:5])) or "its order_version"
        reporter.note(f"{name}: a newer batchcli wrote it, and this one can't remake it without {lacking}")


def _find_labels(manifest: Manifest, wanted: Sequence[str]) -> list[pa.Field]:
    """Return the columns that --label names, or else the manifest's own labels."""
    schema = pa.schema(manifest.schema)
    names = ColumnFinder(schema.names).all(flag("--label"), wanted) or manifest.labels
    return [schema.field(name) for name in names]


def _describe_output(
    path: str,
    manifest: Manifest,
    call: Call,
    parts: Sequence[_Part],
    splits: Sequence[str],
    counter: _RowIdCounter,
) -> FolderFacts:
    """Return the facts that a manifest and its files' totals give. Those about batches and labels are left empty."""
    by_split = _add_up(parts, "split")
    return FolderFacts(
        kind="shards" if manifest.files is None else "files",
        path=path,
        command=spell_command(call, bool(manifest.options.get("attach"))),
        format=_name_format(manifest),
        compression=manifest.options.get("compression") or "none",
        shards=len(parts),
        bytes=sum(part.bytes for part in parts),
        rows=sum(part.rows for part in parts),
        batches=sum(part.batches for part in parts),
        source_rows=manifest.source_rows,
        rejected_rows=manifest.rejected_rows,
        has_indices=False,
        columns=_describe_columns(manifest, call),
        splits=[SplitFacts(name, *by_split.get(name, (0, 0))) for name in splits],
        ranks=[RankFacts(rank, *totals) for rank, totals in _add_up(parts, "rank").items()],
        epochs=[
            EpochFacts(epoch, rows, batches, *_count_coverage(epoch, rows, manifest, call, counter))
            for epoch, (rows, batches) in sorted(_add_up(parts, "epoch").items())
        ],
        batch_sizes=[],
        labels=[],
        duplicate_rows=manifest.duplicate_rows,
        sources=manifest.sources,
        tokens=None,
        fitted=manifest.fitted,
        files=manifest.files,
    )


def _name_format(manifest: Manifest) -> str:
    """Return the files' format, "batches" for a JSON line for each batch, or "bytes" for a command's own output."""
    if manifest.options.get("run"):
        return "bytes"
    return manifest.options.get("format") or "batches"


def _add_up(parts: Sequence[_Part], level: str) -> dict[Any, tuple[int, int]]:
    """Return the rows and the batches of each split, epoch or rank, as `level` says."""
    totals: dict[Any, tuple[int, int]] = {}
    for part in parts:
        key = getattr(part, level)
        if key is not None:
            rows, batches = totals.get(key, (0, 0))
            totals[key] = rows + part.rows, batches + part.batches
    return totals


def _count_sizes(sizes: Iterable[int]) -> list[SizeFacts]:
    return [SizeFacts(size, count) for size, count in sorted(Counter(sizes).items())]


def _describe_columns(manifest: Manifest, call: Call) -> list[ColumnFacts]:
    roles = dict.fromkeys(manifest.lengths.values(), "lengths") | dict.fromkeys(manifest.labels, "label")
    if call.output.index_column:
        roles[call.output.index_column] = "index"
    return [
        ColumnFacts(field.name, str(field.type), roles.get(field.name, "feature"))
        for field in manifest.schema
    ]


def _count_coverage(
    epoch: int, rows: int, manifest: Manifest, call: Call, counter: _RowIdCounter
) -> tuple[int | None, int | None]:
    """Return how many source rows an epoch repeats, and how many it drops. Both are None if that is unknown."""
    if epoch in counter.totals:
        distinct = counter.distinct[epoch]
        return counter.totals[epoch] - distinct, manifest.source_rows - distinct
    if _may_repeat_rows(call.order) or joins_rows(call.order, call.output):
        return None, None
    return 0, manifest.source_rows - rows


def _may_repeat_rows(order: OrderOptions) -> bool:
    pads_ranks = order.world_size and order.uneven_rule == "pad"
    is_resampled = (
        order.with_replacement or order.num_samples or order.mix or order.sampler_name == "balanced"
    )
    return bool(pads_ranks or is_resampled)


# The command that remakes the output


def spell_command(call: Call, is_attached: bool) -> list[str]:
    """Return the arguments of a call, without the options that are at their defaults or that others imply.

    `is_attached` says whether a call of `run` had --attach.
    """
    flags = [
        *_spell_flags(call.source),
        *_spell_flags(_without_implied_sampler(call.order)),
        *_spell_output_flags(call, is_attached),
    ]
    inputs = call.source.inputs
    if call.has_results:
        if is_attached:
            flags.append(with_flags(flag_of("attach")))
        # The command is not recorded, since its arguments may hold a key.
        return ["batchcli", "run", *inputs, *flags, "--", "COMMAND"]
    if any(path.startswith("-") and path != "-" for path in inputs):
        return ["batchcli", "split", *flags, "--", *inputs]
    return ["batchcli", "split", *inputs, *flags]


def _spell_output_flags(call: Call, is_attached: bool) -> list[str]:
    """Return the output's flags, with the places that it is written to last."""
    output = call.output
    if call.has_results and not is_attached:
        # These describe the batches that the commands were given, and `run` takes the format as --batch-format.
        batch_flags = [with_flags(flag_of("batch_format")), output.format] if output.format else []
        output = replace(output, format=None, compression=None)
    else:
        batch_flags = []
        if output.format and output.compression == FORMATS[output.format].codecs[0]:
            output = replace(output, compression=None)
    places = ["output", "output_file", "manifest"]
    return [*_spell_flags(output.reset(places)), *batch_flags, *_spell_flags(output, places)]


def _without_implied_sampler(order: OrderOptions) -> OrderOptions:
    shorter = replace(order, sampler=None)
    is_implied = (shorter.sampler_name, shorter.cutter_name) == (order.sampler_name, order.cutter_name)
    return shorter if is_implied else order


def _spell_flags(options: Options, names: Sequence[str] = ()) -> Iterator[str]:
    """Yield the flag and the value of each option that is given, or of each of those `names` that is."""
    for name in filter(options.is_given, names or options.declared()):
        value = getattr(options, name)
        if isinstance(value, bool):
            yield with_flags(flag_of(name if value else f"no_{name}"))
            continue
        # The flag is repeated, because names that are joined by commas could be read as one that holds a comma.
        for item in value if isinstance(value, tuple) else [value]:
            yield with_flags(flag_of(name))
            yield str(item)
