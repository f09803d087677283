"""Plans a stream: cuts rows into batches as they come, and holds back just those that a later row could change."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints, Mask
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.plan import Batches, Plan, Sizes
from batchcli.plan.buffer import ShuffleBuffer
from batchcli.plan.caps import Caps
from batchcli.plan.keys import Keys
from batchcli.plan.notes import NO_ROWS
from batchcli.plan.option_fields import DEFAULT_BUFFER_SIZE
from batchcli.plan.options import OrderOptions
from batchcli.plan.oversize import Oversize
from batchcli.plan.resume import check_start, check_start_sample, whole_rounds
from batchcli.plan.rng import Rng


class StreamPlanner:
    def __init__(self, options: OrderOptions, reporter: Reporter) -> None:
        """The options are settled."""
        self._options, self._reporter, self._ranks = options, reporter, options.world_size or 1
        self.ranks = options.world_size
        buffer_size = (options.buffer_size or DEFAULT_BUFFER_SIZE) if options.shuffle else 0
        self._buffer = ShuffleBuffer(buffer_size, Rng(options.seed or 0)) if buffer_size else None
        # No batch can leave before so many rows have arrived.
        self.first_rows = buffer_size + (1 if options.has_other_cut else options.row_cap or 1)
        # Each row's measures are its length and its size.
        self._rows, self._measures = np.empty(0, np.int64), np.empty((2, 0), np.int64)
        self.overhead: Callable[[dict[str, object]], int] | None = None  # under --max-bytes
        self._batches, self._has_rows, self._oversize = 0, False, Oversize(options.oversize)
        # How many rows --start-sample has passed over, and the measures of those in the last of their batches.
        self._passed, self._last_passed = 0, self._measures

    @property
    def options(self) -> OrderOptions:
        return self._options

    @property
    def is_done(self) -> bool:
        return self._batches >= (self._options.max_batches or np.inf) * self._ranks

    def _caps(self, measures: Ints) -> Caps:
        sizes = Sizes(measures[1], self.overhead) if self.overhead else None
        caps = Caps.of(self._options, Keys(measures.shape[1], lengths=measures[0], sizes=sizes))
        # How many batches will come is not known, so a row alone must leave room for any number.
        return replace(
            caps, bytes=caps.bytes and replace(caps.bytes, first_batch=self._batches, last_batch=10**12)
        )

    def fitting(self, row_ids: Ints, measures: Ints) -> Mask | None:
        """Which of these rows stay, if not all."""
        caps, is_first = self._caps(measures), not self._oversize.example
        if caps.is_by_rows:
            return None
        units = Batches.of_size(np.arange(len(row_ids)), 1)
        fits = self._oversize.fitting(units, caps, lambda row: f"row {row_ids[row]}", are_all=False)
        if is_first and self._oversize.example:
            # At once, since the end may never come.
            rule = flag("--oversize", self._options.oversize)
            self._reporter.note(f"{self._oversize.example}; {rule} applies to it, and to any more such")
        return fits

    def shuffled(self, row_ids: Ints) -> Ints:
        """The rows whose turn comes as these arrive."""
        self._has_rows = True
        return self._buffer.exchange(row_ids) if self._buffer else row_ids

    def rest(self) -> Ints:
        return self._buffer.rest() if self._buffer else np.empty(0, np.int64)

    def passed_over(self, measures: Ints) -> int:
        """How many of the rows whose turn has come lie before --start-sample. Only their batches are counted."""
        start = self._options.start_sample or 0
        if count := min(start - self._passed, measures.shape[1]):
            measures = np.append(self._last_passed, measures[:, :count], axis=1)
            batches = self._caps(measures).cut(np.arange(measures.shape[1]))
            self._passed, self._last_passed = self._passed + count, measures[:, batches.bounds[-2] :]
            self._batches += len(batches) - 1
            if self._passed == start:
                self._batches = whole_rounds(self._batches + 1, self.ranks)
        return count

    def add(self, rows: Ints, measures: Ints, is_last: bool = False) -> tuple[Plan, Plan]:
        """The batches that are now complete, and those of them that are to be emitted."""
        options = self._options
        rows, measures = np.append(self._rows, rows), np.append(self._measures, measures, axis=1)
        caps = self._caps(measures)
        batches = caps.cut(np.arange(len(rows)))
        count = len(batches)
        if count and batches.sizes[-1] != caps.rows and (options.drop_last or not is_last):
            count -= 1
        if options.uneven_rule == "drop":
            count -= count % self._ranks
        if options.max_batches:
            count = min(count, max(options.max_batches * self._ranks - self._batches, 0))
        batches = batches.between(0, count)
        self._rows, self._measures = rows[len(batches.rows) :], measures[:, len(batches.rows) :]
        tokens = caps.tokens_in(batches) if caps.tokens else None
        batches = replace(batches, rows=rows[batches.rows])
        whole = Plan(batches, 0, 0, self._batches, ranks=options.world_size, tokens=tokens)
        self._batches += count
        wanted = whole.from_batch(options.start_batch or 0)
        return whole, wanted if options.rank is None else wanted.of_rank(options.rank)

    def end(self) -> None:
        options, note = self._options, self._reporter.note
        if not self._has_rows:
            note(NO_ROWS)
        self._oversize.report(lambda kind, message: note(message))
        check_start(
            options.start_batch or 0, -(-self._batches // self._ranks), 0, None, bool(options.world_size)
        )
        if not self.is_done:
            check_start_sample(options.start_sample or 0, self._passed)
        if self.is_done:
            note(f"{flag('--max-batches')} leaves out any later rows")
        elif len(self._rows):
            option = flag("--drop-last" if options.drop_last else "--uneven drop")
            note(f"{option} leaves out {counted(len(self._rows), 'row')}")
        elif self._batches % self._ranks and not options.uneven:
            note(
                f"the stream ended in mid-round, so some ranks have one batch fewer; {flag('--uneven drop')} evens them"
            )
