"""Folders and archives that are more than their files: Delta tables, published splits, zip members."""

import gzip
import json
import shlex
import shutil
import sys
import time
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder, write_deltalake

from tests.support import batchcli, save


@pytest.fixture
def table():
    write_deltalake("t", pa.table({"id": [1, 2, 3]}))
    DeltaTable("t").delete("id = 2")
    return "t"


def commit(*actions):
    """What only other writers do."""
    version = len(list(Path("t/_delta_log").glob("*.json")))
    save("".join(json.dumps(action) + "\n" for action in actions), f"t/_delta_log/{version:020d}.json")


def logged(kind):
    lines = (
        line for path in sorted(Path("t/_delta_log").glob("*.json")) for line in path.read_text().splitlines()
    )
    return [action[kind] for action in map(json.loads, lines) if kind in action][-1]


def with_features(*features):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}}


def test_a_delta_table_gives_its_live_rows(table):
    for arguments in ([table], [table, "--input-format", "delta"], [table, "--stream"], ["."]):
        assert batchcli("split", *arguments).rows == [[1], [3]]
    assert batchcli("split", table, "-o", "out").code == 0
    assert batchcli("verify", "out", "--source").code == 0
    assert Path("out/batch-000000.parquet").exists()
    DeltaTable(table).delete("id = 3")
    assert batchcli("verify", "out", "--source").code == 1
    DeltaTable(table).delete()
    batchcli("split", table).fails(1, "holds no rows")


def test_partitions_have_their_declared_types_and_later_columns_are_null():
    first = {"zip": ["007"], "x": [1], "day": [date(2024, 1, 2)], "odd": ["a/b %20é"]}
    later = {
        "zip": pa.array([None], pa.string()),
        "x": [2],
        "day": [date(2020, 3, 4)],
        "odd": ["="],
        "new": [[0.5]],
    }
    write_deltalake("t", pa.table(first), partition_by=["zip", "day", "odd"])
    time.sleep(0.01)
    write_deltalake("t", pa.table(later), mode="append", schema_mode="merge")
    DeltaTable("t").create_checkpoint()
    result = batchcli("split", "t")
    assert result.columns == DeltaTable("t").schema().to_arrow().names
    assert [dict(zip(result.columns, row, strict=True)) for row in result.rows] == [
        {"zip": "007", "x": 1, "day": "2024-01-02", "odd": "a/b %20é", "new": None},
        {"zip": None, "x": 2, "day": "2020-03-04", "odd": "=", "new": [0.5]},
    ]
    assert result.stderr == ""


