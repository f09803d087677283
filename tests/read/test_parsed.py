"""--types COL=amount and COL=json."""

import numpy as np
import pytest

from tests.support import Trickle, batchcli, same, save, shards, split, tuned


def amounts(cells, *arguments):
    return split(
        "v,k\n" + "".join(f'"{cell}",k\n' for cell in cells),
        "--types",
        "v=amount",
        "--features",
        "v",
        *arguments,
    )


def test_a_note_names_the_type():
    content = 'p,m,f,v\n12.5%,$4.50,"1 058,14","[0.1, 0.2]"\n7%,"$1,200.00","9,5","[0.3, 0.4]"\n'
    result = split(content)
    assert result.rows[0] == ["12.5%", "$4.50", "1 058,14", "[0.1, 0.2]"]
    for entry in ("p=amount", "m=amount", "f=amount", "v=json"):
        assert f"--types {entry} reads it" in result.stderr
    result = split(content, "--types", "p=amount,m=amount,f=amount,v=json")
    assert same(result.rows, [[0.125, 4.5, 1058.14, [0.1, 0.2]], [0.07, 1200.0, 9.5, [0.3, 0.4]]])
    assert result.stderr == ""


@pytest.mark.parametrize(
    "cells", [["5% off", "7% on"], ["$5", "ask"], ["[1] See", "[2] Ibid"], ["ABC 123", "XYZ 987"]]
)
def test_other_text_gets_none(cells):
    assert split("v,n\n" + "".join(f"{cell},1\n" for cell in cells)).stderr == ""


@pytest.mark.parametrize(
    "values",
    [
        {
            "$1,200.00": 1200.0,
            "$1,200": 1200.0,
            "($5.00)": -5.0,
            "$(6)": -6.0,
            "-$7": -7.0,
            "$-8": -8.0,
            "9": 9.0,
        },
        {"1.200,00 €": 1200.0, "1.200 €": 1200.0, "1,200 €": 1.2, "€ 3,5": 3.5, "−2 €": -2.0, "4-": -4.0},
        {"1 200,5": 1200.5, "1\u202f200\u202f000": 1200000.0, "(5,00)": -5.0, "": None, "N/A": None},
        {"12.5%": 0.125, "0.7 %": 0.007, "-100%": -1.0, "0": 0.0, "(1.1%)": -0.011},
        {"CHF 1'200.50": 1200.5, ".5": 0.5, "1e3": 1000.0},
        {"₹1,23,456": 123456.0},
        {"0,125": 0.125},
    ],
)
def test_amounts(values):
    with tuned(chunk_bytes=16):
        assert same(amounts(values).rows, [[value] for value in values.values()])


@pytest.mark.parametrize(
    "cell", ["$", "1,2,3", "12,34.5", "(5", "--5", "$5%", "5 apples", "1 20", "$1e3", "1.200.5"]
)
def test_what_is_no_amount_is_a_bad_record(cell):
    amounts(["1.5", cell]).fails(1, "line 3", repr(cell), "not an amount")
    assert amounts(["1.5", cell], "--rejects", "bad").rows == [[1.5]]


def test_a_column_that_could_be_read_two_ways_is_refused():
    amounts(["$1", "€2"]).fails(1, "column 'v' mixes units", "'$1'", "'€2'")
    amounts(["5%", "5"]).fails(1, "mixes units")
    amounts(["1.5", "1,5"]).fails(1, "decimal points", "commas")
    amounts(["$1,200", "$3"]).fails(1, "'$1,200'", "--decimal")
    amounts(["1.5"], "--decimal", ",").fails(1, "'1.5' does not fit --decimal ,")
    assert amounts(["$1,200"], "--decimal", ".").rows == [[1200]]
    assert amounts(["$1,200"], "--decimal", ",").rows == [[1.2]]
    files = save("v\n$1\n", "a.csv"), save("v\n£1\n", "b.csv")
    batchcli("split", *files, "--types", "v=amount").fails(1, "b.csv", "mixes units")


def test_typed_inputs_take_both():
    table = {"m": ["$1.50", None], "n": [1.234, 2.0], "j": ['{"a":1}', None], "l": [[1], [2]]}
    result = split(table, "--types", "m=amount,n=amount,j=json,l=json")
    assert result.rows == [[1.5, 1.234, {"a": 1}, [1]], [None, 2.0, None, [2]]]


def test_json_lists_can_be_padded_into_npz():
    content = 'id,v\n1,"[1, 2]"\n2,[]\n3,[0.5]\n'
    with tuned(chunk_bytes=16):
        (shard,) = shards(content, "--types", "v=json", "--features", "v", "--pad", 0, "-f", "npz")
    with np.load(shard) as arrays:
        assert arrays["features"].tolist() == [[1, 2], [0, 0], [0.5, 0]]
    assert batchcli("verify", "out", "--source").code == 0


def test_bad_json():
    split('id,v\n1,[1]\n2,"1,""w"":2"\n', "--types", "v=json").fails(1, "line 3", "not valid JSON")
    split('id,v\n1,"{""a"":1,""a"":2}"\n', "--types", "v=json").fails(1, "column 'v'", "appears twice")
    split(f"id,v\n1,{'[' * 99}{']' * 99}\n", "--types", "v=json").fails(1, "column 'v'", "limit of 64")


def test_a_stream_is_held_to_its_first_rows():
    def stream(*lines):
        pipe = Trickle(f"{text}\n".encode() for text in ("m;v", *lines))
        return batchcli(
            "split", "-", "--stream", "-b", 1, "--types", "m=amount,v=json", "--header", stdin=pipe
        )

    assert stream("$1.50;[1.5]", "$1,200;[2]").rows == [[1.5, [1.5]], [1200, [2]]]
    for line, cause in [("€2;[1]", "mixes units"), ("$1,200;[1]", "--decimal"), ("$2;[0.5]", "does not fit")]:
        result = stream("$1;[1]", line)
        assert (result.code, result.stdout.count(b"\n")) == (1, 1)
        assert cause in result.stderr
