import shutil
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.arrow_samples import SAMPLES
from tests.support import batchcli, manifest, same, save, shards, split


def together(*contents, arguments=()):
    names = [
        save(content, f"{nth}.{'csv' if isinstance(content, str) else 'parquet'}")
        for nth, content in enumerate(contents)
    ]
    return batchcli("split", *names, *arguments)


def test_files_are_matched_by_name_and_numbered_on():
    result = together("a,b\n1,x\n", "b;a\ny;2\n", "a,b\n", {"b": ["z"], "a": [3]})
    assert (result.columns, result.rows) == (["a", "b"], [[1, "x"], [2, "y"], [3, "z"]])
    assert result.flat("indices") == [0, 1, 2]


@pytest.mark.parametrize("argument", ["parts", "parts/*.csv", "**/part-*.csv"])
def test_folders_and_globs_are_in_natural_order(argument):
    for n in (10, 9, 1, 100):
        save(f"n\n{n}\n", f"parts/part-{n}.csv")
    for name in ("_SUCCESS", ".hidden.csv", "README.md"):
        save("not data", f"parts/{name}")
    result = batchcli("split", argument)
    assert result.rows == [[1], [9], [10], [100]]
    assert ("skipping 1 file with no table: 'README.md'" in result.stderr) == (argument == "parts")


def test_a_name_that_looks_like_a_pattern():
    assert split("a\n1\n", name="data[1].csv").rows == [[1]]
    batchcli("split", "*.parquet").fails(1, "*.parquet", "no file")
    Path("empty").mkdir()
    batchcli("split", "empty").fails(1, "holds no table")


def test_a_file_typed_twice_gets_a_warning():
    result = batchcli("split", save("a\n1\n"), "data.csv", "-q")
    assert result.rows == [[1], [1]]
    assert "more than once" in result.stderr


def test_a_file_that_is_reached_twice_by_accident_is_refused():
    batchcli("split", save("a\n1\n", "d/a.csv"), "d/*.csv").fails(1, "both d/a.csv and d/*.csv", "doubled")
    Path("d/latest.csv").symlink_to("a.csv")
    batchcli("split", "d").fails(1, "d/latest.csv", "the same file as d/a.csv")


def test_a_guess_that_many_files_share_is_said_once():
    result = together(*["a;b\n1;2\n"] * 3)
    assert result.stderr.splitlines() == [
        "batchcli: 0.csv and 2 other files: reading cells as separated by semicolons; --delimiter changes that"
    ]


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ("v\n1\n", "v\n2.5\n", [1.0, 2.5]),
        ("v\n1.50\n", "v\n007\n", ["1.50", "007"]),
        ("v\nNA\n", "v\n2\n", [None, 2]),
        ("v\n1\n", {"v": pa.array([0.5], pa.float32())}, [1.0, 0.5]),
        ("v\n1\n", {"v": ["a"]}, ["1", "a"]),
        ("v\nNA\n", {"v": pa.array([0], pa.date32())}, [None, "1970-01-01"]),
        ({"v": pa.array([-1], pa.int8())}, {"v": pa.array([2**32 - 1], pa.uint32())}, [-1, 2**32 - 1]),
        ({"v": [None]}, {"v": [[1]]}, [None, [1]]),
        ({"v": [[1]]}, {"v": [[0.5]]}, [[1.0], [0.5]]),
        ({"v": [{"a": 1, "b": 2}]}, {"v": [{"b": 3, "a": 4}]}, [{"a": 1, "b": 2}, {"a": 4, "b": 3}]),
        ({"v": pa.array(["a"]).dictionary_encode()}, {"v": pa.array(["b"]).dictionary_encode()}, ["a", "b"]),
        ({"v": pa.array(["a"]).dictionary_encode()}, {"v": pa.array(["b"], pa.large_string())}, ["a", "b"]),
        ({"v": [Decimal("1.5")]}, {"v": [Decimal("10.25")]}, [1.5, 10.25]),
    ],
)
def test_types_widen_without_loss(first, second, values):
    assert same(together(first, second).rows, [[value] for value in values])
    assert together(first, second, arguments=["-o", "out", "-f", "parquet"]).code == 0
    assert same(batchcli("split", "out").rows, [[value] for value in values])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"v": [1]}, {"v": ["a"]}),
        ({"v": [1]}, {"v": [True]}),
        ({"v": [0.5]}, {"v": [2**53 + 1]}),
        ({"v": [-1]}, {"v": pa.array([2**63], pa.uint64())}),
        ({"v": pa.array([0], pa.timestamp("ms"))}, {"v": pa.array([0], pa.timestamp("ms", "UTC"))}),
        ({"v": [0.5]}, f"v\n{2**53 + 1}\n"),
        ({"v": [1]}, "v\nword\n"),
    ],
)
def test_types_that_do_not_widen_are_refused(first, second):
    together(first, second).fails(1, "error: 1.", "column 'v'")


