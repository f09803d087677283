"""--window, against slices that pandas and NumPy make."""

import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import batchcli as library
from tests.plan.test_series import make_series
from tests.support import batchcli, manifest, save, split, tuned

SERIES = ["--time", "day", "--series", "shop"]
WINDOWS = [*SERIES, "-l", "y", "--window", 4, "--horizon", 2]
KEYWORDS = {"time": "day", "series": "shop", "window": 4, "horizon": 2, "quiet": True}
FRAME = make_series([12, 9, 15])


def slice_windows(frame, window, horizon, features=("x", "y"), labels="y"):
    """Return each window's features and labels, by the source row of its last row of history."""
    windows = {}
    for _, own in frame.sort_values("day").groupby("shop"):
        for stop in range(window, len(own) - horizon + 1):
            future = own[labels].iloc[stop : stop + horizon] if horizon else own[labels].iloc[stop - 1]
            history = own[list(features)].iloc[stop - window : stop]
            windows[own.index[stop - 1]] = history.to_numpy().tolist(), np.asarray(future).tolist()
    return windows


def by_index(indices, features, labels):
    assert len(set(indices)) == len(indices)
    return dict(zip(indices, zip(features, labels, strict=True), strict=True))


def from_lines(result):
    return by_index(result.flat("indices"), result.rows, result.flat("labels"))


def from_npz(*paths):
    files = list(map(np.load, paths))
    return by_index(
        *(np.concatenate([file[key] for file in files]).tolist() for key in ("indices", "features", "labels"))
    )


def test_the_standard_benchmark():
    """The arithmetic of ETTh1 in the Time-Series-Library, on generated hours."""
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    random = np.random.default_rng(0)
    daily = np.sin(np.arange(14_600) * 2 * np.pi / 24)
    frame = pd.DataFrame(
        {"load": random.normal(5, 2, len(daily)), "OT": 20 + 5 * daily + random.normal(size=len(daily))}
    )
    dated = frame.assign(date=pd.date_range("2016-07-01", periods=len(frame), freq="h").astype(str))
    options = "--time date --splits train=8640,val=2880,test=2880,unused=rest -l OT --window 96 --horizon 24"
    assert split(dated, *options.split(), "--scale", "standard", "-O", "{split}.npz").code == 0
    scaled = preprocessing.StandardScaler().fit(frame[:8640]).transform(frame)
    files = {name: dict(np.load(f"{name}.npz")) for name in ("train", "val", "test")}
    assert [len(file["labels"]) for file in files.values()] == [8521, 2857, 2857]
    for file, (start, stop) in zip(
        files.values(), [(0, 8640), (8544, 11_520), (11_424, 14_400)], strict=True
    ):
        spans = sliding_window_view(scaled[start:stop], 120, axis=0).transpose(0, 2, 1)
        assert np.abs(file["features"] - spans[:, :96]).max() < 1e-12
        assert np.abs(file["labels"] - spans[:, 96:, 1]).max() < 1e-12
        assert_array_equal(file["indices"], start + 95 + np.arange(len(spans)))
        assert file["columns"].tolist() == ["load", "OT"]
    train, test = files["train"], files["test"]
    weights = np.linalg.lstsq(train["features"][:, :, 1], train["labels"])[0]
    linear_error = np.mean((test["features"][:, :, 1] @ weights - test["labels"]) ** 2)
    assert linear_error < np.mean((test["features"][:, -1:, 1] - test["labels"]) ** 2) / 2


@pytest.mark.parametrize(("window", "horizon"), [(1, 1), (4, 2), (3, 0), (9, 3)])
def test_lines_and_arrays_have_the_slices_of_each_series(window, horizon):
    options = [*SERIES, "-l", "y", "--window", window, "--horizon", horizon]
    wanted = slice_windows(FRAME, window, horizon, ("x", "y") if horizon else ("x",))
    with tuned(chunk_bytes=200, block_bytes=200):
        assert from_lines(split(FRAME.to_csv(index=False), *options)) == wanted
        assert split(FRAME, *options, "-O", "all.npz").code == 0
    assert from_npz("all.npz") == wanted


def test_several_labels_have_an_axis_of_their_own():
    options = [*SERIES, "-l", "y,x", "--features", "x", "--window", 3, "--horizon", 2]
    wanted = slice_windows(FRAME, 3, 2, ["x"], ["y", "x"])
    assert from_lines(split(FRAME, *options)) == wanted
    split(FRAME, *options, "-O", "all.npz")
    assert from_npz("all.npz") == wanted


