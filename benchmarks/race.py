"""Whole jobs, beside the peers: the six of the race, and the variations in which a cliff could hide."""

import shutil
from dataclasses import dataclass

from benchmarks.running import python, split


@dataclass(frozen=True)
class Job:
    name: str
    table: str
    batch_size: int
    shards: str | None = None  # their format
    peers: tuple[str, ...] = ("polars",)
    orient: str = "values"


RACE = [
    Job("numeric CSV → JSON lines", "numeric.csv", 10, peers=("polars", "duckdb")),
    Job("mixed CSV → JSON lines", "mixed.csv", 10),
    Job("numeric Parquet → JSON lines", "numeric.parquet", 10),
    Job("numeric CSV → CSV shards", "numeric.csv", 10_000, "csv", ("shuf + split", "polars")),
    Job("numeric Parquet → Parquet shards", "numeric.parquet", 10_000, "parquet", ("polars", "pandas")),
    Job("1,000 rows → JSON lines", "tiny.csv", 10),
]
CLIFFS = [
    Job("label first", "label-first.csv", 10),
    Job("floats at full precision", "precise.csv", 10),
    Job("floats in exponent form", "exponents.csv", 10),
    Job("CRLF", "crlf.csv", 10),
    Job("every cell quoted", "quoted.csv", 10),
    Job("785 columns", "wide.csv", 10),
    Job("`--orient records`", "numeric.csv", 10, orient="records"),
    Job("batch size 1", "numeric.csv", 1),
    Job("CSV → Parquet shards", "numeric.csv", 10_000, "parquet"),
    Job("20,000 CSV shards of 10 rows", "short.csv", 10, "csv"),
    Job("20,000 Parquet shards of 10 rows", "short.parquet", 10, "parquet"),
]


def command(tool, job, table, output):
    if tool == "batchcli":
        options = (
            ["-o", output, "-f", job.shards] if job.shards else ["--label", "label", "--orient", job.orient]
        )
        return split(table, "-b", job.batch_size, "--shuffle", *options)
    if tool == "shuf + split":
        # `shuf` is quicker on a file than on a pipe, so `head` first moves its stdin past the header.
        script = '{ head -n 1 >/dev/null; shuf; } <"$1" | split -a 6 -d -l "$2" - "$3/batch-"'
        return ["sh", "-c", script, "sh", table, job.batch_size, output]
    return python("benchmarks.peers", tool, table, job.batch_size, job.shards or job.orient, output)


def race(bench, jobs):
    print("| job | tool | seconds | peak MB | batchcli is faster by |\n|---|---|--:|--:|--:|")
    for job in jobs:
        table = bench.table(job.table)
        tools = [it for it in ("batchcli", *job.peers) if it != "shuf + split" or shutil.which("shuf")]
        commands = [command(tool, job, table, bench.output) for tool in tools]
        for it in commands:
            bench.measure(
                it, job.shards, check=python("benchmarks.check", table, bench.output, job.batch_size)
            )
        # The tools take turns, so they share the machine's moods. Each turn is two runs, because the first
        # pays for the state in which the previous tool left the memory.
        by_tool = [[] for _ in tools]
        for _ in range(bench.rounds):
            for it, results in zip(commands, by_tool, strict=True):
                results += (bench.measure(it, job.shards) for _ in range(2))
        ours = min(by_tool[0])[0]
        for tool, results in zip(tools, by_tool, strict=True):
            seconds, peak = min(results)[0], max(peak for _, peak in results)
            name, ratio = (job.name, "") if tool == "batchcli" else ("", f"{seconds / ours:.2f}×")
            print(f"| {name} | {tool} | {seconds:.2f} | {peak / 1e6:,.0f} | {ratio} |", flush=True)
