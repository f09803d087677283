import math
from collections import Counter
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import batchcli, ids, save, split

SEEDS = st.integers(0, 2**64 - 1)
CLASSES = st.lists(st.sampled_from("aaaabbcde"), min_size=1, max_size=60)
TABLE = {
    "w": [1, 2, 3, 0, 1, 2, 3, 4, 1, 2],
    "c": list("aabacabaab"),
    "g": list("pqprqsstup"),
    "n": [3, 9, 2, 7, 7, 1, 8, 3, 5, 2],
}


def values(result, column):
    return [[column[row] for row in batch] for batch in result.each("indices")]


def chi_squared_is_plausible(counts, expected):
    """Within five standard deviations of its mean."""
    counts, freedom = np.asarray(counts), np.size(counts) - 1
    return ((counts - expected) ** 2 / expected).sum() < freedom + 5 * math.sqrt(2 * freedom)


PINNED = {
    "--replacement": "0522 3612 36",
    "--num-samples 9": "8634 1520 9",
    "--weights w": "6608 1219 78",
    "--weights w --no-replacement": "7256 1904 8",
    "--sampler balanced --stratify c": "5947 2416 4864 3490 42",
    "--stratify c": "0123 4567 89",
    "--stratify c --shuffle": "8120 6345 97",
    "--group g": "029 143 5678",
    "--group g --shuffle": "567 1483 029",
    "--length n": "5290 7834 61",
    "--length n --shuffle": "5290 7834 61",
    "--length n --shuffle --max-tokens 15": "86 34 1520 97",
    "--length n --shuffle --max-tokens 15 --sampler bucketed --budget padded": "34 5290 6 78 1",
    "--shuffle --world-size 2": "8634 1520 9 7",
    "--splits a=.6,b=.4 -b 10": "035679 1248",
    "--splits a=.6,b=.4 -b 10 --stratify c": "034679 1258",
    "--splits a=.6,b=.4 -b 10 --stratify c --group g": "012479 3568",
    "--folds 3 --fold 1 -b 10": "0134578 269",
}


@pytest.mark.parametrize("arguments", PINNED)
def test_pinned_orders(arguments):
    """A failure here means that published seeds no longer give their batches."""
    result = split(TABLE, "-b", 4, "--seed", 42, "--start-epoch", 1, *arguments.split())
    assert " ".join("".join(map(str, batch)) for batch in result.each("indices")) == PINNED[arguments]


def test_every_order_of_a_shuffle_is_equally_likely():
    orders = Counter(map(tuple, split(ids(4), "--shuffle", "--seed", 0, "--epochs", 1200).each("indices")))
    assert len(orders) == 24
    assert chi_squared_is_plausible(list(orders.values()), 50)


def test_draws_with_replacement_are_uniform():
    result = split(ids(20), "--replacement", "--num-samples", 20_000, "--seed", 0, "-b", 5000)
    assert chi_squared_is_plausible(np.bincount(result.flat("indices")), 1000)
    assert "19,980 repeats" in result.stderr


def test_a_sample_has_its_exact_size():
    result = split(ids(100), "--num-samples", 20, "--seed", 7)
    assert result.flat("indices") == split(ids(100), "--shuffle", "--seed", 7).flat("indices")[:20]
    assert "sampled 20 of 100 rows" in result.stderr


@pytest.mark.parametrize("scale", [1, 1e307, 1e-310])
def test_weighted_draws_follow_the_weights(scale):
    weights = np.array([0, 1, 0, 2, 7, 10, 0])
    result = split(
        {"x": range(7), "w": weights * scale},
        "--weights",
        "w",
        "--num-samples",
        20_000,
        "--seed",
        1,
        "-b",
        5000,
    )
    counts = np.bincount(result.flat("indices"), minlength=7)
    assert result.columns == ["x"]
    assert not counts[weights == 0].any()
    assert chi_squared_is_plausible(counts[weights > 0], weights[weights > 0] * 1000)


