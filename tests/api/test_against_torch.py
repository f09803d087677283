"""The same calls, made on batchcli and on torch. These tests run where torch is installed."""

import gc
import inspect
import json
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType
from unittest import mock

import numpy as np
import pytest

import batchcli as bc
from tests.api.support import Numbers, Stream, described, listed
from tests.support import SAMPLES, batchcli

torch = pytest.importorskip("torch")
td, bt = torch.utils.data, pytest.importorskip("batchcli.torch")
pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:This process .* is multi-threaded"
)

Point = namedtuple("Point", "x y")
DATA = list(range(23))


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


def stream_of(library):
    class Digits(library.IterableDataset):
        def __iter__(self):
            info = library.get_worker_info()
            return iter(range(info.id, 9, info.num_workers) if info else range(9))

    return Digits()


@pytest.mark.parametrize(
    "name",
    [name for name in bc.__all__ if hasattr(td, name) and "Dataset" not in name[-7:]]
    + ["TensorDataset", "ConcatDataset", "ChainDataset"],
)
def test_signatures_start_as_torchs_and_add_only_keywords(name):
    ours, theirs = (
        list(inspect.signature(getattr(library, name)).parameters.values()) for library in (bc, td)
    )
    for mine, other in zip(ours[: len(theirs)], theirs, strict=True):
        assert (mine.name, mine.kind) == (other.name, other.kind)
        assert mine.default == other.default or isinstance(other.default, torch.Generator)
    assert all(parameter.kind == parameter.KEYWORD_ONLY for parameter in ours[len(theirs) :])


WRONG = [
    "DataLoader(DATA, num_workers=-1)",
    "DataLoader(DATA, timeout=-1)",
    "DataLoader(DATA, num_workers=1, prefetch_factor=-1)",
    "DataLoader(DATA, prefetch_factor=2)",
    "DataLoader(DATA, persistent_workers=True)",
    "DataLoader(DATA, multiprocessing_context='spawn')",
    "DataLoader(DATA, num_workers=1, multiprocessing_context='thread')",
    "DataLoader(DATA, num_workers=1, multiprocessing_context=3)",
    "DataLoader(stream, shuffle=True)",
    "DataLoader(stream, sampler=[0])",
    "DataLoader(stream, batch_sampler=[[0]])",
    "DataLoader(stream, batch_size=0)",
    "DataLoader(DATA, shuffle=True, sampler=[0])",
    "DataLoader([], shuffle=True)",
    "DataLoader(DATA, batch_size=2, batch_sampler=[[0]])",
    "DataLoader(DATA, shuffle=True, batch_sampler=[[0]])",
    "DataLoader(DATA, sampler=[0], batch_sampler=[[0]])",
    "DataLoader(DATA, drop_last=True, batch_sampler=[[0]])",
    "DataLoader(DATA, batch_size=None, drop_last=True)",
    "DataLoader(DATA, batch_size=0)",
    *(
        f"setattr(DataLoader(DATA), {name!r}, None)"
        for name in ("dataset", "batch_size", "sampler", "drop_last")
    ),
    "iter(DataLoader(DATA, timeout=1))",
    "iter(DataLoader(DATA, num_workers=1, prefetch_factor=0))",
    "len(DataLoader(stream))",
    "list(DataLoader(TensorDataset(torch.ones(2)), sampler=[2]))",
    "RandomSampler(DATA, replacement=1)",
    "RandomSampler(DATA, num_samples=0)",
    "RandomSampler(DATA, num_samples=2.0)",
    "WeightedRandomSampler([1], True)",
    "WeightedRandomSampler([1], 0)",
    "WeightedRandomSampler([1], 1, replacement=1)",
    "WeightedRandomSampler([[1]], 1)",
    "list(WeightedRandomSampler([1, -1], 2))",
    "list(WeightedRandomSampler([1, np.nan], 2))",
    "list(WeightedRandomSampler([0, 0], 2))",
    "list(WeightedRandomSampler([1, 1], 3, False))",
    "BatchSampler(DATA, True, False)",
    "BatchSampler(DATA, np.int64(2), False)",
    "BatchSampler(DATA, 2, 0)",
    "DistributedSampler(DATA, 2, 2)",
    "DistributedSampler(DATA, 2, -1)",
    "DistributedSampler(DATA)",
    "Dataset()[0]",
    "StackDataset()",
    "StackDataset(DATA, a=DATA)",
    "StackDataset(DATA, [1])",
    "iter(Sampler())",
    "TensorDataset(torch.ones(2), torch.ones(3))",
    "ConcatDataset([])",
    "ConcatDataset([stream])",
    "ConcatDataset([DATA])[23]",
    "ConcatDataset([DATA])[-24]",
    "list(ChainDataset([DATA]))",
    "type('Own', (Subset,), {'__getitem__': lambda self, at: at})(DATA, [0])",
    "random_split(DATA, [1.5, -0.5])",
    "random_split(DATA, [3, 4])",
    "default_collate([None])",
    "default_collate([1j])",
    "default_collate([2**63])",
    "default_collate([1, 'a'])",
    "default_collate([1.0, '2'])",
    "default_collate([np.ones(1), np.ones(2)])",
    "default_collate([np.array(['a'])])",
    "default_collate([np.array([None])])",
    "default_collate([[1], [1, 2]])",
    "default_collate([{'a': 1}, {'b': 1}])",
]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", WRONG)
def test_errors_are_of_torchs_types(call):
    def run(library):
        names = {name: getattr(library, name) for name in bc.__all__ if hasattr(td, name)}
        eval(call, globals() | names | {"stream": stream_of(library)})

    with pytest.raises((ValueError, TypeError, RuntimeError, AssertionError, LookupError)) as theirs:
        run(td)
    for library in (bc, bt):
        with pytest.raises(theirs.type):
            run(library)
    # torch's half-made iterators complain as they are collected, which must not fall to another test.
    del theirs
    gc.collect(1)


