import datetime as dt

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import column, same, shards, split


@pytest.mark.parametrize(
    ("type", "cells", "values"),
    [
        ("text", ["1", "2.50", "NA", ""], ["1", "2.50", "NA", None]),
        ("int", ["007", "+2", " 3.0", '"1,234"', "NA"], [7, 2, 3, 1234, None]),
        ("float", ["1", '"1,234.5"', "007", "9007199254740993"], [1.0, 1234.5, 7.0, 9007199254740992.0]),
        ("bool", ["1", "no", "T", "?"], [True, False, True, None]),
        ("date", ["2024-02-29", ""], ["2024-02-29", None]),
        ("timestamp", ["2024-01-02 03:04:05.5"], ["2024-01-02T03:04:05.500000"]),
        ("timestamptz", ["2024-01-02T03:00:00+02:00"], ["2024-01-02T01:00:00.000000Z"]),
    ],
)
def test_each_type(type, cells, values):
    assert same(column(cells, "--types", f"v={type}"), values)


@pytest.mark.parametrize(
    ("type", "cell"),
    [
        *[("int", cell) for cell in ("1.5", "0x10", "9223372036854775808", "x")],
        *[("float", cell) for cell in ("1e999", "1e-999", '"1,5"', "x")],
        ("bool", "2"),
        ("date", "2023-02-29"),
        ("date", "31/02/2024"),
        ("timestamp", "2024-01-02T03:00:00Z"),
        ("timestamp", "2024-01-02T03:00:00.123456789"),
    ],
)
def test_a_cell_that_does_not_fit_is_a_bad_record(type, cell):
    content = f"v,k\nNA,1\n{cell},2\n,3\n"
    split(content, "--types", f"v={type}").fails(1, "line 3", "column 'v'", cell.strip('"'))
    assert split(content, "--types", f"v={type}", "--rejects", "bad").rows == [[None, 1], [None, 3]]


def test_forced_types_reach_the_shards():
    (shard,) = shards("d,n\n2024-01-02,1\n", "--types", "d=date,-1=string", "-f", "parquet")
    assert pq.read_table(shard).to_pylist() == [{"d": dt.date(2024, 1, 2), "n": "1"}]


def test_typed_inputs_can_be_retyped():
    table = {"s": ["1", "2"], "n": [1, 2], "f": [1.0, 2.5], "t": pa.array([1000, 2000], pa.timestamp("ns"))}
    result = split(table, "--types", "s=int,n=text,t=timestamp")
    assert same(result.rows[0], [1, "1", 1.0, "1970-01-01T00:00:00.000001"])
    split(table, "--types", "f=int").fails(1, "row 1", "'2.5'")
    assert same(split('{"v":1}\n{"v":"2"}\n', "--types", "v=int", name="d.jsonl").rows, [[1], [2]])


@pytest.mark.parametrize(
    ("types", "message"), [("a", "COL=TYPE"), ("a=money", "one of"), ("zz=int", "no column 'zz'")]
)
def test_bad_usage(types, message):
    split("a\n1\n", "--types", types).fails(2, message)
