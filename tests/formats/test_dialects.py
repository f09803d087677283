"""Each detection rule: what it finds, what it says, and what it must leave alone."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import same, shards, split, tuned

NAMES, ROWS = ["name", "size", "n"], [["a b", 1.5, 1], ["c", 2.25, 20]]
UNNAMED = ["column_0", "column_1", "column_2"]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("name;size;n\na b;1.5;1\nc;2.25;20\n", ["--delimiter"]),
        ("name\tsize\tn\na b\t1.5\t1\nc\t2.25\t20\n", ["--delimiter"]),
        ("name|size|n\na b|1.5|1\nc|2.25|20\n", ["--delimiter"]),
        ('name   size  n\n"a b"  1.5\t1 \n c     2.25 20\n', ["--delimiter"]),
        ('name, size, n\n"a b", 1.5, 1\nc, "2.25", 20\n', ["--no-trim"]),
        ("name | size |  n\na b  | 1.5  |  1\nc    | 2.25 | 20\n", ["--delimiter", "--no-trim"]),
        ("name,size, n\na b ,1.5 , 1\nc   ,2.25,20\n", ["--no-trim"]),
        ('name, size, n\n"a b", 1.5, 1\nc,"2.25", 20\n', ["--no-trim"]),
        ("Thing,Measures,\nname,size,n\na b,1.5,1\nc,2.25,20\n", ["--skip-rows"]),
        ("name  size  n\na b   1.5   1\nc     2.25  20\n", ["--delimiter"]),
        ('name   size\tn\n"a b"  1.5\t1\nc      2.25\t20\n', ["--delimiter"]),
        ("# name,size,n\na b,1.5,1\nc,2.25,20\n", []),
        ("Sizes, all, final\n\nname,size,n\na b,1.5,1\nc,2.25,20\n", ["--skip-rows"]),
        ("sep=:\r\nname:size:n\r\na b:1.5:1\r\nc:2.25:20\r\n", ["--delimiter"]),
        ("name,size,n\ra b,1.5,1\r\nc,2.25,20\n", []),
        ("name;size;n\na b;1,5;1\nc;2,25;20\n", ["--delimiter", "--decimal"]),
        ("Sizes\nname,size,n\na b,1.5,1\nc,2.25,20\n", ["--skip-rows"]),
        ("Report, 2024\n\nSource: us\nname,size,n\na b,1.5,1\nc,2.25,20\n", ["--skip-rows"]),
        ("Report,,\n,,\nname,size,n\na b,1.5,1\nc,2.25,20\n", ["--skip-rows"]),
        ('# made by a, b, c\n# 5" wide\nname,size,n\na b,1.5,1\nc,2.25,20\n', ["--skip-rows"]),
        ('# name size n\n"a b" 1.5 1\nc 2.25 20\n', ["--delimiter"]),
        ("name,size,n,\na b,1.5,1,\nc,2.25,20,\n", []),
        ("name,size,n\na b,1.5,1,,\nc,2.25,20,,\n", []),
        ("name,size,n,,\na b,1.5,1\nc,2.25,20\n", []),
        ("name,size,n\na b,1.5,1\nc,2.25,20\n\x1a", []),
    ],
)
def test_one_table_in_many_dialects(content, flags):
    result = split(content)
    assert same((result.columns, result.rows), (NAMES, ROWS))
    notes = result.stderr.splitlines()
    assert len(notes) == len(flags)
    assert all(flag in note for flag, note in zip(flags, notes, strict=True))
    assert shards(content, "-f", "csv")[0].read_text() == "name,size,n\na b,1.5,1\nc,2.25,20\n"


@pytest.mark.parametrize(
    ("content", "columns", "first_row"),
    [
        ("tags,n\na;b;c,1\nd;e;f,2\n", ["tags", "n"], ["a;b;c", 1]),
        ("Price, EUR;n\n1,5;2\n2,5;3\n", ["Price, EUR", "n"], [1.5, 2]),
        ("full name\nAnn Lee\nBo Chan\n", ["full name"], ["Ann Lee"]),
        ("address\n12 Main\n14 High\n", ["address"], ["12 Main"]),
        ("tags\na|b\nc|d\n", ["tags"], ["a|b"]),
        ("id,text\n1, hello\n2, world\n", ["id", "text"], [1, " hello"]),
        ('id,"a, b"\n1,"c, d"\n', ["id", "a, b"], [1, "c, d"]),
        ("#,name\n1,a\n2,b\n", ["#", "name"], [1, "a"]),
        ("#id,name\nx,a\ny,b\n", ["#id", "name"], ["x", "a"]),
        ("# of rooms,price\n1,2\n3,4\n", ["# of rooms", "price"], [1, 2]),
        (",my series\n0,a\n1,b\n", ["column_0", "my series"], [0, "a"]),
        ("a,b,c\n1,,\n2,3,4\n5,6,7\n", ["a", "b", "c"], [1, None, None]),
        ("word,kind\ncat,noun\nword,noun\n", ["word", "kind"], ["cat", "noun"]),
        ("a,b\nx,y\na,b\nz,w\na,b\n", ["a", "b"], ["x", "y"]),
        (
            "id,,score\nA1,x,pending\nA2,y,3\nA3,z,4\nA4,w,5\n",
            ["id", "column_1", "score"],
            ["A1", "x", "pending"],
        ),
        ("t,\nhi there,\nhow now,\nwell, so\nfine,\nbye,\n", ["t", "column_1"], ["hi there", None]),
        ("a\tb\n27\tx\n3\ty\n8,20\tz\n", ["a", "b"], ["27", "x"]),
        ("w\tl\n1.125\t8,20\n2.375\t1,4\n", ["w", "l"], [1.125, "8,20"]),
        ("place,1/22/20\nA,1\nB,2\n", ["place", "1/22/20"], ["A", 1]),
    ],
)
def test_what_only_looks_like_another_layout(content, columns, first_row):
    result = split(content)
    assert same((result.columns, result.rows[0]), (columns, first_row))


def test_a_tsv_file_is_not_split_at_commas():
    assert split("name, first\tage\nx, y\t3\n", name="t.tsv").columns == ["name, first", "age"]
    assert split("text\nhello, world\n", name="t.tsv").rows == [["hello, world"]]
    assert split("a\tb\n1\t2\n", name="t.tsv").stderr == ""


@pytest.mark.parametrize(
    ("content", "first_row"),
    [
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", [5.1, 3.5, "setosa"]),
        ("p,x,s\ne,x,s\np,b,y\np,x,y\n", ["p", "x", "s"]),
        ("2024-01-01,a,b\n2024-01-02,c,d\n", ["2024-01-01", "a", "b"]),
        ("0,1,2\n3,4,5\n", [0, 1, 2]),
        ("1,10,100\n2,20,200\n", [1, 10, 100]),
        ("?,1,a\n2,3,b\n", [None, 1, "a"]),
        ("7,A/5,0.25\n2,17599,1.5\n3,3101,7.9\n", [7, "A/5", 0.25]),
        ("1,20,300\n1.5,20.5,301.5\n", [1.0, 20.0, 300.0]),
        ("7,8,9\n", [7, 8, 9]),
        ("1,5;2,5;3\n4,5;5,5;6\n", [1.5, 2.5, 3]),
    ],
)
def test_no_header(content, first_row):
    result = split(content)
    assert same((result.columns, result.rows[0]), (UNNAMED, first_row))
    assert "--header" in result.stderr


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("0,1,2\n0.5,1.5,2.5\n", ["0", "1", "2"]),
        ("0,1,2\n7,3,9\n", ["0", "1", "2"]),
        (",0,1\n0,0.5,1.5\n1,2.5,3.5\n", ["column_0", "0", "1"]),
        (",0\n0,1\n1,0\n2,1\n", ["column_0", "0"]),
        ("0,1\na b,1\nc d,0\n", ["0", "1"]),
        ("id,400.5,401.5\n1,0.1,0.2\n", ["id", "400.5", "401.5"]),
        ("0\n0.5\n1.0\n", ["0"]),
        ("country,2019,2020\nA,5,7\nB,6,8\n", ["country", "2019", "2020"]),
        ("sample,400,410\nA,0.1,0.2\n", ["sample", "400", "410"]),
    ],
)
def test_a_header_that_could_be_data_gets_a_note(content, columns):
    result = split(content)
    assert result.columns == columns
    assert "--no-header" in result.stderr


def test_a_first_line_like_the_sentences_below_it_must_be_settled():
    content = "Go.,Va !\nHi.,Salut !\n"
    split(content).fails(1, "line 1", "'Go.'", "--header or --no-header")
    assert split(content, "--no-header").rows == [["Go.", "Va !"], ["Hi.", "Salut !"]]
    assert split(content, "--header").columns == ["Go.", "Va !"]


@pytest.mark.parametrize("content", ['"a" "b"\n"x 1" 1 2\n"y" 3 4\n', "a,b\nx 1,1,2\ny,3,4\n"])
def test_a_header_that_is_one_name_short(content):
    result = split(content)
    assert (result.columns, result.rows) == (["column_0", "a", "b"], [["x 1", 1, 2], ["y", 3, 4]])
    assert "as R writes it" in result.stderr


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a,b\n1,2,3\n", 2),
        ("a,b,c\n1,2\n3,4\n", 2),
        ("a,b\n1,2\n3,4,5\n6,7,8\n9,1,2\n", 3),
        ("a,b\n1,2,3\n1,4,5\n", 2),
        ("a;b\n1;2\n3;4;5\n", 3),
        ("x\n1,5\n2,5\n", 2),
        ("a,b\n1,2\n3,4\nx,y,z\n5,6,7\n8,9,1\n1,2,3\n", 4),
        ("x y z\n" + "1 2 3\n" * 7 + "1 2\n", 9),
        ("text\nhello\nfoo, bar\n", 3),
    ],
)
def test_ragged_rows_are_not_explained_away(content, line):
    split(content).fails(1, f"line {line}:")


def test_literal_quotes_in_a_tsv():
    result = split('id\ttext\n1\t"open\n2\tplain\n3\tshut"\n4\tend\n')
    assert result.rows == [[1, '"open'], [2, "plain"], [3, 'shut"'], [4, "end"]]
    assert "--quoting" in result.stderr


@pytest.mark.parametrize("late", ['1\t"open\n2\tshut"\n', '1\t"Hi," he said\n2\tx\n', '1\t"open\n2\tx\n'])
def test_literal_quotes_late_in_a_tsv(late):
    result = split("id\ttext\n" + "0\tfiller text\n" * 30_000 + late, "-b", 10**6, name="t.tsv")
    assert [row[1] for row in result.rows[30_000:]] == [line.split("\t")[1] for line in late.splitlines()]
    assert "--quoting" in result.stderr


def test_a_tsv_with_real_quoting_keeps_it():
    assert split('a\tb\n1\t"x\ny"\n2\t"say ""hi"""\n').rows == [[1, "x\ny"], [2, 'say "hi"']]
    split('a\tb\n1\t"x\ny"\n2\t"open\n').fails(1, "line 4")