def test_weighted_draws_without_replacement_follow_the_weights():
    result = split(
        {"x": range(3), "w": [1, 2, 3]}, "--weights", "w", "--no-replacement", "--epochs", 1200, "--seed", 1
    )
    pairs = Counter((first, second) for first, second, _ in result.each("indices"))
    chances = [(first + 1) / 6 * (second + 1) / (5 - first) for first, second in pairs]
    assert chi_squared_is_plausible(list(pairs.values()), 1200 * np.array(chances))
    assert "change the order but not the mix" in result.stderr


@pytest.mark.parametrize("rng", ["native", "torch"])
def test_a_zero_weight_is_never_drawn(rng):
    table, arguments = (
        {"x": range(5), "w": [0, 5, 0, 1, 0]},
        ["--weights", "w", "--no-replacement", "--rng", rng],
    )
    split(table, *arguments, "--num-samples", 4).fails(1, "only 2 rows can be drawn")
    assert sorted(split(table, *arguments, "--num-samples", 2).flat("indices")) == [1, 3]


@pytest.mark.parametrize("weight", ["-2", "NaN", "inf", "", "heavy"])
def test_a_bad_weight_names_its_row(weight):
    split(f"x,w\n0,1\n1,{weight}\n2,1\n", "--weights", "w").fails(1, "column 'w', row 1")


def test_weights_that_are_all_zero():
    split("x,w\n0,0\n1,0\n", "--weights", "w").fails(1, "every weight")


@given(CLASSES, st.integers(1, 9), SEEDS)
def test_balanced(classes, size, seed):
    result = split({"y": classes}, "-l", "y", "--sampler", "balanced", "-b", size, "--seed", seed)
    drawn = result.flat("indices")
    assert set(drawn) == set(range(len(classes)))
    assert len(drawn) == len(set(classes)) * max(Counter(classes).values())
    for labels in result.each("labels"):
        counts = [labels.count(label) for label in set(classes)]
        assert max(counts) - min(counts) <= 1
    for name, count in Counter(classes).items():
        own = [row for row in drawn if classes[row] == name]
        assert all(
            len(set(own[at : at + count])) == len(own[at : at + count]) for at in range(0, len(own), count)
        )


def test_every_rank_meets_every_class():
    table = {"y": [n % 10 for n in range(200)]}
    result = split(
        table, "-l", "y", "--sampler", "balanced", "-b", 5, "--seed", 0, "--world-size", 2, "--rank", 0
    )
    assert set(result.flat("labels")) == set(range(10))


def test_narrow_decimals_as_keys():
    table = pa.table({"y": pa.array([Decimal("1.5"), Decimal("2.5")], pa.decimal32(4, 1))})
    with pa.ipc.new_file("t.arrow", table.schema) as writer:
        writer.write_table(table)
    assert batchcli("split", "t.arrow", "-l", "y", "--stratify", "y", "--encode-labels").flat("labels") == [
        0,
        1,
    ]


def test_balancing_needs_repeats():
    table, arguments = {"y": list("aaaaaaaaab")}, ["-l", "y", "--sampler", "balanced"]
    split(table, *arguments, "--no-replacement", "--num-samples", 10).fails(2, "can't balance")
    assert sorted(split(table, *arguments, "--no-replacement").flat("labels")) == ["a", "b"]
    assert split(table, *arguments, "--num-samples", 10_000).flat("labels").count("b") == 5000


def test_balancing_a_column_of_ids_is_refused():
    split({"y": [0] * 4000 + list(range(4000))}, "-l", "y", "--sampler", "balanced").fails(2, "--num-samples")


@given(CLASSES, st.integers(1, 70), SEEDS, st.booleans())
def test_stratified(classes, size, seed, shuffle):
    result = split({"y": classes}, "--stratify", "y", "-b", size, "--seed", seed, *["--shuffle"] * shuffle)
    assert sorted(result.flat("indices")) == list(range(len(classes)))
    assert set(result.each("size")[:-1]) <= {size}
    for batch in values(result, classes):
        for name, count in Counter(classes).items():
            assert abs(batch.count(name) * len(classes) - count * len(batch)) < len(classes)


