"""--plot: the class mix, the batch sizes and the source rows, all along the order in which rows come."""

import io
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib import colormaps, font_manager, rcParams, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from batchcli.cli.views.class_mix import find_commonest, format_bin
from batchcli.cli.views.screen import escape, truncate
from batchcli.commands.inspect.facts import FolderFacts, LabelFacts, TableFacts
from batchcli.commands.inspect.inspection import Inspection
from batchcli.commands.inspect.labels import MISSING, Sample
from batchcli.commands.inspect.stored import FirstEpoch
from batchcli.core.arrays import Ints
from batchcli.core.errors import OutputError
from batchcli.core.messages import counted, reason
from batchcli.core.notes import Reporter

_MOST_STEPS = 400
_MOST_POINTS = 20_000
_MOST_LABELS = 3
_MOST_CLASSES = 10
_MOST_SPLITS = 20
_MOST_CHARACTERS = 200
# A table has no batches, so its mix is shown for runs of at least so many rows, if that leaves enough steps.
_LEAST_ROWS = 50
_LEAST_STEPS = 20
_INK = "#1f5f8b"
_DEFAULT_FONT = "DejaVu Sans"

# A panel's relative height, and the function that draws it.
Panel = tuple[float, Callable[[Axes], None]]


def write_plot(path: str, format: str, inspection: Inspection, reporter: Reporter) -> None:
    picture = io.BytesIO()
    # The user's own settings could turn TeX on, and a $ in a name is just a character.
    with matplotlib.style.context(["default", {"text.parse_math": False, "font.size": 9}]):
        draw(inspection, reporter).savefig(picture, format=format)
    try:
        Path(path).write_bytes(picture.getvalue())
    except OSError as error:
        raise OutputError(f"{path}: can't write the plot: {reason(error)}") from error


