"""`inspect` on the file of --manifest."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import CODECS, SAMPLES, batchcli, save, snapshot, tuned

CHURN = [SAMPLES / "churn.csv", "--features", "spend", "-l", "churned", "-b", 64, "--seed", 0]


def write(*arguments, command="split"):
    result = batchcli(command, "--manifest", "m.json", *arguments)
    assert result.code == 0, result.stderr


def facts(*arguments):
    (found,) = batchcli("inspect", *arguments, "--json").batches
    return found


@pytest.mark.slow
@pytest.mark.parametrize("format", CODECS)
def test_the_facts_are_those_of_a_folder_of_the_same_batches(format):
    call = [
        *CHURN,
        "--sampler",
        "balanced",
        "--splits",
        "train=.7,train_2=.3",
        "--epochs",
        2,
        "--world-size",
        2,
    ]
    call += ["-f", format, "--index-column", "row"]
    write(*call, "-O", "files/{split}/{epoch}-{rank}")
    batchcli("split", *call, "-o", "out")
    with tuned(chunk_bytes=3000):
        found = facts("m.json")
    wanted = facts("out")
    for key in (
        "rows",
        "batches",
        "source_rows",
        "splits",
        "ranks",
        "epochs",
        "labels",
        "has_indices",
        "format",
    ):
        assert found[key] == wanted[key], key
    sizes = {str(path): path.stat().st_size for path in Path("files").glob("*/*")}
    assert {file["path"]: file["bytes"] for file in found["files"]} == sizes
    assert (found["kind"], found["shards"], found["bytes"]) == ("files", 8, sum(sizes.values()))


def test_the_command_writes_the_same_files_again():
    write(*CHURN, "--shuffle", "-O", "files/{batch}.csv.gz")
    found = facts("m.json")
    assert found["batch_sizes"] == [{"size": 40, "batches": 1}, {"size": 64, "batches": 15}]
    before = snapshot()
    shutil.rmtree("files")
    Path("m.json").unlink()
    assert batchcli(*found["command"][1:]).code == 0
    assert snapshot() == before


def test_files_are_found_from_the_manifests_folder():
    Path("meta").mkdir()
    source = save("x,y\n1,NA\n2,5\n3,5\n4,6\n")
    batchcli(
        "split",
        source,
        "-l",
        "y",
        "--partition-by",
        "x",
        "-O",
        "x={partition}/a.csv",
        "--manifest",
        "meta/m.json",
    )
    (label,) = facts("meta/m.json")["labels"]
    assert (label["missing"], {group["value"]: group["rows"] for group in label["classes"]}) == (
        1,
        {5: 2, 6: 1},
    )
    assert facts("meta/m.json", "-l", "x")["labels"][0]["distinct"] == 4


def test_what_the_names_do_not_tell_apart_is_left_out():
    write(*CHURN, "--epochs", 2, "-O", "all.csv")
    found = facts("m.json")
    assert (found["rows"], found["epochs"], found["batch_sizes"]) == (2000, [], [])
    assert "m.json: 2,000 rows in 32 batches" in batchcli("inspect", "m.json").stdout.decode()


def test_a_run_to_stdout_has_no_rows_to_read():
    write(*CHURN, "--splits", "train=.7,test=.3")
    result = batchcli("inspect", "m.json", "--json")
    (found,) = result.batches
    assert (found["format"], found["rows"], found["splits"], found["labels"]) == ("batches", 1000, [], [])
    assert "wrote to stdout" in result.stderr
    assert "stdout" in batchcli("inspect", "m.json").stdout.decode()


def test_the_manifests_of_run():
    count = [sys.executable, "-c", "import sys; print(len(list(sys.stdin)))"]
    write(save("x\n1\n2\n3\n"), "-b", 2, "-O", "counts.txt", "--", *count, command="run")
    found = facts("m.json")
    assert (found["format"], found["rows"], found["batches"]) == ("bytes", 3, 2)
    assert batchcli(*found["command"][1:-2], "--overwrite", "--", *count).code == 0
    assert Path("counts.txt").read_text().split() == ["2", "1"]

    answer = [sys.executable, "-c", "import sys\nfor line in sys.stdin: print('{\"y\": 7}')"]
    write("data.csv", "--attach", "-O", "answers.parquet", "--overwrite", "--", *answer, command="run")
    found = facts("m.json", "-l", "y")
    assert [(group["value"], group["rows"]) for group in found["labels"][0]["classes"]] == [(7, 3)]
    assert "--attach" in found["command"]


def test_a_changed_or_missing_file_is_named():
    write(*CHURN, "-O", "a.csv")
    Path("a.csv").write_bytes(Path("a.csv").read_bytes().replace(b",0\n", b",1\n"))
    batchcli("inspect", "m.json").fails(1, "a.csv: the file differs from what the manifest lists")
    Path("a.csv").unlink()
    batchcli("inspect", "m.json").fails(1, "a.csv")


def test_a_folders_own_manifest_stands_for_the_folder_and_other_json_is_a_table():
    batchcli("split", *CHURN, "-o", "out")
    assert facts("out/.manifest.json") == facts("out")
    assert facts(save(json.dumps({"format_version": 1, "x": 2}) + "\n", "a.jsonl"))["kind"] == "table"


def test_the_plot():
    pytest.importorskip("matplotlib")
    write(*CHURN, "--index-column", "row", "-O", "a.parquet")
    assert batchcli("inspect", "m.json", "--plot", "a.png").code == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
