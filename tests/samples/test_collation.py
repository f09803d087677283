from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import batchcli, manifest, same, shards, split, tuned

LISTS = {"v": [[1, 2, 3], [4], None, [5]], "y": [0, 1, 0, 1]}


def test_dtype_casts_the_numeric_features():
    result = split("n,f,b,t,y\n1,0.1,true,a,7\n,2.5,false,b,8\n", "-l", "y", "--dtype", "float32")
    assert same((result.rows, result.flat("labels")), ([[1.0, 0.1, 1.0, "a"], [None, 2.5, 0.0, "b"]], [7, 8]))
    assert "--dtype leaves 't' unchanged" in result.stderr
    table = {"d": [Decimal("2.00")], "l": [[1.0, None]], "y": [3]}
    (shard,) = shards(table, "-l", "y", "--dtype", "int16,y=uint8")
    assert pq.read_schema(shard).types == [pa.int16(), pa.list_(pa.int16()), pa.uint8()]
    assert pq.read_table(shard).to_pylist() == [{"d": 2, "l": [1, None], "y": 3}]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[
            (1.5, "int64"),
            (float("nan"), "int32"),
            (2.0**63, "int64"),
            (128, "int8"),
            (-1, "uint64"),
            (-1.0, "uint8"),
        ],
        *[
            (2**24 + 1, "float32"),
            (2**63 - 1, "float64"),
            (70_000, "float16"),
            (1e39, "float32"),
            ([0, 300], "uint8"),
        ],
        *[(Decimal(value), "int64") for value in ("0.5", "1.000000000000000001", 2**63)],
        (Decimal(2**53 + 1), "float64"),
    ],
    ids=str,
)
def test_a_cast_that_changes_an_integer_or_overflows_is_an_error(value, dtype):
    split({"v": [None, value]}, "--dtype", dtype).fails(1, "column 'v', row 1", dtype)


@given(
    st.integers(-(2**63), 2**63 - 1) | st.integers(-300, 300),
    st.sampled_from(["int8", "uint8", "int32", "uint64", "float32", "float64"]),
)
def test_an_integer_is_cast_exactly_or_not_at_all(value, dtype):
    fits = (
        int(np.dtype(dtype).type(value)) == value
        if "float" in dtype
        else np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    )
    assert split({"v": [value]}, "--dtype", dtype).code == (0 if fits else 1)


def test_long_decimals_are_cast_exactly():
    assert split({"v": [Decimal(2**64 - 1)]}, "--dtype", "uint64").rows == [[2**64 - 1]]


@pytest.mark.parametrize(
    ("lists", "arguments"),
    [
        ([[[1]]], "--pad 0"),
        ([[0.5]], "--pad 1e6 --dtype float16"),
        ([["a"]], "--pad tt=0"),
        ([[1]], "--pad 0 --pad 1"),
        ([[1]], "--pad 0x10"),
    ],
)
def test_fillers_that_do_not_fit(lists, arguments):
    split({"v": lists}, *arguments.split()).fails(2, "--pad")


def test_null_pads_any_list():
    assert split({"v": [["a"], []]}, "--pad", "null").rows == [[["a"]], [[None]]]


def test_dtype_in_npz():
    with np.load(shards("a,b,y\n1,,3\n", "-l", "y", "-f", "npz", "--dtype", "float16")[0]) as shard:
        assert (shard["features"].dtype, shard["labels"].dtype) == ("float16", "int64")
    split("a,b\n1,\n", "-o", "other", "-f", "npz", "--dtype", "int8").fails(1, "missing values of 'b'")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dtype float", "one of"),
        ("--dtype t=int8", "not numbers"),
        ("--dtype int8,int16", "one type"),
        ("--encode-labels", "needs --label"),
        ("--pad x", "'x' is not a value of int64"),
        ("--pad t=0", "not a column of lists"),
    ],
)
def test_bad_collation(arguments, message):
    split({"t": ["a"], "v": [[1]]}, *arguments.split()).fails(2, message)


