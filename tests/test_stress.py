"""Random options and random kills, checked by code that shares nothing with batchcli's.

`pytest tests/test_stress.py --stress 2000` draws that many cases, and a tenth as many kills.
"""

import csv
import json
import os
import random
import shutil
import time
from collections import Counter, defaultdict
from pathlib import Path
from subprocess import DEVNULL

import pyarrow.parquet as pq
import pytest

from tests.support import batchcli, manifest, save, snapshot, start, tuned, wait_for

HOLDOUTS = [
    "",
    "--splits train=.7,test=.3",
    "--splits train=.6,validation=.2,test=.2 --group user",
    "--splits train=.7,test=.3 --group user,shop --stratify label",
    "--splits train=.7,test=.3 --split-order hash --group user",
    "--splits train=.7,test=.3 --split-order hash",
    "--splits train=.7,test=.3 --time day",
    "--folds 3 --fold 2 --time day",
    "--folds 4 --fold 1 --group user",
]
CUTS = [
    "-b 7",
    "-b 1000",
    "--num-batches 2",
    "--max-bytes 9000",
    "--partition-by kind -b 9",
    "--length tokens --max-tokens 20",
    "--length tokens --max-tokens 20 --sampler bucketed",
    "--length tokens --max-tokens 20 --sampler packed",
]
EXTRAS = ["--shuffle", "--dedupe", "--epochs 2", "--world-size 2", "--scale size=minmax", "--mix 2,1"]