def test_files_of_rows_have_a_list_for_each_column():
    split(FRAME, *WINDOWS, "--index-column", "row", "-O", "all.parquet")
    rows = pq.read_table("all.parquet").to_pylist()
    found = {
        row["row"]: ([list(step) for step in zip(row["x"], row["y"], strict=True)], row["y_future"])
        for row in rows
    }
    assert found == slice_windows(FRAME, 4, 2)
    split(FRAME, *WINDOWS, "--index-column", "row", "-O", "all.jsonl")
    assert list(map(json.loads, Path("all.jsonl").read_text().splitlines())) == rows


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ("", ["x", "y"]),
        ("--features x", ["x"]),
        ("--features y,shop", ["y", "shop"]),
        ("--categories day=calendar", ["day_month", "day_day", "day_weekday", "x", "y"]),
        ("--categories shop=codes --exclude x", ["shop", "y"]),
    ],
)
def test_the_past_of_a_label_is_a_feature_and_the_keys_are_not(options, columns):
    result = split(FRAME, *WINDOWS, *options.split())
    assert result.columns == columns
    assert np.shape(result.rows)[1:] == (4, len(columns))


def test_a_class_is_neither_a_feature_nor_scaled():
    result = split(FRAME, *SERIES, "-l", "y", "--window", 3, "--horizon", 0, "--scale", "standard")
    assert result.columns == ["x"]
    assert result.flat("labels") == FRAME.y[result.flat("indices")].tolist()


def counting(times):
    return "t,y\n" + "".join(f"{time},{number}\n" for number, time in enumerate(times))


def labels_by_split(times, options):
    result = split(counting(times), "--time", "t", "-l", "y", "-b", 100, *options.split())
    return {batch.get("split"): batch["labels"] for batch in result.batches}, result.stderr


def test_a_window_belongs_to_the_split_of_all_its_labels_and_may_look_back_into_a_gap():
    labels, _ = labels_by_split(range(12), "--window 3 --horizon 2 --splits train=8,test=4 --gap 2")
    assert labels == {"train": [[3, 4], [4, 5]], "test": [[8, 9], [9, 10], [10, 11]]}


def test_a_stride_starts_anew_in_each_split():
    labels, _ = labels_by_split(range(14), "--window 2 --horizon 3 --stride 3 --splits train=7,test=7")
    assert labels == {"train": [[2, 3, 4]], "test": [[7, 8, 9], [10, 11, 12]]}


@pytest.mark.parametrize(
    ("times", "step"),
    [
        (np.arange(0, 16, 2), "2"),
        (pd.date_range("2024-01-01", periods=8, freq="MS").strftime("%Y %b"), "1mo"),
        (pd.date_range("2024-03-30", periods=8, tz="Europe/Berlin"), "1d"),
    ],
)
def test_no_window_spans_a_hole(times, step):
    times = times[[0, 1, 2, 3, 5, 6, 7]]
    labels, notes = labels_by_split(times, f"--window 2 --step {step}")
    assert labels[None] == [[2], [3], [6]]
    assert "has 1 hole" in notes
    labels, notes = labels_by_split(times, "--window 2")
    assert labels[None] == [[2], [3], [4], [5], [6]]
    assert "has 1 uneven step" in notes


def make_lumpy_table(seed):
    """Return three interleaved series in a shuffled table, with missing values and missing days."""
    random = np.random.default_rng(seed)
    frame = make_series(random.integers(30, 40, 3), seed).sample(frac=0.95, random_state=seed)
    return frame.assign(x=frame.x.mask(random.random(len(frame)) < 0.2), y=frame.y / 2).reset_index(drop=True)


def choose_options(seed):
    """Return the options that make windows, and those that fit figures. Consecutive seeds go through each choice."""
    holdouts = [
        "--splits train=.6,test=.4",
        "--folds 3 --fold 1",
        "--splits train=rest,test=9",
        "--split-at 2024-01-22",
    ]
    gaps = ["", "--gap 2", "--gap 3d"]
    fills = ["previous", "mean", "median", "previous", "mode"]
    scales = ["standard", "series", "minmax", "series", "standard", "minmax", "series"]
    shape = f"-l y --window {2 + seed % 3} --horizon {1 + seed % 2} {holdouts[seed % 4]} {gaps[seed % 3]}"
    return [*SERIES, *shape.split()], ["--fill", fills[seed % 5], "--scale", scales[seed % 7]]