@pytest.mark.parametrize(
    "samples",
    [
        [1, 2],
        [1.5, 2],
        [1, 2.5],
        [True, False],
        [True, 2],
        [np.float32(1), np.float32(2)],
        [np.uint8(1), np.uint8(2)],
        [np.array(1), np.array(2)],
        [np.ones((2, 3), np.float16), np.zeros((2, 3), np.float16)],
        [np.ones(2, np.float32), np.ones(2)],
        [torch.ones(2), torch.zeros(2)],
        ["a", "b"],
        [(b"a", 1), (b"b", 2)],
        [[1, [2.0, "x"]], [3, [4.0, "y"]]],
        [range(2), range(2)],
        [(), ()],
        [Point(1, "a"), Point(2, "b")],
        [{"a": 1, "b": {"c": "x"}}, {"b": {"c": "y"}, "a": 2, "more": 0}],
        [OrderedDict(a=1), OrderedDict(a=2)],
        [defaultdict(list, a=1), defaultdict(list, a=2)],
        [UserDict(a=1), UserDict(a=2)],
        [MappingProxyType({"a": 1}), MappingProxyType({"a": 2})],
    ],
    ids=repr,
)
def test_collation(samples):
    before = described(samples)
    assert described(bc.default_collate(samples)) == described(td.default_collate(samples))
    assert described(samples) == before


CALLS = [
    "DataLoader(DATA, 5)",
    "DataLoader(DATA, 5, True, generator=g)",
    "DataLoader(DATA, 5, True, generator=g, drop_last=True, num_workers=2)",
    "DataLoader(DATA, 5, True, generator=g, num_workers=1, persistent_workers=True)",
    "DataLoader(DATA, None, True, generator=g)",
    "DataLoader(DATA, 5, generator=g)",
    "DataLoader(DATA, 5, sampler=RandomSampler(DATA, True, 40, g))",
    "DataLoader(DATA, 5, sampler=RandomSampler(DATA, False, 30, g), generator=g)",
    "DataLoader(DATA, 5, sampler=SubsetRandomSampler([3, 9, 1, 20, 7, 8], g))",
    "DataLoader(DATA, 5, sampler=WeightedRandomSampler(DATA, 9, True, g))",
    "DataLoader(DATA, 5, sampler=WeightedRandomSampler(torch.arange(23), 9, False, g))",
    "DataLoader(DATA, 5, sampler=DistributedSampler(DATA, 4, 3, shuffle=False))",
    "DataLoader(DATA, batch_sampler=[[4, 2], [0], [-1, 1, 1]])",
    "DataLoader({'a': 1, 'b': 2}, 2, sampler='bab')",
    "DataLoader(DATA, 4, collate_fn=sum)",
    "DataLoader(pairs, 5, True, generator=g)",
    "DataLoader(pairs, 5, collate_fn=list)",
    "DataLoader(pairs, None)",
    "DataLoader(pairs, None, sampler=BatchSampler(SequentialSampler(pairs), 4, True))",
    "DataLoader(pairs + Subset(pairs, [5, -1]), 6, True, generator=g)",
    "DataLoader(random_split(pairs, [0.45, 0.35, 0.2], g)[1], 3, True, generator=g)",
    "DataLoader(StackDataset(pairs, DATA), 5, True, generator=g)",
    "DataLoader(StackDataset(a=pairs, b=Subset(DATA, DATA)), 5)",
    "DataLoader(stream, 2, drop_last=True)",
    "DataLoader(stream, None)",
    "DataLoader(stream + stream, 2, num_workers=2)",
]


