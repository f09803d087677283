import os

import pytest

import batchcli as package
from batchcli.kernel.library import is_available
from tests.support import batchcli, ids, process, split


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", 0], "--batch-size must be at least 1, not 0"),
        (["-b", "ten"], "'ten'"),
        (["-b", 2**63], "at most"),
        (["--seed", -1], "--seed"),
        (["--seed", 2**64], "--seed"),
        (["--epochs", 0], "--epochs"),
        (["-j", -1], "--num-workers"),
        (["--shufle"], "--shuffle"),
        (["--shuffle", "--sampler", "sequential"], "conflicts"),
        (["-f", "npz"], "-o DIR"),
        (["-o", "-"], "needs a folder"),
        (["-o", "http://127.0.0.1:1/out"], "can't be a web address"),
        (["--memory-limit", "lots"], "such as 512MB"),
        (["--cluster", "somewhere", "-o", "out"], "tcp://HOST:PORT"),
        (["--cluster", "local"], "needs -o"),
        (["-o", "out", "--batches-per-shard", 0], "--batches-per-shard"),
        (["-o", "out", "--compression", "snappy"], "for csv shards"),
        (["-o", "out", "-f", "arrow", "--compression", "xz"], "for arrow shards"),
    ],
)
def test_bad_usage_exits_with_2(arguments, message, tmp_path):
    split(ids(3), *arguments).fails(2, message)
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--compression", "gzip"],
        ["--index-column", "i"],
        ["--batches-per-shard", 2],
        ["--orient", "records", "-o", "out"],
        ["--escape-formulas", "-o", "out", "-f", "parquet"],
    ],
)
def test_an_idle_option_gets_a_note(arguments):
    result = split(ids(3), *arguments)
    assert result.code == 0
    assert f"{arguments[0]} has no effect" in result.stderr


def test_idle_run_options_get_none():
    assert split(ids(3), "--overwrite", "-j", 2).stderr == ""


def test_quiet_hides_notes_but_not_errors():
    assert split(ids(3), "--shuffle", "-q").stderr == ""
    split("", "-q").fails(1, "empty")


def test_version():
    assert batchcli("--version").stdout.decode().split() == ["batchcli", package.__version__]


def test_version_says_which_path_runs():
    assert ("using the C kernel" in batchcli("--version").stderr) == is_available()
    assert "no kernel" in process("--version", env=os.environ | {"BATCHCLI_KERNEL": "none"}).stderr


def test_no_command_shows_the_help():
    result = batchcli()
    assert result.code == 2
    assert "verify" in result.stderr


def test_control_characters_in_messages_are_shown_not_obeyed():
    results = [batchcli("split", "no\x1b[2Jfile"), split("a\x1b]0;x\x07,b\n1,2\n", "-l", "zzz")]
    assert all("\\x1b" in result.stderr and "\x1b" not in result.stderr for result in results)
