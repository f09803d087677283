"""Gives the kernel and the general path the same inputs, and demands the same bytes or the same error.

    python -m tests.kernel.fuzz --seed 1 --cases 20000

It builds the kernel with AddressSanitizer and UBSan, and runs under them. That needs gcc, on Linux.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from random import Random
from unittest import mock

from batchcli.cli.main import run
from batchcli.core.tuning import Tuning
from batchcli.kernel import build, library
from tests.kernel.inputs import case

SANITIZERS = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def _command(arguments, tuning):
    """Run a command in this process, and return its exit code, its stdout and the sorted lines of its stderr."""
    stdout, stderr = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with mock.patch.multiple(sys, stdout=stdout, stderr=stderr):
        code = run(arguments, tuning)
    stdout.flush()
    return code, stdout.buffer.getvalue(), sorted(stderr.getvalue().splitlines())


def _outcome(name, options, tuning):
    """Return all that splitting a file prints and writes, and what `cat` then prints of its shards."""
    shutil.rmtree("out", ignore_errors=True)
    Path("rejected").unlink(missing_ok=True)
    found = {"split": _command(["split", name, *options], tuning)}
    if Path("out").exists():
        found["cat"] = _command(["cat", "out"], tuning)
    return found | {
        str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != name
    }


def compare(seed, cases):
    """Run the numbered cases on both paths, and raise on the first difference. Return how many cases succeeded."""
    finished = 0
    for number in cases:
        random = Random(f"{seed} {number}")
        name, data, options = case(random)
        chunk_bytes = max(len(data) // random.choice([1, 3, 8]), 60)
        tuning = Tuning(
            chunk_bytes=chunk_bytes, chunk_bytes_per_column=0, kept_share=random.choice([0.4, 0.4, 0])
        )
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            Path(name).write_bytes(data)
            try:
                fast, general = (
                    _outcome(name, options, replace(tuning, fast_paths=is_fast)) for is_fast in (True, False)
                )
                for key in fast | general:
                    assert fast.get(key) == general.get(key), _difference(
                        key, fast.get(key), general.get(key)
                    )
            except Exception as error:
                error.add_note(f"--seed {seed} --first {number} --cases 1: split {name} {options}")
                raise
        finished += fast["split"][0] == 0
    return finished


def _difference(what, *outcomes):
    """Show the two outcomes from a little before the place where they first differ."""
    fast, general = texts = list(map(repr, outcomes))
    start = max(next(at for at, (a, b) in enumerate(zip_longest(*texts)) if a != b) - 100, 0)
    return f"{what} differs\nkernel:  {fast[start : start + 300]}\ngeneral: {general[start : start + 300]}"


def _under_sanitizers(arguments, is_portable):
    """Build the kernel with the sanitizers, run this program again with that build, and return its exit code."""
    # Arrow throws exceptions, which AddressSanitizer can follow only if it finds the C++ library at its start.
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={runtime}"], text=True).strip()
        for runtime in ("libasan.so", "libstdc++.so.6")
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "library.so")
        build.compile_to(path, ["gcc"], [*SANITIZERS, *(["-DPORTABLE"] if is_portable else [])])
        settings = {
            library.VARIABLE: path,
            "LD_PRELOAD": " ".join(runtimes),
            "ASAN_OPTIONS": "detect_leaks=0",
            # So that each buffer has its own guards.
            "ARROW_DEFAULT_MEMORY_POOL": "system",
        }
        return subprocess.call(
            [sys.executable, "-m", __spec__.name, *arguments, "--as-built"], env=os.environ | settings
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument(
        "--portable", action="store_true", help="build without this processor's vector instructions"
    )
    parser.add_argument(
        "--as-built", action="store_true", help="use the installed kernel, without sanitizers"
    )
    given = parser.parse_args()
    if not given.as_built:
        sys.exit(_under_sanitizers(sys.argv[1:], given.portable))
    if not library.is_available():
        sys.exit("there is no kernel to compare")
    finished = compare(given.seed, range(given.first, given.first + given.cases))
    print(
        f"{library.instructions()}: no difference in {given.cases} cases, of which {finished} ended without an error"
    )


if __name__ == "__main__":
    main()
