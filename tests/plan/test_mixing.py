"""--mix, and resuming with --start-sample."""

import json
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchcli as library
from tests.support import Trickle, batchcli, ids, manifest, save, split


def sources(*sizes):
    """Each row is its source, its place there, and a length."""
    return [
        save("source,n,len\n" + "".join(f"{at},{n},{n % 7 + 9 * at}\n" for n in range(size)), f"s{at}.csv")
        for at, size in enumerate(sizes)
    ]


WEIGHTS = st.lists(st.one_of(st.integers(0, 9), st.integers(1, 10**9)), min_size=1, max_size=7).filter(any)


@pytest.mark.slow
@given(WEIGHTS, st.integers(1, 300), st.booleans())
def test_every_stretch_has_its_shares_and_no_row_repeats_early(weights, count, shuffle):
    sizes = [3 + 11 * at for at in range(len(weights))]
    options = ["--mix", ",".join(map(str, weights)), "--num-samples", count, "--epochs", 3, "--seed", 1]
    rows = batchcli("split", *sources(*sizes), *options, *["--shuffle"] * shuffle).rows
    assert len(rows) == 3 * count
    for start in range(0, len(rows), count):
        seen = Counter()
        for done, (source, *_) in enumerate(rows[start : start + count], 1):
            seen[source] += 1
            assert all(
                abs(seen[at] - Fraction(done * weight, sum(weights))) < 1 for at, weight in enumerate(weights)
            )
    for at, size in enumerate(sizes):
        own = [n for source, n, _ in rows if source == at]
        passes = [own[offset : offset + size] for offset in range(0, len(own), size)]
        assert all(len(set(one_pass)) == len(one_pass) for one_pass in passes)
        assert shuffle or own == [position % size for position in range(len(own))]


def test_the_mix_is_pinned():
    result = batchcli(
        "split", *sources(4, 2, 3), "--mix", ".5,.3,.2", "--shuffle", "--seed", 0, "--epochs", 2
    )
    assert result.each("indices") == [[0, 4, 2, 6, 1, 5, 3, 7, 3], [0, 5, 2, 8, 1, 4, 2, 7, 1]]


def test_a_later_epoch_needs_no_earlier_one():
    arguments = ["split", *sources(40, 7), "--mix", "1,2", "--shuffle", "--seed", 3, "-b", 100]
    assert batchcli(*arguments, "--start-epoch", 3).batches == batchcli(*arguments, "--epochs", 4).batches[3:]


def test_a_folder_is_one_source_and_only_train_is_mixed():
    for at in range(3):
        save(ids(20), f"many/{at}.csv")
    options = ["--mix", "1,1", "--splits", "test=.25,train=.75", "--seed", 0, "-b", 100]
    test, train = batchcli("split", "many", save(ids(20)), *options).each("indices")
    assert test == sorted(set(test))
    assert not set(test) & set(train)
    assert (len(test), [row < 60 for row in train]) == (20, [True, False] * 30)


def test_rows_that_are_left_out_do_not_move_the_shares():
    save("source,n,len\n1,0,99\n1,1,1\n1,1,1\nbad\n1,2,1\n", "odd.csv")
    options = ["--mix", "1,1", "--dedupe", "--rejects", "bad", "--length", "len", "--max-tokens", 50]
    result = batchcli("split", "odd.csv", *sources(6), *options, "--oversize", "drop")
    assert result.flat("indices") == [1, 5, 4, 6, 1, 7, 4, 8]
    assert "odd.csv: 4 draws from its 2 rows, 50.0% of the epoch and 40.0% of its tokens" in result.stderr


def test_packs_keep_the_mix_and_inspect_shows_it():
    options = ["--mix", "3,1", "--length", "len", "--max-tokens", 60, "--sampler", "packed", "--shuffle"]
    assert batchcli("split", *sources(100, 300), *options, "--world-size", 2, "-o", "out").code == 0
    rows = batchcli("cat", "out").rows
    assert Counter(row[0] for row in rows) == {0: 300, 1: 100}
    assert 0.65 < np.mean([row[0] == 0 for row in rows[:200]]) < 0.85
    facts = json.loads(batchcli("inspect", "out", "--json").stdout)
    assert facts["sources"] == manifest()["sources"]
    assert facts["sources"][0] == {"input": "s0.csv", "share": 0.75, "rows": 100, "drawn": 300}
    assert facts["tokens"]["fill"] == sum(row[2] for row in rows) / (60 * facts["batches"])
    assert "s0.csv   100  75.0%    300  75.0%        3.00" in batchcli("inspect", "out").stdout.decode()


def test_python_takes_a_list_of_weights():
    (batch,) = library.batches(sources(3, 3), mix=[2 / 3, 1 / 3])
    assert [row[0] for row in batch["features"]] == [0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("options", "code", "phrase"),
    [
        ("--mix 1", 2, "1 weight for 2 inputs"),
        ("--mix 0,0", 2, "above 0"),
        ("--mix 1,-1", 2, "'-1'"),
        ("--mix 1,0 --sampler balanced -l n", 2, "--sampler balanced each class"),
        ("--mix 1,0 --shuffle --rng torch", 2, "--rng torch"),
        ("--mix 1,1", 1, "s1.csv has no rows"),
    ],
)
def test_refusals(options, code, phrase):
    batchcli("split", *sources(3, 0), *options.split()).fails(code, phrase)


