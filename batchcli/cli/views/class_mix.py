"""A label's class mix on a terminal: bars, and how each class is spread from the first row to the last."""

from heapq import nlargest

import numpy as np

from batchcli.cli.views.screen import Screen, TextColumn
from batchcli.commands.inspect.facts import ClassFacts, LabelFacts, RangeFacts
from batchcli.commands.inspect.labels import Sample
from batchcli.core.arrays import Floats, Ints
from batchcli.core.messages import counted
from batchcli.core.tuning import Tuning

# The rows of one class, or for a label that is a number, of one range.
LabelBin = ClassFacts | RangeFacts

_CLASSES_SHOWN = 12
_SLICES = 16
_BAR_WIDTH = 18


def find_commonest(label: LabelFacts, count: int) -> dict[int, LabelBin]:
    """Return the `count` classes or ranges with the most rows, in the label's own order and by their position in it."""
    return dict(sorted(nlargest(count, enumerate(label.groups), key=lambda entry: entry[1].rows)))


def format_bin(bin: LabelBin) -> str:
    """Return a class's value, or the two ends of a range with enough digits to tell them apart."""
    if isinstance(bin, ClassFacts):
        return bin.value if bin.original is None else f"{bin.value} = {bin.original}"
    digits = 3
    while digits < 17 and f"{bin.low:.{digits - 1}g}" == f"{bin.high:.{digits - 1}g}":
        digits += 1
    rounded = [float(f"{end:.{digits}g}") for end in (bin.low, bin.high)]
    return " to ".join(f"{end:.15g}" for end in rounded)


def format_percent(part: int, whole: int) -> str:
    """Return a share as text, in which only all is 100% and only none is 0%."""
    text = f"{part / max(whole, 1):.1%}"
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if 0 < part < whole else text


def average_slices(values: Floats) -> Floats:
    """Cut the values into as many equal slices as a sparkline has characters, and return each slice's mean."""
    if not len(values):
        return np.empty(0)
    return np.array([part.mean() for part in np.array_split(values, min(_SLICES, len(values)))])


def show_class_mix(screen: Screen, label: LabelFacts, sample: Sample) -> None:
    """Show a label's commonest classes or ranges, each with its share and its spread from the first row to the last."""
    screen.add_heading(f"Label {screen.fit(label.name, 40)}: {_describe_values(label)}")
    commonest = find_commonest(label, _CLASSES_SHOWN)
    if not commonest:
        return
    bins = list(commonest.values())
    total_rows = sum(bin.rows for bin in label.groups)
    largest_bin_rows = max(bin.rows for bin in bins)
    _, bin_of_sampled_row = sample.labels[label.name]
    sparklines = [
        screen.draw_sparkline(_measure_spread(bin_of_sampled_row, position)) for position in commonest
    ]
    name_column = TextColumn("range" if label.ranges else "class", list(map(format_bin, bins)), width=20)
    screen.add_table(
        [
            name_column,
            TextColumn("rows", [f"{bin.rows:,}" for bin in bins], align_right=True),
            TextColumn("share", [format_percent(bin.rows, total_rows) for bin in bins], align_right=True),
            TextColumn(
                "", [screen.draw_bar(bin.rows / largest_bin_rows, _BAR_WIDTH) for bin in bins], style="bar"
            ),
            TextColumn("start to end", sparklines, style="bar"),
        ]
    )
    if rarer_class_count := len(label.groups) - len(bins):
        rarer_rows = total_rows - sum(bin.rows for bin in bins)
        screen.add_remark(
            f"and {counted(rarer_class_count, 'rarer class', 'rarer classes')} with {counted(rarer_rows, 'row')}"
        )
    if len(bins[0].by_split) > 1:
        _show_shares_by_split(screen, label, bins, name_column)


def _describe_values(label: LabelFacts) -> str:
    if label.distinct is None:
        count = f"over {Tuning.most_classes:,} values"
    elif label.ranges:
        count = counted(label.distinct, "value")
    else:
        count = counted(label.distinct, "class", "classes")
    return f"{count}, {label.missing:,} missing" if label.missing else count


def _show_shares_by_split(screen: Screen, label: LabelFacts, bins: list[LabelBin], names: TextColumn) -> None:
    columns = [names]
    for split in bins[0].by_split:
        total = sum(bin.by_split[split] for bin in label.groups)
        shares = [format_percent(bin.by_split[split], total) for bin in bins]
        columns.append(TextColumn(split, shares, width=14, align_right=True))
    screen.lines.append("")
    shown = screen.add_table(columns)
    screen.add_omitted(len(columns) - shown, "split")


def _measure_spread(bin_of_row: Ints, bin: int) -> Floats:
    """Return a bin's share of each slice of the rows, scaled so that its usual share is a height of 0.5."""
    shares = average_slices((bin_of_row == bin).astype(np.float64))
    return shares / (2 * shares.mean()) if shares.any() else shares
