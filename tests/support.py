"""Runs the command, in this process or as a process of its own, and reads what it wrote."""

import io
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE, Popen
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from batchcli.cli.main import run as run_command
from batchcli.core.tuning import Tuning

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_data"
COMMAND = [sys.executable, "-m", "batchcli"]
TUNINGS = [Tuning()]
TEXT_CODECS = ["none", "gzip", "zstd", "bz2", "xz"]
# The codecs of each format of shards.
CODECS = {
    "csv": TEXT_CODECS,
    "tsv": TEXT_CODECS,
    "parquet": ["snappy", "none", "gzip", "zstd", "lz4", "brotli"],
    "jsonl": TEXT_CODECS,
    "arrow": ["none", "zstd", "lz4"],
    "npz": ["none", "deflate"],
}


def refuse_constant(word):
    raise AssertionError(f"{word} is not JSON")


def strict_json(line, **hooks):
    return json.loads(line, parse_constant=refuse_constant, **hooks)


@dataclass
class Result:
    """What a command returned and printed. The properties read its stdout as JSON batches."""

    code: int
    stdout: bytes
    stderr: str

    @property
    def batches(self):
        assert self.code == 0, self.stderr
        return [strict_json(line) for line in self.stdout.decode().splitlines()]

    def each(self, key):
        """Return one key's value for each batch."""
        return [batch[key] for batch in self.batches]

    def flat(self, key):
        """Return the items of one key's lists, over all batches."""
        return [value for values in self.each(key) for value in values]

    @property
    def rows(self):
        return self.flat("features")

    @property
    def columns(self):
        return self.batches[0]["columns"]

    def fails(self, code, *phrases):
        """Assert a clean failure: the exit code, nothing on stdout, and a short error with these phrases."""
        assert (self.code, self.stdout) == (code, b""), self.stderr
        error = self.stderr[self.stderr.index("batchcli: error: ") :]
        assert len(error.splitlines()) <= 2
        for phrase in phrases:
            assert phrase in error


def batchcli(*arguments, stdin=b""):
    """Run the command in this process."""
    stdin = io.TextIOWrapper(io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin)
    stdout, stderr = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with mock.patch.multiple(sys, stdin=stdin, stdout=stdout, stderr=stderr):
        code = run_command(list(map(str, arguments)), TUNINGS[-1])
    stdout.flush()
    return Result(code, stdout.buffer.getvalue(), stderr.getvalue())


def process(*arguments, **settings):
    """Run the command as a process of its own."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, timeout=120, **settings)
    return Result(done.returncode, done.stdout, done.stderr.decode())


def save(content, name=None):
    """Write text, bytes, or columns (as Parquet) to a file, and return its name."""
    if isinstance(content, str | bytes):
        name = name or "data.csv"
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    else:
        name = name or "data.parquet"
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(content), name)
    return name


def split(content, *arguments, name=None):
    """Save the content, and run `split` on it."""
    return batchcli("split", save(content, name), *arguments)


def ids(count):
    """Return a CSV whose one column numbers its rows."""
    return "id\n" + "".join(f"{row}\n" for row in range(count))


def column(cells, *arguments):
    """Return the values that a CSV column of these cells is read as."""
    result = split("v,k\n" + "".join(f"{cell},k\n" for cell in cells), "--features", "v", *arguments)
    return [value for (value,) in result.rows]


def shards(content, *arguments, name=None):
    """Split the content into a fresh folder `out`, and return the shards' paths."""
    shutil.rmtree("out", ignore_errors=True)
    result = split(content, "-o", "out", *arguments, name=name)
    assert result.code == 0, result.stderr
    return sorted(Path("out").rglob("batch-*"))


def manifest(folder="out"):
    return json.loads(Path(folder, ".manifest.json").read_bytes())


def snapshot(folder="."):
    """Return every file's bytes, and None for every folder, by relative path. Hidden ones are included."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def same(found, wanted):
    """Whether two values are equal and of the same types, so that 1, 1.0 and True all differ."""
    return repr(found) == repr(wanted)


@contextmanager
def tuned(chunk_bytes=None, block_bytes=None, spill_bytes=None, **fields):
    """Make `batchcli` run with these fields of its `Tuning` changed, during the block."""
    if chunk_bytes:
        fields |= {"chunk_bytes": chunk_bytes, "chunk_bytes_per_column": 0}
    if block_bytes:
        fields |= {"block_bytes": block_bytes, "block_bytes_per_column": 0}
    if spill_bytes:
        fields |= {"kept_share": 0, "copied_bytes": 0, "least_frame_bytes": spill_bytes // 8}
        fields |= {"spill_bytes": spill_bytes, "in_order_bytes": spill_bytes}
    TUNINGS.append(replace(TUNINGS[-1], **fields))
    try:
        yield TUNINGS[-1]
    finally:
        TUNINGS.pop()


class Trickle(io.RawIOBase):
    """A pipe that these blocks arrive through, one at a time."""

    def __init__(self, blocks):
        self.blocks = iter(blocks)

    def read1(self, size):
        return next(self.blocks, b"")


def start(*arguments, command="split", **settings):
    """Start the command as a process, and return without waiting for it."""
    # A test run in the background would hand down an ignored SIGINT.
    return Popen(
        [*COMMAND, command, *map(str, arguments)],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **{"stderr": PIPE, **settings},
    )


def wait_for(pattern):
    """Wait until a file matches this glob."""
    deadline = time.monotonic() + 30
    while not any(Path().glob(pattern)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
