from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import batchcli, ids, manifest, shards, split


def members(result):
    found = defaultdict(list)
    for batch in result.batches:
        found[batch["split"]] += batch["indices"]
    return dict(found)


def held_out(table, *arguments, seed=0):
    return members(split(table, "-b", 10**6, "--seed", seed, *arguments))


@pytest.mark.parametrize(
    ("splits", "sizes"),
    [
        ("a=0.7,b=0.2,c=0.1", [70, 20, 10]),
        (",".join(f"s{n}=0.05" for n in range(20)), [5] * 20),
        ("a=0.29,b=0.71", [29, 71]),
        ("a=1/3,b=33.3%,c=.333", [34, 33, 33]),
        ("a=60,b=40", [60, 40]),
        ("test=10,训练=rest", [10, 90]),
        ("test=20,a=.75,b=.25", [20, 60, 20]),
    ],
)
def test_sizes(splits, sizes):
    found = held_out(ids(100), "--splits", splits)
    assert list(map(len, found.values())) == sizes
    assert sorted(row for rows in found.values() for row in rows) == list(range(100))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[
            (f"--splits {name}=.5,b=.5", "not safe")
            for name in ("../up", ".hidden", "_a", "a/b", "con", "a.", "", "x" * 65)
        ],
        ("--splits a=.5,A=.5", "twice"),
        ("--splits a=.5,b=.4", "add up to 0.9"),
        ("--splits a=1.0,b=rest", "nothing for the rest"),
        ("--splits a=8,b=2", "add up to 10, but the input has 100 rows"),
        *[(f"--splits a={share},b=rest", "needs a share") for share in ("0", "-.5", "1/0", "nan", ".")],
        ("--splits a=.8,.2", "NAME=SHARE"),
        ("--splits a=.5,b=.5 --only c", "one of a, b"),
        ("--only a", "needs --splits"),
        ("--folds 3", "go together"),
        ("--folds 3 --fold 3", "below --folds 3"),
        ("--folds 101 --fold 0", "at least as many rows"),
        ("--folds 2 --fold 0 --splits a=1.0", "use one"),
        ("--splits a=.5,b=.5 --split-order source --stratify id", "can't also --stratify"),
    ],
)
def test_bad_holdouts(arguments, message):
    split(ids(100), "--seed", 0, *arguments.split()).fails(2, message)


def test_membership_follows_the_seed_alone():
    arguments = ["--splits", "train=.5,test=.5"]
    wanted = held_out(ids(40), *arguments)
    later = held_out(ids(40), *arguments, "--shuffle", "--start-epoch", 5)
    assert {name: sorted(rows) for name, rows in later.items()} == wanted != later
    assert held_out(ids(40), *arguments, seed=1) != wanted
    assert held_out(ids(40), *arguments, "--only", "test") == {"test": wanted["test"]}


@pytest.mark.slow
def test_each_row_is_held_out_equally_often():
    counts = Counter(
        row for seed in range(150) for row in held_out(ids(6), "--splits", "a=4,b=2", seed=seed)["b"]
    )
    assert all(25 < counts[row] < 75 for row in range(6))


def test_source_order_cuts_in_file_order():
    assert held_out(ids(5), "--splits", "a=3,b=2", "--split-order", "source") == {"a": [0, 1, 2], "b": [3, 4]}
    assert held_out(ids(6), "--folds", 3, "--fold", 1, "--split-order", "source")["validation"] == [2, 3]
    by_day = held_out(
        {"day": [1, 1, 2, 2, 2, 3]}, "--splits", "a=.7,b=.3", "--split-order", "source", "--group", "day"
    )
    assert by_day == {"a": [0, 1, 2, 3, 4], "b": [5]}