def test_deletion_vectors_are_refused_only_where_there_are_some(table):
    commit(with_features("deletionVectors"))
    assert batchcli("split", table).rows == [[1], [3]]
    add = logged("add")
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^",
        "offset": 1,
        "sizeInBytes": 34,
        "cardinality": 1,
    }
    commit({"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}})
    batchcli("split", table).fails(1, "Delta table", "deletion vectors")


def test_what_cannot_be_read_exactly_is_refused(table):
    commit({"add": logged("add") | {"path": "../elsewhere.parquet"}})
    batchcli("split", table).fails(1, "outside its folder")
    commit(with_features("somethingNew"))
    batchcli("split", table).fails(1, "Delta table", "somethingNew")
    save("{", "t/_delta_log/00000000000000000003.json")
    batchcli("split", table).fails(1, "the Delta table's log")


def test_column_mapping_is_refused(table):
    metadata, physical = (
        logged("metaData"),
        {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"},
    )
    schema = json.loads(metadata["schemaString"])
    schema["fields"][0]["metadata"] = physical
    changes = {"schemaString": json.dumps(schema), "configuration": {"delta.columnMapping.mode": "name"}}
    commit(with_features("columnMapping"), {"metaData": metadata | changes})
    batchcli("split", table).fails(1, "Delta table", "column mapping")


def test_without_the_extra(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    batchcli("split", table).fails(1, "a Delta table", "'.[delta]'")
    batchcli("split", save({"a": [1]}), "--input-format", "delta").fails(1, "not a Delta table")


@pytest.mark.parametrize("pattern", ["t/*/*.parquet", "**/*.parquet", "t/*", "t/k=a", "link/*.parquet"])
def test_files_reached_without_their_log_are_refused(pattern):
    write_deltalake("t", pa.table({"id": [1, 2, 3], "k": list("aab")}), partition_by=["k"])
    DeltaTable("t").delete("id = 2")
    Path("link").symlink_to("t/k=a")
    for arguments in (["split", pattern], ["split", pattern, "--stream"], ["run", pattern, "--", "cat"]):
        batchcli(*arguments).fails(1, f"the Delta table {Path('t').resolve()},", "name that folder")
    assert batchcli("split", save("x\n1\n", "t/mine.csv")).rows == [[1]]


def add_file(columns, partition_values=None, **settings):
    pq.write_table(pa.table(columns), "t/other.parquet", store_schema=False, **settings)
    add = {"path": "other.parquet", "size": Path("t/other.parquet").stat().st_size, "dataChange": True}
    commit({"add": add | {"partitionValues": partition_values or {}, "modificationTime": 2**42}})


MOMENT = datetime(2024, 1, 2, 3, 4, 5, 6, UTC)


@pytest.mark.parametrize(
    ("declared", "stored"),
    [
        (pa.array([MOMENT]), pa.array([MOMENT.replace(year=9999, tzinfo=None)])),
        (pa.array([[MOMENT]]), pa.array([[MOMENT.replace(tzinfo=None)]])),
        (pa.array(["é"]), pa.array(["ü".encode()])),
        (pa.array([{"a": 1, "b": "x"}]), pa.array([{"a": 2}, None])),
        (pa.array([[{"a": 1, "b": "x"}]]), pa.array([[{"a": 2}]])),
        (pa.array([2**40]), pa.array([1], pa.int16())),
        (pa.array([Decimal("1234567890.25")]), pa.array([7], pa.int32())),
        (pa.array([MOMENT.replace(tzinfo=None)]), pa.array([date(2020, 1, 1)])),
    ],
)
def test_columns_have_the_types_of_the_log(declared, stored):
    pytest.importorskip("deltalake", "1.7", "its older SQL engines misread some of these files")
    write_deltalake("t", pa.table({"c": declared}))
    add_file({"c": stored}, use_deprecated_int96_timestamps=True)
    wanted = pa.table(QueryBuilder().register("t", DeltaTable("t")).execute("SELECT * FROM t").read_all())
    result = batchcli("split", "t", "-O", "all.parquet")
    assert (result.code, result.stderr.count("\n")) == (0, 1), result.stderr
    found = pq.read_table("all.parquet")
    assert found.schema.types == pa.schema(DeltaTable("t").schema().to_arrow()).types
    assert sorted(map(str, found.to_pylist())) == sorted(map(str, wanted.to_pylist()))


def test_the_log_overrules_a_partition_column_in_the_file():
    write_deltalake("t", pa.table({"k": ["a"], "id": [1]}), partition_by=["k"])
    add_file({"k": [0], "id": [2]}, {"k": "b"})
    assert (
        batchcli("split", "t").rows == batchcli("split", "t", "--rename", "k=j").rows == [["a", 1], ["b", 2]]
    )


@pytest.mark.parametrize("stored", [["x"], [[1]]])
def test_a_file_that_contradicts_the_log_is_refused(table, stored):
    add_file({"id": stored})
    batchcli("split", table, "-O", "all.csv").fails(1, "other.parquet", "declared as int64")


@pytest.mark.parametrize(
    ("kind", "sign"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]
)
def test_other_tables_are_refused_by_name(kind, sign):
    save("{}", f"lake/t/{sign}")
    save({"a": [1]}, "lake/t/data/k=1/0.parquet")
    for folder in ("lake/t", "lake"):
        batchcli("split", folder).fails(1, kind)
    batchcli("split", "lake/t/data").fails(1, f"the {kind} table")


@pytest.mark.parametrize(
    "pattern",
    [
        "d/data/{}-00000-of-00001.parquet",
        "d/{}/0.parquet",
        "d/imdb_{}.parquet",
        "d/en/{0}.parquet d/fr/{0}.parquet",
    ],
)
def test_published_splits_are_refused_with_globs_that_work(pattern):
    count = len(
        [save({"of": [split]}, name) for split in ("train", "test") for name in pattern.format(split).split()]
    )
    result = batchcli("split", "d")
    result.fails(1, "the splits 'test', 'train'")
    training, every = result.stderr.split("; ")[-1].split(" names one, and ")
    one = batchcli("split", *shlex.split(training))
    assert (one.rows, one.stderr) == ([["train"]] * (count // 2), "")
    assert len(batchcli("split", *shlex.split(every)[:2]).rows) == count
    assert "are read as one table" in batchcli("split", "d/**/*.parquet", "-q").stderr


def test_other_names_get_none():
    for name in ("train/latest.csv", "train/device.csv", "train/trains.csv"):
        save("a\n1\n", name)
    assert batchcli("split", "train").stderr == ""


@pytest.fixture
def archive():
    with zipfile.ZipFile("d.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("train.csv", "a\n1\n")
        file.writestr("test.csv", "a\n2\n")
        file.writestr("more/p10.csv.gz", gzip.compress(b"a\n4\n"))
        file.write(save({"a": [3]}), "more/p9.parquet")
        file.writestr("__MACOSX/._train.csv", "junk")


@pytest.mark.usefixtures("archive")
def test_members_of_an_archive():
    assert batchcli("split", "d.zip/train.csv").rows == [[1]]
    assert batchcli("split", "d.zip/*.csv", "--stream").rows == [[2], [1]]
    assert batchcli("split", "d.zip/more/*").rows == [[3], [4]]
    assert batchcli("split", "d.zip/**/*.csv*").rows == [[4], [2], [1]]
    result = batchcli("split", "d.zip/train.csv", "--labels-file", "d.zip/test.csv", "--rename", "0=x")
    assert (result.flat("labels"), result.stderr) == ([2], "")
    facts = json.loads(batchcli("inspect", "d.zip/more/*", "--json").stdout)
    assert [source["path"] for source in facts["inputs"]] == [
        "d.zip/more/p9.parquet",
        "d.zip/more/p10.csv.gz",
    ]
    assert batchcli("split", "d.zip/train.csv", "-o", "out").code == 0
    assert batchcli("verify", "out", "--source").code == 0
    assert "the splits 'test', 'train'" in batchcli("split", "d.zip/*.csv").stderr


@pytest.mark.usefixtures("archive")
def test_an_archive_lists_what_it_holds():
    batchcli("split", "d.zip").fails(1, "'train.csv', 'test.csv'", "'d.zip/train.csv'")
    batchcli("split", "d.zip/nope.csv").fails(1, "no member", "'train.csv'")
    data = Path("d.zip").read_bytes()
    save(data[:39] + b"\xff" + data[40:], "d.zip")
    batchcli("split", "d.zip/train.csv").fails(1, "d.zip/train.csv", "can't unpack")
    save(data[:50], "d.zip")
    batchcli("split", "d.zip/train.csv").fails(1, "cut short or damaged")


def test_folders_in_an_archive_mean_what_they_do_on_a_disk(table):
    shutil.make_archive("lake", "zip", base_dir=table)
    batchcli("split", "lake.zip/**/*.parquet").fails(1, "Delta", "deleted rows")
    for label in (1, 2):
        save("x\n0\n", f"hive/y={label}/a.csv")
    shutil.make_archive("h", "zip", base_dir="hive")
    assert (
        batchcli("split", "h.zip/**/*.csv").rows == batchcli("split", "h.zip/hive").rows == [[0, 1], [0, 2]]
    )


@pytest.mark.parametrize("root", ["", "data.zip/"])
def test_work_folders_are_passed_over_in_an_archive_and_by_a_glob(root):
    for folder in ("", ".ipynb_checkpoints/", "_temporary/0/"):
        save("x\n1\n", f"data/{folder}a.csv")
    save("", "data/empty/part-0.csv")
    save('[{"y": 2}]', "data/json/a.json")
    shutil.make_archive("data", "zip", base_dir="data")
    for name in ("data", "data/**/a.csv", "data/_temporary", "data/_*/*/a.csv"):
        assert batchcli("split", root + name).rows == [[1]]
    assert batchcli("split", f"{root}data/json").rows == [[2]]
