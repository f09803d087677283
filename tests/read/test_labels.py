import json
import os
from pathlib import Path

import pytest

from tests.support import SAMPLES, batchcli, manifest, save, shards, split, tuned


def joined(features, labels, *arguments):
    name = save(labels, "y.csv" if isinstance(labels, str) else "y.parquet")
    return split(features, "--labels-file", name, *arguments)


def pairs(result):
    return list(zip(result.flat("indices"), result.rows, result.flat("labels"), strict=True))


@pytest.mark.parametrize("on", [[], ["--on", "id"]])
def test_labels_stay_with_their_rows(on):
    features = "id,x\n" + "".join(f"{n},{n}\n" for n in range(500))
    labels = "id,y\n" + "".join(f"{n},{100 + n}\n" for n in (range(499, -1, -1) if on else range(500)))
    with tuned(chunk_bytes=300):
        result = joined(features, labels, "--shuffle", "-l", "y", *on)
    assert sorted(pairs(result)) == [(n, [n] * (1 if on else 2), 100 + n) for n in range(500)]


def test_the_sample_pair():
    result = batchcli(
        "split", SAMPLES / "features.csv", "--labels-file", SAMPLES / "labels.csv", "--on", "id"
    )
    assert result.columns == ["age", "visits"]
    assert result.flat("labels") == [int(visits > 3) for _, visits in result.rows]


def test_a_blank_label_does_not_shift_the_rest():
    assert pairs(joined("x\n10\n20\n30\n", "y\n1\n\n0\n")) == [(0, [10], 1), (1, [20], None), (2, [30], 0)]


def test_shards_have_the_labels_last_and_as_typed():
    save("z,id,y\nb,2,1.50\na,1,NA\n", "y.csv")
    (shard,) = shards("x,id\n5,1\n6,2\n", "--labels-file", "y.csv", "--on", "ID")
    assert shard.read_text() == "x,z,y\n5,a,NA\n6,b,1.50\n"
    assert batchcli("verify", "out", "--source").code == 0
    assert batchcli("split", "out").rows == [[5, "a", None], [6, "b", 1.5]]


def test_files_with_no_header():
    result = joined("1,2\n3,4\n", "7\n8\n", "--orient", "records")
    assert pairs(result)[1] == (1, {"column_0": 3, "column_1": 4}, 8)


@pytest.mark.parametrize(
    "labels",
    [{"id": [2.0, 1.0], "y": ["b", "a"]}, {"id": ["2", "1"], "y": ["b", "a"]}, "id,y\n2,b\n1,a\nx,c\n"],
)
def test_keys_of_unlike_types(labels):
    assert joined("id,x\n1,5\n2,6\n", labels, "--on", "id").flat("labels") == ["a", "b"]


def test_spare_labels_get_a_note():
    assert (
        "ignoring 1 key that data.csv lacks, such as '3'"
        in joined("id,x\n1,5\n", "id,y\n1,a\n3,b\n", "--on", "id").stderr
    )


@pytest.mark.parametrize(
    ("features", "labels", "arguments", "code", "message"),
    [
        ("x\n1\n2\n3\n", "y\n1\n2\n", [], 1, "data.csv has 3 rows but y.csv has 2"),
        (
            "id,x\n1,5\n2,6\n",
            "id,y\n1,0\n3,1\n",
            ["--on", "id"],
            1,
            "y.csv has no label for 1 key of data.csv, such as '2'",
        ),
        (
            "id,x\n1,5\n2,6\n",
            "id,y\n1,0\n1,1\n",
            ["--on", "id"],
            1,
            "y.csv: column 'id' has 1 duplicate key, such as '1'",
        ),
        (
            "id,x\n1,5\n1,6\n",
            "id,y\n1,0\n2,1\n",
            ["--on", "id"],
            1,
            "data.csv: column 'id' has 1 duplicate key",
        ),
        ("id,x\n1,5\n,6\n", "id,y\n1,0\n,1\n", ["--on", "id"], 1, "row 1: the key 'id' is missing"),
        ("id,x\n007,5\n", "id,y\n7,0\n", ["--on", "id"], 1, "such as '007'"),
        ("id,x\n1,5\n", "key,y\n1,0\n", ["--on", "id"], 2, "in y.csv: there is no column 'id'"),
        ("id,x\n1,5\n", "id,y\n1,0\n", [], 2, "column 'id' is in both"),
        ("id,x\n1,5\n", "id\n1\n", ["--on", "id"], 2, "no column but the key"),
    ],
)
def test_what_cannot_be_matched(features, labels, arguments, code, message):
    joined(features, labels, *arguments).fails(code, message)


