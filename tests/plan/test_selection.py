"""--dedupe, keys of several columns, and --split-order hash."""

import datetime
import decimal
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import batchcli as library
from tests.arrow_samples import SAMPLES
from tests.support import batchcli, ids, manifest, save, split, tuned

HASHED = ["--splits", "train=.7,validation=.1,test=.2", "--split-order", "hash"]


def split_of(result, column=None):
    """Each row's split, by its number or by its value in a column."""
    return {
        row if column is None else values[column]: batch["split"]
        for batch in result.batches
        for row, values in zip(batch["indices"], batch["features"], strict=True)
    }


CELLS = st.tuples(
    st.sampled_from([None, 0, 1]),
    st.sampled_from([None, 0.0, -0.0, float("nan"), 1.5]),
    st.sampled_from([None, "a", "ab", "b"]),
    st.sampled_from([None, "b", "a", "bb"]),
    st.sampled_from([None, [], [1], [None], [0], [1, 0]]),
    st.sampled_from([None, {"t": None}, {"t": ["a", "b"]}, {"t": ["ab"]}]),
    st.sampled_from([None, False, True]),
)


@given(st.lists(CELLS, min_size=1, max_size=30), st.sets(st.integers(0, 6), max_size=3), st.data())
def test_dedupe_keeps_the_first_of_equal_rows(rows, by, data):
    rows += data.draw(st.lists(st.sampled_from(rows), max_size=10))
    firsts = {}
    for at, (whole, number, *rest) in enumerate(rows):
        cells = [whole, None if number is None or number != number else number + 0.0, *rest]
        key = [cells[position] for position in by or range(7)]
        has_no_key = by and all(cell is None for cell in key)
        firsts.setdefault(at if has_no_key else repr(key), at)
    option = ["--dedupe-by", ",".join(map(str, by))] if by else ["--dedupe"]
    with tuned(chunk_bytes=200):
        result = split({f"c{at}": list(column) for at, column in enumerate(zip(*rows, strict=True))}, *option)
    assert result.flat("indices") == list(firsts.values())
    assert f"leaves out {len(rows) - len(firsts)} row" in result.stderr


@pytest.mark.parametrize("name", SAMPLES)
def test_every_type_is_deduped_and_hashed(name):
    def run(array, *options):
        with pa.ipc.new_stream("data.arrows", pa.schema([("v", array.type)])) as writer:
            for _ in range(2):
                writer.write_batch(pa.record_batch([array], ["v"]))
        return batchcli("split", "data.arrows", *options, "--non-finite", "string")

    array, count = SAMPLES[name][0], 3
    kept = run(array, "--dedupe")
    assert 0 < len(kept.rows) <= count
    assert max(kept.flat("indices")) < count
    present = lambda rows: {repr(key) for (key,) in rows if key not in (None, "", "NaN", 0)}  # noqa: E731
    assert present(kept.rows) == present(run(array).rows)
    sides = split_of(run(array, *HASHED))
    assert [sides[row] for row in range(count)] == [sides[row + count] for row in range(count)]


def test_dedupe_goes_by_values_and_by_the_columns_that_are_written():
    content = 'id,x,t\n1,1.0,a\n2,1.00,"a"\n3,1,A\n4,,a\n5,NA,a\n'
    assert split(content, "--dedupe").flat("indices") == [0, 1, 2, 3, 4]
    assert split(content, "--dedupe", "--exclude", "id").flat("indices") == [0, 2, 3]
    assert split(content, "--dedupe-by", "t", "--exclude", "t").flat("indices") == [0, 2]


def test_duplicates_go_before_the_holdout_and_are_recorded():
    options = ["--splits", "train=.5,test=.5", "--seed", 1, "--stratify", "y", "--shuffle"]
    once = "x,y\n" + "".join(f"{n},{n % 3}\n" for n in range(60))
    twice = "x,y\n" + "".join(f"{n},{n % 3}\n" * 2 for n in range(60))
    assert split(twice, *options, "--dedupe").rows == split(once, *options).rows
    assert split(twice, *options, "--dedupe", "-o", "out").code == 0
    assert (manifest()["duplicate_rows"], manifest()["rows"]) == (60, 60)
    assert "120 rows, less 60 duplicates" in batchcli("inspect", "out").stdout.decode()


