"""Measures batchcli beside its peers, and prints Markdown tables."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks import beyond_memory, cliffs, commands, images, large_dataset, leaks, preparing, race, tokens
from benchmarks.running import ROOT, Bench, python

PARTS = (
    "race",
    "variations",
    "cliffs",
    "preparing",
    "tokens",
    "images",
    "leaks",
    "run",
    "files",
    "spill",
    "shapes",
    "limits",
    "planning",
    "loader",
    "windows",
    "dataset",
)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument(
        "--rounds", type=int, default=3, help="each tool runs twice in a round, and the median counts"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the tables' row counts")
    parser.add_argument(
        "--only", default="", help="of the first four parts and shapes, the jobs whose name holds this text"
    )
    parser.add_argument("--tables", type=Path, help="keep the tables in this folder, for the next run")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    # Each tool's first run must cache its bytecode, or the later ones would time Python's compiler.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    with tempfile.TemporaryDirectory() as scratch:
        tables = Path(arguments.tables or scratch).resolve() / f"scale-{arguments.scale:g}"
        tables.mkdir(parents=True, exist_ok=True)
        bench = Bench(tables, Path(scratch), arguments.scale, arguments.rounds)
        for part in arguments.parts or PARTS:
            if part in ("race", "variations"):
                jobs = race.RACE if part == "race" else race.VARIATIONS
                race.race(bench, [job for job in jobs if arguments.only in job.name])
            elif part == "cliffs":
                cliffs.cliffs(bench, arguments.only)
            elif part == "preparing":
                preparing.race(bench, arguments.only)
            elif part == "tokens":
                tokens.race(bench)
            elif part == "images":
                images.race(bench)
            elif part == "leaks":
                leaks.race(bench)
            elif part == "run":
                commands.race(bench)
            elif part == "dataset":
                large_dataset.race(bench)
            elif part == "files":
                cliffs.small_files(bench)
            elif part == "spill":
                beyond_memory.against_duckdb(bench)
            elif part == "shapes":
                beyond_memory.shapes(bench, arguments.only)
            elif part == "limits":
                beyond_memory.other_commands(bench)
            else:
                subprocess.check_call(python(f"benchmarks.{part}", arguments.scale), cwd=ROOT)
            print(flush=True)


if __name__ == "__main__":
    main()
