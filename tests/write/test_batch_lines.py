import math

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import same, split

TABLE = "x1,x2,y,z\n0.5,-1.25,8.2,a\n1,,4.9,b\n"
ODD_FLOATS = {"v": [1.5, math.nan, math.inf, -math.inf, None]}


def test_the_exact_line():
    assert split(TABLE, "-l", "y", "--exclude", "z").stdout == (
        b'{"epoch":0,"batch":0,"size":2,"indices":[0,1],"columns":["x1","x2"],'
        b'"features":[[0.5,-1.25],[1.0,null]],"labels":[8.2,4.9]}\n'
    )


@pytest.mark.parametrize(
    ("orient", "features", "labels"),
    [
        ("values", [[0.5, -1.25], [1.0, None]], [["a", 8.2], ["b", 4.9]]),
        (
            "records",
            [{"x1": 0.5, "x2": -1.25}, {"x1": 1.0, "x2": None}],
            [{"z": "a", "y": 8.2}, {"z": "b", "y": 4.9}],
        ),
        ("columns", {"x1": [0.5, 1.0], "x2": [-1.25, None]}, {"z": ["a", "b"], "y": [8.2, 4.9]}),
    ],
)
def test_orients(orient, features, labels):
    (batch,) = split(TABLE, "-l", "z,y", "--orient", orient).batches
    assert same([batch["features"], batch["labels"]], [features, labels])
    assert ("columns" in batch) == (orient == "values")
    assert split(TABLE, "-l", "z", "--orient", orient).flat("labels") == ["a", "b"]
    assert "labels" not in split(TABLE, "--orient", orient).batches[0]


@pytest.mark.parametrize(
    ("orient", "features"), [("values", [[], []]), ("records", [{}, {}]), ("columns", {})]
)
def test_labels_alone(orient, features):
    (batch,) = split("y\n1\n2\n", "-l", "y", "--orient", orient).batches
    assert (batch["features"], batch["labels"]) == (features, [1, 2])


def test_a_row_of_nulls_keeps_its_place():
    assert split({"a": [1, None, 3], "b": ["x", None, None]}).rows == [[1, "x"], [None, None], [3, None]]


def test_non_finite_floats_become_null_and_are_counted():
    result = split(ODD_FLOATS)
    assert result.rows == [[1.5], [None], [None], [None], [None]]
    assert "3 NaN or infinite values in 'v': written as null; --non-finite" in result.stderr


def test_non_finite_floats_as_strings():
    result = split(ODD_FLOATS, "--non-finite", "string")
    assert (result.rows, result.stderr) == ([[1.5], ["NaN"], ["Infinity"], ["-Infinity"], [None]], "")


@pytest.mark.parametrize("table", [ODD_FLOATS, {"v": [[{"f": 1.0}], [{"f": math.nan}]]}, "v\n1.5\ninf\n"])
def test_non_finite_floats_as_an_error(table):
    split(table, "--non-finite", "error", "-b", 1).fails(1, "column 'v', row 1")


def test_nested_non_finite_floats():
    result = split({"v": [[1.0, math.inf], None]})
    assert result.rows == [[[1.0, None]], [None]]
    assert "1 NaN or infinite value in" in result.stderr


@given(st.lists(st.text(), min_size=1, max_size=5), st.text(min_size=1).filter(str.strip))
def test_any_text_and_any_name_survive(values, name):
    result = split({name: pa.array(values)}, "--orient", "records")
    assert result.rows == [{name: value} for value in values]


def test_no_control_character_reaches_a_terminal():
    controls = "".join(map(chr, [*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029]))
    result = split({"t": [controls + "é"]})
    assert result.rows == [[controls + "é"]]
    assert result.stdout.decode().removesuffix("\n").isprintable()
