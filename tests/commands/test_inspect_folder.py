"""`inspect` on shard folders, and what it and `cat` make of a damaged manifest."""

import json
import os
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support import CODECS, SAMPLES, batchcli, ids, manifest, save, snapshot, tuned

CHURN = [SAMPLES / "churn.csv", "--features", "spend", "-l", "churned", "-b", 64, "--seed", 0]


def write(*arguments):
    result = batchcli("split", "-o", "out", *arguments)
    assert result.code == 0, result.stderr


def facts(*arguments):
    (found,) = batchcli("inspect", *arguments, "--json").batches
    return found


def totals(batches, key, name):
    return [
        {
            name: value,
            "rows": sum(batch["size"] for batch in batches if batch[key] == value),
            "batches": count,
        }
        for value, count in Counter(batch[key] for batch in batches).items()
    ]


@pytest.mark.parametrize("format", CODECS)
def test_the_facts_are_those_of_the_stream(format):
    call = [*CHURN, "--sampler", "balanced", "--splits", "train=.7,test=.3", "--epochs", 2, "--world-size", 2]
    write(*call, "-f", format, "--index-column", "row", "--batches-per-shard", 4)
    batches = batchcli("split", *call).batches
    with tuned(chunk_bytes=3000):
        found = facts("out")
    files = list(Path("out").rglob("batch-*"))
    assert (found["shards"], found["bytes"]) == (len(files), sum(file.stat().st_size for file in files))
    assert (found["format"], found["batches"], found["source_rows"]) == (format, len(batches), 1000)
    assert (found["splits"], found["ranks"]) == (
        totals(batches, "split", "name"),
        totals(batches, "rank", "rank"),
    )
    assert {entry["size"]: entry["batches"] for entry in found["batch_sizes"]} == Counter(
        batch["size"] for batch in batches
    )
    for epoch, wanted in zip(found["epochs"], totals(batches, "epoch", "epoch"), strict=True):
        rows = [row for batch in batches if batch["epoch"] == wanted["epoch"] for row in batch["indices"]]
        assert epoch == wanted | {
            "repeated_rows": len(rows) - len(set(rows)),
            "dropped_rows": 1000 - len(set(rows)),
        }
        assert epoch["repeated_rows"]
    mix = Counter((label, batch["split"]) for batch in batches for label in batch["labels"])
    classes = found["labels"][0]["classes"]
    assert {
        (entry["value"], split): rows for entry in classes for split, rows in entry["by_split"].items()
    } == mix


@pytest.mark.parametrize(
    ("order", "is_known"),
    [
        ("--shuffle --drop-last", True),
        ("--world-size 3 --uneven drop --splits a=.5,b=.5 --only b", True),
        ("--weights spend --no-replacement", True),
        ("--weights spend", False),
        ("--sampler balanced", False),
        ("--num-samples 1500 --replacement", False),
        ("--world-size 3 --rng torch", False),
        ("--world-size 3 --uneven pad", False),
    ],
)
def test_repeats_without_row_numbers_are_counted_only_where_that_is_certain(order, is_known):
    write(*CHURN, *order.split())
    rows = batchcli("split", *CHURN, *order.split()).flat("indices")
    (epoch,) = facts("out")["epochs"]
    wanted = (len(rows) - len(set(rows)), 1000 - len(set(rows))) if is_known else (None, None)
    assert (epoch["repeated_rows"], epoch["dropped_rows"]) == wanted
    assert ("unknown without row numbers" in batchcli("inspect", "out").stdout.decode()) != is_known


def test_rejected_records_are_not_dropped_rows():
    write(save("a,b\n1,2\n3\n5,6\n"), "--rejects", "bad", "--index-column", "row")
    found = facts("out")
    assert (found["rejected_rows"], found["epochs"][0]["dropped_rows"]) == (1, 0)


def test_encoded_labels_show_what_they_were():
    names = [f"class {number:02}" for number in range(30)]
    write(
        save({"y": names[::-1], "tokens": [[1]] * 30}),
        "-l",
        "y",
        "--encode-labels",
        "--pad",
        0,
        "--index-column",
        "i",
    )
    found = facts("out")
    assert [(entry["value"], entry["original"]) for entry in found["labels"][0]["classes"]] == list(
        enumerate(names)
    )
    assert [column["role"] for column in found["columns"]] == ["index", "label", "feature", "lengths"]


def test_one_spelling_or_another_is_one_class():
    for format in ("csv", "jsonl"):
        write(save("y\n1.10\n1.1\n2\n"), "-l", "y", "-f", format, "--overwrite")
        assert [(entry["value"], entry["rows"]) for entry in facts("out")["labels"][0]["classes"]] == [
            (1.1, 2),
            (2, 1),
        ]


def test_a_level_another_label_and_the_folder_as_a_table():
    write(SAMPLES / "churn.csv", "--splits", "train=900,test=100", "--seed", 0)
    found = facts("out/test", "-l", "PLAN")
    assert (found["rows"], [split["name"] for split in found["splits"]]) == (100, ["test"])
    assert sum(entry["rows"] for entry in found["labels"][0]["classes"]) == 100
    assert facts("out", "--features", "plan")["kind"] == facts("out/train", "out/test")["kind"] == "table"
    batchcli("inspect", "out", "-l", "plans").fails(2, "did you mean 'plan'")


def test_shards_are_read_only_for_labels_and_then_checked():
    write(save(ids(3)))
    Path("out/batch-000000.csv").write_text("id\n0\n1\n9\n")
    assert facts("out")["rows"] == 3
    batchcli("inspect", "out", "-l", "id").fails(
        1, f"error: {Path('out/batch-000000.csv')}: the shard differs"
    )


