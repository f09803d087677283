"""--series in holdouts, and the transforms that know about time."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import batchcli as library
from tests.support import batchcli, save, split, tuned


def make_series(lengths, seed=0):
    """Interleaved series of days in a shuffled file, each with its own start and level."""
    random = np.random.default_rng(seed)
    frames = [
        pd.DataFrame(
            {
                "shop": f"s{number}",
                "day": pd.date_range("2024-01-01", periods=length) + pd.Timedelta(days=number),
                "x": random.normal(10 * number, number + 1, length),
                "y": random.integers(0, 100, length),
            }
        )
        for number, length in enumerate(lengths)
    ]
    return pd.concat(frames).sample(frac=1, random_state=seed).reset_index(drop=True)


def rows_by_split(frame, options):
    result = split(frame, "--time", "day", "--series", "shop", *options.split())
    found = {}
    for batch in result.batches:
        found.setdefault(batch["split"], set()).update(batch["indices"])
    return found, result.stderr


def transform(frame, options, name=None):
    """Return the output in the order of the input's rows."""
    options = [*options.split(), "--index-column", "row", "-O", "{split}.parquet", "--overwrite"]
    result = split(frame, "--time", "day", *options, name=name)
    assert result.code == 0, result.stderr
    parts = [pd.read_parquet(f"{name}.parquet").assign(split=name) for name in ("train", "test")]
    return pd.concat(parts).sort_values("row").reset_index(drop=True), result.stderr


def test_row_counts_are_for_each_series():
    frame = make_series([9, 3, 2, 1, 20])
    found, notes = rows_by_split(frame, "--splits train=rest,val=1,test=1")
    from_end = frame.sort_values("day").groupby("shop").cumcount(ascending=False).sort_index()
    is_long = frame.groupby("shop").x.transform("size") > 2
    assert found["test"] == set(frame.index[is_long & (from_end == 0)])
    assert found["val"] == set(frame.index[is_long & (from_end == 1)])
    assert found["train"] == set(frame.index[~is_long | (from_end > 1)])
    assert "2 series are too short to cut, and all in train: 's2', 's3'" in notes


def test_counts_before_the_rest_start_from_each_series_first_row():
    frame = make_series([9, 5, 4])
    found, _ = rows_by_split(frame, "--splits train=3,test=2,unused=rest")
    place = frame.sort_values("day").groupby("shop").cumcount().sort_index()
    assert found["test"] == set(frame.index[place.isin([3, 4]) & (frame.shop != "s2")])
    assert found["unused"] == set(frame.index[place > 4])


def test_rows_of_one_time_are_cut_in_file_order():
    frame = pd.DataFrame({"shop": ["a"] * 3, "day": [2, 2, 1]})
    found, notes = rows_by_split(frame, "--splits train=rest,test=1")
    assert found == {"train": {0, 2}, "test": {1}}
    assert "in 1 series, a cut falls between rows of one time" in notes


@pytest.mark.parametrize("cut", ["--splits train=.5,test=.5", "--split-at 2024-01-06"])
def test_a_cut_in_time_is_one_for_all_and_moves_no_row_to_train(cut):
    frame = make_series([12, 12, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1])
    found, _ = rows_by_split(frame, cut)
    assert frame.day[list(found["train"])].max() < frame.day[list(found["test"])].min()
    assert len(found["train"] | found["test"]) == len(frame)


@pytest.mark.parametrize("gap", ["2", "2d"])
def test_a_gap_is_left_in_each_series(gap):
    frame = make_series([9, 5, 6])
    found, notes = rows_by_split(frame, f"--splits train=rest,test=3 --gap {gap}")
    from_end = frame.sort_values("day").groupby("shop").cumcount(ascending=False).sort_index()
    assert found["train"] == set(frame.index[(from_end > 4) | (frame.shop == "s1")])
    assert "--gap leaves out 4 rows" in notes
    found, _ = rows_by_split(frame, f"--split-at 2024-01-08 --gap {gap}")
    is_spared = (frame.shop == "s1") & (gap == "2")
    assert found["train"] == set(frame.index[(frame.day < "2024-01-06") | is_spared])


def test_several_columns_name_a_series():
    table = "a,b,t\n1,x,1\n1,y,2\n2,x,3\n1,x,4\n1,y,5\n2,x,6\n"
    result = split(table, "--time", "t", "--series", "a,b", "--splits", "train=rest,test=1")
    assert result.each("indices") == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("options", "code", "phrase"),
    [
        ("--series s", 2, "--series needs --time"),
        ("--time t --series x", 1, "row 1: a missing value names no series"),
        ("--time t --series s --splits train=.5,val=.5,test=1", 2, "can't mix them"),
        ("--time t --series s --splits train=1,test=1", 2, "the series 'a' has 3 rows"),
        ("--fill previous", 2, "needs --time"),
        ("--time t --scale series", 2, "needs --series"),
        ("--categories calendar", 2, "COL=calendar"),
        ("--categories s=calendar", 1, "row 0: 'a' is not a date"),
        ("--fill ffill", 2, "mode and previous"),
    ],
)
def test_refusals(options, code, phrase):
    split("s,t,x\na,1,5\na,2,\na,3,7\n", *options.split()).fails(code, phrase)


