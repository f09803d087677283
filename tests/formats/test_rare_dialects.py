"""Long delimiters, backslashes, comments, and rows that look like something else."""

import csv
import io
import json
import random

import pytest

from tests.support import Trickle, batchcli, save, split, tuned


def test_double_colons_are_detected():
    users = split("1::F::25::48067\n2::M::56::70072\n3::M::25::55117\n", name="u.dat")
    assert users.rows == [[1, "F", 25, 48067], [2, "M", 56, 70072], [3, "M", 25, 55117]]
    assert "separated by ::" in users.stderr
    films = "1::Rain: A Tale, The (1995)::Drama\n2::Up (2009)::Comedy\n"
    assert split(films, name="m.dat").rows == [
        [1, "Rain: A Tale, The (1995)", "Drama"],
        [2, "Up (2009)", "Comedy"],
    ]


@pytest.mark.parametrize("before", [2, 9000])
def test_a_title_may_start_with_a_quote(before):
    content = "1::Up::Comedy|Drama\n" * before + '2::"Great Shows" Cats (1998)::Musical\n'
    assert split(content, name="m.dat").rows[-1] == [2, '"Great Shows" Cats (1998)', "Musical"]


def test_double_pipes_are_detected_under_a_header():
    result = split("a||b\n1||x\n2||y\n")
    assert (result.columns, result.rows) == (["a", "b"], [[1, "x"], [2, "y"]])
    assert split("a|b|c\n1||x\n2||y\n").rows == [[1, None, "x"], [2, None, "y"]]


@pytest.mark.parametrize("content", ["name,n\nstd::map,1\nstd::set,2\n", "name\nstd::map\nstd::set\n"])
def test_colons_within_text_stay(content):
    assert [row[0] for row in split(content).rows] == ["std::map", "std::set"]


@pytest.mark.slow
@pytest.mark.parametrize("quoting", ["standard", "backslash"])
@pytest.mark.parametrize("delimiter", [",", "\t", "::", "|~|", "§"])
@pytest.mark.parametrize("fast_paths", [True, False])
def test_any_cells_come_back_from_among_comments(delimiter, quoting, fast_paths):
    random.seed(f"{delimiter}{quoting}")
    pieces = ["a", "é", '"', "\\", "\n", "\n#", delimiter, ":", ",", '\n# "', " "]
    rows = [
        ["x" + "".join(random.choices(pieces, k=random.randrange(5))) + "y" for _ in "ab"] for _ in range(40)
    ]
    rows = [[a + random.choice(['"', "\\", ""]), b] for a, b in rows]

    def written(cell):
        if cell.isalpha():
            return cell
        escaped = (
            cell.replace("\\", "\\\\").replace('"', '\\"')
            if quoting == "backslash"
            else cell.replace('"', '""')
        )
        return f'"{escaped}"'

    comments = ["", "", "", "# note\n", f'#{delimiter}"open\n', '# "a" \\"\n']
    content = "".join(
        random.choice(comments) + delimiter.join(map(written, row)) + "\n" for row in [["a", "b"], *rows]
    )
    arguments = "-d", delimiter, "--quoting", quoting, "--comment", "#", "--header", "--no-trim"
    with tuned(chunk_bytes=300, block_bytes=300, spill_bytes=4000, fast_paths=fast_paths):
        assert split(content, *arguments).rows == rows
    pipe = Trickle(line.encode() for line in content.splitlines(keepends=True))
    assert batchcli("split", "-", *arguments, "--stream", stdin=pipe).rows == rows
    assert split(content, *arguments, "-o", "out").code == 0
    assert batchcli("cat", "out").rows == rows


@pytest.mark.parametrize("before", [0, 9000])
def test_backslashes_are_detected_where_the_standard_fails(before):
    result = split("id,t\n" + '0,"a, b"\n' * before + '1,"say \\"hi\\", ok"\n2,C:\\dir\n')
    assert result.rows[before:] == [[1, 'say "hi", ok'], [2, "C:\\dir"]]
    assert "--quoting" in result.stderr
    assert (
        json.loads(batchcli("inspect", "data.csv", "--json").stdout)["inputs"][0]["dialect"]["quoting"]
        == "backslash"
    )


def test_a_standard_file_keeps_its_backslashes():
    rows = [["C:\\", 'a\\"b'], ["\\\\host", "x,\\"]]
    csv.writer(written := io.StringIO(), quoting=csv.QUOTE_ALL).writerows([["p", "q"], *rows])
    assert split(written.getvalue()).rows == rows


