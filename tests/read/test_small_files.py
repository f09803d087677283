"""Small files are read together, with the same output and messages as when each is read alone."""

import gzip
from pathlib import Path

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


def assert_as_alone(*arguments):
    together = batchcli("split", "in", *arguments)
    with tuned(fast_paths=False):
        alone = batchcli("split", "in", *arguments)
    assert (together.code, together.stdout, together.stderr) == (alone.code, alone.stdout, alone.stderr)
    return together


@pytest.mark.parametrize(("format", "odd_one"), [(key, it) for key, own in ODD_ONES.items() for it in own])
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


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_a_later_pass_reads_them_again(format):
    folder(format, count=100)
    with tuned(chunk_bytes=500, spill_bytes=1000):
        rows = assert_as_alone("--shuffle", "--seed", 0, "--epochs", 2, "--features", "id").rows
    assert sorted(rows) == sorted([[it] for it in range(200)] * 2)
