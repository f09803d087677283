"""A shuffled epoch of a table that does not fit in the limit, beside Hugging Face's memory-mapped one."""

import os
import sys
import time

from benchmarks.running import python

LIMIT, BATCH = 300_000_000, 256
# Hugging Face is timed on the start of its epoch.
PEER_BATCHES = 400


def race(bench):
    table = bench.table("numeric.parquet")
    print(
        "| a shuffled epoch of numeric Parquet | seconds to open | seconds an epoch | peak MB |\n|---|--:|--:|--:|"
    )
    for tool in ("batchcli", "batchcli in 300 MB", "Hugging Face"):
        times = bench.scratch / "times"
        run = bench.measure(python("benchmarks.large_dataset", tool, table, bench.output, times), True)
        opening, epoch = map(float, times.read_text().split())
        print(f"| {tool} | {opening:.1f} | {epoch:.2f} | {run.peak / 1e6:,.0f} |", flush=True)
        if "300" in tool and run.peak > LIMIT:
            sys.exit("the peak is over the limit")


def epoch(tool, table, folder):
    if tool == "Hugging Face":
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        import datasets

        yield
        dataset = datasets.Dataset.from_parquet(table, cache_dir=folder).with_format("numpy")
        yield len(dataset)
        batches = dataset.shuffle(seed=0).iter(BATCH)
        yield sum(len(batch["label"]) for _, batch in zip(range(PEER_BATCHES), batches, strict=False))
        return
    from batchcli import DataLoader, TableDataset

    yield
    limit = LIMIT if "300" in tool else None
    dataset = TableDataset(table, "label", memory_limit=limit, temp_dir=folder, quiet=True)
    yield len(dataset)
    ids = [int(features[:, 0].sum()) for features, _ in DataLoader(dataset, BATCH, True, seed=0)]
    assert sum(ids) == len(dataset) * (len(dataset) - 1) // 2
    yield len(dataset)


if __name__ == "__main__":
    steps = [(rows, time.perf_counter()) for rows in epoch(*sys.argv[1:4])]
    (_, start), (rows, opened), (seen, end) = steps
    with open(sys.argv[4], "w") as file:
        print(opened - start, (end - opened) * rows / seen, file=file)
