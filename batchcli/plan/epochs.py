"""Plans each epoch of each split: draws its rows, cuts them into batches, and shares those among the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.plan import Batches, Plan
from batchcli.core.split_roles import training_split
from batchcli.plan import CUTTERS
from batchcli.plan.cutting import make_cutter
from batchcli.plan.drawing import check_sample_count, make_drawer
from batchcli.plan.keys import Keys
from batchcli.plan.options import OrderOptions
from batchcli.plan.ranks import deal_rows, even_out, pad_or_trim_rows
from batchcli.plan.resume import check_start, skip_rows, start_batches
from batchcli.plan.selection import Selection

_MOST_EMPTY_EPOCHS = 100


def plan_epochs(selection: Selection, options: OrderOptions, reporter: Reporter) -> Iterator[list[Plan]]:
    """Yield each epoch's plans, one for each split, making them only when asked. The options must be resolved."""
    training_name = training_split(list(selection.splits))
    names = [name for name in selection.splits if options.only in (None, name)]
    starts = start_batches(names, options.start_batch or options.start_sample or 0)
    planners = []
    for name in names:
        split_options = options if name == training_name else _without_resampling(options)
        split_options = replace(
            split_options, start_sample=starts.get(name) if options.start_sample else None
        )
        planners.append(
            SplitPlanner(selection.keys_of(name), split_options, reporter, name, selection.positions(name))
        )
    # This generator lives for the whole run, and the planners have taken the keys that they need.
    del selection
    empty_epochs = 0
    for epoch in options.epoch_range:
        if empty_epochs == _MOST_EMPTY_EPOCHS:
            reporter.note(
                f"{empty_epochs} epochs in a row have had no batch, so the later ones are not planned"
            )
            return
        plans = [planner.plan_next(epoch) for planner in planners]
        if epoch == options.epoch_range.start:
            # A resumed run skips the splits that it had finished in its first epoch.
            plans = [plan for plan in plans if plan.split in starts]
            if options.start_batch:
                plans = [_skip_batches(plan, starts[plan.split]) for plan in plans]
        if options.rank is not None:
            plans = [plan.of_rank(options.rank) for plan in plans]
        empty_epochs = 0 if any(len(plan.batches) for plan in plans) else empty_epochs + 1
        yield plans


def _skip_batches(plan: Plan, start: int) -> Plan:
    check_start(start, plan.total_batches, plan.epoch, plan.split, bool(plan.ranks))
    return plan.from_batch(start)


def _without_resampling(options: OrderOptions) -> OrderOptions:
    """Return the options of a split that is for evaluation, which has each of its rows once."""
    options = options.reset(["drop_last", "mix", "num_samples", "replacement", "weights"])
    if options.sampler in CUTTERS:
        return options
    return replace(options, sampler="random" if options.shuffle else "sequential")


