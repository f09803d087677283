"""Small files are read together, with the same output and messages as when each is read alone."""

import gzip
import io
import re
from datetime import datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import batchcli, tuned

CSV = b"id,x,t\n%d,0.5,a\n%d,2,b\n"
JSONL = b'{"id":%d,"x":0.5,"o":[1]}\n{"id":%d,"x":2.5,"o":[]}\n'
ODD_ONES = {
    "csv": [
        b"id,x,t\n7,1,c",
        b"id,x,t\n",
        b"id,x,t\r\n7,1,c\r\n",
        b"x,id,t\n1,7,c\n",
        b"\xef\xbb\xbfid,x,t\n7,1,c\n",
        b'id,x,t\n7,1,"two\nlines"\n8,oops,d\n',
        b"id,x,t\n007,1,c\n",
        b"id,x,t\n7,1,c\n,,\n",
        b"id,x,t\n7,1,caf\xe9\n",
        b"id,x,t\n7,1\n8,1,c\n9,1,d\n",
        b'id,x,t\n7,1,"open\n',
        b"id,x,u\n7,1,c\n",
        b"Title\n\nid,x,t\n7,1,c\n",
        gzip.compress(b"id,x,t\n7,1,c\n", mtime=0),
        b"\n",
    ],
    "jsonl": [
        b'{"id":7,"x":1.5,"o":[2]}',
        b'{"x":1.5,"id":7,"o":[2]}\n',
        b'{"id":7,"o":[2]}\n',
        b'{"id":7,"x":"a","o":[2]}\n',
        b'{"id":7,"x":1.5,\n',
        b"\n",
    ],
}


def folder(format, odd_one=None, count=8):
    Path("in").mkdir()
    for nth in range(count):
        content = (CSV if format == "csv" else JSONL) % (2 * nth, 2 * nth + 1)
        Path(f"in/{nth:03}.{format}").write_bytes(odd_one if nth == 4 and odd_one else content)


def assert_as_alone(*arguments, command="split"):
    together = batchcli(command, "in", *arguments)
    with tuned(fast_paths=False):
        alone = batchcli(command, "in", *arguments)
    assert (together.code, together.stdout, together.stderr) == (alone.code, alone.stdout, alone.stderr)
    return together


@pytest.mark.parametrize(
    ("format", "odd_one"), [(key, content) for key, own in ODD_ONES.items() for content in own]
)
def test_one_odd_file_among_many(format, odd_one):
    folder(format, odd_one)
    assert_as_alone("--shuffle", "--seed", 0)


def test_a_quote_left_open_does_not_swallow_the_next_file():
    folder("csv", b'id,x,t\n7,1,"open\n')
    Path("in/005.csv").write_bytes(b'id,x,t\n8,1,shut"\n')
    assert_as_alone().fails(1, "004.csv, line 2")


def test_a_note_names_the_file_and_its_own_line():
    folder("csv", b'id,x,t\n7,1,"two\nlines"\n8,oops,d\n')
    assert "004.csv, line 4: 'oops' makes column 'x' text" in assert_as_alone().stderr


@pytest.mark.slow
@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_a_later_pass_reads_them_again(format):
    folder(format, count=100)
    with tuned(chunk_bytes=500, spill_bytes=1000):
        rows = assert_as_alone("--shuffle", "--seed", 0, "--epochs", 2, "--features", "id").rows
    assert sorted(rows) == sorted([[number] for number in range(200)] * 2)


def test_a_note_counts_the_files_that_were_joined():
    folder("csv")
    Path("in/k=1").mkdir()
    for path in Path("in").glob("*.csv"):
        path.rename(f"in/k=1/{path.name}")
    assert "and 7 other files: adding 'k'" in assert_as_alone().stderr


def part(number=7, rows=2, **changed):
    """A table like those of Spark, which are written with INT96 timestamps."""
    columns = {
        "id": pa.array(range(10 * number, 10 * number + rows), pa.int64()),
        "t": pa.array([str(number)] * rows, pa.string()),
        "tags": pa.array([[number]] * rows, pa.list_(pa.int64())),
        "at": pa.array([datetime(2020, 1, 1)] * rows, pa.timestamp("us")),
    }
    return pa.table({name: values for name, values in (columns | changed).items() if values is not None})


def parquet(table, **settings):
    file = io.BytesIO()
    pq.write_table(table, file, use_deprecated_int96_timestamps=True, write_page_checksum=True, **settings)
    return file.getvalue()


