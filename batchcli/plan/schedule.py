"""Everything a run emits, in order: epoch by epoch, split by split, with the ranks taking turns."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from batchcli.core.arrays import Ints
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import Reporter, counted
from batchcli.core.options import flag_of
from batchcli.core.plan import Batches, Plan
from batchcli.plan.holdouts.holdout import holdout
from batchcli.plan.keys import Keys
from batchcli.plan.options import RESAMPLERS, OrderOptions
from batchcli.plan.ranks import dealt_rows, evened
from batchcli.plan.sampling import Sampling


def settle_order(options: OrderOptions, reporter: Reporter) -> OrderOptions:
    """The options with nothing left open, the idle ones at their defaults, and a seed just if one is used."""
    sampler = options.sampler_name
    has_effect = {
        "replacement": sampler in RESAMPLERS,
        "budget": options.max_tokens is not None,
        "oversize": options.max_tokens is not None or sampler == "grouped",
        "split_order": bool(options.split_names),
        "uneven": options.world_size is not None,
        "buffer_size": options.stream and options.is_random,
        "rng": options.is_random or (options.rng == "torch" and options.world_size is not None),
    }
    for name, is_used in has_effect.items():
        if not is_used and getattr(options, name) != getattr(OrderOptions, name):
            flag = "--no-replacement" if name == "replacement" else flag_of(name)
            reporter.note(f"{flag} has no effect with these options")
            options = replace(options, **{name: getattr(OrderOptions, name)})
    seed = options.seed if options.is_random else None
    if options.is_random and seed is None:
        seed = secrets.randbits(32)
        reporter.note(f"using seed {seed}; pass --seed {seed} to get this result again")
    is_plain_shuffle = sampler == "random" and not (options.replacement or options.num_samples)
    return replace(
        options,
        sampler=sampler,
        seed=seed,
        batch_size=options.row_cap,
        shuffle=options.shuffle or is_plain_shuffle,
    )


def schedule(keys: Keys, options: OrderOptions, reporter: Reporter) -> Iterator[list[Plan]]:
    """Each epoch's plans, computed only when they are asked for. The options are settled."""
    members: dict[str | None, Ints | None] = {None: None}
    if options.split_names:
        members = dict(holdout(keys, options, reporter).items())
    training = "train" if "train" in members else next(iter(members))
    resumed = options.only or training
    streams = {
        name: _SplitPlans(
            name, rows, keys, options if name == training else _for_evaluation(options), reporter
        )
        for name, rows in members.items()
        if options.only in (None, name)
    }
    for epoch in options.epoch_range:
        plans = [stream.next_plan(epoch) for stream in streams.values()]
        if epoch == options.epoch_range.start and options.start_batch:
            # The tail of the unbroken run: what comes before that batch is left out, and what follows is whole.
            at = list(streams).index(resumed)
            plans = [_from_batch(plans[at], options.start_batch), *plans[at + 1 :]]
        yield plans if options.rank is None else [plan.of_rank(options.rank) for plan in plans]


def _for_evaluation(options: OrderOptions) -> OrderOptions:
    """Each row once."""
    options = replace(options, drop_last=False)
    if options.sampler not in RESAMPLERS:
        return options
    sampler = "random" if options.shuffle else "sequential"
    return replace(options, sampler=sampler, replacement=None, num_samples=None, weights=None, stratify=None)


def _from_batch(plan: Plan, batch: int) -> Plan:
    if batch > plan.total_batches:
        place = (
            f"epoch {plan.epoch}"
            + (f" of {plan.split}" if plan.split else "")
            + " for each rank" * bool(plan.ranks)
        )
        raise OptionError(
            f"--start-batch {batch} is past the end: there are "
            f"{counted(plan.total_batches, 'batch', 'batches')} in {place}"
        )
    return plan.between(batch * (plan.ranks or 1), max(len(plan.batches), batch * (plan.ranks or 1)))


class _SplitPlans:
    def __init__(
        self, name: str | None, rows: Ints | None, keys: Keys, options: OrderOptions, reporter: Reporter
    ) -> None:
        self._name, self._rows, self._options, self._reporter = name, rows, options, reporter
        self._keys = keys if rows is None else keys.take(rows)
        self._epoch = options.epoch_range.start
        self._said: set[str] = set()
        with self._placed():
            self._sampling = Sampling(self._keys, options, self._say)
        self._epochs = (
            self._dealt_by_row() if options.rng == "torch" and options.world_size else self._dealt_by_batch()
        )

    def _place(self, *epoch_suffix: str) -> str:
        epochs = [" ".join((f"epoch {self._epoch}", *epoch_suffix))] * (len(self._options.epoch_range) > 1)
        place = ", ".join([f"split {self._name}"] * bool(self._name) + epochs)
        return f" ({place})" if place else ""

    def _say(self, message: str) -> None:
        """Each kind of note is given once, in the first epoch that calls for it."""
        if (kind := re.sub(r"[0-9,]+|s\b", "", message)) not in self._said:
            self._said.add(kind)
            self._reporter.note(message + self._place("and perhaps later ones"))

    @contextmanager
    def _placed(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OptionError) as error:
            raise type(error)(f"{error}{self._place()}") from None

    def next_plan(self, epoch: int) -> Plan:
        options, self._epoch = self._options, epoch
        with self._placed():
            batches = next(self._epochs)
        ranks = options.world_size or 1
        if options.max_batches and len(batches) > options.max_batches * ranks:
            whole, batches = batches, batches.between(0, options.max_batches * ranks)
            self._say(f"--max-batches leaves out {counted(len(whole.rows) - len(batches.rows), 'row')}")
        tokens = None if options.max_tokens is None else self._sampling.caps.tokens_in(batches)
        if self._rows is not None:
            batches = replace(batches, rows=self._rows[batches.rows])
        return Plan(
            batches,
            epoch,
            -(-len(batches) // ranks),
            split=self._name,
            ranks=options.world_size,
            tokens=tokens,
        )

    def _dealt_by_batch(self) -> Iterator[Batches]:
        options = self._options
        rule = options.uneven or ("drop" if options.drop_last else "spread")
        groups = self._keys.groups if options.sampler == "grouped" else None
        classes = self._keys.classes if options.sampler == "stratified" else None
        for batches in self._sampling.epochs():
            even = evened(batches, options.world_size or 1, rule, groups, classes)
            self._report_evening(rule, len(even.rows) - len(batches.rows))
            yield even

    def _dealt_by_row(self) -> Iterator[Batches]:
        options, rule = self._options, self._options.uneven or "pad"
        assert options.world_size and options.batch_size
        for order in self._sampling.orders():
            batches, count = dealt_rows(
                order, options.world_size, rule, options.batch_size, options.drop_last
            )
            self._report_evening(rule, count - len(order))
            self._sampling.report_short(count, len(batches.rows))
            yield batches

    def _report_evening(self, rule: str, added: int) -> None:
        if added:
            change = "repeats" if added > 0 else "leaves out"
            self._say(
                f"--uneven {rule} {change} {counted(abs(added), 'row')}, so that all ranks get equally many batches"
            )
