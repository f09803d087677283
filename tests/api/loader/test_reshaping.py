"""Resuming at another batch size or number of ranks, and loaders under a framework's calls."""

import json
from itertools import islice

import pytest

import batchcli as bc
from tests.api.support import listed

DATA = list(range(120))
GROUPS, LENGTHS = [row // 3 for row in DATA], [1 + row % 9 for row in DATA]
SAMPLERS = {
    "distributed": lambda size, **ranks: bc.BatchSampler(
        bc.DistributedSampler(DATA, ranks["world_size"], ranks["rank"], seed=3), size, False
    ),
    "mixed": lambda size, **ranks: bc.MixedBatchSampler([90, 30], [3, 1], size, seed=3, **ranks),
    "grouped": lambda size, **ranks: bc.GroupedBatchSampler(GROUPS, 2 * size, seed=3, **ranks),
    "packed": lambda size, **ranks: bc.PackedBatchSampler(LENGTHS, 20, seed=3, **ranks),
    "stratified": lambda size, **ranks: bc.StratifiedBatchSampler(
        [row % 2 for row in DATA], 6, seed=3, **ranks
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_runs_of_other_shapes_make_up_the_epoch(name):
    seen, state = [], None
    # The second shape comes twice, so that a state is also resumed as it is.
    for ranks, size, steps in [(2, 6, 2), (3, 4, 1), (3, 4, 2), (4, 3, None)]:
        loaders = [
            bc.DataLoader(DATA, batch_sampler=SAMPLERS[name](size, world_size=ranks, rank=rank))
            for rank in range(ranks)
        ]
        for loader in loaders:
            loader.load_state_dict(state) if state else loader.set_epoch(2)
            seen += (row for batch in listed(islice(loader, steps)) for row in batch)
        state = json.loads(json.dumps(loaders[0].state_dict()))
        assert (state["epoch"], state["samples"]) == ((2, len(seen)) if steps else (3, 0))
    assert sorted(seen) == DATA


def test_another_batch_size_goes_on_in_the_same_order():
    whole = bc.DataLoader(DATA, 120, True, seed=1)
    (order,), (later,) = listed(whole), listed(whole)
    first, resumed = (bc.DataLoader(DATA, size, True, seed=1) for size in (7, 100))
    list(islice(first, 2))
    resumed.load_state_dict(first.state_dict())
    assert listed(resumed) == [order[14:114], order[114:]]
    assert listed(resumed) == [later[:100], later[100:]]


def test_what_cannot_change_is_named():
    def resume(first, second):
        next(iter(first))
        second.load_state_dict(first.state_dict())
        next(iter(second))

    bucketed = (
        bc.DataLoader(DATA, batch_sampler=bc.BucketedBatchSampler(LENGTHS, size, seed=0)) for size in (4, 5)
    )
    with pytest.raises(bc.OptionError, match=r"batch_size=4.*only between epochs"):
        resume(*bucketed)
    with pytest.raises(bc.OptionError, match=r"batch_size=4.*batchcli's samplers"):
        resume(*(bc.DataLoader(DATA, size, sampler=DATA) for size in (4, 5)))
    weighted = (
        bc.DataLoader(DATA, size, sampler=bc.WeightedRandomSampler(DATA[size:], 50, seed=0))
        for size in (4, 5)
    )
    with pytest.raises(bc.OptionError, match="does not repeat the order"):
        resume(*weighted)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_that_is_set_after_iter_counts(workers):
    alone = bc.DataLoader(DATA, 60, True, seed=1)
    wanted = [listed(alone) for _ in range(4)]
    for epoch in range(3):
        loader = bc.DataLoader(DATA, 60, True, seed=1, num_workers=workers)
        batches = iter(loader)
        loader.sampler.set_epoch(epoch)
        assert [listed(batches), listed(loader)] == wanted[epoch : epoch + 2]


def test_a_loader_with_no_rank_in_a_distributed_job_says_so_once(caplog, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    list(bc.DataLoader(DATA, 60, sampler=bc.DistributedSampler(DATA, 2, 0)))
    assert not caplog.text
    loader = bc.DataLoader(DATA, 60)
    assert listed(loader) == listed(loader)
    assert caplog.text.count("one of 2 processes") == 1


@pytest.mark.parametrize(
    "sampler",
    [
        bc.GroupedBatchSampler,
        bc.BalancedBatchSampler,
        bc.BucketedBatchSampler,
        bc.PackedBatchSampler,
        bc.WeightedRandomSampler,
    ],
)
def test_a_name_is_not_taken_for_a_column(sampler):
    with pytest.raises(bc.InputError, match=r"a column's values, not the name 'user'"):
        sampler("user", 8)
