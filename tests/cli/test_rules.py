"""The table of option rules: all of a call's faults come in one error, and none that follows from another."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import batchcli as package
from tests.support import batchcli, ids, manifest, save, shards, split


def faults(line, command="split"):
    result = batchcli(command, save(ids(6)), *shlex.split(line))
    assert (result.code, result.stdout) == (2, b"")
    return re.findall("^batchcli: error: (.*)", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("-b 0 --epochs two --sampler best", ["--batch-size", "--sampler must be one of", "'two'"]),
        ("--keep-key --memory-limit lots --position-ids", ["512MB", "needs --on", "needs --concat"]),
        ("--rank 1 --shuffle", ["needs --world-size", "needs --seed"]),
        ("--sampler packed", ["needs --length", "needs --max-tokens"]),
        ("--stream --dedupe --scale standard", ["--dedupe needs the whole", "--scale needs the whole"]),
        ("--splits a=.5,b=.5 --world-size 2 --seed 0 -O x.csv", ["{split}", "{rank}"]),
    ],
)
def test_every_fault_is_named(line, phrases):
    found = faults(line)
    assert len(found) == len(phrases), found
    assert all(phrase in fault for phrase, fault in zip(phrases, found, strict=True)), found


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("--splits a=2x --only a --stratify id --group id -O {split}.csv", "needs a share"),
        ("--world-size 0 --rank 1 -O {rank}.csv", "--world-size must be at least 1"),
        ("--folds 1 --fold 0 --seed 0", "--folds must be at least 2"),
        ("--max-tokens 0 --length id --sampler packed", "--max-tokens must be at least 1"),
        ("--shuffle --world-size 2 --rank 0 --start-epoch 1 --start-batch 1", "needs --seed"),
        ("--max-tokens 9 --sampler packed --concat", "needs --length"),
        ("-O {nothing}.csv --cluster local --num-batches 2", "a field must be one of"),
        ("--stream --splits a=.5,b=.5 -O x.csv", "--splits needs the whole input"),
    ],
)
def test_a_fault_that_follows_from_another_is_left_out(line, phrase):
    (fault,) = faults(line)
    assert phrase in fault


def test_run_and_inspect_list_their_faults_too():
    assert len(faults("--rate fast --cluster local -b 0 -- cat", "run")) == 3
    assert len(faults("--keep-key --decimal x", "inspect")) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: package.batches({"x": [1]}, batch_size=0, keep_key=True),
        lambda: package.TableDataset({"x": [1]}, scale="huge", keep_key=True),
        lambda: package.GroupedBatchSampler(["a"], 1, oversize="never", rank=0),
    ],
)
def test_the_library_lists_its_faults_as_keywords(call):
    with pytest.raises(package.OptionError) as error:
        call()
    assert len(str(error.value).splitlines()) == 2
    assert "--" not in str(error.value)


def test_braces_and_backticks_in_a_value_stay_text():
    split(ids(3), "--splits", "a=1.0", "--only", "{run}`x`").fails(2, "not '{run}`x`'")


def test_a_manifest_whose_options_conflict_is_damaged():
    shards(ids(3))
    stored = manifest()
    stored["options"]["sampler"] = "packed"
    Path("out/.manifest.json").write_text(json.dumps(stored))
    batchcli("cat", "out").fails(1, "the manifest is damaged")


def test_a_refusal_loads_no_numpy():
    code = (
        "import sys; from batchcli.cli.main import run; from batchcli.core.tuning import Tuning;"
        "print(run(['split', 'x.csv', '--rank', '1'], Tuning()), 'numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stdout.split() == [
        b"2",
        b"False",
    ]


def test_a_plain_shuffle_loads_no_code_that_it_does_not_use():
    code = (
        "import sys; from batchcli.cli.main import run; from batchcli.core.tuning import Tuning;"
        "run(['split', sys.argv[1], '--shuffle', '-q', '-O', 'out.csv'], Tuning()); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", code, save(ids(6))], capture_output=True, text=True
    ).stdout.split()
    assert "batchcli.plan.drawing" in modules
    unused = ("holdouts", "packing", "regrouping", "resampling", "mixing", "foreign", "key_columns")
    assert {f"batchcli.plan.{name}" for name in unused}.isdisjoint(modules)
    assert {"batchcli.cli.run", "batchcli.cli.check", "batchcli.cli.inspect"}.isdisjoint(modules)
