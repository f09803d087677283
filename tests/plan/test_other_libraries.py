"""--rng, against known answers and against the libraries themselves. The torch tests run where it is installed."""

import random

import numpy as np
import pandas as pd
import pytest

from batchcli.plan.foreign import Twister, torch_permutation
from tests.support import ids, split

WEIGHTS = {"x": range(6), "w": range(1, 7)}


def orders(table, *arguments):
    return split(table, "-b", 10**6, *arguments).each("indices")


@pytest.mark.parametrize(
    ("table", "arguments", "wanted"),
    [
        (ids(10), "torch --shuffle --epochs 2", "6540892137 3658942071"),
        (ids(10), "torch --shuffle --start-epoch 1", "3658942071"),
        (ids(10), "torch --replacement --num-samples 8", "27646504"),
        (ids(10), "torch --num-samples 10", "2618450937"),
        (WEIGHTS, "torch --weights w --num-samples 5", "11114"),
        (WEIGHTS, "torch --weights w --num-samples 5 --no-replacement", "31205"),
        (ids(10), "torch --splits a=.45,b=.35,c=.2", "26184 509 37"),
        (ids(10), "torch --shuffle --world-size 3 --rank 1 --start-epoch 1", "4578"),
        (ids(10), "python --shuffle", "7328569401"),
        (ids(10), "numpy --shuffle", "5607324918"),
        (ids(10), "sklearn --shuffle", "8150729436"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_known_answers(table, arguments, wanted):
    found = orders(table, "--seed", 42, "--rng", *arguments.split())
    assert " ".join("".join(map(str, batch)) for batch in found) == wanted


@pytest.mark.parametrize(("seed", "wanted"), [(2**32 + 42, "2618450937"), (2**64 - 1, "1462058793")])
def test_torch_uses_the_low_half_of_a_seed(seed, wanted):
    assert orders(ids(10), "--rng", "torch", "--num-samples", 10, "--seed", seed) == [list(map(int, wanted))]


@pytest.mark.parametrize("count", [1, 2, 3, 64, 65, 1000, 70_000])
@pytest.mark.parametrize("seed", [0, 2**40 + 1])
def test_python(count, seed):
    source, wanted = random.Random(seed), [list(range(count)) for _ in range(2)]
    for order in wanted:
        source.shuffle(order)
    assert (
        orders({"x": range(count)}, "--rng", "python", "--shuffle", "--seed", seed, "--epochs", 2) == wanted
    )


def test_numpy_and_pandas():
    source = np.random.default_rng(5)
    wanted = [source.permutation(100).tolist() for _ in range(2)]
    assert orders(ids(100), "--rng", "numpy", "--shuffle", "--seed", 5, "--epochs", 2) == wanted
    wanted = [pd.Series(range(100)).sample(frac=1, random_state=5).tolist()]
    assert orders(ids(100), "--rng", "sklearn", "--shuffle", "--seed", 5) == wanted


def test_torchs_way_with_over_200_million_rows():
    words = np.random.RandomState(3).randint(0, 2**32, 10_000, np.uint32).tolist()
    wanted = []
    for step in range(5000):
        target = (words[2 * step] << 32 | words[2 * step + 1]) % (step + 1)
        wanted.append(wanted[target] if target < step else step)
        wanted[target] = step
    assert torch_permutation(Twister.like_torch(3), 5000, large_from=5000).tolist() == wanted


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def batches_of(loader, epochs, sampler=None):
    found = []
    for epoch in range(epochs):
        if sampler is not None:
            sampler.set_epoch(epoch)
        found += [batch.tolist() for batch in loader]
    return found


def ours(table, *arguments):
    return split(table, "--rng", "torch", "--seed", 9, "--epochs", 3, *arguments).each("indices")


@pytest.mark.parametrize(("count", "size"), [(1, 1), (10, 3), (12, 3), (30_000, 7000)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_live_data_loader(torch, count, size, drop_last):
    loader = torch.utils.data.DataLoader(
        range(count), size, True, drop_last=drop_last, generator=torch.Generator().manual_seed(9)
    )
    assert ours(ids(count), "--shuffle", "-b", size, *["--drop-last"] * drop_last) == batches_of(loader, 3)


@pytest.mark.parametrize("draws", [1, 20, 50, 120])
@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_live_samplers(torch, draws, replacement, weighted):
    data, generator = torch.utils.data, torch.Generator().manual_seed(9)
    weights = np.random.default_rng(0).random(50)
    draws = min(draws, 50) if weighted and not replacement else draws
    if weighted:
        sampler = data.WeightedRandomSampler(weights, draws, replacement, generator)
    else:
        sampler = data.RandomSampler(range(50), replacement, draws, generator)
    arguments = [
        "--num-samples",
        draws,
        "--replacement" if replacement else "--no-replacement",
        *["--weights", "w"] * weighted,
    ]
    assert ours({"x": range(50), "w": weights}, "-b", 8, *arguments) == batches_of(
        data.DataLoader(range(50), 8, sampler=sampler), 3
    )


@pytest.mark.parametrize(("count", "ranks"), [(1, 4), (23, 3), (24, 4)])
@pytest.mark.parametrize("rule", ["pad", "drop"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_live_distributed_sampler(torch, count, ranks, rule, shuffle):
    for rank in range(ranks):
        sampler = torch.utils.data.DistributedSampler(range(count), ranks, rank, shuffle, 9, rule == "drop")
        wanted = batches_of(torch.utils.data.DataLoader(range(count), 3, sampler=sampler), 3, sampler)
        assert (
            ours(
                ids(count),
                "-b",
                3,
                "--world-size",
                ranks,
                "--rank",
                rank,
                "--uneven",
                rule,
                *["--shuffle"] * shuffle,
            )
            == wanted
        )


@pytest.mark.parametrize("sizes", [(0.71, 0.29), (0.5, 0.25, 0.25), (90, 10)], ids=str)
def test_live_random_split(torch, sizes):
    parts = torch.utils.data.random_split(range(100), sizes, torch.Generator().manual_seed(9))
    splits = ",".join(f"s{nth}={size}" for nth, size in enumerate(sizes))
    assert orders(ids(100), "--rng", "torch", "--seed", 9, "--splits", splits) == [
        list(part.indices) for part in parts
    ]
