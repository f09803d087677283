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
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from batchcli import ShardDataset
from tests.arrow_samples import SAMPLES
from tests.support import CODECS, Trickle, batchcli, ids, save, shards, snapshot, split, tuned

TABLE = "id,kind,user\n" + "".join(f"{n},{'abc'[n % 7 % 3]},{n % 7}\n" for n in range(103))
SHUFFLE = "--shuffle", "--seed", 1


@pytest.mark.parametrize("more", ["", "--shuffle", "--shuffle --length id", "--shuffle --stratify kind"])
def test_num_batches(more):
    result = split(TABLE, "--num-batches", 10, "--epochs", 2, *more.split())
    assert result.each("size") == ([11] * 3 + [10] * 7) * 2
    assert sorted(result.flat("indices")) == sorted([*range(103)] * 2)
    if "kind" in more:
        counts = [Counter(row[1] for row in batch)["a"] for batch in result.each("features")]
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
        ("--max-bytes 1kB --drop-last", "no fixed size"),
        ("--max-bytes 1kB --pad 0", "depends on its batch"),
        ("--max-bytes 1kB -o out --batches-per-shard 2", "larger files"),
        ("--max-bytes 1kB --stratify user", "class mix"),
        ("--partition-by knd", "did you mean 'kind'"),
    ],
)
def test_what_makes_no_sense(arguments, words):
    split(TABLE, *arguments.split()).fails(2, words)


def requests():
    random.seed(0)
    texts = ("".join(random.choices('ab"é', k=random.randint(90, 110))) for _ in range(1000))
    return "".join(json.dumps({"id": n, "text": text, "y": n % 2}) + "\n" for n, text in enumerate(texts))


@pytest.mark.parametrize(
    "output", ["-f jsonl", "-f csv", "-f tsv --index-column row", "--verbatim", "-f csv --stream"]
)
def test_no_file_is_over_the_cap_and_none_could_take_the_next_row(output):
    name, header = save(requests(), "r.jsonl"), int("sv" in output)
    assert batchcli("split", name, "--max-bytes", "10kB", "-O", "p/{batch}", *output.split()).code == 0
    files = [path.read_bytes().splitlines(keepends=True) for path in sorted(Path("p").glob("0*"))]
    whole = batchcli("split", name, "-O", "-", *output.split()).stdout.splitlines(keepends=True)
    assert [row for lines in files for row in lines[header:]] == whole[header:]
    sizes = [sum(map(len, lines)) for lines in files]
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
    pipe = Trickle(line.encode() for line in TABLE.splitlines(keepends=True))
    assert (
        batchcli("split", "-", "--stream", "--max-bytes", 200, stdin=pipe).stdout
        == split(TABLE, "--max-bytes", 200).stdout
    )


def noise(rows):
    """Columns that no codec can shrink, and that a dictionary only makes larger."""
    rng = np.random.default_rng(0)
    return {
        "floats": pa.array(rng.integers(0, 2**62, rows).view(np.float64)),
        "integers": pa.array(np.append([0, 0], rng.integers(-(2**63), 2**63, rows - 2))),
        "small": pa.array(rng.integers(-128, 128, rows, np.int8), mask=rng.random(rows) < 0.5),
        "flags": pa.array(rng.random(rows) < 0.5, mask=rng.random(rows) < 0.1),
        "bytes": pa.array([rng.bytes(3000 if row % 500 == 0 else row % 9) for row in range(rows)]),
        "lists": pa.array(
            [rng.integers(0, 2**31, row % 5).tolist() for row in range(rows)], pa.list_(pa.int32())
        ),
        "categories": pa.array(rng.integers(0, 100, rows).astype(str)).dictionary_encode(),
    }


def file_sizes(folder):
    return [path.stat().st_size for path in Path(folder).glob("[!.]*")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "output",
    [
        "parquet",
        "parquet --compression none",
        "parquet --compression gzip",
        "arrow",
        "arrow --compression lz4",
    ],
)
def test_no_typed_file_is_over_the_cap(output):
    columns = noise(20_000)
    for name in [*columns, ",".join(columns)]:
        result = split(columns, "--features", name, "--max-bytes", "20kB", "-o", name, "-f", *output.split())
        assert result.code == 0, result.stderr
        assert max(file_sizes(name)) <= 20_000
    assert max(file_sizes("floats")) > 17_000
    assert batchcli("verify", name, "--source").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_every_type_stays_under_the_cap(format):
    for name, (array, _) in SAMPLES.items():
        with pa.ipc.new_file("in.arrow", pa.schema([("c", array.type)])) as file:
            file.write_table(pa.table({"c": pa.concat_arrays([array] * 300)}))
        if batchcli("split", "in.arrow", "-O", f"{name}.{format}").code == 0:
            result = batchcli("split", "in.arrow", "--max-bytes", 6000, "-O", f"{name}/{{batch}}.{format}")
            assert result.code == 0, (name, result.stderr)
            assert max(file_sizes(name)) <= 6000


