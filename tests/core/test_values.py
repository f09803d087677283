"""A text column has one type, decided over all rows, and no value changes on the way."""

import math
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import column, same, shards, split, strict_json, tuned

TYPED = [
    (["1", "-2", "0"], [1, -2, 0]),
    (["1", "2.5", "-3"], [1.0, 2.5, -3.0]),
    (["+1", "-1"], [1, -1]),
    ([".5", "5.", "+1.5", "-.25", "1.e2", "+7"], [0.5, 5.0, 1.5, -0.25, 100.0, 7.0]),
    (["1e5", "2E-3", "1.5e+300", "12E3"], [1e5, 2e-3, 1.5e300, 12000.0]),
    (["-0", "0.5"], [-0.0, 0.5]),
    ([" 1", "2 ", "\t3"], [1, 2, 3]),
    (['"1"', '"2"', '""'], [1, 2, None]),
    (["true", "FALSE", " True", "NA"], [True, False, True, None]),
    (["9007199254740995", "", "7"], [9007199254740995, None, 7]),
    (["9223372036854775807", "-9223372036854775808"], [2**63 - 1, -(2**63)]),
    (["18446744073709551615", "1"], [2**64 - 1, 1]),
    (["9007199254740992", "0.5"], [9007199254740992.0, 0.5]),
    (["+14155550123", "-5"], [14155550123, -5]),
    (["1", "NA", "N/A", "NaN", "null", "?", "#N/A", "None", " ", " nan "], [1] + [None] * 9),
    (["", ""], [None, None]),
]
TEXT = [
    ["00501", "02134"],
    ["007", "8"],
    ["01.5", "2.5"],
    ["0x10", "1"],
    ["0xFFFFFFFFFFFFFFFF", "1"],
    ["12E3", "45E6"],
    ["1_000", "2"],
    ["18446744073709551616", "1"],
    ["-9223372036854775809", "1"],
    ["9223372036854775808", "-1"],
    ["9007199254740993", "0.5"],
    ["9007199254740993.0", "0.5"],
    ["1e999", "1.5"],
    ["1e-999", "1.5"],
    ["+14155550123", "+442071838750"],
    ["true", "TRUE", "1"],
    ["2024-01-31", "2024-02-01T10:00:00+02:00"],
    ["null", "None", "NA", "cat"],
    ["NA", "NA"],
    [" a", "b ", " "],
    ["１２", "3"],
]


@pytest.mark.parametrize(("cells", "values"), TYPED + [(cells, cells) for cells in TEXT])
def test_json_and_parquet_get_the_same_values(cells, values):
    assert same(column(cells), values)
    (shard,) = shards("v,k\n" + "".join(f"{cell},k\n" for cell in cells), "-f", "parquet")
    assert same(pq.read_table(shard)["v"].to_pylist(), values)


def test_quotes_do_not_make_or_unmake_a_code():
    assert split('zip,y\n"00501",1\n02134,0\n').rows == [["00501", 1], ["02134", 0]]


@pytest.mark.parametrize(("last", "first_value"), [("1.5", 0.0), ("x", "0"), ("NA", 0)])
def test_the_last_row_decides_the_type_of_the_first(last, first_value):
    with tuned(chunk_bytes=4096):
        result = split("a,b\n" + "".join(f"{n},{n}\n" for n in range(5000)) + f"{last},1\n", "-b", 1000)
    assert same(result.rows[0], [first_value, 0])


def test_a_nearly_numeric_column_gets_a_note_with_the_first_line():
    rows = [f'{n},"two\nlines"\n' for n in range(3000)]
    rows[2000], rows[2500] = "oops,x\n", "again,x\n"
    with tuned(chunk_bytes=4096):
        result = split("price,t\n" + "".join(rows))
    assert "data.csv, line 4002: 'oops' makes column 'price' text (2 of 3,000 values)" in result.stderr


def test_a_column_of_words_gets_no_note():
    assert split("w,n\ncat,1\ndog,2\n3,3\n").stderr == ""


def test_infinities_are_floats():
    cells = ["inf", "-Infinity", "+INF", "1"]
    assert same(column(cells, "--non-finite", "string"), ["Infinity", "-Infinity", "Infinity", 1.0])
    (shard,) = shards("v\n" + "\n".join(cells), "-f", "parquet")
    assert pq.read_table(shard)["v"].to_pylist() == [math.inf, -math.inf, math.inf, 1.0]


def test_json_keeps_every_digit_that_was_typed():
    digits = "0.12345678901234567890123"
    assert strict_json(split(f"v\n{digits}\n").stdout, parse_float=Decimal)["features"] == [[Decimal(digits)]]


@pytest.mark.slow
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=20))
def test_any_float_survives_text_and_parquet(values):
    assert same(column(map(repr, values)), values)
    assert same(split({"v": pa.array(values)}).rows, [[value] for value in values])
    (shard,) = shards("v\n" + "".join(f"{value:.18e}\n" for value in values), "-f", "parquet")
    assert same(pq.read_table(shard)["v"].to_pylist(), values)


@given(st.lists(st.integers(-(2**65), 2**65), min_size=1, max_size=4))
def test_integers_are_exact_or_stay_text(values):
    fits = all(-(2**63) <= value < 2**63 for value in values) or all(0 <= value < 2**64 for value in values)
    assert same(column(values), values if fits else list(map(str, values)))
