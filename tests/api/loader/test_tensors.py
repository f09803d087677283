"""Tensors in batches, in workers and in pinned memory. These tests run where torch is installed."""

from unittest import mock

import numpy as np
import pytest

import batchcli as bc
from tests.api.support import described

torch = pytest.importorskip("torch")
td = torch.utils.data
pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:This process .* is multi-threaded"
)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("first", "output", "kind"),
    [
        (np.ones, None, np.ndarray),
        (torch.ones, None, torch.Tensor),
        (np.ones, "torch", torch.Tensor),
        (torch.ones, "numpy", np.ndarray),
    ],
)
def test_batches_are_tensors_if_any_field_is_or_on_request(first, output, kind, workers):
    arrays = bc.TensorDataset(first((4, 2)), np.arange(4))
    for dataset in (arrays, [(arrays[index][0], index) for index in range(4)]):
        (batch,) = bc.DataLoader(dataset, 4, output=output, num_workers=workers)
        assert [(type(tensor), tensor.tolist()) for tensor in batch] == [
            (kind, [[1, 1]] * 4),
            (kind, [0, 1, 2, 3]),
        ]


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_that_numpy_cannot_hold(workers):
    values = torch.arange(12.0).view(6, 2).bfloat16()
    ours, theirs = (
        library.DataLoader(library.TensorDataset(values), 4, sampler=[5, -2, 0, 1, 1], num_workers=workers)
        for library in (bc, td)
    )
    assert described(list(ours)) == described(list(theirs))


def test_data_iter_keeps_tensors_and_their_gradients():
    features = torch.ones(5, 2, requires_grad=True)
    for batch, labels in bc.data_iter(2, features, torch.arange(5), seed=0):
        (batch.sum(1) * labels).sum().backward()
    assert features.grad.tolist() == [[number, number] for number in range(5)]


def test_each_worker_has_its_own_torch_stream():
    def draws():
        return list(bc.DataLoader(range(2), collate_fn=lambda _: torch.rand(1).item(), num_workers=2, seed=0))

    first = draws()
    assert first[0] != first[1]
    assert draws() == first


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "dataset", [bc.TensorDataset(np.arange(4)), [(number, "word") for number in range(4)]]
)
def test_pinning_asks_torch_to_pin_each_array_for_the_current_device(dataset, workers):
    """With a stand-in for the accelerator, so it shows the calls and not the memory."""
    select = mock.Mock()
    accelerator = {"is_available": lambda: True, "current_accelerator": lambda: torch.device("cuda")}
    with (
        mock.patch.multiple(
            torch.accelerator, current_device_index=lambda: 3, set_device_index=select, **accelerator
        ),
        mock.patch.object(torch.Tensor, "pin_memory", lambda self: ("pinned", self.tolist())),
    ):
        batches = list(bc.DataLoader(dataset, 2, pin_memory=True, num_workers=workers))
    assert [batch[0] for batch in batches] == [("pinned", [0, 1]), ("pinned", [2, 3])]
    select.assert_called_with(3)


def test_pinning_is_real_on_an_accelerator():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    assert all(batch.is_pinned() for batch in bc.DataLoader(np.arange(8), 2, pin_memory=True, num_workers=1))