def draw(inspection: Inspection, reporter: Reporter) -> Figure:
    """Return the figure. This sets matplotlib's fonts, so call it inside a style context."""
    facts, sample, epoch = inspection
    labels = [label for label in facts.labels if label.name in sample.labels][:_MOST_LABELS]
    # The x axis counts a folder's batches or a table's rows, in steps that each pool several.
    axis_length = len(epoch.sizes) if epoch else facts.rows
    smallest_step = 1 if epoch else min(_LEAST_ROWS, axis_length // _LEAST_STEPS)
    step = max(-(-axis_length // _MOST_STEPS), smallest_step, 1)
    edges = np.append(np.arange(0, axis_length, step), axis_length)
    title = _make_title(facts, axis_length)
    texts_to_draw = [title, *(epoch.split_starts if epoch else ())]
    for label in labels:
        texts_to_draw += [label.name, *map(format_bin, find_commonest(label, _MOST_CLASSES).values())]
    fonts = _Fonts(texts_to_draw, reporter)

    panels = _list_panels(inspection, labels, edges, fonts)
    heights = [height for height, _ in panels]
    figure = Figure(figsize=(11, 1.2 + 0.85 * sum(heights)), dpi=120, layout="constrained")
    figure.suptitle(fonts.fit(title, 110), fontweight="normal")
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    split_borders = list(epoch.split_starts.values())[1:_MOST_SPLITS] if epoch else []
    for axes, (_, draw_panel) in zip(all_axes, panels, strict=True):
        draw_panel(axes)
        for border in split_borders:
            axes.axvline(border, color="black", linewidth=0.8, linestyle="--")
    pooling_remark = f" ({step:,} pooled in each step)" if step > 1 else ""
    all_axes[-1].set(xlim=(0, max(axis_length, 1)), xlabel=("batch" if epoch else "row") + pooling_remark)
    _use_whole_ticks(all_axes[-1].xaxis)
    if epoch and epoch.split_starts:
        _name_splits(all_axes[0], epoch, fonts)
    return figure


def _make_title(facts: TableFacts | FolderFacts, count: int) -> str:
    if isinstance(facts, TableFacts):
        others = f" and {counted(len(facts.inputs) - 1, 'more input')}" if len(facts.inputs) > 1 else ""
        return f"{facts.inputs[0].path}{others}: {counted(count, 'row')}"
    if facts.files is not None:
        return f"{facts.path}: {counted(count, 'row')}"
    epoch = f", epoch {facts.epochs[0].epoch}" if facts.epochs else ""
    return f"{facts.path}{epoch}: {counted(count, 'batch', 'batches')}"


class _Fonts:
    """Chooses installed fonts for the characters that matplotlib's own font lacks. Any others become escapes."""

    def __init__(self, texts: Iterable[str], reporter: Reporter) -> None:
        characters = set().union(*(text[:_MOST_CHARACTERS] for text in texts))
        self._lacking = {
            character for character in characters if character.isprintable() and not character.isascii()
        }
        self._lacking -= _find_glyphs(_DEFAULT_FONT, self._lacking)
        families = [_DEFAULT_FONT]
        for family in _list_other_fonts():
            if glyphs := _find_glyphs(family, self._lacking):
                families.append(family)
                self._lacking -= glyphs
        rcParams["font.family"] = families
        if self._lacking:
            reporter.note(
                f"--plot: no installed font has {min(self._lacking)!r}, so such characters are shown as escapes"
            )

    def fit(self, text: str, width: int) -> str:
        """Return a user's text, in characters that can be drawn and at most `width` of them."""
        return truncate(escape(text[:_MOST_CHARACTERS], self._can_draw), width, "…")

    def _can_draw(self, text: str) -> bool:
        return text.isprintable() and self._lacking.isdisjoint(text)


def _list_other_fonts() -> list[str]:
    regular = {
        font.name
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight == 400
    }
    # That font has a placeholder for every character.
    return sorted(family for family in regular - {_DEFAULT_FONT} if "Last Resort" not in family)


def _find_glyphs(family: str, characters: set[str]) -> set[str]:
    """Return those of the characters that a font can draw. A font that can't be loaded has none."""
    if not characters:
        return set()
    try:
        path = font_manager.findfont(font_manager.FontProperties(family=[family]), fallback_to_default=False)
        font = font_manager.get_font(path)
    except (OSError, RuntimeError, ValueError):
        return set()
    return {character for character in characters if font.scalable and font.get_char_index(ord(character))}


def _list_panels(inspection: Inspection, labels: list[LabelFacts], edges: Ints, fonts: _Fonts) -> list[Panel]:
    facts, sample, epoch = inspection
    panels: list[Panel] = []
    for label in labels:
        panels.append((3, partial(_draw_class_mix, label=label, sample=sample, edges=edges, fonts=fonts)))
    if epoch:
        panels.append((1.5, partial(_draw_batch_sizes, sizes=epoch.sizes, edges=edges)))
    if isinstance(facts, FolderFacts) and sample.row_ids is not None:
        source_rows = facts.source_rows + facts.rejected_rows
        panels.append((3.5, partial(_draw_source_rows, sample=sample, source_rows=source_rows)))
    return panels


def _draw_class_mix(axes: Axes, label: LabelFacts, sample: Sample, edges: Ints, fonts: _Fonts) -> None:
    """Stack each class's share of each step."""
    x_of_row, bin_of_row = sample.labels[label.name]
    named_classes = find_commonest(label, _MOST_CLASSES)
    colors = (
        colormaps["viridis"](np.linspace(0, 1, len(named_classes)))
        if label.ranges
        else colormaps["tab10"](range(10))
    )
    layers = [
        (fonts.fit(format_bin(bin), 28), bin_of_row == position, color)
        for (position, bin), color in zip(named_classes.items(), colors, strict=False)
    ]
    unnamed_layers = [
        ("other classes", ~np.isin(bin_of_row, [*named_classes, MISSING]), "#dddddd"),
        ("missing", bin_of_row == MISSING, "#222222"),
    ]
    layers += [(name, is_member, color) for name, is_member, color in unnamed_layers if is_member.any()]
    rows_per_step = np.maximum(np.histogram(x_of_row, edges)[0], 1)
    bottom = np.zeros(len(rows_per_step))
    handles = []
    for _, is_member, color in layers:
        top = bottom + np.histogram(x_of_row[is_member], edges)[0] / rows_per_step
        handles.append(
            axes.stairs(top, edges, baseline=bottom, fill=True, color=color, linewidth=0, antialiased=False)
        )
        bottom = top
    axes.set(ylim=(0, 1), ylabel=f"share of {fonts.fit(label.name, 26)}")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    if layers:
        names = [name for name, _, _ in layers]
        axes.legend(
            handles[::-1], names[::-1], loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8
        )


def _draw_batch_sizes(axes: Axes, sizes: Ints, edges: Ints) -> None:
    """Draw each step as a band from its smallest batch to its largest, so that one short batch still shows."""
    if len(sizes):
        smallest = np.minimum.reduceat(sizes, edges[:-1])
        largest = np.maximum.reduceat(sizes, edges[:-1])
        axes.stairs(largest, edges, baseline=smallest, fill=True, color=_INK, alpha=0.3)
        for outline in (smallest, largest):
            axes.stairs(outline, edges, baseline=None, color=_INK, linewidth=1.2, clip_on=False)
    axes.set(ylim=(0, 1.15 * sizes.max(initial=1)), ylabel="batch size")
    _use_whole_ticks(axes.yaxis, 4)


def _draw_source_rows(axes: Axes, sample: Sample, source_rows: int) -> None:
    """Scatter each row's place in the source. A good shuffle is even noise; lines and bands are order that is left."""
    assert sample.row_ids is not None
    kept = np.random.default_rng(0).permutation(len(sample.places))[:_MOST_POINTS]
    area = float(np.clip(20_000 / max(len(kept), 1), 1.2, 16))
    axes.scatter(sample.places[kept], sample.row_ids[kept] + 0.5, area, _INK, linewidths=0, rasterized=True)
    axes.set(ylim=(0, max(source_rows, 1)), ylabel="source row")
    _use_whole_ticks(axes.yaxis)


def _use_whole_ticks(axis: matplotlib.axis.Axis, most: int = 9) -> None:
    axis.set_major_locator(ticker.MaxNLocator(most, integer=True, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))


def _name_splits(axes: Axes, epoch: FirstEpoch, fonts: _Fonts) -> None:
    """Write each split's name above its stretch of the x axis."""
    bounds = np.array([*epoch.split_starts.values(), len(epoch.sizes)])
    middles = ((bounds[:-1] + bounds[1:]) / 2)[:_MOST_SPLITS]
    above = axes.secondary_xaxis("top")
    above.set_ticks(middles, [fonts.fit(name, 14) for name in list(epoch.split_starts)[:_MOST_SPLITS]])
    is_crowded = (np.diff(middles) < 0.07 * bounds[-1]).any()
    above.tick_params(length=0, labelrotation=90 if is_crowded else 0)
