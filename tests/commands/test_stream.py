"""--stream."""

import gzip
import io
import json
import os
import re
import select
import sys
import zlib
from subprocess import PIPE
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchcli as library
from tests.support import Trickle, batchcli, ids, same, save, split, start, strict_json
from tests.tables import csv_of, table


def trickled(content, step, *arguments):
    """With the input arriving `step` bytes at a time."""
    data = content.encode() if isinstance(content, str) else content
    pipe = Trickle(data[at : at + step] for at in range(0, len(data), step))
    return batchcli("split", "-", "--stream", *arguments, stdin=pipe)


def printed(result):
    return [row for line in result.stdout.splitlines() for row in strict_json(line)["features"]]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
@pytest.mark.parametrize("kind", ["csv", "no header", "jsonl", "gzip"])
def test_each_batch_leaves_as_soon_as_its_rows_have_arrived(kind):
    line = (lambda n: json.dumps({"a": n, "b": 0.5}) + "\n") if kind == "jsonl" else "{},0.5\n".format
    packer = zlib.compressobj(wbits=31)
    with start("-", "--stream", "-b", 2, "-q", stdin=PIPE, stdout=PIPE, bufsize=0) as run:
        for batch in range(3):
            data = (
                "a,b\n" * (kind in ("csv", "gzip") and not batch) + line(2 * batch + 5) + line(2 * batch + 6)
            ).encode()
            run.stdin.write(
                packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) if kind == "gzip" else data
            )
            assert select.select([run.stdout], [], [], 30)[0]
            assert strict_json(run.stdout.readline())["features"] == [
                [2 * batch + 5, 0.5],
                [2 * batch + 6, 0.5],
            ]
        run.terminate()
        assert (run.wait(30), run.stderr.read()) == (143, b"")


@pytest.mark.parametrize("step", [7, 1 << 20])
@pytest.mark.parametrize(
    "arguments",
    [
        "-b 8 -l kind --orient records",
        "-b 8 --drop-last --dtype float32 --start-batch 3",
        "-b 8 --shuffle --seed 4",
        "-b 8 --max-batches 4 --world-size 3 --rank 1 --uneven keep",
        "-b 8 --world-size 4 --uneven drop",
        "--max-tokens 60 --length text --oversize drop --exclude text",
        "-b 9 --max-tokens 90 --length text --budget padded --oversize alone",
    ],
)
def test_the_lines_are_those_of_a_whole_run(arguments, step):
    content = csv_of(table(150))
    assert trickled(content, step, *arguments.split()).batches == split(content, *arguments.split()).batches


@pytest.mark.parametrize(
    "content",
    [
        "My report\n\na;b\n1,5;x\n2,25;y\n3;z",
        "a,b\r1,x\r2,y\r3,z\r",
        "a,b,\r\n1,x,\r\n\r\n,,\r\n3,z,\r\n,,\r\n",
        'a,b\n1,"x\n\ny"\n2,"z\r\n"\n3,5" disk\n',
        "v\n1\n2\n\n4\n\n",
        "a,b\n1,\n2,\n3,\n4,late\n",
        "a,b\n",
        "a,b\n1,é\n2,ü\n3,ß\n".encode("utf-16"),
        "\ufeffa,b\n1,x\n2,y\n3,z\n",
        gzip.compress(b"a,b\n1,x\n2,y\n3,z\n", mtime=0),
        '{"a":1.5,"b":[1]}\n{"a":2,"b":[]}\n\n{"b":[3,4]}\n{"a":3,"b":null}',
        '{"a":[]}\n{"a":[]}\n{"a":[{"b":null}]}\n{"a":[{"b":1}]}',
        '[{"a":1},\n{"a":2},\n{"a":3}]',
    ],
    ids=repr,
)
@pytest.mark.parametrize("step", [1, 1 << 20])
def test_inputs_are_read_as_in_a_whole_run(content, step):
    assert same(trickled(content, step, "-b", 2).batches, split(content, "-b", 2, name="data").batches)


def test_files_of_other_formats():
    path = save(table(100))
    wanted = batchcli("split", path, path, "-b", 7).batches
    assert batchcli("split", path, path, "-b", 7, "--stream").batches == wanted
    assert list(library.batches(path, batch_size=7, stream=True))[:14] == wanted[:14]


