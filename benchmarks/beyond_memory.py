"""Tables that don't fit --memory-limit: the time beside DuckDB's, and the peak for awkward shapes."""

import sys

from benchmarks.running import python, split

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
    ("`--stream --shuffle`", "numeric.csv", "--stream --shuffle -b 10"),
]


def against_duckdb(bench):
    print(
        f"| CSV, shuffled into shards in {LIMIT_MB} MB | tool | seconds | peak MB | |\n|---|---|--:|--:|---|"
    )
    times = []
    for name in ("numeric.csv", "tenfold.csv"):
        table = bench.table(name)
        size = f"{table.stat().st_size / 1e6:,.0f} MB"
        command = split(table, "--shuffle", "-b", 10_000, "-o", bench.output, *limited(bench))
        check = python("benchmarks.check", table, bench.output, 10_000)
        runs = [bench.measure(command, True, check=None if nth else check) for nth in range(bench.rounds)]
        times.append(min(runs)[0])
        growth = f"{times[-1] / times[0]:.1f}× the time" if times[1:] else ""
        print(f"| {size} | batchcli | {times[-1]:.1f} | {peak_within_limit(runs)} | {growth} |", flush=True)
    peer = python("benchmarks.peers", "duckdb-limited", table, LIMIT_MB, "csv", bench.output)
    seconds, peak = min(
        bench.measure(peer, True, check=None if nth else check) for nth in range(bench.rounds)
    )
    print(
        f"| {size} | duckdb | {seconds:.1f} | {peak / 1e6:.0f} | batchcli is {seconds / times[-1]:.1f}× as fast |"
    )


def shapes(bench):
    print(f"| job in {LIMIT_MB} MB | input MB | seconds | peak MB |\n|---|--:|--:|--:|")
    for name, table, options in SHAPES:
        path, is_piped = bench.table(table), "stdin" in name
        words = [bench.table(it[1:-1]) if it[0] == "{" else it for it in options.split()]
        to_folder = words[-1] == "-o"
        command = split("-" if is_piped else path, *words, *[bench.output] * to_folder, *limited(bench))
        run = bench.measure(command, to_folder, path)
        print(
            f"| {name} | {path.stat().st_size / 1e6:,.0f} | {run[0]:.1f} | {peak_within_limit([run])} |",
            flush=True,
        )


def limited(bench):
    return "--memory-limit", f"{LIMIT_MB}MB", "--temp-dir", bench.scratch


def peak_within_limit(runs):
    peak = max(peak for _, peak in runs) / 1e6
    if peak > LIMIT_MB:
        sys.exit(f"batchcli took {peak:.0f} MB, over its limit")
    return f"{peak:.0f}"
