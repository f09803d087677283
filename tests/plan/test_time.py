"""--time, --split-at and --gap."""

import datetime
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchcli as library
from tests.support import batchcli, save, split

DAYS = pd.date_range("2024-01-01", periods=30)[np.random.default_rng(0).permutation(30)]


def by_split(result, key="indices"):
    found = {}
    for batch in result.batches:
        found.setdefault(batch["split"], []).extend(batch[key])
    return found


def days_in(result):
    return {name: [DAYS[row].day for row in rows] for name, rows in by_split(result).items()}


@given(st.lists(st.integers(0, 12), min_size=1, max_size=60), st.integers(0, 4))
def test_no_time_is_on_two_sides_or_out_of_order(times, gap):
    result = split({"t": times}, "--time", "t", "--splits", "a=.6,b=.2,c=.2", "--gap", gap)
    parts = [[times[row] for row in rows] for rows in by_split(result).values()]
    kept = [time for part in parts for time in part]
    assert kept == sorted(kept)
    assert sum(len(set(part)) for part in parts) == len(set(kept))
    # A time is kept or left out whole, and what is left out is said.
    assert kept == sorted(time for time in times if time in kept)
    assert (len(kept) < len(times)) == (f"--gap leaves out {len(times) - len(kept)} row" in result.stderr)
    for earlier, later in pairwise(parts):
        assert sum(earlier[-1] < time < later[0] for time in times) >= gap


def test_a_cut_moves_to_the_nearer_end_of_a_time():
    options = ["--time", "t", "--splits", "a=.5,b=.5"]
    assert by_split(split({"t": [3, 1, 2, 2, 2, 2, 3, 3]}, *options)) == {
        "a": [1, 2, 3, 4, 5],
        "b": [0, 6, 7],
    }
    assert by_split(split({"t": [1, 2, 2, 2, 2, 2]}, *options)) == {"a": [0], "b": [1, 2, 3, 4, 5]}
    assert "no rows fall to" in split({"t": [1, 1]}, *options).stderr


