"""Everything a run emits, in order: epoch by epoch, split by split, with the ranks taking turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.plan import Batches, Plan
from batchcli.core.split_roles import training_split
from batchcli.plan.notes import Notice
from batchcli.plan.options import OrderOptions
from batchcli.plan.ranks import dealt_rows, evened, report_evening
from batchcli.plan.resume import check_start, start_batches
from batchcli.plan.samplers.base import report_short, sampling
from batchcli.plan.selection import Selection

_MOST_IDLE_EPOCHS = 100


def plan_epochs(selection: Selection, options: OrderOptions, reporter: Reporter) -> Iterator[list[Plan]]:
    """Each epoch's plans, computed only when they are asked for. The options are settled."""
    training = training_split(list(selection.splits))
    names = [it for it in selection.splits if options.only in (None, it)]
    starts = start_batches(names, options.start_batch or options.start_sample or 0)
    splits = []
    for name in names:
        own = options if name == training else _for_evaluation(options)
        own = replace(own, start_sample=starts.get(name) if options.start_sample else None)
        splits.append(_SplitPlans(name, selection, own, reporter))
    del selection
    idle = 0
    for epoch in options.epoch_range:
        if idle == _MOST_IDLE_EPOCHS:
            reporter.note(f"{idle} epochs in a row have had no batch, so the later ones are not planned")
            return
        plans = [it.next_plan(epoch) for it in splits]
        if epoch == options.epoch_range.start:
            plans = [it for it in plans if it.split in starts]
            plans = [_resumed(it, starts[it.split]) for it in plans] if options.start_batch else plans
        plans = plans if options.rank is None else [it.of_rank(options.rank) for it in plans]
        idle = 0 if any(len(it.batches) for it in plans) else idle + 1
        yield plans


def _resumed(plan: Plan, batch: int) -> Plan:
    check_start(batch, plan.total_batches, plan.epoch, plan.split, bool(plan.ranks))
    return plan.from_batch(batch)


def _check_sample_count(rows: int, options: OrderOptions) -> None:
    """Refuse a random sample that would silently repeat rows. --mix and torch's RandomSampler do so by design."""
    wanted = options.num_samples or 0
    may_repeat = options.with_replacement or options.mix or options.rng == "torch"
    if options.sampler_name == "random" and not may_repeat and 0 < rows < wanted:
        raise OptionError(
            f"{flag('--num-samples', wanted)} asks for more than the {counted(rows, 'row')} that there are",
            f"{flag('--replacement')} lets rows repeat, and {flag('--epochs')} goes through them several times",
        )


def _for_evaluation(options: OrderOptions) -> OrderOptions:
    """Each row once."""
    options = replace(options, drop_last=False, mix=None, num_samples=None)
    if not options.sampler_kind.resamples:
        return options
    sampler = "random" if options.shuffle else "sequential"
    return replace(
        options, sampler=sampler, replacement=None, weights=None, stratify=None, stratify_bins=None
    )


class _SplitPlans:
    def __init__(
        self, name: str | None, selection: Selection, options: OrderOptions, reporter: Reporter
    ) -> None:
        self._name, self._rows, self._options, self._reporter = (
            name,
            selection.positions(name),
            options,
            reporter,
        )
        places = selection.splits[name]
        self._keys = selection.keys if places is None else selection.keys.take(places)
        if name and (sizes := self._keys.sizes):
            self._keys = replace(
                self._keys, sizes=replace(sizes, overhead=lambda it: sizes.overhead({"split": name} | it))
            )
        self._epoch = options.epoch_range.start
        self._said: set[Notice] = set()
        with self._placed():
            _check_sample_count(self._keys.rows, options)
            self._sampling = sampling(self._keys, options, self._say)
        self._epochs = self._dealt_by_row() if options.deals_rows else self._dealt_by_batch()

    def _place(self, epoch_suffix: str = "") -> str:
        parts = [f"split {self._name}"] if self._name else []
        if len(self._options.epoch_range) > 1:
            parts.append(f"epoch {self._epoch}{epoch_suffix}")
        return f" ({', '.join(parts)})" if parts else ""

    def _say(self, kind: Notice, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._reporter.note(message + self._place(" and perhaps later ones"))

    @contextmanager
    def _placed(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OptionError) as error:
            raise type(error)(f"{error.marked}{self._place()}") from None

    def next_plan(self, epoch: int) -> Plan:
        options, self._epoch = self._options, epoch
        with self._placed():
            batches = next(self._epochs)
        ranks = options.world_size or 1
        first = self._sampling.first_batch if epoch == options.epoch_range.start else 0
        if options.max_batches and len(batches) > (most := max(options.max_batches * ranks - first, 0)):
            whole, batches = batches, batches.between(0, most)
            self._say(
                Notice.MAX_BATCHES,
                f"{flag('--max-batches')} leaves out {counted(len(whole.rows) - len(batches.rows), 'row')}",
            )
        tokens = None if options.max_tokens is None else self._sampling.caps.tokens_in(batches)
        codes = self._keys.partitions
        partitions = None if codes is None else codes[batches.rows[batches.bounds[:-1]]]
        if self._rows is not None:
            batches = replace(batches, rows=self._rows[batches.rows])
        return Plan(
            batches,
            epoch,
            -(-(first + len(batches)) // ranks),
            first,
            split=self._name,
            ranks=options.world_size,
            tokens=tokens,
            partitions=partitions,
        )

    def _dealt_by_batch(self) -> Iterator[Batches]:
        options, own = self._options, self._sampling
        for batches in own.epochs():
            even = evened(
                batches, options.world_size or 1, options.uneven_rule, own.whole_groups, own.mixed_classes
            )
            report_evening(options.uneven_rule, len(even.rows) - len(batches.rows), self._say)
            yield even

    def _dealt_by_row(self) -> Iterator[Batches]:
        options, rule = self._options, self._options.uneven_rule
        assert options.world_size and options.batch_size
        start = options.start_sample
        for order in self._sampling.orders():
            rest = self._sampling.resumed(Batches.of_size(order, options.batch_size)).rows if start else order
            batches, count = dealt_rows(
                rest, order, options.world_size, rule, options.batch_size, options.drop_last
            )
            report_evening(rule, count - len(rest), self._say)
            report_short(count, len(batches.rows), options.batch_size, self._say)
            start = None
            yield batches
