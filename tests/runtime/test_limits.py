"""What --memory-limit refuses, and what it sets aside."""

import os
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from batchcli.core.notes import Reporter
from batchcli.plan import DRAWERS
from batchcli.plan.cost import plan_bytes
from batchcli.plan.epochs import plan_epochs
from batchcli.plan.keys import Categories, Keys, Sources
from batchcli.plan.options import OrderOptions
from batchcli.plan.selection import Selection
from batchcli.runtime.machine import available_cores
from batchcli.spill.sorter import InversePlan
from tests.support import batchcli, ids, process, save, split, tuned

VECTORS = ('{"v":[' + "0," * 1249 + "0]}\n") * 3000


@pytest.mark.parametrize(
    ("content", "arguments", "what"),
    [
        (ids(3), "", "no run"),
        (ids(10), "--num-samples 1000000 --replacement -b 100000", "the plan"),
        (VECTORS, "-b 3000 -f npz --shuffle", "a batch of"),
        (VECTORS, "-b 3000 -f npz", "a batch of"),
    ],
    ids=["baseline", "plan", "shuffled shard", "shard"],
)
def test_a_refusal_names_a_limit_that_does(content, arguments, what):
    arguments = [*arguments.split(), "-o", "out", "--memory-limit"]
    refused = split(content, *arguments, "100MB" if what == "no run" else "180MB")
    refused.fails(2, what)
    assert os.listdir() == ["data.csv"]
    assert split(content, *arguments, re.search(r"(\S+) would do", refused.stderr)[1]).code == 0


@pytest.mark.slow
def test_a_file_of_several_segments_needs_room_beside_the_workers():
    np.save("data.npy", np.arange(10_000_000).reshape(-1, 50))
    arguments = "split", "data.npy", "--shuffle", "-O", "out.parquet", "--memory-limit"
    refused = batchcli(*arguments, "300MB")
    refused.fails(2, "the buffers for writing so large a file can't fit", "or write smaller files")
    assert os.listdir() == ["data.npy"]
    assert batchcli(*arguments, re.search(r"(\S+) would do", refused.stderr)[1]).code == 0


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "limit"), [(3600, "300MB"), (7000, "380MB")])
def test_a_large_parquet_shard_takes_no_more_room_than_it_needs(rows, limit):
    save("id,t\n" + "".join(f"{n},{'x' * 9999}\n" for n in range(rows)))
    arguments = "-b", rows, "--shuffle", "-o", "out", "-f", "parquet", "--memory-limit", limit
    assert batchcli("split", "data.csv", *arguments).code == 0
    assert sorted(pq.read_table("out/batch-000000.parquet")["id"].to_pylist()) == list(range(rows))


def test_a_million_rows_are_balanced_in_little_memory():
    np.save("data.npy", np.random.default_rng(0).integers(0, 5, 1_000_000))
    arguments = ["--sampler", "balanced", "--stratify", 0, "-b", 1000, "--memory-limit", "256MB", "--dry-run"]
    assert batchcli("split", "data.npy", *arguments).code == 0


def test_a_record_too_long_for_the_limit():
    split("a,b\n1,2\n3," + "x" * 20_000_000 + "\n", "--memory-limit", "180MB").fails(
        1, "line 3", "--memory-limit"
    )


@pytest.mark.slow
def test_a_real_limit_gives_the_same_folder():
    save("id,t\n" + "".join(f"{n},{'x' * (n % 300)}\n" for n in range(300_000)))
    manifests = []
    for limit in ("200MB", "4GiB"):
        result = process(
            "split",
            "data.csv",
            "--shuffle",
            "--seed",
            1,
            "-b",
            9000,
            "-o",
            limit,
            "--memory-limit",
            limit,
            "--progress",
        )
        assert ("spilling" in result.stderr) == (limit == "200MB")
        manifests.append(Path(limit, ".manifest.json").read_bytes())
    assert manifests[0] == manifests[1]


