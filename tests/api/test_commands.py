"""The package's names, and the commands as functions."""

import ast
import logging
import re
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import batchcli as bc
from batchcli.core import errors
from tests.support import ROOT, SAMPLES, batchcli, manifest, same, save, snapshot

DATA, CHURN, TEXTS = (SAMPLES / name for name in ("data.csv", "churn.csv", "texts.jsonl"))


def loaded_by(code):
    report = "import sys; print(*sorted({'numpy', 'pandas', 'pyarrow', 'torch'} & set(sys.modules)))"
    return subprocess.check_output([sys.executable, "-c", f"{code}\n{report}"], cwd=ROOT, text=True).split()


def test_nothing_heavy_is_loaded_before_it_is_needed():
    assert loaded_by("import batchcli; dir(batchcli); batchcli.OptionError") == []
    loop = "from batchcli import *; list(DataLoader(TensorDataset([1, 2]), 2, True, seed=0))"
    assert loaded_by(loop) == ["numpy", "pyarrow"]


def test_each_public_name_is_there_is_typed_and_is_documented():
    typed = Path(bc.__file__).with_suffix(".pyi").read_text()
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    assert dir(bc) == sorted(bc.__all__)
    for name in set(bc.__all__) - {"__version__"}:
        assert getattr(bc, name).__name__ == name
        assert re.search(rf"\b{name}\b", typed)
        assert re.search(rf"`(batchcli\.)?{name}\b", page)
    assert not hasattr(bc, "Dataloader")


def test_every_error_class_is_public():
    classes = {name for name, value in vars(errors).items() if isinstance(value, type)}
    assert classes == {name for name in bc.__all__ if name.endswith("Error")}


@pytest.mark.parametrize(
    ("source", "keywords", "flags"),
    [
        (DATA, {}, ""),
        (
            DATA,
            {"stream": True, "shuffle": True, "buffer_size": 50, "seed": 0, "memory_limit": 2**30},
            "--stream --shuffle --buffer-size 50 --seed 0",
        ),
        (
            DATA,
            {
                "batch_size": np.int64(7),
                "shuffle": np.True_,
                "seed": 1,
                "label": -1,
                "epochs": 2,
                "sampler": None,
            },
            "-b 7 --shuffle --seed 1 -l y --epochs 2",
        ),
        (
            DATA,
            {"features": ["x2", 0], "orient": "records", "dtype": np.float32},
            "--features x2,x1 --orient records --dtype float32",
        ),
        (
            DATA,
            {"features": pd.Index(["x1"]), "dtype": {"x1": np.dtype("f2")}},
            "--features x1 --dtype x1=float16",
        ),
        (
            CHURN,
            {"types": {"churned": float, "spend": "text"}, "exclude": {"plan"}, "na_values": [0]},
            "--types churned=float,spend=text --exclude plan --na-values 0",
        ),
        (
            CHURN,
            {"splits": {"a": 0.7, "b": 100, "c": "rest"}, "group": 0, "seed": 0},
            "--splits a=.7,b=100,c=rest --group user --seed 0",
        ),
        (TEXTS, {"pad": 0, "max_tokens": 99, "length": "tokens"}, "--pad 0 --max-tokens 99 --length tokens"),
        (TEXTS, {"pad": {"tokens": None}}, "--pad tokens=null"),
        (
            SAMPLES / "features.csv",
            {"labels_file": SAMPLES / "labels.csv", "on": "id"},
            "--on id --labels-file",
        ),
    ],
)
def test_batches_are_the_commands_lines(source, keywords, flags):
    more = [keywords["labels_file"]] if "labels_file" in keywords else []
    assert same(
        list(bc.batches(source, **keywords)), batchcli("split", source, *flags.split(), *more).batches
    )


def test_inputs_may_be_many_or_a_list():
    wanted = batchcli("split", save("a\n1\n", "1.csv"), save("a\n2\n", "2.csv")).batches
    assert (
        list(bc.batches("1.csv", Path("2.csv"))) == list(bc.batches(sorted(Path().glob("*.csv")))) == wanted
    )


def test_batches_lose_no_digit():
    exact = Decimal("0.12345678901234567890123")
    name = save({"d": [exact], "f": [0.1], "y": [exact]})
    for orient, features in {
        "values": [[exact, 0.1]],
        "records": [{"d": exact, "f": 0.1}],
        "columns": {"d": [exact], "f": [0.1]},
    }.items():
        (batch,) = bc.batches(name, label="y", orient=orient)
        assert same([batch["features"], batch["labels"]], [features, [exact]])
    (batch,) = bc.batches(save(f'{{"v":{2**70 + 1}}}\n{{"v":"a\u2028b"}}\n', "data.jsonl"))
    assert batch["features"] == [[2**70 + 1], ["a\u2028b"]]


