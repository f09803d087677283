"""Compiles the kernel. An install does that; after a change to the C files, run `python -m batchcli.kernel.build`."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from . import sources

FLAGS = (
    "-std=gnu11",
    "-O2",
    "-Wall",
    "-Wextra",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
)
_PROBE = "#include <stdlib.h>\nunsigned __int128 wide;\n"


class BuildError(Exception):
    """With what the compiler said."""


def machine_compiler() -> list[str] | None:
    """$CC if it is set, and otherwise the first of the usual ones, provided that it can build a library."""
    named = shlex.split(os.environ.get("CC", ""))
    with tempfile.TemporaryDirectory() as folder:
        with open(probe := os.path.join(folder, "probe.c"), "w") as file:
            file.write(_PROBE)
        for compiler in [named] if named else (["cc"], ["gcc"], ["clang"]):
            with suppress(BuildError):
                _run([*compiler, *FLAGS, probe, "-o", probe + sources.SUFFIX])
                return compiler
    return None


def zig_compiler(target: str | None = None) -> list[str] | None:
    """Unless it is told otherwise, zig builds for this very processor."""
    command = [
        sys.executable,
        "-m",
        "ziglang",
        "cc",
        "-s",
        *(["-target", target] if target else ["-mcpu=baseline"]),
    ]
    return command if find_spec("ziglang") else None


def compile_to(path: str, compiler: Sequence[str], flags: Sequence[str] = ()) -> None:
    # The library appears whole, and without the other files that some linkers leave.
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
        built = os.path.join(folder, os.path.basename(path))
        _run([*compiler, *FLAGS, *flags, *sources.paths(".c"), "-o", built])
        os.replace(built, path)


def build() -> str:
    """Puts the library beside its sources, in place of any other, and returns its path."""
    if not (compiler := machine_compiler() or zig_compiler()):
        raise BuildError("there is no C compiler: install one, or the ziglang package")
    compile_to(path := sources.library_path(), compiler)
    for other in set(sources.paths(sources.SUFFIX)) - {path}:
        with suppress(OSError):
            os.remove(other)
    return path


def _run(command: list[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]}: {error.strerror}") from error
    if done.returncode:
        raise BuildError(f"{shlex.join(command)}\n{done.stderr}")


if __name__ == "__main__":
    try:
        print(build())
    except BuildError as error:
        sys.exit(str(error))
