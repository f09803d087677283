"""--stream into shard folders, manifests and npz files."""

import gzip
import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xxhash

import batchcli as library
from tests.support import Trickle, batchcli, ids, manifest, save, snapshot, split

TABLE = "id,x,n\n" + "".join(f"{row},{row}.5,{row % 7 + 1}\n" for row in range(103))


def stream(content, *arguments, step=40, command=("split", "-", "--stream")):
    data = content.encode() if isinstance(content, str) else content
    pipe = Trickle(data[start : start + step] for start in range(0, len(data), step))
    return batchcli(*command, *arguments, stdin=pipe)


def shards_in(folder):
    return {path: data for path, data in snapshot(folder).items() if path != ".manifest.json"}


@pytest.mark.parametrize(
    "arguments",
    [
        "-b 10",
        "-b 10 --shuffle --seed 1",
        "-b 10 -f parquet --batches-per-shard 3 --start-batch 2",
        "-b 10 -f npz --batches-per-shard 4 -l n",
        "-b 4 -f jsonl --compression gzip --batches-per-shard 3 --world-size 3 --uneven keep",
        "--max-tokens 30 --length n -f arrow --batches-per-shard 2",
    ],
)
def test_a_streamed_folder_has_the_shards_of_a_whole_run(arguments):
    assert stream(TABLE, *arguments.split(), "-o", "streamed").code == 0
    assert batchcli("split", "-", *arguments.split(), "-o", "out", stdin=TABLE.encode()).code == 0
    assert shards_in("streamed") == shards_in("out")
    streamed, whole = manifest("streamed"), manifest("out")
    assert streamed.pop("options")["stream"]
    whole.pop("options")
    assert streamed == whole
    assert batchcli("cat", "streamed").stdout == batchcli("cat", "out").stdout
    assert stream(TABLE, command=("verify", "streamed", "--source"), step=1000).code == 0
    changed = TABLE.replace("\n", "\r\n")
    stream(changed, command=("verify", "streamed", "--source")).fails(1, "the input has changed")


def test_pandas_reads_a_streamed_folder_and_a_failed_stream_leaves_none():
    assert (
        "103 rows in 11 batches to 11 shards" in stream(TABLE, "-b", 10, "-o", "out", "-f", "parquet").stderr
    )
    assert pd.read_parquet("out").equals(pd.read_csv(save(TABLE)))
    before = snapshot()
    stream(TABLE + "bad\n", "-b", 10, "-o", "out", "--overwrite").fails(1, "line 105")
    stream(TABLE + "bad\n", "-b", 10, "-o", "new").fails(1, "line 105")
    assert snapshot() == before


def test_a_column_that_gets_its_type_late_has_it_in_the_manifest():
    assert stream("a,b\n1,\n2,\n3,7\n", "-b", 1, "-o", "out", step=1).code == 0
    assert manifest()["schema"][1] == {"name": "b", "type": "int64"}
    assert batchcli("cat", "out").rows == [[1, None], [2, None], [3, 7]]


def test_the_manifest_of_a_stopped_stream_does_not_depend_on_timing():
    for step in (7, 1 << 20):
        assert stream(TABLE, "-b", 10, "--max-batches", 2, "-o", f"out{step}", step=step).code == 0
    assert snapshot("out7") == snapshot(f"out{1 << 20}")
    assert (manifest("out7")["inputs"], manifest("out7")["source_rows"]) == ([], 20)
    assert stream(TABLE, command=("verify", "out7", "--source")).code == 0
    stream(TABLE.replace("3.5", "4.5"), command=("verify", "out7", "--source")).fails(1, "row 3 differs")


