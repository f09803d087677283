"""`batchcli.torch`, beside the installed torch."""

import copy
import inspect
import json
import pickle
import random
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import pytest

import batchcli as bc
from tests.api.support import Stream, described, listed
from tests.support import SAMPLES

torch = pytest.importorskip("torch")
td, bt = torch.utils.data, pytest.importorskip("batchcli.torch")
pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:This process .* is multi-threaded"
)
SHARED = [it for it in bt.__all__ if hasattr(td, it)]
DATA = list(range(23))


class Noisy(td.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        in_worker = (random.random(), np.random.random()) if td.get_worker_info() else ()
        return index, torch.rand(2), in_worker


class Own(td.Sampler):
    def __iter__(self):
        yield from torch.randperm(23).tolist()


class Jitter(td.IterableDataset):
    def __iter__(self):
        return (torch.rand(()) for _ in range(9))


CALLS = [
    "DataLoader(pairs, 5, True)",
    "DataLoader(pairs, 5, True, drop_last=True, num_workers=2)",
    "DataLoader(pairs, 5, True, num_workers=1, persistent_workers=True)",
    "DataLoader(pairs, None, True)",
    "DataLoader(pairs, 5, True, collate_fn=lambda it: [type(it).__name__, it])",
    "DataLoader(pairs, 5, sampler=RandomSampler(pairs, True, 70))",
    "DataLoader(pairs, 5, sampler=RandomSampler(pairs, False, 50))",
    "DataLoader(pairs, 5, sampler=RandomSampler(pairs), generator=torch.Generator().manual_seed(3))",
    "DataLoader(pairs, 5, sampler=SubsetRandomSampler(DATA[2:]))",
    "DataLoader(pairs, 5, sampler=WeightedRandomSampler(DATA, 19, False))",
    "DataLoader(pairs, 5, sampler=DistributedSampler(pairs, 2, 1))",
    "DataLoader(pairs, 5, sampler=td.RandomSampler(pairs))",
    "DataLoader(pairs, 5, sampler=Own())",
    "DataLoader(pairs, batch_sampler=BatchSampler(RandomSampler(pairs), 4, True))",
    "DataLoader(random_split(pairs + pairs, [0.7, 0.3])[0], 5, True)",
    "DataLoader([{'a': np.float32(it), 'b': str(it), 'c': np.ones(2)} for it in DATA], 5, True)",
    "DataLoader([np.ones(2) * it for it in DATA], None)",
    "DataLoader(Noisy(), 2, True)",
    "DataLoader(Noisy(), 2, True, num_workers=2)",
    "DataLoader(Jitter(), 2)",
    "DataLoader(Jitter(), 2, num_workers=2)",
]


def made(call, library, seed=0):
    torch.manual_seed(seed)
    pairs = library.TensorDataset(torch.arange(46.0).view(23, 2), torch.arange(23))
    return eval(call, globals() | {it: getattr(library, it) for it in SHARED} | {"pairs": pairs})


@pytest.mark.parametrize("name", SHARED)
def test_names_are_torchs_with_only_keywords_added(name):
    ours, theirs = getattr(bt, name), getattr(td, name)
    assert not inspect.isclass(theirs) or issubclass(ours, theirs)
    mine, others = (
        [(it.name, it.kind, it.default) for it in inspect.signature(each).parameters.values()]
        for each in (ours, theirs)
    )
    assert mine[: len(others)] == others
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in mine[len(others) :])


@pytest.mark.parametrize("call", CALLS)
def test_batches_and_the_global_generator_are_torchs(call):
    def epochs(library):
        loader, found = made(call, library), []
        for _ in range(3):
            batches = iter(loader)
            found += [torch.rand(()), list(batches)]
        return described(found), torch.get_rng_state().tolist()

    assert epochs(bt) == epochs(td)


@pytest.mark.parametrize(
    "call", [it for it in CALLS if "Noisy(), 2, True, num" not in it and "random_split" not in it]
)
@pytest.mark.parametrize("count", [2, None])
def test_a_state_resumes_this_epoch_and_the_next(call, count):
    loader = made(call, bt)
    list(loader)
    list(islice(batches := iter(loader), count))
    state = json.loads(json.dumps(loader.state_dict()))
    wanted = described([list(batches if count else loader), list(loader)])
    resumed = made(call, bt, seed=1)
    resumed.load_state_dict(state)
    assert described([list(resumed), list(resumed)]) == wanted


def test_a_seed_gives_the_commands_order_and_leaves_torch_alone():
    before = torch.get_rng_state()
    assert listed(bt.DataLoader(DATA, 5, True, seed=3)) == listed(bc.DataLoader(DATA, 5, True, seed=3))
    assert (
        bt.random_split(DATA, [20, 3], seed=1)[1].indices == bc.random_split(DATA, [20, 3], seed=1)[1].indices
    )
    assert torch.equal(torch.get_rng_state(), before)


def test_batch_samplers_follow_torchs_seed_and_keep_their_length():
    groups = np.random.default_rng(0).integers(0, 70, 300).tolist()

    def epochs(seed, **ranks):
        torch.manual_seed(seed)
        sampler = bt.GroupedBatchSampler(groups, 12, seed=seed if ranks else None, **ranks)
        sampler = pickle.loads(pickle.dumps(sampler))
        return [list(sampler) for _ in range(12)]

    assert epochs(0) == epochs(0) != epochs(1)
    plain = bc.GroupedBatchSampler(groups, 12, seed=0)
    assert len({len(list(plain)) for _ in range(12)}) > 1
    for by_rank in ([epochs(1)], [epochs(0, world_size=2, rank=it) for it in range(2)]):
        assert len({len(batches) for own in by_rank for batches in own}) == 1
        for epoch in zip(*by_rank, strict=True):
            batches = [batch for own in epoch for batch in own]
            assert sorted(it for batch in batches for it in batch) == list(range(300))
            assert sum(len({groups[it] for it in batch}) for batch in batches) == len(set(groups))


