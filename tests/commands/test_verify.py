import hashlib
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import batchcli, ids, manifest, save, shards

FORMATS = ["csv", "tsv", "parquet", "jsonl", "arrow", "npz"]


def verify(*arguments, **settings):
    return batchcli("verify", "out", *arguments, **settings)


def rewrite_manifest(change):
    document = manifest()
    change(document)
    save(json.dumps(document), "out/.manifest.json")


def forge(path):
    """Makes the manifest agree with a shard's new bytes."""
    data = path.read_bytes()
    forged = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    rewrite_manifest(
        lambda recorded: next(s for s in recorded["shards"] if s["path"] == path.name).update(forged)
    )


def test_a_whole_folder_passes_wherever_it_is():
    shards(ids(10), "-b", 4, "--shuffle", "--epochs", 2, "--drop-last")
    shutil.move("out", "moved")
    result = batchcli("verify", "moved", "--source")
    assert (result.code, result.stdout) == (0, b"")
    assert "16 rows in 4 shards" in result.stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "batch-000001.csv: the shard is missing"),
        (lambda path: path.write_bytes(b"id\n4\n"), "it has 5 bytes, but the manifest says 11"),
        (lambda path: path.write_bytes(b"id\n4\n5\n6\n8\n"), "checksum differs"),
        (
            lambda path: shutil.copy(path, "out/batch-000009.csv"),
            "batch-000009.csv: the manifest does not list",
        ),
        (lambda path: (path.write_bytes(b"id\n4\n"), forge(path)), "it has 1 row, but the manifest says 4"),
        (lambda path: Path("out/.manifest.json").unlink(), "no .manifest.json"),
        (lambda path: save("{", "out/.manifest.json"), "damaged"),
        (lambda path: save("[" * 100_000, "out/.manifest.json"), "damaged"),
        (lambda path: rewrite_manifest(lambda recorded: recorded["shards"].pop()), "do not add up"),
        (
            lambda path: rewrite_manifest(lambda recorded: recorded["shards"][0].update(rows="4")),
            "$.shards[0].rows",
        ),
        (lambda path: rewrite_manifest(lambda recorded: recorded.update(format_version=99)), "upgrade"),
        (lambda path: shutil.rmtree("out"), "no such folder"),
    ],
)
def test_damage_is_found(damage, message):
    damage(shards(ids(10), "-b", 4)[1])
    verify().fails(1, message)


def test_other_files_are_no_damage():
    shards(ids(3))
    save("mine", "out/notes.txt")
    assert verify().code == 0
    save("mine", "out/notes.csv")
    assert "notes.csv is no shard" in verify().stderr


@pytest.mark.parametrize("format", FORMATS)
def test_source_finds_a_wrong_row_that_the_manifest_vouches_for(format):
    wrong = shards("x,y\n1,10\n2,21\n3,30\n", "-f", format, "-l", "y")[0].read_bytes()
    (path,) = shards("x,y\n1,10\n2,20\n3,30\n", "-f", format, "-l", "y")
    path.write_bytes(wrong)
    forge(path)
    assert verify().code == 0
    verify("--source").fails(1, path.name, "row 1 differs")


def test_source_accepts_the_same_rows_from_another_writer():
    (path,) = shards({"x": [1.5, float("nan")], "t": ["a", None]})
    pq.write_table(pq.read_table(path), path, compression="gzip")
    forge(path)
    assert verify("--source").code == 0


def test_source_finds_a_changed_or_missing_input():
    shards(ids(10))
    save(ids(10).replace("7", "8"))
    assert verify().code == 0
    verify("--source").fails(1, "data.csv", "changed")
    Path("data.csv").unlink()
    verify("--source").fails(1, "data.csv", "No such file")


@pytest.mark.parametrize(
    "change",
    [{"seed": 2}, {"batch_size": 3}, {"batch_size": "x"}, {"unheard_of": 1}, {"inputs": [5]}, {"label": 1}],
)
def test_source_finds_options_that_do_not_give_these_shards(change):
    shards(ids(10), "--shuffle", "--seed", 1, "-b", 5)
    rewrite_manifest(lambda recorded: recorded["options"].update(change))
    verify("--source").fails(1, "out")


def test_a_piped_source_is_piped_again():
    assert batchcli("split", "-", "-o", "out", stdin=b"a\n1\n").code == 0
    assert verify("--source", stdin=b"a\n1\n").code == 0
    verify("--source", stdin=b"a\n2\n").fails(1, "changed")


def test_an_older_folder_with_other_cuts_is_not_said_to_have_other_values():
    shards(ids(100), "--max-bytes", 100)
    rewrite_manifest(lambda stored: stored.update(format_version=2))
    rewrite_manifest(lambda stored: stored["options"].update(max_bytes="90"))
    verify("--source").fails(1, "the cuts that --max-bytes makes have since been corrected")


def test_a_folder_of_plain_files_points_to_manifest():
    batchcli("split", save("x\n1\n2\n"), "-O", "plain/all.csv")
    batchcli("verify", "plain").fails(1, "--manifest FILE")