def test_differing_columns_name_the_file():
    together("a,b\n1,2\n", "a,c\n1,2\n").fails(1, "1.csv", "lacks 'b' and adds 'c'")


def test_hive_partitions():
    table = pa.table({"x": [1, 2, 3], "year": [2024, 999, 2024], "city": ["São Paulo/SP", "007", None]})
    pq.write_to_dataset(table, "lake", partition_cols=["year", "city"])
    for argument in ("lake", "lake/*/*/*.parquet"):
        result = batchcli("split", argument, "--orient", "records")
        assert sorted(result.rows, key=lambda row: row["x"]) == table.to_pylist()
    assert batchcli("split", "lake", "--features", "year").rows == [[999], [2024], [2024]]
    assert batchcli("split", "lake", "-o", "out").code == batchcli("verify", "out", "--source").code == 0
    assert len(manifest()["inputs"]) == 3


@pytest.mark.parametrize("format", ["csv", "tsv", "jsonl", "parquet", "arrow"])
def test_a_shard_folder_reads_back_with_every_type(format):
    columns = {
        name: array for name, (array, _) in SAMPLES.items() if name not in ("large_string", "binary_view")
    }
    shards(columns, "-b", 2, "-f", format, "--escape-formulas")
    assert batchcli("split", "out").stdout == batchcli("split", "data.parquet").stdout != b""
    batchcli("split", "out", "-o", "again", "-f", "parquet")
    assert pq.read_schema("again/batch-000000.parquet").types == pq.read_schema("data.parquet").types


@pytest.mark.parametrize("format", ["csv", "jsonl", "npz"])
def test_a_shard_folder_keeps_types_that_one_shard_would_not_show(format):
    content = "code,f,n,gap\n1,2, 5,\n2,NaN,,\n007,0.5,+7,\n"
    shards(
        content, "-b", 1, "-f", format, "-l", "code", "--compression", "none" if format == "npz" else "gzip"
    )
    assert same(batchcli("split", "out").rows, batchcli("split", "data.csv").rows)


def test_a_shard_folder_keeps_rows_of_nulls_nans_and_escaped_formulas():
    table = {"t": ["=1", "'=2", None], "f": [float("nan"), 1.0, None]}
    shards(table, "-f", "csv", "--escape-formulas")
    assert batchcli("split", "out", "--non-finite", "string").rows == [
        ["=1", "NaN"],
        ["'=2", 1.0],
        [None, None],
    ]


def test_npz_shards_give_their_vectors_back():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(
        pd.Series(range(12)).to_numpy().reshape(2, 2, 3).transpose(0, 2, 1)
    )
    shards({"e": [[1.0, 2.0], [3.0, 4.0]], "t": tensors, "y": [[1], [0]]}, "-f", "npz", "-l", "y")
    assert batchcli("split", "out").rows == batchcli("split", "data.parquet").rows
    assert batchcli("split", "out").rows[0][1] == [[0, 3], [1, 4], [2, 5]]


def test_a_damaged_shard_folder_is_refused():
    first, second = shards("a\n1\n2\n", "-b", 1)
    shutil.copy(first, second)
    batchcli("split", "out").fails(1, second.name, "differs")
    second.unlink()
    batchcli("split", "out").fails(1, second.name)


def test_a_shard_folder_of_several_epochs_gets_a_note_and_is_never_overwritten_by_itself():
    shards("a\n1\n", "--epochs", 2)
    assert "2 epochs" in batchcli("split", "out").stderr
    batchcli("split", "out", "-o", "out", "--overwrite").fails(1, "is an input")


def test_partitions_do_not_depend_on_how_the_files_are_named():
    for year in (2020, 2021):
        save("x\n1\n", f"h/year={year}/month=1/p.csv")
    for arguments in (["h/*"], ["h/year=2020", "h/year=2021"], ["h/year=2020/*/*.csv"]):
        assert batchcli("split", *arguments).columns == ["x", "year", "month"]
    assert batchcli("split", "h/year=2020").columns == ["x", "month"]


def test_an_empty_last_column_in_one_part():
    assert together("1,2,\n3,4,\n", "1,2,5\n").rows == [[1, 2, None], [3, 4, None], [1, 2, 5]]
    assert together("a,b,\n1,2,\n", "a,b\n3,4\n").rows == [[1, 2], [3, 4]]


def test_files_that_disagree_on_the_decimal_mark():
    together("a;b\n1,5;x\n", "a;b\n1.234;x\n").fails(1, "--decimal")
    assert together("a;b\n1,5;x\n", "a,b\n2.5,x\n").rows == [[1.5, "x"], [2.5, "x"]]
