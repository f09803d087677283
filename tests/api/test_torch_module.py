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
SHARED = [name for name in bt.__all__ if hasattr(td, name)]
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


class Eager(td.Sampler):
    """It draws when `iter` is called, and not at its first key."""

    def __iter__(self):
        return iter(torch.randperm(20).view(5, 4).tolist())


class Jitter(td.IterableDataset):
    def __iter__(self):
        return (torch.rand(()) for _ in range(9))


CALLS = [
    "DataLoader(pairs, 5, True)",
    "DataLoader(pairs, 5, True, drop_last=True, num_workers=2)",
    "DataLoader(pairs, 5, True, num_workers=1, persistent_workers=True)",
    "DataLoader(pairs, None, True)",
    "DataLoader(pairs, 5, True, collate_fn=lambda samples: [type(samples).__name__, samples])",
    "DataLoader(pairs, 5, sampler=RandomSampler(pairs, True, 70))",
    "DataLoader(pairs, 5, sampler=RandomSampler(pairs, False, 50))",
    "DataLoader(pairs, 5, sampler=RandomSampler(pairs), generator=torch.Generator().manual_seed(3))",
    "DataLoader(pairs, 5, sampler=SubsetRandomSampler(DATA[2:]))",
    "DataLoader(pairs, 5, sampler=WeightedRandomSampler(DATA, 19, False))",
    "DataLoader(pairs, 5, sampler=DistributedSampler(pairs, 2, 1))",
    "DataLoader(pairs, 5, sampler=td.RandomSampler(pairs))",
    "DataLoader(pairs, 5, sampler=Own())",
    "DataLoader(pairs, batch_sampler=Eager())",
    "DataLoader(pairs, batch_sampler=Eager(), num_workers=1)",
    "DataLoader(pairs, 5, True, generator=torch.default_generator)",
    "DataLoader(pairs, batch_sampler=BatchSampler(RandomSampler(pairs), 4, True))",
    "DataLoader(random_split(pairs + pairs, [0.7, 0.3])[0], 5, True)",
    "DataLoader([{'a': np.float32(row), 'b': str(row), 'c': np.ones(2)} for row in DATA], 5, True)",
    "DataLoader([np.ones(2) * row for row in DATA], None)",
    "DataLoader(Noisy(), 2, True)",
    "DataLoader(Noisy(), 2, True, num_workers=2)",
    "DataLoader(Jitter(), 2)",
    "DataLoader(Jitter(), 2, num_workers=2)",
]


def made(call, library, seed=0):
    torch.manual_seed(seed)
    pairs = library.TensorDataset(torch.arange(46.0).view(23, 2), torch.arange(23))
    return eval(call, globals() | {name: getattr(library, name) for name in SHARED} | {"pairs": pairs})


@pytest.mark.parametrize("name", SHARED)
def test_names_are_torchs_with_only_keywords_added(name):
    ours, theirs = getattr(bt, name), getattr(td, name)
    assert not inspect.isclass(theirs) or issubclass(ours, theirs)
    mine, others = (
        [
            (parameter.name, parameter.kind, parameter.default)
            for parameter in inspect.signature(each).parameters.values()
        ]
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
    "call", [call for call in CALLS if "Noisy(), 2, True, num" not in call and "random_split" not in call]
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
    for by_rank in ([epochs(1)], [epochs(0, world_size=2, rank=rank) for rank in range(2)]):
        assert len({len(batches) for own in by_rank for batches in own}) == 1
        for epoch in zip(*by_rank, strict=True):
            batches = [batch for own in epoch for batch in own]
            assert sorted(row for batch in batches for row in batch) == list(range(300))
            assert sum(len({groups[row] for row in batch}) for batch in batches) == len(set(groups))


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
    assert found != sorted(found) == [[number] for number in range(6)]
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
        bt.DataLoader(range(61), batch_sampler=bt.GroupedBatchSampler(groups, size, seed=0))
        for size in (6, 8)
    )
    first.set_epoch(epoch)
    before = listed(islice(first, 4))
    resumed.load_state_dict(first.state_dict())
    assert sorted(row for batch in before + listed(resumed) for row in batch) == list(range(61))


