import csv
import io
import math

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import batchcli, ids, manifest, shards, split, strict_json

TABLE = "n,x,t\n" + "".join(f'{n},{n}.50,"a,{n}"\n' for n in range(10))
ORDER = ["--shuffle", "--seed", 42, "-b", 4]
SHUFFLED = [[n, n + 0.5, f"a,{n}"] for n in (3, 4, 9, 7, 5, 1, 8, 2, 0, 6)]
READERS = {
    "csv": pd.read_csv,
    "tsv": lambda path: pd.read_csv(path, sep="\t"),
    "jsonl": lambda path: pd.read_json(path, lines=True),
    "parquet": pd.read_parquet,
    "arrow": pd.read_feather,
}


@pytest.mark.parametrize(
    ("format", "compression", "suffix"),
    [
        *[(format, "none", f".{format}") for format in READERS],
        *[("csv", "gzip", ".csv.gz"), ("tsv", "bz2", ".tsv.bz2"), ("jsonl", "xz", ".jsonl.xz")],
        *[("parquet", codec, ".parquet") for codec in ("snappy", "gzip", "zstd", "lz4", "brotli")],
        *[("arrow", codec, ".arrow") for codec in ("zstd", "lz4")],
    ],
)
def test_pandas_reads_each_format(format, compression, suffix):
    paths = shards(TABLE, *ORDER, "-f", format, "--compression", compression)
    assert [path.name for path in paths] == [f"batch-00000{n}{suffix}" for n in range(3)]
    assert pd.concat(map(READERS[format], paths)).values.tolist() == SHUFFLED
    assert batchcli("verify", "out", "--source").code == 0


def test_columnar_compression_is_applied():
    assert (
        pq.read_metadata(shards(TABLE, "-f", "parquet", "--compression", "zstd")[0])
        .row_group(0)
        .column(0)
        .compression
        == "ZSTD"
    )
    sizes = [
        shards("t\n" + "word\n" * 9000, "-b", 9000, "-f", "arrow", "--compression", codec)[0].stat().st_size
        for codec in ("none", "zstd")
    ]
    assert sizes[1] < sizes[0] / 2


def test_a_folder_opens_as_it_is():
    shards(TABLE, *ORDER, "-f", "parquet")
    assert pd.read_parquet("out").values.tolist() == SHUFFLED
    assert [list(row.values()) for row in pq.read_table("out").to_pylist()] == SHUFFLED
    assert list(map(list, duckdb.sql("FROM 'out/*.parquet'").fetchall())) == SHUFFLED
    shards(TABLE, *ORDER, "--compression", "zstd")
    assert list(map(list, duckdb.sql("FROM 'out/*.csv.zst'").fetchall())) == SHUFFLED
    shards(TABLE, *ORDER, "--compression", "gzip")
    assert pyarrow.dataset.dataset("out", format="csv").count_rows() == 10


@pytest.mark.parametrize(
    ("content", "suffix"), [("a,b\n1,2\n", ".csv"), ("a\tb\n1\t2\n", ".tsv"), ({"a": [1]}, ".parquet")]
)
def test_the_default_format_is_the_inputs(content, suffix):
    assert shards(content)[0].suffix == suffix


def test_csv_cells_stay_as_typed_in_the_standard_dialect():
    (shard,) = shards('\ufeff"a",b,c\r\n"1.10",NA,"x"\r\n+2,007,"say ""hi"",\r\nok"\r\n')
    assert shard.read_bytes() == b'a,b,c\n1.10,NA,x\n+2,007,"say ""hi"",\r\nok"\n'


def test_typed_values_in_csv():
    (shard,) = shards(
        {"f": [1.0, -0.0, math.nan, None], "d": pa.array([1, 2, 3, 4], pa.duration("s"))}, "-f", "csv"
    )
    assert shard.read_text() == "f,d\n1.0,PT1S\n-0.0,PT2S\nNaN,PT3S\n,PT4S\n"


def test_a_null_in_a_one_column_shard_is_not_a_blank_line():
    (shard,) = shards({"v": ["a", None, " "]}, "-f", "csv")
    assert shard.read_text() == 'v\na\n""\n" "\n'


def test_losing_the_difference_between_empty_and_null_is_reported():
    assert "1 empty string in 'v'" in split({"v": ["", None], "n": [1, 2]}, "-o", "out", "-f", "csv").stderr


@given(
    st.lists(st.tuples(*[st.text(',\t"\r\n a')] * 2), min_size=1, max_size=5), st.sampled_from(["csv", "tsv"])
)
def test_text_is_quoted_as_the_csv_module_would(rows, format):
    (shard,) = shards({"a": [cells[0] for cells in rows], "b": [cells[1] for cells in rows]}, "-f", format)
    wanted = ""
    for row in [("a", "b"), *rows]:
        line = io.StringIO()
        csv.writer(line, delimiter="\t" if format == "tsv" else ",").writerow(row)
        wanted += line.getvalue().removesuffix("\r\n") + "\n"
    assert shard.read_bytes().decode() == wanted