def test_labels_get_one_mapping_for_all_splits():
    table = "x,y\n0,dog\n1,cat\n2,\n3,猫\n"
    result = split(
        table, "-l", "y", "--encode-labels", "--splits", "a=2,b=2", "--split-order", "source", "--only", "b"
    )
    assert result.flat("labels") == [None, 2]
    assert 'codes \'y\' as 0="cat", 1="dog", 2="猫"' in result.stderr
    assert shards(table, "-l", "y", "--encode-labels")[0].read_text() == "x,y\n0,1\n1,0\n2,\n3,2\n"
    assert manifest()["label_classes"] == {"y": ["cat", "dog", "猫"]}
    assert batchcli("verify", "out", "--source").code == 0


@pytest.mark.parametrize(
    ("labels", "codes"),
    [
        ([10, 9, -1], [2, 1, 0]),
        ([True, False], [1, 0]),
        (["a", "", "b"], [0, None, 1]),
        ([["b", "a"], []], [[1, 0], []]),
        ([0.5, float("nan")], [0, None]),
    ],
)
def test_labels_are_coded_in_sorted_order(labels, codes):
    with tuned(chunk_bytes=1):
        assert same(split({"y": labels}, "-l", "y", "--encode-labels").flat("labels"), codes)


def test_coded_labels_in_npz():
    with np.load(shards("x,y\n1,b\n2,a\n", "-l", "y", "-f", "npz", "--encode-labels")[0]) as shard:
        assert same(shard["labels"].tolist(), [1, 0])


def test_padding_goes_to_the_batchs_longest():
    result = split(LISTS, "-l", "y", "-b", 2, "--pad", -1)
    assert result.each("features") == [[[[1, 2, 3]], [[4, -1, -1]]], [[[-1]], [[5]]]]
    assert (result.each("lengths"), result.columns) == ([[3, 1], [0, 1]], ["v"])


def test_each_list_column_may_have_its_own_filler():
    table = {"words": [["a"], []], "f": [[], [0.5]], "tags": [[1], [2, 3]]}
    (batch,) = split(
        table, "-l", "tags", "--pad", 0, "--pad", "words=<pad>", "--pad", "tags=-100", "--orient", "columns"
    ).batches
    assert same(batch["features"], {"words": [["a"], ["<pad>"]], "f": [[0.0], [0.5]]})
    assert (batch["labels"], batch["lengths"]) == (
        [[1, -100], [2, 3]],
        {"words": [1, 0], "f": [0, 1], "tags": [1, 2]},
    )


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "arrow", "npz"])
def test_padded_shards(format):
    shards(LISTS, "-l", "y", "-b", 2, "--pad", 0, "-f", format, "--dtype", "int32")
    result = batchcli("split", "out")
    assert result.columns == ["v", "y", "lengths"]
    assert same(result.rows, [[[1, 2, 3], 0, 3], [[4, 0, 0], 1, 1], [[0], 0, 0], [[5], 1, 1]])
    assert batchcli("verify", "out", "--source").code == 0


def test_batches_that_share_a_shard_are_padded_apart_except_in_npz():
    arguments = [LISTS, "-l", "y", "-b", 2, "--pad", 0, "--batches-per-shard", 2]
    assert pq.read_table(shards(*arguments)[0])["v"].to_pylist() == [[1, 2, 3], [4, 0, 0], [0], [5]]
    with np.load(shards(*arguments, "-f", "npz")[0]) as shard:
        assert (shard["features"].shape, shard["lengths"].tolist()) == ((4, 3), [3, 1, 0, 1])


def test_padding_keeps_the_rules_for_non_finite_values():
    table = {"v": [[1.0], [float("inf"), 2.0]]}
    assert "1 NaN or infinite value" in split(table, "--pad", 0).stderr
    with tuned(block_bytes=1):
        split(table, "--pad", 0, "-b", 1, "--non-finite", "error").fails(1, "row 1")


def test_padding_with_no_lists_gets_a_note():
    result = split("a\n1\n", "--pad", 0)
    assert "--pad has no effect" in result.stderr
    assert "lengths" not in result.batches[0]
