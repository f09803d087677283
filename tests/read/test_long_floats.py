"""Numbers with more digits than a float holds."""

import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchcli import TableDataset
from tests.support import Trickle, batchcli, save, split, tuned

TWINS = ["1700000000.123456789", "1700000000.123456790"]
FORMS = {
    "t.csv": lambda numbers: "ts,n\n" + "".join(f"{number},1\n" for number in numbers),
    "semicolons.csv": lambda numbers: (
        "ts;n\n" + "".join(f"{number.replace('.', ',')};1\n" for number in numbers)
    ),
    "t.jsonl": lambda numbers: "".join(f'{{"ts":{number},"n":1}}\n' for number in numbers),
}


def written(*arguments):
    result = batchcli("split", *arguments, "-O", "out.parquet", "--overwrite")
    assert result.code == 0, result.stderr
    return pq.read_table("out.parquet")["ts"]


@pytest.mark.slow
@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    "twins",
    [
        TWINS,
        ["-0.00123456789012345678", "-0.00123456789012345679"],
        ["1.00000000000000001", "1"],
        ["1700000000.1234567", "1700000000.1234568"],
    ],
)
def test_two_numbers_never_become_one_float(twins, name, fast_paths):
    """The pair comes late, in different blocks."""
    numbers = [*(f"{row}.5" for row in range(1100)), twins[0], *["2e-3"] * 300, twins[1]]
    save(FORMS[name](numbers), name)
    with tuned(chunk_bytes=2000, fast_paths=fast_paths):
        assert written(name).to_pylist() == list(map(Decimal, numbers))
        assert len(written(name, "--dedupe")) == 1103


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_text_output_keeps_the_digits(name, format):
    result = split(FORMS[name](TWINS), "-f", format, name=name)
    assert result.stdout.decode() == FORMS[f"t.{format}"](TWINS)
    assert "would be the same float, so column 'ts' is decimal" in result.stderr
    assert split(FORMS[name](TWINS), "-f", format, "-o", "out", name=name).code == 0
    assert batchcli("verify", "out", "--source").code == 0
    assert written("out").to_pylist() == list(map(Decimal, TWINS))


@pytest.mark.parametrize("name", FORMS)
def test_the_pair_may_be_in_two_files(name):
    files = [save(FORMS[name]([number]), f"{nth}{name}") for nth, number in enumerate(TWINS)]
    assert written(*files).to_pylist() == list(map(Decimal, TWINS))


@pytest.mark.parametrize("name", FORMS)
def test_long_numbers_that_stay_apart_are_floats(name):
    numbers = ["0.33333333333333333333", "0.33333333333333333333", "0.500000000000000000000", "0.5"]
    assert split(FORMS[name](numbers), name=name).stderr.count("float") == 0
    assert written(name).to_pylist() == [1 / 3, 1 / 3, 0.5, 0.5]
    assert written(save(FORMS[name](TWINS), name), "--types", "ts=float").type == pa.float64()


def test_a_column_that_no_decimal_holds_is_text():
    assert written(save(FORMS["t.csv"]([*TWINS, "inf"]))).to_pylist() == [*TWINS, "inf"]
    assert written(save(FORMS["t.csv"]([*TWINS, "NA"]))).to_pylist() == [*map(Decimal, TWINS), None]


@pytest.mark.parametrize("name", FORMS)
def test_the_column_is_still_a_number(name):
    numbers = [*TWINS, "0.0"]
    rows = [[float(number), 1] for number in numbers]
    assert split(FORMS[name](numbers), "--dedupe", "-O", "x.npz", name=name).code == 0
    with np.load("x.npz") as arrays:
        assert arrays["features"].tolist() == rows
    assert [row.tolist() for row in TableDataset(name, dedupe=True, quiet=True)] == rows
    assert batchcli("split", name, "--scale", "ts=minmax").rows == [[1, 1], [1, 1], [0, 1]]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_stream_refuses_a_later_number_that_its_decimal_would_round(name):
    lines = FORMS[name]([*TWINS, "2.5", "3", "0.1234567890123", "4"]).encode().splitlines(keepends=True)
    result = batchcli("split", "-", "--stream", "-b", 2, stdin=Trickle(lines))
    batches = [json.loads(line, parse_float=Decimal) for line in result.stdout.splitlines()]
    assert [row[0] for batch in batches for row in batch["features"]] == [*map(Decimal, TWINS), 2.5, 3]
    assert result.code == 1
    assert f"line {len(lines) - 1}" in result.stderr
    assert "--types" in result.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("whole", ["0", "7", "12345678", "123456789", "-123456789"])
@pytest.mark.parametrize("zeros", ["", "000"])
def test_the_kernel_finds_the_same_long_numbers(whole, zeros):
    """Each column has a pair that differs in its last digit, after plain rows that the kernel passes over."""
    for digit_count in range(5, 20):
        pair = [f"{whole}.{zeros}{'9' * digit_count}{last}" for last in "12"]
        save(FORMS["t.csv"](["0.5"] * 3 + pair[:1] + ["0.5"] * 3 + pair[1:]))
        with tuned(fast_paths=False):
            general = written("data.csv")
        assert written("data.csv") == general


def test_long_numbers_may_all_be_in_bad_records():
    assert split(f"ts,n\n{TWINS[0]},x\n", "--types", "n=int", "--rejects", "bad").rows == []
