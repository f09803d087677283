"""Rows that don't fit in memory give the same bytes, and leave nothing behind."""

import gzip
import json
import os
import stat
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchcli.formats.parquet import ParquetFile
from batchcli.spill.files import SpillFile
from tests.arrow_samples import SAMPLES
from tests.support import batchcli, ids, save, split, start, tuned, wait_for
from tests.tables import ORDERS, csv_of, outcome, table

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


@contextmanager
def spilling(spill_bytes=6000, chunk_bytes=1500, before_reading=None):
    """Yields the spill files that were read."""
    paths, read = set(), SpillFile.read

    def watched(run, positions):
        paths.add(run.path)
        if before_reading:
            before_reading(Path(run.path))
        return read(run, positions)

    with tuned(chunk_bytes, 500, spill_bytes=spill_bytes), mock.patch.object(SpillFile, "read", watched):
        yield paths


def assert_same_beyond_memory(*arguments, stdin=b"", spills=True):
    wanted = outcome(*arguments, "-j", 1, stdin=stdin)
    with spilling() as paths:
        assert outcome(*arguments, "-j", 2, "--temp-dir", "temp", stdin=stdin) == wanted
    assert (len(paths) > 1) == spills
    assert not list(Path("temp").glob("*"))


@pytest.mark.parametrize(
    "output", [[], ["-o", "out", "-f", "parquet", "--batches-per-shard", 3]], ids=["lines", "shards"]
)
@pytest.mark.parametrize("order", ORDERS)
def test_every_order(order, output):
    path = save(csv_of(table()))
    assert_same_beyond_memory(path, *ORDERS[order].split(), *output, spills="unshuffled" not in order)


@pytest.mark.parametrize("order", ["unshuffled ranks", "shuffled"])
@pytest.mark.parametrize(
    "output",
    [
        "--orient records",
        "--orient columns --dtype float32",
        "-o out -f csv --index-column row",
        "-o out -f tsv --compression gzip",
        "-o out -f jsonl --encode-labels",
        "-o out -f arrow",
        "-o out -f npz --exclude text",
    ],
)
def test_every_output(order, output):
    arguments = [save(csv_of(table())), "-l", "kind", *ORDERS[order].split(), *output.split()]
    assert_same_beyond_memory(*arguments, spills=order == "shuffled")


def saved_as(kind):
    rows, content = table(), csv_of(table())
    numbers = np.random.default_rng(0).random((400, 5))
    match kind:
        case "gzip":
            save(gzip.compress(content), "data")
        case "utf-16":
            save(content.decode().encode("utf-16"), "data")
        case "odd lines":
            save(b"\xef\xbb\xbfMy title\r\n\r\n" + content.replace(b'"\n', b'"\r') + b",,,,,\n,,,,,", "data")
        case "plain numbers":
            save("a,b\n" + "".join(f"{n},{'NA' if n % 300 == 7 else n / 8}\r\n" for n in range(2000)), "data")
        case "quoted numbers":
            save(
                '"a","b"\n' + "".join(f'"{n}","{"NA" if n % 300 == 7 else n / 8}"\n' for n in range(2000)),
                "data",
            )
        case "jsonl":
            save(
                "".join(
                    json.dumps(row | {"id": row["id"] if row["id"] < 390 else "z"}) + "\n"
                    for row in rows.to_pylist()
                ),
                "data",
            )
        case "json":
            save(json.dumps(rows.to_pylist(), indent=1), "data")
        case "one row group" | "row groups":
            pq.write_table(rows, "data", row_group_size=70 if kind == "row groups" else None)
        case "arrow file" | "arrow stream":
            with (pa.ipc.new_file if "file" in kind else pa.ipc.new_stream)("data", rows.schema) as writer:
                writer.write_table(rows, 60)
        case "npy" | "fortran npy" | "npz":
            with open("data", "wb") as file:
                array = np.asfortranarray(numbers) if "fortran" in kind else numbers
                np.savez_compressed(file, a=array, b=array[:, 0]) if kind == "npz" else np.save(file, array)
        case "partitions":
            pq.write_to_dataset(rows, "data", ["kind"], basename_template="{i}.parquet")
        case "shards":
            assert batchcli("split", save(content), "-o", "data", "-b", 50).code == 0
    return "data"


