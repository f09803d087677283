"""Kills, full disks and changing inputs: nothing partial looks finished, and nothing earlier is lost."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from batchcli.core.tuning import Tuning
from batchcli.formats.delimited.reader import DelimitedFile
from batchcli.formats.delimited.shards import DelimitedEncoder
from tests.support import (
    ROOT,
    batchcli,
    ids,
    manifest,
    process,
    save,
    snapshot,
    split,
    start,
    tuned,
    wait_for,
)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")

CALL = ["-b", 20, "--shuffle", "--splits", "train=.7,test=.3", "-o", "out", "--temp-dir", "temp", "-j", 1]
LONG = ["data.csv", "-b", 50, "--shuffle", "--epochs", 3, "--world-size", 2, "-o", "out", "-q"]


def killed_at_each_step(*arguments):
    command = [
        sys.executable,
        "-m",
        "tests.shards.kill_at_each_step",
        "split",
        "data.csv",
        *map(str, arguments),
        "-q",
    ]
    subprocess.run(
        command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    )
    folders = list(Path().glob("step-*"))
    assert len(folders) > 20
    for folder in folders:
        with chdir(folder):
            yield


def unbroken(*arguments):
    with chdir(shutil.copytree("start", "unbroken")):
        assert batchcli("split", "data.csv", *arguments).code == 0
        return without_temp()


def without_temp():
    """A kill may leave an empty folder there, which goes once it is a minute old."""
    return {
        path: data for path, data in snapshot().items() if data is not None or not path.startswith("temp")
    }


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_new_folder():
    save(ids(100), "start/data.csv")
    wanted, kept = unbroken(*CALL, "--seed", 1), set()
    for _ in killed_at_each_step(*CALL, "--seed", 1):
        assert not Path("out").exists() or batchcli("verify", "out").code == 0
        resumed = batchcli("split", "data.csv", *CALL, "--seed", 1, "--resume")
        assert without_temp() == wanted, resumed.stderr
        kept.add(resumed.stderr.splitlines()[0])
    assert "batchcli: out is already finished" in kept
    assert sum("resuming" in message for message in kept) > 2


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--resume", "--fsync"])
def test_a_kill_at_any_step_of_an_overwrite(flag):
    save(ids(100), "start/data.csv")
    with chdir("start"):
        batchcli("split", "data.csv", *CALL, "--seed", 2, "-b", 30)
        save("mine", "out/notes.txt")
        earlier = snapshot("out")
    wanted = unbroken(*CALL, "--seed", 1, "--overwrite")
    for _ in killed_at_each_step(*CALL, "--seed", 1, "--overwrite", flag):
        assert not Path("out/.manifest.json").exists() or batchcli("verify", "out").code == 0
        if flag == "--fsync":
            # A run that fails leaves one of the two outputs, whole.
            batchcli("split", "data.csv", *CALL, "--overwrite", "-l", "nothing").fails(2)
            left = {path: data for path, data in snapshot("out").items() if "staging" not in path}
            assert left == earlier or without_temp() == wanted
        assert batchcli("split", "data.csv", *CALL, "--seed", 1, "--overwrite", flag).code == 0
        assert without_temp() == wanted


def interrupted(*arguments, number=signal.SIGKILL):
    save(ids(30_000))
    with start(*LONG, *arguments) as run:
        wait_for(".batchcli*/journal/done-*")
        wait_for(".batchcli*/new/epoch-001")
        run.send_signal(number)
    assert not Path("out").exists()


@pytest.mark.slow
def test_resume_takes_the_seed_and_keeps_the_finished_shards():
    interrupted()
    kept, damaged, *_ = sorted(Path().glob(".batchcli*/new/epoch-000/rank-000/*"))
    before = kept.stat()
    damaged.write_bytes(b"x" * damaged.stat().st_size)
    assert batchcli("split", *LONG, "--resume").code == 0
    after = Path("out/epoch-000/rank-000", kept.name).stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert batchcli("split", *LONG, "--seed", manifest()["options"]["seed"], "-o", "unbroken").code == 0
    assert snapshot("out") == snapshot("unbroken")
    assert sorted(os.listdir()) == ["data.csv", "out", "unbroken"]


def test_resume_refuses_other_options_and_changed_inputs_and_loses_nothing():
    interrupted("--seed", 1, "--resume", number=signal.SIGTERM)
    staged = snapshot()
    batchcli("split", *LONG, "--resume", "-b", 51).fails(
        2, "--batch-size was 50, not 51", "leave out --resume"
    )
    batchcli("split", *LONG, "--resume", "--seed", 2).fails(2, "--seed was 1, not 2")
    save(ids(30_000).replace("\n5\n", "\n6\n"))
    batchcli("split", *LONG, "--resume").fails(1, "data.csv has changed")
    save(ids(30_000))
    batchcli("split", "mistyped.csv", "-o", "out").fails(1, "mistyped.csv")
    assert snapshot() == staged
    assert "removing the shards of an interrupted run" in split(ids(3), "-o", "out").stderr
    assert sorted(os.listdir()) == ["data.csv", "out"]


def test_resume_starts_afresh_and_then_has_nothing_to_do():
    assert "wrote 9 rows" in split(ids(9), "--shuffle", "-o", "out", "--resume").stderr
    written = {path: path.stat().st_mtime_ns for path in Path("out").iterdir()}
    assert split(ids(9), "--shuffle", "-o", "out", "--resume").stderr == "batchcli: out is already finished\n"
    split(ids(9), "-o", "out", "--resume").fails(2, "is finished, but", "--overwrite")
    split(ids(8), "--shuffle", "-o", "out", "--resume").fails(1, "has changed")
    assert {path: path.stat().st_mtime_ns for path in Path("out").iterdir()} == written
    assert "wrote 8 rows" in split(ids(8), "-o", "out", "--resume", "--overwrite").stderr


def with_files_of_at_most(size, *arguments):
    import resource

    return process(
        "split",
        *arguments,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        # The limit would leave cut-off bytecode in the cache.
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )


@pytest.mark.parametrize("batch_size", [5000, 50], ids=["a shard", "the journal"])
def test_a_failed_write_leaves_the_earlier_output(batch_size):
    split(ids(5000), "-b", 2000, "-o", "out")
    before = snapshot()
    with_files_of_at_most(8000, "data.csv", "-b", batch_size, "-o", "out", "--overwrite").fails(
        1, "out: can't write", "too large"
    )
    assert snapshot() == before


def test_a_failed_spill_leaves_nothing():
    save("t\n" + ("x" * 999 + "\n") * 40_000)
    arguments = ["data.csv", "--shuffle", "-o", "out", "--memory-limit", "200MB", "--temp-dir", "temp"]
    with_files_of_at_most(100_000, *arguments).fails(1, "temp: can't keep temporary files", "--temp-dir")
    assert sorted(snapshot()) == ["data.csv", "temp"]


def test_resume_goes_on_after_a_failed_write():
    save("t\n" + "x\n" * 20 + "y" * 2 * Tuning.block_bytes + "\n")
    arguments = ["data.csv", "-b", 5, "-o", "out", "--resume"]
    with_files_of_at_most(100_000, *arguments).fails(1, "too large")
    assert "with 4 shards already finished" in batchcli("split", *arguments).stderr
    assert batchcli("verify", "out", "--source").code == 0


def overwritten_in_secret():
    """At the same size and time."""
    before = os.stat("data.csv")
    with open("data.csv", "r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"00")
    os.utime("data.csv", ns=(before.st_atime_ns, before.st_mtime_ns))


def appended():
    with open("data.csv", "a") as file:
        file.write("1,2\n")


@pytest.mark.parametrize("order", [[], ["--shuffle"]], ids=str)
@pytest.mark.parametrize("change", [overwritten_in_secret, appended, lambda: os.truncate("data.csv", 999)])
@pytest.mark.parametrize(
    "moment", [(DelimitedFile, "scan"), (DelimitedEncoder, "__init__")], ids=["before the scan", "after it"]
)
def test_an_input_that_changes(moment, change, order):
    split(ids(2000), "-o", "out")
    before, original = snapshot("out"), getattr(*moment)

    def changing(*arguments, **keywords):
        change()
        return original(*arguments, **keywords)

    with tuned(500, spill_bytes=20_000), mock.patch.object(*moment, changing):
        result = batchcli("split", "data.csv", *order, "-o", "out", "--overwrite")
    if change is overwritten_in_secret and moment[1] == "scan":
        assert batchcli("verify", "out", "--source").code == 0
    else:
        result.fails(1, "data.csv: the file changed")
        assert snapshot("out") == before


@pytest.mark.parametrize("exists", [False, True])
def test_fsync_saves_each_file_and_folder_before_the_manifest_appears(exists):
    if exists:
        split(ids(5), "-o", "out")
    synced, fsync = {}, os.fsync

    def watched(descriptor):
        fsync(descriptor)
        is_finished = Path("out/.manifest.json").exists() and manifest()["rows"] == 18
        synced.setdefault(os.fstat(descriptor).st_ino, set()).add(is_finished)

    with mock.patch("os.fsync", watched):
        assert split(ids(9), "-b", 2, "--epochs", 2, "-o", "out", "--overwrite", "--fsync").code == 0
    assert all(False in synced[path.stat().st_ino] for path in (Path("out"), *Path("out").rglob("*")))
    assert True in synced[os.stat("out" if exists else ".").st_ino]


@pytest.mark.slow
def test_resume_finds_its_shards_once_the_folder_has_been_made():
    interrupted()
    os.mkdir("out")
    assert "resuming" in process("split", *LONG[:-1], "--resume").stderr
    assert sorted(os.listdir()) == ["data.csv", "out"]


def test_resume_keeps_no_shard_of_an_input_that_changed_and_was_restored():
    np.save("data.npy", numbers := np.arange(20_000))
    arguments = ["split", "data.npy", "-b", 500, "-o", "out", "--resume", "-j", 1]
    shards, writer = itertools.count(), DelimitedEncoder.writer

    def changing(*arguments):
        if next(shards) == 3:
            np.save("data.npy", -numbers)
        return writer(*arguments)

    with tuned(1000, 1, spill_bytes=4000), mock.patch.object(DelimitedEncoder, "writer", changing):
        batchcli(*arguments).fails(1, "the file changed")
    np.save("data.npy", numbers)
    assert "resuming" in batchcli(*arguments).stderr
    assert batchcli("verify", "out", "--source").code == 0


def test_resume_does_not_call_a_damaged_folder_finished():
    split(ids(9), "-b", 2, "-o", "out")
    whole = snapshot()
    os.remove("out/batch-000001.csv")
    split(ids(9), "-b", 2, "-o", "out", "--resume").fails(1, "batch-000001.csv is now missing", "--overwrite")
    assert split(ids(9), "-b", 2, "-o", "out", "--resume", "--overwrite").code == 0
    assert snapshot() == whole


def test_resume_takes_an_option_that_the_folders_release_lacked_as_its_default():
    call = [ids(9), "-b", 2, "--shuffle", "--seed", 0, "-o", "out", "--resume"]
    split(*call)
    older = manifest()
    assert older["options"].pop("rng") == "native"
    save(json.dumps(older), "out/.manifest.json")
    before = snapshot("out")
    assert "already finished" in split(*call).stderr
    assert snapshot("out") == before
    split(*call, "--rng", "numpy").fails(2, "--rng was native, not numpy")


FILES = ["-b", 20, "--shuffle", "--splits", "a=.7,b=.3", "-O", "o/{split}-{batch}.csv", "--resume", "-j", 1]


@pytest.mark.slow
def test_plain_files_are_resumed_after_a_kill_at_any_step():
    save(ids(100), "start/data.csv")
    call = [*FILES, "--seed", 1, "--manifest", "o/m.json", "--temp-dir", "temp"]
    wanted = unbroken(*[word for word in call if word != "--resume"])
    notes = set()
    for _ in killed_at_each_step(*call):
        resumed = batchcli("split", "data.csv", *call)
        assert without_temp() == wanted, resumed.stderr
        notes.add(resumed.stderr.splitlines()[0])
    assert "batchcli: o/{split}-{batch}.csv is already finished" in notes
    assert sum("resuming" in note for note in notes) > 2


def test_plain_files_that_were_finished_are_not_written_again():
    save("t\n" + "x\n" * 20 + "y" * 2 * Tuning.block_bytes + "\n")
    arguments = ["data.csv", "-b", 5, "-O", "{batch}.csv", "--resume"]
    with_files_of_at_most(100_000, *arguments).fails(1, "too large")
    staged = {
        path.stat().st_ino for path in Path().glob(".batchcli-staging*/new/*") if path.stat().st_size < 99
    }
    batchcli("split", *arguments, "-b", 6).fails(2, "can't resume", "--batch-size was 5, not 6")
    assert "with 4 files already finished" in batchcli("split", *arguments).stderr
    assert staged == {os.stat(f"00000{batch}.csv").st_ino for batch in range(4)}
    assert Path("000003.csv").read_text() == "t\n" + "x\n" * 5


def test_resume_replaces_no_plain_file_that_differs():
    assert split(ids(100), *FILES).code == 0
    before = snapshot()
    split(ids(100), *FILES).fails(1, "differs from what this run gives", "--seed", "--overwrite")
    split(ids(100), *FILES, "-b", 50).fails(1, "from an earlier run", "--overwrite")
    assert snapshot() == before
    # A manifest remembers the seed.
    assert split(ids(100), *FILES, "--manifest", "m.json", "--overwrite").code == 0
    assert "already finished" in split(ids(100), *FILES, "--manifest", "m.json").stderr
