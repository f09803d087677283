"""LIBSVM output, and comparisons of LIBSVM rows that make no column for each feature."""

import json
import random
from itertools import groupby
from pathlib import Path

import pandas as pd
import pytest

from tests.support import batchcli, save

HASHED = "1 7:1 1048575:1\n0 7:1 900000:2\n1 1048575:1.0 7:1e0\n"


def random_lines(seed, count, width=3):
    """Return lines among which many are equal, in many spellings and orders of their pairs."""
    rng = random.Random(seed)
    values = ["0", "-0.0", "1", "1.0", "+1e0", "0.1", ".10", "0.10000000000000002", "nan", "-NaN"]
    lines = []
    for _ in range(count):
        indices = rng.sample(range(1, width + 1), rng.randint(0, 2))
        pairs = [f"{rng.choice(['', '0'])}{index}:{rng.choice(values)}" for index in indices]
        lines.append(" ".join([rng.choice(["1", "+1.0", "0"]), f"qid:{rng.randint(1, 2)}", *pairs]) + "\n")
    return lines


def identify(line):
    label, query, *pairs = line.split()
    values = {int(index): float(value) for index, value in (pair.split(":") for pair in pairs)}
    return float(label), query, frozenset((index, repr(value)) for index, value in values.items() if value)


def assert_keeps(lines, rows, *options):
    """Check that LIBSVM output and dense output both keep just these rows."""
    name = save("".join(lines), "a.svm")
    assert 0 < len(rows) < len(lines)
    assert batchcli("split", name, *options).flat("indices") == rows
    assert batchcli("split", name, *options, "-f", "libsvm").stdout.decode() == "".join(
        lines[row] for row in rows
    )


def test_dedupe_finds_the_rows_that_dense_columns_find():
    lines = random_lines(0, 400)
    rows = list(map(identify, lines))
    assert_keeps(lines, [row for row in range(400) if rows.index(rows[row]) == row], "--dedupe")


@pytest.mark.parametrize("other_width", [2, 3, 4])
def test_two_files_match_in_the_rows_that_dense_columns_find(other_width):
    lines = random_lines(1, 200)
    other_lines = random_lines(2, 60, other_width)
    other = save("".join(other_lines), "b.svm")
    other_rows = set(map(identify, other_lines))
    new_rows = [row for row, line in enumerate(lines) if identify(line) not in other_rows]
    assert_keeps(lines, new_rows, "--not-in", other)
    for dense_option in ([], ["--na-values", "-999"]):
        report = json.loads(batchcli("check", other, "a.svm", "--json", *dense_option).stdout)
        assert report["checks"][0]["leaked_rows"] == 200 - len(new_rows)


def test_hashed_features_are_compared():
    name = save(HASHED, "a.svm")
    other = save("0 900000:2.0 7:1 8:0\n1 7:1\n", "b.svm")
    first, second, third = HASHED.encode().splitlines(keepends=True)
    assert batchcli("split", name, "--dedupe", "-f", "libsvm").stdout == first + second
    assert batchcli("split", name, "--not-in", other, "-f", "libsvm").stdout == first + third
    result = batchcli("check", name, other, "-O", "leaks.csv")
    assert result.code == 1
    assert b'row 0 matches row 1: "label":0,"features":"{7:1 900000:2}"' in result.stdout
    assert pd.read_csv("leaks.csv")[["row", "match_row"]].values.tolist() == [[0, 1]]
    assert batchcli("check", name, save("1 7:1\n", "c.svm")).code == 0


def test_libsvm_is_compared_with_a_dense_table():
    name = save("1 1:1\n1 2:1\n", "a.svm")
    other = save("label,1,2\n1,0,1\n", "b.csv")
    assert batchcli("split", name, "--not-in", other, "-f", "libsvm").stdout == b"1 1:1\n"
    assert b"1 of 2 rows" in batchcli("check", other, name).stdout