def pytest_generate_tests(metafunc):
    cases = metafunc.config.getoption("--stress")
    metafunc.parametrize(
        "seed", range(cases if "options" in metafunc.function.__name__ else max(cases // 10, 3))
    )


def drawn_rows(draws):
    rows = []
    for number in range(draws.randint(80, 200)):
        user = draws.randrange(40)
        row = {
            "id": number,
            "user": f"u{user}",
            "shop": user // 2,
            "day": f"2024-01-{draws.randint(1, 28):02}",
        }
        row |= {
            "kind": draws.choice(["a", "b/c", "é"]),
            "size": draws.randint(0, 9),
            "note": draws.choice(["007", 'a,"b"\n']),
        }
        row |= {"tokens": [number] * draws.randint(1, 9), "label": number % 3}
        rows.append(draws.choice(rows) if rows and draws.random() < 0.1 else row)
    return rows


def saved(rows, stem, format):
    if format == "parquet":
        return save({key: [row[key] for row in rows] for key in rows[0]}, f"{stem}.parquet")
    if format == "jsonl":
        return save("".join(json.dumps(row) + "\n" for row in rows), f"{stem}.jsonl")
    with open(f"{stem}.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return file.name


def check(batches, rows, words):
    """What must hold of any run's batches."""
    by_epoch, fitted = defaultdict(lambda: defaultdict(list)), []
    for batch in batches:
        by_epoch[batch["epoch"]][batch.get("split", "train")] += batch["indices"]
        for index, features, label in zip(batch["indices"], batch["features"], batch["labels"], strict=True):
            if "--scale" in words:
                fitted.append((rows[index]["size"], features["size"]))
                features = features | {"size": rows[index]["size"]}
            assert features | {"label": label} == rows[index]
        assert "--max-tokens" not in words or sum(len(row["tokens"]) for row in batch["features"]) <= 20
        assert "--partition-by" not in words or len({row["kind"] for row in batch["features"]}) == 1
    assert [scaled for _, scaled in sorted(fitted)] == sorted(scaled for _, scaled in fitted)
    wanted = [at for at, row in enumerate(rows) if "--dedupe" not in words or rows.index(row) == at]
    assert len(by_epoch) == 1 + ("--epochs" in words)
    for splits in by_epoch.values():
        found = Counter(index for indices in splits.values() for index in indices)
        assert found.keys() <= set(wanted) if "--mix" in words else found == Counter(wanted)
        keys = (
            words[words.index("--group") + 1].split(",") if "--group" in words else ["id"] * ("hash" in words)
        )
        for key in keys:
            values = [{rows[row][key] for row in indices} for indices in splits.values()]
            assert sum(map(len, values)) == len(set().union(*values))
        if "--time" in words:
            earlier, later = ([rows[row]["day"] for row in indices] for indices in splits.values())
            assert max(earlier) < min(later)


@pytest.mark.slow
def test_random_options_keep_the_promises(seed):
    draws = random.Random(seed)
    rows, format = drawn_rows(draws), draws.choice(["csv", "jsonl", "parquet"])
    words = " ".join(
        [draws.choice(HOLDOUTS), draws.choice(CUTS), *draws.sample(EXTRAS, draws.randint(0, 4))]
    ).split()
    # In turns, so that each input has rows of every time and group.
    halves = [rows[::2], rows[1::2]]
    rows, inputs = halves[0] + halves[1], [saved(half, f"in{at}", format) for at, half in enumerate(halves)]
    call = [
        *inputs,
        "-l",
        "label",
        "--seed",
        seed,
        *words,
        *(["--types", "tokens=json"] if format == "csv" else []),
    ]
    lines = batchcli("split", *call, "--orient", "records")
    if lines.code == 2 and "--mix" in words and "--partition-by" in words:
        lines.fails(2, "--mix")
        return
    check(lines.batches, rows, words)

    shards = [*call, "--index-column", "row", "-f", draws.choice(["csv", "jsonl", "parquet", "arrow"])]
    with tuned(draws.choice([300, 5000]), 1000, draws.choice([None, 3000]), fast_paths=draws.random() < 0.5):
        assert (
            batchcli("split", *call, "--orient", "records", "-j", draws.randint(0, 3)).stdout == lines.stdout
        )
        written = batchcli("split", *shards, "-o", "out")
    assert written.code == 0, written.stderr
    assert batchcli("verify", "out", "--source").code == 0
    replayed = batchcli("cat", "out", "--orient", "records")
    check(replayed.batches, rows, words)
    # That cap is on each output's own bytes.
    assert "--max-bytes" in words or replayed.stdout == lines.stdout

    if os.name == "posix" and seed % 4 == 0:
        script = """awk -F'[:,]' '{print "{\\"again\\":" $2 "}"}'"""
        ran = batchcli("run", *call, "--attach", "-f", "parquet", "-o", "joined", "--", "sh", "-c", script)
        assert ran.code == 0, ran.stderr
        for shard in manifest("joined")["shards"]:
            table = pq.ParquetFile(Path("joined", shard["path"])).read()
            assert table["again"].equals(table["id"])


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="kills processes")
def test_a_kill_at_any_moment_loses_nothing(seed):
    draws = random.Random(seed)
    save("id,text\n" + "".join(f"{number},row {number}\n" for number in range(30_000)))
    command, output, again = [
        ("split", ["-o", "out", "-f", "parquet"], ["--resume"]),
        ("split", ["-O", "out/{batch}.csv.gz"], ["--overwrite"]),
        ("run", ["-O", "out/all.txt", "--journal", "journal"], ["--overwrite"]),
    ][seed % 3]
    call, tail = (
        ["data.csv", "-b", 100, "--shuffle", "--seed", seed, "-q"],
        ["--", "cksum"] * (command == "run"),
    )

    def whole(*more):
        result = batchcli(command, *call, *output, *more, *tail)
        assert result.code == 0, result.stderr
        return snapshot("out")

    began, wanted = time.monotonic(), whole()
    seconds = time.monotonic() - began
    shutil.rmtree("out")
    shutil.rmtree("journal", ignore_errors=True)
    for _ in range(2):
        with start(*call, *output, *again, *tail, command=command, stderr=DEVNULL) as running:
            wait_for("out")
            time.sleep(draws.uniform(0, seconds + 0.3))
            running.kill()
        visible = {path: data for path, data in snapshot("out").items() if not path.startswith(".batchcli")}
        assert visible.items() <= wanted.items()
        assert ".manifest.json" not in visible or visible == wanted
    assert whole(*again) == wanted