@pytest.mark.parametrize("more", ["", "-l word", "-l word --compression deflate", "-l x"])
def test_no_npz_file_is_over_the_cap(more):
    table = {
        "x": noise(2000)["floats"],
        "y": [1] * 2000,
        "word": ["é" * (row % 9 + 1) for row in range(2000)],
    }
    features = "y" if "-l x" in more else "x,y"
    assert (
        split(table, "--features", features, "--max-bytes", "10kB", "-O", "o/{batch}.npz", *more.split()).code
        == 0
    )
    assert max(file_sizes("o")) <= 10_000
    assert sum(len(np.load(path)["indices"]) for path in glob("o/*.npz")) == 2000


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
@pytest.mark.parametrize("cap", [200, 1000, 17_000])
def test_compression_does_not_take_text_over_the_cap(suffix, cap):
    random.seed(0)
    letters = [chr(code) for code in [*range(48, 127)] * 8 + [*range(0xC0, 0x700)]]
    lines = "".join("".join(random.choices(letters, k=8)) + "\n" for _ in range(cap // 4))
    result = split(lines, "--input-format", "lines", "--max-bytes", cap, "-O", f"o/{{batch}}.txt.{suffix}")
    assert result.code == 0, result.stderr
    assert max(file_sizes("o")) <= cap


@pytest.mark.parametrize("more", [[], ["--stream"]])
def test_a_commands_parquet_batch_is_under_the_cap(more):
    call = "run", save(requests(), "r.jsonl"), "--max-bytes", "20kB", "--batch-format", "parquet", *more
    sizes = list(map(int, batchcli(*call, "--", "wc", "-c").stdout.split()))
    assert len(sizes) > 5
    assert max(sizes) <= 20_000


def test_a_cap_below_the_headers_is_refused_rather_than_dropping_every_row():
    split(ids(3), "--max-bytes", 80, "--oversize", "drop", "-O", "{batch}.parquet").fails(
        1, "no room for a row"
    )


def test_a_file_whose_size_was_not_foreseen_is_refused(monkeypatch):
    monkeypatch.setattr("batchcli.formats.typed.shards.TypedEncoder.most_overhead", lambda self, cap: 0)
    split(ids(25), "--max-bytes", 80, "-O", "o/{batch}.parquet").fails(
        1, "would be larger than --max-bytes 80"
    )
    assert not os.path.exists("o")


def test_a_row_that_alone_is_too_big():
    content, call = "t\nab\nabcdefghi\ncd\nef\n", ["--max-bytes", 8, "--header"]
    split(content, *call, "-o", "out").fails(1, "row 1 alone takes 12 bytes", "--oversize")
    assert [path.read_text() for path in shards(content, *call, "--oversize", "drop")] == [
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
    assert all(len({row[1] for row in batch}) == 1 for batch in result.each("features"))
    assert sorted(result.flat("indices")) == list(range(103))
    assert more or result.each("size") == [44, 30, 29]


def test_each_partition_drops_its_own_short_batch():
    assert split(TABLE, "--partition-by", "kind", "-b", 20, "--drop-last").each("size") == [20] * 4
    split(TABLE, "--partition-by", "user", "--group", "kind").fails(1, "group 'a' has several values")


@pytest.mark.slow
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
    folders = [entry for entry in os.listdir("in/out") if entry != ".manifest.json"]
    assert len({folder.lower().rstrip(". ") for folder in folders}) == len(VALUES)
    assert ds.dataset("in/out", partitioning="hive").to_table().sort_by("n")["k"].to_pylist() == table["k"]
    assert [
        key for (key,) in duckdb.sql("SELECT k FROM 'in/out/*/*.parquet' ORDER BY n").fetchall()
    ] == table["k"]
    assert (
        sorted(batchcli("split", "in/out").rows, key=lambda row: row[1])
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
        sorted(batchcli("split", "files").rows, key=lambda row: row[1])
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
    pytest.importorskip("duckdb", "2.0", "older releases read these numbered folders as text")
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