@pytest.mark.parametrize("output", ["-O all.csv", "-O {batch}.npz", "-f csv", "--orient records"])
def test_a_stream_has_a_manifest(output):
    packed = gzip.compress(TABLE.encode())
    result = stream(packed, "-b", 50, "--manifest", "m.json", *output.split())
    recorded = json.loads(Path("m.json").read_text())
    assert (recorded["rows"], recorded["batches"], recorded["source_rows"]) == (103, 3, 103)
    fingerprint = xxhash.xxh3_128_hexdigest(xxhash.xxh3_128_digest(packed))
    assert recorded["inputs"] == [{"path": "-", "bytes": len(packed), "fingerprint": fingerprint}]
    for file in recorded["files"]:
        data = result.stdout if file["path"] == "-" else Path(file["path"]).read_bytes()
        assert (file["bytes"], file["sha256"]) == (len(data), hashlib.sha256(data).hexdigest())
    assert stream(packed, command=("verify", "m.json", "--source")).code == 0


def test_the_library_writes_a_stream_and_fingerprints_it_as_a_whole_file():
    # The input is longer than one block of the fingerprint.
    path = save("t\n" + ("x" * 999 + "\n") * 17_000)
    streamed = library.split(path, stream=True, batch_size=5000, output_file="streamed.csv")
    assert Path("streamed.csv").read_bytes() == Path(path).read_bytes()
    assert streamed["inputs"] == library.split(path, output_file="whole.csv")["inputs"]
    assert library.split(path, stream=True, batch_size=5000, output="out") == manifest()


def test_each_rank_of_a_stream_gets_its_file():
    assert stream(ids(5), "-b", 2, "--world-size", 4, "-O", "{rank}.csv", step=1).code == 0
    texts = [Path(f"{rank}.csv").read_text() for rank in range(4)]
    assert texts == ["id\n0\n1\n", "id\n2\n3\n", "id\n4\n", "id\n"]


@pytest.mark.parametrize("name", ["{batch}.npz", "all.npz"])
def test_npz_files_of_a_stream(name):
    assert stream(TABLE, "-b", 25, "-l", "n", "-O", name).code == 0
    arrays = [dict(np.load(path)) for path in sorted(Path().glob("*.npz"))]
    wanted = pd.read_csv(save(TABLE))
    assert np.array_equal(np.concatenate([file["features"] for file in arrays]), wanted[["id", "x"]])
    assert np.array_equal(np.concatenate([file["labels"] for file in arrays]), wanted["n"])
    assert {(file["features"].dtype.name, file["labels"].dtype.name) for file in arrays} == {
        ("float64", "int64")
    }


@pytest.mark.parametrize("step", [1, 1 << 20])
@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        ("a,b\n1,1\n2,2\n3,\n", ["'b', row 2", "missing", "--dtype b=float64"]),
        (f"a,b\n1.5,1\n2.5,2\n3.5,{2**53 + 1}\n", ["'b', row 2", "rounded"]),
        ('{"v":[1,2]}\n{"v":[3,4]}\n{"v":[5]}\n{"v":[6,7,8]}\n', ["'v', row 2", "length", "--pad"]),
        ('{"v":[1,2]}\n{"v":[3,4]}\n{"v":[5,null]}\n', ["'v', row 2", "missing"]),
        ("a,b\n1,\n2,\n3,4\n", ["no value in 'b'", "--types"]),
    ],
)
def test_a_later_row_that_the_array_cannot_hold_is_an_error(content, phrases, step):
    stream(content, "-b", 2, "-O", "{batch}.npz", step=step).fails(1, *phrases)
    assert snapshot() == {}


def test_a_float_array_takes_a_later_missing_value():
    result = split("a,b\n1,1\n2,2\n3,\n", "--stream", "-b", 2, "-O", "{batch}.npz", "--dtype", "b=float64")
    assert "NaN" in result.stderr
    assert np.array_equal(np.load("000001.npz")["features"], [[3, np.nan]], equal_nan=True)


def test_a_buffered_shuffle_is_made_again_from_its_manifest():
    assert split(TABLE, "--stream", "--shuffle", "--buffer-size", 9, "-o", "out").code == 0
    assert batchcli("verify", "out", "--source").code == 0
    assert "--buffer-size 9" in batchcli("inspect", "out").stdout.decode()
