"""--num-batches, --max-bytes and --partition-by."""

import json
import os
import random
import unicodedata
from collections import Counter
from datetime import date
from glob import glob
from pathlib import Path
from urllib.parse import unquote

import duckdb
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from batchcli import ShardDataset
from tests.support import CODECS, Trickle, batchcli, ids, save, shards, snapshot, split, tuned

TABLE = "id,kind,user\n" + "".join(f"{n},{'abc'[n % 7 % 3]},{n % 7}\n" for n in range(103))
SHUFFLE = "--shuffle", "--seed", 1


@pytest.mark.parametrize("more", ["", "--shuffle", "--shuffle --length id", "--shuffle --stratify kind"])
def test_num_batches(more):
    result = split(TABLE, "--num-batches", 10, "--epochs", 2, *more.split())
    assert result.each("size") == ([11] * 3 + [10] * 7) * 2
    assert sorted(result.flat("indices")) == sorted([*range(103)] * 2)
    if "kind" in more:
        counts = [Counter(row[1] for row in it)["a"] for it in result.each("features")]
        assert max(counts) - min(counts) == 1


def test_num_batches_keeps_the_order_and_counts_in_each_split():
    assert split(TABLE, "--num-batches", 4, *SHUFFLE).flat("indices") == split(TABLE, *SHUFFLE).flat(
        "indices"
    )
    assert split(TABLE, "--num-batches", 2, "--splits", "a=100,b=3").each("size") == [50, 50, 2, 1]
    split(TABLE, "--num-batches", 4, "--splits", "a=100,b=3").fails(
        1, "3 rows can't make --num-batches 4", "split b"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--num-batches 2 -b 3", "conflicts with --batch-size"),
        ("--num-batches 2 --group user", "whole groups"),
        ("--num-batches 3 --world-size 2", "does not divide"),
        ("--num-batches 2 --stream", "needs the whole input"),
        ("--max-bytes lots", "such as 512MB"),
        ("--max-bytes 0", "at least 1"),
        ("--max-bytes 1kB --drop-last", "no size is the full one"),
        ("--max-bytes 1kB --pad 0", "depends on its batch"),
        ("--max-bytes 1kB -o out --batches-per-shard 2", "larger files"),
        ("--partition-by kind --stratify user", "class mix"),
        ("--partition-by knd", "did you mean 'kind'"),
    ],
)
def test_what_makes_no_sense(arguments, words):
    split(TABLE, *arguments.split()).fails(2, words)


def requests():
    random.seed(0)
    texts = ("".join(random.choices('ab"é', k=random.randint(90, 110))) for _ in range(1000))
    return "".join(json.dumps({"id": n, "text": it, "y": n % 2}) + "\n" for n, it in enumerate(texts))


@pytest.mark.parametrize(
    "output", ["-f jsonl", "-f csv", "-f tsv --index-column row", "--verbatim", "-f csv --stream"]
)
def test_no_file_is_over_the_cap_and_none_could_take_the_next_row(output):
    name, header = save(requests(), "r.jsonl"), int("sv" in output)
    assert batchcli("split", name, "--max-bytes", "10kB", "-O", "p/{batch}", *output.split()).code == 0
    files = [it.read_bytes().splitlines(keepends=True) for it in sorted(Path("p").glob("0*"))]
    whole = batchcli("split", name, "-O", "-", *output.split()).stdout.splitlines(keepends=True)
    assert [row for it in files for row in it[header:]] == whole[header:]
    sizes = [sum(map(len, it)) for it in files]
    assert max(sizes) <= 10_000
    assert all(size + len(later[header]) > 10_000 for size, later in zip(sizes, files[1:], strict=False))


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize(
    "more",
    [
        "",
        "--orient records -l y --shuffle --seed 0 --epochs 11",
        "--orient columns --splits train=.9,test=.1 --seed 0",
        "--length y --max-tokens 99 --budget padded",
        "--stream",
    ],
)
def test_a_json_line_is_filled_to_the_byte(more, fast_paths):
    """A cap of just the longest line changes nothing, and one byte less does."""
    content = "id,t,y\n" + "".join(f'{n},{"é" * (n % 5)}x"",{n % 2}\n' for n in range(250))
    with tuned(fast_paths=fast_paths):
        first = split(content, "--max-bytes", 390, *more.split()).stdout
        longest = max(map(len, first.splitlines(keepends=True)))
        assert 380 < longest <= 390
        assert split(content, "--max-bytes", longest, *more.split()).stdout == first
        tighter = split(content, "--max-bytes", longest - 1, *more.split()).stdout
    assert max(map(len, tighter.splitlines(keepends=True))) < longest


