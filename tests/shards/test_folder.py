"""A folder with a manifest is whole, and a run that fails leaves everything as it was."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support import batchcli, ids, manifest, process, save, shards, snapshot, split

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def test_the_manifest_describes_the_folder():
    paths = shards("x,y\n1.5,a\n2,b\n3,c\n", "-b", 2, "-l", "Y", "--shuffle", "--seed", 7)
    found = manifest()
    assert (found["format_version"], found["order_version"], found["rows"], found["batches"]) == (3, 1, 3, 2)
    assert found["options"].items() >= {"seed": 7, "batch_size": 2, "label": ["y"], "format": "csv"}.items()
    assert found["schema"] == [{"name": "x", "type": "double"}, {"name": "y", "type": "string"}]
    assert [(shard["path"], shard["rows"], shard["bytes"], shard["sha256"]) for shard in found["shards"]] == [
        (path.name, rows, path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())
        for path, rows in zip(paths, [2, 1], strict=True)
    ]
    assert sorted(os.listdir("out")) == [".manifest.json", "batch-000000.csv", "batch-000001.csv"]
    assert sorted(os.listdir()) == ["data.csv", "out"]


def test_the_same_call_writes_the_same_bytes_anywhere():
    split(ids(9), "--shuffle", "--seed", 1, "-o", "one", "--compression", "gzip")
    split(
        ids(9),
        "--shuffle",
        "--seed",
        1,
        "-o",
        "deep/er/two/",
        "--compression",
        "gzip",
        "-j",
        3,
        "-q",
        "--overwrite",
    )
    assert snapshot("one") == snapshot("deep/er/two") != {}


def test_epochs_get_folders():
    assert [path.as_posix() for path in shards(ids(2), "--epochs", 2)] == [
        f"out/epoch-00{n}/batch-000000.csv" for n in (0, 1)
    ]


def test_names_sort_in_batch_order_past_the_default_width():
    assert [path.read_text() for path in shards(ids(12), "-b", 1)] == [f"id\n{n}\n" for n in range(12)]
    paths = shards("id\n" + "0\n" * 1_000_001, "-b", 1, "--batches-per-shard", 500_000)
    assert [path.stem for path in paths] == ["batch-0000000", "batch-0500000", "batch-1000000"]


def test_many_shards_get_a_warning():
    result = split(ids(10_001), "-b", 1, "-o", "out", "--dry-run")
    assert "warning: this makes 10,001 shards" in result.stderr
    assert "--batches-per-shard" in result.stderr
    assert "warning" not in split(ids(10_000), "-b", 1, "-o", "out", "--dry-run").stderr


def test_no_rows_make_a_whole_folder_with_no_shards():
    assert shards("a,b\n") == []
    assert batchcli("verify", "out", "--source").code == 0


def test_a_dry_run_reports_and_writes_nothing():
    result = split(ids(10), "-b", 3, "--batches-per-shard", 3, "-o", "new/out", "--dry-run", "-q")
    assert (result.code, result.stdout) == (0, b"")
    assert "would write 10 rows in 4 batches to 2 shards in new/out" in result.stderr
    assert os.listdir() == ["data.csv"]
    assert split(ids(10), "--dry-run").stdout == b""


def test_a_dry_run_fails_where_the_run_would():
    split("t\nword\n", "-o", "out", "-f", "npz", "--dry-run").fails(1, "npz")
    split(ids(3), "-o", ".", "--dry-run").fails(1, "not empty")


def test_a_folder_that_is_not_empty_is_refused_until_overwrite():
    shards(ids(10), "-b", 2, "--epochs", 2)
    save("mine", "out/notes.txt")
    before = snapshot()
    split(ids(10), "-b", 5, "-o", "out").fails(1, "not empty", "--overwrite")
    assert snapshot() == before
    assert split(ids(10), "-b", 5, "-o", "out", "--overwrite").code == 0
    assert sorted(os.listdir("out")) == [
        ".manifest.json",
        "batch-000000.csv",
        "batch-000001.csv",
        "notes.txt",
    ]
    assert Path("out/notes.txt").read_text() == "mine"


def test_an_existing_folder_is_kept_and_filled():
    os.mkdir("out")
    identity = os.stat("out").st_ino
    assert split(ids(3), "-o", "out").code == 0
    assert (os.stat("out").st_ino, batchcli("verify", "out").code) == (identity, 0)


def test_a_failed_run_leaves_the_earlier_output():
    shards(ids(4), "-b", 2)
    save("a,b\n1,2\n3,4\n5,6,7\n", "bad.csv")
    before = snapshot()
    batchcli("split", "bad.csv", "-b", 1, "-o", "out", "--overwrite").fails(1, "line 4")
    batchcli("split", "bad.csv", "-b", 1, "-o", "new/parents/out").fails(1, "line 4")
    assert snapshot() == before


def test_overwrite_never_replaces_an_input_or_an_unlisted_file():
    (shard,) = shards(ids(4))
    batchcli("split", shard, "-o", "out", "--overwrite").fails(1, "is an input")
    save("mine", "out/batch-000001.csv")
    split(ids(4), "-b", 2, "-o", "out", "--overwrite").fails(1, "no manifest lists it")
    assert Path("out/batch-000001.csv").read_text() == "mine"


@posix_only
@pytest.mark.parametrize(
    "path", ["../kept/batch-0.csv", "{here}/kept/batch-0.csv", "link/batch-0.csv", "notes.txt"]
)
def test_a_manifest_cannot_point_overwrite_at_other_files(path, tmp_path):
    shards(ids(4))
    save("mine", "kept/batch-0.csv")
    save("mine", "out/notes.txt")
    os.symlink("../kept", "out/link")
    tampered = manifest()
    tampered["shards"][0]["path"] = path.format(here=tmp_path)
    save(json.dumps(tampered), "out/.manifest.json")
    before = snapshot()
    split(ids(4), "-o", "out", "--overwrite").fails(1, "folder")
    batchcli("verify", "out").fails(1, "folder")
    assert snapshot() == before


def test_an_unwritable_folder():
    split(ids(3), "-o", "data.csv/out").fails(1, "data.csv/out", "not a folder")
    split(ids(3), "-o", "data.csv/").fails(1, "not a folder")
    split(ids(3), "-o", "x" * 300).fails(1, "can't write")
    assert os.listdir() == ["data.csv"]


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="root may write anywhere")
def test_a_folder_without_permission():
    os.mkdir("locked", 0o500)
    split(ids(3), "-o", "locked/out").fails(1, "not writable")


@posix_only
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_real_write_failure_leaves_nothing(format):
    import resource

    save(ids(5000))
    result = process(
        *("split", "data.csv", "-b", 5000, "-o", "out", "-f", format),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    result.fails(1, "out", "too large")
    assert os.listdir() == ["data.csv"]


def test_an_input_that_changes_during_the_run():
    def append_a_row(*_):
        with open("data.csv", "a") as file:
            file.write("99\n")

    with mock.patch("batchcli.cli.console.Console.advance", append_a_row):
        split(ids(3), "-o", "out").fails(1, "changed while it was read")
    assert os.listdir() == ["data.csv"]


def test_a_swap_that_fails_at_any_step_is_undone():
    shards(ids(4), "-b", 2, "--epochs", 1)
    before, rename = snapshot(), Path.rename
    for failing in itertools.count():
        calls = itertools.count()

        def flaky(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(5, "Input/output error")
            return rename(source, target)

        with mock.patch.object(Path, "rename", flaky):
            result = split(ids(4), "-b", 3, "-o", "out", "--overwrite", "--epochs", 2)
        if result.code == 0:
            break
        result.fails(1, "Input/output error")
        assert snapshot() == before
    assert failing == 8


DIES_AT_A_RENAME = """
import itertools, os, pathlib, sys
from batchcli.cli.main import run
from batchcli.core.tuning import Tuning
calls, rename = itertools.count(), pathlib.Path.rename
pathlib.Path.rename = lambda *paths: os._exit(9) if next(calls) == int(sys.argv[1]) else rename(*paths)
run(sys.argv[2:], Tuning())
"""


def die_at_rename(step, *arguments):
    assert (
        subprocess.call([sys.executable, "-c", DIES_AT_A_RENAME, str(step), "split", "data.csv", *arguments])
        == 9
    )


@pytest.mark.slow
@pytest.mark.parametrize("step", range(6))
def test_the_next_run_undoes_a_swap_that_was_killed(step):
    shards(ids(4), "-b", 2)
    before = snapshot()
    die_at_rename(step, "-b", "3", "-o", "out", "--overwrite")
    assert Path("out/.manifest.json").exists() == (step == 0)
    split(ids(4), "-o", "out").fails(1, "not empty")
    # What the killed run staged is still there for --resume.
    assert {path: data for path, data in snapshot().items() if "staging" not in path} == before


@pytest.mark.parametrize("made_by_hand", [False, True])
def test_the_next_run_clears_what_a_killed_one_staged(made_by_hand):
    save(ids(4))
    die_at_rename(0, "-b", "1", "-o", "out")
    assert not Path("out").exists()
    if made_by_hand:
        os.mkdir("out")
    assert split(ids(4), "-o", "out").code == 0
    assert sorted(snapshot()) == ["data.csv", "out", "out/.manifest.json", "out/batch-000000.csv"]


def test_overwrite_leaves_another_runs_folder_inside():
    split(ids(4), "-b", 1, "-o", "out/epoch-000")
    split(ids(4), "-o", "out", "--epochs", 1, "--overwrite").fails(1, "no manifest lists it")
    assert batchcli("verify", "out/epoch-000").code == 0


@posix_only
def test_overwrite_never_replaces_a_redirected_input():
    with shards(ids(4))[0].open("rb") as shard:
        process("split", "-", "-o", "out", "--overwrite", stdin=shard).fails(1, "is an input")


@pytest.mark.parametrize("cut", ["", "-b 32", "--num-batches 1001", "--batches-per-shard 2"])
def test_a_thousand_shards_of_the_default_size_get_a_hint(cut):
    result = split(ids(32 * 1001), *cut.split(), "-o", "out", "--dry-run")
    assert result.code == 0
    hints = [line for line in result.stderr.splitlines() if "-b or --batches-per-shard" in line]
    assert ["1,001 shards" in hint for hint in hints] == ([] if cut else [True])
