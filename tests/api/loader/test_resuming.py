"""A loader's state, given to a loader that is not quite the same."""

import json
from itertools import islice

import numpy as np
import pytest

import batchcli as bc
from tests.api.support import listed

ROWS = range(40)


def after_one_batch(loader):
    next(iter(loader))
    return loader.state_dict()


@pytest.mark.parametrize(
    "settings",
    [
        lambda variant: {"batch_size": 8, "sampler": bc.SubsetRandomSampler(ROWS[variant::2])},
        lambda variant: {"batch_size": 8, "sampler": bc.WeightedRandomSampler([variant, 1] * 20, 40)},
        lambda variant: {"batch_sampler": bc.GroupedBatchSampler(np.arange(40) // (2 + variant), 8)},
    ],
)
def test_a_sampler_whose_data_has_changed_is_refused(settings):
    saved, resumed = (bc.DataLoader(ROWS, **settings(variant), seed=0) for variant in (0, 1))
    resumed.load_state_dict(after_one_batch(saved))
    with pytest.raises(bc.OptionError, match="have changed"):
        iter(resumed)


@pytest.mark.parametrize(
    "settings",
    [
        lambda rank: {"batch_size": 4, "sampler": bc.DistributedSampler(ROWS, 2, rank)},
        lambda rank: {
            "batch_size": None,
            "sampler": bc.DistributedSampler(ROWS, 2, rank),
            "collate_fn": np.array,
        },
        lambda rank: {"batch_sampler": bc.StratifiedBatchSampler([0, 1] * 20, 4, world_size=2, rank=rank)},
    ],
)
def test_a_state_passes_from_rank_to_rank_and_back(settings):
    first, second, resumed, unbroken = (
        bc.DataLoader(ROWS, **settings(rank), seed=0) for rank in (0, 1, 0, 0)
    )
    second.load_state_dict(after_one_batch(first))
    resumed.load_state_dict(after_one_batch(second))
    assert listed(resumed) == listed(unbroken)[2:]


def test_a_state_replaces_the_seed_that_a_numpy_generator_gave():
    saved, resumed, unbroken = (
        bc.DataLoader(ROWS, 4, True, generator=np.random.default_rng(seed)) for seed in (0, 1, 0)
    )
    resumed.load_state_dict(after_one_batch(saved))
    assert listed(resumed) == listed(unbroken)[1:]


@pytest.mark.parametrize(
    "make_sampler",
    [
        lambda: bc.RandomSampler(ROWS),
        lambda: bc.SubsetRandomSampler("abcdefgh", seed=1),
        lambda: bc.StratifiedBatchSampler([0, 1] * 20, 4),
    ],
)
@pytest.mark.parametrize("taken", [3, None])
def test_a_sampler_resumes_from_its_own_state(make_sampler, taken):
    sampler, resumed = make_sampler(), make_sampler()
    list(sampler)
    keys = iter(sampler)
    list(islice(keys, taken))
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    assert [list(resumed), list(resumed)] == [list(keys if taken else sampler), list(sampler)]


def test_an_iterator_that_is_never_used_costs_no_epoch_and_no_state():
    loader, resumed, unbroken = (bc.DataLoader(ROWS, 4, True, seed=0) for _ in range(3))
    iter(loader)
    resumed.load_state_dict(after_one_batch(loader))
    iter(resumed)
    assert listed(resumed) == listed(unbroken)[1:]
