import csv
import datetime as dt
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.arrow_samples import SAMPLES
from tests.support import batchcli, same, save, shards, split, strict_json, tuned

ORDER = ["--shuffle", "--seed", 3, "-b", 2]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_type_as_json(name):
    array, written = SAMPLES[name]
    lines = split({"v": array}, *ORDER).stdout.decode().splitlines()
    batches = [strict_json(line, parse_float=Decimal) for line in lines]
    found = {
        row: value
        for batch in batches
        for row, (value,) in zip(batch["indices"], batch["features"], strict=True)
    }
    assert same([found[row] for row in range(3)], written)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_type_as_csv(name):
    array, written = SAMPLES[name]
    (shard,) = shards({"v": array}, "-f", "csv")
    with shard.open(newline="", encoding="utf-8") as file:
        cells = [cell for (cell,) in csv.reader(file)][1:]
    for cell, value in zip(cells, written, strict=True):
        is_text = value is None or isinstance(value, str)
        assert cell == (value or "") if is_text else same(strict_json(cell, parse_float=Decimal), value)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_every_type_is_kept_in_columnar_shards(format):
    paths = shards(
        {name: array for name, (array, _) in SAMPLES.items()}, *ORDER, "-f", format, "--index-column", "i"
    )
    source = pq.read_table("data.parquet")
    tables = [
        pq.read_table(path) if format == "parquet" else pa.ipc.open_file(path).read_all() for path in paths
    ]
    rows = {
        table["i"][at].as_py(): table.drop_columns("i")[at : at + 1]
        for table in tables
        for at in range(len(table))
    }
    assert sorted(rows) == [0, 1, 2]
    for number, row in rows.items():
        assert row.schema == source.schema
        for name in source.column_names:
            found, wanted = row[name], source[name][number : number + 1]
            assert (
                found.to_pylist() == wanted.to_pylist() if "dictionary" in name else found.equals(wanted)
            ), name
    assert batchcli("verify", "out", "--source").code == 0


def test_parquet_on_stdin():
    assert batchcli("split", "-", stdin=Path(save({"a": [1, 2]})).read_bytes()).rows == [[1], [2]]


def test_selection_of_nested_dotted_and_repeated_names():
    table = pa.table([[{"b": 1, "c": [2]}], [3], [4], [5]], ["a", "a.b", "n", "n"])
    assert split(table, "--features", "n_1,a.b").rows == [[5, 3]]
    assert split(table, "--features", "n,a").rows == [[4, {"b": 1, "c": [2]}]]


def test_categories_keep_their_order_and_codes_in_every_shard():
    sizes = pd.Categorical(["large", "small", "large", None], ["small", "medium", "large"], ordered=True)
    pd.DataFrame({"size": sizes}).to_parquet("data.parquet")
    assert batchcli("split", "data.parquet", "-b", 1, "-o", "out").code == 0
    assert pd.read_parquet("out/batch-000000.parquet")["size"].cat.codes.tolist() == [2]
    pd.testing.assert_extension_array_equal(pd.read_parquet("out")["size"].array, sizes)


def test_differing_dictionaries_do_not_overflow_their_index():
    type = pa.dictionary(pa.int8(), pa.string())
    groups = [[f"{group}-{n}" for n in range(100)] for group in "ab"]
    with pq.ParquetWriter("data.parquet", pa.schema({"v": type})) as writer:
        for words in groups:
            writer.write_table(pa.table({"v": pa.array(words, type)}))
    assert batchcli("split", "data.parquet", "-b", 200, "-o", "out", "-f", "arrow").code == 0
    assert pa.ipc.open_file("out/batch-000000.arrow").read_all()["v"].to_pylist() == groups[0] + groups[1]


def test_a_small_shard_does_not_carry_a_large_dictionary():
    words = pa.array([f"word number {n:020d}" for n in range(20_000)]).dictionary_encode()
    first = shards({"v": words}, "-b", 200, "-f", "arrow")[0]
    assert first.stat().st_size < 20_000


@pytest.mark.parametrize(
    ("index", "name"),
    [
        (pd.RangeIndex(100, 110, 2), "__index_level_0__"),
        (pd.RangeIndex(5, name="user"), "user"),
        (pd.Index([7, 3, 9, 1, 4]), "__index_level_0__"),
    ],
)
def test_a_pandas_index_stays_with_its_rows(index, name):
    pd.DataFrame({"x": list(index)}, index).to_parquet("data.parquet")
    with tuned(chunk_bytes=8):
        result = batchcli("split", "data.parquet", *ORDER, "-o", "out")
    frame = pd.read_parquet("out")
    assert frame[name].tolist() == frame["x"].tolist() != list(index)
    assert "index that pandas saved" in result.stderr


def test_the_default_pandas_index_is_no_column():
    pd.DataFrame({"x": [1, 2]}).to_parquet("data.parquet")
    assert batchcli("split", "data.parquet").columns == ["x"]


def test_other_metadata_is_kept():
    table = pa.table({"x": [1]}, metadata={"licence": "CC0"})
    assert pq.read_schema(shards(table)[0]).metadata == {b"licence": b"CC0"}


