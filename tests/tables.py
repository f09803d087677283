"""A small table with a key for every sampler, and what a run made of it."""

import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from tests.support import batchcli, snapshot

ORDERS = {
    "unshuffled": "",
    "shuffled": "--shuffle",
    "epochs": "--shuffle --epochs 3 --start-epoch 1 --start-batch 4",
    "unshuffled ranks": "--world-size 3 --epochs 2 --max-batches 9",
    "unshuffled splits": "--splits train=.7,test=.3 --drop-last",
    "replacement": "--replacement --num-samples 900",
    "weighted": "--weights weight",
    "balanced": "--sampler balanced --stratify kind",
    "stratified": "--stratify kind --shuffle",
    "grouped": "--group user --shuffle --oversize alone",
    "bucketed": "--length text --max-tokens 400 --sampler bucketed --oversize drop --shuffle",
    "holdout": "--splits train=.6,test=.4 --group user --shuffle --world-size 2",
    "one rank": "--shuffle --rng torch --world-size 4 --rank 3",
}


def table(rows=400):
    chance = random.Random(0)
    words = ["a", 'say "b"', "c,d", "two\nlines", "é", "long " * 90]
    return pa.table(
        {
            "id": range(rows),
            "x": [None if n % 37 == 5 else round(chance.gauss(0, 1), 4) for n in range(rows)],
            "weight": [chance.choice([0, 1, 1, 30]) for _ in range(rows)],
            "kind": [chance.choice("aaaabbc") for _ in range(rows)],
            "user": [chance.randrange(rows // 4) for _ in range(rows)],
            "text": [chance.choices(words, [9, 9, 9, 9, 9, 1])[0] for _ in range(rows)],
        }
    )


def csv_of(table):
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, sink)
    return sink.getvalue().to_pybytes()


def outcome(*arguments, stdin=b""):
    """Run `split`, and return everything that it printed and wrote to `out`."""
    shutil.rmtree("out", ignore_errors=True)
    Path("bad").unlink(missing_ok=True)
    result = batchcli("split", "--seed", 3, "-b", 7, *arguments, stdin=stdin)
    assert result.code == 0, result.stderr
    return result.stdout, sorted(result.stderr.splitlines()), snapshot("out")
