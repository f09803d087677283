import json
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchcli.kernel.library import is_available
from batchcli.kernel.parse import parse_json
from tests.support import batchcli, same, shards, split, tuned

RECORDS = [{"n": 1, "t": "007", "l": [1.5], "o": {"a": "2024-01-01"}}, {"n": 2, "t": "é", "l": [], "o": None}]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(content, *arguments, name="data.jsonl"):
    return split(content, "--orient", "records", "-b", 10**6, *arguments, name=name)


@pytest.mark.parametrize("name", ["data.json", "data"])
@pytest.mark.parametrize(
    "content",
    [
        lines(RECORDS),
        "\ufeff\r\n" + lines(RECORDS).replace("\n", "\r\n") + "\r\n",
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2, ensure_ascii=False),
        "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    ],
)
def test_forms_of_json(content, name):
    with tuned(chunk_bytes=7):
        result = read(content, name=name)
    assert (repr(result.rows), result.stderr) == (repr(RECORDS), "")


def test_types_in_shards():
    (shard,) = shards(lines(RECORDS), "-f", "parquet", name="d.jsonl")
    assert pq.read_schema(shard).types == [
        pa.int64(),
        pa.string(),
        pa.list_(pa.float64()),
        pa.struct({"a": pa.string()}),
    ]
    assert [
        shards(content, name="d.json")[0].suffix for content in (lines(RECORDS), json.dumps(RECORDS))
    ] == [
        ".jsonl",
        ".csv",
    ]


@pytest.mark.parametrize(
    "values",
    [
        [2**64 + 1, 1],
        [2**53 + 1, 0.5],
        [2**63, -1],
        [1, "a", True],
        [[1], {"a": 1}],
        [{"a": 1}, {"b": 2}],
        [{}],
        [[1, "a"]],
    ],
)
@pytest.mark.parametrize("chunk_bytes", [None, 1])
def test_values_that_no_type_holds_stay_json(values, chunk_bytes):
    records = [{"v": value} for value in values]
    with tuned(chunk_bytes):
        result = read(lines(records))
    assert same(result.rows, records)
    assert "stay JSON" in result.stderr
    (shard,) = shards(lines(records), "-f", "parquet", name="d.jsonl")
    assert same(list(map(json.loads, pq.read_table(shard)["v"].to_pylist())), values)


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([1, 2.5], [1.0, 2.5]),
        ([2**64 - 1, None], None),
        (["NA", 1, ""], [None, 1, None]),
        (["NA", "x"], None),
    ],
)
def test_widening(values, wanted):
    with tuned(chunk_bytes=1):
        assert same(
            [row["v"] for row in read(lines({"v": value} for value in values)).rows], wanted or values
        )


def test_a_key_that_appears_late():
    result = read(lines([{"a": 1}] * 30_000 + [{"b": "x", "a": 2}]))
    assert [result.rows[0], result.rows[-1]] == [{"a": 1, "b": None}, {"a": 2, "b": "x"}]
    assert "some records lack 'b'" in result.stderr


def test_pythons_nan_is_read():
    result = read('{"f":NaN,"j":[Infinity,"a"]}\n{"f":1.5,"j":1}\n')
    assert result.rows[0] == {"f": None, "j": [None, "a"]}
    assert "2 NaN or infinite values" in result.stderr


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"a":1', "not valid JSON"),
        ('{"a":1} {"a":2}', "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ('{"a":1,"a":2}', "'a' appears twice"),
        ('{"a":1e999}', "beyond the range"),
        ('{"a":"\\ud83d"}', "surrogate"),
        ('{"a":' + "9" * 5000 + "}", "digits"),
        ('{"a":' + "[" * 65 + "]" * 65 + "}", "limit of 64"),
        ('{"a":' + "[" * 100_000, "limit of 64"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_records(record, message):
    content = f'{{"a":1}}\n\n{record}\n{{"a":3}}\n'
    read(content).fails(1, "data.jsonl, line 3", message)
    result = read(content, "--rejects", "bad")
    assert (result.rows, result.flat("indices")) == ([{"a": 1}, {"a": 3}], [0, 2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a":1},\n{"a":}\n]', "line 3: not valid JSON"),
        ('[{"a":1},\n{"a":2}', "line 2: the JSON array is cut short"),
        ('[{"a":1}] x', "more follows"),
        ("[1,2]", "must be a JSON object"),
        ('[{"a":' + "[" * 100_000, "limit of 64"),
        ("[]", "empty"),
        ('{"data":{"a":1},"n":[1]}', "none of them is a list of records"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_documents(content, message):
    read(content, name="data.json").fails(1, message)


def test_a_rejected_record_of_a_one_line_array():
    result = read('[{"a":1},5,{"a":3}]', "--rejects", "bad", name="data.json")
    assert result.flat("indices") == [0, 2]
    with open("bad") as file:
        assert json.load(file)["record"] == "5"


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text().map("w{}".format),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@pytest.mark.slow
@given(st.lists(VALUES, min_size=1, max_size=5), st.integers(1, 80))
def test_any_json_keeps_its_value(values, chunk_bytes):
    records = [{"v": value} for value in values]
    with tuned(chunk_bytes):
        result = read(lines(records))
    assert result.rows == records
    assert result == read(lines(records))


ODD = [
    "null",
    "-0",
    "1",
    "1.5",
    "-7",
    "9007199254740993",
    "18446744073709551615",
    '"NA"',
    '"\\udc00"',
    "NaN",
    "1e400",
    "[1.5]",
    "true",
]


@pytest.mark.slow
@given(st.lists(st.tuples(st.sampled_from("nftl"), st.sampled_from([*ODD, None])), max_size=3))
def test_the_kernels_parser_gives_the_bytes_and_notes_of_pythons(changes):
    records = [{"n": str(n), "f": f"{n}.5", "t": '"a\\u00e9"', "l": "[1,2]"} for n in range(400)]
    for nth, (key, value) in enumerate(changes):
        records[250 + 50 * nth][key] = value
    content = "".join(
        "{" + ",".join(f'"{k}":{v}' for k, v in record.items() if v) + "}\n" for record in records
    )
    with (
        tuned(chunk_bytes=1500),
        mock.patch("batchcli.formats.fast.json_blocks.parse_json", side_effect=parse_json) as kernel,
    ):
        fast = read(content, "--rejects", "bad", "--overwrite")
        assert kernel.called == is_available()
    with tuned(fast_paths=False):
        assert read(content, "--rejects", "bad", "--overwrite") == fast


def test_piped_lists_are_not_cut_at_their_commas():
    batchcli("split", "-", stdin=b"[1,2]\n[3,4]\n").fails(1, "line 1", "must be a JSON object")


@pytest.mark.parametrize("name", ["answers.json", "answers"])
def test_one_object_is_one_row_with_a_note(name):
    result = split('{"101":"yes","102":"no","103":"yes"}\n', name=name)
    assert (result.columns, result.rows) == (["101", "102", "103"], [["yes", "no", "yes"]])
    assert "one JSON object, which is read as one row" in result.stderr


def test_one_line_of_json_lines_gets_no_note():
    assert split('{"101":"yes"}\n', name="answers.jsonl").stderr == ""
