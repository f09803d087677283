"""Whole jobs, beside the peers: the main ones, and variations of their shape."""

import shutil
from dataclasses import dataclass
from statistics import median_low

from benchmarks.running import python, split


@dataclass(frozen=True)
class Job:
    name: str
    table: str
    batch_size: int
    shards: str | None = None  # their format
    peers: tuple[str, ...] = ("polars",)
    files: str | None = None  # the name of plain files, in place of shards
    flags: tuple[str, ...] = ()  # that batchcli gets besides


RACE = [
    Job("numeric CSV → JSON lines", "numeric.csv", 10, peers=("polars", "duckdb")),
    Job("mixed CSV → JSON lines", "mixed.csv", 10),
    Job("numeric Parquet → JSON lines", "numeric.parquet", 10),
    Job("numeric CSV → CSV shards", "numeric.csv", 10_000, "csv", ("shuf + split", "qsv", "polars")),
    Job("numeric Parquet → Parquet shards", "numeric.parquet", 10_000, "parquet", ("polars", "pandas")),
    Job("mixed JSON Lines → JSON lines", "mixed.jsonl", 10),
    Job("mixed JSON Lines → JSON Lines shards", "mixed.jsonl", 10_000, "jsonl", ("shuf + split", "polars")),
    Job(
        "the same, with `--verbatim`",
        "mixed.jsonl",
        10_000,
        "jsonl",
        ("shuf + split",),
        flags=("--verbatim",),
    ),
    Job("lines of text → CSV shards", "prose.txt", 10_000, "csv", ("shuf + split",)),
    Job("numeric CSV → one CSV", "numeric.csv", 0, "csv", ("shuf", "polars"), "whole.csv"),
    Job("numeric CSV → train and test files", "numeric.csv", 0, "csv", files="{split}.csv"),
    Job("1,000 rows → JSON lines", "tiny.csv", 10),
]
VARIATIONS = [
    Job("785 columns", "wide.csv", 10),
    Job("batch size 1", "numeric.csv", 1),
    Job("CSV → Parquet shards", "numeric.csv", 10_000, "parquet"),
    Job("Parquet → one Parquet file", "numeric.parquet", 0, "parquet", files="whole.parquet"),
    Job("20,000 CSV shards of 10 rows", "short.csv", 10, "csv"),
    Job("20,000 Parquet shards of 10 rows", "short.parquet", 10, "parquet"),
    Job("10,000 Parquet files → JSON lines", "parts.parquet", 10),
    Job("10,000 Parquet files → Parquet shards", "parts.parquet", 10_000, "parquet"),
]
HEADING = "| job | tool | seconds | peak MB | batchcli is faster by |\n|---|---|--:|--:|--:|"
# Each is left out where its first word is not installed.
SCRIPTS = {
    # `shuf` is quicker on a file than on a pipe, so `head` first moves its stdin past the header.
    "shuf + split": '{ head -n "$4" >/dev/null; shuf; } <"$1" | split -a 6 -d -l "$2" - "$3/batch-"',
    "shuf": '{ head -n 1; shuf; } <"$1" >"$3/whole.csv"',
    "qsv": 'qsv sort --random --rng faster "$1" | qsv split -q -s "$2" --filename "batch-{}.csv" "$3"',
}


def command(tool, job, table, output):
    if tool == "batchcli" and job.files:
        holdout = ["--splits", "train=.8,test=.2"] if "{split}" in job.files else []
        return split(table, "--shuffle", *holdout, "-O", output / job.files)
    if tool == "batchcli":
        options = ["-o", output, "-f", job.shards] if job.shards else ["--label", "label"]
        return split(table, "-b", job.batch_size, "--shuffle", *options, *job.flags)
    if tool in SCRIPTS:
        header_lines = int(table.suffix == ".csv")
        return ["sh", "-c", SCRIPTS[tool], "sh", table, job.batch_size, output, header_lines]
    return python("benchmarks.peers", tool, table, job.batch_size, job.files or job.shards or "lines", output)


def race(bench, jobs):
    print(HEADING)
    for job in jobs:
        table = bench.table(job.table)
        tools = [
            tool for tool in ("batchcli", *job.peers) if tool not in SCRIPTS or shutil.which(tool.split()[0])
        ]
        commands = [command(tool, job, table, bench.output) for tool in tools]
        for tool_command in commands:
            bench.measure(
                tool_command,
                job.shards,
                check=python("benchmarks.check", table, bench.output, job.batch_size),
            )
        print_runs(job.name, tools, bench.in_turns(commands, job.shards))


def print_runs(job, tools, by_tool):
    ours = median_low(by_tool[0]).seconds
    for tool, runs in zip(tools, by_tool, strict=True):
        seconds, peak = median_low(runs).seconds, max(run.peak for run in runs)
        name, ratio = (job, "") if tool == "batchcli" else ("", f"{seconds / ours:.2f}×")
        print(f"| {name} | {tool} | {seconds:.2f} | {peak / 1e6:,.0f} | {ratio} |", flush=True)