BY_ROW = [
    "",
    "--shuffle",
    "--weights len",
    "--mix 1,3 --shuffle",
    "--shuffle --length len --max-tokens 60",
    "--time n",
]
BY_BATCH = [
    "--length len --shuffle",
    "--length len --max-tokens 60 --sampler packed --shuffle",
    "--group n --shuffle",
    "--stratify source --sampler balanced",
    "--partition-by source --shuffle",
]


@pytest.mark.slow
@given(st.sampled_from(BY_ROW + BY_BATCH), st.data())
def test_runs_on_other_numbers_of_machines_make_up_the_epoch(order, data):
    arguments, size = ["split", *sources(70, 53), *order.split(), "--seed", 4, "--uneven", "pad"], 6
    wanted, done = batchcli(*arguments, "-b", size, "--epochs", 2), []
    epoch = [row for batch in wanted.batches if not batch["epoch"] for row in batch["indices"]]
    for _ in range(3):
        ranks, size = data.draw(st.integers(1, 4)), data.draw(st.integers(2, 9)) if order in BY_ROW else size
        result = batchcli(
            *arguments, "-b", size, "--world-size", ranks, "--start-sample", len(done), "--epochs", 2
        )
        rest = [batch for batch in result.batches if not batch["epoch"]]
        assert [batch["rank"] for batch in rest] == list(range(ranks)) * (len(rest) // ranks)
        assert (done + [row for batch in rest for row in batch["indices"]])[: len(epoch)] == epoch
        assert result.flat("indices")[-len(epoch) :] == wanted.flat("indices")[-len(epoch) :]
        steps = data.draw(st.integers(0, max(len(rest) // ranks - 1, 0)))
        done += [row for batch in rest[: steps * ranks] for row in batch["indices"]]


@pytest.mark.parametrize(
    "order", ["", "--drop-last", "--rng torch", "--max-batches 5", "--max-bytes 150", "--stratify y"]
)
def test_the_same_options_give_the_tail_of_the_unbroken_run(order):
    save("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(101)))
    arguments = [
        "split",
        "data.csv",
        "--shuffle",
        "--seed",
        0,
        "-b",
        4,
        "--world-size",
        3,
        "--epochs",
        2,
        *order.split(),
    ]
    whole = batchcli(*arguments).batches
    done = sum(batch["size"] for batch in whole[:6])
    assert batchcli(*arguments, "--start-sample", done).batches == whole[6:]
    assert batchcli(*arguments, "--start-sample", done, "--rank", 1).batches == whole[7::3]


def test_ranks_that_are_dealt_rows_resume_too():
    arguments = ["split", save(ids(48)), "--shuffle", "--seed", 0, "--rng", "torch"]
    before = batchcli(*arguments, "-b", 4, "--world-size", 3).flat("indices")[:24]
    after = batchcli(*arguments, "-b", 5, "--world-size", 2, "--start-sample", 24).flat("indices")
    assert sorted(before + after) == list(range(48))


def test_a_resumed_folder_verifies_and_replays():
    options = ["--splits", "a=.2,train=.6,z=.2", "--seed", 0, "-b", 4, "--world-size", 2, "--start-sample", 9]
    lines = split(ids(50), *options)
    assert (lines.each("split")[0], lines.each("batch")[0], len(lines.rows)) == ("train", 2, 31)
    assert split(ids(50), *options, "--index-column", "i", "-o", "out", "--batches-per-shard", 3).code == 0
    assert batchcli("verify", "out", "--source").code == 0
    assert batchcli("cat", "out").stdout == lines.stdout


@pytest.mark.parametrize(
    "cut", ["-b 4 --world-size 3 --uneven keep", "--length id --max-tokens 70", "-b 4 --shuffle"]
)
def test_a_stream_resumes_alike(cut):
    options = [*cut.split(), "--seed", 0, "--start-sample", 21]
    arrivals = Trickle(line.encode() for line in ids(50).splitlines(keepends=True))
    assert (
        batchcli("split", "-", "--stream", *options, stdin=arrivals).batches
        == split(ids(50), *options).batches
    )


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--start-sample 13", "the epoch has 12 rows"),
        ("--start-sample 13 --stream", "the epoch has 12 rows"),
        ("--start-sample 2 --start-batch 1", "use one"),
        ("--start-sample 2 --shuffle", "needs --seed"),
        ("--start-sample 2 --stratify y -b 4", "inside a batch"),
        ("--start-sample 2 --group y -b 6", "inside a group"),
    ],
)
def test_a_break_that_can_not_be_right(options, phrase):
    split("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(12)), *options.split()).fails(2, phrase)
