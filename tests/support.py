"""Runs the command, in this process or as a process of its own, and reads what it wrote."""

import io
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from batchcli.cli.main import run as run_command

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_data"
COMMAND = [sys.executable, "-m", "batchcli"]


def refuse_constant(word):
    raise AssertionError(f"{word} is not JSON")


def strict_json(line, **hooks):
    return json.loads(line, parse_constant=refuse_constant, **hooks)


@dataclass
class Result:
    code: int
    stdout: bytes
    stderr: str

    @property
    def batches(self):
        assert self.code == 0, self.stderr
        return [strict_json(line) for line in self.stdout.decode().splitlines()]

    def each(self, key):
        return [batch[key] for batch in self.batches]

    def flat(self, key):
        return [value for values in self.each(key) for value in values]

    @property
    def rows(self):
        return self.flat("features")

    @property
    def columns(self):
        return self.batches[0]["columns"]

    def fails(self, code, *phrases):
        """Asserts a clean failure: the exit code, nothing on stdout, and a short error with these phrases."""
        assert (self.code, self.stdout) == (code, b""), self.stderr
        error = self.stderr[self.stderr.index("batchcli: error: ") :]
        assert len(error.splitlines()) <= 2
        for phrase in phrases:
            assert phrase in error


def batchcli(*arguments, stdin=b""):
    stdout, stderr = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with mock.patch.multiple(sys, stdin=io.TextIOWrapper(io.BytesIO(stdin)), stdout=stdout, stderr=stderr):
        code = run_command(list(map(str, arguments)))
    stdout.flush()
    return Result(code, stdout.buffer.getvalue(), stderr.getvalue())


def process(*arguments, **settings):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, timeout=120, **settings)
    return Result(done.returncode, done.stdout, done.stderr.decode())


def save(content, name=None):
    """Writes text, bytes, or columns (as Parquet) to a file, and returns its name."""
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
    return batchcli("split", save(content, name), *arguments)


def ids(count):
    return "id\n" + "".join(f"{row}\n" for row in range(count))


def column(cells, *arguments):
    """What a CSV column of these cells is read as."""
    result = split("v,k\n" + "".join(f"{cell},k\n" for cell in cells), "--features", "v", *arguments)
    return [value for (value,) in result.rows]


def shards(content, *arguments, name=None):
    """Splits into a fresh `out`, and returns its shards' paths."""
    shutil.rmtree("out", ignore_errors=True)
    result = split(content, "-o", "out", *arguments, name=name)
    assert result.code == 0, result.stderr
    return sorted(Path("out").rglob("batch-*"))


def manifest(folder="out"):
    return json.loads(Path(folder, ".manifest.json").read_bytes())


def snapshot(folder="."):
    """Every file's bytes and every folder, hidden ones too."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def same(found, wanted):
    """Equal, and of the same types: 1, 1.0 and True all differ."""
    return repr(found) == repr(wanted)


@contextmanager
def tuned(chunk_bytes=None, block_bytes=None, fast_path=True, spill_bytes=None):
    """Changes the sizes and paths that must never show in the output."""
    settings = {}
    if chunk_bytes:
        settings |= {"core.chunk.CHUNK_BYTES": chunk_bytes, "core.chunk.CHUNK_BYTES_PER_COLUMN": 0}
    if block_bytes:
        settings |= {"gather.blocks.BLOCK_BYTES": block_bytes, "gather.blocks._BLOCK_BYTES_PER_COLUMN": 0}
    if spill_bytes:
        settings |= {"core.budget.KEPT_SHARE": 0, "read.locator.PIPE_BYTES_IN_MEMORY": 0}
        settings |= {f"gather.{it}": spill_bytes for it in ("spill_sizes.PIECE_BYTES", "in_order.STEP_BYTES")}
        settings |= {"gather.spill_sizes.LEAST_FRAME_BYTES": spill_bytes // 8}
    if not fast_path:
        settings |= {"formats.fast.plain_lines.MOST_COLUMNS": 0, "formats.json.reader.HEAD_RECORDS": 0}
        settings |= {
            "formats.text.row_text.LEAST_ROWS_FOR_SHORTCUTS": 10**9,
            "formats.text.records.LEAST_QUOTES_TO_COUNT": 10**9,
        }
    with ExitStack() as patches:
        for name, value in settings.items():
            patches.enter_context(mock.patch(f"batchcli.{name}", value))
        yield


def start(*arguments, **settings):
    # A test run in the background would hand down an ignored SIGINT.
    return Popen(
        [*COMMAND, "split", *map(str, arguments)],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **{"stderr": PIPE, **settings},
    )


def wait_for(pattern):
    deadline = time.monotonic() + 30
    while not any(Path().glob(pattern)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
