"""Awkward shapes, containers, other systems and absurd counts: a result or a quick refusal, never a traceback."""

import errno
import io
import json
import os
import re
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchcli.kernel.library import is_available
from batchcli.runtime.machine import available_cores, available_memory
from batchcli.write.stdout import write_all
from tests.support import COMMAND, batchcli, ids, save, split, tuned

NAMES = [f"c{number}" for number in range(30_000)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", lambda: ",".join(NAMES) + "\n" + ",".join("1" * len(NAMES)) + "\n"),
        ("a.jsonl", lambda: json.dumps(dict.fromkeys(NAMES, 1))),
        ("nested.jsonl", lambda: json.dumps({"a": [dict.fromkeys(NAMES, 1)]})),
        ("sparse.jsonl", lambda: "".join(f'{{"{name}":1}}\n' for name in NAMES)),
        ("a.parquet", lambda: {name: [1] for name in NAMES[:8000]}),
        ("a.libsvm", lambda: "1 30000:1\n"),
    ],
)
def test_columns_count_in_the_budget(name, content):
    split(content(), "--memory-limit", "220MB", name=name).fails(
        2, name, "can't fit in --memory-limit", "would do"
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("comment", ["", "# the kernel declines a block with a comment\n"])
def test_a_wide_table_stays_within_the_limit_that_its_refusal_names(comment):
    row = ",".join(map(str, range(len(NAMES)))) + "\n"
    save(",".join(NAMES) + "\n" + row + comment + row)
    arguments, limit = ["split", "data.csv", "--comment", "#", "--memory-limit"], "220"
    while refused := re.search(r"(\d+)MB would do", batchcli(*arguments, f"{limit}MB").stderr):
        assert int(refused[1]) > int(limit)
        limit = refused[1]
    command = [*COMMAND, *arguments, f"{limit}MB", "--epochs", "99"]
    with subprocess.Popen(command, stdout=PIPE) as running:
        assert json.loads(running.stdout.readline())["features"] == [list(range(len(NAMES)))] * 2
        status = Path(f"/proc/{running.pid}/status").read_text()
        running.kill()
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < int(limit) * 10**6
    assert int(limit) < (400 if is_available() and not comment else 700)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "arrow", "parquet"])
def test_records_with_few_of_many_keys(format):
    values = [7, "text", [1.5], {"a": True}]
    records = [{f"k{number % 60}": values[number % 4], "id": number} for number in range(300)]
    save("".join(json.dumps(record) + "\n" for record in records), "a.jsonl")
    found = []
    for size in (1500, 4000, None):
        with tuned(size):
            found.append(batchcli("split", "a.jsonl", "-f", format, "-O", "-").stdout)
            rows = batchcli("split", "a.jsonl", "--orient", "records").rows
        assert [{key: value for key, value in row.items() if value is not None} for row in rows] == records
    assert found[0] == found[1] == found[2] != b""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("where", ["task", "library"])
def test_a_signal_waits_for_no_long_work(where):
    """Each would take ten minutes: one on a worker's thread, and one in a call that no signal breaks."""
    script = f"""
import hashlib, os, sys, time
from batchcli.cli.main import main
from batchcli.gather.encoding import EncodedTable
import batchcli.commands.flow as flow

def task(*_):
    os.write(1, b"busy")
    time.sleep(600)

def library(table, output, context):
    context.scratch.new_folder()
    os.write(1, b"busy")
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

setattr(*{{"task": (EncodedTable, "encode"), "library": (flow, "fit")}}["{where}"], {where})
main()
"""
    command = [
        sys.executable,
        "-c",
        script,
        "split",
        save(ids(9)),
        "-j",
        "2",
        "-O",
        "out.csv",
        "--temp-dir",
        "spill",
    ]
    with subprocess.Popen(command, stdout=PIPE, stderr=DEVNULL) as running:
        try:
            assert running.stdout.read(4) == b"busy"
            running.terminate()
            assert running.wait(30) == 128 + signal.SIGTERM
        finally:
            running.kill()
    assert not any(Path("spill").glob("*"))
    assert batchcli("split", "data.csv", "-O", "out.csv").code == 0
    assert sorted({*os.listdir()} - {"spill"}) == ["data.csv", "out.csv"]


