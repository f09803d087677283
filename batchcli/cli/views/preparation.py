"""How a folder's rows were mixed, and its features fitted."""

from collections.abc import Sequence

from batchcli.cli.views.class_mix import percent
from batchcli.cli.views.screen import Screen, Strip
from batchcli.core.fitted import Fitted
from batchcli.core.plan import SourceTotals

_MOST_SOURCES, _MOST_COLUMNS = 12, 30


def show_sources(screen: Screen, sources: Sequence[SourceTotals]) -> None:
    if not (some := sources[:_MOST_SOURCES]):
        return
    total = sum(it.drawn for it in sources)
    screen.heading("Mix, over all epochs")
    screen.table(
        [
            Strip("input", [it.input for it in some], most=30),
            Strip("rows", [f"{it.rows:,}" for it in some], right=True),
            Strip("asked", [f"{it.share:.1%}" for it in some], right=True),
            Strip("drawn", [f"{it.drawn:,}" for it in some], right=True),
            Strip("share", [percent(it.drawn, total or 1) for it in some], right=True),
            Strip("times over", [f"{it.drawn / (it.rows or 1):,.2f}" for it in some], right=True),
        ]
    )
    screen.others(len(sources) - _MOST_SOURCES, "input", "; --json lists them all")


def show_fitted(screen: Screen, fitted: Sequence[Fitted]) -> None:
    if not (some := fitted[:_MOST_COLUMNS]):
        return
    strips = [
        Strip("column", [it.column for it in some], most=20),
        Strip("fill", [f"{it.fill_rule} {_shown(it.fill)}" if it.fill_rule else "" for it in some], most=20),
        Strip("scale or categories", list(map(_coding, some)), most=34),
    ]
    screen.heading("Fitted figures")
    screen.table(it for it in strips if any(it.cells))
    screen.others(len(fitted) - _MOST_COLUMNS, "column", "; --json lists them all")


def _coding(it: Fitted) -> str:
    if it.categories is not None:
        return f"{it.categories_rule} of {len(it.categories):,}: {', '.join(map(_shown, it.categories[:20]))}"
    words = {"standard": "mean {:.6g}, deviation {:.6g}", "minmax": "least {:.6g}, range {:.6g}", None: ""}
    return words[it.scale_rule].format(it.offset, it.divisor)


def _shown(value: object) -> str:
    return "(missing)" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