@pytest.mark.parametrize(
    "keys", [[], ["--stratify", "y"], ["--group", "g"], ["--stratify", "y", "--group", "g"]], ids=str
)
def test_each_row_is_in_one_fold(keys):
    table = {"y": [n % 5 == 0 for n in range(103)], "g": [n // 2 for n in range(103)]}
    folds = [held_out(table, "--folds", 4, "--fold", fold, *keys) for fold in range(4)]
    assert sorted(row for fold in folds for row in fold["validation"]) == list(range(103))
    assert all(sorted(fold["train"] + fold["validation"]) == list(range(103)) for fold in folds)
    assert all(24 <= len(fold["validation"]) <= 27 for fold in folds)


@given(
    st.lists(st.sampled_from("aaabbcdef"), min_size=1, max_size=60),
    st.lists(st.integers(1, 9), min_size=2, max_size=5),
    st.integers(0, 99),
)
def test_stratified_splits_have_exact_sizes_and_each_class_within_one(classes, parts, seed):
    splits = ",".join(f"s{nth}={part}/{sum(parts)}" for nth, part in enumerate(parts))
    found = held_out({"y": classes}, "--splits", splits, "--stratify", "y", seed=seed)
    assert {name: len(part) for name, part in found.items()} == {
        name: len(part) for name, part in held_out({"y": classes}, "--splits", splits).items()
    }
    for rows in found.values():
        for name, count in Counter(classes).items():
            assert abs([classes[row] for row in rows].count(name) - count * len(rows) / len(classes)) <= 1


def test_a_tiny_class_is_placed_and_named():
    table = {"y": ["a"] * 50 + ["b"] * 49 + ["rare"]}
    result = split(table, "--splits", "test=.2,train=.8", "--stratify", "y", "--seed", 0)
    (lacking,) = (name for name, rows in members(result).items() if 99 not in rows)
    assert f"split {lacking} has no row of class 'rare'" in result.stderr


@pytest.mark.parametrize(
    "shares", [(0.8, 0.1, 0.1), (0.5, 0.5), (0.97, 0.02, 0.01), (0.37, 0.23, 0.19, 0.14, 0.07)], ids=str
)
@pytest.mark.parametrize("clustered", [False, True])
def test_stratified_groups(shares, clustered):
    random = np.random.default_rng(len(shares))
    weights = random.lognormal(0, 1.2, 1100)
    groups = random.permutation(
        np.append(np.arange(1100), random.choice(1100, 18_900, p=weights / weights.sum()))
    )
    risk = random.lognormal(0, 2 * clustered, 1100)[groups]
    positive = np.isin(np.arange(20_000), random.choice(20_000, 200, replace=False, p=risk / risk.sum()))
    splits = ",".join(f"s{nth}={share}" for nth, share in enumerate(shares))
    found = held_out({"g": groups, "y": positive}, "--splits", splits, "--stratify", "y", "--group", "g")
    assert sum(len(set(groups[rows])) for rows in found.values()) == 1100
    for rows, share in zip(found.values(), shares, strict=True):
        assert abs(len(rows) / 20_000 - share) < 0.005
        assert abs(positive[rows].sum() - 200 * share) <= 2


def test_few_groups():
    table = {"g": list("aaaaaaaabc")}
    result = split(table, "--splits", "x=.98,y=.01,z=.01", "--group", "g")
    assert "no rows fall to 'y', 'z'" in result.stderr
    result = split(table, "--splits", "x=.4,y=.3,z=.3", "--group", "g")
    assert sorted(map(len, members(result).values())) == [1, 1, 8]
    assert "moves the shares" in result.stderr
    split(table, "--folds", 4, "--fold", 0, "--seed", 0, "--group", "g").fails(1, "3 groups can't fill 4")


@pytest.mark.parametrize(
    "sampler",
    [["--sampler", "balanced", "-l", "y"], ["--weights", "w"], ["--num-samples", 90, "--replacement"]],
    ids=str,
)
def test_evaluation_sees_each_row_once(sampler):
    table = {"y": [n % 9 == 0 for n in range(50)], "w": range(50)}
    arguments = ["--splits", "test=11,train=rest"]
    found = members(
        split(table, *arguments, *sampler, "--seed", 0, "-b", 4, "--drop-last", "--world-size", 2)
    )
    plain = held_out(table, *arguments)
    assert sorted(found["test"]) == plain["test"]
    assert len(set(found["train"])) < len(found["train"])
    assert set(found["train"]) <= set(plain["train"])


def test_folders():
    paths = shards(ids(8), "--splits", "train=6,test=2", "--epochs", 1, "--world-size", 2, "-b", 3)
    assert [path.as_posix() for path in paths] == [
        f"out/{name}/epoch-000/rank-00{rank}/batch-000000.csv"
        for name in ("test", "train")
        for rank in (0, 1)
    ]
    assert [(shard["split"], shard["rank"]) for shard in manifest()["shards"]] == [
        (name, rank) for name in ("train", "test") for rank in (0, 1)
    ]
    assert batchcli("verify", "out", "--source").code == 0
    assert len(batchcli("split", "out/train").rows) == 6
    assert "read as one table" in batchcli("split", "out").stderr