@pytest.mark.parametrize(
    ("array", "written"),
    [
        (pa.array([dt.datetime(9999, 12, 31)]), "9999-12-31T00:00:00.000000"),
        (pa.array([[dt.datetime(1500, 1, 1)]]), ["1500-01-01T00:00:00.000000"]),
        (pa.array([123], pa.timestamp("ns")), "1970-01-01T00:00:00.000000123"),
    ],
)
def test_int96_keeps_far_dates_and_nanoseconds(array, written):
    pq.write_table(
        pa.table({"t": array}), "data.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert batchcli("split", "data.parquet").rows == [[written]]


def test_int96_says_when_it_cannot_keep_both():
    table = pa.table({"far": [dt.datetime(9999, 1, 1)], "fine": pa.array([123], pa.timestamp("ns"))})
    pq.write_table(table, "data.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert "'fine' is read in microseconds" in batchcli("split", "data.parquet").stderr


@pytest.mark.parametrize("name", ["cut.parquet", "cut"])
def test_a_truncated_file(name):
    whole = Path(save({"a": range(1000)})).read_bytes()
    split(whole[:-20], name=name).fails(1, name, "cut short")


def test_a_flipped_bit_is_caught_in_our_own_shards():
    (shard,) = shards({"a": [0.5 + n for n in range(1000)]}, "-b", 1000, "--compression", "none")
    data = bytearray(shard.read_bytes())
    data[500] ^= 1
    split(bytes(data), name="flipped.parquet").fails(1, "flipped.parquet", "damaged")


def test_text_that_is_not_utf8():
    split({"t": pa.array([b"\xff"]).view(pa.string())}).fails(1, "column 't'", "UTF-8")


def test_a_file_with_no_rows():
    result = split({"a": pa.array([], pa.int8())})
    assert (result.code, result.stdout) == (0, b"")
    assert "no rows" in result.stderr


def test_pandas_reads_nullable_integers_back_exactly():
    frame = pd.DataFrame({"i": pd.array([2**53 + 1, None, 3], "Int64"), "b": pd.array([True, None, False])})
    frame.to_parquet("data.parquet")
    assert batchcli("split", "data.parquet", "-b", 2, "-o", "out").code == 0
    pd.testing.assert_frame_equal(pd.read_parquet("out"), frame, check_column_type=False)


def test_a_nested_ranking_keeps_its_order():
    ranks = pa.DictionaryArray.from_arrays([2, 0, 1], ["low", "middle", "high"], ordered=True)
    first = shards({"s": pa.StructArray.from_arrays([ranks], ["r"])}, "-b", 1, "-f", "arrow")[0]
    assert pa.ipc.open_file(first).read_all()["s"].chunk(0).field("r").dictionary == ranks.dictionary
    assert batchcli("split", "data.parquet").rows[0] == [{"r": "high"}]


def test_midnight_as_24_hours():
    assert split({"t": pa.array([86_400_000], pa.int32()).view(pa.time32("ms"))}).rows == [["24:00:00.000"]]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("codec", ["snappy", "none"])
def test_row_groups_from_many_threads_make_the_file_that_arrow_alone_writes(workers, codec):
    rows = range(3000)
    table = pa.table(
        {
            "word": [None if row % 11 == 0 else f"w{row % 50}" for row in rows],
            "tokens": [[row, -row][: row % 3] for row in rows],
            "point": [{"is_even": row % 2 == 0, "name": "é" * (row % 4)} for row in rows],
        }
    )
    with tuned(segment_bytes=4000):
        assert split(table, "-j", workers, "--compression", codec, "-O", "ours.parquet").code == 0
    ours = pq.ParquetFile("ours.parquet", page_checksum_verification=True)
    assert ours.num_row_groups > 15
    assert ours.read().to_pylist() == table.to_pylist()
    assert duckdb.sql("from 'ours.parquet'").fetchall() == [tuple(row.values()) for row in table.to_pylist()]
    with pq.ParquetWriter(
        "arrows.parquet", ours.schema_arrow, compression=codec, write_page_checksum=True
    ) as file:
        for number in range(ours.num_row_groups):
            file.write_table(ours.read_row_group(number))
    assert ours.metadata.to_dict()["row_groups"] == pq.read_metadata("arrows.parquet").to_dict()["row_groups"]


@pytest.mark.parametrize("columns", ["user", "user,text", "users"])
def test_a_dictionary_larger_than_a_chunk_is_not_read_again_for_each_row(columns, monkeypatch):
    names = [f"user{row:020}" for row in range(2000)]
    users = pa.array(names).dictionary_encode()
    table = pa.table({"user": users, "text": names, "users": pa.ListArray.from_arrays(range(2001), users)})
    reads = []

    class CountingReader(pq.ParquetReader):
        def iter_batches(self, *arguments, **settings):
            for batch in super().iter_batches(*arguments, **settings):
                reads.append(len(batch))
                yield batch

    monkeypatch.setattr(pq, "ParquetReader", CountingReader)
    with tuned(chunk_bytes=20_000):
        rows = split(table, "--features", columns).rows
    assert rows == [list(row.values()) for row in table.select(columns.split(",")).to_pylist()]
    assert 0 < len(reads) < 50


def test_a_files_bytes_depend_on_neither_the_workers_nor_the_memory():
    rows = range(3000)
    kinds = pa.array([f"kind{row % 7}" for row in rows]).dictionary_encode()
    path = save(
        {"id": list(rows), "x": [row / 7 for row in rows], "kind": kinds, "text": list(map(str, rows))}
    )
    files = set()
    for workers, sizes in [
        (1, {}),
        (3, {"whole_bytes": 1000}),
        (2, {"whole_bytes": 1000, "spill_bytes": 20_000}),
    ]:
        with tuned(segment_bytes=40_000, **sizes):
            batchcli("split", path, "--shuffle", "--seed", 0, "-j", workers, "-O", f"{workers}.parquet")
        files.add(Path(f"{workers}.parquet").read_bytes())
    assert len(files) == 1
    assert pq.read_metadata("1.parquet").num_row_groups > 2
