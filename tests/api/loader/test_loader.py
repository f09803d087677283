"""The loader in one process: gathering, outputs, isolation and resuming."""

import json
import pickle
import random
import sys
from itertools import islice
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchcli as bc
from tests.api.support import Faulty, Numbers, Stream, described, listed


def one_by_one(samples):
    """Not `default_collate` itself, so that a loader makes samples."""
    return bc.default_collate(samples)


@given(
    rows=st.integers(1, 40),
    size=st.integers(1, 45),
    shape=st.sampled_from([(), (3,), (2, 2), (0,)]),
    dtype=st.sampled_from(["f4", "f8", "u1", "i8", "?", "c8", ">i4"]),
    layout=st.sampled_from([np.ascontiguousarray, np.asfortranarray, lambda array: array[::-1]]),
    # The wider a row, the fewer batches are gathered at once.
    width=st.sampled_from([1, 20_000, 300_000]),
    order=st.sampled_from(["shuffle", "drop_last", "own sampler", "grouped"]),
    subsets=st.integers(0, 2),
)
def test_gathering_equals_collating(rows, size, shape, dtype, layout, width, order, subsets):
    source = np.random.default_rng(rows)
    wide = np.zeros((rows, width), "u1")
    dataset = bc.TensorDataset(
        layout((source.random((rows, *shape)) * 3).astype(dtype)), np.arange(rows), wide
    )
    for _ in range(subsets):
        dataset = bc.Subset(dataset, source.integers(-rows, rows, rows).tolist())

    def epoch(**more):
        settings = {
            "shuffle": {"batch_size": size, "shuffle": True},
            "drop_last": {"batch_size": size, "drop_last": True},
            "own sampler": {"batch_size": size, "sampler": range(-1, rows)},
            "grouped": {"batch_sampler": bc.GroupedBatchSampler(np.arange(rows) % 7, size, oversize="alone")},
        }
        return described([batch[:2] for batch in bc.DataLoader(dataset, seed=0, **settings[order], **more)])

    assert epoch() == epoch(collate_fn=one_by_one)


def test_arrays_are_gathered_without_making_samples():
    with mock.patch.object(bc.TensorDataset, "_fetch_samples", side_effect=AssertionError):
        loader = bc.DataLoader(bc.Subset(bc.TensorDataset(np.arange(5)), [4, 0, 2]), 2)
        assert [batch.tolist() for (batch,) in loader] == [[4, 0], [2]]


def test_a_subclass_is_asked_for_its_samples():
    class Doubled(bc.TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    dataset = Doubled(np.arange(3))
    assert listed(bc.DataLoader(bc.Subset(dataset + dataset, [2, 4]), 2)) == [[4, 2]]
    assert listed(bc.DataLoader(dataset, 2)) == [[0, 2], [4]]


def test_getitems_gets_a_list_of_ints_once_a_batch():
    class Batched(Numbers):
        def __getitems__(self, keys):
            self.asked.append(keys)
            return [-key for key in keys]

    dataset = Batched(5)
    assert listed(bc.DataLoader(dataset, 3)) == [[0, -1, -2], [-3, -4]]
    assert listed(bc.DataLoader(bc.Subset(dataset, [4, 1]) + Numbers(1), 3)) == [[-4, -1, 0]]
    assert repr(dataset.asked) == "[[0, 1, 2], [3, 4], [4, 1]]"


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 2},
        {"batch_size": 2, "shuffle": True, "seed": 0},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [0, 0, 0, 0]},
        {"batch_size": 2, "collate_fn": lambda samples: samples[0]},
        {"batch_size": None, "sampler": [slice(0, 2), slice(1, 3)]},
    ],
)
def test_a_batch_is_the_callers_own(settings):
    source = np.arange(12.0).reshape(6, 2)
    loader = bc.DataLoader(bc.TensorDataset(source), **settings)
    kept = [(batch, batch.copy()) for _ in range(2) for (batch,) in loader]
    for batch, original in kept:
        assert np.array_equal(batch, original)
        batch.fill(-1)
    assert source.ravel().tolist() == list(range(12))


