"""Records what a release writes, in a folder named after it. Run it once, with that release installed.

Before that, copy the last release's folders.txt and program.py into the new folder, and add what is new.
An earlier release's folder never changes.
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


def calls(release):
    """The arguments of `split` for each shard folder, by its name."""
    lines = (release / "folders.txt").read_text(encoding="utf-8").splitlines()
    return {name: arguments for name, *arguments in map(shlex.split, lines)}


def flags(help_text):
    return re.findall(r"(?:^  |(?<=^  -\w, )| / )(--?[\w-]+)", help_text, re.MULTILINE)


def parameters(name):
    """Those that a call can name, each with its default. The names after "*" can't be given by position."""
    found = []
    for it in inspect.signature(getattr(batchcli, name)).parameters.values():
        if it.kind is it.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
            found.append(it.name if it.default is it.empty else f"{it.name}={it.default!r}")
    return found


def record(version, scratch):
    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=scratch)

    assert python("-m", "batchcli", "--version").decode().split() == ["batchcli", version]
    release = HERE / version
    (release / "shards").mkdir()
    (release / "lines").mkdir()
    shutil.copytree(HERE.parent.parent / "sample_data", scratch / "sample_data")
    for name, arguments in calls(release).items():
        python("-m", "batchcli", "split", *arguments, "-o", release / "shards" / name, "-q")
        lines = python("-m", "batchcli", "cat", release / "shards" / name)
        (release / "lines" / f"{name}.jsonl").write_bytes(lines)
    commands = ("split", "verify", "cat", "inspect", "completion")
    interface = {
        "commands": {it: " ".join(flags(python("-m", "batchcli", it, "--help").decode())) for it in commands},
        "names": {it: " ".join(parameters(it)) for it in batchcli.__all__ if it != "__version__"},
    }
    (release / "interface.json").write_bytes(json.dumps(interface, indent=1).encode() + b"\n")
    (release / "program.txt").write_bytes(python(release / "program.py"))
    shutil.copy(scratch / "states.json", release)
    (release / "resumed.txt").write_bytes(python(release / "program.py", release / "states.json"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(folder))
