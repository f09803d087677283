"""The kernel's scan and take, against Python's own answers."""

import csv
import io
from itertools import pairwise, product

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchcli.kernel.abi import KernelDialect, Texts
from batchcli.kernel.library import is_available
from batchcli.kernel.parse import Field, Type, parse_delimited
from batchcli.kernel.scan import find_records, is_utf8
from batchcli.kernel.take import make_views, take_fixed, take_text

pytestmark = pytest.mark.skipif(not is_available(), reason="there is no kernel")
CSV = KernelDialect(",", 3, quoting=True)
CELLS = st.lists(st.sampled_from(['"', ",", "\n", "\r\n", "a", "é", " ", "x" * 29]), max_size=9).map("".join)


def as_bytes(text):
    return np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8)


def pieces(data, offsets):
    return [data[start:stop].tobytes() for start, stop in pairwise(offsets)]


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1), st.sampled_from(["\n", "\r\n"]))
def test_records_and_cells_are_those_that_were_written(rows, end):
    csv.writer(file := io.StringIO(), lineterminator=end).writerows(rows)
    data = as_bytes(file.getvalue() + '"cut\noff')
    offsets, lines = find_records(data, CSV)
    assert np.diff(lines).tolist() == ["".join(row).count("\n") + 1 for row in rows]
    columns = parse_delimited(Texts(data, offsets), CSV, [Field(Type.STRINGS, at) for at in range(3)])
    assert [pieces(column.text, column.values) for column in columns] == [
        [row[at].encode() for row in rows] for at in range(3)
    ]


@pytest.mark.parametrize("odd", ['5" disk', '"a"b', "a\rb", '"a\rb"', ' "a"'])
def test_irregular_text_is_declined_wherever_it_lies_in_a_word(odd):
    for before in range(55, 70):
        assert find_records(as_bytes(f"{'x' * before},{odd},z\n"), CSV) is None


def test_utf8_is_what_python_decodes():
    edges = [0x00, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    for first, second, rest in product(range(0x7F, 0x100), edges, [b"", b"\x80", b"\xbf\x80", b"\x80a"]):
        text = b"a" * (first % 40) + bytes([first, second]) + rest + b"a" * (second % 2 * 40)
        assert is_utf8(as_bytes(text)) == (text.decode(errors="ignore").encode() == text), text


def test_views_are_arrows_and_can_be_taken():
    words = [bytes(range(65, 65 + size)) for size in range(40)]
    texts = Texts(as_bytes(b"".join(words)), np.cumsum([0, *map(len, words)]))
    views, rows = make_views(texts), np.random.default_rng(0).integers(0, len(words), 200)
    array = pa.Array.from_buffers(
        pa.binary_view(), len(words), [None, *map(pa.py_buffer, (views, texts.data))]
    )
    array.validate(full=True)
    assert array.to_pylist() == words
    taken = take_text(views, np.array([texts.data.ctypes.data]), rows)
    assert pieces(taken.data, taken.offsets) == [words[row] for row in rows]


@pytest.mark.parametrize("row", [-1, 4])
def test_a_row_that_is_not_there_is_an_error(row):
    with pytest.raises(IndexError):
        take_fixed(np.zeros((4, 3), np.uint8), np.array([0, row]))