def test_empty_datasets_have_no_batches():
    assert list(bc.DataLoader(bc.TensorDataset(np.empty((0, 2))), 2)) == []
    assert list(bc.DataLoader(np.arange(3), 4, drop_last=True)) == []
    assert list(bc.DataLoader([], batch_sampler=bc.BalancedBatchSampler([], 2, seed=0))) == []


def test_a_batch_that_raises_does_not_end_the_epoch():
    loader = bc.DataLoader(Faulty(6, 2, StopIteration), 2)
    batches = iter(loader)
    next(batches)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        next(batches)
    assert loader.state_dict()["batch"] == 1
    assert next(batches).tolist() == [4, 5]
    assert loader.state_dict()["batch"] == 3


def test_pandas_and_arrow_outputs():
    samples = [(np.array([number, 2.0]), number, {"word": "ab"[number], "flag": True}) for number in range(2)]
    ((matrix, vector, mapping),) = bc.DataLoader(samples, 2, output="pandas")
    pd.testing.assert_frame_equal(matrix, pd.DataFrame({"column_0": [0.0, 1.0], "column_1": [2.0, 2.0]}))
    pd.testing.assert_series_equal(vector, pd.Series([0, 1]))
    assert mapping.to_dict("list") == {"word": ["a", "b"], "flag": [True, True]}
    ((matrix, vector, mapping),) = bc.DataLoader(samples, 2, output="arrow")
    assert matrix == pa.table({"column_0": [0.0, 1.0], "column_1": [2.0, 2.0]})
    assert (vector, mapping) == (pa.array([0, 1]), pa.table({"word": ["a", "b"], "flag": [True, True]}))


def test_images_fit_arrow_and_not_pandas():
    images = np.arange(24).reshape(2, 3, 4)
    (batch,) = bc.DataLoader(images, 2, output="arrow")
    assert batch.to_numpy_ndarray().tolist() == images.tolist()
    with pytest.raises(bc.OutputError, match=r"shape \(2, 3, 4\)"):
        list(bc.DataLoader(images, 2, output="pandas"))


@pytest.mark.parametrize(
    "torch", [None, mock.Mock(Tensor=(), Generator=(), **{"accelerator.is_available.return_value": False})]
)
def test_pin_memory_without_an_accelerator_warns_once_and_goes_on(torch, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch)
    loader = bc.DataLoader(np.arange(3), 2, pin_memory=True)
    with pytest.warns(UserWarning, match="no accelerator") as caught:
        epochs = [listed(loader), listed(loader)]
    assert (epochs, [warning.filename for warning in caught]) == (
        [[[0, 1], [2]]] * 2,
        [listed.__code__.co_filename],
    )


def test_torch_output_without_torch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(bc.OptionError, match="pip install torch"):
        bc.DataLoader([1], output="torch")


class Backwards(bc.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(11)[::-1], self.epoch).tolist())


SETTINGS = {
    "in order": lambda: {"batch_size": 3},
    "drawn seed": lambda: {"batch_size": 3, "shuffle": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "python": lambda: {"batch_size": 3, "shuffle": True, "seed": 1, "rng": "python"},
    "weighted": lambda: {"batch_size": 3, "sampler": bc.WeightedRandomSampler(range(11), 14)},
    "distributed": lambda: {"batch_size": 1, "sampler": bc.DistributedSampler(range(11), 2, 1)},
    "stratified": lambda: {"batch_sampler": bc.StratifiedBatchSampler("aabbaabbaab", 3)},
    "own sampler": lambda: {"batch_size": 3, "sampler": Backwards()},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("taken", [0, 1, 4])
def test_resuming_gives_the_tail_and_loads_nothing_before_it(name, taken):
    loader, dataset = bc.DataLoader(Numbers(11), **SETTINGS[name]()), Numbers(11)
    loader.set_epoch(2)
    batches = iter(loader)
    list(islice(batches, taken))
    state = json.loads(json.dumps(loader.state_dict()))
    assert (state["epoch"], state["batch"]) == (2, taken)

    resumed = bc.DataLoader(dataset, **SETTINGS[name]())
    resumed.load_state_dict(state)
    resumed.set_epoch(2)
    assert resumed.state_dict() == state
    tail = list(batches)
    assert described(list(resumed)) == described(tail)
    assert dataset.asked == [row for batch in tail for row in np.ravel(batch)]
    assert resumed.state_dict() == loader.state_dict()
    assert described(list(resumed)) == described(list(loader))


def test_a_state_between_epochs_and_a_state_that_is_overruled():
    loader, resumed = (bc.DataLoader(np.arange(9), 2, True, seed=3) for _ in range(2))
    first = listed(loader)
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == listed(loader) != first
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert listed(resumed) == first


def test_a_stream_resumes_by_reading():
    loader, resumed = (bc.DataLoader(Stream(7), 2) for _ in range(2))
    assert len(loader) == 4
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == [[2, 3], [4, 5], [6]]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"drop_last": True}, "drop_last=False"),
        ({"seed": 4}, "seed=3"),
        ({"shuffle": False}, "sampler='RandomSampler'"),
        ({"dataset": range(10)}, "=9"),
        ({"rng": "python"}, "rng='native'"),
    ],
)
def test_the_state_of_another_loader_is_refused(change, phrase):
    settings = {"dataset": range(9), "batch_size": 2, "shuffle": True, "seed": 3}
    with pytest.raises(bc.OptionError, match=phrase):
        bc.DataLoader(**settings | change).load_state_dict(bc.DataLoader(**settings).state_dict())


