"""Passes over the table for what fitting must know of each column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Floats, Ints, Mask
from batchcli.core.arrow_types import working_type
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.fitted import MOST_ONE_HOT
from batchcli.core.messages import flag, quoted
from batchcli.core.passes import each_chunk
from batchcli.core.table import Table
from batchcli.transform.features.moments import Moments
from batchcli.transform.features.rules import Rules
from batchcli.transform.features.steps import as_floats, present

# Distinct values are merged through a hash table, and may end in the manifest.
_VALUE_BYTES, _VALUE_COPIES = 200, 4


@dataclass
class Survey:
    missing: int = 0  # in all rows. The others are of the training rows
    missing_in_training: int = 0
    infinite: int = 0
    moments: Moments = field(default_factory=Moments)
    numbers: list[Floats] = field(default_factory=list)  # the finite ones, until they give the median
    median: float | None = None
    tallies: list[tuple[pa.Array, Ints]] = field(default_factory=list)  # distinct values, and their counts

    def add(self, other: "Survey") -> None:
        self.missing += other.missing
        self.missing_in_training += other.missing_in_training
        self.infinite += other.infinite
        self.moments += other.moments
        self.numbers += other.numbers
        self.tallies += other.tallies

    def tally(self) -> tuple[pa.Array, Ints]:
        """All as one."""
        values, counts = zip(*self.tallies, strict=True)
        found = pc.dictionary_encode(text.combine(values))
        totals = np.bincount(found.indices.to_numpy(), np.concatenate(counts), len(found.dictionary))
        self.tallies = [(found.dictionary, totals.astype(np.int64))]
        return self.tallies[0]


def survey(table: Table, rules: Sequence[Rules], context: Context) -> list[Survey]:
    surveys = {it.name: _of_values(it, pa.nulls(0, working_type(it.column.type)), None) for it in rules}
    for group in _groups(rules, table.rows if table.training is None else int(table.training.sum()), context):
        context.begin("fitting", table.rows, "rows")
        task = partial(_of_chunk, group, table.training)
        for rows, found in each_chunk(table.source, [it.column for it in group], task, context):
            for own, more in zip(group, found, strict=True):
                surveys[own.name].add(more)
                _merge_tallies(own, surveys[own.name], context)
            context.advance(rows)
        for whole in (surveys[it.name] for it in group if it.fill == "median"):
            whole.median, whole.numbers = _median(np.concatenate(whole.numbers)), []
    return list(surveys.values())


def _groups(rules: Sequence[Rules], rows: int, context: Context) -> Iterator[Sequence[Rules]]:
    """A median needs all its column's values, so a pass takes as many such columns as have room."""
    medians, size, budget = [it for it in rules if it.fill == "median"], 8 * rows + 1, context.budget
    at_once = max(1, min(len(medians), budget.room // 2 // size))
    if medians:
        budget.require((at_once + 1) * size, f"the values of {quoted(medians[0].name)}, for their median,")
    if first := [it for it in rules if it.fill != "median"] + medians[:at_once]:
        yield first
    yield from (medians[at : at + at_once] for at in range(at_once, len(medians), at_once))


def _of_chunk(
    rules: Sequence[Rules], training: Mask | None, start: int, chunk: Chunk
) -> tuple[int, list[Survey]]:
    wanted = None if training is None else text.from_numpy(training[start : start + chunk.rows])
    return chunk.rows, [_of_values(*it, wanted) for it in zip(rules, chunk.values(), strict=True)]


def _of_values(rules: Rules, values: pa.Array, wanted: pa.Array | None) -> Survey:
    values = present(values)
    found = Survey(values.null_count)
    values = values if wanted is None else values.filter(wanted)
    found.missing_in_training = values.null_count
    if rules.scale or rules.fill in ("mean", "median"):
        floats = as_floats(values)
        numbers = floats[np.isfinite(floats)]
        found.infinite = len(values) - values.null_count - len(numbers)
        found.numbers = [numbers] if rules.fill == "median" else []
        found.moments = Moments.of(numbers) if rules.scale or rules.fill == "mean" else Moments()
    if rules.categories or rules.fill == "mode":
        counts = pc.value_counts(
            (values.cast(pa.float64()) if values.type == pa.null() else values).drop_null()
        )
        found.tallies = [(counts.field("values"), counts.field("counts").to_numpy())]
    return found


def _merge_tallies(rules: Rules, found: Survey, context: Context) -> None:
    if not found.tallies or sum(len(it) for it, _ in found.tallies[1:]) <= len(found.tallies[0][0]):
        return
    values, _ = found.tally()
    check_one_hot(rules, len(values))
    context.budget.hold_once(
        f"values {rules.name}",
        _VALUE_BYTES * len(values) + _VALUE_COPIES * values.nbytes,
        f"the distinct values of {quoted(rules.name)}",
        "give the rule only to the columns that need it, as COL=RULE",
    )


def check_one_hot(rules: Rules, count: int) -> None:
    if rules.categories == "onehot" and count > MOST_ONE_HOT:
        raise OptionError(
            f"{flag('--categories')}: {quoted(rules.name)} would become over {MOST_ONE_HOT:,} one-hot columns",
            f"give it {flag('--categories COL=codes')}, or leave it out with {flag('--exclude')}",
        )


def _median(numbers: Floats) -> float | None:
    if not len(numbers):
        return None
    middles = [(len(numbers) - 1) // 2, len(numbers) // 2]
    numbers.partition(middles)
    return Moments.of(numbers[middles]).mean
