"""The options that divide a table into series, and cut those into windows. They are a part of `OrderOptions`."""

from dataclasses import dataclass

from batchcli.core.options import TIME_SERIES, Options, Takes, option


@dataclass(frozen=True)
class SeriesOptions(Options):
    """Which rows form one series in time, and how many of them make a sample."""

    series: tuple[str, ...] = option(
        "COLS",
        "With --time, the columns that tell one series from another. Row counts in --splits are then for each series.",
        (),
        takes=Takes.INTEGER,
        heading=TIME_SERIES,
    )
