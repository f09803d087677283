"""Runs a tool as a whole process.

This imports nothing heavy, because a child's peak memory starts from its parent's.
"""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Run(NamedTuple):
    seconds: float
    processor_seconds: float
    peak: int
    written: int  # to stdout


@dataclass(frozen=True)
class Bench:
    tables: Path
    scratch: Path
    scale: float
    rounds: int

    def table(self, name):
        if not (self.tables / name).exists():
            subprocess.check_call(python("benchmarks.tables", self.tables / name, self.scale), cwd=ROOT)
        return self.tables / name

    @property
    def output(self):
        return self.scratch / "output"

    def measure(self, command, to_folder, stdin=os.devnull, check=None):
        """One run, whose output is then checked and removed."""
        if to_folder:
            self.output.mkdir()
        with open(os.devnull if to_folder else self.output, "wb") as stdout, open(stdin, "rb") as source:
            start = time.perf_counter()
            process = subprocess.Popen(list(map(str, command)), stdin=source, stdout=stdout, cwd=ROOT)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode or (check and subprocess.call(check, cwd=ROOT)):
            sys.exit(f"this failed, or did not do the whole job: {' '.join(map(str, command))}")
        written = 0 if to_folder else self.output.stat().st_size
        shutil.rmtree(self.output) if to_folder else self.output.unlink()
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Run(seconds, usage.ru_utime + usage.ru_stime, peak, written)

    def in_turns(self, commands, to_folder):
        """Each command's runs. They take turns, so they share the machine's moods.

        A turn is two runs, because the first pays for the state in which the previous command left the memory.
        """
        runs = [[] for _ in commands]
        for _ in range(self.rounds):
            for command, own in zip(commands, runs, strict=True):
                own += (self.measure(command, to_folder) for _ in range(2))
        return runs


def python(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


def split(table, *options):
    return python("batchcli", "split", table, "--seed", 0, "-q", *options)