def test_a_decimal_comma_that_first_appears_late():
    result = split("a;b\n" + "1;2\n" * 100_000 + "1,5;2\n", "-b", 10**6)
    assert same([result.rows[0], result.rows[-1]], [[1.0, 2], [1.5, 2]])
    assert "--decimal" in result.stderr


def test_commas_that_may_be_either_stop_the_run():
    content = "a;b\n1,234;x\n5,678;y\n"
    split(content).fails(1, "line 2", "'1,234'", "--decimal")
    assert split(content, "--decimal", ",").rows[0] == [1.234, "x"]
    assert split(content, "--decimal", ".").rows[0] == ["1,234", "x"]
    assert same(split(content, "--decimal", ".", "--types", "a=int").rows[0], [1234, "x"])
    assert split(content, "--exclude", "a").code == 0


@pytest.mark.parametrize(
    ("content", "first_row"),
    [
        ('a,b\n"1,5",1\n"2,5",2\n', ["1,5", 1]),
        ('a,b\n"1,234.5",1\n7,2\n', ["1,234.5", 1]),
        ("a;b\n1.234;0,5\n2.345;1,5\n", ["1.234", 0.5]),
        ("a\tb\n8,20\t0.5\n3\t1.5\n", ["8,20", 0.5]),
    ],
)
def test_numbers_with_other_separators_stay_text_with_a_note(content, first_row):
    result = split(content)
    assert same(result.rows[0], first_row)
    assert "makes column 'a' text" in result.stderr


