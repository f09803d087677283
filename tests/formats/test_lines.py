"""Plain text, LIBSVM, fastText and ARFF."""

import gzip
import json
import random
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchcli import TableDataset
from tests.support import Trickle, batchcli, same, save, shards, split, tuned

ARFF = "% about\n@relation w\n@attribute 'wind speed' numeric\n@attribute play {yes,'not now'}\n@data\n"
EXAMPLES = {
    "lines": ("c.txt", 'It rained, all day\n"The bus" was late\nNobody came, at all, ever\n'),
    "libsvm": ("a1a", "+1 1:0.5 3:-1\n-1 2:0.25\n"),
    "fasttext": ("r.txt", "__label__pos good film\n__label__neg a very bad film\n"),
    "arff": ("w.arff", ARFF + "3.5,yes\n?,'not now'\n"),
}
WANTED = {
    "lines": (["text"], [["It rained, all day"], ['"The bus" was late'], ["Nobody came, at all, ever"]]),
    "libsvm": (["label", "1", "2", "3"], [[1, 0.5, 0.0, -1.0], [-1, 0.0, 0.25, 0.0]]),
    "fasttext": (["label", "text"], [["pos", "good film"], ["neg", "a very bad film"]]),
    "arff": (["wind speed", "play"], [[3.5, "yes"], [None, "not now"]]),
}


@pytest.mark.parametrize("format", EXAMPLES)
def test_each_is_detected_however_it_was_saved(format):
    name, content = EXAMPLES[format]
    results = [
        split(content, name=name),
        split(content.rstrip("\n"), name=name),
        split("\ufeff" + content.replace("\n", "\r\n"), name=name),
        split(content.encode("utf-16"), name=name),
        split(gzip.compress(content.encode()), name=f"{name}.gz"),
        split(content, "--stream", name=name),
        batchcli("split", "-", "--input-format", format, stdin=content.encode()),
        batchcli("split", "-", "--input-format", format, "--stream", stdin=content.encode()),
    ]
    for result in results:
        assert same((result.columns, result.rows), WANTED[format])
    assert format == "arff" or f"reading it as {format}; --input-format" in results[0].stderr


@pytest.mark.parametrize("format", ["libsvm", "fasttext", "arff"])
def test_those_with_a_syntax_need_no_name(format):
    assert batchcli("split", "-", stdin=EXAMPLES[format][1].encode()).rows == WANTED[format][1]


@pytest.mark.parametrize("format", EXAMPLES)
def test_each_is_inspected_loaded_sharded_and_verified(format):
    name, content = EXAMPLES[format]
    facts = json.loads(batchcli("inspect", save(content, name), "--json").stdout)
    assert (facts["inputs"][0]["format"], facts["first_rows"]) == (format, WANTED[format][1])
    assert len(TableDataset(name, quiet=True)) == len(WANTED[format][1])
    for shard_format in ("csv", "parquet", "jsonl"):
        shards(content, "-f", shard_format, name=name)
        assert batchcli("cat", "out").rows == WANTED[format][1]
        assert batchcli("verify", "out", "--source").code == 0


@pytest.mark.parametrize("format", EXAMPLES)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_beyond_memory_gives_the_same_bytes(format, suffix):
    line = {
        "lines": "row {0} of the text\n",
        "libsvm": "{0} {1}:{0}.5\n",
        "fasttext": "__label__{1} row {0}\n",
        "arff": "{0},yes\n",
    }[format]
    content = (
        (ARFF if format == "arff" else "") + "".join(line.format(n, n % 7) for n in range(900))
    ).encode()
    name = save(gzip.compress(content) if suffix else content, f"data{suffix}")
    arguments = "split", name, "--input-format", format, "--shuffle", "--seed", 1
    whole = batchcli(*arguments)
    with tuned(chunk_bytes=2000, block_bytes=2000, spill_bytes=8000):
        assert batchcli(*arguments).stdout == whole.stdout
    assert sorted(whole.flat("indices")) == list(range(900))


def test_only_lf_and_crlf_end_a_line_and_an_empty_one_is_a_row():
    lines = [
        "It rained all day",
        "The bus was late\u2029 again",
        "Nobody came",
        "",
        " a\rb\x0c\x85\t",
        "007",
        '"',
        "NA",
        "",
    ]
    assert split("\n".join(lines[:3]), name="c.txt").rows == [[line] for line in lines[:3]]
    assert split("\n".join(lines) + "\n", "--input-format", "lines").rows == [[line] for line in lines]
    with tuned(chunk_bytes=8):
        assert split("\r\n".join(lines) + "\r\n", "--input-format", "lines").rows == [
            [line] for line in lines
        ]


