"""The select stage: reads the key columns, leaves out duplicates, and assigns the other rows to splits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from batchcli.core.arrays import Ints, Mask, positions_within, sort_by_code
from batchcli.core.arrow_types import is_text
from batchcli.core.categories import refuse_merged_codes
from batchcli.core.context import Context
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.notes import Reporter
from batchcli.core.passes import row_ids_at
from batchcli.core.plan import SourceTotals
from batchcli.core.record import record
from batchcli.core.split_roles import training_split
from batchcli.core.table import Table
from batchcli.core.timeline import Timeline
from batchcli.plan import DRAWERS, NO_ROWS
from batchcli.plan.cost import reserve_plan
from batchcli.plan.keys import Keys, Sources
from batchcli.plan.options import OrderOptions
from batchcli.plan.rng import Purpose, Rng


@record
class Selection:
    """The rows that take part in a run, and the split that each belongs to."""

    keys: Keys  # of the rows that take part
    rows: Ints | None  # their positions in the table, unless those are 0, 1, 2...
    splits: dict[str | None, Ints | None]  # each split's places among those rows, or None for all of them
    # These stay when the rows are made into other samples.
    duplicate_rows: int = 0
    sources: Sequence[SourceTotals] = ()  # of --mix, if the rows have been drawn already

    @classmethod
    def of(cls, keys: Keys, options: OrderOptions, reporter: Reporter, rows: Ints | None = None) -> Self:
        """Make the holdout that the options ask for, if any."""
        if not options.split_names:
            return cls(keys, rows, {None: None})
        from batchcli.plan.holdouts import hold_out

        splits = hold_out(keys, options, reporter)
        return cls(
            replace(keys, times=None, series=None, hashes=None, label_sets=None), rows, dict(splits.items())
        )

    def positions(self, split: str | None) -> Ints | None:
        """Return the positions of a split's rows in the table, or None if they are 0, 1, 2..."""
        places = self.splits[split]
        return self.rows if places is None else row_ids_at(self.rows, places)

    def keys_of(self, split: str | None) -> Keys:
        places = self.splits[split]
        return self.keys if places is None else self.keys.take(places)


def select(table: Table, options: OrderOptions, context: Context) -> tuple[Table, Selection]:
    """Choose the rows that take part and each one's split. The options must be resolved.

    Return the table with its training rows marked, and that selection.
    """
    _note_characters(table, options, context)
    if table.is_stream:
        # No option that selects rows can be used with a stream.
        return table, Selection(Keys(table.rows), None, {None: None})
    reserve_plan(table.rows, options, context.budget)
    refuse_merged_codes(table.source, table.keys.get("partition_by", ()), context)
    keys, rows = _read_keys(table, options, context)
    selected = slice(None) if rows is None else rows
    if options.is_hashed:
        from batchcli.plan.hashing import read_hashes

        keys = replace(keys, hashes=read_hashes(table, options.seed or 0, context)[selected])
    if options.mix:
        names, counts = zip(*table.provenance.inputs, strict=True)
        keys = replace(keys, sources=Sources(np.repeat(np.arange(len(names)), counts)[selected], names))
    # An epoch that repeats rows may be much longer than the table, and its plan then needs more memory.
    drawer_class = DRAWERS[options.drawer_name].load()
    if draws := drawer_class.most_draws(keys, options):
        reserve_plan(table.rows, options, context.budget, draws)
    if not table.rows:
        context.note(NO_ROWS)
    selection = Selection.of(keys, options, context, rows)
    selection = replace(selection, duplicate_rows=table.rows - keys.rows)
    split = training_split(list(selection.splits))
    if options.max_per_class:
        selection = _cap_classes(selection, split, options, context)
    training = _mark_training_rows(table, selection.positions(split), options)
    table = replace(table, training=training, training_split=split, timeline=_make_timeline(keys, rows))
    return table, selection