@pytest.mark.parametrize(
    ("content", "arguments", "columns", "rows"),
    [
        ("a:b\n1:2\n", ["-d", ":"], ["a", "b"], [[1, 2]]),
        ("a,b\tc\nx,y\t3\n", ["-d", "\\t"], ["a,b", "c"], [["x,y", 3]]),
        ("a b\nx y\n", ["-d", "space"], ["a", "b"], [["x", "y"]]),
        ("1,2\n3,4\n", ["--header"], ["1", "2"], [[3, 4]]),
        ("a,b\nc,d\n", ["--no-header"], UNNAMED[:2], [["a", "b"], ["c", "d"]]),
        ("a,b\nc,d\n", ["--names", "x,y"], ["x", "y"], [["a", "b"], ["c", "d"]]),
        ("a,b\n1,2\n", ["--names", "x,y"], ["x", "y"], [[1, 2]]),
        ('"open\np,q\na,b\n1,2\n', ["--skip-rows", 2], ["a", "b"], [[1, 2]]),
        ("Title,\na,b\n1,2\n", ["--skip-rows", 0], ["Title", "column_1"], [["a", "b"], ["1", "2"]]),
        ('a,b\n"x,y"\n', ["--quoting", "none"], ["a", "b"], [['"x', 'y"']]),
        ('a\tb\n1\t"x\n2\ty"\n', ["--quoting", "standard"], ["a", "b"], [[1, "x\n2\ty"]]),
        ("x\n1,5\n2\n", ["--decimal", ","], ["x"], [[1.5], [2.0]]),
        ('a,b\n"1,5",2\n', ["--decimal", ","], ["a", "b"], [[1.5, 2]]),
        ('a,b\n x ," y "\n', ["--trim"], ["a", "b"], [["x", "y"]]),
        ("a, b\n1, x\n", ["--no-trim"], ["a", " b"], [[1, " x"]]),
        ("a,b\n-999.0,-\n1.5,x\n", ["--na-values", "-999,-"], ["a", "b"], [[None, None], [1.5, "x"]]),
    ],
)
def test_overrides(content, arguments, columns, rows):
    result = split(content, *arguments)
    assert same((result.columns, result.rows), (columns, rows))


