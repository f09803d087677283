"""Derived columns can be named by any option, and give the same result wherever their values wait."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import Trickle, batchcli, manifest, save, split, tuned

LISTS = [list(range(row % 7 + 1)) for row in range(300)]
AS_TEXT = "ids,k\n" + "".join(f'"{json.dumps(ids)}",{row % 3}\n' for row, ids in enumerate(LISTS))
NUMBERED = {"row": range(12), "x": range(100, 112)}
HOLDOUT = ["--splits", "train=.5,test=.5"]


@pytest.mark.parametrize(
    "options",
    [
        ["--length", "row", "--max-tokens", 15],
        ["--group", "row", *HOLDOUT, "--split-order", "hash"],
        ["--stratify", "row", "--stratify-bins", 3, *HOLDOUT],
        ["--time", "row", "--split-at", 9],
        ["--weights", "row"],
        ["--dedupe-by", "row"],
    ],
    ids=lambda options: options[0],
)
def test_a_key_option_takes_the_index_column_as_it_would_a_stored_one(options):
    stored = split(NUMBERED, *options, "--exclude", "row", "--seed", 0)
    derived = split({"x": NUMBERED["x"]}, *options, "--index-column", "row", "--seed", 0)
    assert derived.batches == stored.batches


@pytest.mark.parametrize("format", ["csv", "parquet", "npz"])
def test_a_folder_with_the_index_as_a_key_can_be_verified_and_replayed(format):
    options = ["--index-column", "row", "--time", "row", "--split-at", 9]
    assert split({"x": NUMBERED["x"]}, *options, "-f", format, "-o", "out").code == 0
    assert manifest()["features"] == ["x"]
    assert batchcli("verify", "out", "--source").code == 0
    assert batchcli("cat", "out").batches == batchcli("split", "data.parquet", *options).batches


def test_the_index_column_shifts_no_position_and_hides_no_duplicate():
    result = split("x,y\n1,a\n1,a\n2,b\n", "--index-column", "row", "-l", -1, "--dedupe", "-f", "csv")
    assert result.stdout == b"row,x,y\n0,1,a\n2,2,b\n"


def test_the_index_column_can_be_a_feature():
    assert split("x\n7\n8\n", "--index-column", "row", "--features", "x,row").rows == [[7, 0], [8, 1]]


@pytest.mark.parametrize("spill_bytes", [None, 1 << 12], ids=["in memory", "spilled"])
@pytest.mark.parametrize("features", ["ids", "k,ids"])
def test_parsed_lists_serve_as_stored_lists_do(spill_bytes, features):
    options = ["--features", features, "--length", "ids", "--max-tokens", 20, "--shuffle", "--seed", 0]
    stored = split({"ids": LISTS, "k": np.arange(300) % 3}, *options)
    with tuned(chunk_bytes=300, spill_bytes=spill_bytes):
        assert split(AS_TEXT, "--types", "ids=json", *options).batches == stored.batches


def test_a_stream_parses_lists_as_they_arrive():
    options = [
        "--types",
        "ids=json",
        "--index-column",
        "row",
        "--length",
        "ids",
        "--max-tokens",
        20,
        "-f",
        "jsonl",
    ]
    data = AS_TEXT.encode()
    pipe = Trickle(data[start : start + 50] for start in range(0, len(data), 50))
    streamed = batchcli("split", "-", "--stream", *options, stdin=pipe)
    assert (streamed.code, streamed.stdout) == (0, split(AS_TEXT, *options).stdout)


def test_json_text_joins_the_lists_of_a_typed_file():
    typed = save({"ids": pa.array([[1.5], None])})
    assert (
        batchcli("split", typed, save('ids\n"[2,3]"\n'), "--types", "ids=json", "-O", "out.parquet").code == 0
    )
    assert pq.read_table("out.parquet")["ids"].to_pylist() == [[1.5], None, [2.0, 3.0]]
