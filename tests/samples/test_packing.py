"""--sampler packed, and --concat."""

import json
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import batchcli, manifest, save, split, tuned

PACKED = ["--sampler", "packed", "--length", "input_ids", "--max-tokens"]


def tokenised(lengths):
    """No two tokens are alike."""
    tokens = [list(range(1000 * at, 1000 * at + length)) for at, length in enumerate(lengths)]
    labels = [[-token for token in row] for row in tokens]
    return {"input_ids": tokens, "labels": labels, "name": [f"r{at}" for at in range(len(tokens))]}


@pytest.mark.parametrize("spread", [0.3, 0.6, 1.0, 1.4])
@pytest.mark.parametrize("shuffle", [[], ["--shuffle", "--seed", 0]])
def test_packs_are_nearly_full(spread, shuffle):
    lengths = (
        np.random.default_rng(0)
        .lognormal(np.log(410) - spread**2 / 2, spread, 10_000)
        .astype(int)
        .clip(1, 4096)
    )
    result = split({"input_ids": lengths}, *PACKED, 4096, *shuffle)
    assert sorted(result.flat("indices")) == list(range(10_000))
    assert result.each("tokens") == [lengths[rows].sum() for rows in result.each("indices")]
    assert max(result.each("tokens")) <= 4096
    assert lengths.sum() / (4096 * len(result.batches)) >= 0.998


@given(st.lists(st.integers(0, 25), min_size=1, max_size=80), st.integers(1, 9), st.booleans(), st.booleans())
def test_no_cap_is_passed(lengths, size, has_size, is_partitioned):
    columns = {"input_ids": lengths, "part": [at % 3 for at in range(len(lengths))]}
    options = ["-b", size] * has_size + ["--partition-by", "part"] * is_partitioned
    result = split(columns, *PACKED, 20, "--oversize", "alone", "--shuffle", "--seed", 0, *options)
    assert sorted(result.flat("indices")) == list(range(len(lengths)))
    for rows in result.each("indices"):
        assert sum(lengths[row] for row in rows) <= 20 or len(rows) == 1
        assert len(rows) <= size or not has_size
        assert len({row % 3 for row in rows}) == 1 or not is_partitioned


def test_packs_are_pinned_and_drawn_anew():
    lengths = [5, 9, 2, 7, 3, 4, 1, 6, 8, 2, 3, 4, 5, 1]
    assert split({"input_ids": lengths}, *PACKED, 20).each("indices") == [
        [0, 1, 7],
        [2, 4, 5, 6, 9, 10, 11, 13],
        [3, 8, 12],
    ]
    assert split({"input_ids": lengths}, *PACKED, 20, "--shuffle", "--seed", 0).each("indices") == [
        [7, 12, 1],
        [9, 13, 10, 2, 11, 4, 5, 6],
        [0, 3, 8],
    ]
    result = split(
        {"input_ids": list(range(50, 250))}, *PACKED, 1500, "--shuffle", "--seed", 0, "--epochs", 2
    )
    first, second = (
        {frozenset(batch["indices"]) for batch in result.batches if batch["epoch"] == n} for n in (0, 1)
    )
    assert not first & second


def test_two_rows_in_one_pack():
    result = split(
        tokenised([3, 2]), *PACKED, 5, "--concat", "--position-ids", "--orient", "records", "-l", "labels"
    )
    (batch,) = result.batches
    assert (batch["size"], batch["tokens"], batch["indices"]) == (1, 5, [0, 1])
    assert batch["labels"] == [[-100, -1, -2, -100, -1001]]
    assert batch["features"] == [
        {
            "input_ids": [0, 1, 2, 1000, 1001],
            "name": ["r0", "r1"],
            "seq_lengths": [3, 2],
            "position_ids": [0, 1, 2, 0, 1],
        }
    ]


def test_a_long_row_is_refused_or_cut_with_a_count():
    columns = tokenised([121, 7])
    split(columns, *PACKED, 60, "--concat").fails(1, "row 0 has 121 tokens", "truncate")
    result = split(columns, *PACKED, 60, "--concat", "--oversize", "truncate")
    assert result.rows[0] == [columns["input_ids"][0][:60], columns["labels"][0][:60], ["r0"], [60]]
    assert "loses 61 tokens" in result.stderr


