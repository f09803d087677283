from collections import Counter
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchcli.formats.text.row_text import RowText
from tests.support import batchcli, ids, shards, snapshot, split, tuned

SAMPLERS = st.sampled_from(
    [
        "",
        "--shuffle",
        "--weights w",
        "--sampler balanced --stratify c",
        "--sampler stratified --stratify c --shuffle",
        "--sampler grouped --group g --shuffle",
        "--length w --shuffle",
        "--length w --max-tokens 7 --budget padded --sampler bucketed --shuffle",
        *(f"--shuffle --rng {rng}" for rng in ("python", "numpy", "sklearn")),
    ]
).map(str.split)


def table(rows):
    return {
        "x": range(rows),
        "w": [n % 3 + 1 for n in range(rows)],
        "c": [n % 4 == 0 for n in range(rows)],
        "g": [n // 2 for n in range(rows)],
    }


def test_ranks_get_equally_many_batches_and_each_row_once():
    result = split(ids(9), "-b", 4, "--world-size", 2)
    assert [(batch["rank"], batch["batch"], batch["indices"]) for batch in result.batches] == [
        *[(0, 0, [0, 1, 2, 3]), (1, 0, [4, 5]), (0, 1, [6, 7]), (1, 1, [8])]
    ]
    assert split(ids(9), "-b", 4, "--world-size", 2, "--drop-last").each("size") == [4, 4]


def test_the_four_rules():
    def run(*rule):
        return split(ids(7), "-b", 1, "--world-size", 3, *rule)

    run().fails(2, "7 rows in 7 batches", "--uneven pad")
    assert run("--uneven", "pad").flat("indices") == [*range(7), 0, 1]
    assert "repeats 2 rows" in run("--uneven", "pad").stderr
    assert run("--uneven", "drop").flat("indices") == list(range(6))
    assert "leaves out 1 row" in run("--uneven", "drop").stderr
    assert run("--uneven", "keep").each("rank") == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples * 3)