def test_wrappers_and_subclasses_keep_their_say():
    class Shifted:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return self.forward(name)

        def forward(self, name):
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
    table = bt.TableDataset({"x": [0, 1]})
    for inner in (tensors, tensors + tensors, table, table + table):
        assert (
            listed(bt.DataLoader(Shifted(inner), 2))
            == listed(td.DataLoader(Shifted(inner), 2))
            == [[100, 101]]
        )
    for inner in (bt.Subset(tensors, [0, 1]), bt.TableDataset({"x": [0, 1]}, transform=lambda batch: batch)):
        assert listed(bt.DataLoader(Shifted(inner), 2)) == [[100, 101]]
        assert listed(bc.DataLoader(bc.Subset(Shifted(inner), [1, 0]), 2)) == [[101, 100]]
    assert (listed(Endless(DATA)), Endless(DATA).seed) == ([[1], [1], [0]], "mine")


def test_holdouts_follow_torchs_seed():
    def held_out(seed):
        torch.manual_seed(seed)
        return bt.TableDataset.splits({"x": range(50)}, splits="train=.8,test=.2")["test"][:].tolist()

    assert held_out(0) == held_out(0) != held_out(1)


@pytest.mark.parametrize("size", [None, 5, 23])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "draws", [{}, {"num_samples": 10}, {"num_samples": 50}, {"replacement": True}], ids=str
)
def test_a_generator_is_where_torch_leaves_it_after_every_batch(size, drop_last, draws):
    def trace(library):
        generator = torch.Generator().manual_seed(1)
        sampler = library.RandomSampler(DATA, generator=generator, **draws)
        loader = library.DataLoader(DATA, size, sampler=sampler, drop_last=drop_last and bool(size))
        return described([(batch, torch.rand((), generator=generator)) for _ in range(2) for batch in loader])

    assert trace(bt) == trace(td)


def test_two_loaders_that_are_resumed_between_epochs_stay_independent():
    torch.manual_seed(0)
    loaders, resumed = ([bt.DataLoader(DATA, 5, True) for _ in range(2)] for _ in range(2))
    states = [loader.state_dict() for loader in loaders]
    wanted = described(list(zip(*loaders, strict=True)))
    for loader, state in zip(resumed, states, strict=True):
        loader.load_state_dict(state)
    assert described(list(zip(*resumed, strict=True))) == wanted


def test_rows_that_a_generator_draws_with_replacement_resume_at_another_batch_size():
    def make_loader(size, seed):
        return bt.DataLoader(
            DATA, size, sampler=bt.RandomSampler(DATA, True, 70, torch.Generator().manual_seed(seed))
        )

    (whole,), first, resumed = listed(make_loader(70, 0)), make_loader(8, 0), make_loader(70, 1)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert listed(resumed) == [whole[8:]]


def test_a_resumed_distributed_sampler_finishes_the_epoch_with_the_saved_seed():
    first, resumed = (
        bt.DataLoader(DATA, 2, sampler=td.DistributedSampler(DATA, 2, 0, seed=seed)) for seed in (1, 2)
    )
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert (listed(resumed), resumed.sampler.seed) == (listed(batches), 2)


def test_a_loaders_seed_leaves_the_users_distributed_sampler_alone():
    loader = bt.DataLoader(DATA, 23, shuffle=False, sampler=td.DistributedSampler(DATA, 2, 1), seed=9)
    assert listed(loader) == [list(td.DistributedSampler(DATA, 2, 1))]


def test_data_iter_follows_torchs_seed_unless_it_has_its_own():
    torch.manual_seed(3)
    order = torch.randperm(23).tolist()
    torch.manual_seed(3)
    assert [row for _, rows in bt.data_iter(5, torch.ones(23), DATA) for row in rows] == order
    assert list(bt.data_iter(5, DATA, DATA, seed=1)) == list(bc.data_iter(5, DATA, DATA, seed=1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_overfitting_with_a_batch_sampler_says_what_to_do():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            pass

        def configure_optimizers(self):
            pass

    loader = bt.DataLoader(DATA[:20], batch_sampler=bt.StratifiedBatchSampler([0, 1] * 10, 4))
    trainer = lightning.Trainer(overfit_batches=1, max_epochs=1, accelerator="cpu", barebones=True)
    with pytest.raises(bc.OptionError, match="limit_train_batches"):
        trainer.fit(Model(), loader)
