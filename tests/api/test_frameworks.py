"""The two rules of `batchcli.torch` under the real frameworks, in one process and in two. See training.py."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import batchcli as bc
from tests.api.support import listed

ROWS, EPOCHS, SAVED_EPOCH, SAVED_BATCHES = 24, 3, 1, 2
FRAMEWORKS = ("lightning", "accelerate", "transformers", "torchdata")


def train(ranks):
    """Run all the training scripts in each of so many processes, and return each rank's results."""
    processes = []
    try:
        for rank in range(ranks):
            variables = {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
            if ranks > 1:
                variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "GLOO_SOCKET_IFNAME": "lo"}
                variables |= {
                    "RANK": rank,
                    "LOCAL_RANK": rank,
                    "WORLD_SIZE": ranks,
                    "LOCAL_WORLD_SIZE": ranks,
                }
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            command = [sys.executable, "-P", Path(__file__).with_name("training.py"), str(rank), str(ranks)]
            with open(f"log-{rank}", "w") as log:
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for rank, process in enumerate(processes):
            assert process.wait(600) == 0, Path(f"log-{rank}").read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def cut_at_checkpoint(case, epochs):
    """Return what is left of the epochs after the case's checkpoint."""
    rest = epochs[SAVED_EPOCH][SAVED_BATCHES:] if case["scenario"] == "resume" else []
    return [[], rest, *epochs[SAVED_EPOCH + 1 :]]


def check_like_torch(case, ranks):
    """With no seed, training is torch's. Resuming is exact where the framework loads a state, and else torch's."""
    ours, theirs = case["batchcli"], case["torch"]
    assert ours["epochs"][-1]
    assert ours["epochs"] == theirs["epochs"]
    assert ours["next draws"] == theirs["next draws"]
    if not case["scenario"].startswith("resume"):
        return
    wanted = cut_at_checkpoint(case, theirs["epochs"])
    if case["script"] in ("accelerate", "hugging_face"):
        assert ours["resumed"] == theirs["resumed"]
    elif case["script"] == "torchdata" and case["loader"] == "weighted":
        # torchdata does not save torch's global generator, from which the later epochs are drawn.
        assert ours["resumed"][SAVED_EPOCH] == wanted[SAVED_EPOCH]
    elif (case["script"], ranks) != ("fabric", 2):
        assert ours["resumed"] == wanted


def check_seed_decides(cases_by_rank):
    """With a seed, each epoch has each row once, in a new order that torch's seed does not change, and resumes."""
    for case in cases_by_rank:
        ours = case["batchcli"]
        assert ours["epochs"] == case["other torch seed"]["epochs"]
        if case["scenario"].startswith("resume"):
            assert ours["resumed"] == cut_at_checkpoint(case, ours["epochs"])
    epochs = [
        [step[0] for rank_steps in steps for step in rank_steps]
        for steps in zip(*(case["batchcli"]["epochs"] for case in cases_by_rank), strict=True)
    ]
    assert len(set(map(repr, epochs))) == (1 if case["scenario"] == "predict" else EPOCHS)
    for batches in epochs:
        assert sorted(row for batch in batches for row in batch) == list(range(ROWS))
    if len(cases_by_rank) == 1 and case["loader"] in ("seed", "seed and collate_fn", "seeded sampler"):
        loader = bc.DataLoader(range(ROWS), 4, True, seed=7)
        assert epochs == [listed(loader) for _ in epochs]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.skipif(not all(map(find_spec, FRAMEWORKS)), reason=f"needs {', '.join(FRAMEWORKS)}")
@pytest.mark.parametrize("ranks", [1, 2])
def test_training_is_torchs_without_a_seed_and_the_seeds_with_one(ranks):
    results = train(ranks)
    checks = [(case, check_like_torch, (case, ranks)) for result in results for case in result["unseeded"]]
    for cases in zip(*(result["seeded"] for result in results), strict=True):
        checks.append((cases[0], check_seed_decides, (cases,)))
    failures = []
    for case, check, arguments in checks:
        try:
            check(*arguments)
        except AssertionError as error:
            name = ", ".join(str(case[key]) for key in ("script", "loader", "scenario", "sizes"))
            failures.append(f"{name}: {str(error)[:300]}")
    assert not failures, "\n\n".join(failures)
