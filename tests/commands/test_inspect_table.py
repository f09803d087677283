"""`inspect` on tables."""

import gzip
import io
import os
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from batchcli.cli.main import run
from batchcli.core.tuning import Tuning
from tests.arrow_samples import SAMPLES as TYPES
from tests.support import ROOT, SAMPLES, batchcli, ids, process, save, strict_json, tuned

pytestmark = pytest.mark.usefixtures("eighty_columns")


@pytest.fixture
def eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def facts(*arguments, **settings):
    (found,) = batchcli("inspect", *arguments, "--json", **settings).batches
    return found


def shown(*arguments):
    result = batchcli("inspect", *arguments)
    assert result.code == 0, result.stderr
    return result.stdout.decode()


def width(line):
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)


def test_the_facts_of_a_table():
    table = "title\nid;price;note;y\n007;1,50;;a\n008;NA;NA;b\n009;2,0;x;a\n010;3,5;y;\n"
    save(gzip.compress(table.encode("utf-16")), "data.csv.gz")
    dialect = {
        "encoding": "utf-16-le",
        "delimiter": ";",
        "quoting": "standard",
        "header": True,
        "skip_rows": 1,
    }
    assert facts("data.csv.gz", "-l", "y") == {
        "kind": "table",
        "inputs": [
            {
                "path": "data.csv.gz",
                "format": "csv",
                "compression": "gzip",
                "rows": 4,
                "dialect": dialect | {"decimal": ",", "trim": False},
            }
        ],
        "rows": 4,
        "rejected_rows": 0,
        "columns": [
            {"name": "id", "type": "string", "role": "feature", "missing": 0, "missing_words": 0},
            {"name": "price", "type": "double", "role": "feature", "missing": 1, "missing_words": 0},
            {"name": "note", "type": "string", "role": "feature", "missing": 1, "missing_words": 1},
            {"name": "y", "type": "string", "role": "label", "missing": 1, "missing_words": 0},
        ],
        "first_rows": [
            ["007", 1.5, None, "a"],
            ["008", None, "NA", "b"],
            ["009", 2, "x", "a"],
            ["010", 3.5, "y", None],
        ],
        "labels": [
            {
                "name": "y",
                "missing": 1,
                "distinct": 2,
                "classes": [
                    {"value": "a", "original": None, "rows": 2, "by_split": {}},
                    {"value": "b", "original": None, "rows": 1, "by_split": {}},
                ],
                "ranges": None,
            }
        ],
    }
    assert "csv, gzip, utf-16-le, separated by ';', decimal commas, 1 line" in shown("data.csv.gz")


@pytest.mark.parametrize("name", ["data.csv", "data.parquet", "data.jsonl"])
@pytest.mark.parametrize("chunk_bytes", [None, 200])
def test_counts_equal_those_of_pandas(name, chunk_bytes):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(300, 3)), columns=list("abc"))
    frame["y"] = random.choice(["x", "y", "z", None], 300)
    frame.loc[random.random(300) < 0.1, "b"] = np.nan
    frame.to_csv("data.csv", index=False, na_rep="")
    frame.to_parquet("data.parquet")
    frame.to_json("data.jsonl", orient="records", lines=True, double_precision=15)
    with tuned(chunk_bytes=chunk_bytes):
        found = facts(name, "-l", "b,y")
    assert {column["name"]: column["missing"] for column in found["columns"]} == frame.isna().sum().to_dict()
    assert [row[0] for row in found["first_rows"]] == pytest.approx(list(frame.a[:5]))
    numbers, words = found["labels"]
    assert {entry["value"]: entry["rows"] for entry in words["classes"]} == frame.y.value_counts().to_dict()
    counts, edges = np.histogram(frame.b.dropna(), 10)
    assert [entry["rows"] for entry in numbers["ranges"]] == list(counts)
    assert [entry["low"] for entry in numbers["ranges"]] == pytest.approx(edges[:-1])


def test_nan_counts_as_missing_and_infinity_does_not():
    found = facts(
        save({"x": [float("nan"), None, float("-inf"), *np.linspace(-1.7, 1.7, 30) * 1e308]}), "-l", "x"
    )
    assert (found["columns"][0]["missing"], found["labels"][0]["missing"]) == (2, 2)
    assert found["first_rows"][:3] == [["NaN"], [None], ["-Infinity"]]
    assert [entry["rows"] for entry in found["labels"][0]["ranges"]] == [4, *[3] * 9]
    assert "-1.7e+308 to" in shown("data.parquet", "-l", "x")


def test_every_type_as_a_column_and_as_a_label():
    table = pa.table({name: array for name, (array, _) in TYPES.items()})
    with pa.ipc.new_file("data.arrow", table.schema) as file:
        file.write(table)
    found = facts("data.arrow", "-l", ",".join(TYPES))
    assert found["first_rows"] == batchcli("split", "data.arrow").rows
    assert [entry["missing"] for entry in found["columns"]] == [3] + [1] * (len(TYPES) - 1)
    for label, column in zip(
        found["labels"][1:], list(zip(*found["first_rows"], strict=True))[1:], strict=True
    ):
        is_list = "list" in label["name"] or label["name"] in ("tensor", "nested_dictionary")
        values = [item for cell in column if cell for item in cell] if is_list else column
        wanted = Counter(
            repr(value)
            for value in values
            if value is not None and (value != "" or "binary" in label["name"])
        )
        assert {repr(entry["value"]).replace("-0.0", "0.0"): entry["rows"] for entry in label["classes"]} == {
            key.replace("-0.0", "0.0"): count for key, count in wanted.items()
        }, label["name"]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([0.5, 1.5] * 50, "classes"),
        ([*range(30)] * 3, "classes"),
        (range(90), "ranges"),
        (["a", "b"], "classes"),
    ],
    ids=["few fractions", "repeated integers", "rare integers", "text"],
)
def test_classes_or_ranges(values, kind):
    (label,) = facts(save({"y": values}), "-l", "y")["labels"]
    assert [key for key in ("classes", "ranges") if label[key]] == [kind]