def test_lines_stream_as_they_arrive():
    pipe = Trickle([b'"one\n', b"two\n", b"\xff\n", b"four"])
    arguments = "--input-format", "lines", "--stream", "-b", 1, "--rejects", "bad", "--source-column", "from"
    result = batchcli("split", "-", *arguments, "--encoding", "utf-8", stdin=pipe)
    assert (result.rows, result.flat("indices")) == ([['"one', "-"], ["two", "-"], ["four", "-"]], [0, 1, 3])


@pytest.mark.parametrize(
    ("content", "arguments", "columns"),
    [
        ("review\nIt rained all day\nThe bus was late\n", [], ["review"]),
        ("full name\nAda King\nAlan Turing\n", ["--features", "full name"], ["full name"]),
        ("the text of it,n\nIt rained all day,1\nThe bus was late,2\n", [], ["the text of it", "n"]),
        ("a b c d\t1\ne f g h\t2\n", [], ["column_0", "column_1"]),
        ("It rained all day\nThe bus was late\n", ["--header"], ["It rained all day"]),
        ("1 12:30\n2 31:45\n", [], ["column_0", "column_1"]),
        ("2019 3:1\n2020 2:0\n", [], ["column_0", "column_1"]),
        ("price\n1.5\n2.5\n", [], ["price"]),
        ("comment\rThis is the first line.\rAnd this is the second.\r", [], ["comment"]),
    ],
)
def test_tables_in_txt_stay_tables(content, arguments, columns):
    assert split(content, *arguments, name="t.txt").columns == columns


def test_prose_under_another_name_is_told_the_flag():
    split("It rained\nThe bus\nNobody came\nNo, not one\n", name="c.log").fails(
        1, "line 4", "--input-format lines"
    )


def test_libsvm_equals_the_matrix_that_was_written():
    random.seed(0)
    matrix = np.array(
        [[random.choice([0, 0, 0, random.gauss(0, 1e-3), 7]) for _ in range(30)] for _ in range(200)]
    )
    rows = (" ".join(f"{at}:{value!r}" for at, value in enumerate(row) if value) for row in matrix.tolist())
    name = save("".join(f"{nth / 2}\t{row} \n" for nth, row in enumerate(rows)), "m.svm")
    with tuned(chunk_bytes=3000):
        result = batchcli("split", name, "-l", "label")
        assert batchcli("split", name, "--features", "9,3").rows == matrix[:, [9, 3]].tolist()
    assert (result.columns, result.rows) == (list(map(str, range(30))), matrix.tolist())
    assert result.flat("labels") == [nth / 2 for nth in range(200)]


def test_libsvm_has_queries_comments_and_several_labels():
    result = split("# made by hand\n2 qid:7 2:1 1:3 # doc a\n\n0 qid:8\n", name="rank.txt")
    assert (result.columns, result.rows) == (["label", "qid", "1", "2"], [[2, 7, 3, 1], [0, 8, 0, 0]])
    assert split("1,3 1:1\n2 1:2\n 1:3\n", name="m.svm").rows == [[[1, 3], 1], [[2], 2], [[], 3]]


def test_libsvm_files_share_their_columns():
    result = batchcli("split", save("1 1:1\n", "a.svm"), save("0.5 3:2\n", "b.svm"))
    assert same(result.rows, [[1.0, 1.0, 0.0, 0.0], [0.5, 0.0, 0.0, 2.0]])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 10000000000:1", "index '10000000000' is beyond the limit of 4,294,967,295"),
        (f"1 {'9' * 400}:1", "beyond the limit"),
        ("1 2:x", "'2:x' is not INDEX:VALUE"),
        ("1 -2:1", "'-2:1' is not INDEX:VALUE"),
        ("1:0.5 3:1.2", "'1:0.5' stands where the label belongs"),
        ("cat 2:1", "'cat' is not a number"),
        ("1 2:1 1:1 2:3", "index 2 appears twice"),
        ("9007199254740993 2:1", "would be rounded"),
        ("1 2:1e999", "'1e999' is beyond the range"),
    ],
)
def test_a_bad_libsvm_line(line, cause):
    content = f"1 1:1\n{line}\n0 1:2\n"
    split(content, name="m.svm").fails(1, "m.svm, line 2", cause)
    result = split(content, "--rejects", "bad", name="m.svm")
    assert (result.rows, result.flat("indices")) == ([[1, 1], [0, 2]], [0, 2])
    assert json.loads(Path("bad").read_text())["record"] == line


def test_several_fasttext_labels_make_a_list_in_every_file():
    first = save("__label__a __label__b two  words\n\nat the end __label__c\n__label__d x\n", "a.txt")
    result = batchcli("split", first, save("__label__e one\n", "b.txt"))
    assert result.rows == [[["a", "b"], "two  words"], [["c"], "at the end"], [["d"], "x"], [["e"], "one"]]