def test_formulas_are_escaped_only_when_asked_and_only_in_text():
    table = "=name,n\n=1+1,-5\n@a,-6\n'=x,7\nplain,8\n"
    assert shards(table)[0].read_text() == table
    result = split(table, "-o", "safe", "--escape-formulas")
    assert pd.read_csv("safe/batch-000000.csv").to_dict("list") == {
        "'=name": ["'=1+1", "'@a", "''=x", "plain"],
        "n": [-5, -6, 7, 8],
    }
    assert "3 formula-like cells" in result.stderr


def test_jsonl_holds_one_record_a_line():
    (shard,) = shards("x,y\n1,a\n2.5,\n", "-f", "jsonl", "-l", "y")
    assert shard.read_text() == '{"x":1.0,"y":"a"}\n{"x":2.5,"y":null}\n'


@pytest.mark.parametrize("format", READERS)
def test_the_index_column(format):
    frame = pd.concat(map(READERS[format], shards(TABLE, *ORDER, "-f", format, "--index-column", "row")))
    assert frame.values.tolist() == [[row[0], *row] for row in SHUFFLED]


def test_the_index_column_needs_a_name_of_its_own():
    split(TABLE, "-o", "out", "--index-column", "n").fails(2, "already a column 'n'")


def test_a_shard_of_several_batches_is_named_after_its_first():
    paths = shards(ids(11), "-b", 2, "--batches-per-shard", 4, "-f", "jsonl")
    assert [path.name for path in paths] == ["batch-000000.jsonl", "batch-000004.jsonl"]
    assert [strict_json(line)["id"] for line in paths[1].read_text().splitlines()] == [8, 9, 10]
    assert [shard["batch_bounds"] for shard in manifest()["shards"]] == [[0, 2, 4, 6, 8], [0, 2, 3]]


def load(path):
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


@pytest.mark.parametrize("compression", ["none", "deflate"])
def test_npz(compression):
    table = "file,allow_pickle,y\n1,0.5,7\n,1.5,8\n3,true_,9\n".replace("true_", "NA")
    (path,) = shards(table, "-f", "npz", "-l", "y", "--compression", compression)
    shard = load(path)
    np.testing.assert_array_equal(shard["features"], [[1, 0.5], [np.nan, 1.5], [3, np.nan]], strict=True)
    np.testing.assert_array_equal(shard["labels"], np.array([7, 8, 9], np.int64), strict=True)
    assert (shard["indices"].tolist(), shard["columns"].tolist()) == ([0, 1, 2], ["file", "allow_pickle"])
    assert batchcli("verify", "out", "--source").code == 0


def test_npz_types_are_decided_over_all_shards():
    assert [load(path)["features"].dtype for path in shards("a,b\n1,2\n3,\n", "-f", "npz", "-b", 1)] == [
        "f8",
        "f8",
    ]
    assert load(shards(f"a,b\n{2**53 + 1},2\n", "-f", "npz")[0])["features"].tolist() == [[2**53 + 1, 2]]
    assert load(shards({"a": pa.array([0.1], pa.float32())}, "-f", "npz")[0])["features"].dtype == "f4"


def test_npz_text_labels_and_vectors():
    table = {"e": [[1.0, 2.0], None, [5.0, None]], "n": [1, 2, 3], "y": ["猫", "dog", ""]}
    shard = load(shards(table, "-f", "npz", "-l", "y")[0])
    np.testing.assert_array_equal(shard["features"], [[1, 2, 1], [np.nan, np.nan, 2], [5, np.nan, 3]])
    assert (shard["labels"].tolist(), shard["columns"].tolist()) == (["猫", "dog", ""], ["e[0]", "e[1]", "n"])


def test_npz_with_labels_alone():
    shard = load(shards("y,z\n1,2\n", "-f", "npz", "-l", "y,z")[0])
    assert (shard["features"].shape, shard["labels"].tolist()) == ((1, 0), [[1, 2]])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("v,y\nword,1\n", "column 'v' has text"),
        (f"v,f,y\n1,0.5,1\n{2**53 + 1},0.5,1\n", f"column 'v', row 1: {2**53 + 1} would be rounded"),
        (f"v,y\n{2**63 - 1},1\n,1\n", "would be rounded"),
        ({"v": [[1], [1, 2]], "y": [1, 2]}, "lists of different lengths"),
        ({"v": [1], "y": ["a\0"]}, "ends in NUL"),
        ({"v": [1, 2], "y": ["a", None]}, "row 1"),
    ],
)
def test_npz_refuses_what_it_cannot_hold(table, message, tmp_path):
    split(table, "-o", "out", "-f", "npz", "-l", "y").fails(1, message, "--format parquet")
    assert not (tmp_path / "out").exists()


def test_snappy_is_skipped_only_where_it_finds_nothing():
    table = {
        "noise": np.random.default_rng(0).random(2000),
        "steps": np.arange(2000) // 100 / 2,
        "l": [[1.5]] * 2000,
    }
    (shard,) = shards(table, "-b", 2000)
    group = pq.read_metadata(shard).row_group(0)
    assert [group.column(at).compression for at in range(3)] == ["UNCOMPRESSED", "SNAPPY", "SNAPPY"]
    assert pq.read_table(shard).equals(pq.read_table("data.parquet"))
