"""`run`, beside the tools that start a command for each piece of a file."""

import shutil
import sys

from benchmarks.race import HEADING, print_runs
from benchmarks.running import python

BATCHES, ROWS = 2000, 100
# Each gets the table, the output's folder, the rows in a batch, and a folder with a file for each batch.
SCRIPTS = {
    "batchcli": 'exec "$0" -m batchcli run "$1" -b "$3" -q --journal "$2/journal" -- cat',
    "parallel": 'exec parallel --will-cite --pipe -N "$3" --keep-order --joblog "$2/log" cat <"$1"',
    # It cuts nothing, keeps no order and remembers nothing. The pipe keeps its commands from overwriting each other.
    "xargs": 'cd "$4" && ls | xargs -P "$(getconf _NPROCESSORS_ONLN)" -n 1 cat | cat',
}


def race(bench):
    batches = max(10, int(BATCHES * bench.scale))
    table, pieces = bench.scratch / "rows.jsonl", bench.scratch / "pieces"
    lines = [f'{{"id":{number},"text":"row number {number}"}}\n' for number in range(batches * ROWS)]
    table.write_text("".join(lines))
    pieces.mkdir()
    for at in range(batches):
        (pieces / f"{at:06d}").write_text("".join(lines[at * ROWS : (at + 1) * ROWS]))
    tools = [tool for tool in SCRIPTS if tool == "batchcli" or shutil.which(tool)]
    commands = [
        ["sh", "-c", f'{SCRIPTS[tool]} >>"$2/out"', sys.executable, table, bench.output, ROWS, pieces]
        for tool in tools
    ]
    for tool, command in zip(tools, commands, strict=True):
        bench.measure(command, True, check=python("benchmarks.commands", table, bench.output / "out", tool))
    print(HEADING)
    print_runs(f"{batches:,} batches through cat", tools, bench.in_turns(commands, True))


if __name__ == "__main__":
    order = sorted if sys.argv[3] == "xargs" else list
    with open(sys.argv[1]) as wanted, open(sys.argv[2]) as found:
        sys.exit(order(wanted) != order(found))
