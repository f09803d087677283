"""Times an epoch of windows beside a torch dataset that slices them: `python -m benchmarks.windows SCALE`."""

import sys
import time

import numpy as np
import pyarrow as pa
import torch

import batchcli.torch

ROUNDS = 5
WINDOW, HORIZON, BATCH_SIZE, COLUMNS = 96, 24, 32, 7


class Slices(torch.utils.data.Dataset):
    """As the Time-Series-Library does it."""

    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values) - WINDOW - HORIZON + 1

    def __getitem__(self, start):
        stop = start + WINDOW
        return self.values[start:stop], self.values[stop : stop + HORIZON, -1]


def time_epoch(loader):
    """Return the seconds and the processor seconds of one epoch."""
    start, processor_start = time.perf_counter(), time.process_time()
    count = sum(len(features) for features, _ in loader)
    assert count == len(loader.dataset)
    return time.perf_counter() - start, time.process_time() - processor_start


def main(scale):
    values = np.random.default_rng(0).random((max(round(100_000 * scale), 1000), COLUMNS), np.float32)
    table = pa.table(
        {"time": np.arange(len(values)), **{f"x{place}": values[:, place] for place in range(COLUMNS)}}
    )
    ours = batchcli.torch.TableDataset(table, -1, time="time", window=WINDOW, horizon=HORIZON, quiet=True)
    theirs = Slices(torch.from_numpy(values))
    assert len(ours) == len(theirs)
    assert all(map(torch.equal, ours[len(ours) - 1], theirs[len(ours) - 1]))
    loaders = {
        "batchcli.torch": batchcli.torch.DataLoader(ours, BATCH_SIZE, shuffle=True),
        "torch, slicing a tensor": torch.utils.data.DataLoader(theirs, BATCH_SIZE, shuffle=True),
        "torch, slicing an array": torch.utils.data.DataLoader(Slices(values), BATCH_SIZE, shuffle=True),
    }
    rounds = [list(map(time_epoch, loaders.values())) for _ in range(ROUNDS)]
    best = list(map(min, zip(*rounds, strict=True)))
    print("| tool | seconds | processor seconds | batchcli is faster by |\n|---|--:|--:|--:|")
    for tool, (seconds, processor_seconds) in zip(loaders, best, strict=True):
        ratio = "" if tool == "batchcli.torch" else f"{seconds / best[0][0]:.1f}×"
        print(f"| {tool} | {seconds:.3f} | {processor_seconds:.3f} | {ratio} |")


if __name__ == "__main__":
    main(float(sys.argv[1]))
