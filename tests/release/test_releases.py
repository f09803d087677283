"""What each release wrote still opens, and what was written against it still runs. See make.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import batchcli as bc
from tests.release.make import HERE, calls, fitted_runs, flags, parameters
from tests.support import SAMPLES, batchcli, manifest, same, snapshot

RELEASES = sorted(path.parent for path in HERE.glob("*/folders.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture(autouse=True)
def beside_the_samples(in_scratch_folder):
    shutil.copytree(SAMPLES, "sample_data")


@pytest.fixture(
    params=[(release, name) for release in RELEASES for name in calls(release)],
    ids=lambda pair: f"{pair[0].name}-{pair[1]}",
)
def folder(request):
    """A release's shard folder, of which `out` is a copy."""
    release, name = request.param
    shutil.copytree(release / "shards" / name, "out")
    return release / "shards" / name


def call_of(folder):
    return calls(folder.parent.parent)[folder.name]


def lines_of(folder):
    return (folder.parent.parent / "lines" / f"{folder.name}.jsonl").read_bytes()


def batches_of(folder):
    """As the shards hold them: rank after rank, where the lines take turns."""
    batches = [json.loads(line) for line in lines_of(folder).splitlines()]
    splits = [batch.get("split") for batch in batches]
    return sorted(
        batches, key=lambda batch: (batch["epoch"], splits.index(batch.get("split")), batch.get("rank", 0))
    )


@each_release
def test_every_format_is_kept(release):
    formats = {manifest(output)["options"]["format"] for output in (release / "shards").iterdir()}
    assert formats >= {"csv", "tsv", "jsonl", "parquet", "arrow", "npz"}


@pytest.mark.parametrize("source", [False, True], ids=["alone", "source"])
def test_a_folder_passes_verify(folder, source):
    result = batchcli("verify", "out", *["--source"] * source)
    assert result.code == 0, result.stderr
    assert bc.verify("out", source=source)["shards"] == manifest(folder)["shards"]


def test_a_folder_replays_to_the_same_bytes(folder):
    result = batchcli("cat", "out")
    assert (result.code, result.stdout) == (0, lines_of(folder)), result.stderr


def test_a_folder_is_a_dataset(folder):
    for found, batch in zip(bc.ShardDataset("out"), batches_of(folder), strict=True):
        features, *others = found
        if isinstance(features, dict):
            assert list(features) == batch["columns"]
            rows = zip(*(np.asarray(column).tolist() for column in features.values()), strict=True)
            assert same(list(map(list, rows)), batch["features"])
        else:
            wanted = np.array(batch["features"], "float32" if "float32" in call_of(folder) else None)
            assert same(features.tolist(), wanted.reshape(batch["size"], -1).tolist())
        wanted = [batch[key] for key in ("labels", "lengths") if key in batch]
        assert same([array.tolist() for array in others], wanted)


def test_a_folder_is_an_input(folder):
    batches, (label,) = batches_of(folder), manifest(folder)["labels"]
    result = batchcli("split", "out", "--features", ",".join(batches[0]["columns"]), "-l", label)
    for key in ("features", "labels"):
        assert same(result.flat(key), [value for batch in batches for value in batch[key]])


def test_a_folder_can_be_inspected(folder):
    facts = json.loads(batchcli("inspect", "out", "--json").stdout)
    assert facts["rows"] == sum(batch["size"] for batch in batches_of(folder))


def test_resume_finds_a_folder_finished(folder):
    result = batchcli("split", *call_of(folder), "-o", "out", "--resume")
    assert result.code == 0, result.stderr
    assert "out is already finished" in result.stderr
    assert snapshot("out") == snapshot(folder)


def test_the_same_call_gives_the_same_batches(folder):
    """Lines are compared, since another pyarrow or zlib may write the same rows as other bytes."""
    assert batchcli("split", *call_of(folder), "-o", "again").code == 0
    assert snapshot("again").keys() == snapshot(folder).keys()
    assert batchcli("cat", "again").stdout == lines_of(folder)
    for path, content in snapshot(folder).items():
        if path.endswith((".csv", ".tsv", ".jsonl")):
            assert Path("again", path).read_bytes() == content