@pytest.mark.parametrize(
    "tuning", [{}, {"chunk_bytes": 600, "block_bytes": 900, "spill_bytes": 4000, "whole_bytes": 2000}]
)
def test_no_token_is_lost_and_lists_stay_aligned(tuning):
    lengths = np.random.default_rng(0).integers(0, 40, 300).tolist()
    columns = tokenised(lengths)
    columns["input_ids"][lengths.index(0)] = None
    with tuned(**tuning):
        result = split(
            columns, *PACKED, 100, "--concat", "--shuffle", "--index-column", "row", "-O", "out.parquet"
        )
    packs = pq.read_table("out.parquet").to_pylist()
    assert f"wrote {len(packs)} rows" in result.stderr
    assert sorted(row for pack in packs for row in pack["row"]) == list(range(300))
    for pack in packs:
        for name in ("input_ids", "labels"):
            assert pack[name] == list(chain.from_iterable(columns[name][row] or [] for row in pack["row"]))
        assert pack["seq_lengths"] == [lengths[row] for row in pack["row"]]
        assert pack["name"] == [f"r{row}" for row in pack["row"]]


def test_a_list_of_another_length_is_kept_apart_with_a_note():
    result = split(
        {"n": [2, 1], "a": [[1, 2], [3]], "b": [[4, 5], [6, 7]]},
        "--length",
        "n",
        "--concat",
        "--max-tokens",
        9,
    )
    assert result.rows == [[[2, 1], [1, 2, 3], [[4, 5], [6, 7]], [2, 1]]]
    assert "'b' is not as long as 'n'" in result.stderr
    assert "row 1 has 2 items, not 1" in result.stderr


@pytest.mark.parametrize("format", ["parquet", "arrow", "jsonl", "csv"])
@pytest.mark.parametrize("extra", [["--world-size", 2], ["--partition-by", "part"]])
def test_a_folder_of_packs_verifies_and_replays(format, extra):
    columns = tokenised(np.random.default_rng(0).integers(1, 30, 60).tolist())
    path = save(columns | {"part": pa.array(["a", "b"] * 30).dictionary_encode(), "y": [0.5, None, 2] * 20})
    options = [*PACKED, 50, "--concat", "--position-ids", "--shuffle", "--seed", 0, "-l", "y", *extra]
    lines = batchcli("split", path, *options)
    assert (
        batchcli(
            "split",
            path,
            *options,
            "-o",
            "out",
            "-f",
            format,
            "--index-column",
            "i",
            "--batches-per-shard",
            4,
        ).code
        == 0
    )
    assert manifest()["rows"] == len(lines.batches)
    assert batchcli("verify", "out", "--source").code == 0
    assert batchcli("cat", "out").batches == lines.batches
    (epoch,) = json.loads(batchcli("inspect", "out", "--json").stdout)["epochs"]
    assert (epoch["repeated_rows"], epoch["dropped_rows"]) == (0, 0)


@pytest.mark.filterwarnings("ignore")
def test_the_file_is_what_trl_would_make(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    source = datasets.Dataset.from_dict(tokenised([3, 7, 2, 8])).remove_columns("name")
    source.to_parquet("tokens.parquet")
    assert batchcli("split", "tokens.parquet", *PACKED, 10, "--concat", "-O", "packed.parquet").code == 0
    ours = datasets.load_dataset("parquet", data_files="packed.parquet", split="train")
    theirs = trl.pack_dataset(source, 10, "bfd")
    assert ours.features == theirs.features
    assert sorted(map(sorted, ours["input_ids"])) == sorted(map(sorted, theirs["input_ids"]))


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--sampler packed --length labels", "needs --max-tokens"),
        ("--sampler packed --length labels --max-tokens 9 --budget padded", "bucketed"),
        ("--concat", "needs --length"),
        ("--concat --length name", "'name', which is string"),
        ("--concat --length labels -O x.npz", "--pad"),
        ("--concat --length labels --max-bytes 1MB", "depends on its batch"),
        ("--concat --length labels --rename name=seq_lengths", "which the input has"),
        ("--position-ids", "needs --concat"),
        ("--length labels --max-tokens 9 --oversize truncate", "needs --max-length, or --concat"),
    ],
)
def test_refusals(options, phrase):
    split(tokenised([1, 2]), *options.split()).fails(2, phrase)
