"""One seed gives the library the batches that it gives the command."""

import copy
import logging
import pickle
import random
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import batchcli as bc
from tests.api.support import Numbers, listed
from tests.support import split

ROWS = 53
_source = random.Random(0)
TABLE = {
    "y": [_source.choice(["a", "a", "a", "b", "c", None, ""]) for _ in range(ROWS)],
    "g": [_source.choice([*range(20), None, None]) for _ in range(ROWS)],
    "w": [_source.choice([0, 0.5, 1, 7]) for _ in range(ROWS)],
    "n": [_source.randrange(1, 30) for _ in range(ROWS)],
}
DATA = Numbers(ROWS)
RANK = {"world_size": 3, "rank": 1}


def rows(sampler):
    return {"batch_size": 8, "sampler": sampler}


def whole(kind, key, *arguments, **settings):
    return lambda **seed: {"batch_sampler": kind(TABLE[key], *arguments, **settings, **seed)}


CASES = {
    "-b 8": lambda **seed: {"batch_size": 8},
    "-b 8 --shuffle": lambda **seed: {"batch_size": 8, "shuffle": True, **seed},
    "-b 8 --shuffle --drop-last": lambda **seed: {
        "batch_size": 8,
        "shuffle": True,
        "drop_last": True,
        **seed,
    },
    **{
        f"-b 8 --shuffle --rng {rng}": lambda rng=rng, **seed: rows(bc.RandomSampler(DATA, rng=rng, **seed))
        for rng in ("native", "torch", "python", "numpy", "sklearn")
    },
    "-b 8 --sampler random": lambda **seed: rows(bc.SubsetRandomSampler(range(ROWS), **seed)),
    "-b 8 --replacement": lambda **seed: rows(bc.RandomSampler(DATA, True, **seed)),
    "-b 8 --num-samples 20": lambda **seed: rows(bc.RandomSampler(DATA, num_samples=20, **seed)),
    "-b 8 --weights w": lambda **seed: rows(bc.WeightedRandomSampler(TABLE["w"], ROWS, **seed)),
    "-b 8 --weights w --rng torch": lambda **seed: rows(
        bc.WeightedRandomSampler(TABLE["w"], ROWS, rng="torch", **seed)
    ),
    "-b 8 --weights w --no-replacement --num-samples 9": lambda **seed: rows(
        bc.WeightedRandomSampler(TABLE["w"], 9, False, **seed)
    ),
    "-b 8 --shuffle --rng torch --world-size 3 --rank 2": lambda **seed: rows(
        bc.DistributedSampler(DATA, 3, 2, **seed)
    ),
    "-b 8 --shuffle --rng torch --world-size 3 --rank 2 --uneven drop": lambda **seed: rows(
        bc.DistributedSampler(DATA, 3, 2, drop_last=True, **seed)
    ),
    "-b 8 --sampler balanced --stratify y": whole(bc.BalancedBatchSampler, "y", 8),
    "-b 8 --sampler balanced --stratify y --no-replacement": whole(
        bc.BalancedBatchSampler, "y", 8, replacement=False
    ),
    "-b 8 --sampler balanced --stratify y --num-samples 20 --drop-last": whole(
        bc.BalancedBatchSampler, "y", 8, num_samples=20, drop_last=True
    ),
    "-b 8 --stratify y": whole(bc.StratifiedBatchSampler, "y", 8, shuffle=False),
    "-b 8 --stratify y --shuffle --world-size 3 --rank 1": whole(bc.StratifiedBatchSampler, "y", 8, **RANK),
    "-b 8 --group g --shuffle": whole(bc.GroupedBatchSampler, "g", 8),
    "-b 3 --group g --shuffle --oversize drop": whole(bc.GroupedBatchSampler, "g", 3, oversize="drop"),
    "-b 8 --length n --shuffle": whole(bc.BucketedBatchSampler, "n", 8),
    "--sampler bucketed --length n --shuffle --max-tokens 90 --budget padded "
    "--world-size 3 --rank 1 --uneven pad": whole(
        bc.BucketedBatchSampler, "n", max_tokens=90, budget="padded", uneven="pad", **RANK
    ),
}


