"""Everything a run emits, in order: epoch by epoch, split by split, with the ranks taking turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from batchcli.core.arrays import Ints
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag
from batchcli.core.notes import Reporter
from batchcli.core.plan import Batches, Plan
from batchcli.plan.keys import Keys
from batchcli.plan.notes import Notice
from batchcli.plan.options import OrderOptions
from batchcli.plan.ranks import dealt_rows, evened, report_evening
from batchcli.plan.resume import check_start, start_batches, training_split
from batchcli.plan.samplers.base import report_short, sampling


def plan_epochs(keys: Keys, options: OrderOptions, reporter: Reporter) -> Iterator[list[Plan]]:
    """Each epoch's plans, computed only when they are asked for. The options are settled."""
    members: dict[str | None, Ints | None] = {None: None}
    if options.split_names:
        from batchcli.plan.holdouts.holdout import holdout

        members = dict(holdout(keys, options, reporter).items())
    training = training_split(list(members))
    splits = {
        name: _SplitPlans(
            name, rows, keys, options if name == training else _for_evaluation(options), reporter
        )
        for name, rows in members.items()
        if options.only in (None, name)
    }
    for epoch in options.epoch_range:
        plans = [it.next_plan(epoch) for it in splits.values()]
        if epoch == options.epoch_range.start and options.start_batch:
            starts = start_batches(list(splits), options.start_batch)
            plans = [_resumed(it, starts[it.split]) for it in plans if it.split in starts]
        yield plans if options.rank is None else [it.of_rank(options.rank) for it in plans]


def _resumed(plan: Plan, batch: int) -> Plan:
    check_start(batch, plan.total_batches, plan.epoch, plan.split, bool(plan.ranks))
    return plan.from_batch(batch)


def _for_evaluation(options: OrderOptions) -> OrderOptions:
    """Each row once."""
    options = replace(options, drop_last=False)
    if not options.sampler_kind.resamples:
        return options
    sampler = "random" if options.shuffle else "sequential"
    return replace(options, sampler=sampler, replacement=None, num_samples=None, weights=None, stratify=None)


class _SplitPlans:
    def __init__(
        self, name: str | None, rows: Ints | None, keys: Keys, options: OrderOptions, reporter: Reporter
    ) -> None:
        self._name, self._rows, self._options, self._reporter = name, rows, options, reporter
        self._keys = keys if rows is None else keys.take(rows)
        if name and (sizes := self._keys.sizes):
            self._keys = replace(
                self._keys, sizes=replace(sizes, overhead=lambda it: sizes.overhead({"split": name} | it))
            )
        self._epoch = options.epoch_range.start
        self._said: set[Notice] = set()
        with self._placed():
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
        if options.max_batches and len(batches) > options.max_batches * ranks:
            whole, batches = batches, batches.between(0, options.max_batches * ranks)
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
            -(-len(batches) // ranks),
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
        for order in self._sampling.orders():
            batches, count = dealt_rows(
                order, options.world_size, rule, options.batch_size, options.drop_last
            )
            report_evening(rule, count - len(order), self._say)
            report_short(count, len(batches.rows), options.batch_size, self._say)
            yield batches
