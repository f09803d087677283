"""A table inside one JSON value."""

import gzip
import json

import pandas as pd
import pytest

from tests.support import batchcli, same, save, split, tuned

ORIENTS = ["columns", "index", "split", "table", "values", "records"]


def read(document, *arguments, name="d.json"):
    return split(
        document if isinstance(document, str | bytes) else json.dumps(document), *arguments, name=name
    )


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ORIENTS)
def test_pandas_orients(orient, indent):
    frame = pd.DataFrame({"x": [n + 0.5 for n in range(300)], "é y": [f'"{n}ü' for n in range(300)]})
    document = frame.to_json(orient=orient, indent=indent, force_ascii=False).encode()
    with tuned(chunk_bytes=1000, block_bytes=1000, spill_bytes=4000):
        results = [read(gzip.compress(document), name="d.json.gz"), read(document)]
    for result in (
        *results,
        read(document),
        batchcli("split", "-", stdin=document),
        read(document, "--stream"),
    ):
        assert result.columns == (["column_0", "column_1"] if orient == "values" else ["x", "é y"])
        assert same(result.rows, frame.to_numpy().tolist())


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_an_index_that_is_not_the_default_is_a_column(orient):
    result = read(pd.DataFrame({"x": [1.5, 2.5]}, index=[7, 3]).to_json(orient=orient))
    assert (result.columns, result.rows) == (["x", "__index_level_0__"], [[1.5, 7], [2.5, 3]])
    assert "the index that pandas saved" in result.stderr


@pytest.mark.parametrize("document", [{"a": {"x": 1}, "b": {"x": 2}}, {"0": {"0": 1}, "1": {"0": 2}}])
def test_without_row_numbers_the_orient_is_not_guessed(document):
    read(document).fails(1, "d.json", "whether those are its columns or its rows")


def test_columns_that_list_other_rows_are_not_paired():
    read({"x": {"0": 1, "1": 2}, "y": {"1": 3, "0": 4}}).fails(1, "differ in the rows")
    read({"x": {"0": 1, "1": 2}, "y": {"0": 3}}).fails(1, "differ in length")
    read({"x": [1, 2], "y": [3]}).fails(1, "lists differ in length: 2, 1")
    read("[[1,2],\n[3]]").fails(1, "line 2", "1 value, but the table has 2 columns")
    read("[[1,2]] [[3,4]]").fails(1, "more follows")


def test_the_one_list_of_records():
    result = read({"version": "1", "tags": ["a"], "data": [{"x": 1}, {"x": 2**63}]})
    assert same(result.rows, [[1], [2**63]])
    assert "reading the records under 'data'" in result.stderr


def test_equal_lists_are_columns():
    result = read({"x": [1, 2], "y": ["a", "b"], "v": [[1], [2, 3]]})
    assert (result.columns, result.rows) == (["x", "y", "v"], [[1, "a", [1]], [2, "b", [2, 3]]])
    assert "each list as a column" in result.stderr


@pytest.mark.parametrize("name", ["c.geojson", "c.json", "c"])
@pytest.mark.parametrize("count", [2, 9000])
def test_features_on_lines_of_their_own(name, count):
    document = '{"type":"c","features":[' + ",\n".join(f'{{"id":{n}}}' for n in range(count)) + "]}\n"
    assert read(document, name=name).rows == [[n] for n in range(count)]


def test_records_picks_among_lists():
    document = {"nodes": [{"a": 1}], "links": [{"b": 2}], "page": {"hits": [{"c": 3}], "n": 1}}
    read({"nodes": [{"a": 1}], "links": [{"b": 2}]}).fails(1, "--records", "'nodes', 'links'")
    assert read(document, "--records", "links").rows == [[2]]
    assert read(document, "--records", "page.hits").rows == [[3]]
    assert batchcli("split", "-", "--records", "links", stdin=json.dumps(document).encode() + b"\n").rows == [
        [2]
    ]
    read(document, "--records", "link").fails(2, "'link' is not among its keys", "'links'")
    read(document, "--records", "page").fails(2, "is not a list")
    read([{"a": 1}], "--records", "a").fails(2, "one JSON object")


def test_a_bad_record_within_has_its_line():
    document = '{"data":[\n{"a":1},\n{"a":1,"a":2},\n{"a":3}\n]}'
    read(document).fails(1, "line 3", "appears twice")
    assert read(document, "--rejects", "bad").rows == [[1], [3]]
    read(document[:-1]).fails(1, "line 5", "cut short")


def test_integers_among_floats_are_said_to_be_respelled():
    lines = '{"id":"a","body":{"t":1}}\n{"id":"b","body":{"t":0.5},"note":"x"}\n'
    result = batchcli("split", save(lines, "r.jsonl"), "-o", "out")
    assert "numbers in 'body' are respelled" in result.stderr
    assert "lack 'note'" in result.stderr
    assert "respelled" not in batchcli("split", "r.jsonl", "--features", "id").stderr


def test_nothing_beside_the_records_is_lost_without_a_word():
    read({"data": [[1, 2], [3, 4]], "target": [0, 1], "name": "iris"}).fails(
        1, "'target' is as long as 'data'"
    )
    read({"columns": ["a"], "index": [5, 6, 7], "data": [[1], [3]]}).fails(1, "index has 3 entries")
    read('{"d":[{"a":1}],"d":[{"a":2}]}', "--records", "d").fails(1, "appears twice")
    result = read({"schema": "v1", "data": [{"index": 0, "a": 1}, {"index": 1, "a": 2}]})
    assert (result.columns, "leaving out 'schema'" in result.stderr) == (["index", "a"], True)
    result = read({"columns": [["a", "x"], ["a", "y"]], "index": ["r"], "data": [[1, 2]]})
    assert (result.columns, result.rows) == (["a_x", "a_y", "__index_level_0__"], [[1, 2, "r"]])


def test_a_document_on_one_line():
    line = b'{"type":"c","features":[{"id":1},{"id":2}]}\n'
    assert read(line, name="c.geojson").rows == [[1], [2]]
    assert "--records 'features'" in batchcli("split", "-", stdin=line).stderr
