import gzip
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.feather
import pytest

from tests.support import COMMAND, batchcli, save

ODD_NAMES = ["unit price", "$(touch x)", ";reboot", "`id`", "it's", "a*", "名称", "back\\slash", "!!"]


def offered(line, shell="zsh", last_word=""):
    with mock.patch.dict(os.environ, _BATCHCLI_COMPLETING=shell):
        kind, *words = batchcli(f"batchcli {line}", last_word).stdout.decode().splitlines()
    return words if kind == "words" else kind


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("c", ["check", "cat", "completion"]),
        ("split --sampler b", ["balanced", "bucketed"]),
        ("cat out --start-", ["--start-epoch", "--start-batch", "--start-sample"]),
        ("cat out --orient=r", ["records"]),
        ("split ", "files"),
        ("inspect data.csv --plot ", "files"),
        ("split data.csv -l ", ["age", "area", "y"]),
        ("split data.csv -b 3 --shuffle --stratify a", ["age", "area"]),
        ("inspect data.csv --features age,", ["age,area", "age,y"]),
        ("split data.csv --types y=text,ar", ["y=text,area="]),
        ("split data.csv --types=age=f", ["age=float"]),
        ("split data.csv --labels-file labels.csv -l ", ["id", "class"]),
        ("split data.csv --names p,q,r --on ", ["p", "q", "r"]),
        ("split data.csv --no-header -l ", []),
        ("split -l ", []),
        ("split missing.csv -l ", []),
        ("split - -l ", []),
        ("nonsense -l ", ["split", "run", "check", "verify", "cat", "inspect", "completion"]),
    ],
)
def test_what_is_offered(line, words):
    save("age,area,y\n1,2,3\n")
    save("id,class\n1,2\n", "labels.csv")
    assert offered(line) == words


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('\ufeff"a";"名"\r\n1;2\r\n', ""),
        (gzip.compress("a\t名\n1\t2\n".encode(), mtime=0), ""),
        ("a,名\n1,2\n".encode("utf-16"), ""),
        ("title\na:名\n1:2\n".encode("gbk"), "--encoding gbk --skip-rows 1 -d :"),
        ('{"a": 1, "名": [2]}\n', ""),
        ('[\n  {\n    "a": 1,\n    "名": 2\n  }\n]', ""),
        ({"a": [1], "名": [2]}, ""),
    ],
    ids=range(7),
)
def test_names_are_those_that_split_reads(content, options):
    name = save(content, "data")
    assert (
        offered(f"split {name} {options} -l ")
        == batchcli("split", name, *options.split()).columns
        == ["a", "名"]
    )


def test_names_in_arrow_and_in_a_shard_folder():
    pyarrow.feather.write_feather(pa.table({"a": [1], 'say "b"': [[2]]}), "data.arrow")
    batchcli("split", "data.arrow", "--epochs", 2, "-o", "out")
    assert offered("split data.arrow -l ") == offered("inspect out -l ") == ["a", 'say "b"']
    assert offered("inspect out/epoch-001 -l ") == ["a", 'say "b"']


@pytest.mark.parametrize(
    "content", [b"", b"PAR1 cut short", b"\x1f\x8b\x08 cut short", b"{", b"\0\xff,\xfe"], ids=repr
)
def test_a_bad_file_offers_nothing(content):
    assert offered(f"split {save(content)} -l ") == []


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_opened():
    os.mkfifo("pipe")
    assert offered("split pipe -l ") == []


def test_names_that_a_terminal_would_obey_are_not_offered():
    save({"a": [1], "b\x1b[2J": [1], "c\nd": [1]})
    assert offered("split data.parquet -l ") == ["a"]


def test_bash_gets_nothing_that_would_break_out_of_what_is_typed():
    save({name: [1] for name in ODD_NAMES})
    assert offered("split data.parquet -l \\", "bash", "\\") == []
    assert offered('split data.parquet -l "', "bash") == ["unit price", ";reboot", "a*", "名称"]


def test_a_csv_header_needs_neither_numpy_nor_pyarrow():
    command = [sys.executable, "-v", "-m", "batchcli", f"batchcli split {save('a,b')} -l ", ""]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"_BATCHCLI_COMPLETING": "zsh"}
    )
    assert done.stdout.split() == ["words", "a", "b"]
    assert not re.search("^import '(numpy|pyarrow)", done.stderr, re.MULTILINE)


def in_shell(shell, *flags, script):
    if not shutil.which(shell) or os.name != "posix":
        pytest.skip(f"needs {shell}")
    save(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n', "bin/batchcli")
    Path("bin/batchcli").chmod(0o755)
    save(",".join(ODD_NAMES) + "\n")
    here = os.getcwd()
    environment = os.environ | {"PATH": f"{here}/bin:{os.environ['PATH']}", "HOME": here, "LC_ALL": "C.UTF-8"}
    script = batchcli("completion", shell).stdout.decode() + script
    done = subprocess.run([shell, *flags, "-c", script], capture_output=True, check=True, env=environment)
    assert not Path("x").exists()
    return done.stdout.decode().splitlines()


def test_the_bash_script_inserts_names_as_text():
    script = """
    COMP_LINE='batchcli split data.csv -l  --shuffle' COMP_POINT=27 _batchcli batchcli ''
    eval "printf '%s\\n' ${COMPREPLY[*]}"
    """
    assert in_shell("bash", script=script) == ODD_NAMES


def test_the_fish_script():
    script = "complete -C 'batchcli split data.csv -l '; complete -C 'batchcli split --labels-file=dat'"
    found = [line.partition("\t")[0] for line in in_shell("fish", "--no-config", script=script)]
    assert sorted(found) == sorted([*ODD_NAMES, "--labels-file=data.csv"])


def test_the_zsh_script():
    # These stand for what only a live editor has.
    script = """
    compset() { :; }; compadd() { shift ${@[(i)--]}; (( $# == 0 )) || print -rl -- "$@"; }
    words=(batchcli split data.csv -l '') CURRENT=5; _batchcli
    """
    assert in_shell("zsh", "-f", script=script) == ODD_NAMES