def test_a_damaged_state_is_refused():
    loader = bc.DataLoader(range(4), 2)
    with pytest.raises(bc.OptionError, match="not the state_dict"):
        loader.load_state_dict({"epoch": 1})
    loader.load_state_dict(loader.state_dict() | {"batch": 3})
    with pytest.raises(bc.OptionError, match="the epoch has 2"):
        iter(loader)


def test_a_sampler_that_cannot_repeat_its_order_is_found_out():
    class Wayward:
        source = random.Random(0)

        def __iter__(self):
            return iter(self.source.sample(range(50), 50))

    loader = bc.DataLoader(range(50), 5, sampler=Wayward())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(bc.OptionError, match="Wayward does not repeat the order"):
        iter(loader)


def test_a_loader_can_be_pickled_in_the_middle_of_an_epoch():
    loader = bc.DataLoader(np.arange(9), 2, True, seed=3, rng="numpy")
    batches = iter(loader)
    next(batches)
    assert listed(pickle.loads(pickle.dumps(loader))) == listed(loader)


@pytest.mark.parametrize(
    "samples", [[2**24 + 1, 0.5], [0.5, 2**53 + 1], [np.uint64(2**63 + 1), np.int64(1)]], ids=repr
)
def test_collation_rounds_no_integer(samples):
    with pytest.raises(bc.InputError, match="would be rounded"):
        bc.default_collate(samples)
    assert bc.default_collate([2**40, 0.5]).tolist() == [2**40, 0.5]


@pytest.mark.parametrize(
    "kind", [lambda values: pd.Series(values, dtype="Int64"), pa.array, lambda values: [[values[0], 0.5]]]
)
def test_a_tensor_dataset_rounds_no_integer(kind):
    with pytest.raises(bc.InputError, match=f"{2**53 + 1} would be rounded"):
        bc.TensorDataset(kind([2**53 + 1, None]))
    assert bc.TensorDataset(kind([2**53, None])).tensors[0].flat[0] == 2**53


def test_a_tensor_dataset_keeps_numbers_beside_text():
    assert list(bc.TensorDataset([1, "a"])) == [(1,), ("a",)]


def test_frames_and_bytearrays_that_are_batches_already_are_copied():
    dataset = [(pd.DataFrame({"a": [1]}), pd.Series([1]), bytearray([1]))]
    ((frame, series, raw),) = bc.DataLoader(dataset, None)
    frame.iloc[0, 0] = series.iloc[0] = raw[0] = 2
    assert [np.array(value).item() for value in dataset[0]] == [1, 1, 1]


@pytest.mark.parametrize("dataset", ["data.csv", pa.table({"a": [1]})])
def test_a_path_or_a_table_is_not_a_dataset(dataset):
    with pytest.raises(bc.OptionError, match="in a TableDataset"):
        bc.DataLoader(dataset)


def test_a_mask_is_not_dropped():
    with pytest.raises(TypeError, match="masked"):
        bc.default_collate([np.ma.array([1, 2]), np.ma.array([3, -999], mask=[False, True])])