def test_arff_has_its_declared_types():
    header = """@RELATION 'a b'
@ATTRIBUTE n INTEGER % a count
@attribute\tx real [0,1]
@attribute zip string
@attribute class{ 1 , 0, "a,}" }
@attribute day date "dd/MM/yyyy"
@attribute at date

@DATA
1, 2, 007, 0, '31/12/2020', 2001-04-03T12:12:12
% between
?,?,'it\\'s ?%\\n', 'a,}',?,? % after
{1 .5, 2 '?'}
{}
"""
    table = pq.read_table(shards(header, "-f", "parquet", name="t.arff")[0])
    assert table.to_pydict() == {
        "n": [1, None, 0, 0],
        "x": [2.0, None, 0.5, 0.0],
        "zip": ["007", "it's ?%\n", "?", ""],
        "class": ["0", "a,}", "1", "1"],
        "day": [datetime(2020, 12, 31), None, None, None],
        "at": [datetime(2001, 4, 3, 12, 12, 12), None, None, None],
    }
    assert table.schema.types[:2] == [pa.int64(), pa.float64()]
    assert table["class"].chunk(0).dictionary.to_pylist() == ["1", "0", "a,}"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1,maybe", "'maybe' is not among 'yes', 'not now'"),
        ("x,yes", "'x' is not a number"),
        ("1,yes,3", "3 cells, but the table has 2 columns"),
        ("1,'yes", "quotes pair up"),
        ("{2 1}", "index 2 is past the last column"),
        ("{0 1, 0 2}", "index 0 appears twice"),
        ("9007199254740993,yes", "a number that a float holds"),
        ("1,yes% off", "is not among"),
        ("{0 1", "closing brace"),
    ],
)
def test_a_bad_arff_row(line, cause):
    split(f"{ARFF}{line}\n", name="w.arff").fails(1, "w.arff, line 6", cause)
    assert split(f"{ARFF}{line}\n{{1 'not now'}}\n", "--rejects", "bad", name="w.arff").rows == [
        [0, "not now"]
    ]


def test_a_bad_arff_header():
    split("@relation r\n@attribute bag relational\n@data\n", name="w.arff").fails(1, "line 2", "relational")
    split("@relation r\n@attribute a real\n", name="w.arff").fails(1, "no @data line")
    split("a,b\n1,2\n", name="w.arff").fails(1, "line 1", "@attribute NAME TYPE")


@pytest.mark.parametrize(
    "content",
    [
        "name, city, age\nAnn Lee, Rome, 30\nBob Ray, Paris, 41\nCy, Ray, Los Angeles, 41\nDi Fox, Bonn, 3\n",
        "name,amount\n" + "Ann Lee,100\n" * 2 + "Bob Ray\n" + "Ann Lee,100\n" * 5,
        "review\n" + "It was a good film\n" * 2 + "Long, but good\n" + "It was a bad film\n" * 2,
    ],
)
def test_a_table_with_a_bad_row_does_not_turn_into_prose(content):
    split(content, name="t.txt").fails(1, "line 4")


@pytest.mark.parametrize(
    "lines",
    [
        ["这家餐厅的菜很好吃", "服务态度太差了", "物流很快质量不错"],
        [
            "First Citizen:",
            "Before we proceed any further, hear me speak.",
            "",
            "All:",
            "Speak, speak.",
            "We know it well.",
        ],
        ["Hello, my old friend.", "Well, here we are again!"],
    ],
)
def test_more_prose(lines):
    assert split("\n".join(lines), name="c.txt").rows == [[line] for line in lines]


@pytest.mark.parametrize("name", ["f.txt", "F.TXT.gz"])
@pytest.mark.parametrize("mode", [[], ["--stream"]])
@pytest.mark.parametrize(
    "lines", [["finance", "realty", "stocks"], ["Ada King", "Alan Turing"], ["好评", "服务态度太差了"]]
)
def test_a_txt_of_one_column_has_no_header_without_a_sign(lines, mode, name):
    content = "\n".join([*lines, ""]).encode()
    result = split(gzip.compress(content) if name.endswith("gz") else content, *mode, name=name)
    assert result.rows == [[line] for line in lines]


@pytest.mark.parametrize("sign", [["--header"], ["--features", "finance"], ["--types", "finance=text"]])
def test_an_option_shows_that_a_txt_has_a_header(sign):
    assert split("finance\nrealty\nstocks\n", *sign, name="f.txt").rows == [["realty"], ["stocks"]]