def each_call(listing):
    cases = [(release, name) for release in RELEASES for name in calls(release, listing)]
    return pytest.mark.parametrize(("release", "name"), cases, ids=lambda value: Path(value).name)


@each_call("manifests.txt")
def test_a_manifest_of_plain_files_passes_verify(release, name):
    result = batchcli("verify", release / "manifests" / name / "manifest.json", "--source")
    assert result.code == 0, result.stderr


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in fitted_runs(release)],
    ids=lambda value: Path(value).name,
)
def test_fitted_figures_give_the_same_numbers(release, name):
    figures, source = fitted_runs(release)[name]
    result = batchcli("split", source, "--fit-from", figures, "--max-batches", 1, "-f", "csv")
    assert result.stdout == (release / "predictions" / f"{name}.csv").read_bytes(), result.stderr


@pytest.fixture
def corrected(release, name):
    """A copy, called `out`, of a folder whose rows or values are no longer what its options give."""
    shutil.copytree(release / "inputs", "inputs")
    shutil.copytree(release / "corrected" / name, "out")
    return release / "corrected" / name


@each_call("corrected.txt")
def test_a_corrected_folder_still_opens(corrected):
    assert batchcli("verify", "out").code == 0
    assert batchcli("cat", "out").stdout == lines_of(corrected)
    assert len(list(bc.ShardDataset("out"))) == len(batches_of(corrected))


@each_call("corrected.txt")
def test_a_corrected_folder_is_not_called_damaged(corrected, release, name):
    verified = batchcli("verify", "out", "--source")
    verified.fails(1, "corrected", "--overwrite")
    call = calls(release, "corrected.txt")[name]
    fresh = batchcli("split", *call)
    resumed = batchcli("split", *call, "-o", "out", "--resume")
    if fresh.code:
        # The call itself is now refused, with a way out.
        assert (resumed.code, resumed.stderr) == (fresh.code, fresh.stderr)
    else:
        resumed.fails(1, "corrected", "--overwrite")
    assert "damaged" not in verified.stderr + resumed.stderr
    assert snapshot("out") == snapshot(corrected)


def printed_by(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.slow
@each_release
def test_a_program_gives_its_output(release):
    assert printed_by(release / "program.py") == (release / "program.txt").read_text("utf-8")


@each_release
def test_loader_states_resume(release):
    resumed = printed_by(release / "program.py", release / "states.json")
    assert resumed == (release / "resumed.txt").read_text("utf-8")


@each_release
def test_no_flag_is_gone(release):
    for command, old in json.loads((release / "interface.json").read_bytes())["commands"].items():
        assert set(old.split()) <= set(flags(batchcli(command, "--help").stdout.decode())), command


@each_release
def test_arguments_keep_their_names_places_and_defaults(release):
    for name, text in json.loads((release / "interface.json").read_bytes())["names"].items():
        old, new = text.split(), parameters(name)
        by_position = text.partition("*")[0].split()
        assert name in bc.__all__
        assert new[: len(by_position)] == by_position, name
        assert set(old) - {"*"} <= set(new), name
        assert [
            parameter for parameter in new if parameter not in [*old, "*"] and "=" not in parameter
        ] == [], name


@pytest.mark.parametrize(
    "command",
    [["verify", "out", "--source"], ["split", "inputs/guessed-encoding.csv", "-o", "out", "--resume"]],
    ids=["verify", "resume"],
)
def test_a_guessed_encoding_is_asked_for_and_taken(command):
    release = HERE / "0.1.0-75b905a"
    shutil.copytree(release / "inputs", "inputs", dirs_exist_ok=True)
    shutil.copytree(release / "guessed-encoding", "out")
    assert batchcli("verify", "out").code == 0
    assert batchcli("cat", "out").rows == [["José", "São Paulo"], ["Zoë", "Orléans"]]

    batchcli(*command).fails(1, "guessed-encoding.csv, line 2", "pass the file's --encoding")
    batchcli(*command, "--encoding", "cp1251").fails(
        1, "matches its manifest", "another encoding than cp1251"
    )
    result = batchcli(*command, "--encoding", "cp1252")
    assert result.code == 0, result.stderr
    assert bc.verify("out", source=True, encoding="cp1252")["rows"] == 2
    assert snapshot("out") == snapshot(release / "guessed-encoding")
