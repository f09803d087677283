"""Workers, chunk sizes, fast paths and the input's format never show in the output."""

import random
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchcli.kernel.library import is_available
from tests.support import SAMPLES, batchcli, same, save, shards, snapshot, split, tuned

ORDER = ["--shuffle", "--seed", 5, "-b", 7]
OUTPUTS = [
    [],
    ["--orient", "records"],
    ["--orient", "columns"],
    *(
        ["-o", "out", "-f", format, "--batches-per-shard", 3]
        for format in ("csv", "tsv", "parquet", "jsonl", "arrow")
    ),
    ["-o", "out", "--index-column", "row", "--escape-formulas"],
]
ODD_CELLS = [
    "",
    "NA",
    "3",
    "-4",
    "1.5",
    " 2",
    "+.5",
    '"6"',
    "1e400",
    "007",
    "-x",
    "inf",
    "true",
    '"a\n,b"',
    "12E3",
    "\t9",
]


def outcome(path, *arguments):
    shutil.rmtree("out", ignore_errors=True)
    result = batchcli("split", path, *ORDER, *arguments)
    assert result.code == 0, result.stderr
    return result.stdout, sorted(result.stderr.splitlines()), snapshot("out")


def mostly_numbers(rows, chance):
    """Seven columns: integers, floats, words and booleans."""
    return [
        [
            *(str(n), *(f"{chance.gauss(0, 1):.4f}" for _ in range(2)), f"{chance.random():.2e}"),
            *(
                chance.choice(["a b", "=c", "d\\", "", "é"]),
                chance.choice(["True", "false"]),
                str(chance.randint(-3, 3)),
            ),
        ]
        for n in range(rows)
    ]


def as_csv(rows, end="\n"):
    return end.join(map(",".join, [list("abcdefg"), *rows])) + end


@pytest.mark.parametrize("output", [*OUTPUTS, ["-o", "out", "-f", "npz", "--exclude", "e"]], ids=str)
@pytest.mark.parametrize("source", ["csv", "parquet"])
def test_workers_and_sizes_change_no_byte(source, output):
    rows = mostly_numbers(300, random.Random(0))
    rows[150][1], rows[200][6], rows[250][4] = "", "NA", '"two\nlines"'
    path = save(as_csv(rows))
    if source == "parquet":
        pd.read_csv(path, dtype={"e": "category"}).to_parquet(path := "data.parquet", row_group_size=70)
    wanted = outcome(path, *output, "-l", "g", "-j", 1)
    for workers, chunk_bytes, block_bytes in [(2, 700, 1), (5, 3000, 2000)]:
        with tuned(chunk_bytes, block_bytes):
            assert outcome(path, *output, "-l", "g", "-j", workers) == wanted


@given(
    st.lists(st.tuples(st.integers(0, 1099), st.integers(0, 6), st.sampled_from(ODD_CELLS)), max_size=6),
    st.sampled_from(OUTPUTS[:1] * 4 + OUTPUTS[3:6] + OUTPUTS[5:6] + OUTPUTS[-1:]),
    st.sampled_from(
        [["--exclude", "e,f", "-l", label] for label in "acg"] + [[], ["--features", "b,c,d", "-l", "e"]]
    ),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["{}", "{}", '"{}"']),
)
def test_the_fast_path_gives_the_bytes_and_notes_of_the_general_path(odd_cells, output, selection, end, form):
    rows = [list(map(form.format, numbers)) for numbers in mostly_numbers(1100, random.Random(1))]
    for row, position, cell in odd_cells:
        rows[-row][position] = cell
    path = save(as_csv(rows, end))
    with tuned(chunk_bytes=9000):
        fast = outcome(path, *output, *selection, "-b", 100)
    with tuned(fast_paths=False):
        assert outcome(path, *output, *selection, "-b", 100) == fast


@pytest.mark.skipif(not is_available(), reason="there is no kernel")
@pytest.mark.parametrize("options", [["-l", "x1"], ["--trim"], ["--na-values", "0"], ["--orient", "records"]])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_the_kernel_writes_numbers_without_parsing_them(options, delimiter):
    content = (SAMPLES / "data.csv").read_text().replace(",", delimiter)
    with mock.patch("batchcli.core.chunk.Unparsed.holding", side_effect=AssertionError):
        fast = split(content, *options)
        with tuned(fast_paths=False), pytest.raises(AssertionError):
            split(content, *options)
    with tuned(fast_paths=False):
        assert split(content, *options) == fast


def test_csv_and_parquet_give_the_same_batches():
    from_csv, from_parquet = (
        batchcli("split", SAMPLES / name, *ORDER).batches for name in ("data.csv", "data.parquet")
    )
    assert same(from_csv, from_parquet)


@pytest.mark.parametrize("format", ["csv", "tsv", "parquet"])
def test_a_table_saved_again_gives_the_same_batches(format):
    wanted = split(as_csv(mostly_numbers(100, random.Random(2))), *ORDER).batches
    (saved,) = shards(as_csv(mostly_numbers(100, random.Random(2))), "-b", 100, "-f", format)
    assert same(batchcli("split", saved, *ORDER).batches, wanted)


@pytest.mark.parametrize("output", OUTPUTS[:5] + OUTPUTS[6:7], ids=str)
def test_joined_numbers_and_late_quotes_give_the_bytes_of_the_general_path(output):
    chance = np.random.default_rng(0)
    floats = [chance.standard_normal(900) * 10.0 ** chance.integers(-30, 30, 900) for _ in range(3)]
    floats[1][[5, 6, 7, 500]] = 1, -0.0, 1e16, np.inf
    columns = [
        *floats,
        *(array.astype(np.float32) for array in floats),
        *chance.integers(-(2**62), 2**62, (2, 900)),
    ]
    columns += [[None if n == 800 else n for n in range(900)], *chance.integers(0, 255, (2, 900), np.uint8)]
    columns += [
        [f'"{n}"\\\n\x7f\u2028é' for n in range(900)],
        [None if n == 300 else "=x" for n in range(900)],
    ]
    path = save({f"c{at}": column for at, column in enumerate(columns)})
    with tuned(chunk_bytes=4000):
        fast = outcome(path, *output, "-l", "c0")
    with tuned(fast_paths=False):
        assert outcome(path, *output, "-l", "c0") == fast


@given(
    st.lists(st.sampled_from(['"', '"', '""', ",", ",", "\n", "\r\n", "a", " "]), max_size=25).map("".join)
)
def test_the_kernel_reads_quotes_as_the_general_path_does(body):
    def read():
        result = split(f"a,b\n{body}", "-d", ",", "--header", "--rejects", "bad", "--overwrite")
        return result, snapshot()

    counted = read()
    with tuned(fast_paths=False):
        assert read() == counted