@given(st.lists(st.integers(0, 15), min_size=1, max_size=40), st.integers(1, 9), SEEDS, st.booleans())
def test_grouped(groups, size, seed, shuffle):
    result = split(
        {"g": groups},
        "--group",
        "g",
        "-b",
        size,
        "--oversize",
        "alone",
        "--seed",
        seed,
        *["--shuffle"] * shuffle,
    )
    batches = values(result, groups)
    assert sorted(result.flat("indices")) == list(range(len(groups)))
    assert sum(len(set(batch)) for batch in batches) == len(set(groups))
    assert all(len(batch) <= size or len(set(batch)) == 1 for batch in batches)
    assert all(len(batch) + groups.count(after[0]) > size for batch, after in pairwise(batches))


def test_oversize():
    table = {"g": list("abbbc"), "n": [1, 1, 50, 1, 1]}
    split(table, "--group", "g", "-b", 2).fails(1, "group 'b' has 3 rows", "--oversize")
    assert split(table, "--group", "g", "-b", 2, "--oversize", "alone").each("indices") == [
        [0],
        [1, 2, 3],
        [4],
    ]
    result = split(table, "--group", "g", "-b", 2, "--oversize", "drop")
    assert result.each("indices") == [[0, 4]]
    assert "leaves out 3 rows" in result.stderr
    split(table, "--length", "n", "--max-tokens", 10).fails(1, "row 2 has 50 tokens")
    assert split(table, "--length", "n", "--max-tokens", 10, "--oversize", "drop").each("indices") == [
        [0, 1, 3, 4]
    ]


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=50),
    st.sampled_from(
        [
            [],
            ["--shuffle"],
            ["--sampler", "bucketed"],
            ["--sampler", "bucketed", "--shuffle"],
            ["--group", "g"],
        ]
    ),
    st.sampled_from(["sum", "padded"]),
    st.sampled_from([None, 2, 5]),
    st.integers(40, 100),
)
def test_max_tokens_is_never_exceeded_and_batches_are_full(lengths, sampler, budget, size, cap):
    def cost(batch):
        return sum(batch) if budget == "sum" else len(batch) * max(batch)

    table = {"n": lengths, "g": [row // 2 for row in range(len(lengths))]}
    result = split(
        table,
        "--length",
        "n",
        "--max-tokens",
        cap,
        "--budget",
        budget,
        *sampler,
        *["-b", size] * bool(size),
        "--seed",
        0,
    )
    batches = values(result, lengths)
    assert sorted(result.flat("indices")) == list(range(len(lengths)))
    assert result.each("tokens") == list(map(cost, batches))
    assert all(cost(batch) <= cap and len(batch) <= (size or 99) for batch in batches)
    if len(sampler) < 3 and "g" not in sampler:
        assert all(len(batch) == size or cost([*batch, after[0]]) > cap for batch, after in pairwise(batches))


@pytest.mark.parametrize(("rows", "cap"), [(5000, 4096), (500, 16_384)])
def test_bucketing_keeps_padding_under_a_tenth(rows, cap):
    lengths = np.random.default_rng(0).lognormal(4, 0.8, rows).astype(int).tolist()
    result = split(
        {"n": lengths},
        "--length",
        "n",
        "--sampler",
        "bucketed",
        "--max-tokens",
        cap,
        "--budget",
        "padded",
        "--shuffle",
        "--seed",
        0,
    )
    assert sum(lengths) > 0.9 * sum(result.each("tokens"))
    longest = list(map(max, values(result, lengths)))
    assert longest != sorted(longest)


def test_bucketing_does_not_always_drop_the_longest():
    result = split(
        {"n": range(10)}, "--length", "n", "-b", 3, "--shuffle", "--drop-last", "--epochs", 40, "--seed", 0
    )
    assert set(result.flat("indices")) == set(range(10))


@pytest.mark.parametrize("column", [["猫猫猫", None, "a"], [[1, 2, 3], None, [4]], [3.0, 0.0, 1.0]])
def test_what_counts_as_a_length(column):
    assert split({"v": column}, "--length", "v", "--max-tokens", 9, "-b", 1).each("tokens") == [3, 0, 1]


@pytest.mark.parametrize("length", ["-1", "1.5", "", "unknown"])
def test_a_bad_length_names_its_row(length):
    split(f"x,n\n0,1\n1,{length}\n2,3\n", "--length", "n").fails(1, "row 1")


def test_lookalike_and_missing_keys():
    result = split({"y": ["Cat", "cat ", "e\u0301", "é", None, ""]}, "--stratify", "y")
    assert (
        "'Cat', 'cat ' differ only by case, spaces or Unicode form, and are kept apart (and 1 more"
        in result.stderr
    )
    assert "2 rows with no class count as one more class" in result.stderr
    assert "'y' is used by --stratify and is also a feature" in result.stderr
    result = split({"g": [None, 1.0, math.nan, 2.0, 1.0, None]}, "--group", "g", "-b", 2)
    assert result.each("indices") == [[0], [1, 4], [2, 3], [5]]
    assert "3 rows with no group count as a group each" in result.stderr


SAMPLERS = [
    *(["--shuffle"], ["--replacement"], ["--weights", "w"], ["--sampler", "balanced", "--stratify", "c"]),
    *(["--stratify", "c", "--shuffle"], ["--group", "g", "--shuffle"], ["--length", "x", "--shuffle"]),
]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_labels_stay_with_their_rows_and_the_format_does_not_matter(sampler):
    rows = [(x, x % 4 + 1, [10, 9, 100][x % 3], x // 3) for x in range(50)]
    save("y,w\n" + "".join(f"{100 + x},{w}\n" for x, w, _, _ in rows), "y.csv")
    arguments = ["--labels-file", "y.csv", "-l", "y", "--features", "x", "--seed", 3, "-b", 7, *sampler]
    result = split("x,c,g\n" + "".join(f"{x},{c},{g}\n" for x, _, c, g in rows), *arguments)
    assert (
        result.flat("labels")
        == [100 + x for (x,) in result.rows]
        == [100 + row for row in result.flat("indices")]
    )
    as_text = {"x": range(50), "c": [str(row[2]) for row in rows], "g": [str(row[3]) for row in rows]}
    assert split(as_text, *arguments).stdout == result.stdout


@pytest.mark.parametrize(
    "sampler",
    [*SAMPLERS, ["--splits", "a=.5,b=.5", "--group", "g", "--stratify", "c", "--world-size", 2]],
    ids=str,
)
def test_no_rows(sampler):
    assert split("x,w,c,g\n", *sampler).batches == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sampler weighted", "needs --weights"),
        ("--sampler grouped", "needs --group"),
        ("--sampler bucketed", "needs --length"),
        ("--sampler balanced", "one class column"),
        ("--stratify c --group g", "--stratify and --group each decide which rows share a batch"),
        ("--sampler bucketed --length n --group g", "--sampler bucketed and --group each decide"),
        ("--sampler balanced --stratify c --weights w", "each say how often a row is drawn"),
        ("--sampler sequential --num-samples 3", "each row once"),
        ("--sampler sequential --length n", "--length conflicts with --sampler sequential"),
        ("--max-tokens 9", "needs --length"),
        ("--max-tokens 9 --length n --stratify c", "class mix"),
        ("--max-tokens 9 --length n --drop-last", "no meaning"),
        ("--group nope", "no column 'nope'"),
        ("--rng numpy --weights w", "no order"),
        ("--rng torch --group g", "no order"),
        ("--rng sklearn --shuffle --seed 4294967296", "at most"),
        ("--rng torch --world-size 2 --uneven spread", "only --uneven pad and drop"),
        ("--rng torch --world-size 2 --weights w", "DistributedSampler"),
        ("--rank 0", "needs --world-size"),
        ("--world-size 2 --rank 2", "below --world-size 2"),
        ("--epochs 2 --start-epoch 2", "below --epochs"),
        *[
            (f"--shuffle {options}", "needs --seed")
            for options in ("--world-size 2 --rank 0", "--start-epoch 0", "--start-batch 1")
        ],
        *[(options, "needs --seed") for options in ("--folds 2 --fold 0", "--splits a=.5,b=.5 --only a")],
    ],
)
def test_combinations_with_no_meaning(arguments, message):
    split(TABLE, *arguments.split()).fails(2, message)


@pytest.mark.parametrize(
    "arguments", ["--budget padded", "--oversize drop", "--uneven pad", "--rng numpy", "--split-order source"]
)
def test_idle_options(arguments):
    assert f"{arguments.split()[0]} has no effect" in split(TABLE, *arguments.split()).stderr
