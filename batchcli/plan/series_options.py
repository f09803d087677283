"""The options that divide a table into series, and cut those into windows. They are a part of `OrderOptions`."""

from batchcli.core.options import TIME_SERIES, Options, Takes, option
from batchcli.core.record import record
from batchcli.plan.parsing import parse_step

_MOST_ROWS = 2**31 - 1


@record
class SeriesOptions(Options):
    """Which rows form one series in time, and how many of them make a sample."""

    series: tuple[str, ...] = option(
        "COLS",
        "With --time, the columns that tell one series from another. Row counts in --splits are then for each series.",
        (),
        takes=Takes.INTEGER,
        heading=TIME_SERIES,
    )
    window: int | None = option(
        "N",
        "With --time, make each sample N consecutive rows. Its labels are those of the rows that follow.",
        least=1,
        most=_MOST_ROWS,
        heading=TIME_SERIES,
    )
    horizon: int | None = option(
        "H",
        "How many rows after a window are its labels. Default: 1. With 0, the label is that of its last row.",
        most=_MOST_ROWS,
        heading=TIME_SERIES,
    )
    stride: int = option(
        "S",
        "Rows from one window's start to the next. Default: 1.",
        1,
        least=1,
        most=_MOST_ROWS,
        heading=TIME_SERIES,
    )
    step: str | None = option(
        "SPAN",
        "The expected time between rows, such as 1h or 1mo. No window then spans a hole.",
        takes=Takes.NUMBER | Takes.TIME,
        heading=TIME_SERIES,
        parse=parse_step,
    )

    @property
    def label_rows(self) -> int:
        """The value of --horizon, or its default."""
        return 1 if self.horizon is None else self.horizon
