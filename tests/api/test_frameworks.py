"""`batchcli.torch` under the real Lightning and Accelerate, in one process and in two."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import pytest

ROWS, BREAK = 48, (1, 2)
FOLLOW_TORCH = ("shuffle", "workers", "subset")


def trained(framework, ranks):
    script, processes = Path(__file__).with_name("frameworks.py"), []
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 1,
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": ranks,
    }
    try:
        for rank in range(ranks):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks} if ranks > 1 else {}
            variables = os.environ | {name: str(it) for name, it in (own | {"OMP_NUM_THREADS": 1}).items()}
            with open(f"log-{rank}", "w") as log:
                command = [sys.executable, "-P", script, framework, str(rank), str(ranks)]
                processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        for rank, process in enumerate(processes):
            assert process.wait(600) == 0, Path(f"log-{rank}").read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads(Path(f"rank-{it}.json").read_text()) for it in range(ranks)]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_each_row_comes_once_in_a_new_order_and_a_checkpoint_resumes(framework, ranks):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")
    found = trained(framework, ranks)
    for name in found[0]:
        whole, _, checkpoint = name.partition(" from ")
        if (
            checkpoint == "between epochs"
            and framework == "lightning"
            and whole in FOLLOW_TORCH
            and ranks == 1
        ):
            # Lightning loads no state then, so the order is a new one.
            assert sorted(chain(*found[0][name][2])) == list(range(ROWS))
            assert found[0][name][2] not in found[0][whole][:2]
        elif checkpoint:
            for own in found:
                rest = own[whole][1][BREAK[1] :] if checkpoint == "mid-epoch" else []
                assert own[name] == [[], rest, own[whole][2]], name
        elif "predicted" in name:
            assert sorted(row for own in found for batch in own[name] for row in batch) == list(
                range(ROWS)
            ), name
        else:
            epochs = [[row for own in found for row in chain(*own[name][epoch])] for epoch in range(3)]
            # Accelerate evens the ranks out by repeating a batch.
            order = (lambda it: sorted(set(it))) if (framework, name) == ("accelerate", "packed") else sorted
            assert list(map(order, epochs)) == [list(range(ROWS))] * 3, name
            assert len(set(map(tuple, epochs))) == 3, name
            assert len({len(batches) for own in found for batches in own[name]}) == 1, name
    if framework == "lightning":
        assert [it["shuffle"] for it in found] == [it["torch"] for it in found]