@pytest.mark.slow
@given(st.integers(0, 120), st.integers(1, 50), st.integers(1, 400), st.integers(0, 2**64 - 1))
def test_the_buffer_shuffles_as_documented(rows, size, step, seed):
    def words(purpose, count):
        return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(purpose, 0))).random_raw(count)

    buffer, wanted = list(range(min(rows, size))), []
    for row, word in zip(range(size, rows), words(6, rows).tolist(), strict=False):
        wanted.append(buffer[word % size])
        buffer[word % size] = row
    wanted += [buffer[at] for at in np.argsort(words(0, len(buffer)), kind="stable")]
    result = trickled(ids(rows), step, "--shuffle", "--buffer-size", size, "--seed", seed, "-b", 6)
    assert result.flat("indices") == wanted
    assert result.rows == [[value] for value in wanted]


@pytest.mark.parametrize("step", [1, 1 << 20])
@pytest.mark.parametrize(
    ("content", "hint"),
    [
        ("v\n1\n2\n3\n4\n5\n1.5\n7\n8\n", "v=float"),
        ("v\n1\n2\n3\n4\n5\n007\n7\n8\n", "v=text"),
        ("\n" + "".join(f'{{"v":{value}}}\n' for value in (1, 2, 3, 4, 5, '"six"', 7, 8)), "v=text"),
    ],
)
def test_a_later_conflict_names_types(content, hint, step):
    result = trickled(content, step, "-b", 2)
    assert (result.code, printed(result)) == (1, [[1], [2], [3], [4]])
    assert all(phrase in result.stderr for phrase in ("line 7", "--types", hint))
    assert len(trickled(content, step, "-b", 2, "--types", hint).rows) == 8


def test_a_later_key_is_not_dropped():
    content = '{"a":1}\n{"a":2,"b":3}\n'
    assert "line 2: the stream's first rows did not have 'b'" in trickled(content, 99, "-b", 1).stderr
    assert trickled(content, 99, "-b", 1, "--features", "a").rows == [[1], [2]]


@pytest.mark.parametrize("step", [1, 1 << 20])
def test_bad_records(step):
    content = "a,b\n1,2\n3,4\n5\n6,7\n8,9,0\n"
    stopped = trickled(content, step, "-b", 2)
    assert (stopped.code, printed(stopped)) == (1, [[1, 2], [3, 4]])
    assert "line 4" in stopped.stderr
    assert trickled(content, step, "-b", 2, "--rejects", "bad").flat("indices") == [0, 1, 3]
    with open("bad") as file:
        assert [json.loads(line)["line"] for line in file] == [4, 6]


def test_rows_that_have_left_are_forgotten():
    line = b"7," + b"x" * 997 + b"\n"
    pipe = Trickle([b"a,b\n", *[line * 500] * 150])
    with mock.patch.object(sys, "stdin", io.TextIOWrapper(pipe)):
        batches = library.batches(
            "-", stream=True, shuffle=True, buffer_size=300, batch_size=500, memory_limit="190MB", quiet=True
        )
        assert sum(batch["size"] for batch in batches) == 75_000


@pytest.mark.parametrize(
    "arguments",
    [
        "-o out --resume",
        "--epochs 2",
        "--splits a=.5,b=.5",
        "--weights id",
        "--labels-file y",
        "--encode-labels",
        "--rng torch",
    ],
)
def test_what_needs_the_whole_input_is_refused(arguments):
    split(ids(3), "--stream", *arguments.split()).fails(2, "--stream")


def test_the_buffer_is_idle_without_a_stream_and_called_approximate():
    assert "--buffer-size has no effect" in split(ids(3), "--buffer-size", 2).stderr
    assert b"approximate" in batchcli("split", "--help").stdout


def test_the_type_that_a_conflict_suggests():
    assert "--types 'a=int'" in trickled("a,b\nNA,1\n5,2\n", 99, "-b", 1).stderr
    assert "--decimal" in trickled("a;b\n1;1\n2,5;2\n", 99, "-b", 1).stderr
    assert "nested" in trickled('{"a":[1]}\n{"a":["x"]}\n', 99, "-b", 1).stderr


def test_a_refusal_names_a_limit_that_does():
    content, arguments = "t\n" + ("x" * 999 + "\n") * 20_000, ["--shuffle", "-b", 1000, "--memory-limit"]
    refused = trickled(content, 1 << 16, *arguments, "180MB")
    assert (
        len(trickled(content, 1 << 16, *arguments, re.search(r"(\S+) would do", refused.stderr)[1]).batches)
        == 20
    )


@pytest.mark.parametrize("start", [2, 3, 9])
def test_a_start_at_or_past_the_end_is_as_without_streaming(start):
    streamed, whole = (split(ids(4), "-b", 2, "--start-batch", start, *mode) for mode in (["--stream"], []))
    assert (streamed.code, streamed.stdout) == (whole.code, whole.stdout)
    if start > 2:
        streamed.fails(2, f"--start-batch {start}", "2 batches")
