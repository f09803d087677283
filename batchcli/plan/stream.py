"""Plans a stream: cuts rows into batches as they come, and holds back just those that a later row could change."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from batchcli.core import text
from batchcli.core.arrays import Ints, sort_by_code
from batchcli.core.context import Context
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.plan import Backlog, Batches, Plan, Schedule, Sizes
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.plan import NO_ROWS
from batchcli.plan.cutting import BatchLimits, Oversize
from batchcli.plan.key_columns import row_lengths
from batchcli.plan.keys import Keys
from batchcli.plan.options import DEFAULT_BUFFER_SIZE, OrderOptions
from batchcli.plan.resume import check_start, check_start_sample, round_up_to_ranks
from batchcli.plan.rng import Purpose, Rng, to_indices
from batchcli.spill.store import WaitingRows

# At the end of a stream, the shuffle buffer is emptied in steps of so many rows.
_LAST_ROWS_AT_A_TIME = 1 << 14
# How many batches will come is not known, so a row alone must leave room for a batch number of any length.
_LAST_BATCH_NUMBER = 10**12

MeasureBytes = Callable[[Table, Context], Sizes]


def rows_before_first_batch(options: OrderOptions) -> int:
    """Return how many rows must have arrived before any batch can leave."""
    return _buffer_size(options) + (1 if options.has_other_cut else options.row_cap or 1)


def _buffer_size(options: OrderOptions) -> int:
    return (options.buffer_size or DEFAULT_BUFFER_SIZE) if options.shuffle else 0


def plan_stream(
    arrivals: Iterator[Table], options: OrderOptions, measure: MeasureBytes, context: Context
) -> Schedule:
    """Return a schedule that reads on whenever its next plans are asked for."""
    planner = _StreamPlanner(options, measure, context)
    return Schedule(planner.rounds(arrivals), range(1), ranks=options.world_size, backlog=planner.backlog)


class _ShuffleBuffer:
    """The approximate shuffle of a stream. Its order does not depend on how many rows arrive at a time.

    Once the buffer is full, each row that arrives takes the slot of a row that is drawn at random, which leaves.
    """

    def __init__(self, size: int, rng: Rng) -> None:
        self._size = size
        self._rng = rng
        self._stream = rng.stream(Purpose.BUFFER)
        self._pieces: list[Ints] = [np.empty(0, np.int64)]  # end to end, they hold the row in each slot
        self._count = 0

    def _join_slots(self) -> Ints:
        if len(self._pieces) > 1:
            self._pieces = [np.concatenate(self._pieces)]
        return self._pieces[0]

    def exchange(self, rows: Ints) -> Ints:
        """Add rows, and return the rows that they push out, in order."""
        room = min(self._size - self._count, len(rows))
        if room:
            self._pieces.append(rows[:room])
            self._count += room
            rows = rows[room:]
        if not len(rows):
            return rows
        slots = self._join_slots()
        drawn = to_indices(self._stream.random_raw(len(rows)), self._size)
        leaving: Ints = slots[drawn]
        # A slot that is drawn again gives up the row that took it last.
        by_slot = sort_by_code(drawn)
        is_drawn_again = drawn[by_slot[1:]] == drawn[by_slot[:-1]]
        leaving[by_slot[1:][is_drawn_again]] = rows[by_slot[:-1][is_drawn_again]]
        staying = by_slot[np.append(~is_drawn_again, True)]
        slots[drawn[staying]] = rows[staying]
        return leaving

    def drain(self) -> Ints:
        """Return the remaining rows, shuffled. An input that fits the buffer thus gets the order of plain --shuffle."""
        return self._join_slots()[self._rng.permutation(Purpose.SHUFFLE, self._count)]


@record
class _MeasuredRows:
    """Some rows' numbers in the source, with what each counts against --max-tokens and --max-bytes."""

    ids: Ints
    lengths: Ints
    sizes: Ints

    @classmethod
    def empty(cls) -> Self:
        nothing = np.empty(0, np.int64)
        return cls(nothing, nothing, nothing)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Ints) -> "_MeasuredRows":
        return _MeasuredRows(self.ids[rows], self.lengths[rows], self.sizes[rows])

    def __add__(self, later: "_MeasuredRows") -> "_MeasuredRows":
        return _MeasuredRows(
            np.append(self.ids, later.ids),
            np.append(self.lengths, later.lengths),
            np.append(self.sizes, later.sizes),
        )


