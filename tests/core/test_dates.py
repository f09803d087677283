"""Dates as people write them: --time, --split-at, --types and --date-format."""

from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import batchcli as library
from tests.support import Trickle, batchcli, column, save, split, tuned

SHUFFLE = np.random.default_rng(0).permutation(40)
DAYS = pd.date_range("1968-12-10", periods=40)[SHUFFLE]
HOURS = pd.date_range("2023-12-31", periods=40, freq="9h")[SHUFFLE]
MONTHS = pd.date_range("1991-07-01", periods=40, freq="MS")[SHUFFLE]
QUARTERS = pd.date_range("1970-01-01", periods=40, freq="QS")[SHUFFLE]
WEEKS = pd.date_range("2020-11-02", periods=40, freq="7D")[SHUFFLE]
SPELLINGS = [
    *(
        (DAYS, spelling)
        for spelling in ("{0.year}-{0.month}-{0.day}", "{:%Y/%m/%d}", "{:%d-%m-%Y}", "{:%d.%m.%Y}")
    ),
    *((DAYS, spelling) for spelling in ("{0.month}/{0.day}/{0.year}", "{0.day} {0:%b %Y}", "{:%d%b%Y}")),
    *((DAYS, spelling) for spelling in ("{0:%A, %B} {0.day}th, {0.year}", "{0.year}年{0.month}月{0.day}日")),
    *((MONTHS, spelling) for spelling in ("{:%Y %b}", "{:%B %Y}", "{:%m/%Y}", "{:%YM%m}", "{:%Y-%m}")),
    *(
        (QUARTERS, spelling)
        for spelling in ("{0.year} Q{0.quarter}", "{0.year}Q{0.quarter}", "Q{0.quarter}-{0.year}")
    ),
    *(
        (HOURS, spelling)
        for spelling in ("{:%m/%d/%Y %I:%M %p}", "{0:%d/%m/%Y} {0.hour}:00:00.0", "{:%d %b %Y %I%p}")
    ),
    (WEEKS, "{:%G-W%V}"),
]


def table_of(cells):
    return "t,x\n" + "".join(f'"{cell}",0\n' for cell in cells)


def parse(cells, type, *options):
    result = split(table_of(cells), "--types", f"t={type}", "-O", "out.parquet", "--overwrite", *options)
    assert result.code == 0, result.stderr
    return pq.read_table("out.parquet")["t"].to_pylist()


@pytest.mark.parametrize(("times", "spelling"), SPELLINGS, ids=[spelling for _, spelling in SPELLINGS])
def test_a_clear_spelling_is_ordered_cut_and_typed(times, spelling):
    cells = list(map(spelling.format, times))
    assert parse(cells, "timestamp") == list(times)
    result = split(table_of(cells), "--time", "t", "--split-at", times.sort_values()[25].isoformat())
    assert result.each("indices") == [np.argsort(times)[:25].tolist(), np.argsort(times)[25:].tolist()]
    assert sorted(cell for cell, _ in result.rows) == sorted(cells)


@pytest.mark.parametrize("options", ["--time t", "--types t=date"])
@pytest.mark.parametrize(
    ("cells", "phrases"),
    [
        (["01/02/2024", "01/03/2024"], ["1 February 2024 or 2 January 2024", "--date-format '%d/%m/%Y'"]),
        (["13-01-2024", "01/02/2024"], ["'01/02/2024' could be"]),
        (["13/01/2024", "01/14/2024"], ["day first, as in '13/01/2024'", "month first, as in '01/14/2024'"]),
        (["1/31/48", "2/29/48"], ["'1/31/48'", "century", "--date-format"]),
        (["9 Jan 2015", "45292"], ["'45292' may be a spreadsheet's count of days"]),
        (["13/01/2024", "30/02/2024"], ["'30/02/2024' is not a date"]),
        (["9 Jan 2015", "9 Jan 2015 13:00 PM"], ["'9 Jan 2015 13:00 PM' is not a date"]),
    ],
)
def test_day_and_month_are_never_guessed(cells, phrases, options):
    split(table_of(cells), *options.split()).fails(1, *phrases)


def test_one_late_cell_in_another_file_decides_the_order():
    save(table_of(["01/02/2024"] * 300), "a.csv")
    save(table_of(["03/02/2024"] * 300 + ["02/13/2024"]), "b.csv")
    with tuned(chunk_bytes=500):
        result = batchcli("split", "a.csv", "b.csv", "--types", "t=date")
    assert {day for day, _ in result.rows} == {"2024-01-02", "2024-03-02", "2024-02-13"}
    assert "month first, as '02/13/2024' shows" in result.stderr


