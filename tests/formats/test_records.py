"""Records end where a strict CSV parser ends them, at any chunk size."""

import csv
import io

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from batchcli.core import text
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.records import Dialect
from tests.support import batchcli, split, tuned


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("last", [True, False])
def test_line_ends_and_byte_order_marks(end, bom, last):
    result = split(bom + end.join(["a,b", '1,"x, ""y"""', f'2,"up{end}down"']) + end * last)
    assert (result.columns, result.rows) == (["a", "b"], [[1, 'x, "y"'], [2, f"up{end}down"]])


def test_tsv_and_stdin():
    assert batchcli("split", "-", stdin=b"a\tb\nu,v\tx\n").rows == [["u,v", "x"]]


def test_a_long_pipe_goes_through_a_temporary_file_that_is_removed(tmp_path):
    with tuned(copied_bytes=3):
        assert batchcli("split", "-", "--temp-dir", tmp_path, stdin=b"a\n1\n2\n").rows == [[1], [2]]
    assert not list(tmp_path.iterdir())


def test_quoted_line_breaks_across_many_blocks():
    result = split("id,t\n" + "".join(f'{n},"up\ndown"\n' for n in range(200_000)), "-b", 50_000)
    assert result.rows == [[n, "up\ndown"] for n in range(200_000)]


@pytest.mark.parametrize("chunk_bytes", [None, 1 << 20])
def test_a_quoted_crlf_on_a_block_edge_keeps_its_line_feed(chunk_bytes):
    content = "id,t\n" + "0,x\n" * 262_000 + '1,"' + "a" * 567 + '\r\nb"\n2,y\n'
    assert content[1_048_575] == "\r"
    with tuned(chunk_bytes):
        assert split(content, "-b", 100_000).rows[-2:] == [[1, "a" * 567 + "\r\nb"], [2, "y"]]


def test_a_quote_inside_an_unquoted_cell_is_literal():
    assert split('n,item\n1,5" disk\n2,"a\nb"\n3,3" nail\n').rows == [
        [1, '5" disk'],
        [2, "a\nb"],
        [3, '3" nail'],
    ]


def test_a_cell_may_start_with_a_byte_order_mark():
    with tuned(chunk_bytes=1):
        assert split("t,n\n\ufeffa,1\n\ufeffb,2\n").rows == [["\ufeffa", 1], ["\ufeffb", 2]]


def test_a_record_and_a_header_may_span_many_blocks():
    with tuned(chunk_bytes=64):
        result = split(f"{'h' * 300_000},n\n{'x' * 300_000},1\n")
    assert (result.columns, result.rows) == (["h" * 300_000, "n"], [["x" * 300_000, 1]])


def test_blank_lines_are_not_rows():
    result = split("\na,b\n\n1,2\n  \n\r\n3,4\n\n")
    assert (result.rows, result.flat("indices")) == ([[1, 2], [3, 4]], [0, 1])


def test_blank_lines_inside_a_one_column_file_are_nulls():
    result = split("y\n1\n\n0\n\n")
    assert result.rows == [[1], [None], [0]]
    assert "line 3: reading 1 blank line as null" in result.stderr
    assert "line 5: ignoring 1 blank line at the end" in result.stderr
    assert split('y\n1\n""\n').rows == [[1], [None]]


@pytest.mark.parametrize("chunk_bytes", [None, 1])
def test_bare_separators_are_nulls_inside_and_nothing_at_the_end(chunk_bytes):
    with tuned(chunk_bytes):
        result = split("a,b\n1,2\n,\n3,4\n5,6\n7,8\n9,0\n,\n\n,\n")
    assert result.rows == [[1, 2], [None, None], [3, 4], [5, 6], [7, 8], [9, 0]]
    assert "line 3: reading 1 line of bare separators as null" in result.stderr
    assert "line 8: ignoring 2 lines of bare separators at the end" in result.stderr


def test_unnamed_and_repeated_names():
    result = split(",a,a,a_1,,,\n1,2,3,4,5,,\n")
    assert (result.columns, result.rows) == (["column_0", "a", "a_2", "a_1", "column_4"], [[1, 2, 3, 4, 5]])
    assert "'a' as 'a_2'" in result.stderr


@pytest.mark.parametrize("chunk_bytes", [None, 1])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n3,4\n5,6,7\n", "line 4: 3 cells, but the table has 2 columns"),
        (b'a,b\n1,"x\ny"\n\n2\n3,4\n', "line 5: 1 cell, but"),
        (b'a,b\n1,2\n3,"open\n4,5\n6,7\n', "line 3: a quote opens here and never closes"),
        (b'a,b\n1,2\n3,"open\n4,5\n6,"x"\n', "line 3: a quote opens here and is not closed properly"),
        (b'a,b\n1,"big" disk\n', "line 2: text follows a closing quote"),
        (b'a,b\n1,2\n3,"cut', "line 3: a quote opens here"),
        ('a,b\n1,é\n2,"ü\n'.encode() + b'\xff"\n', "line 4: byte 0xff is not valid UTF-8"),
        (b"", "empty"),
        (b"\n \n", "empty"),
    ],
)
def test_bad_input_is_refused_with_its_line(content, message, chunk_bytes):
    with tuned(chunk_bytes):
        split(content, "-b", 1).fails(1, "data.csv", message)


@pytest.mark.parametrize("workers", [1, 4])
def test_the_first_fault_is_reported_whatever_the_workers(workers):
    rows = [f"{n},{n}.5\n" for n in range(20_000)]
    rows[12_345] = rows[19_000] = "1,2.5,3\n"
    with tuned(chunk_bytes=1000):
        split("a,b\n" + "".join(rows), "-j", workers).fails(1, "line 12347:")


def test_a_record_past_the_limit_is_refused():
    with tuned(longest_record=1 << 20):
        split('a,b\n1,2\n3,"' + "x\n" * 600_000).fails(1, "line 3", "1 MiB", "quote")


@pytest.mark.parametrize("content", ["a,b\n", "a,b"])
def test_a_header_alone_gives_no_batches_and_a_note(content):
    result = split(content, "--shuffle")
    assert (result.code, result.stdout) == (0, b"")
    assert "no rows" in result.stderr


def test_a_missing_input():
    batchcli("split", "nowhere.csv").fails(1, "nowhere.csv", "No such file")


@settings(max_examples=settings.default.max_examples * 10)
@given(st.text('",\n\ra ', max_size=40), st.integers(1, 20))
@example('"\r', 1)
@example('""\r\n"a"\r"', 3)
def test_the_chunker_agrees_with_the_csv_module(content, block_size):
    blocks = list(read_records(io.BytesIO(content.encode()), "", Dialect(), block_size))
    reader = csv.reader(io.StringIO(content, newline=""), strict=True)
    for records in blocks:
        counts = records.count_cells(Dialect())
        for at, record in enumerate(records.text.to_pylist()):
            assert records.lines[at] == reader.line_num + 1
            if at in records.faults:
                with pytest.raises(csv.Error):
                    next(reader)
                return
            cells = next(reader)
            assert (cells, counts[at]) == (next(csv.reader(io.StringIO(record, newline=""))), len(cells) or 1)
    assert next(reader, None) is None
    assert sum(len(text.bytes_of(block.text)) for block in blocks) >= len(content)
