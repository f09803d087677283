"""Rows with several labels, samples by share or by class, unnamed splits, and every fold in one run."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

import batchcli as library
from tests.support import batchcli, ids, snapshot, split

FILMS = "title,genres\na,Action|Comedy\nb, Drama | Action |\nc,\nd,1\n"


def long_tail(rows, seed=0):
    """Return which of 50 labels each row has. Half of the labels tend to come with the one before."""
    rng = np.random.default_rng(seed)
    has_label = rng.random((rows, 50)) < 0.4 / np.arange(1, 51) ** 1.1
    has_label[:, 1::2] |= has_label[:, ::2] & (rng.random((rows, 25)) < 0.2)
    return has_label


def hold_out(has_label, *options, **columns):
    """Return each row's split."""
    table = {"tags": [np.flatnonzero(row).tolist() for row in has_label], **columns}
    result = split(table, "--stratify", "tags", "-b", 10**6, *options)
    splits = np.empty(len(has_label), object)
    for batch in result.batches:
        splits[batch["indices"]] = batch["split"]
    return splits


def share_error(has_label, is_held, share):
    return np.abs(has_label[is_held].sum(axis=0) / has_label.sum(axis=0) - share).mean()


def test_each_label_gets_its_share_of_each_split():
    has_label = long_tail(4000)
    splits = hold_out(has_label, "--splits", "80/10/10", "--seed", 0)
    assert Counter(splits) == {"train": 3200, "validation": 400, "test": 400}
    for name, share in (("train", 0.8), ("validation", 0.1), ("test", 0.1)):
        counts = has_label[splits == name].sum(axis=0)
        assert np.abs(counts - share * has_label.sum(axis=0)).max() <= 1.5
        assert counts[has_label.sum(axis=0) >= 10].all()
    assert (splits != hold_out(has_label, "--splits", "80/10/10", "--seed", 1)).mean() > 0.2


@pytest.mark.parametrize("rows", [500, 5000])
def test_at_least_as_even_as_iterative_stratification(rows):
    peer = pytest.importorskip("iterstrat.ml_stratifiers")
    has_label = long_tail(rows, seed=rows)
    has_label = has_label[:, has_label.any(axis=0)]
    _, held = next(
        peer.MultilabelStratifiedShuffleSplit(1, test_size=0.2, random_state=0).split(has_label, has_label)
    )
    ours = hold_out(has_label, "--splits", ".8,.2", "--seed", 0) == "test"
    assert share_error(has_label, ours, 0.2) <= share_error(has_label, held, 0.2) + 1e-12


def test_labels_are_shared_out_between_whole_groups():
    has_label = long_tail(3000)
    users = np.random.default_rng(1).integers(0, 600, 3000)
    splits = hold_out(has_label, "--splits", ".8,.2", "--group", "user", "--seed", 0, user=users)
    assert not set(users[splits == "train"]) & set(users[splits == "test"])
    assert abs((splits == "test").mean() - 0.2) < 0.005
    assert share_error(has_label, splits == "test", 0.2) < 0.02


def test_folds_of_label_sets_partition_the_rows():
    has_label = long_tail(300)
    folds = [
        hold_out(has_label, "--folds", 3, "--fold", fold, "--seed", 0) == "validation" for fold in range(3)
    ]
    assert (np.sum(folds, axis=0) == 1).all()


def test_rows_without_any_label():
    assert Counter(hold_out(np.zeros((10, 1), bool), "--splits", ".8,.2", "--seed", 0)) == {
        "train": 8,
        "test": 2,
    }


def test_a_cell_as_a_list():
    lists = [["Action", "Comedy"], ["Drama", "Action"], [], ["1"]]
    assert split(FILMS, "--list-sep", "genres=|", "--features", "genres").rows == [[own] for own in lists]
    assert split('n,k\n"1,2",a\n3,b\n', "--list-sep", "n=,").rows == [[["1", "2"], "a"], [["3"], "b"]]
    split(FILMS, "--list-sep", "genres").fails(2, "COL=CHAR")


def test_one_hot_for_lists_equals_scikit_learns_and_is_applied_later():
    options = ["--list-sep", "genres=|", "-l", "genres", "--categories", "genres=onehot"]
    assert split(FILMS, *options, "-O", "films.csv", "--manifest", "run.json").code == 0
    table = pyarrow.csv.read_csv("films.csv").drop_columns("title")
    assert table.column_names == ["genres=1", "genres=Action", "genres=Comedy", "genres=Drama"]
    rows = [list(row.values()) for row in table.to_pylist()]
    later = split("title,genres\ne,Western|Drama\n", "--fit-from", "run.json", "-l", "genres", name="new.csv")
    assert later.flat("labels") == [[0, 0, 0, 1]]
    assert "genres" in later.stderr
    binarizer = pytest.importorskip("sklearn.preprocessing").MultiLabelBinarizer()
    assert rows == binarizer.fit_transform([["Action", "Comedy"], ["Drama", "Action"], [], ["1"]]).tolist()


