"""Resuming a loader over an `IterableDataset`."""

import json
import random
from itertools import islice

import pytest

import batchcli as bc
from tests.api.support import listed

ROWS = 23
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


class Shuffling(bc.IterableDataset):
    """Each pass has a new order, which a new instance does not repeat. Workers get shares of unequal sizes."""

    def __init__(self):
        self.epoch = 0
        self.position = 0

    def __iter__(self):
        rows = random.Random(self.epoch).sample(range(ROWS), ROWS)
        if worker := bc.get_worker_info():
            rows = rows[5:] if worker.id else rows[:5]
        while self.position < len(rows):
            self.position += 1
            yield rows[self.position - 1]
        self.epoch += 1
        self.position = 0


class Stateful(Shuffling):
    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class Counting(bc.IterableDataset):
    """Its state stays at the end of an epoch until the next pass starts."""

    start = position = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.position in range(start + 1, ROWS + 1):
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("taken", [0, 1, 3, 4, 6, None])
def test_a_stream_resumes_through_its_own_state(workers, taken):
    loader, resumed = (bc.DataLoader(Stateful(), 4, seed=0, **workers) for _ in range(2))
    list(loader)
    batches = iter(loader)
    list(islice(batches, taken))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    wanted = [listed(loader if taken is None else batches), listed(loader)]
    assert [listed(resumed), listed(resumed)] == wanted


def test_a_state_at_the_end_of_an_epoch_does_not_empty_the_next():
    loader, resumed = (bc.DataLoader(Counting(), 4) for _ in range(2))
    whole = listed(loader)
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == whole


def test_a_stream_that_shuffles_itself_and_has_no_state_is_refused():
    loader, resumed = (bc.DataLoader(Shuffling(), 4) for _ in range(2))
    list(loader)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(bc.OptionError, match=r"does not repeat the batches.*state_dict"):
        iter(resumed)


def test_a_hugging_face_stream_loses_no_row_of_its_shuffle_buffer():
    pytest.importorskip("torch")
    datasets = pytest.importorskip("datasets")

    def make_loader():
        stream = datasets.Dataset.from_dict({"row": range(ROWS)}).to_iterable_dataset()
        return bc.DataLoader(stream.shuffle(seed=0, buffer_size=8), 4)

    loader, resumed = make_loader(), make_loader()
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert [batch["row"].tolist() for batch in resumed] == [batch["row"].tolist() for batch in batches]