@pytest.mark.parametrize("seed", range(12))
def test_a_held_out_value_changes_no_training_window_or_figure(seed):
    frame = make_lumpy_table(seed)
    windows, fitting = choose_options(seed)
    holdout = windows[windows.index("--horizon") + 2 :]
    is_held_out = ~frame.index.isin(split(frame, *SERIES, *holdout, "--only", "train").flat("indices"))
    changed = frame.copy()
    changed.loc[is_held_out, ["x", "y"]] = np.random.default_rng(seed).choice(
        [1e6, np.nan], (is_held_out.sum(), 2)
    )
    runs = []
    for table in (frame, changed):
        batches = split(
            table, *windows, *fitting, "-b", 1000, "--manifest", "fit.json", "--overwrite"
        ).batches
        runs.append((batches[0], json.loads(Path("fit.json").read_text())["fitted"], batches[1]))
    assert runs[0][0]["split"] == "train"
    assert runs[0][:2] == runs[1][:2]
    assert runs[0][2] != runs[1][2]


@pytest.mark.parametrize("seed", range(12))
def test_a_later_value_changes_no_window_that_ends_before_it(seed):
    frame = make_lumpy_table(seed)
    windows, fitting = choose_options(seed)
    before = from_lines(split(frame, *windows, *fitting, "--manifest", "fit.json"))
    moment = pd.Timestamp("2024-01-12") + pd.Timedelta(days=seed)
    changed = frame.copy()
    changed.loc[frame.day >= moment, ["x", "y"]] = 1e6
    after = from_lines(split(changed, *windows, "--fit-from", "fit.json"))
    horizon = 1 + seed % 2
    last_label_days = frame.sort_values("day").groupby("shop").day.shift(-horizon)
    assert before.keys() == after.keys()
    assert {row for row in before if before[row] == after[row]} == {
        row for row in before if last_label_days[row] < moment
    }


def test_windows_are_shuffled_dealt_and_resumed_like_rows():
    options = [*WINDOWS, "--shuffle", "--seed", 1, "-b", 3, "--world-size", 2]
    whole = split(FRAME, *options)
    assert from_lines(whole) == slice_windows(FRAME, 4, 2)
    assert whole.flat("indices") != split(FRAME, *WINDOWS).flat("indices")
    own = [batch for batch in whole.batches if batch["rank"] == 1]
    assert split(FRAME, *options, "--rank", 1, "--start-batch", 1).batches == own[1:]
    with tuned(chunk_bytes=200, spill_bytes=500):
        assert split(FRAME, *options).stdout == whole.stdout


@pytest.mark.parametrize("format", ["npz", "parquet", "arrow", "jsonl", "csv"])
def test_a_folder_of_windows_is_verified_replayed_and_loaded(format):
    options = [*WINDOWS, "--shuffle", "--seed", 1, "-b", 5]
    lines = split(FRAME, *options).batches
    index = [] if format == "npz" else ["--index-column", "row"]
    assert split(FRAME, *options, *index, "-o", "out", "-f", format).code == 0
    assert (manifest()["rows"], manifest()["source_rows"]) == (21, len(FRAME))
    assert batchcli("verify", "out", "--source").code == 0
    assert batchcli("inspect", "out").code == 0
    assert batchcli("cat", "out").batches == lines
    assert batchcli("cat", "out", "-O", "all.npz").code == 0
    assert from_npz("all.npz") == slice_windows(FRAME, 4, 2)
    for (features, labels), line in zip(library.ShardDataset("out"), lines, strict=True):
        assert (features.tolist(), labels.tolist()) == (line["features"], line["labels"])