KINDS = ["gzip", "utf-16", "odd lines", "plain numbers", "jsonl", "json", "one row group", "row groups"]
KINDS += ["quoted numbers", "arrow file", "arrow stream", "npy", "fortran npy", "npz", "partitions", "shards"]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["--shuffle", "--start-batch 30"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_input(kind, order):
    assert_same_beyond_memory(saved_as(kind), *order.split(), spills=order == "--shuffle")


def test_stdin():
    assert_same_beyond_memory("-", "--shuffle", "-o", "out", stdin=gzip.compress(csv_of(table())))


@pytest.mark.parametrize("output", ["", "-o out -f arrow", "-o out -f parquet", "--pad null"])
def test_every_type(output):
    path = save({name: pa.concat_arrays([array] * 60)[:60] for name, (array, _) in SAMPLES.items()})
    assert_same_beyond_memory(path, "--shuffle", *output.split())


@pytest.mark.slow
@pytest.mark.parametrize("match", [[], ["--on", "id"]], ids=str)
@pytest.mark.parametrize("bad_records", [False, True])
def test_each_label_stays_with_its_row(match, bad_records):
    order = np.random.default_rng(0).permutation(500).tolist() if match else range(500)
    save("id,x\n" + "".join(f"{n},{n}{',' * (bad_records and n % 90 == 1)}\n" for n in range(500)), "x.csv")
    save("id,y\n" + "".join(f"{n},{100 + n}{',' * (bad_records and n == 250)}\n" for n in order), "y.csv")
    arguments = ["x.csv", "--labels-file", "y.csv", "-l", "y", *match, "--shuffle", "--rejects", os.devnull]
    assert_same_beyond_memory(*arguments)
    with spilling(chunk_bytes=100), tuned(expansion=10**6):
        result = batchcli("split", *arguments, "--features", "x")
    assert result.flat("labels") == [100 + x for (x,) in result.rows]
    assert len(result.rows) == 500 - 7 * bad_records


@pytest.mark.slow
def test_labels_in_another_order_are_read_a_fixed_number_of_times():
    keys = np.random.default_rng(0).permutation(2000)[:1900].tolist()
    tags = [None if n % 7 == 0 else b"%04d" % n for n in range(2000)]
    pq.write_table(pa.table({"id": range(2000), "y": pa.array(tags, pa.binary(4))}), "y.parquet", 100)
    save("id,x\n" + "".join(f"{key},{n}\n" for n, key in enumerate(keys)), "x.csv")
    arguments = [
        "x.csv",
        "--labels-file",
        "y.parquet",
        "--on",
        "id",
        "-b",
        3000,
        "-o",
        "out",
        "-f",
        "parquet",
    ]
    counted = mock.patch.object(ParquetFile, "chunks", autospec=True, side_effect=ParquetFile.chunks)
    with spilling(), tuned(expansion=10**5), counted as passes:
        result = batchcli("split", *arguments)
    assert result.code == 0, result.stderr
    assert pq.read_table("out")["y"].to_pylist() == [tags[key] for key in keys]
    assert 0 < passes.call_count <= 3


LARGE_SHARDS = [
    *("csv", "jsonl", "parquet", "arrow"),
    *("csv --compression gzip", "jsonl --compression zstd", "tsv --compression xz", "csv --compression bz2"),
]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["", "--shuffle --seed 1", "--splits a=.7,b=.3 --seed 1"])
@pytest.mark.parametrize("format", LARGE_SHARDS)
def test_a_shard_made_in_parts_is_the_shard_made_whole(format, order):
    arguments = [save(csv_of(table())), *order.split(), "-b", 150, "-o", "out", "-f", *format.split()]
    with tuned(segment_bytes=2000, text_segment_bytes=2000):
        wanted = outcome(*arguments, "-j", 1)
        with tuned(block_bytes=300, whole_bytes=700):
            assert outcome(*arguments, "-j", 2) == wanted
            with spilling(2000, 500):
                assert outcome(*arguments, "-j", 2) == wanted
                batchcli("split", *arguments, "--overwrite")
    assert batchcli("verify", "out").code == 0
    if "splits" not in order:
        assert batchcli("cat", "out").rows == batchcli("split", *arguments[: -3 - len(format.split())]).rows


def test_categories_that_grow_within_an_arrow_shard():
    words = [f"w{n // 3}" for n in range(900)]
    pq.write_table(pa.table({"w": pa.array(words).dictionary_encode()}), "data.parquet", 50)
    with tuned(segment_bytes=500):
        batchcli("split", "data.parquet", "-b", 900, "-o", "out", "-f", "arrow")
    with pa.ipc.open_file("out/batch-000000.arrow") as file:
        assert file.num_record_batches > 5
        assert file.read_all()["w"].to_pylist() == words


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_shard_need_not_fit(format):
    save("id,t\n" + "".join(f"{n},{'x' * 9999}\n" for n in range(3000)))
    arguments = ["-b", 3000, "--shuffle", "-o", "out", "-f", format, "--memory-limit", "200MB"]
    with tuned(segment_bytes=1 << 20):
        assert "3,000 rows in 1 batch to 1 shard" in batchcli("split", "data.csv", *arguments).stderr


