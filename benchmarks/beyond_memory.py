"""Tables that don't fit --memory-limit: the time beside DuckDB's, and the peak for awkward shapes."""

import shutil
import subprocess
import sys
from statistics import median_low

from benchmarks.running import ROOT, python, split

LIMIT_MB = 512
SHAPES = [
    ("to JSON lines", "numeric.csv", "--shuffle -b 10 -l label --orient records"),
    ("unshuffled", "numeric.csv", "-b 10000 -o"),
    ("to Parquet, with 64 threads asked for", "numeric.csv", "--shuffle -b 10000 -f parquet -j 64 -o"),
    ("mixed, from gzip on stdin", "mixed.csv.gz", "--shuffle -b 10000 -o"),
    ("mixed JSON Lines", "mixed.jsonl", "--shuffle -b 10000 -o"),
    (
        "balanced, with a holdout and ranks",
        "mixed.csv",
        "-l label --sampler balanced --splits a=.8,b=.2 --world-size 4 -b 5000 -o",
    ),
    (
        "a labels file as large as the features",
        "numeric.csv",
        "--shuffle -b 10 --features id --labels-file {long-labels.csv}",
    ),
    ("785 columns, to npz", "wide.csv", "--shuffle -b 1000 -f npz -o"),
    ("rows of 2 MB", "long-rows.csv", "--shuffle -b 4"),
    ("skewed rows, sorted by length", "skewed.csv", "--shuffle --length text -b 32 -o"),
    ("Parquet in one row group", "one-group.parquet", "--shuffle -b 10000 -o"),
    ("Parquet whose last rows are 1,000 times longer", "skewed.parquet", "--shuffle -b 32"),
    ("to one CSV file", "tenfold.csv", "--shuffle -O whole.csv"),
    ("to one Parquet file", "tenfold.csv", "--shuffle -O whole.parquet"),
    ("to 10,000 partitions", "partitioned.csv", "--shuffle --partition-by part -o"),
    ("`--stream --shuffle`", "numeric.csv", "--stream --shuffle -b 10"),
]


def against_duckdb(bench):
    print(f"| CSV, shuffled into shards in {LIMIT_MB} MB | tool | seconds | of processor | peak MB | |")
    print("|---|---|--:|--:|--:|---|")

    def runs_of(command, table):
        check = python("benchmarks.check", table, bench.output, 10_000)
        return [bench.measure(command, True, check=None if nth else check) for nth in range(bench.rounds)]

    def show(table, tool, run, peak, remark):
        size = f"{table.stat().st_size / 1e6:,.0f} MB"
        print(
            f"| {size} | {tool} | {run.seconds:.1f} | {run.processor_seconds:.1f} | {peak} | {remark} |",
            flush=True,
        )

    medians = []
    for table in map(bench.table, ("numeric.csv", "tenfold.csv")):
        runs = runs_of(split(table, "--shuffle", "-b", 10_000, "-o", bench.output, *limited(bench)), table)
        medians.append(median_low(runs))
        growth = f"{medians[-1].processor_seconds / medians[0].processor_seconds:.1f}× the processor time"
        show(table, "batchcli", medians[-1], peak_within_limit(runs), growth if medians[1:] else "")
    peer = median_low(
        runs_of(python("benchmarks.peers", "duckdb-limited", table, LIMIT_MB, "csv", bench.output), table)
    )
    ratio = peer.seconds / medians[-1].seconds
    show(table, "duckdb", peer, f"{peer.peak / 1e6:.0f}", f"batchcli is {ratio:.1f}× as fast")


def shapes(bench, only):
    print(f"| job in {LIMIT_MB} MB | input MB | seconds | peak MB |\n|---|--:|--:|--:|")
    for name, table, options in (shape for shape in SHAPES if only in shape[0]):
        path, is_piped = bench.table(table), "stdin" in name
        words = [bench.table(word[1:-1]) if word[0] == "{" else word for word in options.split()]
        if "-o" in words:
            words.append(bench.output)
        elif "-O" in words:
            words[-1] = bench.output / words[-1]
        command = split("-" if is_piped else path, *words, *limited(bench))
        run = bench.measure(command, "-o" in words or "-O" in words, path)
        print(
            f"| {name} | {path.stat().st_size / 1e6:,.0f} | {run.seconds:.1f} | {peak_within_limit([run])} |",
            flush=True,
        )


def other_commands(bench):
    """Measure `verify` on a shard larger than the limit, `run --attach` on long results, and `split` on many files."""
    table = bench.table("numeric.csv")
    folder = bench.scratch / "one-shard"
    subprocess.check_call(split(table, "--num-batches", 1, "-o", folder), cwd=ROOT)
    embed = ["--", "awk", 'BEGIN { for (i = 0; i < 383; i++) v = v rand() "," } { print "[" v "0.5]" }']
    attach = ["run", table, "-b", 500, "--max-batches", max(1, int(40 * bench.scale)), "--attach"]
    split_parts = ["split", bench.table("parts.parquet"), "--shuffle", "-b", 1000]
    jobs = [
        ("`verify` of one CSV shard", 300, ["verify", folder], []),
        ("`verify --source` of it", 300, ["verify", folder, "--source"], []),
        (
            "`run --attach` of vectors, to Parquet shards",
            300,
            [*attach, "-f", "parquet", "-o", bench.output],
            embed,
        ),
        ("the same, to one Parquet file", 512, [*attach, "-O", bench.output / "all.parquet"], embed),
        ("`split` of 10,000 Parquet files", 200, [*split_parts, "-o", bench.output], []),
    ]
    print("| job | limit MB | seconds | peak MB |\n|---|--:|--:|--:|")
    for name, limit_mb, arguments, command in jobs:
        run = bench.measure(python("batchcli", *arguments, "-q", *limited(bench, limit_mb), *command), True)
        print(
            f"| {name} | {limit_mb} | {run.seconds:.1f} | {peak_within_limit([run], limit_mb)} |", flush=True
        )
    shutil.rmtree(folder)


def limited(bench, limit_mb=LIMIT_MB):
    return "--memory-limit", f"{limit_mb}MB", "--temp-dir", bench.scratch


def peak_within_limit(runs, limit_mb=LIMIT_MB):
    peak = max(run.peak for run in runs) / 1e6
    if peak > limit_mb:
        sys.exit(f"batchcli took {peak:.0f} MB, over its limit")
    return f"{peak:.0f}"