def test_backslashes_must_fit_the_whole_file():
    split('id,t\n1,"say \\"hi\\""\n2,"C:\\"\n3,x\n').fails(1, "line 2")
    split('id,t\n1,"say \\"hi\\""\n', "--quoting", "standard").fails(1, "line 2")


def test_comments():
    content = "a,b\n# as of May\n1,2\n# checked\n3,4\n"
    split(content).fails(1, "line 2", "--comment '#'")
    result = split(content, "--comment", "#")
    assert (result.rows, result.flat("indices"), result.stderr) == ([[1, 2], [3, 4]], [0, 1], "")
    assert split("// top\nv\n1\n// x\n2\n", "--comment", "//").rows == [[1], [2]]
    assert split("# x\n" * 30000 + "a;b\n1;2\n", "--comment", "#").rows == [[1, 2]]
    split("a,b\n# x\n1\n", "--comment", "#").fails(1, "line 3")
    split(content, "--comment", "").fails(2, "--comment")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("rows", ["1,2\n3,4\n5,6\n", "x,y\nz,w\nu,v\n"])
@pytest.mark.parametrize("mode", [[], ["--stream"]])
def test_a_repeated_header_is_skipped(rows, mark, mode):
    result = split(f"a,b\n{rows}{mark}a,b\n{rows}", *mode)
    assert result.rows == split(f"a,b\n{rows}{rows}").rows
    (note,) = result.stderr.splitlines()
    assert "line 5: the header repeats here and is skipped" in note


def test_a_repeated_header_that_could_be_a_row_is_kept():
    assert split("a\nx\na\n").rows == [["x"], ["a"]]
    assert split("a,b\nx,y\na,b\n", "--header").rows == [["x", "y"], ["a", "b"]]


@pytest.mark.parametrize("spill_bytes", [None, 64])
@pytest.mark.parametrize("last", ["Total,30", '"Grand Total","30"', "合计,30"])
def test_a_row_of_totals_is_skipped(last, spill_bytes):
    with tuned(spill_bytes=spill_bytes):
        result = split(f"item,n\n7,10\n8,20\n9,0\n{last}\n", "-q")
    assert result.rows == [[7, 10], [8, 20], [9, 0]]
    assert "line 5: skipping the last row, which is the total" in result.stderr


def test_the_warning_names_the_option_that_keeps_a_row_called_total():
    table = "word,n\ncat,10\ndog,20\ntotal,30\n"
    assert "--skip-rows 0 keeps it" in split(table).stderr
    assert split(table, "--skip-rows", 0).rows == [["cat", 10], ["dog", 20], ["total", 30]]


@pytest.mark.parametrize("last", ["Total,4", "TOTAL:,$3\n,\n"])
def test_a_last_row_that_is_no_sum_is_kept_with_a_note(last):
    result = split(f"item,n\n7,1\n8,2\n9,0\n{last}\n", "--features", "item")
    assert len(result.rows) == 4
    assert "line 5: the last row is labelled as a total" in result.stderr
    assert "makes column" not in result.stderr


@pytest.mark.parametrize(
    "rows", ["of,2\nthe,3\ntotal,5", "good,1\nbad,-1\nnice,1\nsum,1", "good,1.5\nbad,-1\ntotal,0.5"]
)
def test_a_word_whose_value_is_the_sum_by_chance_is_a_row(rows):
    assert len(split(f"word,n\n{rows}\n").rows) == len(rows.splitlines())


def test_a_stream_warns_of_a_total_that_came_too_late_to_skip():
    result = split("item,n\n" + "a,1\n" * 30_000 + "Total,30000\n", "--stream", "-q", "-O", "out.csv")
    assert "line 30002: the last row is labelled as a total, and was read as a row" in result.stderr


def test_other_last_rows_get_none():
    assert split("film,n\nUp,1\nTotal Recall,2\n").stderr == ""
    assert split("item,n\nTotal,1\nx,2\n").stderr == ""


def test_each_small_file_gets_its_own():
    names = [save(f"item,n\nx,1\n{'Total' if n == 2 else 'y'},1\n", f"in/{n}.csv") for n in range(5)]
    assert "2.csv, line 3: the last row" in batchcli("split", *names).stderr


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("1,0::5::1\n2,3::9::2\n", [1, "0::5::1"]),
        ("fe80::1\nfe80::2\n", ["fe80::1"]),
        ("1||3\n4||6\n", [1, None, 3]),
    ],
)
def test_a_long_delimiter_overrules_no_sound_reading(content, first):
    assert split(content, "--no-header").rows[0] == first


def test_the_byte_that_stands_for_a_long_delimiter_separates_nothing():
    split("a::b::c\n1::x\x1fy\n", "-d", "::").fails(1, "line 2", "0x1f")