class SplitPlanner:
    """Plans one split's epochs, in order. Making it raises an error if the rows can't meet the options."""

    def __init__(
        self,
        keys: Keys,
        options: OrderOptions,
        reporter: Reporter,
        split: str | None = None,
        positions: Ints | None = None,
    ) -> None:
        """`positions` are those of the split's rows in the table, unless they are 0, 1, 2..."""
        options = options.for_rows(keys.rows)
        self._options = options
        self._reporter = reporter
        self._split = split
        self._positions = positions
        self._epoch = options.epoch_range.start
        self._noted_topics: set[str] = set()
        if split and keys.sizes:
            overhead = keys.sizes.overhead
            keys = replace(
                keys, sizes=replace(keys.sizes, overhead=lambda head: overhead({"split": split} | head))
            )
        with self._naming_the_place():
            check_sample_count(keys.rows, options)
            self._cutter = make_cutter(keys, options, self._say)
            usable = self._cutter.apply_oversize_rule()
            # The lengths may have been truncated.
            keys = replace(keys, lengths=self._cutter.limits.lengths)
            self._drawer = make_drawer(keys, options, self._say, usable)
        self._drawn_epochs: Iterator[Ints] | None = None

    def plan_next(self, epoch: int) -> Plan:
        """Return the plan of all ranks for `epoch`, which must follow the last one that was planned."""
        options = self._options
        self._epoch = epoch
        start = (options.start_sample or 0) if epoch == options.epoch_range.start else 0
        with self._naming_the_place():
            self._drawn_epochs = self._drawn_epochs or self._drawer.epochs()
            make_batches = self._deal_rows if options.deals_rows else self._deal_batches
            batches, first = make_batches(next(self._drawn_epochs), start)
        batches = self._apply_max_batches(batches, first)
        limits = self._cutter.limits
        return Plan(
            batches if self._positions is None else replace(batches, rows=self._positions[batches.rows]),
            epoch,
            total_batches=-(-(first + len(batches)) // (options.world_size or 1)),
            first=first,
            split=self._split,
            ranks=options.world_size,
            tokens=None if limits.tokens is None else limits.count_tokens(batches),
            partitions=None if limits.partitions is None else limits.partition_of_each(batches),
        )

    def _deal_batches(self, rows: Ints, start: int) -> tuple[Batches, int]:
        """Cut the drawn rows, skip the first `start`, and even out the ranks. Also return the first batch's number."""
        options = self._options
        cutter = self._cutter
        batches = cutter.cut_epoch(rows, self._epoch)
        row_count = len(rows)
        del rows  # the batches may hold a reordered copy, so this can free memory
        first_batch = 0
        limits = cutter.limits
        # Where the order does not depend on the cuts, the run may resume with another batch size.
        can_cut_anew = options.has_one_row_order and not limits.count and limits.partitions is None
        if start and can_cut_anew:
            rest, first_batch = skip_rows(batches, start, options.world_size)
            batches = limits.placed_at(first_batch=first_batch).cut(rest.rows)
            row_count = len(rest.rows)
        if options.drop_last and limits.rows:
            batches = self._drop_short(batches, limits.rows)
            self._note_dropped(row_count, len(batches.rows))
        if start and not can_cut_anew:
            self._check_break(batches, start)
            batches, first_batch = skip_rows(batches, start, options.world_size)
        even_batches = even_out(
            batches, options.world_size or 1, options.uneven_rule, cutter.whole_groups, cutter.mixed_classes
        )
        self._note_evening(len(even_batches.rows) - len(batches.rows))
        return even_batches, first_batch

    def _deal_rows(self, rows: Ints, start: int) -> tuple[Batches, int]:
        """Do what `_deal_batches` does, but deal single rows to the ranks, as torch's DistributedSampler does."""
        options = self._options
        ranks = options.world_size
        size = options.batch_size
        assert ranks and size
        rest, first = skip_rows(Batches.of_size(rows, size), start, ranks)
        evened = pad_or_trim_rows(rest.rows, rows, ranks, options.uneven_rule)
        batches = deal_rows(evened, ranks, size, options.drop_last)
        self._note_evening(len(evened) - len(rest.rows))
        self._note_dropped(len(evened), len(batches.rows))
        return batches, first

    def _drop_short(self, batches: Batches, size: int) -> Batches:
        """Apply --drop-last. With partitions, each has a last batch of its own."""
        if self._cutter.limits.partitions is None:
            return batches.without_short_last(size)
        return batches.take(np.flatnonzero(batches.sizes == size))

    def _apply_max_batches(self, batches: Batches, first: int) -> Batches:
        options = self._options
        if not options.max_batches:
            return batches
        most = max(options.max_batches * (options.world_size or 1) - first, 0)
        if len(batches) <= most:
            return batches
        kept_batches = batches.between(0, most)
        left_out = counted(len(batches.rows) - len(kept_batches.rows), "row")
        self._say("max_batches", f"{flag('--max-batches')} leaves out {left_out}")
        return kept_batches

    def _check_break(self, batches: Batches, start: int) -> None:
        """Refuse or note a --start-sample inside a batch, which hints that the earlier run had other options."""
        if start >= len(batches.rows) or start in batches.bounds:
            return
        problem = f"{flag('--start-sample', start)} lies inside a batch"
        way_out = "count the rows of whole batches, and keep the options that made them"
        if groups := self._cutter.whole_groups:
            before, after = groups.codes[batches.rows[start - 1 : start + 1]]
            if before == after:
                raise OptionError(f"{problem}, and inside a group", way_out)
        elif self._cutter.mixed_classes:
            raise OptionError(
                f"{problem}, whose rows the earlier run may have taken in another order",
                f"{way_out}, or use {flag('--start-batch')} with the same {flag('--world-size')}",
            )
        elif not self._options.has_one_row_order:
            self._say(
                "resumed",
                f"{problem}; this sampler repeats its order only with the same batch size, and N counts source rows",
            )

    def _note_dropped(self, count: int, kept: int) -> None:
        if count and not kept:
            self._say(
                "no_batches",
                f"no batches: {flag('--drop-last')} leaves out all {counted(count, 'row')}, "
                f"too few for {flag('--batch-size', self._options.row_cap)}",
            )
        elif kept < count:
            self._say("drop_last", f"{flag('--drop-last')} leaves out {counted(count - kept, 'row')}")

    def _note_evening(self, added_rows: int) -> None:
        if added_rows:
            rule = flag("--uneven", self._options.uneven_rule)
            change = f"{'repeats' if added_rows > 0 else 'leaves out'} {counted(abs(added_rows), 'row')}"
            self._say("uneven", f"{rule} {change}, so that all ranks get equally many batches")

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._noted_topics:
            self._noted_topics.add(topic)
            self._reporter.note(message + self._describe_place(" and perhaps later ones"))

    @contextmanager
    def _naming_the_place(self) -> Iterator[None]:
        """Add the split and the epoch to the message of any error."""
        try:
            yield
        except (InputError, OptionError) as error:
            raise type(error)(f"{error.marked}{self._describe_place()}") from None

    def _describe_place(self, after_epoch: str = "") -> str:
        """Return the split and the epoch in parentheses, as far as the run has several."""
        parts = [f"split {self._split}"] if self._split else []
        if len(self._options.epoch_range) > 1:
            parts.append(f"epoch {self._epoch}{after_epoch}")
        return f" ({', '.join(parts)})" if parts else ""
