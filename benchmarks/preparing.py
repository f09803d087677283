"""Preparing a training set, beside the library that does each step."""

from typing import NamedTuple

from benchmarks.preparing_peers import HORIZON, PACK, WEIGHTS, WINDOW
from benchmarks.race import HEADING, print_runs
from benchmarks.running import python, split


class Job(NamedTuple):
    name: str
    peer: str
    script: str
    tables: str
    options: str
    output: str


# fmt: off
JOBS = [
    Job("pack, Parquet → Parquet", "TRL", "pack", "tokens.parquet",
        f"--length input_ids --max-tokens {PACK} --sampler packed --concat --shuffle", "packs.parquet"),
    Job("mix three JSON Lines files", "Hugging Face", "mix", "web.jsonl code.jsonl chat.jsonl",
        f"--mix {','.join(map(str, WEIGHTS))} --shuffle", "mix.jsonl"),
    Job("fill, scale and one-hot, CSV → npz", "scikit-learn", "fit", "census.csv",
        "-l label --fill median --scale standard --categories onehot", "features.npz"),
    Job("dedupe and shuffle a CSV", "polars", "dedupe", "repeating.csv", "--dedupe --shuffle", "unique.csv"),
    Job("windows of 1,000 series, CSV → npz", "pandas", "windows", "series.csv",
        f"--time day --series shop -l sold --window {WINDOW} --horizon {HORIZON}", "windows.npz"),
    Job("a holdout of sparse LIBSVM", "scikit-learn", "sparse", "sparse.svm", "--splits .8,.2", "{split}.svm"),
    Job("codes for a million users, CSV → npz", "scikit-learn", "codes", "users.csv", "--categories user=codes",
        "codes.npz"),
]
# fmt: on


def race(bench, only):
    print(HEADING)
    for job in (job for job in JOBS if only in job.name):
        tables, output = list(map(bench.table, job.tables.split())), bench.output / job.output
        script, check = (
            python("benchmarks.preparing_peers", job.script + suffix, output, *tables)
            for suffix in ("", "_is_right")
        )
        commands = [split(*tables, *job.options.split(), "-O", output), script]
        for command in commands:
            bench.measure(command, True, check=check)
        print_runs(job.name, ["batchcli", job.peer], bench.in_turns(commands, True))
