"""--plot: the class mix, the batch sizes and the source rows, all along the order in which rows come."""

import io
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib import colormaps, font_manager, rcParams, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from batchcli.cli.views.class_mix import commonest, name_of
from batchcli.cli.views.screen import cut, escaped
from batchcli.commands.inspect.facts import FolderFacts, LabelFacts, TableFacts
from batchcli.commands.inspect.folder import FirstEpoch
from batchcli.commands.inspect.inspection import Inspection
from batchcli.commands.inspect.labels import MISSING, Sample
from batchcli.core.arrays import Ints
from batchcli.core.errors import OutputError
from batchcli.core.messages import counted, reason
from batchcli.core.notes import Reporter

_MOST_STEPS = 400
_MOST_POINTS = 20_000
_MOST_LABELS, _MOST_CLASSES, _MOST_SPLITS = 3, 10, 20
# A table has no batches, so its mix is shown for runs of at least so many rows, where there are enough.
_LEAST_ROWS, _LEAST_STEPS = 50, 20
_INK = "#1f5f8b"
_FONT = "DejaVu Sans"


def draw(found: Inspection, reporter: Reporter) -> Figure:
    """Call it within `style`."""
    facts, sample, epoch = found
    labels = [it for it in facts.labels if it.name in sample.labels][:_MOST_LABELS]
    count, unit = (len(epoch.sizes), "batch") if epoch else (facts.rows, "row")
    step = (
        -(-count // _MOST_STEPS)
        if epoch
        else max(-(-count // _MOST_STEPS), min(_LEAST_ROWS, count // _LEAST_STEPS))
    )
    edges = np.append(np.arange(0, count, max(step, 1)), count)
    names = [name_of(it) for label in labels for it in commonest(label, _MOST_CLASSES).values()]
    title = _title(facts, count)
    shown = _Lettering(
        [title, *names, *(it.name for it in labels), *(epoch.split_starts if epoch else ())], reporter
    )

    panels: list[tuple[float, Callable[[Axes], None]]] = [
        (3, partial(_draw_mix, label=it, sample=sample, edges=edges, shown=shown)) for it in labels
    ]
    if epoch:
        panels.append((1.5, partial(_draw_sizes, sizes=epoch.sizes, edges=edges)))
    if isinstance(facts, FolderFacts) and sample.row_ids is not None:
        panels.append(
            (3.5, partial(_draw_sources, sample=sample, rows=facts.source_rows + facts.rejected_rows))
        )
    heights = [height for height, _ in panels]
    figure = Figure(figsize=(11, 1.2 + 0.85 * sum(heights)), dpi=120, layout="constrained")
    figure.suptitle(shown(title, 110), fontweight="normal")
    rows = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (_, panel) in zip(rows, panels, strict=True):
        panel(axes)
        for start in list(epoch.split_starts.values())[1:_MOST_SPLITS] if epoch else ():
            axes.axvline(start, color="black", linewidth=0.8, linestyle="--")
    pooled = f" ({step:,} pooled in each step)" if step > 1 else ""
    rows[-1].set(xlim=(0, max(count, 1)), xlabel=f"{unit}{pooled}")
    _count_along(rows[-1].xaxis)
    if epoch and epoch.split_starts:
        _name_splits(rows[0], epoch, shown)
    return figure


def write_plot(path: str, format: str, found: Inspection, reporter: Reporter) -> None:
    picture = io.BytesIO()
    # The user's own settings could turn TeX on, and a $ in a name is just a character.
    with matplotlib.style.context(["default", {"text.parse_math": False, "font.size": 9}]):
        draw(found, reporter).savefig(picture, format=format)
    try:
        Path(path).write_bytes(picture.getvalue())
    except OSError as error:
        raise OutputError(f"{path}: can't write the plot: {reason(error)}") from error


def _title(facts: TableFacts | FolderFacts, count: int) -> str:
    if isinstance(facts, TableFacts):
        others = f" and {counted(len(facts.inputs) - 1, 'more input')}" if facts.inputs[1:] else ""
        return f"{facts.inputs[0].path}{others}: {counted(count, 'row')}"
    epoch = f", epoch {facts.epochs[0].epoch}" if facts.epochs else ""
    return f"{facts.path}{epoch}: {counted(count, 'batch', 'batches')}"


class _Lettering:
    """Finds installed fonts for the characters that matplotlib's own lacks. The rest are shown as escapes."""

    def __init__(self, texts: Iterable[str], reporter: Reporter) -> None:
        self._lacking = {it for text in texts for it in text[:200] if it.isprintable() and not it.isascii()}
        fonts = {
            it.name for it in font_manager.fontManager.ttflist if it.style == "normal" and it.weight == 400
        }
        families: list[str] = []
        for family in [_FONT, *sorted(it for it in fonts if "Last Resort" not in it and it != _FONT)]:
            with suppress(OSError, RuntimeError, ValueError):
                if self._lacking or not families:
                    path = font_manager.findfont(
                        font_manager.FontProperties(family=[family]), fallback_to_default=False
                    )
                    font = font_manager.get_font(path)
                    held = {it for it in self._lacking if font.scalable and font.get_char_index(ord(it))}
                    if held or family == _FONT:
                        families.append(family)
                    self._lacking -= held
        rcParams["font.family"] = families
        if self._lacking:
            reporter.note(
                f"--plot: no installed font has {min(self._lacking)!r}, so such characters are shown as escapes"
            )

    def __call__(self, text: str, most: int) -> str:
        return cut(
            escaped(text[:200], lambda it: it.isprintable() and self._lacking.isdisjoint(it)), most, "…"
        )


def _draw_mix(axes: Axes, label: LabelFacts, sample: Sample, edges: Ints, shown: _Lettering) -> None:
    places, groups = sample.labels[label.name]
    named = commonest(label, _MOST_CLASSES)
    colors = (
        colormaps["viridis"](np.linspace(0, 1, len(named))) if label.ranges else colormaps["tab10"](range(10))
    )
    layers = [
        (shown(name_of(it), 28), groups == at, color)
        for (at, it), color in zip(named.items(), colors, strict=False)
    ]
    for name, members, color in (
        ("other classes", ~np.isin(groups, [*named, MISSING]), "#dddddd"),
        ("missing", groups == MISSING, "#222222"),
    ):
        if members.any():
            layers.append((name, members, color))
    totals = np.maximum(np.histogram(places, edges)[0], 1)
    floor, handles = np.zeros(len(totals)), []
    for _, members, color in layers:
        top = floor + np.histogram(places[members], edges)[0] / totals
        handles.append(
            axes.stairs(top, edges, baseline=floor, fill=True, color=color, linewidth=0, antialiased=False)
        )
        floor = top
    axes.set(ylim=(0, 1), ylabel=f"share of {shown(label.name, 26)}")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    if layers:
        names = [name for name, _, _ in layers]
        axes.legend(
            handles[::-1], names[::-1], loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8
        )


def _draw_sizes(axes: Axes, sizes: Ints, edges: Ints) -> None:
    """A step of several batches spans from its smallest to its largest, so that one short batch still shows."""
    if len(sizes):
        least, most = (it.reduceat(sizes, edges[:-1]) for it in (np.minimum, np.maximum))
        axes.stairs(most, edges, baseline=least, fill=True, color=_INK, alpha=0.3)
        for ends in (least, most):
            axes.stairs(ends, edges, baseline=None, color=_INK, linewidth=1.2, clip_on=False)
    axes.set(ylim=(0, 1.15 * sizes.max(initial=1)), ylabel="batch size")
    _count_along(axes.yaxis, 4)


def _draw_sources(axes: Axes, sample: Sample, rows: int) -> None:
    """A good shuffle is even noise. Lines, bands and blocks are order that is left."""
    assert sample.row_ids is not None
    kept = np.random.default_rng(0).permutation(len(sample.places))[:_MOST_POINTS]
    area = float(np.clip(20_000 / max(len(kept), 1), 1.2, 16))
    axes.scatter(sample.places[kept], sample.row_ids[kept] + 0.5, area, _INK, linewidths=0, rasterized=True)
    axes.set(ylim=(0, max(rows, 1)), ylabel="source row")
    _count_along(axes.yaxis)


def _count_along(axis: matplotlib.axis.Axis, most: int = 9) -> None:
    axis.set_major_locator(ticker.MaxNLocator(most, integer=True, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))


def _name_splits(axes: Axes, epoch: FirstEpoch, shown: _Lettering) -> None:
    starts = np.array([*epoch.split_starts.values(), len(epoch.sizes)])
    middles = ((starts[:-1] + starts[1:]) / 2)[:_MOST_SPLITS]
    above = axes.secondary_xaxis("top")
    above.set_ticks(middles, [shown(it, 14) for it in list(epoch.split_starts)[:_MOST_SPLITS]])
    is_crowded = (np.diff(middles) < 0.07 * starts[-1]).any()
    above.tick_params(length=0, labelrotation=90 if is_crowded else 0)