def commanded(flags, seed=7, epochs=3):
    lines = split(TABLE, *flags.split(), "--seed", seed, "--epochs", epochs).batches
    return [[line["indices"] for line in lines if line["epoch"] == epoch] for epoch in range(epochs)]


@pytest.mark.parametrize("flags", CASES)
@pytest.mark.parametrize("dataset", [DATA, np.arange(ROWS)], ids=["samples", "array"])
def test_a_seed_gives_the_batches_of_the_command(flags, dataset):
    wanted, loader = commanded(flags), bc.DataLoader(dataset, **CASES[flags](seed=7))
    for epoch in wanted:
        assert len(loader) == len(epoch)
        assert listed(loader) == epoch
    loader.set_epoch(1)
    assert listed(loader) == wanted[1]


@pytest.mark.parametrize("flags", CASES)
def test_a_sampler_alone_gives_them_too(flags):
    wanted, loader = commanded(flags), bc.DataLoader(DATA, **CASES[flags](seed=7))
    sampler = loader.batch_sampler
    for epoch in range(3):
        if isinstance(loader.sampler, bc.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        assert list(sampler) == wanted[epoch]
        sampler = (
            sampler
            if isinstance(loader.sampler, bc.DistributedSampler)
            else pickle.loads(pickle.dumps(sampler))
        )


@pytest.mark.parametrize("flags", ["-b 8 --weights w", "-b 8 --stratify y --shuffle --world-size 3 --rank 1"])
def test_a_sampler_without_a_seed_takes_the_loaders(flags):
    assert listed(bc.DataLoader(DATA, **CASES[flags](), seed=7)) == commanded(flags)[0]


def test_a_drawn_seed_is_logged_and_gives_the_result_again(caplog):
    loader = bc.DataLoader(DATA, 8, True)
    epochs = [listed(loader), listed(loader)]
    ((_, level, message),) = caplog.record_tuples
    assert (level, int(re.search(r"seed=(\d+)", message)[1])) == (logging.WARNING, loader.seed)
    assert epochs == commanded("-b 8 --shuffle", loader.seed, 2)
    assert listed(bc.DataLoader(DATA, 8, True)) != epochs[0]


def test_a_numpy_generator_supplies_the_seed():
    generator = np.random.default_rng(1)
    twin = copy.deepcopy(generator)
    first, second, again = (
        listed(bc.DataLoader(DATA, 8, True, generator=own_generator))
        for own_generator in (generator, generator, twin)
    )
    assert first == again != second


def test_the_epoch_may_be_set_on_the_sampler():
    flags = "-b 8 --shuffle --rng torch --world-size 3 --rank 2"
    loader = bc.DataLoader(DATA, **CASES[flags](seed=7))
    for epoch in (2, 2, 0):
        loader.sampler.set_epoch(epoch)
        assert listed(loader) == commanded(flags)[epoch]


def test_len_is_that_of_the_epoch_under_way():
    loader = bc.DataLoader(DATA, **CASES["-b 8 --group g --shuffle"](seed=7))
    counts = [len(batch) for batch in commanded("-b 8 --group g --shuffle", epochs=20)]
    assert len(set(counts)) > 1
    assert [[len(loader) for _ in loader] for _ in counts] == [[count] * count for count in counts]
    sampler = loader.batch_sampler
    sampler.set_epoch(0)
    assert [[len(sampler) for _ in sampler] for _ in counts] == [[count] * count for count in counts]


@pytest.mark.parametrize(
    "kind",
    [
        lambda groups: np.array(groups, float),
        lambda groups: np.array(groups, float)[:, None],
        lambda groups: pd.Series(groups, index=range(ROWS, 0, -1), dtype="Int64"),
        lambda groups: pd.Categorical(groups),
        lambda groups: pa.chunked_array([groups[:5], groups[5:]]),
        lambda groups: [None if group is None else ("user", group) for group in groups],
    ],
)
def test_keys_of_any_kind(kind):
    sampler = bc.GroupedBatchSampler(kind(TABLE["g"]), 8, seed=7)
    assert list(sampler) == commanded("-b 8 --group g --shuffle")[0]


def test_sequences_are_measured():
    sampler = bc.BucketedBatchSampler(["x" * length for length in TABLE["n"]], 8, seed=7)
    assert list(sampler) == commanded("-b 8 --length n --shuffle")[0]


@pytest.mark.parametrize("rng", ["native", "torch"])
def test_random_split_picks_the_rows_of_the_command(rng):
    parts = bc.random_split(DATA, [40, 10, 3], seed=7, rng=rng)
    wanted = split(TABLE, "-b", 99, "--splits", "a=40,b=10,c=3", "--seed", 7, "--rng", rng).each("indices")
    assert [list(part) for part in parts] == wanted


def test_random_split_rounds_shares_as_torch_does():
    assert [len(part) for part in bc.random_split(range(100), [0.71, 0.29], seed=0)] == [72, 28]
    with pytest.warns(UserWarning, match="split 1 is empty"):
        bc.random_split(range(2), [0.9, 0.1], seed=0)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: bc.GroupedBatchSampler("aaab", 2), "group 'a' has 3 rows, more than batch_size=2"),
        (lambda: bc.BucketedBatchSampler([1, 2]), "batch_size, max_tokens or both"),
        (lambda: bc.BucketedBatchSampler([1, -2], 1), "length 1 is -2"),
        (lambda: bc.BucketedBatchSampler([1, None], 1), "length 1 is None"),
        (lambda: bc.BalancedBatchSampler(["a", "b"], 0), "batch_size must be a positive int"),
        (lambda: bc.StratifiedBatchSampler(["a", "b"], 1, world_size=2), "needs a rank"),
        (lambda: list(bc.StratifiedBatchSampler(["a", "b"], 1, world_size=2, rank=0)), "needs a seed"),
        (lambda: list(bc.WeightedRandomSampler([1, 0], 2, False, seed=0)), "1 weights are above 0"),
        (lambda: bc.RandomSampler(DATA, True, rng="python"), 'rng="python" has no order'),
        (lambda: bc.DataLoader(DATA, seed=-1), "seed must be"),
        (lambda: bc.DataLoader(DATA, seed=1, generator=np.random.default_rng()), "not both"),
        (lambda: bc.DataLoader(DATA, generator=5), "seed="),
        (lambda: bc.DataLoader(DATA, rng="jax"), "rng must be one of"),
        (lambda: bc.DataLoader(DATA, sampler=[0], rng="torch"), "give it to the sampler"),
        (lambda: bc.DataLoader(DATA, sampler=bc.GroupedBatchSampler(["a", "b"], 2)), "as batch_sampler"),
        (lambda: bc.DataLoader(pd.DataFrame(TABLE)), "TableDataset"),
        (lambda: bc.DataLoader(DATA, output="list"), "output must be one of"),
    ],
)
def test_refusals(call, phrase):
    with pytest.raises(bc.BatchcliError, match=re.escape(phrase)):
        call()


def test_a_seed_that_a_used_sampler_cannot_take_gets_a_warning(caplog):
    sampler = bc.RandomSampler(range(9))
    assert [bc.DataLoader(range(9), sampler=sampler, seed=seed).seed for seed in (1, 1, 2)] == [1, 1, 1]
    assert caplog.messages == [
        "this RandomSampler keeps seed 1 from an earlier DataLoader; make a new one for seed 2"
    ]


def test_a_sampler_made_for_fewer_rows_gets_a_warning(caplog):
    for rows in (4, 10):
        bc.DataLoader(range(rows), batch_sampler=bc.StratifiedBatchSampler([0, 1, 0, 1], 2))
    assert caplog.messages == [
        "the StratifiedBatchSampler was made for 4 rows, so the rest of the dataset's 10 are left out"
    ]