@pytest.mark.parametrize(
    "more", ["--world-size 12", "--length id --shuffle", "--group user", "--partition-by kind", "-b 3"]
)
def test_the_cap_holds_beside_other_options(more):
    result = split(TABLE, "--max-bytes", 400, *more.split())
    assert max(map(len, result.stdout.splitlines(keepends=True))) <= 400
    assert sorted(result.flat("indices")) == list(range(103))


def test_a_stream_is_cut_alike_however_it_arrives():
    pipe = Trickle(it.encode() for it in TABLE.splitlines(keepends=True))
    assert (
        batchcli("split", "-", "--stream", "--max-bytes", 200, stdin=pipe).stdout
        == split(TABLE, "--max-bytes", 200).stdout
    )


def test_binary_formats_count_arrows_bytes():
    files = shards(ids(25), "--max-bytes", 80, "-f", "parquet")
    assert [pq.read_table(it).num_rows for it in files] == [10, 10, 5]
    assert batchcli("verify", "out", "--source").code == 0


def test_a_row_that_alone_is_too_big():
    content, call = "t\nab\nabcdefghi\ncd\nef\n", ["--max-bytes", 8, "--header"]
    split(content, *call, "-o", "out").fails(1, "row 1 alone takes 12 bytes", "--oversize")
    assert [it.read_text() for it in shards(content, *call, "--oversize", "drop")] == [
        "t\nab\ncd\n",
        "t\nef\n",
    ]
    assert len(shards(content, *call, "--oversize", "alone")) == 3


@pytest.mark.parametrize(
    "more",
    [
        "",
        "-b 8 --shuffle",
        "-b 8 --world-size 4",
        "-b 30 --group user",
        "-b 8 --length id --shuffle",
        "--length id --max-tokens 300",
    ],
)
def test_no_batch_mixes_two_values(more):
    result = split(TABLE, "--partition-by", "kind", *more.split())
    assert all(len({row[1] for row in it}) == 1 for it in result.each("features"))
    assert sorted(result.flat("indices")) == list(range(103))
    assert more or result.each("size") == [44, 30, 29]


def test_each_partition_drops_its_own_short_batch():
    assert split(TABLE, "--partition-by", "kind", "-b", 20, "--drop-last").each("size") == [20] * 4
    split(TABLE, "--partition-by", "user", "--group", "kind").fails(1, "group 'a' has several values")


@pytest.mark.parametrize("format", CODECS)
def test_a_partitioned_folder_replays_loads_and_resumes(format):
    call = (
        "-l",
        "kind",
        "--encode-labels",
        "--partition-by",
        "kind,user",
        "-b",
        4,
        "--world-size",
        2,
        *SHUFFLE,
    )
    wanted = split(TABLE, *call)
    output = "-o", "out", "-f", format, "--batches-per-shard", 3, "--index-column", "row"
    with tuned(chunk_bytes=200, spill_bytes=1000):
        assert split(TABLE, *call, *output).code == 0
    assert batchcli("cat", "out").stdout == wanted.stdout
    assert batchcli("verify", "out", "--source").code == batchcli("inspect", "out").code == 0
    assert "already finished" in split(TABLE, *call, *output, "--resume").stderr
    assert split(TABLE, *call, *output, "--overwrite").code == 0
    assert sorted(batchcli("split", "out", "--features", "id,user").rows) == sorted(wanted.rows)
    assert batchcli("split", "out/rank-000/kind=1/user=4", "--features", "user").rows[0] == [4]
    features, labels = ShardDataset("out", rank=0)[0]
    assert (features.tolist(), labels.tolist()) == (
        wanted.batches[0]["features"],
        wanted.batches[0]["labels"],
    )


VALUES = [
    "..",
    ".",
    "a/b",
    "../../up",
    "C:\\x",
    "CON",
    None,
    "A",
    "a",
    "x=1",
    "5%41",
    " s ",
    "né",
    "-rf",
    "NULL",
    "*?\n",
    "_h",
    "a,b",
]