def with_holes(frame):
    random = np.random.default_rng(1)
    return frame.assign(
        x=frame.x.mask(random.random(len(frame)) < 0.4),
        y=frame.y.astype("Int64").mask(random.random(len(frame)) < 0.4),
        word=frame.y.astype(str).radd("w").mask(random.random(len(frame)) < 0.4),
    )


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_fill_previous_is_the_forward_fill_of_pandas(name):
    frame = with_holes(make_series([40, 30, 50]))
    wanted = frame.sort_values("day").groupby("shop")[["x", "y", "word"]].ffill().sort_index()
    with tuned(chunk_bytes=300):
        content = frame.to_csv(index=False) if name == "data.csv" else frame
        found, notes = transform(content, "--series shop --splits train=.7,test=.3 --fill previous", name)
    np.testing.assert_array_equal(found[["x", "y"]].astype(float), wanted[["x", "y"]].astype(float))
    assert found.word.fillna("").tolist() == wanted.word.fillna("").tolist()
    assert f"leaves {wanted.isna().sum().sum()} values missing" in notes


def test_each_series_is_scaled_by_its_own_training_rows_after_filling():
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    frame = with_holes(make_series([40, 30, 50])).drop(columns="word")
    frame.loc[frame.shop == "s1", "y"] = 7
    found, _ = transform(frame, "--series shop --splits train=rest,test=9 --scale series --fill previous")
    filled = frame.sort_values("day").groupby("shop")[["x", "y"]].ffill().sort_index().astype(float)
    for _, own in filled.groupby(frame.shop):
        scaler = preprocessing.StandardScaler().fit(own[found.split[own.index] == "train"])
        np.testing.assert_allclose(found.loc[own.index, ["x", "y"]], scaler.transform(own), atol=1e-12)


def test_a_series_with_no_training_row_gets_the_figures_of_all():
    frame = make_series([9, 9, 9, 9])
    found, notes = transform(frame, "--series shop --split-at 2024-01-04 --scale x=series")
    training = frame.x[found.split == "train"]
    is_new = frame.shop == "s3"
    np.testing.assert_allclose(found.x[is_new], (frame.x[is_new] - training.mean()) / training.std(ddof=0))
    assert "1 series has no training values" in notes


def test_an_earlier_fit_repeats_the_rules_in_time():
    save(with_holes(make_series([20, 30])).drop(columns="word"))
    options = ["data.parquet", "--time", "day", "--series", "shop"]
    rules = [
        "--fill",
        "previous",
        "--scale",
        "series",
        "--categories",
        "day=calendar",
        "--manifest",
        "fit.json",
    ]
    first = batchcli("split", *options, *rules)
    assert batchcli("split", *options, "--fit-from", "fit.json").batches == first.batches
    batchcli("split", *options[:3], "--fit-from", "fit.json").fails(2, "needs --time and --series")
    manifest = json.loads(Path("fit.json").read_text())
    manifest["fitted"][-1]["by_series"]["s0"][1] = 0.0
    save(json.dumps(manifest), "fit.json")
    batchcli("split", *options, "--fit-from", "fit.json").fails(1, "damaged")


HOURS = pd.date_range("2024-03-28", periods=30, freq="7h", tz="Europe/Berlin")


@pytest.mark.parametrize(
    ("values", "times", "parts"),
    [
        (HOURS, HOURS, 4),
        (HOURS.strftime("%d/%m/%Y %H:%M%z"), HOURS, 4),
        (HOURS.date, HOURS, 3),
        (HOURS.tz_localize(None).normalize(), HOURS, 3),
        (HOURS.strftime("%Y%m%d").astype(int), HOURS, 3),
        (["9 Jan 2015", None, "NA"], pd.DatetimeIndex(["2015-01-09", None, None]), 3),
    ],
)
def test_the_calendar_is_that_of_pandas(values, times, parts):
    data = library.TableDataset(pd.DataFrame({"t": values}), categories={"t": "calendar"}, quiet=True)
    assert data.columns == ["t_month", "t_day", "t_weekday", "t_hour"][:parts]
    wanted = np.column_stack([times.month, times.day, times.day_of_week, times.hour])
    np.testing.assert_array_equal(data[:], wanted[:, :parts])