class _StreamPlanner:
    def __init__(self, options: OrderOptions, measure: MeasureBytes, context: Context) -> None:
        self.backlog = Backlog()
        self._options = options
        self._measure_bytes = measure
        self._reporter: Reporter = context
        # An arrival is too small to share among threads, and the first rows have had their notes.
        self._context = replace(context, reporter=Reporter(), executor=None)
        self._ranks = options.world_size or 1
        self._oversize = Oversize(options.oversize)
        self._latest_sizes: Sizes | None = None  # under --max-bytes, for the overhead of a batch
        buffer_size = _buffer_size(options)
        self._buffer = _ShuffleBuffer(buffer_size, Rng(options.seed or 0)) if buffer_size else None
        self._buffered_measures = WaitingRows()
        self._unbatched = _MeasuredRows.empty()  # rows whose turn has come, but whose batch is not complete
        self._batch_count = 0
        self._has_rows = False
        # How many rows --start-sample has passed over, and those of them that are in the last of their batches.
        self._passed_count = 0
        self._last_passed = _MeasuredRows.empty()

    def rounds(self, arrivals: Iterator[Table]) -> Iterator[list[Plan]]:
        """Yield, after each arrival, the batches that it has completed. The list is empty if there are none."""
        for table in arrivals:
            rows = self._admit(table)
            yield self._cut(self._shuffle(rows))
            if self._is_done:
                break
        remaining = self._buffer.drain() if self._buffer else np.empty(0, np.int64)
        for start in range(0, len(remaining), _LAST_ROWS_AT_A_TIME):
            yield self._cut(self._leave_buffer(remaining[start : start + _LAST_ROWS_AT_A_TIME]))
        yield self._cut(_MeasuredRows.empty(), is_last=True)
        self._report_end()

    @property
    def _is_done(self) -> bool:
        return self._batch_count >= (self._options.max_batches or np.inf) * self._ranks

    def _admit(self, table: Table) -> _MeasuredRows:
        """Measure an arrival's rows, and hand those that --oversize keeps to the backlog."""
        if not table.rows:
            return _MeasuredRows.empty()
        rows = self._measure(table)
        limits = self._limits(rows)
        if not limits.is_by_rows:
            # `find_usable` records the first oversize row as its example, and only that row is noted now.
            had_no_oversize_row = not self._oversize.example
            single_rows = Batches.of_size(np.arange(len(rows)), 1)
            usable = self._oversize.find_usable(
                single_rows, limits, lambda row: f"row {rows.ids[row]}", are_all=False
            )
            if had_no_oversize_row and self._oversize.example:
                rule = flag("--oversize", self._options.oversize)
                self._reporter.note(f"{self._oversize.example}; {rule} applies to it, and to any more such")
            if usable is not None:
                table = table.with_rows(np.flatnonzero(usable))
                rows = rows[np.flatnonzero(usable)]
        if self._options.oversize == "truncate" and limits.tokens:
            rows = replace(rows, lengths=np.minimum(rows.lengths, limits.tokens))
        if len(rows):
            self._has_rows = True
            self.backlog.arrived.append(table)
        return rows

    def _measure(self, table: Table) -> _MeasuredRows:
        """Return the ids, lengths and byte sizes of rows that have arrived. Also update `_latest_sizes`."""
        ids = table.row_ids
        assert ids is not None
        lengths = sizes = np.zeros(table.rows, np.int64)
        if "length" in table.keys:
            (column,) = table.keys["length"]
            chunks = [values for (values,) in table.summarise([column], list, self._context)]
            lengths = row_lengths(text.combine(chunks), column, ids)
        if self._options.max_bytes:
            self._latest_sizes = self._measure_bytes(table, self._context)
            sizes = self._latest_sizes.rows
        return _MeasuredRows(ids, lengths, sizes)

    def _shuffle(self, rows: _MeasuredRows) -> _MeasuredRows:
        """Return the rows whose turn comes as these arrive."""
        if self._buffer is None or not len(rows):
            return rows
        self._buffered_measures.add(rows.ids, [text.from_numpy(rows.lengths), text.from_numpy(rows.sizes)])
        return self._leave_buffer(self._buffer.exchange(rows.ids))

    def _leave_buffer(self, ids: Ints) -> _MeasuredRows:
        if not len(ids):
            return _MeasuredRows.empty()
        lengths, sizes = self._buffered_measures.remove(ids)
        return _MeasuredRows(ids, lengths.to_numpy(), sizes.to_numpy())

    def _limits(self, rows: _MeasuredRows) -> BatchLimits:
        """Return the limits for cutting these rows into the next batches."""
        sizes = replace(self._latest_sizes, rows=rows.sizes) if self._latest_sizes else None
        limits = BatchLimits.of(self._options, Keys(len(rows), lengths=rows.lengths, sizes=sizes))
        return limits.placed_at(first_batch=self._batch_count, last_batch=_LAST_BATCH_NUMBER)

    def _pass_over(self, rows: _MeasuredRows) -> _MeasuredRows:
        """Return the rows that lie at or after --start-sample. Of the others, only the batches are counted."""
        start = self._options.start_sample or 0
        count = min(start - self._passed_count, len(rows))
        if not count:
            return rows
        passed = self._last_passed + rows[:count]
        batches = self._limits(passed).cut(np.arange(len(passed)))
        self._last_passed = passed[batches.bounds[-2] :]
        self._passed_count += count
        self._batch_count += len(batches) - 1
        if self._passed_count == start:
            self._batch_count = round_up_to_ranks(self._batch_count + 1, self._options.world_size)
        self.backlog.skipped.append(rows.ids[:count])
        return rows[count:]

    def _cut(self, new_rows: _MeasuredRows, is_last: bool = False) -> list[Plan]:
        """Take in new rows, and return a plan of the batches that they complete, if this run emits any of them.

        Rows that complete no batch wait for the next call. Those of batches that are not emitted are marked as skipped.
        """
        options = self._options
        rows = self._unbatched + self._pass_over(new_rows)
        limits = self._limits(rows)
        batches = limits.cut(np.arange(len(rows)))
        complete_count = len(batches)
        # A last batch that is not full waits for more rows. At the stream's end it goes out, unless --drop-last is
        # set.
        if complete_count and batches.sizes[-1] != limits.rows and (options.drop_last or not is_last):
            complete_count -= 1
        if options.uneven_rule == "drop":
            complete_count -= complete_count % self._ranks
        if options.max_batches:
            complete_count = min(
                complete_count, max(options.max_batches * self._ranks - self._batch_count, 0)
            )
        batches = batches.between(0, complete_count)
        self._unbatched = rows[len(batches.rows) :]
        complete_plan = Plan(
            replace(batches, rows=rows.ids[batches.rows]),
            epoch=0,
            total_batches=0,
            first=self._batch_count,
            ranks=options.world_size,
            tokens=limits.count_tokens(batches) if limits.tokens else None,
        )
        self._batch_count += complete_count
        emitted_plan = complete_plan.from_batch(options.start_batch or 0)
        if options.rank is not None:
            emitted_plan = emitted_plan.of_rank(options.rank)
        if len(emitted_plan.batches) < len(complete_plan.batches):
            self.backlog.skipped.append(
                np.setdiff1d(complete_plan.batches.rows, emitted_plan.batches.rows, assume_unique=True)
            )
        return [emitted_plan] if len(emitted_plan.batches) else []

    def _report_end(self) -> None:
        """Note what the stream has left out, and refuse a starting point that lay beyond its end."""
        options = self._options
        note = self._reporter.note
        if not self._has_rows:
            note(NO_ROWS)
        if summary := self._oversize.summarise():
            note(summary)
        batches_per_rank = -(-self._batch_count // self._ranks)
        check_start(options.start_batch or 0, batches_per_rank, 0, None, bool(options.world_size))
        if self._is_done:
            note(f"{flag('--max-batches')} leaves out any later rows")
            return
        check_start_sample(options.start_sample or 0, self._passed_count)
        if len(self._unbatched):
            option = flag("--drop-last" if options.drop_last else "--uneven drop")
            note(f"{option} leaves out {counted(len(self._unbatched), 'row')}")
        elif self._batch_count % self._ranks and not options.uneven:
            note(
                f"the stream ended in mid-round, so some ranks have one batch fewer; {flag('--uneven drop')} evens them"
            )