def test_any_text_stays_inside_and_reads_back():
    table = {"k": VALUES * 2, "n": list(range(2 * len(VALUES)))}
    assert split(table, "--partition-by", "k", "-o", "in/out").code == 0
    assert sorted(os.listdir()) == ["data.parquet", "in"]
    folders = [it for it in os.listdir("in/out") if it != ".manifest.json"]
    assert len({it.lower().rstrip(". ") for it in folders}) == len(VALUES)
    assert ds.dataset("in/out", partitioning="hive").to_table().sort_by("n")["k"].to_pylist() == table["k"]
    assert [it for (it,) in duckdb.sql("SELECT k FROM 'in/out/*/*.parquet' ORDER BY n").fetchall()] == table[
        "k"
    ]
    assert (
        sorted(batchcli("split", "in/out").rows, key=lambda it: it[1])
        == batchcli("split", "data.parquet").rows
    )

    assert split(table, "--partition-by", "k", "-O", "files/{partition}.parquet").code == 0
    names = glob("*", root_dir="files")
    assert len(set(map(str.lower, names))) == len(VALUES)
    for name in names:
        (value,) = set(pq.ParquetFile(f"files/{name}").read()["k"].to_pylist())
        assert unquote(name) == f"{value or '__HIVE_DEFAULT_PARTITION__'}.parquet"
        assert not name.startswith((".", "_", "-", "CON"))
    assert (
        sorted(batchcli("split", "files").rows, key=lambda it: it[1])
        == batchcli("split", "data.parquet").rows
    )
    assert ds.dataset("files").count_rows() == len(table["k"])


def test_a_null_after_a_columns_name_is_hives():
    options = "--partition-by", "k", "--exclude", "k", "-O", "out/k={partition}/rows.parquet"
    assert split("n,k\n0,a\n1,\n", *options).code == 0
    assert sorted(glob("*", root_dir="out")) == ["k=__HIVE_DEFAULT_PARTITION__", "k=a"]
    assert ds.dataset("out", partitioning="hive").to_table().sort_by("n")["k"].to_pylist() == ["a", None]


@pytest.mark.parametrize("output", ["-o out", "-O out/{partition}.csv"])
@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["a", ""], "missing value"),
        (["a", "x" * 300], "255 bytes"),
    ],
)
def test_what_cannot_be_a_name_is_refused_first(values, words, output):
    split({"k": values, "n": [1, 2]}, "--partition-by", "k", *output.split()).fails(1, words)
    assert list(snapshot()) == ["data.parquet"]


def test_the_way_out_for_an_empty_value_works():
    table = {"k": ["a", "", None], "n": [1, 2, 3]}
    split(table, "--partition-by", "k", "-o", "out").fails(1, "-O '{batch}.parquet'")
    assert split(table, "--partition-by", "k", "-O", "{batch}.parquet").code == 0
    assert duckdb.sql("SELECT k FROM '0*.parquet' ORDER BY n").fetchall() == [("a",), ("",), (None,)]


@pytest.mark.parametrize("output", ["-o out", "--exclude k -O out/k={partition}/r.parquet"])
@pytest.mark.parametrize(
    "values",
    [
        ["Москва", "МОСКВА", "москва", "É", "é", "e\u0301", "ß", "ss", "q\u0323\u0307", "q\u0307\u0323"],
        [-1, 0, 5, None],
        ["NULL", "_x", ".x", "-x", "CON", None],
    ],
)
def test_duckdb_and_pyarrow_read_the_values_from_the_names(values, output):
    rows = list(zip(values, range(len(values)), strict=True))
    assert split({"k": values, "n": range(len(values))}, "--partition-by", "k", *output.split()).code == 0
    names = [path.name for path in Path("out").glob("k=*")]
    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(values)
    assert duckdb.sql("SELECT k, n FROM 'out/*/*.parquet' ORDER BY n").fetchall() == rows
    assert ds.dataset("out", partitioning="hive").to_table().sort_by("n")["k"].to_pylist() == values


def test_each_partition_field_is_spelled_for_its_place():
    assert (
        split({"n": [-1], "v": [1]}, "--partition-by", "n", "-O", "n={partition}/{partition}.csv").code == 0
    )
    assert Path("n=-1/%2D1.csv").exists()


def test_typed_values_and_padding_come_back():
    table = {"day": [date(2024, 1, 2), None], "x": [0.5, 1.0], "ok": [True, False], "v": [[1], [2, 3]]}
    call = "--partition-by", "day,x,ok", "--pad", 0
    assert shards(table, *call)[0].parent.as_posix() == "out/day=2024-01-02/x=0.5/ok=true"
    assert batchcli("cat", "out").rows == split(table, *call).rows
    split(table, "--partition-by", "v").fails(2, "holds list")
    split({"k": [1]}, "--partition-by", "k", "-o", "none").fails(1, "no column")


def test_many_partitions_beyond_memory():
    content = "k,n\n" + "".join(f"{n % 300},{n}\n" for n in range(900))
    with tuned(chunk_bytes=1000, spill_bytes=4000):
        assert split(content, "--partition-by", "k", "-O", "p/{partition}.csv").code == 0
    assert len(list(Path("p").glob("*.csv"))) == 300
    assert Path("p/7.csv").read_text() == "k,n\n7,7\n7,307\n7,607\n"
