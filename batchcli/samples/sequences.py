"""--seq-len: the tokens of each split, joined in the order of their drawing and cut into samples of one length.

The rows are drawn and gathered as for any output, but their tokens are kept end to end. Those then make a table with a
row for each sample, so that batches, ranks and resuming all count samples.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import Ints, bounds_of
from batchcli.core.arrow_types import working_type
from batchcli.core.chunk import Cells, Chunk, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Unit
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, listed
from batchcli.core.notes import Changes, Reporter
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.gather.stage import gather
from batchcli.plan.cost import reserve_plan
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.schedule import plan
from batchcli.plan.selection import Selection
from batchcli.samples import Samples
from batchcli.samples.token_columns import find_aligned_columns, list_lengths, list_of
from batchcli.spill.pieces import KeptColumns, Piece, PieceKeeper, hand_over
from batchcli.write.sizes import measure

# These options cut and deal out samples, so they have no say in how the rows are drawn.
_ABOUT_SAMPLES = (
    *("num_batches", "max_bytes", "drop_last", "max_batches"),
    *("start_batch", "start_sample", "world_size", "rank", "uneven"),
)
# The rows are gathered in batches of about this many tokens.
_TOKENS_AT_ONCE = 1 << 16


class _Run(NamedTuple):
    """Consecutive drawn rows of one split and one epoch, with their tokens end to end."""

    epoch: int
    split: str | None
    first_batch: int
    tokens: Piece
    lengths: Ints
    row_ids: Ints


class _Stretch(NamedTuple):
    """The samples of one split and one epoch."""

    epoch: int
    split: str | None
    first_token: int  # among all the tokens that are kept
    tokens: int  # that are in samples
    row_ids: Ints  # for each sample, the source row that its first token comes from


def form_sequences(samples: Samples, output: OutputOptions, context: Context) -> Samples:
    """Return a table of samples of --seq-len tokens, for every epoch that the run has."""
    order = samples.order
    assert order.seq_len
    table = _keep_token_columns(samples.table, output, context)
    # First the rows are ordered as in any run, and their tokens are laid end to end in that order.
    schedule = plan(
        table, samples.selection, None, _drawing_options(samples), partial(measure, output), context
    )
    runs = _gather_tokens(table, schedule, context)
    stretches = _cut_stretches(runs, order.seq_len, bool(output.pad), context)
    sample_counts = np.array([len(stretch.row_ids) for stretch in stretches], np.int64)
    context.budget.reserve(prices.sequences(int(sample_counts.sum())))
    reserve_plan(int(sample_counts.sum()), order, context.budget)

    # Then the samples become the rows of a new table. Each has the id of the row that it starts in.
    row_ids = np.concatenate([np.empty(0, np.int64), *(stretch.row_ids for stretch in stretches)])
    source = _SequenceRows(KeptColumns([run.tokens for run in runs]), stretches, order.seq_len, row_ids)
    columns = [Column(pa.field(column.name, list_of(column.type.value_type))) for column in table.columns]
    index_columns = [column for column in samples.table.columns if column.name == output.index_column]
    sequences = Table(
        source,
        [*index_columns, *columns],
        replace(table.provenance, inputs=(), stored_schema=None),
        row_ids,
        features=table.features,
        labels=table.labels,
        exact_names=table.exact_names,
    )
    keys = Keys(
        source.rows,
        row_ids=row_ids,
        epochs=np.repeat([stretch.epoch for stretch in stretches], sample_counts),
    )
    splits = {
        name: np.flatnonzero(np.repeat([stretch.split == name for stretch in stretches], sample_counts))
        for name in samples.selection.splits
    }
    selection: Selection = replace(
        samples.selection, keys=keys, rows=None, splits={**splits}, sources=schedule.sources
    )
    # The samples are already in each epoch's order, so they must not be drawn again.
    return Samples(sequences, selection, replace(order, is_drawn=True, num_samples=None))


def _keep_token_columns(table: Table, output: OutputOptions, context: Context) -> Table:
    """Return the table with only the lists that have an item for each token."""
    aligned = find_aligned_columns(table, flag("--seq-len"), context)
    unaligned_names = [column.name for column in table.columns if column.name not in aligned]
    if labels := [name for name in unaligned_names if name in table.labels]:
        raise OptionError(
            f"{flag('--seq-len')} joins rows, so their label {listed(labels)} has no sample to go with",
            f"{flag('--max-length')} caps the rows and keeps them apart",
        )
    if left_out := [name for name in unaligned_names if name != output.index_column]:
        context.note(f"{flag('--seq-len')} leaves out {listed(left_out)}, without a value for each token")
    return table.without_columns(unaligned_names)


def _drawing_options(samples: Samples) -> OrderOptions:
    """Return the options for drawing the rows of every epoch whole."""
    lengths = samples.selection.keys.lengths
    assert lengths is not None
    batch_size = max(_TOKENS_AT_ONCE * len(lengths) // max(int(lengths.sum()), 1), 1)
    return replace(samples.order.reset(_ABOUT_SAMPLES), batch_size=min(batch_size, _TOKENS_AT_ONCE))


class _ListEncoder:
    """Leaves the rows as Arrow lists."""

    may_refuse = False

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return chunk.values()


@record
class _RunAssembler:
    """Joins the lists of gathered rows."""

    names: Sequence[str]
    shared_folder: str | None
    encoder: Encoder = _ListEncoder()
    # Like files, runs may be made in any order, and on a cluster.
    unit: Unit = Unit(1, is_file=True)

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> _Run:
        tokens = pa.RecordBatch.from_arrays([lists.flatten() for lists in rows], list(self.names))
        piece = hand_over(tokens, self.shared_folder)
        return _Run(plan.epoch, plan.split, plan.first, piece, list_lengths(rows[0]), row_ids)


def _gather_tokens(table: Table, schedule: Schedule, context: Context) -> list[_Run]:
    """Return the tokens of the drawn rows, epoch by epoch and split by split."""
    names = [column.name for column in table.columns]
    keeper = PieceKeeper(listed(names), context)
    assembler = _RunAssembler(names, keeper.shared_folder)
    runs = []
    rows = 0
    for run in gather(table, schedule, assembler, lambda table: assembler, context):
        runs.append(run._replace(tokens=keeper.keep(run.tokens)))
        rows += len(run.lengths)
        context.budget.reserve(prices.joined_rows(rows))
    splits = [None, *schedule.splits]
    return sorted(runs, key=lambda run: (run.epoch, splits.index(run.split), run.first_batch))


def _cut_stretches(runs: Sequence[_Run], length: int, keeps_rest: bool, reporter: Reporter) -> list[_Stretch]:
    """Count the samples of each split and epoch, and note those of the first epoch with what is left over."""
    stretches = []
    first_token = 0
    for (epoch, split), group in groupby(runs, lambda run: (run.epoch, run.split)):
        split_runs = list(group)
        row_bounds = bounds_of(np.concatenate([run.lengths for run in split_runs]))
        token_count = int(row_bounds[-1])
        used_tokens = token_count if keeps_rest else token_count - token_count % length
        first_rows = row_bounds.searchsorted(np.arange(0, used_tokens, length), "right") - 1
        row_ids = np.concatenate([run.row_ids for run in split_runs])[first_rows]
        stretches.append(_Stretch(epoch, split, first_token, used_tokens, row_ids))
        first_token += token_count
        if epoch == runs[0].epoch:
            place = f"{split}: " if split else ""
            later = " in the first epoch" if runs[-1].epoch > epoch else ""
            summary = f"{place}{counted(len(row_ids), 'sample')} of {counted(length, 'token')}{later}"
            if used_tokens < token_count:
                summary += (
                    f"; dropped the last {counted(token_count - used_tokens, 'token')}, "
                    f"which {flag('--pad')} would keep"
                )
            reporter.note(summary)
    return stretches


class _SequenceRows:
    """A source with a row for each sample. Any column but the tokens' is the index column."""

    def __init__(
        self, tokens: KeptColumns, stretches: Sequence[_Stretch], length: int, row_ids: Ints
    ) -> None:
        self._tokens = tokens
        self._length = length
        self._row_ids = row_ids
        self._first_samples = bounds_of(
            np.array([len(stretch.row_ids) for stretch in stretches], np.int64)
        ).tolist()
        self._token_spans = [
            range(stretch.first_token, stretch.first_token + stretch.tokens) for stretch in stretches
        ]
        self.rows = len(row_ids)

    def _blocks(self, span: range, most_tokens: int) -> Iterator[tuple[range, range]]:
        """Cut a span of samples into blocks within one stretch each. Yield each block's samples and its tokens."""
        step = max(most_tokens // self._length, 1)
        for number, tokens in enumerate(self._token_spans):
            first, stop = self._first_samples[number : number + 2]
            stop = min(stop, span.stop)
            for start in range(max(first, span.start), stop, step):
                samples = range(start, min(start + step, stop))
                yield samples, tokens[(start - first) * self._length : (samples.stop - first) * self._length]

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        for samples, tokens in self._blocks(range(self.rows), 16 * _TOKENS_AT_ONCE):
            yield len(samples), self._tokens.bytes_in(tokens)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        most_tokens = context.chunk_size(1) // (4 * max(len(columns), 1))
        for samples, tokens in self._blocks(span, most_tokens):
            yield LazyChunk(
                len(samples), self._tokens.bytes_in(tokens), partial(self._read, columns, samples, tokens)
            )

    def _read(self, columns: Sequence[Column], samples: range, tokens: range) -> Chunk:
        """Read a range of tokens and cut it into these samples. The one column without tokens is --index-column."""
        items = self._tokens.read(tokens)
        offsets = text.from_numpy(np.minimum(np.arange(len(samples) + 1) * self._length, len(tokens)))
        cells = []
        for column in columns:
            if column.name in items:
                type = working_type(column.type)
                values = pa.LargeListArray.from_arrays(
                    offsets, items[column.name].cast(type.value_type), type
                )
            else:
                values = text.from_numpy(self._row_ids[samples.start : samples.stop])
            cells.append(Cells(values, column.type))
        return Chunk(len(samples), cells)
