"""A label's class mix on a terminal: bars, and how each class is spread from the first row to the last."""

from heapq import nlargest

import numpy as np

from batchcli.cli.views.screen import Screen, Strip
from batchcli.commands.inspect.facts import ClassFacts, LabelFacts, RangeFacts
from batchcli.commands.inspect.labels import Sample
from batchcli.core.arrays import Floats, Ints
from batchcli.core.messages import counted
from batchcli.core.tuning import Tuning

Group = ClassFacts | RangeFacts

_CLASSES_SHOWN = 12
_SLICES = 16
_BAR = 18


def commonest(label: LabelFacts, most: int) -> dict[int, Group]:
    """Classes or ranges in their own order, by their position."""
    return dict(sorted(nlargest(most, enumerate(label.groups), key=lambda it: it[1].rows)))


def name_of(group: Group) -> str:
    if isinstance(group, ClassFacts):
        return group.value if group.original is None else f"{group.value} = {group.original}"
    # Enough digits to tell the two ends apart.
    digits = next((it for it in range(3, 17) if f"{group.low:.{it - 1}g}" != f"{group.high:.{it - 1}g}"), 17)
    return " to ".join(f"{float(f'{it:.{digits}g}'):.15g}" for it in (group.low, group.high))


def percent(part: int, whole: int) -> str:
    """Only all is 100%, and only none is 0%."""
    shown = f"{part / max(whole, 1):.1%}"
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(shown, shown) if 0 < part < whole else shown


def slice_means(values: Floats) -> Floats:
    return np.array(
        [it.mean() for it in np.array_split(values, min(_SLICES, len(values)))] if len(values) else []
    )


def show_mix(screen: Screen, label: LabelFacts, sample: Sample) -> None:
    if label.distinct is None:
        count = f"over {Tuning.most_classes:,} values"
    else:
        count = counted(label.distinct, *(("value",) if label.ranges else ("class", "classes")))
    missing = f", {label.missing:,} missing" if label.missing else ""
    screen.heading(f"Label {screen.fitted(label.name, 40)}: {count}{missing}")
    every, shown = label.groups, commonest(label, _CLASSES_SHOWN)
    if not shown:
        return
    groups, total = list(shown.values()), sum(it.rows for it in every)
    names = Strip("range" if label.ranges else "class", list(map(name_of, groups)), most=20)
    largest = max(it.rows for it in groups)
    spreads = [screen.sparkline(_spread(sample.labels[label.name][1], at)) for at in shown]
    screen.table(
        [
            names,
            Strip("rows", [f"{it.rows:,}" for it in groups], right=True),
            Strip("share", [percent(it.rows, total) for it in groups], right=True),
            Strip("", [screen.bar(it.rows / largest, _BAR) for it in groups], style="bar"),
            Strip("start to end", spreads, style="bar"),
        ]
    )
    if others := len(every) - len(groups):
        rows = total - sum(it.rows for it in groups)
        screen.remark(f"and {counted(others, 'rarer class', 'rarer classes')} with {counted(rows, 'row')}")
    if len(splits := groups[0].by_split) > 1:
        totals = {name: sum(it.by_split[name] for it in every) for name in splits}
        shares = (
            Strip(name, [percent(it.by_split[name], totals[name]) for it in groups], most=14, right=True)
            for name in splits
        )
        screen.lines.append("")
        screen.others(len(splits) + 1 - screen.table([names, *shares]), "split")


def _spread(sampled: Ints, group: int) -> Floats:
    """A group's share of each slice of the rows. Its usual share is half the full height."""
    shares = slice_means((sampled == group).astype(np.float64))
    return shares / (2 * shares.mean()) if shares.any() else shares