@given(
    st.integers(1, 40),
    st.integers(2, 6),
    st.integers(1, 6),
    SAMPLERS,
    st.sampled_from(["spread", "pad", "drop", "keep"]),
)
def test_any_sampler_across_ranks(rows, size, ranks, sampler, rule):
    arguments = [table(rows), "-b", size, "--seed", 1, *sampler]
    alone, dealt = split(*arguments), split(*arguments, "--world-size", ranks, "--uneven", rule)
    wanted = -(-len(alone.batches) // ranks) * ranks
    units = (rows + 1) // 2 if "grouped" in sampler else len(alone.rows)
    if rule == "spread" and units < wanted:
        return dealt.fails(2, "--uneven")
    count = {"keep": len(alone.batches), "drop": len(alone.batches) // ranks * ranks}.get(rule, wanted)
    assert list(zip(dealt.each("batch"), dealt.each("rank"), strict=True)) == [
        divmod(n, ranks) for n in range(count)
    ]
    assert all(0 < batch["size"] <= size and batch.get("tokens", 0) <= 7 for batch in dealt.batches)
    if rule in ("keep", "drop"):
        assert dealt.each("indices") == alone.each("indices")[:count]
    else:
        assert not Counter(alone.flat("indices")) - Counter(dealt.flat("indices"))
        assert "grouped" in sampler or len(dealt.rows) - len(alone.rows) == max(wanted - units, 0)
    if "grouped" in sampler:
        assert all(row ^ 1 in batch or row ^ 1 == rows for batch in dealt.each("indices") for row in batch)
    own = split(*arguments, "--world-size", ranks, "--uneven", rule, "--rank", ranks - 1)
    assert own.batches == [batch for batch in dealt.batches if batch["rank"] == ranks - 1]
    return None


def test_a_stratified_batch_that_is_cut_keeps_its_mix():
    result = split(
        {"y": [0] * 30 + [1] * 10},
        "-l",
        "y",
        "--sampler",
        "stratified",
        "-b",
        40,
        "--world-size",
        5,
        "--shuffle",
    )
    assert [(len(labels), sum(labels)) for labels in result.each("labels")] == [(8, 2)] * 5


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples * 2)
@given(
    SAMPLERS | st.sampled_from([["--shuffle", "--rng", "torch"], ["--replacement", "--rng", "torch"]]),
    st.sampled_from(
        ["", "--world-size 2 --uneven pad", "--splits test=8,train=rest,last=6", "--max-batches 3"]
    ).map(str.split),
    st.integers(0, 2),
    st.integers(0, 2),
)
def test_resuming_gives_the_tail_of_the_unbroken_run(sampler, extra, epoch, batch):
    if "--replacement" in sampler and "--world-size" in extra:
        return
    arguments = [table(40), "-b", 4, "--seed", 2, "--epochs", 3, *sampler, *extra]
    whole = split(*arguments).batches
    start = [(line.get("split", "train"), line["epoch"], line["batch"]) for line in whole].index(
        ("train", epoch, batch)
    )
    start = start if batch else [line["epoch"] for line in whole].index(epoch)
    with tuned(chunk_bytes=16):
        assert split(*arguments, "--start-epoch", epoch, "--start-batch", batch).batches == whole[start:]


def test_the_edges_of_resuming():
    assert split(ids(6), "-b", 3, "--start-epoch", 4).each("epoch") == [4, 4]
    assert split(ids(6), "-b", 3, "--epochs", 2, "--start-batch", 2).each("epoch") == [1, 1]
    assert split(ids(6), "-b", 3, "--start-batch", 2).batches == []
    split(ids(6), "-b", 3, "--start-batch", 3).fails(2, "2 batches in epoch 0")


def test_max_batches_counts_in_each_split_epoch_and_rank():
    result = split(
        ids(40), "-b", 2, "--splits", "a=.5,b=.5", "--epochs", 2, "--world-size", 2, "--max-batches", 3
    )
    assert (
        list(Counter((batch["split"], batch["epoch"], batch["rank"]) for batch in result.batches).values())
        == [3] * 8
    )
    assert "--max-batches leaves out 8 rows" in result.stderr


def test_skipped_rows_are_not_encoded():
    with (
        mock.patch.object(RowText, "encode", autospec=True, side_effect=RowText.encode) as encode,
        tuned(chunk_bytes=500, fast_paths=False),
    ):
        result = split(ids(1000), "-b", 10, "--shuffle", "--seed", 0, "--start-batch", 97)
    assert result.rows == [[row] for row in result.flat("indices")]
    assert sum(call.args[1].rows for call in encode.call_args_list) == 30


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_resumed_shards_are_those_of_the_unbroken_run(format):
    arguments = [
        ids(40),
        "-b",
        2,
        "--shuffle",
        "--seed",
        0,
        "--world-size",
        2,
        "--batches-per-shard",
        4,
        "-f",
        format,
    ]
    shards(*arguments)
    whole = snapshot("out")
    paths = shards(*arguments, "--start-batch", 3, "--rank", 1)
    assert [path.stem for path in paths] == ["batch-000003", "batch-000004", "batch-000008"]
    assert all(path.read_bytes() == whole[f"rank-001/{path.name}"] for path in paths[1:])
    assert batchcli("verify", "out", "--source").code == 0


def test_rows_that_only_a_later_epoch_drops_get_a_note():
    result = split(
        {"g": list("aabbcd")}, "--group", "g", "-b", 3, "--shuffle", "--seed", 0, "--drop-last", "--epochs", 9
    )
    rows = Counter(batch["epoch"] for batch in result.batches for _ in batch["indices"])
    first = min(epoch for epoch in rows if rows[epoch] < 6)
    (note,) = [line for line in result.stderr.splitlines() if "--drop-last" in line]
    assert first > 0
    assert f"(epoch {first} and" in note
