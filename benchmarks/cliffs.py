"""What an option, or another way to save the table, costs beside the plain job. And what a file costs."""

from statistics import median_low

from benchmarks.running import split

# The first is the plain job.
CLIFFS = [
    ("plain", "numeric.csv", ""),
    ("`--orient records`", "numeric.csv", "--orient records"),
    ("`--orient columns`", "numeric.csv", "--orient columns"),
    ("`--types`", "numeric.csv", "--types id=str,x0=float,label=float"),
    ("`--na-values`", "numeric.csv", "--na-values ?,-999"),
    ("`--trim`", "numeric.csv", "--trim"),
    ("half the columns, reordered", "numeric.csv", "--features x14,x12,x10,x8,x6,x4,x2,x0"),
    ("label first", "label-first.csv", ""),
    ("every cell quoted", "quoted.csv", ""),
    ("CRLF", "crlf.csv", ""),
    ("semicolons", "semicolons.csv", ""),
    ("floats at full precision", "precise.csv", ""),
    ("floats in exponent form", "exponents.csv", ""),
]
FILES = 10_000


def cliffs(bench, only):
    print("| job | seconds | MB written | cost beside the plain job |\n|---|--:|--:|--:|")
    jobs = [cliff for cliff in CLIFFS if cliff is CLIFFS[0] or only in cliff[0]]
    commands = [
        split(bench.table(table), "-b", 10, "--shuffle", "-l", "label", *options.split())
        for _, table, options in jobs
    ]
    runs = bench.in_turns(commands, to_folder=False)
    plain = median_low(runs[0])
    for (name, _, _), run in zip(jobs, map(median_low, runs), strict=True):
        # A job that writes more may take longer in proportion, but one that writes less need not be quicker.
        cost = run.seconds / plain.seconds / max(1, run.written / plain.written)
        print(f"| {name} | {run.seconds:.2f} | {run.written / 1e6:,.0f} | {cost:.2f}× |", flush=True)


def small_files(bench):
    print("| files of 10 rows | seconds | ms a file | peak MB |\n|---|--:|--:|--:|")
    header, *rows = bench.table("short.csv").read_text().splitlines(keepends=True)
    count, folder = min(FILES, len(rows) // 10), bench.scratch / "files"
    folder.mkdir()
    for nth in range(count):
        (folder / f"{nth:05d}.csv").write_text(header + "".join(rows[10 * nth : 10 * nth + 10]))
    (runs,) = bench.in_turns([split(folder, "-b", 10, "--shuffle", "-l", "label")], to_folder=False)
    run = median_low(runs)
    print(f"| {count:,} CSV | {run.seconds:.2f} | {1000 * run.seconds / count:.2f} | {run.peak / 1e6:.0f} |")
