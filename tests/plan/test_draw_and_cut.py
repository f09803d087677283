"""Any way to draw rows works with any way to cut them into batches."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.support import batchcli, manifest, save

ROWS = pd.DataFrame({"id": range(120)})
ROWS["kind"] = ["rare" if row % 6 == 0 else "common" for row in ROWS.id]
ROWS["user"] = ROWS.id * 7 % 40
ROWS["weight"] = ROWS.id % 4
ROWS["length"] = ROWS.id * 11 % 17 + 1
ROWS["region"] = ROWS.user % 3


def run(line, *inputs):
    inputs = inputs or [
        save(ROWS[:90].to_csv(index=False), "a.csv"),
        save(ROWS[90:].to_csv(index=False), "b.csv"),
    ]
    return batchcli("split", *inputs, "--seed", 1, *line.split())


def batches(line):
    return [ROWS.loc[rows] for rows in run(line).each("indices")]


def keeps_users_whole(frames):
    return sum(frame.user.nunique() for frame in frames) == pd.concat(frames).user.nunique()


def has_like_lengths(frames):
    spans = sorted((frame.length.min(), frame.length.max()) for frame in frames)
    return np.all(np.diff(np.ravel(spans)) >= 0)


def has_the_class_mix(frames):
    share = (pd.concat(frames).kind == "rare").mean()
    return all(abs((frame.kind == "rare").sum() - share * len(frame)) < 1 for frame in frames)


CUTS = {
    "--group user -b 30": keeps_users_whole,
    "--length length -b 10": has_like_lengths,
    "--length length --max-tokens 50": lambda frames: max(frame.length.sum() for frame in frames) <= 50,
    "--partition-by region": lambda frames: [frame.region.nunique() for frame in frames] == [1, 1, 1],
    "--num-batches 7": lambda frames: len(frames) == 7 and np.ptp([len(frame) for frame in frames]) <= 1,
}
DRAWS = ["--weights weight", "--num-samples 50", "--replacement", "--mix 1,1", "--mix 1,1 --weights weight"]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("draw", [*DRAWS, "--sampler balanced --stratify kind -b 30"])
def test_a_cut_keeps_its_promise_and_the_drawn_rows(draw, cut):
    if "-b" in draw:
        # The balanced order depends on the batch size, so only the counts of the classes can be compared.
        frames = batches(f"{draw.removesuffix('-b 30')} {cut}")
        assert pd.concat(frames).kind.value_counts().to_dict() == {"rare": 100, "common": 100}
    else:
        frames = batches(f"{draw} {cut}")
        assert sorted(pd.concat(frames).id) == sorted(run(draw).flat("indices"))
    assert CUTS[cut](frames)


@pytest.mark.parametrize("draw", DRAWS)
def test_drawn_rows_can_be_stratified_or_packed(draw):
    assert has_the_class_mix(batches(f"{draw} --stratify kind -b 10"))
    packs = batches(f"{draw} --sampler packed --length length --max-tokens 40")
    assert max(pack.length.sum() for pack in packs) <= 40
    assert sorted(pd.concat(packs).id) == sorted(run(draw).flat("indices"))


def test_a_mix_with_weights_has_exact_shares_and_weighted_rows():
    rows = np.array(run("--mix 1,3 --weights weight --num-samples 40000 -b 40000").flat("indices"))
    from_first = np.cumsum(rows < 90)
    assert np.abs(from_first - np.arange(1, 40001) / 4).max() < 1
    for members, draws in ((ROWS[:90], 10000), (ROWS[90:], 30000)):
        expected = draws * members.weight / members.weight.sum()
        counts = np.bincount(rows, minlength=120)[members.id]
        assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()


def test_a_weighted_mix_without_replacement_uses_up_each_input_heavy_rows_first():
    rows = run("--mix 0,1 --weights weight --no-replacement --num-samples 23 --epochs 200").each("indices")
    drawable = ROWS[90:].query("weight > 0")
    assert all(sorted(epoch) == list(drawable.id) for epoch in rows)
    first_weights = Counter(ROWS.weight[epoch[0]] for epoch in rows)
    assert first_weights[3] > first_weights[2] > first_weights[1]


def test_a_weighted_mix_resumes_and_names_an_input_without_weights():
    line = "--mix 1,1 --weights weight --epochs 3 -b 50"
    assert run(f"{line} --start-epoch 2").batches == run(line).batches[6:]
    inputs = save("x,w\na,1\n", "one.csv"), save("x,w\nb,0\n", "zero.csv")
    run("--mix 1,1 --weights w", *inputs).fails(1, "zero.csv has no rows with --weights above 0")


def test_a_group_that_outgrows_a_batch_goes_on_in_the_next():
    line = "--weights weight --group user -b 3 --num-samples 600"
    result = run(f"{line} --world-size 7")
    assert max(result.each("size")) == 3
    assert len(result.batches) % 7 == 0
    assert sorted(result.flat("indices")) == sorted(run("--weights weight --num-samples 600").flat("indices"))
    assert "too big for one batch" in result.stderr
    assert keeps_users_whole(batches(f"{line} --oversize alone"))


def test_only_the_training_split_is_drawn_by_weight():
    result = run("--splits train=.5,test=.5 --sampler grouped --group user --weights weight")
    test = [ROWS.loc[batch["indices"]] for batch in result.batches if batch["split"] == "test"]
    train = pd.concat(ROWS.loc[batch["indices"]] for batch in result.batches if batch["split"] == "train")
    assert keeps_users_whole(test)
    assert sorted(pd.concat(test).id) == list(ROWS.id[ROWS.user.isin(pd.concat(test).user)])
    assert train.weight.min() > 0
    assert set(train.user).isdisjoint(pd.concat(test).user)


def test_each_partition_is_cut_into_so_many_batches():
    expected = [
        part.tolist()
        for _, rows in ROWS.groupby("region", sort=False)
        for part in np.array_split(rows.id.to_numpy(), 4)
    ]
    assert run("--partition-by region --num-batches 4").each("indices") == expected
    assert run("--partition-by region --num-batches 4 -o out").code == 0
    assert [shard["rows"] for shard in manifest()["shards"]] == list(map(len, expected))
    assert batchcli("verify", "out", "--source").code == 0


def test_a_partition_with_too_few_rows_gets_fewer_batches():
    result = run("--partition-by p --num-batches 2", save("p\na\nb\na\na\n"))
    assert result.each("indices") == [[0, 2], [3], [1]]
    assert "too few rows for --num-batches 2 in 1 value" in result.stderr


@pytest.mark.parametrize("cut", ["-b 8", "--num-batches 3"])
def test_each_partition_has_its_own_class_mix(cut):
    frames = batches(f"--partition-by region --stratify kind --shuffle {cut}")
    assert sorted(pd.concat(frames).id) == list(ROWS.id)
    for region in range(3):
        assert has_the_class_mix([frame for frame in frames if set(frame.region) == {region}])


@pytest.mark.parametrize(("line", "rare", "distinct"), [("30", 5, 30), ("240 --replacement", 40, None)])
def test_a_stratified_sample_has_the_class_mix_of_the_table(line, rare, distinct):
    epochs = batches(f"--stratify kind -b 240 --epochs 5 --num-samples {line}")
    assert [(epoch.kind == "rare").sum() for epoch in epochs] == [rare] * 5
    assert len({frozenset(epoch.id) for epoch in epochs}) == 5
    assert distinct is None or {epoch.id.nunique() for epoch in epochs} == {distinct}


def test_the_size_of_a_row_in_parquet_is_called_a_bound():
    table = save("text\nshort\n" + "x" * 9000 + "\n")
    run("--max-bytes 8kB -O {batch}.parquet", table).fails(1, "row 1 alone can take up to")
