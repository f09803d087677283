"""Applies the cap on a row's tokens, leaves out rows without text, and accounts for every token.

This comes after the holdout, so a cap moves no row to another split, and the pieces of a long row stay in one.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import Ints, Mask, bounds_of, cut_by_size, positions_within
from batchcli.core.arrow_types import list_parts, total_row_bytes
from batchcli.core.chunk import Cells, Chunk, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.passes import RowSource, row_ids_at
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.core.value_text import unwrap_values
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.cost import reserve_plan
from batchcli.plan.key_columns import row_lengths
from batchcli.plan.options import OrderOptions
from batchcli.plan.selection import Selection
from batchcli.samples import Samples
from batchcli.samples.token_columns import find_aligned_columns, truncate_lists

_MOST_LISTED_INPUTS = 20


def screen_documents(samples: Samples, output: OutputOptions, context: Context) -> Samples:
    """Truncate, drop or split the rows that have too many tokens, and note what each split and input has left."""
    order = samples.order
    table = samples.table
    cap = order.row_token_cap
    if not (order.tokenizer or cap):
        return samples
    (length_column,) = table.keys["length"]
    shortens_rows = order.oversize in ("truncate", "split")
    # A tokeniser has truncated the rows already, in its own way.
    cuts_lists = order.oversize == "split" or (shortens_rows and not order.tokenizer)
    aligned_names = (
        find_aligned_columns(table, flag("--oversize", order.oversize), context) if cuts_lists else set()
    )
    cutter = _PieceCutter(cap or 0, *_count_framing_tokens(table, order, output))
    screen = _Screen(order, length_column, cutter)
    if table.is_stream:
        # The first rows arrive again like any others, so they are not counted now.
        table = replace(table, row_steps=(*table.row_steps, screen.filter_arrival))
        selection = samples.selection
    else:
        table, selection = _screen_table(table, samples.selection, screen, aligned_names, context)
    if cap and cuts_lists and order.oversize == "truncate":
        table = truncate_lists(table, aligned_names, cap)
        # A stream measures each row as it arrives.
        capped_length = length_column.then(pa.int64(), partial(_measure_capped, length_column, cap))
        table = replace(table, keys={**table.keys, "length": [capped_length]})
    # Every row now fits the cap on tokens. Shortening can't meet any other cap, so a row over one is an error.
    return Samples(table, selection, replace(order, oversize="error") if shortens_rows else order)


def _measure_capped(column: Column, cap: int, values: pa.Array, row_ids: Ints) -> pa.Array:
    return text.from_numpy(np.minimum(row_lengths(values, column, row_ids), cap))


def _count_framing_tokens(table: Table, order: OrderOptions, output: OutputOptions) -> tuple[int, int]:
    if not (order.tokenizer and order.oversize == "split"):
        return 0, 0
    from batchcli.derive.tokens import count_framing_tokens

    return count_framing_tokens(table, order, output)


@record
class _PieceCutter:
    """Divides long lists into pieces. Each piece repeats its list's first and last few items, such as [CLS]."""

    cap: int
    opening: int
    closing: int

    @property
    def _room(self) -> int:
        return self.cap - self.opening - self.closing

    def count_pieces(self, lengths: Ints) -> Ints:
        body = lengths - self.opening - self.closing
        return np.maximum(-(-body // self._room), 1)

    def measure_pieces(self, lengths: Ints, numbers: Ints) -> Ints:
        """Return the length of each piece, given the length of its whole list and its number in that list."""
        piece_lengths: Ints = np.minimum(lengths - numbers * self._room, self.cap)
        return piece_lengths

    def cut(self, lists: pa.Array, rows: Ints, numbers: Ints) -> pa.Array:
        """Return the pieces with these numbers, of the lists at these rows."""
        bounds, items = list_parts(lists)
        whole_lengths = np.diff(bounds)[rows]
        lengths = self.measure_pieces(whole_lengths, numbers)
        places = positions_within(lengths)
        is_opening = places < self.opening
        is_closing = places >= np.repeat(lengths - self.closing, lengths)
        body_shifts = np.repeat(numbers * self._room, lengths)
        closing_shifts = np.repeat(whole_lengths - lengths, lengths)
        places += np.select([is_opening, is_closing], [0, closing_shifts], body_shifts)
        piece_items = items.take(text.from_numpy(places + np.repeat(bounds[rows], lengths)))
        return pa.LargeListArray.from_arrays(text.from_numpy(bounds_of(lengths)), piece_items)


@record
class _Outcome:
    """What becomes of some rows. Each array has an item for each row."""

    lengths: Ints  # after truncation, and before splitting
    lost: Ints  # the tokens that truncation cuts
    has_text: Mask
    has_labels: Mask
    pieces: Ints  # how many rows it becomes: 0 if it is dropped


@dataclass
class _Totals:
    """The counts for the summary of one split or one input."""

    documents: int = 0
    tokens: int = 0
    truncated: int = 0
    truncated_tokens: int = 0
    dropped: int = 0
    dropped_tokens: int = 0
    split: int = 0
    pieces: int = 0
    without_text: int = 0
    without_labels: int = 0

    def add(self, outcome: _Outcome, rows: Ints | slice, framing_tokens: int) -> None:
        """Count these rows of an outcome. Each further piece of a row adds `framing_tokens`."""
        lengths = outcome.lengths[rows]
        pieces = outcome.pieces[rows]
        is_kept = pieces > 0
        is_dropped = ~is_kept & outcome.has_text[rows]
        self.documents += int(is_kept.sum())
        self.tokens += int((lengths + (pieces - 1) * framing_tokens)[is_kept].sum())
        self.truncated += int(np.count_nonzero(outcome.lost[rows]))
        self.truncated_tokens += int(outcome.lost[rows].sum())
        self.dropped += int(is_dropped.sum())
        self.dropped_tokens += int(lengths[is_dropped].sum())
        self.split += int((pieces > 1).sum())
        self.pieces += int(pieces[pieces > 1].sum())
        self.without_text += int((~outcome.has_text[rows]).sum())
        self.without_labels += int((is_kept & ~outcome.has_labels[rows]).sum())

    def describe(self, noun: str = "document") -> str:
        parts = [f"{counted(self.documents, noun)}, {counted(self.tokens, 'token')}"]
        if self.truncated:
            parts.append(
                f"truncated {self.truncated:,}, which lost {counted(self.truncated_tokens, 'token')}"
            )
        if self.split:
            parts.append(f"split {self.split:,} into {self.pieces:,} rows")
        if self.dropped:
            parts.append(
                f"dropped {self.dropped:,} more as too long, with {counted(self.dropped_tokens, 'token')}"
            )
        if self.without_text:
            parts.append(f"dropped {counted(self.without_text, 'row')} with no text")
        if self.without_labels:
            parts.append(f"no token is a label in {self.without_labels:,}, so a model learns nothing there")
        return "; ".join(parts)


class _Screen:
    """Decides what becomes of each row."""

    def __init__(self, order: OrderOptions, length_column: Column, cutter: _PieceCutter) -> None:
        self.order = order
        self.cutter = cutter
        self._length_column = length_column

    def decide(self, table: Table, rows: Ints, lengths: Ints, context: Context) -> _Outcome:
        """Apply --oversize and --missing-text to the rows at these positions, which have these lengths."""
        cap = self.order.row_token_cap
        rule = self.order.oversize
        outcome = self._read_tokenizing(table, rows, lengths, context)
        if cap is None or lengths.max(initial=0) <= cap:
            return outcome
        is_long = lengths > cap
        if rule == "truncate":
            return replace(outcome, lengths=np.minimum(lengths, cap), lost=np.maximum(lengths - cap, 0))
        if rule == "split":
            return replace(outcome, pieces=outcome.pieces * self.cutter.count_pieces(lengths))
        if rule == "drop":
            return replace(outcome, pieces=outcome.pieces * ~is_long)
        first = int(is_long.argmax())
        total = "" if table.is_stream else f" ({counted(int(is_long.sum()), 'row')} in all)"
        raise InputError(
            f"row {row_ids_at(table.row_ids, rows)[first]} has {counted(int(lengths[first]), 'token')}, "
            f"more than {flag('--max-length', cap)}{total}",
            f"{flag('--oversize truncate')} cuts such rows, drop leaves them out, and split makes several rows of each",
        )

    def _read_tokenizing(self, table: Table, rows: Ints, lengths: Ints, context: Context) -> _Outcome:
        """Return what tokenising has done to these rows, with one piece for each that has text."""
        if not (self.order.tokenizer and table.rows):
            every_row = np.ones(len(rows), np.bool_)
            return _Outcome(
                lengths, np.zeros(len(rows), np.int64), every_row, every_row, np.ones(len(rows), np.int64)
            )
        from batchcli.derive.tokens import HAS_LABELS, LOST_TOKENS

        chunks = table.summarise([LOST_TOKENS, HAS_LABELS], list, context)
        lost, has_labels = map(text.combine, zip(*chunks, strict=True))
        has_text = text.as_mask(lost.is_valid())[rows]
        lost_counts = lost.fill_null(0).to_numpy()[rows]
        return _Outcome(
            lengths, lost_counts, has_text, text.as_mask(has_labels)[rows], has_text.astype(np.int64)
        )

    def filter_arrival(self, table: Table, context: Context) -> Table:
        """Count the rows that a stream has just brought, and leave out those that are dropped."""
        if not table.rows:
            return table
        rows = np.arange(table.rows)
        values = text.combine([arrays[0] for arrays in table.summarise([self._length_column], list, context)])
        lengths = row_lengths(values, self._length_column, row_ids_at(table.row_ids, rows))
        outcome = self.decide(table, rows, lengths, context)
        totals = table.tallies.setdefault("documents", _Totals())
        assert isinstance(totals, _Totals)
        totals.add(outcome, slice(None), framing_tokens=0)
        return table if outcome.pieces.all() else table.with_rows(np.flatnonzero(outcome.pieces))


def _screen_table(
    table: Table, selection: Selection, screen: _Screen, aligned: Collection[str], context: Context
) -> tuple[Table, Selection]:
    """Return a table and a selection in which each row that takes part stands once for each of its pieces."""
    context.budget.reserve(prices.screened_rows(table.rows))
    lengths = selection.keys.lengths
    assert lengths is not None
    rows = np.arange(table.rows) if selection.rows is None else selection.rows
    outcome = screen.decide(table, rows, lengths, context)
    _report(outcome, selection, screen, "passage" if table.provenance.has_passages else "document", context)
    selection = replace(selection, keys=replace(selection.keys, lengths=outcome.lengths))
    if (outcome.pieces == 1).all():
        return table, selection

    reserve_plan(int(outcome.pieces.sum()), screen.order, context.budget)
    counts = np.zeros(table.rows, np.int64)
    counts[rows] = outcome.pieces
    pieces = table.with_rows(np.repeat(np.arange(table.rows), counts))
    selection = _repeat_selection(selection, outcome.pieces, bounds_of(counts)[rows])
    if screen.order.oversize == "split":
        assert selection.keys.lengths is not None
        piece_lengths = screen.cutter.measure_pieces(selection.keys.lengths, positions_within(outcome.pieces))
        selection = replace(selection, keys=replace(selection.keys, lengths=piece_lengths))
        pieces = replace(pieces, source=_Pieces(table.source, counts, aligned, screen.cutter))
    return pieces, selection


def _repeat_selection(selection: Selection, counts: Ints, first_positions: Ints) -> Selection:
    """Return the selection with each of its rows `counts` times, at the table's positions from `first_positions` on."""
    first_places = bounds_of(counts)

    def repeat(firsts: Ints, piece_counts: Ints) -> Ints:
        return np.repeat(firsts, piece_counts) + positions_within(piece_counts)

    splits = {
        name: None if places is None else repeat(first_places[places], counts[places])
        for name, places in selection.splits.items()
    }
    return replace(
        selection,
        keys=selection.keys.take(np.repeat(np.arange(len(counts)), counts)),
        rows=None if selection.rows is None else repeat(first_positions, counts),
        splits=splits,
    )


def _report(outcome: _Outcome, selection: Selection, screen: _Screen, noun: str, reporter: Reporter) -> None:
    """Note the totals of each split, and with --mix, of each input within it."""
    sources = selection.keys.sources
    framing_tokens = screen.cutter.opening + screen.cutter.closing

    def note(names: Sequence[str | None], places: Ints) -> None:
        totals = _Totals()
        totals.add(outcome, places, framing_tokens)
        name = ", from ".join(filter(None, names))
        reporter.note(f"{name}: {totals.describe(noun)}" if name else totals.describe(noun))

    for split, places in selection.splits.items():
        if screen.order.only not in (None, split):
            continue
        if places is None:
            places = np.arange(selection.keys.rows)
        note([split], places)
        if sources and len(sources.names) > 1:
            for code, name in enumerate(sources.names[:_MOST_LISTED_INPUTS]):
                note([split, name], places[sources.codes[places] == code])


class _Pieces:
    """A source's rows, each as `counts` pieces. The aligned lists are cut, and the other values repeated."""

    def __init__(
        self, source: RowSource, counts: Ints, aligned: Collection[str], cutter: _PieceCutter
    ) -> None:
        self._source = source
        self._first_pieces = bounds_of(counts)
        self._aligned = aligned
        self._cutter = cutter
        self.rows = int(self._first_pieces[-1])

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        start = 0
        for rows, size in self._source.block_sizes():
            yield int(self._first_pieces[start + rows] - self._first_pieces[start]), size
            start += rows

    def _rows_of(self, pieces: Ints) -> Ints:
        return self._first_pieces.searchsorted(pieces, "right") - 1

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """Yield the pieces in `span`, by reading the rows that they come from and cutting those."""
        if not span:
            return
        first_row, last_row = self._rows_of(np.array([span.start, span.stop - 1])).tolist()
        # A column that is not cut is copied into each piece of its row, which can make a chunk much larger.
        repeats_values = any(column.name not in self._aligned for column in columns)
        for lazy in self._source.chunks(columns, range(first_row, last_row + 1), context):
            first_piece, stop_piece = self._first_pieces[[first_row, first_row + lazy.rows]].tolist()
            pieces = np.arange(max(first_piece, span.start), min(stop_piece, span.stop))
            if repeats_values and len(pieces) > 2 * lazy.rows:
                yield from self._cut_in_parts(columns, first_row, pieces, lazy, context)
            elif len(pieces):
                cut = lazy.then(partial(self._cut, columns, first_row, pieces))
                yield replace(cut, rows=len(pieces))
            first_row += lazy.rows

    def _cut_in_parts(
        self, columns: Sequence[Column], start: int, pieces: Ints, lazy: LazyChunk, context: Context
    ) -> Iterator[LazyChunk]:
        """Yield several chunks for one of the source, since its repeated values could make a single one huge."""
        chunk = Chunk(lazy.rows, lazy.load().cells())
        repeated = [
            cells.array
            for column, cells in zip(columns, chunk.cells(), strict=True)
            if column.name not in self._aligned
        ]
        row_bytes = np.broadcast_to(total_row_bytes(repeated), lazy.rows)
        running = bounds_of(row_bytes[self._rows_of(pieces) - start])
        for first, stop in pairwise(cut_by_size(running, max(lazy.size, context.chunk_size(1)))):
            yield LazyChunk(
                stop - first, lazy.size, partial(self._cut, columns, start, pieces[first:stop], chunk)
            )

    def _cut(self, columns: Sequence[Column], start: int, pieces: Ints, chunk: Chunk) -> Chunk:
        """Return these pieces, given a chunk of the source that starts at row `start` and holds their rows."""
        rows = self._rows_of(pieces)
        numbers = pieces - self._first_pieces[rows]
        cut = []
        for column, cells in zip(columns, chunk.cells(), strict=True):
            if column.name in self._aligned:
                lists = unwrap_values(cells.values())
                cut.append(Cells(self._cutter.cut(lists, rows - start, numbers), cells.type))
            else:
                cut.append(replace(cells, array=text.take_rows(cells.array, rows - start)))
        return Chunk(len(pieces), cut)
