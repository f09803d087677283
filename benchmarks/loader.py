"""Times one epoch of the Python library beside its peers, in one process: `python -m benchmarks.loader SCALE`."""

import importlib.util
import sys
import time
from functools import partial

import numpy as np

import batchcli

ROUNDS = 5
# torch takes seconds an epoch, and varies little.
TORCH_ROUNDS = 2


class Costly:
    """About a third of a millisecond of Python for each sample."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(16, sum(number * number % 7 for number in range(5000)), np.float32), index


class Images(Costly):
    """Next to no work, and 600 KB to carry, for each sample."""

    def __getitem__(self, index):
        return np.full((3, 224, 224), index, np.float32), index


def by_hand(features, labels, size):
    order = np.random.default_rng(0).permutation(len(features))
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        yield features[rows], labels[rows]


def array_tools(torch, rows, size):
    features, labels = np.random.default_rng(0).random((rows, 16), np.float32), np.arange(rows)
    ours = partial(batchcli.DataLoader, batchcli.TensorDataset(features, labels), size, True, seed=0)
    tools = {
        "batchcli DataLoader": ours,
        "batchcli data_iter": partial(batchcli.data_iter, size, features, labels, seed=0),
        "NumPy loop": partial(by_hand, features, labels, size),
    }
    if torch:
        dataset = torch.utils.data.TensorDataset(torch.from_numpy(features), torch.from_numpy(labels))
        import batchcli.torch as bt

        tools["batchcli.torch DataLoader"] = partial(
            bt.DataLoader, bt.TensorDataset(*dataset.tensors), size, True
        )
        tools["torch DataLoader"] = partial(torch.utils.data.DataLoader, dataset, size, True)
    return tools


def worker_tools(torch, dataset):
    tools = {"batchcli DataLoader": partial(batchcli.DataLoader, dataset, 32, True, num_workers=2, seed=0)}
    if torch:
        import batchcli.torch as bt

        tools["batchcli.torch DataLoader"] = partial(bt.DataLoader, dataset, 32, True, num_workers=2)
        tools["torch DataLoader"] = partial(torch.utils.data.DataLoader, dataset, 32, True, num_workers=2)
    return tools


def seconds_of(tool):
    start = time.perf_counter()
    for _ in tool():
        pass
    return time.perf_counter() - start


def race(job, rows, tools, peer_rounds):
    for name, tool in tools.items():
        seen = np.concatenate([np.asarray(labels).copy() for _, labels in tool()])
        if not np.array_equal(np.sort(seen), np.arange(rows)) or np.array_equal(seen, np.arange(rows)):
            sys.exit(f"{name} did not give each row once, shuffled: {job}")
    # The tools take turns, so they share the machine's moods.
    times = {name: [] for name in tools}
    for nth in range(ROUNDS):
        for name, tool in tools.items():
            if nth < peer_rounds or name != "torch DataLoader":
                times[name].append(seconds_of(tool))
    theirs = min(times.get("torch DataLoader", [0]))
    for nth, (name, found) in enumerate(times.items()):
        ratio = f"{theirs / min(found):.1f}×" if theirs and name != "torch DataLoader" else ""
        print(f"| {'' if nth else job} | {name} | {min(found):.3f} | {ratio} |", flush=True)


def main(scale):
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    rows, samples = max(1000, int(1_000_000 * scale)), max(64, int(4096 * scale))
    print("| one shuffled epoch | tool | seconds | faster than torch by |\n|---|---|--:|--:|")
    for size in (256, 10):
        race(f"{rows:,} × 16 arrays, batch {size}", rows, array_tools(torch, rows, size), TORCH_ROUNDS)
    for what, dataset in (("costly samples", Costly(samples)), ("600 KB images", Images(samples // 2))):
        race(f"{len(dataset):,} {what}, 2 workers", len(dataset), worker_tools(torch, dataset), ROUNDS)


if __name__ == "__main__":
    main(float(sys.argv[1]))
