"""What Hugging Face and Spark keep in a file's schema, as `datasets` and pyarrow read it from the output."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import batchcli, save

SPARK = b"org.apache.spark.sql.parquet.row.metadata"


@pytest.fixture
def datasets(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return pytest.importorskip("datasets")


def loaded(datasets, path):
    return datasets.Dataset(pq.read_table(path))


def run(*arguments):
    result = batchcli("split", *arguments)
    assert result.code == 0, result.stderr
    return result


def save_labels(datasets, path, names, **columns):
    features = {
        "label": datasets.ClassLabel(names=names),
        "tags": datasets.List(datasets.ClassLabel(names=names)),
    }
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path)


@pytest.mark.parametrize("second_names", [["pos", "neg"], ["pos", "mixed", "neg"]])
def test_class_codes_are_matched_by_name(datasets, second_names):
    save_labels(datasets, "a.parquet", ["neg", "pos"], label=["neg", "pos"], tags=[["pos"], []])
    save_labels(datasets, "b.parquet", second_names, label=["neg", "pos", -1], tags=[["neg", "pos"], [], []])
    run("a.parquet", "b.parquet", "-O", "out.parquet")
    output = loaded(datasets, "out.parquet")
    names = output.features["label"].names
    assert sorted(names) == sorted(second_names)
    assert [names[code] for code in output["label"][:4]] == ["neg", "pos", "neg", "pos"]
    assert output["label"][4] == -1
    assert [[names[code] for code in codes] for codes in output["tags"][:3]] == [["pos"], [], ["neg", "pos"]]


def save_pictures(datasets):
    features = {
        "image": datasets.Image(decode=False),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "n": datasets.Value("int64"),
        "k": datasets.Value("string"),
    }
    columns = {"image": [{"bytes": b"x", "path": None}] * 2, "label": [0, 1], "n": [1, 2], "k": ["a", "a"]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("data.parquet")
    return features


@pytest.mark.parametrize(
    "options",
    [
        ["--exclude", "n"],
        ["--features", "label,image"],
        ["--rename", "n=count"],
        ["--dtype", "n=float32"],
        ["--index-column", "row"],
        ["--scale", "n=minmax"],
    ],
    ids=lambda options: options[0],
)
def test_an_untouched_column_keeps_its_feature(datasets, options):
    features = save_pictures(datasets)
    run("data.parquet", *options, "-O", "out.parquet")
    found = loaded(datasets, "out.parquet").features
    assert (found["image"], found["label"]) == (features["image"], features["label"])


def test_features_survive_partitions_renaming_and_a_shard_folder(datasets):
    features = save_pictures(datasets)
    run("data.parquet", "--rename", "label=animal", "-o", "shards")
    run("shards", "--partition-by", "k", "-O", "k={partition}/out.parquet")
    found = loaded(datasets, "k=a/out.parquet").features
    assert (found["image"], found["animal"]) == (features["image"], features["label"])


def test_a_changed_column_loses_its_feature(datasets):
    save_pictures(datasets)
    run("data.parquet", "--scale", "label=standard", "-O", "out.parquet")
    assert loaded(datasets, "out.parquet").features["label"] == datasets.Value("float64")


def save_as_spark(path):
    schema = {"type": "struct", "fields": [{"name": "x", "type": "long", "nullable": True, "metadata": {}}]}
    save(pa.table({"x": [1, 2]}).replace_schema_metadata({SPARK: json.dumps(schema)}), path)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("table", []),
        ("table/k=a/part.parquet", ["--index-column", "row"]),
        ("table/k=a/part.parquet", ["--dtype", "float32"]),
        ("table/k=a/part.parquet", ["--rename", "x=y"]),
        ("table/k=a/part.parquet", ["--source-column", "file"]),
    ],
)
def test_metadata_is_never_copied_to_another_schema(source, options):
    save_as_spark("table/k=a/part.parquet")
    run(source, *options, "-O", "out.parquet")
    assert SPARK not in pq.read_metadata("out.parquet").metadata


def test_metadata_stays_with_its_own_schema():
    save_as_spark("part.parquet")
    run("part.parquet", "--shuffle", "-O", "out.parquet")
    assert SPARK in pq.read_metadata("out.parquet").metadata