def test_windows_can_be_partitioned_mixed_and_balanced():
    split(FRAME, *WINDOWS, "--partition-by", "shop", "-O", "{partition}.npz")
    assert from_npz("s1.npz") == slice_windows(FRAME[FRAME.shop == "s1"], 4, 2)
    inputs = [save(FRAME[FRAME.shop == shop], f"{shop}.parquet") for shop in ("s2", "s0")]
    mixed = batchcli("split", *inputs, *WINDOWS, "--mix", "3,1", "--num-samples", 8, "-o", "out", "-f", "npz")
    assert [source["drawn"] for source in manifest()["sources"]] == [6, 2], mixed.stderr
    assert (np.load(next(Path("out").glob("batch-*")))["indices"] < 15).sum() == 6
    rare = FRAME.assign(y=FRAME.day == "2024-01-09")
    balanced = split(rare, *SERIES, "-l", "y", "--window", 2, "--sampler", "balanced", "--seed", 0)
    assert np.mean(balanced.flat("labels")) == pytest.approx(0.5, abs=0.02)


def test_equal_values_at_other_times_are_no_duplicates():
    result = split("t,y\n1,5\n2,5\n2,5\n3,5\n", "--time", "t", "-l", "y", "--window", 1, "--dedupe")
    assert result.flat("indices") == [0, 1]


def test_an_earlier_fit_gives_the_latest_windows_for_a_forecast():
    trained = from_lines(split(FRAME, *WINDOWS, "--scale", "series", "--manifest", "fit.json"))
    latest = split(FRAME, *SERIES, "--window", 4, "--horizon", 0, "--fit-from", "fit.json")
    features = dict(zip(latest.flat("indices"), latest.rows, strict=True))
    assert "labels" not in latest.batches[0]
    assert features.keys() == slice_windows(FRAME, 4, 0).keys()
    assert all(features[row] == history for row, (history, _) in trained.items())


def test_short_series_and_missing_values_are_counted():
    frame = make_series([9, 5, 2]).astype({"y": "Int64"})
    frame.loc[(frame.shop == "s0") & (frame.day == "2024-01-09"), ["x", "y"]] = None
    result = split(frame, *WINDOWS, "-O", "all.npz")
    assert "leaving out 2 series with fewer than the 6 rows of one sample: 's1', 's2'" in result.stderr
    assert "1 missing label in 'y'" in result.stderr
    assert "1 missing value in 'x'" in result.stderr
    assert np.isnan(np.load("all.npz")["labels"]).sum() == 1


@pytest.mark.parametrize(
    ("options", "code", "phrase"),
    [
        ("--window 2", 2, "--window needs --time"),
        ("--time day --horizon 2 -l y", 2, "--horizon needs --window"),
        ("--time day --window 2 --horizon 2", 2, "needs --label"),
        ("--time day --window 2", 1, "the time 2024-01-02 in 'day'; give --series"),
        ("--time day --series half --window 2", 1, "two rows in the series"),
        ("SERIES --window 16", 1, "the input: it would need 17 rows of one series, and has 15"),
        (
            "SERIES --window 4 --horizon 3 --splits train=rest,test=2",
            1,
            "'test': it would need 3 rows of one series",
        ),
        (
            "SERIES --window 4 --split-at 2024-01-04",
            1,
            "'train': it would need 5 rows of one series, and has 3",
        ),
        ("SERIES --window 2 --step 1", 2, "give a unit"),
        ("SERIES --window 2 --step 0h", 2, "takes a span"),
        ("SERIES --window 2 --seq-len 8", 2, "each decide what a sample is"),
        ("SERIES --window 2 --tokenizer tokenizer.json", 2, "each decide what a sample is"),
        ("SERIES --window 2 --concat", 2, "--concat"),
        ("SERIES --window 2 --pad 0", 2, "--pad can't apply"),
        ("SERIES --window 2 --horizon 0 --features y", 2, "in both"),
        ("SERIES --window 2 --rename x=y_future", 2, "would be named 'y_future'"),
    ],
)
def test_refusals(options, code, phrase):
    options = options.replace("SERIES", "--time day --series shop -l y").split()
    split(FRAME.assign(half=FRAME.shop == "s0"), *options).fails(code, phrase)


def test_a_rest_that_no_model_uses_may_be_too_short():
    labels, notes = labels_by_split(range(9), "--window 2 --horizon 2 --splits train=5,test=3,unused=rest")
    assert list(labels) == ["train", "test"]
    assert "no window fits in the split 'unused'" in notes


