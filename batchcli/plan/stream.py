"""Cuts rows into batches as they come, and holds back just those that a later row could still change."""

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.errors import InputError
from batchcli.core.messages import Reporter, counted
from batchcli.core.plan import Batches, Plan
from batchcli.plan.caps import Caps, packed
from batchcli.plan.options import OrderOptions


class Batcher:
    def __init__(self, options: OrderOptions, reporter: Reporter) -> None:
        self._options, self._reporter = options, reporter
        self._rows = self._lengths = np.empty(0, np.int64)
        self._batches = 0
        self._ranks = options.world_size or 1
        self._drops_a_round = (options.uneven or "drop" * options.drop_last) == "drop"
        self._oversize = 0

    @property
    def is_done(self) -> bool:
        return self._batches >= (self._options.max_batches or np.inf) * self._ranks

    def fitting(self, rows: Ints, lengths: Ints) -> Ints | slice:
        """Applies --oversize, and returns which rows stay."""
        cap, rule = self._options.max_tokens, self._options.oversize
        if cap is None or not len(over := np.flatnonzero(lengths > cap)):
            return np.s_[:]
        example = (
            f"row {rows[over[0]]} has {counted(int(lengths[over[0]]), 'token')}, more than --max-tokens {cap}"
        )
        if rule == "error":
            raise InputError(f"{example}; --oversize alone gives it its own batch, and drop leaves it out")
        if not self._oversize:
            self._reporter.note(f"{example}; --oversize {rule} applies to it, and to any more such")
        self._oversize += len(over)
        return np.flatnonzero(lengths <= cap) if rule == "drop" else np.s_[:]

    def add(self, rows: Ints, lengths: Ints, is_last: bool = False) -> tuple[Plan, Plan]:
        """The batches that are now complete, and those of them that are to be emitted."""
        options = self._options
        rows, lengths = np.append(self._rows, rows), np.append(self._lengths, lengths)
        caps = Caps(options.row_cap, options.max_tokens, options.budget == "padded", lengths)
        places = np.arange(len(rows))
        batches = Batches.of_size(places, caps.rows or 1)
        batches = packed(Batches.of_size(places, 1), caps) if caps.tokens else batches
        count = len(batches)
        if count and batches.sizes[-1] != caps.rows and (options.drop_last or not is_last):
            count -= 1
        count -= count % self._ranks * self._drops_a_round
        if options.max_batches:
            count = min(count, options.max_batches * self._ranks - self._batches)
        batches = batches.between(0, count)
        self._rows, self._lengths = rows[len(batches.rows) :], lengths[len(batches.rows) :]
        tokens = caps.tokens_in(batches) if caps.tokens else None
        whole = Plan(
            Batches(rows[batches.rows], batches.bounds),
            0,
            0,
            self._batches,
            None,
            None,
            options.world_size,
            tokens,
        )
        self._batches += count
        wanted = whole.between(
            min(max((options.start_batch or 0) * self._ranks - whole.first, 0), count), count
        )
        return whole, wanted if options.rank is None else wanted.of_rank(options.rank)

    def report_end(self) -> None:
        if self._oversize and self._options.oversize == "drop":
            self._reporter.note(f"--oversize drop leaves out {counted(self._oversize, 'row')}")
        if self.is_done:
            self._reporter.note("--max-batches leaves out any later rows")
        elif len(self._rows):
            flag = "--drop-last" if self._options.drop_last else "--uneven drop"
            self._reporter.note(f"{flag} leaves out {counted(len(self._rows), 'row')}")
        elif self._batches % self._ranks and not self._options.uneven:
            self._reporter.note(
                "the stream ended in mid-round, so some ranks have one batch fewer; --uneven drop evens them"
            )