SPELLINGS = {
    "date": pa.array(DAYS.date),
    "date64": pa.array(DAYS.date, pa.date64()),
    "nanoseconds": pa.array(DAYS, pa.timestamp("ns")),
    "zoned": pa.array(DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
    "categorical": pa.array(DAYS.strftime("%F")).dictionary_encode(),
    **{
        spelling: pa.array(DAYS.strftime(spelling))
        for spelling in (
            "%F",
            " %F %T",
            "%FT%H:%M",
            "%Ft%T,25z",
            "%FT%T.000000001",
            "%FT02:00+02:00",
            "%Y%m%dT%H%M%SZ",
        )
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_cuts_at_times_with_a_span_between(spelling):
    result = split(
        {"t": SPELLINGS[spelling]}, "--time", "t", "--split-at", "2024-01-15,2024-01-25", "--gap", "3d"
    )
    assert days_in(result) == {
        "train": list(range(1, 12)),
        "validation": list(range(15, 22)),
        "test": list(range(25, 31)),
    }
    assert "--gap leaves out 6 rows" in result.stderr


def test_zones_are_compared_as_instants():
    result = split("t\n2024-01-01T01:00+05:00\n2023-12-31T22:00Z\n2023-12-31T16:00-05\n", "--time", "t")
    assert result.flat("indices") == [0, 2, 1]


@pytest.mark.parametrize(
    ("times", "at"),
    [([2**60 + 2, 2**60, 2**60 + 1], 2**60 + 1), (np.float32([0.8, 0.6, 0.7]), 0.7), ([5, -3, 2], -2.5)],
)
def test_numbers_are_cut_exactly(times, at):
    result = split({"t": times}, "--time", "t", f"--split-at={at}", "--splits", "past,future")
    assert by_split(result) == {"past": [1], "future": [2, 0]}


def test_the_order_of_the_file_does_not_matter():
    options = ["--time", "t", "--splits", "a=.7,b=.3", "--shuffle", "--seed", 0]
    shuffled = split({"t": DAYS}, *options)
    assert shuffled.rows == split({"t": DAYS[::-1]}, *options).rows
    assert sorted(days_in(shuffled)["b"]) == list(range(22, 31)) != days_in(shuffled)["b"]


@pytest.mark.parametrize(("count", "folds", "gap"), [(6, 5, 0), (23, 3, 2), (100, 7, 5)])
def test_folds_are_those_of_scikit_learn(count, folds, gap):
    selection = pytest.importorskip("sklearn.model_selection")
    times = np.random.default_rng(1).permutation(count)
    save({"t": times})
    for fold, parts in enumerate(selection.TimeSeriesSplit(folds, gap=gap).split(times)):
        result = batchcli(
            "split", "data.parquet", "--time", "t", "--folds", folds, "--fold", fold, "--gap", gap
        )
        assert [times[rows].tolist() for rows in by_split(result).values()] == [
            part.tolist() for part in parts
        ]


def test_python_takes_dates_and_spans():
    options = {"time": "t", "split_at": [datetime.date(2024, 1, 10)], "gap": datetime.timedelta(days=2)}
    assert [batch["size"] for batch in library.batches(save({"t": DAYS}), **options)] == [7, 21]


@pytest.mark.parametrize(
    ("cells", "phrase"),
    [
        (["2024-01-01", "03/04/2024"], "'03/04/2024' could be 3 April 2024 or 4 March 2024"),
        (["2024-01-01", "2023-02-29"], "row 1: '2023-02-29' is not"),
        (["2024-01-01", ""], "row 1: a missing value"),
        (["2024-01-01T10:00", "2024-01-01T10:00Z"], "only one has a zone"),
        (["1", "2", "soon"], "row 2: 'soon' is not a number"),
        (["1.5", "inf"], "row 1: 'inf' has no place"),
    ],
)
def test_a_cell_that_is_no_time_is_shown(cells, phrase):
    split("t,x\n" + "".join(f"{cell},0\n" for cell in cells), "--time", "t").fails(1, phrase)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--split-at 2024-01-01", "needs --time"),
        ("--time t --gap 3", "needs a cut"),
        ("--time t --split-at 2024-01-01 --gap 3m", "min"),
        ("--time n --split-at 2 --gap 3d", "plain numbers"),
        ("--time n --split-at 2024-01-01", "holds numbers"),
        ("--time t --split-at 7", "holds times"),
        ("--time t --split-at 2024-01-01T00:00Z", "no zone"),
        ("--time t --split-at 2024-02-01,2024-01-01", "must ascend"),
        ("--time n --split-at 1,2,3", "makes 4 splits"),
        ("--time n --split-at 1 --splits a,../b", "not safe"),
        ("--time n --split-at 1 --group t", "use --series instead"),
        ("--time n --split-at 1 --stratify t", "can't also --stratify"),
        ("--time n --splits a=.5,b=.5 --split-order source", "leave out --split-order"),
        ("--time n --folds 2 --fold 0", "needs 3 rows"),
        ("--time b", "is bool"),
    ],
)
def test_refusals(options, phrase):
    split("t,n,b\n2024-01-01,1,true\n2024-01-02,2,false\n", *options.split()).fails(2, phrase)


@pytest.mark.parametrize("options", [[], ["--types", "t=text"]])
@pytest.mark.parametrize("months", [["2015.1", "2015.2", "2015.10"], ["2015.8", "2015.9", "2015.10"]])
def test_years_with_months_are_not_taken_for_decimals(months, options):
    table = save("t,x\n" + "".join(f"{month},a\n" for month in months))
    batchcli("split", table, "--time", "t", *options).fails(1, months[0], "2015.10", "--date-format")
    batchcli("check", table, table, "--time", "t", *options).fails(2, "2015.10")
    as_months = batchcli("split", table, "--time", "t", "--types", "t=text", "--date-format", "%Y.%m")
    assert as_months.flat("indices") == [0, 1, 2]
    assert batchcli("split", table, "--time", "t", "--types", "t=float").flat("indices") != [0, 1, 2]


@pytest.mark.parametrize("times", ["2015.10 2015.09 2015.11", "2015.5 2015.25 2016.0", "1.50 1.10 1.5"])
def test_other_decimal_times_are_numbers(times):
    table = save("t,x\n" + "".join(f"{time},a\n" for time in times.split()))
    assert batchcli("split", table, "--time", "t").flat("indices") == [1, 0, 2]