def test_a_folder_with_no_rows():
    write(save("a,b\n"), "-l", "b", "--index-column", "i")
    assert b"0 rows in 0 batches" in batchcli("inspect", "out").stdout


def test_a_bad_shuffle_shows_in_the_terminal():
    def order_line(*order):
        write(save(ids(16_000)), "-b", 4000, "--index-column", "row", "--seed", 0, "--overwrite", *order)
        (line,) = (
            shown
            for shown in batchcli("inspect", "out").stdout.decode().splitlines()
            if shown.startswith("order")
        )
        return line.split()[1]

    assert order_line() == "▁▁▁▂▂▃▃▄▄▅▅▆▆▇▇█"
    assert order_line("--shuffle") == "▄" * 16


NASTY = "it's $(touch x) `y` \\ !\x1b[2J\u202e名"


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "churn.csv --shuffle",
        "churn.csv -l 3 --exclude USER --sampler balanced -f parquet --compression zstd --epochs 2 --drop-last",
        "churn.csv --folds 3 --fold 1 --stratify plan --group user --seed 1 --world-size 2 --rank 1 -b 100",
        "churn.csv --weights spend --no-replacement --num-samples 50 --rng torch --non-finite string",
        "churn.csv --no-header --names a,b,c,d --skip-rows 1 -d comma --types c=text --na-values free --no-trim",
        "churn.csv --replacement --splits 'a=.5, b=rest' --split-order source --start-batch 2 --seed 0",
        "features.csv --labels-file labels.csv --on id -l renewed --dtype float32 -f npz --rejects bad.jsonl",
        "texts.jsonl --max-tokens 200 --length tokens --sampler bucketed --pad -1 -l long --encode-labels",
        shlex.join(["--features", "a", "--features", "b", "--label=a,b", "--", "-odd name.csv"]),
        shlex.join(
            [f"{NASTY}.parquet", "-l", NASTY, "--features", "=x", "--features=--", "--index-column", "~ *"]
        ),
    ],
    ids=range(10),
)
@pytest.mark.skipif(not shutil.which("bash") or os.name != "posix", reason="needs bash")
def test_the_printed_command_remakes_the_folder(call):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    save('a,b,"a,b"\n1,2,3\n', "-odd name.csv")
    save({NASTY: [1], "=x": [2], "--": [3]}, f"{NASTY}.parquet")
    write(*shlex.split(call))
    printed = batchcli("inspect", "out").stdout.decode().partition("Made by\n")[2]
    assert printed.replace("\n", "").isprintable()
    heard = subprocess.run(
        ["bash", "-c", f"printf '%s\\0' {printed}"], capture_output=True, check=True
    ).stdout
    program, *arguments = heard.decode().split("\0")[:-1]
    assert [program, *arguments] == facts("out")["command"]
    os.rename("out", "first")
    assert (program, batchcli(*arguments).code) == ("batchcli", 0)
    assert snapshot("out") == snapshot("first")


def edit_manifest(document, *path, value):
    copy = place = json.loads(json.dumps(document))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    Path("out/.manifest.json").write_text(json.dumps(copy))


def test_a_newer_folder_is_shown_with_a_note():
    write(save(ids(3)))
    edit_manifest(manifest(), "options", "new_trick", value=True)
    result = batchcli("inspect", "out")
    assert (result.code, "--new-trick" in result.stderr) == (0, True)
    assert batchcli("cat", "out").rows == [[0], [1], [2]]


def write_everything(format="csv"):
    save({"t": [[1], [2, 3]] * 4, "y": list("ab") * 4})
    order = shlex.split("--max-tokens 2 --length t --splits a=.5,b=.5 --seed 0 --world-size 2 --uneven keep")
    write(
        "data.parquet", "-l", "y", *order, "--pad", 0, "--encode-labels", "--index-column", "i", "-f", format
    )
    return manifest()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["options", "shuffle"], "yes"),
        (["options", "epochs"], "2"),
        (["options", "batches_per_shard"], None),
        (["options", "index_column"], "t"),
        (["options", "label"], [1]),
        (["shards", 0, "batch_tokens"], ["1"]),
        (["shards", 0, "batch_tokens"], [1, 2]),
        (["shards", 0, "epoch"], -1),
        (["shards", 0, "rank"], 2),
        (["shards", 0, "split"], "\x1b"),
        (["shards", 1, "first_batch"], 5),
        (["label_classes", "y"], 3),
        (["lengths", "y"], "i"),
        (["as_typed"], [[]]),
        (["source_rows"], 10**30),
    ],
    ids=str,
)
def test_damage_to_the_manifest_is_named(path, value):
    edit_manifest(write_everything(), *path, value=value)
    for command in ("cat", "inspect"):
        batchcli(command, "out").fails(1, "the manifest is damaged")


def places(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    )
    return [place for key, child in children for place in [(*path, key), *places(child, (*path, key))]]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["csv", "jsonl", "npz", "parquet"])
def test_no_value_in_a_manifest_gives_a_traceback(format):
    document = write_everything(format)
    values = [None, -1, 10**30, "string", [{}], True, float("nan"), 0, "\ud800", "time32[s]"]
    cases = [(path, value) for path in places(document) for value in values][len(format) :: 29]
    for path, value in cases:
        edit_manifest(document, *path, value=value)
        for command in ("cat", "inspect"):
            result = batchcli(command, "out", "-j", 1)
            assert result.code == 0 or result.stderr.count("batchcli: error: ") == 1, (path, value)