def test_on_needs_a_labels_file():
    split("a\n1\n", "--on", "a").fails(2, "--labels-file")


def rejects():
    return [json.loads(line) for line in Path("bad.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("chunk_bytes", [None, 1, 20])
def test_rejected_records_go_whole_and_keep_their_numbers(chunk_bytes):
    content = 'a,b\n0,x\n1,x,extra\n2,x\n3,"two\nlines" no\n4,"stray\n5,x\n6,"fine"\n\n7\n8,"open\n9,x\n'
    with tuned(chunk_bytes):
        result = split(content, "--rejects", "bad.jsonl")
    assert result.flat("indices") == [row[0] for row in result.rows] == [0, 2, 5, 6, 9]
    assert [(reject["line"], reject["record"]) for reject in rejects()] == [
        *[(3, "1,x,extra"), (5, '3,"two\nlines" no'), (7, '4,"stray'), (11, "7"), (12, '8,"open')]
    ]
    assert "set 5 bad records aside in bad.jsonl" in result.stderr


def test_rejects_are_counted_in_the_manifest_without_their_path():
    save("a,b\n4,5\n6\n7,8\n", "more.csv")
    (shard,) = shards("a,b\n1\n2,3\n", "more.csv", "--rejects", "bad.jsonl", "--index-column", "i")
    assert shard.read_text() == "i,a,b\n1,2,3\n2,4,5\n4,7,8\n"
    assert manifest()["rejected_rows"] == 2
    assert "bad.jsonl" not in json.dumps(manifest())
    assert batchcli("verify", "out", "--source").code == 0


@pytest.mark.parametrize("on", [[], ["--on", "id"]])
def test_labels_leave_with_rejected_rows_and_rows_with_rejected_labels(on):
    result = joined(
        "id,x\n0,0\n1\n2,2\n3,3\n",
        "id,y\n0,10\n1,11\n2,12,9\n3,13\n",
        "--rejects",
        "bad.jsonl",
        "-l",
        "y",
        *on,
    )
    assert [(number, label) for number, _, label in pairs(result)] == [(0, 10), (3, 13)]
    assert [reject["file"] for reject in rejects()] == ["data.csv", "y.csv"]
    assert "leaving out 1 row whose label was rejected" in result.stderr


def test_where_rejects_may_not_go():
    split("a\n1\n", "--rejects", "data.csv").fails(2, "is an input")
    split("a\n1\n", "--rejects", "out/bad", "-o", "out").fails(2, "inside the output folder")
    split("a\n1\n", "--rejects", "no/folder").fails(1, "can't write")
    assert split("a,b\n1,2\n3\n", "--rejects", "bad", "--dry-run").code == 0
    assert os.listdir() == ["data.csv"]


def test_a_rejected_label_does_not_hide_another_missing_key():
    joined("id,x\n1,a\n3,c\n", "id,y\n1,0\n9,1,1\n", "--on", "id", "--rejects", "bad.jsonl").fails(
        1, "such as '3'"
    )


def test_pandas_index_is_no_label():
    result = joined(",x\n5,a\n2,b\n", ",y\n5,0\n2,1\n")
    assert result.flat("labels") == [0, 1]
    assert result.stderr == ""


def test_a_column_of_both_files_must_agree_for_a_match_by_position():
    features = "id,x\n1,a\n2,b\n3,c\n"
    arguments = ["--labels-file", "labels.csv", "-l", "y"]
    save("id,y\n1.0,10\n2.0,20\n3.0,30\n", "labels.csv")
    result = split(features, *arguments)
    assert (result.flat("labels"), result.stderr) == ([10, 20, 30], "")

    save("id,y\n1,10\n3,30\n2,20\n", "labels.csv")
    split(features, *arguments).fails(1, "labels.csv, row 1", "--on id", "--rename 0=NAME")
    assert split(features, *arguments, "--on", "id").flat("labels") == [10, 20, 30]
    assert split(features, *arguments, "--rename", "0=n").flat("labels") == [10, 30, 20]