@pytest.mark.parametrize("share", ["10%", ".1", "1/10"])
def test_a_sample_by_share(share):
    assert (
        split(ids(205), "--num-samples", share, "--seed", 0).stdout
        == split(ids(205), "--num-samples", 21, "--seed", 0).stdout
    )


def test_a_share_keeps_the_class_mix_and_counts_the_training_rows():
    table = {"y": ["a"] * 900 + ["b"] * 100}
    sample = split(table, "--num-samples", "10%", "--stratify", "y", "--seed", 0)
    assert Counter(y for (y,) in sample.rows) == {"a": 90, "b": 10}
    held = split(table, "--num-samples", "10%", "--splits", ".8,.2", "--seed", 0, "-b", 1000, "-o", "out")
    assert "train 80, test 200" in held.stderr
    assert batchcli("verify", "out", "--source").code == 0
    assert len(next(library.batches(table, num_samples=0.01, seed=0, quiet=True))["indices"]) == 10
    for wrong in ("0%", "1.5", "some"):
        split(table, "--num-samples", wrong).fails(2, "a share such as 10%")


def test_a_cap_on_each_class_applies_to_train_alone():
    table = {"x": range(1000), "y": ["a"] * 900 + ["b"] * 90 + ["c"] * 10}
    capped = split(table, "-l", "y", "--max-per-class", 20, "--seed", 0)
    assert Counter(capped.flat("labels")) == {"a": 20, "b": 20, "c": 10}
    assert capped.flat("indices") == sorted(capped.flat("indices"))
    assert capped.flat("indices") != split(table, "-l", "y", "--max-per-class", 20, "--seed", 1).flat(
        "indices"
    )
    assert "leaves out 950 rows of 2 classes" in capped.stderr
    holdout = ["-l", "y", "--stratify", "y", "--splits", ".5,.5", "--seed", 0, "--scale", "standard"]
    result = split(table, *holdout, "--max-per-class", 20)
    counts = Counter((batch["split"], label) for batch in result.batches for label in batch["labels"])
    assert [counts[key] for key in sorted(counts)] == [450, 45, 5, 20, 20, 5]
    assert "fitted on 45 training rows" in result.stderr
    split(table, "--max-per-class", 5).fails(2, "--max-per-class needs one class column")


@pytest.mark.parametrize(
    ("sizes", "named"),
    [
        (".8,.2", "train=.8,test=.2"),
        ("80/10/10", "train=.8,validation=.1,test=.1"),
        ("rest,5", "train=rest,test=5"),
    ],
)
def test_unnamed_splits(sizes, named):
    assert (
        split(ids(50), "--splits", sizes, "--seed", 0).batches
        == split(ids(50), "--splits", named, "--seed", 0).batches
    )


def test_unnamed_splits_that_do_not_add_up():
    split(ids(50), "--splits", "80/10").fails(2, "add up to 0.9")
    split(ids(50), "--splits", "25/25/25/25").fails(2, "NAME=SHARE")


def test_every_fold_in_one_run_equals_a_run_for_each():
    options = ["--folds", 3, "--scale", "standard"]
    together = split(ids(30), *options, "-O", "all/{fold}/{split}.csv", "--manifest", "run{fold}.json")
    assert together.stderr.count("using seed") == 1
    seed = json.loads(Path("run2.json").read_text())["options"]["seed"]
    for fold in range(3):
        assert (
            split(ids(30), *options, "--fold", fold, "--seed", seed, "-O", f"each/{fold}/{{split}}.csv").code
            == 0
        )
        assert batchcli("verify", f"run{fold}.json", "--source").code == 0
    assert snapshot("all") == snapshot("each")
    written = library.split("data.csv", folds=2, seed=0, output_file="py/{fold}-{split}.csv", quiet=True)
    assert [own["options"]["fold"] for own in written["folds"]] == [0, 1]
    batchcli("split", "-", "--folds", 2, "-O", "{fold}{split}.csv").fails(2, "read only once")
    split(ids(3), "-O", "{fold}.csv").fails(2, "needs --folds")


def test_why_a_stable_holdout_has_no_exact_class_shares():
    split("y\na\n", "--splits", ".8,.2", "--split-order", "hash", "--stratify", "y").fails(
        2, "would move old rows"
    )