@pytest.mark.parametrize(
    "format", ["%d/%m/%Y", "%m/%d/%y %H:%M", "%Y-%d-%m", "%Y%j", "%H.%M.%S.%f on %d %b %Y", "%d%m%Y"]
)
def test_a_format_is_read_as_strptime_reads_it(format):
    cells = list(HOURS.strftime(format))
    wanted = [datetime.strptime(cell, format) for cell in cells]
    assert parse(cells, "timestamp", "--date-format", format) == wanted
    result = split(table_of(cells), "--time", "t", "--date-format", f"t={format}")
    assert result.flat("indices") == np.argsort(wanted, kind="stable").tolist()


def test_each_column_may_have_its_own_format():
    save("a,b,c\n01/02/2024,01/02/2024,2024-05-06\n")
    formats = {"a": "%d/%m/%Y", "b": "%m/%d/%Y"}
    (batch,) = library.batches("data.csv", types=dict.fromkeys("abc", "date"), date_format=formats)
    assert list(map(str, batch["features"][0])) == ["2024-02-01", "2024-01-02", "2024-05-06"]


@pytest.mark.parametrize(
    ("format", "code", "phrase"),
    [
        ("DD/MM/YYYY", 2, "a format of strptime"),
        ("%d/%M/%Y", 2, "the month is %m"),
        ("%Q %Y", 2, "a format of strptime"),
        ("day=%d/%m/%Y", 2, "there is no column 'day'"),
        ("%m/%d/%Y", 1, "row 1: '13/01/2024' is not a date in the spelling"),
    ],
)
def test_a_wrong_format_is_refused(format, code, phrase):
    split(table_of(["01/01/2024", "13/01/2024"]), "--time", "t", "--date-format", format).fails(code, phrase)


@pytest.mark.parametrize("cut", ["01/02/2024", "1 Feb 2024", "Feb 1, 2024", "2024 Feb", "2024-2-1"])
def test_a_cut_is_read_in_the_order_of_its_column(cut):
    result = split(table_of(["31/01/2024", "01/02/2024", "03/01/2024"]), "--time", "t", "--split-at", cut)
    assert result.each("indices") == [[2, 0], [1]]


def test_a_cut_that_could_be_two_days_is_refused():
    split(table_of(["2024-01-31"]), "--time", "t", "--split-at", "01/02/2024").fails(1, "the year first")


def test_offsets_that_change_with_daylight_saving_are_ordered_by_the_instant():
    cells = ["27/10/2024 02:10 +0100", "27/10/2024 02:50 +0200", "27/10/2024 1:00 UTC"]
    assert split(table_of(cells), "--time", "t").flat("indices") == [1, 2, 0]
    assert parse(cells, "timestamptz")[1] == datetime(2024, 10, 27, 0, 50, tzinfo=UTC)


def test_a_cell_that_its_type_would_change_is_a_bad_record():
    cells = ["9 Jan 2015", "9 Jan 2015 10:30", "soon", "NA", "2015-01-10 00:00:00"]
    assert parse(cells, "date", "--rejects", "bad.jsonl") == [date(2015, 1, 9), None, date(2015, 1, 10)]
    split(table_of(cells), "--types", "t=date").fails(1, "line 3", "a date with no time of day")


def test_typed_and_written_dates_join():
    save({"day": [date(2024, 1, 31), date(2024, 2, 1)], "x": [1, 2]})
    save("day,y\n1/2/2024,20\n31/1/2024,10\n", "labels.csv")
    result = batchcli(
        "split", "data.parquet", "--labels-file", "labels.csv", "--on", "day", "--types", "day=date"
    )
    assert result.flat("labels") == [10, 20]
    assert column(["20150109"], "--types", "v=date") == ["2015-01-09"]


def test_a_stream_keeps_to_the_order_of_its_first_rows():
    def stream(*blocks):
        options = ["--stream", "-b", 2, "--types", "t=date", "--input-format", "csv"]
        return batchcli("split", "-", *options, stdin=Trickle(blocks))

    known = stream(b"t,x\n13/01/2024,0\n14/01/2024,0\n", b"01/02/2024,0\n")
    assert known.rows[-1] == ["2024-02-01", 0]
    unknown = stream(b"t,x\n01/01/2024,0\n02/02/2024,0\n", b"01/02/2024,0\n")
    assert unknown.code == 1
    assert "could be 1 February" in unknown.stderr