def parquet_folder(odd_one=None, count=8, name="{number:03}.parquet", make=part):
    for number in range(count):
        path = Path("in", name.format(number=number, third=number // 3))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(odd_one if number == 4 and odd_one else parquet(make(number)))


def from_pandas(index):
    return pa.Table.from_pandas(part().to_pandas().set_axis(index))


ODD_PARQUET = {
    "no rows": lambda: parquet(part(rows=0)),
    "row groups": lambda: parquet(part(rows=9), row_group_size=2),
    "narrower": lambda: parquet(part(id=pa.array([1, 2], pa.int32()))),
    "wider": lambda: parquet(part(id=pa.array([0.5, 2]))),
    "another type": lambda: parquet(part(id=pa.array(["a", "b"]))),
    "lacking": lambda: parquet(part(t=None)),
    "reordered": lambda: parquet(part().select([1, 0, 2, 3])),
    "categories": lambda: parquet(part(t=pa.array(["a", "b"]).dictionary_encode())),
    "metadata": lambda: parquet(part().replace_schema_metadata({"key": "value"})),
    "pandas": lambda: parquet(from_pandas(pd.RangeIndex(2))),
    "pandas index": lambda: parquet(from_pandas(pd.RangeIndex(5, 7))),
    "far date": lambda: parquet(part(at=pa.array([datetime(1, 1, 1), None], pa.timestamp("us")))),
    "bad text": lambda: parquet(part(t=pa.array([b"\xff", b"a"]).view(pa.string()))),
    "word": lambda: parquet(part(t=pa.array(["1", "oops"]))),
    "grows": lambda: parquet(part(rows=900, t=pa.array(["x" * 20_000] * 900))),
    "damaged page": lambda: parquet(part(t=pa.array(["hello", "a"])), compression="none").replace(
        b"hello", b"jello"
    ),
    "cut short": lambda: parquet(part())[:-9],
    "no magic": lambda: b"XXXX" + parquet(part())[4:],
    "compressed": lambda: gzip.compress(parquet(part())),
}


@pytest.mark.slow
@pytest.mark.parametrize("odd_one", ODD_PARQUET)
def test_one_odd_parquet_file_among_many(odd_one):
    parquet_folder(ODD_PARQUET[odd_one]())
    assert_as_alone("--shuffle", "--seed", 0)
    assert_as_alone("--union", "--types", "t=int", "-f", "csv")


@pytest.mark.parametrize(
    "arguments",
    [
        "-f arrow",
        "--features tags,u --rename t=u",
        "--source-column from --stratify t --splits a=.5,b=.5 --seed 0",
        "--start-batch 3 -b 3 --max-batches 5",
        "--dedupe-by at --na-values 3",
    ],
)
@pytest.mark.parametrize("name", ["{number:03}.parquet", "k={third}/{number}.parquet"])
def test_parquet_files_under_options(name, arguments):
    parquet_folder(name=name)
    assert assert_as_alone(*arguments.split()).stdout


def test_inspect_lists_each_parquet_file():
    parquet_folder()
    (facts,) = assert_as_alone("--json", command="inspect").batches
    assert [file["rows"] for file in facts["inputs"]] == [2] * 8


@pytest.mark.slow
def test_a_later_pass_reads_many_parquet_files_again():
    parquet_folder(count=300, make=lambda number: part(number, rows=number % 4))
    with tuned(chunk_bytes=5000, spill_bytes=1000):
        rows = assert_as_alone("--shuffle", "--seed", 0, "--epochs", 2, "--features", "id").rows
    wanted = [[10 * number + row] for number in range(300) for row in range(number % 4)]
    assert sorted(rows) == sorted(wanted * 2)


@pytest.mark.slow
def test_like_parquet_files_need_less_memory_and_unlike_ones_are_priced():
    columns = {f"x{number}": [1] for number in range(400)}
    alike = parquet(pa.table(columns))
    Path("in").mkdir()
    for number in range(120):
        Path(f"in/{number}.parquet").write_bytes(alike)
    call = ["split", "in", "--features", "x0", "--memory-limit", "200MB"]
    assert len(batchcli(*call).rows) == 120
    with tuned(fast_paths=False):
        refusal = batchcli(*call)
        refusal.fails(2, "the columns of 120 input files can't fit")
        enough = re.search(r"(\w+) would do", refusal.stderr)[1]
        assert len(batchcli(*call[:-1], enough).rows) == 120