@pytest.mark.parametrize("mount", ["cpu", "cpu,cpuacct"])
def test_a_containers_other_limits(mount):
    save("4:cpu,cpuacct:/job\n0::/job\n", "proc/self/cgroup")
    for folder, quota in (("", -1), ("job/", 250_000)):
        save(f"{quota}\n", f"sys/fs/cgroup/{mount}/{folder}cpu.cfs_quota_us")
        save("100000\n", f"sys/fs/cgroup/{mount}/{folder}cpu.cfs_period_us")
    save("max\n", "sys/fs/cgroup/job/memory.max")
    save("500000000\n", "sys/fs/cgroup/job/memory.high")
    with mock.patch.object(os, "sched_getaffinity", return_value=range(64), create=True):
        assert (available_cores("."), available_memory(".")) == (3, 500_000_000)


def test_sparks_timestamps_can_be_written_for_spark():
    moment = datetime(2024, 1, 2, 3, 4, 5, 678901)
    table = pa.table({"t": [moment, None], "inner": [[{"t": moment}], []], "n": [1, 2]})
    pq.write_table(table, "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    released = batchcli("split", "spark.parquet", "-O", "ns.parquet")
    assert "timestamps of 't', 'inner' are written in nanoseconds" in released.stderr
    assert "--time-unit us" in released.stderr
    assert pq.read_schema("ns.parquet").field("t").type == pa.timestamp("ns")
    assert "Spark" not in batchcli("split", "spark.parquet", "--time-unit", "us", "-o", "out").stderr
    assert pq.read_table("out").equals(table)
    assert batchcli("verify", "out", "--source").code == 0
    batchcli("split", "spark.parquet", "--time-unit", "ms").fails(1, "column 't', row 0", "--time-unit ms")
    finer = {"t": pa.array([0, 1000, 2001, 3000], pa.timestamp("ns"))}
    split(finer, "--time-unit", "us").fails(1, "row 2")


@pytest.mark.parametrize(("platform", "kind"), [("win32", BrokenPipeError), ("linux", Exception)])
def test_on_windows_a_closed_pipe_is_an_invalid_argument(platform, kind):
    closed = mock.Mock(io.RawIOBase, write=mock.Mock(side_effect=OSError(errno.EINVAL, "Invalid argument")))
    with mock.patch.object(sys, "platform", platform), pytest.raises(kind) as caught:
        write_all(closed, memoryview(b"rows"))
    assert isinstance(caught.value, BrokenPipeError) == (platform == "win32")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("words", ["--help", "--version", "completion bash", "split -h", "cat --help"])
def test_a_full_disk_is_one_line(words):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, *words.split()], stdout=full, stderr=PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "batchcli: error: can't write to stdout: No space left on device\n",
    )


@pytest.mark.parametrize("format", ["parquet", "arrow", "csv", "jsonl"])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
@pytest.mark.parametrize("depth", [50, 63, 64])
def test_what_nests_deeply_is_written_whole_or_refused(format, opening, closing, depth):
    lines = split('{"a":' + opening * depth + "1" + closing * depth + "}\n", name="a.jsonl")
    result = batchcli("split", "a.jsonl", "-f", format, "-o", "out")
    if result.code:
        assert format in ("parquet", "arrow")
        result.fails(1, "column 'a'", "nests too deeply")
    else:
        assert batchcli("cat", "out").rows == lines.rows


BILLION = ["--epochs", 10**9]


def test_absurd_counts_end_at_once():
    rehearsed = split(ids(10), *BILLION, "-b", 4, "--start-batch", 1, "--dry-run")
    assert "would write 9,999,999,996 rows in 2,999,999,999 batches" in rehearsed.stderr
    assert "planning 2 of the 1,000,000,000 epochs" in rehearsed.stderr
    for more in ([], ["-o", "out"], ["-O", "none.csv"], ["--dry-run"]):
        result = split(ids(10), *BILLION, "--drop-last", *more)
        assert (result.code, result.stdout, "no batches" in result.stderr) == (0, b"", True)
    ranks = ["--world-size", 10**6, "--uneven", "pad", "--memory-limit", "2GB"]
    for more in (
        [*ranks, "-o", "a"],
        [*ranks, "-O", "{rank}.csv"],
        [*BILLION, "-O", "{epoch}.csv"],
        [*BILLION, "-O", "a.csv"],
    ):
        split(ids(10), *more).fails(2, "can't fit in --memory-limit")


def test_many_grouped_folds_are_those_of_the_release():
    rng = np.random.default_rng(0)
    save({"g": rng.integers(0, 900, 4000), "y": rng.integers(0, 3, 4000)})
    options = ["--folds", 200, "--group", "g", "--stratify", "y", "--seed", 0, "--only", "validation"]
    found = [
        batchcli("split", "data.parquet", *options, "--fold", fold).flat("indices")[:4]
        for fold in (0, 77, 199)
    ]
    assert found == [[193, 214, 319, 928], [144, 456, 570, 702], [162, 279, 348, 381]]