def test_batches_reads_late_and_stops_its_threads_when_abandoned():
    missing = bc.batches("absent.csv")
    with pytest.raises(bc.InputError, match=r"absent\.csv"):
        next(missing)
    threads = threading.active_count()
    for _ in bc.batches(DATA, epochs=10**9, num_workers=2):
        assert threading.active_count() > threads
        break
    assert threading.active_count() == threads


def test_split_writes_the_commands_folder_and_verify_checks_it(capsys):
    batchcli("split", DATA, "-b", 300, "--shuffle", "--seed", 0, "-o", "theirs", "-f", "parquet")
    options = {"batch_size": 300, "shuffle": True, "seed": 0, "output": Path("out"), "format": "parquet"}
    assert bc.split(DATA, **options, dry_run=True)["shards"] == []
    assert bc.split(DATA, **options) == manifest() == bc.verify("out") == bc.verify(Path("out"), source=True)
    assert bc.split(DATA, **options, resume=True) == manifest()
    assert snapshot("out") == snapshot("theirs")
    with pytest.raises(bc.OutputError, match=" overwrite"):
        bc.split(DATA, **options)
    Path("out/batch-000001.parquet").unlink()
    with pytest.raises(bc.IntegrityError, match="the shard is missing"):
        bc.verify("out")
    assert capsys.readouterr() == ("", "")


def test_notes_are_logged_unless_quiet(caplog):
    first = list(bc.batches(DATA, batch_size=300, shuffle=True, drop_last=True))
    seeded, dropped = caplog.record_tuples
    assert dropped == ("batchcli", logging.WARNING, "drop_last leaves out 100 rows")
    seed = int(re.search(r"pass seed=(\d+) to", seeded[2])[1])
    caplog.clear()
    assert (
        list(bc.batches(DATA, batch_size=300, shuffle=True, drop_last=True, seed=seed, quiet=True)) == first
    )
    assert not caplog.records


def test_messages_name_keywords_and_leave_the_users_text_alone():
    with pytest.raises(bc.OptionError, match=r"^label: there is no column 'a --seed 1'"):
        next(bc.batches(DATA, label="a --seed 1"))
    with pytest.raises(bc.InputError, match=r"^my -b 2\.csv, line 3: .* rejects=FILE"):
        next(bc.batches(save("a,b\n1,2\n3,4,5\n", "my -b 2.csv")))


@pytest.mark.slow
def test_every_flag_in_a_message_is_marked_as_one():
    """Else a Python caller would be told of a flag. Help and docstrings are for the command."""
    unmarked = []
    for path in set(Path(bc.__file__).parent.rglob("*.py")) - set(
        Path(bc.__file__).parent.glob("cli/**/*.py")
    ):
        nodes = [ast.parse(path.read_bytes())]
        for node in nodes:
            callee = getattr(getattr(node, "func", None), "id", "")
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if is_text and re.search(r"(^|\s)--[a-z]", node.value):
                unmarked.append(f"{path.name}: {node.value}")
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if callee not in ("flag", "option") and not is_docstring:
                nodes += ast.iter_child_nodes(node)
    assert unmarked == []


def test_arrows_threads_stay_as_the_host_program_set_them():
    before = pa.cpu_count()
    first, second = (bc.batches(DATA, num_workers=before + more) for more in (1, 2))
    next(first), next(second)
    assert pa.cpu_count() == before
    first.close(), second.close()
    assert pa.cpu_count() == before


@pytest.mark.parametrize(
    ("keywords", "phrase"),
    [
        ({"batchsize": 2}, "no option 'batchsize'; did you mean batch_size?"),
        ({"inputs": "a"}, "no option 'inputs'"),
        ({"batch_size": "2"}, "batch_size must be a whole number, not '2'"),
        ({"batch_size": True}, "batch_size must be a whole number"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"label": 1.5}, "label must be text or a whole number"),
        ({"label": {"a": 1}}, "label must be text or a list"),
        ({"features": {"a", "b"}}, "its order matters"),
        ({"weights": [1, 2]}, "weights must be text or a whole number, not list"),
        ({"shuffle": True, "sampler": "sequential"}, 'shuffle conflicts with sampler="sequential"'),
        ({"memory_limit": 1e9}, "memory_limit must be text or a whole number"),
        ({"cluster": "local"}, "cluster needs output"),
        ({"output": "out"}, "split() writes shards"),
    ],
)
def test_wrong_options_are_refused_at_the_call(keywords, phrase):
    with pytest.raises(bc.OptionError, match=re.escape(phrase)):
        bc.batches("absent.csv", **keywords)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: bc.split(DATA), "needs output="),
        (lambda: bc.batches(), "give an input"),
        (lambda: bc.batches(3.5), "a path or a table"),
        (lambda: bc.verify(3), "must be a path"),
        (lambda: bc.verify("out", "data.csv"), "True or False"),
    ],
)
def test_wrong_calls(call, phrase):
    with pytest.raises(bc.OptionError, match=phrase):
        call()