def test_too_many_classes_are_not_kept():
    save({"word": [f"w{row}" for row in range(50)], "n": [*range(25)] * 2})
    with tuned(most_classes=22):
        word, number = facts("data.parquet", "-l", "word,n")["labels"]
        batchcli("inspect", "data.parquet", "-l", "word", "--plot", "a.png").fails(2, "no class mix")
    assert (word["distinct"], word["classes"], word["ranges"]) == (None, None, None)
    assert (number["distinct"], sum(entry["rows"] for entry in number["ranges"])) == (None, 50)


def test_input_options_and_a_labels_file():
    found = facts(
        SAMPLES / "features.csv", "--labels-file", SAMPLES / "labels.csv", "--on", "id", "--types", "age=text"
    )
    assert [Path(source["path"]).name for source in found["inputs"]] == ["features.csv", "labels.csv"]
    assert [(column["name"], column["type"], column["role"]) for column in found["columns"]] == [
        ("age", "string", "feature"),
        ("visits", "int64", "feature"),
        ("renewed", "int64", "label"),
    ]


def test_stdin_partitions_and_workbooks():
    (piped,) = facts("-", stdin=b"1 2\n3 4\n")["inputs"]
    assert (piped["path"], piped["dialect"]["delimiter"], piped["dialect"]["header"]) == ("stdin", " ", False)
    for year in range(6):
        save("a\tb\n1\t2\n", f"parts/year={year}/a.tsv")
    assert [source["dialect"]["delimiter"] for source in facts("parts")["inputs"]] == ["\t"] * 6
    assert "and 2 more inputs" in shown("parts")
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, 2]):
        book.active.append(row)
    book.save("book.xlsx")
    assert "read as    xlsx, with a header\n" in shown("book.xlsx")


def test_nothing_is_written():
    assert facts(save("a,b\n1,2\n3\n"), "--rejects", "bad.jsonl")["rejected_rows"] == 1
    assert os.listdir() == ["data.csv"]


def test_errors_are_those_of_split():
    save("a,b\n1,2\n3\n")
    for arguments in (["data.csv"], ["data.csv", "-l", "c"], ["none.csv"]):
        assert batchcli("inspect", *arguments) == batchcli("split", *arguments)


def test_a_table_with_no_rows():
    assert facts(save("a,b\n"), "-l", "b")["labels"][0]["classes"] == []
    assert "0 rows and 2 columns" in shown("data.csv", "-l", "b")


def test_bars_show_the_shares_and_a_sorted_file():
    save("y\n" + "a\n" * 48 + "b\n" * 16)
    assert shown("data.csv", "-l", "y").splitlines()[-2:] == [
        '"a"      48  75.0%  ██████████████████  ▅▅▅▅▅▅▅▅▅▅▅▅',
        '"b"      16  25.0%  ██████                          ████',
    ]


def test_wide_characters_line_up_within_the_width():
    save("编号,城市名称" + "很长" * 30 + ",y\n1,上海市浦东新区张江高科技园区,猫\n22,北京,dog\n")
    lines = shown("data.csv", "-l", "y").splitlines()
    assert max(map(width, lines)) <= 80
    rows = lines[lines.index("First rows") + 1 :][:3]
    assert len({width(row.rpartition("  ")[0]) for row in rows}) == 1


def test_800_columns_fit_a_screen_and_show_the_odd_one():
    save({f"p{at}": [None if at == 400 else 1, 2] for at in range(800)})
    text = shown("data.parquet", "-l", "p600")
    assert len(text.splitlines()) < 50
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(r"^p400 +int64 +1 +50.0%$", text, re.MULTILINE)
    assert re.search(r"^p600 .* label$", text, re.MULTILINE)
    assert len(facts("data.parquet")["columns"]) == 800


@pytest.mark.parametrize("form", [[], ["--json"]], ids=str)
def test_what_a_terminal_would_obey_stays_text(form):
    nasty = "\x1b[2J\x9b\u202e\u2028\r"
    save({nasty: [nasty], "s": [{nasty: 1}]}, f"{nasty}.parquet")
    text = shown(f"{nasty}.parquet", "-l", "0", *form)
    assert text.replace("\n", "").isprintable()
    assert "\\u202e" in text
    assert not form or strict_json(text)["first_rows"] == [[nasty, {nasty: 1}]]


def test_a_terminal_without_unicode():
    save("名,y\n猫,a\n")
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    with mock.patch.object(sys, "stdout", stdout):
        assert run(["inspect", "data.csv", "-l", "y"], Tuning()) == 0
    text = stdout.buffer.getvalue().decode("ascii")
    assert ('"\\u732b"' in text, "#" * 18 in text) == (True, True)


def test_as_a_process():
    assert process("inspect", save(ids(3)), "-l", "id").stdout.decode() == shown("data.csv", "-l", "id")


def test_every_json_key_is_documented():
    def keys(value):
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return set(value if isinstance(value, dict) else ()).union(*map(keys, children))

    call = [SAMPLES / "churn.csv", "-l", "spend,plan"]
    batchcli("split", *call, "--splits", "rows=.5,name=.5", "--world-size", 2, "-o", "out")
    page = (ROOT / "docs" / "inspect.md").read_text(encoding="utf-8")
    assert [key for key in keys([facts(*call), facts("out")]) if f"`{key}`" not in page] == []