PLANS = [
    {},
    {"shuffle": True},
    {"shuffle": True, "batch_size": 1, "epochs": 2},
    {"shuffle": True, "drop_last": True},
    {"shuffle": True, "rng": "python"},
    {"shuffle": True, "rng": "torch", "world_size": 7},
    {"shuffle": True, "world_size": 7},
    {"replacement": True},
    {"num_samples": 1_000_000, "replacement": True},
    {"weights": "w"},
    {"weights": "w", "replacement": False},
    {"sampler": "balanced", "stratify": "c"},
    {"sampler": "balanced", "stratify": "c", "batch_size": 2, "num_samples": 2_000_000},
    {"sampler": "balanced", "stratify": "c", "splits": "a=.8,b=.2"},
    {"stratify": "c", "shuffle": True},
    {"group": "g", "shuffle": True},
    {"length": "l", "shuffle": True},
    {"length": "l", "max_tokens": 900, "budget": "padded", "sampler": "bucketed"},
    {"length": "l", "max_tokens": 900, "shuffle": True},
    {"splits": "a=.8,b=.2", "shuffle": True},
    {"splits": "a=.8,b=.2", "stratify": "c", "group": "g", "epochs": 2},
    {"num_batches": 16, "shuffle": True},
    {"partition_by": ("p",)},
    {"partition_by": ("p",), "shuffle": True, "batch_size": 2, "splits": "a=.8,b=.2"},
    {"partition_by": ("p",), "group": "g"},
    {"length": "l", "max_tokens": 900, "sampler": "packed", "shuffle": True, "start_sample": 1000},
    {"mix": "3,1", "shuffle": True, "epochs": 2},
    {"mix": "3,1", "weights": "w"},
    {"mix": "3,1", "weights": "w", "replacement": False},
    {"weights": "w", "group": "g", "batch_size": 4096},
    {"weights": "w", "length": "l"},
    {"stratify": "c", "num_samples": 300_000},
    {"sampler": "balanced", "stratify": "c", "length": "l"},
    {"num_batches": 16, "partition_by": ("p",)},
    {"num_batches": 400, "partition_by": ("p",)},
    {"mix": "3,1", "shuffle": True, "num_samples": 2_000_000},
]


@pytest.mark.slow
@pytest.mark.parametrize("settings", PLANS, ids=str)
def test_planning_takes_no_more_than_is_set_aside(settings):
    rows, chance = 400_000, np.random.default_rng(0)
    options = OrderOptions(seed=0, **settings).resolve(Reporter())
    classes = Categories((chance.random(rows) < 0.1).astype(np.int64), 2, str)
    keys = Keys(
        rows,
        classes=classes if options.stratify else None,
        groups=Categories(np.arange(rows) // 2, rows // 2, str) if options.group else None,
        weights=chance.random(rows) ** 8 if options.weights else None,
        lengths=chance.integers(1, 99, rows) if options.length else None,
        partitions=np.arange(rows) // 2 % 1000 if options.partition_by else None,
        sources=Sources(np.arange(rows) % 2, "ab") if options.mix else None,
    )
    tracemalloc.start()
    for plans in plan_epochs(Selection.of(keys, options, Reporter()), options, Reporter()):
        InversePlan.of([rank_plan.batches.rows for plan in plans for rank_plan in plan.by_rank()], rows)
        del plans
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    draws = DRAWERS[options.drawer_name].load().most_draws(keys, options)
    # Steps of a fixed size come out of the memory for work.
    assert peak - 3_000_000 < plan_bytes(rows, options, draws) < 4 * peak


def test_a_containers_limits_count():
    for name, content in {
        "proc/self/cgroup": "0::/a/b",
        "sys/fs/cgroup/a/memory.max": "123456789",
        "sys/fs/cgroup/a/b/memory.max": "max",
        "sys/fs/cgroup/a/b/cpu.max": "50 100",
    }.items():
        save(content + "\n", name)
    assert available_cores(".") == 1
    with tuned(system_root="."):
        split(ids(3)).fails(2, "fit in --memory-limit 62MB")


def test_long_values_do_not_share_one_parquet_page():
    """The writer holds several copies of a page, and so does each reader."""
    rng = np.random.default_rng(0)
    values = [rng.bytes(5000).hex() for _ in range(2000)]
    save("t\n" + "".join(f"x{value}\n" for value in values))
    batchcli("split", "data.csv", "-O", "out.parquet")
    column = pq.read_metadata("out.parquet").row_group(0).column(0)
    assert column.data_page_offset - column.dictionary_page_offset < 4 << 20
    assert pq.read_table("out.parquet")["t"].to_pylist() == [f"x{value}" for value in values]