@pytest.mark.parametrize("mode", [[], ["--stream"]])
@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("f.conll", "Ann\tO\nran\tO\n\nIt\tO\nrained\tO\n", "CoNLL"),
        ("train.txt", "-DOCSTART- -X- O O\n\nEU NNP B-NP B-ORG\n", "CoNLL"),
        ("f.ts", "@data\n0.1,0.2:1\n", "time series"),
        ("f.sav", b"$FL2@(#) SPSS DATA FILE" + bytes(200), "SPSS"),
        ("f.sas7bdat", bytes(12) + b"\xc2\xea\x81\x60" + bytes(200), "SAS"),
        ("f.xpt", "HEADER RECORD*******LIBRARY HEADER RECORD!!!!!!!", "SAS"),
    ],
)
def test_formats_that_would_be_misread_are_refused_by_name(name, content, format, mode):
    split(content, *mode, name=name).fails(1, name, format)


@pytest.mark.parametrize("version", [114, 117, 118])
def test_stata_is_refused_by_name(version):
    pd.DataFrame({"x": [1, 2]}).to_stata("f.dta", version=version)
    batchcli("split", "f.dta").fails(1, "a Stata file")


@pytest.mark.parametrize("chunk_bytes", [4, 1 << 20])
@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("f.tsv", "word\tn\n", "Ann\t1"),
        ("f.jsonl", "\n", '{"a":1}'),
        ("f.svm", "\n", "1 1:2"),
        ("f.arff", "@relation r\n\n@attribute a real\n@data\n", "1"),
    ],
)
def test_blank_lines_between_rows_are_counted(name, header, row, chunk_bytes):
    with tuned(chunk_bytes=chunk_bytes):
        result = split(f"{header}{row}\n\n{row}\n\n\n{row}\n\n", name=name)
    first_blank = header.count("\n") + 2
    assert len(result.rows) == 3
    assert f"line {first_blank}: skipping 3 blank lines between the rows" in result.stderr


@pytest.mark.parametrize(("header", "row"), [(b"a,b\n", b"1,2\n"), (b"", b'{"a":1}\n')])
def test_a_stream_says_once_that_it_skips_blank_lines(header, row):
    result = batchcli(
        "split", "-", "--stream", "-b", 1, stdin=Trickle([header + row, row, *[b"\n", row] * 2])
    )
    assert len(result.rows) == 4
    assert result.stderr.count("blank line") == 1


@pytest.mark.parametrize("separator", ["\t", " ", ",\t"])
def test_arff_values_may_be_separated_by_blanks(separator):
    rows = f"1.5{separator}'not now'\n?{separator}yes\n"
    assert split(ARFF + rows, name="w.arff").rows == [[1.5, "not now"], [None, "yes"]]


@pytest.mark.parametrize(("last", "values"), [("1.5", [1.0, 1.5]), ("2.0", [1, 2])])
def test_an_arff_integer_may_have_a_fraction(last, values):
    with tuned(chunk_bytes=2):
        result = split(f"@relation r\n@attribute n integer\n@data\n1\n{last}\n", name="w.arff")
    assert repr([value for (value,) in result.rows]) == repr(values)


def test_odd_arff_headers():
    split("@relation r\n@attribute a real\n@data 1\n2\n", name="w.arff").fails(1, "line 3")
    assert split('@relation r\n@attribute a date "dd dd"\n@data\n"1 2"\n', name="w.arff").rows == [["1 2"]]


def test_libsvm_lines_are_copied_into_splits_that_scikit_learn_loads():
    lines = [f"{row % 2} {row + 1}:0.50 3000000:1e0 # row {row}\n" for row in range(20)]
    name = save("# a title\n" + "".join(lines[:10]) + " \n" + "".join(lines[10:]), "wide.svm")
    options = "--splits", ".8,.2", "--stratify", "label", "--seed", 0, "--manifest", "m.json"
    assert batchcli("split", name, *options, "-O", "{split}.svm").code == 0
    train, test = (Path(f"{split}.svm").read_text().splitlines(keepends=True) for split in ("train", "test"))
    assert sorted(train + test) == sorted(lines)
    assert batchcli("verify", "m.json", "--source").code == batchcli("inspect", "m.json").code == 0
    datasets = pytest.importorskip("sklearn.datasets")
    _, _, features, labels = datasets.load_svmlight_files(["train.svm", "test.svm"])
    assert (features.shape, sorted(labels)) == ((4, 3_000_000), [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("split a.svm -O b.svm --scale standard", "as it is, so --scale can't apply"),
        ("split a.csv -O b.svm", "the input is csv"),
        ("run a.svm --attach -O b.svm -- cat", "no place for the results"),
    ],
)
def test_libsvm_is_written_only_as_a_copy(line, cause):
    save("1 1:1\n", "a.svm")
    save("x,y\n1,2\n", "a.csv")
    result = batchcli(*line.split())
    assert result.code == 2
    assert cause in result.stderr