def test_many_spill_files_are_sorted_in_rounds():
    path = save(ids(12_000))
    wanted = batchcli("split", path, "--shuffle", "--seed", 1).stdout
    reads = mock.patch.object(SpillFile, "read", autospec=True, side_effect=SpillFile.read)
    with tuned(2000, 500, spill_bytes=20_000), reads as read:
        assert batchcli("split", path, "--shuffle", "--seed", 1).stdout == wanted
    files = len({call.args[0].path for call in read.call_args_list})
    assert files > 100
    # If each window read from each file, this would be about their square.
    assert read.call_count < 20 * files


@pytest.mark.slow
@given(
    st.lists(st.sampled_from([1, 1, 1, 30, 3000]), min_size=1, max_size=60),
    st.integers(1, 9),
    st.integers(200, 9000),
    st.booleans(),
)
def test_skewed_rows(sizes, batch_size, spill_bytes, by_length):
    words = [chr(97 + n % 26) * size for n, size in enumerate(sizes)]
    path = save("id,t\n" + "".join(f"{n},{word}\n" for n, word in enumerate(words)))
    with spilling(spill_bytes, 300):
        result = batchcli("split", path, "--shuffle", "-b", batch_size, *["--length", "t"] * by_length)
    assert result.rows == [[n, words[n]] for n in result.flat("indices")]
    assert sorted(result.flat("indices")) == list(range(len(sizes)))


@posix_only
def test_spill_files_are_private():
    modes = set()
    with spilling(
        before_reading=lambda path: modes.update(
            stat.S_IMODE(entry.stat().st_mode) for entry in (path, *path.parents[:2])
        )
    ):
        assert split(ids(2000), "--shuffle", "--temp-dir", "temp").code == 0
    assert modes == {0o600, 0o700}


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:], lambda data: data[:-1]],
    ids=["flip", "cut"],
)
def test_a_damaged_spill_file_is_an_error(damage):
    damaged = set()

    def once(path):
        if not damaged:
            damaged.add(path)
            path.write_bytes(damage(path.read_bytes()))

    with spilling(before_reading=once):
        split(ids(2000), "--shuffle", "-o", "out", "--temp-dir", "temp", "-j", 1).fails(
            1, "spill file has changed"
        )
    assert sorted(os.listdir()) == ["data.csv", "temp"]
    assert not os.listdir("temp")


@posix_only
def test_more_spill_files_than_may_be_open():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 12, limits[1]))
    try:
        with spilling(20_000, 500) as paths:
            result = split(ids(20_000), "--shuffle", "-b", 500)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(result.flat("indices")) == list(range(20_000))
    assert len(paths) > 60


@posix_only
def test_the_next_run_removes_a_killed_runs_files_but_not_a_living_runs():
    arguments = ["-", "--memory-limit", "200MB", "--temp-dir", "temp"]
    with start(*arguments, stdin=-1) as run:
        run.stdin.write(b"a\n" + b"1\n" * 6_000_000)
        wait_for("temp/*/????????????????")
        assert split(ids(1), "--temp-dir", "temp").code == 0
        assert list(Path("temp").glob("*/????????????????"))
        run.kill()
    Path("temp/batchcli-spill-of-mine").mkdir()
    assert split(ids(1), "--temp-dir", "temp").code == 0
    assert os.listdir("temp") == ["batchcli-spill-of-mine"]


def test_an_unusable_temp_dir_is_named():
    with spilling():
        split(ids(2000), "--shuffle", "--temp-dir", "data.csv/temp").fails(1, "data.csv", "--temp-dir")


def test_blank_lines_among_lone_carriage_returns():
    with spilling(200, 16):
        assert split(b"a,b\r" + b"1,2\r\r" * 40, "--shuffle").rows == [[1, 2]] * 40


def test_missing_objects_give_the_same_arrow_bytes():
    lines = ['{"a":{"b":[{"c":1},null]}}', *['{"a":null}'] * 300, '{"a":{"b":[null]}}'] * 3
    assert_same_beyond_memory(save("\n".join(lines), "data.jsonl"), "--shuffle", "-o", "out", "-f", "arrow")


@pytest.mark.parametrize("arguments", ["", "--max-batches 1 --epochs 2 --shuffle"])
def test_a_refused_value_comes_before_any_line(arguments):
    with spilling():
        split(
            "x\n" + "0.5\n" * 5000 + "inf\n", "--non-finite", "error", "--seed", 0, *arguments.split()
        ).fails(1, "row 5000")


def test_the_temp_dir_is_not_among_the_shards():
    split(ids(3), "-o", "out", "--temp-dir", "out/temp").fails(2, "inside the output")