@pytest.mark.parametrize("part", [lambda it: it, lambda it: bt.Subset(it, range(5, 900, 2))])
def test_the_parts_of_a_loader_give_its_batches_in_torchs(part):
    """As Accelerate uses them."""
    table = bt.TableDataset(SAMPLES / "churn.csv", label="churned", quiet=True)
    for dataset in map(part, (table, bt.TensorDataset(np.arange(1000), torch.ones(1000, 2)))):
        ours = bt.DataLoader(dataset, 64)
        for collate in (
            ours.collate_fn,
            td.default_collate,
            lambda it: td.default_collate(sorted(it, key=len)),
        ):
            theirs = td.DataLoader(dataset, batch_sampler=ours.batch_sampler, collate_fn=collate)
            assert (
                described(list(theirs))
                == described(list(ours))
                == described(list(td.DataLoader(dataset, 64)))
            )


def test_tables_and_shards_give_tensors():
    options = {"label": "long", "features": "tokens", "pad": 0}
    table = bt.TableDataset(SAMPLES / "texts.jsonl", **options)
    bc.split(SAMPLES / "texts.jsonl", batch_size=16, output="out", **options)
    assert all(map(torch.is_tensor, [*table[3], *bt.ShardDataset("out")[0]]))
    wanted = described(list(bt.DataLoader(bt.ShardDataset("out"), None)))
    assert described(list(bt.DataLoader(table, 16))) == described(list(td.DataLoader(table, 16))) == wanted


class Slow(td.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(0 if index else 0.5)
        return index


def test_what_else_torch_does():
    found = listed(bt.DataLoader(Slow(), num_workers=2, in_order=False))
    assert found != sorted(found) == [[it] for it in range(6)]
    doubled = bt.DataLoader(
        type("Twice", (Stream,), {"__iter__": lambda _: iter(range(2))})(2), None, num_workers=2
    )
    assert len(doubled) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        list(doubled)
    pipe = td.datapipes.iter.IterableWrapper(range(6)).sharding_filter()
    assert listed(bt.DataLoader(pipe, 6, num_workers=2)) == [[0, 2, 4], [1, 3, 5]]
    loader = bt.DataLoader(DATA, 5, True, seed=1)
    assert listed(copy.deepcopy(loader)) == listed(pickle.loads(pickle.dumps(loader))) == listed(loader)


def test_the_plain_library_says_what_it_does_not_follow(caplog):
    bc.random_split(DATA, [20, 3])
    list(bc.DataLoader(DATA, 23, num_workers=1))
    assert caplog.text.count("batchcli.torch, which follows torch.manual_seed") == 2
    sampler = pickle.loads(pickle.dumps(bc.DistributedSampler(DATA, 2, 1, seed=4)))
    assert isinstance(sampler, td.DistributedSampler)
    assert list(sampler) == list(td.DistributedSampler(DATA, 2, 1, seed=4))


def test_only_this_module_imports_torch():
    script = "import sys; from batchcli import *; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", script]) == 0


@pytest.mark.parametrize("epoch", range(1, 7))
def test_a_redrawn_epoch_resumes_at_another_batch_size(epoch):
    groups = np.random.default_rng(epoch).integers(0, 30, 61)
    first, resumed = (
        bt.DataLoader(range(61), batch_sampler=bt.GroupedBatchSampler(groups, it, seed=0)) for it in (6, 8)
    )
    first.set_epoch(epoch)
    before = listed(islice(first, 4))
    resumed.load_state_dict(first.state_dict())
    assert sorted(it for batch in before + listed(resumed) for it in batch) == list(range(61))


def test_under_accelerate_a_loop_that_breaks_gets_new_rows():
    prepare = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare
    data = range(1000)
    for settings in (
        {"batch_size": 8, "shuffle": True},
        {"batch_size": 8, "shuffle": True, "seed": 1},
        {"batch_sampler": bt.StratifiedBatchSampler([0, 1] * 500, 8)},
    ):
        loader = prepare(bt.DataLoader(data, **settings))
        firsts = [next(iter(loader)).tolist() for _ in range(3)]
        assert len(set(map(tuple, firsts))) == 3
        loader.set_epoch(0)
        assert next(iter(loader)).tolist() == firsts[0]
    assert listed(prepare(bt.DataLoader(data, 8, True))) != listed(prepare(bt.DataLoader(data, 8, True)))


def test_wrappers_and_subclasses_keep_their_say():
    class Shifted:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __getitem__(self, index):
            return self.inner[index][0] + 100

        def __len__(self):
            return 2

    class Endless(bt.DataLoader):
        def __init__(self, dataset):
            self.seed = "mine"
            super().__init__(dataset)
            object.__setattr__(self, "batch_sampler", [[1], [1], [0]])

    tensors = bt.TensorDataset(torch.arange(2))
    for inner in (tensors, tensors + tensors, bt.TableDataset({"x": [0, 1]})):
        assert (
            listed(bt.DataLoader(Shifted(inner), 2))
            == listed(td.DataLoader(Shifted(inner), 2))
            == [[100, 101]]
        )
    assert (listed(Endless(DATA)), Endless(DATA).seed) == ([[1], [1], [0]], "mine")


def test_holdouts_follow_torchs_seed():
    def held_out(seed):
        torch.manual_seed(seed)
        return bt.TableDataset.splits({"x": range(50)}, splits="train=.8,test=.2")["test"][:].tolist()

    assert held_out(0) == held_out(0) != held_out(1)
