"""Labels from a second table, matched by position or by key."""

from dataclasses import replace

import numpy as np

from batchcli.core.column import Column, positional_name
from batchcli.core.column_finder import ColumnFinder, KeyNames, find_column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, flag_of, quoted
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Reader
from batchcli.read.joined import Joined
from batchcli.read.label_picker import differently_spelled
from batchcli.read.matching import by_key, by_position, check_same_order
from batchcli.read.union import Union


class Labelled(Joined):
    """Two scanned tables as one. A row whose label was rejected leaves with it."""

    def __init__(
        self,
        features: Reader,
        labels: Union,
        options: InputOptions,
        keys: KeyNames,
        context: Context,
    ) -> None:
        both = ColumnFinder([it.name for table in (features, labels) for it in table.columns])
        own_keys = {
            (role, nth): find_column(labels.columns, flag_of(role), name)
            for role, wanted in keys.items()
            for nth, name in enumerate(both.parts(wanted))
            if _is_only_in(labels, features, name)
        }
        stored = _choose_labels(features, labels, options, own_keys.get(("weights", 0)))
        self.label_names = list(stored)
        # Columns that serve only as keys are neither labels nor features.
        self.hidden = [it.name for it in own_keys.values() if it.name not in stored]
        stored |= {it.name: it for it in own_keys.values()}
        self.key = None
        if options.on is not None and not options.keep_key:
            self.key = find_column(features.columns, f"{flag('--on')}, in {features.name}", options.on).name
            self.hidden.append(self.key)
        matched = (
            by_position(features, labels, context)
            if options.on is None
            else by_key(features, labels, options.on, options.unmatched, context)
        )
        if options.on is None:
            check_same_order(features, labels, matched, context)
        # With --unmatched null, the rows that have a label. None where that is all of them.
        has_label = None
        if matched is not None and options.unmatched == "null" and matched.min(initial=0) < 0:
            has_label = np.flatnonzero(matched >= 0)
            matched = matched[has_label]
        nulls = 0 if has_label is None else features.rows - len(has_label)
        self.columns = features.columns + [
            replace(
                it.with_nulls(nulls) if nulls else it,
                field=it.field.with_name(name).with_nullable(it.field.nullable or bool(nulls)),
            )
            for name, it in stored.items()
        ]
        feature_rows = None
        if matched is not None and matched.min(initial=0) < 0:
            feature_rows = np.flatnonzero(matched >= 0)
            matched = matched[feature_rows]
        as_values = differently_spelled(labels, list(stored.values()), context)
        super().__init__(
            features, features.columns[0], labels, stored, feature_rows, matched, has_label, as_values
        )
        if options.unmatched == "error" and (unlabelled := features.rows - self.rows):
            context.note(
                f"{features.name}: leaving out {counted(unlabelled, 'row')} whose label was rejected"
            )


def _choose_labels(
    features: Reader, labels: Reader, options: InputOptions, weights: Column | None
) -> dict[str, Column]:
    by_name = {column.name: column for column in labels.columns}
    finder = ColumnFinder(list(by_name))
    key = None if options.on is None else finder.one(f"{flag('--on')}, in {labels.name}", options.on)
    taken = {column.name for column in features.columns}
    # Beside named columns, an unnamed first one in both files is the index that pandas wrote.
    is_named = not all(it.startswith("column_") for it in by_name)
    index = positional_name(0) if is_named and positional_name(0) in taken else None
    passed_over = (key, index, weights and weights.name)
    wanted = finder.all(f"{flag('--label')}, in {labels.name}", options.label) or [
        it for it in by_name if it not in passed_over
    ]
    if not wanted:
        raise OptionError(f"{flag('--labels-file')}: {labels.name} has no column but the key")
    chosen = {}
    for name in wanted:
        # Unnamed columns go on counting where the features end.
        is_unnamed = name in taken and name == positional_name(list(by_name).index(name))
        new_name = positional_name(len(taken) + list(by_name).index(name)) if is_unnamed else name
        if new_name in taken or new_name in chosen:
            raise OptionError(
                f"column {quoted(new_name)} is in both {features.name} and {labels.name}; "
                f"match rows by it with {flag('--on')}, choose the labels with {flag('--label')}, "
                f"or rename the input's by its position, as in {flag('--rename 0=NAME')}"
            )
        chosen[new_name] = by_name[name]
    return chosen


def _is_only_in(reader: Reader, other: Reader, name: str) -> bool:
    return [ColumnFinder([it.name for it in table.columns]).has(name) for table in (reader, other)] == [
        True,
        False,
    ]
