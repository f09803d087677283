"""Races batchcli against its peers, as whole processes, and prints a Markdown table.

This process imports nothing heavy, because a child's peak memory starts from its parent's.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Job:
    name: str
    table: str
    batch_size: int
    to_shards: bool
    peers: tuple[str, ...]


JOBS = [
    Job("numeric CSV → JSON lines, label last", "numeric.csv", 10, False, ("polars", "duckdb")),
    Job("numeric CSV → JSON lines, label first", "label-first.csv", 10, False, ("polars",)),
    Job("numeric CSV → CSV shards", "numeric.csv", 10_000, True, ("shuf + split", "polars")),
    Job("numeric Parquet → Parquet shards", "numeric.parquet", 10_000, True, ("polars", "pandas")),
    Job("mixed CSV → JSON lines", "mixed.csv", 10, False, ("polars",)),
    Job("numeric Parquet → JSON lines", "numeric.parquet", 10, False, ("polars",)),
    Job("1,000 rows → JSON lines", "tiny.csv", 10, False, ("polars",)),
]


def python(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


def command(tool, job, table, output):
    if tool == "batchcli":
        options = ["-o", output] if job.to_shards else ["--label", "label"]
        return python(
            "batchcli", "split", table, "-b", job.batch_size, "--shuffle", "--seed", 0, "-q", *options
        )
    if tool == "shuf + split":
        # `shuf` is quicker on a file than on a pipe, so `head` first moves its stdin past the header.
        script = '{ head -n 1 >/dev/null; shuf; } <"$1" | split -a 6 -d -l "$2" - "$3/batch-"'
        return ["sh", "-c", script, "sh", str(table), str(job.batch_size), str(output)]
    return python("benchmarks.peers", tool, table, job.batch_size, *([output] if job.to_shards else []))


def measure(tool, job, table, scratch, check):
    """Seconds and peak bytes of one run."""
    output = scratch / "output"
    if job.to_shards:
        output.mkdir()
    with open(os.devnull if job.to_shards else output, "wb") as stdout:
        start = time.perf_counter()
        process = subprocess.Popen(command(tool, job, table, output), stdout=stdout, cwd=ROOT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{tool} failed on: {job.name}")
    if check and subprocess.call(python("benchmarks.check", table, output, job.batch_size), cwd=ROOT):
        sys.exit(f"{tool} did not do the whole job: {job.name}")
    shutil.rmtree(output) if job.to_shards else output.unlink()
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def race(job, table, scratch, rounds):
    tools = [it for it in ("batchcli", *job.peers) if it != "shuf + split" or shutil.which("shuf")]
    for tool in tools:
        measure(tool, job, table, scratch, check=True)
    # The tools take turns, so they share the machine's moods. Each turn is two runs, because the first
    # pays for the state in which the previous tool left the memory.
    by_tool = [[] for _ in tools]
    for _ in range(rounds):
        for tool, results in zip(tools, by_tool, strict=True):
            results += (measure(tool, job, table, scratch, check=False) for _ in range(2))
    ours = min(by_tool[0])[0]
    for tool, results in zip(tools, by_tool, strict=True):
        seconds, peak = min(results)[0], max(peak for _, peak in results)
        name, ratio = (job.name, "") if tool == "batchcli" else ("", f"{seconds / ours:.2f}×")
        print(f"| {name} | {tool} | {seconds:.2f} | {peak / 1e6:,.0f} | {ratio} |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument(
        "--rounds", type=int, default=3, help="each tool runs twice a round; its best time counts"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the tables' row counts")
    parser.add_argument("--only", default="", help="run the jobs whose name holds this text, or planning")
    parser.add_argument("--tables", type=Path, help="keep the tables in this folder, for the next run")
    arguments = parser.parse_args()
    # Installed packages have their bytecode cached, so a checkout gets the same.
    subprocess.check_call(python("compileall", "-q", ROOT / "batchcli"))

    print("| job | tool | seconds | peak MB | batchcli is faster by |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        tables = Path(arguments.tables or scratch).resolve() / f"scale-{arguments.scale:g}"
        tables.mkdir(parents=True, exist_ok=True)
        for job in (job for job in JOBS if arguments.only in job.name):
            table = tables / job.table
            if not table.exists():
                subprocess.check_call(python("benchmarks.tables", table, arguments.scale), cwd=ROOT)
            race(job, table, Path(scratch), arguments.rounds)
    if arguments.only in "planning":
        print(flush=True)
        subprocess.check_call(python("benchmarks.planning", arguments.scale), cwd=ROOT)


if __name__ == "__main__":
    main()