@pytest.mark.parametrize(
    ("line", "cause", "way_out"),
    [
        ("split a.svm -O x.csv", "any output but LIBSVM", "--format libsvm"),
        ("split a.svm --splits .5,.5 --split-order hash -O {split}.svm", "--split-order hash", "--seed"),
        ("split a.svm --dedupe-by 7 -O x.svm", "naming the column '7'", "name only 'label' and 'qid'"),
        ("split a.svm --dedupe --na-values 2 -O x.svm", "--na-values", "leave out --na-values"),
        ("split a.svm --not-in b.csv -O x.svm", "a comparison with a table in another format", "as LIBSVM"),
        ("inspect a.svm", "inspect", "--format libsvm and --dry-run"),
    ],
)
def test_too_many_dense_columns_refuse_the_whole_job(line, cause, way_out):
    save(HASHED, "a.svm")
    save("label,7\n1,1\n", "b.csv")
    result = batchcli(*line.split(), "--rejects", "bad")
    result.fails(1, f"a.svm: {cause} needs a column for each feature", "1,048,575", way_out)
    assert sorted(path.name for path in Path().iterdir()) == ["a.svm", "b.csv"]


def test_a_name_that_says_no_format_gives_libsvm():
    name = save("".join(f"+1 {row + 1}:1 900000:0.5\n" for row in range(10)), "a9a")
    options = "--splits", "train=.8,test=.2", "--manifest", "m.json"
    assert batchcli("split", name, *options, "-O", "a9a.{split}").code == 0
    assert batchcli("verify", "m.json", "--source").code == 0
    assert batchcli("split", "-", "-O", "-", stdin=HASHED.encode()).stdout == HASHED.encode()
    datasets = pytest.importorskip("sklearn.datasets")
    train, _, test, _ = datasets.load_svmlight_files(["a9a.train", "a9a.test"])
    assert (train.shape, test.shape) == ((8, 900_000), (2, 900_000))


@pytest.mark.parametrize("options", [["--dtype", "float64"], ["--stream"]])
def test_a_default_output_that_is_no_copy_is_csv_with_a_warning(options):
    name = save("1 2:0.5\n", "a.svm")
    result = batchcli("split", name, *options, "-O", "out")
    assert f"with {options[0]} the output is CSV" in result.stderr
    assert pd.read_csv("out").values.tolist() == [[1, 0, 0.5]]
    assert "the output is CSV" not in batchcli("split", name, *options, "-f", "csv").stderr


def test_shards_of_libsvm_are_csv():
    name = save("1 2:0.5\n", "a.svm")
    assert batchcli("split", name, "-o", "shards").code == 0
    assert len(list(Path("shards").glob("*.csv"))) == 1


@pytest.mark.parametrize(("output", "advice"), [("x.txt", "-f libsvm"), ("x.dat", ".svm")])
def test_an_unfit_name_is_answered_with_libsvm(output, advice):
    result = batchcli("split", save("1 2:0.5\n", "a.svm"), "-O", output)
    assert result.code != 0
    assert advice in result.stderr


def test_files_with_and_without_qids_are_not_joined():
    names = save("1 qid:1 1:1\n", "a.svm"), save("1 1:1\n", "b.svm")
    batchcli("split", *names, "-O", "out.svm").fails(1, "a.svm has qids and b.svm has none")
    assert not Path("out.svm").exists()
    assert batchcli("split", *names).rows == [[1, 1, 1], [1, None, 1]]


@pytest.mark.parametrize("format", ["libsvm", "csv"])
def test_files_that_may_be_numbered_differently_get_a_warning(format):
    one = save("1 1:1\n", "one.svm")
    zero = save("1 0:1\n", "zero.svm")
    assert (
        "zero.svm: it uses index 0 and one.svm never does"
        in batchcli("split", one, zero, "-f", format).stderr
    )
    assert "index 0" not in batchcli("split", zero, save("0 0:2\n", "b.svm"), "-f", format).stderr


@pytest.mark.parametrize(
    ("options", "are_apart"),
    [
        ("--shuffle", True),
        ("--group qid --shuffle", True),
        ("--group qid --sampler grouped --shuffle", False),
        ("--group qid", False),
    ],
)
def test_a_warning_says_when_the_rows_of_a_query_are_apart(options, are_apart):
    name = save("".join(f"{row % 3} qid:{row // 40} 1:{row}\n" for row in range(400)), "a.svm")
    holdout = "--splits", "train=.8,test=.2", "--seed", 0
    result = batchcli("split", name, *holdout, *options.split(), "-O", "{split}.svm")
    assert ("--group qid with --sampler grouped" in result.stderr) == are_apart
    datasets = pytest.importorskip("sklearn.datasets")
    _, _, queries = datasets.load_svmlight_file("train.svm", query_id=True)
    assert (len(list(groupby(queries))) > len(set(queries))) == are_apart
