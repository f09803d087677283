"""A journal that a release left partly finished is continued, and no finished batch is run again."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import batchcli

JOURNALS = Path(__file__).parent / "0.1.0-75b905a" / "journals"
run_job = runpy.run_path(str(JOURNALS / "make.py"))["run_job"]
pytestmark = pytest.mark.skipif(os.name != "posix", reason="starts POSIX commands")
ONLY_ON_ITS_PYTHON = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a journal knows a function by its bytecode"
)


def count_starts():
    return len(Path("started").read_text())


@pytest.mark.parametrize("name", ["command", "attach", pytest.param("function", marks=ONLY_ON_ITS_PYTHON)])
def test_only_the_unfinished_batches_are_run(name, caplog):
    shutil.copytree(JOURNALS / name, name)
    results = run_job(name)
    assert count_starts() == 2
    assert caplog.text.count("entries are taken as they are") == 1
    if name == "command":
        assert list(map(json.loads, b"".join(results).splitlines())) == [{"twice": 2 * n} for n in range(10)]
    else:
        assert sorted(results, key=lambda row: row["id"]) == [{"id": n, "twice": 2 * n} for n in range(10)]
    caplog.clear()
    assert run_job(name) == results
    assert count_starts() == 0
    assert "taken as they are" not in caplog.text


def test_migrated_entries_get_the_new_checks():
    shutil.copytree(JOURNALS / "command", "command")
    run_job("command")
    shifted = {"id": list(range(-2, 10))}
    batchcli.run(shifted, ["sh", "double.sh"], batch_size=2, journal="command")
    assert count_starts() == 2 + 6
    Path("double.sh").write_text("cat")
    with pytest.raises(batchcli.CommandError, match=r"'double\.sh' has changed"):
        batchcli.run("ids.csv", ["sh", "double.sh"], batch_size=2, journal="command")
