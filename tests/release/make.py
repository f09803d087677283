"""Records what a release writes, in a folder named after it. Run it once, with that release installed.

Before that, write the new folder's program.py, its inputs/ and three lists of `split` commands, one to a line:
folders.txt for shard folders, manifests.txt for runs with --manifest, and corrected.txt for shard folders whose rows
or values the next release corrects. A file inputs/guessed-encoding.csv, which is not UTF-8, gets a shard folder of
that name. An earlier release's folder never changes.
"""

import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import batchcli

HERE = Path(__file__).resolve().parent


def calls(release, listing="folders.txt"):
    """Return the arguments of each `split` command in one of a release's lists, by the name of its output."""
    path = release / listing
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {name: arguments for name, *arguments in map(shlex.split, lines)}


def fitted_runs(release):
    """Return the manifest and the input of each run of a release that fitted figures."""
    runs = {}
    for name, arguments in calls(release).items():
        if "--scale" in arguments:
            runs[name] = (release / "shards" / name, arguments[0])
    for name, arguments in calls(release, "manifests.txt").items():
        if "--scale" in arguments:
            runs[name] = (release / "manifests" / name / "manifest.json", arguments[0])
    return runs


def flags(help_text):
    return re.findall(r"(?:^  |(?<=^  -\w, )| / )(--?[\w-]+)", help_text, re.MULTILINE)


def parameters(name):
    """Return the parameters that a call can name, each with its default. Those after "*" are keywords only."""
    found = []
    for parameter in inspect.signature(getattr(batchcli, name)).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found.append(
                parameter.name
                if parameter.default is parameter.empty
                else f"{parameter.name}={parameter.default!r}"
            )
    return found


def record(release, scratch):
    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=scratch)

    def run_batchcli(*arguments):
        return python("-m", "batchcli", *arguments)

    assert release.name.startswith(run_batchcli("--version").decode().split()[1])
    shutil.copytree(HERE.parent.parent / "sample_data", scratch / "sample_data")
    shutil.copytree(release / "inputs", scratch / "inputs")
    for name in ("shards", "corrected", "lines", "manifests", "predictions"):
        (release / name).mkdir()

    for listing, parent in (("folders.txt", "shards"), ("corrected.txt", "corrected")):
        for name, arguments in calls(release, listing).items():
            folder = release / parent / name
            run_batchcli("split", *arguments, "-o", folder, "-q")
            (release / "lines" / f"{name}.jsonl").write_bytes(run_batchcli("cat", folder))

    if (release / "inputs" / "guessed-encoding.csv").exists():
        run_batchcli("split", "inputs/guessed-encoding.csv", "-o", release / "guessed-encoding", "-q")

    for name, arguments in calls(release, "manifests.txt").items():
        before = set(scratch.iterdir())
        run_batchcli("split", *arguments, "--manifest", "manifest.json", "-q")
        (release / "manifests" / name).mkdir()
        for path in set(scratch.iterdir()) - before:
            shutil.move(path, release / "manifests" / name)

    for name, (manifest, source) in fitted_runs(release).items():
        rows = run_batchcli("split", source, "--fit-from", manifest, "--max-batches", "1", "-f", "csv", "-q")
        (release / "predictions" / f"{name}.csv").write_bytes(rows)

    commands = ("split", "run", "verify", "cat", "inspect", "completion")
    interface = {
        "commands": {name: " ".join(flags(run_batchcli(name, "--help").decode())) for name in commands},
        "names": {name: " ".join(parameters(name)) for name in batchcli.__all__ if name != "__version__"},
    }
    (release / "interface.json").write_bytes(json.dumps(interface, indent=1).encode() + b"\n")
    (release / "program.txt").write_bytes(python(release / "program.py"))
    shutil.copy(scratch / "states.json", release)
    (release / "resumed.txt").write_bytes(python(release / "program.py", release / "states.json"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(HERE / sys.argv[1], Path(folder))