@pytest.mark.parametrize("horizon", [0, 2])
def test_a_dataset_has_the_windows_of_the_command(horizon):
    options = {**KEYWORDS, "horizon": horizon, "splits": "train=rest,test=3", "scale": "series"}
    parts = library.TableDataset.splits(save(FRAME), "y", **options)
    batches = library.batches("data.parquet", label="y", batch_size=100, **options)
    for batch in batches:
        data = pickle.loads(pickle.dumps(parts[batch["split"]]))
        features, labels = map(np.concatenate, zip(*library.DataLoader(data, 2), strict=True))
        assert (features.tolist(), labels.tolist()) == (batch["features"], batch["labels"])
        assert_array_equal(data[-1][0], features[-1])
        assert_array_equal(data[1:3][1], labels[1:3])
        assert_array_equal(data.column("x"), features[:, -1, 0])
        assert_array_equal(data.column("y_future" if horizon else "y"), labels[:, 0] if horizon else labels)


def test_a_dataset_gives_dicts_and_frames_of_windows():
    features, labels = library.TableDataset(FRAME, "y", **KEYWORDS)[:]
    sample = library.TableDataset(FRAME, "y", as_dict=True, **KEYWORDS)[3]
    assert {name: values.tolist() for name, values in sample.items()} == {
        "x": features[3, :, 0].tolist(),
        "y": features[3, :, 1].tolist(),
        "y_future": labels[3].tolist(),
    }
    ((table, future),) = library.DataLoader(library.TableDataset(FRAME, "y", **KEYWORDS), 100, output="arrow")
    assert (table["x"].to_pylist(), future.to_pylist()) == (features[:, :, 0].tolist(), labels.tolist())


def test_a_dataset_stores_no_window():
    values = np.random.default_rng(0).random(50_000)
    source = save({"t": np.arange(len(values)), "y": values})
    tracemalloc.start()
    try:
        data = library.TableDataset(source, "y", time="t", window=512, quiet=True)
        features, _ = next(iter(library.DataLoader(data, 32)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_array_equal(features[31, :, 0], values[31:543])
    assert max(peak, len(pickle.dumps(data))) < 512 * values.nbytes / 10


def test_a_dataset_beyond_memory_reads_its_windows_from_disk():
    values = np.random.default_rng(0).random((60_000, 40))
    source = "data.npy"
    np.save(source, np.column_stack([values, np.arange(len(values))]))
    data = library.TableDataset(source, 0, time=40, window=8, horizon=2, memory_limit="200MB", quiet=True)
    assert len(pickle.dumps(data)) < values.nbytes / 10
    features, labels = data[[5, 59_990]]
    assert_allclose(features, [values[5:13], values[59_990:59_998]])
    assert_allclose(labels, [values[13:15, 0], values[59_998:, 0]])


HOLED = "t,x,y\n1,1,10\n2,2,20\n3,3,\n4,4,60\n"


@pytest.mark.parametrize(("rule", "filler"), [("previous", 20), ("mean", 30), ("0", 0)])
@pytest.mark.parametrize("is_named", [False, True])
def test_only_a_fill_that_names_a_label_fills_its_future(rule, filler, is_named):
    windows = ["--time", "t", "-l", "y", "--window", 1]
    first = split(HOLED, *windows, "--fill", f"y={rule}" if is_named else rule, "--manifest", "fit.json")
    for result in (first, split(HOLED, *windows, "--fit-from", "fit.json")):
        assert result.rows == [[[1, 10]], [[2, 20]], [[3, filler]]]
        assert result.flat("labels") == [[20], [filler if is_named else None], [60]]
        assert ("1 missing label in 'y'" in result.stderr) != is_named


def test_a_label_that_stays_missing_is_scaled_like_its_past():
    keywords = {"time": "t", "label": "y", "window": 1, "fill": "previous", "scale": "minmax", "quiet": True}
    dataset = library.TableDataset(save(HOLED), **keywords)
    assert_allclose([features[0, 1] for features, _ in dataset], [0, 0.2, 0.2])
    assert_allclose([labels[0] for _, labels in dataset], [0.2, np.nan, 1])


def test_classes_are_neither_scaled_nor_averaged():
    options = "--time t -l y --window 1 --encode-labels --scale standard --fill mean --manifest fit.json"
    result = split("t,x,y\n1,1,3\n2,2,7\n3,3,\n4,4,7\n", *options.split())
    assert json.loads(Path("fit.json").read_text())["label_classes"]["y"] == [3, 7]
    assert [history[0][1] for history in result.rows] == [0, 1, 1]
    assert result.flat("labels") == [[1], [None], [1]]