@given(st.lists(st.tuples(*[st.one_of(st.none(), st.integers(0, 25))] * 3), min_size=1, max_size=30))
def test_rows_that_share_any_value_are_one_group(rows):
    groups = [{at} for at in range(len(rows))]
    for at, row in enumerate(rows):
        for other in range(at):
            if any(a == b is not None for a, b in zip(row, rows[other], strict=True)):
                joined = groups[at] | groups[other]
                groups = [joined if nth in joined else group for nth, group in enumerate(groups)]
    columns = dict(zip("abc", map(list, zip(*rows, strict=True)), strict=True))
    result = split(columns, "--group", "a,b,c", "-b", 1, "--oversize", "alone")
    assert result.each("indices") == list(map(list, dict.fromkeys(tuple(sorted(group)) for group in groups)))


def test_a_long_chain_stays_in_one_split():
    order = np.random.default_rng(0).permutation(3000)
    columns = {
        "a": np.append(order // 2, range(5000, 8000)),
        "b": np.append((order + 1) // 2, range(5000, 8000)),
    }
    result = split(columns, "--group", "a,b", "--splits", "x=.5,y=.5", "--seed", 0)
    assert len({side for row, side in split_of(result).items() if row < 3000}) == 1
    assert "3,001 groups; the largest has 3,000 rows" in result.stderr


def test_a_name_with_a_comma_is_one_key():
    result = split({"a,b": [1, 1, 2], "a": [1, 2, 3], "b": [7, 7, 7]}, "--group", "a,b", "-b", 2)
    assert result.each("indices") == [[0, 1], [2]]


def test_keys_may_be_in_both_files_and_are_lists_in_python():
    save("x,a\n" + "".join(f"{n},{n % 2}\n" for n in range(40)))
    save("y,b\n" + "".join(f"{n},{n // 20}\n" for n in range(40)), "labels.csv")
    options = {"labels_file": "labels.csv", "label": "y", "splits": "p=.5,q=.5", "seed": 0}
    first, *_ = library.batches("data.csv", stratify=["a", "b"], **options)
    assert set(Counter((row % 2, row // 20) for row in first["indices"]).values()) == {5}


@pytest.mark.parametrize("by", ["price", "price,kind"])
def test_a_number_is_stratified_by_its_quantiles(by):
    chance = np.random.default_rng(0)
    frame = pd.DataFrame({"price": chance.lognormal(size=900).round(1), "kind": chance.integers(0, 3, 900)})
    frame.loc[::30, "price"] = np.nan
    result = split(frame, "--stratify", by, "--stratify-bins", 7, "--splits", "a=.8,b=.2", "--seed", 0)
    frame["price"] = pd.qcut(frame["price"], 7, labels=False).fillna(-1)
    frame["held"] = pd.Series(split_of(result)) == "b"
    counts = frame.groupby(by.split(","))["held"].agg(["sum", "size"])
    assert ((counts["sum"] - counts["size"] / 5).abs() < 1).all()


def test_the_hash_is_that_of_the_docs():
    rows = [(f"User{n}", n / 4, n % 2 == 0) for n in range(300)]
    save("name,amount,ok\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows))

    def side(text, seed):
        place = xxhash.xxh3_64_intdigest(text.lower().encode(), seed) / 2**64
        return "train" if place < 0.7 else "validation" if place < 0.8 else "test"

    by_content = {at: side(f"{b:g}\x1f{a}\x1f{c}", 0) for at, (a, b, c) in enumerate(rows)}
    assert split_of(batchcli("split", "data.csv", *HASHED)) == by_content
    assert split_of(batchcli("split", "data.csv", *HASHED, "--shuffle")) == by_content
    by_group = split_of(batchcli("split", "data.csv", *HASHED, "--group", "name", "--seed", 2**64 - 1))
    assert by_group == {at: side(row[0], 2**64 - 1) for at, row in enumerate(rows)}


def test_the_hashed_split_is_pinned():
    assert split(ids(12), *HASHED).each("indices") == [[0, 1, 3, 7, 8, 9, 11], [6], [2, 4, 5, 10]]


@pytest.mark.parametrize("group", [[], ["--group", "user"]])
def test_growing_reordering_and_saving_again_move_no_row(group):
    count, start = 400, datetime.datetime(2024, 1, 1)
    frame = pd.DataFrame(
        {
            "id": [f"r{n}" for n in range(count)],
            "user": pd.array([None if n % 17 == 0 else n // 3 for n in range(count)], "Int64"),
            "price": [decimal.Decimal(n) / 100 for n in range(count)],
            "ratio": np.float32(np.arange(count) / 10),
            "tiny": np.arange(count) * 1e-7,
            "when": [start + datetime.timedelta(hours=n, microseconds=n % 2 * 500) for n in range(count)],
            "zoned": pd.date_range(start, periods=count, freq="h", tz="Europe/Paris"),
            "day": [start.date() + datetime.timedelta(n) for n in range(count)],
            "ok": [n % 2 == 0 for n in range(count)],
        }
    )
    wanted = split_of(split(frame, *HASHED, *group), 0)
    assert 0.6 < Counter(wanted.values())["train"] / count < 0.8
    # Each later row gives some columns another type.
    for later in ("", "new,0.5,1,1,1,,,,\n", "new,guest,free,n.a.,?,soon,soon,soon,maybe\n"):
        text = frame[::-1].to_csv(index=False, na_rep="NA") + later
        found = split_of(split(text, *HASHED, *group), 0)
        assert {name: found[name] for name in wanted} == wanted
    with tuned(chunk_bytes=500):
        assert split_of(split(frame[:100], *HASHED, *group), 0).items() <= wanted.items()


def test_hashed_folds_share_out_the_rows():
    save(ids(200))
    options = ["--split-order", "hash", "--folds", 3, "--only", "validation", "--fold"]
    folds = [batchcli("split", "data.csv", *options, fold).flat("indices") for fold in range(3)]
    assert sorted(row for fold in folds for row in fold) == list(range(200))
    assert all(45 < len(fold) < 90 for fold in folds)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--split-order hash --splits a=1,b=rest", "can't meet a row count"),
        ("--split-order hash --splits a=.5,b=.5 --stratify y", "would move old rows"),
        ("--split-order hash --splits a=.5,b=.5 --group x,y", "join two groups"),
        ("--stratify-bins 3", "needs --stratify"),
        ("--stratify y --stratify-bins 3", "'y' holds none"),
        ("--dedupe-by x,z", "no column 'z'"),
        ("--dedupe --stream", "needs the whole input"),
    ],
)
def test_refusals(options, phrase):
    split("x,y\n1,a\n2,b\n", *options.split()).fails(2, phrase)


@pytest.mark.parametrize(
    "added",
    [
        '{"m":{"b":2,"a":1},"v":[1],"s":"x"}',
        '{"m":{"a":1,"b":2,"c":3},"v":[0.5],"s":7}',
        '{"m":{"a":1.5,"b":2},"v":[1],"s":"x","new":true}',
    ],
)
def test_a_row_of_another_shape_moves_no_other(added):
    rows = "".join(
        f'{{"m":{{"a":{number},"b":null}},"v":[{number},1],"s":"w{number}"}}\n' for number in range(60)
    )

    def tested(content, *more):
        return set(split(content, *HASHED, "--only", "test", *more, name="a.jsonl").flat("indices"))

    before = tested(rows)
    assert len(before) > 5
    assert {row - 1 for row in tested(f"{added}\n{rows}")} - {-1} == before
    assert tested(rows, "--source-column", "file") == before
