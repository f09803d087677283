"""Worker processes: their results, their failures, and that none outlives its use."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

import batchcli as bc
from tests.api.support import Chancy, Counted, Faulty, Numbers, Stream, described, listed
from tests.support import ROOT, SAMPLES, batchcli

METHODS = multiprocessing.get_all_start_methods()
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
needs_fork = pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="needs fork")


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    threads = threading.active_count()
    yield
    assert (multiprocessing.active_children(), threading.active_count()) == ([], threads)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_workers_change_no_batch(method):
    batchcli("split", SAMPLES / "data.csv", "-l", "y", "-b", 100, "-o", "out", "-f", "parquet")
    table, wide = bc.TableDataset(SAMPLES / "data.csv", "y"), np.arange(400_000.0).reshape(4, -1)
    dataset = bc.ConcatDataset(
        [bc.ShardDataset("out"), bc.Subset(table, range(5)), bc.TensorDataset(wide), Numbers(3)]
    )
    alone = bc.DataLoader(dataset, None, True, seed=1)
    loader = bc.DataLoader(
        dataset, None, True, num_workers=2, multiprocessing_context=method, persistent_workers=True, seed=1
    )
    for _ in range(2):
        assert described(list(loader)) == described(list(alone))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_prefetching_is_bounded(method):
    context = multiprocessing.get_context(method)
    counter = context.Value("i")
    batches = iter(
        bc.DataLoader(
            Counted(1000, counter), 5, num_workers=2, prefetch_factor=3, multiprocessing_context=context
        )
    )
    next(batches)
    until(lambda: counter.value >= 35)
    del batches
    assert counter.value == 35


@needs_fork
def test_order_is_kept_when_a_later_batch_is_ready_first():
    later_is_done = multiprocessing.Event()

    def collate(samples):
        if samples == [0]:
            assert later_is_done.wait(60)
        if samples == [3]:
            later_is_done.set()
        return samples[0]

    assert list(bc.DataLoader(range(6), num_workers=2, collate_fn=collate)) == list(range(6))


def test_each_worker_and_epoch_has_its_own_random_numbers_and_a_seed_repeats_them():
    loader, twin = (bc.DataLoader(Chancy(4), None, num_workers=2, seed=0) for _ in range(2))
    samples = [*loader, *loader]
    assert [sample["id"] for sample in samples] == [0, 1] * 4
    assert len({sample["pid"] for sample in samples} - {os.getpid()}) == 4
    assert len({sample[source] for sample in samples for source in ("python", "numpy")}) == 16
    assert [sample["numpy"] for sample in twin] == [sample["numpy"] for sample in samples[:4]]
    assert bc.get_worker_info() is None


def give_own_count(id):
    bc.get_worker_info().dataset.count = 4 + 2 * id


def test_worker_init_fn_changes_only_the_workers_copy():
    dataset = Stream(99)
    assert list(bc.DataLoader(dataset, None, num_workers=2, worker_init_fn=give_own_count)) == [
        0,
        3,
        1,
        4,
        2,
        5,
    ]
    assert dataset.count == 99


@pytest.mark.parametrize("dataset", [Stream(20), np.arange(20)], ids=["stream", "array"])
def test_a_state_counts_what_the_caller_got_and_not_what_was_prefetched(dataset):
    loader, resumed = (bc.DataLoader(dataset, 2, num_workers=3) for _ in range(2))
    batches = iter(loader)
    head = [next(batches).tolist() for _ in range(4)]
    resumed.load_state_dict(loader.state_dict())
    tail = listed(resumed)
    assert tail == listed(batches)
    assert sorted(row for batch in head + tail for row in batch) == list(range(20))


def test_persistent_workers_stay_and_forget_an_abandoned_epoch():
    loader, alone = (
        bc.DataLoader(Numbers(30), 2, True, seed=0, **settings)
        for settings in ({"num_workers": 2, "persistent_workers": True}, {})
    )
    abandoned = iter(loader)
    next(abandoned)
    processes = set(multiprocessing.active_children())
    alone.set_epoch(1)
    assert listed(loader) == listed(alone)
    assert (len(processes), set(multiprocessing.active_children())) == (2, processes)
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(abandoned)


@pytest.mark.parametrize(
    ("fault", "kind", "phrase"),
    [
        (ValueError("no good"), ValueError, "no good"),
        (KeyError("name"), KeyError, "name"),
        (FileNotFoundError(2, "gone", "a.png"), FileNotFoundError, "a.png"),
        (StopIteration, RuntimeError, "StopIteration"),
        ("stubborn", RuntimeError, "StubbornError: this and that"),
    ],
)
def test_an_exception_arrives_in_its_turn_with_the_workers_traceback(fault, kind, phrase):
    batches = iter(bc.DataLoader(Faulty(4, 1, fault), None, num_workers=2))
    assert next(batches) == 0
    with pytest.raises(kind, match=phrase) as caught:
        next(batches)
    shown = "".join(traceback.format_exception(caught.value))
    assert "worker 1" in shown
    assert "in __getitem__" in shown
    assert list(batches) == [2, 3]


def test_an_exception_that_ends_the_loop_ends_the_workers():
    try:
        list(bc.DataLoader(Faulty(99, 1, ValueError), num_workers=2))
    except ValueError:
        assert len(multiprocessing.active_children()) == 2
    assert multiprocessing.active_children() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("kill", "worker 1 .* killed by SIGKILL"),
        ("exit", "with code 3"),
        (SystemExit(0), "with code 0"),
        ("hang", "timed out after 0.5 seconds"),
    ],
)
def test_a_dead_or_stuck_worker_raises(fault, phrase):
    batches = iter(bc.DataLoader(Faulty(9, 1, fault), num_workers=2, timeout=0.5 if fault == "hang" else 0))
    with pytest.raises(RuntimeError, match=phrase):
        list(batches)
    assert multiprocessing.active_children() == []
    with pytest.raises(bc.BatchcliError, match="have failed"):
        next(batches)


def test_a_failure_to_start_or_to_send_is_raised():
    with pytest.raises(TypeError, match="has no len"):
        list(bc.DataLoader(range(4), num_workers=2, worker_init_fn=len))
    with pytest.raises(TypeError, match="cannot pickle"):
        list(bc.DataLoader(range(1), num_workers=1, collate_fn=unpicklable))
    with pytest.raises(TypeError, match="cannot pickle"):
        iter(bc.DataLoader([threading.Lock()], num_workers=2, multiprocessing_context="spawn"))


def unpicklable(samples):
    return threading.Lock()


def test_leaving_a_loop_ends_even_a_stuck_worker():
    for _ in bc.DataLoader(Faulty(99, 1, "hang"), num_workers=2):
        processes = multiprocessing.active_children()
        break
    assert [process.is_alive() for process in processes] == [False, False]


def script(text):
    Path("train.py").write_text(text)
    return subprocess.Popen(
        [sys.executable, "train.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(
    ("method", "ending"), [*((method, "SIGKILL") for method in METHODS), (METHODS[0], "SIGINT")]
)
def test_workers_end_with_their_parent(method, ending):
    with script(f"""
import batchcli, signal, time
from tests.api.support import Faulty
if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in batchcli.DataLoader(Faulty(99, 1, "hang"), num_workers=2, multiprocessing_context={method!r}):
        print("training", flush=True)
        time.sleep(600)
""") as parent:
        assert parent.stdout.readline() == "training\n"
        parent.send_signal(getattr(signal, ending))
        # The workers hold the pipes too, so these end only when every process has.
        assert parent.communicate(timeout=60)[1].count("Traceback") == (ending == "SIGINT")


@pytest.mark.slow
def test_a_script_without_a_main_guard_fails_instead_of_hanging():
    with script("""
import batchcli, numpy
list(batchcli.DataLoader(numpy.zeros((999, 999)), num_workers=1, multiprocessing_context="spawn"))
""") as parent:
        assert "exited unexpectedly with code 1" in parent.communicate(timeout=60)[1]