@pytest.mark.parametrize(
    "arguments",
    [
        ["-d", "tabs"],
        ["-d", '"'],
        ["--names", "x"],
        ["--names", "x,y,z"],
        ["--decimal", ";"],
        ["--encoding", "zip"],
    ],
)
def test_bad_overrides(arguments):
    split("a,b\n1,2\n", *arguments).fails(
        2, arguments[0].replace("-d", "--delimiter") if arguments[0] == "-d" else arguments[0]
    )


@pytest.mark.parametrize(
    ("content", "arguments", "columns"),
    [
        ("#\nx\n", ["-d", "space"], ["#"]),
        ("sep=1\na1b\nx1y\n", [], ["a", "b"]),
        ('a},  ""}2\nx,y\n', [], ["a}", '  ""}2']),
    ],
)
def test_what_fuzzing_found(content, arguments, columns):
    assert split(content, *arguments).columns == columns


def test_an_idle_override_gets_a_note():
    assert "--delimiter has no effect on parquet input" in split({"a": [1]}, "-d", ";").stderr


WORDS = st.text("abcé猫 ,;|\t\"\n'.", min_size=1, max_size=6).map(lambda word: f"w{word}w")
COLUMNS = st.sampled_from(
    [
        st.integers(-(10**12), 10**12),
        st.integers(-(10**6), 10**6).map(lambda number: number / 16 + 0.03125),
        st.booleans(),
        WORDS,
    ]
)


@st.composite
def tables(draw):
    """The first column is numbers, so that the header can be told from a row."""
    kinds = [
        st.integers(3, 999),
        *(strategy | st.none() for strategy in draw(st.lists(COLUMNS, min_size=1, max_size=4))),
    ]
    return draw(st.lists(st.tuples(*kinds).map(list), min_size=2, max_size=8))


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples * 5)
@given(
    rows=tables(),
    delimiter=st.sampled_from(",;\t|"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    title=st.sampled_from(["", "# a comment\n", "My table, final\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    decimal=st.sampled_from(".,"),
    chunk_bytes=st.integers(1, 200),
)
def test_random_tables_in_random_dialects(
    rows, delimiter, end, quoting, title, encoding, decimal, chunk_bytes
):
    names = list("vwxyz"[: len(rows[0])])
    content = title
    for row in [names, *rows]:
        line = io.StringIO()
        cells = [
            str(cell).replace(".", decimal) if isinstance(cell, float) and delimiter != "," else cell
            for cell in row
        ]
        csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(cells)
        content += line.getvalue().removesuffix("\r\n") + end
    with tuned(chunk_bytes):
        result = split(content.encode(encoding))
    if "--quoting" not in result.stderr:
        assert same((result.columns, result.rows), (names, rows))
    else:
        # Each line of some quoted cell has a row's tabs, so both readings are possible.
        assert delimiter == "\t"
        assert same(split(content.encode(encoding), "--quoting", "standard").rows, rows)