def _cap_classes(
    selection: Selection, split: str | None, options: OrderOptions, reporter: Reporter
) -> Selection:
    """Apply --max-per-class to one split. The rows that stay keep their order."""
    places = selection.splits[split]
    if places is None:
        places = np.arange(selection.keys.rows)
    assert selection.keys.classes and options.max_per_class
    codes = selection.keys.classes.codes[places]
    by_class = sort_by_code(codes, Rng(options.seed or 0).permutation(Purpose.CLASS_CAP, len(places)))
    sizes = np.bincount(codes)
    kept_rows = np.sort(by_class[positions_within(sizes) < options.max_per_class])
    classes = counted(int((sizes > options.max_per_class).sum()), "class", "classes")
    where = f" in {split}" if split else ""
    reporter.note(
        f"{flag('--max-per-class')} leaves out {counted(len(places) - len(kept_rows), 'row')} of {classes}{where}"
    )
    return replace(selection, splits={**selection.splits, split: places[kept_rows]})


def _make_timeline(keys: Keys, rows: Ints | None) -> Timeline | None:
    if keys.times is None or rows is None:
        return None
    if keys.series is None:
        return Timeline(rows, keys.times)
    return Timeline(rows, keys.times, keys.series.codes, keys.series.count, keys.series.name_of)


def _note_characters(table: Table, options: OrderOptions, reporter: Reporter) -> None:
    """Say so if a cap on tokens is applied to a column of text."""
    for column in table.keys.get("length", ()):
        if is_text(column.type) and (options.max_tokens or options.max_length):
            cap = flag("--max-tokens" if options.max_tokens else "--max-length")
            reporter.note(
                f"{quoted(column.name)} is text, so {cap} counts its characters; "
                f"{flag('--tokenizer NAME')} counts a model's tokens"
            )


def _read_keys(table: Table, options: OrderOptions, context: Context) -> tuple[Keys, Ints | None]:
    """Return the keys of the rows that take part, and those rows' positions unless they are 0, 1, 2...

    --time sorts the rows, and only then are duplicates left out, so that the earliest of equal rows stays.
    """
    if not (
        options.keys
        or options.uses_classes
        or options.dedupes
        or options.time is not None
        or "near" in table.keys
    ):
        return Keys(table.rows, row_ids=table.row_ids), None
    from batchcli.plan.key_columns import KeyColumns

    columns = KeyColumns(table, options, context)
    rows = None
    times = None
    if options.time is not None:
        from batchcli.plan.times import read_times, refuse_year_months

        refuse_year_months(table, table.keys["time"][0], context)
        (time_column,) = columns.named_by("time", None)
        times = read_times(time_column, table.provenance.date_formats.get(time_column.name, ""), context)
        rows = np.argsort(times.values, kind="stable")
    if options.dedupes:
        from batchcli.plan.duplicates import drop_duplicates

        rows = drop_duplicates(table, rows, bool(options.window), context)
    near_rule = options.near_rule if "near" in table.keys else None
    if near_rule and options.dedupe:
        from batchcli.plan.duplicates import drop_similar

        rows = drop_similar(table, rows, near_rule.threshold, context)
    keys = columns.make_keys(rows)
    if near_rule and not options.dedupe:
        from batchcli.plan.duplicates import group_similar

        keys = group_similar(table, rows, keys, near_rule.threshold, context)
    if times and rows is not None:
        keys = replace(keys, times=times.take(rows))
    return keys, rows


def _mark_training_rows(table: Table, positions: Ints | None, options: OrderOptions) -> Mask | None:
    """Return which rows a model trains on, or None if all. An input with a share of 0 in --mix has no such rows."""
    is_training = None
    if positions is not None:
        is_training = np.zeros(table.rows, np.bool_)
        is_training[positions] = True
    if all(options.mix_shares):
        return is_training
    input_sizes = [rows for _, rows in table.provenance.inputs]
    is_drawn = np.repeat([share > 0 for share in options.mix_shares], input_sizes)
    return is_drawn if is_training is None else is_training & is_drawn