@pytest.mark.parametrize("call", CALLS)
def test_batches_and_the_generators_state_are_torchs(call):
    def run(library, loader=None):
        names = {name: getattr(library, name) for name in bc.__all__ if hasattr(td, name)}
        pairs, g = library.TensorDataset(torch.arange(46.0).view(23, 2), torch.arange(23)), seeded()
        names |= {
            "g": g,
            "pairs": pairs,
            "stream": stream_of(library),
            "DataLoader": (loader or library).DataLoader,
        }
        made = eval(call, globals() | names)
        length = None if "stream" in call else len(made)
        return length, [described(list(made)) for _ in range(3)], g.get_state().tolist()

    wanted = run(td)
    assert run(bc) == wanted
    assert run(td, loader=bc) == wanted
    assert run(bc, loader=td) == wanted
    assert run(bt) == run(bt, loader=td) == run(td, loader=bt) == wanted


@pytest.mark.parametrize(
    ("count", "ranks", "drop_last"), [(23, 4, False), (23, 4, True), (2, 5, False), (2, 5, True)]
)
def test_distributed_sampler(count, ranks, drop_last):
    for rank in range(ranks):
        ours, theirs = (
            library.DistributedSampler(range(count), ranks, rank, True, -3, drop_last) for library in (bc, td)
        )
        for epoch in (None, None, 4):
            for sampler in (ours, theirs) if epoch else ():
                sampler.set_epoch(epoch)
            assert (len(ours), list(ours)) == (len(theirs), list(theirs))


def test_a_process_group_gives_the_rank():
    with mock.patch.multiple(
        torch.distributed, is_initialized=lambda: True, get_world_size=lambda: 3, get_rank=lambda: 1
    ):
        assert list(bc.DistributedSampler(range(6), shuffle=False)) == [1, 4]


def test_rng_torch_needs_no_generator():
    ours, theirs = (
        bc.DataLoader(DATA, 5, True, seed=5, rng="torch"),
        td.DataLoader(DATA, 5, True, generator=seeded()),
    )
    assert [listed(ours) for _ in range(3)] == [listed(theirs) for _ in range(3)]


@pytest.mark.parametrize("workers", [0, 2])
def test_our_batch_samplers_count_epochs_inside_torchs_loader(workers):
    inside, alone = (bc.StratifiedBatchSampler(torch.arange(23) % 3, 6, seed=1) for _ in range(2))
    loader = td.DataLoader(Numbers(23), batch_sampler=inside, num_workers=workers)
    assert [listed(loader), listed(loader)] == [list(alone), list(alone)]


def test_streams_of_unequal_length_interleave_as_in_torch():
    ours, theirs = (listed(library.DataLoader(Stream(20), 2, num_workers=3)) for library in (bc, td))
    assert ours == theirs


def test_tables_and_shards_inside_torchs_loader():
    batchcli("split", SAMPLES / "data.csv", "-l", "y", "-b", 50, "-o", "out", "--batches-per-shard", 3)
    table = bc.TableDataset(SAMPLES / "data.csv", label="y")
    wanted = described(list(bc.DataLoader(table, 50)))
    assert described(list(td.DataLoader(table, 50))) == wanted
    assert described(list(td.DataLoader(bc.ShardDataset("out"), None, num_workers=2))) == wanted


@pytest.mark.parametrize(
    "settings",
    [
        lambda seed: {"shuffle": True, "generator": seeded(seed)},
        lambda seed: {"sampler": td.RandomSampler(DATA, generator=seeded(seed))},
    ],
)
def test_a_state_restores_the_generator(settings):
    loader = bc.DataLoader(DATA, 5, **settings(1))
    list(loader)
    batches = iter(loader)
    next(batches)
    resumed = bc.DataLoader(DATA, 5, **settings(2))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert [listed(resumed), listed(resumed)] == [listed(batches), listed(loader)]


def test_one_ranks_state_resumes_another_with_torchs_sampler():
    first, second, resumed = (
        bc.DataLoader(DATA, 2, sampler=td.DistributedSampler(DATA, 2, rank)) for rank in (0, 1, 1)
    )
    first.sampler.set_epoch(6)
    second.set_epoch(6)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert listed(resumed) == listed(second)[1:]
