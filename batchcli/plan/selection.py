"""The select stage: duplicates go, and then holdouts are cut."""

from dataclasses import replace
from typing import Self

import numpy as np

from batchcli.core.arrays import Ints
from batchcli.core.categories import refuse_merged_codes
from batchcli.core.context import Context
from batchcli.core.notes import Reporter
from batchcli.core.passes import row_ids_at
from batchcli.core.record import record
from batchcli.core.split_roles import training_split
from batchcli.core.table import Table
from batchcli.plan.columns.reading import read_keys
from batchcli.plan.cost import hold_plan
from batchcli.plan.holdouts.splits import parse_weights
from batchcli.plan.keys import Keys, Sources
from batchcli.plan.notes import NO_ROWS
from batchcli.plan.options import OrderOptions


@record
class Selection:
    keys: Keys  # of the rows that take part
    rows: Ints | None  # their positions in the table, unless those are 0, 1, 2...
    splits: dict[str | None, Ints | None]  # each one's places among them. None is all

    @classmethod
    def of(cls, keys: Keys, options: OrderOptions, reporter: Reporter, rows: Ints | None = None) -> Self:
        if not options.split_names:
            return cls(keys, rows, {None: None})
        from batchcli.plan.holdouts.holdout import holdout

        splits = holdout(keys, options, reporter)
        return cls(replace(keys, times=None, hashes=None), rows, dict(splits.items()))

    def positions(self, split: str | None) -> Ints | None:
        """Of its rows in the table."""
        places = self.splits[split]
        return self.rows if places is None else row_ids_at(self.rows, places)


def select(table: Table, options: OrderOptions, context: Context) -> tuple[Table, Selection]:
    """The options are settled. The table comes back with what the transforms must know of the selection."""
    if table.is_stream:
        # No option that selects rows can be used with a stream.
        return table, Selection(Keys(table.rows), None, {None: None})
    hold_plan(table.rows, options, context.budget)
    refuse_merged_codes(table.source, table.keys.get("partition_by", ()), context)
    keys, rows = read_keys(table, options, context)
    own = slice(None) if rows is None else rows
    if options.is_hashed:
        from batchcli.plan.columns.hashes import read_hashes

        keys = replace(keys, hashes=read_hashes(table, options.seed or 0, context)[own])
    if options.mix:
        names, counts = zip(*table.provenance.inputs, strict=True)
        keys = replace(keys, sources=Sources(np.repeat(np.arange(len(names)), counts)[own], names))
    if draws := options.sampler_kind.load().most_draws(keys, options):
        hold_plan(table.rows, options, context.budget, draws)
    if not table.rows:
        context.note(NO_ROWS)
    selection, training = Selection.of(keys, options, context, rows), None
    if (positions := selection.positions(split := training_split(list(selection.splits)))) is not None:
        training = np.zeros(table.rows, np.bool_)
        training[positions] = True
    if options.mix and not all(weights := parse_weights(options.mix)):
        is_drawn = np.repeat(list(map(bool, weights)), [count for _, count in table.provenance.inputs])
        training = is_drawn if training is None else training & is_drawn
    return replace(table, training=training, training_split=split), selection
